"""Kills, torn writes and bad sectors, from the recorder to the audio."""

import base64
import json
import signal
import subprocess
import time

import numpy as np
import pytest
import soundfile

from benchmarks.kills import run_kill_trial
from edge import api
from edge.bundle.crypto import RecipientKey
from edge.bundle.reader import BundleReader
from edge.device.state import StateDirectory
from edge.link.payload import CodePacking
from models_onnx.codecs import catalog
from tests.support.containers import overwrite_bytes
from tests.support.device import (
    CLI_COMMAND,
    PASSPHRASE,
    SPEECH_PATH,
    apply_codec_round_trip,
    load_speech,
    run_cli,
    run_cli_json,
)
from tests.support.faults import record_samples

AUDIO = load_speech(24)


@pytest.fixture(scope="module")
def expected():
    return apply_codec_round_trip(AUDIO)


@pytest.fixture(scope="module")
def bundle_bytes(device, tmp_path_factory):
    path = tmp_path_factory.mktemp("whole") / "whole.lmic"
    record_samples(device.create_recorder()[0], AUDIO, path)
    return path.read_bytes()


def play_partial(device, directory, data):
    (directory / "b.lmic").write_bytes(data)
    result = api.play(
        directory / "b.lmic", device.key, directory / "b.wav", partial=True, overwrite=True
    )
    return result, soundfile.read(directory / "b.wav")[0]


@pytest.mark.parametrize("seed", range(2))
def test_killed_recorder_leaves_correct_prefix(device, tmp_path, seed):
    outcome = run_kill_trial(device.state_directory, device.key, AUDIO, 3 + 5.3 * seed, tmp_path)
    assert (outcome.verdict, outcome.correct) == ("incomplete", True)
    assert outcome.recovered_seconds > 1


@pytest.mark.parametrize("seed", range(8))
def test_torn_write_leaves_correct_prefix(device, tmp_path, bundle_bytes, expected, seed):
    rng = np.random.default_rng(seed)
    data = bytearray(bundle_bytes[: rng.integers(30000, len(bundle_bytes) - 2000)])
    sector = len(data) // 4096 * 4096
    data[sector:] = (rng.bytes, bytes)[seed % 2](len(data) - sector)
    result, decoded = play_partial(device, tmp_path, data)
    assert (result.verdict, result.lost) == ("incomplete", [])
    assert np.abs(decoded - expected[: len(decoded)]).max() <= 2**-15
    assert len(decoded) / 16000 > 24 * len(data) / len(bundle_bytes) - 3


@pytest.mark.parametrize("sector", [0, 2, 40, -1])
def test_bad_sector_loses_no_audio(device, tmp_path, bundle_bytes, expected, sector):
    start = range(0, len(bundle_bytes), 4096)[sector]
    result, decoded = play_partial(
        device, tmp_path, overwrite_bytes(bundle_bytes, start, bytes(4096))
    )
    assert (result.verdict, result.repaired, result.lost) == ("complete", True, [])
    assert np.abs(decoded - expected).max() <= 2**-15


@pytest.mark.parametrize(
    "options", [{"mode": "analog", "group": 4}, {"screen_down_px": 90}], ids=["analog", "rescued"]
)
def test_bad_sector_loses_no_analog_or_fallback_record(device, tmp_path, options):
    path = tmp_path / "b.lmic"
    record_samples(device.create_recorder(**options)[0], load_speech(2), path)
    data, expected_payloads = path.read_bytes(), read_raw_payloads(path, device.key)
    for start in range(0, len(data), 4096):
        path.write_bytes(overwrite_bytes(data, start, bytes(4096)))
        assert read_raw_payloads(path, device.key) == expected_payloads


def read_raw_payloads(path, key):
    with BundleReader(path) as bundle:
        file_key = bundle.unwrap_file_key(RecipientKey.from_bytes(key.recipient))
        return list(bundle.create_decryptor(file_key).iter_payloads())


def test_bundle_and_key_repairs_are_reported(device, tmp_path, bundle_bytes):
    bundle, key, copy = tmp_path / "b.lmic", tmp_path / "key.npz", tmp_path / "copy.npz"
    bundle.write_bytes(overwrite_bytes(bundle_bytes, 0, bytes(4096)))
    key.write_bytes(overwrite_bytes(device.key_path.read_bytes(), 0, bytes(4096)))
    stderr = run_cli("play", bundle, "--psf", key, "-o", tmp_path / "b.wav").stderr
    for message in "was healed", "no audio was lost", "the damage was repaired":
        assert message in stderr
    run_cli("key", "passwd", key, "--out", copy, env={"LMIC_NEW_PASSPHRASE": PASSPHRASE})
    assert run_cli("key", "info", copy).stderr == ""


def test_consecutive_bad_sectors_lose_only_their_span(device, tmp_path, bundle_bytes, expected):
    (tmp_path / "b.lmic").write_bytes(bundle_bytes[:110000] + bytes(24000) + bundle_bytes[134000:])
    command = ["play", tmp_path / "b.lmic", "--psf", device.key_path, "-o", tmp_path / "b.wav"]
    report = run_cli_json(*command, "--partial", expected_exit_code=4)
    [(start, end)] = report["lost_spans"]
    assert 1 < end - start < 5.5
    silenced = expected.copy()
    silenced[round(start * 16000) : round(end * 16000)] = 0
    assert np.abs(soundfile.read(tmp_path / "b.wav")[0] - silenced).max() <= 2**-15


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_file_recording_is_closed_and_reported(device, tmp_path, signal_number):
    soundfile.write(tmp_path / "long.wav", load_speech(900), 16000)
    path = tmp_path / "b.lmic"
    command = [
        *CLI_COMMAND,
        "record",
        "--input",
        tmp_path / "long.wav",
        "-o",
        path,
        "--home",
        device.state_directory,
    ]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not (path.exists() and path.stat().st_size > 20000):
        time.sleep(0.02)
    process.send_signal(signal_number)
    assert "holds only the first" in process.communicate()[1]
    assert process.returncode == 3
    assert api.play(path, device.key, path.with_suffix(".wav")).lost == []


