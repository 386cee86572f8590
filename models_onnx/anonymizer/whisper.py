"""Builds the encoder of `openai/whisper-base` as an ONNX graph over one window of samples."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import TensorProto

from models_onnx.anonymizer.frames import HOP_SAMPLES, WINDOW_FRAMES, make_mel_filters
from models_onnx.arrays import Floats
from models_onnx.graphs.builder import GraphBuilder, StreamTensor

HIDDEN_SIZE, LAYER_COUNT, HEAD_COUNT = 512, 6, 8
# Early layers discriminate between speakers, and late layers between phones.
SPEAKER_LAYERS, CONTENT_LAYERS = (1, 2), (5, 6)
_MEL_BAND_COUNT, _FFT_SIZE, _STFT_HOP_SAMPLES = 80, 400, 160

type WeightLoader = Callable[[str], Floats]


def save_encoder(path: Path, weights: WeightLoader) -> None:
    """Save a graph whose output is the normalized states of the speaker and content layers."""
    graph = GraphBuilder(WINDOW_FRAMES, [WINDOW_FRAMES * HOP_SAMPLES])
    x = StreamTensor(_build_log_mel(graph), WINDOW_FRAMES, HIDDEN_SIZE)
    for name, stride in (("conv1", 1), ("conv2", 2)):
        kernel, bias = weights(f"{name}.weight"), weights(f"{name}.bias")
        x = _apply_gelu(
            graph, graph.apply_op("Conv", x, kernel, bias, pads=[1, 1], strides=[stride])
        )
    x = graph.apply_op("Transpose", graph.apply_op("Squeeze", x, [0]))
    x = graph.apply_op("Add", x, weights("embed_positions.weight")[:WINDOW_FRAMES])
    states = [x]
    for layer in range(LAYER_COUNT):
        states.append(_build_transformer_layer(graph, states[-1], weights, f"layers.{layer}"))
    outputs = [
        graph.add_node("LayerNormalization", states[layer].name, np.ones(HIDDEN_SIZE))
        for layer in (*SPEAKER_LAYERS, *CONTENT_LAYERS)
    ]
    shape = [WINDOW_FRAMES, len(outputs) * HIDDEN_SIZE]
    graph.save_model(path, graph.add_node("Concat", *outputs, axis=1), shape, TensorProto.FLOAT)


def _build_log_mel(graph: GraphBuilder) -> str:
    """Add Whisper's log-mel front end, and return the name of its output (1, bands, steps).

    The power is floored 80 dB below its maximum, and scaled as log10(power) / 4 + 1.
    """
    padded = graph.add_node("Pad", "input", [_FFT_SIZE // 2] * 2, mode="reflect")
    starts = np.arange(0, WINDOW_FRAMES * HOP_SAMPLES, _STFT_HOP_SAMPLES)[:, None]
    frames = graph.add_node("Gather", padded, graph.add_node("Add", starts, np.arange(_FFT_SIZE)))
    spectrum = graph.add_node("MatMul", frames, graph.build_fourier_basis(_FFT_SIZE))
    filters = np.tile(make_mel_filters(_MEL_BAND_COUNT, _FFT_SIZE // 2 + 1), (2, 1))
    power = graph.add_node(
        "Max", graph.add_node("MatMul", graph.add_node("Mul", spectrum, spectrum), filters), 1e-10
    )
    power = graph.add_node(
        "Max", power, graph.add_node("Mul", graph.add_node("ReduceMax", power), 1e-8)
    )
    scaled = graph.add_node(
        "Add", graph.add_node("Div", graph.add_node("Log", power), 4 * np.log(10)), 1.0
    )
    return graph.add_node("Unsqueeze", graph.add_node("Transpose", scaled), [0])


def _apply_gelu(graph: GraphBuilder, x: StreamTensor) -> StreamTensor:
    """Apply GELU: x (1 + erf(x / sqrt(2))) / 2."""
    gate = graph.add_node(
        "Add", graph.add_node("Erf", graph.add_node("Div", x.name, np.sqrt(2))), 1.0
    )
    return graph.apply_op("Mul", graph.apply_op("Mul", x, gate), 0.5)


def _build_transformer_layer(
    graph: GraphBuilder, x: StreamTensor, weights: WeightLoader, prefix: str
) -> StreamTensor:
    """Apply the pre-norm transformer layer whose weights' names start with `prefix`."""

    def read_weight_and_bias(name: str) -> tuple[Floats, Floats]:
        return weights(f"{prefix}.{name}.weight").T, weights(f"{prefix}.{name}.bias")

    def split_heads(x: StreamTensor, axis_order: list[int]) -> str:
        reshaped = graph.add_node("Reshape", x.name, [WINDOW_FRAMES, HEAD_COUNT, -1])
        return graph.add_node("Transpose", reshaped, perm=axis_order)

    y = graph.apply_op("LayerNormalization", x, *read_weight_and_bias("self_attn_layer_norm"))
    queries = graph.apply_linear(y, *read_weight_and_bias("self_attn.q_proj"))
    queries = graph.apply_op("Mul", queries, (HIDDEN_SIZE // HEAD_COUNT) ** -0.5)
    keys = graph.apply_op("MatMul", y, weights(f"{prefix}.self_attn.k_proj.weight").T)
    scores = graph.add_node("MatMul", split_heads(queries, [1, 0, 2]), split_heads(keys, [1, 2, 0]))
    values = split_heads(
        graph.apply_linear(y, *read_weight_and_bias("self_attn.v_proj")), [1, 0, 2]
    )
    attended = graph.add_node("MatMul", graph.add_node("Softmax", scores), values)
    y = replace(
        y, name=graph.add_node("Flatten", graph.add_node("Transpose", attended, perm=[1, 0, 2]))
    )
    x = graph.add_aligned(x, graph.apply_linear(y, *read_weight_and_bias("self_attn.out_proj")))
    y = graph.apply_op("LayerNormalization", x, *read_weight_and_bias("final_layer_norm"))
    return graph.add_aligned(
        x,
        graph.apply_linear(
            _apply_gelu(graph, graph.apply_linear(y, *read_weight_and_bias("fc1"))),
            *read_weight_and_bias("fc2"),
        ),
    )
