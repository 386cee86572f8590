"""Renders the screen as seen from the mask, with vignetting, warp and space-variant blur."""

import math
from functools import lru_cache

import numpy as np
from scipy import ndimage, sparse

from calibration.signals.patterns import Picture
from edge.rig.sim.propagation import MM_PER_PX
from edge.sim_config import SimSettings
from models_onnx.arrays import Floats

STEP_PX = 2
_MARGIN_PX = 16
# The variance in px^2 that linear interpolation onto the sample grid already adds.
_SAMPLING_VARIANCE = STEP_PX**2 / 6


class SceneRenderer:
    """Renders pictures on a grid with a pitch of `STEP_PX`, centered on the optical axis."""

    def __init__(self, settings: SimSettings, device_rng: np.random.Generator) -> None:
        self._settings = settings
        self._screen_shape = (settings.screen_height, settings.screen_width)
        self._shape = tuple(
            2 * int((n / settings.screen_pixels_per_px / 2 + _MARGIN_PX) / STEP_PX) + 1
            for n in self._screen_shape
        )
        y, x = (np.indices(self._shape).T - np.array(self._shape) // 2).T * STEP_PX
        radius = np.hypot(y, x)

        direction = device_rng.uniform(0, 2 * np.pi)
        projected = y * np.sin(direction) + x * np.cos(direction)
        falloff = np.cos(np.arctan(radius * MM_PER_PX / settings.mask_distance_mm)) ** 4
        tilt = np.maximum(1 + settings.tilt * projected / 128, 0)
        self._vignette = (falloff * tilt).astype(np.float32)

        warp = np.stack([_generate_smooth_field(y, x, device_rng) for _ in range(2)])
        warp *= settings.warp_px / np.hypot(*warp).max()
        blur_growth = settings.blur_at_180_px - settings.blur_centre_px
        sigma = settings.blur_centre_px + blur_growth * (radius / 180) ** 2
        sigma = np.sqrt(np.maximum(sigma**2 - _SAMPLING_VARIANCE, STEP_PX**2 / 2))
        self._blur_matrices = [
            _build_blur_matrix(warp[axis] / STEP_PX, sigma / STEP_PX, axis) for axis in range(2)
        ]

    def render_picture(self, picture: Picture) -> Floats:
        """Return the scene's relative intensity, shaped (3, rows, columns).

            scene = warp_and_blur(vignette * (black + (1 - black) * (level / 255)^gamma))

        The vignette is the cos^4 law times a linear gradient. The Gaussian blur's sigma grows with
        the square of the radius.
        """
        settings, grid = self._settings, picture.grid
        (height, width), (rows, columns) = self._screen_shape, self._shape
        scale = settings.screen_pixels_per_px * STEP_PX
        y = _build_sampling_matrix(grid.top, grid.rows, grid.cell_height, height, rows, scale)
        x = _build_sampling_matrix(grid.left, grid.columns, grid.cell_width, width, columns, scale)
        whole_screen = (
            _build_sampling_matrix(0, 1, height, height, rows, scale)
            * _build_sampling_matrix(0, 1, width, width, columns, scale).T
        )
        intensity = (picture.levels.astype(np.float32) / 255) ** settings.screen_gamma
        black = settings.screen_black
        scene = ((1 - black) * (y @ intensity @ x.T) + black * whole_screen) * self._vignette
        blurred = [
            self._blur_matrices[1] @ (self._blur_matrices[0] @ color.ravel()) for color in scene
        ]
        image: Floats = np.reshape(blurred, scene.shape)
        if settings.screen_turn_degrees:
            image = ndimage.rotate(image, settings.screen_turn_degrees, axes=(1, 2))
        return image


@lru_cache(maxsize=16)
def _build_sampling_matrix(
    start: int, cell_count: int, cell_size: int, screen_size: int, sample_count: int, scale: float
) -> Floats:
    """Return each cell's weight in each sample along one axis, shaped (samples, cells).

    `start`, `cell_size` and `screen_size` are in screen pixels; `scale` is pixels per sample.
    """
    pixels = start + np.arange(cell_count * cell_size)
    position = (pixels + 0.5 - screen_size / 2) / scale + sample_count // 2
    weights = np.maximum(1 - np.abs(position - np.arange(sample_count)[:, None]), 0)
    weights *= (pixels >= 0) & (pixels < screen_size)
    return np.asarray(
        weights.reshape(sample_count, cell_count, cell_size).sum(axis=2) / scale, np.float32
    )


def _generate_smooth_field(y: Floats, x: Floats, device_rng: np.random.Generator) -> Floats:
    """Return a sum of three random plane waves, with wavelengths of 500 to 1000 px.

    It is smooth, but deliberately not the polynomial that calibration fits.
    """
    field = np.zeros(y.shape)
    for _ in range(3):
        direction, phase = device_rng.uniform(0, 2 * np.pi, 2)
        projected = y * np.sin(direction) + x * np.cos(direction)
        field += np.sin(2 * np.pi * projected / device_rng.uniform(500, 1000) + phase)
    return field


def _build_blur_matrix(shift: Floats, sigma: Floats, axis: int) -> sparse.dia_matrix:
    """Return the matrix that shifts and blurs a flattened image along `axis`.

    `shift` and the Gaussian's `sigma` are in samples, and have the image's shape.
    """
    radius = int(np.ceil(np.abs(shift).max() + 3.5 * sigma.max()))
    taps = np.arange(-radius, radius + 1)[:, None, None]
    distance = taps.astype(np.float32) - shift.astype(np.float32)
    width = sigma.astype(np.float32)
    weights = np.exp(-0.5 * (distance / width) ** 2) / (width * math.sqrt(2 * np.pi))
    target_index = np.indices(shift.shape, sparse=True)[axis] + taps
    is_retained = (target_index >= 0) & (target_index < shift.shape[axis]) & (weights > 1e-4)
    diagonals = (weights * is_retained).reshape(len(taps), -1)
    offsets = -taps.ravel() * (shift.shape[1] if axis == 0 else 1)
    return sparse.dia_matrix((diagonals, offsets), shape=(shift.size, shift.size))
