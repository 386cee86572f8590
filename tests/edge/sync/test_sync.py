"""`lmic-edge sync` against a real sshd, and the guards on each side of its protocol."""

import hashlib
import io
import json
import os
import random
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from edge.bundle.crypto import RecipientKey, SigningKey
from edge.bundle.writer import BundleWriter
from edge.errors import InputError
from edge.sync import protocol, transfer
from edge.sync.connection import validate_host
from edge.sync.destination import Destination
from edge.sync.protocol import CHUNK_BYTES, SourceFile
from edge.sync.server import serve_files
from tests.support.sshd import write_script

GOLDEN = Path(__file__).parents[2] / "golden"
BUNDLE, OTHER_BUNDLE, KEY = (
    GOLDEN / "v3" / name for name in ("exact.lmic", "faults.lmic", "key.npz")
)


def create_writer(path):
    recipient_public = RecipientKey.generate().public_key
    return BundleWriter(path, SigningKey(os.urandom(32)), recipient_public, simulated=True)


def write_large_bundle(path, chunk_count):
    with create_writer(path) as writer:
        writer.append_record(os.urandom(chunk_count * CHUNK_BYTES))
    return path.read_bytes()


def move_files_in_process(recorder, monkeypatch):
    monkeypatch.setenv("PATH", recorder.local_search_path)
    destination = Destination(recorder.destination)
    return transfer.Transfer(
        "recorder", destination, True, lambda _: nullcontext(print), print
    ).sync_files()


def read_tree(root):
    paths = filter(Path.is_file, root.rglob("*"))
    return {str(path.relative_to(root)): path.read_bytes() for path in paths}


def flip_byte(path, offset=10_000):
    """Damage `path` as a disk would, keeping its size and modification time."""
    status, data = path.stat(), bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    return bytes(data)


@pytest.mark.slow
def test_new_files_are_copied_once_and_then_removed(recorder, tmp_path):
    usb_directory = tmp_path / "usb stick"
    usb_directory.mkdir()
    (recorder.state / "lmic.toml").write_text(f'[recording]\nfolder = "{usb_directory}"\n')
    (recorder.home / ".bashrc").write_text("printf 'welcome\\nno newline'\n")
    sources = {
        "keys/key.npz": shutil.copy(KEY, recorder.home),
        "keys/old.npz": shutil.copy(GOLDEN / "v2/key.npz", recorder.keys / "old.npz"),
        "recordings/exact.lmic": shutil.copy(BUNDLE, recorder.recordings),
        "recordings/v1.lmic": shutil.copy(GOLDEN / "v1/exact.lmic", usb_directory / "v1.lmic"),
    }
    expected = {name: Path(path).read_bytes() for name, path in sources.items()}
    (recorder.home / "arrays.npz").write_bytes(b"not a key")
    (recorder.state / "signing.key").write_bytes(bytes(32))
    (recorder.recordings / "link.lmic").symlink_to(recorder.state / "signing.key")

    report = recorder.run_sync()
    assert report["copied"] == [str(recorder.destination / name) for name in expected]
    assert report["removed"] == [] and len(report["missing_keys"]) == 1
    assert {Path(path).stat().st_mode & 0o777 for path in report["copied"]} == {0o600}

    report = recorder.run_sync()
    assert (report["copied"], report["unchanged"], report["received_bytes"]) == ([], 4, 0)
    assert all(map(os.path.exists, sources.values()))

    report = recorder.run_sync("--remove-source")
    assert (report["copied"], report["removed"]) == ([], list(map(str, sources.values())))
    assert not any(map(os.path.exists, sources.values()))
    assert read_tree(recorder.destination) == expected
    assert (recorder.home / "arrays.npz").exists() and (recorder.recordings / "link.lmic").exists()


@pytest.mark.slow
def test_recording_in_progress_is_skipped_until_closed(recorder):
    path = recorder.recordings / "live.lmic"
    with create_writer(path) as writer:
        writer.append_record(b"first")
        report = recorder.run_sync("--remove-source")
        assert (report["in_progress"], report["copied"], report["removed"]) == ([str(path)], [], [])
        writer.append_record(b"second")
    expected = path.read_bytes()
    assert recorder.run_sync("--remove-source")["removed"] == [str(path)]
    assert read_tree(recorder.destination) == {"recordings/live.lmic": expected}


