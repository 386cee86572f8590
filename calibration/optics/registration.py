"""Image registration: estimate how the screen has moved, and pre-warp pictures to compensate.

The motion is a similarity transform about the center of the link's grid. For z = y + ix in pixels,

    T(z) = exp(log_scale + i * rotation) * z + (shift_down + i * shift_right)

The recorder has no PSF, only the sketch: a few projections s = x @ W of the response to cells x.
The coarse search maximizes the cross-correlation of the displayed cells with the back-projection s
@ W.T over a grid of transforms. The refinement is one Gauss-Newton (Lucas-Kanade) step, which
solves

    s = gain * x @ (W + sum(delta[k] * dW/dpose[k] for k in range(4)))

for the gain and the four pose increments by linear least squares.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from calibration.optics.sketch import Sketch
from calibration.optics.system import unmix_colors
from calibration.signals.measurement import compute_inverse_dct, make_dct_matrix
from calibration.signals.patterns import Grid, Picture, intensity_to_levels
from models_onnx.arrays import Floats, Ints

# A warped cell is rendered as this many subcells along its shorter side.
_SUBCELLS_PER_SIDE = 5
# One search step moves no cell by more than this fraction of a cell.
_SEARCH_STEP_CELLS = 0.6
# The limits of the coarse search.
_MAX_SHIFT_CELLS = 4.0
_MAX_ROTATION_RADIANS = np.radians(4)
_MAX_LOG_SCALE = 0.13
_MIN_GAIN = 0.3
_UPSAMPLING = 4


class Pose(NamedTuple):
    """A similarity transform about the center of the link's grid. Shifts are in screen pixels."""

    shift_down: float = 0.0
    shift_right: float = 0.0
    rotation_radians: float = 0.0
    log_scale: float = 0.0

    def transform_points(self, coordinates: Floats) -> Floats:
        """Transform `coordinates` of shape (2, ...), in pixels down and right of the center."""
        rotated = (coordinates[0] + 1j * coordinates[1]) * np.exp(
            self.log_scale + 1j * self.rotation_radians
        )
        return np.stack([rotated.real + self.shift_down, rotated.imag + self.shift_right])

    def get_inverse(self) -> "Pose":
        down, right = Pose(0, 0, -self.rotation_radians, -self.log_scale).transform_points(
            np.array(self[:2])
        )
        return Pose(-float(down), -float(right), -self.rotation_radians, -self.log_scale)

    def compose_with(self, first: "Pose") -> "Pose":
        """Return the transform that applies `first` and then this pose."""
        down, right = self.transform_points(np.array(first[:2])).tolist()
        return Pose(
            down,
            right,
            self.rotation_radians + first.rotation_radians,
            self.log_scale + first.log_scale,
        )


def prewarp_picture(
    picture: Picture,
    pose: Pose,
    link_grid: Grid,
    screen_size: tuple[int, int],
    screen_response: Sequence[float],
) -> Picture:
    """Return `picture` transformed by `pose`, resampled in linear intensity on a finer grid."""
    if pose == Pose():
        return picture
    fine_grid, cell_indices, overlaps = _compute_warp_table(
        picture.grid, pose, link_grid, screen_size
    )
    intensity = np.asarray(screen_response, np.float32)[
        np.pad(picture.levels, ((0, 0), (1, 1), (1, 1)))
    ]
    resampled = (intensity.reshape(3, -1)[:, cell_indices] * overlaps).sum(axis=1)
    return Picture(fine_grid, intensity_to_levels(resampled, screen_response))


