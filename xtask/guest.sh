#!/usr/bin/env bash
# A throwaway QEMU guest with Debian's kernel, cgroup v2, an IOMMU and an emulated PCI card.
# It uses software emulation and has no network. It sees this machine's files read-only, below a writable layer in memory.
#
#   guest.sh tools DIR        unpack QEMU and the kernel into DIR (apt-get)
#   guest.sh run DIR CMD...   boot, run CMD as root in the current folder, and exit with its status
#
# The card is at 0000:01:00.0 (driver e1000e). Its audio function, 0000:01:00.1 (driver snd_hda_intel), is in the
# same IOMMU group. The root cgroup passes no controller to its children.
set -euo pipefail

DEBIAN_SUITE=trixie
TIMEOUT=40m
SELF=$(realpath "$0")

die() { echo "guest.sh: $*" >&2; exit 1; }

kernel_release() { ls "$ROOT/usr/lib/modules"; }

cmd_tools() {
    [[ $(cat "$DIR/stamp" 2>/dev/null) != "$DEBIAN_SUITE" ]] || return 0
    [[ $(uname -m) == x86_64 ]] || die "the guest runs this machine's programs, which must be for x86-64"
    [[ -f $DIR/stamp || -z $(ls -A "$DIR" 2>/dev/null) ]] || die "$DIR is not empty"
    rm -rf "$ROOT"
    mkdir -p "$DIR"
    : >"$DIR/stamp"

    # tiny-initramfs is the smallest package that meets the kernel's dependency on an initramfs builder.
    "${SELF%/*}/debian.sh" "$DEBIAN_SUITE" "$ROOT" --with-dependencies \
        qemu-system-x86 linux-image-amd64 tiny-initramfs busybox-static kmod
    [[ -e $ROOT/lib ]] || ln -s usr/lib "$ROOT/lib"
    kmod depmod --basedir "$ROOT" "$(kernel_release)"
    echo "$DEBIAN_SUITE" >"$DIR/stamp"
}

# kmod NAME ARGS...: kmod acts as the program whose name it is run under.
kmod() {
    "${LOADER[@]}" --argv0 "$1" "$ROOT/usr/bin/kmod" "${@:2}"
}

# write_initramfs FOLDER CMD...: busybox, the modules that mount this machine's root, and the command.
write_initramfs() {
    local folder=$1 module
    shift
    install -D "$ROOT/usr/bin/busybox" "$folder/bin/busybox"
    install "${SELF%/*}/guest-init.sh" "$folder/init"
    mkdir "$folder/modules"
    kmod modprobe --config /dev/null --dirname "$ROOT" --set-version "$(kernel_release)" --show-depends --all \
        virtio_pci 9pnet_virtio 9p overlay | awk '$1 == "insmod" && !seen[$2]++ { print $2 }' |
        while read -r module; do
            cp "$module" "$folder/modules"
            basename "$module" >>"$folder/modules/order"
        done
    echo "$ROOT" >"$folder/packages-folder"
    pwd -P >"$folder/working-folder"
    echo "exec ${*@Q}" >"$folder/command"
    (cd "$folder" && find . | "$ROOT/usr/bin/busybox" cpio -o -H newc 2>/dev/null)
}

cmd_run() {
    local status
    [[ -s $DIR/stamp ]] || die "run 'guest.sh tools $DIR' first"
    WORK=$(mktemp -d)
    trap 'rm -rf "$WORK"' EXIT
    write_initramfs "$WORK/initramfs" "$@" >"$WORK/initramfs.cpio"

    # The first serial port is the console. The second gets the command's exit status.
    QEMU_MODULE_DIR=$LIBRARIES/qemu timeout --foreground "$TIMEOUT" "${LOADER[@]}" "$ROOT/usr/bin/qemu-system-x86_64" \
        -L "$ROOT/usr/share/qemu" -L "$ROOT/usr/share/seabios" -no-user-config -nodefaults -display none -no-reboot \
        -accel tcg,thread=multi -smp 2 -m 6G -cpu max -nic none \
        -machine q35,kernel-irqchip=split -device intel-iommu,intremap=on \
        -device pcie-root-port,id=slot1,chassis=1 \
        -device e1000e,bus=slot1,addr=0.0,multifunction=on,romfile= -device intel-hda,bus=slot1,addr=0.1 \
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
        -serial stdio -serial "file:$WORK/status" \
        -kernel "$ROOT/boot/vmlinuz-$(kernel_release)" -initrd "$WORK/initramfs.cpio" \
        -append "console=ttyS0 quiet panic=-1 mitigations=off intel_iommu=on gpuwright_test_guest" </dev/null ||
        die "QEMU failed, or did not end within $TIMEOUT"
    status=$(tr -dc 0-9 <"$WORK/status")
    [[ -n $status ]] || die "the guest stopped before the command ended"
    exit "$status"
}

case "${1:-}:$#" in
tools:2 | run:[3-9] | run:??*)
    DIR=$(realpath -m "$2")
    ROOT=$DIR/debian
    LIBRARIES=$ROOT/usr/lib/x86_64-linux-gnu
    # The unpacked programs run on the C library that came with them.
    LOADER=("$LIBRARIES/ld-linux-x86-64.so.2" --library-path "$LIBRARIES")
    "cmd_$1" "${@:3}"
    ;;
*)
    sed -n '2,/^set /s/^# \?//p' "$SELF" >&2
    exit 2
    ;;
esac
