"""Encrypts arrays into a key.npz under a passphrase, and decrypts them. See docs/format.md."""

import io
import json
import os
import unicodedata
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cryptography.exceptions import InternalError, InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id
from numpy.typing import NDArray

from edge.errors import DamagedError, WrongKeyError
from edge.keys import container, erasure
from edge.keys.container import HEADER_BYTES, MAX_HEADER_BYTES, MAX_KEY_BYTES, ContainerMembers
from edge.keys.passphrase import validate_new_passphrase
from edge.storage.files import open_regular_file, translate_os_errors
from edge.storage.npz import read_npz
from edge.storage.sectors import SECTOR_BYTES, SectorReader
from models_onnx.errors import LmicError
from models_onnx.npz import Arrays


class KdfParameters(NamedTuple):
    """The Argon2id cost parameters."""

    memory_kib: int
    passes: int
    lanes: int


KEY_FILE_VERSION = 2
DEFAULT_KDF_PARAMETERS = KdfParameters(memory_kib=64 << 10, passes=3, lanes=4)
MAX_KDF_PARAMETERS = KdfParameters(memory_kib=1 << 20, passes=10, lanes=8)

_TAG_BYTES = 16
_RESTORE_HINT = "restore the key from a backup"


class DecryptedKeyFile(NamedTuple):
    """`was_repaired` is True if the file is damaged and the arrays were recovered exactly."""

    arrays: Arrays
    was_repaired: bool


class _KeyFileHeader(NamedTuple):
    version: int
    kdf_parameters: KdfParameters
    salt: bytes
    nonce: bytes
    fingerprint: str


def encrypt_key_file(
    arrays: Mapping[str, NDArray[Any]],
    passphrase: str,
    fingerprint: str = "",
    kdf_parameters: KdfParameters = DEFAULT_KDF_PARAMETERS,
) -> bytes:
    """Return the bytes of a key.npz. `fingerprint` is stored in the plaintext header."""
    validate_new_passphrase(passphrase)
    salt, nonce = os.urandom(16), os.urandom(12)
    fields = {
        "version": KEY_FILE_VERSION,
        **kdf_parameters._asdict(),
        "salt": salt.hex(),
        "nonce": nonce.hex(),
    }
    header = json.dumps(fields | {"fingerprint": fingerprint}).encode().ljust(HEADER_BYTES)
    parsed = _parse_header(header, "the new key")
    message = bytearray(header)
    message += ChaCha20Poly1305(_derive_encryption_key(passphrase, parsed)).encrypt(
        nonce, _serialize_arrays(arrays), header
    )
    message += erasure.encode_repair_data(message)
    parts = container.build_zip_container(header, memoryview(message)[HEADER_BYTES:])
    size = sum(map(len, parts))
    if size > MAX_KEY_BYTES:
        raise LmicError(
            f"the key would take {size:,} bytes, over the limit of {MAX_KEY_BYTES:,}",
            hint="calibrate with fewer cells or a smaller measurement",
        )
    return b"".join(parts)


def decrypt_key_file(path: str | Path, passphrase: str) -> DecryptedKeyFile:
    """Return the arrays of the key.npz at `path`, repairing damage where possible."""
    contents, was_repaired = _decrypt_contents(Path(path), passphrase)
    return DecryptedKeyFile(read_npz(io.BytesIO(contents), MAX_KEY_BYTES), was_repaired)


def read_plaintext_fingerprint(path: str | Path) -> str | None:
    """Return the header's fingerprint, if any. Only decryption authenticates it."""
    path = Path(path)
    header = container.parse_intact_header(_read_key_file(path, SECTOR_BYTES))
    if header is None:
        data = _read_key_file(path)
        header = (_find_members(data, path)[0] or _require_scanned_header(data, path))[0]
    return _parse_header(header, str(path)).fingerprint or None


