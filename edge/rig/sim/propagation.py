"""The mask's point-spread function, by angular-spectrum propagation."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import fft

from edge.sim_config import SIM_MASK_SHAPE, SimSettings
from models_onnx.arrays import Bytes, Floats

MM_PER_PX = 0.0124
SAMPLES_PER_PX = 2
_CANVAS_SHAPE = (448 * SAMPLES_PER_PX, 560 * SAMPLES_PER_PX)
_SAMPLE_MM = MM_PER_PX / SAMPLES_PER_PX
WAVELENGTHS_MM = (640e-6, 550e-6, 460e-6)
_RGB565_BITS = (5, 6, 5)
SUBPIXEL_PITCH_MM = (0.07303, 0.21925)
SUBPIXEL_SIZE_MM = (0.06, 0.18)


@dataclass(frozen=True)
class PsfSettings:
    """The settings on which the mask's PSF depends."""

    mask_turn_degrees: float
    mask_distance_mm: float
    screen_distance_mm: float
    closed_transmission: float

    @classmethod
    def from_sim_settings(cls, settings: SimSettings) -> Self:
        return cls(
            settings.mask_turn_degrees,
            settings.mask_distance_mm,
            settings.screen_distance_mm,
            settings.closed_transmission,
        )


def compute_psf(pattern: Bytes, settings: PsfSettings) -> Floats:
    """Return the intensity PSF of an on-axis point source, shaped (3, *_CANVAS_SHAPE).

    `pattern` holds 8-bit levels, shaped `SIM_MASK_SHAPE`. The result is centered, with
    `SAMPLES_PER_PX` samples per px. For wavelength w, screen distance d, mask distance z, closed
    transmission c, level v in [0, 1] and spatial frequency f, with lengths in mm:

        u = sqrt(c + (1 - c) v^2) * coverage * exp(i pi (x^2 + y^2) / (w d))
        H = exp(2 pi i z (sqrt(1 / w^2 - |f|^2) - 1 / w))
        psf = |ifft2(fft2(u) H)|^2
    """
    y_mm, x_mm = np.meshgrid(
        *(((np.arange(n) - n // 2) * _SAMPLE_MM).astype(np.float32) for n in _CANVAS_SHAPE),
        indexing="ij",
        sparse=True,
    )
    rotation = np.radians(settings.mask_turn_degrees, dtype=np.float32)
    row, row_coverage = _locate_subpixels(
        y_mm * np.cos(rotation) - x_mm * np.sin(rotation), 3 * SIM_MASK_SHAPE[0], 0
    )
    column, column_coverage = _locate_subpixels(
        y_mm * np.sin(rotation) + x_mm * np.cos(rotation), SIM_MASK_SHAPE[1], 1
    )
    coverage, row_color = row_coverage * column_coverage, row.astype(np.int32) % 3
    # Beyond the pattern the panel is black, and its closed cells still pass some light.
    pixel_row = np.clip(np.floor(row / 3), -1, SIM_MASK_SHAPE[0]).astype(np.intp) + 1
    pixel_column = np.clip(column, -1, SIM_MASK_SHAPE[1]).astype(np.intp) + 1
    frequency_squared = np.add.outer(*(fft.fftfreq(n, _SAMPLE_MM) ** 2 for n in _CANVAS_SHAPE))
    closed_transmission = settings.closed_transmission

    intensities = []
    for color, (wavelength, bits) in enumerate(zip(WAVELENGTHS_MM, _RGB565_BITS, strict=True)):
        level = np.pad(pattern[..., color] >> (8 - bits), 1).astype(np.float32) / (2**bits - 1)
        amplitude = np.sqrt(closed_transmission + (1 - closed_transmission) * level**2)[
            pixel_row, pixel_column
        ]
        curvature = np.pi / (wavelength * settings.screen_distance_mm)
        field = amplitude * coverage * (row_color == color) * np.exp(1j * curvature * y_mm**2)
        field = (field * np.exp(1j * curvature * x_mm**2)).astype(np.complex64, copy=False)
        axial_frequency = np.sqrt(wavelength**-2 - frequency_squared) - 1 / wavelength
        phase = (2 * np.pi * settings.mask_distance_mm * axial_frequency).astype(np.float32)
        propagated = fft.ifft2(fft.fft2(field) * (np.cos(phase) + 1j * np.sin(phase)))
        intensities.append(np.abs(propagated) ** 2)
    return np.stack(intensities)


def _locate_subpixels(position_mm: Floats, count: int, axis: int) -> tuple[Floats, Floats]:
    """Return each sample's subpixel index along `axis`, and its coverage from 0 to 1."""
    pitch = SUBPIXEL_PITCH_MM[axis]
    coordinate = position_mm / pitch + count / 2
    index = np.floor(coordinate)
    inside_mm = SUBPIXEL_SIZE_MM[axis] / 2 - np.abs(coordinate - index - 0.5) * pitch
    return index, np.clip(inside_mm / _SAMPLE_MM + 0.5, 0, 1)
