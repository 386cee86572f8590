"""Limits on an exposure's residual, shared by the recorder's validation and playback's match.

The match score, or fit, is a signal-to-residual ratio. For the whitened measurement z, the
calibrated response A and the estimated cells x:

    fit_db = 10 * log10(|g * A @ x|**2 / |z - g * A @ x|**2), with the least-squares gain g >= 0

A match may have R = `MAX_RESIDUAL_POWER_RATIO` times the calibrated residual power, plus the
fraction E = `_MAX_MODEL_ERROR_FRACTION` of the signal power:

    threshold_db = -10 * log10(R * 10**(-expected_fit_db / 10) + E)
"""

import math

# The recorder rejects an exposure whose residual power exceeds this multiple (5 dB) of the
# calibrated power, and the player tolerates the same. An exact link has 7 dB of margin.
MAX_RESIDUAL_POWER_RATIO = 10 ** (5 / 10)
# The player also tolerates this much model error, as a fraction (-15.5 dB) of the signal power.
_MAX_MODEL_ERROR_FRACTION = 10 ** (-15.5 / 10)
# Light through another mask fits worse than this.
WRONG_MASK_FIT_DB = 2.5


def compute_match_threshold_db(expected_fit_db: float) -> float:
    """Return the minimum fit, in dB, of a match if undisturbed exposures fit `expected_fit_db`."""
    noise_fraction = MAX_RESIDUAL_POWER_RATIO * 10 ** (-expected_fit_db / 10)
    return -10 * math.log10(noise_fraction + _MAX_MODEL_ERROR_FRACTION)
