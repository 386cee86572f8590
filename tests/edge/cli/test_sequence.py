"""Tests of the source, the sequence number and missing recordings in `info` and `verify`."""

import shutil

import pytest
import soundfile

from edge import api
from edge.bundle.crypto import RecipientKey, SigningKey, compute_fingerprint
from edge.bundle.reader import BundleReader
from edge.bundle.writer import BundleWriter
from tests.support.device import load_speech, run_cli, run_cli_json


def write_bundle(path, signing_key, sequence_number, source="microphone"):
    recipient = RecipientKey.generate().public_key
    with BundleWriter(path, signing_key, recipient, True, source, sequence_number) as writer:
        writer.append_record(b"payload")
    return path


@pytest.mark.parametrize("command", ["info", "verify"])
def test_directory_reports_sequence_gaps_per_device(tmp_path, command):
    signing_key, other_key = SigningKey.generate(), SigningKey.generate()
    for number in (0, 3, 5, 6, 4_000_000_000):
        write_bundle(tmp_path / f"{number}.lmic", signing_key, number)
    shutil.copy(tmp_path / "5.lmic", tmp_path / "copy.lmic")
    write_bundle(tmp_path / "other.lmic", other_key, 4)
    device = compute_fingerprint(signing_key.public_key)
    assert run_cli_json(command, tmp_path)["missing_recordings"] == [
        {"device": device, "first": 4, "last": 4},
        {"device": device, "first": 7, "last": 3_999_999_999},
    ]
    text = run_cli(command, tmp_path).stdout
    assert f"Recording 4 of device {device} is missing." in text
    assert f"Recordings 7 to 3999999999 of device {device} are missing." in text


def test_header_with_invalid_signature_does_not_fill_gap(tmp_path):
    signing_key = SigningKey.generate()
    for number in (1, 2, 3):
        write_bundle(tmp_path / f"{number}.lmic", signing_key, number)
    assert run_cli_json("verify", tmp_path)["missing_recordings"] == []
    path = tmp_path / "2.lmic"
    with BundleReader(path) as bundle:
        signature = bundle.header.signature
    path.write_bytes(path.read_bytes().replace(signature, bytes(len(signature))))
    (gap,) = run_cli_json("verify", tmp_path, expected_exit_code=4)["missing_recordings"]
    assert (gap["first"], gap["last"]) == (2, 2)


@pytest.mark.parametrize("source", ["microphone", "file", "array", "unknown"])
def test_source_and_number_are_shown_without_key(tmp_path, source):
    path = write_bundle(tmp_path / "a.lmic", SigningKey.generate(), 7, source)
    for result in (run_cli_json("info", path), api.verify(path).to_dict()):
        assert (result["source"], result["sequence_number"]) == (source, 7)
    text = run_cli("verify", path).stdout
    assert f"recording 7, source {source}" in text
    assert ("not heard by the microphone" in text) == (source in ("file", "array"))


def test_source_and_number_are_shown_with_key(tmp_path, device):
    device = device.copy_state(tmp_path)
    audio_path, path = tmp_path / "in.wav", tmp_path / "a.lmic"
    soundfile.write(audio_path, load_speech(1), 16000)
    run_cli("record", "--home", device.state_directory, "--input", audio_path, "-o", path)
    verified = run_cli_json("verify", path, "--psf", device.key_path)
    played = run_cli_json("play", path, "--psf", device.key_path, "-o", tmp_path / "out.wav")
    for result in (verified, played):
        assert (result["source"], result["sequence_number"]) == ("file", 1)
    assert verified["state_protection"] == "none"
