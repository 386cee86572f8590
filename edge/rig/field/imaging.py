"""Convolves the projected scene with the mask's PSFs, in the frequency domain.

Fourier transforms are computed as matrix products (matrix DFTs). These use only the illuminated
samples and the frequencies that the blur passes, and are exact for any magnification or shift.
"""

from dataclasses import dataclass

import numpy as np

from edge.rig.field.projection import ScenePatch, ScreenProjection
from edge.rig.field.psf import Complexes, OnAxisPsf
from edge.rig.sim.optics import BIN_PX
from edge.sim_config import SIM_SENSOR_SHAPE, SimSettings
from models_onnx.arrays import Floats

# In cycles per px. Blur and binning attenuate higher frequencies to 0.3%.
_MAX_FREQUENCY = 0.165
# For a scene with a smaller relative strength, the effect is about 55 dB below the signal.
_MIN_CROSSTALK_STRENGTH = 0.01
_MIN_STRETCH_STRENGTH = 0.03
_BIN_CENTERS_PX = [(np.arange(n) - (n - 1) / 2) * BIN_PX for n in SIM_SENSOR_SHAPE[1:]]
# The transfer between colors per unit of crosstalk. A red or blue pixel has four green neighbors,
# and a green pixel has two of each.
_BAYER_CROSSTALK = np.array([[-1, 1, 0], [0.5, -1, 0.5], [0, 1, -1]], np.float32)


@dataclass(frozen=True)
class IrradianceSpectrum:
    """The spectrum of the light on the sensor.

    `pattern` passes the open cells, and has shape (3, row frequencies, column frequencies).
    `stripes` leaks through the whole panel, and has shape (3, harmonics).
    """

    pattern: Complexes
    stripes: Complexes


class Imager:
    """Renders the screen's light onto the sensor through the mask's PSF."""

    def __init__(
        self, settings: SimSettings, projection: ScreenProjection, on_axis_psf: OnAxisPsf
    ) -> None:
        positions = [
            coordinates * projection.magnification
            for coordinates in (on_axis_psf.down_px, on_axis_psf.right_px)
        ]
        # The periods are long enough that circular convolution does not wrap onto the sensor.
        self._periods = [
            bins[-1] + psf_positions[-1] + scene_extent + 2 * settings.stray_sigma_px
            for bins, psf_positions, scene_extent in zip(
                _BIN_CENTERS_PX, positions, projection.half_extent_px, strict=True
            )
        ]
        rows, columns = (int(_MAX_FREQUENCY * period) for period in self._periods)
        self._row_frequencies = np.arange(-rows, rows + 1) / self._periods[0]
        self._column_frequencies = np.arange(columns + 1) / self._periods[1]

        # Each column but the first also represents its complex conjugate.
        weight = (
            np.where(self._column_frequencies > 0, 2, 1)
            * projection.magnification**2
            / np.prod(self._periods)
        )
        weight = (
            weight
            * _compute_smoothing_mtf(
                settings, self._row_frequencies[:, None], self._column_frequencies
            )
        ).astype("f4")
        to_spectrum = _MatrixDft(self._row_frequencies, self._column_frequencies, *positions)
        self._transfer = to_spectrum(on_axis_psf.psfs) * weight
        self._moments = [
            to_spectrum(on_axis_psf.psfs * coordinate.astype(np.float32)) * weight
            for coordinate in (positions[0][:, None], positions[1])
        ]
        self._derivative_factors = [
            (-2j * np.pi * frequencies).astype(np.complex64)
            for frequencies in (self._row_frequencies[:, None], self._column_frequencies)
        ]
        self._stripe_row_frequencies, self._stripe_column_frequencies = (
            on_axis_psf.stripe_frequencies.T / projection.magnification
        )
        self._stripes = on_axis_psf.stripe_amplitudes * _compute_smoothing_mtf(
            settings, self._stripe_row_frequencies, self._stripe_column_frequencies
        )

        self._to_bin_rows = _build_fourier_matrix(_BIN_CENTERS_PX[0], self._row_frequencies)
        # With interleaved real and imaginary parts, a real product gives the real part only.
        self._to_bin_columns = (
            _build_fourier_matrix(-_BIN_CENTERS_PX[1], self._column_frequencies).view(np.float32).T
        )
        self._cached_transform: tuple[ScenePatch, _MatrixDft] | None = None

    def compute_irradiance(
        self, patch: ScenePatch, scene: Floats, strength: float = 1
    ) -> IrradianceSpectrum:
        """Return the irradiance from `scene`, shaped (screen colors, rows, columns).

        For sensor color c, before the corrections for crosstalk and off-axis stretch:

            pattern[c] = sum over s of otf[c, s] * dft(scene[s] * (1 - closed_transmission))

        `strength` is the scene's relative weight in the exposure. Weak scenes skip the corrections.
        """
        if self._cached_transform is None or self._cached_transform[0] is not patch:
            self._cached_transform = (
                patch,
                _MatrixDft(
                    self._row_frequencies, self._column_frequencies, patch.down_px, patch.right_px
                ),
            )
        to_spectrum = self._cached_transform[1]

        leaked = scene * patch.closed_transmission
        modulated = scene - leaked
        pattern = _apply_transfer(self._transfer, to_spectrum(modulated))
        if strength > _MIN_CROSSTALK_STRENGTH:
            crosstalk_spectrum = _apply_transfer(
                self._transfer, to_spectrum(modulated * patch.crosstalk)
            )
            pattern += np.tensordot(_BAYER_CROSSTALK, crosstalk_spectrum.view(np.float32), 1).view(
                np.complex64
            )
        if strength > _MIN_STRETCH_STRENGTH:
            # To first order, stretching a PSF p by the matrix e subtracts div(e x p).
            strain_yy, strain_xx, strain_xy = (
                to_spectrum(modulated * component) for component in patch.stretch
            )
            y, x = self._derivative_factors
            pattern += _apply_transfer(self._moments[0], y * strain_yy + x * strain_xy)
            pattern += _apply_transfer(self._moments[1], y * strain_xy + x * strain_xx)

        column_basis = _build_fourier_matrix(patch.right_px, -self._stripe_column_frequencies).view(
            np.float32
        )
        by_row = (np.stack([leaked, leaked * patch.crosstalk]) @ column_basis).view(np.complex64)
        sums = (by_row * _build_fourier_matrix(patch.down_px, -self._stripe_row_frequencies)).sum(
            axis=2
        )
        direct, scattered = np.einsum("csh,nsh->nch", self._stripes, sums)
        return IrradianceSpectrum(
            pattern, (direct + _BAYER_CROSSTALK @ scattered).astype(np.complex64)
        )

    def sample_bins(self, irradiance: IrradianceSpectrum, shift_px: Floats) -> Floats:
        """Return each sensor bin's mean, with the image shifted by (down, right) `shift_px`."""
        y, x = shift_px
        rows = self._to_bin_rows * _build_fourier_matrix(-y, self._row_frequencies)
        by_row = (rows @ irradiance.pattern) * _build_fourier_matrix(-x, self._column_frequencies)
        stripe_rows = irradiance.stripes[:, None] * _build_fourier_matrix(
            _BIN_CENTERS_PX[0] - y, self._stripe_row_frequencies
        )
        stripes = stripe_rows @ _build_fourier_matrix(
            self._stripe_column_frequencies, _BIN_CENTERS_PX[1] - x
        )
        return np.asarray(by_row.view(np.float32) @ self._to_bin_columns + stripes.real)


