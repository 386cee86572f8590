#!/usr/bin/env bash
# Usage: install-packages.sh LIST
#
# Installs the Debian packages in the file LIST, unless all of them are already installed.
set -euo pipefail

packages=$(<"$1")
if ! command -v apt-get >/dev/null; then
    echo "warning: apt-get is missing; install the equivalents of the packages in $1" >&2
    exit 0
fi
# shellcheck disable=SC2086 # One word for each package.
if ! dpkg -s $packages >/dev/null 2>&1; then
    if [ "$(id -u)" = 0 ]; then as_root=(env); else as_root=(sudo env); fi
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $packages
fi
