"""Checks copies of bundles and keys, with no passphrase."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from edge.bundle.reader import BundleReader
from edge.errors import DamagedError, LmicError
from edge.keys.key_id import KeyId
from edge.storage.files import read_small_file
from edge.storage.paths import find_keys


def verify_copy(path: Path, is_key: bool) -> None:
    """Raise `LmicError` unless `path` is a complete, correctly signed bundle or an intact key."""
    if is_key:
        from edge.keys import container

        if not container.parse_intact_members(read_small_file(path, container.MAX_KEY_BYTES)):
            raise DamagedError(
                f"{path} fails its checksums, as does its source",
                hint="`lmic-edge key passwd KEY --out COPY` repairs a key, if that is possible",
            )
        KeyId.from_plaintext_header(path)
    else:
        with BundleReader(path) as bundle:
            bundle.verify_signatures(None).raise_for_verdict()


def find_missing_keys(bundle_paths: Iterable[Path], key_directory: Path) -> list[str]:
    """Return the fingerprints of the keys that `bundle_paths` need and `key_directory` lacks."""
    bundle_ids, key_paths = [], []
    for path in bundle_paths:
        with suppress(LmicError), BundleReader(path) as bundle:
            bundle_ids.append(KeyId.from_bundle_header(bundle.header))
    with suppress(LmicError):
        key_paths = find_keys([key_directory]) if bundle_ids else []
    for path in key_paths:
        with suppress(LmicError):
            # A version 1 key has no plaintext fingerprint, so it may open any bundle.
            key_id = KeyId.from_plaintext_header(path)
            bundle_ids = [
                item for item in bundle_ids if key_id and not key_id.can_open_bundle(item)
            ]
    return sorted({bundle_id.fingerprint for bundle_id in bundle_ids})
