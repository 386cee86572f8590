"""Microphone capture and loudspeaker playback. An empty name selects the default device."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from edge.audio import portaudio
from edge.audio.dsp import Downmixer, Resampler
from edge.audio.timeline import AudioBlock, Gap, Timeline
from edge.errors import HardwareError
from models_onnx.arrays import Floats

__all__ = ["AudioBlock", "Gap", "Loudspeaker", "Microphone"]

# The device's buffer must cover the longest time for which another thread holds the GIL.
_LATENCY_SECONDS = 0.2
_BUFFER_FRAMES = 2048
_STALL_SECONDS = 2.0
_POLL_SECONDS = 0.1
# The downmixer's analysis window: about two seconds at 48 kHz.
_DOWNMIX_WINDOW_BUFFERS = 47
REWIND_SECONDS = 2.0


@dataclass(frozen=True)
class _CaptureBuffer:
    time: float
    sample_rate: int
    # The shape is (channels, frames).
    channels: Floats
    after_loss: bool


class Microphone:
    """Captures mono blocks at `sample_rate`. It is a context manager for one reading thread.

    Up to `max_buffers` device buffers are queued (30 s at 48 kHz). Further buffers are dropped,
    and read as a `Gap`. `channel` counts from 1, and 0 mixes all channels. `on_buffer` receives
    each buffer as it is read, unprocessed and with shape (channels, frames), and its sample rate.
    """

    def __init__(
        self,
        name: str,
        sample_rate: int,
        max_buffers: int = 700,
        *,
        channel: int = 0,
        on_buffer: Callable[[Floats, int], object] = lambda channels, rate: None,
    ) -> None:
        self._name, self._channel, self._on_buffer = name, channel, on_buffer
        self._buffers: queue.Queue[_CaptureBuffer] = queue.Queue(max_buffers)
        self._downmixer: Downmixer | None = None
        self._timeline = Timeline(sample_rate)
        self._unread_blocks: deque[AudioBlock] = deque()
        self._recent_blocks: deque[AudioBlock] = deque()
        self._resume_time = float("-inf")
        self._stream: Any = None
        self._device_rate = 0
        self._has_dropped_samples = False
        self._last_callback_time = 0.0
        # `read` raises an error when the device has delivered nothing for this long.
        self.stall_timeout_seconds = _STALL_SECONDS

    def __enter__(self) -> Self:
        self.reopen()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def reopen(self) -> None:
        """Find and open the device again. The time since it was closed is read as a `Gap`."""
        self.close()
        self._has_dropped_samples = True
        self._stream = portaudio.open_stream(
            "input",
            self._name,
            self._channel,
            callback=self._receive_buffer,
            blocksize=_BUFFER_FRAMES,
            latency=_LATENCY_SECONDS,
        )
        self._device_rate = round(self._stream.samplerate)
        try:
            with portaudio.translate_portaudio_errors("input"):
                self._stream.start()
        except HardwareError:
            self.close()
            raise
        self._last_callback_time = time.monotonic()

    def read(self, timeout: float) -> AudioBlock | None:
        """Return the next `AudioBlock` or `Gap`, or None after `timeout` seconds.

        Raise `HardwareError` if the device is unplugged or stalled and the queue is empty.
        """
        deadline = time.monotonic() + timeout
        while True:
            while self._unread_blocks:
                if len(block := self._unread_blocks.popleft().slice_from(self._resume_time)):
                    self._resume_time = float("-inf")
                    self._recent_blocks.append(block)
                    while self._recent_blocks[0].end_time < block.time - REWIND_SECONDS:
                        self._recent_blocks.popleft()
                    return block
            try:
                poll_timeout = min(max(deadline - time.monotonic(), 0), _POLL_SECONDS)
                buffer = self._buffers.get(timeout=poll_timeout)
                self._unread_blocks += self._timeline.add_buffer(
                    self._downmix_buffer(buffer), buffer.after_loss
                )
            except queue.Empty:
                if time.monotonic() - self._last_callback_time > self.stall_timeout_seconds:
                    self._handle_stall()
                elif time.monotonic() >= deadline:
                    return None

    def seek_to_time(self, timestamp: float) -> None:
        """Make `read` continue from the first sample at or after `timestamp`.

        `timestamp` may be up to `REWIND_SECONDS` earlier than the last block that was read.
        """
        self._unread_blocks.extendleft(reversed(self._recent_blocks))
        self._recent_blocks.clear()
        self._resume_time = timestamp

    def _downmix_buffer(self, buffer: _CaptureBuffer) -> AudioBlock:
        """Downmix `buffer` without lookahead, which would add latency."""
        self._on_buffer(buffer.channels, buffer.sample_rate)
        selected = buffer.channels[[self._channel - 1]] if self._channel else buffer.channels
        if self._downmixer is None or self._downmixer.channel_count != len(selected):
            self._downmixer = Downmixer(len(selected), _DOWNMIX_WINDOW_BUFFERS)
        self._downmixer.measure_step(selected)
        return AudioBlock(
            buffer.time, buffer.sample_rate, self._downmixer.mix_step(selected).clip(-1, 1)
        )

    def _handle_stall(self) -> None:
        """Queue the resampler's remaining samples, or raise `HardwareError` if there are none."""
        self._unread_blocks += self._timeline.finish_run()
        if not self._unread_blocks:
            raise HardwareError(
                "the microphone has stopped delivering sound",
                hint="check its cable, or plug it in again",
            )

    def _receive_buffer(self, data: Any, frame_count: int, times: Any, status: Any) -> None:
        """Queue the interleaved float32 samples in `data`. PortAudio's own thread calls this."""
        self._last_callback_time = now = time.monotonic()
        # Some drivers report no capture time. A buffer's age is at least its duration.
        age = times.currentTime - times.inputBufferAdcTime if times.inputBufferAdcTime else 0
        age = max(age, frame_count / self._device_rate)
        after_loss = self._has_dropped_samples or status.input_overflow
        channels = np.frombuffer(data, np.float32).reshape(frame_count, -1).T.copy()
        try:
            self._buffers.put_nowait(
                _CaptureBuffer(now - age, self._device_rate, channels, after_loss)
            )
            self._has_dropped_samples = False
        except queue.Full:
            self._has_dropped_samples = True

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            stream.close(ignore_errors=True)


