"""The `doctor` command."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edge.cli.common import (
    PATH_TYPE,
    escape_control_characters,
    force_option,
    home_option,
    json_option,
    print_result,
    print_stderr,
)
from edge.doctor.results import CheckResult, ResultCollector
from edge.errors import DamagedError, InputError

if TYPE_CHECKING:
    from edge.doctor.aim import AimMeasurement
    from edge.rig.protocols import Rig
    from models_onnx.arrays import Floats

_AIM_INSTRUCTIONS = "Directions are as you face the screen from behind the camera. Ctrl-C ends."


@click.command()
@click.option("--aim", is_flag=True, help="Show the live image, sharpness and aim until Ctrl-C.")
@click.option(
    "--snapshot",
    type=PATH_TYPE,
    is_flag=False,
    flag_value="snapshot.png",
    help="Save what the camera sees as a PNG file, by default snapshot.png.",
)
@force_option
@home_option
@json_option
def doctor(aim: bool, snapshot: Path | None, force: bool, home: Path, as_json: bool) -> None:
    """Check every part of the recorder, and print a fix for each problem."""
    if aim and snapshot:
        raise click.UsageError("--aim and --snapshot cannot be combined")
    if snapshot:
        _save_snapshot(snapshot, force, home, as_json)
    elif not (_run_aim_guide if aim else _run_checks)(home, as_json):
        click.get_current_context().exit(1)


def _run_checks(state_directory: Path, as_json: bool) -> bool:
    """Run and print every check, and return whether none failed."""
    from edge.doctor.runner import run_all_checks

    def print_check(result: CheckResult) -> None:
        click.echo(
            escape_control_characters(f"{result.verdict:8} {result.part:12} {result.detail}"),
            err=as_json,
        )
        if result.fix:
            click.echo(escape_control_characters(f"{'':21} fix: {result.fix}"), err=as_json)

    results = ResultCollector(print_check)
    run_all_checks(state_directory, results)
    failed_parts = [result.part for result in results.results if result.verdict == "failed"]
    report = {"ok": not failed_parts, "checks": [asdict(result) for result in results.results]}
    print_result(
        as_json,
        report,
        f"To fix: {', '.join(failed_parts)}." if failed_parts else "No check failed.",
    )
    return not failed_parts


def _open_rig(state_directory: Path) -> AbstractContextManager["Rig"]:
    from edge.config import load_config
    from edge.device.state import StateDirectory
    from edge.rig.factory import open_rig

    rig_name, seed = "pi", 0
    with suppress(InputError, DamagedError):  # A device is aimed before it is enrolled.
        header = StateDirectory(state_directory).read_header()
        rig_name, seed = header.rig_name, header.seed
    return open_rig(rig_name, seed, load_config(state_directory))


def _save_snapshot(path: Path, force: bool, state_directory: Path, as_json: bool) -> None:
    from edge.doctor.snapshot import capture_snapshot
    from edge.storage.files import require_writable_path, write_atomically

    if path.suffix.lower() != ".png":
        raise click.UsageError("--snapshot writes a PNG file, so end its name with .png")
    require_writable_path(path, force)
    with _open_rig(state_directory) as rig:
        image, peaks = capture_snapshot(rig)
    with write_atomically(path, overwrite=force) as file:
        image.save(file, "PNG")
    text = (
        f"Wrote {path}. With a diffuser or a printed mask it shows your PSF: delete it after use."
    )
    print_result(as_json, {"output": str(path), "peaks": peaks}, text)


def _run_aim_guide(state_directory: Path, as_json: bool) -> bool:
    """Show aiming advice, and return whether the last measurement was within tolerance."""
    from edge.doctor.aim import iter_aim_measurements

    with _open_rig(state_directory) as rig:
        measurements = iter_aim_measurements(rig)
        if not as_json and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            return _show_live_view(measurements)
        if as_json or rig.simulated:
            return _print_measurements(islice(measurements, 1), as_json)
        print_stderr(_AIM_INSTRUCTIONS)
        return _print_measurements(measurements, as_json)


def _print_measurements(measurements: Iterator["AimMeasurement"], as_json: bool) -> bool:
    """Print each measurement until Ctrl-C, and return whether the last was within tolerance."""
    is_aimed = False
    with suppress(KeyboardInterrupt):
        for measurement in measurements:
            is_aimed = measurement.good
            print_result(as_json, measurement.to_dict(), str(measurement))
    return is_aimed


def _show_live_view(measurements: Iterator["AimMeasurement"]) -> bool:
    """Redraw the terminal for each measurement until Ctrl-C, then print the last one."""
    from edge.doctor.live_view import open_alternate_screen, render_frame

    def draw_frame(image: "Floats | None", paragraphs: list[str]) -> None:
        click.echo(render_frame(image, paragraphs, *shutil.get_terminal_size()), nl=False)

    measurement = None
    with suppress(KeyboardInterrupt), open_alternate_screen(sys.stdout.buffer):
        draw_frame(None, ["Measuring...", _AIM_INSTRUCTIONS])
        for measurement in measurements:
            draw_frame(
                measurement.spot_image,
                [measurement.format_readings(), measurement.format_advice(), _AIM_INSTRUCTIONS],
            )
    return _print_measurements(iter([measurement] if measurement else []), as_json=False)
