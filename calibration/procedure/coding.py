"""Selection of the LDPC code rate from test exposures, and measurement of its noise margin."""

from bisect import bisect_left

import numpy as np

from calibration.ldpc import LAYER_COUNT, LdpcCode
from calibration.optics.system import LinearSystem
from models_onnx.admm.runtime import solve_admm
from models_onnx.arrays import Floats, Ints

# The margin over noise and model error together. The link guarantees 6 dB against noise, and
# exposure validation needs a gap between the baseline error and the error at which exposures are
# lost.
TARGET_MARGIN_DB = 7.0
# A higher rate would leave no redundancy for a speck of dust.
MAX_CODE_RATE = 0.92
_MIN_CODE_RATE = 0.35
# A short test without losses overestimates the margin at 1% loss by this much.
_SMALL_SAMPLE_PENALTY_DB = 0.3
_CANDIDATE_MARGINS_DB = TARGET_MARGIN_DB + np.arange(0, 10, 0.5)
_CODE_RATE_STEP = 0.01


def choose_code(system: LinearSystem, prepared: Floats, bits: Ints) -> tuple[int, float] | None:
    """Return the smallest check count that leaves `TARGET_MARGIN_DB`, and its actual margin.

    `prepared` (problems, frames, coefficients) holds the measurements of `bits` (frames, colors,
    cells). Return None if no code rate is low enough.
    """
    codeword_bits = bits[0].size
    rates = np.arange(MAX_CODE_RATE, _MIN_CODE_RATE, -_CODE_RATE_STEP)
    check_counts = [LAYER_COUNT * round(codeword_bits * (1 - rate) / LAYER_COUNT) for rate in rates]

    def solve_as_zero_codewords(margin_db: float) -> Floats:
        """Flip the soft bits so that each picture is the all-zero word of the linear code."""
        noisy = amplify_residual(system, prepared, bits, margin_db + _SMALL_SAMPLE_PENALTY_DB)
        soft_bits = solve_admm(system, noisy)[0].swapaxes(0, 1).reshape(len(bits), -1)
        return np.asarray(np.where(bits.reshape(soft_bits.shape), -soft_bits, soft_bits))

    def is_decodable(check_count: int, soft_bits: Floats) -> bool:
        code = LdpcCode(codeword_bits, check_count)
        # A code that is too weak nearly always fails on the first few words, so try those first.
        return not any(code.decode(batch).any() for batch in np.split(soft_bits, [4]))

    at_target = solve_as_zero_codewords(TARGET_MARGIN_DB)
    code_index = bisect_left(
        check_counts, True, key=lambda check_count: is_decodable(check_count, at_target)
    )
    if code_index == len(check_counts):
        return None
    margin_index = bisect_left(
        _CANDIDATE_MARGINS_DB[1:].tolist(),
        True,
        key=lambda margin_db: (
            not is_decodable(check_counts[code_index], solve_as_zero_codewords(margin_db))
        ),
    )
    return check_counts[code_index], float(_CANDIDATE_MARGINS_DB[margin_index])


def amplify_residual(system: LinearSystem, prepared: Floats, bits: Ints, extra_db: float) -> Floats:
    """Amplify the residual of `prepared` (noise, quantization and model error) by `extra_db`."""
    cells = (2 * bits - 1).reshape(len(bits), len(system.basis), -1).swapaxes(0, 1)
    predicted = (cells.astype(np.float32) @ system.basis) @ system.response.swapaxes(1, 2)
    # Brightness normalization scaled each frame's signal slightly, so fit a gain per frame.
    predicted *= (predicted * prepared).sum(2, keepdims=True) / np.square(predicted).sum(
        2, keepdims=True
    )
    return np.asarray(predicted + (prepared - predicted) * np.float32(10 ** (extra_db / 20)))
