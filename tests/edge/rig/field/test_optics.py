"""Each optical effect reaches the sensor with its theoretical magnitude."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from calibration.signals.patterns import Grid, Picture
from edge.rig.field.parameters import MONITORS, disable_effects, sample_parameters
from edge.rig.field.rig import create_field_rig
from edge.rig.sim.rig import create_simulated_rig
from edge.sim_config import SIM_MASK_SHAPE, SimSettings

CLOSED = np.zeros(SIM_MASK_SHAPE, np.uint8)
ONE_CELL = CLOSED.copy()
ONE_CELL[9, 12, 1] = 255
NO_LEAKAGE = {"closed_on_axis": 0, "closed_at_edge": (0, 0), "corner_shading": (1, 1, 1)}
EDGE_SLOPE = np.tan(np.radians(40))
PX_PER_SLOPE = 3.8 / 0.0124


def make_point_picture(simulation, down=0.0, right=0.0, color=(255, 255, 255)):
    """Return a small square at the ray slopes (`down`, `right`) from the axis."""
    monitor = simulation.parameters.monitor
    pixels = monitor.distance_mm / monitor.pixel_mm
    top, left = monitor.height / 2 + down * pixels, monitor.width / 2 + right * pixels
    grid = Grid(1, 1, round(top) - 2, round(left) - 2, 4, 4)
    return Picture(grid, np.array(color, np.uint8).reshape(3, 1, 1))


def measure_psf(simulation, *ray_slopes, color=(255, 255, 255), optics=None):
    rate = (optics or simulation).compute_electron_rate
    return rate(make_point_picture(simulation, *ray_slopes, color=color)) - rate(
        make_point_picture(simulation, *ray_slopes, color=(0, 0, 0))
    )


def measure_spot_moments(simulation, *ray_slopes):
    """Return the centroid and the variances, in px, of one open cell's PSF."""
    image = measure_psf(simulation, *ray_slopes)[1]
    peak = np.unravel_index(image.argmax(), image.shape)
    box = tuple(slice(max(index - 8, 0), index + 9) for index in peak)
    coordinates = 4.0 * np.indices(image.shape)[:, box[0], box[1]].reshape(2, -1)
    weights = np.maximum(image[box] - 0.003 * image.max(), 0).ravel()
    return np.average(coordinates, 1, weights), np.diag(
        np.cov(coordinates, aweights=weights, bias=True)
    )


def correlate_images(first, second):
    return np.corrcoef(first.ravel(), second.ravel())[0, 1]


@pytest.mark.parametrize("ray_slopes", [(0, 0), (-0.2, 0.4)])
@pytest.mark.slow
def test_psf_without_effects_matches_reference_rig(make_ideal_rig, quarter_open_mask, ray_slopes):
    _, simulation = make_ideal_rig()
    rig, optics = create_simulated_rig(
        replace(simulation.parameters.reference, colour_leak=0), 0, 0
    )
    rig.mask.set(quarter_open_mask)
    expected = measure_psf(simulation, *ray_slopes, optics=optics)
    assert np.linalg.norm(measure_psf(simulation, *ray_slopes) - expected) < 0.05 * np.linalg.norm(
        expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 4])
def test_linear_decoder_snr_is_at_most_9_db(seed):
    """The reference rig's guard, whose limit is 9 dB, with the same parts and settings."""
    parameters = sample_parameters(seed)
    rig, simulation = create_field_rig(
        seed, 1, replace(disable_effects(parameters, "parts"), diffuser=parameters.diffuser)
    )
    rig.mask.set(np.random.default_rng(5).integers(0, 256, SIM_MASK_SHAPE, dtype=np.uint8))
    grid = Grid(1, 1, 0, 0, 1200, 1920).make_centered_grid(32, 32, 29, 29)

    def measure_cell_response(row, column, level):
        cell = Grid(1, 1, grid.top + 29 * row, grid.left + 29 * column, 29, 29)
        rate = simulation.compute_electron_rate(Picture(cell, np.full((3, 1, 1), level, np.uint8)))
        return np.tensordot([0.299 / 0.6, 0.587, 0.114 / 0.6], rate, 1).ravel()

    black = measure_cell_response(0, 0, 0)
    response = np.array(
        [(measure_cell_response(*cell, 255) - black) / 2 for cell in np.ndindex(32, 32)]
    )
    noise = response.sum(axis=0).max() * 10 ** (-35.5 / 20) / 4
    errors = np.diag(np.linalg.inv(response @ response.T / noise**2 + np.eye(1024)))
    assert 0 < 10 * np.log10(np.mean(1 / errors - 1)) <= 9


