"""The display process: `python screen_process.py DESCRIPTOR`. It imports no project module.

pygame holds the GIL while it waits for a flip, and KMSDRM may block indefinitely. In a separate
process that stalls no other thread, and the process can be killed.
"""

import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

# Left, top, width and height in pixels.
type _Area = tuple[int, int, int, int]


class Display:
    """The pygame window. The parent process calls its methods by name."""

    def open_window(self, number: int) -> tuple[int, int, int]:
        """Open screen `number` in full screen, and return (height, width, refresh rate in Hz)."""
        import pygame
        from pygame._sdl2 import video

        self._pygame: Any = pygame
        self._video: Any = video
        pygame.display.init()
        sizes = pygame.display.get_desktop_sizes()
        if number >= len(sizes):
            raise LookupError(f"screen {number} is not connected")
        centered_position = (video.WINDOWPOS_CENTERED | number,) * 2
        self._window = pygame.Window(
            "lmic-edge", sizes[number], centered_position, fullscreen_desktop=True
        )
        # SDL's software renderer would misplace some cell edges by a pixel.
        self._renderer = self._video.Renderer(self._window, accelerated=1, vsync=True)
        self._renderer.draw_color = (0, 0, 0, 255)
        pygame.mouse.set_visible(False)
        width, height = sizes[number]
        return height, width, pygame.display.get_desktop_refresh_rates()[number] or 60

    def show_cells(self, cells: bytes, columns_and_rows: tuple[int, int], area: _Area) -> float:
        """Scale the RGB bytes `cells` to `area`, and return the time after the flip."""
        self._pygame.event.clear()
        surface = self._pygame.image.frombytes(cells, columns_and_rows, "RGB")
        texture = self._video.Texture.from_surface(self._renderer, surface)
        # A present only queues its flip. The next one returns once that flip has happened.
        for _ in range(2):
            self._renderer.clear()
            texture.draw(dstrect=area)
            self._renderer.present()
        return time.monotonic()


def serve_requests(parent: Connection) -> None:
    """Respond to each (method, arguments) with (result, error message) until the pipe closes."""
    display = Display()
    response: tuple[object, str | None]
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = parent.recv()
            try:
                response = getattr(display, method)(*arguments), None
            except Exception as error:  # pygame's errors share no class.
                response = None, str(error)
            parent.send(response)


if __name__ == "__main__":
    # systemd signals every process of a service, and the parent has exposures left to show.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    serve_requests(Connection(int(sys.argv[1])))
