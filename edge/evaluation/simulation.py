"""Analog recording of latent frames through a simulated rig, kept in memory for any solver."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np

from calibration.optics.operator import ForwardOperator
from calibration.optics.system import LinearSystem
from edge.bundle.records import Exposure, Slot
from edge.config import load_config
from edge.device.state import StateDirectory
from edge.keys.device_key import DeviceKey
from edge.link.analog import AnalogLink
from edge.link.modes import create_mode
from edge.link.receivers import Receiver
from edge.link.scrambler import Scrambler
from edge.record.validation import ExposureValidator
from edge.rig.factory import open_rig
from edge.rig.scheduler import ExposureScheduler
from models_onnx.admm.runtime import LatentPrior
from models_onnx.arrays import Bytes, Floats
from models_onnx.codecs.runtime import Codec

_BATCH_SIZE = 64


@dataclass(frozen=True)
class ExposureBatch:
    """Consecutive analog exposures, with everything that the player knows about them."""

    link: AnalogLink
    system: LinearSystem
    # The whitened measurements, with shape (exposures, coefficients).
    measurements: Floats
    prior: LatentPrior
    # The values of a dark and of a fully lit cell, with shape (exposures, frames, 2).
    ranges: Floats
    # The displayed intensities from -1 to 1, with shape (exposures, cells). Solvers never get them.
    displayed_cells: Floats
    # The same exposures as a bundle stores them, and the player's receiver for them.
    exposures: Sequence[Exposure]
    receiver: Receiver

    @property
    def operator(self) -> ForwardOperator:
        return ForwardOperator.from_system(
            self.system, (self.link.grid.rows, self.link.grid.columns)
        )

    def decode_latents(self, cells: Floats) -> Floats:
        """Convert a solver's `cells` (exposures, cells) to latents (frames, latent size)."""
        corrected = self.system.undo_brightness_normalization(cells)
        latents = self.link.decode_latents(corrected, self.prior, self.ranges)
        return latents.reshape(-1, latents.shape[-1])


def record_latents(
    state_directory: StateDirectory,
    key: DeviceKey,
    codec: Codec,
    group: int,
    latents: Floats,
    mask: Bytes | None = None,
) -> Iterator[ExposureBatch]:
    """Display `latents` (frames, latent size) on the enrolled rig, `group`**2 per exposure.

    The recorder's modulation, scheduler and shift tracking are used. Unlike the recorder, this
    keeps an exposure that fails validation, and neither retries it nor stores its codes. `mask`
    replaces the enrolled mask.
    """
    enrollment = state_directory.load_enrollment()
    mode = create_mode(key.settings, codec, "analog", group)
    link, capture = AnalogLink(key.settings, codec, group), mode.capture
    system = key.get_analog_system(link.grid.rows)
    # The scrambler protects nothing here, and a key derived from the input makes runs repeatable.
    scrambler = Scrambler(hashlib.sha256(latents.tobytes()).digest())
    receiver = mode.make_receiver(key, scrambler)
    frame_groups = np.split(latents, range(group**2, len(latents), group**2))
    screen_response = np.asarray(key.settings.screen_response, np.float32)
    with open_rig(enrollment.rig_name, enrollment.seed, load_config(state_directory.path)) as rig:
        rig.mask.set(enrollment.mask if mask is None else mask)
        scheduler = ExposureScheduler(rig)
        validate = ExposureValidator(enrollment.baseline, mode, rig.camera.shape)
        for indices in batched(range(len(frame_groups)), _BATCH_SIZE, strict=False):
            slots = [link.encode_latents(scrambler, i, frame_groups[i]) for i in indices]
            pictures = [picture for picture, _ in slots]
            frames = scheduler.capture_frames(pictures, capture.timing)
            exposures = [
                Exposure(
                    Slot(0, index, group**2),
                    capture.quantize(frame.image),
                    slot_ranges,
                    validate(picture, frame).shift,
                )
                for index, (picture, slot_ranges), frame in zip(indices, slots, frames, strict=True)
            ]
            measurements = [
                system.prepare_measurements(
                    capture.dequantize(exposure.counts[None]),
                    np.array(exposure.shift or (0, 0), float),
                )[0, 0]
                for exposure in exposures
            ]
            ranges = np.stack([slot_ranges for _, slot_ranges in slots])
            levels = np.stack([picture.levels[0].ravel() for picture in pictures])
            yield ExposureBatch(
                link,
                system,
                np.stack(measurements),
                link.make_prior(scrambler, indices, ranges),
                ranges,
                2 * screen_response[levels] - 1,
                exposures,
                receiver,
            )
