"""Encodes a recording's audio on a thread, and queues the frames for the optics."""

import queue
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

import numpy as np

from edge.audio import timeline
from edge.audio.dsp import SILENT_PEAK
from edge.bundle.framing import AudioSource
from edge.bundle.records import Dropout
from edge.device.clock import is_clock_synchronized
from edge.record.signals import StopRequest
from models_onnx.arrays import Floats, Ints
from models_onnx.codecs.loudness import NormalizingEncoder
from models_onnx.codecs.runtime import Codec

# The maximum number of samples in one call to the encoder.
_MAX_PUSH_SAMPLES = 1 << 16
# Live audio bypasses the optics while the queue is fuller than this.
_BYPASS_FILL_FRACTION = 0.9


@dataclass(frozen=True)
class FrameGroup:
    """The frames of one exposure. Only analog mode keeps their latents."""

    codes: Ints
    latents: Floats | None
    # The frames' gain codes. They are empty unless the codec normalizes loudness.
    gains: bytes


@dataclass(frozen=True)
class _BundleBoundary:
    """Marks where a bundle has reached its duration limit, and the next one starts."""

    first_sample_index: int
    start_time: datetime = field(default_factory=lambda: datetime.now(UTC))
    is_clock_synchronized: bool = field(default_factory=is_clock_synchronized)


