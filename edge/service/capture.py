"""The service's audio input: a reconnecting microphone, and the session of one recording."""

import math
import queue
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from edge.audio.timeline import AudioBlock, Gap
from edge.errors import HardwareError
from edge.record.pipeline import start_encoding
from edge.record.recorder import Recorder
from edge.record.sources import AudioSource, SourceKind
from edge.rig.protocols import Clock
from edge.service.limits import ServiceLimits
from edge.service.status import FaultRegistry, format_error

_POLL_SECONDS = 0.05


class AudioInput(Protocol):
    """See `edge.audio.devices.Microphone`."""

    def reopen(self) -> None: ...

    def read(self, timeout: float) -> AudioBlock | None: ...

    def seek_to_time(self, moment: float) -> None: ...


class ReconnectingMicrophone:
    """Reports an unplugged microphone as a fault, and reopens it periodically."""

    def __init__(
        self,
        microphone: AudioInput,
        faults: FaultRegistry,
        clock: Clock,
        reopen_interval_seconds: float,
    ) -> None:
        self._clock, self._reopen_interval_seconds = clock, reopen_interval_seconds
        self._microphone, self._faults = microphone, faults
        self.is_open = False
        self._reopen_time = 0.0

    def read_block(self, resume_time: float | None = None) -> AudioBlock | None:
        """Return the next block, or None after `_POLL_SECONDS`.

        A reopened microphone continues from `resume_time`, and reports the missing audio as a gap.
        """
        try:
            if not self.is_open:
                if self._clock.now() < self._reopen_time:
                    self._clock.sleep_until(self._clock.now() + _POLL_SECONDS)
                    return None
                self._microphone.reopen()
                self.is_open = True
                if resume_time is not None:
                    self._microphone.seek_to_time(resume_time)
            block = self._microphone.read(_POLL_SECONDS)
        except HardwareError as error:
            self.is_open = False
            self._reopen_time = self._clock.now() + self._reopen_interval_seconds
            # Otherwise a device that opens but delivers nothing would alternate two log messages.
            if "microphone" not in self._faults:
                self._faults.report_fault("microphone", format_error(error))
            return None
        if block is not None:
            self._faults.clear_fault("microphone")
        return block


class RecordingSession:
    """Buffers the audio between a start and a stop, on its way to the encoder thread.

    Times are on the microphone's clock. `add_block` never waits for the encoder.
    """

    def __init__(self, recorder: Recorder, start_time: float, limits: ServiceLimits) -> None:
        self._limits = limits
        self.captured_until_time, self.stop_time = start_time, math.inf
        self.is_closed = False
        # Set by the worker thread once the recording accepts no more audio.
        self.is_cancelled = False
        self._sample_rate = recorder.codec.info.sample_rate
        self._blocks: queue.SimpleQueue[AudioBlock | None] = queue.SimpleQueue()
        self._added_sample_count = 0
        self._is_fully_encoded = False
        self.encoder_queue = start_encoding(
            recorder, AudioSource(SourceKind.MICROPHONE, self._iter_blocks())
        )

    @property
    def is_overflowing(self) -> bool:
        return (
            self._added_sample_count - self.encoder_queue.sample_count
            > self._limits.max_unencoded_seconds * self._sample_rate
        )

    @property
    def is_muted(self) -> bool:
        grace_samples = self._limits.silence_grace_seconds * self._sample_rate
        return self.encoder_queue.is_silent and self.encoder_queue.sample_count > grace_samples

    def add_block(self, block: AudioBlock) -> None:
        if len(kept_block := block.slice_until(self.stop_time)):
            self._added_sample_count += len(kept_block)
            self._blocks.put(kept_block)
        self.captured_until_time = block.end_time
        if self.captured_until_time >= self.stop_time:
            self.close()

    def add_gap(self, end_time: float) -> None:
        """Add a dropout that lasts from the last captured sample until `end_time`."""
        lost_sample_count = max(
            0, math.ceil((end_time - self.captured_until_time) * self._sample_rate)
        )
        self.add_block(
            Gap(
                self.captured_until_time,
                self._sample_rate,
                np.broadcast_to(np.float32(0), lost_sample_count),
            )
        )

    def close(self) -> None:
        self.is_closed = True
        self._blocks.put(None)

    def bypass_optics_if_encoded(self) -> None:
        """Bypass the optics, but only once all audio is encoded. Call it repeatedly.

        Aborting earlier would drop the audio that the encoder has not read.
        """
        if self._is_fully_encoded:
            self.encoder_queue.abort_encoding()

    def _iter_blocks(self) -> Iterator[AudioBlock]:
        while (block := self._blocks.get()) is not None:
            yield block
        self._is_fully_encoded = True
