"""The fake libcamera, with an HQ camera that photographs the monitor."""

import ctypes
import os
import signal
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import fake_libcamera
import numpy as np
import optics
from monitor import FRAME_DIRECTORY

_SYS_CLONE3, _CLONE_PIDFD = 435, 0x1000


def _can_start_isolated_process():
    """Call clone3 as libcamera's Process::start does. It has no fallback to clone."""
    pidfd = ctypes.c_int()
    flags = _CLONE_PIDFD | os.CLONE_NEWUSER | os.CLONE_NEWNET
    # struct clone_args: flags, pidfd, child_tid, parent_tid, exit_signal, stack, stack_size, tls.
    arguments = (ctypes.c_uint64 * 8)(flags, ctypes.addressof(pidfd), 0, 0, signal.SIGCHLD)
    # PyDLL keeps the GIL, which the child could not acquire from another thread.
    pid = ctypes.PyDLL(None).syscall(ctypes.c_long(_SYS_CLONE3), arguments, ctypes.c_size_t(64))
    if pid == 0:
        os._exit(0)
    return pid > 0 and os.waitpid(pid, 0)[1] == 0


# libcamera runs an unsigned image-processing module in namespaces of its own.
if Path("/etc/unsigned-ipa").exists():
    fake_libcamera.board.connected = _can_start_isolated_process()


def _integrate_scene(start, end):
    """Return the time-weighted mean of the frames on the monitor from `start` to `end`."""
    flips, fractions = [(float(path.name), path) for path in FRAME_DIRECTORY.iterdir()], Counter()
    for path, fraction in optics.iter_exposure_fractions(flips, start, end):
        fractions[path.read_bytes()] += fraction
    return sum(
        fraction * optics.compute_scene(_convert_to_rgb(frame))
        for frame, fraction in fractions.items()
    )


def _convert_to_rgb(xrgb8888):
    return (
        np.frombuffer(xrgb8888, np.uint8).reshape(*optics.SCREEN_SIZE, 4).transpose(2, 0, 1)[2::-1]
    )


class _Buffer(fake_libcamera.Buffer):
    """A buffer that is filled lazily, because the guest's one processor simulates the optics."""

    exposure, _enter_count = None, 0

    def __enter__(self):
        # picamera2 is the first user of every buffer.
        self._enter_count += 1
        if self._enter_count == 2:
            self._fill_memory(*self.exposure)
        return self.memory

    def __exit__(self, *exception):
        self._enter_count -= 1

    def _fill_memory(self, start, end):
        scene = _integrate_scene(start, end)
        levels, (_, rows, columns) = (
            optics.simulate_exposure(scene, end - start),
            optics.SENSOR_SHAPE,
        )
        tiles = np.empty((rows, 1, 2, columns * 16), np.uint16)
        for site, color in enumerate(fake_libcamera.board.bayer_order):
            tiles[:, 0, site // 2, site % 2 :: 2] = levels["RGB".index(color)].repeat(8, axis=1)
        self.memory.view("<u2").reshape(rows, 8, 2, -1)[..., : columns * 16] = tiles


fake_libcamera.Buffer = _Buffer
assert hasattr(fake_libcamera.Camera, "fill_buffer")
fake_libcamera.Camera.fill_buffer = lambda _, buffer, *times: setattr(buffer, "exposure", times)
sys.modules |= fake_libcamera.create_stub_modules() | {
    "libcamera": fake_libcamera,
    "picamera2.allocators": SimpleNamespace(DmaAllocator=fake_libcamera.Allocator),
}
