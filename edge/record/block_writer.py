"""Exposes a recording's encoded audio, and writes it to one bundle block by block.

A block consists of `AUDIO_SLOTS_PER_BLOCK` audio slots and, in exact mode, parity slots. Each slot
is one exposure. A fallback record ("rescue record" in the public interface) stores a slot's codes
digitally when its exposure cannot be relied on.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from calibration.signals.patterns import Picture
from edge.bundle import records
from edge.bundle.commitment import Frames, Stream, commit_slot, compute_dropout_flags
from edge.bundle.framing import NO_COMMITMENT, AudioSource
from edge.bundle.records import (
    AUDIO_SLOTS_PER_BLOCK,
    Dropout,
    Exposure,
    FallbackRecord,
    Slot,
    StreamInfo,
    Trailer,
)
from edge.bundle.writer import BundleWriter
from edge.errors import DamagedError, IncompleteError, ModelError
from edge.link.modes import EncodedSlot, LinkMode
from edge.link.scrambler import Scrambler
from edge.record.encoder import EncodedAudioQueue, FrameGroup
from edge.record.faults import Fault
from edge.record.validation import ValidationResult
from edge.rig.protocols import Rig
from models_onnx.arrays import Floats
from models_onnx.codecs.runtime import Codec


class OpticalRecorder(Protocol):
    """The members of `edge.record.recorder.Recorder` that a `BlockWriter` uses."""

    rig: Rig
    codec: Codec
    mode: LinkMode

    def has_free_space(self, directory: Path) -> bool: ...

    def expose_pictures(
        self, pictures: Sequence[Picture], next_picture: Picture | None = None
    ) -> Iterator[ValidationResult]: ...


@dataclass
class Recorded:
    """The statistics of a recording, updated while it is stored.

    `optical_seconds` is the total time on the rig's clock, `exposures` counts the stored exposures,
    and `rescued_seconds` is the audio that is held in fallback records. `source` and
    `sequence_number` are as signed in the bundle's header, where 0 means not numbered.
    """

    path: Path
    audio_seconds: float = 0.0
    optical_seconds: float = 0.0
    exposures: int = 0
    rescued_seconds: float = 0.0
    faults: list[Fault] = field(default_factory=list)
    kbps: float = 0.0
    source: AudioSource = "unknown"
    sequence_number: int = 0

    @property
    def is_disk_full(self) -> bool:
        return Fault.DISK in self.faults

    def make_truncation_error(self) -> IncompleteError:
        cause, hint = Fault.DISK.value if self.is_disk_full else ("interrupted", "record it again")
        return IncompleteError(
            f"{cause}: {self.path} holds only the first {self.audio_seconds:.1f} s",
            hint=hint,
        )


def build_stream_info(recorder: OpticalRecorder, encoder_queue: EncodedAudioQueue) -> StreamInfo:
    """Describe the next bundle of `encoder_queue`, or raise if playback would refuse it."""
    mode, codec_info = recorder.mode, recorder.codec.info
    stream_info = StreamInfo(
        mode.name,
        mode.group,
        mode.frames_per_slot,
        codec_info.name,
        codec_info.weights_sha256,
        codec_info.sample_rate,
        codec_info.hop,
        mode.packing.codebook_count,
        mode.packing.code_bits,
        encoder_queue.start_time.isoformat(timespec="seconds"),
        encoder_queue.is_clock_synchronized,
        recorder.codec.compute_decoding_sha256(mode.codec_files),
        codec_info.normalize_loudness,
        codec_info.revision,
    )
    if not _is_decodable(stream_info):
        raise ModelError(
            f"the description of the codec {codec_info.name!r} does not fit in a bundle",
            hint="check weights_sha256 in its codec.toml, or install the codec again",
        )
    return stream_info


def _is_decodable(payload: records.Payload) -> bool:
    """Return whether `payload` is within the limits that the player's parser enforces."""
    try:
        records.decode_payload(records.encode_payload(payload))
    except DamagedError:
        return False
    return True


