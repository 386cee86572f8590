"""Tests of bundles that are repaired, overlong, or from a recorder with corrupt files."""

import json
import shutil
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import soundfile

from edge import api
from edge.bundle.crypto import SigningKey, compute_fingerprint, format_signer
from edge.bundle.reader import BundleReader
from edge.bundle.records import (
    AUDIO_SLOTS_PER_BLOCK,
    MAX_RECORDING_SECONDS,
    Exposure,
    FallbackRecord,
    StreamInfo,
    Trailer,
)
from edge.bundle.writer import BundleWriter
from edge.playback.metadata import MAX_COUNTED_RECORDS
from tests.support.device import apply_codec_round_trip, load_speech, run_cli, run_cli_json
from tests.support.faults import read_payloads, record_samples, rewrite_bundle
from tests.support.playback import decode_bundle

OTHER_SIGNER = SigningKey(bytes(range(32)))
OTHER_FINGERPRINT = compute_fingerprint(OTHER_SIGNER.public_key)


@pytest.fixture(scope="module")
def original_bundle(device, tmp_path_factory):
    """A bundle of two parity spans."""
    path = tmp_path_factory.mktemp("original") / "b.lmic"
    return record_samples(device.create_recorder()[0], load_speech(16), path).path


@pytest.fixture(scope="module")
def reference_audio(device, original_bundle):
    return decode_bundle(original_bundle, device.key)[0]


@pytest.fixture(scope="module")
def resigned_bundle(device, tmp_path_factory):
    """A bundle as version 0.2 records it with a corrupt signing.key."""
    initialize = BundleWriter.__init__

    def initialize_with_other_signer(writer, path, _, *arguments, **options):
        initialize(writer, path, OTHER_SIGNER, *arguments, **options)

    path = tmp_path_factory.mktemp("resigned") / "b.lmic"
    with mock.patch.object(BundleWriter, "__init__", initialize_with_other_signer):
        return record_samples(device.create_recorder()[0], load_speech(1), path).path


def corrupt_bytes(source, target, offset, length):
    data = np.fromfile(source, np.uint8)
    data[offset : offset + length] ^= 0x55
    data.tofile(target)
    return target


def change_stream_info(device, original_bundle, directory, **fields):
    def replace_fields(records):
        return [
            replace(record, **fields) if isinstance(record, StreamInfo) else record
            for record in records
        ]

    return rewrite_bundle(device, original_bundle, replace_fields, directory)


def test_other_signer_requires_signer_option(device, resigned_bundle, tmp_path):
    arguments = [resigned_bundle, "--psf", device.key_path, "-o", tmp_path / "out.wav"]
    hint = f"lmic-edge play --signer {OTHER_FINGERPRINT}"
    assert hint in run_cli("play", *arguments, "--partial", expected_exit_code=5).stderr
    assert hint in run_cli("verify", *arguments[:3], expected_exit_code=5).stderr
    run_cli("play", *arguments, "--signer", "0" * 16, expected_exit_code=5)
    assert not (tmp_path / "out.wav").exists()
    process = run_cli("play", *arguments, "--signer", OTHER_FINGERPRINT, "--json")
    assert "not by the enrolled device" in process.stderr
    assert json.loads(process.stdout)["signed_by_enrolled_device"] is False
    decoded = soundfile.read(tmp_path / "out.wav")[0]
    np.testing.assert_allclose(decoded, apply_codec_round_trip(load_speech(1)), atol=1e-4)


def test_signer_file_works_in_export_and_api(device, original_bundle, resigned_bundle, tmp_path):
    (signer := tmp_path / "device.pub").write_text(format_signer(OTHER_SIGNER.public_key))
    options = ["--psf", device.key_path, "--signer", signer]
    run_cli("export", resigned_bundle, *options, "-o", tmp_path / "out.npz")
    metadata = json.loads(np.load(tmp_path / "out.npz")["facts"].item())
    assert metadata["signed_by_enrolled_device"] is False
    run_cli("verify", resigned_bundle, *options, expected_exit_code=5)
    with pytest.warns(UserWarning, match="not authenticated"):
        chunks = list(api.stream(resigned_bundle, device.key, signer=OTHER_FINGERPRINT))
    np.testing.assert_allclose(
        np.concatenate(chunks), apply_codec_round_trip(load_speech(1)), atol=1e-4
    )
    for value in (signer, OTHER_FINGERPRINT):
        with pytest.raises(api.WrongKeyError):
            api.stream(original_bundle, device.key, signer=value)


@pytest.mark.parametrize("field", ["decoding_sha256", "codec_sha256"])
def test_corrupt_built_in_codec_on_recorder_only_warns(
    device, original_bundle, reference_audio, tmp_path, field
):
    recorded_hash = getattr(read_payloads(original_bundle, device.key)[0], field)
    corrupt_hash = "0" * 64 if field == "decoding_sha256" else "x" + recorded_hash[1:]
    path = change_stream_info(device, original_bundle, tmp_path, **{field: corrupt_hash})
    samples, result = decode_bundle(path, device.key)
    np.testing.assert_array_equal(samples, reference_audio)
    assert result.get_error() is None and "reinstall" in result.warnings[0]


