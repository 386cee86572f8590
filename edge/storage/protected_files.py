"""Detects irreplaceable files (keys, bundles, sidecars, device state), even if damaged."""

import os
from pathlib import Path
from typing import Literal

from edge.storage.sectors import SECTOR_BYTES, SectorReader

ProtectedFileType = Literal["key", "bundle", "signing key", "enrolment", "state key", "sidecar"]

BUNDLE_MAGIC = b"\x89LMIC\r\n\x1a"
RECORD_MARKER = b"\x8eREC"
SIDECAR_MAGIC = b"\x89LMSC\r\n\x1a"
SIDECAR_SUFFIX = ".sidecar"
_STATE_KEY_PREFIX = b"lmic-state-key-1 "
_KEY_SIGNATURES = b"sealed.npy", b'"memory_kib": '
_STATE_FILE_TYPES: dict[str, ProtectedFileType] = {
    "signing.key": "signing key",
    "enrolment.json": "enrolment",
}
_SIGNING_KEY_BYTES = 32


def detect_protected_file_type(path: Path) -> ProtectedFileType | None:
    """Return the type of the regular file `path`, judged by its name and its contents."""
    names = [name.casefold() for name in (path.name, path.resolve().name)]
    for name in names:
        if name in _STATE_FILE_TYPES:
            return _STATE_FILE_TYPES[name]
    with path.open("rb", buffering=0) as file:
        size, reader = os.fstat(file.fileno()).st_size, SectorReader(file)
        head = reader.read_range(0, min(size, 3 * SECTOR_BYTES))
        tail = reader.read_range(max(size - SECTOR_BYTES, 0), min(size, SECTOR_BYTES))
    if head.startswith(SIDECAR_MAGIC) or any(name.endswith(SIDECAR_SUFFIX) for name in names):
        return "sidecar"
    if (
        BUNDLE_MAGIC in head + tail
        or any(head.startswith(RECORD_MARKER, start) for start in (SECTOR_BYTES, 2 * SECTOR_BYTES))
        or (size and any(name.endswith(".lmic") for name in names))
    ):
        return "bundle"
    if any(signature in head[:1024] + tail[-1024:] for signature in _KEY_SIGNATURES):
        return "key"
    if head.startswith(_STATE_KEY_PREFIX):
        return "state key"
    if head.startswith(b'{"enrolment":'):
        return "enrolment"
    # A signing key is 32 random bytes, which are almost never valid UTF-8.
    if size == _SIGNING_KEY_BYTES and "\ufffd" in head.decode(errors="replace"):
        return "signing key"
    return None
