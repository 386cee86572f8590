import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from transformers import XcodecModel

from models_onnx.codecs import catalog, hubert, xcodec
from models_onnx.codecs.validation import validate_codec
from models_onnx.errors import ModelError
from tests.models_onnx.seeded_codecs import install_seeded_codec, write_seeded_xcodec
from tests.models_onnx.streams import SPEECH, run_stream

pytestmark = pytest.mark.slow

ONE_WINDOW = (xcodec.ENCODER_CHUNK_FRAMES - 1) * 320


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("LMIC_MODELS", str(tmp_path / "models"))
    write_seeded_xcodec(tmp_path / "source")
    yield tmp_path / "source"
    shutil.rmtree(tmp_path)


def install_xcodec(source):
    install_seeded_codec("xcodec", source, SPEECH[:4000])
    return catalog.load_codec("xcodec")


def encode_with_reference(reference, audio):
    captured = []
    with reference.fc.register_forward_hook(lambda _, __, output: captured.append(output)):
        codes = reference.encode(torch.from_numpy(audio)[None, None]).audio_codes
    return captured[0][0].numpy(), codes[0].T.numpy()


@torch.inference_mode()
def assert_matches_transformers(source, lengths):
    codec, reference = install_xcodec(source), XcodecModel.from_pretrained(source)
    for length in lengths:
        audio = np.resize(SPEECH[4000:], length)
        latents = run_stream(codec.create_encoder(), audio, [100, 9000])
        expected, codes = encode_with_reference(reference, np.pad(audio, (0, -length % 320)))
        assert np.abs(latents - expected).max() < 1e-3 * np.abs(expected).max()
        assert np.mean(codec.quantize_latents(latents) == codes) > 0.95
        for count in (8, 2):
            truncated_codes = codes[:30, :count]
            expected = reference.decode(torch.from_numpy(truncated_codes.T)[None]).audio_values[
                0, 0
            ]
            assert expected.std() > 0.01
            decoded = run_stream(
                codec.with_codebooks(count).create_decoder(), truncated_codes, [1, 20]
            )
            np.testing.assert_allclose(decoded, expected.clamp(-1, 1), atol=2e-4)


def test_single_window_matches_transformers(source):
    assert_matches_transformers(source, [700, 12345, ONE_WINDOW])
    validate_codec(catalog.load_codec("xcodec"))


@torch.inference_mode()
def test_later_window_approximates_transformers(source):
    chunk, audio = xcodec.ENCODER_CHUNK_FRAMES, np.resize(SPEECH, 5 * ONE_WINDOW)
    latents = run_stream(install_xcodec(source).create_encoder(), audio, [70000])
    # The graph's output is delayed by its future context plus one frame. This is its fourth chunk.
    first_frame = 3 * chunk - hubert.FUTURE_CONTEXT_FRAMES - 1
    window = audio[
        (first_frame - hubert.PAST_CONTEXT_FRAMES) * 320 : (
            first_frame + chunk + hubert.FUTURE_CONTEXT_FRAMES
        )
        * 320
    ]
    expected = encode_with_reference(XcodecModel.from_pretrained(source), window)[0][
        hubert.PAST_CONTEXT_FRAMES :
    ]
    error = latents[first_frame + 10 : first_frame + chunk - 10] - expected[10 : chunk - 10]
    assert error.std() < 0.01 * expected.std()


def test_both_weight_norm_key_styles_give_same_codec(source):
    expected = install_xcodec(source).create_encoder().process_all(SPEECH[:4000])
    tensors = load_file(source / "model.safetensors")
    old, new = ["weight_g", "weight_v"], [f"parametrizations.weight.original{n}" for n in "01"]
    stem = "semantic_model.encoder.pos_conv_embed.conv."
    swaps = {stem + a: stem + b for a, b in zip(old + new, new + old, strict=True)}
    assert len(swaps.keys() & tensors.keys()) == 2
    save_file({swaps.get(k, k): v for k, v in tensors.items()}, source / "model.safetensors")
    np.testing.assert_array_equal(
        install_xcodec(source).create_encoder().process_all(SPEECH[:4000]), expected
    )


def test_unsupported_hubert_config_is_rejected(source):
    config = json.loads((source / "config.json").read_text())
    config["semantic_model_config"]["do_stable_layer_norm"] = True
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="do_stable_layer_norm is True"):
        install_xcodec(source)
