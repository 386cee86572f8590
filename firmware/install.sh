#!/bin/sh
# Usage: [DESTDIR=directory] [PYTHON=python3] install.sh install|uninstall
#
# Both are idempotent, and neither deletes recordings, keys or settings. With DESTDIR, files
# are staged there and nothing else on the running system is touched.
set -eu
umask 022

source=$(dirname "$(dirname "$(readlink -f "$0")")")
root=${DESTDIR:-}
python=${PYTHON:-/usr/bin/python3}
venv=$root/opt/lmic-edge
state=$root/var/lib/lmic-edge
boot=$root/boot/firmware
include='include lmic-edge.txt'
# The Pi boots with the memory cgroup disabled, and MemorySwapMax then does nothing.
cgroup=cgroup_enable=memory

exit_with_error() {
    printf 'error: %s\nhint: %s\n' "$1" "$2" >&2
    exit 1
}

is_live_system() { [ -z "$root" ]; }

# Call the function $1 with the mode, source and destination of each file.
for_each_file() {
    "$1" 755 firmware/launcher.sh "$root/usr/local/bin/lmic-edge"
    "$1" 644 firmware/config.txt "$boot/lmic-edge.txt"
    "$1" 644 firmware/udev.rules "$root/etc/udev/rules.d/70-lmic-edge.rules"
    "$1" 440 firmware/sudoers "$root/etc/sudoers.d/lmic-edge"
    "$1" 644 systemd/lmic-edge.service "$root/etc/systemd/system/lmic-edge.service"
    "$1" 644 systemd/sysusers.conf "$root/etc/sysusers.d/lmic-edge.conf"
    "$1" 644 systemd/tmpfiles.conf "$root/etc/tmpfiles.d/lmic-edge.conf"
}
install_file() { install -D -m "$1" "$source/$2" "$3"; }
remove_file() { rm -f "$3"; }

install_packages() {
    if [ "$(dpkg --print-architecture)" != arm64 ] || [ ! -f "$boot/config.txt" ]; then
        exit_with_error "this is not 64-bit Raspberry Pi OS" "to play recordings here, use: pip install ."
    fi
    apt-get update
    # pip has no working libcamera, nor lgpio for Python 3.13. Without OpenBLAS, Debian's numpy
    # multiplies matrices twenty times more slowly. rpifwcrypto provides rpi-fw-crypto.
    apt-get install -y --no-install-recommends python3-venv python3-picamera2 python3-rpi-lgpio \
        python3-spidev rpifwcrypto libportaudio2 libegl1 libgl1 libgles2 libgbm1 libgl1-mesa-dri \
        libopenblas0-pthread
}

install_program() (
    build_directory=$(mktemp -d)
    trap 'rm -rf "$build_directory"' EXIT
    # Building in a copy leaves no root-owned files in the checkout.
    cd "$source"
    cp -R pyproject.toml README.md edge calibration models_onnx "$build_directory"
    [ ! -f LICENSE ] || cp LICENSE "$build_directory"
    # The system's picamera2 is compiled against the system's numpy, and fails under another.
    "$python" -c 'import numpy; print("numpy==" + numpy.__version__)' >"$build_directory/constraints.txt"
    "$python" -m venv --system-site-packages "$venv"
    "$venv/bin/python" -m pip install --constraint "$build_directory/constraints.txt" "${build_directory}[pi]"
)

edit_boot_files() {
    if [ -f "$boot/config.txt" ] && ! grep -q "^$include" "$boot/config.txt"; then
        # shellcheck disable=SC1003 # This sed script ends an unfinished last line.
        sed -i -e '$a\' "$boot/config.txt"
        printf '[all]\n%s\n' "$include" >>"$boot/config.txt"
    fi
    if [ -f "$boot/cmdline.txt" ] && ! grep -qw "$cgroup" "$boot/cmdline.txt"; then
        sed -i "1s/\r\?\$/ $cgroup&/" "$boot/cmdline.txt"
        touch "$venv/edited-cmdline"
    fi
}

restore_boot_files() {
    if [ -f "$boot/config.txt" ]; then
        sed -i -z -E "s/(^|\n)(\[all\]\r?\n)?$include\r?\n\$/\1/; s/(^|\n)$include\r?\n/\1/" \
            "$boot/config.txt"
    fi
    if [ -f "$venv/edited-cmdline" ]; then
        sed -i "s/ $cgroup//" "$boot/cmdline.txt"
    fi
}

activate_service() {
    systemd-sysusers /etc/sysusers.d/lmic-edge.conf
    systemd-tmpfiles --create /etc/tmpfiles.d/lmic-edge.conf
    udevadm control --reload
    udevadm trigger --sysname-match='vcio*'
    systemctl daemon-reload
    systemctl enable lmic-edge
    [ -z "${SUDO_USER:-}" ] || usermod -aG audio,video,render,spi,gpio "$SUDO_USER"
    # This checks the memory and the speed before it downloads or builds DAC. The launcher starts
    # the service when it ends.
    /usr/local/bin/lmic-edge models fetch --if-real-time ||
        echo "The lite-2 codec stays in use. To try again: lmic-edge models fetch --if-real-time" >&2
    if [ "$(systemctl get-default)" = graphical.target ]; then
        echo "A desktop is using the screen. Run: sudo systemctl set-default multi-user.target" >&2
    fi
    sync
    echo "Installed. After a first install, reboot and run: lmic-edge calibrate-psf"
}

case ${1:-} in
install | uninstall) ;;
*) echo "usage: $0 install|uninstall" >&2 && exit 2 ;;
esac
if is_live_system && [ "$(id -u)" != 0 ]; then
    exit_with_error "this needs root" "run: sudo make $1"
fi

if [ "$1" = install ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 13))' ||
        exit_with_error "$python is older than Python 3.13" \
            "move to Raspberry Pi OS Trixie; CHANGELOG.md says how to keep the device's state"
    if is_live_system; then install_packages; fi
    install_program
    for_each_file install_file
    mkdir -p "$state"
    [ -e "$state/lmic.toml" ] || install_file 644 firmware/lmic.toml "$state/lmic.toml"
    edit_boot_files
    if is_live_system; then activate_service; fi
else
    if is_live_system && [ -f /etc/systemd/system/lmic-edge.service ]; then
        systemctl disable --now lmic-edge
    fi
    restore_boot_files
    for_each_file remove_file
    rm -rf "$venv"
    if is_live_system; then systemctl daemon-reload; fi
    echo "Uninstalled. Recordings, settings and the enrollment remain in $state."
fi
