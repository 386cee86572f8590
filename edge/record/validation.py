"""Validates each exposure against the displayed picture, without being able to decode it.

This is a chi-square test of the sketch's residuals r (see `calibration.optics.sketch`), with the
mean m and the variance v that calibration measured:

    power[region] = mean over colors of (r - m)**2 / v
    normalized residual = max(mean(power) / MAX_RESIDUAL_POWER_RATIO,
                              max(power) / _MAX_REGION_POWER_RATIO)

An exposure is valid if its normalized residual is at most 1.
"""

from dataclasses import dataclass

import numpy as np

from calibration.optics.alignment import find_best_shift
from calibration.optics.match import MAX_RESIDUAL_POWER_RATIO
from calibration.procedure.baseline import Baseline
from calibration.signals.exposure import CapturedFrame
from calibration.signals.measurement import compute_dct
from calibration.signals.patterns import Picture
from edge.bundle.records import MAX_SHIFT_BINS, Shift
from edge.link.modes import LinkMode
from edge.record.faults import Fault
from models_onnx.arrays import Floats, Ints

# Limit on the residual power of any one region, as a multiple of its calibrated power.
_MAX_REGION_POWER_RATIO = 16.0
# Calibration sets the analog quantization step to this many standard deviations of sensor noise.
_ANALOG_STEP_DEVIATIONS = 0.55
# Sensor noise is estimated from this many of the highest spatial frequencies along each axis.
_NOISE_BAND_SIZE = 16
# Avoids dividing a black frame by zero.
_MIN_BRIGHTNESS_GAIN = 0.01
# Above this normalized residual, search for a shift. After a search that does not help, skip this
# many exposures.
_SHIFT_SEARCH_THRESHOLD, _SHIFT_SEARCH_BACKOFF_EXPOSURES = 0.55, 8
# A shift is adopted only if its normalized residual is below this.
_MAX_TRACKED_RESIDUAL = 8.0
# These limits only select which fault an invalid exposure reports.
_MIN_RELATIVE_BRIGHTNESS, _MAX_RELATIVE_BRIGHTNESS, _MAX_CLIPPED_FRACTION = 0.55, 2.4, 0.002


@dataclass(frozen=True)
class ValidationResult:
    # The quantized measurement, or None if it must not be stored.
    counts: Ints | None
    # The shift (down, right) in bins at which it was validated, and playback is to read it.
    shift: Shift | None
    fault: Fault | None


