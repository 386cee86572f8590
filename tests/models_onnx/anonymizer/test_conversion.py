import numpy as np
import pytest

from models_onnx.anonymizer.runtime import Anonymizer
from models_onnx.errors import ModelError
from tests.support.device import load_speech

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def anonymizer(whisper_base):
    return Anonymizer(thread_count=1)


def convert_samples(anonymizer, samples, voice=None):
    return np.concatenate(list(anonymizer.convert_voice(np.array_split(samples, 3), voice)))


@pytest.mark.parametrize("length", [0, 1, 321, 128_001])
def test_output_length_equals_input_length(anonymizer, length):
    assert len(convert_samples(anonymizer, load_speech(length / 16000))) == length


def test_quiet_speech_is_normalized_and_gaps_stay_silent(anonymizer):
    samples = load_speech(4) * np.float32(10 ** (-45 / 20)) / load_speech(4).std()
    samples[24000:40000] = 0
    output = convert_samples(anonymizer, samples)
    assert not output[24700:39300].any()
    assert 0.015 < output[:24000].std() < 0.15


def test_noise_is_not_converted_to_speech(anonymizer):
    noise = np.convolve(np.random.default_rng(0).normal(0, 0.01, 64000), np.ones(6))
    assert convert_samples(anonymizer, noise).std() < 0.005


def test_output_pitch_matches_target_voice(anonymizer):
    voices = sorted(
        (anonymizer.pool.draw_voice(bytes([n])) for n in range(20)),
        key=lambda voice: voice.log_f0_mean,
    )
    for voice in (voices[0], voices[-1]):
        pitch = anonymizer.tracker.track_pitch(convert_samples(anonymizer, load_speech(4), voice))
        assert pitch.log_hertz[pitch.voiced].mean() == pytest.approx(voice.log_f0_mean, abs=0.08)


def test_non_finite_model_output_raises(anonymizer, monkeypatch):
    states = anonymizer.backbone.compute_states
    monkeypatch.setattr(
        anonymizer.backbone, states.__name__, lambda x: [s * np.nan for s in states(x)]
    )
    with pytest.raises(ModelError, match="not numbers"):
        convert_samples(anonymizer, load_speech(1))
