"""A grant: a recorder's key that holds one bundle's file key in place of the recipient's key."""

from dataclasses import asdict, dataclass
from typing import Self

import numpy as np

from edge.keys.key import Key
from models_onnx.npz import Arrays

_FIELD_BYTES = {"file_key": 32, "bundle_id": 16, "recipient_hash": 32}


@dataclass(frozen=True, repr=False)
class Grant:
    """The file key of one bundle, which replaces the recipient key in a per-bundle key."""

    file_key: bytes
    # These two are copied from the bundle's plaintext header.
    bundle_id: bytes
    recipient_hash: bytes

    @classmethod
    def from_key(cls, key: Key) -> Self | None:
        if "file_key" not in key.arrays:
            return None
        with key.translate_content_errors():
            fields = {name: key.arrays[name].tobytes() for name in _FIELD_BYTES}
            if {name: len(field) for name, field in fields.items()} != _FIELD_BYTES:
                raise ValueError("a field of the grant has the wrong size")
        return cls(**fields)

    def to_key_arrays(self, key: Key) -> Arrays:
        """Return the arrays of `key`, with this grant in place of the recipient's private key."""
        kept = {name: array for name, array in key.arrays.items() if name != "recipient"}
        return kept | {name: np.frombuffer(field, np.uint8) for name, field in asdict(self).items()}
