"""Weights that make DAC's architecture a working transform codec, with no training or PyTorch.

The strided convolutions collect each frame's samples, the last layer takes their DCT, and each
codebook quantizes four coefficients. The codewords are fixed and suit speech at -16 LUFS, so the
codec is sensitive to level: it rounds quiet speech to zero.
"""

import json

import numpy as np
import scipy.fft
from safetensors.numpy import save_file

from models_onnx.codecs.dac import HOP_SAMPLES, STRIDES

LATENT_SIZE, CODEBOOK_COUNT, CODEBOOK_SIZE, GROUP_SIZE = 256, 12, 1024, 4
# The DCT coefficients that are coded, which cover 100 to 1,300 Hz.
CODED_COEFFICIENTS = np.arange(4, 4 + CODEBOOK_COUNT * GROUP_SIZE)
# Codewords on a sphere this large make cosine similarity approximate Euclidean distance.
SPHERE_RADIUS = 10


def write_transform_dac(directory, seed=0):
    """Write config.json and model.safetensors. `seed` selects the codewords."""
    weights = {}
    add_convolutions(weights)
    add_quantizer(weights, np.random.default_rng(seed))
    directory.mkdir(parents=True)
    config = {"sampling_rate": 16000, "downsampling_ratios": STRIDES, "n_codebooks": CODEBOOK_COUNT}
    (directory / "config.json").write_text(json.dumps(config))
    tensors = {name: np.ascontiguousarray(value, np.float32) for name, value in weights.items()}
    save_file(tensors, directory / "model.safetensors")
    return directory


def add_convolutions(weights):
    def add_layer(name, weight, output_axis=0):
        weights[f"{name}.weight"] = weight
        weights[f"{name}.bias"] = np.zeros(weight.shape[output_axis])

    def add_identity_snake(name, channels):
        weights[f"{name}.alpha"] = np.zeros(channels)

    def add_identity_units(block, channels):
        for unit in (f"{block}.res_unit{index}" for index in (1, 2, 3)):
            for index, kernel_size in (1, 7), (2, 1):
                add_identity_snake(f"{unit}.snake{index}", channels)
                add_layer(f"{unit}.conv{index}", np.zeros((channels, channels, kernel_size)))

    def make_centered_kernel(matrix, kernel_size):
        return matrix[..., None] * (np.arange(kernel_size) == kernel_size // 2)

    channels = 1
    for index, stride in enumerate(STRIDES):
        encoder_block, decoder_block = f"encoder.block.{index}", f"decoder.block.{3 - index}"
        kernel, padding = np.zeros((stride * channels, channels, 2 * stride)), -(-stride // 2)
        polyphase = np.eye(stride * channels).reshape(-1, stride, channels).transpose(0, 2, 1)
        kernel[..., padding : padding + stride] = polyphase
        add_layer(f"{encoder_block}.conv1", kernel)
        add_layer(f"{decoder_block}.conv_t1", kernel, output_axis=1)
        add_identity_snake(f"{encoder_block}.snake1", channels)
        add_identity_snake(f"{decoder_block}.snake1", stride * channels)
        add_identity_units(encoder_block, channels)
        add_identity_units(decoder_block, channels)
        channels *= stride
    dct_matrix = scipy.fft.dct(np.eye(HOP_SAMPLES), axis=0, norm="ortho")[:LATENT_SIZE]
    add_layer("encoder.conv1", make_centered_kernel(np.eye(1), 7))
    add_layer("encoder.conv2", make_centered_kernel(dct_matrix, 3))
    add_layer("decoder.conv1", make_centered_kernel(dct_matrix.T, 7))
    add_layer("decoder.conv2", make_centered_kernel(np.eye(1), 7))
    add_identity_snake("encoder.snake1", HOP_SAMPLES)
    add_identity_snake("decoder.snake1", 1)


def add_quantizer(weights, rng):
    for stage, coefficients in enumerate(CODED_COEFFICIENTS.reshape(-1, GROUP_SIZE)):
        directions = rng.normal(size=(CODEBOOK_SIZE, GROUP_SIZE))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
        radii = np.r_[0, np.geomspace(0.05, 3, CODEBOOK_SIZE - 1)][:, None]
        projection = np.eye(LATENT_SIZE)[[*coefficients, 0]]
        projection[-1] = 0
        stage_weights = {
            "codebook.weight": np.c_[radii * directions, np.sqrt(SPHERE_RADIUS**2 - radii**2)],
            "in_proj.weight": projection[..., None],
            "in_proj.bias": np.r_[np.zeros(GROUP_SIZE), SPHERE_RADIUS],
            "out_proj.weight": projection.T[..., None],
            "out_proj.bias": np.zeros(LATENT_SIZE),
        }
        weights |= {f"quantizer.quantizers.{stage}.{k}": v for k, v in stage_weights.items()}