def test_unverified_sources_are_copied_and_kept(recorder):
    (recorder.recordings / "cut.lmic").write_bytes(BUNDLE.read_bytes()[:20_000])
    (recorder.recordings / "text.lmic").write_text("not a bundle")
    flip_byte(Path(shutil.copy(BUNDLE, recorder.recordings / "damaged.lmic")))
    flip_byte(Path(shutil.copy(KEY, recorder.keys)))
    unverified = read_tree(recorder.state) | read_tree(recorder.home)
    intact_path = shutil.copy(OTHER_BUNDLE, recorder.recordings)

    report = recorder.run_sync("--remove-source", expected_exit_code=4)
    assert report["removed"] == [intact_path] and len(report["errors"]) == 4
    assert read_tree(recorder.state) | read_tree(recorder.home) == unverified
    assert read_tree(recorder.destination) == unverified | {
        "recordings/faults.lmic": OTHER_BUNDLE.read_bytes()
    }


def test_existing_files_are_neither_overwritten_nor_trusted(recorder):
    local_directory = recorder.destination / "recordings"
    local_directory.mkdir(parents=True)
    data = BUNDLE.read_bytes()
    names = "collision", "damaged", "link", "x" * 250
    for name in names:
        (recorder.recordings / f"{name}.lmic").write_bytes(data)
    shutil.copy(OTHER_BUNDLE, local_directory / "collision.lmic")
    shutil.copy(OTHER_BUNDLE, local_directory / f"{names[3]}.lmic")
    flip_byte(Path(shutil.copy2(recorder.recordings / "damaged.lmic", local_directory)))
    before = read_tree(local_directory)
    (local_directory / "link.lmic").symlink_to(recorder.recordings / "link.lmic")
    sha256 = hashlib.sha256(data).hexdigest()
    (local_directory / f".{sha256}.part").write_bytes(b"a damaged partial copy")

    assert len(recorder.run_sync("--remove-source")["removed"]) == 4
    assert read_tree(local_directory) == before | {
        f"{name[:50]}-{sha256[:12]}.lmic": data for name in names
    }


def test_source_directory_as_destination_removes_nothing(recorder):
    shutil.copy(BUNDLE, recorder.recordings)
    recorder.destination.symlink_to(recorder.state)
    report = recorder.run_sync("--remove-source", expected_exit_code=1)
    assert report["removed"] == [] and "same directory" in report["error"]
    assert read_tree(recorder.state) == {"recordings/exact.lmic": BUNDLE.read_bytes()}


