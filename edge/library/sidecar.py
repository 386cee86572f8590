"""Reads and updates the encrypted file that holds one bundle's title, notes and transcript."""

import os
import secrets
import struct
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from edge.bundle.crypto import FileKeys, RecipientKey
from edge.bundle.reader import BundleReader
from edge.errors import DamagedError, InputError, WrongKeyError
from edge.keys.grant import Grant
from edge.library.contents import SidecarContents, Transcript
from edge.storage.files import (
    lock_directory,
    open_regular_file,
    require_writable_path,
    translate_os_errors,
    write_atomically,
)
from edge.storage.protected_files import SIDECAR_MAGIC, SIDECAR_SUFFIX

if TYPE_CHECKING:
    from edge.keys.device_key import DeviceKey

VERSION = 1
# The plaintext is padded to a power of two in this range.
MIN_PLAINTEXT_BYTES = 1 << 16
MAX_PLAINTEXT_BYTES = 1 << 25

_SALT_SIZE = 32
_TAG_SIZE = 16
# The magic, version, bundle ID and salt.
_HEADER_STRUCT = struct.Struct(f">8sB16s{_SALT_SIZE}s")
_OVERHEAD_BYTES = _HEADER_STRUCT.size + _TAG_SIZE


class EditConflictError(InputError):
    """Another writer changed a field after the caller had read it."""


def require_owner_key(key: "DeviceKey") -> None:
    """Raise `WrongKeyError` if `key` is a grant."""
    if Grant.from_key(key):
        raise WrongKeyError(
            f"{key.name} is a grant, which opens no title, notes or transcript",
            hint="use the owner's key",
        )


class Sidecar:
    """The sidecar of one bundle, which may not exist yet.

    Its name is the bundle ID, so renaming the bundle does not detach it. `owner_secret` is the
    private decryption key of the bundle's recipient.
    """

    def __init__(self, bundle_path: Path, bundle_id: bytes, owner_secret: bytes) -> None:
        self._bundle_path, self._bundle_id, self._secret = bundle_path, bundle_id, owner_secret
        target = os.path.realpath(bundle_path) if os.path.islink(bundle_path) else bundle_path  # noqa: PTH114
        self.path = Path(target).with_name(bundle_id.hex() + SIDECAR_SUFFIX)

    @classmethod
    def from_bundle(cls, bundle_path: Path, key: "DeviceKey") -> Self:
        """Read the bundle's header. Raise `WrongKeyError` unless `key` is its owner's key."""
        require_owner_key(key)
        with BundleReader(bundle_path) as bundle:
            bundle.unwrap_file_key(RecipientKey.from_bytes(key.recipient))
            return cls(bundle_path, bundle.header.bundle_id, key.recipient)

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def read_contents(self) -> SidecarContents:
        """Return the stored contents, which are empty if there is no file."""
        if not self.exists():
            return SidecarContents()
        with open_regular_file(self.path) as file, translate_os_errors("read", self.path):
            size = os.fstat(file.fileno()).st_size
            if size > MAX_PLAINTEXT_BYTES + _OVERHEAD_BYTES:
                raise self._make_damage_error(f"its size of {size:,} bytes exceeds the limit")
            return self._decrypt_contents(file.read())

    def update_contents(
        self,
        title: str | None = None,
        notes: str | None = None,
        transcript: Transcript | None = None,
        expected: SidecarContents | None = None,
    ) -> SidecarContents:
        """Atomically replace the fields that are not None, and return the new contents.

        With `expected`, raise `EditConflictError` if the stored value of a replaced field equals
        neither its value in `expected` nor its new value. An unreadable sidecar is never replaced.
        """
        with lock_directory(self.path.parent):
            stored = self.read_contents()
            for name, value in ("title", title), ("notes", notes):
                if (
                    expected
                    and value is not None
                    and getattr(stored, name) not in (value, getattr(expected, name))
                ):
                    raise EditConflictError(
                        f"another program or window changed the {name} of {self._bundle_path}",
                        hint="copy your text, reload the recording, and apply your change again",
                    )
            contents = replace(
                stored,
                title=stored.title if title is None else title,
                notes=stored.notes if notes is None else notes,
                transcript=transcript or stored.transcript,
            )
            contents.check_limits()
            ciphertext = self._encrypt_contents(contents)
            with write_atomically(self.path, overwrite=True, replaces="sidecar") as file:
                file.write(ciphertext)
        return contents

    def require_writable(self) -> None:
        """Raise `LmicError` if the sidecar cannot be written. Call this before long work."""
        require_writable_path(self.path, overwrite=True, replaces="sidecar")

    def move_damaged_file(self) -> Path | None:
        """Rename the sidecar if it is damaged, and return its new path."""
        with lock_directory(self.path.parent):
            try:
                self.read_contents()
            except DamagedError:
                name = f"{self.path.name}.{secrets.token_hex(4)}.damaged"
                with translate_os_errors("rename", self.path):
                    return self.path.rename(self.path.with_name(name))
        return None

    def _encrypt_contents(self, contents: SidecarContents) -> bytes:
        plaintext = contents.to_bytes()
        if len(plaintext) > MAX_PLAINTEXT_BYTES:
            raise InputError(
                f"the transcript and notes of {self._bundle_path} need {len(plaintext):,} bytes, "
                f"and the limit is {MAX_PLAINTEXT_BYTES:,}",
                hint="split the audio into shorter recordings",
            )
        padded_size = max(1 << (len(plaintext) - 1).bit_length(), MIN_PLAINTEXT_BYTES)
        # A new salt gives each write its own key, so the nonce can be constant.
        salt = secrets.token_bytes(_SALT_SIZE)
        header = _HEADER_STRUCT.pack(SIDECAR_MAGIC, VERSION, self._bundle_id, salt)
        keys = FileKeys.from_file_key(self._secret, header)
        return header + keys.encrypt_record(0, True, plaintext.ljust(padded_size, b"\0"))

    def _decrypt_contents(self, data: bytes) -> SidecarContents:
        if len(data) < _HEADER_STRUCT.size or not data.startswith(SIDECAR_MAGIC):
            raise self._make_damage_error("its header is invalid")
        _, version, bundle_id, _ = _HEADER_STRUCT.unpack_from(data)
        if version > VERSION:
            raise InputError(
                f"{self.path} is a sidecar of version {version}, newer than {VERSION}",
                hint="upgrade lmic-edge",
            )
        padded_size = len(data) - _OVERHEAD_BYTES
        if version != VERSION or padded_size < MIN_PLAINTEXT_BYTES or padded_size.bit_count() != 1:
            raise self._make_damage_error(f"version {version} with {len(data):,} bytes is invalid")
        if bundle_id != self._bundle_id:
            raise self._make_damage_error(f"it names another bundle, {bundle_id.hex()}")
        keys = FileKeys.from_file_key(self._secret, data[: _HEADER_STRUCT.size])
        plaintext = keys.decrypt_record(0, True, data[_HEADER_STRUCT.size :])
        if plaintext is None:
            raise self._make_damage_error("its authentication tag is invalid")
        try:
            return SidecarContents.from_bytes(plaintext)
        except UnicodeDecodeError as error:
            raise self._make_damage_error("its text is not valid UTF-8") from error
        except ValueError as error:
            raise self._make_damage_error(str(error)) from error

    def _make_damage_error(self, cause: str) -> DamagedError:
        return DamagedError(
            f"the sidecar {self.path} of {self._bundle_path} is damaged: {cause}",
            hint="the audio is not affected; restore the sidecar from a backup, or move it away "
            "to start a new one",
        )
