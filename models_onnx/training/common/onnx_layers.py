"""The layers of blocks.py, as parts of a streaming ONNX graph."""

from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from models_onnx.arrays import Floats
from models_onnx.graphs.builder import GraphBuilder, StreamTensor
from models_onnx.training.common.blocks import (
    BIN_COUNT,
    CHANNEL_COUNT,
    KERNEL_SIZE,
    STEP_SAMPLES,
    WINDOW_SAMPLES,
    GatedConvBlock,
)


def to_float16(tensor: Tensor) -> Floats:
    return tensor.detach().half().numpy()


def apply_linear(graph: GraphBuilder, x: StreamTensor, layer: nn.Linear) -> StreamTensor:
    return graph.apply_linear(x, to_float16(layer.weight.T), to_float16(layer.bias))


def apply_layer_norm(graph: GraphBuilder, x: StreamTensor) -> StreamTensor:
    return graph.apply_op("LayerNormalization", x, np.ones(x.channel_count))


def apply_blocks(graph: GraphBuilder, x: StreamTensor, stack: nn.Sequential) -> StreamTensor:
    """Add the nodes of each `GatedConvBlock` in `stack`."""
    for block in (block for block in stack if isinstance(block, GatedConvBlock)):
        y = graph.gather_windows(x, KERNEL_SIZE, KERNEL_SIZE - 1 - block.lookahead_steps)
        y = graph.apply_op(
            "Mul",
            graph.apply_op("Reshape", y, [-1, KERNEL_SIZE, CHANNEL_COUNT]),
            to_float16(block.taps),
        )
        summed = graph.add_node("MatMul", np.ones((1, KERNEL_SIZE)), y.name)
        y = replace(
            y,
            name=graph.add_node("Reshape", summed, [-1, CHANNEL_COUNT]),
            channel_count=CHANNEL_COUNT,
        )
        gate, value = graph.split_channels(
            apply_linear(graph, apply_layer_norm(graph, y), block.expand), 2
        )
        gate = graph.apply_op("Mul", gate, graph.add_node("Sigmoid", gate.name))
        x = graph.add_aligned(
            x, apply_linear(graph, graph.apply_op("Mul", gate, value.name), block.contract)
        )
    return x


def apply_stft(graph: GraphBuilder, steps: StreamTensor) -> list[StreamTensor]:
    """Return the STFT's real and imaginary parts. Each row of `steps` is one hop of samples."""
    x = graph.apply_op(
        "MatMul", graph.gather_windows(steps, 3, 1), graph.build_fourier_basis(WINDOW_SAMPLES)
    )
    return graph.split_channels(replace(x, channel_count=2 * BIN_COUNT), 2)


def apply_inverse_stft(graph: GraphBuilder, parts: list[StreamTensor]) -> StreamTensor:
    """Return the inverse STFT of the real and imaginary `parts`, clipped to full scale."""
    real, imaginary = parts
    bin_weights = np.tile(np.r_[1, np.full(BIN_COUNT - 2, 2), 1], 2) / WINDOW_SAMPLES
    inverse = graph.add_node(
        "Transpose", graph.add_node("Mul", graph.build_fourier_basis(WINDOW_SAMPLES), bin_weights)
    )
    x = graph.apply_op("MatMul", graph.apply_op("Concat", real, imaginary.name, axis=1), inverse)
    # Overlap-add the previous window's last third, the current middle third and the next first
    # third.
    thirds = graph.split_channels(
        graph.gather_windows(replace(x, channel_count=WINDOW_SAMPLES), 3, 1), 9
    )
    x = graph.apply_op("Sum", thirds[2], thirds[4].name, thirds[6].name)
    return graph.split_rows(graph.apply_op("Clip", x, -1.0, 1.0), STEP_SAMPLES)
