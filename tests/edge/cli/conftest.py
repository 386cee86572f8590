"""Fixtures for the tests of commands that take several bundles, and of `models`."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import soundfile

from tests.support.device import load_speech
from tests.support.faults import record_samples

GOLDEN_V1_DIRECTORY = Path(__file__).parents[2] / "golden" / "v1"


@pytest.fixture(scope="session")
def recordings(device, tmp_path_factory):
    """A directory with two new bundles and a version 1 bundle, and one with both of their keys."""
    root = tmp_path_factory.mktemp("library")
    directory = root / "bundles"
    (directory / "last year").mkdir(parents=True)
    v1_bundle = shutil.copy(
        GOLDEN_V1_DIRECTORY / "exact.lmic", directory / "last year" / "old.lmic"
    )
    recorder = device.create_recorder()[0]
    long_bundle = record_samples(recorder, load_speech(3), directory / "a.lmic").path
    short_bundle = record_samples(recorder, load_speech(0.5), directory / "b 2.5 é.LMIC").path
    (directory / "._a.lmic").write_bytes(b"AppleDouble metadata")
    (directory / "notes.txt").write_text("not a bundle")
    (key_directory := root / "keys").mkdir()
    shutil.copy(GOLDEN_V1_DIRECTORY / "key.npz", key_directory / "0-old.npz")
    shutil.copy(device.key_path, key_directory / "new.key")
    (key_directory / "arrays.npz").write_bytes(b"PK\3\4 not a key")
    return SimpleNamespace(
        directory=directory,
        key_directory=key_directory,
        long_bundle=long_bundle,
        short_bundle=short_bundle,
        v1_bundle=v1_bundle,
    )


@pytest.fixture
def models_workspace(tmp_path, monkeypatch):
    """A working directory that holds in.flac, and no installed model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LMIC_MODELS", "models")
    soundfile.write("in.flac", load_speech(12345 / 16000), 16000)


@pytest.fixture
def directory_copy(recordings, tmp_path):
    """A copy of `recordings.directory` that a test may modify."""
    return shutil.copytree(recordings.directory, tmp_path / "bundles")
