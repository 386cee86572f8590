"""The response curve, clipping limits and noise of an unknown sensor, estimated from its images."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from calibration.errors import CalibrationError
from models_onnx.arrays import Bools, Floats

_KNOT_COUNT = 16
# The prior standard deviation of the correction to the curve at each knot.
_NONLINEARITY_DEVIATION = 0.05
# An end of the range is a clipping limit if more than this fraction of the values lie within this
# fraction of the range from it.
_CLIPPED_FRACTION = 0.002
_CLIPPED_WIDTH = 0.004
# Single pixels and colors clip before their bin does. These are the low and high margins, as
# fractions of the range.
_CLIP_MARGINS = (0.02, 0.05)
# A bin's offset estimate is too noisy if the bin is unclipped in fewer frames than this.
_MIN_UNCLIPPED_FRAMES = 4
_MIN_USABLE_FRACTION = 0.1
# The weight, in samples, of the overall variance at each knot. It covers rarely observed levels.
_NOISE_PRIOR_SAMPLES = 20
# These quantiles of the captured values delimit the range, excluding outliers.
_RANGE_QUANTILES = [0.0003, 0.9997]
# An unsmoothed value may lie this many knot intervals outside the range.
_RAW_TOLERANCE_KNOTS = 0.6
# One fit keeps at least this fraction of each segment's slope, so the curve stays increasing.
_MIN_SLOPE_RATIO = 0.3


@dataclass(frozen=True)
class SensorCurve:
    """A piecewise linear sensor response. Its methods take images (frames, rows, columns)."""

    # Captured values across the usable range, with the linear intensity and the noise deviation at
    # each.
    knots: Floats
    intensity: Floats
    noise: Floats
    # A mask of shape (rows, columns).
    usable_bins: Bools

    @classmethod
    def make_linear(cls, images: Floats) -> "SensorCurve":
        """Return a linear curve with uniform noise over the unclipped range of `images`."""
        is_constant = images.min(axis=0) == images.max(axis=0)
        # Bins next to a constant border, such as that of a rotated image, are partly constant.
        usable_bins = ~ndimage.binary_dilation(is_constant, np.ones((3, 3), bool))
        values = images[:, _require_usable_bins(usable_bins)]
        low, high = np.quantile(values, _RANGE_QUANTILES)
        span = high - low
        if (values <= low + _CLIPPED_WIDTH * span).mean() > _CLIPPED_FRACTION:
            low += _CLIP_MARGINS[0] * span
        if (values >= high - _CLIPPED_WIDTH * span).mean() > _CLIPPED_FRACTION:
            high -= _CLIP_MARGINS[1] * span
        knots = np.linspace(low, high, _KNOT_COUNT)
        return cls(
            knots, np.linspace(0, 1, _KNOT_COUNT), np.ones(_KNOT_COUNT), usable_bins
        ).exclude_clipped_bins(images)

    def exclude_clipped_bins(self, images: Floats) -> "SensorCurve":
        """Return a copy that excludes the bins that are clipped in nearly all `images`."""
        unclipped_counts = np.count_nonzero(self.compute_weights(images), axis=0)
        return replace(
            self, usable_bins=_require_usable_bins(unclipped_counts >= _MIN_UNCLIPPED_FRAMES)
        )

    def linearize_images(self, images: Floats) -> Floats:
        # Noise takes usable values past the end knots, so the curve is extended by reflection.
        extended_knots = np.pad(self.knots, _KNOT_COUNT, "reflect", reflect_type="odd")
        extended_intensity = np.pad(self.intensity, _KNOT_COUNT, "reflect", reflect_type="odd")
        return np.asarray(np.interp(images, extended_knots, extended_intensity), np.float32)

    def compute_weights(self, images: Floats) -> Floats:
        """Return 1 / noise deviation for each bin, or 0 where the bin is clipped."""
        smoothed = self._smooth_images(images)
        usable = self.usable_bins & (smoothed > self.knots[0]) & (smoothed < self.knots[-1])
        # Smoothing hides a small clipped spot, so the raw values are checked too.
        tolerance = _RAW_TOLERANCE_KNOTS * (self.knots[1] - self.knots[0])
        usable &= (images > self.knots[0] - tolerance) & (images < self.knots[-1] + tolerance)
        return np.asarray(usable / np.interp(smoothed, self.knots, self.noise), np.float32)

    def fit_response(self, images: Floats, predicted: Floats) -> "SensorCurve":
        """Return the curve under which each bin is an affine function of `predicted`.

        The knot corrections come from ridge regression on frames of differing brightness. If all
        frames are equally bright, the curve does not change.
        """
        weights, linear = self.compute_weights(images), self.linearize_images(images)
        # The basis is evaluated at the prediction, since image noise would flatten the curve.
        expected = linear - regress_out(linear, predicted, weights) / (weights + 1e-20)
        knot_position = np.interp(expected, self.intensity, np.arange(_KNOT_COUNT))
        products = np.zeros((_KNOT_COUNT + 1, _KNOT_COUNT + 1))
        for row in range(0, images.shape[1], 2):
            hat_basis = np.maximum(
                1 - np.abs(knot_position[:, row, :, None] - np.arange(_KNOT_COUNT)), 0
            )
            columns = np.concatenate([hat_basis, linear[:, row, :, None]], axis=-1)
            residual = regress_out(columns, predicted[:, row, :, None], weights[:, row, :, None])
            products += np.tensordot(residual, residual, ([0, 1], [0, 1]))
        gram, moments, squared_error = products[:-1, :-1], products[-1, :-1], products[-1, -1]
        # Errors are correlated within a frame, so each frame counts as one observation.
        ridge = squared_error / len(images) / _NONLINEARITY_DEVIATION**2 * np.eye(_KNOT_COUNT)
        increments = np.diff(self.intensity - np.linalg.solve(gram + ridge, moments))
        intensity = np.cumsum(
            [0, *np.maximum(increments, _MIN_SLOPE_RATIO * np.diff(self.intensity))]
        )
        return replace(self, intensity=intensity / intensity[-1])

    def fit_noise(self, images: Floats, residuals: Floats) -> "SensorCurve":
        """Return a copy whose noise at each knot is the RMS of `residuals` at that level."""
        usable = self.compute_weights(images) > 0
        knot_position = np.interp(
            self._smooth_images(images)[usable], self.knots, np.arange(_KNOT_COUNT)
        )
        nearest_knot, squares = np.rint(knot_position).astype(np.intp), np.square(residuals[usable])
        totals = (
            np.bincount(nearest_knot, squares, _KNOT_COUNT) + _NOISE_PRIOR_SAMPLES * squares.mean()
        )
        counts = np.bincount(nearest_knot, None, _KNOT_COUNT) + _NOISE_PRIOR_SAMPLES
        return replace(self, noise=np.sqrt(totals / counts))

    def _smooth_images(self, images: Floats) -> Floats:
        """Smooth `images`, so that a bin's own noise does not determine its weight."""
        usable_bins = self.usable_bins.astype(np.float32)
        blurred = ndimage.gaussian_filter(images * usable_bins, (0, 1, 1))
        return np.asarray(blurred / (ndimage.gaussian_filter(usable_bins, 1) + 1e-9))


def _require_usable_bins(usable_bins: Bools) -> Bools:
    if usable_bins.mean() < _MIN_USABLE_FRACTION:
        raise CalibrationError(
            f"the captures hardly change from frame to frame: "
            f"{usable_bins.mean():.0%} of the sensor "
            f"is usable, and the fit needs {_MIN_USABLE_FRACTION:.0%}",
            hint="check that they are neither black nor overexposed",
        )
    return usable_bins


def regress_out(values: Floats, regressor: Floats, weights: Floats) -> Floats:
    """Return the weighted residual of an affine fit in `regressor` along the first axis."""
    residual = values * weights
    constant_direction = weights / np.sqrt(np.square(weights).sum(axis=0) + 1e-20)
    slope_direction = regressor * weights
    slope_direction = slope_direction - constant_direction * (
        constant_direction * slope_direction
    ).sum(axis=0)
    slope_direction /= np.sqrt(np.square(slope_direction).sum(axis=0) + 1e-20)
    for direction in constant_direction, slope_direction:
        residual = residual - direction * (direction * residual).sum(axis=0)
    return np.asarray(residual)
