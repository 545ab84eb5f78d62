#!/bin/sh
# Compiles one of our crates through clippy. A separate `cargo clippy` would go through every dependency a second time.
exec clippy-driver "$@" --deny warnings
