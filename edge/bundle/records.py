"""The types and encodings of decrypted record payloads, as docs/format-contents.md defines them."""

import json
import struct
import zlib
from dataclasses import asdict, dataclass, fields
from functools import lru_cache
from typing import Any

import numpy as np

from edge.errors import DamagedError, InputError
from models_onnx.arrays import Floats, Ints
from models_onnx.codecs.description import REVISION_PATTERN
from models_onnx.codecs.gains import GAIN_BYTES_PER_FRAME

# A block has up to this many audio slots, which parity slots follow in exact mode.
AUDIO_SLOTS_PER_BLOCK = 16
PARITY_SLOTS_PER_BLOCK = 2
# Recorders start a new bundle at this length. Version 0.2 did not, so players accept longer ones.
MAX_RECORDING_SECONDS = 7 * 24 * 3600
MAX_GROUP = 4
MAX_FRAMES_PER_SLOT = 1024
MAX_SHIFT_BINS = 8.0
# The image's displacement (down, right) since calibration, in sensor bins.
type Shift = tuple[float, float]
_MAX_JSON_BYTES = 65536
_MAX_JSON_NUMBER = 2**48
_MAX_RANGE_MAGNITUDE = 1e9
# The bit offset of each byte plane of a count.
_PLANE_SHIFTS = np.array([[0], [8], [16], [24]], np.uint32)
_SLOT_STRUCT = struct.Struct(">IBH")
_SHAPE_STRUCT = struct.Struct(">BBB")
_SHIFT_STRUCT = struct.Struct(">ff")
(
    _TYPE_STREAM_INFO,
    _TYPE_EXPOSURE,
    _TYPE_FALLBACK,
    _TYPE_DROPOUT,
    _TYPE_TRAILER,
    _TYPE_VALIDATED_EXPOSURE,
) = range(1, 7)
_SLOT_TYPES = _TYPE_EXPOSURE, _TYPE_FALLBACK, _TYPE_VALIDATED_EXPOSURE
# This bit is set in one of `_SLOT_TYPES` if gain codes follow the slot field.
_GAINS_FLAG = 0x40
# These JSON fields are written only if they are set.
_OPTIONAL_FIELDS = "normalized", "codec_revision"
# A reader skips a record of an unknown type if the type is at least this value.
_MIN_SKIPPABLE_TYPE = 0x80


@dataclass(frozen=True)
class StreamInfo:
    """The parameters of a recording. Every block repeats them, so any one copy may be lost."""

    mode: str
    group: int
    frames_per_slot: int
    codec: str
    codec_sha256: str
    sample_rate: int
    hop: int
    codebooks: int
    code_bits: int
    started: str
    clock_synchronised: bool
    # The hash of every file and parameter that decoding depends on. It is empty in version 1.
    decoding_sha256: str = ""
    # Whether the audio was scaled before encoding, by the gains in each slot's records.
    normalized: bool = False
    # The hub commit of the codec's weights. It is empty if unknown.
    codec_revision: str = ""

    def __post_init__(self) -> None:
        if not (
            1 <= self.group <= MAX_GROUP
            and 1 <= self.frames_per_slot <= MAX_FRAMES_PER_SLOT
            and 8000 <= self.sample_rate <= 192000
            and 1 <= self.hop <= 4096
            and 1 <= self.codebooks <= 64
            and 1 <= self.code_bits <= 16
            # Error messages put the revision in a command for the user to run.
            and (not self.codec_revision or REVISION_PATTERN.fullmatch(self.codec_revision))
        ):
            raise ValueError(f"a field is out of range in {self}")


@dataclass(frozen=True)
class Slot:
    """The position of one exposure in a recording."""

    block_index: int
    position: int
    # The number of codec frames in the slot or, for a parity slot, in its whole block.
    frame_count: int

    @property
    def exposure_index(self) -> int:
        return self.block_index * (AUDIO_SLOTS_PER_BLOCK + PARITY_SLOTS_PER_BLOCK) + self.position


