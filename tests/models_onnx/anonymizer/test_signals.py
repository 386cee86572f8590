"""Tests of the anonymizer's parts that do not need Whisper's weights."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models_onnx.anonymizer.frames import CONTEXT_FRAMES, HOP_SAMPLES, WINDOW_FRAMES, iter_windows
from models_onnx.anonymizer.pitch import PitchContour, PitchTracker, synthesize_pulses
from models_onnx.anonymizer.runtime import VOICES_FILENAME, WEIGHTS_DIRECTORY
from models_onnx.anonymizer.voices import VoicePool

POOL = VoicePool.from_file(WEIGHTS_DIRECTORY / VOICES_FILENAME)
SEEDS = [bytes([n]) for n in range(200)]
LENGTHS = st.integers(0, 400_000) | st.sampled_from([1, 128_000, 128_001, 143_999, 144_000])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(LENGTHS, st.lists(st.integers(0, 400_000), max_size=4))
def test_window_cores_partition_the_input(length, split_indices):
    samples, start = np.arange(1, length + 1, dtype=np.float32), CONTEXT_FRAMES * HOP_SAMPLES
    padded, offset = np.pad(samples, (start, WINDOW_FRAMES * HOP_SAMPLES)), 0
    for window in iter_windows(np.split(samples, sorted(split_indices))):
        assert np.array_equal(window.samples, padded[offset : offset + WINDOW_FRAMES * HOP_SAMPLES])
        assert (
            0
            <= window.core_frames.stop * HOP_SAMPLES - start - window.core_sample_count
            < HOP_SAMPLES
        )
        offset += window.core_sample_count
    assert offset == length


def test_pulses_have_equal_harmonics_and_continuous_phase():
    steady = np.full(50, np.log(130))
    whole, _ = synthesize_pulses(steady)
    expected = sum(np.cos(2 * np.pi * 130 * k * np.arange(1, 16001) / 16000) for k in range(1, 62))
    assert whole == pytest.approx(expected * np.sqrt(2 / 61), abs=1e-4)
    first, phase = synthesize_pulses(steady[:17])
    assert np.r_[first, synthesize_pulses(steady[17:], phase)[0]] == pytest.approx(whole, abs=1e-4)


def test_tracker_follows_pitch_glide():
    glide = np.log(np.r_[np.linspace(90, 260, 50), np.linspace(260, 90, 50)])
    impulse_response = np.exp(-np.arange(200) / 25)
    tracked = PitchTracker(1).track_pitch(
        0.01 * np.convolve(synthesize_pulses(glide)[0], impulse_response)[: 100 * HOP_SAMPLES]
    )
    assert tracked.voiced[5:-5].all()
    assert np.abs(tracked.log_hertz - glide)[5:-5].mean() < 0.012


def test_range_mapping_preserves_contour_across_speakers():
    contour, voiced = np.sin(np.arange(1000) / 6), np.arange(1000) % 20 < 14
    log_hertz = np.r_[np.log(95) + 0.1 * contour[:500], np.log(240) + 0.3 * contour[500:]]
    mapped = PitchContour(log_hertz, voiced).map_to_range(np.log(150), 0.15)
    for segment in (slice(0, 300), slice(700, 1000)):
        assert mapped[segment].mean() == pytest.approx(np.log(150), abs=0.03)
        assert mapped[segment].std() == pytest.approx(0.15, rel=0.25)
        assert np.corrcoef(mapped[segment], contour[segment])[0, 1] > 0.98


def test_range_mapping_removes_tremor():
    contour, tremor = np.sin(np.arange(500) / 8), np.sin(np.arange(500) * 1.5)
    mapped = PitchContour(5 + 0.1 * (contour + tremor), np.ones(500, bool)).map_to_range(5, 0.15)
    assert np.corrcoef(mapped, contour)[0, 1] > 0.98


@pytest.mark.parametrize("pick", [np.argmin, np.argmax])
def test_drawn_voices_are_dissimilar_and_pitch_balanced(pick):
    speaker = POOL.average_embeddings(np.array([pick(POOL.ranges[:, 0])]))
    voices = [POOL.draw_voice(seed, far_from=speaker) for seed in SEEDS]
    similarities = [np.mean(voice.embedding * speaker) for voice in voices]
    baseline_similarities = [np.mean(POOL.draw_voice(seed).embedding * speaker) for seed in SEEDS]
    assert np.mean(similarities) < np.mean(baseline_similarities) - 0.1
    assert max(similarities) < 0.5
    assert len({voice.embedding.tobytes() for voice in voices}) == len(SEEDS)
    is_high_pitched = [voice.log_f0_mean > np.median(POOL.ranges[:, 0]) for voice in voices]
    assert 0.4 < np.mean(is_high_pitched) < 0.6


def test_packaged_weights_are_under_25_mb():
    assert sum(file.stat().st_size for file in WEIGHTS_DIRECTORY.iterdir()) < 25e6
