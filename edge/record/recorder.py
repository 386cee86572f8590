"""The recorder: a calibrated rig and a codec, which store one recording after another."""

import secrets
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np

from calibration.signals.exposure import CapturedFrame
from calibration.signals.patterns import Picture
from edge.audio.timeline import AudioBlock
from edge.bundle.framing import AudioSource
from edge.bundle.records import MAX_RECORDING_SECONDS
from edge.bundle.writer import BundleWriter
from edge.device.state import StateDirectory
from edge.errors import HardwareError, InputError
from edge.link.bit_rate import select_max_sustainable_bit_rate
from edge.link.modes import LinkMode, create_mode
from edge.link.scrambler import Scrambler
from edge.record.block_writer import BlockWriter, Recorded, build_stream_info
from edge.record.compensation import DriftCompensator
from edge.record.encoder import EncodedAudioQueue
from edge.record.faults import Fault
from edge.record.signals import StopRequest
from edge.record.validation import ExposureValidator, ValidationResult
from edge.rig.protocols import Rig
from edge.rig.scheduler import ExposureScheduler
from edge.storage.files import translate_os_errors
from models_onnx.arrays import Floats
from models_onnx.codecs.runtime import Codec

_TEST_EXPOSURE_COUNT = 3
# With this much audio queued a file's encoder waits. Live audio bypasses the optics before then.
_MAX_BACKLOG_SECONDS = 600


