"""Describes a key without revealing any secret."""

from typing import Any

from edge.bundle.crypto import compute_fingerprint
from edge.keys.device_key import DeviceKey
from edge.keys.key import Key
from edge.keys.key_id import KeyId


def describe_key(key: Key) -> dict[str, Any]:
    metadata = {
        name: value for name, value in key.facts.items() if not isinstance(value, dict | list)
    }
    if DeviceKey.is_type_of(key):
        key = DeviceKey.from_key(key)
        settings = key.settings
        metadata |= {
            **KeyId.from_key(key).to_dict(),
            "device": compute_fingerprint(key.signer),
            "grid": f"{settings.grid.rows}x{settings.grid.columns}x3",
            "exposure_seconds": settings.exact.timing.exposure_seconds,
            "settle_seconds": settings.exact.timing.settle_seconds,
            "payload_bytes": settings.payload_bytes,
            "parity_bytes": settings.parity_bytes or settings.checks // 8,
        }
    return metadata
