"""A reader of encrypted device state that uses only docs/format-state.md, and no project code."""

import base64
import hashlib
import hmac
import json

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305


def derive_state_key(root_key, salt):
    label = b"lmic/3 state key"
    input_key = hmac.digest(root_key, label + salt, "sha256")
    # HKDF with one block of output: extract, then expand.
    return hmac.digest(hmac.digest(salt, input_key, "sha256"), label + b"\x01", "sha256")


def parse_key_file(contents):
    label, key = contents.decode().split()
    assert label == "lmic-state-key-1"
    return bytes.fromhex(key)


def read_state(data, root_key):
    """Return the outcome and, if that is "ok", the signing key and the plaintext fields."""
    try:
        document = json.loads(data)
        fields = document["enrolment"]
        if fields["version"] > 3:
            return "newer", None, None
        stored_fields = data[len(b'{"enrolment": ') : data.rindex(b', "sha256"')]
        if hashlib.sha256(stored_fields).hexdigest() != document["sha256"]:
            return "damaged", None, None
        salt, nonce = bytes.fromhex(fields["key_salt"]), bytes.fromhex(fields["nonce"])
        if (len(salt), len(nonce)) != (32, 12):
            return "damaged", None, None
        associated_data = "lmic/3 state\0{rig}\0{seed}\0{signer}\0{state_key}".format(**fields)
        plaintext = ChaCha20Poly1305(derive_state_key(root_key, salt)).decrypt(
            nonce, base64.b64decode(fields["ciphertext"]), associated_data.encode()
        )
    except InvalidTag:
        return "wrong key", None, None
    except (KeyError, ValueError):
        return "damaged", None, None
    return "ok", plaintext[:32], json.loads(plaintext[32:])
