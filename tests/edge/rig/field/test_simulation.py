"""Time-dependent effects: panel response, ripple, ambient light, the sensor and disturbances."""

from dataclasses import replace

import numpy as np
import pytest

from calibration.signals.exposure import Timing
from calibration.signals.patterns import Grid, Picture
from edge.rig.field.parameters import sample_parameters
from edge.rig.field.rig import create_field_rig
from edge.rig.field.sensor import FieldSensor
from edge.rig.scheduler import ExposureScheduler
from edge.rig.sim.rig import VirtualClock

ROWS = np.linspace(0, 0.023, 95)
SCREEN = Grid(1, 1, 0, 0, 1200, 1920)
PANEL = {
    "lag_seconds": 0.02,
    "response_seconds": 0.008,
    "tail_fraction": 0.04,
    "tail_seconds": 0.05,
    "scanout_fraction": 1,
}


def make_flat_picture(level, grid=SCREEN):
    return Picture(grid, np.full((3, 1, 1), level, np.uint8))


def make_random_picture(seed, screen=SCREEN):
    levels = np.random.default_rng(seed).integers(0, 2, (3, 20, 24), dtype=np.uint8) * 255
    return Picture(
        screen.make_centered_grid(20, 24, screen.height // 30, screen.height // 30), levels
    )


def measure_row_gains(rig, simulation, picture, seconds):
    """Return each sensor row's light, relative to that under constant illumination."""
    shown = rig.screen.show(picture)
    electrons = simulation.integrate_electrons(shown + 1 + ROWS, seconds)
    return electrons[1].sum(axis=1) / (
        simulation.compute_electron_rate(picture)[1].sum(axis=1) * seconds
    )


def assert_ripples(rows, depth, frequency_hz, seconds):
    waves = np.stack(
        [np.sin(2 * np.pi * frequency_hz * ROWS), np.cos(2 * np.pi * frequency_hz * ROWS)], axis=1
    )
    fitted = np.linalg.lstsq(waves, rows - 1, rcond=None)[0]
    assert np.hypot(*fitted) == pytest.approx(
        depth * abs(np.sinc(frequency_hz * seconds)), rel=0.02
    )
    assert np.abs(rows - 1 - waves @ fitted).max() < 2e-4


def test_exposure_across_flip_matches_numerical_integration(make_ideal_rig):
    rig, simulation = make_ideal_rig(**PANEL)
    old, new = make_random_picture(0), make_random_picture(1)
    rig.screen.show(old)
    rig.clock.sleep_until(10)
    flipped = rig.screen.show(new)
    times = 0.015 + ROWS[:, None] + (np.arange(600) + 0.5) * 0.03 / 600

    expected = 0.03 * simulation.compute_electron_rate(old)
    grid = new.grid
    for row in range(grid.rows):
        strip = replace(grid, rows=1, top=grid.top + row * grid.cell_height)
        after, before = (
            simulation.compute_electron_rate(Picture(strip, picture.levels[:, row : row + 1]))
            for picture in (new, old)
        )
        age = np.maximum(times - 0.02 - (strip.top + grid.cell_height / 2) / 1200 / 60, 0)
        step_response = 1 - 0.96 * np.exp(-age / 0.008) - 0.04 * np.exp(-age / 0.05)
        expected += 0.03 * step_response.mean(axis=1)[:, None] * (after - before)

    change = np.linalg.norm(expected - 0.03 * simulation.compute_electron_rate(old))
    error = simulation.integrate_electrons(flipped + 0.015 + ROWS, 0.03) - expected
    assert np.linalg.norm(error) < 0.005 * change


def test_panel_tail_persists_across_pictures(make_ideal_rig):
    rig, simulation = make_ideal_rig(**PANEL | {"scanout_fraction": 0})
    rig.screen.show(make_flat_picture(255))
    rig.clock.sleep_until(10)
    flipped = rig.screen.show(make_flat_picture(0))
    for _ in range(4):
        rig.screen.show(make_flat_picture(0))
    black, white = (
        simulation.compute_electron_rate(make_flat_picture(level))[1, 0].sum() for level in (0, 255)
    )
    ghost = simulation.integrate_electrons(flipped + 0.095 + ROWS, 0.001)[1, 0].sum() / 0.001
    assert (ghost - black) / (white - black) == pytest.approx(0.04 * np.exp(-1.5), rel=0.05)


def test_rolling_shutter_converts_ripple_to_bands(make_ideal_rig):
    rig, simulation = make_ideal_rig(mask_ripple=0.04, mask_ripple_hz=70)
    assert_ripples(measure_row_gains(rig, simulation, make_flat_picture(255), 0.02), 0.04, 70, 0.02)
    rig, simulation = make_ideal_rig(backlight_ripple=0.2, backlight_ripple_hz=230, ambient_share=0)
    assert_ripples(measure_row_gains(rig, simulation, make_flat_picture(255), 0.02), 0.2, 230, 0.02)


def test_ambient_light_is_nonuniform_and_flickers(make_ideal_rig):
    ambient = {"ambient_unevenness": 0.5, "ambient_flicker": 0.4, "ambient_flicker_hz": 120}
    rig, simulation = make_ideal_rig(ambient_share=0.06, corner_shading=(1, 1, 1), **ambient)
    simulation.schedule_disturbance(brightness=0)
    assert_ripples(measure_row_gains(rig, simulation, make_flat_picture(255), 0.02), 0.4, 120, 0.02)
    green = simulation.compute_electron_rate(make_flat_picture(0))[1]
    assert green.mean() == pytest.approx(0.06 * 9000)
    assert np.abs(green / green.mean() - 1).max() == pytest.approx(0.5)


def test_pwm_dims_and_causes_bands_for_fractional_periods(make_ideal_rig):
    rig, simulation = make_ideal_rig(ambient_share=0)
    full = simulation.compute_electron_rate(make_flat_picture(255))
    simulation.schedule_disturbance(pwm_hz=240, pwm_duty=0.7)
    assert np.allclose(simulation.compute_electron_rate(make_flat_picture(255)), 0.7 * full)
    assert measure_row_gains(rig, simulation, make_flat_picture(255), 6 / 240) == pytest.approx(
        1, abs=1e-3
    )
    rows = measure_row_gains(rig, simulation, make_flat_picture(255), 6.5 / 240) * 6.5 * 0.7
    assert [rows.min(), rows.max()] == pytest.approx([4.2 + 0.2, 4.2 + 0.5], abs=0.01)


def test_sensor_has_nonlinearity_row_noise_and_drift():
    parameters = replace(sample_parameters(0), nonlinearity=0.04, row_noise_electrons=0.3)
    clock = VirtualClock()
    parameters = replace(parameters, reference=replace(parameters.reference, hot_pixels=0))
    sensor = FieldSensor(parameters, clock, np.random.default_rng(0))

    def read(electrons):
        clock.sleep_until(clock.now() + 5)
        return 8000 * sensor.read_image(np.full((3, 95, 126), electrons))[0]

    assert read(7200.0).mean() == pytest.approx(7200 * (1 - 0.04 * 0.9), abs=3)
    rows = np.array([read(0.0)[1].mean(axis=1) for _ in range(200)])
    assert rows.mean(axis=1).std() == pytest.approx(0.5, rel=0.15)
    assert rows.std(axis=1).mean() == pytest.approx(0.3, rel=0.05)


def test_disturbance_affects_only_its_time_range(make_ideal_rig):
    rig, simulation = make_ideal_rig(ambient_share=0)
    picture, exposure_start = make_random_picture(0), rig.screen.show(make_random_picture(0))
    stationary = 0.05 * simulation.compute_electron_rate(picture)
    simulation.schedule_disturbance(at=exposure_start + 4, brightness=0.6, shake_px=0)
    simulation.schedule_disturbance(at=exposure_start + 2, shake_px=6)
    before, vibrated, dimmed = (
        simulation.integrate_electrons(exposure_start + t + ROWS, 0.05) for t in (1, 3, 5)
    )
    assert np.allclose(before, stationary, rtol=1e-3)
    assert np.allclose(dimmed, 0.6 * stationary, rtol=1e-3)
    assert vibrated.sum() == pytest.approx(stationary.sum(), rel=0.01)
    assert np.linalg.norm(vibrated - stationary) > 0.01 * np.linalg.norm(stationary)


def test_invalid_disturbance_is_rejected_immediately(make_ideal_rig):
    _, simulation = make_ideal_rig()
    with pytest.raises(ValueError, match="pwm_duty must be from 0 to 1"):
        simulation.schedule_disturbance(pwm_duty=70)
    with pytest.raises(TypeError, match="brigtness"):
        simulation.schedule_disturbance(brigtness=0.5)
    assert simulation.get_disturbance().pwm_duty == 1


@pytest.mark.slow
def test_frames_are_deterministic_for_fixed_seeds(quarter_open_mask):
    def shots(noise_seed):
        rig, simulation = create_field_rig(1, noise_seed)
        rig.mask.set(quarter_open_mask)
        assert rig.mask.shape == quarter_open_mask.shape
        pictures = [make_random_picture(n, Grid(1, 1, 0, 0, *rig.screen.size)) for n in range(3)]
        images = [
            captured_frame.image
            for captured_frame in ExposureScheduler(rig).capture_frames(pictures, Timing(0.04, 0.2))
        ]
        assert images[0].shape == rig.camera.shape
        for picture, image in zip(pictures, images, strict=True):
            expected_rate = simulation.compute_electron_rate(picture) * 0.04 / 8000
            assert np.median(np.abs(image / expected_rate - 1)) < 0.02
        return images

    first = shots(1)
    assert np.array_equal(shots(1), first)
    assert not np.array_equal(shots(2), first)
