"""The first stage of the forward model: warp, gain and blur from screen cells to the scene.

The scene is the screen's image before the PSF, sampled in sensor bins. The footprint of cell i is a
box convolved with a Gaussian. With Phi the normal distribution function, its value at bin (y, x) is

    F[(y, x), i] = gain[i] * p(y - row[i], height) * p(x - column[i], width)
    p(t, w) = (Phi((t + w / 2) / sigma[i]) - Phi((t - w / 2) / sigma[i])) / w

The position, log gain and log blur are Legendre polynomials of the cell's position on the screen.
"""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy import sparse
from scipy.special import ndtr

from calibration.signals.patterns import Grid
from models_onnx.arrays import Floats

# The smallest blur variance, in square bins, that the bins can sample without aliasing. For a
# sharper rig, the fitted PSF absorbs the difference.
MIN_BLUR_VARIANCE = 0.4
FIELD_DEGREE = 5
_TRUNCATION_SIGMAS = 3.3
_MAX_BLUR_VARIANCE = 9.0
# On unusable images, a line search step can make cells enormous. This bounds the memory.
_MAX_MATRIX_ENTRIES = 20_000_000
_INITIAL_BLUR_VARIANCE = 0.3
_MAX_LOG_GAIN = 10
# The total padding of the scene along each axis, which leaves room for warp and blur.
_SCENE_PADDING_BINS = 18


def evaluate_legendre_basis(y: Floats, x: Floats, degree: int) -> Floats:
    """Return the 2-D Legendre basis up to total `degree` at (y, x), both in [-1, 1].

    The terms lie along a new last axis, lowest total degree first: 1, y, x, and so on.
    """
    y_terms, x_terms = legvander(y, degree), legvander(x, degree)
    terms = [y_terms[..., n - k] * x_terms[..., k] for n in range(degree + 1) for k in range(n + 1)]
    return np.stack(terms, axis=-1)


