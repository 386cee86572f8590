"""Export a trained `lite-2` model as a codec directory.

python -m models_onnx.training.lite.export CORPUS weights.safetensors DIRECTORY
"""

import hashlib
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch
from safetensors.torch import load_file

from models_onnx.arrays import Floats
from models_onnx.codecs.description import CodecInfo, write_info
from models_onnx.codecs.integrity import write_codec_manifest
from models_onnx.codecs.quantizer import Quantizer
from models_onnx.training.common import corpus
from models_onnx.training.common.onnx_layers import to_float16
from models_onnx.training.common.options import INPUT_DIRECTORY, INPUT_FILE, OUTPUT_DIRECTORY
from models_onnx.training.lite.graphs import save_decoder, save_encoder
from models_onnx.training.lite.network import HOP_SAMPLES, LiteModel
from models_onnx.training.lite.quantizer import (
    CODEBOOK_COUNT,
    CODEBOOK_SIZE,
    GROUP_SIZE,
    MIN_CODEBOOK_COUNT,
    STAGE_GROUPS,
)

_RECEPTIVE_FIELD_FRAMES = 17
LATENT_SIZE = 256


def design_latent_embedding(covariance: Floats) -> Floats:
    """Return a linear map from the network's latents to the `LATENT_SIZE` values of a frame.

    Every injective map gives the same codes. At unit mean power, this one minimizes the error that
    white noise on the frame causes, with each group weighted by 2 ** (its stage count), the inverse
    of its quantization noise. `covariance` is that of the network's latents.
    """

    def compute_matrix_power(matrix: Floats, exponent: float) -> Floats:
        values, vectors = np.linalg.eigh(matrix)
        return np.asarray((vectors * values**exponent) @ vectors.T)

    error_weights = np.diag(2.0 ** np.bincount(STAGE_GROUPS).repeat(GROUP_SIZE))
    root = compute_matrix_power(covariance + 0.01 * np.eye(len(error_weights)), 0.5)
    shaping = np.linalg.solve(root, compute_matrix_power(root @ error_weights @ root, 0.25))
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(LATENT_SIZE, len(root))))[0]
    scale = np.sqrt(LATENT_SIZE / np.trace(shaping.T @ covariance @ shaping))
    return np.asarray(scale * shaping @ rotation.T)


@torch.no_grad()
def export_codec(weights_path: Path, clips: list[Floats], output_directory: Path) -> None:
    """Write a codec to `output_directory`, with the latent prior measured on `clips`."""
    model = LiteModel().eval()
    model.load_state_dict(load_file(weights_path))
    whole_frames = (
        torch.from_numpy(clip[None, : len(clip) // HOP_SAMPLES * HOP_SAMPLES]) for clip in clips
    )
    groups = torch.cat([model.encoder(audio)[0] for audio in whole_frames])
    latents = groups.flatten(1).double().numpy()
    size = latents.shape[1]
    group_selectors = np.eye(size, dtype=np.float16).reshape(-1, GROUP_SIZE, size)[
        list(STAGE_GROUPS)
    ]
    zero_bias = np.zeros((CODEBOOK_COUNT, 1))
    network_quantizer = Quantizer(
        group_selectors,
        zero_bias,
        to_float16(model.quantizer.codebooks),
        group_selectors,
        zero_bias,
    )
    embedding = design_latent_embedding(np.cov(latents.T))
    frame_quantizer = replace(
        network_quantizer,
        input_projections=group_selectors @ np.linalg.pinv(embedding).T,
        output_projections=group_selectors @ embedding,
    )

    output_directory.mkdir(parents=True, exist_ok=True)
    save_encoder(output_directory / "encoder.onnx", model.encoder, embedding)
    save_decoder(output_directory / "decoder.onnx", model.decoder, network_quantizer)
    frame_quantizer.save_graph(output_directory)
    frame_quantizer.save_prior(
        output_directory, latents.mean(0) @ embedding, np.cov((latents @ embedding).T)
    )
    digest = hashlib.sha256(weights_path.read_bytes()).hexdigest()
    sizes = (corpus.SAMPLE_RATE, HOP_SAMPLES, LATENT_SIZE, CODEBOOK_COUNT, CODEBOOK_SIZE)
    info = CodecInfo(
        output_directory.name, digest, *sizes, _RECEPTIVE_FIELD_FRAMES, MIN_CODEBOOK_COUNT
    )
    write_info(output_directory, info)
    write_codec_manifest(output_directory, info)


@click.command(help=__doc__)
@click.argument("corpus_directory", type=INPUT_DIRECTORY)
@click.argument("weights_path", type=INPUT_FILE)
@click.argument("output_directory", type=OUTPUT_DIRECTORY)
def main(corpus_directory: Path, weights_path: Path, output_directory: Path) -> None:
    export_codec(
        weights_path, corpus.read_speech(corpus_directory, held_out=False)[::10], output_directory
    )


if __name__ == "__main__":
    main()
