"""The forward model of the lensless camera.

For cell intensities x and each color c,

    image[c] = shading[c] * crop(psf[c] conv (F @ x[c])) + offset[c]

F is the footprint matrix of `geometry`, and conv is 2-D convolution, computed by FFT with enough
padding to be linear over the sensor. A joint model replaces the convolution with the sum of psf[c,
s] conv (F @ x[s]) over the screen colors s.

Gain and warp vary within a large cell, so a second forward operator subdivides the cells.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from calibration.optics.geometry import Footprints, Geometry
from calibration.signals.patterns import Grid
from models_onnx.arrays import Floats

type Spectra = NDArray[np.complexfloating[Any, Any]]


def compute_psf_shape(
    scene_shape: tuple[int, ...], sensor_shape: tuple[int, ...]
) -> tuple[int, ...]:
    """Return a fast FFT shape that is large enough to avoid wrap-around on the sensor."""
    return tuple(
        fft.next_fast_len(scene_size + sensor_size - 1, real=True)
        for scene_size, sensor_size in zip(scene_shape, sensor_shape, strict=True)
    )


def to_spectra(images: Floats, fft_shape: tuple[int, ...]) -> Spectra:
    """Return `rfft2` of the zero-padded images, skipping the rows that hold only padding."""
    return np.asarray(
        fft.fft(fft.rfft(images, fft_shape[1]), fft_shape[0], axis=-2, overwrite_x=True)
    )


def from_spectra(
    spectra: Spectra, fft_shape: tuple[int, ...], crop_shape: tuple[int, ...]
) -> Floats:
    """Return the top left `crop_shape` of `irfft2`. This overwrites `spectra`."""
    rows = fft.ifft(spectra, axis=-2, overwrite_x=True)[..., : crop_shape[0], :]
    return np.asarray(fft.irfft(rows, fft_shape[1])[..., : crop_shape[1]])


def apply_transfer_function(spectra: Spectra, transfer: Spectra) -> Spectra:
    """Multiply `spectra` (frames, colors or 1, rows, columns) by a transfer function.

    `transfer` has shape (colors, rows, columns), or (output colors, input colors, rows, columns) to
    sum over the input colors.
    """
    if transfer.ndim == 3:
        return spectra * transfer
    if spectra.shape[1] == 1:
        return np.asarray(spectra * transfer.sum(axis=1))
    total = spectra[:, :1] * transfer[:, 0]
    for color in range(1, spectra.shape[1]):
        total += spectra[:, color, None] * transfer[:, color]
    return np.asarray(total)


@dataclass(frozen=True)
class OpticalModel:
    """The parameters of the forward model. Images have shape (colors, rows, columns).

    A separate model has one PSF per color, and its images are unmixed into the screen's colors. A
    joint model has one PSF per pair of sensor color and screen color, and its images are in the
    sensor's colors.
    """

    geometry: Geometry
    # A circular kernel, whose entry (0, 0) maps the scene's first bin to the sensor's first bin.
    psf: Floats
    shading: Floats
    # The image of a black screen, as extrapolated by the fit.
    offset: Floats

    @cached_property
    def _transfer_function(self) -> Spectra:
        return np.asarray(fft.rfft2(self.psf))

    @property
    def is_joint(self) -> bool:
        return self.psf.ndim == 4

    @property
    def sensor_shape(self) -> tuple[int, ...]:
        return self.shading.shape[-2:]

    def select_screen_color(self, color: int) -> "OpticalModel":
        """Return the separate model that describes one screen color of this joint model."""
        return replace(self, psf=self.psf[:, color])

    def make_forward_operator(self, grid: Grid) -> Callable[[Floats], Floats]:
        """Return the linear part of the model, without `offset`, for pictures on `grid`.

        It maps intensities (frames, colors or 1, cells) to images (frames, colors, rows, columns).
        """
        footprints = Footprints(self.geometry, grid).matrix

        def apply_forward(intensity: Floats) -> Floats:
            scenes = (footprints @ intensity.reshape(-1, grid.cells).astype(np.float32).T).T
            return self.convolve_psf(
                scenes.reshape(*intensity.shape[:2], *self.geometry.scene_shape)
            )

        return apply_forward

    def convolve_psf(self, scenes: Floats) -> Floats:
        """Convolve `scenes` with the PSF, crop them to the sensor and apply the shading."""
        fft_shape = self.psf.shape[-2:]
        spectra = apply_transfer_function(to_spectra(scenes, fft_shape), self._transfer_function)
        return np.asarray(from_spectra(spectra, fft_shape, self.sensor_shape) * self.shading)

    def get_centered_psf(self) -> Floats:
        """Return the image of a white point at the center of the field, without shading."""
        center = [n // 2 for n in self.geometry.scene_shape]
        rows, columns = self.sensor_shape
        return np.roll(self.psf.sum(axis=1) if self.is_joint else self.psf, center, axis=(1, 2))[
            :, :rows, :columns
        ]


_MAX_SUBCELL_BINS = 3.3


def make_subcell_forward_operator(model: OpticalModel, grid: Grid) -> Callable[[Floats], Floats]:
    """Return a forward operator that models each cell of `grid` as several subcells."""
    subdivisions = math.ceil(model.geometry.get_cell_bins(grid).max() / _MAX_SUBCELL_BINS)

    def subdivide_grid(area: Grid) -> Grid:
        """Scale the coordinates up, so that subcell sizes remain integers."""
        rows, columns, top, left = (
            subdivisions * value for value in (area.rows, area.columns, area.top, area.left)
        )
        return replace(area, rows=rows, columns=columns, top=top, left=left)

    geometry = replace(model.geometry, field=subdivide_grid(model.geometry.field))
    subcell_forward = replace(model, geometry=geometry).make_forward_operator(subdivide_grid(grid))

    def apply_forward(intensity: Floats) -> Floats:
        cells = intensity.reshape(*intensity.shape[:2], grid.rows, grid.columns)
        return subcell_forward(
            cells.repeat(subdivisions, axis=2)
            .repeat(subdivisions, axis=3)
            .reshape(*intensity.shape[:2], -1)
        )

    return apply_forward