def test_concurrent_recorders_store_their_audio(device, tmp_path):
    home = device.copy_state(tmp_path).state_directory
    command = [*CLI_COMMAND, "record", "--input", SPEECH_PATH, "--seconds", "2", "--home", home]
    assert [process.wait() for process in [subprocess.Popen(command) for _ in range(2)]] == [0, 0]
    bundles = list((home / "recordings").iterdir())
    assert [api.verify(path, device.key).audio_seconds for path in bundles] == [2, 2]


def test_write_error_keeps_stored_audio(device, tmp_path):
    import resource

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (70000, 70000))

    path = tmp_path / "b.lmic"
    process = run_cli(
        "record",
        "--input",
        SPEECH_PATH,
        "-o",
        path,
        "--home",
        device.state_directory,
        expected_exit_code=1,
        preexec_fn=limit_file_size,
    )
    assert "cannot write" in process.stderr
    assert api.play(path, device.key, tmp_path / "b.wav", partial=True).audio_seconds > 1


def test_modified_enrollment_is_refused(device, tmp_path):
    home = device.copy_state(tmp_path).state_directory
    text = (home / "enrolment.json").read_text()
    index = text.index("recipient_public") + 30
    (home / "enrolment.json").write_text(
        text[:index] + ("1" if text[index] == "0" else "0") + text[index + 1 :]
    )
    with pytest.raises(api.DamagedError, match="enrolment"):
        api.record_file(SPEECH_PATH, tmp_path / "b.lmic", home=home)


def test_device_stores_no_audio_codes_psf_or_decryption_key(device, tmp_path):
    home = device.copy_state(tmp_path, "[sim]\nscreen_down_px = 90\n").state_directory
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    environment = dict.fromkeys(
        ["TMPDIR", "HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"], str(temporary_directory)
    )
    # The shifted rig makes it write rescue records as well as exposures.
    process = run_cli(
        "record",
        "--input",
        SPEECH_PATH,
        "--home",
        home,
        env=environment | {"ORT_DISABLE_TELEMETRY": None},
        cwd=temporary_directory,
        text=False,
    )
    assert b"rescue" in process.stdout
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert sorted(path.name for path in files if path.suffix != ".lmic") == [
        "enrolment.json",
        "lmic.toml",
        "sequence.json",
        "signing.key",
    ]
    directions = StateDirectory(home).load_enrollment().baseline.sketch.directions
    assert len(directions) * directions.shape[2] < 0.02 * 3 * device.key.settings.grid.cells
    assert (home / "enrolment.json").stat().st_size < 600_000

    audio, codec = soundfile.read(SPEECH_PATH, dtype="float32")[0], catalog.load_codec("lite")
    codes = codec.quantize_latents(codec.create_encoder().push_rows(audio))
    arrays = device.key.arrays
    peak_index = np.abs(audio).argmax()
    secrets = [
        audio[peak_index:],
        (audio[peak_index:] * 32768).astype("<i2"),
        codes[peak_index // 320 :],
        codes[peak_index // 320 :].astype("<u2"),
        np.frombuffer(CodePacking(12, 10).pack_codes(codes[1:]), np.uint8),
        *(arrays[name] for name in ("psf", "response", "basis", "recipient")),
    ]
    baseline_bytes = base64.b64decode(
        json.loads((home / "enrolment.json").read_text())["enrolment"]["baseline"]
    )
    haystack = b"".join(
        [process.stdout, process.stderr, baseline_bytes, *(path.read_bytes() for path in files)]
    )
    for secret in secrets:
        needle = secret.tobytes().lstrip(b"\0")[:32]
        assert needle not in haystack
        assert needle.hex().encode() not in haystack
    # Positive control: the search finds the public key.
    assert RecipientKey.from_bytes(device.key.recipient).public_key[:32].hex().encode() in haystack


def test_second_bundle_resumes_at_last_commit(device, tmp_path):
    recorder = device.create_recorder()[0]
    encoder_queue = recorder.start_encoding([AUDIO], is_live=True)

    def fail_after_ten_seconds(progress):
        if progress.audio_seconds > 10:
            raise OSError("the disk is gone")

    with pytest.raises(OSError, match="gone"):
        recorder.store_bundle(encoder_queue, tmp_path / "first.lmic", fail_after_ten_seconds)
    recorder.store_bundle(encoder_queue, tmp_path / "second.lmic")
    first = api.play(tmp_path / "first.lmic", device.key, tmp_path / "first.wav", partial=True)
    second = api.play(tmp_path / "second.lmic", device.key, tmp_path / "second.wav")
    assert 0 < 24 - second.audio_seconds == pytest.approx(encoder_queue.first_sample_index / 16000)
    assert first.audio_seconds + second.audio_seconds >= 24
