"""`lmic-edge run` as a process, with PortAudio and the GPIO driver."""

import re
import subprocess
import time
from contextlib import contextmanager
from dataclasses import replace

import pytest
import soundfile

from edge.device.state import StateDirectory
from tests.support.device import CLI_COMMAND, load_speech, run_cli, run_cli_json
from tests.support.playback import correlate_spectrograms, decode_bundle, wait_until

CONFIG = '[audio]\nmicrophone = "pulse"\n'


@contextmanager
def start_service(home, systemd):
    command = [*CLI_COMMAND, "run", "--home", home]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: "READY=1" in systemd.messages or process.poll() is not None)
            yield process
        finally:
            process.kill()


def terminate_service(process):
    process.terminate()
    log = process.communicate(timeout=30)[1]
    assert process.returncode == 0, log
    return log


def test_button_press_records_speech(device, tmp_path, pins, pulseaudio, systemd):
    home = device.copy_state(tmp_path, CONFIG).state_directory
    earlier_samples, speech_samples = load_speech(4)[-16000:], load_speech(2)[4000:]
    soundfile.write(tmp_path / "earlier.wav", earlier_samples, 16000)
    soundfile.write(tmp_path / "words.wav", speech_samples, 16000)
    with start_service(home, systemd) as process:
        pulseaudio.play_file(tmp_path / "earlier.wav").wait()
        time.sleep(0.3)
        press_time = pins.press_button()
        player = pulseaudio.play_file(tmp_path / "words.wav")
        systemd.wait_for_status("recording")
        pins.release_button()
        player.wait()
        time.sleep(0.2)
        stop_time = pins.click_button()
        systemd.wait_for_status("ready")
        log = terminate_service(process)

    [path] = (home / "recordings").iterdir()
    decoded, result = decode_bundle(path, device.key)
    assert result.verdict == "complete" and result.optics_match and not result.unattested
    assert len(decoded) / 16000 == pytest.approx(stop_time - press_time, abs=0.1)
    assert (
        correlate_spectrograms(decoded, speech_samples)[1]
        > 0.7
        > 0.5
        > correlate_spectrograms(decoded, earlier_samples)[1]
    )

    led_history = pins.read_output_history()
    assert [level for timestamp, level in led_history if timestamp < stop_time][-1] == 1
    assert not [
        timestamp for timestamp, _ in led_history if press_time + 0.7 < timestamp < stop_time
    ]
    assert led_history[-1][1] == 0
    assert systemd.statuses == ["ready", "recording", "finishing", "ready"]
    assert {"WATCHDOG=1", "STOPPING=1"} <= set(systemd.messages)
    assert re.fullmatch(
        r"the optics are simulated.*\nthe link carries 16 kbit/s at .*\nready: .*\nrecording\n"
        r"stored \S+: [\d.]+ s of audio, 0.0 s of it as rescue records\nstopping\n",
        log,
    )
    names = {file.name for file in home.rglob("*") if file.is_file()}
    assert names == {
        "lmic.toml",
        "enrolment.json",
        "signing.key",
        "sequence.json",
        "status.json",
        path.name,
    }


def test_unplugged_microphone_records_gap_and_reports_fault(
    device, tmp_path, pins, pulseaudio, systemd
):
    home = device.copy_state(tmp_path, CONFIG + '[controls]\nmode = "hold"\n').state_directory
    soundfile.write(tmp_path / "words.wav", speech_samples := load_speech(1.5)[4000:], 16000)
    with start_service(home, systemd) as process:
        press_time = pins.press_button()
        time.sleep(0.6)
        pulseaudio.stop()
        unplug_time = time.monotonic()
        assert "microphone" in systemd.wait_for_status("fault")
        fault_time = time.monotonic()
        pulseaudio.start()
        systemd.wait_for_status("recording")
        reconnect_time = time.monotonic()
        pulseaudio.play_file(tmp_path / "words.wav").wait()
        time.sleep(0.2)
        end_time = time.monotonic()
        log = terminate_service(process)

    assert (
        sum(fault_time < timestamp < reconnect_time for timestamp, _ in pins.read_output_history())
        >= 5
    )
    assert "plug it in again" in log and "the microphone fault has cleared" in log
    decoded, result = decode_bundle(*(home / "recordings").iterdir(), device.key)
    assert result.report.verdict == "complete" and not result.lost
    [gap] = result.gaps
    assert gap == pytest.approx((unplug_time - press_time, reconnect_time - press_time), abs=0.5)
    assert len(decoded) / 16000 == pytest.approx(end_time - press_time, abs=0.3)
    offset_seconds, correlation = correlate_spectrograms(decoded, speech_samples)
    assert offset_seconds > gap[1] and correlation > 0.7


def test_missing_camera_exits_and_shows_fault_pattern(device, tmp_path, pins, systemd):
    home = StateDirectory(device.copy_state(tmp_path).state_directory)
    enrollment = home.load_enrollment()
    home.save_enrollment(replace(enrollment, rig_name="pi"))
    library = tmp_path / "picamera2.py"
    library.write_text("class Picamera2:\n    global_camera_info = staticmethod(list)\n")
    log = run_cli("run", "--home", home.path, expected_exit_code=1, cwd=tmp_path).stderr
    assert "error: camera 0 is not connected" in log and "ribbon cable" in log
    assert len(pins.read_output_history()) > 8
    assert systemd.messages == []
    report = run_cli_json("status", "--home", home.path)
    assert report["state"] == "stopped" and "camera 0 is not connected" in report["faults"][0]


def test_service_needs_state_key_only_at_start(
    device, tmp_path, pins, pulseaudio, systemd, state_key_path
):
    removed_path = state_key_path.with_name("removed.key")
    home = device.copy_state(tmp_path, CONFIG).encrypt_state(state_key_path).state_directory
    state_key_path.rename(removed_path)
    soundfile.write(tmp_path / "speech.wav", load_speech(1)[4000:], 16000)
    with start_service(home, systemd) as process:
        assert "state key" in systemd.wait_for_status("fault")
        pins.click_button()
        wait_until(lambda: systemd.messages.count("WATCHDOG=1") >= 3)
        assert len(pins.read_output_history()) > 8
        assert "state key" in run_cli_json("status", "--home", home)["faults"][0]
        removed_path.rename(state_key_path)
        systemd.wait_for_status("ready")
        state_key_path.unlink()
        pins.click_button()
        systemd.wait_for_status("recording")
        pulseaudio.play_file(tmp_path / "speech.wav").wait()
        pins.click_button()
        systemd.wait_for_status("ready")
        log = terminate_service(process)

    assert log.count("fault: ") == 1 and "the state key fault has cleared" in log
    [path] = (home / "recordings").iterdir()
    result = decode_bundle(path, device.key)[1]
    assert result.verdict == "complete" and not result.unattested


def test_service_stops_cleanly_while_state_key_is_missing(
    device, tmp_path, systemd, state_key_path
):
    home = device.copy_state(tmp_path).encrypt_state(state_key_path).state_directory
    state_key_path.unlink()
    with start_service(home, systemd) as process:
        systemd.wait_for_status("fault")
        assert "state key" in terminate_service(process)
