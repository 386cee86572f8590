"""Streaming downmix to mono, and sample rate conversion without a time shift.

The downmix removes DC offsets and corrects inverted polarity. For clean input it is the mean of the
channels.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache

import numpy as np
import soxr

from models_onnx.arrays import Floats

# A sample within 1.5 LSB of zero, at 16 bits, is silence or dither.
SILENT_PEAK = 1.5 / 32768
# Most recordings have a DC offset below this (-70 dBFS), which is not removed.
_MIN_DC_OFFSET = 3e-4
# A channel within 12 dB of the loudest counts fully in the mean, and a quieter one by its power.
_FULL_WEIGHT_POWER = 1 / 16
_INVERTED_CORRELATION = -0.4
_MIN_MEASURED_FRAMES = 128
_STEP_SECONDS = 0.5
_LOOKAHEAD_STEPS = 3


class Downmixer:
    """Downmixes steps of shape (channels, frames): y = sum_i w[i] * (x[i] - dc[i]).

    The DC offsets and weights are estimated from the last `window_steps` measured steps.
    """

    def __init__(self, channel_count: int, window_steps: int) -> None:
        self.channel_count = channel_count
        self._means: deque[Floats] = deque(maxlen=window_steps)
        self._covariances: deque[Floats] = deque(maxlen=window_steps)
        self._signs = np.ones(channel_count)
        self._previous_estimates: tuple[Floats, Floats] | None = None
        self._is_constant = np.zeros(channel_count, bool)

    def measure_step(self, step: Floats) -> None:
        """Add the mean and covariance of `step` to the analysis window."""
        if step.shape[1] >= _MIN_MEASURED_FRAMES:
            # A Hann window keeps a partial cycle at either end from biasing the mean.
            mean = step @ _make_hann_weights(step.shape[1])
            centered = step - mean[:, None]
            self._means.append(mean)
            self._covariances.append(centered @ centered.T / step.shape[1])

    def mix_step(self, step: Floats) -> Floats:
        """Return the mono samples of `step`, crossfading from the previous offsets and weights."""
        if not self._means:
            return np.asarray(step.mean(axis=0))
        offsets, weights = self._estimate_dc_offsets(), self._update_weights()
        last_offsets, last_weights = self._previous_estimates or (offsets, weights)
        self._previous_estimates = offsets, weights
        # A channel that is constant in this step is muted, whatever its estimated offset.
        is_constant = (step == step[:, :1]).all(axis=1)
        self._is_constant = (
            is_constant
            if step.shape[1] >= _MIN_MEASURED_FRAMES
            else is_constant & self._is_constant
        )
        current_mix = self._apply_weights(step, offsets, weights)
        if np.array_equal(offsets, last_offsets) and np.array_equal(weights, last_weights):
            return current_mix
        previous_mix = self._apply_weights(step, last_offsets, last_weights)
        return previous_mix + (current_mix - previous_mix) * _make_ramp(len(current_mix))

    def _apply_weights(self, step: Floats, offsets: Floats, weights: Floats) -> Floats:
        weights = np.where(self._is_constant, 0, weights).astype(np.float32)
        mono = step[0] * weights[0] if len(step) == 1 else weights @ step
        return np.asarray(mono - np.float32(weights @ offsets))

    def _estimate_dc_offsets(self) -> Floats:
        """Return the DC offset of each channel, or 0 where it is below its uncertainty."""
        means = np.array(self._means)
        # The median rejects transients, and follows a step in the offset without smoothing it.
        offsets = np.median(means, axis=0)
        median_deviation = np.median(np.abs(means - offsets), axis=0)
        noise_floor = np.sqrt(np.diagonal(np.array(self._covariances), 0, 1, 2).min(axis=0))
        uncertainty = np.maximum(2 * median_deviation, noise_floor / 20).clip(_MIN_DC_OFFSET)
        is_significant = np.abs(offsets) > uncertainty
        return np.where(is_significant, offsets, 0)

    def _update_weights(self) -> Floats:
        """Return the weights sign[i] / sum_j min(1, power[j] / (max power * `_FULL_WEIGHT_POWER`)).

        Every channel is kept, but a dead one does not add to the divisor. The sign flips for a
        channel that is anticorrelated with the first loud channel.
        """
        if self.channel_count == 1:
            return self._signs
        covariance = np.array(self._covariances, np.float64).sum(axis=0)
        powers = covariance.diagonal()
        if not powers.any():
            return self._signs / len(powers)
        reference_index = np.argmax(powers >= powers.max() / 4)
        reference_covariance = (
            covariance[reference_index] * self._signs * self._signs[reference_index]
        )
        is_inverted = reference_covariance < _INVERTED_CORRELATION * np.sqrt(
            powers * powers[reference_index]
        )
        self._signs = np.where(is_inverted, -self._signs, self._signs)
        return np.asarray(
            self._signs / np.minimum(powers / powers.max() / _FULL_WEIGHT_POWER, 1).sum()
        )


def downmix_blocks(blocks: Iterable[Floats], sample_rate: int) -> Iterator[Floats]:
    """Yield the downmix of `blocks`, which have shape (channels, frames).

    Lookahead makes the first sample correct. The result does not depend on the block sizes.
    """
    downmixer: Downmixer | None = None
    pending_steps: deque[Floats] = deque()
    for step in rechunk_blocks(blocks, round(_STEP_SECONDS * sample_rate)):
        downmixer = downmixer or Downmixer(len(step), 2 * _LOOKAHEAD_STEPS + 1)
        downmixer.measure_step(step)
        pending_steps.append(step)
        if len(pending_steps) > _LOOKAHEAD_STEPS:
            yield downmixer.mix_step(pending_steps.popleft())
    while downmixer and pending_steps:
        yield downmixer.mix_step(pending_steps.popleft())


def rechunk_blocks(blocks: Iterable[Floats], step_frames: int) -> Iterator[Floats]:
    """Yield `blocks` with shape (channels, `step_frames`). Only the last can be shorter."""
    buffered: list[Floats] = []
    frame_count = 0
    for block in blocks:
        buffered.append(block)
        frame_count += block.shape[1]
        if frame_count >= step_frames:
            joined = np.concatenate(buffered, axis=1)
            for start in range(0, frame_count - step_frames + 1, step_frames):
                yield np.ascontiguousarray(joined[:, start : start + step_frames])
            buffered = [joined[:, frame_count - frame_count % step_frames :]]
            frame_count = frame_count % step_frames
    if frame_count:
        yield np.ascontiguousarray(np.concatenate(buffered, axis=1))


@lru_cache(4)
def _make_hann_weights(frame_count: int) -> Floats:
    window = np.hanning(frame_count)
    return np.asarray(window / window.sum(), np.float32)


@lru_cache(4)
def _make_ramp(frame_count: int) -> Floats:
    return np.linspace(0, 1, frame_count, dtype=np.float32)


class Resampler:
    """Converts consecutive mono blocks from `from_rate` to `to_rate` with libsoxr."""

    def __init__(self, from_rate: float, to_rate: float) -> None:
        self._stream = soxr.ResampleStream(from_rate, to_rate, 1, dtype="float32")

    def push_samples(self, samples: Floats) -> Floats:
        return np.asarray(self._stream.resample_chunk(np.ascontiguousarray(samples, np.float32)))

    def flush_samples(self) -> Floats:
        """Return the samples that remain in the filter, and start a new stream."""
        tail = np.asarray(self._stream.resample_chunk(np.zeros(0, np.float32), last=True))
        self._stream.clear()
        return tail


def resample_blocks(blocks: Iterable[Floats], from_rate: float, to_rate: float) -> Iterator[Floats]:
    resampler = Resampler(from_rate, to_rate)
    yield from map(resampler.push_samples, blocks)
    yield resampler.flush_samples()
