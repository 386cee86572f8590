import numpy as np
import pytest

from edge.audit.metrics.speech import compute_mel_distance, compute_si_sdr

pytestmark = pytest.mark.slow

SIGNAL, NOISE = np.random.default_rng(0).normal(size=(2, 16000))


def test_si_sdr_ignores_scale_and_stays_finite():
    assert compute_si_sdr(SIGNAL, 3 * (SIGNAL + 0.1 * NOISE)) == pytest.approx(20, abs=0.2)
    assert np.isfinite([compute_si_sdr(SIGNAL, SIGNAL), compute_si_sdr(0 * SIGNAL, SIGNAL)]).all()


def test_mel_distance_of_a_tenfold_gain_is_one_per_scale():
    assert compute_mel_distance(SIGNAL, SIGNAL) == 0
    assert compute_mel_distance(SIGNAL, 10 * SIGNAL) == pytest.approx(7, abs=0.01)
