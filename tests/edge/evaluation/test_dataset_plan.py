"""`evaluate` on a partition with the LenslessMic dataset's layout."""

import csv
import os
import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import soundfile
import torch

from edge.evaluation import dataset_plan
from edge.evaluation.dataset import find_capture_sets
from tests.support.captures import simulate_pairs, write_video
from tests.support.dataset import CAPTURE_DIRECTORY_NAME, CODEC_DIRECTORY_NAME, write_partition
from tests.support.evaluation import index_by_method, run_evaluate, run_evaluate_json
from tests.support.shared import build_once

pytestmark = pytest.mark.slow

AUDIO_OPTIONS = ("--codec", "lite", "--metrics", "audio")


@pytest.fixture
def partition(tmp_path, tmp_path_factory):
    return shutil.copytree(
        build_once(tmp_path_factory, "partition", write_partition), tmp_path / "test-clean"
    )


@pytest.fixture
def perfect_reconstruction(partition, monkeypatch):
    """Replace the fit by the displayed pictures, for tests of the steps around it."""
    [capture_set] = find_capture_sets(partition)
    pairs = [pair for utterance in capture_set.utterances for pair in utterance.iter_pairs()]
    pictures = {capture.tobytes(): picture for picture, capture in pairs}
    reconstruct = Mock(
        side_effect=lambda _, captures: np.stack([pictures[item.tobytes()] for item in captures])
    )
    monkeypatch.setattr(dataset_plan._MaskFit, "reconstruct_pictures", reconstruct)
    return reconstruct


def test_grouped_captures_decode_to_audio_and_resume(partition, tmp_path, monkeypatch):
    out = tmp_path / "out"
    arguments = partition, "--method", "unrolled", "--method", "admm-100", *AUDIO_OPTIONS, "-o", out
    results = run_evaluate_json(*arguments)

    unrolled, classical = results["rows"]
    assert (unrolled["method"], unrolled["group"], unrolled["clips"]) == ("unrolled", 2, 1)
    assert unrolled["psnr"] > 22
    assert unrolled["psnr"] > classical["psnr"] > 12
    assert unrolled["stoi"] > 0.7
    assert unrolled["qm1"] > classical["qm1"]
    assert unrolled["mel_distance"] < classical["mel_distance"]
    reasons = {item["clip"]: item["reason"] for item in results["skipped"]}
    assert "mask 0 to its other utterances: 8 pairs are too few" in reasons["b-long"]
    assert "mask 1 has only one utterance" in reasons["c-alone"]

    with (out / "clips.csv").open() as file:
        clip = index_by_method(csv.DictReader(file))["unrolled"]
    assert (clip["clip"], float(clip["psnr"])) == ("a-short", pytest.approx(unrolled["psnr"]))
    assert soundfile.info(out / clip["audio"]).frames == 9600
    page = (out / "index.html").read_text()
    assert (page.count("<audio"), page.count("<img")) == (3, 1)

    monkeypatch.setattr(dataset_plan, "fit_camera", Mock(side_effect=AssertionError))
    assert run_evaluate_json(*arguments)["rows"] == results["rows"]


def test_exact_pictures_give_perfect_scores(partition, perfect_reconstruction):
    [row] = run_evaluate_json(partition, "--method", "unrolled", *AUDIO_OPTIONS)["rows"]
    assert (row["clips"], row["psnr"], row["ssim"], row["mse"]) == (3, 100, 1, 0)
    # The reference codes come from the audio, so rounding to 8 bits changes a few.
    assert 0.9 < row["qm1"] <= 1
    low, high = row["intervals"]["stoi"]
    assert low < row["stoi"] < high


def test_changed_input_or_missing_audio_invalidates_cache(
    partition, tmp_path, perfect_reconstruction
):
    arguments = (
        partition,
        "--method",
        "unrolled",
        "--limit",
        1,
        *AUDIO_OPTIONS,
        "-o",
        tmp_path / "out",
    )
    for invalidate, expected_call_count in (
        (lambda: None, 1),
        (lambda: None, 1),
        (lambda: shutil.rmtree(tmp_path / "out" / "audio"), 2),
        (lambda: os.utime(partition / CODEC_DIRECTORY_NAME / "lensed" / "b-long.mkv", (0, 0)), 3),
    ):
        invalidate()
        run_evaluate(*arguments)
        assert perfect_reconstruction.call_count == expected_call_count


@pytest.mark.parametrize(
    ("directory_name", "has_audio", "expected_note"),
    [
        ("32x32_120_16khz_original", True, "run `lmic-edge models fetch dac-16khz`"),
        (CODEC_DIRECTORY_NAME, True, "name its codec with --codec"),
        (CODEC_DIRECTORY_NAME, False, "no source audio"),
    ],
)
def test_image_metrics_without_audio_or_codec(
    partition, perfect_reconstruction, directory_name, has_audio, expected_note
):
    (partition / CODEC_DIRECTORY_NAME).rename(partition / directory_name)
    if not has_audio:
        shutil.rmtree(partition / "audio")
    text = run_evaluate(partition, "--method", "unrolled", "--limit", 1).stdout
    assert text.splitlines()[1].split() == ["method", "G", "clips", "PSNR", "dB", "SSIM", "MSE"]
    assert expected_note in text


