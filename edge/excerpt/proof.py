"""The proof in an excerpt: its binary encoding, and the check of its signatures.

docs/format-excerpts.md defines the bytes. Every proof has exactly one valid encoding.
"""

import io
import math
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from edge.bundle.commitment import Frames, Stream, compute_opening_size, recompute_commitment
from edge.bundle.crypto import HASH_SIZE
from edge.bundle.framing import RecordProof
from edge.bundle.records import StreamInfo, decode_payload
from edge.errors import LmicError
from edge.link.payload import CodePacking
from models_onnx.arrays import Ints
from models_onnx.codecs.gains import GAIN_BYTES_PER_FRAME

PROOF_VERSION = 1
MAX_EXCERPT_SECONDS = 3600
# This bounds the verifier's work for a description that declares very short frames.
MAX_FRAME_COUNT = 500_000
_FRAME_INDEX_LIMIT = 2**48
# The version, signer, header digest, first frame, frame count, dropout count and stream size.
_FIXED_FIELDS_STRUCT = struct.Struct(">B32s32sQIII")
_DROPOUT_STRUCT = struct.Struct(">QQ")
# The slot's frame count, the record hash and the signature.
_SLOT_STRUCT = struct.Struct(">H32s64s")
# Unpacking takes 8 bytes for each bit, so it works in batches. A multiple of 8 fills whole bytes.
_FRAMES_PER_BATCH = 4096


class SlotProof(NamedTuple):
    """What proves the disclosed frames of one slot. `frame_indices` covers the whole slot."""

    frame_indices: range
    record_hash: bytes
    signature: bytes
    opening: bytes


