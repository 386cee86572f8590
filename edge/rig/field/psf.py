"""A field rig's PSFs for an on-axis plane wave, for each screen color and sensor color."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from edge.rig.field.parameters import FieldRigParameters
from edge.rig.field.spectra import WAVELENGTHS_NM, compute_spectral_weights
from edge.rig.sim import propagation
from edge.rig.sim.propagation import MM_PER_PX, SAMPLES_PER_PX
from edge.sim_config import SIM_MASK_SHAPE
from models_onnx.arrays import Bytes, Floats

type Complexes = NDArray[np.complex64]

# Large enough for the pattern, its diffraction and a small rotation.
_CANVAS_PX = (368, 472)
_PIXEL_MM = propagation.SUBPIXEL_PITCH_MM[1]
# Diffraction depends on wavelength times distance, so scaling the gap by these ratios simulates
# other wavelengths. The remaining wavelengths are interpolated.
_WAVELENGTH_RATIOS = (0.7, 1.0, 1.4)
_DIFFUSER_NM = (460, 550, 640)
_DIFFUSER_GRAIN_MM = 0.1
# The fraction of light that forms no caustic. Without it a diffuser would outperform the reference
# rig.
_DIFFUSER_HAZE = 0.35


@dataclass(frozen=True)
class OnAxisPsf:
    # The open cells' PSFs: (sensor colors, screen colors, rows, columns), sampled every px.
    psfs: Floats
    down_px: Floats
    right_px: Floats
    # The Fourier series for the fully open panel: (down, right) frequencies in cycles per px, and
    # amplitudes shaped (sensor colors, screen colors, harmonics).
    stripe_frequencies: Floats
    stripe_amplitudes: Complexes


def compute_on_axis_psf(
    parameters: FieldRigParameters, pattern: Bytes, gap_mm: float, rotation_degrees: float
) -> OnAxisPsf:
    """Return the PSFs of the LCD showing `pattern`, or of the diffuser if the rig has one."""
    spectral_weights = compute_spectral_weights(
        parameters.spectra, filtered=not parameters.diffuser
    )
    frequencies: Floats
    if parameters.diffuser:
        weights = spectral_weights[:, :, 0] @ _compute_interpolation_weights(
            WAVELENGTHS_NM, _DIFFUSER_NM
        )
        psfs = np.tensordot(
            weights.astype(np.float32),
            _compute_diffuser_caustics(parameters, gap_mm, rotation_degrees),
            1,
        )
        frequencies, stripes = np.zeros((0, 2)), np.zeros((3, 3, 0), np.complex64)
    else:
        psfs = _compute_open_cell_psfs(
            parameters, spectral_weights, pattern, gap_mm, rotation_degrees
        )
        frequencies, stripes = _compute_panel_harmonics(spectral_weights, gap_mm, rotation_degrees)
    down, right = (np.arange(n) - n // 2 + (1 - 1 / SAMPLES_PER_PX) / 2 for n in _CANVAS_PX)
    return OnAxisPsf(psfs, down, right, frequencies, stripes)


def _compute_open_cell_psfs(
    parameters: FieldRigParameters,
    spectral_weights: Floats,
    pattern: Bytes,
    gap_mm: float,
    rotation_degrees: float,
) -> Floats:
    if not pattern.any():
        return np.zeros((3, 3, *_CANVAS_PX), np.float32)
    settings = propagation.PsfSettings(
        mask_distance_mm=gap_mm,
        closed_transmission=0,
        screen_distance_mm=np.inf,
        mask_turn_degrees=rotation_degrees,
    )
    psfs_by_ratio = [
        _crop_and_downsample(
            propagation.compute_psf(pattern, replace(settings, mask_distance_mm=gap_mm * ratio))
        )
        for ratio in _WAVELENGTH_RATIOS
    ]
    ratios = WAVELENGTHS_NM * 1e-6 / np.array(propagation.WAVELENGTHS_MM)[:, None]
    weights = np.einsum(
        "cskw,kwr->csrk",
        spectral_weights,
        _compute_interpolation_weights(ratios, _WAVELENGTH_RATIOS),
    )
    return np.tensordot(weights.astype(np.float32), np.stack(psfs_by_ratio), 2)


def _compute_panel_harmonics(
    spectral_weights: Floats, gap_mm: float, rotation_degrees: float
) -> tuple[Floats, Complexes]:
    """Return the low-order Fourier series (frequencies, amplitudes) of an infinite open panel."""
    orders = np.array([(m, n) for m in range(3) for n in range(-2, 3) if (m, n) >= (0, 0)])
    per_mm = orders / _PIXEL_MM
    # In Fresnel diffraction, each harmonic comes from a cell's overlap with its shifted copy.
    shift_mm = np.abs(per_mm) * WAVELENGTHS_NM[:, None, None] * 1e-6 * gap_mm
    overlap_mm = np.maximum(np.array(propagation.SUBPIXEL_SIZE_MM) - shift_mm, 0)
    strength = (overlap_mm / _PIXEL_MM * np.sinc(per_mm * overlap_mm)).prod(axis=-1)
    cell_centres = np.array([((subpixel + 0.5) / 3, 0.5) for subpixel in range(3)])
    phase = np.exp(-2j * np.pi * cell_centres @ orders.T)
    # Each harmonic but the constant one also represents its complex conjugate.
    amplitudes = np.einsum("cskw,wh,kh->csh", spectral_weights, strength, phase) * (
        1 + orders.any(axis=1)
    )
    cos, sin = np.cos(np.radians(rotation_degrees)), np.sin(np.radians(rotation_degrees))
    return per_mm @ [[cos, -sin], [sin, cos]] * MM_PER_PX, amplitudes.astype(np.complex64)


def _compute_diffuser_caustics(
    parameters: FieldRigParameters, gap_mm: float, rotation_degrees: float
) -> Floats:
    """Return a random phase screen's intensity, shaped (wavelengths, rows, columns).

    The aperture has the size of the LCD's pattern. The Fresnel transfer function is exp(-i pi
    wavelength gap |f|^2).
    """
    sample_mm = MM_PER_PX / SAMPLES_PER_PX
    shape = [n * SAMPLES_PER_PX for n in _CANVAS_PX]
    frequency_squared = np.add.outer(*(fft.fftfreq(n, sample_mm) ** 2 for n in shape)).astype(
        np.float32
    )
    noise = np.random.default_rng([parameters.seed, 4]).standard_normal(shape, np.float32)
    surface = fft.fft2(noise) * np.exp(
        -np.minimum(2 * np.pi**2 * _DIFFUSER_GRAIN_MM**2 * frequency_squared, 40)
    )
    # Scale the surface so that its typical curvature focuses at the rig's nominal gap.
    curvature = fft.ifft2(surface * 2 * np.pi**2 * frequency_squared).real.std()
    delay_mm = fft.ifft2(surface).real / (curvature * parameters.gap_mm)
    rows, columns = (
        np.abs(np.arange(n) - n // 2) * sample_mm < pixels * _PIXEL_MM / 2
        for n, pixels in zip(shape, SIM_MASK_SHAPE[:2], strict=True)
    )
    images = []
    for wavelength_mm in (nm * 1e-6 for nm in _DIFFUSER_NM):
        exit_field = np.outer(rows, columns) * np.exp(2j * np.pi / wavelength_mm * delay_mm)
        propagator = np.exp(-1j * np.pi * wavelength_mm * gap_mm * frequency_squared)
        images.append(np.abs(fft.ifft2(fft.fft2(exit_field) * propagator)) ** 2)
    haze = np.outer(rows, columns)
    caustics = _crop_and_downsample((1 - _DIFFUSER_HAZE) * np.stack(images) + _DIFFUSER_HAZE * haze)
    return np.asarray(ndimage.rotate(caustics, -rotation_degrees, (1, 2), reshape=False, order=1))


def _crop_and_downsample(images: Floats) -> Floats:
    """Crop the center of oversampled `images`, and average it to one sample per px."""
    rows, columns = (
        slice(
            (input_size - output_size * SAMPLES_PER_PX) // 2,
            (input_size + output_size * SAMPLES_PER_PX) // 2,
        )
        for input_size, output_size in zip(images.shape[1:], _CANVAS_PX, strict=True)
    )
    cropped, step = images[:, rows, columns], SAMPLES_PER_PX
    total = sum(cropped[:, down::step, right::step] for down, right in np.ndindex(step, step))
    return np.asarray(total / step**2, np.float32)


def _compute_interpolation_weights(positions: Floats, nodes: tuple[float, ...]) -> Floats:
    """Return each node's weight in linear interpolation, along a new last axis."""
    return np.stack([np.interp(positions, nodes, basis) for basis in np.eye(len(nodes))], axis=-1)
