"""The cell magnitudes of analog mode are independent of the audio, which the key recovers."""

import numpy as np
import pytest

from calibration.signals.patterns import Grid
from calibration.signals.settings import LinkSettings
from edge.link.analog import AnalogLink
from edge.link.scrambler import Scrambler
from models_onnx.codecs import catalog
from tests.support.device import load_speech

LINEAR_SCREEN = tuple(np.linspace(0, 1, 256))
SETTINGS = LinkSettings(Grid(32, 32, 0, 0, 36, 36), None, None, LINEAR_SCREEN, 256)


@pytest.fixture(scope="module")
def codec():
    return catalog.load_codec("lite")


def encode_cells(link, exposure, latents):
    picture, ranges = link.encode_latents(Scrambler(bytes(32)), exposure, latents)
    return picture.levels[0].ravel() / 127.5 - 1, ranges


@pytest.mark.parametrize("group", [1, 2, 3, 4])
def test_cell_magnitudes_are_independent_of_audio(codec, group):
    link = AnalogLink(SETTINGS, codec, group)
    mean = codec.get_latent_prior()[0][None]
    inputs = [
        codec.create_encoder().push_rows(load_speech(2))[40 : 40 + group**2],
        codec.create_encoder().push_rows(np.zeros(32000, np.float32))[: group**2],
        mean,
        mean + 1e4 * np.eye(1, mean.size),
    ]
    first, *rest = (np.sort(np.abs(encode_cells(link, 5, latents)[0])) for latents in inputs)
    for magnitudes in rest:
        np.testing.assert_allclose(magnitudes, first, atol=1e-9)


@pytest.mark.parametrize("group", [1, 3])
def test_latents_decode_with_key(codec, group):
    link = AnalogLink(SETTINGS, codec, group)
    groups = (
        codec.create_encoder()
        .push_rows(load_speech(3))[:90]
        .reshape(-1, group**2, codec.info.latent_size)
    )
    pairs = [encode_cells(link, index, frames) for index, frames in enumerate(groups)]
    cells, ranges = (np.stack(part) for part in zip(*pairs, strict=True))
    error = (
        link.decode_latents(
            cells, link.make_prior(Scrambler(bytes(32)), range(len(cells)), ranges), ranges
        )
        - groups
    )
    quantizer_basis = np.linalg.qr(codec.get_quantizer_directions().T)[0]
    signal = (groups - codec.get_latent_prior()[0]) @ quantizer_basis
    assert np.square(error @ quantizer_basis).sum() < 1e-3 * np.square(signal).sum()
