"""Converts a Whisper checkpoint in the Transformers layout to a CTranslate2 model.

CTranslate2's own converter needs PyTorch and Transformers only to read the weights. This module
reads them with safetensors, and leaves validation, quantization and the file format to CTranslate2.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from ctranslate2.specs import WhisperSpec
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from models_onnx.arrays import Floats

WEIGHTS_FILENAME = "model.safetensors"
_COPIED_FILENAMES = ("tokenizer.json", "preprocessor_config.json")
CHECKPOINT_FILENAMES = (
    "config.json",
    "generation_config.json",
    *_COPIED_FILENAMES,
    WEIGHTS_FILENAME,
)
_TIMESTAMP_STEP_SECONDS = 0.02


def convert_checkpoint(checkpoint_directory: Path, output_directory: Path) -> None:
    """Write the model in `checkpoint_directory` to `output_directory`, with 8-bit weights."""
    config = json.loads((checkpoint_directory / "config.json").read_bytes())
    generation = json.loads((checkpoint_directory / "generation_config.json").read_bytes())
    if config["model_type"] != "whisper":
        raise ValueError(f"its model_type is {config['model_type']!r}, not 'whisper'")
    spec = WhisperSpec(
        config["encoder_layers"],
        config["encoder_attention_heads"],
        config["decoder_layers"],
        config["decoder_attention_heads"],
    )
    _Weights(checkpoint_directory / WEIGHTS_FILENAME).fill_model(spec)

    vocabulary = Tokenizer.from_file(str(checkpoint_directory / "tokenizer.json")).get_vocab()
    tokens = sorted(vocabulary, key=vocabulary.__getitem__)
    # Older tokenizers omit the timestamp tokens, which end the vocabulary.
    timestamp_count = config["vocab_size"] - len(tokens)
    tokens += [f"<|{index * _TIMESTAMP_STEP_SECONDS:.2f}|>" for index in range(timestamp_count)]
    spec.register_vocabulary(tokens)
    spec.config.suppress_ids = generation["suppress_tokens"]
    spec.config.suppress_ids_begin = generation["begin_suppress_tokens"]
    spec.config.alignment_heads = generation["alignment_heads"]
    spec.config.lang_ids = sorted(generation.get("lang_to_id", {}).values())

    spec.validate()
    spec.optimize(quantization="int8")
    spec.save(str(output_directory))
    for filename in _COPIED_FILENAMES:
        shutil.copyfile(checkpoint_directory / filename, output_directory / filename)


class _Weights:
    """A checkpoint's tensors. Each method fills one CTranslate2 layer specification."""

    def __init__(self, path: Path) -> None:
        self._tensors = load_file(path)

    def fill_model(self, spec: Any) -> None:
        for name in "conv1", "conv2":
            self._fill_linear(getattr(spec.encoder, name), [f"encoder.{name}"])
        # Whisper ties the output projection to the token embeddings.
        embeddings = self._get_tensor("decoder.embed_tokens.weight")
        spec.decoder.embeddings.weight = spec.decoder.projection.weight = embeddings
        for name in "encoder", "decoder":
            stack = getattr(spec, name)
            stack.position_encodings.encodings = self._get_tensor(f"{name}.embed_positions.weight")
            self._fill_layer_norm(stack.layer_norm, f"{name}.layer_norm")
            for index, layer in enumerate(stack.layer):
                prefix = f"{name}.layers.{index}"
                self._fill_attention(layer.self_attention, f"{prefix}.self_attn", ["qkv"])
                if name == "decoder":
                    self._fill_attention(layer.attention, f"{prefix}.encoder_attn", ["q", "kv"])
                self._fill_layer_norm(layer.ffn.layer_norm, f"{prefix}.final_layer_norm")
                self._fill_linear(layer.ffn.linear_0, [f"{prefix}.fc1"])
                self._fill_linear(layer.ffn.linear_1, [f"{prefix}.fc2"])

    def _fill_attention(self, spec: Any, prefix: str, fused_groups: list[str]) -> None:
        """Each string in `fused_groups` lists the projections that form one linear layer."""
        self._fill_layer_norm(spec.layer_norm, f"{prefix}_layer_norm")
        for linear, group in zip(spec.linear, [*fused_groups, ["out"]], strict=True):
            self._fill_linear(linear, [f"{prefix}.{projection}_proj" for projection in group])

    def _fill_linear(self, spec: Any, prefixes: list[str]) -> None:
        """Concatenate the outputs of the layers at `prefixes`. Key projections have no bias."""
        weights = [self._get_tensor(f"{prefix}.weight") for prefix in prefixes]
        biases = [
            np.zeros(len(weight), np.float32)
            if prefix.endswith(".k_proj")
            else self._get_tensor(f"{prefix}.bias")
            for prefix, weight in zip(prefixes, weights, strict=True)
        ]
        spec.weight, spec.bias = np.concatenate(weights), np.concatenate(biases)

    def _fill_layer_norm(self, spec: Any, prefix: str) -> None:
        spec.gamma = self._get_tensor(f"{prefix}.weight")
        spec.beta = self._get_tensor(f"{prefix}.bias")

    def _get_tensor(self, name: str) -> Floats:
        return self._tensors[f"model.{name}"].astype(np.float32)
