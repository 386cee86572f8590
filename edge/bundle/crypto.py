"""The cryptographic primitives of a bundle: Ed25519, HPKE, HKDF, ChaCha20-Poly1305 and SHA-256."""

import hashlib
import os
import re
from pathlib import Path
from typing import NamedTuple, Self

from cryptography.exceptions import InvalidSignature, InvalidTag
from cryptography.hazmat.primitives import hashes, hpke
from cryptography.hazmat.primitives.asymmetric import ed25519, mlkem, x25519
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from edge.errors import DamagedError, InputError
from edge.storage.files import read_small_file

_HPKE_SUITE = hpke.Suite(
    hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305
)
HASH_SIZE = 32
FILE_KEY_SIZE = 32
_SIGNING_SEED_SIZE = 32
_MLKEM_SEED_SIZE = 64
_X25519_KEY_SIZE = 32
_RECIPIENT_SECRET_SIZE = _MLKEM_SEED_SIZE + _X25519_KEY_SIZE
_SIGNER_LABEL = "lmic-signer-1"
_MAX_SIGNER_FILE_BYTES = 4096


class SigningKey:
    """A device's Ed25519 key pair. The private and the public key have 32 bytes each."""

    def __init__(self, secret: bytes) -> None:
        self._secret = _check_secret_size(secret, _SIGNING_SEED_SIZE, "signing key")
        self._key = ed25519.Ed25519PrivateKey.from_private_bytes(self._secret)
        self.public_key = self._key.public_key().public_bytes_raw()

    @classmethod
    def generate(cls) -> Self:
        return cls(os.urandom(_SIGNING_SEED_SIZE))

    @classmethod
    def from_bytes(cls, secret: bytes) -> Self:
        return cls(secret)

    def to_bytes(self) -> bytes:
        return self._secret

    def sign_message(self, message: bytes) -> bytes:
        return self._key.sign(message)


class RecipientKey:
    """The hybrid ML-KEM-768 and X25519 key pair that decrypts file keys.

    The private key has 96 bytes, and the public key has 1,216.
    """

    def __init__(self, secret: bytes) -> None:
        self._secret = _check_secret_size(secret, _RECIPIENT_SECRET_SIZE, "decryption key")
        mlkem_key = mlkem.MLKEM768PrivateKey.from_seed_bytes(self._secret[:_MLKEM_SEED_SIZE])
        x25519_key = x25519.X25519PrivateKey.from_private_bytes(self._secret[_MLKEM_SEED_SIZE:])
        self._key = hpke.MLKEM768X25519PrivateKey(mlkem_key, x25519_key)
        self.public_key = (
            mlkem_key.public_key().public_bytes_raw() + x25519_key.public_key().public_bytes_raw()
        )

    @classmethod
    def generate(cls) -> Self:
        return cls(os.urandom(_RECIPIENT_SECRET_SIZE))

    @classmethod
    def from_bytes(cls, secret: bytes) -> Self:
        return cls(secret)

    def to_bytes(self) -> bytes:
        return self._secret

    def unwrap_file_key(self, wrapped_key: bytes, prefix: bytes) -> bytes | None:
        """Return the file key, or None unless it was wrapped for this key and header `prefix`."""
        try:
            return _HPKE_SUITE.decrypt(wrapped_key, self._key, info=prefix)
        except InvalidTag:
            return None


def wrap_file_key(file_key: bytes, recipient_public: bytes, prefix: bytes) -> bytes:
    """Encrypt `file_key` with HPKE, bound to the header's `prefix`."""
    try:
        recipient = hpke.MLKEM768X25519PublicKey(
            mlkem.MLKEM768PublicKey.from_public_bytes(recipient_public[:-_X25519_KEY_SIZE]),
            x25519.X25519PublicKey.from_public_bytes(recipient_public[-_X25519_KEY_SIZE:]),
        )
        return _HPKE_SUITE.encrypt(file_key, recipient, info=prefix)
    except ValueError as error:
        raise DamagedError(
            "the recipient's public key is damaged", hint="calibrate the device again"
        ) from error


