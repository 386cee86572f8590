"""Construction of a grid's whitened, diagonalized linear system from the optical model."""

import math
from dataclasses import replace

import numpy as np
from scipy import fft, linalg

from calibration.optics.model import OpticalModel, make_subcell_forward_operator
from calibration.optics.system import LinearSystem, Whitener
from calibration.signals.measurement import compute_dct, compute_inverse_dct
from calibration.signals.patterns import Grid
from models_onnx.arrays import Floats

_PATTERN_BATCH_SIZE = 24
_ROW_BATCH_SIZE = 1024


def build_color_system(
    model: OpticalModel, unmix: Floats, grid: Grid, whitener: Whitener, exposure_seconds: float
) -> LinearSystem:
    """Return the system of exact mode, with one unknown per cell and color."""
    patterns = np.eye(grid.cells, dtype=np.float32)
    if not model.is_joint:
        response, brightness_weights = _compute_responses(
            model, grid, patterns, whitener, exposure_seconds
        )
        return _build_system(model, unmix, whitener, response, brightness_weights.T)
    response = np.empty((1, whitener.mean.size, 3, grid.cells), np.float32)
    brightness_weights = np.empty((1, 3, grid.cells), np.float32)
    for color in range(3):
        color_response, color_weights = _compute_responses(
            model.select_screen_color(color), grid, patterns, whitener, exposure_seconds
        )
        response[0, :, color], brightness_weights[0, color] = (
            color_response.reshape(-1, grid.cells),
            color_weights[:, 0],
        )
    response = response.reshape(1, whitener.mean.size, -1)
    return _build_system(model, unmix, whitener, response, brightness_weights.reshape(1, -1))


def build_gray_system(
    model: OpticalModel, unmix: Floats, grid: Grid, whitener: Whitener, exposure_seconds: float
) -> LinearSystem:
    """Return the system of analog mode: one problem, with one gray unknown per cell.

    The unknowns are restricted to the DCT patterns of `grid` that the measurement window resolves.
    """
    window_fraction = np.array(whitener.mean.shape[1:]) / model.sensor_shape
    frequencies_per_pixel = np.hypot(*(model.geometry.bins_per_pixel * window_fraction[:, None]))
    grid_shape = grid.rows, grid.columns
    frequency_shape = [
        min(cell_count, int(pixel_count * limit))
        for cell_count, pixel_count, limit in zip(
            grid_shape, (grid.height, grid.width), frequencies_per_pixel, strict=True
        )
    ]

    def to_cells(coefficients: Floats) -> Floats:
        """Map rows of DCT coefficients to rows of cells, by two products along the grid's axes."""
        pictures = compute_inverse_dct(coefficients.reshape(-1, *frequency_shape), grid_shape)
        return pictures.reshape(len(pictures), -1)

    patterns = to_cells(np.eye(math.prod(frequency_shape), dtype=np.float32))
    with fft.set_workers(-1):
        response, brightness_weights = _compute_responses(
            model, grid, patterns, whitener, exposure_seconds
        )
    del patterns  # This reduces peak memory.
    response = response.reshape(1, -1, len(brightness_weights))
    system = _build_system(model, unmix, whitener, response, brightness_weights.mean(axis=1)[None])
    basis = np.ascontiguousarray(to_cells(system.basis[0].T).T[None])
    return replace(system, basis=basis, brightness_weights=to_cells(system.brightness_weights))


def _compute_responses(
    model: OpticalModel, grid: Grid, patterns: Floats, whitener: Whitener, exposure_seconds: float
) -> tuple[Floats, Floats]:
    """Return the whitened response and the brightness of each of `patterns` (n, cells).

    The shapes are (colors, coefficients, n) and (n, colors).
    """
    forward = make_subcell_forward_operator(model, grid)
    whitened = np.empty((len(whitener.mean), whitener.mean[0].size, len(patterns)), np.float32)
    brightness_weights = np.empty((len(patterns), len(whitened)), np.float32)
    for start in range(0, len(patterns), _PATTERN_BATCH_SIZE):
        batch = slice(start, start + _PATTERN_BATCH_SIZE)
        # A cell value of 1 is half of the screen's full intensity above the mean.
        images = forward(patterns[batch, None] * np.float32(exposure_seconds / 2))
        measured = compute_dct(images, whitener.mean.shape[1:])
        whitened[..., batch] = whitener.whiten(measured).transpose(1, 2, 0)
        brightness_weights[batch] = whitener.estimate_brightness(measured)
    return whitened, brightness_weights


def _build_system(
    model: OpticalModel,
    unmix: Floats,
    whitener: Whitener,
    response: Floats,
    brightness_weights: Floats,
) -> LinearSystem:
    basis, eigenvalues = diagonalize_response(response)
    return LinearSystem(
        model.sensor_shape, unmix, whitener, basis, eigenvalues, response, brightness_weights
    )


def diagonalize_response(response: Floats) -> tuple[Floats, Floats]:
    """Return the eigenvectors V and the eigenvalues of A.T @ A, where A is `response`.

    `response` has shape (problems, coefficients, patterns). To save memory, it is overwritten with
    A @ V.
    """
    eigenvectors = np.stack(
        [linalg.eigh(matrix.T @ matrix, driver="evd")[1] for matrix in response]
    )
    for start in range(0, response.shape[1], _ROW_BATCH_SIZE):
        rows = response[:, start : start + _ROW_BATCH_SIZE]
        rows[:] = rows @ eigenvectors
    # In float32, the squared column norms are more accurate than eigh's smallest eigenvalues.
    eigenvalues = np.einsum("pmr,pmr->pr", response, response)[:, None]
    return np.ascontiguousarray(eigenvectors), eigenvalues