@dataclass(frozen=True)
class Exposure:
    """The sensor's measurement of one slot."""

    slot: Slot
    # The quantized DCT coefficients, with the shape (colors, rows, columns).
    counts: Ints
    # Each latent frame's minimum and maximum, with the shape (frames, 2). Empty in exact mode.
    ranges: Floats
    # None if the recorder could not validate the exposure.
    shift: Shift | None = None
    # The gain codes of the slot's frames or, for a parity slot, of its whole block's frames.
    gains: bytes = b""


@dataclass(frozen=True)
class FallbackRecord:
    """A slot's packed codes, stored digitally because its exposure may be unreadable.

    The public interface calls this a "rescue record".
    """

    slot: Slot
    payload: bytes
    gains: bytes = b""


@dataclass(frozen=True)
class Dropout:
    """A run of `samples` lost microphone samples from index `start`, encoded as silence."""

    start: int
    samples: int


@dataclass(frozen=True)
class Trailer:
    """The last payload: the audio's length, the rig's time, and space-separated fault names."""

    samples: int
    optical_seconds: float
    faults: str


Payload = StreamInfo | Exposure | FallbackRecord | Dropout | Trailer
_JSON_TYPES = {_TYPE_STREAM_INFO: StreamInfo, _TYPE_DROPOUT: Dropout, _TYPE_TRAILER: Trailer}


def encode_payload(payload: Payload) -> bytes:
    """Return the plaintext of a record: a type byte, followed by the body."""
    if isinstance(payload, FallbackRecord):
        return _encode_slot_fields(_TYPE_FALLBACK, payload) + payload.payload
    if isinstance(payload, Exposure):
        _, rows, columns = payload.counts.shape
        counts = (
            payload.counts.reshape(3, -1).T[_compute_coefficient_order(rows, columns)].astype("<i4")
        )
        # Zigzag encoding leaves the upper byte planes zero for small values of either sign.
        planes = ((counts << 1) ^ (counts >> 31)).reshape(-1, 1).view(np.uint8).T
        # A small `memLevel` gives short blocks, whose Huffman codes follow the shrinking values.
        deflate = zlib.compressobj(memLevel=5, strategy=zlib.Z_RLE)
        exposure_type = _TYPE_EXPOSURE if payload.shift is None else _TYPE_VALIDATED_EXPOSURE
        return b"".join(
            [
                _encode_slot_fields(exposure_type, payload),
                b"" if payload.shift is None else _SHIFT_STRUCT.pack(*payload.shift),
                _SHAPE_STRUCT.pack(rows, columns, len(payload.ranges)),
                payload.ranges.astype(">f4").tobytes(),
                deflate.compress(planes.tobytes()) + deflate.flush(),
            ]
        )
    payload_type = next(
        payload_type for payload_type, cls in _JSON_TYPES.items() if isinstance(payload, cls)
    )
    values = {
        name: value
        for name, value in asdict(payload).items()
        if value or name not in _OPTIONAL_FIELDS
    }
    return bytes([payload_type]) + json.dumps(values, separators=(",", ":")).encode()


def _encode_slot_fields(payload_type: int, payload: Exposure | FallbackRecord) -> bytes:
    """Return the type byte, the slot field and the gains, if `payload` has any."""
    type_byte = payload_type | _GAINS_FLAG if payload.gains else payload_type
    return bytes([type_byte]) + _SLOT_STRUCT.pack(*asdict(payload.slot).values()) + payload.gains


