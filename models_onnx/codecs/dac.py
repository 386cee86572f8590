"""Streaming ONNX graphs for the Descript Audio Codec, from weights under transformers' names."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from models_onnx.arrays import Floats
from models_onnx.codecs.quantizer import Quantizer
from models_onnx.graphs import winograd
from models_onnx.graphs.builder import GraphBuilder, StreamTensor

STRIDES = (2, 4, 5, 8)
HOP_SAMPLES = math.prod(STRIDES)
DILATIONS = (1, 3, 9)
CHUNK_FRAMES = 27  # This gives every residual unit a whole number of Winograd tiles.
# The coefficients of sin(pi r)^2 / r^2 as a polynomial in r^2, for -0.5 <= r <= 0.5.
SINE_SQUARED_COEFFICIENTS = (
    np.polynomial.Chebyshev.interpolate(lambda s: (np.pi * np.sinc(s**0.5)) ** 2, 4, [0, 0.25])
    .convert(kind=np.polynomial.Polynomial)
    .coef
)

type WeightLoader = Callable[[str], Floats]


class DacBuilder:
    """Adds DAC's layers to `graph`. Each method's `name` is the prefix of that layer's weights."""

    def __init__(self, graph: GraphBuilder, weights: WeightLoader) -> None:
        self.graph, self.weights = graph, weights

    def apply_snake(self, x: StreamTensor, name: str) -> StreamTensor:
        """Apply the Snake activation, x + sin(alpha x)^2 / alpha.

        The sine is a polynomial in Horner form, because onnxruntime's Sin uses only one thread.
        """
        op, alpha = self.graph.add_node, self.weights(f"{name}.alpha").ravel()
        phase = op("Mul", x.name, alpha / np.pi)
        offset = op("Sub", phase, op("Round", phase))
        polynomial = square = op("Mul", offset, offset)
        for coefficient in SINE_SQUARED_COEFFICIENTS[-2::-1] / SINE_SQUARED_COEFFICIENTS[-1]:
            polynomial = op("Mul", op("Add", polynomial, coefficient), square)
        return self.graph.apply_op(
            "Add", x, op("Mul", polynomial, SINE_SQUARED_COEFFICIENTS[-1] / (alpha + 1e-9))
        )

    def apply_convolution(
        self, x: StreamTensor, name: str, stride: int = 1, bias: bool = True
    ) -> StreamTensor:
        """Apply a padded 1-D convolution as a matrix product."""
        weight = self.weights(f"{name}.weight")
        output_channels, _, kernel_size = weight.shape
        if kernel_size > 1:
            padding = kernel_size // 2 if stride == 1 else math.ceil(stride / 2)
            x = self.graph.gather_windows(x, kernel_size, padding, stride)
        bias_vector = self.weights(f"{name}.bias") if bias else np.zeros(output_channels)
        return self.graph.apply_linear(x, weight.T.reshape(-1, output_channels), bias_vector)

    def apply_transposed_convolution(
        self, x: StreamTensor, name: str, stride: int, crops_odd_strides: bool
    ) -> StreamTensor:
        """Apply a transposed convolution: each pair of adjacent rows gives `stride` output rows."""
        weight = self.weights(f"{name}.weight").transpose(0, 2, 1)
        matrix = np.concatenate([weight[:, stride:], weight[:, :stride]]).reshape(
            2 * x.channel_count, -1
        )
        bias = np.tile(self.weights(f"{name}.bias"), stride)
        x = self.graph.split_rows(
            self.graph.apply_linear(self.graph.gather_windows(x, 2, 1), matrix, bias), stride
        )
        # The padding crops the output. In DAC, an odd stride crops one additional row.
        missing_rows = x.missing_rows + (stride % 2 if crops_odd_strides else 0)
        return replace(
            x, delay_rows=x.delay_rows + math.ceil(stride / 2), missing_rows=missing_rows
        )

    def apply_residual_units(self, x: StreamTensor, block: str) -> StreamTensor:
        """Apply one residual unit for each of `DILATIONS`."""
        for index, dilation in enumerate(DILATIONS, 1):
            unit = f"{block}.res_unit{index}"
            y = self.apply_snake(x, f"{unit}.snake1")
            y = winograd.apply_convolution(
                self.graph, y, self.weights(f"{unit}.conv1.weight"), dilation
            )
            y = self.graph.apply_op("Add", y, self.weights(f"{unit}.conv1.bias"))
            x = self.graph.add_aligned(
                x, self.apply_convolution(self.apply_snake(y, f"{unit}.snake2"), f"{unit}.conv2")
            )
        return x

    def build_encoder(self, name: str, strides: Sequence[int]) -> StreamTensor:
        """Add the encoder, from the graph's input samples to latent frames."""
        x = StreamTensor(
            self.graph.add_node("Reshape", "input", [-1, 1]),
            self.graph.chunk_frames * HOP_SAMPLES,
            1,
        )
        x = self.apply_convolution(x, f"{name}.conv1")
        for index, stride in enumerate(strides):
            block = f"{name}.block.{index}"
            x = self.apply_snake(self.apply_residual_units(x, block), f"{block}.snake1")
            x = self.apply_convolution(x, f"{block}.conv1", stride)
        return self.apply_convolution(self.apply_snake(x, f"{name}.snake1"), f"{name}.conv2")

    def build_decoder(
        self, x: StreamTensor, name: str, strides: Sequence[int], crops_odd_strides: bool
    ) -> StreamTensor:
        """Add the decoder, from the latent frames `x` to samples before the output activation."""
        x = self.apply_convolution(x, f"{name}.conv1")
        for index, stride in enumerate(strides):
            block = f"{name}.block.{index}"
            x = self.apply_transposed_convolution(
                self.apply_snake(x, f"{block}.snake1"),
                f"{block}.conv_t1",
                stride,
                crops_odd_strides,
            )
            x = self.apply_residual_units(x, block)
        return self.apply_convolution(self.apply_snake(x, f"{name}.snake1"), f"{name}.conv2")


def read_quantizer(weights: WeightLoader, codebook_count: int) -> Quantizer:
    """Read the first `codebook_count` stages of DAC's residual vector quantizer."""

    def stack_stages(name: str) -> Floats:
        return np.stack(
            [weights(f"quantizer.quantizers.{n}.{name}") for n in range(codebook_count)]
        )

    return Quantizer(
        input_projections=stack_stages("in_proj.weight")[..., 0],
        input_biases=stack_stages("in_proj.bias"),
        codebooks=stack_stages("codebook.weight"),
        output_projections=stack_stages("out_proj.weight")[..., 0].transpose(0, 2, 1),
        output_biases=stack_stages("out_proj.bias"),
    )


def save_encoder(path: Path, weights: WeightLoader) -> None:
    graph = GraphBuilder(CHUNK_FRAMES, [CHUNK_FRAMES * HOP_SAMPLES])
    graph.save_stream(path, DacBuilder(graph, weights).build_encoder("encoder", STRIDES))


def save_decoder(path: Path, weights: WeightLoader, quantizer: Quantizer) -> None:
    graph, x = quantizer.start_decoder(CHUNK_FRAMES)
    x = DacBuilder(graph, weights).build_decoder(
        x, "decoder", STRIDES[::-1], crops_odd_strides=True
    )
    graph.save_stream(path, graph.apply_op("Tanh", x))
