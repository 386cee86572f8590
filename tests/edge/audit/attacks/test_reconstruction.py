"""Each attack must work without the scrambler, or its failure with it would mean nothing."""

from itertools import count

import numpy as np
import pytest

from edge.audit.attacks import reconstruction
from edge.audit.attacks.layouts import AnalogLayout, ExactLayout
from edge.audit.attacks.testbed import AttackTestbed
from edge.device.state import StateDirectory
from edge.link.scrambler import Scrambler
from models_onnx.codecs import catalog
from tests.support.device import load_speech
from tests.support.seeded_audit import open_seeded_rig, seed_random_sources

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def seeded_keys(monkeypatch):
    seed_random_sources(monkeypatch)


@pytest.fixture(scope="module")
def testbed(device):
    return AttackTestbed(StateDirectory(device.state_directory), device.key, open_seeded_rig)


@pytest.fixture(scope="module")
def codec():
    return catalog.load_codec("lite")


@pytest.fixture(scope="module")
def latents(codec):
    """Independent latent frames, which keep chance correlations small."""
    return np.random.default_rng(1).multivariate_normal(
        *codec.get_latent_prior(), 2360, check_valid="ignore"
    )


@pytest.fixture(scope="module")
def analog(testbed, codec, latents):
    return AnalogLayout(testbed.key, codec, latents[360:], 1)


def intercept_slots(testbed, layout, slots):
    counts = testbed.capture_counts([picture for picture, _ in slots], layout.capture)
    return reconstruction.InterceptedMeasurements(
        layout, testbed.dequantize_counts(counts, layout.capture)
    )


@pytest.fixture(scope="module")
def unscrambled(testbed, analog, latents):
    return intercept_slots(testbed, analog, analog.encode_slots(latents[:360], None))


def measure_code_accuracy(codec, codes, latents):
    """Return the fraction of frames whose first code is correct."""
    return np.mean(codes[: len(latents), 0] == codec.quantize_latents(latents)[:, 0])


def test_testbed_exposures_decode_with_key(testbed, analog, codec):
    speech_latents = codec.create_encoder().process_all(load_speech(3))
    scrambler = Scrambler(bytes(32))
    slots = analog.encode_slots(speech_latents, scrambler)
    counts = testbed.capture_counts([picture for picture, _ in slots], analog.capture)
    assert (
        measure_code_accuracy(codec, analog.decode_counts(counts, slots, scrambler), speech_latents)
        > 0.8
    )


def test_accuracy_increases_with_known_mask_fraction(testbed, unscrambled, codec, latents):
    rng, mask = np.random.default_rng(0), testbed.enrollment.mask
    models = [
        testbed.measure_model(reconstruction.guess_mask(mask, known_fraction, rng))
        for known_fraction in (0, 0.3, 1)
    ]
    accuracy_0, accuracy_30, accuracy_100 = (
        measure_code_accuracy(
            codec, reconstruction.reconstruct_with_model(unscrambled, m), latents[:360]
        )
        for m in models
    )
    assert accuracy_0 < accuracy_30 < accuracy_100
    assert accuracy_100 > 0.4


def test_replica_psf_has_negligible_noise(device):
    noise_seeds = count()
    testbed = AttackTestbed(
        StateDirectory(device.state_directory),
        device.key,
        lambda *rig: open_seeded_rig(*rig, next(noise_seeds)),
    )
    first, second = (testbed.measure_model(testbed.enrollment.mask).psf.ravel() for _ in range(2))
    assert not np.array_equal(first, second)
    assert np.corrcoef(first, second)[0, 1] > 0.999


def test_known_plaintext_attack_recovers_codes(testbed, unscrambled, codec, latents):
    assert (
        measure_code_accuracy(
            codec,
            reconstruction.reconstruct_from_known_plaintext(unscrambled, testbed, False),
            latents[:360],
        )
        > 0.3
    )


def test_no_psf_attack_generalizes_from_other_masks(testbed, unscrambled, codec, latents):
    rng, mask = np.random.default_rng(0), testbed.enrollment.mask
    other_models = [
        testbed.measure_model(reconstruction.guess_mask(mask, 0, rng)) for _ in range(8)
    ]
    mean = codec.get_latent_prior()[0]
    guess = (
        reconstruction.estimate_latents_without_psf(
            unscrambled, other_models, False, training_frame_count=1200
        )
        - mean
    )
    truth = latents[:360] - mean
    assert np.corrcoef(guess.ravel(), truth.ravel())[0, 1] > 0.1


def test_scrambler_prevents_recovery_with_true_psf(testbed, analog, codec, latents):
    intercepted = intercept_slots(
        testbed, analog, reconstruction.encode_with_random_key(analog, latents[:360], True)
    )
    assert (
        measure_code_accuracy(
            codec,
            reconstruction.reconstruct_with_model(intercepted, testbed.key.model),
            latents[:360],
        )
        < 0.03
    )


@pytest.mark.parametrize("group", [0, 1, 3])
def test_film_attack_succeeds_only_without_scrambler(testbed, codec, latents, group):
    attacker_latents, target_latents = latents[720:], latents[:720]
    layout = (
        AnalogLayout(testbed.key, codec, attacker_latents, group)
        if group
        else ExactLayout(testbed.key, codec, attacker_latents)
    )
    for is_scrambled, (minimum, maximum) in {False: (0.8, 1), True: (0, 0.1)}.items():
        film = layout.extract_cells(
            reconstruction.encode_with_random_key(layout, target_latents, is_scrambled)
        )
        assert (
            minimum
            <= measure_code_accuracy(codec, layout.decode_cells(film), target_latents)
            <= maximum
        )
        if group:
            matched = reconstruction.match_magnitudes(layout, film, target_latents, is_scrambled)
            assert minimum <= measure_code_accuracy(codec, matched, target_latents) <= maximum


def test_guessed_mask_preserves_known_fraction():
    mask = np.arange(18 * 24 * 3).reshape(18, 24, 3)
    for known_fraction in (0, 0.07, 1):
        guess = reconstruction.guess_mask(mask, known_fraction, np.random.default_rng(0))
        assert np.mean(guess == mask) == pytest.approx(known_fraction, abs=0.01)