class _MatrixDft:
    """A 2-D DFT of real images, from positions in px to frequencies `y` and `x` per px."""

    def __init__(self, y: Floats, x: Floats, down_px: Floats, right_px: Floats) -> None:
        # `y` is symmetric about 0, so real products with one half give both halves.
        rows = _build_fourier_matrix(y[y.size // 2 :], -down_px)
        self._rows = np.concatenate([rows.real, rows.imag])
        self._columns = _build_fourier_matrix(-right_px, x).view(np.float32)

    def __call__(self, images: Floats) -> Complexes:
        even, odd = np.split((self._rows @ (images @ self._columns)).view(np.complex64), 2, -2)
        odd *= 1j
        dc_index = even.shape[-2] - 1
        spectra = np.empty((*even.shape[:-2], 2 * dc_index + 1, even.shape[-1]), np.complex64)
        negative_half, positive_half = spectra[..., dc_index::-1, :], spectra[..., dc_index:, :]
        np.subtract(even, odd, out=negative_half)
        np.add(even, odd, out=positive_half)
        return spectra


def _build_fourier_matrix(first: Floats, second: Floats) -> Complexes:
    """Return exp(2 pi i outer(first, second))."""
    angle = (2 * np.pi * np.multiply.outer(first, second)).astype(np.float32)
    return np.stack([np.cos(angle), np.sin(angle)], axis=-1).view(np.complex64)[..., 0]


def _apply_transfer(transfer: Complexes, spectra: Complexes) -> Complexes:
    """Return the sum over screen colors s of transfer[:, s] * spectra[s]."""
    total = transfer[:, 0] * spectra[0]
    for color in (1, 2):
        total += transfer[:, color] * spectra[color]
    return np.asarray(total)


def _compute_smoothing_mtf(settings: SimSettings, y: Floats, x: Floats) -> Floats:
    """Return the modulation transfer of stray light and binning at (y, x) cycles per px."""
    scattered = np.exp(-2 * (np.pi * settings.stray_sigma_px) ** 2 * (y**2 + x**2))
    scatter_mtf = 1 - settings.stray_share * (1 - scattered)
    return np.asarray(scatter_mtf * np.sinc(y * BIN_PX) * np.sinc(x * BIN_PX))
