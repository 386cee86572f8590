"""The `key` commands: `info`, `passwd`, `grant` and `signer`."""

import os
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path

import click

from edge.bundle.crypto import compute_fingerprint, format_signer
from edge.bundle.reader import BundleReader
from edge.cli.batch import (
    BatchItemResult,
    BundleBatch,
    OutputPaths,
    bundles_argument,
    report_outputs,
)
from edge.cli.common import (
    PATH_STRING,
    PATH_TYPE,
    force_option,
    format_table,
    home_option,
    json_option,
    make_keyring_option,
    passphrase_option,
    print_result,
    print_stderr,
)
from edge.cli.passphrases import (
    PassphraseCache,
    decrypt_key,
    has_noninteractive_passphrase,
    open_key,
    prompt_optional_passphrase,
    read_passphrase,
)
from edge.errors import InputError, LmicError
from edge.keys.key_id import KeyId
from edge.keys.keyring import KeyProvider
from edge.keys.passphrase import is_same_passphrase
from edge.storage.files import lock_directory, require_writable_path, write_atomically
from edge.storage.paths import find_keys

_key_argument = click.argument("key_path", metavar="KEY", type=PATH_TYPE, default="key.npz")
_new_passphrase_option = click.option(
    "--new-passphrase-file", type=PATH_TYPE, help="In place of LMIC_NEW_PASSPHRASE or a prompt."
)


@click.group()
def key() -> None:
    """Describe a key, change its passphrase, make a grant, or export the public key."""


@key.command()
@_key_argument
@passphrase_option
@json_option
def info(key_path: Path, passphrase_file: Path | None, as_json: bool) -> None:
    """Describe a key and its link. Without the passphrase, show only its fingerprint."""
    from edge.keys.metadata import describe_key

    if has_noninteractive_passphrase(passphrase_file) or not (
        key_id := KeyId.from_plaintext_header(key_path)
    ):
        metadata = describe_key(open_key(key_path, passphrase_file))
    elif passphrase := prompt_optional_passphrase(
        f"This is key {key_id.fingerprint}. Passphrase for the rest"
    ):
        metadata = describe_key(decrypt_key(key_path, passphrase))
    else:
        metadata = key_id.to_dict()
    print_result(as_json, metadata, format_table(metadata))


@key.command()
@_key_argument
@passphrase_option
@_new_passphrase_option
@click.option("-o", "--out", type=PATH_TYPE, help="Write a clean copy, and leave KEY as it is.")
@json_option
def passwd(
    key_path: Path,
    passphrase_file: Path | None,
    new_passphrase_file: Path | None,
    out: Path | None,
    as_json: bool,
) -> None:
    """Encrypt a key under a new passphrase. Older copies still open with the old one."""
    from edge.keys.device_key import DeviceKey
    from edge.keys.keyfile import encrypt_key_file, read_first_sector

    target, is_in_place = out or key_path, out is None
    require_writable_path(target, is_in_place, replaces="key")
    original_sector = read_first_sector(key_path)
    old_passphrase = read_passphrase(passphrase_file)
    opened_key = decrypt_key(key_path, old_passphrase)
    new_passphrase = read_passphrase(
        new_passphrase_file, is_new=True, environment_variable="LMIC_NEW_PASSPHRASE"
    )
    key_id = (
        KeyId.from_key(DeviceKey.from_key(opened_key)) if DeviceKey.is_type_of(opened_key) else None
    )
    encrypted = encrypt_key_file(opened_key.arrays, new_passphrase, str(key_id or ""))
    with lock_directory(Path(os.path.realpath(target)).parent) if is_in_place else nullcontext():
        if is_in_place and read_first_sector(key_path) != original_sector:
            raise InputError(
                f"another command changed {key_path}, so this new passphrase was not set",
                hint="run `lmic-edge key passwd` again, with the passphrase that the key has now",
            )
        with write_atomically(target, is_in_place, replaces="key") as file:
            file.write(encrypted)
    if (
        not is_in_place
        and key_id
        and not key_id.bundle_id
        and is_same_passphrase(old_passphrase, new_passphrase)
    ):
        print_stderr(
            f"warning: {target} is the whole key under the same passphrase; share with `key grant`"
        )
    print_result(as_json, {"out": str(target)}, f"Sealed {target} under the new passphrase.")


