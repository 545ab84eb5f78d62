#!/bin/sh
# The modprobe of a simulated driver root. It changes that root's own proc folder, and no kernel.
set -eu
root=${0%usr/sbin/modprobe}
case ${1:-} in
nvidia-uvm | nvidia_uvm) ;;
*)
    echo "modprobe: FATAL: Module ${1:-} not found in the simulated driver root" >&2
    exit 1
    ;;
esac
while read -r _ name; do
    [ "$name" != nvidia-uvm ] || exit 0
done <"${root}proc/devices"

devices=
while IFS= read -r line; do
    devices="$devices$line
"
    [ "$line" != "Character devices:" ] || devices="$devices 62 nvidia-uvm
"
done <"${root}proc/devices"
printf %s "$devices" >"${root}proc/devices"
[ ! -e "${root}proc/modules" ] || echo "nvidia_uvm 1601536 0 - Live 0x0" >>"${root}proc/modules"
