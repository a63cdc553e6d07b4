# shellcheck shell=dash
# Runs a command on this machine's kernel, with a cgroup, a network and a view of the files of its
# own. Usage: sandbox.sh outside SCRATCH DIRECTORIES COMMAND...
set -eu
stage=$1 scratch=$2 directories=$3
shift 3

if [ "$stage" = outside ]; then
    cgroup=$(findmnt --noheadings --first-only --types cgroup2 --output TARGET)/${scratch##*/}
    mkdir "$cgroup"
    # shellcheck disable=SC2317 # The trap calls it.
    remove() {
        echo 1 >"$cgroup/cgroup.kill"
        while grep -q 'populated 1' "$cgroup/cgroup.events"; do sleep 0.05; done
        find "$cgroup" -depth -type d -delete
    }
    trap remove EXIT
    trap 'exit 1' HUP INT TERM
    # shellcheck disable=SC2016 # The inner shell expands these.
    sh -ec 'echo 0 >"$0/cgroup.procs"; exec unshare --cgroup --mount --net --uts sh "$@"' \
        "$cgroup" "$0" inside "$scratch" "$directories" "$@"
    exit
fi

mount -t tmpfs -o mode=755 tmpfs "$scratch"
new=$scratch/new
mkdir "$new"
# An overlay shows one file system, so each directory that lies on another gets its own.
cover() {
    changes=$(mktemp -d -p "$scratch")
    mkdir -p "$changes/upper" "$changes/work" "$new$1"
    mount -t overlay -o "lowerdir=$1,upperdir=$changes/upper,workdir=$changes/work" overlay "$new$1"
}
cover /
mount -t proc proc "$new/proc"
mount -t sysfs sysfs "$new/sys"
mount -t cgroup2 cgroup2 "$new/sys/fs/cgroup"
mount --rbind /dev "$new/dev"
mount -t tmpfs tmpfs "$new/dev/shm"
mount -t tmpfs -o mode=755 tmpfs "$new/run"
mount -t tmpfs tmpfs "$new/tmp"
echo "$directories" | while read -r directory; do
    [ -n "$(ls -A "$new$directory" 2>/dev/null)" ] || cover "$directory"
    # Sessions run as nobody here, and must reach the tools.
    while [ "$directory" != / ]; do
        chmod o+rx "$new$directory"
        directory=$(dirname "$directory")
    done
done
touch "$new/run/pass-sandbox"
ip link set lo up

here=$PWD
cd "$new"
pivot_root . .
umount --lazy .
cd "$here"
exec "$@"