@pytest.mark.parametrize("seed", [0, 3, 9])
@pytest.mark.slow
def test_sampled_rig_is_linear_with_expected_light_level(seed):
    rig, simulation = create_field_rig(seed, 1)
    rng, monitor = np.random.default_rng(seed), simulation.parameters.monitor
    rig.mask.set(rng.integers(0, 256, SIM_MASK_SHAPE, dtype=np.uint8))
    side = round(250.6 / 300 * monitor.distance_mm / monitor.pixel_mm / 8)
    grid = Grid(1, 1, 0, 0, *rig.screen.size).make_centered_grid(8, 8, side, side)
    cells = rng.integers(0, 2, (3, 8, 8)) * 255
    black, gray, white, subset_image, others = (
        simulation.compute_electron_rate(
            Picture(grid, np.broadcast_to(levels, (3, 8, 8)).astype(np.uint8))
        )
        for levels in (0, 128, 255, cells, 255 - cells)
    )
    assert np.abs(subset_image + others - white - black).max() < 1e-5 * white.max()
    assert np.allclose(gray - black, (white - black) * (128 / 255) ** 2.2, atol=0.1)
    peaks = (white - black).max(axis=(1, 2)) / 2 / simulation.parameters.light
    assert peaks == pytest.approx([5400, 9000, 5400], rel=0.12)


def test_overlapping_filters_give_nonseparable_psfs(make_ideal_rig):
    def measure_nonseparability(**mixing):
        """For each screen color, the residual of a rank-1 fit across sensor colors."""
        _, simulation = make_ideal_rig(**mixing)
        color_psfs = np.array([measure_psf(simulation, color=color) for color in 255 * np.eye(3)])
        strengths = np.linalg.svd(color_psfs.reshape(3, 3, -1), compute_uv=False)
        return strengths[:, 1] / strengths[:, 0]

    assert measure_nonseparability(crosstalk_on_axis=0.15).max() < 1e-3
    assert measure_nonseparability(spectra=sample_parameters(0).spectra).min() > 0.02


def test_glass_refraction_follows_snells_law(make_ideal_rig):
    _, simulation = make_ideal_rig(ONE_CELL, glass_fraction=0.6, **NO_LEAKAGE)
    in_glass = np.tan(np.arcsin(np.sin(np.arctan(0.7)) / 1.52))
    expected = PX_PER_SLOPE * (0.4 * 0.7 + 0.6 * 1.52 * in_glass)
    assert measure_spot_moments(simulation, 0, -0.7)[0] - measure_spot_moments(simulation)[
        0
    ] == pytest.approx([0, -expected], abs=0.4)


@pytest.mark.slow
def test_glass_shrinks_off_axis_psf_of_near_screen(make_ideal_rig):
    two_cells = CLOSED.copy()
    two_cells[9, [13, 23], 1] = 255
    _, simulation = make_ideal_rig(two_cells, glass_fraction=0.6, monitor=MONITORS[0], **NO_LEAKAGE)

    def measure_spacing(slope):
        profile = measure_psf(simulation, 0, slope)[1].sum(axis=0)
        labels, count = ndimage.label(profile > 0.1 * profile.max())
        assert count == 2
        [near], [far] = ndimage.center_of_mass(profile - 0.1 * profile.max(), labels, [1, 2])
        return 4 * (far - near)

    # The derivative of a ray's travel by its slope, relative to that on the axis.
    slower = 0.4 + 0.6 * (1 + (1 - 1.52**-2) * 0.6**2) ** -1.5
    expected = 10 * 0.21925 / 0.0124 * 3.8 / 90 * (1 - slower)
    assert measure_spacing(0) - measure_spacing(-0.6) == pytest.approx(expected, abs=0.3)


