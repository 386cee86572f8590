import json

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

from edge.audit.explain.bands import apply_band_masks, compute_band_membership, make_bands
from edge.audit.explain.explanation import compute_attributions
from edge.audit.explain.surrogates import fit_fused_lasso, fit_lemna, fit_lime
from edge.cli.main import cli
from tests.support.device import load_speech
from tests.support.public import assert_released_keys

pytestmark = pytest.mark.slow


TARGET_HZ = 2300
TONES = np.sin(2 * np.pi * np.outer([400, 1100, TARGET_HZ, 5200], np.arange(1600) / 16000))
CLIP = TONES.sum(axis=0) + np.random.default_rng(0).normal(0, 0.01, 1600)


@pytest.mark.parametrize("layout", ["even", "log", "overlapping", "peaks"])
def test_both_methods_find_target_band(layout):
    bands = make_bands(layout, 10, CLIP)
    assert compute_band_membership(bands, np.linspace(0, 8000, 999)).any(axis=0).all()
    np.testing.assert_allclose(
        apply_band_masks(CLIP, bands, np.ones((1, 10), bool))[0], CLIP, atol=1e-9
    )
    [attributions] = compute_attributions(
        CLIP, lambda clips: clips @ TONES[2:3].T / 800, bands, 400
    )
    for attribution in attributions.values():
        low, high = bands[np.argmax(attribution.importance)]
        assert low <= TARGET_HZ < high
        assert attribution.r2 > 0.6
        assert attribution.is_confirmed
        assert attribution.top_drop == pytest.approx(1, abs=0.05)


def test_input_independent_model_has_no_attribution():
    rng, bands = np.random.default_rng(0), make_bands("even", 10, CLIP)
    [noise] = compute_attributions(CLIP, lambda clips: rng.normal(size=(len(clips), 1)), bands, 400)
    [constant] = compute_attributions(CLIP, lambda clips: np.ones((len(clips), 1)), bands, 50)
    assert all(attribution.r2 < 0.1 for attribution in noise.values())
    assert not any(attribution.is_confirmed for attribution in constant.values())


def test_lemna_fits_interaction_better_than_lime():
    masks = (np.random.default_rng(0).random((1200, 8)) > 0.4).astype(float)
    outputs = masks[:, 2] * (1 + 3 * masks[:, 5])
    linear, mixture = (
        np.square(fit(masks[200:], outputs[200:]).predict(masks[:200]) - outputs[:200]).mean()
        for fit in (fit_lime, fit_lemna)
    )
    assert mixture < linear / 2


def test_fused_lasso_merges_equal_slopes_and_keeps_steps():
    rng, truth = np.random.default_rng(0), np.array([0, 0, 0, 2, 2, 2, 5])
    design = np.c_[rng.integers(0, 2, (300, 6)), np.ones(300)]
    outputs = design @ truth + rng.normal(0, 0.3, 300)
    unpenalized, fused = (
        fit_fused_lasso(design, outputs, np.ones(300), penalty) for penalty in (0, 0.03)
    )
    assert np.ptp(fused[:3]) < 1e-3 < np.ptp(unpenalized[:3])
    np.testing.assert_allclose(fused, truth, atol=0.15)


def test_explain_compares_word_across_clips(tmp_path, reachable):
    files = [tmp_path / "<b>one.wav", tmp_path / "two.wav"]
    for file, rate in zip(files, (16000, 15000), strict=True):
        soundfile.write(file, load_speech(1.2), rate)
    output_path, model = tmp_path / "out.html", reachable("facebook/wav2vec2-base-960h")
    options = ["--word", "Words", "--samples", "20", "--band-count", "5", "--recogniser", model]
    arguments = ["audit", "explain", *map(str, files), "-o", str(output_path), "--json", *options]
    result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    assert_released_keys("audit explain", json.loads(result.stdout))
    for clip in json.loads(result.stdout)["clips"]:
        [unit] = clip["units"]
        assert (unit["text"], clip["transcript"].split()[2]) == ("WORDS", "WERE")
        attribution = unit["methods"]["LIME"]
        assert attribution["intact"] > 0 and max(attribution["importance"]) > 0.5
    page = output_path.read_text()
    assert "<q>WORDS</q> across clips" in page
    assert "&lt;b&gt;one.wav" in page and "<b>" not in page
