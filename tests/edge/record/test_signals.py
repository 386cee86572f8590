"""Stop signals sent to `record` and `run`."""

import json
import os
import pty
import signal
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import numpy as np
import pytest

from edge.record.signals import StopRequest
from tests.support.audio_files import encode_audio
from tests.support.device import CLI_COMMAND, apply_codec_round_trip, load_speech
from tests.support.playback import decode_bundle, wait_until
from tests.support.pulseaudio import pulseaudio

__all__ = ["pulseaudio"]

STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
MICROPHONE_CONFIG = '[audio]\nmicrophone = "pulse"\n'
TIMEOUT_SECONDS = 90


@contextmanager
def start_command(*arguments, sighup_handler=signal.SIG_DFL, **options):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | options
    with subprocess.Popen(
        [*CLI_COMMAND, *arguments],
        preexec_fn=lambda: signal.signal(signal.SIGHUP, sighup_handler),
        **options,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def encode_wav_stream(samples):
    """Return WAV bytes with no length in the header, as a live writer produces them."""
    header = encode_audio(np.zeros(0))
    return header + encode_audio(samples)[len(header) :]


def write_until_consumed(pipe, data):
    """Write `data`, and return once the reader has taken all but a pipe buffer of it."""
    pipe.write(data)
    pipe.flush()


def assert_complete(device, path, sample_count):
    decoded, result = decode_bundle(path, device.key)
    assert (len(decoded), result.verdict, result.lost) == (sample_count, "complete", [])


@pytest.mark.parametrize("number", STOP_SIGNALS, ids=lambda number: number.name)
def test_signal_keeps_all_audio_of_open_standard_input(device, tmp_path, number):
    path = tmp_path / "a.lmic"
    with start_command(
        "record", "--input", "-", "--home", device.state_directory, "-o", path
    ) as process:
        write_until_consumed(process.stdin, encode_wav_stream(load_speech(5)))
        process.send_signal(number)
        assert process.wait(TIMEOUT_SECONDS) == 0
    assert_complete(device, path, 5 * 16000)


def test_repeated_signals_keep_audio_of_fifo_before_first_block(device, tmp_path):
    """The reader holds back more than these 2.5 s, so no bundle exists yet."""
    fifo, path = tmp_path / "fifo", tmp_path / "a.lmic"
    os.mkfifo(fifo)
    with (
        start_command(
            "record", "--input", fifo, "--home", device.state_directory, "-o", path
        ) as process,
        fifo.open("wb") as pipe,
    ):
        write_until_consumed(pipe, encode_wav_stream(load_speech(2.5)))
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            process.send_signal(number)
        assert process.wait(TIMEOUT_SECONDS) == 0
    assert_complete(device, path, 40000)


def test_sigterm_keeps_compressed_audio_of_open_pipe(device, tmp_path):
    path = tmp_path / "a.lmic"
    noise = np.random.default_rng(0).normal(0, 0.1, 3 * 16000)
    with start_command(
        "record", "--input", "-", "--home", device.state_directory, "-o", path
    ) as process:
        write_until_consumed(process.stdin, encode_audio(noise, container="FLAC"))
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 0
    assert_complete(device, path, len(noise))


def test_sigterm_ends_recording_while_writer_continues(device, tmp_path):
    def write_silence():
        with suppress(BrokenPipeError):
            while process.poll() is None:
                process.stdin.write(bytes(32))
                time.sleep(0.01)

    path = tmp_path / "a.lmic"
    command = ["record", "--input", "-", "--home", device.state_directory, "--json", "-o", path]
    with start_command(*command, bufsize=0) as process:
        write_until_consumed(process.stdin, encode_wav_stream(load_speech(3)))
        (writer := threading.Thread(target=write_silence)).start()
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 0
        writer.join()
        assert json.load(process.stdout)["audio_seconds"] >= 3


def test_closed_terminal_keeps_all_audio(device, tmp_path):
    path = tmp_path / "a.lmic"
    master, terminal = pty.openpty()
    command = ["record", "--input", "-", "--home", device.state_directory, "-o", path]
    with start_command(*command, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        write_until_consumed(process.stdin, encode_wav_stream(load_speech(5)))
        os.close(master)
        process.send_signal(signal.SIGHUP)
        process.wait(TIMEOUT_SECONDS)
    assert_complete(device, path, 5 * 16000)


def test_record_ignores_sighup_under_nohup(device, tmp_path):
    path, data = tmp_path / "a.lmic", encode_wav_stream(load_speech(5))
    command = ["record", "--input", "-", "--home", device.state_directory, "-o", path]
    with start_command(*command, sighup_handler=signal.SIG_IGN) as process:
        write_until_consumed(process.stdin, data[:-1000])
        wait_until(path.exists, TIMEOUT_SECONDS)
        process.send_signal(signal.SIGHUP)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(3)
        process.communicate(data[-1000:], TIMEOUT_SECONDS)
    assert process.returncode == 0
    assert_complete(device, path, 5 * 16000)


def test_service_ignores_sighup_under_nohup(device, tmp_path, pulseaudio):
    home = device.copy_state(tmp_path, MICROPHONE_CONFIG).state_directory
    options = {"sighup_handler": signal.SIG_IGN, "stderr": subprocess.PIPE}
    with start_command("run", "--home", home, **options) as process:
        assert any(line.startswith(b"ready") for line in process.stderr)
        process.send_signal(signal.SIGHUP)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(2)
        process.terminate()
        assert process.wait(TIMEOUT_SECONDS) == 0


@pytest.mark.parametrize("number", STOP_SIGNALS, ids=lambda number: number.name)
def test_signal_keeps_microphone_audio_up_to_signal(device, tmp_path, pulseaudio, number):
    home, path = device.copy_state(tmp_path, MICROPHONE_CONFIG).state_directory, tmp_path / "a.lmic"
    with start_command("record", "--home", home, "-o", path, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline().startswith(b"Recording")
        start_time = time.monotonic()
        time.sleep(1)
        elapsed_seconds = time.monotonic() - start_time
        process.send_signal(number)
        assert process.wait(TIMEOUT_SECONDS) == 0
    decoded, result = decode_bundle(path, device.key)
    assert result.verdict == "complete" and len(decoded) / 16000 > elapsed_seconds - 0.15


def test_sigterm_bypasses_optics_after_grace_period(device, tmp_path):
    recorder, stop = device.create_recorder()[0], StopRequest(grace_seconds=0)
    stop.is_recording = True
    stop.handle_signal(signal.SIGTERM)
    encoder_queue = recorder.start_encoding([load_speech(2)], is_live=False, stop_request=stop)
    recorded = recorder.store_bundle(encoder_queue, tmp_path / "a.lmic")
    assert (recorded.exposures, recorded.rescued_seconds) == (0, pytest.approx(2))
    np.testing.assert_array_equal(
        decode_bundle(recorded.path, device.key)[0], apply_codec_round_trip(load_speech(2))
    )


def test_only_sigint_escalates():
    stop = StopRequest(grace_seconds=3600)
    with pytest.raises(KeyboardInterrupt):
        stop.handle_signal(signal.SIGTERM)
    stop.is_recording, states = True, []
    for number in [signal.SIGINT, *[signal.SIGTERM, signal.SIGHUP] * 2, *[signal.SIGINT] * 2]:
        stop.handle_signal(number)
        states.append((stop.is_requested, stop.should_bypass_optics(), stop.is_aborted))
    assert states == [(True, False, False)] * 5 + [(True, True, False), (True, True, True)]
