import numpy as np
import pytest

from calibration.procedure.timing import find_fastest_timing
from calibration.signals.exposure import Timing

CONSERVATIVE_TIMING = Timing(exposure_seconds=0.04, settle_seconds=0.1)
REFRESH_SECONDS = 1 / 60


def create_error_model(rng, max_overlap_seconds, min_settle_seconds):
    """Model a screen whose flips fall anywhere in a refresh period, under 10% flicker noise."""

    def measure_errors(timing, exposure_count):
        delays = rng.uniform(0, REFRESH_SECONDS, (2, exposure_count))
        excess_seconds = [
            [timing.overlap_seconds - max_overlap_seconds],
            [min_settle_seconds - timing.settle_seconds],
        ]
        ghost_errors = 2000 * np.maximum(excess_seconds - delays, 0).sum(axis=0)
        return rng.lognormal(0, 0.1, exposure_count) + ghost_errors

    return measure_errors


def test_search_ends_near_both_limits_despite_intermittent_errors():
    rng = np.random.default_rng(0)
    for _ in range(300):
        max_overlap_seconds, min_settle_seconds = rng.uniform(0.02, 0.055, 2)
        measure_errors = create_error_model(rng, max_overlap_seconds, min_settle_seconds)
        timing, mean_error = find_fastest_timing(CONSERVATIVE_TIMING, measure_errors)
        assert -0.013 < timing.overlap_seconds - max_overlap_seconds < 0.004
        assert -0.004 < timing.settle_seconds - min_settle_seconds < 0.013
        assert mean_error == pytest.approx(1, abs=0.2)


def test_conservative_timing_is_kept_if_no_faster_one_passes():
    measure_errors = create_error_model(np.random.default_rng(0), 0, 0.1)
    assert find_fastest_timing(CONSERVATIVE_TIMING, measure_errors)[0] == CONSERVATIVE_TIMING
