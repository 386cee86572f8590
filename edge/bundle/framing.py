"""Packing and parsing of bundle headers and records, shared by the writer and the reader."""

import struct
import zlib
from collections.abc import Iterator
from typing import Literal, NamedTuple, Self, get_args

from edge.bundle.crypto import HASH_SIZE, SigningKey, compute_sha256, is_valid_signature
from edge.storage.protected_files import BUNDLE_MAGIC, RECORD_MARKER

AudioSource = Literal["unknown", "microphone", "file", "array"]
# A header stores the source as its index in this tuple.
AUDIO_SOURCES: tuple[AudioSource, ...] = get_args(AudioSource)

MAGIC = BUNDLE_MAGIC
VERSION = 3
MARKER = RECORD_MARKER
MAX_PAYLOAD_BYTES = 16 << 20
MAX_SEQUENCE_NUMBER = 2**32 - 1
BUNDLE_ID_SIZE = 16
CRC_SIZE = 4
SIGNATURE_SIZE = 64
# The slot commitment of a record that holds no audio slot of exact mode.
NO_COMMITMENT = bytes(HASH_SIZE)

_TAG_SIZE = 16
_WRAPPED_KEY_SIZE = 1168
_FINAL_FLAG = 0xFF
_MIN_SECTOR_BYTES = 512
# The magic, version, simulated flag, bundle ID, signer and recipient hash.
_PREFIX_STRUCT = struct.Struct(">8sBB16s32s32s")
# The source and the sequence number, which end the prefix from version 3.
_ORIGIN_STRUCT = struct.Struct(">BI")
# What follows the prefix: the wrapped file key, the key commitment and the signature.
_SUFFIX_STRUCT = struct.Struct(f">{_WRAPPED_KEY_SIZE}s{HASH_SIZE}s{SIGNATURE_SIZE}s")
# The marker, flag, payload size, record index and previous chain hash. A CRC follows them.
_RECORD_HEADER_STRUCT = struct.Struct(">4sBII32s")

# The header shares no disk sector with a record, so a torn write cannot corrupt it.
HEADER_BLOCK_SIZE = 4096
_COPIES_PER_HEADER_BLOCK = 3
RECORD_HEADER_SIZE = _RECORD_HEADER_STRUCT.size + CRC_SIZE


def get_header_size(version: int) -> int:
    """Return the size in bytes of one copy of the header."""
    origin_size = _ORIGIN_STRUCT.size if version >= 3 else 0
    return _PREFIX_STRUCT.size + origin_size + _SUFFIX_STRUCT.size


def get_record_overhead(version: int) -> int:
    """Return by how many bytes a record is longer than its payload."""
    return RECORD_HEADER_SIZE + _get_commitment_size(version) + _TAG_SIZE + SIGNATURE_SIZE


def iter_header_locations(file_size: int) -> Iterator[tuple[int, int]]:
    """Yield the offset and size of each possible copy of the header, in the order to try them."""
    sizes = get_header_size(VERSION), get_header_size(1)
    for block_offset in 0, HEADER_BLOCK_SIZE:
        for copy_index in range(_COPIES_PER_HEADER_BLOCK):
            yield from ((block_offset + copy_index * size, size) for size in sizes)
    yield from ((max(file_size - size, 0), size) for size in sizes)


def make_prefix(
    simulated: bool,
    bundle_id: bytes,
    signer: bytes,
    recipient_public: bytes,
    source: AudioSource = "unknown",
    sequence_number: int = 0,
) -> bytes:
    """Pack the header's fields that precede the wrapped file key, in the current version."""
    recipient_hash = compute_sha256(recipient_public)
    fields = _PREFIX_STRUCT.pack(MAGIC, VERSION, simulated, bundle_id, signer, recipient_hash)
    return fields + _ORIGIN_STRUCT.pack(AUDIO_SOURCES.index(source), sequence_number)


