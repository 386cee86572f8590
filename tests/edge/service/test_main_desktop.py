"""`lmic-edge run` with a simulated enrollment, on a computer without GPIO."""

import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import pytest
import soundfile

from edge.config import Config
from edge.device.state import StateDirectory
from edge.errors import HardwareError, InputError
from edge.rig.sim.rig import create_simulated_rig
from edge.service import main as service
from edge.service.status_file import StatusFile
from edge.sim_config import SimSettings
from tests.support.device import CLI_COMMAND, load_speech, run_cli
from tests.support.playback import correlate_spectrograms, decode_bundle, wait_until

CONFIG = '[audio]\nmicrophone = "pulse"\n[controls]\nmode = "hold"\n'


@contextmanager
def start_service(home, *options, stdin):
    command = [*CLI_COMMAND, "run", "--home", home, *options]
    with subprocess.Popen(command, stdin=stdin, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def read_led_state(process):
    return next(
        line[8:].split()[0].rstrip(":") for line in process.stderr if line.startswith("LED")
    )


def test_enter_key_records_and_terminal_shows_led(device, tmp_path, pulseaudio):
    home = device.copy_state(tmp_path, CONFIG).state_directory
    soundfile.write(tmp_path / "words.wav", speech_samples := load_speech(2)[4000:], 16000)
    keyboard, terminal = pty.openpty()
    with start_service(home, stdin=terminal) as process:
        assert read_led_state(process) == "ready"
        os.write(keyboard, b"\r")
        assert read_led_state(process) == "recording"
        pulseaudio.play_file(tmp_path / "words.wav").wait()
        time.sleep(0.2)
        os.write(keyboard, b"\r")
        assert [read_led_state(process), read_led_state(process)] == ["finishing", "ready"]
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 0
    os.close(keyboard)
    os.close(terminal)
    decoded, result = decode_bundle(*(home / "recordings").iterdir(), device.key)
    assert result.verdict == "complete" and result.simulated and not result.unattested
    assert correlate_spectrograms(decoded, speech_samples)[1] > 0.7


def test_end_of_input_exits_after_exposing_backlog(device, tmp_path, pulseaudio):
    home = device.copy_state(tmp_path, CONFIG).state_directory
    with start_service(home, stdin=subprocess.PIPE) as process:
        assert read_led_state(process) == "ready"
        print(file=process.stdin, flush=True)
        time.sleep(0.7)
        process.communicate("\n", timeout=60)
    result = decode_bundle(*(home / "recordings").iterdir(), device.key)[1]
    assert (process.returncode, result.verdict) == (0, "complete") and not result.unattested


@pytest.mark.parametrize("xvfb", ["1124x412"], indirect=True)
def test_window_shows_screen_and_sensor(device, tmp_path, pulseaudio, xvfb):
    def read_window_panels():
        pixels = xvfb.read_pixels().astype(int)[:, 40:]
        return pixels[..., :608], pixels[..., 620:]

    home = device.copy_state(tmp_path, CONFIG).state_directory
    with start_service(home, "--window", stdin=subprocess.PIPE) as process:
        assert read_led_state(process) == "ready"
        assert not any(panel.any() for panel in read_window_panels())
        print(file=process.stdin, flush=True)
        wait_until(lambda: all(panel.any() for panel in read_window_panels()))
        screen, sensor = read_window_panels()
        assert set(np.unique(screen)) == {0, 255} and len(np.unique(sensor)) > 100
        wait_until(
            lambda: all(
                (a != b).any() for a, b in zip(read_window_panels(), (screen, sensor), strict=True)
            )
        )


def test_window_requires_display(device, tmp_path):
    headless_environment = dict.fromkeys(["DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER"])
    log = run_cli(
        "run",
        "--window",
        "--home",
        device.copy_state(tmp_path).state_directory,
        env=headless_environment,
        expected_exit_code=1,
    ).stderr
    assert "cannot open a window" in log and "leave out --window" in log


def test_missing_enrollment_is_reported(tmp_path):
    assert (
        "no device is enrolled" in run_cli("run", "--home", tmp_path, expected_exit_code=1).stderr
    )


@pytest.mark.parametrize(("rig_name", "is_simulated"), [("pi", True), ("plugged-in", False)])
def test_real_rig_never_uses_desktop_controls(
    device, tmp_path, monkeypatch, rig_name, is_simulated
):
    home = StateDirectory(device.copy_state(tmp_path).state_directory)
    home.save_enrollment(replace(home.load_enrollment(), rig_name=rig_name))
    rig = replace(create_simulated_rig(SimSettings(), device.seed)[0], simulated=is_simulated)
    monkeypatch.setattr(service, "open_rig", lambda *_: nullcontext(rig))
    monkeypatch.setitem(sys.modules, "RPi.GPIO", None)
    with pytest.raises(HardwareError, match=r"RPi\.GPIO"), ExitStack() as stack:
        service.run_with_devices(stack, home, Config(), False, lambda: True, StatusFile(home.path))
    with pytest.raises(InputError, match="only simulated"), ExitStack() as stack:
        service.run_with_devices(stack, home, Config(), True, lambda: True, StatusFile(home.path))
