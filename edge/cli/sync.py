"""The `sync` command, and the hidden command that it runs on the recorder."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edge.cli.common import (
    PATH_TYPE,
    escape_control_characters,
    home_option,
    json_option,
    print_result,
    print_stderr,
)
from edge.cli.progress import create_progress_bar, set_progress
from edge.sync.protocol import SCOPES, SourceFile

if TYPE_CHECKING:
    from edge.sync.transfer import SyncResult


@click.command()
@click.argument("host", metavar="[USER@]HOST")
@click.argument("directory", metavar="DIR", type=PATH_TYPE)
@click.option(
    "--remove-source",
    is_flag=True,
    help="Delete each file from the recorder once its copy is verified and flushed to disk.",
)
@json_option
def sync(host: str, directory: Path, remove_source: bool, as_json: bool) -> None:
    """Copy a recorder's new bundles and keys over SSH, and verify them.

    They go to DIR/recordings and DIR/keys. No file is overwritten, a recording in progress is
    skipped, and an interrupted copy resumes.
    """
    from edge.sync.connection import validate_host
    from edge.sync.destination import Destination
    from edge.sync.transfer import Transfer
    from edge.sync.verification import find_missing_keys

    validate_host(host)
    destination = Destination(directory)
    transfer = Transfer(host, destination, remove_source, _show_progress, _print_warning)
    result = transfer.sync_files()
    bundle_paths = [path for path in result.copied if path.parent == destination.bundle_directory]
    missing_keys = find_missing_keys(bundle_paths, destination.key_directory)
    for fingerprint in missing_keys:
        _print_warning(
            f"new bundles need key {fingerprint}, which is not in {destination.key_directory}; "
            "if it is still on the recorder, move it to ~/keys there"
        )
    report = {
        "copied": list(map(str, result.copied)),
        "removed": result.removed,
        "in_progress": result.in_progress,
        "unchanged": result.unchanged_count,
        "received_bytes": result.received_bytes,
        "missing_keys": missing_keys,
        "errors": [{"error": str(error), "hint": error.hint} for error in result.errors],
    }
    if not result.errors:
        print_result(as_json, report, _format_summary(result))
        return
    *other_errors, worst_error = sorted(result.errors, key=lambda error: error.exit_code)
    report |= {"error": str(worst_error), "hint": worst_error.hint}
    print_result(as_json, report, _format_summary(result))
    for error in other_errors:
        print_stderr(f"error: {error}")
        print_stderr(f"hint: {error.hint}")
    raise worst_error


@contextmanager
def _show_progress(source: SourceFile) -> Iterator[Callable[[int], None]]:
    name = escape_control_characters(source.name)
    with create_progress_bar(name, source.size_bytes / 1e6, "MB") as bar:
        yield lambda byte_count: set_progress(bar, byte_count / 1e6)


def _print_warning(message: str) -> None:
    print_stderr(f"warning: {message}")


def _format_summary(result: "SyncResult") -> str:
    lines = [f"copied {path}" for path in result.copied]
    lines += [f"removed {path} from the recorder" for path in result.removed]
    lines += [f"skipped {path}, which is being recorded" for path in result.in_progress]
    totals = (
        f"{len(result.copied)} copied ({result.received_bytes / 1e6:.1f} MB), "
        f"{result.unchanged_count} already here, {len(result.removed)} removed"
    )
    return "\n".join([*map(escape_control_characters, lines), totals])


@click.command("sync-server", hidden=True)
@click.argument("scope", type=click.Choice(SCOPES))
@home_option
def sync_server(scope: str, home: Path) -> None:
    """Serve bundles and keys to `sync` on the standard streams."""
    from edge.sync.server import serve_files

    serve_files(scope, home, sys.stdin.buffer, sys.stdout.buffer)
