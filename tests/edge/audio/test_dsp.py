import numpy as np
import pesq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.audio.dsp import downmix_blocks
from edge.audio.files import read_audio
from edge.errors import InputError
from tests.support.audio_files import encode_audio, mux_audio, read_samples, write_to_file
from tests.support.device import apply_codec_round_trip, load_speech

SPEECH = load_speech(6)
HISS = np.random.default_rng(0).normal(0, 1, len(SPEECH)).astype(np.float32)


def downmix_channels(*channels):
    return np.concatenate(list(downmix_blocks([np.array(channels, np.float32)], 16000)))


def measure_error_db(actual, expected):
    return 20 * np.log10(np.std(actual - expected) / expected.std() + 1e-12)


def test_clean_input_downmixes_to_mean():
    np.testing.assert_array_equal(downmix_channels(SPEECH), SPEECH)
    np.testing.assert_array_equal(downmix_channels(SPEECH, SPEECH), SPEECH)
    other = 0.7 * SPEECH[::-1]
    np.testing.assert_allclose(downmix_channels(SPEECH, other), (SPEECH + other) / 2, atol=1e-7)


@pytest.mark.parametrize(
    "channels",
    [
        [SPEECH, 0 * HISS],
        [1e-4 * HISS, SPEECH],
        [0 * HISS - 1, SPEECH, 1e-4 * HISS + 0.05, 0 * HISS, SPEECH, 0 * HISS],
        [SPEECH, -SPEECH],
        [SPEECH, -SPEECH, -SPEECH, SPEECH, 0 * HISS],
    ],
    ids=["zeros", "hiss", "stuck", "opposed", "all"],
)
def test_dead_and_inverted_channels_preserve_speech(channels):
    assert measure_error_db(downmix_channels(*channels), SPEECH) < -40


def test_alternating_talkers_on_separate_channels_are_kept():
    first = np.arange(len(SPEECH)) < 48000
    actual = downmix_channels(SPEECH * first, 0.03 * SPEECH * ~first)
    assert actual[:48000].std() > 0.9 * SPEECH[:48000].std()
    assert actual[48000:].std() > 0.45 * 0.03 * SPEECH[48000:].std()


def test_channel_dropout_or_inversion_midstream():
    long_speech = load_speech(16)
    for gain in (0, -1):
        actual = downmix_channels(
            long_speech, long_speech * np.where(np.arange(len(long_speech)) < 96000, 1, gain)
        )
        assert measure_error_db(actual[:48000], long_speech[:48000]) < -40
        assert measure_error_db(actual[160000:], long_speech[160000:]) < -40


@pytest.mark.parametrize("offset", [-0.055, 0.002, 0.4])
def test_dc_offset_is_removed_from_first_sample(offset):
    assert np.abs(downmix_channels(0.05 * SPEECH + offset) - 0.05 * SPEECH).max() < 3e-5
    assert not downmix_channels(0 * SPEECH + offset).any()


def test_silence_before_dc_offset_is_preserved():
    actual = downmix_channels(np.r_[np.zeros(16000), 0.05 * SPEECH - 0.055])
    assert np.abs(actual - np.r_[np.zeros(16000), 0.05 * SPEECH]).max() < 3e-5


@pytest.mark.slow
def test_dc_offset_does_not_lower_pesq(tmp_path):
    """https://github.com/esphome/esphome/issues/8751"""
    quiet = SPEECH * 10 ** (-55 / 20) / SPEECH.std()
    clean, corrected = (
        read_samples(write_to_file(tmp_path, encode_audio(quiet + offset, subtype="PCM_24")))
        for offset in (0, -0.055)
    )
    scores = [
        pesq.pesq(16000, quiet, apply_codec_round_trip(actual), "wb")
        for actual in (clean, corrected, quiet - 0.055)
    ]
    assert abs(scores[1] - scores[0]) < 0.1 < scores[0] - scores[2]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, len(SPEECH)), max_size=12))
def test_downmix_is_independent_of_block_boundaries(boundaries):
    channels = np.array([SPEECH + 0.1, 0.01 * HISS - 0.2 * SPEECH])
    blocks = np.split(channels, sorted(boundaries), axis=1)
    np.testing.assert_array_equal(
        np.concatenate(list(downmix_blocks(blocks, 16000))), downmix_channels(*channels)
    )


def test_channel_selection(tmp_path):
    path = write_to_file(tmp_path, encode_audio(np.c_[0.1 * HISS, SPEECH], subtype="FLOAT"))
    np.testing.assert_array_equal(read_samples(path, 2), SPEECH)
    with pytest.raises(InputError, match="no channel 3: it has 2"):
        read_samples(path, 3)
    assert read_audio(path, 16000, default_channel=2).channel == 2
    assert read_audio(path, 16000, default_channel=3).channel == 0
    assert read_audio(path, 16000, 0, default_channel=2).channel == 0


def test_many_planar_channels(tmp_path):
    data = mux_audio(SPEECH[:16000], "nut", "pcm_s16le_planar", 16000, channels=16)
    np.testing.assert_allclose(
        read_samples(write_to_file(tmp_path, data)), SPEECH[:16000], atol=1e-6
    )
