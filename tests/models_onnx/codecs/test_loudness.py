"""The streaming loudness normalizer, and the removal of its gain."""

import numpy as np
import pytest

from models_onnx.codecs.gains import GainRemover, decode_gains_db, slice_gains
from models_onnx.codecs.loudness import LoudnessNormalizer
from tests.models_onnx.streams import SPEECH


def normalize_samples(samples, split_indices=(), sample_rate=16000, hop=320):
    normalizer = LoudnessNormalizer(sample_rate, hop)
    outputs = list(map(normalizer.push_samples, np.split(samples, sorted(split_indices))))
    return np.concatenate([*outputs, normalizer.flush_samples()]), bytes(normalizer.gains)


@pytest.mark.parametrize(("sample_rate", "hop"), [(16000, 320), (24000, 320), (44100, 511)])
@pytest.mark.parametrize("level_db", [0, -20, -50])
def test_reference_tone_is_scaled_to_target(sample_rate, hop, level_db):
    """BS.1770 gives a full-scale 997 Hz sine a loudness of -3.01 LUFS."""
    tone = 10 ** (level_db / 20) * np.sin(2 * np.pi * 997 * np.arange(sample_rate) / sample_rate)
    gains_db = decode_gains_db(normalize_samples(tone, (), sample_rate, hop)[1])
    np.testing.assert_allclose(gains_db, -16 - (level_db - 3.01), atol=0.3)


@pytest.mark.parametrize(("frequency", "weight_db"), [(100, -1.8), (5000, 3.3)])
def test_loudness_is_k_weighted(frequency, weight_db):
    tone = 0.1 * np.sin(2 * np.pi * frequency * np.arange(16000) / 16000)
    gains_db = decode_gains_db(normalize_samples(tone)[1])
    np.testing.assert_allclose(gains_db, -16 + 23.01 - weight_db, atol=0.35)


@pytest.mark.parametrize("seed", range(12))
def test_gain_is_split_invariant_reversible_and_never_clips(seed):
    rng = np.random.default_rng(seed)
    length = [0, 1, 319, 320, 4800, 5121][seed] if seed < 6 else rng.integers(20000, 40000)
    envelope = np.repeat(10 ** rng.uniform(-5, 0, 20), 2000)[:length]
    samples = np.float32(rng.uniform(-1, 1, length) ** 51 * envelope)
    normalized, gains = normalize_samples(samples)
    split_normalized, split_gains = normalize_samples(samples, rng.integers(0, length + 1, 9))
    assert np.array_equal(split_normalized, normalized) and split_gains == gains
    assert len(gains) == 2 * -(-length // 320)
    assert np.abs(normalized).max(initial=0) <= 1 + 1e-6
    remover = GainRemover(320, is_normalized=True)
    remover.add_frames(len(gains) // 2, gains)
    chunks = np.split(normalized, sorted(rng.integers(0, length + 1, 9)))
    restored = np.concatenate(list(map(remover.restore_level, chunks)))
    np.testing.assert_allclose(restored, samples, rtol=1e-6, atol=1e-30)


def test_digital_silence_stays_silent():
    normalized, gains = normalize_samples(np.zeros(8000, np.float32))
    assert not normalized.any() and set(gains) == {255}


def test_gains_depend_on_no_audio_over_300_ms_away():
    first_frame, end_frame = 80, 110

    def compute_span_gains(margin_frames):
        samples = np.random.default_rng(0).uniform(-1, 1, len(SPEECH))
        kept = slice(320 * (first_frame - margin_frames), 320 * (end_frame + margin_frames))
        samples[kept] = SPEECH[kept]
        return slice_gains(normalize_samples(samples)[1], first_frame, end_frame - first_frame)

    expected = slice_gains(normalize_samples(SPEECH)[1], first_frame, end_frame - first_frame)
    assert compute_span_gains(15) == expected
    assert compute_span_gains(13) != expected
