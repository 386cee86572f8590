"""Search for the shortest settling time and the longest overlap that the link tolerates.

A flip can fall anywhere in the screen's refresh period, so a timing just past its limit corrupts
only some exposures, and a short test can miss all of them. Three rules keep one misleading test
from costing more than a step:

- Each parameter is searched with the other at its conservative value. Otherwise an overlap that
  passed by chance would fail every settling time.
- A marginal rejection is tested again, because bisection never returns to the half it discards.
- The combined timing must pass a longer test, and is relaxed one step at a time until it does.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from calibration.signals.exposure import Timing
from models_onnx.arrays import Floats

_STEP_SECONDS = 0.004
_MAX_OVERLAP_SECONDS = 0.06
# The factors by which the overlap alone, and the whole timing, may increase the error. More would
# cost more bits than it saves, and make the error too variable for exposure validation.
_MAX_OVERLAP_ERROR_RATIO = 1.15
_MAX_TOTAL_ERROR_RATIO = 1.35
# A short test that exceeds its limit by less than this factor is extended.
_MARGINAL_ERROR_RATIO = 1.25
_SHORT_TEST_EXPOSURE_COUNT = 12
_LONG_TEST_EXPOSURE_COUNT = 36
# The steps back from the fastest (overlap, settling time), in order of their cost in time.
_RELAXATION_STEPS = ((0, 0), (1, 0), (0, 1), (1, 1), (2, 2), (4, 4))


def find_fastest_timing(
    conservative_timing: Timing, measure_errors: Callable[[Timing, int], Floats]
) -> tuple[Timing, float]:
    """Return the fastest timing whose error stays near that of `conservative_timing`.

    `measure_errors` takes the given number of exposures and returns the error power of each. The
    second result is the mean error power at the returned timing.
    """
    baseline_errors = measure_errors(conservative_timing, _LONG_TEST_EXPOSURE_COUNT)
    baseline_error = _compute_tail_mean(baseline_errors)

    def is_rejected(timing: Timing, max_ratio: float) -> bool:
        limit = max_ratio * baseline_error
        errors = measure_errors(timing, _SHORT_TEST_EXPOSURE_COUNT)
        if limit < _compute_tail_mean(errors) < _MARGINAL_ERROR_RATIO * limit:
            extra_count = _LONG_TEST_EXPOSURE_COUNT - _SHORT_TEST_EXPOSURE_COUNT
            errors = np.concatenate([errors, measure_errors(timing, extra_count)])
        return _compute_tail_mean(errors) > limit

    def find_last_accepted_index(timings: list[Timing], max_ratio: float) -> int:
        """Bisect `timings`, which start with the conservative timing and get faster."""
        return bisect_left(timings, True, lo=1, key=lambda t: is_rejected(t, max_ratio)) - 1

    overlaps = np.arange(0, _MAX_OVERLAP_SECONDS, _STEP_SECONDS).round(4).tolist()
    settle_times = (
        np.arange(conservative_timing.settle_seconds, 0, -_STEP_SECONDS).round(4).tolist()
    )
    overlap_index = find_last_accepted_index(
        [replace(conservative_timing, overlap_seconds=seconds) for seconds in overlaps],
        _MAX_OVERLAP_ERROR_RATIO,
    )
    settle_index = find_last_accepted_index(
        [replace(conservative_timing, settle_seconds=seconds) for seconds in settle_times],
        _MAX_TOTAL_ERROR_RATIO,
    )
    for overlap_steps, settle_steps in _RELAXATION_STEPS:
        timing = replace(
            conservative_timing,
            overlap_seconds=overlaps[max(overlap_index - overlap_steps, 0)],
            settle_seconds=settle_times[max(settle_index - settle_steps, 0)],
        )
        errors = measure_errors(timing, _LONG_TEST_EXPOSURE_COUNT)
        if _compute_tail_mean(errors) <= _MAX_TOTAL_ERROR_RATIO * baseline_error:
            return timing, float(errors.mean())
    return conservative_timing, float(baseline_errors.mean())


def relax_timing(timing: Timing) -> list[Timing]:
    """Return `timing` with one step more settling time and, if possible, one step less overlap."""
    timings = [replace(timing, settle_seconds=round(timing.settle_seconds + _STEP_SECONDS, 4))]
    if timing.overlap_seconds:
        overlap_seconds = round(timing.overlap_seconds - _STEP_SECONDS, 4)
        timings.append(replace(timing, overlap_seconds=overlap_seconds))
    return timings


def _compute_tail_mean(errors: Floats) -> float:
    """Return the mean of the largest quarter of `errors`, which the link must also survive."""
    return float(np.sort(errors)[-len(errors) // 4 :].mean())
