"""Reads passphrases from a file, the environment or a prompt, and opens keys with them."""

import codecs
import getpass
import io
import os
import shlex
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edge.cli.common import escape_control_characters, print_stderr
from edge.errors import InputError, LmicError, WrongKeyError
from edge.keys.passphrase import MIN_PASSPHRASE_LENGTH, generate_passphrase, validate_new_passphrase
from edge.storage.files import read_small_file, translate_os_errors

if TYPE_CHECKING:
    from edge.keys.device_key import DeviceKey
    from edge.keys.key import Key

_MAX_PASSPHRASE_LENGTH = 4096
_MAX_PASSPHRASE_FILE_BYTES = 32 << 10
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_ENCODINGS_BY_BOM = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def read_passphrase(
    passphrase_file: Path | None,
    *,
    is_new: bool = False,
    environment_variable: str = "LMIC_PASSPHRASE",
) -> str:
    """Return a non-empty passphrase. With `is_new`, validate it: call this before long work."""
    if passphrase_file is not None:
        passphrase = _read_passphrase_file(passphrase_file, is_new)
    elif environment_variable in os.environ:
        passphrase = os.environ[environment_variable]
    else:
        passphrase = _prompt_new_passphrase() if is_new else _prompt_passphrase("Passphrase")
    if not passphrase.strip():
        raise InputError(
            "the passphrase is empty",
            hint=f"type one at the prompt, or give it in a file or in {environment_variable}",
        )
    if is_new:
        validate_new_passphrase(passphrase)
    return passphrase


def _prompt_passphrase(prompt: str, default: str | None = None) -> str:
    """Prompt without echo. With no `default`, an empty result means the end of input."""
    try:
        return str(click.prompt(prompt, default, hide_input=True, show_default=False, err=True))
    except click.Abort:
        if sys.stdin.isatty():
            raise
        return ""


def _prompt_new_passphrase() -> str:
    print_stderr(
        f"Choose {MIN_PASSPHRASE_LENGTH} characters or more, or write down and type this one: "
        f"{generate_passphrase()}"
    )
    while passphrase := _prompt_passphrase("New passphrase"):
        try:
            validate_new_passphrase(passphrase)
        except LmicError as error:
            if not sys.stdin.isatty():
                raise
            print_stderr(f"error: {error}")
            continue
        if _prompt_passphrase("Repeat it") == passphrase:
            break
        print_stderr("error: the two passphrases do not match")
    return passphrase


def _read_passphrase_file(path: Path, is_new: bool) -> str:
    data = read_small_file(path, _MAX_PASSPHRASE_FILE_BYTES, allow_stream=True)
    encoding = next(
        (name for marks, name in _ENCODINGS_BY_BOM if data.startswith(marks)), "utf-8-sig"
    )
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding).read().rstrip("\n")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text", hint="save it as UTF-8") from None
    # Release 0.1.0 accepted a passphrase with NULs, so such a file must still open its keys.
    if "\0" in text and (is_new or "\n" in text):
        raise _make_nul_error(str(path))
    if "\n" in text or len(text) > _MAX_PASSPHRASE_LENGTH:
        raise InputError(
            f"{path} holds more than one short line (the limit is {_MAX_PASSPHRASE_LENGTH:,} "
            "characters)",
            hint="leave only the passphrase in it",
        )
    return text


def _make_nul_error(name: str) -> InputError:
    return InputError(
        f"{name} holds NUL characters, as UTF-16 without a byte-order mark does",
        hint="save it as UTF-8",
    )


def open_key(path: Path, passphrase_file: Path | None) -> "Key":
    with translate_os_errors("read", path):
        path.stat()  # Report a missing file before prompting for its passphrase.
    return decrypt_key(path, read_passphrase(passphrase_file))


def decrypt_key(path: Path, passphrase: str) -> "Key":
    """Open the key at `path`, and warn if it had to be repaired. Every command uses this."""
    from edge.keys.key import Key

    try:
        key = Key.from_file(path, passphrase)
    except WrongKeyError:
        if "\0" in passphrase:
            raise _make_nul_error("the passphrase file") from None
        raise
    if key.healed:
        repair_command = shlex.join(["lmic-edge", "key", "passwd", str(path), "--out", "COPY"])
        print_stderr(
            f"warning: {path} is damaged, and was healed in memory; "
            f"`{repair_command}` writes a clean copy"
        )
    return key


def has_noninteractive_passphrase(passphrase_file: Path | None) -> bool:
    return passphrase_file is not None or "LMIC_PASSPHRASE" in os.environ


def prompt_optional_passphrase(prompt: str) -> str:
    with warnings.catch_warnings(action="ignore", category=getpass.GetPassWarning):
        return _prompt_passphrase(
            f"{escape_control_characters(prompt)} (Enter skips it)", default=""
        )


class PassphraseCache:
    """Opens a keyring's keys, and prompts only if no known passphrase opens a key."""

    def __init__(self, passphrase_file: Path | None) -> None:
        self._passphrase_file = passphrase_file
        # Most recently used first.
        self.known_passphrases: list[str] = []
        self.opened_paths: set[Path] = set()
        self.before_prompt: Callable[[], object] = lambda: None

    def open_key(self, path: Path, is_single_key: bool) -> "DeviceKey":
        from edge.keys.device_key import DeviceKey

        key = DeviceKey.from_key(self._try_passphrases(path, is_single_key))
        self.opened_paths.add(path)
        return key

    def _try_passphrases(self, path: Path, is_single_key: bool) -> "Key":
        self.before_prompt()
        if is_single_key or has_noninteractive_passphrase(self._passphrase_file):
            self.known_passphrases = self.known_passphrases or [
                read_passphrase(self._passphrase_file)
            ]
            return decrypt_key(path, self.known_passphrases[0])
        key = None
        for passphrase in self.known_passphrases:
            with suppress(WrongKeyError):
                key = decrypt_key(path, passphrase)
                break
        if key is None:
            if not (passphrase := prompt_optional_passphrase(f"Passphrase for {path}")):
                raise WrongKeyError(
                    f"no passphrase was given for {path}",
                    hint="type its passphrase at the prompt, or give it in LMIC_PASSPHRASE",
                )
            key = decrypt_key(path, passphrase)
        self.known_passphrases = [
            passphrase,
            *(other for other in self.known_passphrases if other != passphrase),
        ]
        return key
