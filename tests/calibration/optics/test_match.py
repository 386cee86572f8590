import pytest

from calibration.optics.match import compute_match_threshold_db


@pytest.mark.parametrize(("expected", "least"), [(5, 0), (20.5, 12.5), (60, 15.5)])
def test_noise_limits_a_dim_rig_and_the_model_a_bright_one(expected, least):
    assert compute_match_threshold_db(expected) == pytest.approx(least, abs=0.15)
