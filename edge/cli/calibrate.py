"""The `calibrate-psf` command."""

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from edge.bundle.crypto import compute_fingerprint
from edge.cli.common import (
    PATH_TYPE,
    format_table,
    home_option,
    json_option,
    passphrase_option,
    print_result,
    print_stderr,
)
from edge.cli.passphrases import read_passphrase
from edge.cli.progress import create_progress_bar
from edge.device.slow_link import SLOW_LINK_HINT, format_slow_link_warning
from edge.errors import DamagedError, LmicError
from edge.storage.paths import KeyOutputPath

if TYPE_CHECKING:
    from numpy.typing import NDArray

_OTP_CONFIRMATION = "write otp"


@click.command("calibrate-psf")
@click.option(
    "--rig",
    metavar="pi|sim|NAME",
    default="pi",
    show_default=True,
    help="The real devices, the simulated reference rig, or a plug-in rig.",
)
@click.option(
    "--seed", type=click.IntRange(0, 2**32), help="Select a simulated unit.  [default: 0]"
)
@click.option("--field", is_flag=True, help="Simulate a rig with the faults of real parts.")
@click.option(
    "--mask", "mask_path", type=PATH_TYPE, help="An .npy mask pattern for a simulated rig."
)
@click.option(
    "--from-captures",
    "captures",
    type=PATH_TYPE,
    help="Fit a key to an .npz of `shown` and `captured` arrays, or to a lensless .mkv video.",
)
@click.option(
    "--shown", type=PATH_TYPE, help="The shown frames, if they are in a file of their own."
)
@click.option(
    "--out",
    type=click.Path(readable=False),
    default="key.npz",
    show_default=True,
    help="The new key, or a directory/ in which to name it by date and fingerprint.",
)
@click.option(
    "--report",
    "always_report",
    is_flag=True,
    help="Write the rig's measurements beside the key, even if calibration succeeds.",
)
@home_option
@passphrase_option
@json_option
def calibrate_psf(
    rig: str,
    seed: int | None,
    field: bool,
    mask_path: Path | None,
    captures: Path | None,
    shown: Path | None,
    out: str,
    always_report: bool,
    home: Path,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Draw a secret mask, measure the optics, write the encrypted key and enroll the device.

    With real optics, the device state is encrypted as `state_key` in lmic.toml selects.

    With --from-captures, fit a key for `reconstruct` instead, and do not change the device state.
    """
    if mask_path is not None and rig == "pi":
        raise click.UsageError("--mask applies only to a simulated rig, so it needs --rig sim")
    if captures is not None:
        rig_source = click.get_current_context().get_parameter_source("rig")
        if seed is not None or field or always_report or rig_source is not ParameterSource.DEFAULT:
            raise click.UsageError(
                "--from-captures uses no rig, so it takes no --rig, --seed, --field or --report"
            )
        path = KeyOutputPath(out).path
        metadata = _fit_captures(captures, shown, path, passphrase_file)
        text = f"{format_table(metadata)}\nSealed the key in {path}. "
        text += "Use it with `lmic-edge reconstruct`."
        print_result(as_json, metadata | {"out": str(path)}, text)
        return
    if shown is not None:
        raise click.UsageError("--shown needs --from-captures")
    if seed is not None and rig == "pi":
        raise click.UsageError("--seed selects a simulated unit, so it needs --rig sim")
    if field and rig != "sim":
        raise click.UsageError("--field is a simulation, so it needs --rig sim")
    from edge.device.board import write_otp_key
    from edge.device.mask_pattern import read_mask_pattern
    from edge.device.state_key import NO_SOURCE, BoardNotProvisionedError
    from edge.rig.factory import FIELD_RIG_NAME

    key_output, rig_name = KeyOutputPath(out), FIELD_RIG_NAME if field else rig
    mask_pattern = read_mask_pattern(mask_path) if mask_path else None
    passphrase = read_passphrase(passphrase_file, is_new=True)
    old_device = _read_device_fingerprint(home)
    calibrate = partial(
        calibrate_with_progress,
        home,
        key_output.path,
        passphrase,
        rig_name,
        seed or 0,
        always_report,
        mask_pattern,
    )
    try:
        metadata = calibrate()
    except BoardNotProvisionedError:
        # The rig is closed here, so the prompt is visible on a console that shares its screen.
        if not _confirm_otp_write():
            raise
        write_otp_key()
        metadata = calibrate()
    path = key_output.rename_to_fingerprint(metadata["key"])
    if old_device not in (None, metadata["device"]):
        print_stderr(
            "warning: the signing key was replaced, because the old one was missing or damaged, "
            f"or was stored under another state key or none; the device is now {metadata['device']}"
        )
        print_stderr(
            "hint: export device.pub again with `key signer`; keep the old one for old bundles"
        )
    if metadata["state_protection"] == NO_SOURCE and not metadata["simulated"]:
        print_stderr(
            'warning: state_key is "none", so a copy of the SD card can forge recordings; '
            "`verify --psf` will report that"
        )
    if metadata["times_real_time"] < 1:
        print_stderr(f"warning: {format_slow_link_warning(metadata['times_real_time'])}")
        print_stderr(f"hint: {SLOW_LINK_HINT}")
    text = f"{format_link_summary(metadata)}\nSealed the key in {path}. "
    text += "Keep it and its passphrase away from the recorder: nothing plays without both."
    if always_report:
        text += f"\nWrote {' and '.join(metadata['reports'])}."
    print_result(as_json, metadata | {"out": str(path)}, text)


def _confirm_otp_write() -> bool:
    """Ask at a terminal whether to write the board's OTP key. A script can never confirm."""
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return False
    print_stderr(
        "The device state will be encrypted under this board's OTP key, which is still blank."
    )
    print_stderr("Writing that key is IRREVERSIBLE: it can never be changed or erased.")
    print_stderr("Raspberry Pi Connect and other software would use the same key.")
    prompt = f"Type '{_OTP_CONFIRMATION}' to write a random key, or press Enter for other choices"
    answer: str = click.prompt(prompt, default="", show_default=False, err=True)
    return answer.strip() == _OTP_CONFIRMATION


def _read_device_fingerprint(state_directory: Path) -> str | None:
    """Return the signing key's fingerprint, "" if it is damaged, or None for a new device."""
    from edge.device.state import StateDirectory

    try:
        return compute_fingerprint(StateDirectory(state_directory).read_signer()[0])
    except DamagedError:
        return ""
    except LmicError:
        return None


def _fit_captures(
    captures: Path, shown: Path | None, out: Path, passphrase_file: Path | None
) -> dict[str, Any]:
    from calibration.captures.pairs import load_pairs
    from edge.captures.files import find_shown_file, read_frames
    from edge.captures.fit import PROGRESS_STEP_COUNT, fit_capture_key

    pairs = load_pairs(
        read_frames(shown or find_shown_file(captures), "shown", allow_color=False),
        read_frames(captures, "captured", allow_color=True),
    )
    passphrase = read_passphrase(passphrase_file, is_new=True)
    with create_progress_bar("Fitting", PROGRESS_STEP_COUNT, "steps") as bar:
        key = fit_capture_key(pairs, bar.update)
    key.write_file(out, passphrase)
    return key.facts


def calibrate_with_progress(
    state_directory: Path,
    key_path: Path,
    passphrase: str,
    rig_name: str,
    seed: int,
    always_report: bool = False,
    mask_pattern: "NDArray[Any] | None" = None,
) -> dict[str, Any]:
    from calibration.procedure.pipeline import STAGES
    from edge.device.enrollment import calibrate_device
    from edge.device.state import StateDirectory

    with create_progress_bar("Calibrating", len(STAGES), "steps") as bar:

        def show_stage(stage: str) -> None:
            bar.n = STAGES.index(stage)
            bar.set_description_str(f"Calibrating: {stage}")

        return calibrate_device(
            StateDirectory(state_directory),
            key_path,
            passphrase,
            rig_name,
            seed,
            show_stage,
            report_directory=key_path.parent,
            always_report=always_report,
            mask_pattern=mask_pattern,
        )


def format_link_summary(metadata: dict[str, Any]) -> str:
    bit_rate = metadata["link_bits_per_second"]
    return (
        f"The {'simulated ' if metadata['simulated'] else ''}link carries {bit_rate:,} bit/s "
        f"({metadata['times_real_time']:.1f}x real time at {metadata['at_kbps']:g} kbit/s) "
        f"with {metadata['margin_db']:.1f} dB of noise margin."
    )
