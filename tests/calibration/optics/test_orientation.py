import numpy as np
import pytest

from calibration.errors import CalibrationError
from calibration.optics.geometry import Geometry
from calibration.optics.model import OpticalModel, compute_psf_shape
from calibration.optics.orientation import find_orientation
from calibration.signals.patterns import Grid

GRID, SENSOR_SHAPE = Grid(20, 24, 0, 0, 1, 1), (80, 101)


def simulate_pairs(bins_per_pixel):
    rng = np.random.default_rng(0)
    geometry = Geometry.from_linear_map(GRID, bins_per_pixel)
    psf = np.zeros((1, *compute_psf_shape(geometry.scene_shape, SENSOR_SHAPE)))
    psf[:, :40, :50] = rng.random((40, 50)) < 0.2
    model = OpticalModel(geometry, psf, np.ones(SENSOR_SHAPE), np.zeros(0))
    intensity = rng.random((24, 1, GRID.rows, GRID.columns))
    images = model.make_forward_operator(GRID)(intensity.reshape(24, 1, -1))
    return intensity, images + rng.normal(0, 1, images.shape)


@pytest.mark.parametrize("mirror", [1, -1])
@pytest.mark.parametrize(("degrees", "scale"), [(0, 2), (37, 1.4), (90, 2.6), (200, 1.8)])
@pytest.mark.slow
def test_rotation_scale_and_reflection_are_recovered(degrees, scale, mirror):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    expected = scale * np.array([[cos, -sin], [sin, cos]]) * (1, mirror)
    assert find_orientation(GRID, *simulate_pairs(expected)) == pytest.approx(
        expected, abs=0.05 * scale
    )


def test_unrelated_images_are_rejected():
    intensity, images = simulate_pairs(2 * np.eye(2))
    with pytest.raises(CalibrationError, match="do not follow"):
        find_orientation(GRID, intensity[::-1], images)
