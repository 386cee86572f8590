"""Identifies the bundles that a key opens. From version 2, its plaintext header holds this."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

from edge.bundle.crypto import RecipientKey, compute_fingerprint
from edge.bundle.framing import Header

if TYPE_CHECKING:
    from edge.keys.device_key import DeviceKey


class KeyId(NamedTuple):
    """Identifies an owner's key, or a grant for one bundle."""

    fingerprint: str
    # The ID of a grant's bundle. It is empty for an owner's key.
    bundle_id: str = ""

    @classmethod
    def from_plaintext_header(cls, path: Path) -> Self | None:
        """Read the ID without the passphrase. The result is unauthenticated."""
        from edge.keys.keyfile import read_plaintext_fingerprint

        match = re.fullmatch(
            "([0-9a-f]{16})(?:/([0-9a-f]{32}))?", read_plaintext_fingerprint(path) or ""
        )
        return cls(match[1], match[2] or "") if match else None

    @classmethod
    def from_key(cls, key: "DeviceKey") -> Self:
        from edge.keys.grant import Grant

        if grant := Grant.from_key(key):
            return cls(grant.recipient_hash.hex()[:16], grant.bundle_id.hex())
        return cls(compute_fingerprint(RecipientKey.from_bytes(key.recipient).public_key))

    @classmethod
    def from_bundle_header(cls, header: Header) -> Self:
        return cls(header.recipient_fingerprint, header.bundle_id.hex())

    def can_open_bundle(self, bundle: "KeyId") -> bool:
        return self.fingerprint == bundle.fingerprint and self.bundle_id in ("", bundle.bundle_id)

    def to_dict(self) -> dict[str, str]:
        return {"key": self.fingerprint} | ({"grant_for": self.bundle_id} if self.bundle_id else {})

    def __str__(self) -> str:
        return "/".join(filter(None, self))
