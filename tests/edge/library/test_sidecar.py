"""Sidecar storage: limits, padding, damage, and concurrent or killed writers."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.errors import DamagedError, InputError, LmicError
from edge.library.contents import MAX_NOTES_LENGTH, MAX_TITLE_LENGTH, SidecarContents, Transcript
from edge.library.sidecar import MAX_PLAINTEXT_BYTES, EditConflictError, Sidecar
from edge.storage.files import write_atomically
from tests.independent_sidecar_reader import read_sidecar
from tests.support.sidecars import (
    METADATA,
    WORD_ROWS,
    describe_contents,
    encrypt_plaintext,
    make_transcript,
    pack_plaintext,
)

OWNER_SECRET, BUNDLE_ID = bytes(96), bytes(16)
# Kills itself at call number argv[2] of the system calls that publish the new file.
KILLED_WRITER_SCRIPT = """
import itertools, os, pathlib, signal, sys
from edge.library.sidecar import Sidecar
call_numbers = itertools.count()
def wrap_call(call):
    def call_or_kill(*arguments, **options):
        if next(call_numbers) == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
        return call(*arguments, **options)
    return call_or_kill
os.fsync, os.link, os.replace = map(wrap_call, (os.fsync, os.link, os.replace))
Sidecar(pathlib.Path(sys.argv[1]), bytes(16), bytes(96)).update_contents(title="new")
"""


@pytest.fixture
def sidecar(tmp_path):
    return Sidecar(tmp_path / "a.lmic", BUNDLE_ID, OWNER_SECRET)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.text(), st.text(), st.lists(st.text().map(lambda text: f"{text}|.")))
def test_both_readers_return_written_contents(tmp_path_factory, title, notes, segment_texts):
    sidecar = Sidecar(tmp_path_factory.mktemp("sidecar") / "a.lmic", BUNDLE_ID, OWNER_SECRET)
    expected = SidecarContents(title, notes, make_transcript(*segment_texts))
    sidecar.update_contents(title, notes, expected.transcript)
    assert sidecar.read_contents() == expected
    assert len(expected.transcript.segments) == len(segment_texts)
    actual = read_sidecar(sidecar.path.read_bytes(), OWNER_SECRET, BUNDLE_ID)
    assert actual == ("valid", describe_contents(expected))


def test_file_is_private_padded_and_randomized(sidecar):
    versions = []
    for notes in "", "", "secret " * 8000, "secret " * 10_000:
        sidecar.update_contents(notes=notes)
        versions.append(sidecar.path.read_bytes())
    assert [len(data) - 73 for data in versions] == [2**16, 2**16, 2**16, 2**17]
    assert versions[0][57:89] != versions[1][57:89]
    assert b"secret" not in versions[3]
    assert sidecar.path.stat().st_mode & 0o777 == 0o600
    assert list(sidecar.path.parent.iterdir()) == [sidecar.path]


def test_values_past_limits_leave_contents_unchanged(sidecar):
    expected = sidecar.update_contents("t" * MAX_TITLE_LENGTH, "🎙" * MAX_NOTES_LENGTH)
    for changes in (
        {"title": expected.title + "t"},
        {"notes": expected.notes + "n"},
        {"transcript": Transcript("test", text="a" * MAX_PLAINTEXT_BYTES)},
    ):
        with pytest.raises(InputError, match="the limit is"):
            sidecar.update_contents(**changes)
    assert sidecar.read_contents() == expected


@pytest.mark.parametrize(
    "plaintext",
    [
        b"\xff" * 12,
        pack_plaintext(b"[" * 50_000),
        pack_plaintext(METADATA | {"notes": 1}),
        pack_plaintext(METADATA | {"transcript": None}),
        pack_plaintext(METADATA | {"transcript": METADATA["transcript"] | {"transcribed_ms": -1}}),
        pack_plaintext(text=b"\xff" * 20 + b"\n"),
        pack_plaintext(text=b"no segment terminator"),
        pack_plaintext(word_rows=[]),
        pack_plaintext(word_rows=WORD_ROWS[1:]),
        pack_plaintext(word_rows=[(2, 1, 0)]),
        pack_plaintext(word_rows=[(2, 2, 0), (1, 1, 1)]),
        pack_plaintext(word_rows=[(1, 1, 0), (1, 1, 0)]),
    ],
    ids=lambda plaintext: str(len(plaintext)),
)
def test_both_readers_reject_malformed_plaintext(sidecar, plaintext):
    data = encrypt_plaintext(plaintext, OWNER_SECRET, BUNDLE_ID)
    sidecar.path.write_bytes(data)
    assert read_sidecar(data, OWNER_SECRET, BUNDLE_ID) == ("damaged", None)
    with pytest.raises(DamagedError):
        sidecar.read_contents()


def test_damaged_file_is_kept_until_moved(sidecar):
    sidecar.update_contents(notes="note")
    assert sidecar.move_damaged_file() is None
    sidecar.path.write_bytes(damaged := sidecar.path.read_bytes()[:-1])
    with pytest.raises(DamagedError):
        sidecar.update_contents(title="title")
    assert sidecar.move_damaged_file().read_bytes() == damaged
    assert sidecar.update_contents(title="title") == SidecarContents("title")


def test_oversized_file_and_pipe_are_refused(sidecar):
    os.mkfifo(sidecar.path)
    with pytest.raises(LmicError, match="pipe"):
        sidecar.read_contents()
    sidecar.path.unlink()
    with sidecar.path.open("wb") as file:
        file.truncate(2**36)
    with pytest.raises(DamagedError, match="exceeds the limit"):
        sidecar.read_contents()


def test_overwrite_never_replaces_sidecar(sidecar):
    sidecar.update_contents(notes="note")
    renamed_path = sidecar.path.rename(sidecar.path.with_name("backup.txt"))
    with pytest.raises(LmicError, match="sidecar"), write_atomically(renamed_path, overwrite=True):
        pass


def test_concurrent_writers_lose_no_update(sidecar):
    def append_note(number):
        while True:
            loaded = sidecar.read_contents()
            try:
                sidecar.update_contents(notes=f"{loaded.notes} {number}", expected=loaded)
            except EditConflictError:
                continue
            return sidecar.update_contents(transcript=make_transcript("a transcript"))

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(append_note, range(24)))
    assert sorted(map(int, sidecar.read_contents().notes.split())) == list(range(24))


def test_stale_edit_conflicts_only_on_changed_field(sidecar):
    loaded = sidecar.update_contents("title", "notes")
    sidecar.update_contents(notes="other window")
    with pytest.raises(EditConflictError, match="notes"):
        sidecar.update_contents(notes="this window", expected=loaded)
    assert sidecar.update_contents("new", expected=loaded) == SidecarContents("new", "other window")


@pytest.mark.parametrize(("call_index", "expected_title"), [(0, "old"), (2, "old"), (3, "new")])
def test_killed_writer_keeps_notes(sidecar, tmp_path, call_index, expected_title):
    stored = sidecar.update_contents("old", "notes")
    command = [sys.executable, "-c", KILLED_WRITER_SCRIPT, tmp_path / "a.lmic", str(call_index)]
    assert subprocess.run(command, timeout=60).returncode == -signal.SIGKILL
    assert sidecar.update_contents() == replace(stored, title=expected_title)


def test_symbolic_link_shares_sidecar_with_target(sidecar, tmp_path):
    (tmp_path / "links").mkdir()
    (link_path := tmp_path / "links" / "b.lmic").symlink_to(tmp_path / "a.lmic")
    assert Sidecar(link_path, BUNDLE_ID, OWNER_SECRET).path == sidecar.path
