"""Prediction, from the optical model, of the grid and exposure with the highest bit rate."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from calibration.optics.model import OpticalModel
from calibration.procedure.characterization import MIN_EXPOSURE_SECONDS
from calibration.procedure.coding import MAX_CODE_RATE, TARGET_MARGIN_DB
from calibration.signals.measurement import compute_dct, compute_dct_window
from calibration.signals.patterns import Grid
from models_onnx.arrays import Floats

# The limit per color. Decoding time and key size grow with its square.
MAX_CELL_COUNT = 1200
# The achievable code rate is this far below the channel capacity, in bits per cell.
_CODING_GAP = 0.09
# Lower code rates need too much storage.
_MIN_CODE_RATE = 0.6
# The entries of the key's matrices, which with its other arrays must fit its 64 MiB limit.
_MAX_MATRIX_ENTRIES = 29_000_000
_MIN_CELLS_PER_SIDE = 6
# The field is sampled in this many tiles per side.
_TILES_PER_SIDE = 8
# DCT coefficients per side of a frequency band.
_BAND_WIDTH = 5
# Candidate fractions of the field that the grid covers along each axis.
_FILL_FRACTIONS = (1.0, 0.9, 0.8, 0.7, 0.55)
# Sample frequencies up to the grid's Nyquist frequency, in cycles per cell.
_CELL_FREQUENCIES = (np.arange(5) + 0.5) / 10


@dataclass(frozen=True)
class LinkPlan:
    grid: Grid
    exposure_seconds: float
    code_rate: float


class LinkPlanner:
    """Predicts link capacity by treating the optics as a convolution within each tile.

    The linear MMSE equalizer of a convolution has a closed form. Over the frequencies f of a grid,

        SINR = 1 / mean(1 / (1 + SNR(f))) - 1

    The capacity per cell is that of a binary-input Gaussian channel at this SINR.
    """

    def __init__(self, model: OpticalModel, noise_power: Floats) -> None:
        """Analyze `model`, given each color's `noise_power` per bin in a 1 s exposure."""
        self._geometry, self._sensor_shape = model.geometry, model.sensor_shape
        self._color_block_count = 9 if model.is_joint else 3
        grams = _compute_point_grams(model, noise_power * 10 ** (TARGET_MARGIN_DB / 10))
        eigenvalues, eigenvectors = np.linalg.eigh(grams)
        self._eigenvalues = np.maximum(eigenvalues, 0).astype(np.float32)
        self._squared_eigenvectors = np.square(eigenvectors).astype(np.float32)

    def plan_link(
        self,
        max_exposure_seconds: float,
        overhead_seconds: float,
        max_cells: int,
        error_rate: float,
        safety_factor: float,
    ) -> LinkPlan | None:
        """Return the plan with the highest predicted bit rate, or None if none is feasible.

        `error_rate` is the ratio of model error to noise in a 1 s exposure. More light reduces only
        the noise, so an exposure of t seconds is worth

            t / (1 + error_rate * t) / safety_factor
        """
        field = self._geometry.field
        # Shorter exposures would suffer from a backlight's pulse-width dimming.
        exposures = np.geomspace(
            min(4 * MIN_EXPOSURE_SECONDS, max_exposure_seconds), max_exposure_seconds, 10
        )
        effective_exposures = (exposures / (1 + error_rate * exposures) / safety_factor).astype(
            np.float32
        )
        pixels_per_bin = 1 / np.hypot(*self._geometry.bins_per_pixel)
        cell_sizes = [
            np.unique((np.geomspace(1.7, 9, 18) * n).round().astype(int)) for n in pixels_per_bin
        ]
        best_rate, best_plan = 0.0, None
        for height, width in itertools.product(*(sizes.tolist() for sizes in cell_sizes)):
            cell_bins = self._geometry.get_cell_bins(Grid(1, 1, 0, 0, height, width))
            coefficient_count = math.prod(compute_dct_window(cell_bins, self._sensor_shape))
            capacities = self._compute_capacities(height * width, cell_bins, effective_exposures)
            for vertical_fill, horizontal_fill in itertools.product(
                _FILL_FRACTIONS, _FILL_FRACTIONS
            ):
                shape = (
                    int(field.height * vertical_fill / height),
                    int(field.width * horizontal_fill / width),
                )
                cell_count = math.prod(shape)
                entry_count = (
                    self._color_block_count * cell_count * (cell_count + coefficient_count)
                )
                if (
                    min(shape) < _MIN_CELLS_PER_SIDE
                    or cell_count > max_cells
                    or entry_count > _MAX_MATRIX_ENTRIES
                ):
                    continue
                capacity = _compute_tile_coverage(vertical_fill) @ (
                    _compute_tile_coverage(horizontal_fill) @ capacities
                )
                code_rate = np.minimum(capacity - _CODING_GAP, MAX_CODE_RATE)
                bit_rates = cell_count * code_rate / (exposures + overhead_seconds)
                bit_rates[code_rate < _MIN_CODE_RATE] = 0
                if bit_rates.max() > best_rate:
                    best_rate = bit_rates.max()
                    grid = field.make_centered_grid(*shape, height, width)
                    best_index = bit_rates.argmax()
                    best_plan = LinkPlan(
                        grid, round(float(exposures[best_index]), 4), float(code_rate[best_index])
                    )
        return best_plan

    def _compute_capacities(self, cell_area: int, cell_bins: Floats, exposures: Floats) -> Floats:
        """Return bits per cell and color, with shape (tile rows, tile columns, exposures)."""
        rows, columns = (
            np.minimum(2 * _CELL_FREQUENCIES / size * n / _BAND_WIDTH, n // _BAND_WIDTH - 1).astype(
                np.intp
            )
            for size, n in zip(cell_bins, self._sensor_shape, strict=True)
        )
        box_power = np.outer(np.sinc(_CELL_FREQUENCIES), np.sinc(_CELL_FREQUENCIES)) ** 2
        box_power = (box_power * (cell_area / 2) ** 2 / cell_bins.prod()).astype(np.float32)
        band_index = (slice(None), slice(None), rows[:, None], columns)
        snr = (self._eigenvalues[band_index] * box_power[..., None])[..., None] * exposures
        sinr = np.maximum(
            1 / (self._squared_eigenvectors[band_index] @ (1 / (1 + snr))).mean(axis=(2, 3)) - 1, 0
        )
        # A closed-form approximation of the J function, the capacity of a binary-input Gaussian
        # channel.
        return np.asarray(((1 - 2 ** (-0.3073 * (4 * sinr) ** 0.8935)) ** 1.1064).mean(axis=2))