@key.command()
@bundles_argument
@make_keyring_option(required=True)
@click.option(
    "-o", "--out", type=PATH_STRING, required=True, help="The grant, or a directory for several."
)
@passphrase_option
@_new_passphrase_option
@json_option
def grant(
    paths: tuple[Path, ...],
    key_paths: tuple[Path, ...],
    out: str,
    passphrase_file: Path | None,
    new_passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Make a key, under a new passphrase, that verifies and plays one bundle and no other.

    It reveals the calibration's PSF, and cannot be taken back.
    """
    from edge.keys.keyfile import is_passphrase_of
    from edge.playback.decrypted_bundle import DecryptedBundle
    from edge.playback.grant import create_grant_file

    batch = BundleBatch(paths, key_paths, passphrase_file)
    outputs = OutputPaths(batch, out, ".grant.npz")
    if not outputs.is_directory:
        require_writable_path(outputs.path, overwrite=False)

    @cache
    def read_new_passphrase() -> str:
        return read_passphrase(
            new_passphrase_file, is_new=True, environment_variable="LMIC_NEW_PASSPHRASE"
        )

    @cache
    def opens_other_key(passphrase: str) -> bool:
        # Keys are opened one at a time, and the first grant is written before the second opens.
        return any(
            is_passphrase_of(path, passphrase)
            for path in find_keys(key_paths)
            if path not in batch.passphrases.opened_paths and not _is_grant(path)
        )

    def write_grant(result: BatchItemResult, get_key: KeyProvider) -> None:
        with BundleReader(result.path) as bundle:
            decrypted_bundle = DecryptedBundle(bundle, get_key(), partial=True)
            new_passphrase = read_new_passphrase()
            known_passphrases = batch.passphrases.known_passphrases
            if any(
                is_same_passphrase(new_passphrase, known_passphrase)
                for known_passphrase in known_passphrases
            ) or opens_other_key(new_passphrase):
                raise InputError(
                    "the new passphrase is your own key's passphrase, which a grant would reveal",
                    hint="choose a different one for the grant's holder",
                )
            target = outputs.prepare_path(result.path)
            with write_atomically(target) as file:
                file.write(create_grant_file(decrypted_bundle, get_key(), new_passphrase))
        if not decrypted_bundle.is_intact:
            print_stderr(
                f"warning: {decrypted_bundle.report.message}; "
                "the grant's holder will need --partial"
            )
        result.metadata = {"bundle": str(result.path), "out": str(target)}
        result.metadata |= KeyId.from_bundle_header(decrypted_bundle.header).to_dict()
        result.summary = (
            f"Wrote {target}, which opens only {result.path}. Send both, and the new "
            "passphrase through another channel."
        )

    batch.process_items("Granting", write_grant, is_concurrent=False)
    report_outputs(as_json, batch.results, outputs.is_directory)


def _is_grant(path: Path) -> bool:
    with suppress(LmicError):
        key_id = KeyId.from_plaintext_header(path)
        return bool(key_id and key_id.bundle_id)
    return False


@key.command()
@make_keyring_option(required=False)
@click.option("-o", "--out", type=PATH_TYPE, help="Write it to a file, such as device.pub.")
@force_option
@home_option
@passphrase_option
@json_option
def signer(
    key_paths: tuple[Path, ...],
    out: Path | None,
    force: bool,
    home: Path,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Export the public key of this device, or of a key's device, for `verify --signer`."""
    if out is not None:
        require_writable_path(out, force)
    public_key = (
        read_key_signer(key_paths, passphrase_file) if key_paths else _read_own_signer(home)
    )
    text = format_signer(public_key)
    if out is not None:
        with write_atomically(out, force) as file:
            file.write(text.encode())
    metadata = {"signer": text.strip(), "device": compute_fingerprint(public_key)}
    print_result(
        as_json, metadata, text.strip() if out is None else f"Wrote the public key to {out}."
    )


def _read_own_signer(state_directory: Path) -> bytes:
    """Return the device's public key, even a mismatched one: `play --signer` needs it."""
    from edge.device.state import StateDirectory

    public_key, warning = StateDirectory(state_directory).read_signer()
    if warning:
        print_stderr(f"warning: {warning}")
    return public_key


def read_key_signer(key_paths: tuple[Path, ...], passphrase_file: Path | None) -> bytes:
    """Return the signer that all keys in `key_paths` share. Skip those that do not open."""
    paths, passphrases = find_keys(key_paths), PassphraseCache(passphrase_file)
    path_by_signer: dict[bytes, Path] = {}
    errors: list[LmicError] = []
    for path in paths:
        try:
            path_by_signer.setdefault(passphrases.open_key(path, len(paths) == 1).signer, path)
        except LmicError as error:
            errors.append(error)
    for skipped_error in errors if path_by_signer else errors[1:]:
        print_stderr(f"warning: skipped a key: {skipped_error}")
    if not path_by_signer:
        raise errors[0]
    if len(path_by_signer) > 1:
        devices = (
            f"{compute_fingerprint(signer)} ({path})" for signer, path in path_by_signer.items()
        )
        raise InputError(
            f"the keys belong to different devices: {', '.join(devices)}",
            hint="name one key with --psf",
        )
    return next(iter(path_by_signer))
