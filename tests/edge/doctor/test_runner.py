"""Tests of the checks that `doctor` runs."""

import time

import numpy as np
import pytest
import soundfile

from edge.config import Config, MaskConfig, ScreenConfig
from edge.device.state import StateDirectory
from edge.doctor import audio, system
from edge.doctor import codec as codec_check
from edge.doctor.optics import check_optics
from edge.doctor.results import CheckWarning, ResultCollector
from edge.errors import LmicError, ModelError
from edge.sim_config import SimSettings
from models_onnx.codecs.runtime import Codec
from tests.support.device import SPEECH_PATH, run_cli, run_cli_json

PARTS = (
    "config libraries onnxruntime codec enrolment recordings clock swap camera screen mask light "
    "exposures speed state_key numbering microphone loudspeaker button led"
)
PULSEAUDIO_CONFIG = '[audio]\nmicrophone = "pulse"\nloudspeaker = "pulse"\n'
NO_AUDIO_CONFIG = '[audio]\nmicrophone = "absent"\nloudspeaker = "absent"\n'


def run_doctor(home, **options):
    report = run_cli_json("doctor", "--home", home, **options)
    checks = {check["part"]: check for check in report["checks"]}
    assert list(checks) == PARTS.split()
    assert report["ok"] == (not select_parts(checks, "failed"))
    assert all(
        checks[part]["fix"]
        for part in select_parts(checks, "failed") | select_parts(checks, "warning")
    )
    return checks


def select_parts(checks, verdict):
    return {part for part, check in checks.items() if check["verdict"] == verdict}


def run_optics_checks(config, home):
    results = ResultCollector(lambda _: None)
    check_optics(results, home, config, home and home.read_header())
    return {result.part: result for result in results.results}


def test_healthy_device_passes(device, tmp_path, pins, pulseaudio):
    soundfile.write(tmp_path / "talk.wav", np.tile(soundfile.read(SPEECH_PATH)[0], 10) / 2, 16000)
    with pulseaudio.play_file(tmp_path / "talk.wav") as player:
        try:
            checks = run_doctor(device.copy_state(tmp_path, PULSEAUDIO_CONFIG).state_directory)
        finally:
            player.kill()
    assert select_parts(checks, "ok") >= set(PARTS.split()) - {
        "clock",
        "swap",
        "codec",
        "microphone",
    }
    assert "dBFS" in checks["microphone"]["detail"] or "dropped" in checks["microphone"]["detail"]
    assert [level for _, level in pins.read_output_history()] == [0, 1, 0, 1, 0, 1, 0]


def test_missing_devices_are_warnings_for_simulated_rig(device, tmp_path):
    (tmp_path / "RPi.py").touch()
    text = run_cli(
        "doctor",
        "--home",
        device.copy_state(tmp_path, NO_AUDIO_CONFIG).state_directory,
        cwd=tmp_path,
    ).stdout
    warned = {line.split()[1] for line in text.splitlines() if line.startswith("warning")}
    assert warned >= {"microphone", "loudspeaker", "button", "led"}
    assert text.endswith("No check failed.\n")


@pytest.mark.slow
def test_all_failures_are_reported(tmp_path, pins, monkeypatch):
    """https://github.com/microsoft/onnxruntime/issues/24112"""
    (tmp_path / "onnxruntime.py").write_text("import os; os.kill(os.getpid(), 4)")
    (tmp_path / "reedsolo.py").write_text("raise ImportError('half installed')")
    (tmp_path / "picamera2.py").write_text("raise ImportError('no libcamera')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    settings = (
        NO_AUDIO_CONFIG + '[recording]\nfolder = "lmic.toml/below"\n[screen]\ndriver = "x11"\n'
    )
    (tmp_path / "lmic.toml").write_text(settings + "[mask]\nsettle_seconds = 0\n")
    pins.press_button()
    pins.mark_pin_busy(27)
    checks = run_doctor(tmp_path, expected_exit_code=1, env={"DISPLAY": ""})
    expected = {
        "libraries": "half installed",
        "onnxruntime": "Illegal instruction",
        "enrolment": "no device is enrolled",
        "recordings": "Not a directory",
        "camera": "no libcamera",
        "screen": "cannot draw",
        "microphone": "no microphone",
        "button": "reads as pressed",
        "led": "GPIO busy",
    }
    assert select_parts(checks, "failed") == set(expected)
    assert all(cause in checks[part]["detail"] for part, cause in expected.items())
    assert select_parts(checks, "skipped") == {
        "codec",
        "light",
        "exposures",
        "speed",
        "state_key",
        "numbering",
    }


def test_moved_rig_fails_only_exposures(device):
    results_by_part = run_optics_checks(
        Config(sim=SimSettings(screen_down_px=90)), StateDirectory(device.state_directory)
    )
    assert [part for part, result in results_by_part.items() if result.verdict != "ok"] == [
        "exposures"
    ]
    assert "calibrate again" in results_by_part["exposures"].fix


@pytest.mark.filterwarnings("ignore:setDaemon:DeprecationWarning")
@pytest.mark.parametrize("xvfb", ["320x240"], indirect=True)
@pytest.mark.slow
def test_unresponsive_mask_fails_before_calibration(xvfb, camera_board, pins):
    camera_board.scene = lambda start: xvfb.read_pixels()[:, 120, 160] / 255 * 0.7
    results_by_part = run_optics_checks(
        Config(screen=ScreenConfig("x11"), mask=MaskConfig(settle_seconds=0)), None
    )
    assert [result.verdict for result in results_by_part.values()] == ["ok"] * 3 + ["failed"] + [
        "skipped"
    ] * 2
    assert "closing the mask does not dim" in results_by_part["light"].detail


def test_muted_microphone_fails(pulseaudio):
    results = ResultCollector(lambda _: None)
    assert not results.run_check("microphone", lambda: audio.check_microphone("pulse"))
    assert results.results[0].detail == "it delivers pure silence"


def test_slow_codec_and_full_disk_fail(tmp_path, monkeypatch):
    quantize, clock = Codec.quantize_latents, [0.0]

    def quantize_slowly(codec, latents):
        clock[0] += 1.5
        return quantize(codec, latents)

    monkeypatch.setattr(Codec, "quantize_latents", quantize_slowly)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    with pytest.raises(ModelError, match=r"1\.50 s .* too slow"):
        codec_check.check_codec("lite", audio_seconds=1)
    with pytest.raises(LmicError, match="MB is free"):
        system.check_output_directory(tmp_path / "new", 10**12)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("controllers", "message"),
    [("cpu memory", "service stays out"), ("cpu", "even by the service")],
)
def test_swap_warning_names_affected_processes(tmp_path, controllers, message):
    paths = swaps_path, controllers_path = tmp_path / "swaps", tmp_path / "controllers"
    controllers_path.write_text(controllers)
    swaps_path.write_text("Filename Type\n")
    assert system.check_swap(*paths) == "none"
    swaps_path.write_text("Filename Type\n/var/swap file\n")
    with pytest.raises(CheckWarning, match=message):
        system.check_swap(*paths)
