"""Desktop replacements for the button, the LED and the monitor of a simulated rig.

The preview window shows the simulated screen beside the sensor image.
"""

import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, cast

import numpy as np

from calibration.signals.patterns import Picture
from edge.errors import HardwareError
from edge.rig.drivers import translate_driver_errors
from edge.rig.preview import normalize_to_uint8
from edge.rig.protocols import ButtonEvent, Camera, Frame, LedPattern, Rig, Screen

_LED_MESSAGES = {
    LedPattern.READY: "( ) ready: Enter starts a recording",
    LedPattern.RECORDING: "(*) recording: Enter stops it",
    LedPattern.FINISHING: "(~) finishing",
    LedPattern.FAULT: "(!) fault",
}


class TerminalControls:
    """A `Button` that the Enter key clicks, and an `Led` that prints lines of text."""

    def __init__(self, print_line: Callable[[str], object]) -> None:
        self._print_line = print_line
        self._events: queue.SimpleQueue[ButtonEvent] = queue.SimpleQueue()
        self._pattern: LedPattern | None = None
        self._reader = threading.Thread(target=self._read_stdin, daemon=True)
        self._reader.start()

    @property
    def is_finished(self) -> bool:
        """Whether stdin is at EOF, all events are consumed and no recording is finishing."""
        has_pending_input = self._reader.is_alive() or not self._events.empty()
        return not has_pending_input and self._pattern is not LedPattern.FINISHING

    def click_button(self) -> None:
        """Queue a press and a release."""
        now = time.monotonic()
        for pressed in (True, False):
            self._events.put(ButtonEvent(pressed, now))

    def wait_for_event(self, timeout: float) -> ButtonEvent | None:
        try:
            return self._events.get(timeout=timeout)
        except queue.Empty:
            return None

    def set_pattern(self, pattern: LedPattern) -> None:
        if pattern is not self._pattern:
            self._pattern = pattern
            self._print_line(f"LED {_LED_MESSAGES[pattern]}")

    def _read_stdin(self) -> None:
        # A thread blocked on sys.stdin holds a lock that Python needs in order to exit.
        with suppress(OSError):
            while character := os.read(0, 1):
                if character == b"\n":
                    self.click_button()


_PANEL_HEIGHT, _CAPTION_HEIGHT, _PANEL_GAP = 380, 32, 12
_WINDOW_HINT = "run it on a desktop, after `pip install pygame-ce`; or leave out --window"


class _DeviceProxy:
    """A proxy for `device` that overrides the given methods."""

    def __init__(self, device: object, **methods: object) -> None:
        vars(self).update(methods, _device=device)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)


class PreviewWindow:
    """Previews the frames that are captured through `rig`, which any thread may use."""

    def __init__(self, pygame: Any, rig: Rig) -> None:
        self._pygame, self._wrapped_rig = pygame, rig
        self.rig = replace(
            rig,
            screen=cast(Screen, _DeviceProxy(rig.screen, show=self._show_picture)),
            camera=cast(Camera, _DeviceProxy(rig.camera, next_frame=self._fetch_frame)),
        )
        self.is_closed = False
        self._flips: deque[tuple[float, Picture]] = deque(maxlen=4)
        self._pending_preview: deque[tuple[Picture, Frame]] = deque(maxlen=1)

        self._scale = _PANEL_HEIGHT / rig.screen.size[0]
        _, rows, columns = rig.camera.shape
        self._screen_rect = pygame.Rect(
            0, _CAPTION_HEIGHT, rig.screen.size[1] * self._scale, _PANEL_HEIGHT
        )
        self._sensor_rect = self._screen_rect.move(self._screen_rect.width + _PANEL_GAP, 0)
        self._sensor_rect.width = _PANEL_HEIGHT * columns // rows
        self._canvas = pygame.display.set_mode(self._sensor_rect.bottomright)
        pygame.display.set_caption("lmic-edge: Enter is the button")
        self._canvas.fill("gray20")
        font = pygame.font.Font(None, 24)
        for area, caption in (
            (self._screen_rect, "the screen"),
            (self._sensor_rect, "what the sensor sees"),
        ):
            self._canvas.fill("black", area)
            self._canvas.blit(font.render(caption, True, "white"), (area.left + 8, 8))
        pygame.display.flip()

    def process_events(self, on_enter: Callable[[], object]) -> None:
        """Handle window events and draw the newest frame. macOS requires the main thread."""
        pygame = self._pygame
        events = pygame.event.get()
        for event in events:
            self.is_closed |= event.type == pygame.QUIT
            if event.type == pygame.KEYDOWN and event.key in (pygame.K_RETURN, pygame.K_KP_ENTER):
                on_enter()
        if self._pending_preview:
            picture, frame = self._pending_preview.pop()
            grid = picture.grid
            cells = pygame.Rect(
                np.array([grid.left, grid.top, grid.width, grid.height]) * self._scale
            )
            self._canvas.fill("black", self._screen_rect)
            self._draw_image(picture.levels, cells.move(self._screen_rect.topleft))
            self._draw_image(normalize_to_uint8(frame.image), self._sensor_rect)
        elif not events:
            return
        pygame.display.flip()

    def _draw_image(self, levels: Any, area: Any) -> None:
        surface = self._pygame.surfarray.make_surface(levels.T)
        self._canvas.blit(self._pygame.transform.scale(surface, area.size), area)

    def _show_picture(self, picture: Picture) -> float:
        shown_at = self._wrapped_rig.screen.show(picture)
        self._flips.append((shown_at, picture))
        return shown_at

    def _fetch_frame(self, exposed_after: float) -> Frame:
        frame = self._wrapped_rig.camera.next_frame(exposed_after)
        # The next picture may already be displayed, so select by the exposure's start time.
        exposure_start = frame.timestamp - frame.exposure_seconds
        self._pending_preview.extend(
            (picture, frame) for time, picture in self._flips if time <= exposure_start
        )
        return frame


@contextmanager
def open_preview_window(rig: Rig) -> Iterator[PreviewWindow]:
    os.environ.update(PYGAME_HIDE_SUPPORT_PROMPT="1", SDL_NO_SIGNAL_HANDLERS="1")
    with translate_driver_errors("cannot open a window", _WINDOW_HINT):
        import pygame

        pygame.display.init()
        pygame.font.init()
        if pygame.display.get_driver() == "offscreen" and "SDL_VIDEODRIVER" not in os.environ:
            raise HardwareError("cannot open a window: there is no desktop", hint=_WINDOW_HINT)
        window = PreviewWindow(pygame, rig)
    try:
        yield window
    finally:
        pygame.quit()
