#!/usr/bin/env bash
# Unpacks Debian packages into a folder. It uses a private apt state, so the system's is left as it is.
#
#   debian.sh SUITE DIR PACKAGE...                      only these packages
#   debian.sh SUITE DIR --with-dependencies PACKAGE...  also all that they depend on, down to the C library
#
# DEBIAN_SECTIONS names the sections of the archive to look in, if not "main".
set -euo pipefail

die() { echo "debian.sh: $*" >&2; exit 1; }

(($# >= 3)) || die "usage: debian.sh SUITE DIR [--with-dependencies] PACKAGE..."
suite=$1
destination=$(realpath -m "$2")
shift 2

# shellcheck disable=SC2016
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -E '/debian/?$' | sed -n 1p) ||
    die "no Debian mirror in the apt configuration"

mkdir -p "$destination"
state=$(mktemp -d "$destination.apt-XXXXXX")
trap 'rm -rf "$state"' EXIT
mkdir -p "$state"/{lists/partial,cache/archives/partial}
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror $suite ${DEBIAN_SECTIONS:-main}" >"$state/sources.list"

private_apt_get() {
    apt-get -qq -o Dir::Etc::sourcelist="$state/sources.list" -o Dir::Etc::sourceparts=- \
        -o Dir::State::lists="$state/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$state/cache" \
        -o Dir::State::extended_states="$state/extended_states" -o Debug::NoLocking=true \
        -o APT::Sandbox::User="$(id -un)" -o Acquire::IndexTargets::deb::DEP-11::DefaultEnabled=false "$@"
}

private_apt_get update
cd "$state/cache/archives"
if [[ $1 == --with-dependencies ]]; then
    private_apt_get install --download-only --no-install-recommends "${@:2}"
else
    private_apt_get download "$@"
fi
for package in ./*.deb; do dpkg -x "$package" "$destination"; done
