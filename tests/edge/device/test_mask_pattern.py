from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from edge import api
from edge.device import enrollment
from edge.device.mask_pattern import convert_mask_pattern
from edge.device.state import StateDirectory
from edge.rig.sim.rig import create_simulated_rig
from edge.sim_config import SIM_MASK_SHAPE, SimSettings
from tests.support.device import PASSPHRASE, run_cli

PATTERN = np.random.default_rng(0).integers(0, 256, SIM_MASK_SHAPE, dtype=np.uint8)


def test_dataset_layout_interleaves_colors_along_rows():
    pattern = np.random.default_rng(0).uniform(0, 1, (54, 24))
    levels = convert_mask_pattern(pattern, SIM_MASK_SHAPE)
    for color in range(3):
        assert np.array_equal(levels[..., color], np.rint(255 * pattern[color::3]))


def test_calibration_displays_and_enrolls_the_given_mask(calibration, tmp_path, monkeypatch):
    rig, optics = create_simulated_rig(SimSettings(), 0)
    monkeypatch.setattr(enrollment, "open_rig", lambda *_: nullcontext(rig))
    monkeypatch.setattr(enrollment, "calibrate_rig", lambda *_: calibration[1])
    api.calibrate(tmp_path / "key.npz", PASSPHRASE, home=tmp_path / "home", rig="sim", mask=PATTERN)
    assert np.array_equal(StateDirectory(tmp_path / "home").load_enrollment().mask, PATTERN)
    assert optics._pattern == PATTERN.tobytes()


@pytest.mark.parametrize("rig_name", ["pi", "plug-in"])
def test_real_rig_refuses_a_given_mask(tmp_path, monkeypatch, rig_name):
    rig = replace(create_simulated_rig(SimSettings(), 0)[0], simulated=False)
    monkeypatch.setattr(enrollment, "open_rig", lambda *_: nullcontext(rig))
    with pytest.raises(api.InputError, match=r"simulated rig|real rig"):
        api.calibrate(tmp_path / "key.npz", PASSPHRASE, home=tmp_path, rig=rig_name, mask=PATTERN)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "pattern",
    [PATTERN / 2, PATTERN % 2, PATTERN * np.nan, -PATTERN.astype(int), PATTERN.astype(complex)],
)
def test_invalid_levels_are_refused(pattern):
    with pytest.raises(api.InputError, match="the mask pattern"):
        convert_mask_pattern(pattern, SIM_MASK_SHAPE)


def test_command_reports_a_wrong_shape(tmp_path):
    np.save(tmp_path / "mask.npy", np.ones((4, 4)))
    options = "--rig", "sim", "--mask", tmp_path / "mask.npy", "--out", tmp_path / "key.npz"
    result = run_cli("calibrate-psf", *options, "--home", tmp_path / "home", expected_exit_code=1)
    assert "has the shape (4, 4)" in result.stderr
    assert "(18, 24, 3) or (54, 24)" in result.stderr
