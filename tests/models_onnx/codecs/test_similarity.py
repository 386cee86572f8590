"""The measure by which `models fetch` accepts a codec."""

import numpy as np
import pytest

from models_onnx.codecs import catalog
from models_onnx.codecs.fetch import MAX_LEVEL_CHANGE_DB, MIN_SPEECH_CORRELATION
from models_onnx.codecs.similarity import measure_similarity
from tests.models_onnx.streams import SPEECH


def test_trained_codec_passes():
    codec = catalog.load_codec("lite-2").with_bit_rate(6)
    decoded = np.concatenate(list(codec.roundtrip_audio([SPEECH])))
    correlation, level_change_db = measure_similarity(SPEECH, decoded, 16000)
    assert correlation > 0.9 and abs(level_change_db) < MAX_LEVEL_CHANGE_DB / 3


def test_level_change_is_measured_separately():
    assert measure_similarity(SPEECH, -0.1 * SPEECH, 16000) == pytest.approx((1, -20), abs=1e-3)


def test_other_sound_fails_even_with_speech_envelope():
    envelope = np.sqrt(np.convolve(SPEECH**2, np.ones(160) / 160, "same"))
    noise = np.random.default_rng(0).normal(size=len(SPEECH))
    tone = np.sin(np.arange(len(SPEECH)) / 5)
    for decoded in noise, envelope * noise, envelope * tone, SPEECH[::-1], 0 * SPEECH:
        assert measure_similarity(SPEECH, decoded, 16000).correlation < MIN_SPEECH_CORRELATION / 2
