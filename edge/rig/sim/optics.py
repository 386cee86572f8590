"""The reference rig's forward model, from a displayed picture to the light in each bin."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from calibration.signals.patterns import Grid, Picture
from edge.rig.sim.propagation import SAMPLES_PER_PX, PsfSettings, compute_psf
from edge.rig.sim.scene import STEP_PX, SceneRenderer
from edge.sim_config import SIM_MASK_SHAPE, SIM_SENSOR_SHAPE, SimSettings
from models_onnx.arrays import Bytes, Floats

BIN_PX = 4
# The side of the central square whose brightness defines the light level.
_REFERENCE_FIELD_PX = 256


class SimulatedOptics:
    """The optics of one device. Callers may change `brightness` and `shift_px` at any time."""

    def __init__(
        self, settings: SimSettings, device_rng: np.random.Generator, noise_rng: np.random.Generator
    ) -> None:
        self._settings = settings
        self._renderer = SceneRenderer(settings, device_rng)
        self.brightness = 1.0
        self.shift_px = noise_rng.normal(
            (settings.screen_down_px, settings.screen_right_px),
            settings.shift_between_recordings_px,
        )

        field_pixels = round(_REFERENCE_FIELD_PX * settings.screen_pixels_per_px)
        top = (settings.screen_height - field_pixels) // 2
        left = (settings.screen_width - field_pixels) // 2
        white_picture = Picture(
            Grid(1, 1, top, left, field_pixels, field_pixels), np.full((3, 1, 1), 255, np.uint8)
        )
        self._scene_shape = self._renderer.render_picture(white_picture).shape[1:]
        self._sensor_shape = tuple(n * BIN_PX // STEP_PX for n in SIM_SENSOR_SHAPE[1:])
        self._fft_shape = tuple(
            fft.next_fast_len(scene_size + sensor_size, real=True)
            for scene_size, sensor_size in zip(self._scene_shape, self._sensor_shape, strict=True)
        )

        leak = settings.colour_leak
        self._color_mixing = np.array(
            [[1 - leak, leak, 0], [leak, 1 - 2 * leak, leak], [0, leak, 1 - leak]], np.float32
        )
        y, x = np.meshgrid(*(np.linspace(-n, n, n) for n in SIM_SENSOR_SHAPE[1:]), indexing="ij")
        squared_radius = (y**2 + x**2) / (y**2 + x**2).max()
        self._shading = (1 - (1 - settings.corner_shading) * squared_radius).astype(np.float32)

        # The amount of light is defined by a half-lit field seen through a uniform random mask.
        self.set_mask(np.random.default_rng(0).integers(0, 256, SIM_MASK_SHAPE, dtype=np.uint8))
        half_lit_peak = self._convolve_with_psf(white_picture).max(axis=(1, 2), keepdims=True) / 2
        channel_ratios = np.array([settings.red_blue_share, 1, settings.red_blue_share])[
            :, None, None
        ]
        peak_rate = settings.green_electrons_per_second * channel_ratios
        self._scale = peak_rate / half_lit_peak
        self._ambient = settings.ambient_share * peak_rate * self._shading
        self.set_mask(np.zeros(SIM_MASK_SHAPE, np.uint8))

    def set_mask(self, pattern: Bytes) -> None:
        self._pattern = pattern.tobytes()

    def compute_electron_rate(self, picture: Picture) -> Floats:
        """Return electrons per second in each bin's mean raw pixel, shaped (3, rows, columns).

        rate = brightness * scale * shading * color_mixing @ convolve(scene, psf) + ambient
        """
        return np.asarray(
            self.brightness * self._scale * self._convolve_with_psf(picture) + self._ambient
        )

    def _convolve_with_psf(self, picture: Picture) -> Floats:
        """Return the binned FFT convolution of scene and PSF, with color mixing and shading."""
        row_spectra = fft.rfft(self._renderer.render_picture(picture), self._fft_shape[1])
        spectrum = fft.fft(row_spectra, self._fft_shape[0], axis=1)
        spectrum *= _compute_transfer_function(
            self._pattern,
            PsfSettings.from_sim_settings(self._settings),
            self._settings.stray_sigma_px,
            self._settings.stray_share,
            self._fft_shape,
        )
        # Bring the first bin's centre to the origin; the bins are then every other sample.
        for frequency, scene_size, sensor_size, shift in zip(
            _compute_frequencies(self._fft_shape),
            self._scene_shape,
            self._sensor_shape,
            self.shift_px,
            strict=True,
        ):
            first_bin_px = (scene_size - 1 - sensor_size) * STEP_PX / 2 + BIN_PX / 2 - shift
            spectrum *= np.exp(2j * np.pi * frequency * first_bin_px).astype(np.complex64)
        rows, columns = (slice(0, n, BIN_PX // STEP_PX) for n in self._sensor_shape)
        sampled_rows = fft.ifft(spectrum, axis=1, overwrite_x=True)[:, rows]
        image = fft.irfft(sampled_rows, self._fft_shape[1])[..., columns]
        return np.asarray(np.tensordot(self._color_mixing, image, 1) * self._shading).clip(0)


def _compute_frequencies(shape: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Return the row and column frequencies of a real 2-D FFT, in cycles per px."""
    return fft.fftfreq(shape[0], STEP_PX)[:, None], fft.rfftfreq(shape[1], STEP_PX)[None, :]


@lru_cache(maxsize=8)
def _compute_transfer_function(
    pattern: bytes,
    settings: PsfSettings,
    stray_sigma_px: float,
    stray_fraction: float,
    shape: tuple[int, ...],
) -> NDArray[np.complex64]:
    """Return the optical transfer function, shaped (3, shape[0], shape[1] // 2 + 1).

    With s = `stray_fraction`, sigma = `stray_sigma_px` and b = `BIN_PX`:

        otf(f) = fft2(psf) (1 - s + s exp(-2 (pi sigma |f|)^2)) sinc(b f_y) sinc(b f_x)
    """
    psf = compute_psf(np.frombuffer(pattern, np.uint8).reshape(SIM_MASK_SHAPE), settings)
    # Closed cells extend beyond the simulated canvas, and add a uniform background.
    background = psf[:, :48].mean(axis=(1, 2), keepdims=True)
    y, x = _compute_frequencies(shape)
    padded = [n * STEP_PX * SAMPLES_PER_PX for n in shape]
    spectrum = fft.rfft(psf - background, padded[1])[..., : x.size]
    rows = np.rint(y[:, 0] * shape[0] * STEP_PX).astype(np.intp)
    spectrum = fft.fft(spectrum, padded[0], axis=1)[:, rows]
    spectrum[:, :1, :1] += background * padded[0] * padded[1]

    center_px = [n // 2 / SAMPLES_PER_PX for n in psf.shape[1:]]
    centering_phase = np.exp(2j * np.pi * (y * center_px[0] + x * center_px[1]))
    stray_mtf = np.exp(-2 * (np.pi * stray_sigma_px) ** 2 * (y**2 + x**2))
    scatter_mtf = 1 - stray_fraction + stray_fraction * stray_mtf
    bin_mtf = np.sinc(y * BIN_PX) * np.sinc(x * BIN_PX)
    return np.asarray(spectrum * (centering_phase * scatter_mtf * bin_mtf), np.complex64)