class Loudspeaker:
    """A context manager that yields `write(samples)`, and on exit waits until playback ends.

    `write` waits only for the previous block, so the caller decodes while this block plays.
    """

    def __init__(self, name: str, sample_rate: int) -> None:
        self._name, self._sample_rate = name, sample_rate

    def __enter__(self) -> Callable[[Floats], None]:
        self._stream = portaudio.open_stream("output", self._name, latency=_LATENCY_SECONDS)
        self._resampler = Resampler(self._sample_rate, self._stream.samplerate)
        self._worker, self._cancelled = ThreadPoolExecutor(1), threading.Event()
        self._current_write: Future[None] | None = None
        return self._write_samples

    def __exit__(self, error_type: type[BaseException] | None, *details: object) -> None:
        try:
            if error_type is None:
                # Stopping a blocking stream can drop the samples in the device's buffer.
                padding = np.zeros(round(2 * self._stream.latency * self._stream.samplerate))
                self._submit_samples(
                    np.concatenate([self._resampler.flush_samples(), padding])
                ).result()
                self._stream.stop(ignore_errors=True)
        finally:
            self._cancelled.set()
            self._worker.shutdown()
            self._stream.close(ignore_errors=True)

    def _write_samples(self, samples: Floats) -> None:
        self._submit_samples(self._resampler.push_samples(samples))

    def _submit_samples(self, samples: Floats) -> Future[None]:
        """Wait for the previous block, then start playing `samples` on the worker thread."""
        if self._current_write:
            self._current_write.result()
        self._current_write = self._worker.submit(self._play_samples, samples)
        return self._current_write

    def _play_samples(self, samples: Floats) -> None:
        with portaudio.translate_portaudio_errors("output"):
            if self._stream.stopped:
                self._stream.start()
            # A write cannot be interrupted, so each one is short.
            for start in range(0, len(samples), _BUFFER_FRAMES):
                if self._cancelled.is_set():
                    return
                chunk = samples[start : start + _BUFFER_FRAMES].clip(-1, 1).astype(np.float32)
                self._stream.write(chunk.repeat(self._stream.channels).tobytes())
