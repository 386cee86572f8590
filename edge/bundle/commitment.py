"""Commitments to the frames of a slot, which can be opened for any range of those frames.

A commitment is the root of a Merkle tree whose leaves are salted hashes of the frames. The salts
come from a GGM tree of the same shape, in which each node's seed derives its children's seeds. An
opening therefore needs one 32-byte value for each maximal subtree: the seed of a disclosed subtree,
or the hash of a hidden one. docs/format-contents.md defines the construction.

All frame indices count from the start of the bundle.
"""

import hmac
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from edge.bundle.crypto import HASH_SIZE, compute_sha256
from edge.bundle.framing import AUDIO_SOURCES, AudioSource, Header
from edge.bundle.records import Dropout
from models_onnx.arrays import Ints
from models_onnx.codecs.gains import slice_gains

# The first byte of each hash input separates the four uses of SHA-256 in the tree.
_LEAF_TAG, _PARENT_TAG, _LEFT_SEED_TAG, _RIGHT_SEED_TAG = b"\0", b"\1", b"\2", b"\3"
# The bundle ID, the simulated flag and the source code.
_STREAM_STRUCT = struct.Struct(">16sBB")


class Stream(NamedTuple):
    """The properties of a recording that each of its commitments binds.

    `stream_info_payload` is the encoded `StreamInfo` record, including its type byte.
    """

    bundle_id: bytes
    simulated: bool
    source: AudioSource
    stream_info_payload: bytes

    @classmethod
    def from_header(cls, header: Header, stream_info_payload: bytes) -> Self:
        return cls(header.bundle_id, header.simulated, header.source, stream_info_payload)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Parse the output of `to_bytes`, and raise `ValueError` for any other `data`."""
        if len(data) < _STREAM_STRUCT.size:
            raise ValueError(f"the stream has {len(data)} bytes, fewer than {_STREAM_STRUCT.size}")
        bundle_id, simulated, source_code = _STREAM_STRUCT.unpack_from(data)
        if simulated > 1 or source_code >= len(AUDIO_SOURCES):
            raise ValueError(f"invalid simulated flag {simulated} or source code {source_code}")
        payload = data[_STREAM_STRUCT.size :]
        return cls(bundle_id, bool(simulated), AUDIO_SOURCES[source_code], payload)

    def to_bytes(self) -> bytes:
        source_code = AUDIO_SOURCES.index(self.source)
        fields = _STREAM_STRUCT.pack(self.bundle_id, self.simulated, source_code)
        return fields + self.stream_info_payload


@dataclass(frozen=True)
class Frames:
    """Consecutive frames: `codes` has the shape (frames, codebooks), and each frame has a flag.

    `gains` holds their gain codes, and is empty unless the recording is normalized.
    """

    start_frame: int
    codes: Ints
    dropout_flags: Sequence[bool]
    gains: bytes = b""

    def __post_init__(self) -> None:
        if len(self.codes) != len(self.dropout_flags):
            raise ValueError(f"{len(self.codes)} frames have {len(self.dropout_flags)} flags")

    @property
    def indices(self) -> range:
        return range(self.start_frame, self.start_frame + len(self.codes))

    def select_range(self, indices: range) -> "Frames":
        """Return those of the frames that lie in `indices`."""
        common = _intersect_ranges(self.indices, indices)
        first_row = common.start - self.start_frame
        rows = slice(first_row, first_row + len(common))
        gains = slice_gains(self.gains, first_row, len(common))
        return Frames(common.start, self.codes[rows], self.dropout_flags[rows], gains)


def compute_dropout_flags(
    dropouts: Iterable[Dropout], frame_indices: range, hop: int
) -> list[bool]:
    """Return, for each frame of `hop` samples, whether it overlaps one of `dropouts`.

    A dropout of zero samples flags the frame that contains its start.
    """
    flags = [False] * len(frame_indices)
    for dropout in dropouts:
        last_sample = dropout.start + max(dropout.samples, 1) - 1
        overlapped = range(dropout.start // hop, last_sample // hop + 1)
        for frame_index in _intersect_ranges(frame_indices, overlapped):
            flags[frame_index - frame_indices.start] = True
    return flags


def commit_slot(salt_key: bytes, stream: Stream, slot: Frames) -> bytes:
    """Return the 32-byte commitment to `slot`, which holds all the frames of one slot."""
    root_hash = _hash_subtree(_derive_root_seed(salt_key, slot), slot.indices, slot)
    return _hash_commitment(stream, slot.indices, root_hash)


def create_opening(salt_key: bytes, slot: Frames, disclosed: range) -> bytes:
    """Return the opening that proves the frames of `slot` in `disclosed`, and hides the others."""

    def open_subtree(seed: bytes, indices: range) -> bytes:
        if _is_split(indices, disclosed):
            return b"".join(map(open_subtree, _derive_child_seeds(seed), _split_range(indices)))
        return seed if indices.start in disclosed else _hash_subtree(seed, indices, slot)

    return open_subtree(_derive_root_seed(salt_key, slot), slot.indices)


def compute_opening_size(slot_indices: range, disclosed: range) -> int:
    """Return the size in bytes of the opening of a slot for the frames in `disclosed`."""
    if _is_split(slot_indices, disclosed):
        return sum(compute_opening_size(half, disclosed) for half in _split_range(slot_indices))
    return HASH_SIZE


def recompute_commitment(
    stream: Stream, slot_indices: range, disclosed: Frames, opening: bytes
) -> bytes:
    """Return the commitment that `opening` and the slot's frames in `disclosed` imply.

    The frames are authentic only if a valid signature covers the result. Raise `ValueError` if
    `disclosed` has no frame of the slot, or if `opening` has the wrong size.
    """
    if not _intersect_ranges(slot_indices, disclosed.indices):
        raise ValueError(f"no frame of the slot's {slot_indices} is in {disclosed.indices}")
    if len(opening) != (expected_size := compute_opening_size(slot_indices, disclosed.indices)):
        raise ValueError(f"the opening has {len(opening)} bytes instead of {expected_size}")
    values: Iterator[bytes] = (
        opening[offset : offset + HASH_SIZE] for offset in range(0, len(opening), HASH_SIZE)
    )

    def recompute_subtree(indices: range) -> bytes:
        if _is_split(indices, disclosed.indices):
            return compute_sha256(_PARENT_TAG, *map(recompute_subtree, _split_range(indices)))
        if indices.start in disclosed.indices:
            return _hash_subtree(next(values), indices, disclosed)
        return next(values)

    return _hash_commitment(stream, slot_indices, recompute_subtree(slot_indices))


def _hash_commitment(stream: Stream, slot_indices: range, root_hash: bytes) -> bytes:
    position = slot_indices.start.to_bytes(8) + len(slot_indices).to_bytes(2)
    return compute_sha256(b"lmic/3 slot", compute_sha256(stream.to_bytes()), position, root_hash)


def _hash_subtree(seed: bytes, indices: range, frames: Frames) -> bytes:
    """Return the hash of the subtree that covers `indices`, all of which are in `frames`."""
    if len(indices) > 1:
        children = zip(_derive_child_seeds(seed), _split_range(indices), strict=True)
        return compute_sha256(_PARENT_TAG, *(_hash_subtree(*child, frames) for child in children))
    row = indices.start - frames.start_frame
    flag = b"\1" if frames.dropout_flags[row] else b"\0"
    codes = frames.codes[row].astype(">u2").tobytes()
    gains = slice_gains(frames.gains, row, 1)
    return compute_sha256(_LEAF_TAG, seed, indices.start.to_bytes(8), flag, codes, gains)


def _derive_root_seed(salt_key: bytes, slot: Frames) -> bytes:
    return hmac.digest(salt_key, slot.indices.start.to_bytes(8), "sha256")


def _derive_child_seeds(seed: bytes) -> tuple[bytes, bytes]:
    return compute_sha256(_LEFT_SEED_TAG, seed), compute_sha256(_RIGHT_SEED_TAG, seed)


def _split_range(indices: range) -> tuple[range, range]:
    """Return the frames of the left and the right child. The left one takes an odd frame."""
    left_count = (len(indices) + 1) // 2
    return indices[:left_count], indices[left_count:]


def _is_split(indices: range, disclosed: range) -> bool:
    """Return whether the subtree over `indices` has both disclosed and hidden frames."""
    return 0 < len(_intersect_ranges(indices, disclosed)) < len(indices)


def _intersect_ranges(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
