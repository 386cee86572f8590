import numpy as np
import pytest
from PIL import Image

from edge.keys.captures import CaptureKey
from tests.support.captures import (
    CELLS_PER_SIDE,
    FITTED_COUNT,
    HELD_OUT_COUNT,
    compute_mean_psnr,
    simulate_pairs,
    write_video,
)
from tests.support.device import PASSPHRASE, run_cli, run_cli_json


def extract_green(captured):
    return np.ascontiguousarray(captured[..., 1])


@pytest.fixture(scope="module")
def fitted_dataset(tmp_path_factory):
    """A directory with the LenslessMic dataset's layout and a fitted key, and the key's JSON."""
    directory = tmp_path_factory.mktemp("dataset")
    shown, captured = simulate_pairs()
    write_video(directory / "lensed" / "clip.mkv", shown[:FITTED_COUNT])
    video = write_video(
        directory / "lensless_measurement" / "clip.mkv", extract_green(captured[:FITTED_COUNT])
    )
    np.savez(directory / "later.npz", captured=extract_green(captured[FITTED_COUNT:]))
    arguments = [
        "--from-captures",
        video,
        "--out",
        directory / "key.npz",
        "--home",
        directory / "home",
    ]
    return directory, run_cli_json("calibrate-psf", *arguments)


@pytest.mark.slow
def test_key_describes_rig_without_enrolling(fitted_dataset):
    directory, summary = fitted_dataset
    assert (summary["pairs"], summary["grid"]) == (
        FITTED_COUNT,
        f"{CELLS_PER_SIDE}x{CELLS_PER_SIDE}",
    )
    assert summary["gamma"] == pytest.approx(2.2, abs=0.2)
    assert summary["cell_pixels"] == pytest.approx(40 * 256 / 928 / 4, rel=0.05)
    assert summary["unused_share"] > 0.05
    assert "recipient" not in CaptureKey.from_file(directory / "key.npz", PASSPHRASE).arrays
    assert not (directory / "home").exists()


@pytest.mark.slow
def test_reconstruct_recovers_frames_and_overwrites_only_with_force(fitted_dataset, tmp_path):
    directory, output_path = fitted_dataset[0], tmp_path / "frames.npy"
    shown = simulate_pairs()[0][FITTED_COUNT:]
    command = [
        "reconstruct",
        directory / "later.npz",
        "--psf",
        directory / "key.npz",
        "-o",
        output_path,
    ]
    summary = run_cli_json(*command)
    assert (summary["frames"], summary["unmatched"]) == (HELD_OUT_COUNT, [])
    with_prior = np.load(output_path)
    assert with_prior.shape == shown.shape and 0 <= with_prior.min() < with_prior.max() <= 255

    assert "exists" in run_cli(*command, "--no-prior", expected_exit_code=1).stderr
    assert np.array_equal(np.load(output_path), with_prior)
    run_cli(*command, "--no-prior", "--force")
    without_prior = np.load(output_path)
    assert (
        compute_mean_psnr(with_prior[:-1], shown[:-1])
        > compute_mean_psnr(without_prior[:-1], shown[:-1]) + 3
    )
    assert compute_mean_psnr(without_prior, shown) > 21
    # The prior must give way to a frame that is unlike the fitted ones.
    assert (
        compute_mean_psnr(with_prior[-1:], shown[-1:])
        > compute_mean_psnr(without_prior[-1:], shown[-1:]) - 1
    )


@pytest.mark.slow
def test_other_mask_is_rejected_without_output(fitted_dataset, tmp_path):
    np.save(tmp_path / "other.npy", extract_green(simulate_pairs(mask_seed=1, pair_count=3)[1]))
    command = ["reconstruct", "other.npy", "--psf", fitted_dataset[0] / "key.npz"]
    assert "do not match" in run_cli(*command, expected_exit_code=5, cwd=tmp_path).stderr
    assert [path.name for path in tmp_path.iterdir()] == ["other.npy"]


@pytest.mark.parametrize(
    "arguments", [["--from-captures", "pairs.npz", "--rig", "pi"], ["--shown", "shown.npy"]]
)
def test_conflicting_options_are_rejected(arguments):
    assert "--from-captures" in run_cli("calibrate-psf", *arguments, expected_exit_code=2).stderr


@pytest.mark.parametrize("name", ["frames.wav", "frames.npz", "frames.PNG", "frames.npy.mkv"])
def test_reconstruct_rejects_other_output_format_before_reading_key(tmp_path, name):
    np.save(tmp_path / "captures.npy", np.zeros((1, 40, 40)))
    command = ["reconstruct", "captures.npy", "--psf", "absent.npz", "-o", name, "--force"]
    stderr = run_cli(*command, expected_exit_code=2, cwd=tmp_path).stderr
    assert name in stderr and "NumPy" in stderr
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize(
    "command",
    [
        ["reconstruct", "capture.png", "--psf", "absent.npz"],
        ["calibrate-psf", "--from-captures", "capture.png"],
        ["calibrate-psf", "--from-captures", "capture.png", "--shown", "array.npy"],
        ["calibrate-psf", "--from-captures", "array.npy", "--shown", "capture.png"],
    ],
)
def test_png_input_error_names_actual_and_accepted_formats(tmp_path, command):
    Image.new("L", (40, 40)).save(tmp_path / "capture.png")
    np.save(tmp_path / "array.npy", np.zeros((1, 40, 40)))
    stderr = run_cli(*command, expected_exit_code=1, cwd=tmp_path).stderr
    assert "capture.png is a PNG image, not an .npz, .npy or .mkv file" in stderr
