import numpy as np
import pytest

from calibration.captures.pairs import load_pairs
from calibration.captures.reconstruction import FrameReconstructor
from calibration.captures.sensor import SensorCurve
from edge.captures.fit import fit_capture_key
from edge.errors import CalibrationError, DamagedError, WrongKeyError
from edge.keys.captures import CaptureKey
from edge.keys.device_key import DeviceKey
from edge.keys.key import Key, serialize_metadata
from tests.support.captures import FITTED_COUNT, compute_mean_psnr, simulate_pairs


@pytest.fixture(scope="module")
def unknown_rig():
    """A key and held-out pairs from a rotated, mirrored, scaled and nonlinear camera."""
    shown, captured = simulate_pairs(screen_turn_degrees=25.0, screen_gamma=1.6)
    captured = (captured.mean(axis=-1).swapaxes(1, 2) / 255) ** 0.7
    shown, captured = np.kron(shown, np.ones((3, 2))), np.kron(captured, np.ones((2, 2)))
    key = fit_capture_key(load_pairs(shown[:FITTED_COUNT] / 255, captured[:FITTED_COUNT]))
    return key, shown[FITTED_COUNT:], captured[FITTED_COUNT:]


@pytest.mark.slow
def test_unknown_rig_is_fitted_and_reconstructed(unknown_rig):
    key, shown, captured = unknown_rig
    assert key.facts["mirrored"]
    assert key.facts["gamma"] == pytest.approx(1.6, abs=0.25)
    frames = [frame.levels for frame in FrameReconstructor(key).reconstruct_frames(captured[:-1])]
    assert compute_mean_psnr(frames, shown[:-1]) > 26


def test_blank_capture_is_unmatched(unknown_rig):
    key, _, captured = unknown_rig
    frames = FrameReconstructor(key).reconstruct_frames([captured[0], 0 * captured[0], captured[1]])
    assert [frame.is_matched for frame in frames] == [True, False, True]


def test_shifted_capture_is_unmatched(unknown_rig):
    key, _, captured = unknown_rig
    frames = FrameReconstructor(key).reconstruct_frames(
        [captured[0], np.roll(captured[0], 4, axis=1), captured[1]]
    )
    assert [frame.is_matched for frame in frames] == [True, False, True]


def test_wrong_or_incomplete_key_is_rejected(unknown_rig):
    key, _, captured = unknown_rig
    with pytest.raises(WrongKeyError, match="shape"):
        next(FrameReconstructor(key).reconstruct_frames(captured[:, 1:]))
    with pytest.raises(WrongKeyError, match="belongs to a recorder"):
        CaptureKey.from_key(Key(serialize_metadata({}) | {"signer": np.zeros(32, np.uint8)}))
    with pytest.raises(WrongKeyError, match="belongs to no recorder"):
        DeviceKey.from_key(key)
    with pytest.raises(DamagedError):
        FrameReconstructor(
            CaptureKey({name: array for name, array in key.arrays.items() if name != "drifts"})
        )


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda s, c: (s, c[1:]), "40 shown frames but 39"),
        (lambda s, c: (s[:5], c[:5]), "too few"),
        (lambda s, c: (s - 128.0, c), "run from"),
        (lambda s, c: (s[:1].repeat(len(s), axis=0), c), "the same"),
        (lambda s, c: (c, c), "outside the limits"),
        (lambda s, c: (c, s), "too small"),
        (lambda s, c: (s, 0 * c), "hardly change"),
        (lambda s, c: (s, np.concatenate([c[:1], 0 * c[1:]])), "hardly change"),
        (lambda s, c: (s, c[::-1]), "do not follow"),
    ],
)
def test_invalid_pairs_are_rejected(corrupt, cause):
    shown, captured = simulate_pairs()
    with pytest.raises(CalibrationError, match=cause):
        fit_capture_key(load_pairs(*corrupt(shown, captured[..., 1])))


@pytest.mark.parametrize("power", [1, 0.5])
def test_sensor_curve_linearizes_and_excludes_clipped_bins(power):
    rng = np.random.default_rng(0)
    vignetting = 0.2 + np.outer(np.hanning(40), np.hanning(50))
    intensity = rng.uniform(0.5, 1.2, (30, 1, 1)) * vignetting
    images = np.minimum(intensity + rng.normal(0, 0.001, intensity.shape), 1) ** power
    sensor = SensorCurve.make_linear(images)
    for _ in range(3):
        sensor = sensor.fit_response(images, intensity)
    usable = sensor.compute_weights(images) > 0
    assert not usable[intensity > 1].any() and usable[intensity < 0.8].mean() > 0.8
    assert np.corrcoef(sensor.linearize_images(images)[usable], intensity[usable])[0, 1] > 0.9995
