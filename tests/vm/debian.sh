#!/bin/sh
# Usage: [MIRROR=url] debian.sh ROOT PACKAGE...
#
# Makes a bootable Debian 13 in the directory ROOT, whose apt can install PACKAGE... with no network.
set -eu
root=$1
shift
# shellcheck disable=SC2016 # apt expands this.
mirror=${MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | head -n 1)}
# What Raspberry Pi OS Lite has already, and what would take minutes to unpack under emulation.
present='systemd-sysv udev dbus libpam-systemd kmod linux-image-amd64 sudo make procps alsa-utils
    openssh-server openssh-client python3-venv python3-numpy python3-pil libgl1-mesa-dri'

inside() { env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive /usr/sbin/chroot "$root" "$@"; }

debootstrap --variant=minbase trixie "$root" "$mirror"
cp /etc/hosts "$root/etc/hosts"
printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d"
chmod +x "$root/usr/sbin/policy-rc.d"
mkdir -p "$root/etc/initramfs-tools/conf.d"
printf 'MODULES=list\nCOMPRESS=gzip\n' >"$root/etc/initramfs-tools/conf.d/small"
inside apt-get update
inside apt-get install -y -o Dpkg::Options::=--force-unsafe-io --no-install-recommends initramfs-tools
printf '%s\n' virtio_pci virtio_blk ext4 crc32c_generic >>"$root/etc/initramfs-tools/modules"
# shellcheck disable=SC2086
inside apt-get install -y -o Dpkg::Options::=--force-unsafe-io --no-install-recommends $present
inside apt-get clean
inside apt-get install -y --download-only --no-install-recommends "$@"

mkdir -p "$root/srv/debs"
mv "$root"/var/cache/apt/archives/*.deb "$root/srv/debs"
echo 'deb [trusted=yes] file:/srv/debs ./' >"$root/etc/apt/sources.list"
rm -rf "$root"/var/lib/apt/lists/* "$root/usr/sbin/policy-rc.d" "$root/etc/resolv.conf"
echo recorder >"$root/etc/hostname"
echo '127.0.0.1 localhost recorder' >"$root/etc/hosts"
