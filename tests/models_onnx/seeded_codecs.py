"""The published codec architectures with seeded random weights, for tests and benchmarks."""

from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import DacConfig, DacModel, XcodecConfig, XcodecModel

from models_onnx.arrays import Floats
from models_onnx.codecs import fetch
from models_onnx.codecs.description import CodecInfo


def install_seeded_codec(name: str, source: Path, speech: Floats) -> CodecInfo:
    """Install the weights in `source` without the speech check, which random weights fail."""
    with mock.patch.object(fetch, "check_speech_roundtrip"):
        return fetch.install_codec(name, source, speech)


def write_seeded_dac(
    directory: Path, *, full_size: bool = False, sample_rate: int = 16000, latent_size: int = 256
) -> Any:
    """Save config.json and model.safetensors in Hugging Face's layout, and return the model.

    Unless `full_size` is set, the model has the same layers with fewer channels.
    """
    settings = {
        "encoder_hidden_size": 64 if full_size else latent_size // 16,
        "decoder_hidden_size": 1536 if full_size else 64,
        "downsampling_ratios": [2, 4, 5, 8],
        "sampling_rate": sample_rate,
        "n_codebooks": 12 if sample_rate == 16000 else 32,
    }
    with torch.device("meta"):
        model = DacModel(DacConfig.from_dict(settings))
    return _initialize_and_save(model, directory)


def write_seeded_xcodec(directory: Path, *, full_size: bool = False) -> Any:
    small_config = {
        "acoustic_model_config": {
            "model_type": "dac",
            "encoder_hidden_size": 8,
            "decoder_hidden_size": 64,
            "hidden_size": 192,
        },
        "semantic_model_config": {
            "model_type": "hubert",
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "conv_dim": [24] * 7,
        },
    }
    with torch.device("meta"):
        model = XcodecModel(XcodecConfig.from_dict({} if full_size else small_config))
    return _initialize_and_save(model, directory)


def _initialize_and_save(model: Any, directory: Path) -> Any:
    generator = torch.Generator().manual_seed(0)
    # transformers initializes biases to 0 and alphas to 1, which would hide mistakes in both. These
    # scales also keep each layer's output near 1, where Snake is nonlinear and tanh is unsaturated.
    weights = {}
    for name, parameter in model.state_dict().items():
        values = torch.randn(parameter.shape, generator=generator)
        if name.endswith(("alpha", "layer_norm.weight")):
            values = torch.exp(0.5 * values)
        elif name.endswith("bias"):
            values *= 0.02
        elif name.endswith("encoder.conv1.weight"):
            values *= 3
        elif "conv_t1" in name:
            values *= 0.6 / (2 * len(values)) ** 0.5
        elif name.endswith("codebook.embed"):
            values *= 0.1
        elif "feature_extractor" in name:
            values *= 1.5 / values[0].numel() ** 0.5
        elif "codebook" not in name:
            values *= (0.2 if "out_proj" in name else 0.6) / values[0].numel() ** 0.5
        weights[name] = values
    model.load_state_dict(weights, assign=True)
    model.save_pretrained(directory)
    return model.eval()
