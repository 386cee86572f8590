"""Streaming loudness normalization, for a codec that was trained at one level.

DAC was trained on clips of 0.38 s, each scaled to -16 LUFS and then limited to a peak of 1. The
normalizer applies that rule to a sliding window of 0.4 s, which is the momentary loudness of
ITU-R BS.1770, and smooths the gain with a moving average. Both windows are finite, so a gain
depends on no sample more than 0.3 s away. This bounds what the gains in an excerpt can reveal.
"""

import math
import statistics
from collections import deque

import numpy as np

from models_onnx.arrays import Floats
from models_onnx.codecs.description import CodecInfo
from models_onnx.codecs.gains import (
    GAIN_BYTES_PER_FRAME,
    MAX_GAIN_DB,
    compute_inverse_gains,
    quantize_gain,
)
from models_onnx.graphs.streaming import GraphStream

TARGET_LUFS = -16
_MEASUREMENT_RADIUS_SECONDS = 0.2
_SMOOTHING_RADIUS_SECONDS = 0.1
# BS.1770 defines loudness as this offset plus the level of the K-weighted signal.
_LOUDNESS_OFFSET_DB = -0.691
# The numerator and denominator of the K-weighting's high shelf and high-pass filter.
_K_WEIGHTING_SAMPLE_RATE = 48000
_K_WEIGHTING_BIQUADS = (
    (
        (1.53512485958697, -2.69169618940638, 1.19839281085285),
        (1.0, -1.69065929318241, 0.73248077421585),
    ),
    ((1.0, -2.0, 1.0), (1.0, -1.99004745483398, 0.99007225036621)),
)
# This avoids the logarithm of zero for digital silence.
_MIN_POWER = 1e-20


class LoudnessNormalizer:
    """Scales a stream to `TARGET_LUFS`. The result does not depend on how the stream is split.

    `gains` receives the gain codes of each frame that is returned.
    """

    def __init__(self, sample_rate: int, hop: int) -> None:
        self.gains = bytearray()
        self._hop, self._bin_weights = hop, _compute_bin_weights(sample_rate, hop)
        self._measurement_radius = int(_MEASUREMENT_RADIUS_SECONDS * sample_rate / hop)
        self._smoothing_radius = int(_SMOOTHING_RADIUS_SECONDS * sample_rate / hop)
        # The K-weighted power and the peak of each frame. It is None outside the recording.
        self._levels = deque[tuple[float, float] | None](maxlen=2 * self._measurement_radius)
        self._target_gains_db = deque[float](maxlen=2 * self._smoothing_radius + 1)
        self._partial_frame: Floats = np.empty(0, np.float32)
        self._delayed_frames = deque[Floats]()
        # The frame boundary whose gain was computed last, and the code of that gain.
        self._boundary_index = -self._measurement_radius - self._smoothing_radius
        self._boundary_code = 0

    def push_samples(self, samples: Floats) -> Floats:
        """Append `samples`, and return the normalized samples of the frames that they finish."""
        pending = np.concatenate([self._partial_frame, samples], dtype=np.float32)
        complete, self._partial_frame = np.split(pending, [len(pending) // self._hop * self._hop])
        outputs = map(self._advance_frame, complete.reshape(-1, self._hop))
        return np.concatenate([np.empty(0, np.float32), *outputs])

    def flush_samples(self) -> Floats:
        """End the stream, and return the remaining normalized samples."""
        outputs: list[Floats] = [np.empty(0, np.float32)]
        if len(self._partial_frame):
            outputs.append(self._advance_frame(self._partial_frame))
        while self._delayed_frames:
            outputs.append(self._advance_frame(None))
        return np.concatenate(outputs)

    def _advance_frame(self, frame: Floats | None) -> Floats:
        """Add `frame`, or None after the end. Return the frame whose gains are known, if any."""
        if frame is None:
            self._levels.append(None)
        else:
            spectrum = np.fft.rfft(frame.astype(np.float64), self._hop)
            power = float((np.square(np.abs(spectrum)) * self._bin_weights).sum())
            self._levels.append((power, float(np.abs(frame).max())))
            self._delayed_frames.append(frame)
        self._target_gains_db.append(self._compute_target_gain_db())
        # The window of every averaged target covers both frames at this boundary, so the average
        # respects their peaks.
        start_code = self._boundary_code
        self._boundary_code = quantize_gain(statistics.fmean(self._target_gains_db))
        self._boundary_index += 1
        if self._boundary_index <= 0:
            return np.empty(0, np.float32)
        samples, gains = self._delayed_frames.popleft(), bytes([start_code, self._boundary_code])
        self.gains += gains
        inverse_gains = compute_inverse_gains(gains, self._hop)[: len(samples)]
        return np.asarray(samples / inverse_gains, np.float32)

    def _compute_target_gain_db(self) -> float:
        """Return the gain that gives the window `TARGET_LUFS`, or a peak of 1 if that is lower."""
        powers, peaks = zip(*filter(None, self._levels), strict=True)
        loudness = _LOUDNESS_OFFSET_DB + 10 * math.log10(statistics.fmean(powers) + _MIN_POWER)
        peak_db = 10 * math.log10(max(peaks) ** 2 + _MIN_POWER)
        return min(TARGET_LUFS - loudness, -peak_db, MAX_GAIN_DB)


class NormalizingEncoder:
    """Wraps `encoder`, and normalizes its input if the codec `info` requires that."""

    def __init__(self, encoder: GraphStream, info: CodecInfo) -> None:
        self._encoder = encoder
        self._normalizer = (
            LoudnessNormalizer(info.sample_rate, info.hop) if info.normalize_loudness else None
        )

    def push_rows(self, samples: Floats) -> Floats:
        """Append `samples`, and return the latent frames that they complete."""
        if self._normalizer:
            samples = self._normalizer.push_samples(samples)
        return self._encoder.push_rows(samples)

    def flush_output(self) -> Floats:
        """End the stream, and return the remaining latent frames."""
        if self._normalizer:
            return self._encoder.process_all(self._normalizer.flush_samples())
        return self._encoder.flush_output()

    def pop_gains(self, frame_count: int) -> bytes:
        """Remove and return the gains of the next `frame_count` returned frames, if it has any."""
        if not self._normalizer:
            return b""
        gains = bytes(self._normalizer.gains[: frame_count * GAIN_BYTES_PER_FRAME])
        del self._normalizer.gains[: len(gains)]
        return gains


def normalize_clip(samples: Floats, info: CodecInfo) -> Floats:
    """Return the whole recording `samples` as the encoder of the codec `info` receives it."""
    if not info.normalize_loudness:
        return samples
    normalizer = LoudnessNormalizer(info.sample_rate, info.hop)
    return np.concatenate([normalizer.push_samples(samples), normalizer.flush_samples()])


def _compute_bin_weights(sample_rate: int, hop: int) -> Floats:
    """Return the weights that sum the squared real DFT of a frame to its K-weighted power."""
    frequencies = np.minimum(np.fft.rfftfreq(hop, 1 / sample_rate), _K_WEIGHTING_SAMPLE_RATE / 2)
    z = np.exp(2j * np.pi * frequencies / _K_WEIGHTING_SAMPLE_RATE)
    weights = np.full(len(frequencies), 1 / hop**2)
    # These bins also represent their negative frequencies.
    weights[1 : (hop + 1) // 2] *= 2
    for numerator, denominator in _K_WEIGHTING_BIQUADS:
        weights *= np.abs(np.polyval(numerator, z) / np.polyval(denominator, z)) ** 2
    return weights