@pytest.mark.slow
def test_oblique_light_is_attenuated_and_radially_blurred(make_ideal_rig):
    # Stray light would count as blur.
    no_stray = SimSettings(stray_share=0, tilt=0, warp_px=0)
    _, baseline = make_ideal_rig(ONE_CELL, reference=no_stray, **NO_LEAKAGE)
    dimming = {"monitor_dimming_degrees": 50, "pixel_dimming_degrees": 60}
    _, simulation = make_ideal_rig(
        ONE_CELL, reference=no_stray, slant_blur_px=5, **dimming, **NO_LEAKAGE
    )
    oblique, upright = (
        measure_psf(b, 0, -0.6).sum() / measure_psf(b).sum() for b in (simulation, baseline)
    )
    angle = np.degrees(np.arctan(0.6))
    assert oblique / upright == pytest.approx(np.exp(-(angle**2) * (50**-2 + 60**-2)), rel=0.02)
    for ray_slopes in ([0, -0.6], [0.45, 0], [0, 0]):
        added = (
            measure_spot_moments(simulation, *ray_slopes)[1]
            - measure_spot_moments(baseline, *ray_slopes)[1]
        )
        assert added == pytest.approx((5 * np.array(ray_slopes) / EDGE_SLOPE) ** 2, abs=1)


def test_closed_cell_leakage_depends_on_angle_and_direction(make_ideal_rig):
    _, even = make_ideal_rig(CLOSED, closed_on_axis=0.02, closed_at_edge=(0.02, 0.02))
    leaks = {"closed_on_axis": 0.02, "closed_at_edge": (0.25, 0.05), "leak_direction_degrees": 180}
    _, simulation = make_ideal_rig(CLOSED, **leaks)
    left, middle, right = (
        measure_psf(simulation, 0, s).sum() / measure_psf(even, 0, s).sum()
        for s in (-EDGE_SLOPE, 0, EDGE_SLOPE)
    )
    assert [left / middle, right / middle] == pytest.approx([0.25 / 0.02, 0.05 / 0.02], rel=0.03)
    # These columns lie outside the pattern's shadow, and still show the panel's stripes.
    beyond = measure_psf(simulation, 0, -EDGE_SLOPE)[1, :, 100:104].mean(axis=1)
    spectrum = np.abs(np.fft.rfft((beyond - beyond.mean()) * np.hanning(95), 950))
    assert 4 * 950 / (100 + spectrum[100:].argmax()) == pytest.approx(0.21925 / 0.0124, rel=0.03)
    assert beyond.std() > 0.1 * beyond.mean()


@pytest.mark.slow
def test_panel_harmonics_align_with_open_cells(make_ideal_rig):
    _, opened = make_ideal_rig(CLOSED + 255, **NO_LEAKAGE)
    _, leaking = make_ideal_rig(
        CLOSED, **NO_LEAKAGE | {"closed_on_axis": 1, "closed_at_edge": (1, 1)}
    )
    first, second = (
        measure_psf(simulation, 0.03, 0.02)[:, 35:60, 45:80] for simulation in (opened, leaking)
    )
    for color in range(3):
        assert correlate_images(first[color], second[color]) > 0.998


def test_crosstalk_grows_with_angle_and_shading_is_per_channel(make_ideal_rig):
    _, simulation = make_ideal_rig(crosstalk_at_edge=0.3, **NO_LEAKAGE)

    def measure_crosstalk(slope):
        red, green, _ = measure_psf(simulation, 0, slope, color=(0, 255, 0)).sum(axis=(1, 2))
        return red / green

    assert measure_crosstalk(0) < 0.002
    assert measure_crosstalk(EDGE_SLOPE) == pytest.approx(0.6 * 0.3 / 0.7, rel=0.1)
    ambient = make_ideal_rig(corner_shading=(0.65, 0.8, 0.7))[1].optics.ambient_rate
    assert ambient[:, 0, 0] / ambient.max(axis=(1, 2)) == pytest.approx([0.65, 0.8, 0.7], abs=1e-3)