def _compute_point_grams(model: OpticalModel, noise_power: Floats) -> Floats:
    """Return the Gram matrix of one screen pixel's three colors, per tile and frequency band.

    The shape is (tile rows, tile columns, band rows, band columns, 3, 3).
    """
    tiles = model.geometry.field.divide_area(_TILES_PER_SIDE, _TILES_PER_SIDE)
    rows, columns = (n // _BAND_WIDTH for n in model.sensor_shape)
    grams = []
    for row, column in itertools.product(range(_TILES_PER_SIDE), repeat=2):
        top = tiles.top + int((row + 0.5) * tiles.cell_height)
        left = tiles.left + int((column + 0.5) * tiles.cell_width)
        images = model.make_forward_operator(Grid(1, 1, top, left, 1, 1))(np.eye(3)[..., None])
        coefficients = (
            compute_dct(images, (rows * _BAND_WIDTH, columns * _BAND_WIDTH))
            / np.sqrt(noise_power)[:, None, None]
        )
        bands = coefficients.reshape(3, 3, rows, _BAND_WIDTH, columns, _BAND_WIDTH)
        grams.append(np.einsum("sciajb,tciajb->ijst", bands, bands) / _BAND_WIDTH**2)
    return np.asarray(
        np.reshape(grams, (_TILES_PER_SIDE, _TILES_PER_SIDE, *grams[0].shape))
        * np.prod(model.sensor_shape)
    )


def _compute_tile_coverage(fill: float) -> Floats:
    """Return the fraction of a centered grid that lies in each tile along one axis."""
    edges = np.clip(np.linspace(-1, 1, _TILES_PER_SIDE + 1), -fill, fill)
    return np.asarray(np.diff(edges) / (2 * fill))
