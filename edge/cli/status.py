"""The `status` command."""

from pathlib import Path
from typing import Any

import click

from edge.cli.common import format_columns, home_option, json_option, print_result
from edge.playback.time_format import format_duration, parse_local_time


@click.command()
@home_option
@json_option
def status(home: Path, as_json: bool) -> None:
    """Show the service's state, faults, free space and last recording, without stopping it."""
    from edge.service.report import build_status_report

    report = build_status_report(home)
    print_result(as_json, report, _format_report(report))


def _format_report(report: dict[str, Any]) -> str:
    state = report["state"]
    if report["recording"] and state != "recording":
        state += ", and recording"
    free_space = f"{report['free_mb']:,} MB in {report['directory']}"
    if report["free_hours"] is not None:
        free_space = f"{report['free_hours']:,.1f} hours ({free_space})"
    return format_columns(
        [
            ["state", state],
            *(["fault", message] for message in report["faults"] or ["none"]),
            ["free space", free_space],
            ["last recording", _format_recording(report["last_recording"])],
        ]
    )


def _format_recording(recording: dict[str, Any] | None) -> str:
    if recording is None:
        return "none known"
    parts = [Path(recording["bundle"]).name]
    if recording["audio_seconds"] is not None:
        parts.append(f"{format_duration(recording['audio_seconds'])} long")
    if finished := parse_local_time(recording["finished"]):
        parts.append(f"finished {finished:%Y-%m-%d %H:%M}")
    return ", ".join(parts)
