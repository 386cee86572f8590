"""`record --input` and `models roundtrip` on damaged, silent, piped and multi-track input."""

import json
import os
import pty
import re
import signal
import subprocess
import termios
from contextlib import suppress

import numpy as np
import pytest
import soundfile

from edge import api
from tests.support.audio_files import TrackSpec, encode_audio, mux_tracks, write_to_file
from tests.support.device import CLI_COMMAND, load_speech, run_cli, run_cli_json

SPEECH = load_speech(2)


def decode_bundle(bundle, device):
    api.play(bundle, device.key, bundle.with_suffix(".wav"))
    return soundfile.read(bundle.with_suffix(".wav"))[0]


def test_truncated_input_is_recorded_and_reported(device, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.2, len(SPEECH))
    path = write_to_file(tmp_path, encode_audio(np.c_[noise, SPEECH - 0.055])[:-32000])
    home = device.copy_state(tmp_path, "[audio]\nchannel = 2\n").state_directory
    record = ["record", "--input", path, "--home", home, "-o"]
    result = run_cli(*record, tmp_path / "cut.lmic", "--json", expected_exit_code=3)
    assert "lacks 0.50 s from 1.50 s on" in result.stderr and "only channel 2" in result.stderr
    assert not json.loads(result.stdout)["silent"]
    run_cli(
        "models",
        "roundtrip",
        path,
        "--channel",
        2,
        "-o",
        tmp_path / "codec.wav",
        expected_exit_code=3,
    )
    decoded = decode_bundle(tmp_path / "cut.lmic", device)
    np.testing.assert_array_equal(decoded, soundfile.read(tmp_path / "codec.wav")[0])
    assert len(decoded) == 24000 and abs(decoded.mean()) < 0.002 and decoded.std() < 0.15
    assert run_cli_json(*record, tmp_path / "start.lmic", "--seconds", 1)["audio_seconds"] == 1


def test_pure_silence_is_reported(device, tmp_path):
    path = write_to_file(tmp_path, encode_audio(np.full(22050, -0.055), 44100))
    record = ["record", "--input", path, "--home", device.state_directory, "-o"]
    assert "pure silence" in run_cli(*record, tmp_path / "a.lmic").stdout
    assert run_cli_json(*record, tmp_path / "b.lmic")["silent"]


def test_sigint_keeps_piped_audio(device, tmp_path):
    header = encode_audio(np.zeros(0))
    command = [
        *CLI_COMMAND,
        "record",
        "--input",
        "-",
        "--home",
        device.state_directory,
        "--json",
        "-o",
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, tmp_path / "a.lmic"], **pipes) as process:
        process.stdin.write(header + encode_audio(load_speech(5))[len(header) :])
        process.stdin.flush()
        while not (tmp_path / "a.lmic").exists():
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.05)
        # As in a terminal, the writer is interrupted too.
        process.send_signal(signal.SIGINT)
        out = process.communicate(timeout=60)[0]
    assert process.returncode == 0 and json.loads(out)["audio_seconds"] == 5


@pytest.mark.parametrize("command", [["record", "--input"], ["models", "roundtrip"]])
def test_progress_shows_total_and_remaining_time(device, tmp_path, command):
    path = write_to_file(tmp_path, encode_audio(SPEECH, container="FLAC"))
    pty_master, pty_slave = pty.openpty()
    termios.tcsetwinsize(pty_slave, (24, 80))
    out = tmp_path / ("a.lmic" if command[0] == "record" else "a.wav")
    arguments = [*CLI_COMMAND, "--home", device.state_directory, *command, path, "-o", out]
    environment = os.environ | {"TQDM_MININTERVAL": "0"}
    output = b""
    with subprocess.Popen(arguments, stderr=pty_slave, env=environment), suppress(OSError):
        os.close(pty_slave)
        while chunk := os.read(pty_master, 4096):
            output += chunk
    os.close(pty_master)
    assert re.search(rb"\d/2 s \[\d\d:\d\d, \d\d:\d\d left\]", output)


@pytest.mark.parametrize("command", [["record", "--input"], ["models", "roundtrip"]])
def test_track_option_and_skipped_track_warning(device, tmp_path, command):
    tracks = [
        TrackSpec(SPEECH[:8000], "pcm_s16le"),
        TrackSpec(SPEECH, "pcm_mulaw"),
        TrackSpec(SPEECH[16000:], "pcm_s16le"),
    ]
    path = write_to_file(tmp_path, mux_tracks("mov", tracks).replace(b"ulaw", b"zzzz"))
    suffix = ".lmic" if command[0] == "record" else ".wav"
    arguments = ["--home", device.state_directory, *command, path, "-o"]
    result = run_cli(*arguments, tmp_path / f"all{suffix}", "--json")
    assert json.loads(result.stdout)["audio_seconds"] == 1
    assert "warning: skipped audio track 2" in result.stderr
    assert (
        run_cli_json(*arguments, tmp_path / f"first{suffix}", "--track", 1)["audio_seconds"] == 0.5
    )
