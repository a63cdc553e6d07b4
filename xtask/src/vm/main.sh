# shellcheck shell=dash disable=SC1091,SC2154 # The settings are written for each boot.
# Runs the guest's command, reports its status on the second serial port and powers off.
. /run/vm/settings
busybox=/run/vm/busybox

# Prints the device of the virtio port named $1, once the host has announced it.
port() {
    while :; do
        for entry in /sys/class/virtio-ports/*; do
            if read -r name 2>/dev/null <"$entry/name" && [ "$name" = "$1" ]; then
                echo "/dev/${entry##*/}"
                return
            fi
        done
        $busybox usleep 10000
    done
}

if $interactive; then
    port terminal >/dev/null
    $busybox setsid -c /bin/sh /run/vm/command <>/dev/hvc0 >&0 2>&0
    status=$?
else
    # A port can be opened only once, which would break /dev/stdout. A pipe has no such limit.
    $busybox mkfifo -m 666 /run/vm/stdout /run/vm/stderr
    $busybox cat /run/vm/stdout >"$(port stdout)" &
    stdout=$!
    $busybox cat /run/vm/stderr >"$(port stderr)" &
    stderr=$!
    $busybox setsid /bin/sh /run/vm/command </dev/null >/run/vm/stdout 2>/run/vm/stderr
    status=$?

    # What the command left running in this guest would hold the pipes open.
    for process in /proc/[0-9]*; do
        case ${process#/proc/} in
        1 | "$$" | "$stdout" | "$stderr") ;;
        *) kill -KILL "${process#/proc/}" 2>/dev/null ;;
        esac
    done
    wait "$stdout" "$stderr"
fi

echo "$status" >/dev/ttyS1
$busybox poweroff -f
