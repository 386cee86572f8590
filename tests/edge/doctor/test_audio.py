"""Tests of the microphone check."""

import numpy as np
import pytest
import soundfile

from edge.doctor import audio
from edge.doctor.results import ResultCollector
from tests.support.device import load_speech

SPEECH = load_speech(2)[16000:]
HISS, OTHER_HISS = np.random.default_rng(0).normal(0, 1, (2, 16000))
TIMES = np.arange(16000) / 16000


def run_microphone_check(name="", channel=0):
    results = ResultCollector(lambda _: None)
    results.run_check("microphone", lambda: audio.check_microphone(name, channel))
    return results.results[0]


@pytest.mark.parametrize(
    ("rows", "channel", "verdict", "expected_text"),
    [
        ([SPEECH, 0 * HISS], 0, "ok", "dBFS, channel 2 silent"),
        ([SPEECH, 1e-4 * HISS], 0, "ok", "channel 2 peak -68 dBFS"),
        ([0.1 * np.sin(3000 * TIMES), 1e-4 * HISS], 0, "ok", "channel 1 peak -20 dBFS"),
        ([0.01 * HISS, 0.01 * OTHER_HISS], 0, "ok", "channel 1 peak"),
        ([SPEECH, 0.2 * HISS], 0, "warning", "2 holds only noise; set channel = 1"),
        ([0.1 * np.sin(314 * TIMES), SPEECH], 0, "warning", "set channel = 2"),
        ([0.2 * HISS, 1e-3 * OTHER_HISS], 0, "warning", "set channel = 2"),
        ([SPEECH, 0.2 * HISS], 1, "ok", "channel 2 peak"),
        ([SPEECH, 0 * HISS], 2, "failed", "set channel = 1"),
        ([0 * HISS - 0.055], 0, "failed", "pure silence"),
        ([5e-5 * HISS - 0.055], 0, "warning", "very quiet"),
        ([(9 * SPEECH).clip(-1, 1)], 0, "warning", "clips"),
    ],
)
def test_channel_levels_give_expected_verdict(monkeypatch, rows, channel, verdict, expected_text):
    channels = [
        audio.ChannelLevels.from_samples(number, row, 16000) for number, row in enumerate(rows, 1)
    ]
    monkeypatch.setattr(audio, "_measure_channels", lambda name, channel: (channels, 0))
    result = run_microphone_check(channel=channel)
    assert result.verdict == verdict and expected_text in f"{result.detail}; {result.fix}"


def test_floating_input_of_live_device_is_detected(pulseaudio, tmp_path):
    """https://github.com/makerportal/rpi_i2s/issues/2"""
    soundfile.write(
        tmp_path / "card.wav", np.c_[np.resize(0.2 * HISS, 160000), load_speech(10)], 16000
    )
    with pulseaudio.play_file(tmp_path / "card.wav") as player:
        try:
            run_microphone_check("pulse")  # This first check gives the playback time to start.
            assert "set channel = 2" in run_microphone_check("pulse").fix
        finally:
            player.kill()
