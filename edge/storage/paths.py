"""Resolves paths: the default state directory, bundles and keys in directories, and new keys."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date
from pathlib import Path

from edge.errors import InputError
from edge.storage.files import require_new_path, sync_directory, translate_os_errors
from edge.storage.protected_files import detect_protected_file_type


def get_default_state_directory() -> Path:
    import platformdirs

    return Path(
        os.environ.get("LMIC_HOME") or platformdirs.user_data_path("lmic-edge")
    ).expanduser()


# Directories that operating systems create on removable media. Hidden names are skipped too.
_SYSTEM_DIRECTORY_NAMES = ("lost+found", "$RECYCLE.BIN", "System Volume Information")


def is_directory(path: Path) -> bool:
    # Path.is_dir raises for an overlong or inaccessible name. Opening it gives a better message.
    return os.path.isdir(path)  # noqa: PTH112


def find_bundles(paths: Iterable[Path]) -> dict[Path, Path]:
    """Map each distinct bundle in `paths` to its path relative to the directory argument."""
    by_real_path: dict[str, tuple[Path, Path]] = {}
    for path in paths:
        named_bundles = [(path, Path(path.name))]
        if is_directory(path):
            named_bundles = [
                (file_path, file_path.relative_to(path))
                for file_path in _walk_files(path)
                if file_path.suffix.lower() == ".lmic"
            ]
            if not named_bundles:
                raise InputError(
                    f"there are no bundles in {path}",
                    hint="name a directory that holds .lmic files",
                )
        for bundle, name in named_bundles:
            by_real_path.setdefault(os.path.realpath(bundle), (bundle, name))
    return dict(by_real_path.values())


def find_keys(paths: Iterable[Path]) -> list[Path]:
    """Return the files in `paths`, and the key files found in its directories."""
    by_real_path: dict[str, Path] = {}
    for path in paths:
        key_paths = (
            list(filter(_is_key_candidate, _walk_files(path))) if is_directory(path) else [path]
        )
        if not key_paths:
            raise InputError(
                f"there are no keys in {path}",
                hint="name a key from calibrate-psf, or its directory",
            )
        for key_path in key_paths:
            with translate_os_errors("read", key_path):
                key_path.stat()
            by_real_path.setdefault(os.path.realpath(key_path), key_path)
    return list(by_real_path.values())


def _is_key_candidate(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file() and detect_protected_file_type(path) == "key"
    return path.suffix == ".npz"  # Opening the file will report the cause.


def _walk_files(directory: Path) -> Iterator[Path]:
    with translate_os_errors("read", directory), os.scandir(directory) as entries:
        names = sorted((entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries)
    for name, is_subdirectory in names:
        if not name.startswith(".") and name not in _SYSTEM_DIRECTORY_NAMES:
            yield from _walk_files(directory / name) if is_subdirectory else [directory / name]


def is_directory_argument(out: str | os.PathLike[str]) -> bool:
    """Return whether `out` is an existing directory or ends in a path separator."""
    return os.fspath(out).endswith(("/", os.sep)) or os.path.isdir(out)  # noqa: PTH112


def create_private_directory(directory: Path) -> None:
    with translate_os_errors("create", directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)


class KeyOutputPath:
    """The output path of a new key.

    In a directory the key has a temporary name until its fingerprint is known, so that the keys of
    different calibrations never share a name.
    """

    def __init__(self, out: str | os.PathLike[str]) -> None:
        self.path, self._is_in_directory = Path(out), is_directory_argument(out)
        if self._is_in_directory:
            create_private_directory(self.path)
            self.path /= _format_key_file_name(f"new-{secrets.token_hex(4)}")
        require_new_path(self.path)

    def rename_to_fingerprint(self, fingerprint: str) -> Path:
        """Return the key's final path. A failed rename is ignored: the device needs this key."""
        if self._is_in_directory:
            with suppress(OSError):
                self.path = self.path.rename(
                    self.path.with_name(_format_key_file_name(fingerprint))
                )
                sync_directory(self.path.parent)
        return self.path


def _format_key_file_name(suffix: str) -> str:
    return f"key-{date.today()}-{suffix}.npz"
