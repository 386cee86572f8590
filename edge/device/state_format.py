"""Encodes and decodes enrolment.json, as docs/format-state.md specifies.

Malformed input raises one of `PARSE_ERRORS`, which the caller reports with the file's path.
"""

import base64
import hashlib
import io
import json
import os
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from calibration.procedure.baseline import Baseline
from calibration.signals.settings import LinkSettings
from edge.bundle.crypto import SigningKey
from edge.device.state_key import NO_SOURCE, SALT_BYTES, StateKey
from edge.storage.npz import read_npz
from models_onnx.arrays import Bytes

type Fields = dict[str, Any]

PLAINTEXT_VERSION, ENCRYPTED_VERSION = 2, 3
MAX_ENROLLMENT_BYTES = 4 << 20
PARSE_ERRORS = (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError)
_NONCE_BYTES, _SIGNER_BYTES, _SIGNING_KEY_BYTES = 12, 32, 32
# Version 1 supported only one camera and one mask, and did not store their shapes.
_VERSION_1_SHAPES = {"sensor": (3, 95, 126), "mask_shape": (18, 24, 3)}


class NewerVersionError(Exception):
    """The document has a version that this release does not know."""


@dataclass(frozen=True)
class Enrollment:
    """What the recorder keeps of a calibration."""

    # "pi", "sim" or a plug-in's name. `seed` selects a simulated unit.
    rig_name: str
    seed: int
    sensor_shape: tuple[int, ...]
    mask: Bytes
    recipient_public_key: bytes
    settings: LinkSettings
    # Version 1 has none.
    baseline: Baseline | None
    # The pinned public signing key. Releases up to 0.2.0 stored none.
    signer: bytes | None = None
    # True if `signer` was pinned at first use, and was never compared with the owner's key.
    is_signer_assumed: bool = False
    # The key that encrypts the stored enrollment. None means that it is stored as plaintext.
    state_key: StateKey | None = None


@dataclass(frozen=True)
class EnrollmentHeader:
    """The part of an enrollment that can be read without the state key."""

    rig_name: str
    seed: int
    signer: bytes | None
    key_source: str = NO_SOURCE
    key_salt: bytes = b""

    @classmethod
    def from_fields(cls, fields: Fields) -> Self:
        rig_name, seed = fields["rig"], fields["seed"]
        if type(rig_name) is not str or type(seed) is not int:
            raise TypeError("rig must be a string, and seed an integer")
        signer = _decode_hex(fields["signer"], _SIGNER_BYTES) if "signer" in fields else None
        if fields["version"] != ENCRYPTED_VERSION:
            return cls(rig_name, seed, signer)
        source = fields["state_key"]
        if type(source) is not str or source == NO_SOURCE or "\0" in source or signer is None:
            raise ValueError("an encrypted enrollment needs a state_key and a signer")
        return cls(rig_name, seed, signer, source, _decode_hex(fields["key_salt"], SALT_BYTES))

    @property
    def is_encrypted(self) -> bool:
        return self.key_source != NO_SOURCE


def encode_document(fields: Fields) -> bytes:
    # Without the checksum, a corrupt recipient key would make every later bundle unreadable.
    return json.dumps({"enrolment": fields, "sha256": _compute_checksum(fields)}).encode()


def decode_document(data: bytes) -> Fields:
    """Return the fields of enrolment.json, after checking its version and checksum."""
    document = json.loads(data)
    fields: Fields = document["enrolment"]
    if fields["version"] > ENCRYPTED_VERSION:
        raise NewerVersionError(fields["version"])
    if document["sha256"] != _compute_checksum(fields):
        raise ValueError("the checksum does not match")
    return fields


