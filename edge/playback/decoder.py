"""Recovers each block's codes.

A slot's codes come from its exposure, its fallback record or the block's parity slots.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from edge.bundle.commitment import Frames, Stream, commit_slot, compute_dropout_flags
from edge.bundle.framing import NO_COMMITMENT, RecordProof
from edge.bundle.records import (
    AUDIO_SLOTS_PER_BLOCK,
    Dropout,
    Trailer,
)
from edge.errors import DamagedError
from edge.link.receivers import DecodedExposure
from edge.playback.blocks import StoredBlock, iter_stored_blocks
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.playback.gains import get_slot_gains
from edge.playback.prefetch import map_prefetched
from models_onnx.arrays import Ints

# At about this many blocks in one ADMM batch, arithmetic outweighs reading the key's matrices.
_MAX_BATCH_BLOCKS = 8
# The first samples after a seek usually need two blocks.
_FIRST_BATCH_BLOCKS = 2
# More workers would mostly wait for the interpreter lock, and each adds to the memory use.
_WORKER_COUNT = 2


@dataclass(frozen=True)
class FrameRange:
    """The frames from `start_frame` up to `end_frame`. They are lost if `codes` is None."""

    start_frame: int
    end_frame: int
    codes: Ints | None = None
    # Whether the codes were recovered only from exposures that match the key.
    is_attested: bool = False
    # The gain codes of recovered frames, if the recording is normalized.
    gains: bytes = b""


@dataclass(frozen=True)
class DecodedBlock:
    """A block's codes. The frame ranges of successive blocks cover the recording without a gap."""

    frame_ranges: list[FrameRange]
    # The keys are the slots' positions in the block.
    demodulation_results: dict[int, DecodedExposure]
    dropouts: list[Dropout]
    trailer: Trailer | None
    # The result of `_iter_committed_slots`.
    committed_slots: list[tuple[Frames, RecordProof | None]]


def iter_decoded_blocks(bundle: DecryptedBundle, first_block: int = 0) -> Iterator[DecodedBlock]:
    return decode_blocks(bundle, iter_stored_blocks(bundle, first_block))


def decode_blocks(bundle: DecryptedBundle, blocks: Iterable[StoredBlock]) -> Iterator[DecodedBlock]:
    """Yield the codes of each of `blocks`, decoded ahead in batches on worker threads.

    The file is read only on the caller's thread.
    """
    batches = _iter_batches(bundle, iter(blocks))
    # The analog solver already uses every core.
    worker_count = 1 if bundle.mode.is_analog else _WORKER_COUNT
    for batch in map_prefetched(lambda batch: _decode_batch(bundle, batch), batches, worker_count):
        yield from batch


def _iter_batches(
    bundle: DecryptedBundle, blocks: Iterator[StoredBlock]
) -> Iterator[list[StoredBlock]]:
    """Group `blocks` into batches that start small, so that the first audio is ready early."""
    batch_size = _FIRST_BATCH_BLOCKS
    while batch := list(islice(blocks, batch_size)):
        if any(block.exposures for block in batch):
            # `cached_property` has no lock, so concurrent workers would each build a receiver.
            _ = bundle.receiver
        yield batch
        batch_size = min(2 * batch_size, _MAX_BATCH_BLOCKS)


def _decode_batch(bundle: DecryptedBundle, blocks: Sequence[StoredBlock]) -> list[DecodedBlock]:
    audio_positions = [range(len(_get_slot_starts(bundle, block))) for block in blocks]
    results = _demodulate_slots(bundle, blocks, audio_positions)
    return [_recover_codes(bundle, *pair) for pair in zip(blocks, results, strict=True)]


def _get_slot_starts(bundle: DecryptedBundle, block: StoredBlock) -> range:
    """Return the first frame of each audio slot of `block`."""
    frames_per_slot = bundle.mode.frames_per_slot
    block_start = block.index * AUDIO_SLOTS_PER_BLOCK * frames_per_slot
    return range(block_start, block.end_frame, frames_per_slot)[:AUDIO_SLOTS_PER_BLOCK]


