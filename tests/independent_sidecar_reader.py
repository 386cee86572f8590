"""A sidecar reader written from docs/format-sidecar.md. It imports nothing from the package."""

import hashlib
import hmac
import json

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

MAGIC = bytes.fromhex("894c4d53430d0a1a")
HEADER_SIZE = 57
NONCE = bytes(11) + b"\x01"
VALID_FILE_SIZES = {HEADER_SIZE + 2**exponent + 16 for exponent in range(16, 26)}


def create_cipher(owner_secret, header):
    pseudorandom_key = hmac.digest(hashlib.sha256(header).digest(), owner_secret, "sha256")
    return ChaCha20Poly1305(hmac.digest(pseudorandom_key, b"lmic/1 payload\x01", "sha256"))


def read_sidecar(data, owner_secret, bundle_id):
    """Return the verdict (valid, damaged or newer), and the contents if it is valid."""
    header = data[:HEADER_SIZE]
    if len(header) == HEADER_SIZE and header[:8] == MAGIC and header[8] > 1:
        return "newer", None
    try:
        require(len(data) in VALID_FILE_SIZES and header[:25] == MAGIC + b"\x01" + bundle_id)
        plaintext = create_cipher(owner_secret, header).decrypt(NONCE, data[HEADER_SIZE:], None)
        return "valid", parse_plaintext(plaintext)
    except (InvalidTag, KeyError, TypeError, ValueError, RecursionError):
        return "damaged", None


def require(condition):
    if not condition:
        raise ValueError("the sidecar violates the specification")


def split_integers(data):
    return [int.from_bytes(data[offset : offset + 4]) for offset in range(0, len(data), 4)]


def parse_plaintext(plaintext):
    metadata_size, text_size, table_size = split_integers(plaintext[:12])
    text_offset = 12 + metadata_size
    table_offset = text_offset + text_size
    require(table_offset + table_size <= len(plaintext) and table_size % 12 == 0)
    metadata = json.loads(plaintext[12:text_offset].decode())
    contents = {name: metadata[name] for name in ("title", "notes", "transcript")}
    require(type(contents["title"]) is type(contents["notes"]) is str)
    if (transcript := contents["transcript"]) is None:
        require(text_size == table_size == 0)
        return contents
    field_types = {"model": str, "language": str, "transcribed_ms": int, "complete": bool}
    require(all(type(transcript[name]) is field_types[name] for name in field_types))
    require(0 <= transcript["transcribed_ms"] < 2**32)
    contents["transcript"] = {name: transcript[name] for name in field_types} | {
        "segments": parse_segments(
            plaintext[text_offset:table_offset].decode(),
            split_integers(plaintext[table_offset : table_offset + table_size]),
        )
    }
    return contents


def parse_segments(text, integers):
    """Return a list of segments, each a list of [start_ms, end_ms, text]."""
    starts, ends, offsets = integers[0::3], integers[1::3], [*integers[2::3], len(text)]
    require(offsets[0] == 0 and offsets == sorted(set(offsets)) and starts == sorted(starts))
    segments = [[]]
    for index, (start_ms, end_ms) in enumerate(zip(starts, ends, strict=True)):
        require(start_ms <= end_ms)
        word = text[offsets[index] : offsets[index + 1]]
        segments[-1].append([start_ms, end_ms, word.removesuffix("\n")])
        if word.endswith("\n"):
            segments.append([])
    require(segments.pop() == [])
    return segments
