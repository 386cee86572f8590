"""Calibrate, record, verify and play, as a user does."""

import json
import os
import re
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from edge.bundle.records import Exposure, FallbackRecord
from edge.sim_config import SimSettings
from tests.support.device import (
    CLI_COMMAND,
    PASSPHRASE,
    SPEECH_PATH,
    CalibratedDevice,
    load_speech,
    run_cli,
    run_cli_json,
)
from tests.support.faults import read_payloads

EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "examples"


@pytest.fixture(scope="module")
def recorded(device, tmp_path_factory):
    directory = tmp_path_factory.mktemp("recorded")
    source, bundle = directory / "réunion du 3.FLAC", directory / "a b.lmic"
    soundfile.write(source, load_speech(10.013), 16000, format="FLAC")
    return (
        source,
        bundle,
        run_cli_json("record", "--input", source, "-o", bundle, "--home", device.state_directory),
    )


@pytest.fixture
def bundle(recorded):
    return recorded[1]


def test_playback_equals_codec_round_trip(device, recorded, tmp_path):
    source, bundle, _ = recorded
    report = run_cli_json("play", bundle, "--psf", device.key_path, "-o", tmp_path / "heard.wav")
    run_cli("models", "roundtrip", source, "-o", tmp_path / "codec.wav")
    assert (tmp_path / "heard.wav").read_bytes() == (tmp_path / "codec.wav").read_bytes()
    assert (report["audio_seconds"], report["lost_seconds"]) == (10.013, 0)
    for private_path in (
        tmp_path / "heard.wav",
        device.key_path,
        device.state_directory / "signing.key",
    ):
        assert private_path.stat().st_mode & 0o777 == 0o600


def test_bundle_holds_only_exposures_at_real_time(device, recorded):
    _, bundle, report = recorded
    payload_types = [type(payload) for payload in read_payloads(bundle, device.key)]
    assert payload_types.count(Exposure) == report["exposures"]
    assert FallbackRecord not in payload_types
    assert report["audio_seconds"] / report["optical_seconds"] >= 1.3
    assert report["kbps"] == 16
    min_cycle_seconds = device.key.settings.exact.timing.get_cycle_seconds(
        SimSettings().readout_seconds
    )
    assert report["optical_seconds"] > report["exposures"] * min_cycle_seconds
    assert report["bytes"] / report["audio_seconds"] < 13000 * 16 / 6


def test_verify_and_info(device, bundle, tmp_path):
    run_cli("key", "signer", "--home", device.state_directory, "-o", tmp_path / "device.pub")
    assert (
        run_cli("key", "signer", "--psf", device.key_path).stdout
        == (tmp_path / "device.pub").read_text()
    )
    assert "signer not checked" in run_cli("verify", bundle).stdout
    keyless = run_cli_json("verify", bundle, "--signer", tmp_path / "device.pub")
    assert (keyless["verdict"], keyless["optics_match"], keyless["simulated"]) == (
        "complete",
        None,
        True,
    )
    keyed = run_cli_json("verify", bundle, "--psf", device.key_path)
    assert (keyed["verdict"], keyed["optics_match"]) == ("complete", True)
    assert "audio_seconds" not in run_cli_json("info", bundle)
    metadata = run_cli_json("info", bundle, "--psf", device.key_path)
    assert (metadata["audio_seconds"], metadata["codec"], metadata["key"]) == (
        10.013,
        "lite-2",
        device.metadata["key"],
    )


def run_failing_command(*arguments, code, **options):
    """Assert that the command prints one error and one hint, and return the error."""
    lines = run_cli(*arguments, expected_exit_code=code, **options).stderr.splitlines()
    assert [line.split(":")[0] for line in lines] == ["error", "hint"], lines
    return lines[0]


