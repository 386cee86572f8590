"""Display patterns: grids of uniform cells on a black screen, and their constructors.

A screen response lists the relative intensity, from 0 to 1, of each of the 256 screen levels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from models_onnx.arrays import Bytes, Floats, Ints


@dataclass(frozen=True)
class Grid:
    """The layout of cells on the screen. Positions and cell sizes are in screen pixels."""

    rows: int
    columns: int
    top: int
    left: int
    cell_height: int
    cell_width: int

    @property
    def cells(self) -> int:
        return self.rows * self.columns

    @property
    def height(self) -> int:
        return self.rows * self.cell_height

    @property
    def width(self) -> int:
        return self.columns * self.cell_width

    def make_centered_grid(
        self, rows: int, columns: int, cell_height: int, cell_width: int
    ) -> "Grid":
        """Return a grid with the given layout and the same center as this one."""
        top = self.top + (self.height - rows * cell_height) // 2
        left = self.left + (self.width - columns * cell_width) // 2
        return Grid(rows, columns, top, left, cell_height, cell_width)

    def divide_area(self, rows: int, columns: int) -> "Grid":
        """Return the largest centered grid of `rows` x `columns` cells within this one's area."""
        return self.make_centered_grid(rows, columns, self.height // rows, self.width // columns)


@dataclass(frozen=True)
class Picture:
    """A display pattern. `levels` holds 8-bit RGB values, with shape (3, rows, columns)."""

    grid: Grid
    levels: Bytes


def make_binary_picture(grid: Grid, bits: Ints) -> Picture:
    """Return a picture with one bit per color and cell, in (color, row, column) order."""
    return Picture(grid, (bits * 255).astype(np.uint8).reshape(3, grid.rows, grid.columns))


def intensity_to_levels(intensity: Floats, screen_response: Sequence[float]) -> Bytes:
    """Return the 8-bit screen levels whose output is nearest to `intensity` (0 to 1)."""
    response = np.asarray(screen_response)
    return np.searchsorted((response[1:] + response[:-1]) / 2, intensity).astype(np.uint8)


def make_gray_picture(grid: Grid, intensity: Floats, screen_response: Sequence[float]) -> Picture:
    """Return a gray picture with the given `intensity` (0 to 1) in each cell."""
    levels = intensity_to_levels(intensity, screen_response)
    return Picture(
        grid, np.broadcast_to(levels.reshape(grid.rows, -1), (3, grid.rows, grid.columns))
    )


def make_solid_picture(area: Grid, color: tuple[int, int, int]) -> Picture:
    """Return a picture that fills `area` with one RGB color."""
    levels: Bytes = np.array(color, np.uint8).reshape(3, 1, 1)
    return Picture(area.divide_area(1, 1), levels)