class FileKeys(NamedTuple):
    """The keys that HKDF derives from one bundle's file key.

    The header stores `key_commitment`, because ChaCha20-Poly1305 alone does not commit to its key.
    """

    cipher: ChaCha20Poly1305
    key_commitment: bytes
    scrambler_key: bytes
    # Seeds the salts of the slot commitments, which exist from version 3.
    salt_key: bytes

    @classmethod
    def from_file_key(cls, file_key: bytes, prefix: bytes) -> Self:
        def derive_key(label: bytes) -> bytes:
            return HKDF(hashes.SHA256(), HASH_SIZE, compute_sha256(prefix), label).derive(file_key)

        return cls(
            ChaCha20Poly1305(derive_key(b"lmic/1 payload")),
            derive_key(b"lmic/1 commitment"),
            derive_key(b"lmic/1 scrambler"),
            derive_key(b"lmic/3 salts"),
        )

    def encrypt_record(self, index: int, is_final: bool, payload: bytes) -> bytes:
        return self.cipher.encrypt(_make_nonce(index, is_final), payload, None)

    def decrypt_record(self, index: int, is_final: bool, ciphertext: bytes) -> bytes | None:
        """Return the payload of record `index`, or None if its authentication tag is invalid."""
        try:
            return self.cipher.decrypt(_make_nonce(index, is_final), ciphertext, None)
        except InvalidTag:
            return None


def _is_weak_signer(signer: bytes) -> bool:
    """Return whether `signer` is non-canonical, or a small-order point that anyone can sign for."""
    prime = 2**255 - 19
    y = int.from_bytes(signer, "little") % 2**255
    # The points of order 1, 2 and 4 have y = 1, -1 and 0. Those of order 8 double to y = 0.
    is_order_8 = (121665 * y**4 - 243332 * y**2 + 121666) % prime == 0
    return y in (0, 1) or y >= prime - 1 or is_order_8


def is_valid_signature(signer: bytes, message: bytes, signature: bytes) -> bool:
    if _is_weak_signer(signer):
        return False
    try:
        ed25519.Ed25519PublicKey.from_public_bytes(signer).verify(signature, message)
    except InvalidSignature:
        return False
    return True


def generate_keystream(scrambler_key: bytes, index: int, length: int) -> bytes:
    """Return the first `length` bytes of the ChaCha20 keystream of exposure `index`."""
    counter_and_nonce = bytes(4) + index.to_bytes(12, "big")
    cipher = Cipher(algorithms.ChaCha20(scrambler_key, counter_and_nonce), mode=None)
    return cipher.encryptor().update(bytes(length))


def compute_sha256(*parts: bytes) -> bytes:
    """Return the SHA-256 digest of the concatenation of `parts`."""
    return hashlib.sha256(b"".join(parts)).digest()


def compute_fingerprint(public_key: bytes) -> str:
    """Return a short identifier of `public_key` for messages. Checks must compare whole keys."""
    return hashlib.sha256(public_key).hexdigest()[:16]


def format_signer(public_key: bytes) -> str:
    """Return the contents of a device.pub file, including the newline."""
    return f"{_SIGNER_LABEL} {public_key.hex()}\n"


def read_signer(path: str | Path) -> bytes:
    """Return the Ed25519 public key in the device.pub file at `path`."""
    data = read_small_file(Path(path), _MAX_SIGNER_FILE_BYTES, allow_stream=True)
    return parse_signer_file(data, path)


def parse_signer_file(data: bytes, path: str | Path) -> bytes:
    """Return the public key in `data`, the contents of the device.pub file named `path`."""
    # Windows PowerShell saves redirected output as UTF-16.
    text = data.decode("utf-16" if data.startswith(b"\xff\xfe") else "utf-8-sig", "replace")
    match = re.fullmatch(rf"{_SIGNER_LABEL}\s+([0-9a-fA-F]{{64}})", text.strip())
    if not match:
        raise InputError(
            f"{path} is not a device's public key: expected '{_SIGNER_LABEL}' and 64 hex digits",
            hint="export it with `lmic-edge key signer`",
        )
    return bytes.fromhex(match[1])


def _make_nonce(index: int, is_final: bool) -> bytes:
    return index.to_bytes(11, "big") + bytes([is_final])


def _check_secret_size(secret: bytes, size: int, name: str) -> bytes:
    if len(secret) != size:
        raise DamagedError(
            f"the {name} has {len(secret)} bytes instead of {size}",
            hint="restore it from a backup, or calibrate again",
        )
    return bytes(secret)
