#!/bin/sh
# The test cluster's runc. It gives every container the CPU weight of an ordinary process.
#
# A container that requests no CPU has 1/512 of that weight. These nodes share their cores with API servers and with
# other clusters, beside which such a container can wait a minute to start.
set -eu

previous=
for argument; do
    if [ "$previous" = --bundle ]; then
        sed -i -E 's/"shares":[0-9]+/"shares":1024/' "$argument/config.json"
    fi
    previous=$argument
done
exec /opt/tools/bin/runc "$@"