@lru_cache(maxsize=2)
def _compute_warp_table(
    grid: Grid, pose: Pose, link_grid: Grid, screen_size: tuple[int, int]
) -> tuple[Grid, Ints, Floats]:
    """Return a fine grid over the screen, and the four source cells of each of its cells.

    The indices refer to `grid` padded by one black cell on each side. The indices and the overlap
    fractions have shape (4, fine rows, fine columns).
    """
    pitch = max(2, min(grid.cell_height, grid.cell_width) // _SUBCELLS_PER_SIDE)
    fine_grid = Grid(screen_size[0] // pitch, screen_size[1] // pitch, 0, 0, pitch, pitch)
    center = np.array([link_grid.top + link_grid.height / 2, link_grid.left + link_grid.width / 2])[
        :, None, None
    ]
    coordinates = pose.get_inverse().transform_points(
        (np.indices((fine_grid.rows, fine_grid.columns)) + 0.5) * pitch - center
    )
    axis_neighbors = []
    for coordinate, start, size, cell_count in zip(
        coordinates + center,
        (grid.top, grid.left),
        (grid.cell_height, grid.cell_width),
        (grid.rows, grid.columns),
        strict=True,
    ):
        position = (coordinate - start) / size
        edge = np.rint(position).clip(0, cell_count)
        next_overlap = ((position - edge) * size * np.exp(pose.log_scale) / pitch + 0.5).clip(0, 1)
        axis_neighbors.append([(edge, 1 - next_overlap), (edge + 1, next_overlap)])
    corners = list(itertools.product(*axis_neighbors))
    cell_indices = [row * (grid.columns + 2) + column for (row, _), (column, _) in corners]
    overlaps = [row_overlap * column_overlap for (_, row_overlap), (_, column_overlap) in corners]
    return fine_grid, np.array(cell_indices, np.intp), np.array(overlaps, np.float32)


class PoseEstimate(NamedTuple):
    """The result of one refinement step."""

    # The small motion that the current pre-warp does not compensate.
    residual_pose: Pose
    # The light, common to all images, that was absent during calibration.
    stray_light: Floats
    # The residual power after both are removed, as a multiple of the baseline.
    normalized_residual: float


class PoseEstimator:
    """Estimates the pose from exposures of random binary pictures and their complements."""

    def __init__(
        self,
        sketch: Sketch,
        grid: Grid,
        bits: Ints,
        measurements: Floats,
        baseline_variance: Floats,
    ) -> None:
        """Project `measurements` of the pictures `bits` on `grid` onto the sketch.

        `baseline_variance` is the variance of each sketch residual on the undisturbed rig.
        """
        problem_count = len(sketch.weights)
        scale = baseline_variance.reshape(len(sketch.weights), 1, -1) ** -0.5
        projections = (
            sketch.front_end.prepare_measurements(measurements, np.zeros(2))
            @ sketch.directions
            * scale
        )
        cells = (2.0 * bits - 1).reshape(len(bits), problem_count, -1).swapaxes(0, 1)
        # The mean over the pictures carries no information, and the motion has changed it.
        self._projections, self._cells = (
            values - values.mean(axis=1, keepdims=True) for values in (projections, cells)
        )
        self._front_end = sketch.front_end
        self._mean_measurement = measurements.mean(axis=0, keepdims=True)
        self._weights, self._grid = sketch.weights * scale, grid
        self._cell_size = np.array([grid.cell_height, grid.cell_width])[:, None, None]
        self._center_index = (np.array([grid.rows, grid.columns])[:, None, None] - 1) / 2
        self._cell_coordinates = (
            np.indices((grid.rows, grid.columns)) - self._center_index
        ) * self._cell_size

    def search_pose(self) -> Pose:
        """Return the approximate pose, from an exhaustive search within the limits."""
        grid, shape = self._grid, (-1, self._grid.rows, self._grid.columns)
        # The back-projection estimates what each screen position showed, per picture and color.
        back_projection = (self._projections @ self._weights.swapaxes(1, 2)).reshape(shape)
        row_upsampler, column_upsampler = (_make_interpolation_matrix(n) for n in shape[1:])
        upsampled = np.pad(
            row_upsampler @ back_projection @ column_upsampler.T, ((0, 0), (1, 1), (1, 1))
        ).transpose(1, 2, 0)
        cells = self._cells.reshape(shape).transpose(1, 2, 0).astype(np.float32)
        max_indices = np.array(upsampled.shape[:2])[:, None, None] - 1
        samples = np.ascontiguousarray(upsampled, np.float32).reshape(-1, upsampled.shape[2])
        shifts = _make_symmetric_range(_MAX_SHIFT_CELLS, _SEARCH_STEP_CELLS)
        template = cells.ravel()

        def search_translation(rotation: float, log_scale: float) -> tuple[float, Pose]:
            coordinates = (
                Pose(0, 0, rotation, log_scale).transform_points(self._cell_coordinates)
                / self._cell_size
                + self._center_index
            )
            shifted = coordinates.reshape(2, 1, -1) + shifts[:, None]
            rows, columns = ((shifted + 0.5) * _UPSAMPLING + 1).astype(np.intp).clip(0, max_indices)
            candidates = (samples.take(row * upsampled.shape[1] + columns, axis=0) for row in rows)
            scores = np.array([part.reshape(len(shifts), -1) @ template for part in candidates])
            down, right = shifts[list(divmod(int(scores.argmax()), len(shifts)))].tolist()
            pose = Pose(down * grid.cell_height, right * grid.cell_width, rotation, log_scale)
            return float(scores.max()), pose

        angle_step = 2 * _SEARCH_STEP_CELLS / max(grid.rows, grid.columns)
        rotations, log_scales = (
            _make_symmetric_range(limit, angle_step).tolist()
            for limit in (_MAX_ROTATION_RADIANS, _MAX_LOG_SCALE)
        )
        return max(itertools.starmap(search_translation, itertools.product(rotations, log_scales)))[
            1
        ]

    def refine_pose(self) -> PoseEstimate:
        """Estimate a small residual pose and the stray light with one Gauss-Newton step."""
        grid, problem_count = self._grid, len(self._weights)
        weights = self._weights.swapaxes(1, 2).reshape(problem_count, -1, grid.rows, grid.columns)
        y_gradient = _make_derivative_matrix(grid.rows) @ weights / grid.cell_height
        x_gradient = weights @ _make_derivative_matrix(grid.columns).T / grid.cell_width
        y, x = self._cell_coordinates
        # The columns are gain, vertical shift, horizontal shift, rotation and log scale.
        derivatives = [
            weights,
            y_gradient,
            x_gradient,
            x_gradient * y - y_gradient * x,
            y_gradient * y + x_gradient * x,
        ]
        columns = [
            self._cells @ derivative.reshape(problem_count, -1, self._cells.shape[2]).swapaxes(1, 2)
            for derivative in derivatives
        ]
        jacobian = np.reshape(columns, (len(derivatives), -1)).T
        projections = self._projections.ravel()
        gain, *scaled_increments = solution = np.linalg.lstsq(jacobian, projections, rcond=None)[0]
        residual_power = np.square(projections - jacobian @ solution).mean()
        front_end, gain = self._front_end, max(float(gain), _MIN_GAIN)
        brightness = front_end.whitener.estimate_brightness(
            unmix_colors(front_end.unmix, self._mean_measurement)
        )[..., None, None]
        expected = unmix_colors(
            np.linalg.inv(front_end.unmix), gain * brightness * front_end.whitener.mean
        )
        stray_light = compute_inverse_dct(
            self._mean_measurement - expected, front_end.sensor_shape
        )[0].astype(np.float32)
        return PoseEstimate(
            Pose(*(np.array(scaled_increments) / gain).tolist()),
            stray_light,
            float(residual_power) / gain**2,
        )


def _make_symmetric_range(limit: float, step: float) -> Floats:
    return np.arange(-round(limit / step), round(limit / step) + 1) * step


def _make_interpolation_matrix(cell_count: int) -> Floats:
    """Return the matrix that upsamples cell values by DCT interpolation."""
    return np.asarray(
        make_dct_matrix(cell_count, _UPSAMPLING * cell_count).T
        @ make_dct_matrix(cell_count, cell_count)
    )


def _make_derivative_matrix(cell_count: int) -> Floats:
    """Return the matrix that differentiates the DCT interpolant at each cell."""
    differences = make_dct_matrix(cell_count, cell_count, 0.01) - make_dct_matrix(
        cell_count, cell_count, -0.01
    )
    return np.asarray(differences.T @ make_dct_matrix(cell_count, cell_count) / 0.02)
