"""Groups a bundle's records into blocks, and finds the length of the recording."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from edge.bundle.framing import RecordProof
from edge.bundle.records import (
    AUDIO_SLOTS_PER_BLOCK,
    MAX_RECORDING_SECONDS,
    Dropout,
    Exposure,
    FallbackRecord,
    Trailer,
    make_malformed_error,
)
from edge.errors import IncompleteError
from edge.playback.decrypted_bundle import END_BLOCK_INDEX, DecryptedBundle

# A few records can claim any length. This bounds the silence that is written for the rest.
MAX_SILENCE_SECONDS = MAX_RECORDING_SECONDS


@dataclass
class StoredBlock:
    """The records of one block. The dictionaries are keyed by a slot's position in the block."""

    index: int
    # The recording is known to reach this frame, which is at most the next stored block's first.
    end_frame: int = 0
    exposures: dict[int, Exposure] = field(default_factory=dict)
    fallback_payloads: dict[int, bytes] = field(default_factory=dict)
    # The gain codes in each slot's first record. They are empty without normalization.
    gains: dict[int, bytes] = field(default_factory=dict)
    dropouts: list[Dropout] = field(default_factory=list)
    # The dropouts that were stored with earlier blocks and may reach into this one.
    inherited_dropouts: list[Dropout] = field(default_factory=list)
    trailer: Trailer | None = None
    # The proof of each exposure and fallback record. Formats 1 and 2 have none.
    record_proofs: dict[int, list[RecordProof]] = field(default_factory=dict)

    def extend_to_frame(self, frame: int) -> None:
        self.end_frame = max(self.end_frame, frame)


def iter_stored_blocks(bundle: DecryptedBundle, first_block: int = 0) -> Iterator[StoredBlock]:
    """Yield the block `first_block`, and then each later block that has a record."""
    frames_per_slot = bundle.stream_info.frames_per_slot
    frames_per_block = frames_per_slot * AUDIO_SLOTS_PER_BLOCK
    block, latest_index = StoredBlock(first_block), 0
    for payload, record in bundle.iter_records(first_block):
        if isinstance(payload, Dropout):
            block.dropouts.append(payload)
        elif isinstance(payload, Trailer):
            block.extend_to_frame(-(-payload.samples // bundle.stream_info.hop))
            block.trailer = payload
        elif isinstance(payload, Exposure | FallbackRecord):
            slot, is_parity = payload.slot, payload.slot.position >= AUDIO_SLOTS_PER_BLOCK
            max_frame_count = frames_per_block if is_parity else frames_per_slot
            is_out_of_order = block.trailer is not None or slot.block_index < latest_index
            if is_out_of_order or not 0 < slot.frame_count <= max_frame_count:
                raise make_malformed_error()
            latest_index, block_start = slot.block_index, slot.block_index * frames_per_block
            if slot.block_index > block.index:
                block.extend_to_frame(block_start)
                yield block
                start_sample = block_start * bundle.stream_info.hop
                open_dropouts = [
                    dropout
                    for dropout in {*block.inherited_dropouts, *block.dropouts}
                    if dropout.start + dropout.samples >= start_sample
                ]
                block = StoredBlock(slot.block_index, inherited_dropouts=open_dropouts)
            slot_start = block_start + (0 if is_parity else slot.position * frames_per_slot)
            block.extend_to_frame(slot_start + slot.frame_count)
            if slot.block_index < first_block:
                continue
            block.gains.setdefault(slot.position, payload.gains)
            if record.proof:
                block.record_proofs.setdefault(slot.position, []).append(record.proof)
            if isinstance(payload, Exposure):
                block.exposures[slot.position] = payload
            else:
                block.fallback_payloads[slot.position] = payload.payload
    if bundle.is_intact and block.trailer is None:
        raise make_malformed_error()
    yield block


def check_output_length(bundle: DecryptedBundle, sample_count: float) -> None:
    """Raise if `sample_count` exceeds what the records can hold by over `MAX_SILENCE_SECONDS`."""
    stream_info = bundle.stream_info
    stored_samples = bundle.report.record_count * stream_info.frames_per_slot * stream_info.hop
    silence_seconds = (sample_count - stored_samples) / stream_info.sample_rate
    if silence_seconds > MAX_SILENCE_SECONDS:
        raise IncompleteError(
            f"{bundle.path} has no records for at least {silence_seconds:,.0f} s of its length, "
            f"and at most {MAX_SILENCE_SECONDS:,} s are filled with silence",
            hint="`lmic-edge verify --psf` lists the lost times; play the rest with --start and "
            "--end",
        )


def read_last_block(bundle: DecryptedBundle) -> StoredBlock:
    """Read the last few records, and return a block with only `end_frame` and `trailer` set."""
    return next(iter_stored_blocks(bundle, END_BLOCK_INDEX))


def compute_duration_seconds(bundle: DecryptedBundle, last_block: StoredBlock) -> float:
    """Return the recording's duration, or for a truncated bundle the duration that was stored."""
    stream_info, trailer = bundle.stream_info, last_block.trailer
    sample_count = trailer.samples if trailer else last_block.end_frame * stream_info.hop
    return sample_count / stream_info.sample_rate


def read_duration_seconds(bundle: DecryptedBundle) -> float:
    return compute_duration_seconds(bundle, read_last_block(bundle))
