"""The joint fit of the optical model and an unknown sensor response to existing pairs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from calibration.captures.camera import FittedCamera, separate_drifts
from calibration.captures.pairs import CapturedPairs
from calibration.captures.prior import FramePrior
from calibration.captures.sensor import SensorCurve, regress_out
from calibration.errors import CalibrationError
from calibration.optics.fit import TrainingPairs, fit_model
from calibration.optics.model import OpticalModel
from calibration.optics.orientation import find_orientation
from calibration.signals.measurement import compute_dct
from models_onnx.arrays import Floats

_PRELIMINARY_FIT_COUNT = 2
# L-BFGS iterations in each round of a fit.
_PRELIMINARY_ROUNDS = (6, 12)
_FINAL_ROUNDS = (8, 14, 14, 20)
ITERATION_COUNT = _PRELIMINARY_FIT_COUNT * sum(_PRELIMINARY_ROUNDS) + sum(_FINAL_ROUNDS)
_HELD_OUT_FRACTION = 0.15
_MIN_EXPLAINED_FRACTION = 0.15
_MISMATCH_HINT = "check that each capture belongs to its shown frame, and that all share one mask"


@dataclass(frozen=True)
class _FitResult:
    model: OpticalModel
    gamma: float
    # The predicted image of every pair, including the held-out ones.
    predicted: Floats


def fit_camera(pairs: CapturedPairs, on_step: Callable[[], object]) -> tuple[FittedCamera, float]:
    """Return the fitted camera, and the fraction of held-out detail that the fit explains.

    Short preliminary fits, which hold out the last pairs, alternate with updates of the sensor
    curve. The final fit uses all pairs. `on_step` is called after each iteration.
    """
    images, pair_count = pairs.images, len(pairs.images)
    levels = pairs.levels.reshape(pair_count, 1, -1)
    sensor = SensorCurve.make_linear(images)
    bins_per_cell = _estimate_orientation(pairs, sensor)

    def fit_optics(sensor: SensorCurve, frame_count: int, rounds: tuple[int, ...]) -> _FitResult:
        linear = sensor.linearize_images(images[:frame_count])
        weights = sensor.compute_weights(images[:frame_count])
        training_pairs = TrainingPairs(
            pairs.grid, levels[:frame_count], linear[:, None], weights[:, None]
        )
        model, gamma = fit_model(training_pairs, bins_per_cell, rounds, on_step)
        return _FitResult(
            model,
            gamma,
            (model.make_forward_operator(pairs.grid)(levels**gamma) + model.offset)[:, 0],
        )

    def split_residuals(sensor: SensorCurve, result: _FitResult) -> tuple[Floats, Floats]:
        residuals = sensor.linearize_images(images) - result.predicted
        return separate_drifts(
            residuals, sensor.compute_weights(images), result.predicted.mean(axis=0)
        )

    training_count = pair_count - round(_HELD_OUT_FRACTION * pair_count)
    preliminary = fit_optics(sensor, training_count, _PRELIMINARY_ROUNDS)
    for _ in range(_PRELIMINARY_FIT_COUNT - 1):
        sensor = sensor.fit_noise(images, split_residuals(sensor, preliminary)[1])
        sensor = sensor.fit_response(images, preliminary.predicted)
        preliminary = fit_optics(sensor, training_count, _PRELIMINARY_ROUNDS)
    noise = split_residuals(sensor, preliminary)[1]
    sensor = sensor.fit_noise(images[:training_count], noise[:training_count])
    explained_fraction, noise_scale = _validate_held_out(
        pairs, sensor, preliminary, noise, training_count
    )

    sensor = sensor.fit_response(images, preliminary.predicted)
    final = fit_optics(sensor, pair_count, _FINAL_ROUNDS)
    drift_basis, noise = split_residuals(sensor, final)
    sensor = sensor.fit_noise(images, noise * noise_scale)
    camera = FittedCamera(
        final.model,
        final.gamma,
        sensor,
        drift_basis,
        FramePrior.from_frames(levels[:, 0]),
        pairs.captured_shape,
        pairs.cell_pixels,
    )
    return camera, explained_fraction


def _remove_brightness(pairs: CapturedPairs, sensor: SensorCurve) -> Floats:
    """Return the weighted images, minus the part that each frame's brightness predicts."""
    linear, weights = sensor.linearize_images(pairs.images), sensor.compute_weights(pairs.images)
    # Only bins that rarely clip follow the brightness in every frame.
    unclipped_counts = np.count_nonzero(weights, axis=0)
    is_rarely_clipped = unclipped_counts >= np.quantile(unclipped_counts[sensor.usable_bins], 0.7)
    return regress_out(linear, linear[:, is_rarely_clipped].mean(axis=1)[:, None, None], weights)


def _estimate_orientation(pairs: CapturedPairs, sensor: SensorCurve) -> Floats:
    intensity = pairs.levels[:, None] ** 2
    intensity = intensity - intensity.mean(axis=(2, 3), keepdims=True)
    try:
        return find_orientation(pairs.grid, intensity, _remove_brightness(pairs, sensor)[:, None])
    except CalibrationError as error:
        raise CalibrationError(
            "the captures do not follow the shown frames", hint=_MISMATCH_HINT
        ) from error


def _validate_held_out(
    pairs: CapturedPairs,
    sensor: SensorCurve,
    preliminary: _FitResult,
    noise: Floats,
    training_count: int,
) -> tuple[float, float]:
    """Return the explained fraction of detail, and the RMS error over the sensor's noise.

    Both use only the frequencies that cells can show, since the noise of compressed images is not
    white.
    """
    weights = sensor.compute_weights(pairs.images[training_count:])
    shape = np.array(noise.shape[1:])
    window = np.clip(shape / preliminary.model.geometry.get_cell_bins(pairs.grid), 8, shape).astype(
        int
    )

    def measure_band_power(images: Floats) -> float:
        return float(np.square(compute_dct(images, tuple(window.tolist()))[:, 3:, 3:]).mean())

    error_power = measure_band_power(noise[training_count:] * weights)
    explained_fraction = 1 - error_power / (
        measure_band_power(_remove_brightness(pairs, sensor)[training_count:]) + 1e-20
    )
    if not (explained_fraction > _MIN_EXPLAINED_FRACTION and weights.any()):
        raise CalibrationError(
            f"a fit to the first {training_count} pairs does not predict the others: it explains "
            f"{explained_fraction:.0%} of their detail, and needs over "
            f"{_MIN_EXPLAINED_FRACTION:.0%}",
            hint=_MISMATCH_HINT,
        )
    return explained_fraction, float(np.sqrt(error_power / (weights > 0).mean()))
