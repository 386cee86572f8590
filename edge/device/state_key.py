"""The state key, which encrypts the device's secrets and is never stored beside them.

It is derived from a stored random salt and an HMAC. The HMAC's key is in the board's OTP memory,
or in a key file on another volume. docs/format-state.md specifies the derivation.
"""

import hmac
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from edge.config import CONFIG_FILE_NAME
from edge.device.board import BlankOtpKeyError, compute_board_hmac
from edge.device.disks import is_on_same_disk
from edge.errors import InputError, LmicError
from edge.storage.files import read_small_file, translate_os_errors, write_atomically

BOARD_SOURCE, NO_SOURCE = "board", "none"
SALT_BYTES = 32
_KEY_BYTES = 32
_DERIVATION_LABEL = b"lmic/3 state key"
_KEY_FILE_PREFIX = b"lmic-state-key-1 "
_MAX_KEY_FILE_BYTES = 256
_CHOICES_HINT = (
    f'set state_key under [device] in {CONFIG_FILE_NAME} to "board" (a key in the Raspberry '
    'Pi\'s OTP memory), to the absolute path of a key file on another volume, or to "none" (a '
    "copy of the SD card can then forge recordings)"
)


class StateKeyError(LmicError):
    """The state key is unavailable, or is not the one that encrypted the state."""


class BoardNotProvisionedError(StateKeyError):
    """A new state key needs the board's OTP key, which is blank."""


@dataclass(frozen=True)
class StateKey:
    # "board", or the path of the key file.
    source: str
    salt: bytes
    secret: bytes = field(repr=False)


def classify_source(source: str) -> str:
    """Return "board", "none" or "file": what a key records, without the key file's path."""
    return source if source in (BOARD_SOURCE, NO_SOURCE) else "file"


def resolve_source(setting: str, is_simulated: bool) -> str:
    """Validate the `device.state_key` setting, and apply its default if it is empty."""
    source = setting or (NO_SOURCE if is_simulated else BOARD_SOURCE)
    if classify_source(source) == "file" and not Path(source).is_absolute():
        raise InputError(f"device.state_key cannot be {setting!r}", hint=_CHOICES_HINT)
    return source


def create_state_key(source: str, state_directory: Path) -> StateKey | None:
    """Return a state key with a new salt, or None if `source` is "none".

    A key file is created if it is absent. The board's OTP memory is never written.
    """
    if source == NO_SOURCE:
        return None
    try:
        if source != BOARD_SOURCE:
            _prepare_key_file(Path(source), state_directory)
        return _derive_state_key(source, os.urandom(SALT_BYTES))
    except LmicError as error:
        is_blank = isinstance(error, BlankOtpKeyError)
        raise (BoardNotProvisionedError if is_blank else StateKeyError)(
            f"there is no state key to encrypt the device state with: {error}",
            hint=f"{error.hint}; or {_CHOICES_HINT}",
        ) from error


def load_state_key(source: str, salt: bytes) -> StateKey:
    """Derive the state key of existing state. Raise `StateKeyError` if its source is missing."""
    try:
        return _derive_state_key(source, salt)
    except LmicError as error:
        hint = error.hint
        if source != BOARD_SOURCE or isinstance(error, BlankOtpKeyError):
            hint = format_recovery_hint(source)
        raise StateKeyError(f"the state key is unavailable: {error}", hint=hint) from error


def format_recovery_hint(source: str) -> str:
    restore = (
        "put the card back into the board that was calibrated"
        if source == BOARD_SOURCE
        else f"mount the volume with {source}, readable by the recorder's user"
    )
    return f"{restore}, or run `lmic-edge calibrate-psf`; stored recordings play either way"


def _derive_state_key(source: str, salt: bytes) -> StateKey:
    message = _DERIVATION_LABEL + salt
    if source == BOARD_SOURCE:
        digest = compute_board_hmac(message)
    else:
        digest = hmac.digest(_read_key_file(Path(source)), message, "sha256")
    return StateKey(
        source, salt, HKDF(SHA256(), _KEY_BYTES, salt, _DERIVATION_LABEL).derive(digest)
    )


def _read_key_file(path: Path) -> bytes:
    contents = read_small_file(path, _MAX_KEY_FILE_BYTES)
    if match := re.fullmatch(_KEY_FILE_PREFIX + rb"([0-9a-f]{64})\s*", contents):
        return bytes.fromhex(match[1].decode())
    raise InputError(
        f"{path} is damaged, or is not a state key file",
        hint="restore it, or name a file that does not exist yet",
    )


def _prepare_key_file(path: Path, state_directory: Path) -> None:
    """Check that `path` is not on the state's disk, and create a random key there if absent."""
    with translate_os_errors("use the key file", path):
        exists = path.exists()
        # The mount point of an unmounted volume is a directory on the card, so it fails too.
        if is_on_same_disk(path if exists else path.parent, state_directory):
            raise InputError(
                f"{path} is on the same disk as {state_directory}",
                hint="mount another volume there, such as a USB stick",
            )
    if not exists:
        with write_atomically(path) as file:
            file.write(_KEY_FILE_PREFIX + os.urandom(_KEY_BYTES).hex().encode() + b"\n")
            # The service runs as another user than calibration. That is safe, because other users
            # cannot read the encrypted state. FAT has no modes, and can refuse the call.
            with suppress(PermissionError):
                os.fchmod(file.fileno(), 0o644)
