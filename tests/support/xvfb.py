"""The `xvfb` fixture: a private X server whose pixels can be read back."""

import signal
import struct
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest


class Xvfb:
    def __init__(self, server, framebuffer_path):
        self._server, self._framebuffer_path = server, framebuffer_path

    @contextmanager
    def suspend_server(self):
        self._server.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._server.send_signal(signal.SIGCONT)

    def read_pixels(self):
        """Return the framebuffer, shaped (RGB, height, width)."""
        data = self._framebuffer_path.read_bytes()
        header = struct.unpack_from(">25I", data)
        header_bytes, width, height, stride, colors = (header[i] for i in (0, 4, 5, 12, 19))
        rows = np.frombuffer(data, np.uint8, height * stride, header_bytes + 12 * colors)
        return rows.reshape(height, -1, 4)[:, :width, 2::-1].transpose(2, 0, 1)

    def wait_for_pixels(self, expected):
        """Return the pixels once they equal `expected`, or after a timeout of two seconds."""
        deadline = time.monotonic() + 2
        while (
            not np.array_equal(pixels := self.read_pixels(), expected)
            and time.monotonic() < deadline
        ):
            time.sleep(0.01)
        return pixels


@pytest.fixture
def xvfb(request, tmp_path_factory, monkeypatch):
    """1920x1200, unless parametrised indirectly with "WIDTHxHEIGHT". Use the driver "x11"."""
    directory = tmp_path_factory.mktemp("xvfb")
    size = getattr(request, "param", "1920x1200")
    command = ["Xvfb", "-displayfd", "1", "-screen", "0", f"{size}x24", "-fbdir", directory]
    command += ["-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as server:
        try:
            monkeypatch.setenv("DISPLAY", f":{int(server.stdout.readline())}")
            yield Xvfb(server, directory / "Xvfb_screen0")
        finally:
            server.terminate()
