"""A linear sketch of the optics, from which the recorder predicts a few projections.

The screen is divided into 4 x 4 regions, and each region and color has one direction in the space
of whitened measurements z. With the response A, its Gram matrix's mean eigenvalue e, and a matrix P
whose columns hold random signs on the cells of one region:

    D = A @ inv(A.T @ A + 3 * e * I) @ P      directions (Tikhonov-regularized equalization)
    S = A.T @ D                               weights
    p = x @ S / (1 + x @ brightening)         predicted projections of the cells x
    r = z @ D - g * p                         residuals, with a clipped least-squares gain g

P is scaled so that every cell of a region has about the same weight, however dim it is.
"""

from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Self

import numpy as np

from calibration.optics.system import FrontEnd, LinearSystem, Whitener
from calibration.signals.measurement import make_dct_matrix
from calibration.signals.patterns import Grid, Picture
from calibration.signals.settings import LinkSettings
from models_onnx.arrays import Floats
from models_onnx.npz import Arrays

REGIONS_PER_SIDE = 4
_EQUALIZATION_REGULARIZER = 3.0
# Ambient light lowers the normalized signal. Playback tolerates a gain within these limits.
_GAIN_LIMITS = (0.92, 1.08)


@dataclass(frozen=True)
class Sketch:
    """Random projections of the response matrix, which test an exposure without decoding it."""

    front_end: FrontEnd
    # D with shape (problems, coefficients, regions), S with shape (problems, cells, regions), and
    # each cell's contribution to the frame's brightness with shape (problems, cells).
    directions: Floats
    weights: Floats
    brightening: Floats

    @classmethod
    def from_system(cls, system: LinearSystem, grid: Grid, rng: np.random.Generator) -> Self:
        problem_count, cell_count, _ = system.basis.shape
        row, column = np.divmod(np.arange(cell_count) % grid.cells, grid.columns)
        region = row * REGIONS_PER_SIDE // grid.rows * REGIONS_PER_SIDE
        region += column * REGIONS_PER_SIDE // grid.columns
        # Colors that share a problem still get directions of their own.
        region += np.arange(cell_count) // grid.cells * REGIONS_PER_SIDE**2
        # Equalizing the strong modes keeps their model error from masking the weak modes.
        eigenvalues = system.eigenvalues.swapaxes(1, 2)
        equalizer = 1 / (eigenvalues + _EQUALIZATION_REGULARIZER * eigenvalues.mean())
        energy = np.square(system.basis) @ (eigenvalues * equalizer)
        is_in_region = region[:, None] == np.arange(region.max() + 1)
        patterns = (
            rng.choice([-1, 1], (problem_count, cell_count, 1)) * is_in_region / energy
        ).astype(np.float32)
        directions = _round_to_float16(
            system.response @ (equalizer * (system.basis.swapaxes(1, 2) @ patterns))
        )
        weights = system.basis @ (system.response.swapaxes(1, 2) @ directions)
        # The directions are already orthogonal to the nuisance subspaces.
        front_end = replace(system.front_end, whitener=replace(system.whitener, nuisances=()))
        return cls(front_end, directions, _round_to_float16(weights), system.brightness_weights)

    def predict_projections(self, picture: Picture, settings: LinkSettings) -> Floats:
        """Return p, shaped (problems, 1, regions), for a picture within the link's grid."""
        light = np.asarray(settings.screen_response, np.float32)[picture.levels]
        row_resampler, column_resampler = _make_resampling_matrices(picture.grid, settings.grid)
        cells = (2 * row_resampler @ light @ column_resampler.T - 1).reshape(
            len(self.weights), 1, -1
        )
        brightness = 1 + cells @ self.brightening[..., None]
        return np.asarray(cells @ self.weights / brightness)

    def compute_residuals(
        self, measurement: Floats, predicted: Floats, shifts_bins: Floats
    ) -> Floats:
        """Return r at each of `shifts_bins` (shifts, 2), with shape (shifts, colors, regions)."""
        rows, columns = self.front_end.whitener.mean.shape[1:]
        cropped = measurement[None, :, :rows, :columns]
        prepared = np.concatenate(
            [self.front_end.prepare_measurements(cropped, shift) for shift in shifts_bins], axis=1
        )
        projections = prepared @ self.directions
        gain = (projections * predicted).sum(axis=(0, 2), keepdims=True) / np.square(
            predicted
        ).sum()
        residuals = projections - gain.clip(*_GAIN_LIMITS) * predicted
        return np.asarray(
            residuals.swapaxes(0, 1).reshape(len(shifts_bins), -1, REGIONS_PER_SIDE**2)
        )

    def to_arrays(self) -> Arrays:
        front_end = self.front_end
        return {
            "sensor": np.array(front_end.sensor_shape, np.int64),
            "unmix": front_end.unmix.astype(np.float32),
            "mean": front_end.whitener.mean.astype(np.float32),
            "noise": front_end.whitener.noise.astype(np.float32),
            "directions": self.directions.astype(np.float16),
            "weights": self.weights.astype(np.float16),
            "brightening": self.brightening.astype(np.float32),
        }

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        whitener = Whitener(arrays["mean"], arrays["noise"], is_joint=len(arrays["weights"]) == 1)
        sensor_shape = tuple(arrays["sensor"].tolist())
        front_end = FrontEnd(sensor_shape, arrays["unmix"], whitener, len(arrays["weights"]))
        return cls(front_end, *(arrays[field.name].astype(np.float32) for field in fields(cls)[1:]))


def _round_to_float16(values: Floats) -> Floats:
    """Round `values` to the precision in which they are stored."""
    return values.astype(np.float16).astype(np.float32)


@lru_cache(maxsize=8)
def _make_resampling_matrices(displayed_grid: Grid, link_grid: Grid) -> tuple[Floats, Floats]:
    """Return the row and column matrices that resample `displayed_grid` to `link_grid`."""
    row_edges = (
        displayed_grid.top
        - link_grid.top
        + displayed_grid.cell_height * np.arange(displayed_grid.rows + 1)
    ) / link_grid.height
    column_edges = (
        displayed_grid.left
        - link_grid.left
        + displayed_grid.cell_width * np.arange(displayed_grid.columns + 1)
    ) / link_grid.width
    return _make_dct_resampling_matrix(row_edges, link_grid.rows), _make_dct_resampling_matrix(
        column_edges, link_grid.columns
    )


def _make_dct_resampling_matrix(edges: Floats, cell_count: int) -> Floats:
    """Return a matrix that resamples piecewise-constant values to `cell_count` equal cells.

    The input cells lie between `edges`, from 0 to 1. The first `cell_count` cosine coefficients,
    which are what remains after the optics' blur, are preserved.
    """
    frequency = np.arange(cell_count)[:, None]
    areas = np.diff(edges * np.sinc(frequency * edges))
    scale = np.sqrt(cell_count * np.minimum(frequency + 1, 2)) / np.sinc(
        frequency / (2 * cell_count)
    )
    return np.asarray(make_dct_matrix(cell_count, cell_count).T @ (scale * areas), np.float32)
