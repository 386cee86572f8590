"""The rate of a weak link, which carries only a few whole codec frames in each exposure.

An exposure on a weak rig holds about five frames. A payload that is one byte short of the next
frame then wastes a sixth of the link, so the rate would depend on the noise in the link test.
"""

from dataclasses import replace

from calibration.signals.exposure import Timing

# The size of a 20 ms frame at 6 kbit/s, the lowest rate that the recorder selects by default.
FRAME_BITS = 120
# With more frames, rounding down costs too little to justify another link test.
_MAX_FRAME_COUNT = 7
# A weak link's payload grows about as this power of the exposure time, and of the cell count.
_PAYLOAD_EXPONENT = 0.4
# The code rate is chosen in steps, from a noisy test, so the proposal aims this much higher.
_PAYLOAD_HEADROOM = 1.02


def is_weak(payload_bits: int) -> bool:
    return 0 < payload_bits // FRAME_BITS <= _MAX_FRAME_COUNT


def compute_frame_rate(payload_bits: int, timing: Timing, overhead_seconds: float) -> float:
    """Return the whole frames per second that exposures of `payload_bits` carry."""
    return payload_bits // FRAME_BITS / timing.get_cycle_seconds(overhead_seconds)


def predict_payload_bits(payload_bits: int, cell_ratio: float) -> int:
    """Return the expected payload of a grid that has `cell_ratio` times as many cells."""
    return int(payload_bits * cell_ratio**_PAYLOAD_EXPONENT)


def propose_longer_exposure(
    payload_bits: int, timing: Timing, overhead_seconds: float
) -> float | None:
    """Return the exposure in seconds that should hold one more frame, if that raises the rate."""
    target_bits = (payload_bits // FRAME_BITS + 1) * FRAME_BITS
    factor = (_PAYLOAD_HEADROOM * target_bits / payload_bits) ** (1 / _PAYLOAD_EXPONENT)
    longer_timing = replace(timing, exposure_seconds=round(timing.exposure_seconds * factor, 4))
    present_rate = compute_frame_rate(payload_bits, timing, overhead_seconds)
    is_faster = compute_frame_rate(target_bits, longer_timing, overhead_seconds) > present_rate
    return longer_timing.exposure_seconds if is_faster else None
