"""The unlocked library: the given bundles, their open keys, and a row of metadata for each."""

import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edge.bundle.reader import BundleReader
from edge.errors import LmicError, WrongKeyError
from edge.keys.device_key import DeviceKey
from edge.keys.grant import Grant
from edge.keys.keyring import Keyring, strip_traceback
from edge.library.sidecar import Sidecar, require_owner_key
from edge.playback.blocks import read_duration_seconds
from edge.playback.codec_cache import CodecCache
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.playback.signers import check_signatures
from edge.playback.verify import verify_bundle
from edge.storage.paths import find_bundles, find_keys, is_directory
from edge.web.errors import serialize_error

type KeyDecryptor = Callable[[Path, str], DeviceKey]


@dataclass
class Entry:
    """One bundle. `row` is replaced and never mutated, so that any thread can serialize it."""

    id: str
    path: Path
    key: DeviceKey | LmicError
    codec_cache: CodecCache
    row: dict[str, Any] = field(default_factory=dict)
    bundle_id: bytes = b""
    _row_lock: threading.Lock = field(default_factory=threading.Lock)

    def get_key(self) -> DeviceKey:
        if isinstance(self.key, LmicError):
            raise type(self.key)(str(self.key), hint=self.key.hint)
        return self.key

    def has_owner_key(self) -> bool:
        return not (isinstance(self.key, LmicError) or Grant.from_key(self.key))

    def update_row(self, **fields: Any) -> None:
        with self._row_lock:
            self.row = self.row | fields

    @contextmanager
    def open_bundle(self) -> Iterator[DecryptedBundle]:
        """Open the bundle in constant time. Each record is authenticated when it is read."""
        key = self.get_key()
        with BundleReader(self.path) as reader:
            yield DecryptedBundle(
                reader, key, partial=True, codec_cache=self.codec_cache, verify_all=False
            )

    def get_sidecar(self) -> Sidecar:
        key = self.get_key()
        if not self.bundle_id:
            return Sidecar.from_bundle(self.path, key)
        require_owner_key(key)
        return Sidecar(self.path, self.bundle_id, key.recipient)

    def load_metadata(self) -> None:
        """Fill `row` from the two ends of the bundle and from its sidecar."""
        try:
            with self.open_bundle() as bundle:
                self.bundle_id = bundle.header.bundle_id
                self.update_row(
                    started=bundle.stream_info.started,
                    is_clock_synchronized=bundle.stream_info.clock_synchronised,
                    duration_seconds=read_duration_seconds(bundle),
                    sample_rate=bundle.stream_info.sample_rate,
                    source=bundle.header.source,
                    is_simulated=bundle.header.simulated,
                    is_grant=not self.has_owner_key(),
                )
        except LmicError as error:
            state = "no-key" if isinstance(self.key, WrongKeyError) else "unreadable"
            if isinstance(error, WrongKeyError) and state != "no-key":
                state = "unknown-signer"
            self.update_row(state=state, error=serialize_error(error), is_loaded=True)
            return
        # The error is reported when the recording is opened.
        with suppress(LmicError):
            self.update_row(title=self.get_sidecar().read_contents().title)
        self.update_row(is_loaded=True)

    def verify_signatures(self) -> None:
        try:
            with BundleReader(self.path) as reader:
                report = check_signatures(reader, self.get_key())
            error = None if report.verdict == "complete" else report.make_error()
            state: str = report.verdict if error else "signed"
        except LmicError as failure:
            state, error = "unreadable", failure
        with self._row_lock:
            # `verify_optics` may have finished first, and its result is the stronger one.
            if self.row["state"] == "pending":
                self.row = self.row | {"state": state, "error": serialize_error(error)}

    def verify_optics(self) -> None:
        """Verify the bundle as `verify --psf` does, and store the result in `row`."""
        findings, error = verify_bundle(self.path, None, self.get_key(), "exact", self.codec_cache)
        state = "unattested" if findings.verdict == "complete" else findings.verdict
        self.update_row(
            state=state if error else "verified",
            error=serialize_error(error),
            is_optics_checked=True,
        )


