"""Write the golden state and the vectors: python -m tests.state_format.generate DIRECTORY

The committed data is never regenerated, because it stands for what released versions wrote.
"""

import base64
import json
import sys
from dataclasses import replace
from pathlib import Path

from edge.device import state_format
from edge.device.state import StateDirectory
from edge.device.state_key import StateKey
from tests.state_format.independent_reader import derive_state_key

ROOT_KEY, SALT = bytes(range(32)), bytes(range(32, 64))
PLAINTEXT_STATE = Path(__file__).parents[1] / "golden/v2/device"


def build_encrypted_fields(source="board", has_baseline=False, root_key=ROOT_KEY):
    """Encrypt the version 2 golden state. Without its baseline it is a few kilobytes."""
    state = StateDirectory(PLAINTEXT_STATE)
    enrollment = state.load_enrollment()
    if not has_baseline:
        enrollment = replace(enrollment, baseline=None)
    state_key = StateKey(source, SALT, derive_state_key(root_key, SALT))
    fields = state_format.encode_enrollment(enrollment)
    return state_format.encrypt_fields(fields, state.read_signing_key(), state_key)


def write_vectors(directory):
    fields, encode = build_encrypted_fields(), state_format.encode_document
    ciphertext = base64.b64decode(fields["ciphertext"])
    altered_values = {
        "rig": "pi",
        "seed": 1,
        "signer": "00" * 32,
        "key_salt": "00" * 32,
        "nonce": "00" * 12,
        "ciphertext": base64.b64encode(bytes([ciphertext[0] ^ 1]) + ciphertext[1:]).decode(),
    }
    vectors = {
        "golden": ("ok", encode(build_encrypted_fields(has_baseline=True))),
        "minimal": ("ok", encode(fields)),
        "other-board": ("wrong key", encode(build_encrypted_fields(root_key=SALT))),
        "newer-version": ("newer", encode(fields | {"version": 4})),
        "truncated": ("damaged", encode(fields)[:-1]),
        "bad-checksum": ("damaged", encode(fields).replace(b'"seed": 0', b'"seed": 1')),
        "short-salt": ("damaged", encode(fields | {"key_salt": "00"})),
        "short-nonce": ("damaged", encode(fields | {"nonce": "00"})),
    }
    for name, value in altered_values.items():
        vectors[f"altered-{name}"] = "wrong key", encode(fields | {name: value})
    directory.mkdir(parents=True)
    for name, (_, data) in vectors.items():
        (directory / f"{name}.json").write_bytes(data)
    (directory / "key-file.json").write_bytes(encode(build_encrypted_fields("/mnt/usb/state.key")))
    (directory / "state.key").write_text(f"lmic-state-key-1 {ROOT_KEY.hex()}\n")
    manifest = {
        "root_key": ROOT_KEY.hex(),
        "outcomes": {name: outcome for name, (outcome, _) in vectors.items()},
    }
    (directory / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


if __name__ == "__main__":
    write_vectors(Path(sys.argv[1]))