class BlockWriter:
    """Writes the records of one bundle.

    A slot gets a fallback record unless its exposure and its block's parity exposures are all
    valid.
    """

    def __init__(
        self,
        recorder: OpticalRecorder,
        encoder_queue: EncodedAudioQueue,
        stream_info: StreamInfo,
        writer: BundleWriter,
        on_progress: Callable[[Recorded], object],
    ) -> None:
        self._recorder, self._mode = recorder, recorder.mode
        self._encoder_queue, self._writer = encoder_queue, writer
        self._scrambler, self._on_progress = Scrambler(writer.scrambler_key), on_progress
        self._result = Recorded(
            writer.path,
            kbps=recorder.codec.info.kbps,
            source=writer.header.source,
            sequence_number=writer.header.sequence_number,
        )
        self._stream = Stream.from_header(writer.header, records.encode_payload(stream_info))
        # The commitments of the current block's audio slots. Analog mode has none.
        self._commitments: dict[Slot, bytes] = {}
        # The gain codes of the current block's audio slots, in order.
        self._gains: dict[Slot, bytes] = {}
        self._payloads_without_fallback: dict[Slot, bytes] = {}
        self._dropouts: list[Dropout] = []
        # Once the rig has stalled, it is not tried again until the next block.
        self._is_rig_stalled = False
        self._stream_info = stream_info
        self._frame_seconds = stream_info.hop / stream_info.sample_rate

    def write_recording(self) -> Recorded:
        """Write blocks until the bundle's audio ends, and then the trailer."""
        result, clock = self._result, self._recorder.rig.clock
        start_time = clock.now()
        for block_index in itertools.count():
            self._begin_block(block_index)
            if self._write_block(block_index) < AUDIO_SLOTS_PER_BLOCK:
                break
        sample_count = self._encoder_queue.bundle_sample_count
        result.audio_seconds = sample_count / self._stream_info.sample_rate
        result.rescued_seconds = min(result.rescued_seconds, result.audio_seconds)
        result.optical_seconds = clock.now() - start_time
        fault_names = " ".join(fault.name.lower() for fault in result.faults)
        # This gives even a one-block recording two copies of its stream info.
        self._write_record(self._stream_info)
        self._write_record(Trailer(sample_count, float(result.optical_seconds), fault_names))
        return result

    def _begin_block(self, block_index: int) -> None:
        """Repeat the stream info and open dropouts, so that a reader can start at this block."""
        first_sample = (
            block_index * AUDIO_SLOTS_PER_BLOCK * self._mode.frames_per_slot * self._stream_info.hop
        )
        self._dropouts = [d for d in self._dropouts if d.start + d.samples > first_sample]
        self._write_record(self._stream_info)
        for dropout in self._dropouts:
            self._write_record(dropout)
        self._payloads_without_fallback, self._commitments, self._gains = {}, {}, {}
        self._is_rig_stalled = False

    def _write_block(self, block_index: int) -> int:
        """Expose and write the audio and parity slots of a block. Return its audio slot count."""
        payloads: dict[Slot, bytes] = {}
        parity_slots: dict[Slot, EncodedSlot] = {}
        while len(payloads) < AUDIO_SLOTS_PER_BLOCK:
            groups, dropouts = self._encoder_queue.get_next_items(
                AUDIO_SLOTS_PER_BLOCK - len(payloads)
            )
            self._dropouts += dropouts
            for dropout in dropouts:
                self._write_record(dropout)
            if not groups:
                break
            encoded_slots = {}
            for group in groups:
                slot = Slot(block_index, len(payloads), len(group.codes))
                payloads[slot] = self._payloads_without_fallback[slot] = (
                    self._mode.packing.pack_codes(group.codes)
                )
                self._gains[slot] = group.gains
                encoded_slots[slot] = self._render_slot(slot, payloads[slot], group.latents)
                if not self._mode.is_analog:
                    self._commitments[slot] = self._compute_commitment(slot, group)
            parity_slots = (
                self._render_parity_slots(block_index, payloads)
                if len(payloads) == AUDIO_SLOTS_PER_BLOCK
                else {}
            )
            next_position = divmod(
                block_index * AUDIO_SLOTS_PER_BLOCK + len(payloads), AUDIO_SLOTS_PER_BLOCK
            )
            self._expose_slots(
                encoded_slots,
                next(iter(parity_slots.values()), None) or self._render_next_slot(*next_position),
            )
            self._result.audio_seconds += (
                sum(slot.frame_count for slot in encoded_slots) * self._frame_seconds
            )
            if not self._recorder.has_free_space(self._writer.path.parent):
                self._record_fault(Fault.DISK)
                self._encoder_queue.abort_encoding()
            self._on_progress(self._result)
        if self._payloads_without_fallback:
            parity_slots = parity_slots or self._render_parity_slots(block_index, payloads)
            if not self._expose_slots(parity_slots, self._render_next_slot(block_index + 1, 0)):
                self._write_fallback_records(list(self._payloads_without_fallback))
        self._encoder_queue.commit_items()
        return len(payloads)

    def _compute_commitment(self, slot: Slot, group: FrameGroup) -> bytes:
        """Return the commitment to the codes and gains of `group`, with their dropout flags.

        The encoder queues a dropout before any frame that overlaps it, so `_dropouts` holds every
        one that a reader will find for this slot.
        """
        slot_index = slot.block_index * AUDIO_SLOTS_PER_BLOCK + slot.position
        start_frame = slot_index * self._mode.frames_per_slot
        frame_indices = range(start_frame, start_frame + slot.frame_count)
        flags = compute_dropout_flags(self._dropouts, frame_indices, self._stream_info.hop)
        frames = Frames(start_frame, group.codes, flags, group.gains)
        return commit_slot(self._writer.salt_key, self._stream, frames)

    def _get_gains(self, slot: Slot) -> bytes:
        """Return the gains of `slot`. A parity slot repeats those of its whole block."""
        is_parity = slot.position >= AUDIO_SLOTS_PER_BLOCK
        return b"".join(self._gains.values()) if is_parity else self._gains[slot]

    def _render_parity_slots(
        self, block_index: int, payloads: dict[Slot, bytes]
    ) -> dict[Slot, EncodedSlot]:
        frame_count, encoded_slots = sum(slot.frame_count for slot in payloads), {}
        for position, parity_payload in enumerate(
            self._mode.encode_parity(list(payloads.values())), AUDIO_SLOTS_PER_BLOCK
        ):
            slot = Slot(block_index, position, frame_count)
            encoded_slots[slot] = self._render_slot(slot, parity_payload, None)
        return encoded_slots

    def _render_next_slot(self, block_index: int, position: int) -> EncodedSlot | None:
        """Render the slot at `position` ahead of time, or return None if it is not yet encoded."""
        if (group := self._encoder_queue.peek_group()) is None:
            return None
        slot = Slot(block_index, position, len(group.codes))
        return self._render_slot(slot, self._mode.packing.pack_codes(group.codes), group.latents)

    def _render_slot(self, slot: Slot, payload: bytes, latents: Floats | None) -> EncodedSlot:
        return self._mode.encode_slot(self._scrambler, slot.exposure_index, payload, latents)

    def _expose_slots(
        self, encoded_slots: dict[Slot, EncodedSlot], next_slot: EncodedSlot | None
    ) -> bool:
        """Expose and write `encoded_slots`, and return whether every exposure was valid.

        The rig may start displaying `next_slot` while the last exposure is read out.
        """
        pictures = [picture for picture, _ in encoded_slots.values()]
        validations = self._recorder.expose_pictures(pictures, next_slot and next_slot.picture)
        are_all_valid = True
        for slot, (_, ranges) in encoded_slots.items():
            is_bypassed = self._encoder_queue.should_bypass_optics
            validation = None if is_bypassed or self._is_rig_stalled else next(validations, None)
            self._is_rig_stalled |= validation is None and not is_bypassed
            exposure = None
            if validation and validation.counts is not None:
                gains = self._get_gains(slot)
                exposure = Exposure(slot, validation.counts, ranges, validation.shift, gains)
                # Only analog mode has ranges, which a custom codec's latents may overflow.
                if len(ranges) and not _is_decodable(exposure):
                    exposure, are_all_valid = None, False
                    self._write_fallback_records([slot])
            skip_reason = Fault.HURRIED if is_bypassed else Fault.STALLED
            if fault := validation.fault if validation else skip_reason:
                are_all_valid = False
                self._write_fallback_records([slot])
                self._record_fault(fault)
            if exposure:
                self._write_record(exposure)
                self._result.exposures += 1
        return are_all_valid

    def _record_fault(self, fault: Fault) -> None:
        if fault not in self._result.faults:
            self._result.faults.append(fault)
            self._on_progress(self._result)

    def _write_fallback_records(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            if slot in self._payloads_without_fallback:
                payload = self._payloads_without_fallback.pop(slot)
                self._write_record(FallbackRecord(slot, payload, self._get_gains(slot)))
                self._result.rescued_seconds += slot.frame_count * self._frame_seconds

    def _write_record(self, payload: records.Payload) -> None:
        commitment = NO_COMMITMENT
        if isinstance(payload, Exposure | FallbackRecord):
            commitment = self._commitments.get(payload.slot, NO_COMMITMENT)
        self._writer.append_record(records.encode_payload(payload), commitment)
