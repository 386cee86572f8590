import json
import shutil

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

from edge.cli.main import cli
from edge.device.state import StateDirectory
from edge.evaluation.simulation import record_latents
from models_onnx.admm.runtime import GRAPH_DIRECTORY, solve_admm
from models_onnx.codecs import catalog
from models_onnx.learned.runtime import DecoderInfo, LearnedDecoder
from tests.support.captures import compute_mean_psnr, simulate_pairs
from tests.support.device import PASSPHRASE, load_speech, run_cli, run_cli_json
from tests.support.shared import build_once


@pytest.fixture
def run_train(tmp_path, monkeypatch):
    """Return a function that runs `train` in this process, which imports PyTorch only once."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, expected_exit_code=0):
        arguments = ["train", *map(str, arguments), "--json"]
        environment = {"LMIC_PASSPHRASE": PASSPHRASE}
        result = CliRunner().invoke(cli, arguments, env=environment, catch_exceptions=False)
        assert result.exit_code == expected_exit_code, result.stderr
        return json.loads(result.stdout)

    return run_command


@pytest.mark.slow
def test_model_trained_on_pairs_reconstructs_held_out_captures(run_train, tmp_path):
    shown, captured = simulate_pairs()
    np.savez(tmp_path / "pairs.npz", shown=shown, captured=captured[..., 1])
    summary = run_train("pairs.npz", "--steps", 15)
    # The last fifth of the pairs is held out.
    assert (summary["target"], summary["frames"]) == ("captures", 32)

    # A key that is fitted to fewer frames has a worse prior than the model.
    np.savez(tmp_path / "fit.npz", shown=shown[:20], captured=captured[:20, ..., 1])
    np.save(tmp_path / "later.npy", captured[32:36, ..., 1])
    run_cli("calibrate-psf", "--from-captures", "fit.npz", "--out", "key.npz", cwd=tmp_path)
    command = ["reconstruct", "later.npy", "--psf", "key.npz"]
    run_cli(*command, "-o", "unrolled.npy", cwd=tmp_path)
    summary = run_cli_json(*command, "--model", "learned.onnx", "-o", "learned.npy", cwd=tmp_path)
    assert summary["unmatched"] == []
    unrolled_psnr, learned_psnr = (
        compute_mean_psnr(np.load(tmp_path / name), shown[32:36])
        for name in ("unrolled.npy", "learned.npy")
    )
    assert learned_psnr > max(unrolled_psnr, 26)


@pytest.mark.slow
def test_partition_trains_on_masks_with_enough_pairs(run_train, tmp_path, tmp_path_factory):
    from tests.support.dataset import write_partition  # It imports PyTorch.

    summary = run_train(build_once(tmp_path_factory, "partition", write_partition), "--steps", 2)
    # Mask 0 has 8 and 37 captures. The 7 of mask 1 are too few for a fit.
    assert (summary["target"], summary["frames"]) == ("captures", 45)
    assert LearnedDecoder(tmp_path / "learned.onnx").info == DecoderInfo("captures", "", 1, 32 * 32)


def test_model_trained_on_random_frames_is_fine_tuned_on_speech(run_train, device, tmp_path):
    (tmp_path / "speech").mkdir()
    soundfile.write(tmp_path / "speech" / "clip.wav", load_speech(4), 16000)
    options = ["--psf", device.key_path, "--home", device.state_directory, "--group", 2]
    options += ["--codec", "lite-2"]
    run_train("--random", "--steps", 2, "-o", "random.onnx", *options)
    arguments = ["speech", "--init", "random.onnx", "--steps", 3, *options]
    error = run_train(*arguments, "--group", 3, expected_exit_code=1)["error"]
    assert "not for analog exposures of 9" in error
    assert run_train(*arguments)["frames"] == 200

    initial, tuned = (LearnedDecoder(tmp_path / name) for name in ("random.onnx", "learned.onnx"))
    assert tuned.info == DecoderInfo("rig", "lite-2", 4, 256)
    for name in ("log_penalties", "denoiser.output_projection.weight"):
        assert not np.array_equal(initial.initializers[name], tuned.initializers[name])
    # Training does not update this buffer, so only --init can have made it equal.
    name = "denoiser.mean_log_power"
    assert initial.initializers[name] == tuned.initializers[name]

    codec = catalog.load_codec("lite-2")
    latents = codec.create_encoder().process_all(load_speech(1))[:32]
    [batch] = record_latents(StateDirectory(device.state_directory), device.key, codec, 2, latents)
    learned_error, unrolled_error = (
        np.square(
            batch.decode_latents(solve(batch.system, batch.measurements[None], batch.prior)[0][0])
            - latents
        ).mean()
        for solve in (tuned.solve, solve_admm)
    )
    assert learned_error < 1.5 * unrolled_error


@pytest.mark.parametrize(
    ("arguments", "exit_code", "cause"),
    [
        (["train"], 2, "either DIR or --random"),
        (["train", ".", "--random"], 2, "either DIR or --random"),
        (["train", ".", "-o", "model.pt"], 2, "model.pt must end in .onnx"),
        (["train", "absent"], 1, "absent does not exist"),
        (["train", ".", "-o", "other.onnx"], 1, "exists"),
        (["train", ".", "--init", "other.onnx"], 1, "other.onnx is not a learned decoder"),
        (["reconstruct", "a.npy", "--psf", "k.npz", "--model", "a.npy"], 1, "not an .onnx file"),
        (["reconstruct", "a.npy", "--psf", "k.npz", "--model", "m.onnx"], 1, "cannot read m.onnx"),
        (["reconstruct", "a.npy", "--psf", "k", "--model", "m", "--no-prior"], 2, "its own prior"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, arguments, exit_code, cause):
    shutil.copy(GRAPH_DIRECTORY / "fit.onnx", tmp_path / "other.onnx")
    np.save(tmp_path / "a.npy", np.zeros((1, 40, 40)))
    assert cause in run_cli(*arguments, expected_exit_code=exit_code, cwd=tmp_path).stderr