@dataclass(frozen=True)
class Geometry:
    """Polynomial maps over `field`, the modeled area of the screen.

    `maps` has shape (4, terms). Its rows are the coefficients of the scene row, the scene column,
    the log gain and the log of the blur variance above the minimum.
    """

    field: Grid
    scene_shape: tuple[int, int]
    maps: Floats

    @classmethod
    def from_linear_map(cls, field: Grid, bins_per_pixel: Floats) -> "Geometry":
        """Return a geometry with uniform gain and blur, and the 2x2 map `bins_per_pixel`."""
        linear_terms = bins_per_pixel * np.array([field.height, field.width]) / 2
        rows, columns = (
            2 * int(extent) + _SCENE_PADDING_BINS for extent in np.abs(linear_terms).sum(axis=1)
        )
        maps = np.zeros((4, (FIELD_DEGREE + 1) * (FIELD_DEGREE + 2) // 2))
        maps[:2, 0] = rows / 2, columns / 2
        maps[:2, 1:3] = linear_terms
        maps[3, 0] = np.log(_INITIAL_BLUR_VARIANCE)
        return cls(field, (rows, columns), maps)

    @property
    def bins_per_pixel(self) -> Floats:
        """The linear part of the warp: a 2x2 map from screen pixels to sensor bins."""
        return np.asarray(self.maps[:2, 1:3] * 2 / (self.field.height, self.field.width))

    def get_cell_bins(self, grid: Grid) -> Floats:
        """Return a cell's (height, width) in bins, as the upright box of equal variance."""
        edge_vectors = self.bins_per_pixel * (grid.cell_height, grid.cell_width)
        return np.asarray(np.hypot(edge_vectors[:, 0], edge_vectors[:, 1]))

    def evaluate_basis(self, grid: Grid) -> Floats:
        """Return the Legendre basis at each cell's center, with shape (cells, terms)."""
        field = self.field
        row, column = np.divmod(np.arange(grid.cells), grid.columns)
        y = (grid.top + (row + 0.5) * grid.cell_height - field.top) / field.height
        x = (grid.left + (column + 0.5) * grid.cell_width - field.left) / field.width
        return evaluate_legendre_basis(2 * y - 1, 2 * x - 1, FIELD_DEGREE)

    def compute_gain_and_blur(self, grid: Grid) -> tuple[Floats, Floats]:
        """Return each cell's total intensity, and its blur variance in square bins."""
        log_gain, log_blur = self.maps[2:] @ self.evaluate_basis(grid).T
        area = abs(np.linalg.det(self.bins_per_pixel)) * grid.cell_height * grid.cell_width
        blur_variance = MIN_BLUR_VARIANCE + np.exp(np.minimum(log_blur, np.log(_MAX_BLUR_VARIANCE)))
        return area * np.exp(np.minimum(log_gain, _MAX_LOG_GAIN)), blur_variance


class Footprints:
    """The sparse footprint matrix F, of shape (scene bins, cells), and its derivatives."""

    def __init__(self, geometry: Geometry, grid: Grid) -> None:
        centers = geometry.maps[:2] @ geometry.evaluate_basis(grid).T
        gain, blur_variance = geometry.compute_gain_and_blur(grid)
        self._gain = gain[:, None]
        self._excess_variance = blur_variance[:, None] - MIN_BLUR_VARIANCE
        sigma = np.sqrt(blur_variance)[:, None]
        self._profiles = []
        self._position_derivatives = []
        self._variance_derivatives = []
        indices = []
        for center, width, scene_size in zip(
            centers, geometry.get_cell_bins(grid), geometry.scene_shape, strict=True
        ):
            radius = int(np.ceil(width / 2 + _TRUNCATION_SIGMAS * np.quantile(sigma, 0.9)))
            radius = min(radius, int(np.sqrt(_MAX_MATRIX_ENTRIES / grid.cells) / 2))
            bins = np.rint(center)[:, None] + np.arange(-radius, radius + 1)
            upper_z, lower_z = (
                (bins - center[:, None] + edge) / sigma for edge in (width / 2, -width / 2)
            )
            upper_density, lower_density = (
                np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) for z in (upper_z, lower_z)
            )
            self._profiles.append((ndtr(upper_z) - ndtr(lower_z)) / width)
            self._position_derivatives.append((lower_density - upper_density) / (sigma * width))
            self._variance_derivatives.append(
                (lower_z * lower_density - upper_z * upper_density) / (2 * sigma**2 * width)
            )
            indices.append(np.clip(bins, 0, scene_size - 1).astype(np.int32))
        self._indices = indices[0][:, :, None] * geometry.scene_shape[1] + indices[1][:, None, :]
        self._shape = (int(np.prod(geometry.scene_shape)), grid.cells)
        self.matrix = self._assemble_matrix(self._compute_outer_products(*self._profiles))

    def compute_derivatives(self) -> list[sparse.csc_matrix]:
        """Return the derivative of F by the value of each of the four maps at the cell."""
        (row_profiles, column_profiles), position_derivatives, variance_derivatives = (
            self._profiles,
            self._position_derivatives,
            self._variance_derivatives,
        )
        log_blur_derivative = self._compute_outer_products(
            variance_derivatives[0] * self._excess_variance, column_profiles
        ) + self._compute_outer_products(
            row_profiles, variance_derivatives[1] * self._excess_variance
        )
        return [
            self._assemble_matrix(
                self._compute_outer_products(position_derivatives[0], column_profiles)
            ),
            self._assemble_matrix(
                self._compute_outer_products(row_profiles, position_derivatives[1])
            ),
            self.matrix,
            self._assemble_matrix(log_blur_derivative),
        ]

    def _compute_outer_products(self, row_profiles: Floats, column_profiles: Floats) -> Floats:
        """Return each cell's gain times the outer product of its two profiles."""
        weighted = (row_profiles * self._gain).astype(np.float32)
        return weighted[:, :, None] * column_profiles.astype(np.float32)[:, None, :]

    def _assemble_matrix(self, values: Floats) -> sparse.csc_matrix:
        column_starts = np.arange(0, values.size + 1, values[0].size, dtype=np.int32)
        return sparse.csc_matrix(
            (values.ravel(), self._indices.ravel(), column_starts), self._shape
        )
