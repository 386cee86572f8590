"""Streaming ONNX graphs for X-Codec: a DAC whose latent frames also hold HuBERT's features."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from models_onnx.codecs import dac, hubert
from models_onnx.codecs.dac import HOP_SAMPLES, DacBuilder, WeightLoader
from models_onnx.codecs.quantizer import Quantizer
from models_onnx.graphs.builder import GraphBuilder, StreamTensor

STRIDES = dac.STRIDES[::-1]
CODEBOOK_COUNT = 8
ENCODER_CHUNK_FRAMES = 4 * dac.CHUNK_FRAMES
# The settings that the graphs require. They are the defaults, so config.json may omit them.
REQUIRED_SETTINGS: dict[str, Any] = {
    "sample_rate": 16000,
    "strides": [1, 1],
    "block_dilations": [1, 1],
    "acoustic_model_config.downsampling_ratios": list(STRIDES),
    "semantic_model_config.conv_stride": list(hubert.STRIDES),
    "semantic_model_config.conv_bias": False,
    "semantic_model_config.do_stable_layer_norm": False,
    "semantic_model_config.feat_extract_norm": "group",
    "semantic_model_config.hidden_act": "gelu",
    "semantic_model_config.layer_norm_eps": 1e-5,
}


def read_quantizer(weights: WeightLoader) -> Quantizer:
    """Read X-Codec's quantizer, which has identity projections and uses Euclidean distance."""
    names = (f"quantizer.quantizers.{n}.codebook.embed" for n in range(CODEBOOK_COUNT))
    codebooks = np.stack([weights(name) for name in names])
    size = codebooks.shape[2]
    identity = np.broadcast_to(np.eye(size, dtype=np.float16), (CODEBOOK_COUNT, size, size))
    zero_bias = np.zeros((CODEBOOK_COUNT, size))
    return Quantizer(
        identity, zero_bias, codebooks, identity, zero_bias, uses_cosine_similarity=False
    )


def save_encoder(path: Path, weights: WeightLoader, semantic_config: dict[str, Any]) -> None:
    """Save the encoder, which concatenates acoustic and semantic features and projects them."""
    graph = GraphBuilder(ENCODER_CHUNK_FRAMES, [ENCODER_CHUNK_FRAMES * HOP_SAMPLES])
    builder = DacBuilder(graph, weights)
    acoustic = builder.build_encoder("acoustic_encoder", STRIDES)
    model = hubert.HubertBuilder(
        graph,
        lambda name: weights(f"semantic_model.{name}"),
        semantic_config.get("num_hidden_layers", 12),
        semantic_config.get("num_attention_heads", 12),
    )
    sample_frames = StreamTensor(
        graph.add_node("Reshape", "input", [-1, HOP_SAMPLES]), ENCODER_CHUNK_FRAMES, HOP_SAMPLES
    )
    semantic = _build_semantic_encoder(builder, model.build_layer_mean(sample_frames))
    joined = graph.add_node("Concat", graph.align_delay(acoustic, semantic), semantic.name, axis=1)
    graph.save_stream(path, _apply_linear(builder, replace(semantic, name=joined), "fc"))


def save_decoder(path: Path, weights: WeightLoader, quantizer: Quantizer) -> None:
    graph, x = quantizer.start_decoder(dac.CHUNK_FRAMES)
    builder = DacBuilder(graph, weights)
    x = builder.build_decoder(
        _apply_linear(builder, x, "fc2"), "acoustic_decoder", STRIDES, crops_odd_strides=False
    )
    graph.save_stream(path, graph.apply_op("Clip", x, -1.0, 1.0))


def _build_semantic_encoder(builder: DacBuilder, x: StreamTensor) -> StreamTensor:
    graph = builder.graph
    x = builder.apply_convolution(x, "encoder_semantic.conv", bias=False)
    for block in (f"encoder_semantic.conv_blocks.{index}" for index in range(2)):
        for unit in (f"{block}.res_units.{index}" for index in range(2)):
            y = builder.apply_convolution(graph.apply_op("Elu", x), f"{unit}.conv1", bias=False)
            x = graph.add_aligned(
                x, builder.apply_convolution(graph.apply_op("Elu", y), f"{unit}.conv2", bias=False)
            )
        x = builder.apply_convolution(x, f"{block}.conv")
    return x


def _apply_linear(builder: DacBuilder, x: StreamTensor, name: str) -> StreamTensor:
    return builder.graph.apply_linear(
        x, builder.weights(f"{name}.weight").T, builder.weights(f"{name}.bias")
    )
