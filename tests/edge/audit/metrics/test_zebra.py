import json

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from edge.audit.metrics.zebra import ScoreBins, compute_zebra_metrics, has_reversed_polarity
from edge.cli.main import cli

pytestmark = pytest.mark.slow


SCORES = "a x 2\na y -1\nb x 0.5\nb y 1\n"
KEY = "b y target\na y nontarget\nb x nontarget\na x target\n"
trials = st.lists(st.tuples(st.integers(-4, 4), st.booleans()), max_size=40).map(
    lambda rows: tuple(map(np.array, zip(*rows, (0.0, True), (1.0, False), strict=True)))
)
seeded = settings(max_examples=40, derandomize=True, deadline=None)


def test_perfect_separation():
    result = compute_zebra_metrics(
        np.r_[np.arange(100.0), 200 + np.arange(20)], np.arange(120) >= 100
    )
    assert (result.eer, result.min_cllr, result.tag) == (0, 0, "C")
    assert result.d_ece == pytest.approx(1 / (2 * np.log(2)))
    # The top block holds the 20 targets and one dummy of each kind.
    assert result.log10_l == pytest.approx(np.log10(21 * 100 / 20))


def test_tied_scores_carry_no_evidence_in_any_order():
    for is_target in np.arange(40) < 20, np.arange(40) >= 20:
        result = compute_zebra_metrics(np.zeros(40), is_target)
        assert (result.eer, result.cllr, result.min_cllr, result.d_ece) == (0.5, 1, 1, 0)
        assert result.tag == "0"


def test_normal_scores_give_their_known_error_rate():
    is_target = np.arange(200_000) % 2 == 0
    scores = np.random.default_rng(0).normal(np.where(is_target, 2, -2), 2)
    result = compute_zebra_metrics(scores, is_target)
    assert result.eer == pytest.approx(0.1587, abs=0.002)
    # These scores are already calibrated log-likelihood ratios.
    assert 0 < result.cllr - result.min_cllr < 0.002


@seeded
@given(trials)
def test_d_ece_is_the_area_between_the_profiles(trial):
    pooled = ScoreBins.from_scores(*trial).pool_adjacent_violators()
    odds = np.linspace(-20, 20, 4001)
    gap = ScoreBins(np.ones(1), np.ones(1)).compute_ece(odds) - pooled.compute_ece(odds)
    assert pooled.compute_d_ece() == pytest.approx(
        0.01 * gap @ (expit(odds) * expit(-odds)), abs=1e-6
    )


@seeded
@given(trials)
def test_eer_is_the_worst_bayes_error_over_priors(trial):
    scores, is_target = trial
    accepted = scores > np.arange(-5, 5)[:, None]
    misses, false_alarms = (~accepted)[:, is_target].mean(1), accepted[:, ~is_target].mean(1)
    priors = np.linspace(0, 1, 2001)[:, None]
    worst = (priors * misses + (1 - priors) * false_alarms).min(axis=1).max()
    assert compute_zebra_metrics(scores, is_target).eer == pytest.approx(worst, abs=1e-3)


@seeded
@given(trials)
def test_weight_equals_repeated_trial(trial):
    weights = np.r_[np.arange(len(trial[0]) - 2) % 3, 1, 2]
    repeated = ScoreBins.from_scores(
        *(np.repeat(part, weights) for part in trial)
    ).pool_adjacent_violators()
    assert ScoreBins.from_scores(
        *trial, weights
    ).pool_adjacent_violators().compute_d_ece() == pytest.approx(repeated.compute_d_ece())


@pytest.fixture
def command(tmp_path):
    def run_zebra(scores, key, *options, encoding="utf-8"):
        (tmp_path / "scores").write_bytes(scores.encode(encoding))
        (tmp_path / "key").write_bytes(key.encode(encoding))
        files = [str(tmp_path / "scores"), str(tmp_path / "key")]
        return CliRunner().invoke(cli, ["audit", "zebra", *files, "--json", *map(str, options)])

    return run_zebra


def test_trials_join_regardless_of_order_and_whitespace(command):
    expected = json.loads(command(SCORES, KEY).stdout)
    assert (expected["eer"], expected["targets"], expected["nontargets"]) == (0, 2, 2)
    reformatted = [text.replace(" ", "\t ").replace("\n", " \r\n\r\n") for text in (SCORES, KEY)]
    assert json.loads(command(*reformatted, encoding="utf-8-sig").stdout) == expected
    assert "left out 1 scores" in command(SCORES + "c x 3", KEY).stderr
    assert "not lines of UTF-8" in command(SCORES, KEY, encoding="utf-16").stderr


@pytest.mark.parametrize(
    ("scores", "key", "message"),
    [
        (KEY, SCORES, "line 1 of"),
        (SCORES + "c x nan", KEY, "line 5 of"),
        (SCORES + "c x 0,5", KEY, "a finite score"),
        (SCORES + "a x 3", KEY, "contradicts"),
        (SCORES, KEY + "c x target", "no score for 1"),
        (SCORES, "a x target", "needs both"),
        ("", "", "needs both"),
    ],
)
def test_invalid_files_are_rejected(command, scores, key, message):
    result = command(scores, key)
    assert result.exit_code == 1
    assert message in result.stderr


def test_existing_plot_is_not_overwritten(command, tmp_path):
    plot = tmp_path / "ece.png"
    assert command(SCORES, KEY, "--plot", plot).exit_code == 0
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "already exists" in command(SCORES, KEY, "--plot", plot).stderr


def test_distance_scores_are_negated(command):
    expected = json.loads(command(SCORES, KEY).stdout)
    result = command("a x -2\na y 1\nb x -0.5\nb y -1\n", KEY)
    assert json.loads(result.stdout) == expected | {"reversed": True}
    assert "negated" in result.stderr and not expected["reversed"]


@seeded
@given(trials)
def test_polarity_maximizes_d_ece(trial):
    scores, is_target = trial
    oriented = -scores if has_reversed_polarity(scores, is_target) else scores
    assert (
        compute_zebra_metrics(oriented, is_target).d_ece
        >= compute_zebra_metrics(-oriented, is_target).d_ece - 1e-9
    )


def test_extra_columns_are_ignored_unless_ambiguous(command):
    expected = command(SCORES, KEY).stdout
    assert command(SCORES, KEY.replace("\n", " f 3 common\n")).stdout == expected
    assert command(SCORES.replace("\n", " m\n"), KEY.replace(" non", " m non")).stdout == expected
    assert "several columns" in command(SCORES.replace("\n", " 7\n"), KEY).stderr
