"""Winograd convolution, which runs DAC's 7-tap layers with 2/7 of the multiplications."""

from dataclasses import replace

import numpy as np

from models_onnx.arrays import Floats
from models_onnx.graphs.builder import GraphBuilder, StreamTensor

TILE_ROWS = 6


def make_evaluation_matrix(point_count: int, term_count: int) -> Floats:
    """Return the Vandermonde matrix (point_count, term_count) of homogeneous polynomials.

    The evaluation points are evenly spaced on a half circle, which gives far less rounding error
    than the customary small integers.
    """
    angles = np.pi * np.arange(point_count)[:, None] / point_count
    degrees = np.arange(term_count)
    return np.asarray(np.sin(angles) ** degrees * np.cos(angles) ** degrees[::-1])


def apply_convolution(
    graph: GraphBuilder, x: StreamTensor, weight: Floats, dilation: int
) -> StreamTensor:
    """Apply a centered convolution with `weight` (output channels, input channels, kernel size).

    The number of rows in `x` must be a multiple of `TILE_ROWS` * `dilation`.
    """
    output_channels, input_channels, kernel_size = weight.shape
    point_count = TILE_ROWS + kernel_size - 1
    x = graph.prepend_context(x, (kernel_size - 1) * dilation + 1, kernel_size // 2 * dilation)
    # A tile is TILE_ROWS output rows, `dilation` apart.
    tile_starts = np.arange(x.row_count).reshape(-1, TILE_ROWS, dilation)[:, 0].ravel()
    row_indices = tile_starts + dilation * np.arange(point_count)[:, None]
    tiles = graph.add_node("Flatten", graph.add_node("Gather", x.name, row_indices))
    values = graph.add_node(
        "MatMul", np.linalg.inv(make_evaluation_matrix(point_count, point_count)).T, tiles
    )
    kernels = np.tensordot(make_evaluation_matrix(point_count, kernel_size), weight.T, 1)
    products = graph.add_node(
        "MatMul", graph.add_node("Reshape", values, [point_count, -1, input_channels]), kernels
    )
    tiles = graph.add_node(
        "MatMul",
        make_evaluation_matrix(point_count, TILE_ROWS).T,
        graph.add_node("Flatten", products),
    )
    output_order = np.argsort(row_indices[:TILE_ROWS].ravel())
    name = graph.add_node(
        "Gather", graph.add_node("Reshape", tiles, [-1, output_channels]), output_order
    )
    return replace(x, name=name, channel_count=output_channels)
