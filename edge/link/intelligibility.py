"""Predict from the link settings whether an analog group preserves intelligible speech.

An analog exposure is a random projection of its frames onto the spatial modes that the optics
resolve. Quality therefore depends on the number of modes per frame, and on how many latent
dimensions the codec's quantizer reads. `benchmarks.intelligibility` compares the prediction with
measured STOI.
"""

import math

import numpy as np

from calibration.signals.settings import LinkSettings
from edge.link.modes import LinkMode
from models_onnx.codecs.runtime import Codec

# Empirical: this fraction of the modes in the analog window lies above the noise.
_USABLE_MODE_FRACTION = 0.87
# Empirical: STOI falls below about 0.85 with fewer modes per frame than this factor times the
# square root of the latent dimension count.
_MIN_MODES_FACTOR = 8.3


def estimate_mode_count(settings: LinkSettings) -> float:
    """Return the number of spatial modes that one analog exposure resolves.

    The exact window holds one mode per cell, and the analog window more in proportion to its area.
    """
    window_ratio = math.prod(settings.analog.window) / math.prod(settings.exact.window)
    return _USABLE_MODE_FRACTION * settings.grid.cells * window_ratio


def predict_max_group(settings: LinkSettings, codec: Codec) -> int:
    """Return the largest group that is predicted to be intelligible, or 0 if none is."""
    # The directions are computed in single precision, which sets the tolerance for their rank.
    dimension_count = np.linalg.matrix_rank(codec.get_quantizer_directions().astype(np.float32))
    min_modes_per_frame = _MIN_MODES_FACTOR * math.sqrt(dimension_count)
    return math.isqrt(int(estimate_mode_count(settings) / min_modes_per_frame))


def get_intelligibility_warning(mode: LinkMode, codec: Codec) -> str | None:
    """Return a warning if `mode` is analog and its group is too large for the link."""
    if not mode.is_analog:
        return None
    max_group = predict_max_group(mode.settings, codec)
    if mode.group <= max_group:
        return None
    alternative = f"a group of at most {max_group}, or mode exact" if max_group else "mode exact"
    return (
        f"this link resolves too little detail for analog group {mode.group} with codec "
        f"{codec.info.name}, so speech may be unintelligible; use {alternative}"
    )
