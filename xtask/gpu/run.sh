#!/bin/sh
# Checks gpuwright against this machine's GPUs, and writes gpuwright-report.txt into the current folder.
# Arguments go to `gpuwright report`, such as: --driver-root /run/nvidia/driver
set -u

report=gpuwright-report.txt
"$(dirname "$0")/gpuwright" report "$@" >"$report" 2>&1
status=$?

# The summary is the part before the first heading.
sed '/^## /,$d' "$report"
echo "The whole report is in $PWD/$report"
exit "$status"
