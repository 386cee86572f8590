"""Converts codes to quantized latent frames, using the constants in a codec's ONNX graphs."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray
from onnx import numpy_helper

from models_onnx.arrays import Floats, Ints
from models_onnx.codecs.integrity import verify_codec_file
from models_onnx.errors import ModelError


class Dequantizer:
    """Maps codes (frames, codebooks) to latent frames (frames, latent_size).

    The graphs must have been built with `Quantizer`. The codewords are read from the decoder, since
    only that graph holds those of every stage.
    """

    def __init__(self, directory: Path, latent_size: int) -> None:
        try:
            decoder = _GraphConstants(directory / "decoder.onnx")
            [offsets], [codewords] = (
                decoder.get_constant_inputs("Add", 0),
                decoder.get_constant_inputs("Gather", 0),
            )
            weight, bias = decoder.get_constant_inputs("Gemm", 0)
            if weight.shape[1] != latent_size:
                # The decoder works in a subspace. Its embedding in the latent frame is recovered by
                # least squares from the quantizer's output projections.
                quantizer = _GraphConstants(directory / "quantizer.onnx")
                stage_count = len(offsets) - 1
                projections = np.concatenate(
                    [
                        quantizer.get_constant_inputs("Gemm", 2 * n + 1)[0]
                        for n in range(stage_count)
                    ]
                )
                embedding = np.linalg.lstsq(
                    weight[: len(projections)].astype(float), projections, rcond=None
                )[0]
                weight, bias = weight @ embedding, np.broadcast_to(bias, len(embedding)) @ embedding
        except (LookupError, ValueError, DecodeError) as error:
            raise ModelError(
                f"cannot derive the latent frames of the codec in {directory} from its graphs",
                hint="build them with `models_onnx.codecs.quantizer.Quantizer`",
            ) from error
        self._offsets: Ints = offsets
        self._codewords: Floats = codewords.astype(np.float32)
        self._weight: Floats = weight.astype(np.float32)
        self._bias: Floats = bias.astype(np.float32)

    def __call__(self, codes: Ints) -> Floats:
        rows = codes + self._offsets[: codes.shape[1]]
        codewords = self._codewords[rows].reshape(len(codes), -1)
        return np.asarray(codewords @ self._weight[: codewords.shape[1]] + self._bias)


class _GraphConstants:
    """The initializers of an ONNX graph, accessed through the nodes that use them."""

    def __init__(self, path: Path) -> None:
        verify_codec_file(path.parent, path.name)
        graph = onnx.load(path).graph
        self._nodes, self._initializers = graph.node, {t.name: t for t in graph.initializer}
        # Half-precision constants reach their node through a cast.
        for node in graph.node:
            if node.op_type == "Cast" and node.input[0] in self._initializers:
                self._initializers[node.output[0]] = self._initializers[node.input[0]]

    def get_constant_inputs(self, op_type: str, index: int) -> list[NDArray[Any]]:
        """Return the constant inputs of the node at `index` among those of type `op_type`."""
        node = [node for node in self._nodes if node.op_type == op_type][index]
        return [
            numpy_helper.to_array(self._initializers[n])
            for n in node.input
            if n in self._initializers
        ]
