"""Timestamped audio blocks, and detection of gaps between microphone buffers."""

import math
from collections import deque
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from edge.audio.dsp import Resampler
from models_onnx.arrays import Floats

# Buffers in the start time estimate: few enough to follow the sound card's clock drift.
_START_TIME_WINDOW = 40
# A larger lag behind the system clock is a loss, even if the driver reported none.
_MAX_LAG_SECONDS = 0.1


@dataclass(frozen=True)
class AudioBlock:
    """Mono samples. `time` is the `time.monotonic` timestamp of the first sample."""

    time: float
    sample_rate: int
    samples: Floats

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def end_time(self) -> float:
        return self.time + len(self) / self.sample_rate

    def slice_from(self, timestamp: float) -> Self:
        """Return the samples at or after `timestamp`."""
        skipped_count = self._count_samples_before(timestamp)
        time = self.time + skipped_count / self.sample_rate
        return replace(self, time=time, samples=self.samples[skipped_count:])

    def slice_until(self, timestamp: float) -> Self:
        """Return the samples before `timestamp`."""
        return replace(self, samples=self.samples[: self._count_samples_before(timestamp)])

    def _count_samples_before(self, timestamp: float) -> int:
        return math.ceil(min(max((timestamp - self.time) * self.sample_rate, 0), len(self)))


class Gap(AudioBlock):
    """`len(gap)` lost samples. `samples` is a broadcast array of zeros, which uses no memory."""


class Timeline:
    """Resamples microphone buffers to `sample_rate`, timestamps them, and inserts gaps.

    A run is a sequence of buffers with no loss. Callbacks can be late but never early, so the
    start time of a run is the minimum of the estimates from its recent buffers.
    """

    def __init__(self, sample_rate: int) -> None:
        self._sample_rate = sample_rate
        self._resampler: Resampler | None = None
        self._start_time_estimates: deque[float] = deque(maxlen=_START_TIME_WINDOW)
        # The start time of the current run, and its sample counts before and after resampling.
        self._start_time = 0.0
        self._input_count = self._output_count = 0
        self._end_time: float | None = None

    def add_buffer(self, buffer: AudioBlock, after_loss: bool) -> list[AudioBlock]:
        """Return the blocks that `buffer`, at the device's sample rate, completes.

        `after_loss` is true if samples are known to be missing before `buffer`.
        """
        self._start_time_estimates.append(buffer.time - self._input_count / buffer.sample_rate)
        is_lagging = min(self._start_time_estimates) - self._start_time > _MAX_LAG_SECONDS
        blocks = self.finish_run() if after_loss or is_lagging else []
        if self._resampler is None:
            if self._end_time is not None:
                lost_count = max(1, round((buffer.time - self._end_time) * self._sample_rate))
                silence = np.broadcast_to(np.float32(0), lost_count)
                blocks.append(Gap(self._end_time, self._sample_rate, silence))
            self._resampler = Resampler(buffer.sample_rate, self._sample_rate)
            self._start_time_estimates = deque([buffer.time], _START_TIME_WINDOW)
            self._input_count = self._output_count = 0
        self._start_time = min(self._start_time_estimates)
        self._input_count += len(buffer)
        return blocks + self._make_blocks(self._resampler.push_samples(buffer.samples))

    def finish_run(self) -> list[AudioBlock]:
        """End the run and return its remaining samples. The next buffer follows a gap."""
        resampler, self._resampler = self._resampler, None
        return self._make_blocks(resampler.flush_samples()) if resampler else []

    def _make_blocks(self, samples: Floats) -> list[AudioBlock]:
        block = AudioBlock(
            self._start_time + self._output_count / self._sample_rate, self._sample_rate, samples
        )
        self._output_count += len(block)
        self._end_time = block.end_time
        return [block] if len(block) else []
