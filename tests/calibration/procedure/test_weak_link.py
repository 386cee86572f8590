"""Tests of fitting a weak link's payload to whole frames."""

from dataclasses import replace

import numpy as np

from calibration.procedure.timing import relax_timing
from calibration.procedure.weak_link import (
    FRAME_BITS,
    compute_frame_rate,
    is_weak,
    propose_longer_exposure,
)
from calibration.signals.exposure import Timing

TIMING, OVERHEAD_SECONDS = Timing(0.04, 0.015, 0.035), 0.04


def test_payload_just_short_of_a_frame_gets_a_slightly_longer_exposure():
    assert 0.04 < propose_longer_exposure(6 * FRAME_BITS - 8, TIMING, OVERHEAD_SECONDS) < 0.045


def test_full_payload_keeps_its_exposure():
    assert propose_longer_exposure(6 * FRAME_BITS, TIMING, OVERHEAD_SECONDS) is None


def test_only_a_link_of_one_to_seven_frames_is_weak():
    assert [count for count in range(30) if is_weak(count * FRAME_BITS + 8)] == [*range(1, 8)]


def test_relaxed_timings_are_one_step_slower_and_never_have_a_negative_overlap():
    assert relax_timing(TIMING) == [Timing(0.04, 0.019, 0.035), Timing(0.04, 0.015, 0.031)]
    assert relax_timing(Timing(0.04, 0.015)) == [Timing(0.04, 0.019)]


def test_proposal_narrows_the_rates_of_nearly_equal_links():
    def compute_final_rate(payload_bits):
        timing = TIMING
        if seconds := propose_longer_exposure(payload_bits, TIMING, OVERHEAD_SECONDS):
            payload_bits = int(payload_bits * (seconds / TIMING.exposure_seconds) ** 0.4)
            timing = replace(TIMING, exposure_seconds=seconds)
        return compute_frame_rate(payload_bits, timing, OVERHEAD_SECONDS)

    payloads = np.arange(6 * FRAME_BITS - 24, 6 * FRAME_BITS + 25, 8).tolist()
    original_rates = [compute_frame_rate(bits, TIMING, OVERHEAD_SECONDS) for bits in payloads]
    final_rates = list(map(compute_final_rate, payloads))
    assert min(original_rates) / max(original_rates) < 0.85 < min(final_rates) / max(final_rates)
