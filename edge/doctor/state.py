"""Checks of the device state: the enrollment, its encryption and the recording counter."""

import os

from edge.bundle.crypto import compute_fingerprint
from edge.device.state import StateDirectory
from edge.device.state_format import EnrollmentHeader
from edge.device.state_key import BOARD_SOURCE, StateKeyError
from edge.doctor.results import CheckResult, CheckWarning, ResultCollector


def check_enrollment(
    results: ResultCollector, state: StateDirectory
) -> tuple[EnrollmentHeader | None, bool]:
    """Check the enrollment and the signing key. Return the header, and whether both loaded."""
    header, can_record = None, False
    with results.capture_failure("enrolment"):
        header = state.read_header()
        try:
            enrollment = state.load_enrollment()
        except StateKeyError:
            # `check_state_key` reports the cause.
            results.skip_check("enrolment", "the state key")
            return header, False
        device = compute_fingerprint(state.load_checked_signing_key(enrollment).public_key)
        can_record = True
        is_pi = header.rig_name == "pi"
        rig = "this Pi's rig" if is_pi else f"{header.rig_name}, unit {header.seed}"
        if enrollment.signer is None or enrollment.is_signer_assumed:
            is_pinned = state.read_header().signer is not None
            raise CheckWarning(
                f"{rig}; signing.key is unverified, because an older release calibrated it: "
                + ("it was pinned at first use" if is_pinned else f"{state.path} is not writable"),
                hint=f"calibrate again unless `lmic-edge key info KEY` shows device {device}",
            )
        results.add_result(CheckResult("enrolment", "ok", rig))
    return header, can_record


def check_state_key(state: StateDirectory, header: EnrollmentHeader, is_simulated: bool) -> str:
    if not header.is_encrypted:
        if is_simulated:
            return "none, which is the default for simulated optics"
        raise CheckWarning(
            "the device state is not encrypted, so a copy of the SD card can forge recordings",
            hint="run `lmic-edge calibrate-psf` with state_key under [device] in lmic.toml unset, "
            '"board" or a key file; that replaces the signing key, so export device.pub again',
        )
    state.load_enrollment()
    if leftovers := state.find_plaintext_files():
        raise CheckWarning(
            f"{leftovers[0]} is left from unencrypted state",
            hint="delete it, or calibrate again; no recording needs it",
        )
    return "this board's OTP key" if header.key_source == BOARD_SOURCE else header.key_source


def check_sequence_counter(state: StateDirectory) -> str:
    last_number = state.sequence_counter.read_last_number()
    if not os.access(state.path, os.W_OK):
        raise CheckWarning(
            f"{state.path} is not writable, so new recordings are not numbered",
            hint="check its permissions, and that the card is not mounted read-only",
        )
    return f"the next recording is number {last_number + 1}"
