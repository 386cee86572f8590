"""Finds the physical disks behind a file system, from Linux's sysfs."""

import os
import sys
from pathlib import Path

SYSFS_BLOCK_DEVICES = Path("/sys/dev/block")


def is_on_same_disk(first: Path, second: Path, block_devices: Path = SYSFS_BLOCK_DEVICES) -> bool:
    """Return whether two existing paths share a file system or, on Linux, a physical disk.

    The boot partition of an SD card is another file system than its root, but the same disk.
    """
    return first.stat().st_dev == second.stat().st_dev or bool(
        _find_disks_of_path(first, block_devices) & _find_disks_of_path(second, block_devices)
    )


def _find_disks_of_path(path: Path, block_devices: Path) -> set[Path]:
    if sys.platform != "linux":
        return set()
    number = path.stat().st_dev
    return _find_disks(block_devices / f"{os.major(number)}:{os.minor(number)}", block_devices)


def _find_disks(device: Path, block_devices: Path) -> set[Path]:
    """Follow partitions, loop devices and device mapper targets from a sysfs directory."""
    device = device.resolve()
    if (device / "partition").exists():
        return _find_disks(device.parent, block_devices)
    if (backing_file := device / "loop/backing_file").exists():
        image_path = Path(backing_file.read_text().removesuffix("\n"))
        if image_path.exists():
            return _find_disks_of_path(image_path, block_devices)
    lower_devices = device.glob("slaves/*")
    return {disk for lower in lower_devices for disk in _find_disks(lower, block_devices)} or {
        device
    }
