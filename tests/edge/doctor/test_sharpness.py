"""Tests of the sharpness figure of `doctor --aim`."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from edge.doctor.aim import iter_aim_measurements
from edge.doctor.sharpness import measure_sharpness
from edge.rig.field.compact import sample_compact_parameters
from edge.rig.field.rig import create_field_rig
from edge.sim_config import SimSettings


def test_sharpness_of_grating_is_its_rms_contrast():
    columns, rows = np.cos(np.pi * (np.arange(120) + 0.5) / 3), np.ones((3, 90, 1))
    assert measure_sharpness(rows * (2 + columns), 2) == pytest.approx(50 / np.sqrt(2), rel=1e-3)


def make_spot_image(rng, blur_bins):
    image = np.zeros((3, 95, 126))
    image[:, 10:85, 12:114] = rng.exponential(1, (75, 102)) ** 2
    return ndimage.gaussian_filter(image, (0, blur_bins, blur_bins))


@pytest.mark.parametrize("seed", range(3))
def test_sharpness_falls_with_blur_and_ignores_gain_noise_and_flicker(seed):
    images = [make_spot_image(np.random.default_rng(seed), blur) for blur in (1, 1.5, 2, 3)]
    values = [measure_sharpness(image, image.mean()) for image in images]
    assert (np.diff(np.log(values)) < -0.2).all()
    rng = np.random.default_rng(seed + 10)
    flicker = rng.normal(0, 3, (95, 1)) * np.hanning(126 * 2)[63:-63]
    noise = rng.normal(0, 0.8, images[0].shape) + flicker - 1
    level = images[1].mean()
    noisy_value = measure_sharpness(0.01 * (images[1] + noise), 0.01 * level)
    assert noisy_value == pytest.approx(values[1], rel=0.1)
    assert measure_sharpness(noise, 0.01) is None
    assert measure_sharpness(np.zeros_like(noise), 0) is None


@pytest.mark.slow
def test_sharpness_peaks_near_diffuser_focus_and_best_value_persists():
    parameters = replace(sample_compact_parameters(1, SimSettings()), gap_mm=3, offset_mm=(0, 0))
    rig, simulation = create_field_rig(1, 1, parameters)
    measurements, results = iter_aim_measurements(rig), []
    for gap_factor in (0.3, 1, 1.5):
        simulation.schedule_disturbance(gap_factor=gap_factor)
        results.append(next(measurements))
    near, focused, far = (result.sharpness for result in results)
    assert focused > 1.1 * max(near, far)
    assert [result.best_sharpness for result in results] == [near, focused, focused]
    assert results[1].good and "spot_image" not in results[1].to_dict()
