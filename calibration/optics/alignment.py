"""Coarse-to-fine grid search for the translation of an image on the sensor."""

from collections.abc import Callable

from calibration.signals.measurement import make_search_offsets
from models_onnx.arrays import Floats

# The search radius in steps, and the step in bins, of each level.
_SEARCH_LEVELS = ((3, 0.5), (1, 0.2), (1, 0.07), (1, 0.025))


def find_best_shift(score_shifts: Callable[[Floats], Floats], initial_shift: Floats) -> Floats:
    """Return the shift (down, right), in bins, near `initial_shift` with the highest score.

    `score_shifts` maps candidates of shape (n, 2) to n scores.
    """
    shift = initial_shift
    for radius, step in _SEARCH_LEVELS:
        candidates = shift + make_search_offsets(radius, step)
        shift = candidates[score_shifts(candidates).argmax()]
    return shift
