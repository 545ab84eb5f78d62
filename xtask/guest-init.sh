#!/bin/busybox sh
# shellcheck shell=dash
# Process 1 of the guest that guest.sh boots. If it fails, the kernel panics and QEMU exits.
set -eu

/bin/busybox --install -s /bin
export PATH=/bin
mkdir -p /proc /host /layer /guest
mount -t proc proc /proc
while read -r module; do insmod "/modules/$module"; done </modules/order

mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host
mount -t tmpfs tmpfs /layer
mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work overlay /guest

mount -t proc proc /guest/proc
mount -t sysfs sysfs /guest/sys
mount -t cgroup2 cgroup2 /guest/sys/fs/cgroup
mount -t devtmpfs devtmpfs /guest/dev
mount -t tmpfs tmpfs /guest/run
mount -t tmpfs tmpfs /guest/tmp # containerd cannot keep its layers on an overlay
ln -s /proc/self/fd /guest/dev/fd
ln -s fd/0 /guest/dev/stdin
ln -s fd/1 /guest/dev/stdout
ln -s fd/2 /guest/dev/stderr

# The working folder is mounted again, in case it is below /tmp.
working_folder=$(cat /working-folder)
mkdir -p "/guest$working_folder"
mount --bind "/host$working_folder" "/guest$working_folder"

# The guest's kernel gets its own modules, and a modprobe that reads none of this machine's settings.
mkdir -p /guest/lib/modules /guest/etc/modprobe.d
mount --bind "/host$(cat /packages-folder)/usr/lib/modules" /guest/lib/modules
mount -t tmpfs tmpfs /guest/etc/modprobe.d
rm -f /guest/sbin/modprobe
cp /bin/busybox /guest/sbin/modprobe
cp /bin/busybox /command /guest/run

hostname guest
ip link set lo up
cat >/guest/run/main <<'END'
modprobe -a veth bridge e1000e snd_hda_intel && cd "$1" && bash /run/command
echo $? >/dev/ttyS1
/run/busybox poweroff -f
END
exec switch_root /guest /usr/bin/env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/root bash /run/main "$working_folder"
