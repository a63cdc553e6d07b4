# shellcheck shell=dash
# Promises 1 and 2 on arm64, from the tarball. Busybox is the client and the server.
set -eu
grep -q pass_agent.guest /proc/cmdline

expect() {
    [ "$2" = "$3" ] && return
    echo "$1: found '$2', expected '$3'"
    cat errors /var/lib/pass-agent/daemon.log
    exit 1
}

mkdir /tmp/arm64 /tmp/arm64/served
cd /tmp/arm64
tar -xzf "$PASS_TESTS_ARM64_TARBALL"
PATH=$(echo "$PWD"/pass-agent-*/bin):$PATH
echo hello | tee served/first >served/second
httpd -f -vv -p 127.0.0.1:8080 -h served 2>requests &
until netstat -ltn | grep -q 127.0.0.1:8080; do sleep 0.1; done

mkdir -m 777 granted other
pass-agent run --net 127.0.0.1:8080 --write granted --uses 1 --user nobody -- sh -c '
    wget -qO- http://127.0.0.1:8080/first
    wget -qO- http://127.0.0.1:8080/second
    echo written >granted/file
    echo written >other/file' >output 2>errors || true

expect 'the machine' "$(uname -m)" aarch64
expect 'the output' "$(cat output)" hello
expect 'what the server got' "$(sed -n 's/.*url://p' requests)" /first
expect 'what is on disk' "$(find granted other -type f)" granted/file
pass-agent receipts list --json | grep 127.0.0.1:8080 >listed
expect 'the commits' "$(grep -c '"commit_result":"committed"' listed)" 1
expect 'the denials' "$(grep -c '"commit_result":"denied"' listed)" 1
pass-agent receipts verify