def test_wrong_codec_is_refused(partition, perfect_reconstruction):
    result = run_evaluate(
        partition, "--codec", "lite-2", "--metrics", "audio", expected_exit_code=1
    )
    assert "codec lite-2 does not reproduce the frames of a-short" in result.stderr


def test_no_psf_trains_only_on_other_masks(partition, monkeypatch):
    monkeypatch.setattr("edge.audit.attacks.regression._TRAINING_STEPS", 5)
    read_pairs = Mock(wraps=dataset_plan._read_pairs)
    monkeypatch.setattr(dataset_plan, "_read_pairs", read_pairs)
    [row] = run_evaluate_json(partition, "--method", "nopsf", "--metrics", "image")["rows"]
    assert row["clips"] == 3
    training_names = [[item.name for item in call.args[0]] for call in read_pairs.call_args_list]
    assert training_names == [["c-alone"], ["a-short", "b-long"]]


def test_pickled_code_in_range_file_is_not_executed(partition, tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    lensed_directory = partition / CODEC_DIRECTORY_NAME / "lensed"
    torch.save([DirectoryCreator()], lensed_directory / "a-short_min_vals.pth")
    assert "nothing else is loaded" in run_evaluate(partition, expected_exit_code=1).stderr
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize(
    ("relative_path", "damage_file", "expected_message"),
    [
        ("lensed/a-short.mkv", os.unlink, "has no shown frames"),
        ("lensed/a-short_max_vals.pth", lambda path: path.write_bytes(b""), "not a saved list"),
        (
            "lensed/a-short_max_vals.pth",
            lambda path: torch.save([torch.ones(1)], path),
            "has 1 finite values, but its utterance has 30 frames",
        ),
        (
            f"{CAPTURE_DIRECTORY_NAME}/a-short.mkv",
            lambda path: shutil.copy(path.with_stem("c-alone"), path),
            "has 7 captures, but",
        ),
    ],
)
def test_damaged_partition_names_the_file(
    partition, perfect_reconstruction, relative_path, damage_file, expected_message
):
    path = partition / CODEC_DIRECTORY_NAME / relative_path
    damage_file(path)
    message = run_evaluate(partition, "--method", "unrolled", expected_exit_code=1).stderr
    assert expected_message in message
    assert path.name in message


def test_groups_over_the_cell_limit_are_refused_with_reason(tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (200, 32, 32), dtype=np.uint8)
    for name in ("a", "b"):
        write_video(tmp_path / "lensed" / f"{name}.mkv", frames)
        capture_directory = tmp_path / "lensless_measurement288x288_group_3_3_0_0"
        write_video(capture_directory / f"{name}.mkv", frames[:23])
    message = run_evaluate(tmp_path, "--method", "unrolled", expected_exit_code=1).stderr
    assert "96x96 cells, outside the limits" in message


def test_pairs_file_is_split_into_disjoint_parts(tmp_path):
    shown, captured = simulate_pairs()
    np.savez(tmp_path / "pairs.npz", shown=shown, captured=captured)
    [capture_set] = find_capture_sets(tmp_path)
    for utterance, frames in zip(capture_set.utterances, (np.s_[:32], np.s_[32:]), strict=True):
        pictures, captures = zip(*utterance.iter_pairs(), strict=True)
        assert np.array_equal(pictures, shown[frames])
        assert np.allclose(captures, captured[frames].mean(axis=-1))


@pytest.mark.parametrize("utterance_count", range(2, 14))
@pytest.mark.parametrize("frame_count", [15, 200])
def test_folds_score_each_utterance_once_and_never_fit_it(utterance_count, frame_count):
    utterances = [Mock(count_pictures=lambda: frame_count) for _ in range(utterance_count)]
    folds = dataset_plan.split_folds(utterances)
    assert sorted(id(item) for scored, _ in folds for item in scored) == sorted(map(id, utterances))
    for scored, training in folds:
        assert set(training) == set(utterances) - set(scored)
    if frame_count == 200:
        assert len(folds) == 2
    elif len(folds) < min(utterance_count, 5):
        assert min(len(training) for _, training in folds) * frame_count >= 100


@pytest.mark.parametrize(
    ("options", "exit_code", "expected_message"),
    [
        (["--group", 3], 1, "no captures at G=3"),
        (["--field"], 2, "--field applies to a speech corpus"),
        (["--method", "admm"], 1, "no method named 'admm'"),
        (["--method", "learned"], 1, "needs a model"),
    ],
)
def test_invalid_options_are_refused(partition, options, exit_code, expected_message):
    assert (
        expected_message in run_evaluate(partition, *options, expected_exit_code=exit_code).stderr
    )


def test_unrelated_output_directory_is_refused(partition):
    message = run_evaluate(partition, "-o", partition, expected_exit_code=1).stderr
    assert "neither empty nor the output of an earlier evaluation" in message