class EncodedAudioQueue:
    """A bounded, transactional queue of frame groups and dropouts, filled by an encoder thread.

    The consumer reads with `get_next_items`, and calls `commit_items` once they are stored, or
    `rollback_items` to read them again after a failed write. The queue holds `max_backlog_seconds`
    of audio, and splits the audio into bundles of at most `max_bundle_seconds`.
    """

    def __init__(
        self,
        audio: Iterable[Floats | timeline.AudioBlock],
        codec: Codec,
        frames_per_group: int,
        keep_latents: bool,
        is_live: bool,
        max_bundle_seconds: float,
        max_backlog_seconds: float,
        stop_request: StopRequest,
        source: AudioSource,
    ) -> None:
        self.source = source
        self.start_time = datetime.now(UTC)
        self.is_clock_synchronized = is_clock_synchronized()
        self.sample_count = 0
        self.has_sound = False
        # The index, in the whole recording, of the current bundle's first sample.
        self.first_sample_index = self._committed_sample_count = 0
        self._uncommitted: list[FrameGroup | Dropout] = []
        # The committed dropouts that extend past the committed frames.
        self._open_dropouts: list[Dropout] = []
        self._requeued: deque[FrameGroup | Dropout | _BundleBoundary] = deque()
        # The exception that ended the audio early, if any.
        self.error: Exception | None = None
        self.is_truncated = False
        self._codec, self._frames_per_group = codec, frames_per_group
        self._keep_latents = keep_latents
        self._is_live, self._is_drained = is_live, False
        self._stop_request, self._abort_event = stop_request, threading.Event()
        # The player's limit applies to whole frames.
        max_frames = int(max_bundle_seconds * codec.info.sample_rate) // codec.info.hop
        self._max_bundle_samples = max_frames * codec.info.hop
        self._queue: queue.Queue[FrameGroup | Dropout | _BundleBoundary | None] = queue.Queue(
            int(max_backlog_seconds * codec.info.frames_per_second) // frames_per_group
        )
        self._ungrouped_latents: Floats = np.empty((0, codec.info.latent_size), np.float32)
        threading.Thread(
            target=self._encode_audio, args=(audio,), name="encoder", daemon=True
        ).start()

    def abort_encoding(self) -> None:
        """Stop reading audio, and have the queued frames stored as fallback records."""
        self._abort_event.set()

    def discard_remaining(self) -> None:
        """Drain the queue without storing it, so that the encoder thread can exit."""
        self.abort_encoding()
        while not self._is_drained:
            self._is_drained = self._queue.get() is None

    @property
    def has_ended(self) -> bool:
        """Whether all the audio has been encoded and consumed."""
        return self._is_drained and not self._requeued

    @property
    def bundle_sample_count(self) -> int:
        """The length of the current bundle, once `get_next_items` has reached its end."""
        boundary = self._get_boundary()
        end_index = boundary.first_sample_index if boundary else self.sample_count
        # After a rollback, the committed samples may include the last frame's padding.
        return max(end_index - self.first_sample_index, 0)

    def begin_next_bundle(self) -> bool:
        """Move on to the audio after a bundle's duration limit. Return False if there is none."""
        if (boundary := self._get_boundary()) is None:
            return False
        self._requeued.popleft()
        self.first_sample_index = self._committed_sample_count = boundary.first_sample_index
        self.start_time = boundary.start_time
        self.is_clock_synchronized = boundary.is_clock_synchronized
        return True

    def _get_boundary(self) -> _BundleBoundary | None:
        item = self._requeued[0] if self._requeued else None
        return item if isinstance(item, _BundleBoundary) else None

    @property
    def is_silent(self) -> bool:
        """Whether there has been audio, and all of it was digital silence."""
        return self.sample_count > 0 and not self.has_sound

    @property
    def should_bypass_optics(self) -> bool:
        """Whether to skip the exposures, because of a stop request or a nearly full queue."""
        is_backlogged = (
            self._is_live and self._queue.qsize() > _BYPASS_FILL_FRACTION * self._queue.maxsize
        )
        return (
            is_backlogged or self._abort_event.is_set() or self._stop_request.should_bypass_optics()
        )

    def get_next_items(self, max_group_count: int) -> tuple[list[FrameGroup], list[Dropout]]:
        """Wait for one group, and return up to `max_group_count` that are ready.

        The dropouts among them are returned too, with sample indices relative to the current
        bundle. An empty list of groups means that the bundle's audio has ended.
        """
        groups: list[FrameGroup] = []
        dropouts: list[Dropout] = []
        while len(groups) < max_group_count:
            if self._requeued:
                item = self._requeued.popleft()
            elif self._is_drained or (groups and self._queue.empty()):
                break
            elif (queued_item := self._queue.get()) is None:
                self._is_drained = True
                break
            else:
                item = queued_item
            if isinstance(item, _BundleBoundary):
                self._requeued.appendleft(item)
                break
            self._uncommitted.append(item)
            if isinstance(item, FrameGroup):
                groups.append(item)
            else:
                start = max(item.start - self.first_sample_index, 0)
                dropouts.append(
                    Dropout(
                        start, max(item.start + item.samples - self.first_sample_index - start, 0)
                    )
                )
        return groups, dropouts

    def peek_group(self) -> FrameGroup | None:
        """Return the next item without consuming it, if it is a group that is ready."""
        if not (self._requeued or self._is_drained or self._queue.empty()):
            if (queued_item := self._queue.get()) is None:
                self._is_drained = True
            else:
                self._requeued.append(queued_item)
        return (
            self._requeued[0]
            if self._requeued and isinstance(self._requeued[0], FrameGroup)
            else None
        )

    def commit_items(self) -> None:
        """Mark every item that has been returned as stored."""
        frame_count = sum(
            len(item.codes) for item in self._uncommitted if isinstance(item, FrameGroup)
        )
        self._committed_sample_count += frame_count * self._codec.info.hop
        self._open_dropouts = [
            item
            for item in (*self._open_dropouts, *self._uncommitted)
            if isinstance(item, Dropout)
            and item.start + item.samples > self._committed_sample_count
        ]
        self._uncommitted.clear()

    def rollback_items(self) -> None:
        """Requeue the uncommitted items, so that a new bundle can start with them.

        That bundle starts later by the committed audio, and repeats any dropout that reaches into
        it.
        """
        self._requeued.extendleft(reversed([*self._open_dropouts, *self._uncommitted]))
        self._open_dropouts, self._uncommitted = [], []
        stored_count = self._committed_sample_count - self.first_sample_index
        self.start_time += timedelta(seconds=stored_count / self._codec.info.sample_rate)
        self.first_sample_index = self._committed_sample_count

    def _encode_audio(self, audio: Iterable[Floats | timeline.AudioBlock]) -> None:
        try:
            encoder = self._codec.create_normalizing_encoder()
            try:
                for block in self._split_at_limits(audio):
                    if self._abort_event.is_set() or self._stop_request.is_aborted:
                        self.is_truncated = True
                        break
                    if self.sample_count and self.sample_count % self._max_bundle_samples == 0:
                        # A new encoder makes each bundle independent of the one before it.
                        full_encoder, encoder = encoder, self._codec.create_normalizing_encoder()
                        self._enqueue_groups(full_encoder, full_encoder.flush_output(), 1)
                        self._queue.put(_BundleBoundary(self.sample_count))
                    if isinstance(block, timeline.Gap):
                        self._queue.put(Dropout(self.sample_count, len(block)))
                    samples = block.samples if isinstance(block, timeline.AudioBlock) else block
                    if not (self.has_sound or isinstance(block, timeline.Gap)):
                        self.has_sound = bool((np.abs(samples) > SILENT_PEAK).any())
                    for start in range(0, len(samples), _MAX_PUSH_SAMPLES):
                        chunk = samples[start : start + _MAX_PUSH_SAMPLES]
                        self._enqueue_groups(
                            encoder, encoder.push_rows(chunk), self._frames_per_group
                        )
                        self.sample_count += len(chunk)
            finally:
                self._enqueue_groups(encoder, encoder.flush_output(), 1)
        except Exception as error:  # The consumer raises it after storing the earlier audio.
            self.error = error
        finally:
            self._queue.put(None)

    def _split_at_limits(
        self, audio: Iterable[Floats | timeline.AudioBlock]
    ) -> Iterator[Floats | timeline.AudioBlock]:
        """Yield the audio in non-empty blocks, none of which crosses the end of a bundle."""
        remaining_count = self._max_bundle_samples
        for block in audio:
            samples = block.samples if isinstance(block, timeline.AudioBlock) else block
            while len(samples):
                head, samples = samples[:remaining_count], samples[remaining_count:]
                remaining_count = remaining_count - len(head) or self._max_bundle_samples
                yield replace(block, samples=head) if isinstance(block, timeline.Gap) else head

    def _enqueue_groups(
        self, encoder: NormalizingEncoder, latents: Floats, min_frame_count: int
    ) -> None:
        """Queue groups of `latents` until fewer than `min_frame_count` frames remain."""
        pending_latents = np.concatenate([self._ungrouped_latents, latents])
        while len(pending_latents) >= min_frame_count:
            group_latents = pending_latents[: self._frames_per_group]
            pending_latents = pending_latents[self._frames_per_group :]
            kept_latents = group_latents.copy() if self._keep_latents else None
            codes = self._codec.quantize_latents(group_latents)
            self._queue.put(FrameGroup(codes, kept_latents, encoder.pop_gains(len(codes))))
        self._ungrouped_latents = pending_latents