def decode_payload(record: bytes) -> Payload | None:
    """Parse the plaintext `record`. Return None for a skippable type from a later release."""
    try:
        payload_type, body = record[0], record[1:]
        if payload_type in _JSON_TYPES:
            return _decode_json_payload(_JSON_TYPES[payload_type], body)
        if payload_type >= _MIN_SKIPPABLE_TYPE:
            return None
        if has_gains := payload_type - _GAINS_FLAG in _SLOT_TYPES:
            payload_type -= _GAINS_FLAG
        if payload_type > _TYPE_VALIDATED_EXPOSURE:
            raise InputError(
                f"the bundle holds a record of type {payload_type}, "
                "which only a newer lmic-edge can play",
                hint="upgrade lmic-edge",
            )
        slot, slot_body = Slot(*_SLOT_STRUCT.unpack_from(body)), body[_SLOT_STRUCT.size :]
        if not payload_type or slot.position >= AUDIO_SLOTS_PER_BLOCK + PARITY_SLOTS_PER_BLOCK:
            raise ValueError(f"invalid record type {payload_type} or slot position {slot.position}")
        gains_size = slot.frame_count * GAIN_BYTES_PER_FRAME if has_gains else 0
        gains, slot_body = slot_body[:gains_size], slot_body[gains_size:]
        if len(gains) < gains_size:
            raise ValueError(f"the gains have {len(gains)} bytes instead of {gains_size}")
        if payload_type == _TYPE_VALIDATED_EXPOSURE:
            down, right = _SHIFT_STRUCT.unpack_from(slot_body)
            if not (abs(down) <= MAX_SHIFT_BINS and abs(right) <= MAX_SHIFT_BINS):
                raise ValueError(f"the shift ({down}, {right}) exceeds {MAX_SHIFT_BINS} bins")
            return _decode_exposure(slot, gains, (down, right), slot_body[_SHIFT_STRUCT.size :])
        return (
            FallbackRecord(slot, slot_body, gains)
            if payload_type == _TYPE_FALLBACK
            else _decode_exposure(slot, gains, None, slot_body)
        )
    except (LookupError, TypeError, ValueError, RecursionError, struct.error, zlib.error) as error:
        raise make_malformed_error() from error


def make_malformed_error() -> DamagedError:
    """Return the error for a validly signed record that violates the format."""
    return DamagedError(
        "the bundle is signed, but holds a record that no recorder writes",
        hint="treat the device's signing key as leaked",
    )


def _decode_exposure(slot: Slot, gains: bytes, shift: Shift | None, body: bytes) -> Exposure:
    rows, columns, frame_count = _SHAPE_STRUCT.unpack_from(body)
    ranges = np.frombuffer(body, ">f4", 2 * frame_count, _SHAPE_STRUCT.size).astype(np.float32)
    size = 4 * 3 * rows * columns
    inflate = zlib.decompressobj()
    # The stated shape bounds what decompression may produce.
    planes = inflate.decompress(body[_SHAPE_STRUCT.size + ranges.nbytes :], size + 1)
    if len(planes) != size or not inflate.eof or not (np.abs(ranges) < _MAX_RANGE_MAGNITUDE).all():
        raise ValueError("malformed measurement")
    zigzag = np.bitwise_or.reduce(np.frombuffer(planes, np.uint8).reshape(4, -1) << _PLANE_SHIFTS)
    stored_counts = ((zigzag >> 1) ^ -(zigzag & 1)).view(np.int32)
    counts = stored_counts.take(_compute_storage_indices(rows, columns))
    return Exposure(slot, counts, ranges.reshape(frame_count, 2), shift, gains)


@lru_cache(maxsize=4)
def _compute_storage_indices(rows: int, columns: int) -> Ints:
    """Return each count's index among the stored counts, shaped (colors, rows, columns)."""
    ranks = np.argsort(_compute_coefficient_order(rows, columns)).reshape(rows, columns)
    return np.asarray(3 * ranks + np.arange(3)[:, None, None])


@lru_cache(maxsize=4)
def _compute_coefficient_order(rows: int, columns: int) -> Ints:
    """Return the flat indices of DCT coefficients by row^2 + column^2, with ties in row order."""
    down, right = np.indices((rows, columns))
    return np.argsort((down**2 + right**2).ravel(), kind="stable")


def _decode_json_payload(
    cls: type[StreamInfo | Dropout | Trailer], body: bytes
) -> StreamInfo | Dropout | Trailer:
    """Build `cls` from the JSON `body`, checking each field's type and ignoring unknown keys."""
    if len(body) > _MAX_JSON_BYTES:
        raise ValueError(f"{len(body)} bytes of JSON exceed {_MAX_JSON_BYTES}")
    values: dict[str, Any] = json.loads(body)
    known_fields = [field for field in fields(cls) if field.name in values]
    for field in known_fields:
        value = values[field.name]
        if type(value) is not field.type or (
            isinstance(value, int | float) and not 0 <= value < _MAX_JSON_NUMBER
        ):
            raise ValueError(f"invalid {field.name}: {value!r}")
    return cls(**{field.name: values[field.name] for field in known_fields})