def test_different_weights_are_refused(device, original_bundle, tmp_path):
    path = change_stream_info(device, original_bundle, tmp_path, codec_sha256="0" * 64)
    with pytest.raises(api.ModelError, match="other weights"):
        decode_bundle(path, device.key)


def test_bundle_past_recording_limit_plays(device, original_bundle, tmp_path):
    records = read_payloads(original_bundle, device.key)
    stream_info = records[0]
    block_samples = AUDIO_SLOTS_PER_BLOCK * stream_info.frames_per_slot * stream_info.hop
    block_index = MAX_RECORDING_SECONDS * 16000 // block_samples + 1
    slot = replace(
        next(record.slot for record in records if isinstance(record, Exposure)),
        block_index=block_index,
    )
    trailer = Trailer(block_index * block_samples + slot.frame_count * stream_info.hop, 0.0, "")
    final_records = [FallbackRecord(slot, bytes(15 * slot.frame_count)), trailer]
    path = rewrite_bundle(
        device, original_bundle, lambda records: [*records[:-1], *final_records], tmp_path
    )
    assert api.describe(path, device.key)["audio_seconds"] > MAX_RECORDING_SECONDS
    samples, result = decode_bundle(path, device.key, span=(trailer.samples / 16000 - 0.05,))
    assert len(samples) == 800 and result.get_error() is None
    process = run_cli("verify", path, "--psf", device.key_path, expected_exit_code=3)
    assert "leaked" not in process.stderr


def test_implausible_length_writes_no_endless_silence(device, original_bundle, tmp_path):
    path = rewrite_bundle(
        device, original_bundle, lambda records: [*records[:-1], Trailer(2**47, 0.0, "")], tmp_path
    )
    for command, name in (("play", "out.wav"), ("export", "out.npz")):
        process = run_cli(
            command, path, "--psf", device.key_path, "-o", tmp_path / name, expected_exit_code=3
        )
        assert "--start" in process.stderr
    assert list(tmp_path.iterdir()) == [path]
    assert len(decode_bundle(path, device.key, span=(0, 2))[0]) == 32000


def test_repaired_bundle_plays_and_verify_reports_damage(
    device, original_bundle, reference_audio, tmp_path
):
    path = corrupt_bytes(original_bundle, tmp_path / "b.lmic", 20000, 4096)
    arguments = [path, "--psf", device.key_path]
    assert "repaired" in run_cli("play", *arguments, "-o", tmp_path / "out.wav").stderr
    np.testing.assert_allclose(soundfile.read(tmp_path / "out.wav")[0], reference_audio, atol=2e-5)
    assert run_cli_json("export", *arguments, "-o", tmp_path / "out.npz")["repaired"]
    for state in ("written", "already written"):
        assert run_cli_json("play", *arguments, "-o", f"{tmp_path}/all/")["totals"] == {state: 1}
    assert run_cli_json("verify", *arguments, expected_exit_code=4)["verdict"] == "damaged"
    run_cli("verify", path, expected_exit_code=4)
    with pytest.warns(UserWarning, match="repaired"):
        result = api.play(path, device.key, tmp_path / "api.wav", start=9)
    assert (result.verdict, result.repaired) == ("complete", True)

    grant_path, env = tmp_path / "grant.npz", {"LMIC_NEW_PASSPHRASE": "another long passphrase"}
    assert "--partial" not in run_cli("key", "grant", *arguments, "-o", grant_path, env=env).stderr
    env = {"LMIC_PASSPHRASE": "another long passphrase"}
    run_cli("play", path, "--psf", grant_path, "-o", tmp_path / "granted.wav", env=env)


def test_any_corrupt_4_kib_counts_as_repaired(original_bundle, tmp_path):
    rng, size_bytes = np.random.default_rng(0), original_bundle.stat().st_size
    for offset in [0, size_bytes - 4096, size_bytes - 1, *range(100, size_bytes, 2500)]:
        length = rng.choice([1, 4096])
        with BundleReader(
            corrupt_bytes(original_bundle, tmp_path / "b.lmic", offset, length)
        ) as bundle:
            report = bundle.verify_signatures(None)
        assert (report.verdict, report.is_repaired) == ("damaged", True), (offset, length)


def test_other_damage_still_requires_partial(device, original_bundle, tmp_path):
    appended_path = shutil.copy(original_bundle, tmp_path / "appended.lmic")
    appended_path.write_bytes(original_bundle.read_bytes() + b"!")
    for path in (appended_path, corrupt_bytes(original_bundle, tmp_path / "b.lmic", 20000, 20000)):
        with pytest.raises(api.DamagedError):
            api.stream(path, device.key)


def test_info_does_not_count_records_of_long_bundle(device, original_bundle, tmp_path):
    optional_records = [b"\x80padding"] * MAX_COUNTED_RECORDS
    path = rewrite_bundle(
        device,
        original_bundle,
        lambda records: [records[0], *optional_records, *records[1:]],
        tmp_path,
    )
    assert run_cli("info", path, "--psf", device.key_path).stdout.count("not counted") == 3
