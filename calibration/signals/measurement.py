"""Sensor binning and the truncated two-dimensional DCT that turns an image into a measurement.

A bin is a square of sensor pixels. A measurement holds the low spatial frequencies of a binned
image X, which contain all of its signal:

    Y = C_rows @ X @ C_columns.T

Each C holds the first rows of the orthonormal DCT-II matrix. The shape of Y is called the window.
"""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from models_onnx.arrays import Floats

# The spectrum of a cell pattern extends this far past the grid's Nyquist frequency.
_BANDWIDTH_FACTOR = 1.08
# The window for gray cells is computed as if they spanned at most this many bins.
MAX_GRAY_CELL_BINS = 2.4


def bin_pixels(pixels: NDArray[Any], bin_size: int, mosaic_size: int = 1) -> Floats:
    """Average each site of the color mosaic over bins of `bin_size` x `bin_size` pixels.

    The result has shape (rows, mosaic_size, columns, mosaic_size). Pixels past the last whole bin
    are dropped. Rows are summed in the dtype of `pixels`, so the sum of `bin_size / mosaic_size`
    pixels must fit it.
    """
    rows = pixels.shape[0] // bin_size
    columns = pixels.shape[1] // bin_size
    tiles_per_bin = bin_size // mosaic_size
    bands = pixels[: rows * bin_size, : columns * bin_size].reshape(
        rows, tiles_per_bin, mosaic_size, columns * bin_size
    )
    sums = np.add.reduce(bands, axis=1, dtype=pixels.dtype).astype(np.float32)
    return np.asarray(
        sums.reshape(rows, mosaic_size, columns, bin_size)
        @ _make_averaging_matrix(tiles_per_bin, mosaic_size)
    )


@lru_cache(maxsize=4)
def _make_averaging_matrix(tiles_per_bin: int, mosaic_size: int) -> Floats:
    return np.tile(np.eye(mosaic_size, dtype=np.float32), (tiles_per_bin, 1)) / np.float32(
        tiles_per_bin**2
    )


def compute_dct_window(cell_bins: Floats, sensor_shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the DCT window for cells that span `cell_bins` (rows, columns) sensor bins."""
    rows, columns = np.minimum(_BANDWIDTH_FACTOR / cell_bins, 1) * sensor_shape
    return int(rows), int(columns)


def make_dct_matrix(frequency_count: int, sample_count: int, sample_shift: float = 0.0) -> Floats:
    """Return the first `frequency_count` rows of the orthonormal DCT-II matrix.

    With N = `sample_count`, entry (k, n) is sqrt(2 / N) * cos(pi * k * (n + 0.5 + sample_shift) /
    N), and row 0 is divided by sqrt(2).
    """
    angles = (
        np.outer(np.arange(frequency_count), np.arange(sample_count) + 0.5 + sample_shift)
        * np.pi
        / sample_count
    )
    matrix = np.cos(angles) * np.sqrt(2 / sample_count)
    matrix[0] /= np.sqrt(2)
    return np.asarray(matrix, np.float32)


_get_dct_matrix = lru_cache(maxsize=16)(make_dct_matrix)


def compute_dct(images: Floats, window: tuple[int, ...]) -> Floats:
    """Return the first `window` (rows, columns) coefficients of each image's 2-D DCT."""
    row_transform, column_transform = (
        _get_dct_matrix(frequency_count, bin_count)
        for frequency_count, bin_count in zip(window, images.shape[-2:], strict=True)
    )
    return np.asarray(row_transform @ images @ column_transform.T)


def compute_inverse_dct(measurements: Floats, sensor_shape: tuple[int, ...]) -> Floats:
    """Return the low-pass images of shape `sensor_shape` that have these DCT coefficients."""
    row_transform, column_transform = (
        _get_dct_matrix(frequency_count, bin_count)
        for frequency_count, bin_count in zip(measurements.shape[-2:], sensor_shape, strict=True)
    )
    return np.asarray(row_transform.T @ measurements @ column_transform)


def undo_shift(measurements: Floats, sensor_shape: tuple[int, ...], shift_bins: Floats) -> Floats:
    """Compensate `measurements` for an image translation of `shift_bins` (down, right)."""
    if not shift_bins.any():
        return measurements
    row_transform, column_transform = (
        _get_shift_matrix(frequency_count, bin_count, float(shift))
        for frequency_count, bin_count, shift in zip(
            measurements.shape[-2:], sensor_shape, shift_bins, strict=True
        )
    )
    return np.asarray(row_transform @ measurements @ column_transform.T)


# Consecutive exposures usually have the same shift.
@lru_cache(maxsize=32)
def _get_shift_matrix(frequency_count: int, bin_count: int, shift_bins: float) -> Floats:
    shifted = make_dct_matrix(frequency_count, bin_count, shift_bins)
    return np.asarray(_get_dct_matrix(frequency_count, bin_count) @ shifted.T)


def make_search_offsets(radius: int, step: float) -> Floats:
    """Return a square grid of offsets up to `radius * step` from 0, with shape (offsets, 2)."""
    return np.asarray((np.indices((2 * radius + 1,) * 2).reshape(2, -1).T - radius) * step)
