"""The `camera_board` fixture: the installed picamera2 on top of a fake libcamera."""

import importlib
import sys

import pytest

from tests.support import fake_libcamera


@pytest.fixture
def camera_board(monkeypatch):
    """Yield the fake `Board` to which the camera is connected."""
    monkeypatch.setattr(fake_libcamera, "board", fake_libcamera.Board())
    monkeypatch.setitem(sys.modules, "libcamera", fake_libcamera)
    with pytest.MonkeyPatch.context() as import_patch:
        for name, stub in fake_libcamera.create_stub_modules().items():
            import_patch.setitem(sys.modules, name, stub)
        module = importlib.import_module("picamera2.picamera2")
    monkeypatch.setattr(module, "DmaAllocator", fake_libcamera.Allocator)
    yield fake_libcamera.board
    for name in [name for name in sys.modules if name.partition(".")[0] == "picamera2"]:
        del sys.modules[name]