def _recover_codes(
    bundle: DecryptedBundle, block: StoredBlock, results: dict[int, DecodedExposure]
) -> DecodedBlock:
    """Combine the `results` of the audio slots with fallback records and, after a loss, parity."""
    mode, frames_per_slot = bundle.mode, bundle.mode.frames_per_slot
    slot_starts = _get_slot_starts(bundle, block)
    audio_slots = [
        _select_payload(results.get(position), block.fallback_payloads.get(position))
        for position in range(len(slot_starts))
    ]
    if any(payload is None for payload, _ in audio_slots):
        parity_positions = range(
            AUDIO_SLOTS_PER_BLOCK, AUDIO_SLOTS_PER_BLOCK + mode.parity_slot_count
        )
        results |= _demodulate_slots(bundle, [block], [parity_positions])[0]
        all_slots = audio_slots + [
            _select_payload(results.get(position), None) for position in parity_positions
        ]
        # A recovered slot is attested only if every slot that it is computed from is attested.
        all_attested = all(is_attested for payload, is_attested in all_slots if payload is not None)
        recovered_payloads = mode.recover_payloads([payload for payload, _ in all_slots])
        audio_slots = [
            (recovered, all_attested) if slot[0] is None else slot
            for slot, recovered in zip(audio_slots, recovered_payloads, strict=True)
        ]
    frame_ranges = []
    for position, (payload, is_attested) in enumerate(audio_slots):
        start = slot_starts[position]
        end = min(start + frames_per_slot, block.end_frame)
        if payload is None:
            frame_ranges.append(FrameRange(start, end))
            continue
        codes = mode.packing.unpack_codes(payload, end - start)
        gains = get_slot_gains(bundle.stream_info, block.gains, position, end - start)
        frame_ranges.append(FrameRange(start, end, codes, is_attested, gains))
    committed_slots = list(_iter_committed_slots(bundle, block, frame_ranges))
    _check_commitments(bundle, committed_slots)
    block_end = (block.index + 1) * AUDIO_SLOTS_PER_BLOCK * frames_per_slot
    if block_end < block.end_frame:
        frame_ranges.append(FrameRange(block_end, block.end_frame))
    return DecodedBlock(frame_ranges, results, block.dropouts, block.trailer, committed_slots)


def _iter_committed_slots(
    bundle: DecryptedBundle, block: StoredBlock, frame_ranges: Iterable[FrameRange]
) -> Iterator[tuple[Frames, RecordProof | None]]:
    """Yield each recovered slot that has a signed commitment, with the record that matches it.

    The record is None if the recovered codes or dropouts are not the ones that were signed.
    """
    stream = Stream.from_header(bundle.header, bundle.stream_info_payload)
    dropouts = [*block.inherited_dropouts, *block.dropouts]
    for position, frame_range in enumerate(frame_ranges):
        # A slot may have both an exposure and a fallback record. Either signature proves it.
        proofs = {proof.commitment: proof for proof in block.record_proofs.get(position, [])}
        if frame_range.codes is not None and proofs.keys() - {NO_COMMITMENT}:
            indices = range(frame_range.start_frame, frame_range.end_frame)
            flags = compute_dropout_flags(dropouts, indices, bundle.stream_info.hop)
            slot = Frames(indices.start, frame_range.codes, flags, frame_range.gains)
            yield slot, proofs.get(commit_slot(bundle.salt_key, stream, slot))


def _check_commitments(
    bundle: DecryptedBundle, committed_slots: Iterable[tuple[Frames, RecordProof | None]]
) -> None:
    """Raise `DamagedError` if a slot's codes are not the ones that the device signed.

    Nothing signs the optics in a key, so a grant's creator could otherwise choose what the signed
    measurements decode to. A damaged bundle is exempt, because it may have lost a dropout record.
    """
    if bundle.report.verdict == "damaged":
        return
    for slot, proof in committed_slots:
        if proof is None:
            seconds = slot.indices.start * bundle.stream_info.hop / bundle.stream_info.sample_rate
            raise DamagedError(
                f"this key decodes {bundle.path} to audio that the device did not sign, "
                f"at {seconds:.2f} s",
                hint="distrust this key or grant, and use the key that calibration wrote",
            )


def _demodulate_slots(
    bundle: DecryptedBundle, blocks: Sequence[StoredBlock], position_ranges: Sequence[range]
) -> list[dict[int, DecodedExposure]]:
    """Demodulate the exposures that each block has in its range, and key them by position."""
    selections = [
        {p: block.exposures[p] for p in positions if p in block.exposures}
        for block, positions in zip(blocks, position_ranges, strict=True)
    ]
    if not any(selections):
        return [{} for _ in blocks]
    results = bundle.receiver.decode_blocks([list(selection.values()) for selection in selections])
    return [dict(zip(*pair, strict=True)) for pair in zip(selections, results, strict=True)]


def _select_payload(
    result: DecodedExposure | None, fallback_payload: bytes | None
) -> tuple[bytes | None, bool]:
    """Return a slot's payload, and whether it is attested. On a conflict the fallback is used."""
    if result is None or result.payload is None:
        return fallback_payload, False
    if fallback_payload is None or result.payload.startswith(fallback_payload):
        return result.payload, result.is_match
    return fallback_payload, False
