"""The spectra of the monitor, the mask and the sensor. Triples are RGB; wavelengths are in nm."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from models_onnx.arrays import Floats

WAVELENGTHS_NM = np.arange(400.0, 701.0, 2.0)
type Triple = tuple[float, float, float]
_EDGE_NM = 6.0
_INFRARED_CUT_NM = 650.0


@dataclass(frozen=True)
class Primaries:
    """A monitor's red, green and blue emission bands. Peaks and widths are in nanometers."""

    peaks: Triple
    widths: Triple
    # The phosphor emission that passes the blue filter, relative to the blue peak.
    blue_tail: float

    def compute_emission(self) -> Floats:
        """Return each primary's photon spectrum, which sums to 1, shaped (3, wavelengths)."""
        curves = np.stack(
            [_compute_gaussian_band(*curve) for curve in zip(self.peaks, self.widths, strict=True)]
        )
        curves[2] += self.blue_tail * _compute_gaussian_band(505, 60)
        return np.asarray(curves / curves.sum(axis=1, keepdims=True))


@dataclass(frozen=True)
class ColorFilters:
    """Red, green and blue filter curves. Wavelengths are in nanometers."""

    red_edge: float
    green_peak: float
    green_width: float
    blue_peak: float
    blue_width: float
    floors: Triple

    def compute_transmission(self) -> Floats:
        bands = [
            expit((WAVELENGTHS_NM - self.red_edge) / _EDGE_NM),
            _compute_gaussian_band(self.green_peak, self.green_width),
            _compute_gaussian_band(self.blue_peak, self.blue_width),
        ]
        floors = np.array(self.floors)[:, None]
        return np.asarray(floors + (1 - floors) * np.stack(bands))


@dataclass(frozen=True)
class Spectra:
    monitor: Primaries
    mask: ColorFilters
    sensor: ColorFilters


def compute_spectral_weights(spectra: Spectra | None, filtered: bool) -> Floats:
    """Return emission * transmission * sensitivity for every path of the light.

    The shape is (sensor colors, screen colors, subpixel colors, wavelengths). If `spectra` is None,
    the colors are three spectral lines that never mix. If `filtered` is false, the mask has one
    clear subpixel color.
    """
    if spectra is None:
        lines = np.equal.outer([640, 550, 460], WAVELENGTHS_NM).astype(np.float64)
        emitted = transmitted = sensitivity = lines
    else:
        emitted = spectra.monitor.compute_emission()
        transmitted = spectra.mask.compute_transmission()
        infrared_cut = expit((_INFRARED_CUT_NM - WAVELENGTHS_NM) / _EDGE_NM)
        sensitivity = spectra.sensor.compute_transmission() * infrared_cut
    if not filtered:
        transmitted = np.ones((1, WAVELENGTHS_NM.size))
    return np.asarray(np.einsum("cw,sw,kw->cskw", sensitivity, emitted, transmitted))


def _compute_gaussian_band(peak: float, full_width: float) -> Floats:
    """Return a Gaussian of height 1 with the given full width at half maximum."""
    return np.asarray(0.5 ** ((2 * (WAVELENGTHS_NM - peak) / full_width) ** 2))
