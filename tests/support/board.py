"""Fixtures for the two sources of a state key: a fake Raspberry Pi board, and a second volume."""

import os
import tempfile
from pathlib import Path

import pytest

COMMAND_DIRECTORY = Path(__file__).with_name("fake_board")


def create_board(directory, otp_key=None):
    """Create the directory that $FAKE_BOARD names. Without `otp_key`, its OTP key is blank."""
    (directory / "dev").mkdir(parents=True)
    (directory / "dev/vcio_crypto").touch()
    if otp_key is not None:
        (directory / "otp").write_bytes(otp_key)
    return directory


@pytest.fixture
def board(tmp_path, monkeypatch):
    """A board whose OTP key is written, with the `rpi-fw-crypto` stand-in on the PATH."""
    directory = create_board(tmp_path / "board", bytes(range(32)))
    monkeypatch.setenv("FAKE_BOARD", str(directory))
    monkeypatch.setenv("PATH", str(COMMAND_DIRECTORY), prepend=os.pathsep)
    return directory


@pytest.fixture
def state_key_path():
    """The path of an absent key file on another file system than pytest's `tmp_path`."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory, "state.key")