def test_file_names_stay_text(recorder, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = ["$(touch x); `touch x`", "-rf *", "two\nlines \x1b[2J", 'it\'s "é" \\ 話']
    for name in *names, os.fsdecode(b"\xff"):
        shutil.copy(BUNDLE, recorder.recordings / f"{name}.lmic")
    assert len(recorder.run_sync("--remove-source")["removed"]) == 5
    data = BUNDLE.read_bytes()
    assert read_tree(recorder.destination / "recordings") == {
        f"{name}.lmic": data for name in [*names, hashlib.sha256(data).hexdigest()[:12]]
    }
    assert not list(tmp_path.rglob("x"))


@pytest.mark.slow
def test_dropped_connection_resumes(recorder):
    data = write_large_bundle(recorder.recordings / "long.lmic", 4)
    # Starting again from zero would never finish within these limits.
    recorder.byte_limits = iter([2.5 * CHUNK_BYTES] * 2)
    report = recorder.run_sync("--remove-source")
    assert (recorder.connection_count, report["received_bytes"]) == (2, len(data))
    assert len(report["removed"]) == 1
    assert read_tree(recorder.destination) == {"recordings/long.lmic": data}


@pytest.mark.slow
def test_lost_recorder_keeps_source_and_next_run_resumes(recorder, monkeypatch):
    path = recorder.recordings / "long.lmic"
    data = write_large_bundle(path, 2)
    recorder.byte_limits = iter([1.5 * CHUNK_BYTES, 0, 0, 0])
    monkeypatch.setattr(transfer, "_RECONNECT_DELAYS_SECONDS", (0, 0, 0))
    result = move_files_in_process(recorder, monkeypatch)
    assert "connection to recorder failed" in str(*result.errors)
    assert (recorder.connection_count, result.copied, path.read_bytes()) == (4, [], data)
    assert not list(recorder.destination.rglob("*.lmic"))

    assert recorder.run_sync()["received_bytes"] == len(data) - CHUNK_BYTES
    assert read_tree(recorder.destination) == {"recordings/long.lmic": data}


@pytest.mark.parametrize(
    ("script", "expected_error"),
    [
        ("echo 'sudo: a password is required' >&2; exit 1", "a password is required"),
        ("echo 'lmic-edge sync protocol 2'", "protocol 2"),
    ],
)
def test_unusable_server_is_reported_without_retry(recorder, script, expected_error):
    write_script(recorder.remote_command_path, script)
    report = recorder.run_sync(expected_exit_code=1)
    assert expected_error in report["error"] and "make install" in report["hint"]
    assert recorder.connection_count == 1


def test_changed_host_key_is_reported_without_retry(recorder, tmp_path):
    (tmp_path / "known_hosts").write_text(f"* {(tmp_path / 'user_key.pub').read_text()}")
    assert "Host key verification failed" in recorder.run_sync(expected_exit_code=1)["error"]
    assert recorder.connection_count == 1


@pytest.mark.parametrize(
    "host", ["", "-oPort=1", "a@-b", "$(x)", "`x`@b", "a;b", "a b", "a\n", "a:/path", "a@"]
)
def test_invalid_host_is_refused(host):
    with pytest.raises(InputError, match="not a host name"):
        validate_host(host)


def test_valid_hosts_are_accepted():
    for host in "pi", "a.b@c-d.local", "a@b.org@pi", "192.0.2.1", "a@::1", "fe80::1%eth0":
        assert validate_host(host) is None


def test_invalid_host_creates_nothing(recorder):
    report = recorder.run_sync(host="$(touch x)", expected_exit_code=1)
    assert "'$(touch x)'" in report["error"]
    assert not recorder.destination.exists() and recorder.connection_count == 0


def test_listed_path_cannot_leave_destination(tmp_path):
    destination, rng = Destination(tmp_path), random.Random(1)
    parts = ["/", "..", ".", "a", "\0", "\n", ".lmic", ".npz", "\udcff", "\\"]
    accepted_count = 0
    for _ in range(2000):
        try:
            source = SourceFile(0, "".join(rng.choices(parts, k=5)), 1, 0, False)
        except ValueError:
            continue
        accepted_count += 1
        path = destination.find_copy_path(source, "0" * 64)[0].resolve()
        assert path.parent in (destination.bundle_directory, destination.key_directory)
        assert not path.name.startswith(".")
    assert accepted_count > 100


def serve_requests(state_path, *requests):
    """Return the listing and the responses of a server in this process."""
    responses = io.BytesIO()
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    serve_files("service", state_path, io.BytesIO(lines.encode()), responses)
    return list(map(json.loads, responses.getvalue().split(protocol.GREETING)[1].splitlines()))


def test_server_keeps_changed_or_locked_file(tmp_path):
    (tmp_path / "recordings").mkdir()
    path = tmp_path / "recordings/a.lmic"
    with create_writer(path):
        sha256 = hashlib.sha256(path.read_bytes()).hexdigest()
        request = {"operation": "remove", "index": 0, "sha256": sha256, "marker": "0" * 32}
        assert "not removed" in serve_requests(tmp_path, request)[1]["error"]
    assert "not removed" in serve_requests(tmp_path, request)[1]["error"]
    assert path.exists()


@pytest.mark.parametrize(
    ("config", "expected_error"), [('[recording]\nfolder = "usb"', "does not exist"), ("[", "TOML")]
)
def test_server_lists_fallback_directory_despite_config_error(tmp_path, config, expected_error):
    (tmp_path / "recordings").mkdir()
    shutil.copy(BUNDLE, tmp_path / "recordings")
    (tmp_path / "lmic.toml").write_text(config)
    [listing] = serve_requests(tmp_path)
    assert len(listing["files"]) == 1 and expected_error in listing["errors"][0]["error"]


def test_copy_and_directory_are_flushed_before_removal(recorder, monkeypatch, tmp_path):
    source_path = Path(shutil.copy(BUNDLE, recorder.recordings))
    copy_path, flushes, fsync = recorder.destination / "recordings/exact.lmic", [], os.fsync

    def record_flush(descriptor):
        assert source_path.exists()
        flushes.append((os.fstat(descriptor).st_ino, copy_path.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_flush)
    move_files_in_process(recorder, monkeypatch)
    assert not source_path.exists()
    assert flushes == [
        (path.stat().st_ino, path == copy_path.parent)
        for path in (tmp_path, *[recorder.destination] * 2, copy_path, copy_path.parent)
    ]
