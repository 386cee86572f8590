"""Matches bundles to key files, opening as few keys as possible, since they are large."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from edge.bundle.crypto import compute_fingerprint
from edge.bundle.reader import BundleReader
from edge.errors import LmicError, WrongKeyError
from edge.keys.key_id import KeyId
from edge.storage.paths import find_keys, is_directory

if TYPE_CHECKING:
    from edge.keys.device_key import DeviceKey

# Returns a bundle's key, or raises the reason that there is none.
type KeyProvider = Callable[[], "DeviceKey"]
_MAX_LISTED_FAILURES = 3


class MissingKeyError(WrongKeyError):
    """No key opens a bundle. Errors with the same `reason` are reported together."""

    reason = ""


class Keyring:
    """Opens only the keys that are needed, each once, and holds one at a time."""

    def __init__(
        self, paths: Sequence[Path], open_key: Callable[[Path, bool], "DeviceKey"]
    ) -> None:
        """Index the keys in `paths`. `open_key` takes a path and whether it is the only key."""
        self._open_key_file, self._search_paths = open_key, paths
        # Called after a key's last bundle is yielded, while its getter is still valid.
        self.before_key_release: Callable[[], None] = lambda: None
        self._key_ids: dict[Path, KeyId | None] = {}
        self._failures: dict[Path, LmicError] = {}
        key_paths = find_keys(paths)
        # If only one key is named, a failure to open it fails the command.
        self._is_single_key = len(key_paths) == 1 and not any(map(is_directory, paths))
        for path in key_paths:
            self._key_ids[path] = self._call_recording_failure(
                path, partial(KeyId.from_plaintext_header, path)
            )

    def iter_bundle_keys(self, bundle_paths: Iterable[Path]) -> Iterator[tuple[Path, KeyProvider]]:
        """Yield each bundle's path and key getter, grouped by key.

        Bundles of one key share a getter, which is valid until `before_key_release` returns.
        """
        pending_bundles: dict[Path, KeyId] = {}
        device_by_id: dict[KeyId, str] = {}
        for path in bundle_paths:
            try:
                with BundleReader(path) as bundle:
                    pending_bundles[path] = KeyId.from_bundle_header(bundle.header)
                    device_by_id[pending_bundles[path]] = compute_fingerprint(bundle.header.signer)
            except LmicError as error:
                yield path, partial(_raise_error, error)

        untried_paths = [path for path in self._key_ids if path not in self._failures]
        while key_path := self._select_next_key(untried_paths, pending_bundles.values()):
            untried_paths.remove(key_path)
            if key := self._call_recording_failure(key_path, partial(self._open_key, key_path)):
                key_id, open_keys = self._key_ids[key_path], [key]
                get_key = partial(open_keys.__getitem__, 0)
                for path in [
                    bundle_path
                    for bundle_path, required_id in pending_bundles.items()
                    if key_id and key_id.can_open_bundle(required_id)
                ]:
                    del pending_bundles[path]
                    yield path, get_key
                self.before_key_release()
                del key, open_keys[0]
            if pending_bundles:
                gc.collect()  # Reference cycles keep a used key in memory.
        for path, required_id in pending_bundles.items():
            missing_key_error = self._make_missing_key_error(
                path, required_id, device_by_id[required_id]
            )
            yield path, partial(_raise_error, missing_key_error)

    def _select_next_key(
        self, untried_paths: list[Path], pending_bundles: Iterable[KeyId]
    ) -> Path | None:
        """Return the next key to open, preferring an owner's key to a grant.

        A version 1 key has no plaintext ID, so it is tried last.
        """
        path_by_id = {
            key_id: path for path in reversed(untried_paths) if (key_id := self._key_ids[path])
        }
        required_id = None
        for required_id in pending_bundles:
            if path := path_by_id.get(KeyId(required_id.fingerprint)) or path_by_id.get(
                required_id
            ):
                return path
        return next(
            (path for path in untried_paths if required_id and not self._key_ids[path]), None
        )

    def _open_key(self, path: Path) -> "DeviceKey":
        key = self._open_key_file(path, self._is_single_key)
        self._key_ids[path] = KeyId.from_key(key)
        return key

    def _call_recording_failure[T](self, path: Path, action: Callable[[], T]) -> T | None:
        try:
            return action()
        except LmicError as error:
            if self._is_single_key:
                raise
            self._failures[path] = strip_traceback(error)
            return None

    def _make_missing_key_error(
        self, path: Path, required_id: KeyId, device: str
    ) -> MissingKeyError:
        searched_paths = ", ".join(map(str, self._search_paths))
        reason = f"that key is not in {searched_paths}"
        hint = "add the key from the calibration that was in force when it was recorded"
        matching_keys = [
            (key_path, key_id)
            for key_path, key_id in self._key_ids.items()
            if key_id and key_id.fingerprint == required_id.fingerprint
        ]
        unidentified_errors = [
            error for key, error in self._failures.items() if not self._key_ids[key]
        ]
        if open_errors := [
            self._failures[key]
            for key, key_id in matching_keys
            if key_id.can_open_bundle(required_id)
        ]:
            reason, hint = f"that key did not open: {open_errors[0]}", open_errors[0].hint
        elif unidentified_errors:
            reason = "that key is not among those that opened: "
            reason += "; ".join(map(str, unidentified_errors[:_MAX_LISTED_FAILURES]))
            if len(unidentified_errors) > _MAX_LISTED_FAILURES:
                reason += f"; and {len(unidentified_errors) - _MAX_LISTED_FAILURES} more"
            hint = f"{hint}; if it is one of those, {unidentified_errors[0].hint}"
        elif matching_keys:
            reason = f"{matching_keys[0][0]} is a grant for another bundle"
            hint = "ask the key's owner for a grant of this one"
        elif self._is_single_key and (only_key_id := next(iter(self._key_ids.values()))):
            key_type = "a grant of key" if only_key_id.bundle_id else "key"
            reason = f"{searched_paths} is {key_type} {only_key_id.fingerprint}"
            hint = hint.replace("add", "use", 1)
        reason = f"key {required_id.fingerprint} and signed by device {device}, but {reason}"
        error = MissingKeyError(f"{path} is for {reason}", hint=hint)
        error.reason = reason
        return error


def strip_traceback(error: LmicError) -> LmicError:
    """Return `error` without its traceback, whose frames would keep a key in memory."""
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def _raise_error(error: LmicError) -> NoReturn:
    raise error
