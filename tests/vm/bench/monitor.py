"""Simulates the monitor: copies each scanned-out frame to a file named after its timestamp.

It queries the kernel for the CRTC's framebuffer, so it is independent of SDL and the recorder.
"""

import fcntl
import mmap
import os
import struct
import time
from array import array
from collections import deque
from contextlib import suppress
from pathlib import Path

FRAME_DIRECTORY = Path("/dev/shm/monitor")
# From the kernel's drm.h and drm_mode.h: each request's number and structure.
_GET_RESOURCES, _GET_CRTC, _GET_FB = (0xA0, "4Q8I"), (0xA1, "Q7I68s"), (0xAD, "7I")
_MAP_DUMB, _CLOSE_HANDLE = (0xB3, "2IQ"), (0x09, "2I")
_DROP_MASTER = 0x641F


def _call_ioctl(card, request, *values):
    number, layout = request
    code = 0xC0006400 | struct.calcsize(layout) << 16 | number
    return struct.unpack(layout, fcntl.ioctl(card, code, struct.pack(layout, *values)))


def _read_framebuffer(card, buffer):
    _, _, height, pitch, _, _, handle = _call_ioctl(card, _GET_FB, buffer, *[0] * 6)
    try:
        offset = _call_ioctl(card, _MAP_DUMB, handle, 0, 0)[2]
        with mmap.mmap(card, height * pitch, offset=offset) as memory:
            return memory.read()
    finally:
        _call_ioctl(card, _CLOSE_HANDLE, handle, 0)


def capture_frames():
    while not Path("/dev/dri/card0").exists():
        time.sleep(0.05)
    card = os.open("/dev/dri/card0", os.O_RDWR)
    # The first process to open the card becomes its DRM master.
    with suppress(OSError):
        fcntl.ioctl(card, _DROP_MASTER)
    crtc = array("I", [0])
    _call_ioctl(card, _GET_RESOURCES, 0, crtc.buffer_info()[0], 0, 0, 0, 1, *[0] * 6)
    FRAME_DIRECTORY.mkdir()
    current_buffer, frame_paths = None, deque()
    while True:
        time.sleep(0.003)
        buffer = _call_ioctl(card, _GET_CRTC, 0, 0, crtc[0], *[0] * 5, b"")[3]
        if buffer and buffer != current_buffer:
            current_buffer, path = buffer, FRAME_DIRECTORY / str(time.monotonic())
            FRAME_DIRECTORY.with_suffix(".new").write_bytes(_read_framebuffer(card, buffer))
            frame_paths.append(FRAME_DIRECTORY.with_suffix(".new").rename(path))
            if len(frame_paths) > 32:
                frame_paths.popleft().unlink()


if __name__ == "__main__":
    capture_frames()
