"""Decides which signer a bundle must have: the key's enrolled device, or one that is named."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from edge.bundle.crypto import compute_fingerprint, read_signer
from edge.bundle.reader import BundleReader, IntegrityReport
from edge.keys.key_id import KeyId

if TYPE_CHECKING:
    from edge.keys.device_key import DeviceKey

# A signer is a public key, or its fingerprint in lowercase hexadecimal.
Signer = bytes | str


def parse_signer(argument: str | os.PathLike[str] | None) -> Signer | None:
    """Parse a fingerprint of 16 hexadecimal digits, or read the device.pub at that path."""
    if isinstance(argument, str) and re.fullmatch(r"[0-9a-fA-F]{16}", argument):
        return argument.lower()
    return None if argument is None else read_signer(Path(argument))


def check_signatures(
    bundle: BundleReader, key: "DeviceKey", signer: Signer | None = None, verify_all: bool = True
) -> IntegrityReport:
    """Verify `bundle` against `signer`, or by default against the device enrolled with `key`.

    Without `verify_all` only the two ends are checked. Other records are checked when they are
    read.
    """
    verify = bundle.verify_signatures if verify_all else bundle.verify_ends
    report = verify(signer if isinstance(signer, bytes) else key.signer)
    if report.verdict != "unknown-signer" and not (isinstance(signer, str) and report.record_count):
        return report
    actual_signer = compute_fingerprint(bundle.header.signer)
    if signer == actual_signer:
        return verify(None)
    if isinstance(signer, str):
        message = f"{bundle.path} is signed by device {actual_signer}, not {signer}"
        return IntegrityReport(
            "unknown-signer", 0, report.size_bytes, message, has_all_records=False
        )
    if signer is None and KeyId.from_key(key).can_open_bundle(
        KeyId.from_bundle_header(bundle.header)
    ):
        return report._replace(
            hint="it is encrypted to this key, so it is forged or the recorder's signing.key was "
            "damaged or replaced; if you recorded it, recover the audio with "
            f"`lmic-edge play --signer {actual_signer}` (in Python, signer={actual_signer!r})"
        )
    return report