def test_failure_exit_codes_and_no_output(device, bundle, tmp_path):
    bundle_bytes, output_path = bundle.read_bytes(), tmp_path / "out" / "heard.wav"
    output_path.parent.mkdir()
    (tmp_path / "cut.lmic").write_bytes(bundle_bytes[: len(bundle_bytes) // 2])
    (tmp_path / "flipped.lmic").write_bytes(
        bundle_bytes[:50000]
        + bytes(byte ^ 4 for byte in bundle_bytes[50000:62000])
        + bundle_bytes[62000:]
    )
    play_options = ["--psf", device.key_path, "-o", output_path]
    assert "passphrase" in run_failing_command(
        "play", bundle, *play_options, code=5, env={"LMIC_PASSPHRASE": "no"}
    )
    assert "damaged" in run_failing_command(
        "play", tmp_path / "flipped.lmic", *play_options, code=4
    )
    assert "incomplete" in run_failing_command("play", tmp_path / "cut.lmic", *play_options, code=3)
    assert "not a bundle" in run_failing_command("play", SPEECH_PATH, *play_options, code=1)
    assert "passphrase is empty" in run_failing_command(
        "play", bundle, *play_options, code=1, env={"LMIC_PASSPHRASE": ""}
    )
    assert list(output_path.parent.iterdir()) == []

    process = run_cli(
        "verify",
        bundle,
        tmp_path / "cut.lmic",
        tmp_path / "flipped.lmic",
        "--json",
        expected_exit_code=4,
    )
    verdicts = [report["verdict"] for report in json.loads(process.stdout)["bundles"]]
    assert verdicts == ["complete", "incomplete", "damaged"]


def test_demo_and_foreign_key(bundle, demo, tmp_path):
    demo, report = demo
    assert (report["verdict"], report["optics_match"]) == ("complete", True)
    assert soundfile.info(demo / "heard.wav").frames == soundfile.info(SPEECH_PATH).frames
    assert np.asarray(Image.open(demo / "stages.png")).std() > 30
    other_key_options = ["--psf", demo / "key.npz", "--passphrase-file", demo / "passphrase.txt"]
    assert "signed by device" in run_failing_command(
        "play", bundle, *other_key_options, "-o", tmp_path / "x.wav", code=5
    )
    assert not (tmp_path / "x.wav").exists()
    assert "exists" in run_failing_command("demo", "--out", demo, code=1)


def test_overwriting_requires_force(device, bundle, tmp_path):
    existing_path = tmp_path / "precious.wav"
    existing_path.write_text("mine")
    run_failing_command("calibrate-psf", "--rig", "sim", "--out", existing_path, code=1)
    run_failing_command(
        "record",
        "--input",
        SPEECH_PATH,
        "-o",
        existing_path,
        "--home",
        device.state_directory,
        code=1,
    )
    run_failing_command("play", bundle, "--psf", device.key_path, "-o", existing_path, code=1)
    assert existing_path.read_text() == "mine"
    run_cli("play", bundle, "--psf", device.key_path, "-o", existing_path, "--force")
    assert soundfile.info(existing_path).duration > 10


def test_missing_hardware_and_enrollment_are_errors(tmp_path):
    options = {"code": 1, "cwd": tmp_path, "env": {"LMIC_HOME": str(tmp_path / "home")}}
    assert "no device is enrolled" in run_failing_command(
        "record", "--input", SPEECH_PATH, **options
    )
    assert re.search("camera|picamera2", run_failing_command("calibrate-psf", **options))
    assert list(tmp_path.iterdir()) == []


def test_single_sample_through_pipes(device, tmp_path):
    soundfile.write(tmp_path / "one.wav", [0.5], 16000)
    wav, path = (tmp_path / "one.wav").read_bytes(), tmp_path / "one.lmic"
    run_cli(
        "--home",
        device.state_directory,
        "record",
        "--input",
        "-",
        "-o",
        path,
        input=wav,
        text=False,
    )
    assert (
        len(run_cli("play", path, "--psf", device.key_path, "-o", "-", text=False).stdout) == 44 + 2
    )


def test_invalid_sample_leaves_no_bundle(device, tmp_path):
    soundfile.write(
        tmp_path / "nan.wav", np.append(load_speech(12), np.float32(np.nan)), 16000, "FLOAT"
    )
    arguments = [
        "--input",
        tmp_path / "nan.wav",
        "-o",
        tmp_path / "b.lmic",
        "--home",
        device.state_directory,
    ]
    assert "NaN" in run_cli("record", *arguments, expected_exit_code=1).stderr
    assert not (tmp_path / "b.lmic").exists()


def test_control_characters_in_names_are_escaped(bundle, tmp_path):
    escape_path = tmp_path / "\x1b[2J\nfake.lmic"
    escape_path.write_bytes(bundle.read_bytes())
    for process in (run_cli("verify", escape_path), run_cli("info", escape_path)):
        assert "\\x1b[2J\\nfake" in process.stdout


def test_playback_needs_no_pi_library_portaudio_or_torch(device, bundle, tmp_path):
    for name in ("torch", "sounddevice", "picamera2", "pygame", "RPi", "scipy"):
        (tmp_path / f"{name}.py").write_text("raise ImportError('not on this laptop')")
    run_cli(
        "play",
        bundle,
        "--psf",
        device.key_path,
        "-o",
        tmp_path / "a.wav",
        env={"PYTHONPATH": str(tmp_path)},
    )
    assert soundfile.info(tmp_path / "a.wav").duration > 10


def test_python_example(device, tmp_path):
    environment = os.environ | {
        "LMIC_HOME": str(device.state_directory),
        "LMIC_PASSPHRASE": PASSPHRASE,
    }
    command = [
        sys.executable,
        EXAMPLES_DIRECTORY / "record_and_play.py",
        SPEECH_PATH,
        device.key_path,
    ]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert soundfile.info(tmp_path / "heard.wav").frames == soundfile.info(SPEECH_PATH).frames
    second_run = subprocess.run(
        command, cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert second_run.returncode == 1
    assert "exists" in second_run.stderr


def test_recalibration_keeps_signer_and_old_keys(
    device, calibration, bundle, tmp_path, monkeypatch
):
    home = device.copy_state(tmp_path).state_directory
    enrollment_bytes = (home / "enrolment.json").read_bytes()
    # The progress bar, which shows that calibration is running, needs a terminal.
    controller, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    arguments = ["--rig", "sim", "--home", home, "--out", tmp_path / "key.npz", "--json"]
    with (
        os.fdopen(controller, "rb", buffering=0) as screen,
        subprocess.Popen(
            [*CLI_COMMAND, "calibrate-psf", *arguments],
            env=os.environ | {"LMIC_PASSPHRASE": PASSPHRASE},
            stdout=subprocess.PIPE,
            stderr=terminal,
        ) as process,
    ):
        os.close(terminal)
        output = b""
        while b"Calibrating: " not in output:
            output += (chunk := screen.read(4096))
            assert chunk, output
        process.terminate()
        assert json.loads(process.communicate()[0])["error"] == "interrupted"
    assert process.returncode == 1
    assert (home / "enrolment.json").read_bytes() == enrollment_bytes
    assert list(tmp_path.iterdir()) == [home]

    monkeypatch.setattr("edge.device.enrollment.calibrate_rig", lambda *_: calibration[1])
    recalibrated = CalibratedDevice.from_calibration(tmp_path)
    assert recalibrated.metadata["device"] == device.metadata["device"]
    assert "is for key" in run_failing_command(
        "verify", bundle, "--psf", recalibrated.key_path, code=5
    )
    run_cli("verify", bundle, "--psf", device.key_path)