@pytest.mark.slow
def test_monitor_pose_rotates_tilts_and_shifts_image(make_ideal_rig):
    def measure_positions(**pose):
        _, simulation = make_ideal_rig(ONE_CELL, **pose, **NO_LEAKAGE)
        return (
            np.array([measure_spot_moments(simulation, 0, slope)[0] for slope in (-0.5, 0, 0.5)])
            / PX_PER_SLOPE
        )

    upright = measure_positions()
    assert np.allclose(measure_positions(offset_mm=(15, -9)) - upright, [0.05, -0.03], atol=1e-3)
    rotated = (measure_positions(turn_degrees=3) - upright)[:, 0]
    assert rotated == pytest.approx(np.sin(np.radians(3)) * np.array([0.5, 0, -0.5]), abs=1e-3)
    tilt_radians, slopes = np.radians(5), np.array([-0.5, 0, 0.5])
    expected = slopes * np.cos(tilt_radians) / (1 + slopes * np.sin(tilt_radians)) - slopes
    assert (measure_positions(lean_degrees=(0, 5)) - upright)[:, 1] == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.slow
def test_reference_warp_and_tilt_are_applied(make_ideal_rig):
    _, baseline = make_ideal_rig(ONE_CELL, **NO_LEAKAGE)
    _, simulation = make_ideal_rig(
        ONE_CELL,
        reference=replace(baseline.parameters.reference, warp_px=5, tilt=0.25),
        **NO_LEAKAGE,
    )
    corners = [(down, right) for down in (-0.4, 0.4) for right in (-0.4, 0.4)]
    moved = [
        np.hypot(
            *(
                measure_spot_moments(simulation, *index)[0]
                - measure_spot_moments(baseline, *index)[0]
            )
        )
        for index in corners
    ]
    assert 1 < max(moved) < 5.2
    gains = [
        measure_psf(simulation, *index).sum() / measure_psf(baseline, *index).sum()
        for index in corners
    ]
    assert 0.45 < np.ptp(gains) < 0.72


@pytest.mark.slow
def test_diffuser_psf_is_independent_of_mask_pattern(make_ideal_rig):
    rig, simulation = make_ideal_rig(diffuser=True)
    caustics = measure_psf(simulation)
    middle = caustics[1, 20:75, 25:100]
    assert middle.std() > 0.25 * middle.mean()
    rig.mask.set(CLOSED)
    assert np.array_equal(measure_psf(simulation), caustics)


@pytest.mark.slow
def test_disturbance_moves_monitor_and_mask(make_ideal_rig):
    _, simulation = make_ideal_rig(ONE_CELL, **NO_LEAKAGE)

    def measure_positions():
        return np.array([measure_spot_moments(simulation, 0, slope)[0] for slope in (0, -0.5)])

    before, half = measure_positions(), 0.5 * PX_PER_SLOPE
    for change, neutral_value, expected in [
        ({"monitor_mm": (6, -3, 0)}, (0, 0, 0), np.array([6, -3]) / 300 * PX_PER_SLOPE),
        ({"monitor_mm": (0, 0, -10)}, (0, 0, 0), [[0, 0], [0, -half * 10 / 290]]),
        ({"monitor_turn_degrees": 2}, 0, [[0, 0], [half * np.radians(2), 0]]),
        ({"mask_slide_mm": (0.1, 0)}, (0, 0), [0.1 / 0.0124 * (1 + 3.8 / 300), 0]),
        ({"gap_factor": 1.02}, 1, [[0, 0], [0, -half * 0.02]]),
    ]:
        simulation.schedule_disturbance(**change)
        assert np.abs(measure_positions() - before - expected).max() < 0.25, change
        simulation.schedule_disturbance(**dict.fromkeys(change, neutral_value))
    assert np.allclose(measure_positions(), before)
