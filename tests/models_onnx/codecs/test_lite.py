"""Tests of the size and audio quality of the built-in codecs."""

import numpy as np
import pytest
from scipy import signal

from benchmarks.codec_quality import (
    compute_level_db,
    make_roundtrip_function,
    measure_tone_errors,
    scale_to_level,
)
from edge.audit.metrics.speech import compute_si_sdr
from models_onnx.codecs import catalog
from models_onnx.codecs.validation import measure_receptive_field
from tests.models_onnx.streams import SPEECH, run_stream

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=[("lite", 6), ("lite-2", 6), ("lite-2", 16)], ids=str)
def lite(request):
    name, kbps = request.param
    return catalog.load_codec(name).with_bit_rate(kbps)


def roundtrip_samples(codec, audio):
    return np.concatenate(list(codec.roundtrip_audio([audio])))


def compute_spectral_snr(original, decoded):
    clean, output = (np.abs(signal.stft(x, nperseg=512)[2]) for x in (original, decoded))
    return 10 * np.log10(np.sum(clean**2) / np.sum((clean - output[:, : clean.shape[1]]) ** 2))


@pytest.mark.parametrize(("name", "max_bytes"), [("lite", 12e6), ("lite-2", 15e6)])
def test_codec_directory_size(name, max_bytes):
    assert (
        sum(file.stat().st_size for file in catalog.get_codec_directories()[name].iterdir())
        < max_bytes
    )


def test_si_sdr_increases_with_bit_rate():
    codec = catalog.load_codec("lite-2")
    output = [roundtrip_samples(codec.with_bit_rate(kbps), SPEECH) for kbps in range(6, 17, 2)]
    assert (np.diff([compute_si_sdr(SPEECH, audio) for audio in output]) > 0).all()
    assert all(abs(compute_level_db(audio, SPEECH)) < 1 for audio in output)


@pytest.mark.parametrize("speech_gain", [0, 1])
def test_tone_levels_are_preserved(speech_gain):
    speech = speech_gain * scale_to_level(SPEECH[:24000], 0.05)
    assert np.abs(list(measure_tone_errors(make_roundtrip_function("lite-2@12"), speech))).max() < 3


@pytest.mark.parametrize("gain", [0.03, 1, 1.6])
def test_speech_is_aligned_at_any_level(lite, gain):
    output = roundtrip_samples(lite, gain * SPEECH)
    assert compute_spectral_snr(gain * SPEECH, output) > 9
    assert signal.correlate(output, SPEECH).argmax() == len(SPEECH) - 1


@pytest.mark.parametrize("length", [3200, 5000, 48000])
def test_digital_silence_stays_silent(lite, length):
    assert not roundtrip_samples(lite, np.zeros(length)).any()


def test_lite_preserves_100_ms_of_silence():
    assert not roundtrip_samples(catalog.load_codec("lite"), np.zeros(1600)).any()


def test_silent_gap_stays_silent(lite):
    audio = np.concatenate([SPEECH[:20000], np.zeros(16000), SPEECH[20000:]])
    assert not roundtrip_samples(lite, audio)[24000:32000].any()


def test_extreme_input_gives_output_in_range(lite):
    square = np.sign(np.sin(np.arange(8000) / 10))
    assert (
        np.abs(
            roundtrip_samples(lite, np.concatenate([square, np.ones(8000), 30000 * square]))
        ).max()
        <= 1
    )


def test_late_code_errors_matter_less_than_early():
    lite = catalog.load_codec("lite")
    codes = lite.quantize_latents(run_stream(lite.create_encoder(), SPEECH))
    late, early = codes.copy(), codes.copy()
    late[:, -3:], early[:, :3] = codes[::-1, -3:], codes[::-1, :3]
    scores = [
        compute_spectral_snr(SPEECH, run_stream(lite.create_decoder(), corrupt_codes))
        for corrupt_codes in (late, early)
    ]
    assert scores[0] > max(8, scores[1] + 5)


def test_latents_match_directions_and_prior(lite):
    latents, directions = run_stream(lite.create_encoder(), SPEECH), lite.get_quantizer_directions()
    assert directions.shape == ({"lite": 96, "lite-2": 208}[lite.info.name], 256)
    np.testing.assert_allclose(
        latents @ np.linalg.pinv(directions) @ directions, latents, atol=1e-3
    )
    mean, covariance = lite.get_latent_prior()
    variances, axes = np.linalg.eigh(covariance)
    whitened = (latents - mean) @ axes[:, -24:] / np.sqrt(variances[-24:])
    assert 0.5 < np.mean(whitened**2) < 2


def test_declared_receptive_field_matches_measurement(lite):
    margin_frames = {"lite": 0, "lite-2": 1}[lite.info.name]
    assert measure_receptive_field(lite) == lite.info.reach_frames - margin_frames
