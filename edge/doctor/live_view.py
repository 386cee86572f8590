"""Draws the sensor image of `doctor --aim` in a terminal, with 256-color escape sequences."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

import numpy as np
from PIL import Image

from edge.rig.preview import normalize_to_uint8
from models_onnx.arrays import Floats

# The upper half block: the foreground color is one pixel, and the background is the one below.
_HALF_BLOCK = "\u2580"
_FIRST_GRAY_INDEX, _GRAY_COUNT = 232, 24
# The image keeps its size while the length of the text changes.
_TEXT_LINE_COUNT = 5
_ENTER_ALTERNATE_SCREEN = b"\x1b[?1049h\x1b[?25l"
_LEAVE_ALTERNATE_SCREEN = b"\x1b[0m\x1b[?25h\x1b[?1049l"
_CURSOR_HOME, _ERASE_LINE_END, _ERASE_BELOW, _RESET_COLORS = "\x1b[H", "\x1b[K", "\x1b[J", "\x1b[0m"


@contextmanager
def open_alternate_screen(terminal: BinaryIO) -> Iterator[None]:
    """Use the alternate screen, which keeps a diffuser's secret PSF out of the scrollback."""
    try:
        terminal.write(_ENTER_ALTERNATE_SCREEN)
        terminal.flush()
        yield
    finally:
        # A dropped SSH connection leaves no terminal to restore.
        with suppress(OSError):
            terminal.write(_LEAVE_ALTERNATE_SCREEN)
            terminal.flush()


def render_frame(
    image: Floats | None, paragraphs: list[str], column_count: int, line_count: int
) -> bytes:
    """Return UTF-8 that redraws the terminal with `image` above `paragraphs`, and never scrolls."""
    # Erasing after a character in the last column would erase that character.
    width = max(column_count - 1, 1)
    text_lines = [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, width)]
    image_line_count = line_count - max(len(text_lines), _TEXT_LINE_COUNT)
    image_lines = [] if image is None else _render_image(image, width, image_line_count)
    lines = [*image_lines, *text_lines][:line_count]
    return (_CURSOR_HOME + f"{_ERASE_LINE_END}\n".join(lines) + _ERASE_BELOW).encode()


def _render_image(image: Floats, column_count: int, line_count: int) -> list[str]:
    """Return `image`, shaped (3, rows, columns), as lines of half blocks that fit the area."""
    gray = Image.fromarray(normalize_to_uint8(image.mean(axis=0, keepdims=True))[0])
    scale = min(column_count / gray.width, 2 * line_count / gray.height)
    width, height = int(gray.width * scale), round(gray.height * scale) // 2 * 2
    if min(width, height) < 1:
        return []
    levels = np.array(gray.resize((width, height), Image.Resampling.HAMMING), int)
    color_indices = _FIRST_GRAY_INDEX + levels * _GRAY_COUNT // 256
    return [
        "".join(
            f"\x1b[38;5;{upper};48;5;{lower}m{_HALF_BLOCK}"
            for upper, lower in zip(upper_row, lower_row, strict=True)
        )
        + _RESET_COLORS
        for upper_row, lower_row in zip(color_indices[::2], color_indices[1::2], strict=True)
    ]
