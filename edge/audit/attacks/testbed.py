"""The target of the attacks: a calibrated simulated device, accessed through the rig protocols."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
from scipy import fft

from calibration.optics.geometry import Footprints
from calibration.optics.model import OpticalModel
from calibration.optics.system import unmix_colors
from calibration.signals.exposure import Timing
from calibration.signals.patterns import Grid, Picture
from calibration.signals.settings import AcquisitionSettings
from edge.config import CONFIG_FILE_NAME, Config, load_config
from edge.device.enrollment import calibrate_device
from edge.device.state import StateDirectory
from edge.errors import InputError
from edge.keys.device_key import DeviceKey
from edge.rig.factory import open_rig
from edge.rig.protocols import Rig
from edge.rig.scheduler import ExposureScheduler
from models_onnx.arrays import Bytes, Floats, Ints

# The key belongs to a simulated unit and protects nothing.
_PASSPHRASE = "a simulated device"
_POINT_PIXELS = 12
_DECONVOLUTION_REGULARIZER = 1e-4
# The point source is faint, so the attacker's replica of the rig multiplies the exposure time and
# the electron count by these factors. The noise in its PSFs is then negligible.
_REPLICA_EXPOSURE_SCALE, _REPLICA_ELECTRON_SCALE = 100, 1e6

type RigOpener = Callable[[str, int, Config], AbstractContextManager[Rig]]


def load_or_calibrate_device(
    directory: Path,
    config_directory: Path,
    seed: int,
    rig_name: str = "sim",
    rng: np.random.Generator | None = None,
) -> tuple[StateDirectory, DeviceKey]:
    """Calibrate a simulated device in `directory`, unless an earlier run has completed that.

    The lmic.toml in `config_directory` describes the rig. `rng` draws the mask and the probes.
    """
    state_directory, key_path = StateDirectory(directory), directory / "key.npz"
    if not (completion_marker := directory / "enrolled").exists():
        directory.mkdir(exist_ok=True)
        key_path.unlink(missing_ok=True)
        if (config_directory / CONFIG_FILE_NAME).exists():
            shutil.copyfile(config_directory / CONFIG_FILE_NAME, directory / CONFIG_FILE_NAME)
        calibrate_device(state_directory, key_path, _PASSPHRASE, rig_name, seed, rng=rng)
        completion_marker.touch()
    return state_directory, DeviceKey.from_file(key_path, _PASSPHRASE)


class AttackTestbed:
    """The enrolled device, and a noiseless replica on which the attacker measures other masks."""

    def __init__(
        self, state_directory: StateDirectory, key: DeviceKey, opener: RigOpener = open_rig
    ) -> None:
        self.state_directory = state_directory
        self.key = key
        self.enrollment = state_directory.load_enrollment()
        if key.model.is_joint:
            raise InputError(
                "the audit's attacks assume a rig whose colors can be unmixed",
                hint="lower colour_leak under [sim] in lmic.toml, and delete the audit's state",
            )
        self._opener, self.config = opener, load_config(state_directory.path)
        # The attacks do not estimate a shift, so the rig must not move between recordings.
        stationary = replace(self.config.sim, shift_between_recordings_px=0)
        noiseless = replace(
            stationary,
            ambient_share=0,
            screen_black=0,
            green_electrons_per_second=stationary.green_electrons_per_second
            * _REPLICA_ELECTRON_SCALE,
            full_well_electrons=stationary.full_well_electrons * _REPLICA_ELECTRON_SCALE,
        )
        self._target_config, self._replica_config = (
            replace(self.config, sim=sim) for sim in (stationary, noiseless)
        )

    @classmethod
    def load_or_calibrate(
        cls, directory: Path, config_directory: Path, seed: int
    ) -> "AttackTestbed":
        """Calibrate a device in `directory`, unless an earlier run has completed that."""
        return cls(*load_or_calibrate_device(directory, config_directory, seed))

    def open_device(self, config: Config | None = None) -> AbstractContextManager[Rig]:
        """Open the enrolled rig with `config`, by default the device's own configuration."""
        return self._opener(self.enrollment.rig_name, self.enrollment.seed, config or self.config)

    def capture_counts(self, pictures: Sequence[Picture], capture: AcquisitionSettings) -> Ints:
        """Return the quantized measurements that a bundle would store for `pictures`."""
        counts = np.empty((len(pictures), 3, *capture.window), np.int32)
        images = self._capture_images(
            self._target_config, self.enrollment.mask, pictures, capture.timing
        )
        for index, image in enumerate(images):
            counts[index] = capture.quantize(image)
        return counts

    def dequantize_counts(self, counts: Ints, capture: AcquisitionSettings) -> Floats:
        """Return `counts` as measurements in screen colors. The color mixing matrix is public."""
        return unmix_colors(self.key.arrays["unmix"], capture.dequantize(counts))

    def measure_model(self, mask: Bytes) -> OpticalModel:
        """Return the optical model that the attacker measures on the replica with `mask`."""
        point, inverse_filter = self._point_source
        timing = self.key.settings.analog.timing
        timing = replace(timing, exposure_seconds=_REPLICA_EXPOSURE_SCALE * timing.exposure_seconds)
        pictures = [Picture(point, np.full((3, 1, 1), level, np.uint8)) for level in (255, 0)]
        lit, dark = self._capture_images(self._replica_config, mask, pictures, timing)
        image = unmix_colors(self.key.arrays["unmix"], (lit - dark)[None])[0]
        model = self.key.model
        image = image / model.shading / timing.exposure_seconds
        shape = model.psf.shape[1:]
        margins = [(n - visible) // 2 for n, visible in zip(shape, image.shape[1:], strict=True)]
        widths = [(m, n - s - m) for m, n, s in zip(margins, shape, image.shape[1:], strict=True)]
        # Outside the sensor, the PSF is only diffuse light, similar to that at the edge.
        image = np.pad(image, [(0, 0), *widths], mode="edge")
        image = np.roll(image, [-margin for margin in margins], axis=(1, 2))
        return replace(
            model, psf=fft.irfft2(fft.rfft2(image) * inverse_filter, shape).astype(np.float32)
        )

    @cached_property
    def _point_source(self) -> tuple[Grid, Floats]:
        """A small cell on the axis, and the filter that deconvolves its image into the PSF."""
        with self.open_device() as rig:
            screen = Grid(1, 1, 0, 0, *rig.screen.size)
        point, model = screen.make_centered_grid(1, 1, _POINT_PIXELS, _POINT_PIXELS), self.key.model
        footprint = Footprints(model.geometry, point).matrix.toarray()
        spectrum = fft.rfft2(footprint.reshape(model.geometry.scene_shape), model.psf.shape[1:])
        power = np.abs(spectrum) ** 2
        return point, spectrum.conj() / (power + _DECONVOLUTION_REGULARIZER * power.max())

    def _capture_images(
        self, config: Config, mask: Bytes, pictures: Sequence[Picture], timing: Timing
    ) -> Iterator[Floats]:
        with self.open_device(config) as rig:
            rig.mask.set(mask)
            yield from (
                frame.image for frame in ExposureScheduler(rig).capture_frames(pictures, timing)
            )