def read_first_sector(path: Path) -> bytes:
    """Return the start of a key file. It holds the random salt, so every rewrite changes it."""
    return _read_key_file(path, SECTOR_BYTES)


def is_passphrase_of(path: Path, passphrase: str) -> bool:
    """Return whether `passphrase` decrypts the key file. An unreadable file gives False."""
    with suppress(LmicError):
        _decrypt_contents(path, passphrase)
        return True
    return False


def _serialize_arrays(arrays: Mapping[str, NDArray[Any]]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array, allow_pickle=False)
    packed = buffer.getvalue()
    read_npz(io.BytesIO(packed), len(packed))  # Refuse arrays that could not be read back.
    return packed


def _decrypt_contents(path: Path, passphrase: str) -> tuple[bytes, bool]:
    data = _read_key_file(path)
    members, was_repaired = _find_members(data, path)
    if members is None:
        return _decrypt_without_framing(data, path, passphrase), True
    del data  # A repaired key would otherwise be held three times.
    header = _parse_header(members.header, str(path))
    cipher = ChaCha20Poly1305(_derive_encryption_key(passphrase, header))
    try:
        return cipher.decrypt(header.nonce, members.ciphertext, members.header), was_repaired
    except InvalidTag:
        raise _make_wrong_passphrase_error(path) from None


def _read_key_file(path: Path, max_bytes: int = MAX_KEY_BYTES) -> bytes:
    with open_regular_file(path) as file, translate_os_errors("read", path):
        size = os.fstat(file.fileno()).st_size
        if size > MAX_KEY_BYTES:
            raise DamagedError(
                f"{path} is not a key: it is over the limit of {MAX_KEY_BYTES:,} bytes",
                hint="name the key.npz that calibration wrote",
            )
        return SectorReader(file).read_range(0, min(size, max_bytes))


def _find_members(data: bytes, path: Path) -> tuple[ContainerMembers | None, bool]:
    """Return the members (None unless checksums confirm them), and whether `data` is damaged."""
    intact_members = container.parse_intact_members(data)
    if intact_members is None and (repaired_members := container.repair_members(data)):
        return repaired_members, True
    members = intact_members or container.parse_rezipped_members(data)
    if members and _parse_header(members.header, str(path)).version > 1:
        size = erasure.compute_message_size(HEADER_BYTES + len(members.ciphertext)) or 0
        if size <= HEADER_BYTES:
            raise DamagedError(f"{path} lacks its repair data", hint=_RESTORE_HINT)
        members = ContainerMembers(members.header, members.ciphertext[: size - HEADER_BYTES])
    return members, intact_members is None


def _require_scanned_header(data: bytes, path: Path) -> tuple[bytes, int]:
    if scanned_header := container.scan_for_header(data):
        return scanned_header
    if b"sealed.npy" in data or data[30:40] == b"header.npy" or _is_zip_prefix(data):
        raise _make_unrepairable_error(path)
    raise DamagedError(f"{path} is not a key", hint="name the key.npz that calibration wrote")


def _is_zip_prefix(data: bytes) -> bool:
    return len(data) < 40 and b"PK\3\4".startswith(data[:4])