class Catalog:
    """Holds every secret of an unlocked library, so that locking only has to drop this object."""

    def __init__(
        self, paths: Sequence[Path], key_paths: Sequence[Path], decrypt_key: KeyDecryptor
    ) -> None:
        self.paths, self._key_paths, self._decrypt_key = list(paths), key_paths, decrypt_key
        self.entries: dict[str, Entry] = {}
        self.is_closed = False
        self._passphrases: list[str] = []
        self._keys: dict[Path, DeviceKey] = {}
        self._codec_cache = CodecCache()
        self._scan_lock = threading.Lock()

    def add_passphrase(self, passphrase: str) -> None:
        """Open the keys that `passphrase` decrypts, and raise if there is no new one."""
        key_count = len(self._keys)
        self._passphrases.insert(0, passphrase)
        try:
            self.scan_bundles()
            # If no bundle needed a key, any key can confirm the passphrase.
            failure: LmicError | None = None
            for path in find_keys(self._key_paths):
                if len(self._keys) > key_count:
                    return
                try:
                    self._open_key(path)
                except LmicError as error:
                    failure = error
            if failure and len(self._keys) == key_count:
                raise failure
        except LmicError:
            self._passphrases.remove(passphrase)
            raise

    def scan_bundles(self) -> None:
        """Add new bundles, remove deleted ones, and retry those without the owner's key."""
        with self._scan_lock:
            paths = {_compute_id(path): path for path in self._find_bundle_paths()}
            entries = {
                entry_id: entry
                for entry_id, entry in self.entries.items()
                if entry_id in paths and entry.has_owner_key()
            }
            new_ids = {
                path: entry_id for entry_id, path in paths.items() if entry_id not in entries
            }
            new_entries = []
            keyring = Keyring(self._key_paths, lambda path, _: self._open_key(path))
            for path, get_key in keyring.iter_bundle_keys(new_ids):
                key: DeviceKey | LmicError
                try:
                    key = get_key()
                except LmicError as error:
                    key = strip_traceback(error)
                row = {"id": new_ids[path], "name": path.name, "title": "", "state": "pending"}
                new_entries.append(Entry(new_ids[path], path, key, self._codec_cache, row))
            self.entries = entries | {entry.id: entry for entry in new_entries}
        threading.Thread(target=self._index_entries, args=[new_entries], daemon=True).start()

    def has_locked_keys(self) -> bool:
        return any(path not in self._keys for path in find_keys(self._key_paths))

    def find_entry(self, path: Path) -> Entry | None:
        return self.entries.get(_compute_id(path))

    def _find_bundle_paths(self) -> list[Path]:
        paths: dict[Path, Path] = {}
        for argument in self.paths:
            # An empty directory raises `InputError`, and here it is an empty library.
            if not is_directory(argument) or any(argument.rglob("*.lmic", case_sensitive=False)):
                paths |= {Path(os.path.realpath(path)): path for path in find_bundles([argument])}
        return list(paths.values())

    def _open_key(self, path: Path) -> DeviceKey:
        if path not in self._keys:
            for passphrase in self._passphrases[:-1]:
                with suppress(WrongKeyError):
                    return self._keys.setdefault(path, self._decrypt_key(path, passphrase))
            self._keys[path] = self._decrypt_key(path, self._passphrases[-1])
        return self._keys[path]

    def _index_entries(self, entries: list[Entry]) -> None:
        """Load the metadata of all `entries`, newest name first, and then check signatures."""
        for action in (Entry.load_metadata, Entry.verify_signatures):
            for entry in sorted(entries, key=lambda entry: entry.path.name, reverse=True):
                if self.is_closed:
                    return
                if entry.row["state"] == "pending":
                    action(entry)


def _compute_id(path: Path) -> str:
    """Return an opaque ID, so that no request names a path."""
    return hashlib.sha256(os.fsencode(path.absolute())).hexdigest()[:16]
