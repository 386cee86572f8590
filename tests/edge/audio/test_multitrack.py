"""Files with several audio tracks."""

import tracemalloc

import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.audio.files import read_audio
from edge.audio.multitrack import mix_tracks
from edge.errors import IncompleteError, InputError
from tests.support.audio_files import TrackSpec, mux_tracks, read_samples, write_to_file
from tests.support.device import load_speech

RATE = 16000
FIRST = 0.4 * load_speech(4) / np.abs(load_speech(4)).max()
SECOND = FIRST[::-1].copy()
SILENCE = np.zeros_like(FIRST)


def mix_arrays(*tracks):
    return np.concatenate(list(mix_tracks([[track] for track in tracks], RATE)))


def measure_error_db(actual, expected):
    return 20 * np.log10(np.std(actual[: len(expected)] - expected) / expected.std() + 1e-12)


def measure_gain(actual, reference):
    return actual[: len(reference)] @ reference / (reference @ reference)


def mux_lossless(*tracks):
    return mux_tracks("mov", [TrackSpec(samples, "pcm_s16le") for samples in tracks])


def mux_with_unknown_codec(position):
    tracks = [TrackSpec(FIRST, "pcm_s16le")]
    tracks.insert(position, TrackSpec(SECOND, "pcm_mulaw"))
    return mux_tracks("mov", tracks).replace(b"ulaw", b"zzzz")


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mp4", "aac"),
        ("mov", "alac"),
        ("matroska", "flac"),
        ("webm", "libopus"),
        ("ogg", "libopus"),
    ],
)
@pytest.mark.slow
def test_talkers_on_separate_tracks_keep_their_levels(source, container, codec):
    first, second = np.r_[FIRST, SILENCE], np.r_[SILENCE, SECOND]
    decoded = read_samples(
        source(mux_tracks(container, [TrackSpec(first, codec), TrackSpec(second, codec)]))
    )
    assert len(decoded) / RATE == pytest.approx(8, abs=0.07)
    levels = [decoded[: 4 * RATE].std(), decoded[4 * RATE :].std()]
    assert levels == pytest.approx([FIRST.std()] * 2, rel=0.1)


@pytest.mark.parametrize("container", ["matroska", "mov", "nut"])
@pytest.mark.parametrize("start_seconds", [0.5, 6])
@pytest.mark.slow
def test_tracks_differ_in_rate_layout_start_and_length(source, container, start_seconds):
    tracks = [
        TrackSpec(soxr.resample(FIRST[:RATE], RATE, 44100), "pcm_s16le", 44100, 2, start_seconds),
        TrackSpec(soxr.resample(SECOND, RATE, 48000), "pcm_f32le", 48000, 6),
    ]
    start = round(start_seconds * RATE)
    expected = np.zeros(max(start + RATE, len(SECOND)))
    expected[: len(SECOND)] += SECOND
    expected[start : start + RATE] += FIRST[:RATE]
    decoded = read_samples(source(mux_tracks(container, tracks)))
    assert len(decoded) == len(expected)
    assert measure_error_db(decoded, expected) < -25


def test_silent_tracks_do_not_lower_speech(source):
    hiss = np.random.default_rng(0).normal(0, 1e-4, len(FIRST))
    assert measure_error_db(read_samples(source(mux_lossless(SILENCE, FIRST, hiss))), FIRST) < -40


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    copies=st.lists(
        st.tuples(st.sampled_from([1, -1, 0.7, -0.5, 0.1]), st.integers(0, 2048)),
        min_size=1,
        max_size=4,
    )
)
def test_delayed_scaled_or_inverted_copies_neither_clip_nor_cancel(copies):
    loud = np.r_[2.4 * FIRST, np.zeros(2048)]
    mix = mix_arrays(loud, *(gain * np.roll(loud, delay) for gain, delay in copies))
    assert np.abs(mix).max() <= 1
    assert 0.7 < measure_gain(mix, loud) < 1.2
    assert np.corrcoef(mix, loud)[0, 1] > 0.97


def test_same_audio_in_two_codecs_keeps_its_level(tmp_path):
    samples = soxr.resample(2.4 * FIRST, RATE, 48000)
    tracks = [TrackSpec(samples, "aac", 48000, 2), TrackSpec(-samples, "ac3", 48000, 6)]
    decoded = read_samples(write_to_file(tmp_path, mux_tracks("mpegts", tracks)))
    assert decoded.std() == pytest.approx(2.4 * FIRST.std(), rel=0.12)


