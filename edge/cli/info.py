"""The `info` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from edge.bundle.reader import BundleReader
from edge.cli.batch import (
    BatchItemResult,
    BundleBatch,
    bundles_argument,
    count_states,
    describe_failure,
    raise_worst_error,
)
from edge.cli.common import (
    format_columns,
    format_table,
    json_option,
    make_keyring_option,
    passphrase_option,
    print_result,
)
from edge.errors import WrongKeyError
from edge.keys.keyring import KeyProvider
from edge.playback.metadata import read_encrypted_metadata, read_header_metadata
from edge.playback.sequence import find_sequence_gaps
from edge.playback.time_format import format_duration, parse_local_time

_COLUMN_HEADINGS = ["started", "length", "size", "key", "number", "source", "state", "bundle"]
# These entries are None for a bundle that is too long to count its records quickly.
_RECORD_COUNT_NAMES = ("exposures", "rescue_records", "gaps")
_TIMESTAMP_LENGTH = len("YYYY-MM-DDThh:mm:ss")


@click.command()
@bundles_argument
@make_keyring_option(required=False)
@passphrase_option
@json_option
def info(
    paths: tuple[Path, ...],
    key_paths: tuple[Path, ...],
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Describe a bundle, or list several or a directory. Length, date and codec need the key."""
    batch = BundleBatch(paths, key_paths, passphrase_file)

    def read_metadata(result: BatchItemResult, get_key: KeyProvider) -> None:
        with BundleReader(result.path) as bundle:
            metadata = read_header_metadata(bundle)
            if batch.is_multiple:
                # A listing still shows the header if the key is missing.
                result.metadata = metadata
            if key_paths:
                metadata = metadata | read_encrypted_metadata(
                    bundle, get_key(), count_records=not batch.is_multiple
                )
            result.metadata = metadata
            bundle.verify_signatures(None).raise_for_verdict()

    batch.process_items("Reading", read_metadata, is_concurrent=False)
    results = batch.results
    if batch.is_multiple:
        _print_listing(as_json, results, bool(key_paths))
    elif metadata := results[0].metadata:
        display_values = (
            {"started": _format_start_time(metadata, with_zone=True)}
            if "started" in metadata
            else {}
        )
        display_values["sequence_number"] = str(metadata["sequence_number"] or "none")
        for name in _RECORD_COUNT_NAMES:
            if name in metadata and metadata[name] is None:
                display_values[name] = "not counted"
        print_result(as_json, metadata, format_table(metadata | display_values))
    raise_worst_error(results)


def _print_listing(as_json: bool, results: Sequence[BatchItemResult], has_keys: bool) -> None:
    """Print one row for each bundle, then the totals and any missing sequence numbers."""
    default_row = dict.fromkeys(
        ["bundle", "verdict", "key", "started", "audio_seconds", "source", "sequence_number"]
    )
    rows: list[dict[str, Any]] = [default_row | result.to_dict() for result in results]
    states = [_describe_state(result) for result in results]
    state_counts, summary = count_states(states)
    durations = [row["audio_seconds"] for row in rows if row["audio_seconds"] is not None]
    size_bytes = sum(row.get("bytes", 0) for row in rows)
    summary += f". {_format_size(size_bytes)}"
    if durations:
        qualifier = "" if len(durations) == len(rows) else f" in the {len(durations):,} that opened"
        summary += f", and {format_duration(sum(durations))} of audio{qualifier}"
    sorted_rows = sorted(zip(rows, states, strict=True), key=lambda pair: _get_sort_key(pair[0]))
    table = [_COLUMN_HEADINGS, *(_format_row(row, state) for row, state in sorted_rows)]
    text = f"{format_columns(table, right_aligned_columns=(1, 2))}\n{summary}."
    gaps = find_sequence_gaps(result.path for result in results)
    text += "".join(f"\n{gap.format_message()}" for gap in gaps)
    if not has_keys:
        text += "\nStart times and lengths are encrypted: --psf KEYS shows them."
    elif any(row.get("clock_synchronised") is False for row in rows):
        text += "\n? The recorder's clock was not synchronized, so that time may be wrong."
    report = {
        "bundles": rows,
        "totals": state_counts,
        "audio_seconds": sum(durations) if durations else None,
        "bytes": size_bytes,
        "missing_recordings": [gap._asdict() for gap in gaps],
    }
    print_result(as_json, report, text)


def _format_row(row: dict[str, Any], state: str) -> list[str]:
    """Return the cells under `_COLUMN_HEADINGS`, with "-" for each unknown value."""
    return [
        _format_start_time(row) if row["started"] else "-",
        "-" if row["audio_seconds"] is None else format_duration(row["audio_seconds"]),
        _format_size(row["bytes"]) if "bytes" in row else "-",
        row["key"] or "-",
        str(row["sequence_number"] or "-"),
        row["source"] or "-",
        state,
        row["bundle"],
    ]


def _describe_state(result: BatchItemResult) -> str:
    verdict, error = result.metadata.get("verdict", "complete"), result.error
    if error is None:
        return str(verdict)
    state = describe_failure(error)
    if isinstance(error, WrongKeyError) and verdict != "complete":
        return f"{verdict} and {state}"
    return "unreadable" if state == "failed" else state


def _get_sort_key(row: dict[str, Any]) -> float:
    """Return the start time as a POSIX timestamp, or infinity if it is unknown."""
    start_time = parse_local_time(row["started"] or "")
    return start_time.timestamp() if start_time else float("inf")


def _format_start_time(metadata: dict[str, Any], with_zone: bool = False) -> str:
    """Format the local start time. Without `with_zone`, "?" marks an unsynchronized clock."""
    start_time = parse_local_time(metadata["started"])
    time_format = "%Y-%m-%d %H:%M:%S %Z" if with_zone else "%Y-%m-%d %H:%M:%S"
    text = (
        start_time.strftime(time_format) if start_time else metadata["started"][:_TIMESTAMP_LENGTH]
    )
    return text if metadata["clock_synchronised"] or with_zone else f"{text}?"


def _format_size(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.1f} MB" if size_bytes >= 10**6 else f"{size_bytes / 1e3:.0f} kB"