class Header(NamedTuple):
    """The unencrypted, signed header of a bundle.

    `prefix` is the packed form of the fields before it, and `digest` is what `signature` signs.
    """

    version: int
    simulated: bool
    bundle_id: bytes
    signer: bytes
    recipient_hash: bytes
    # Before version 3, the source is "unknown" and the sequence number is 0.
    source: AudioSource
    # A device numbers its recordings from 1. The value 0 means that this one has no number.
    sequence_number: int
    prefix: bytes
    wrapped_key: bytes
    key_commitment: bytes
    signature: bytes
    digest: bytes

    @classmethod
    def _from_fields(
        cls, prefix: bytes, wrapped_key: bytes, key_commitment: bytes, signature: bytes
    ) -> Self:
        """Parse `prefix`, and raise `ValueError` if one of its fields is invalid."""
        magic, version, simulated, bundle_id, signer, recipient_hash = _PREFIX_STRUCT.unpack_from(
            prefix
        )
        origin = prefix[_PREFIX_STRUCT.size :]
        source_code, sequence_number = _ORIGIN_STRUCT.unpack(origin) if origin else (0, 0)
        if (
            magic != MAGIC
            or not 1 <= version <= VERSION
            or len(prefix) + _SUFFIX_STRUCT.size != get_header_size(version)
            or simulated > 1
            or source_code >= len(AUDIO_SOURCES)
        ):
            raise ValueError(f"invalid header prefix {prefix.hex()}")
        return cls(
            version,
            bool(simulated),
            bundle_id,
            signer,
            recipient_hash,
            AUDIO_SOURCES[source_code],
            sequence_number,
            prefix,
            wrapped_key,
            key_commitment,
            signature,
            compute_sha256(b"lmic/1 header", prefix, wrapped_key, key_commitment),
        )

    @classmethod
    def create_signed(
        cls, prefix: bytes, wrapped_key: bytes, key_commitment: bytes, key: SigningKey
    ) -> Self:
        header = cls._from_fields(prefix, wrapped_key, key_commitment, b"")
        return header._replace(signature=key.sign_message(_make_signed_message(header.digest)))

    @classmethod
    def from_bytes(cls, copy: bytes) -> Self | None:
        """Parse one `copy` of a header. Return None unless it is well-formed and self-signed."""
        prefix, suffix = copy[: -_SUFFIX_STRUCT.size], copy[-_SUFFIX_STRUCT.size :]
        try:
            header = cls._from_fields(prefix, *_SUFFIX_STRUCT.unpack(suffix))
        except (ValueError, struct.error):
            return None
        return header if header.verify_signature(header.digest, header.signature) else None

    @property
    def recipient_fingerprint(self) -> str:
        return self.recipient_hash.hex()[:16]

    @property
    def chain_hash(self) -> bytes:
        """The hash that record 0 stores as its `previous_hash`."""
        return compute_sha256(self.digest, self.signature)

    @property
    def first_record_offset(self) -> int:
        """The offset of record 0."""
        return HEADER_BLOCK_SIZE if self.version == 1 else 2 * HEADER_BLOCK_SIZE

    def to_bytes(self) -> bytes:
        return self.prefix + self.wrapped_key + self.key_commitment + self.signature

    def pack_blocks(self) -> bytes:
        """Return the header blocks, which are all the bytes before record 0."""
        block = (self.to_bytes() * _COPIES_PER_HEADER_BLOCK).ljust(HEADER_BLOCK_SIZE, b"\0")
        return block * (self.first_record_offset // HEADER_BLOCK_SIZE)

    def verify_signature(self, digest: bytes, signature: bytes) -> bool:
        return is_valid_signature(self.signer, _make_signed_message(digest), signature)


class RecordProof(NamedTuple):
    """What shows that a device signed a slot commitment, without the rest of the record."""

    record_hash: bytes
    commitment: bytes
    signature: bytes

    def is_signed_by(self, signer: bytes, header_digest: bytes) -> bool:
        """Return whether the key `signer` signed this record for the bundle of `header_digest`."""
        digest = _compute_committed_digest(header_digest, self.record_hash, self.commitment)
        return is_valid_signature(signer, _make_signed_message(digest), self.signature)


class Record(NamedTuple):
    """A parsed record. No field can be trusted until `signature` has been verified."""

    record_index: int
    is_final: bool
    previous_hash: bytes
    ciphertext: bytes
    digest: bytes
    signature: bytes
    # None before version 3.
    proof: RecordProof | None

    @classmethod
    def from_bytes(cls, header: Header, data: bytes) -> Self:
        _, flag, _, record_index, previous_hash = _RECORD_HEADER_STRUCT.unpack_from(data)
        signed_bytes, signature = data[:-SIGNATURE_SIZE], data[-SIGNATURE_SIZE:]
        ciphertext_offset = RECORD_HEADER_SIZE + _get_commitment_size(header.version)
        commitment = signed_bytes[RECORD_HEADER_SIZE:ciphertext_offset]
        digest, record_hash = _hash_record(header, signed_bytes, commitment)
        proof = RecordProof(record_hash, commitment, signature) if record_hash else None
        ciphertext = signed_bytes[ciphertext_offset:]
        return cls(record_index, bool(flag), previous_hash, ciphertext, digest, signature, proof)

    @property
    def chain_hash(self) -> bytes:
        """The next record's `previous_hash`.

        It covers this record's signature, so the last signature authenticates all earlier bytes.
        """
        return compute_sha256(self.digest, self.signature)


def pack_record(
    header: Header,
    key: SigningKey,
    record_index: int,
    is_final: bool,
    previous_hash: bytes,
    ciphertext: bytes,
    commitment: bytes = NO_COMMITMENT,
) -> tuple[bytes, bytes]:
    """Return the bytes of a signed record, and its chain hash.

    Versions 1 and 2 have no field for `commitment`.
    """
    flag = _FINAL_FLAG if is_final else 0
    fields = _RECORD_HEADER_STRUCT.pack(
        MARKER, flag, len(ciphertext) - _TAG_SIZE, record_index, previous_hash
    )
    commitment = commitment[: _get_commitment_size(header.version)]
    signed_bytes = fields + compute_header_crc(header, fields) + commitment + ciphertext
    digest, _ = _hash_record(header, signed_bytes, commitment)
    signature = key.sign_message(_make_signed_message(digest))
    return signed_bytes + signature, compute_sha256(digest, signature)


def parse_record_size(header: Header, record_header: bytes) -> int | None:
    """Return the total size of a record, or None if `record_header` is invalid in this bundle."""
    fields = record_header[: _RECORD_HEADER_STRUCT.size]
    crc = record_header[_RECORD_HEADER_STRUCT.size :]
    if crc != compute_header_crc(header, fields):
        return None
    marker, flag, payload_size, _, _ = _RECORD_HEADER_STRUCT.unpack(fields)
    is_valid_size = (
        payload_size <= MAX_PAYLOAD_BYTES if flag == 0 else (flag, payload_size) == (_FINAL_FLAG, 0)
    )
    if marker != MARKER or not is_valid_size:
        return None
    return get_record_overhead(header.version) + int(payload_size)


def make_final_padding(offset: int) -> bytes:
    """Return the zeros that keep a version 1 final record at `offset` inside one sector."""
    free_bytes = -offset % _MIN_SECTOR_BYTES
    return bytes(free_bytes if free_bytes < get_record_overhead(1) else 0)


def resembles_final_record(data: bytes) -> bool:
    """Return whether `data` starts within a Hamming distance of 7 bits from a final record.

    The flag of any other record differs in 8 bits.
    """
    expected = MARKER + bytes([_FINAL_FLAG]) + bytes(4)
    return (int.from_bytes(data[: len(expected)]) ^ int.from_bytes(expected)).bit_count() < 8


def compute_header_crc(header: Header, fields: bytes) -> bytes:
    """Return the CRC-32 of the `fields` of a record or parity header, seeded with the bundle ID."""
    return zlib.crc32(header.bundle_id + fields).to_bytes(4, "big")


def _get_commitment_size(version: int) -> int:
    return HASH_SIZE if version >= 3 else 0


def _hash_record(
    header: Header, signed_bytes: bytes, commitment: bytes
) -> tuple[bytes, bytes | None]:
    """Return the digest that a record's signature signs and, from version 3, its record hash.

    The header's digest binds a record to its bundle even if the preceding records are lost.
    """
    if header.version < 3:
        return compute_sha256(b"lmic/1 chunk", header.digest, signed_bytes), None
    record_hash = compute_sha256(signed_bytes)
    return _compute_committed_digest(header.digest, record_hash, commitment), record_hash


def _compute_committed_digest(header_digest: bytes, record_hash: bytes, commitment: bytes) -> bytes:
    return compute_sha256(b"lmic/3 record", header_digest, record_hash, commitment)


def _make_signed_message(digest: bytes) -> bytes:
    return b"lmic/1 sig" + digest
