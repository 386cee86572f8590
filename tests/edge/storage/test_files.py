import errno
import os
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest

from edge.storage.files import (
    open_regular_file,
    require_new_path,
    require_writable_path,
    write_atomically,
)
from models_onnx.errors import LmicError
from tests.support import containers

V1 = Path(__file__).parents[2] / "golden" / "v1"


def make_failing_call(code):
    def raise_os_error(*_, **__):
        raise OSError(code, os.strerror(code))

    return raise_os_error


@pytest.fixture(params=["Linux", "macOS", "FAT"])
def path(request, tmp_path, monkeypatch):
    if request.param != "Linux":
        # As on a kernel that does not know the flag: opening a directory to write then fails.
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)
        monkeypatch.setattr(tempfile, "_O_TMPFILE_WORKS", False)
    if request.param == "FAT":
        monkeypatch.setattr(os, "link", make_failing_call(errno.EPERM))
    return tmp_path / "key.npz"


def read_directory(directory):
    return {entry.name: entry.read_bytes() for entry in directory.iterdir()}


def test_atomic_write_is_private_and_synced(path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), path.exists())))
    with write_atomically(path) as file:
        file.write(b"secret")
    assert read_directory(path.parent) == {"key.npz": b"secret"}
    assert path.stat().st_mode & 0o777 == 0o600
    *_, (data, visible_first), (directory, visible_last) = synced
    assert (data.st_size, visible_first) == (6, False)
    assert (directory.st_ino, visible_last) == (path.parent.stat().st_ino, True)


def test_concurrently_created_file_is_kept(path):
    with pytest.raises(LmicError, match="already exists"), write_atomically(path) as file:
        file.write(b"mine")
        path.write_bytes(b"theirs")
    assert read_directory(path.parent) == {"key.npz": b"theirs"}


def test_interrupt_preserves_old_file(path):
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), write_atomically(path, overwrite=True) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert read_directory(path.parent) == {"key.npz": b"old"}


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_enospc_is_reported_and_leaves_no_file(tmp_path, monkeypatch, step):
    monkeypatch.setattr(os, "link", make_failing_call(errno.EPERM))
    monkeypatch.setattr(os, step, make_failing_call(errno.ENOSPC))
    with (
        pytest.raises(LmicError, match="No space") as error_info,
        write_atomically(tmp_path / "a") as file,
    ):
        file.write(b"new")
    assert "free some space" in error_info.value.hint
    assert read_directory(tmp_path) == {}


def test_overwrite_follows_symlink(path):
    path.write_bytes(b"old")
    link = path.with_name("link")
    link.symlink_to(path)
    with write_atomically(link, overwrite=True) as file:
        file.write(b"new")
    assert link.is_symlink() and path.read_bytes() == b"new"


def test_fifo_is_rejected(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(LmicError, match="pipe or device"), write_atomically(pipe, overwrite=True):
        pass
    with pytest.raises(LmicError, match="pipe or device"):
        open_regular_file(pipe)


def test_require_new_path_reports_cause(tmp_path, monkeypatch):
    require_new_path(tmp_path / "free")
    (tmp_path / "dangling").symlink_to("nowhere")
    for name, cause in {"dangling": "already exists", "a/b": "does not exist"}.items():
        with pytest.raises(LmicError, match=cause):
            require_new_path(tmp_path / name)
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write whatever the mode.
    with pytest.raises(LmicError, match="not writable"):
        require_new_path(tmp_path / "free")


@pytest.mark.parametrize("overwrite", [False, True])
def test_file_is_unnamed_until_complete(path, overwrite):
    with write_atomically(path, overwrite) as file:
        file.write(b"speech" * 100_000)
        file.flush()
        assert read_directory(path.parent) == {}
        file.seek(0)
        file.write(b"header")
    assert read_directory(path.parent) == {"key.npz": b"header" + b"speech" * 99_999}


def iter_protected_files(directory):
    """Yield the type and the bytes of protected files, intact or with one end damaged."""
    random_bytes = random.Random(0).randbytes
    keys = (V1 / "key.npz").read_bytes(), containers.encrypt_test_key({"a": np.zeros(999)})
    bundles = (
        (V1 / "exact.lmic").read_bytes(),
        containers.write_sample_bundle(directory / "new", [bytes(999)]).data,
    )
    for file_type, files in ("key", keys), ("bundle", bundles):
        for data in files:
            for damaged in (
                data,
                random_bytes(4096) + data[4096:],
                data[:-4096] + random_bytes(4096),
                data[:700],
            ):
                yield file_type, damaged
    yield "state key", b"lmic-state-key-1 " + b"0" * 64 + b"\n"
    yield "signing key", (V1 / "device" / "signing.key").read_bytes()
    yield "enrolment", (V1 / "device" / "enrolment.json").read_bytes()


def test_protected_file_is_detected_by_contents(tmp_path):
    path, link = tmp_path / "a.wav", tmp_path / "link.wav"
    link.symlink_to(path)
    for file_type, data in iter_protected_files(tmp_path):
        path.write_bytes(data)
        other = "bundle" if file_type == "key" else "key"
        for name, replaces in (path, None), (link, None), (path, other):
            with pytest.raises(LmicError, match=f"will not replace the {file_type}"):
                require_writable_path(name, True, replaces)
        with pytest.raises(LmicError, match="will not replace"), write_atomically(path, True):
            pass
        assert path.read_bytes() == data
        with write_atomically(link, True, replaces=file_type) as file:
            file.write(b"new")
        assert path.read_bytes() == b"new"


@pytest.mark.parametrize("name", ["signing.key", "SIGNING.KEY", "enrolment.json", "a.lmic"])
def test_protected_file_is_detected_by_name(tmp_path, name):
    (tmp_path / name).write_bytes(bytes(50))
    (tmp_path / "link").symlink_to(name)
    with pytest.raises(LmicError, match="will not replace"):
        require_writable_path(tmp_path / "link", overwrite=True)


def test_unprotected_file_is_replaced(path):
    for old in (
        b"",
        b"x" * 32,
        containers.build_zip({"header.npy": b""}),
        (V1 / "exact.flac").read_bytes(),
    ):
        path.write_bytes(old)
        with write_atomically(path, overwrite=True) as file:
            file.write(b"new")
        assert read_directory(path.parent) == {"key.npz": b"new"}


def test_concurrently_created_key_is_kept(path):
    with pytest.raises(LmicError, match="will not replace"), write_atomically(path, overwrite=True):
        path.write_bytes(key := (V1 / "key.npz").read_bytes())
    assert read_directory(path.parent) == {"key.npz": key}
