import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from calibration.signals.patterns import Grid, Picture
from edge.config import ScreenConfig
from edge.errors import HardwareError
from edge.rig.pi.screen import open_screen

X11 = ScreenConfig(driver="x11")


def make_random_picture(grid, random):
    return Picture(grid, random.integers(0, 256, (3, grid.rows, grid.columns), np.uint8))


def render_expected_pixels(picture, size):
    grid = picture.grid
    cells = picture.levels.repeat(grid.cell_height, 1).repeat(grid.cell_width, 2)
    pixels = np.zeros((3, *size), np.uint8)
    pixels[:, grid.top :, grid.left :][:, : cells.shape[1], : cells.shape[2]] = cells
    return pixels


@pytest.mark.parametrize(
    ("xvfb", "size", "renderer"),
    [
        ("1920x1200", (1200, 1920), "opengl"),
        ("1366x768", (768, 1366), "opengles2"),
        ("1080x1920", (1920, 1080), "opengles2"),
    ],
    indirect=["xvfb"],
)
@pytest.mark.slow
def test_framebuffer_matches_picture(xvfb, size, renderer, monkeypatch):
    monkeypatch.setenv("SDL_RENDER_DRIVER", renderer)
    random = np.random.default_rng(0)
    grids = [Grid(1, 1, 0, 0, *size)]
    for _ in range(6):
        cell = random.integers(1, 90, 2)
        counts = random.integers(np.array(size) // cell // 2, np.array(size) // cell + 1)
        corner = random.integers(0, size - counts * cell + 1)
        grids.append(Grid(*map(int, [*counts, *corner, *cell])))
    with open_screen(X11) as screen:
        assert screen.size == size
        for grid in grids:
            picture = make_random_picture(grid, random)
            before = time.monotonic()
            assert before < screen.show(picture) <= time.monotonic()
            expected = render_expected_pixels(picture, size)
            assert np.count_nonzero(xvfb.wait_for_pixels(expected) != expected) == 0, grid


@pytest.mark.parametrize("xvfb", ["640x480"], indirect=True)
def test_show_works_from_thread_and_rejects_out_of_bounds_grid(xvfb):
    random = np.random.default_rng(0)
    picture = make_random_picture(Grid(4, 5, 440, 590, 10, 10), random)
    with open_screen(X11) as screen, ThreadPoolExecutor(1) as other:
        other.submit(screen.show, picture).result()
        expected = render_expected_pixels(picture, screen.size)
        np.testing.assert_array_equal(xvfb.wait_for_pixels(expected), expected)
        with pytest.raises(HardwareError, match="does not fit the 640x480 screen"):
            screen.show(make_random_picture(Grid(4, 5, 441, 590, 10, 10), random))
    with pytest.raises(HardwareError, match="screen 1"), open_screen(ScreenConfig("x11", 1)):
        pass


@pytest.mark.parametrize("xvfb", ["640x480"], indirect=True)
def test_sdl_neither_prints_nor_swallows_sigterm(xvfb):
    script = """
import signal
from edge.config import ScreenConfig
from edge.rig.pi.screen import open_screen
with open_screen(ScreenConfig("x11")):
    signal.raise_signal(signal.SIGTERM)
"""
    result = subprocess.run([sys.executable, "-uc", script], capture_output=True)
    assert (result.returncode, result.stdout) == (-15, b"")


def test_missing_video_driver_raises_hardware_error(monkeypatch, tmp_path):
    """https://github.com/pygame/pygame/issues/3168"""
    monkeypatch.setattr("edge.rig.pi.drm.DRM_DIRECTORY", tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "offscreen")
    monkeypatch.setenv("SDL_KMSDRM_DEVICE_INDEX", "99")
    with pytest.raises(HardwareError, match="kmsdrm") as error_info, open_screen(ScreenConfig()):
        pass
    assert "multi-user.target" in error_info.value.hint and "fbtft" in error_info.value.hint


@pytest.mark.parametrize("xvfb", ["320x240"], indirect=True)
@pytest.mark.parametrize(
    ("signal_number", "message"),
    [(signal.SIGSTOP, "stopped responding"), (signal.SIGKILL, "crashed")],
)
@pytest.mark.slow
def test_hung_or_crashed_display_process_raises_and_restarts(xvfb, signal_number, message):
    picture = make_random_picture(Grid(2, 2, 0, 0, 8, 8), np.random.default_rng(0))
    with open_screen(X11) as screen:
        screen._process._child.send_signal(signal_number)
        default_timeout, screen.flip_timeout_seconds = screen.flip_timeout_seconds, 0.3
        with pytest.raises(HardwareError, match=message):
            screen.show(picture)
        screen.flip_timeout_seconds = default_timeout
        screen.show(picture)
        expected = render_expected_pixels(picture, screen.size)
        np.testing.assert_array_equal(xvfb.wait_for_pixels(expected), expected)


@pytest.mark.parametrize("xvfb", ["320x240"], indirect=True)
def test_blocked_flip_does_not_stall_other_threads(xvfb):
    picture = make_random_picture(Grid(2, 2, 0, 0, 8, 8), np.random.default_rng(0))
    with open_screen(X11) as screen, ThreadPoolExecutor(1) as other:
        # systemd sends this to every process of a stopping service.
        screen._process._child.terminate()
        with xvfb.suspend_server():
            flip = other.submit(screen.show, picture)
            time.sleep(0.3)
            assert not flip.done()
        flip.result()
