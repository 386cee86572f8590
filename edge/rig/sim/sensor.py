"""Noise, defects and clipping of the raw pixels, computed for whole bins."""

import numpy as np
from scipy.special import ndtr

from edge.sim_config import SIM_SENSOR_SHAPE, SimSettings
from models_onnx.arrays import Floats

# A bin of 32x32 raw pixels holds twice as many green ones as red or blue.
_RAW_PIXELS_PER_BIN = np.array([256, 512, 256])[:, None, None]
_COUNTS_ABOVE_BLACK = 4095 - 256


class SimulatedSensor:
    """Converts electrons to an image, with fixed-pattern, shot and read noise."""

    def __init__(
        self, settings: SimSettings, device_rng: np.random.Generator, noise_rng: np.random.Generator
    ) -> None:
        self._settings = settings
        self._noise_rng = noise_rng
        self._gain = device_rng.normal(
            1, settings.pixel_gain_spread / np.sqrt(_RAW_PIXELS_PER_BIN), SIM_SENSOR_SHAPE
        )
        hot_pixel_counts = np.zeros(SIM_SENSOR_SHAPE)
        np.add.at(
            hot_pixel_counts.reshape(-1),
            device_rng.integers(hot_pixel_counts.size, size=settings.hot_pixels),
            1,
        )
        self._hot_pixel_fraction = hot_pixel_counts / _RAW_PIXELS_PER_BIN

    def read_image(self, electrons: Floats) -> tuple[Floats, float]:
        """Return the binned image in units of full scale, and the fraction of clipped pixels.

        `electrons` is the mean per raw pixel, shaped `SIM_SENSOR_SHAPE`. The noise is Gaussian:

            variance = (electrons + read_noise^2 + quantization_step^2 / 12) / pixels_per_bin
        """
        settings = self._settings
        full_well = settings.full_well_electrons
        mean = np.maximum(electrons, 0) * self._gain
        quantization_variance = (full_well / _COUNTS_ABOVE_BLACK) ** 2 / 12
        variance = mean + settings.read_noise_electrons**2 + quantization_variance
        clipped_fraction = np.zeros(SIM_SENSOR_SHAPE)
        if mean.max() > 0.8 * full_well:
            # The mean of min(pixel, full_well), for pixels normally distributed within a bin.
            pixel_std = np.sqrt(variance + (settings.pixel_gain_spread * mean) ** 2)
            z_score = (mean - full_well) / pixel_std
            clipped_fraction = ndtr(z_score)
            density = np.exp(-(z_score**2) / 2) / np.sqrt(2 * np.pi)
            mean = mean - pixel_std * (z_score * clipped_fraction + density)
            variance = variance * (1 - clipped_fraction)
        noise = np.sqrt(variance / _RAW_PIXELS_PER_BIN) * self._noise_rng.standard_normal(
            SIM_SENSOR_SHAPE
        )
        image = (mean + noise) / full_well
        image += self._hot_pixel_fraction * (1 - image)
        return image.astype(np.float32), float(
            np.maximum(clipped_fraction, self._hot_pixel_fraction).mean()
        )
