"""Estimates how quickly a recording fills the disk, which depends on the rig and the bit rate."""

import secrets

from edge.bundle import framing, parity, records
from edge.bundle.records import AUDIO_SLOTS_PER_BLOCK, PARITY_SLOTS_PER_BLOCK, Exposure, Slot
from edge.link.scrambler import Scrambler
from edge.record.recorder import Recorder


def measure_bytes_per_second(recorder: Recorder) -> float | None:
    """Return a long bundle's size per second of audio, or None if a test exposure fails."""
    mode, scrambler = recorder.mode, Scrambler(secrets.token_bytes(32))
    picture, ranges = mode.encode_slot(scrambler, 0, b"", None)
    validations = list(recorder.expose_pictures([picture]))
    if not validations or (counts := validations[0].counts) is None:
        return None
    exposure = Exposure(Slot(0, 0, mode.frames_per_slot), counts, ranges, validations[0].shift)
    record_bytes = (
        framing.RECORD_HEADER_SIZE + len(records.encode_payload(exposure)) + framing.SIGNATURE_SIZE
    )
    block_bytes = record_bytes * (AUDIO_SLOTS_PER_BLOCK + PARITY_SLOTS_PER_BLOCK)
    block_frame_count = AUDIO_SLOTS_PER_BLOCK * mode.frames_per_slot
    parity_fraction = parity.compute_block_size(parity.SPAN_BYTES) / parity.SPAN_BYTES
    frames_per_second = recorder.codec.info.frames_per_second
    return block_bytes * (1 + parity_fraction) * frames_per_second / block_frame_count
