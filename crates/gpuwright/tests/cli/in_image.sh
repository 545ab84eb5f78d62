#!/usr/bin/env bash
# Runs a program in an unpacked image, with the mounts that its pod would have.
#
#   in_image.sh IMAGE HOST GPUWRIGHT PROGRAM [ARGUMENT...]
#
# The folder HOST becomes /host, and the file GPUWRIGHT becomes /usr/bin/gpuwright. NVIDIA's libraries
# load kernel modules and make device nodes when they can, so the program may do neither, and sees
# nothing of this machine's /dev, /sys, network or driver. Everything ends when this script is killed.
set -euo pipefail
PATH=/usr/sbin:/usr/bin:/sbin:/bin

if (($$ != 1)); then
    exec setpriv --bounding-set -mknod,-sys_module --inh-caps -all \
        unshare --mount --pid --net --ipc --fork --kill-child "$0" "$@"
fi

image=$1 host=$2 gpuwright=$3
shift 3

mount --bind "$image" "$image"
cd "$image"
mkdir -p dev host mps old-root proc
mount --bind "$gpuwright" usr/bin/gpuwright
mount --bind "$host" host
mount -t proc proc proc
mount -t tmpfs tmpfs proc/driver

# The pod's own /dev, and each that the test has given the host or a driver container.
for dev in dev host/dev host/run/nvidia/driver/dev; do
    [[ $dev == dev || -e $dev/null ]] || continue
    mkdir -p "$dev/shm"
    touch "$dev/null"
    mount --bind /dev/null "$dev/null"
    mount -t tmpfs tmpfs "$dev/shm"
done

unset OLDPWD PWD
pivot_root . old-root
PATH=/usr/bin:/bin exec "$@"
