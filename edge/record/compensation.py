"""Compensates for drift of the rig: retries, auto-exposure, prewarping and light subtraction."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from calibration.optics.registration import Pose, PoseEstimator, prewarp_picture
from calibration.procedure.baseline import Baseline
from calibration.signals.exposure import MAX_EXPOSURE_SECONDS, CapturedFrame, Timing
from calibration.signals.patterns import Picture, make_binary_picture
from edge.link.modes import LinkMode
from edge.record.faults import Fault
from edge.rig.protocols import Rig
from edge.rig.scheduler import ExposureScheduler
from models_onnx.arrays import Floats

# Token bucket for retries: a retry costs 1 token, and each valid exposure refills 0.25.
_MAX_RETRY_TOKENS, _RETRY_TOKEN_REFILL = 4, 0.25
_MAX_EXPOSURE_SCALE, _EXPOSURE_SCALE_HYSTERESIS, _MAX_BRIGHTNESS_TARGET_SCALE = 2.5, 1.2, 2.0
# In multiples of the calibrated residual power. Below it, a longer exposure may still be valid.
_MAX_POSE_RESIDUAL = 5.0
_POSE_PROBE_PAIR_COUNT, _POSE_REFINEMENT_COUNT = 4, 3
# Audio accumulates in memory during a pose search, so searches are rate-limited. Each valid
# exposure shortens the backoff.
_POSE_SEARCH_BACKOFF_SECONDS = 60
# Avoids dividing by the mean of a black frame.
_MIN_MEAN_BRIGHTNESS = 1e-6


class DriftCompensator:
    """Adjusts the exposures. They are still validated against the unwarped pictures."""

    def __init__(
        self, rig: Rig, scheduler: ExposureScheduler, baseline: Baseline, mode: LinkMode
    ) -> None:
        self._rig, self._scheduler, self._baseline, self._mode = rig, scheduler, baseline, mode
        self._pose, self._exposure_scale, self._brightness_target_scale = Pose(), 1.0, 1.0
        self._retry_tokens = float(_MAX_RETRY_TOKENS)
        self._next_search_time = -np.inf
        self._stray_light_rate: Floats | None = None

    @property
    def timing(self) -> Timing:
        return self._scale_timing(self._mode.capture.timing)

    def prewarp_patterns(self, pictures: Sequence[Picture]) -> list[Picture]:
        return self._prewarp_for_pose(pictures, self._pose)

    def subtract_stray_light(self, frame: CapturedFrame) -> CapturedFrame:
        if self._stray_light_rate is None or frame.image.shape != self._stray_light_rate.shape:
            return frame
        return replace(
            frame, image=frame.image - self._stray_light_rate * self.timing.exposure_seconds
        )

    def should_retry(self, frame: CapturedFrame, fault: Fault | None) -> bool:
        """Update the compensation from `frame`, and return whether to expose its picture again.

        Call it for every exposure. It may change `timing` and the result of `prewarp_patterns`.
        """
        if fault is not Fault.STALLED:
            self._update_exposure_scale(frame)
        if fault is None:
            self._retry_tokens = min(self._retry_tokens + _RETRY_TOKEN_REFILL, _MAX_RETRY_TOKENS)
            self._next_search_time -= (
                _POSE_SEARCH_BACKOFF_SECONDS * _RETRY_TOKEN_REFILL / _MAX_RETRY_TOKENS
            )
            return False
        if self._retry_tokens >= 1:
            self._retry_tokens -= 1
            return True
        if fault is not Fault.MOVED or self._rig.clock.now() < self._next_search_time:
            return False
        self._next_search_time = self._rig.clock.now() + _POSE_SEARCH_BACKOFF_SECONDS
        return self._search_screen_pose()

    def _update_exposure_scale(self, frame: CapturedFrame) -> None:
        """Scale the exposure time to restore the calibrated mean brightness (auto-exposure).

        Exact exposures are never shortened, since they would hold more of the previous picture's
        ghost.
        """
        exposure_seconds = self._mode.capture.timing.exposure_seconds
        mean_brightness = max(float(frame.image.mean()), _MIN_MEAN_BRIGHTNESS)
        gain = exposure_seconds * self._baseline.brightness.mean() / mean_brightness
        # Analog exposures already use the sensor's full range, so their target is never raised.
        if not self._mode.is_analog:
            gain *= self._brightness_target_scale
        min_scale = 1 / _MAX_EXPOSURE_SCALE if self._mode.is_analog else 1
        max_scale = min(_MAX_EXPOSURE_SCALE, MAX_EXPOSURE_SECONDS / exposure_seconds)
        exposure_scale = float(np.clip(self._exposure_scale * gain, min_scale, max(max_scale, 1)))
        if (
            not 1 / _EXPOSURE_SCALE_HYSTERESIS
            < exposure_scale / self._exposure_scale
            < _EXPOSURE_SCALE_HYSTERESIS
        ):
            self._exposure_scale = exposure_scale

    def _search_screen_pose(self) -> bool:
        """Estimate the screen's displacement, and return whether prewarping can correct it."""
        pose = self._pose.compose_with(
            self._capture_pose_probes(self._pose).search_pose().get_inverse()
        )
        for _ in range(_POSE_REFINEMENT_COUNT):
            estimate = self._capture_pose_probes(pose).refine_pose()
            pose = pose.compose_with(estimate.residual_pose.get_inverse())
        if not estimate.normalized_residual < _MAX_POSE_RESIDUAL:
            return False
        self._pose, self._retry_tokens = pose, _MAX_RETRY_TOKENS
        # Analog mode has a wider window than the one in which the stray light was measured.
        if not self._mode.is_analog:
            self._stray_light_rate = estimate.stray_light / np.float32(self.timing.exposure_seconds)
        # A longer exposure lowers the noise, which offsets the residual that prewarping leaves.
        self._brightness_target_scale = float(
            np.clip(estimate.normalized_residual, 1, _MAX_BRIGHTNESS_TARGET_SCALE)
        )
        return True

    def _capture_pose_probes(self, pose: Pose) -> PoseEstimator:
        """Expose random patterns and their complements, prewarped for `pose`."""
        grid, capture = self._mode.settings.grid, self._mode.settings.exact
        bits = np.random.default_rng(0).integers(0, 2, (_POSE_PROBE_PAIR_COUNT, 3, grid.cells))
        bits = np.vstack([bits, 1 - bits])
        pictures = self._prewarp_for_pose(
            [make_binary_picture(grid, cell_bits) for cell_bits in bits], pose
        )
        frames = self._scheduler.capture_frames(pictures, self._scale_timing(capture.timing))
        # An invalid frame counts as dark, which only makes this search fail.
        dark_image = np.zeros((3, *self._baseline.sketch.front_end.sensor_shape), np.float32)
        images = np.stack(
            [frame.image if frame.is_valid(dark_image.shape) else dark_image for frame in frames]
        )
        measurements = capture.dequantize(capture.quantize(images))
        return PoseEstimator(
            self._baseline.sketch, grid, bits, measurements, self._baseline.exact_residual_stats[1]
        )

    def _scale_timing(self, timing: Timing) -> Timing:
        return replace(
            timing, exposure_seconds=round(timing.exposure_seconds * self._exposure_scale, 4)
        )

    def _prewarp_for_pose(self, pictures: Sequence[Picture], pose: Pose) -> list[Picture]:
        settings = self._mode.settings
        screen_size = (self._rig.screen.size[0], self._rig.screen.size[1])
        return [
            prewarp_picture(picture, pose, settings.grid, screen_size, settings.screen_response)
            for picture in pictures
        ]
