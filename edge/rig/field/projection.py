"""Projects the monitor onto the sensor plane, as a lattice of point sources with Gaussian spots."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import sparse
from scipy.special import ndtr

from calibration.signals.patterns import Picture
from edge.rig.field import rays
from edge.rig.field.disturbance import Placement
from edge.rig.field.parameters import FieldRigParameters
from edge.rig.sim.propagation import MM_PER_PX
from models_onnx.arrays import Floats

# Under the 3 px of blur that every ray has, samples this far apart alias by less than 0.2%.
_STEP_PX = 8 / 3
# Each source averages the screen under a Gaussian with this sigma, which is part of the blur.
_SOURCE_SIGMA_STEPS = 0.72
# The smallest spot variance, in steps squared, that the samples can represent.
_MIN_SPOT_VARIANCE = 0.4
_SPOT_RADIUS_SIGMAS = 3.9

# (top, bottom, left, right) in the source lattice. Bottom and right are exclusive.
type SourceWindow = tuple[int, int, int, int]


@dataclass(frozen=True)
class PointSources:
    """The sources in `window`. `intensity` is (rows, columns, colors), above the black level."""

    window: SourceWindow
    intensity: Floats


@dataclass(frozen=True)
class ScenePatch:
    """The samples that a window of sources illuminates, and the properties of the rays there."""

    spot_matrix: sparse.csr_matrix
    down_px: Floats
    right_px: Floats
    closed_transmission: Floats
    crosstalk: Floats
    # The PSF's strain relative to the on-axis PSF: vertical, horizontal and shear.
    stretch: Floats

    def project_sources(self, intensity: Floats) -> Floats:
        """Map (source rows, source columns, pictures) to (pictures, sample rows, columns)."""
        samples = self.spot_matrix @ intensity.reshape(self.spot_matrix.shape[1], -1)
        return np.ascontiguousarray(samples.T).reshape(-1, *self.closed_transmission.shape)


class ScreenProjection:
    """The sparse linear map from point sources to scene samples, for one placement."""

    def __init__(self, parameters: FieldRigParameters, placement: Placement) -> None:
        self._parameters = parameters
        monitor = parameters.monitor
        self.gap_mm = parameters.gap_mm * placement.gap_factor
        distance_mm = monitor.distance_mm + placement.monitor_mm[2]
        if distance_mm < monitor.distance_mm / 2:
            raise ValueError(f"the monitor must stay at least {monitor.distance_mm / 2} mm away")
        self.magnification = 1 + self.gap_mm / distance_mm

        step_mm = _STEP_PX * MM_PER_PX * distance_mm / self.gap_mm
        self._step_pixels = step_mm / monitor.pixel_mm
        self._screen_shape = monitor.height, monitor.width
        counts = [int(np.ceil(n / self._step_pixels / 2)) + 3 for n in self._screen_shape]
        steps = [np.arange(-n, n + 1) for n in counts]
        self._source_pixels = [
            offsets * self._step_pixels + n / 2
            for offsets, n in zip(steps, self._screen_shape, strict=True)
        ]
        # The vertical position of each source row on the screen, from 0 to 1.
        self.row_positions = np.clip(self._source_pixels[0] / monitor.height, 0, 1)

        lattice_mm = np.stack(np.meshgrid(*steps, indexing="ij"), axis=-1) * step_mm
        slope, depth, flux = rays.trace_rays(parameters, placement, lattice_mm)
        displacement_px, jacobian = rays.compute_refraction_px(parameters, self.gap_mm, slope)
        landing = (displacement_px + rays.compute_warp_px(parameters, slope)) / _STEP_PX
        source_jacobian = _SOURCE_SIGMA_STEPS * np.stack(
            [np.gradient(landing, axis=n) for n in (0, 1)], axis=-1
        )
        covariance = rays.compute_blur_covariance(
            parameters, slope
        ) / _STEP_PX**2 - source_jacobian @ source_jacobian.swapaxes(-1, -2)
        covariance += np.maximum(
            _MIN_SPOT_VARIANCE - _compute_min_eigenvalue(covariance), 0
        ) * np.eye(2)

        radius = np.ceil(_SPOT_RADIUS_SIGMAS * np.sqrt(np.diagonal(covariance, 0, -2, -1))).astype(
            int
        )
        self._half_shape = (np.abs(np.rint(landing)).max((0, 1)) + radius.max((0, 1))).astype(int)
        self.half_extent_px = self._half_shape * _STEP_PX
        self._shape = tuple(2 * self._half_shape + 1)
        rows = zip(landing + self._half_shape, covariance, radius, strict=True)
        spots = sparse.vstack([_build_spot_matrix(*row, self._shape) for row in rows], format="csr")

        # A ray through the mask's rim has a slightly different slope, so it is bent differently.
        stretch = (np.eye(2) + jacobian * MM_PER_PX / depth[..., None, None]) / self.magnification
        ray_properties = [
            np.ones_like(depth),
            rays.compute_closed_transmission(parameters, slope) * (not parameters.diffuser),
            rays.compute_crosstalk(parameters, slope),
            stretch[..., 0, 0] - 1,
            stretch[..., 1, 1] - 1,
            stretch[..., 0, 1],
        ]
        sums = spots.T @ np.stack(ray_properties, axis=-1).reshape(flux.size, -1).astype(np.float32)
        self._ray_properties = (sums.T[1:] / np.maximum(sums.T[0], 1e-12)).reshape(-1, *self._shape)
        spots.data *= np.repeat((flux * step_mm**2).ravel(), np.diff(spots.indptr))
        self._spot_matrix = spots
        self._patches: dict[SourceWindow, ScenePatch] = {}

    def sample_sources(self, picture: Picture) -> PointSources:
        grid = picture.grid
        top, down = self._compute_cell_weights(0, grid.top, grid.rows, grid.cell_height)
        left, right = self._compute_cell_weights(1, grid.left, grid.columns, grid.cell_width)
        settings = self._parameters.reference
        intensity = _build_gamma_table(settings.screen_gamma, settings.screen_black)[picture.levels]
        window = top, top + len(down), left, left + len(right)
        return PointSources(window, np.moveaxis(down @ intensity @ right.T, 0, -1))

    def get_patch(self, window: SourceWindow) -> ScenePatch:
        """Return the patch for `window`. The two most recently built patches are cached."""
        if window not in self._patches:
            if len(self._patches) > 1:
                del self._patches[next(iter(self._patches))]
            self._patches[window] = self._build_patch(*window)
        return self._patches[window]

    def _build_patch(self, top: int, bottom: int, left: int, right: int) -> ScenePatch:
        sources = np.add.outer(
            np.arange(top, bottom) * len(self._source_pixels[1]), range(left, right)
        )
        spots = self._spot_matrix[sources.ravel()].T.tocsr()
        is_illuminated = np.diff(spots.indptr).reshape(self._shape) > 0
        rows, columns = (
            np.arange(indices[0], indices[-1] + 1)
            for indices in (
                np.flatnonzero(is_illuminated.any(axis=1)),
                np.flatnonzero(is_illuminated.any(axis=0)),
            )
        )
        # Samples outside the box are empty, so dropping them moves no entry.
        starts = spots.indptr[np.add.outer(rows * self._shape[1], columns).ravel()]
        csr_arrays = spots.data, spots.indices, np.append(starts, spots.indptr[-1:])
        ray_properties = np.ascontiguousarray(self._ray_properties[:, rows[:, None], columns])
        return ScenePatch(
            sparse.csr_matrix(csr_arrays, shape=(starts.size, sources.size)),
            (rows - self._half_shape[0]) * _STEP_PX,
            (columns - self._half_shape[1]) * _STEP_PX,
            ray_properties[0],
            ray_properties[1],
            ray_properties[2:],
        )

    def _compute_cell_weights(
        self, axis: int, start: int, cell_count: int, cell_size: int
    ) -> tuple[int, Floats]:
        """Return the first affected source along `axis`, and weights shaped (sources, cells)."""
        edges = np.clip(start + cell_size * np.arange(cell_count + 1), 0, self._screen_shape[axis])
        sources, sigma = self._source_pixels[axis], _SOURCE_SIGMA_STEPS * self._step_pixels
        first, end = np.searchsorted(sources, [edges[0] - 4.5 * sigma, edges[-1] + 4.5 * sigma])
        weights = np.diff(ndtr((edges - sources[first:end, None]) / sigma))
        # Subnormal numbers would slow every product that follows.
        return int(first), np.where(weights > 1e-9, weights, 0).astype(np.float32)


@lru_cache
def _build_gamma_table(gamma: float, black: float) -> Floats:
    return np.asarray((1 - black) * np.linspace(0, 1, 256) ** gamma, np.float32)


def _compute_min_eigenvalue(matrices: Floats) -> Floats:
    first, second, shear = matrices[..., :1, :1], matrices[..., 1:, 1:], matrices[..., :1, 1:]
    return np.asarray((first + second) / 2 - np.hypot((first - second) / 2, shear))


def _build_spot_matrix(
    centers: Floats, covariance: Floats, radius: Floats, shape: tuple[int, ...]
) -> sparse.csr_matrix:
    """Return a (sources, samples) matrix, whose rows are elliptical Gaussians that sum to 1."""
    nearest = np.rint(centers).astype(np.int32)
    taps = [np.arange(-n, n + 1, dtype=np.int32) for n in radius.max(axis=0)]
    rounding_error = (nearest - centers).astype(np.float32)
    down = (rounding_error[:, :1] + taps[0].astype(np.float32))[:, :, None]
    right = (rounding_error[:, 1:] + taps[1].astype(np.float32))[:, None, :]
    inverse = np.linalg.inv(covariance).astype(np.float32)[..., None, None]
    mahalanobis_squared = (inverse[:, 0, 0] * down + 2 * inverse[:, 0, 1] * right) * down
    mahalanobis_squared += inverse[:, 1, 1] * right**2
    inside = mahalanobis_squared < _SPOT_RADIUS_SIGMAS**2
    counts = inside.sum(axis=(1, 2))
    starts = np.append(0, np.cumsum(counts))
    weights = np.exp(mahalanobis_squared[inside] / -2)
    weights /= np.repeat(np.add.reduceat(weights, starts[:-1]), counts)
    width = int(shape[1])
    center_index = nearest[:, 0] * width + nearest[:, 1]
    samples = (center_index[:, None, None] + np.add.outer(taps[0] * width, taps[1]))[inside]
    return sparse.csr_matrix((weights, samples, starts), shape=(len(centers), shape[0] * width))
