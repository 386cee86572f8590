"""The state directory: the device's signing key, its enrollment and its recording counter.

Encrypted state keeps the signing key inside enrolment.json, so one rename replaces all of it.
Plaintext state keeps it in signing.key, and enrolment.json pins the public key.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from cryptography.exceptions import InvalidTag

from edge.bundle.crypto import SigningKey, compute_fingerprint
from edge.bundle.reader import BundleReader
from edge.config import RecordingConfig, load_config
from edge.device import state_format
from edge.device.files import replace_state_file
from edge.device.sequence import SequenceCounter
from edge.device.state_format import Enrollment, EnrollmentHeader, Fields
from edge.device.state_key import (
    NO_SOURCE,
    StateKey,
    StateKeyError,
    format_recovery_hint,
    load_state_key,
)
from edge.errors import DamagedError, InputError, LmicError
from edge.storage.files import (
    lock_directory,
    read_small_file,
    require_writable_path,
    sync_directory,
    translate_os_errors,
    write_atomically,
)

__all__ = ["Enrollment", "StateDirectory"]

_SIGNING_KEY_BYTES = 32
# An erased sector repeats a few byte values. A random key does so with probability below 2^-100.
_MIN_DISTINCT_KEY_BYTES = 8
_RESTORE_SIGNING_KEY_HINT = (
    "restore signing.key from a backup, or run `lmic-edge calibrate-psf`, which replaces it; "
    "keep your old keys, which still play old bundles"
)
# Plaintext state writes these files. A kill during an atomic write can leave a ".part" file.
_PLAINTEXT_FILE_PATTERNS = (
    "signing.key",
    "signing.key.replaced-*",
    "signing.key.*.part",
    "enrolment.json.*.part",
)


class StateDirectory:
    """Reads and writes the device state. Reading a secret can raise `StateKeyError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sequence_counter = SequenceCounter(path)
        self._signing_key_path = path / "signing.key"
        self._enrollment_path = path / "enrolment.json"
        # Once a state key has decrypted the state, its volume may be removed.
        self._state_keys: dict[tuple[str, bytes], StateKey] = {}

    def prepare_calibration(self) -> None:
        """Create the directory, and check that it is writable."""
        with translate_os_errors("create", self.path):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        require_writable_path(self._enrollment_path, overwrite=True, replaces="enrolment")

    def select_signing_key(self, key_source: str) -> SigningKey:
        """Return the signing key for a new enrollment whose state key comes from `key_source`.

        That is the stored key if it is valid and was stored under the same `key_source`.
        Otherwise it is a new key: flash memory retains the old one under its old protection.
        Only `save_enrollment` stores it, so an interrupted calibration changes nothing.
        """
        is_key_stored = key_source != NO_SOURCE or self._signing_key_path.exists()
        if key_source != self._read_key_source() or not is_key_stored:
            return SigningKey.generate()
        try:
            signing_key = self.read_signing_key()
        except (DamagedError, StateKeyError):
            return SigningKey.generate()
        try:
            enrollment = self.load_enrollment()
        except LmicError:
            # A missing or damaged enrollment is no evidence against the signing key.
            return signing_key
        try:
            self.check_signer(enrollment, signing_key.public_key)
        except DamagedError:
            return SigningKey.generate()
        return signing_key

    def read_header(self) -> EnrollmentHeader:
        """Return the part of the enrollment that needs no state key."""
        with self._translate_parse_errors():
            return EnrollmentHeader.from_fields(self._read_fields())

    def load_enrollment(self) -> Enrollment:
        with self._translate_parse_errors():
            fields, state_key = self._read_fields(), None
            if EnrollmentHeader.from_fields(fields).is_encrypted:
                fields, _, state_key = self._decrypt_fields(fields)
            return state_format.decode_enrollment(fields, state_key)

    def load_checked_signing_key(self, enrollment: Enrollment | None = None) -> SigningKey:
        """Return the signing key, checked against `enrollment` (by default the stored one).

        An enrollment without a pinned signer gets one, if the directory is writable.
        """
        enrollment = enrollment or self.load_enrollment()
        signing_key = self.read_signing_key()
        self.check_signer(enrollment, signing_key.public_key)
        if enrollment.signer is None:
            # A read-only or full card must not stop the recording.
            with suppress(LmicError):
                self._pin_signer(enrollment, signing_key.public_key)
        return signing_key

    def read_signing_key(self) -> SigningKey:
        """Return the stored signing key without comparing it with the enrollment."""
        if self._read_key_source() != NO_SOURCE:
            with self._translate_parse_errors():
                return self._decrypt_fields(self._read_fields())[1]
        path = self._signing_key_path
        size = None
        with translate_os_errors("read", path), suppress(FileNotFoundError):
            size = path.stat().st_size
        if size is None:
            # A missing or damaged enrollment is the better explanation: it can hold the key.
            self.read_header()
            problem = "is missing"
        elif size != _SIGNING_KEY_BYTES:
            problem = f"is damaged: it has {size:,} bytes, not {_SIGNING_KEY_BYTES}"
        elif len(set(secret := read_small_file(path, size))) < _MIN_DISTINCT_KEY_BYTES:
            problem = "is damaged: its bytes are not random"
        else:
            return SigningKey.from_bytes(secret)
        raise DamagedError(f"{path} {problem}", hint=_RESTORE_SIGNING_KEY_HINT)

    def read_signer(self) -> tuple[bytes, str | None]:
        """Return the public signing key, and a warning if it is unverified. No state key is needed.

        A key that fails the pin is still returned, because `play --signer` needs it.
        """
        if self._read_key_source() != NO_SOURCE and (signer := self.read_header().signer):
            return signer, None
        signer = self.read_signing_key().public_key
        try:
            self.check_signer(self.load_enrollment(), signer)
        except DamagedError as error:
            return signer, str(error)
        except LmicError as error:
            return signer, f"signing.key is unverified: {error}"
        return signer, None

    def check_signer(self, enrollment: Enrollment, signer: bytes) -> None:
        """Raise `DamagedError` unless bundles of `enrollment` should be signed by `signer`.

        Without a pinned signer, the only evidence is the stored bundles of the same calibration.
        """
        device = compute_fingerprint(signer)
        problem = f"{self._signing_key_path} is damaged or replaced: it is device {device}"
        hint = (
            f"{_RESTORE_SIGNING_KEY_HINT}; `lmic-edge play --signer {device}` "
            "recovers any bundle that the present signing.key signed"
        )
        if enrollment.signer is None:
            for path, bundle_signer in self._iter_bundle_signers(enrollment):
                if bundle_signer != signer:
                    raise DamagedError(
                        f"{problem}, but device {compute_fingerprint(bundle_signer)} signed {path} "
                        "under the same calibration",
                        hint=f"{hint}; if `key info` shows device {device} for your key, move that "
                        "bundle away instead",
                    )
        elif enrollment.signer != signer:
            pinned_device = compute_fingerprint(enrollment.signer)
            raise DamagedError(
                f"{problem}, but the enrollment pins device {pinned_device}", hint=hint
            )

    def save_enrollment(
        self, enrollment: Enrollment, signing_key: SigningKey | None = None
    ) -> None:
        """Store `enrollment`, encrypted if it has a state key, and `signing_key` if it is given.

        Each order of writes ensures that a crash leaves working state working, and never pairs an
        enrollment with a wrong signing key undetected.
        """
        fields = state_format.encode_enrollment(enrollment)
        with lock_directory(self.path):
            if enrollment.state_key:
                signing_key = signing_key or self.read_signing_key()
                self._write_fields(
                    state_format.encrypt_fields(fields, signing_key, enrollment.state_key)
                )
                self._delete_plaintext_files()
            elif signing_key and self._read_key_source() != NO_SOURCE:
                # The encrypted state ignores signing.key until it is replaced.
                self._store_signing_key(signing_key)
                self._write_fields(fields)
            else:
                # A crash between these leaves a pin that an old, damaged signing key fails.
                self._write_fields(fields)
                if signing_key:
                    self._store_signing_key(signing_key)

    def find_plaintext_files(self) -> list[Path]:
        """Return the files other than enrolment.json that can hold a plaintext secret."""
        return sorted(path for glob in _PLAINTEXT_FILE_PATTERNS for path in self.path.glob(glob))

    def _delete_plaintext_files(self) -> None:
        """Delete what plaintext state left. `doctor` reports any file that remains."""
        for path in self.find_plaintext_files():
            with suppress(OSError):
                path.unlink()
                sync_directory(self.path)

    def _read_key_source(self) -> str:
        """Return the source of the stored state's key, or "none" if there is no valid state."""
        with suppress(LmicError):
            return self.read_header().key_source
        return NO_SOURCE

    def _decrypt_fields(self, fields: Fields) -> tuple[Fields, SigningKey, StateKey]:
        header = EnrollmentHeader.from_fields(fields)
        key_id = header.key_source, header.key_salt
        state_key = self._state_keys.get(key_id) or load_state_key(*key_id)
        try:
            plaintext_fields, signing_key = state_format.decrypt_fields(fields, state_key)
        except InvalidTag:
            raise StateKeyError(
                f"the state key from {header.key_source!r} does not decrypt "
                f"{self._enrollment_path}",
                hint=format_recovery_hint(header.key_source),
            ) from None
        self._state_keys[key_id] = state_key
        return plaintext_fields, signing_key, state_key

    def _iter_bundle_signers(self, enrollment: Enrollment) -> Iterator[tuple[Path, bytes]]:
        """Yield the path and signer of each readable bundle that was made for `enrollment`."""
        directories = {RecordingConfig().resolve_directory(self.path)}
        with suppress(LmicError):
            directories.add(load_config(self.path).recording.resolve_directory(self.path))
        recipient = compute_fingerprint(enrollment.recipient_public_key)
        for directory in sorted(directories):
            for path in sorted(directory.glob("*.lmic")):
                with suppress(LmicError), BundleReader(path) as bundle:
                    if bundle.header.recipient_fingerprint == recipient:
                        yield path, bundle.header.signer

    def _pin_signer(self, enrollment: Enrollment, signer: bytes) -> None:
        """Add `signer` to the stored enrollment, unless a calibration has replaced that."""
        with lock_directory(self.path), self._translate_parse_errors():
            fields = self._read_fields()
            if fields.get("recipient_public") == enrollment.recipient_public_key.hex():
                self._write_fields(fields | {"signer": signer.hex(), "signer_assumed": True})

    def _store_signing_key(self, signing_key: SigningKey) -> None:
        path = self._signing_key_path
        with suppress(LmicError):
            if read_small_file(path, _SIGNING_KEY_BYTES) == signing_key.to_bytes():
                return
        # Bundles may have been signed with the old key, so it is kept under another name.
        with translate_os_errors("rename", path), suppress(FileNotFoundError):
            path.rename(path.with_name(f"{path.name}.replaced-{secrets.token_hex(4)}"))
        with write_atomically(path) as file:
            file.write(signing_key.to_bytes())

    def _write_fields(self, fields: Fields) -> None:
        replace_state_file(self._enrollment_path, state_format.encode_document(fields), "enrolment")

    def _read_fields(self) -> Fields:
        path = self._enrollment_path
        with translate_os_errors("read", path):
            try:
                size = path.stat().st_size
            except FileNotFoundError:
                raise InputError(
                    f"no device is enrolled in {self.path}",
                    hint="run `lmic-edge calibrate-psf` first (with `--rig sim` if you have no Pi)",
                ) from None
        if size > state_format.MAX_ENROLLMENT_BYTES:
            raise ValueError(f"{size} bytes exceed the limit")
        return state_format.decode_document(
            read_small_file(path, state_format.MAX_ENROLLMENT_BYTES)
        )

    @contextmanager
    def _translate_parse_errors(self) -> Iterator[None]:
        try:
            yield
        except state_format.NewerVersionError as error:
            raise InputError(
                f"{self._enrollment_path} was written by a newer lmic-edge (version {error})",
                hint="upgrade it",
            ) from None
        except state_format.PARSE_ERRORS as error:
            raise DamagedError(
                f"{self._enrollment_path} is damaged",
                hint="calibrate again; old keys still play old bundles",
            ) from error