@dataclass(frozen=True)
class Proof:
    """The disclosed `frames` of a bundle, and the signed openings of the slots that hold them."""

    signer: bytes
    header_digest: bytes
    stream: Stream
    frames: Frames
    slots: list[SlotProof]
    samples_hash: bytes

    @cached_property
    def stream_info(self) -> StreamInfo:
        return _parse_stream_info(self.stream)

    @cached_property
    def dropout_ranges(self) -> list[range]:
        """The maximal ranges of frames whose dropout flag is set."""
        edges = np.flatnonzero(np.diff([False, *self.frames.dropout_flags, False]))
        return [range(*pair) for pair in (edges.reshape(-1, 2) + self.frames.start_frame).tolist()]

    def to_bytes(self) -> bytes:
        stream_bytes, codes = self.stream.to_bytes(), self.frames.codes
        packing = CodePacking(self.stream_info.codebooks, self.stream_info.code_bits)
        fixed_fields = _FIXED_FIELDS_STRUCT.pack(
            PROOF_VERSION,
            self.signer,
            self.header_digest,
            self.frames.start_frame,
            len(codes),
            len(self.dropout_ranges),
            len(stream_bytes),
        )
        parts = [fixed_fields, stream_bytes]
        parts += (_DROPOUT_STRUCT.pack(span.start, span.stop) for span in self.dropout_ranges)
        for row in range(0, len(codes), _FRAMES_PER_BATCH):
            parts.append(packing.pack_codes(codes[row : row + _FRAMES_PER_BATCH]))
        parts.append(self.frames.gains)
        for frame_indices, record_hash, signature, opening in self.slots:
            parts += _SLOT_STRUCT.pack(len(frame_indices), record_hash, signature), opening
        return b"".join([*parts, self.samples_hash])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Parse untrusted `data`. Raise `ValueError` unless it is the output of `to_bytes`."""
        if data[:1] != bytes([PROOF_VERSION]):
            raise ValueError(
                f"its proof has version {int.from_bytes(data[:1])}, and this release of lmic-edge "
                f"reads only version {PROOF_VERSION}"
            )
        reader = _ProofReader(data)
        _, signer, header_digest, start_frame, frame_count, dropout_count, stream_size = (
            _FIXED_FIELDS_STRUCT.unpack(reader.read_exactly(_FIXED_FIELDS_STRUCT.size))
        )
        stream = Stream.from_bytes(reader.read_exactly(stream_size))
        stream_info = _parse_stream_info(stream)
        max_frame_count = compute_max_frame_count(stream_info)
        if not 1 <= frame_count <= max_frame_count or start_frame >= _FRAME_INDEX_LIMIT:
            raise ValueError(
                f"its proof has {frame_count:,} frames from index {start_frame:,}, outside the "
                f"limits of 1 to {max_frame_count:,} frames from an index below 2^48"
            )
        disclosed = range(start_frame, start_frame + frame_count)
        dropout_flags = reader.read_dropout_flags(dropout_count, disclosed)
        codes = reader.read_codes(stream_info, frame_count)
        gains_size = frame_count * GAIN_BYTES_PER_FRAME if stream_info.normalized else 0
        frames = Frames(start_frame, codes, dropout_flags, reader.read_exactly(gains_size))
        slots = reader.read_slots(stream_info.frames_per_slot, disclosed)
        proof = cls(signer, header_digest, stream, frames, slots, reader.read_exactly(HASH_SIZE))
        if proof.to_bytes() != data:
            raise ValueError("its proof has unused bytes or is not in canonical form")
        return proof

    def check_signatures(self) -> None:
        """Raise `ValueError` unless `signer` signed a commitment to each disclosed frame."""
        for frame_indices, record_hash, signature, opening in self.slots:
            commitment = recompute_commitment(self.stream, frame_indices, self.frames, opening)
            record_proof = RecordProof(record_hash, commitment, signature)
            if not record_proof.is_signed_by(self.signer, self.header_digest):
                raise ValueError(
                    f"the signature of the slot at frame {frame_indices.start:,} is not valid"
                )


def compute_max_frame_count(stream_info: StreamInfo) -> int:
    return min(MAX_EXCERPT_SECONDS * stream_info.sample_rate // stream_info.hop, MAX_FRAME_COUNT)


def _parse_stream_info(stream: Stream) -> StreamInfo:
    try:
        stream_info = decode_payload(stream.stream_info_payload)
    except LmicError:
        stream_info = None
    if not isinstance(stream_info, StreamInfo) or stream_info.mode != "exact":
        raise ValueError("its proof does not describe an exact-mode recording")
    return stream_info


class _ProofReader(io.BytesIO):
    """Reads the variable-length fields of a proof, and raises `ValueError` for invalid ones."""

    def read_exactly(self, size: int) -> bytes:
        if len(data := self.read(size)) < size:
            raise ValueError(f"its proof ends within a field of {size:,} bytes")
        return data

    def read_dropout_flags(self, range_count: int, disclosed: range) -> list[bool]:
        """Read `range_count` dropout ranges, and return the flag of each frame in `disclosed`."""
        flags, min_start = [False] * len(disclosed), disclosed.start
        ranges = self.read_exactly(range_count * _DROPOUT_STRUCT.size)
        for start, stop in _DROPOUT_STRUCT.iter_unpack(ranges):
            if not min_start <= start < stop <= disclosed.stop:
                raise ValueError(f"the dropout range {start:,} to {stop:,} is out of order")
            flags[start - disclosed.start : stop - disclosed.start] = [True] * (stop - start)
            min_start = stop + 1
        return flags

    def read_codes(self, stream_info: StreamInfo, frame_count: int) -> Ints:
        """Read the packed codes, and return them with the shape (frame_count, codebooks)."""
        packing, batches = CodePacking(stream_info.codebooks, stream_info.code_bits), []
        for row in range(0, frame_count, _FRAMES_PER_BATCH):
            row_count = min(_FRAMES_PER_BATCH, frame_count - row)
            packed = self.read_exactly(math.ceil(row_count * packing.frame_bits / 8))
            batches.append(packing.unpack_codes(packed, row_count).astype(np.int32))
        return np.concatenate(batches)

    def read_slots(self, frames_per_slot: int, disclosed: range) -> list[SlotProof]:
        """Read the proof of each slot that holds a frame in `disclosed`."""
        slots, first_start = [], disclosed.start - disclosed.start % frames_per_slot
        for start in range(first_start, disclosed.stop, frames_per_slot):
            fields = self.read_exactly(_SLOT_STRUCT.size)
            frame_count, record_hash, signature = _SLOT_STRUCT.unpack(fields)
            # A shorter slot would leave disclosed frames outside every commitment.
            if not min(frames_per_slot, disclosed.stop - start) <= frame_count <= frames_per_slot:
                raise ValueError(f"the slot at frame {start:,} cannot have {frame_count} frames")
            indices = range(start, start + frame_count)
            opening = self.read_exactly(compute_opening_size(indices, disclosed))
            slots.append(SlotProof(indices, record_hash, signature, opening))
        return slots
