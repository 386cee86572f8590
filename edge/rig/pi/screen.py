"""The screen driver, on pygame-ce. It uploads one pixel per cell, and the GPU scales them."""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib import metadata
from multiprocessing import Pipe
from typing import Any

import numpy as np

from calibration.signals.patterns import Grid, Picture
from edge.config import ScreenConfig
from edge.errors import HardwareError
from edge.rig.drivers import STOP_SERVICE_HINT, translate_driver_errors
from edge.rig.pi import screen_process
from edge.rig.pi.drm import locate_screen

_DRAW_SECONDS = 0.005
# Allows for loading Mesa from the SD card with a cold cache.
_OPEN_TIMEOUT_SECONDS = 20.0
_FLIP_TIMEOUT_SECONDS = 5.0
_EXIT_TIMEOUT_SECONDS = 5.0
_SDL_ENVIRONMENT = {
    "PYGAME_HIDE_SUPPORT_PROMPT": "1",
    # SDL would otherwise handle SIGTERM, and take Ctrl-C away from the console.
    "SDL_NO_SIGNAL_HANDLERS": "1",
    "SDL_INPUT_LINUX_KEEP_KBD": "1",
    "SDL_RENDER_SCALE_QUALITY": "nearest",
}
_KMSDRM_HINT = (
    "connect an HDMI or DSI screen and switch it on (an SPI panel under fbtft cannot be used); "
    "leave the desktop with "
    "`sudo systemctl set-default multi-user.target` and a reboot; "
    f"join the groups video and render; {STOP_SERVICE_HINT}"
)


class _DisplayProcess:
    """A child process that runs `screen_process`, and the pipe for calling it."""

    def __init__(self, sdl_variables: dict[str, str]) -> None:
        self._connection, child_connection = Pipe()
        with child_connection:
            self._child = subprocess.Popen(
                [sys.executable, "-P", screen_process.__file__, str(child_connection.fileno())],
                env=os.environ | _SDL_ENVIRONMENT | sdl_variables,
                pass_fds=[child_connection.fileno()],
                # Only the parent should receive Ctrl-C.
                start_new_session=True,
            )

    def call_method(self, timeout_seconds: float, method: str, *arguments: object) -> Any:
        """Call `method` of the child's `Display`. Kill the child after `timeout_seconds`."""
        try:
            self._connection.send((method, arguments))
            if not self._connection.poll(timeout_seconds):
                self._child.kill()
                raise RuntimeError(
                    f"the display process stopped responding for {timeout_seconds:g} s"
                )
            result, error_message = self._connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError("the display process crashed") from None
        if error_message is not None:
            raise RuntimeError(error_message)
        return result

    def close(self) -> None:
        self._connection.close()
        try:
            self._child.wait(_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(_EXIT_TIMEOUT_SECONDS)


class PygameScreen:
    """A thread-safe `Screen`. After a failure, the next `show` restarts the display process."""

    size: tuple[int, int]
    flip_seconds: float

    def __init__(self, config: ScreenConfig) -> None:
        self._config, self._lock = config, threading.Lock()
        self.flip_timeout_seconds = _FLIP_TIMEOUT_SECONDS
        self._process: _DisplayProcess | None = None

    def show(self, picture: Picture) -> float:
        driver, grid = self._config.driver, picture.grid
        hint = _KMSDRM_HINT if driver == "kmsdrm" else "check driver under [screen] in lmic.toml"
        with (
            self._lock,
            translate_driver_errors(f"cannot draw on the screen through {driver}", hint),
        ):
            try:
                process = self._process or self._start_process()
                self._check_grid_bounds(grid)
                cells = np.moveaxis(picture.levels, 0, 2).tobytes()
                area = grid.left, grid.top, grid.width, grid.height
                shape = grid.columns, grid.rows
                return float(
                    process.call_method(self.flip_timeout_seconds, "show_cells", cells, shape, area)
                )
            except BaseException:
                # A late response would be mistaken for the response to the next request.
                self.close()
                raise

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.close()

    def _start_process(self) -> _DisplayProcess:
        # An explicit driver keeps SDL from falling back to its invisible "offscreen" one.
        sdl_variables, display_index = {"SDL_VIDEODRIVER": self._config.driver}, self._config.number
        if self._config.driver == "kmsdrm" and (location := locate_screen(self._config.number)):
            card_index, display_index = location
            sdl_variables["SDL_KMSDRM_DEVICE_INDEX"] = str(card_index)
        self._process = _DisplayProcess(sdl_variables)
        height, width, refresh_hz = self._process.call_method(
            _OPEN_TIMEOUT_SECONDS, "open_window", display_index
        )
        # KMSDRM waits only in the second of the two presents; a desktop may wait in both.
        vsync_count = 1 if self._config.driver == "kmsdrm" else 2
        self.size, self.flip_seconds = (height, width), vsync_count / refresh_hz + _DRAW_SECONDS
        return self._process

    def _check_grid_bounds(self, grid: Grid) -> None:
        height, width = self.size
        if not (0 <= grid.top <= height - grid.height and 0 <= grid.left <= width - grid.width):
            raise HardwareError(
                f"the picture does not fit the {width}x{height} screen",
                hint="reconnect the screen that was calibrated, or run `lmic-edge calibrate-psf`",
            )


@contextmanager
def open_screen(config: ScreenConfig) -> Iterator[PygameScreen]:
    if not any(metadata.distributions(name="pygame-ce")):
        raise HardwareError(
            "pygame-ce is not installed, and plain pygame's wheels lack KMSDRM",
            hint="`pip uninstall pygame`, then `pip install pygame-ce`; on a Raspberry Pi, "
            "`sudo make install`",
        )
    with closing(PygameScreen(config)) as screen:
        screen.show(Picture(Grid(1, 1, 0, 0, 1, 1), np.zeros((3, 1, 1), np.uint8)))
        yield screen
