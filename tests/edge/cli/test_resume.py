"""Tests of resumed and anonymized directory exports."""

import hmac
import re
import shutil

import numpy as np
import pytest
import soundfile

from edge.bundle.records import Exposure
from tests.support.device import load_speech, run_cli, run_cli_json
from tests.support.faults import read_file_key, record_samples, rewrite_bundle


@pytest.fixture(scope="module")
def original_bundle(device, tmp_path_factory):
    path = tmp_path_factory.mktemp("resume") / "b.lmic"
    return record_samples(device.create_recorder()[0], load_speech(5), path).path


@pytest.fixture
def export_copy(device, original_bundle, tmp_path):
    """A function that exports a copy without some exposures, and returns its `skipped` value."""

    def export_without(missing_positions, *options, expected_exit_code=3):
        def drop_exposures(records):
            return [
                record
                for record in records
                if not (isinstance(record, Exposure) and record.slot.position in missing_positions)
            ]

        (tmp_path / "rewritten.lmic").unlink(missing_ok=True)
        path = rewrite_bundle(device, original_bundle, drop_exposures, tmp_path)
        arguments = [path, "--psf", device.key_path, "-o", f"{tmp_path}/out/", *options]
        report = run_cli_json("play", *arguments, expected_exit_code=expected_exit_code)
        return report["bundles"][0].get("skipped")

    return export_without


def write_legacy_tag(path, file_key, state):
    """Give the file at `path` the tag that version 0.2 writes."""
    samples, sample_rate = soundfile.read(path, dtype="int16")
    tag_prefix = f"lmic-edge {state} 3"
    mac = hmac.digest(file_key, f"lmic/2 export {tag_prefix} {len(samples)} \0".encode(), "sha256")
    with soundfile.SoundFile(path, "w", sample_rate, 1, "PCM_16") as wav_file:
        wav_file.write(samples)
        wav_file.comment = f"{tag_prefix} {mac.hex()[:32]}"


@pytest.mark.parametrize("has_legacy_tag", [False, True])
def test_resume_replaces_only_with_superset(
    device, original_bundle, export_copy, tmp_path, has_legacy_tag
):
    path = tmp_path / "out" / "rewritten.wav"
    assert export_copy({1, 2, 3, 16, 17}) is False
    if has_legacy_tag:
        write_legacy_tag(path, read_file_key(original_bundle, device.key), "partial")
    expected_bytes = path.read_bytes()
    # These copies have more records but less audio, more audio but a new gap, and the same audio.
    for missing_positions in ({1, 2, 3, 4}, {7, 16, 17}, {1, 2, 3}):
        assert export_copy(missing_positions) is True
        assert path.read_bytes() == expected_bytes
    assert export_copy({1, 16, 17}) is False
    assert export_copy(set(), expected_exit_code=0) is False
    assert export_copy({1, 16, 17}, expected_exit_code=0) is True


@pytest.mark.parametrize("has_legacy_tag", [False, True])
@pytest.mark.parametrize("corruption", [bytes(4096), b"\x55\x55"], ids=["zeros", "sample"])
def test_corrupt_export_is_not_skipped(
    device, original_bundle, export_copy, tmp_path, has_legacy_tag, corruption
):
    path = tmp_path / "out" / "rewritten.wav"
    export_copy(set(), expected_exit_code=0)
    expected = soundfile.read(path)[0]
    if has_legacy_tag:
        write_legacy_tag(path, read_file_key(original_bundle, device.key), "whole")
    assert export_copy(set(), expected_exit_code=0) is True
    with path.open("r+b") as file:
        file.seek(40000)
        file.write(corruption)
    assert export_copy(set(), expected_exit_code=1) is None
    assert export_copy(set(), "--force", expected_exit_code=0) is False
    np.testing.assert_array_equal(soundfile.read(path)[0], expected)


def test_anonymized_export_has_no_link_to_bundle(recordings, device, whisper_base, tmp_path):
    (directory := tmp_path / "in" / "2027-01").mkdir(parents=True)
    shutil.copy(recordings.short_bundle, directory / "20270104-185857.lmic")
    arguments = ["play", tmp_path / "in", "--psf", device.key_path, "-o", tmp_path / "out"]
    run_cli(*arguments)
    assert "identifies" in run_cli(*arguments, "--anonymize", expected_exit_code=1).stderr
    run_cli(*arguments, "--anonymize", "--force")
    [path] = (tmp_path / "out").iterdir()
    assert re.fullmatch(r"[0-9a-f]{20}\.wav", path.name)
    assert path.stat().st_mtime == 946_684_800
    with soundfile.SoundFile(path) as wav_file:
        assert list(wav_file.copy_metadata()) == ["comment"]
        assert re.fullmatch("[0-9a-f]{64}", wav_file.comment)
    [row] = run_cli_json(*arguments, "--anonymize")["bundles"]
    assert (row["skipped"], row["out"]) == (True, str(path))


def test_anonymized_resume_adds_no_gap(export_copy, whisper_base):
    assert export_copy({1, 2, 3}, "--anonymize") is False
    assert export_copy({7, 16, 17}, "--anonymize") is True
    assert export_copy(set(), "--anonymize", expected_exit_code=0) is False
