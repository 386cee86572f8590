"""The reference rig's imperfections are at least as severe as the real rig's."""

from dataclasses import replace

import numpy as np
import pytest

from calibration.signals.patterns import Grid, Picture
from edge.rig.sim.rig import create_simulated_rig
from edge.sim_config import SIM_MASK_SHAPE, SimSettings

# The paper's 32x32 cells of 8 px.
PAPER_GRID = Grid(1, 1, 0, 0, 1200, 1920).make_centered_grid(32, 32, 29, 29)


def make_gray_picture(levels):
    return Picture(PAPER_GRID, np.broadcast_to(levels, (3, 32, 32)).astype(np.uint8))


def create_paper_rig(seed=0, **settings):
    rig, optics = create_simulated_rig(SimSettings(**settings), seed, noise_seed=1)
    rig.mask.set(np.random.default_rng(5).integers(0, 256, SIM_MASK_SHAPE, dtype=np.uint8))
    return rig, optics


def capture_images(rig, picture, seconds, frames=1):
    rig.camera.start(seconds, seconds + 0.1)
    settled = rig.screen.show(picture) + 0.05
    return [rig.camera.next_frame(settled) for _ in range(frames)]


@pytest.mark.slow
def test_linear_decoder_snr_is_at_most_9_db_with_paper_settings():
    _, optics = create_paper_rig()

    def measure_cell_response(levels):
        return np.tensordot(
            [0.299 / 0.6, 0.587, 0.114 / 0.6],
            optics.compute_electron_rate(make_gray_picture(levels)),
            1,
        )

    black = measure_cell_response(0)
    response = np.array(
        [
            (measure_cell_response(255 * cell) - black).ravel() / 2
            for cell in np.eye(1024).reshape(-1, 32, 32)
        ]
    )
    # The noise is stated per pixel of the 507x380 grid, and a bin averages 4x4 of them.
    noise = response.sum(axis=0).max() * 10 ** (-35.5 / 20) / 4
    errors = np.diag(np.linalg.inv(response @ response.T / noise**2 + np.eye(1024)))
    assert 4 < 10 * np.log10(np.mean(1 / errors - 1)) <= 9


def test_half_lit_field_gives_configured_electron_rate():
    _, optics = create_paper_rig(ambient_share=0)
    peaks = optics.compute_electron_rate(make_gray_picture(255)).max(axis=(1, 2)) / 2
    assert peaks == pytest.approx([5400, 9000, 5400], rel=0.12)


def test_screen_applies_gamma_and_black_level():
    _, optics = create_paper_rig(ambient_share=0)
    black, middle, white = (
        optics.compute_electron_rate(make_gray_picture(level)).sum() for level in (0, 128, 255)
    )
    assert (middle - black) / (white - black) == pytest.approx((128 / 255) ** 2.2, rel=1e-3)
    assert 0.001 < black / white < 0.003


def test_noise_is_shot_noise_and_flicker():
    rig, _ = create_paper_rig()
    green = (
        np.array(
            [
                f.image[1, 40:56, 55:71]
                for f in capture_images(rig, make_gray_picture(186), 0.1, 200)
            ]
        )
        * 8000
    )
    means = green.mean(axis=(1, 2), keepdims=True)
    assert means.std() / means.mean() == pytest.approx(0.005, rel=0.2)
    steady = green / means * means.mean()
    assert steady.var(axis=0).mean() == pytest.approx((means.mean() + 9) / 512, rel=0.05)


def test_sensor_clips_at_full_well():
    [frame] = capture_images(create_paper_rig()[0], make_gray_picture(255), 0.65)
    assert frame.clipped_share > 0.05
    assert 0.999 < frame.image.max() < 1.001


def test_exposure_across_flip_mixes_pictures_by_row():
    rig, _ = create_paper_rig(flicker=0, hot_pixels=0, ambient_share=0)
    [white] = capture_images(rig, make_gray_picture(255), 0.04)
    next_start = white.timestamp + 0.1
    rig.clock.sleep_until(next_start)
    rig.screen.show(make_gray_picture(0))
    fraction = rig.camera.next_frame(0).image[1, :, 60] / white.image[1, :, 60]
    assert 0.05 < fraction[-1] < fraction[0] - 0.2 < 0.8


@pytest.mark.parametrize(
    "change",
    [
        {"mask_turn_degrees": 0},
        {"mask_distance_mm": 3},
        {"closed_transmission": 0},
        {"screen_distance_mm": 3000},
        {"blur_centre_px": 2},
        {"blur_at_180_px": 3},
        {"stray_share": 0},
        {"tilt": 0},
        {"warp_px": 0},
        {"corner_shading": 1},
        {"pixel_gain_spread": 0},
        {"hot_pixels": 0},
        {"colour_leak": 0},
        {"read_noise_electrons": 0},
        {"ambient_share": 0},
        {"shift_between_recordings_px": 0},
    ],
    ids=lambda change: next(iter(change)),
)
@pytest.mark.slow
def test_each_imperfection_changes_image(change, reference_image):
    assert np.abs(sample_image(**change) - reference_image).max() > 1e-6


def sample_image(seed=0, **settings):
    cells = np.random.default_rng(0).integers(0, 2, (3, 32, 32), dtype=np.uint8) * 255
    rig, _ = create_paper_rig(seed, **settings)
    return capture_images(rig, replace(make_gray_picture(0), levels=cells), 0.1)[0].image


@pytest.fixture(scope="module")
def reference_image():
    return sample_image()


def test_seed_determines_device(reference_image):
    assert np.array_equal(sample_image(), reference_image)
    assert not np.allclose(sample_image(seed=1), reference_image, rtol=0.01)