class ExposureValidator:
    """Tests each measurement as playback will see it: quantized, aligned and whitened."""

    def __init__(
        self, baseline: Baseline | None, mode: LinkMode, sensor_shape: tuple[int, ...]
    ) -> None:
        self._baseline, self._mode, self._sensor_shape = baseline, mode, sensor_shape
        self._shift_bins: Floats = np.zeros(2)
        self._search_backoff_count = 0
        self._previous_noise_band: Floats | None = None

    def __call__(self, picture: Picture, frame: CapturedFrame) -> ValidationResult:
        if not frame.is_valid(self._sensor_shape):
            return ValidationResult(None, None, Fault.STALLED)
        counts = self._mode.capture.quantize(frame.image)
        if self._baseline is None:
            return ValidationResult(counts, None, Fault.UNCHECKED)
        residual = self._compute_normalized_residual(
            self._baseline, picture, self._mode.capture.dequantize(counts)
        )
        if self._mode.is_analog:
            noise_ratio = self._estimate_noise_ratio(self._baseline, frame)
            residual = max(residual, noise_ratio / MAX_RESIDUAL_POWER_RATIO)
        down, right = self._shift_bins.tolist()
        fault = None if residual <= 1 else self._classify_fault(self._baseline, frame)
        # A rejected exact exposure may still pass its checksum, and then attests its audio. An
        # analog one has no checksum: the player trusts all that are stored with a shift.
        is_stored = fault is None or (fault is Fault.MOVED and not self._mode.is_analog)
        return ValidationResult(counts if is_stored else None, (down, right), fault)

    def _estimate_noise_ratio(self, baseline: Baseline, frame: CapturedFrame) -> float:
        """Return the sensor noise power of `frame` as a multiple of the calibrated power.

        Model error dominates an analog sketch residual, and hides white noise that lowers the
        player's fit. The highest spatial frequencies hold only noise and a fixed pattern, which
        subtracting the previous exposure removes. The first exposure therefore yields 0.
        """
        capture = self._mode.capture
        expected_mean = capture.timing.exposure_seconds * float(baseline.brightness.mean())
        brightness = float(frame.image.mean()) / expected_mean
        spectrum = compute_dct(frame.image, frame.image.shape[1:]) / max(
            brightness, _MIN_BRIGHTNESS_GAIN
        )
        band = spectrum[:, -_NOISE_BAND_SIZE:, -_NOISE_BAND_SIZE:]
        previous_band, self._previous_noise_band = self._previous_noise_band, band
        if previous_band is None:
            return 0.0
        calibrated_variance = np.square(np.array(capture.steps) / _ANALOG_STEP_DEVIATIONS)
        variance = np.square(band - previous_band).mean(axis=(1, 2)) / 2
        return float((variance / calibrated_variance).mean())

    def _compute_normalized_residual(
        self, baseline: Baseline, picture: Picture, measurement: Floats
    ) -> float:
        """Return the normalized residual at the best shift tried, and track that shift."""
        predicted = baseline.sketch.predict_projections(picture, self._mode.settings)
        offset, variance = self._mode.get_baseline_residual_stats(baseline)

        def compute_region_powers(shifts: Floats) -> Floats:
            sketch_residuals = baseline.sketch.compute_residuals(measurement, predicted, shifts)
            return np.asarray((np.square(sketch_residuals - offset) / variance).mean(axis=1))

        def compute_residual_at(shift: Floats) -> float:
            region_powers = compute_region_powers(shift[None])
            return float(
                max(
                    region_powers.mean() / MAX_RESIDUAL_POWER_RATIO,
                    region_powers.max() / _MAX_REGION_POWER_RATIO,
                )
            )

        residual = compute_residual_at(self._shift_bins)
        self._search_backoff_count -= 1
        # A prewarped picture needs no shift.
        if (
            residual > _SHIFT_SEARCH_THRESHOLD
            and (unshifted_residual := compute_residual_at(np.zeros(2))) < residual
        ):
            self._shift_bins, residual = np.zeros(2), unshifted_residual
        if residual > _SHIFT_SEARCH_THRESHOLD and self._search_backoff_count <= 0:
            best_shift = find_best_shift(
                lambda shifts: -compute_region_powers(shifts).mean(axis=1), self._shift_bins
            )
            best_shift = best_shift.clip(-MAX_SHIFT_BINS, MAX_SHIFT_BINS)
            # If the exposure shows another picture, its best shift is arbitrary.
            if (shifted_residual := compute_residual_at(best_shift)) < min(
                residual, _MAX_TRACKED_RESIDUAL
            ):
                self._shift_bins, residual = best_shift, shifted_residual
            self._search_backoff_count = (
                _SHIFT_SEARCH_BACKOFF_EXPOSURES if residual > _SHIFT_SEARCH_THRESHOLD else 0
            )
        return residual

    def _classify_fault(self, baseline: Baseline, frame: CapturedFrame) -> Fault:
        """Classify an invalid exposure by its brightness. Scrambled pictures are half lit."""
        if frame.clipped_fraction > _MAX_CLIPPED_FRACTION:
            return Fault.CLIPPED
        exposure_seconds = self._mode.capture.timing.exposure_seconds
        brightness = frame.image.mean(axis=(1, 2)) / (exposure_seconds * baseline.brightness)
        if brightness.min() < _MIN_RELATIVE_BRIGHTNESS:
            return Fault.DARK
        return Fault.BRIGHT if brightness.max() > _MAX_RELATIVE_BRIGHTNESS else Fault.MOVED
