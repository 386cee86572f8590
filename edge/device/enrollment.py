"""Calibrates the rig, writes the owner's encrypted key, and only then enrolls the device."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calibration.procedure.diagnosis import Diagnosis, diagnose_rig
from calibration.procedure.mask import generate_mask
from calibration.procedure.pipeline import calibrate_rig
from calibration.procedure.planning import MAX_CELL_COUNT
from edge.bundle.crypto import RecipientKey, compute_fingerprint
from edge.config import load_config
from edge.device.calibration_report import write_calibration_report
from edge.device.mask_pattern import convert_mask_pattern
from edge.device.state import Enrollment, StateDirectory
from edge.device.state_key import StateKey, classify_source, create_state_key, resolve_source
from edge.errors import CalibrationError, InputError, LmicError
from edge.keys.device_key import DeviceKey
from edge.keys.keyfile import read_plaintext_fingerprint
from edge.keys.metadata import describe_key
from edge.keys.passphrase import validate_new_passphrase
from edge.link.bit_rate import select_min_bit_rate
from edge.link.modes import create_mode
from edge.rig.factory import open_rig
from edge.rig.protocols import Rig
from edge.rig.scheduler import ExposureScheduler
from edge.storage.files import require_new_path
from models_onnx.arrays import Bytes
from models_onnx.codecs import catalog


def calibrate_device(
    state: StateDirectory,
    key_path: Path,
    passphrase: str,
    rig_name: str,
    seed: int = 0,
    on_stage: Callable[[str], object] = lambda _: None,
    max_cells: int = MAX_CELL_COUNT,
    rng: np.random.Generator | None = None,
    report_directory: Path | None = None,
    always_report: bool = False,
    mask_pattern: NDArray[Any] | None = None,
) -> dict[str, Any]:
    """Calibrate the rig, write the key to `key_path`, enroll the device, and return key metadata.

    `rng` draws the probes and, for a simulated rig only, the mask. It never draws a key.
    `mask_pattern` replaces the random mask, and is refused for a rig that is not simulated. If the
    calibration fails, the error names the measured cause, and a report is written to
    `report_directory`. With `always_report`, a successful calibration writes one too.
    """
    require_new_path(key_path)
    validate_new_passphrase(passphrase)
    config = load_config(state.path)
    codec = select_min_bit_rate(catalog.load_verified_codec(config.recording.codec))
    model_errors = list[float]()
    with open_rig(rig_name, seed, config) as rig:
        mask = _select_mask(rig, mask_pattern, rng)
        key_source = resolve_source(config.device.state_key, bool(rig.simulated))
        state.prepare_calibration()
        state_key = create_state_key(key_source, state.path)
        signing_key = state.select_signing_key(key_source)
        start_time, sensor_shape = rig.clock.now(), tuple(rig.camera.shape)
        rig.mask.set(mask)
        scheduler = ExposureScheduler(rig)

        def write_diagnosis(outcome: str) -> tuple[Diagnosis, list[Path]]:
            diagnosis = diagnose_rig(
                scheduler.capture_frames, rig.screen.size, next(iter(model_errors), None)
            )
            metadata = {
                "outcome": outcome,
                "rig": rig_name,
                "screen": rig.screen.size,
                "sensor": sensor_shape,
            }
            if report_directory is None:
                return diagnosis, []
            return diagnosis, write_calibration_report(report_directory, diagnosis, metadata)

        try:
            result, baseline = calibrate_rig(
                scheduler.capture_frames,
                rig.screen.size,
                scheduler.overhead_seconds,
                rng or np.random.default_rng(),
                on_stage,
                max_cells,
                model_errors.append,
            )
            mode = create_mode(result.settings, codec)
        except (CalibrationError, InputError) as error:
            raise _add_diagnosis_to_error(error, *write_diagnosis(str(error))) from error
        rig_seconds = rig.clock.now() - start_time
        frame_rate = mode.compute_frame_rate(scheduler.overhead_seconds)
        real_time_factor = frame_rate / codec.info.frames_per_second
        reports = write_diagnosis(f"{real_time_factor:.2f}x real time")[1] if always_report else []

    recipient = RecipientKey.generate()
    new_key = DeviceKey.from_calibration(
        result,
        recipient.to_bytes(),
        signing_key.public_key,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        simulated=bool(rig.simulated),
        state_protection=classify_source(key_source),
        link_bits_per_second=round(frame_rate * mode.packing.frame_bits),
        times_real_time=round(real_time_factor, 2),
        at_kbps=codec.info.kbps,
        rig_seconds=round(rig_seconds, 1),
    )
    try:
        new_key.write_file(key_path, passphrase, compute_fingerprint(recipient.public_key))
        # Enroll with the values that are read back from the key file, to detect a bad write.
        key = DeviceKey.from_file(key_path, passphrase)
        recipient_public_key = RecipientKey.from_bytes(key.recipient).public_key
        enrollment = Enrollment(
            rig_name,
            seed,
            sensor_shape,
            mask,
            recipient_public_key,
            key.settings,
            baseline,
            key.signer,
            state_key=state_key,
        )
        state.save_enrollment(enrollment, signing_key)
    except BaseException:
        # Once enrolled, the device records for this key, so the caller must see a success.
        if not _is_enrolled(state, recipient.public_key, state_key):
            _remove_unenrolled_key(key_path, compute_fingerprint(recipient.public_key))
            raise
    return describe_key(new_key) | ({"reports": list(map(str, reports))} if reports else {})


def _select_mask(rig: Rig, pattern: NDArray[Any] | None, rng: np.random.Generator | None) -> Bytes:
    if pattern is None:
        return generate_mask(rig.mask.shape, rng if rig.simulated else None)
    if not rig.simulated:
        raise InputError(
            "the mask of a real rig is a secret, so calibration must draw it",
            hint="give a mask pattern only to a simulated rig",
        )
    return convert_mask_pattern(pattern, rig.mask.shape)


def _add_diagnosis_to_error(
    error: LmicError, diagnosis: Diagnosis, reports: list[Path]
) -> CalibrationError:
    metric = diagnosis.primary_metric
    if metric.severity > 1:
        message, hint = f"{error}: {metric}", metric.hint
    else:
        message, hint = f"{error}; nearest to its limit, {metric}", error.hint
    if reports:
        hint += f"; {' and '.join(map(str, reports))} have the measurements, and hold no secret"
    return CalibrationError(message, hint=hint)


def _is_enrolled(
    state: StateDirectory, recipient_public_key: bytes, state_key: StateKey | None
) -> bool:
    """Return whether the stored state is complete, and is that of this calibration."""
    with suppress(LmicError):
        if state_key:
            # The salt identifies the calibration even if the key's volume has been removed.
            return state.read_header().key_salt == state_key.salt
        enrollment = state.load_enrollment()
        return enrollment.recipient_public_key == recipient_public_key and (
            state.read_signing_key().public_key == enrollment.signer
        )
    return False


def _remove_unenrolled_key(key_path: Path, own_fingerprint: str) -> None:
    """Delete the key that this calibration wrote, so it cannot be mistaken for the enrolled one."""
    with suppress(LmicError, OSError):
        if read_plaintext_fingerprint(key_path) == own_fingerprint:
            key_path.unlink()
