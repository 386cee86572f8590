"""Export the anonymizer as synthesiser.onnx and voices.npz.

python -m models_onnx.training.anonymizer.export EXAMPLES weights.safetensors DIRECTORY
"""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch
from safetensors.torch import load_file

from models_onnx.anonymizer.frames import HOP_SAMPLES
from models_onnx.anonymizer.runtime import SYNTHESIZER_FILENAME, VOICES_FILENAME
from models_onnx.arrays import Floats
from models_onnx.checksums import write_manifest
from models_onnx.graphs.builder import GraphBuilder, StreamTensor
from models_onnx.training.anonymizer import network as net
from models_onnx.training.anonymizer.examples import fit_pool
from models_onnx.training.common.blocks import STEP_SAMPLES, WINDOW_SAMPLES
from models_onnx.training.common.onnx_layers import (
    apply_blocks,
    apply_inverse_stft,
    apply_layer_norm,
    apply_linear,
    apply_stft,
    to_float16,
)
from models_onnx.training.common.options import INPUT_DIRECTORY, INPUT_FILE, OUTPUT_DIRECTORY

CHUNK_FRAMES = 50
# The overlap-add gain of Hann analysis and synthesis windows at a hop of a third of their length.
_OVERLAP_GAIN = 9 / 8


def compute_minimum_phase(log_gains: Floats) -> Floats:
    """Return the minimum phase for each row of `log_gains`, by folding the real cepstrum.

    The filter then rings only after a pulse, as a vocal tract does.
    """
    cepstrum = np.fft.irfft(log_gains)
    cepstrum[:, 1 : WINDOW_SAMPLES // 2] *= 2
    cepstrum[:, WINDOW_SAMPLES // 2 + 1 :] = 0
    return np.fft.rfft(cepstrum).imag


def build_soft_units(
    graph: GraphBuilder, states: StreamTensor, head: net.SoftUnits
) -> StreamTensor:
    """Add the nodes of `head`, which maps content states to soft units."""
    x = graph.apply_op(
        "Div", graph.apply_op("Sub", states, to_float16(head.mean)), to_float16(head.deviation)
    )
    x = apply_blocks(graph, apply_linear(graph, x, head.read), head.blocks)
    return apply_layer_norm(graph, apply_linear(graph, apply_layer_norm(graph, x), head.write))


def build_excitation(
    graph: GraphBuilder, pulses: StreamTensor, noise: StreamTensor, voicing: StreamTensor
) -> list[StreamTensor]:
    """Return the real and imaginary STFT of the pulses and the noise, mixed by `voicing` logits."""
    periodic = graph.add_node("Mul", graph.add_node("Sigmoid", voicing.name), net.PERIODIC_FRACTION)
    gains = (
        graph.add_node("Sqrt", periodic),
        graph.add_node("Sqrt", graph.add_node("Sub", 1.0, periodic)),
    )
    spectra = [
        apply_stft(graph, graph.split_rows(x, HOP_SAMPLES // STEP_SAMPLES)) for x in (pulses, noise)
    ]
    mixed = []
    for pair in zip(*spectra, strict=True):
        terms = [
            graph.add_node("Mul", graph.align_delay(x, voicing), s)
            for x, s in zip(pair, gains, strict=True)
        ]
        mixed.append(replace(voicing, name=graph.add_node("Add", *terms)))
    return mixed


def apply_envelope_filter(
    graph: GraphBuilder, parts: list[StreamTensor], knots: StreamTensor
) -> list[StreamTensor]:
    """Multiply the complex STFT `parts` by the minimum-phase filter with the log gains `knots`."""
    gain = graph.add_node(
        "Div",
        graph.add_node("Exp", graph.add_node("MatMul", knots.name, net.KNOT_INTERPOLATION)),
        _OVERLAP_GAIN,
    )
    phase = graph.add_node("MatMul", knots.name, compute_minimum_phase(net.KNOT_INTERPOLATION))
    cosine, sine = (
        graph.add_node("Mul", gain, graph.add_node(op_type, phase)) for op_type in ("Cos", "Sin")
    )
    real, imaginary = parts
    return [
        graph.apply_op(
            "Sub", graph.apply_op("Mul", real, cosine), graph.add_node("Mul", imaginary.name, sine)
        ),
        graph.apply_op(
            "Add", graph.apply_op("Mul", real, sine), graph.add_node("Mul", imaginary.name, cosine)
        ),
    ]


def save_synthesizer(path: Path, model: net.VoiceConverter) -> None:
    """Save the graph. An input row is a frame's content states, log F0, voice, pulses and noise."""
    widths = [net.CONTENT_STATE_SIZE, 1 + net.EMBEDDING_SIZE, HOP_SAMPLES, HOP_SAMPLES]
    graph, layers = GraphBuilder(CHUNK_FRAMES, [CHUNK_FRAMES, sum(widths)]), model.synthesiser
    states, conditions, pulses, noise = (
        StreamTensor(
            graph.add_node("Slice", "input", [end - width], [end], [1]), CHUNK_FRAMES, width
        )
        for width, end in zip(widths, np.cumsum(widths).tolist(), strict=True)
    )
    conditions = graph.apply_op(
        "Sub", conditions, net.REFERENCE_LOG_HERTZ * np.eye(1, 1 + net.EMBEDDING_SIZE)
    )
    content = apply_linear(graph, build_soft_units(graph, states, model.units), layers.read)
    x = apply_blocks(
        graph,
        graph.add_aligned(apply_linear(graph, conditions, layers.condition), content),
        layers.slow,
    )
    x = apply_layer_norm(
        graph,
        apply_blocks(graph, graph.split_rows(apply_linear(graph, x, layers.split), 2), layers.fast),
    )
    parts = build_excitation(graph, pulses, noise, apply_linear(graph, x, layers.voicing))
    parts = apply_envelope_filter(graph, parts, apply_linear(graph, x, layers.envelope))
    graph.save_stream(path, apply_inverse_stft(graph, parts))


@torch.no_grad()
def export_anonymizer(examples_directory: Path, weights_path: Path, output_directory: Path) -> None:
    model = net.VoiceConverter()
    model.load_state_dict(load_file(weights_path))
    output_directory.mkdir(parents=True, exist_ok=True)
    save_synthesizer(output_directory / SYNTHESIZER_FILENAME, model)
    fit_pool(examples_directory).save_npz(output_directory / VOICES_FILENAME)
    write_manifest(output_directory, [SYNTHESIZER_FILENAME, VOICES_FILENAME])


@click.command(help=__doc__)
@click.argument("examples_directory", type=INPUT_DIRECTORY)
@click.argument("weights_path", type=INPUT_FILE)
@click.argument("output_directory", type=OUTPUT_DIRECTORY)
def main(examples_directory: Path, weights_path: Path, output_directory: Path) -> None:
    export_anonymizer(examples_directory, weights_path, output_directory)


if __name__ == "__main__":
    main()
