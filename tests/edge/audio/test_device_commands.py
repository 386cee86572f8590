"""`record` and `play` as processes, on PortAudio's real streams."""

import json
import os
import pty
import signal
import subprocess
import termios
import time
from contextlib import suppress

import numpy as np
import pytest
import soundfile

from edge import api
from edge.audio.devices import Microphone
from tests.support.device import (
    CLI_COMMAND,
    PASSPHRASE,
    apply_codec_round_trip,
    load_speech,
    run_cli,
)
from tests.support.faults import record_samples
from tests.support.playback import correlate_spectrograms, decode_bundle

SPEECH = load_speech(1.5)[4000:]


@pytest.fixture
def home(device, tmp_path):
    soundfile.write(tmp_path / "words.wav", SPEECH, 16000)
    return device.copy_state(
        tmp_path, '[audio]\nmicrophone = "pulse"\nloudspeaker = "pulse"\n'
    ).state_directory


@pytest.mark.parametrize("options", [["--seconds", "2.5"], []], ids=["seconds", "ctrl-c"])
def test_record_captures_microphone_audio(device, home, tmp_path, pulseaudio, options):
    command = [*CLI_COMMAND, "record", "--home", home, "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert b"Recording" in process.stderr.readline()
            pulseaudio.play_file(tmp_path / "words.wav").wait()
            if not options:
                time.sleep(0.5)
                process.send_signal(signal.SIGINT)
            stdout, stderr = process.communicate(timeout=30)
        finally:
            process.kill()
    assert process.returncode == 0, stderr
    decoded, result = decode_bundle(json.loads(stdout)["bundle"], device.key)
    assert result.verdict == "complete" and result.optics_match and not result.unattested
    assert len(decoded) == 40000 or not options
    assert correlate_spectrograms(decoded, SPEECH)[1] > 0.7


def test_play_outputs_to_loudspeaker(device, home, tmp_path, pulseaudio):
    api.record_file(tmp_path / "words.wav", tmp_path / "words.lmic", home=home)
    with Microphone("pulse", 16000) as microphone:
        run_cli("play", tmp_path / "words.lmic", "--psf", device.key_path, "--home", home)
        end_time, blocks = time.monotonic(), [microphone.read(5)]
        while blocks[-1].end_time < end_time + 0.2:
            blocks.append(microphone.read(5))
    decoded = np.concatenate([block.samples for block in blocks])
    assert correlate_spectrograms(decoded, apply_codec_round_trip(SPEECH, "lite-2", 16))[1] > 0.9


def test_loudspeaker_playback_shows_position(device, tmp_path, pulseaudio):
    home = device.copy_state(tmp_path, '[audio]\nloudspeaker = "pulse"\n').state_directory
    bundle = record_samples(device.create_recorder()[0], load_speech(3), tmp_path / "a.lmic").path
    pty_master, pty_slave = pty.openpty()
    termios.tcsetwinsize(pty_slave, (24, 80))
    play = ["play", bundle, "--psf", device.key_path, "--home", home, "--start", "1"]
    environment = os.environ | {"LMIC_PASSPHRASE": PASSPHRASE}
    subprocess.run([*CLI_COMMAND, *play], stderr=pty_slave, env=environment, check=True, timeout=60)
    os.close(pty_slave)
    displayed = b""
    with os.fdopen(pty_master, "rb", buffering=0) as output, suppress(OSError):
        while chunk := output.read(4096):
            displayed += chunk
    assert displayed.index(b"a.lmic, 0:01 of 0:03") < displayed.index(b"a.lmic, 0:02 of 0:03")
