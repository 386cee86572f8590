"""Checks of the computer. They import nothing that may itself be broken."""

import importlib
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from edge.device.clock import is_clock_synchronized
from edge.doctor.results import REINSTALL_HINT, CheckWarning
from edge.errors import LmicError
from edge.storage.files import translate_os_errors

_REQUIRED_MODULES = (
    "numpy",
    "scipy.fft",
    "cryptography.x509",
    "av",
    "soundfile",
    "soxr",
    "reedsolo",
)
_SWAPS_PATH = Path("/proc/swaps")
_CGROUP_CONTROLLERS_PATH = Path("/sys/fs/cgroup/cgroup.controllers")


def check_libraries() -> str:
    failures = []
    for name in _REQUIRED_MODULES:
        try:
            importlib.import_module(name)
        except Exception as error:
            failures.append(f"{name.partition('.')[0]} ({error})")
    if failures:
        raise LmicError(f"cannot load {', '.join(failures)}", hint=REINSTALL_HINT)
    return f"Python {sys.version.split()[0]}, numpy {sys.modules['numpy'].__version__}"


def check_onnxruntime() -> str:
    """Import it in a subprocess, because a build for a newer processor crashes on import."""
    # -P keeps the working directory off the import path.
    command = [sys.executable, "-P", "-c", "import onnxruntime; print(onnxruntime.__version__)"]
    probe = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120)
    if probe.returncode < 0:
        raise LmicError(
            f"importing it crashes Python: {signal.strsignal(-probe.returncode)}",
            hint=f"`{sys.executable} -m pip install --upgrade 'onnxruntime!=1.21.0'`",
        )
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2]
        raise LmicError(f"cannot import it: {cause}", hint=REINSTALL_HINT)
    return probe.stdout.strip()


def check_output_directory(directory: Path, min_free_mb: int) -> str:
    """Check `directory` without creating it. If it is absent, check its nearest ancestor."""
    with translate_os_errors("write in", directory):
        existing = next(path for path in (directory, *directory.parents) if path.exists())
        tempfile.TemporaryFile(dir=existing).close()
        free_mb = shutil.disk_usage(existing).free // 10**6
    if free_mb < min_free_mb:
        raise LmicError(
            f"only {free_mb:,} MB is free in {directory}, and recording stops at {min_free_mb:,}",
            hint="move recordings off the device, or lower min_free_mb under [recording]",
        )
    return f"{free_mb:,} MB free in {directory}"


def check_clock() -> str:
    if not is_clock_synchronized():
        raise CheckWarning(
            "not known to be synchronized, and bundles will say so",
            hint="connect to a network, and run `sudo timedatectl set-ntp true`",
        )
    return "synchronized"


def check_swap(
    swaps_path: Path = _SWAPS_PATH, controllers_path: Path = _CGROUP_CONTROLLERS_PATH
) -> str:
    if not swaps_path.exists():
        raise CheckWarning("cannot tell whether there is any", hint="keep swap off or encrypted")
    areas = [line.split()[0] for line in swaps_path.read_text().splitlines()[1:]]
    if not areas:
        return "none"
    if controllers_path.exists() and "memory" in controllers_path.read_text().split():
        raise CheckWarning(
            f"the service stays out of {areas[0]}, but other commands can leave audio and keys "
            "in it",
            hint="`sudo swapoff -a` before you calibrate, record or play by hand",
        )
    raise CheckWarning(
        f"audio and keys can be written to {areas[0]}, even by the service",
        hint="reboot after `sudo make install`, or turn swap off",
    )