class Recorder:
    """Exposes encoded audio on an open rig, validates each exposure, and writes bundles."""

    def __init__(
        self,
        state_directory: StateDirectory,
        rig: Rig,
        codec: Codec,
        mode: str = "exact",
        group: int = 1,
        min_free_bytes: int = 0,
        kbps: float = 0,
        *,
        max_bundle_seconds: float = MAX_RECORDING_SECONDS,
        max_backlog_seconds: float = _MAX_BACKLOG_SECONDS,
    ) -> None:
        """Load the device state, and set the mask. If `kbps` is 0, the link's speed selects it."""
        self.enrollment = state_directory.load_enrollment()
        self.signing_key = state_directory.load_checked_signing_key(self.enrollment)
        self._sequence_counter = state_directory.sequence_counter
        self.rig, self.scheduler, self.min_free_bytes = rig, ExposureScheduler(rig), min_free_bytes
        self.max_bundle_seconds, self.max_backlog_seconds = max_bundle_seconds, max_backlog_seconds
        self._get_mode = cache(
            partial(create_mode, self.enrollment.settings, name=mode, group=group)
        )
        self._full_rate_codec, self._requested_kbps = codec, kbps
        self._select_bit_rate(self.scheduler.overhead_seconds)
        if (*rig.camera.shape, *rig.mask.shape) != (
            *self.enrollment.sensor_shape,
            *self.enrollment.mask.shape,
        ):
            raise HardwareError(
                f"the camera's shape {rig.camera.shape} and the mask's shape {rig.mask.shape} "
                f"differ from the size that was calibrated, {self.enrollment.sensor_shape} and "
                f"{self.enrollment.mask.shape}",
                hint="restore the parts and their settings, or calibrate again",
            )
        self.validator: Callable[[Picture, CapturedFrame], ValidationResult] = ExposureValidator(
            self.enrollment.baseline, self.mode, self.enrollment.sensor_shape
        )
        baseline = self.enrollment.baseline
        self.compensator = baseline and DriftCompensator(rig, self.scheduler, baseline, self.mode)
        rig.mask.set(self.enrollment.mask)

    def update_bit_rate(self, cycle_seconds: float) -> None:
        """Select the bit rate for a measured time per exposure. Call it between recordings."""
        overhead_seconds = cycle_seconds - self.mode.capture.timing.get_cycle_seconds(0)
        self._select_bit_rate(max(overhead_seconds, self.scheduler.overhead_seconds))

    def _select_bit_rate(self, overhead_seconds: float) -> None:
        def compute_real_time_factor(codec: Codec) -> float:
            frame_rate = self._get_mode(codec).compute_frame_rate(overhead_seconds)
            return frame_rate / codec.info.frames_per_second

        full_rate_codec, kbps = self._full_rate_codec, self._requested_kbps
        self.codec: Codec = (
            full_rate_codec.with_bit_rate(kbps)
            if kbps
            else select_max_sustainable_bit_rate(full_rate_codec, compute_real_time_factor)
        )
        self.mode: LinkMode = self._get_mode(self.codec)
        self.real_time_factor: float = compute_real_time_factor(self.codec)

    def start_encoding(
        self,
        audio: Iterable[Floats | AudioBlock],
        is_live: bool,
        stop_request: StopRequest | None = None,
        source: AudioSource = "array",
    ) -> EncodedAudioQueue:
        """Start an encoder thread for `audio`, even while another recording is being stored.

        The header of each of its bundles states `source`.
        """
        return EncodedAudioQueue(
            audio,
            self.codec,
            self.mode.frames_per_slot,
            self.mode.is_analog,
            is_live,
            self.max_bundle_seconds,
            self.max_backlog_seconds,
            stop_request or StopRequest(),
            source,
        )

    def require_free_space(self, directory: Path) -> None:
        if not self.has_free_space(directory):
            raise InputError(
                f"less than {self.min_free_bytes // 10**6} MB is free in {directory}",
                hint="make room, or lower recording.min_free_mb in lmic.toml",
            )

    def has_free_space(self, directory: Path) -> bool:
        with translate_os_errors("write in", directory):
            return shutil.disk_usage(directory).free >= self.min_free_bytes

    def expose_pictures(
        self, pictures: Sequence[Picture], next_picture: Picture | None = None
    ) -> Iterator[ValidationResult]:
        """Expose each picture, and yield its validation result. Stop early if the rig fails."""
        pending_pictures = deque(pictures)
        # The audio must still be stored, whichever exception the rig's driver raises.
        with suppress(Exception):
            while pending_pictures:
                yield from self._expose_until_adjustment(pending_pictures, next_picture)

    def _expose_until_adjustment(
        self, pending_pictures: deque[Picture], next_picture: Picture | None
    ) -> Iterator[ValidationResult]:
        """Expose and pop `pending_pictures` until the compensator retries or changes the timing."""
        compensator = self.compensator
        timing = compensator.timing if compensator else self.mode.capture.timing
        intended_pictures = (
            [*pending_pictures, next_picture] if next_picture else list(pending_pictures)
        )
        displayed_pictures = (
            compensator.prewarp_patterns(intended_pictures) if compensator else intended_pictures
        )
        frames = self.scheduler.capture_frames(
            displayed_pictures[: len(pending_pictures)],
            timing,
            next_picture and displayed_pictures[-1],
        )
        for raw_frame in frames:
            frame = compensator.subtract_stray_light(raw_frame) if compensator else raw_frame
            validation = self.validator(pending_pictures[0], frame)
            if compensator and compensator.should_retry(frame, validation.fault):
                return
            pending_pictures.popleft()
            yield validation
            if compensator and compensator.timing != timing:
                return

    def check_optics(self) -> Fault | None:
        """Expose a few test pictures as a recording would, and return the first fault, if any."""
        scrambler, shape = Scrambler(secrets.token_bytes(32)), (1, self.codec.info.latent_size)
        latents = np.random.default_rng(0).standard_normal(shape)
        pictures = [
            self.mode.encode_slot(scrambler, exposure_index, b"", latents).picture
            for exposure_index in range(_TEST_EXPOSURE_COUNT)
        ]
        faults = [validation.fault for validation in self.expose_pictures(pictures)]
        return next(filter(None, faults), None) if len(faults) == len(pictures) else Fault.STALLED

    def store_bundle(
        self,
        encoder_queue: EncodedAudioQueue,
        path: Path,
        on_progress: Callable[[Recorded], object] = lambda _: None,
        *,
        is_numbered: bool = True,
    ) -> Recorded:
        """Write one bundle, until `encoder_queue` ends or reaches `max_bundle_seconds`.

        After a failed write, another call stores the uncommitted audio in a new bundle. An encoding
        error is not raised here; see `encoder_queue.error`. Pass `is_numbered=False` for a trial
        bundle, which would otherwise leave a hole in the device's sequence numbers.
        """
        try:
            stream_info = build_stream_info(self, encoder_queue)
            with self._create_bundle(path, encoder_queue.source, is_numbered) as writer:
                block_writer = BlockWriter(self, encoder_queue, stream_info, writer, on_progress)
                return block_writer.write_recording()
        except BaseException:
            encoder_queue.rollback_items()
            raise

    def discard_bundle(self, recorded: Recorded) -> None:
        """Delete a bundle that was just stored, and release its sequence number."""
        recorded.path.unlink()
        self._sequence_counter.release_number(recorded.sequence_number)

    def _create_bundle(self, path: Path, source: AudioSource, is_numbered: bool) -> BundleWriter:
        sequence_number = self._sequence_counter.allocate_number() if is_numbered else 0
        try:
            return BundleWriter(
                path,
                self.signing_key,
                self.enrollment.recipient_public_key,
                self.rig.simulated,
                source,
                sequence_number,
            )
        except BaseException:
            self._sequence_counter.release_number(sequence_number)
            raise
