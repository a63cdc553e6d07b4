#!/vm/busybox sh
# shellcheck shell=dash disable=SC1091,SC2154 # The settings are written for each boot.
# A guest's first process: builds a root from the host's files and switches to it.
set -eu
/vm/busybox mkdir -p /bin /dev /proc /host /changes /plain /new
/vm/busybox --install -s /bin
export PATH=/bin
mount -t proc proc /proc
. /vm/settings

for module in /modules/*.ko; do
    insmod "$module"
done

mount -t virtiofs -o ro host /host
mount -t tmpfs -o mode=755 tmpfs /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host,upperdir=/changes/upper,workdir=/changes/work overlay /new
mount --bind /new /plain

mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t cgroup2 cgroup2 /new/sys/fs/cgroup
mount -t bpf -o mode=700 bpf /new/sys/fs/bpf
mount -t securityfs securityfs /new/sys/kernel/security
mount -t devtmpfs devtmpfs /new/dev
mkdir /new/dev/pts /new/dev/shm
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /new/dev/pts
mount -t tmpfs tmpfs /new/dev/shm
mount -t tmpfs -o mode=755 tmpfs /new/run
mount -t tmpfs tmpfs /new/tmp
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr

while read -r path; do
    if [ -d "/plain$path" ]; then
        mkdir -p "/new$path"
    elif [ ! -e "/new$path" ]; then
        mkdir -p "/new${path%/*}"
        touch "/new$path"
    fi
    mount --bind "/plain$path" "/new$path"
done </vm/visible

mkdir -p "/new/usr/lib/modules/${modules##*/}"
mount --bind "/plain$modules" "/new/usr/lib/modules/${modules##*/}"

if [ -b /new/dev/vda ]; then
    mkdir /new/run/disk
    # With no periodic commit, a power cut loses all that was not synced on purpose.
    mount -t ext4 -o commit=600 /new/dev/vda /new/run/disk
fi

hostname guest
ip link set lo up
cp -R /vm /new/run/vm

if $foreign; then
    # None of the host's programs runs on this processor.
    mkdir /new/run/vm/bin
    chroot /new /run/vm/busybox --install -s /run/vm/bin
    ln -sf /run/vm/busybox /new/usr/bin/sh
fi

if $systemd; then
    # The guest is a machine of its own: no container, and without the host's services and disks.
    rm -rf /new/.dockerenv /new/usr/sbin/policy-rc.d /new/etc/fstab /new/etc/systemd/system/*
    mkdir -p /new/run/systemd/system
    cp /vm/guest.service /new/run/systemd/system
    for unit in timers.target ldconfig.service systemd-binfmt.service systemd-tmpfiles-setup.service; do
        ln -s /dev/null "/new/run/systemd/system/$unit"
    done
    exec switch_root /new /lib/systemd/systemd --unit=guest.service
fi
exec switch_root /new /run/vm/busybox sh /run/vm/main.sh