def _decrypt_without_framing(data: bytes, path: Path, passphrase: str) -> bytes:
    """Decrypt a key whose zip framing is lost.

    The plaintext is also a zip archive, so encrypting its magic number locates the ciphertext. The
    AEAD tag still authenticates the result.
    """
    header_bytes, header_end = _require_scanned_header(data, path)
    try:
        header = _parse_header(header_bytes, str(path))
    except LmicError:
        # In a damaged file, a newer version number is most likely a corrupted digit.
        raise _make_unrepairable_error(path) from None
    key = _derive_encryption_key(passphrase, header)
    # RFC 8439 encrypts from block 1 on.
    stream = Cipher(algorithms.ChaCha20(key, b"\1\0\0\0" + header.nonce), mode=None)
    start = data.find(stream.encryptor().update(b"PK\3\4"), header_end)
    if start >= 0:
        remaining_bytes = memoryview(data)[start:]
        directory_end = stream.decryptor().update(remaining_bytes).rfind(b"PK\5\6\0\0\0\0") + 22
        with suppress(InvalidTag):
            ciphertext = remaining_bytes[: directory_end + _TAG_BYTES]
            return ChaCha20Poly1305(key).decrypt(header.nonce, ciphertext, header_bytes)
    if container.has_valid_checksums(data, header_bytes, header_end):
        raise _make_wrong_passphrase_error(path)
    has_ciphertext = len(data) > header_end + container.FRAMING_BYTES
    if start < 0 and has_ciphertext and header.version == 1 and b"sealed.npy" not in data:
        # No checksum remains to distinguish a wrong passphrase from a corrupted salt.
        raise WrongKeyError(
            f"wrong passphrase for {path}, or its damage is beyond repair",
            hint=f"type it again; if it is right, {_RESTORE_HINT}",
        )
    raise _make_unrepairable_error(path)


def _make_unrepairable_error(path: Path) -> DamagedError:
    return DamagedError(f"{path} is damaged or truncated beyond repair", hint=_RESTORE_HINT)


def _make_wrong_passphrase_error(path: Path) -> WrongKeyError:
    return WrongKeyError(
        f"wrong passphrase for {path}",
        hint="type it again; check Caps Lock and the keyboard layout",
    )


def _parse_header(header: bytes, name: str) -> _KeyFileHeader:
    try:
        if len(header) > MAX_HEADER_BYTES:
            raise DamagedError(
                f"the header of {name} is over the limit of {MAX_HEADER_BYTES:,} bytes",
                hint=_RESTORE_HINT,
            )
        fields = json.loads(header.decode())
        version = fields["version"]
        if type(version) is int and version > KEY_FILE_VERSION:
            raise LmicError(
                f"{name} is a key of a newer version than {KEY_FILE_VERSION}",
                hint="upgrade lmic-edge",
            )
        kdf_parameters = KdfParameters(*(fields[field] for field in KdfParameters._fields))
        salt, nonce = bytes.fromhex(fields["salt"]), bytes.fromhex(fields["nonce"])
        are_positive = all(type(value) is int and value > 0 for value in (version, *kdf_parameters))
        if (
            not are_positive
            or kdf_parameters.memory_kib < 8 * kdf_parameters.lanes
            or (len(salt), len(nonce)) != (16, 12)
        ):
            raise ValueError
        fingerprint = fields.get("fingerprint", "")
        if type(fingerprint) is not str or (version > 1 and len(header) != HEADER_BYTES):
            raise ValueError
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DamagedError(f"the header of {name} is malformed", hint=_RESTORE_HINT) from None
    for field, requested, maximum in zip(
        KdfParameters._fields, kdf_parameters, MAX_KDF_PARAMETERS, strict=True
    ):
        if requested > maximum:
            raise DamagedError(
                f"{name} asks for Argon2id {field} over the limit of {maximum}", hint=_RESTORE_HINT
            )
    return _KeyFileHeader(version, kdf_parameters, salt, nonce, fingerprint)


def _derive_encryption_key(passphrase: str, header: _KeyFileHeader) -> bytes:
    salt, kdf_parameters = header.salt, header.kdf_parameters
    secret = unicodedata.normalize("NFC", passphrase).encode(errors="surrogateescape")
    kdf = Argon2id(
        salt=salt,
        length=32,
        iterations=kdf_parameters.passes,
        lanes=kdf_parameters.lanes,
        memory_cost=kdf_parameters.memory_kib,
    )
    try:
        return kdf.derive(secret)
    except (MemoryError, InternalError) as error:
        raise LmicError(
            f"the passphrase needs {kdf_parameters.memory_kib >> 10} MiB of memory, "
            "which is not free",
            hint="close other programs, or use a computer with more memory",
        ) from error
