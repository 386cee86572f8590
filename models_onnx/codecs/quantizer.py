"""The factorized residual vector quantizer that all the codecs share, as ONNX nodes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import TensorProto

from models_onnx.arrays import Floats
from models_onnx.graphs.builder import GraphBuilder, StreamTensor

BATCH_FRAMES = 10


@dataclass(frozen=True)
class Quantizer:
    """The weights of a residual vector quantizer (RVQ).

    Each stage projects the residual to the code width, selects the nearest codeword, projects that
    back to the latent size, and subtracts it from the residual.
    """

    input_projections: Floats  # (stages, code width, latent size)
    input_biases: Floats  # (stages, code width)
    codebooks: Floats  # (stages, codebook size, code width)
    output_projections: Floats  # (stages, code width, latent size)
    output_biases: Floats  # (stages, latent size)
    uses_cosine_similarity: bool = (
        True  # If False, the nearest codeword is found by Euclidean distance.
    )

    def save_graph(self, directory: Path) -> None:
        """Save quantizer.onnx, which maps `BATCH_FRAMES` latent frames to their codes."""
        graph = GraphBuilder(BATCH_FRAMES, [BATCH_FRAMES, self.input_projections.shape[2]])
        residual, codes = "input", []
        for stage, codewords in enumerate(self.codebooks):
            codebook = graph.add_constant(codewords)
            projection = graph.add_node(
                "Gemm", residual, self.input_projections[stage].T, self.input_biases[stage]
            )
            candidates = (
                graph.add_node("LpNormalization", codebook)
                if self.uses_cosine_similarity
                else codebook
            )
            scores = graph.add_node("MatMul", projection, graph.add_node("Transpose", candidates))
            if not self.uses_cosine_similarity:
                scores = graph.add_node("Sub", scores, np.square(codewords).sum(axis=1) / 2)
            codes.append(graph.add_node("ArgMax", scores, axis=1))
            if stage < len(self.codebooks) - 1:
                selected = graph.add_node("Flatten", graph.add_node("Gather", codebook, codes[-1]))
                contribution = graph.add_node(
                    "Gemm", selected, self.output_projections[stage], self.output_biases[stage]
                )
                residual = graph.add_node("Sub", residual, contribution)
        output = graph.add_node("Concat", *codes, axis=1)
        graph.save_model(
            directory / "quantizer.onnx", output, [BATCH_FRAMES, len(codes)], TensorProto.INT64
        )

    def save_prior(self, directory: Path, mean: Floats, covariance: Floats) -> None:
        """Save latents.npz: the latent frames' statistics, and the input projections' span."""
        directions = np.concatenate(list(self.input_projections)).astype(np.float32)
        if len(directions) > len(mean):
            # The directions are linearly dependent, so an orthonormal basis of their span is
            # smaller.
            eigenvalues, eigenvectors = np.linalg.eigh(directions.T.astype(float) @ directions)
            directions = eigenvectors.T[eigenvalues > 1e-9 * eigenvalues[-1]].astype(np.float32)
        np.savez(
            directory / "latents.npz",
            directions=directions,
            mean=mean.astype(np.float32),
            covariance=covariance.astype(np.float32),
        )

    def start_decoder(self, chunk_frames: int) -> tuple[GraphBuilder, StreamTensor]:
        """Return a new graph that takes `chunk_frames` rows of codes, and their dequantized
        latents.
        """
        codebooks, projections = self.codebooks, self.output_projections
        if self.output_biases.any():
            # Each bias becomes an extra codeword component, so an absent stage also omits its bias.
            codebooks = np.pad(codebooks, ((0, 0), (0, 0), (0, 1)), constant_values=1)
            projections = np.concatenate([projections, self.output_biases[:, None]], axis=1)
        stage_count, codebook_size, code_width = codebooks.shape
        graph = GraphBuilder(chunk_frames, [chunk_frames, stage_count], TensorProto.INT64)
        # An absent code is negative. It selects an arbitrary codeword, which is then zeroed.
        index = graph.add_node("Add", "input", codebook_size * np.arange(stage_count))
        presence_mask = graph.add_node(
            "Cast", graph.add_node("Greater", "input", -1), to=TensorProto.FLOAT
        )
        selected = graph.add_node("Gather", codebooks.reshape(-1, code_width), index)
        selected = graph.add_node(
            "Flatten",
            graph.add_node("Mul", selected, graph.add_node("Unsqueeze", presence_mask, [2])),
        )
        x = StreamTensor(selected, chunk_frames, stage_count * code_width)
        return graph, graph.apply_linear(
            x, projections.reshape(x.channel_count, -1), np.zeros(projections.shape[2])
        )
