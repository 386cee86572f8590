"""Tracks the fundamental frequency (F0), maps it to another range, and synthesizes pulses."""

from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter1d
from swift_f0 import SwiftF0

from models_onnx.anonymizer.frames import HOP_SAMPLES, SAMPLE_RATE
from models_onnx.arrays import Bools, Floats

_MIN_F0_HERTZ, _MAX_F0_HERTZ = 55, 600
_MIN_VOICING_CONFIDENCE = 0.5
# The mean and deviation of log F0 are estimated locally, so they adapt to a new speaker.
_NORMALIZATION_SIGMA_FRAMES = 50
# F0 modulation within a syllable helps to identify a speaker. This much smoothing removes it and
# preserves lexical tones.
_SMOOTHING_SIGMA_FRAMES = 2
_MIN_LOG_F0_STD, _MAX_Z_SCORE = 0.05, 3


class PitchContour(NamedTuple):
    """Log F0 and voicing for each frame. `log_hertz` is interpolated across unvoiced frames."""

    log_hertz: Floats
    voiced: Bools

    def map_to_range(self, target_mean: float, target_std: float) -> Floats:
        """Return log F0 with its local mean and deviation replaced by `target_mean` and
        `target_std`.
        """

        def compute_local_mean(values: Floats) -> Floats:
            weights = self.voiced + 1e-4
            sums = gaussian_filter1d(
                np.stack([values * weights, weights]), _NORMALIZATION_SIGMA_FRAMES
            )
            return np.asarray(sums[0] / sums[1])

        contour = self.log_hertz - compute_local_mean(self.log_hertz)
        contour /= np.sqrt(compute_local_mean(contour**2) + _MIN_LOG_F0_STD**2)
        contour = gaussian_filter1d(
            contour.clip(-_MAX_Z_SCORE, _MAX_Z_SCORE), _SMOOTHING_SIGMA_FRAMES
        )
        return np.asarray(target_mean + target_std * contour)


class PitchTracker:
    """A wrapper for the SwiftF0 pitch detector. A `thread_count` of 0 uses every core."""

    def __init__(self, thread_count: int) -> None:
        self._detector = SwiftF0(thread_count or None, spin=False)

    def track_pitch(self, samples: Floats) -> PitchContour:
        """Return the pitch at the center of each whole frame of `samples`."""
        detection = self._detector.detect(samples, SAMPLE_RATE, _MIN_F0_HERTZ, _MAX_F0_HERTZ)
        times = (np.arange(len(samples) // HOP_SAMPLES) + 0.5) * HOP_SAMPLES / SAMPLE_RATE
        is_confident = detection.confidence >= _MIN_VOICING_CONFIDENCE
        if not is_confident.any():
            return PitchContour(
                np.full(len(times), np.log(_MIN_F0_HERTZ)), np.zeros(len(times), bool)
            )
        log_hertz = np.log(detection.pitch_hz[is_confident])
        return PitchContour(
            np.interp(times, detection.timestamps[is_confident], log_hertz),
            np.interp(times, detection.timestamps, detection.confidence) >= _MIN_VOICING_CONFIDENCE,
        )


def synthesize_pulses(log_hertz: Floats, phase: float = 0) -> tuple[Floats, float]:
    """Return a band-limited pulse train of unit power for per-frame log F0, and its final phase.

    Phases are in cycles. The K harmonics below the Nyquist frequency have equal amplitudes.
    """
    frame_positions = (np.arange(len(log_hertz) * HOP_SAMPLES) + 0.5) / HOP_SAMPLES - 0.5
    hertz = np.exp(np.interp(frame_positions, np.arange(len(log_hertz)), log_hertz))
    phases = (phase + np.cumsum(hertz / SAMPLE_RATE) + 0.5) % 1 - 0.5
    harmonic_count = np.floor(SAMPLE_RATE / 2 / hertz)
    # Dirichlet kernel: sum(cos(2 pi k p), k = 1..K) = sin((2K + 1) pi p) / (2 sin(pi p)) - 1/2.
    cosine_sum = (harmonic_count + 0.5) * np.sinc((2 * harmonic_count + 1) * phases) / np.sinc(
        phases
    ) - 0.5
    return cosine_sum * np.sqrt(2 / harmonic_count), float(phases[-1])
