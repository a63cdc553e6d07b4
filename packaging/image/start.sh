# shellcheck shell=dash
# Installs the binary and the chart's files on the node, and becomes the node's daemon.
# Usage: start.sh BIN_DIRECTORY [FLAG OF THE DAEMON]...
#
# The node's BIN_DIRECTORY is mounted at /node/bin, and its /etc/pass-agent at /node/etc. The
# wrapper may run at any moment, so each file arrives by a rename.
set -eu
bin=$1
shift

if [ "$(readlink /proc/1/ns/cgroup)" != "$(readlink /proc/self/ns/cgroup)" ]; then
    echo "pass-agent: the pod must be privileged, and in the node's cgroup namespace" >&2
    exit 1
fi

# Within /etc/pass-agent, which no session can read.
staged=/node/etc/.staged
rm -rf $staged
mkdir -m 700 $staged
cp -L /chart/config/* $staged
for part in mandates fleet secrets; do
    mkdir $staged/$part
    for file in /chart/"$part"/*; do
        [ ! -f "$file" ] || cp -L "$file" $staged/$part
    done
done
# Without the search list, which is that of this pod's namespace.
grep '^nameserver' /etc/resolv.conf >$staged/resolv.conf || true

# A mistake leaves the node as it was.
cp /usr/bin/pass-agent /node/bin/.staged
chmod 755 /node/bin/.staged
nsenter -t 1 -m -- "$bin/.staged" config check /etc/pass-agent/.staged/config.toml
mv /node/bin/.staged /node/bin/pass-agent
for runtime in runc crun; do
    [ -L /node/bin/pass-agent-$runtime ] || ln -s pass-agent /node/bin/pass-agent-$runtime
done

mkdir -p /node/etc/mandates /node/etc/fleet /node/etc/secrets
chmod 700 /node/etc/fleet /node/etc/secrets
for part in mandates fleet secrets; do
    for file in /node/etc/"$part"/*; do
        [ -e "$staged/$part/${file##*/}" ] || rm -rf "$file"
    done
    for file in "$staged/$part"/*; do
        [ ! -f "$file" ] || mv "$file" /node/etc/$part
    done
    rmdir $staged/$part
done
mv $staged/* /node/etc
rmdir $staged

# The node's mount namespace has its files, its cgroups and the BPF file system that outlives us.
exec nsenter -t 1 -m -- "$bin/pass-agent" daemon "$@"
