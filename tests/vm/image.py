"""Builds the guest's system disks, and caches them in the user's cache directory.

The cache key includes the text of this file, so any edit rebuilds the disks.
"""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
from pathlib import Path

import pip
import platformdirs
import tomli

VM_DIRECTORY = Path(__file__).parent
PROJECT_ROOT = VM_DIRECTORY.parents[1]
RELEASE_COMMIT = "e21be45"
CACHE_DIRECTORY = platformdirs.user_cache_path("lmic-edge-vm")
PI_PYTHON_PACKAGES = ("python3-picamera2", "python3-rpi-lgpio", "python3-spidev")
# Debian does not have these packages of Raspberry Pi OS.
PI_ONLY_PACKAGES = (*PI_PYTHON_PACKAGES, "rpifwcrypto")
# The installer constrains pip to the system's NumPy, and this is Debian 13's version.
NUMPY_REQUIREMENT = "numpy==2.2.4"
PIP_CONFIG = "[global]\nno-index = true\nfind-links = /srv/wheels\n"
UNIT_TEMPLATE = "[Service]\nExecStart={}\n[Install]\nWantedBy=multi-user.target\n"


def run_command(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


def write_file(path, text, mode=0o644):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def build_cached(name, inputs, build):
    """Return the cache directory `name`, after calling `build` on it if `inputs` have changed."""
    directory, digest = CACHE_DIRECTORY / name, hashlib.sha256(repr(inputs).encode()).hexdigest()
    stamp = CACHE_DIRECTORY / f"{name}.made"
    if not stamp.exists() or stamp.read_text() != digest:
        stamp.unlink(missing_ok=True)
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        build(directory)
        stamp.write_text(digest)
    return directory


def export_release(directory):
    directory.mkdir(parents=True)
    archive = subprocess.check_output(["git", "-C", PROJECT_ROOT, "archive", RELEASE_COMMIT])
    run_command("tar", "-x", "-C", directory, input=archive)
    return directory


def run_guest_python(root, *arguments):
    """Run the Python of the system in `root` on the host, whose C library may be older."""
    libraries = root / "usr/lib/x86_64-linux-gnu"
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    environment = os.environ | {"PYTHONHOME": str(root / "usr")}
    run_command(*loader, root / "usr/bin/python3", *arguments, env=environment)


def build_system_disks():
    """Return a directory with vmlinuz, initrd.img, fresh.img and release.img.

    release.img is fresh.img with the earlier release installed.
    """
    installer = (PROJECT_ROOT / "firmware/install.sh").read_text().replace("\\\n", "")
    apt_arguments = re.search("apt-get install (.*)", installer)[1].split()
    packages = sorted(
        name for name in apt_arguments if name[0] != "-" and name not in PI_ONLY_PACKAGES
    )
    script = VM_DIRECTORY / "debian.sh"
    inputs = [script.read_text(), packages]
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with (CACHE_DIRECTORY / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Two pytest workers call this concurrently.
        debian = build_cached("debian", inputs, lambda root: run_command(script, root, *packages))
        inputs += [Path(__file__).read_text(), _read_requirements(PROJECT_ROOT)]
        return build_cached("disks", inputs, lambda directory: _build_disks(debian, directory))


def _read_requirements(source):
    project = tomli.loads((source / "pyproject.toml").read_text())["project"]
    return [NUMPY_REQUIREMENT, *project["dependencies"], *project["optional-dependencies"]["pi"]]


def _build_disks(debian, directory):
    root = directory / "root"
    run_command("cp", "-a", debian, root)
    for name in ("vmlinuz", "initrd.img"):
        shutil.copy(root / name, directory)
    release = export_release(root / "srv/release")
    for source in (release, PROJECT_ROOT):
        # With --python-version alone, pip would evaluate markers for the host's Python.
        download = [Path(pip.__file__).with_name("__pip-runner__.py"), "download", "-q"]
        requirements = ["setuptools", *_read_requirements(source)]
        options = ["--only-binary=:all:", "--dest", root / "srv/wheels"]
        run_guest_python(root, *download, *options, *requirements)
    _add_stand_in_packages(root)
    _configure_as_raspberry_pi_os(root)

    # Unpacking and compiling the wheels would take a quarter of an hour under emulation.
    _run_in_chroot(root, "python3 -m venv --system-site-packages /opt/lmic-edge")
    requirements = {*_read_requirements(release), *_read_requirements(PROJECT_ROOT)}
    _run_in_chroot(root, '/opt/lmic-edge/bin/python -m pip install -q "$@"', *requirements)
    create_ext4_image(root, directory / "fresh.img", "4G")
    _run_in_chroot(root, "SUDO_USER=maker make -C /srv/release install")
    create_ext4_image(root, directory / "release.img", "4G")
    shutil.rmtree(root)


def _add_stand_in_packages(root):
    """Add packages to the local apt repository that only refer to stand-ins on the bench disk."""
    for name in PI_ONLY_PACKAGES:
        package = root / "tmp" / name
        control = f"Package: {name}\nVersion: 0\nArchitecture: all\nMaintainer: lmic-edge\n"
        write_file(package / "DEBIAN/control", f"{control}Description: stand-in\n")
        if name in PI_PYTHON_PACKAGES:
            write_file(package / f"usr/lib/python3/dist-packages/{name}.pth", "/srv/bench/python\n")
        else:
            (package / "usr/bin").mkdir(parents=True)
            (package / "usr/bin/rpi-fw-crypto").symlink_to("/srv/bench/fake_board/rpi-fw-crypto")
        run_command("dpkg-deb", "--build", package, root / "srv/debs")
    with (root / "srv/debs/Packages").open("w") as index:
        run_command("dpkg-scanpackages", ".", cwd=root / "srv/debs", stdout=index)


def _configure_as_raspberry_pi_os(root):
    write_file(root / "boot/firmware/config.txt", "camera_auto_detect=1\ndtoverlay=vc4-kms-v3d\n")
    write_file(root / "boot/firmware/cmdline.txt", "console=tty1 rootwait\n")
    # The installer refuses any other architecture. apt runs dpkg by its full path.
    dpkg = '#!/bin/sh\n[ "$1" = --print-architecture ] && echo arm64 || exec /usr/bin/dpkg "$@"\n'
    write_file(root / "usr/local/bin/dpkg", dpkg, 0o755)
    write_file(root / "etc/pip.conf", PIP_CONFIG)
    write_file(root / "etc/fstab", "/dev/vda / ext4 noatime 0 1\n/dev/vdb /srv/bench ext4 ro 0 0\n")
    write_file(root / "etc/environment", "FAKE_PINS=/dev/shm/pins\n")
    environment = "[Manager]\nDefaultEnvironment=FAKE_PINS=/dev/shm/pins\n"
    write_file(root / "etc/systemd/system.conf.d/pins.conf", environment)
    write_file(
        root / "etc/systemd/system/bench.service",
        UNIT_TEMPLATE.format("sh /srv/bench/python/agent.sh"),
    )
    (root / "srv/bench").mkdir()
    _run_in_chroot(root, "systemctl enable bench; systemctl set-default multi-user.target")
    _run_in_chroot(
        root, "systemctl mask apt-daily.timer apt-daily-upgrade.timer e2scrub_reap.service"
    )
    _run_in_chroot(root, "useradd -m -s /bin/bash -G sudo maker; echo maker:maker | chpasswd")


def _run_in_chroot(root, script, *arguments):
    """Run a shell script with `root` as its root, in new network, mount and PID namespaces."""
    # systemd's tools detect a chroot by comparing their root with that of process 1.
    enter = 'mount -t proc proc "$1/proc" && chroot "$@"; exit $?'
    command = ["unshare", "--net", "--mount", "--pid", "--fork", "sh", "-c", enter, "-", root]
    path = "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    environment = {"PATH": path, "HF_HUB_OFFLINE": "1", "LANG": "C.UTF-8"}
    run_command(*command, "sh", "-ec", script, "-", *arguments, env=environment)


def create_ext4_image(root, disk, size):
    run_command(
        "mkfs.ext4", "-q", "-E", "lazy_itable_init=0,lazy_journal_init=0", "-d", root, disk, size
    )
