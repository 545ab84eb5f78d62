#!/usr/bin/env bash
# Unpacks the user space of NVIDIA's driver from Debian's packages, as driver roots for the tests.
#
#   nvidia-drivers.sh DIR    fills DIR/r535 and DIR/r550
#
# Nothing is installed, no package's script runs, and no kernel module is fetched. NVIDIA's licence
# keeps these files out of the repository and the image.
set -euo pipefail

PACKAGES=(libcuda1 libnvidia-ml1 libnvidia-ptxjitcompiler1 nvidia-cuda-mps nvidia-persistenced nvidia-smi)

die() { echo "nvidia-drivers.sh: $*" >&2; exit 1; }

# alternative ROOT LINK NAME TARGET. It makes the two absolute links that update-alternatives would.
alternative() {
    local root=$1 link=$2 name=$3 target=$4
    [[ -e $root$target ]] || die "the packages have no $target"
    ln -s "$target" "$root/etc/alternatives/nvidia--$name"
    ln -s "/etc/alternatives/nvidia--$name" "$root$link"
}

# unpack SUITE ROOT
unpack() {
    local suite=$1 root=$2 stamp="$1 ${PACKAGES[*]}" triplet name
    [[ $(cat "$root.stamp" 2>/dev/null) != "$stamp" ]] || return 0
    rm -rf "$root"
    DEBIAN_SECTIONS="contrib non-free" "$(dirname "$0")/debian.sh" "$suite" "$root" "${PACKAGES[@]}"
    rm -rf "${root:?}/lib" "${root:?}/usr/share"

    mkdir -p "$root"/{etc/alternatives,run,var}
    ln -s usr/lib "$root/lib"
    ln -s /run "$root/var/run"
    triplet=$(uname -m)-linux-gnu
    for name in libcuda.so libcuda.so.1 libnvidia-ml.so.1 libnvidia-ptxjitcompiler.so.1; do
        alternative "$root" "/usr/lib/$triplet/$name" "$name-$triplet" "/usr/lib/$triplet/nvidia/current/$name"
    done
    alternative "$root" /usr/bin/nvidia-smi nvidia-smi /usr/lib/nvidia/current/nvidia-smi
    echo "$stamp" >"$root.stamp"
}

(($# == 1)) || die "usage: nvidia-drivers.sh DIR"
mkdir -p "$1"
folder=$(realpath "$1")
unpack bookworm "$folder/r535"
unpack trixie "$folder/r550"