def encode_enrollment(enrollment: Enrollment) -> Fields:
    """Return the plaintext fields of `enrollment`."""
    fields = {
        "version": PLAINTEXT_VERSION,
        "rig": enrollment.rig_name,
        "seed": enrollment.seed,
        "sensor": enrollment.sensor_shape,
        "mask_shape": enrollment.mask.shape,
        "mask": enrollment.mask.tobytes().hex(),
        "recipient_public": enrollment.recipient_public_key.hex(),
        "settings": asdict(enrollment.settings),
        "baseline": enrollment.baseline and _encode_baseline(enrollment.baseline),
    }
    if enrollment.signer:
        fields["signer"] = enrollment.signer.hex()
        fields["signer_assumed"] = enrollment.is_signer_assumed
    return fields


def decode_enrollment(fields: Fields, state_key: StateKey | None) -> Enrollment:
    """Parse plaintext `fields`. `state_key` is the key that they were decrypted with, if any."""
    fields, header = _VERSION_1_SHAPES | fields, EnrollmentHeader.from_fields(fields)
    return Enrollment(
        header.rig_name,
        header.seed,
        tuple(fields["sensor"]),
        np.frombuffer(bytes.fromhex(fields["mask"]), np.uint8).reshape(fields["mask_shape"]),
        bytes.fromhex(fields["recipient_public"]),
        LinkSettings.from_json(fields["settings"]),
        _decode_baseline(fields["baseline"]) if fields.get("baseline") else None,
        header.signer,
        fields.get("signer_assumed", False),
        state_key,
    )


def encrypt_fields(
    plaintext_fields: Fields, signing_key: SigningKey, state_key: StateKey
) -> Fields:
    """Return the version 3 fields that hold `plaintext_fields` and `signing_key`."""
    nonce, signer = os.urandom(_NONCE_BYTES), signing_key.public_key.hex()
    fields = {
        "version": ENCRYPTED_VERSION,
        "rig": plaintext_fields["rig"],
        "seed": plaintext_fields["seed"],
        "signer": signer,
        "state_key": state_key.source,
        "key_salt": state_key.salt.hex(),
        "nonce": nonce.hex(),
    }
    plaintext = signing_key.to_bytes() + json.dumps(plaintext_fields | {"signer": signer}).encode()
    cipher = ChaCha20Poly1305(state_key.secret)
    ciphertext = cipher.encrypt(nonce, plaintext, _build_associated_data(fields))
    return fields | {"ciphertext": base64.b64encode(ciphertext).decode()}


def decrypt_fields(fields: Fields, state_key: StateKey) -> tuple[Fields, SigningKey]:
    """Invert `encrypt_fields`. A wrong key or an altered field raises `InvalidTag`."""
    plaintext = ChaCha20Poly1305(state_key.secret).decrypt(
        _decode_hex(fields["nonce"], _NONCE_BYTES),
        base64.b64decode(fields["ciphertext"], validate=True),
        _build_associated_data(fields),
    )
    plaintext_fields = json.loads(plaintext[_SIGNING_KEY_BYTES:])
    return plaintext_fields, SigningKey.from_bytes(plaintext[:_SIGNING_KEY_BYTES])


def _build_associated_data(fields: Fields) -> bytes:
    values = [str(fields[name]) for name in ("rig", "seed", "signer", "state_key")]
    return "\0".join(["lmic/3 state", *values]).encode()


def _decode_hex(text: str, byte_count: int) -> bytes:
    if len(data := bytes.fromhex(text)) != byte_count:
        raise ValueError(f"expected {byte_count} bytes, got {len(data)}")
    return data


def _encode_baseline(baseline: Baseline) -> str:
    archive = io.BytesIO()
    arrays: dict[str, Any] = baseline.to_arrays()
    np.savez(archive, **arrays)
    return base64.b64encode(archive.getvalue()).decode()


def _decode_baseline(text: str) -> Baseline:
    return Baseline.from_arrays(read_npz(io.BytesIO(base64.b64decode(text)), MAX_ENROLLMENT_BYTES))


def _compute_checksum(fields: Fields) -> str:
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()
