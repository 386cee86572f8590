"""The encoder and decoder of network.py, as streaming ONNX graphs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from torch import nn

from models_onnx.arrays import Floats
from models_onnx.codecs.quantizer import Quantizer
from models_onnx.graphs.builder import GraphBuilder, StreamTensor
from models_onnx.training.common.blocks import STEP_SAMPLES
from models_onnx.training.common.onnx_layers import (
    apply_blocks,
    apply_inverse_stft,
    apply_layer_norm,
    apply_linear,
    apply_stft,
    to_float16,
)
from models_onnx.training.lite import network as net
from models_onnx.training.lite.network import BAND_COUNT, HOP_SAMPLES
from models_onnx.training.lite.quantizer import (
    ENVELOPE_GROUP_COUNT,
    GROUP_SIZE,
    WAVEFORM_GROUP_COUNT,
)

ENCODER_CHUNK_FRAMES, DECODER_CHUNK_FRAMES = 10, 25
# This is just below the mean power of 16-bit rounding noise. A quieter step is zeroed.
SILENCE_POWER = 1e-8


def save_encoder(path: Path, encoder: net.Encoder, embedding: Floats) -> None:
    """Save the graph of `encoder`, with its latents multiplied by the matrix `embedding`."""
    graph = GraphBuilder(ENCODER_CHUNK_FRAMES, [ENCODER_CHUNK_FRAMES * HOP_SAMPLES])
    add_node = graph.add_node
    steps = StreamTensor(
        add_node("Reshape", "input", [-1, STEP_SAMPLES]), 2 * ENCODER_CHUNK_FRAMES, STEP_SAMPLES
    )
    x = _compute_features(graph, _compute_power(graph, apply_stft(graph, steps)), encoder)
    x = apply_blocks(
        graph,
        apply_linear(graph, graph.gather_windows(x, 2, 0, stride=2), encoder.read),
        encoder.blocks,
    )
    envelope = add_node(
        "Reshape",
        apply_linear(graph, x, encoder.outline).name,
        [-1, ENVELOPE_GROUP_COUNT, GROUP_SIZE],
    )
    normalized = apply_layer_norm(graph, x)
    bands = graph.apply_op(
        "MatMul", graph.gather_windows(steps, 4, 1, stride=2), to_float16(encoder.basis)
    )
    bands = replace(bands, channel_count=HOP_SAMPLES)
    gains = add_node("Exp", apply_linear(graph, normalized, encoder.gains).name)
    waveform_groups = _mix_groups(
        graph,
        normalized,
        encoder.routes,
        add_node("Mul", graph.align_delay(bands, x), gains),
        BAND_COUNT,
    )
    groups = (
        _normalize_groups(graph, envelope, net.NORMALIZATION_EPSILON),
        _normalize_groups(graph, waveform_groups, net.POWER_FLOOR / 100),
    )
    x = replace(x, name=add_node("Flatten", add_node("Concat", *groups, axis=1)))
    graph.save_stream(path, graph.apply_linear(x, embedding, np.zeros(embedding.shape[1])))


def save_decoder(path: Path, decoder: net.Decoder, quantizer: Quantizer) -> None:
    graph, latents = quantizer.start_decoder(DECODER_CHUNK_FRAMES)
    parts = _build_refinement_stage(graph, decoder, *_build_coarse_stage(graph, decoder, latents))
    power = graph.add_node("ReduceMean", _compute_power(graph, parts).name, axes=[1])
    audible_mask = graph.add_node(
        "Sign", graph.add_node("ThresholdedRelu", power, alpha=SILENCE_POWER)
    )
    graph.save_stream(
        path, apply_inverse_stft(graph, [graph.apply_op("Mul", x, audible_mask) for x in parts])
    )


def _build_coarse_stage(
    graph: GraphBuilder, decoder: net.Decoder, latents: StreamTensor
) -> list[StreamTensor]:
    """Add `Decoder.decode_coarse_bands` and the inverse MDCT.

    Return the samples, the hidden state and the loudness, each with one row for each STFT step.
    """
    add_node, envelope_size = graph.add_node, ENVELOPE_GROUP_COUNT * GROUP_SIZE
    envelope = graph.apply_op("Slice", latents, [0], [envelope_size], [1])
    waveform_groups = graph.apply_op(
        "Slice", latents, [envelope_size], [latents.channel_count], [1]
    )
    waveform_groups = replace(waveform_groups, channel_count=WAVEFORM_GROUP_COUNT * GROUP_SIZE)
    magnitude_features = apply_linear(
        graph, graph.apply_op("Abs", waveform_groups), decoder.read_waves
    )
    x = apply_blocks(
        graph,
        graph.add_aligned(apply_linear(graph, envelope, decoder.read), magnitude_features),
        decoder.slow,
    )
    normalized = apply_layer_norm(graph, x)
    loudness = apply_linear(graph, x, decoder.loudness)
    loudness = replace(loudness, name=_apply_clamped_exp(graph, loudness.name))
    power_fractions = add_node(
        "Softmax", add_node("Mul", apply_linear(graph, normalized, decoder.levels).name, 2.0)
    )
    levels = add_node(
        "Sqrt",
        add_node(
            "Mul",
            add_node("Add", power_fractions, net.MIN_POWER_FRACTION),
            HOP_SAMPLES / net.BIN_GAIN**2,
        ),
    )
    levels = add_node("Mul", levels, add_node("ReduceMean", loudness.name, axes=[1]))
    bands = _mix_groups(
        graph,
        normalized,
        decoder.routes,
        graph.align_delay(waveform_groups, x),
        WAVEFORM_GROUP_COUNT,
    )
    bands = add_node(
        "Mul",
        add_node("Flatten", _normalize_groups(graph, bands, net.NORMALIZATION_EPSILON)),
        levels,
    )
    halves = replace(
        x,
        name=add_node("MatMul", bands, to_float16(decoder.basis.T)),
        channel_count=2 * HOP_SAMPLES,
    )
    # Overlap-add the quarters of the previous, current and next windows.
    quarters = graph.split_channels(graph.gather_windows(halves, 3, 1), 12)
    first = graph.add_aligned(quarters[3], quarters[5])
    second = graph.add_aligned(quarters[6], quarters[8])
    samples = replace(
        graph.apply_op("Concat", first, second.name, axis=1), channel_count=HOP_SAMPLES
    )
    return [
        graph.split_rows(y, 2)
        for y in (samples, apply_linear(graph, normalized, decoder.split), loudness)
    ]


def _build_refinement_stage(
    graph: GraphBuilder,
    decoder: net.Decoder,
    steps: StreamTensor,
    state: StreamTensor,
    loudness: StreamTensor,
) -> list[StreamTensor]:
    """Add `Decoder.refine_spectrum`, and return the real and imaginary parts of its STFT."""
    add_node, smoothing = graph.add_node, graph.add_constant(to_float16(decoder.neighbours))
    coarse, harmonics = apply_stft(graph, steps), apply_stft(graph, graph.apply_op("Abs", steps))
    x = apply_linear(
        graph, _compute_features(graph, _compute_power(graph, coarse), decoder), decoder.listen
    )
    x = apply_layer_norm(graph, apply_blocks(graph, graph.add_aligned(state, x), decoder.fast))
    gain, contrast, fill = graph.split_channels(apply_linear(graph, x, decoder.write), 3)
    coarse, harmonics = (
        [replace(gain, name=graph.align_delay(part, x)) for part in parts]
        for parts in (coarse, harmonics)
    )
    power = _compute_power(graph, coarse).name
    smoothed_power = add_node("MatMul", power, smoothing)
    prominence = add_node(
        "Log", add_node("Add", add_node("Div", power, smoothed_power), net.MIN_PROMINENCE)
    )
    sharpened = add_node("Mul", add_node("Mul", contrast.name, net.CONTRAST_SCALE), prominence)
    coarse_gain = _apply_clamped_exp(graph, add_node("Add", gain.name, sharpened))
    scale = add_node(
        "Sqrt",
        add_node(
            "Div",
            smoothed_power,
            add_node("MatMul", _compute_power(graph, harmonics).name, smoothing),
        ),
    )
    harmonic_gain = add_node("Mul", _apply_clamped_exp(graph, fill.name), scale)
    parts = [
        graph.add_aligned(
            graph.apply_op("Mul", old, coarse_gain), graph.apply_op("Mul", new, harmonic_gain)
        )
        for old, new in zip(coarse, harmonics, strict=True)
    ]
    trim = add_node("Exp", add_node("Tanh", apply_linear(graph, x, decoder.trim).name))
    rms = add_node("Sqrt", add_node("ReduceMean", _compute_power(graph, parts).name, axes=[1]))
    scale = add_node("Div", add_node("Mul", graph.align_delay(loudness, x), trim), rms)
    return [graph.apply_op("Mul", part, scale) for part in parts]


def _compute_power(graph: GraphBuilder, parts: list[StreamTensor]) -> StreamTensor:
    real, imaginary = (graph.apply_op("Mul", x, x.name) for x in parts)
    return graph.apply_op("Add", graph.add_aligned(real, imaginary), net.POWER_FLOOR)


def _compute_features(
    graph: GraphBuilder, power: StreamTensor, module: net.SpectralModule
) -> StreamTensor:
    add_node = graph.add_node
    mean = add_node("ReduceMean", power.name, axes=[1])
    fine = add_node(
        "Pow",
        add_node("Add", add_node("Div", power.name, mean), net.MASKING_RATIO),
        net.FINE_STRUCTURE_EXPONENT,
    )
    mels = add_node(
        "Add",
        add_node("MatMul", power.name, module.mels.numpy()),
        add_node("Mul", mean, net.MASKING_RATIO),
    )
    levels = add_node("Mul", add_node("Log", add_node("Concat", mels, mean, axis=1)), net.LOG_SCALE)
    parts = (
        add_node("Sub", add_node("Mul", fine, 2.0), 1.0),
        add_node("Add", levels, net.LOG_OFFSET),
    )
    return replace(power, name=add_node("Concat", *parts, axis=1), channel_count=net.FEATURE_COUNT)


def _mix_groups(
    graph: GraphBuilder, x: StreamTensor, layer: nn.Linear, values: str, source_count: int
) -> str:
    """Mix `source_count` groups of `values`, with log weights that `layer` predicts from `x`."""
    add_node = graph.add_node
    mixing_weights = add_node(
        "Reshape",
        add_node("Exp", apply_linear(graph, x, layer).name),
        [x.row_count, -1, source_count],
    )
    return add_node(
        "MatMul",
        mixing_weights,
        add_node("Reshape", values, [x.row_count, source_count, GROUP_SIZE]),
    )


def _normalize_groups(graph: GraphBuilder, groups: str, epsilon: float) -> str:
    """Scale each group to a mean square of 1."""
    add_node = graph.add_node
    power = add_node("ReduceMean", add_node("Mul", groups, groups), axes=[2])
    return add_node("Div", groups, add_node("Sqrt", add_node("Add", power, epsilon)))


def _apply_clamped_exp(graph: GraphBuilder, logs: str) -> str:
    return graph.add_node("Exp", graph.add_node("Min", logs, net.MAX_LOG_GAIN))
