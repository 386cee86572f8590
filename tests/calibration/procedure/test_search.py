"""Tests of the weak-link search, with a tester whose payloads are given."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from calibration.procedure import search
from calibration.procedure.planning import LinkPlan
from calibration.signals.exposure import Timing
from calibration.signals.patterns import Grid

GRID, DENSE_GRID = Grid(23, 24, 0, 0, 1, 1), Grid(23, 29, 0, 0, 1, 1)
TIMING = Timing(0.04, 0.0145, 0.04)
RELAXED_TIMING = replace(TIMING, overlap_seconds=0.036)


@pytest.fixture
def find_best_link(monkeypatch):
    """Return a function from the payload bits of each (grid, timing) to the selected pair."""

    def plan_link(*arguments):
        safety_factor = arguments[-1]
        return LinkPlan(DENSE_GRID if safety_factor < 1 else GRID, TIMING.exposure_seconds, 0.5)

    monkeypatch.setattr(search, "LinkPlanner", lambda *_: SimpleNamespace(plan_link=plan_link))

    def run_search(payload_bits, error_ratio=1.2, code_rate=0.5):
        monkeypatch.setattr(search, "find_fastest_timing", lambda *_: (TIMING, error_ratio))

        def evaluate_link(grid, acquisition):
            bits = payload_bits.get((grid, acquisition.timing))
            return bits and Mock(
                grid=grid,
                acquisition=acquisition,
                payload_bits=bits,
                code_rate=code_rate,
                get_bits_per_second=lambda _: bits,
            )

        tester = Mock(
            evaluate_link=evaluate_link,
            make_acquisition=lambda _, timing: SimpleNamespace(timing=timing),
            measure_error_ratios=lambda *_: np.ones(1),
        )
        link = search.LinkSearch(tester, Timing(0.65, 0.06), 0.042, 1200).find_best_link()
        return link.grid, link.acquisition.timing

    return run_search


@pytest.mark.parametrize(
    ("dense_bits", "relaxed_dense_bits", "expected"),
    [
        (728, 744, (DENSE_GRID, TIMING)),
        (712, 744, (DENSE_GRID, RELAXED_TIMING)),
        (None, 744, (DENSE_GRID, RELAXED_TIMING)),
        (712, 712, (GRID, TIMING)),
    ],
)
def test_dense_grid_is_kept_only_if_it_adds_a_frame(
    find_best_link, dense_bits, relaxed_dense_bits, expected
):
    # Six frames need 720 bits.
    payload_bits = {
        (GRID, TIMING): 680,
        (GRID, RELAXED_TIMING): 696,
        (DENSE_GRID, TIMING): dense_bits,
        (DENSE_GRID, RELAXED_TIMING): relaxed_dense_bits,
    }
    assert find_best_link(payload_bits) == expected


@pytest.mark.parametrize(("code_rate", "expected_timing"), [(0.38, RELAXED_TIMING), (0.5, TIMING)])
def test_link_below_its_planned_rate_tests_longer_delays(
    find_best_link, code_rate, expected_timing
):
    payload_bits = {(GRID, TIMING): 608, (GRID, RELAXED_TIMING): 760}
    selected = find_best_link(payload_bits, error_ratio=1, code_rate=code_rate)
    assert selected == (GRID, expected_timing)
