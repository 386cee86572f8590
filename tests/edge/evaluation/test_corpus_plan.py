"""`evaluate` on speech through the simulated rig."""

from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile

from edge.audit.attacks import reconstruction
from edge.device.state import StateDirectory
from tests.support.device import load_speech
from tests.support.evaluation import index_by_method, run_evaluate, run_evaluate_json

pytestmark = pytest.mark.slow

EXAMPLES_DIRECTORY = Path(__file__).parents[3] / "examples"


@pytest.fixture
def corpus(tmp_path):
    (directory := tmp_path / "corpus").mkdir()
    speech = load_speech(2.3)
    soundfile.write(directory / "first.wav", speech[:20_000], 16000)
    soundfile.write(directory / "second.flac", speech[20_000:], 16000)
    soundfile.write(directory / "silence.wav", np.zeros(16000), 16000)
    return directory


@pytest.fixture
def arguments(corpus, device):
    return corpus, "--home", device.state_directory, "--psf", device.key_path, "--codec", "lite"


def test_methods_rank_as_expected_and_example_solver_runs(arguments, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES_DIRECTORY)
    methods = "unrolled", "unrolled-no-prior", "admm-100", "projected_gradient:solve"
    results = run_evaluate_json(
        *arguments, "--group", 2, "--metrics", "image", *(f"--method={name}" for name in methods)
    )
    assert results["simulated"]
    assert [(row["method"], row["group"], row["clips"]) for row in results["rows"]] == [
        (name, 2, 2) for name in methods
    ]
    with_prior, *others = (row["psnr"] for row in results["rows"])
    assert with_prior > 35
    assert all(20 < psnr < with_prior - 3 for psnr in others)
    no_prior, classical, _ = others
    assert no_prior > classical - 3
    assert results["psf_sweep"] == results["authentication"] == []


def test_authentication_reports_every_metric(arguments, corpus, reachable):
    (corpus / "first.txt").write_text("These words were")
    results = run_evaluate_json(
        *arguments,
        *("--group", 2, "--experiment", "authentication"),
        *("--recogniser", reachable("openai/whisper-tiny")),
    )
    right, wrong = (
        index_by_method(results["authentication"])[f"{kind} PSF"] for kind in ("right", "wrong")
    )
    assert (right["accepted"], wrong["accepted"]) == (1, 0)
    assert (right["speaker_match"], wrong["speaker_match"]) == (1, 0)
    assert right["stoi"] == pytest.approx(results["codec"][0]["stoi"], abs=0.02)
    for name in ("psnr", "ssim", "si_sdr", "stoi", "qm1", "qm2"):
        assert right[name] > wrong[name], name
    for name in ("mse", "mel_distance", "wer"):
        assert right[name] < wrong[name], name


def test_attacks_on_a_new_rig_improve_with_knowledge_of_the_mask(corpus, device, monkeypatch):
    calibrate = Mock(return_value=(StateDirectory(device.state_directory), device.key))
    monkeypatch.setattr("edge.evaluation.device.load_or_calibrate_device", calibrate)
    # The audit's tests train NoPSF for long enough to check that it generalizes.
    monkeypatch.setattr("edge.audit.attacks.regression._TRAINING_STEPS", 5)
    monkeypatch.setattr(reconstruction, "TRAINING_MASK_COUNT", 1)
    estimate = partial(reconstruction.estimate_latents_without_psf, training_frame_count=64)
    monkeypatch.setattr(reconstruction, "estimate_latents_without_psf", estimate)
    results = run_evaluate_json(
        *(corpus, "--codec", "lite", "--seed", 7, "--group", 2, "--metrics", "image"),
        *("--experiment", "methods", "--method", "nopsf"),
        *("--experiment", "psf-sweep", "--share", 0, "--share", 100),
    )
    [call] = calibrate.call_args_list
    assert call.args[2:4] == (7, "sim")
    no_psf, unknown, known = rows = results["rows"] + results["psf_sweep"]
    assert [row["method"] for row in rows] == ["nopsf", "W = 0%", "W = 100%"]
    assert known["ssim"] > max(unknown["ssim"], no_psf["ssim"]) + 0.3


def test_directory_without_usable_audio_is_refused(corpus):
    for name in ("first.wav", "second.flac"):
        (corpus / name).unlink()
    assert "no audible audio file" in run_evaluate(corpus, expected_exit_code=1).stderr


def test_unsupported_group_is_refused_before_calibration(corpus):
    message = run_evaluate(corpus, "--group", 5, expected_exit_code=1).stderr
    assert "with group 5" in message
    assert "[1/" not in message
