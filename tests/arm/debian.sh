#!/bin/sh
# Usage: [MIRROR=url] debian.sh ROOT
#
# Extracts Debian 13's arm64 Python, NumPy and OpenBLAS into ROOT, for `qemu-aarch64 -L ROOT`.
set -eu
root=$1
# shellcheck disable=SC2016 # apt expands this.
mirror=${MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | head -n 1)}

mmdebstrap --quiet --variant=extract --architectures=arm64 \
    --include=base-files,python3,python3-numpy,python3-pil,libopenblas0-pthread,libstdc++6 \
    trixie "$root" "deb $mirror trixie main"

# No maintainer script has run, so the links of update-alternatives are missing.
for library in libblas.so.3 liblapack.so.3 libopenblas.so.0; do
    ln -s "openblas-pthread/$library" "$root/usr/lib/aarch64-linux-gnu/$library"
done

# onnxruntime crashes on import if it reads the host's cpuinfo. This is a Raspberry Pi 4's core.
mkdir -p "$root/proc"
for processor in $(seq 0 $(($(nproc --all) - 1))); do
    printf '%s\t: %s\n' processor "$processor" Features 'fp asimd evtstrm crc32 cpuid' \
        'CPU implementer' 0x41 'CPU architecture' 8 'CPU variant' 0x0 'CPU part' 0xd08 \
        'CPU revision' 3
    echo
done >"$root/proc/cpuinfo"
