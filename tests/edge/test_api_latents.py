import numpy as np
import pytest

from edge import api
from models_onnx.codecs import catalog
from tests.support.device import apply_codec_round_trip, load_speech


def test_latents_and_normalized_levels_decode_to_the_codec_output():
    speech = load_speech(0.6)
    latents = catalog.load_codec("lite").create_encoder().process_all(speech)
    ranges = np.stack([latents.min(axis=1), latents.max(axis=1)], axis=1)
    levels = 255 * (latents - ranges[:, :1]) / np.diff(ranges)
    for frames, options in ((latents, {}), (levels.reshape(-1, 16, 16), {"ranges": ranges})):
        samples, sample_rate = api.decode_latents(frames, codec="lite", **options)
        assert sample_rate == 16000
        assert np.allclose(samples, apply_codec_round_trip(speech), atol=1e-4)


@pytest.mark.parametrize(
    ("frames", "ranges", "expected_message"),
    [
        (np.zeros((3, 32, 32)), None, "frames of 256 values"),
        (np.zeros((0, 256)), None, "one or more"),
        (np.full((3, 256), np.nan), None, "not finite"),
        (np.zeros((3, 256)), np.zeros((2, 3)), r"not \(3, 2\)"),
        ([[0.0] * 256], None, "cannot be list"),
    ],
)
def test_invalid_frames_are_refused(frames, ranges, expected_message):
    with pytest.raises(api.InputError, match=expected_message):
        api.decode_latents(frames, codec="lite", ranges=ranges)