@pytest.mark.parametrize("level", [1, 0.05])
@pytest.mark.parametrize("polarity", [1, -1])
def test_full_mix_with_one_stem_keeps_the_other_talker(level, polarity):
    tracks = [FIRST + level * SECOND, polarity * FIRST]
    for ordered in (tracks, tracks[::-1]):
        mix = mix_arrays(*ordered)
        gains = np.linalg.lstsq(np.c_[FIRST, level * SECOND], mix)[0]
        assert np.all((np.abs(gains) > 0.45) & (np.abs(gains) < 1.4)), gains


def test_simultaneous_loud_talkers_are_attenuated_without_clipping():
    mix = mix_arrays(2.4 * FIRST, 2.4 * SECOND, 2.4 * np.roll(FIRST, RATE))
    expected = 2.4 * (FIRST + SECOND + np.roll(FIRST, RATE))
    assert np.abs(expected).max() > 1.1
    assert np.abs(mix).max() <= 1 and np.sum(np.abs(mix) > 0.999) < 10
    assert np.corrcoef(mix, expected)[0, 1] > 0.98


@settings(max_examples=20, derandomize=True, deadline=None)
@given(lengths=st.lists(st.integers(1, 20000), min_size=2, max_size=4))
def test_mix_is_as_long_as_the_longest_track(lengths):
    assert len(mix_arrays(*(FIRST[:length] for length in lengths))) == max(lengths)


def test_track_selects_one_track(source):
    data = mux_lossless(FIRST, SECOND)
    for track, expected in [(1, FIRST), (2, SECOND)]:
        decoded = np.concatenate(list(read_audio(source(data), RATE, track=track)))
        assert measure_error_db(decoded, expected) < -60
    for track in (-1, 0, 3):
        with pytest.raises(InputError, match=f"no audio track {track}: it has 2"):
            read_audio(source(data), RATE, track=track)


def test_channel_selection_keeps_tracks_that_lack_the_channel(tmp_path):
    tracks = [TrackSpec(FIRST, "pcm_s16le"), TrackSpec(SECOND, "pcm_s16le", channel_count=2)]
    path = write_to_file(tmp_path, mux_tracks("mov", tracks))
    assert measure_error_db(read_samples(path, 2), FIRST + SECOND) < -40
    with pytest.raises(InputError, match="no channel 3: it has 2"):
        read_samples(path, 3)


@pytest.mark.parametrize("position", [0, 1])
def test_undecodable_track_is_skipped_with_a_warning(source, position):
    data = mux_with_unknown_codec(position)
    audio = read_audio(source(data), RATE)
    assert measure_error_db(np.concatenate(list(audio)), FIRST) < -60
    (warning,) = audio.warnings
    assert f"skipped audio track {position + 1} " in warning
    with pytest.raises(InputError, match="cannot decode"):
        read_audio(source(data), RATE, track=position + 1)


def test_empty_track_is_skipped_with_a_warning(source):
    tracks = [TrackSpec(FIRST[:0]), TrackSpec(FIRST, "flac")]
    audio = read_audio(source(mux_tracks("matroska", tracks)), RATE)
    assert measure_error_db(np.concatenate(list(audio)), FIRST) < -60
    (warning,) = audio.warnings
    assert "skipped audio track 1 " in warning


def test_too_many_tracks_are_refused(tmp_path):
    path = write_to_file(tmp_path, mux_lossless(*[FIRST[:100]] * 33))
    with pytest.raises(InputError, match="33 audio tracks; at most 32"):
        read_samples(path)
    assert sum(map(len, read_audio(path, RATE, track=33))) == 100


@pytest.mark.parametrize("container", ["matroska", "ogg"])
def test_truncated_multitrack_file_is_reported(source, container):
    data = mux_tracks(container, [TrackSpec(FIRST, "libopus"), TrackSpec(SECOND, "libopus")])
    with pytest.raises(IncompleteError):
        read_samples(source(data[: len(data) * 3 // 4]))


@pytest.mark.slow
def test_memory_does_not_grow_with_duration(tmp_path):
    samples = np.tile(FIRST, 30)
    tracks = [TrackSpec(samples, "pcm_s16le"), TrackSpec(samples, "pcm_s16le", start_seconds=100)]
    path = write_to_file(tmp_path, mux_tracks("matroska", tracks))
    tracemalloc.start()
    sample_count = sum(map(len, read_audio(path, RATE)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sample_count == 220 * RATE
    assert peak_bytes < 4_000_000
