"""The `search` command."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from edge.bundle.reader import BundleReader
from edge.cli.batch import BatchItemResult, bundles_argument, print_warnings, raise_worst_error
from edge.cli.common import (
    escape_control_characters,
    json_option,
    make_keyring_option,
    passphrase_option,
    print_result,
)
from edge.cli.passphrases import PassphraseCache
from edge.keys.keyring import Keyring
from edge.playback.time_format import format_duration
from edge.storage.paths import find_bundles, is_directory
from edge.storage.protected_files import SIDECAR_SUFFIX

if TYPE_CHECKING:
    from edge.library.sidecar import Sidecar


@click.command()
@click.argument("query_text", metavar="QUERY")
@bundles_argument
@make_keyring_option(required=True)
@passphrase_option
@json_option
def search(
    query_text: str,
    paths: tuple[Path, ...],
    key_paths: tuple[Path, ...],
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Find a phrase in the transcripts, titles and notes of recordings.

    Case, accents and punctuation are ignored. Run `transcribe` first.
    """
    from edge.library.search import SearchQuery

    query = SearchQuery(query_text)
    results = [BatchItemResult(path) for path in find_bundles(paths)]
    keyring = Keyring(key_paths, PassphraseCache(passphrase_file).open_key)
    matches_by_path, untranscribed_paths, bundle_by_missing_name = {}, [], {}
    for result, sidecar in _iter_sidecars(results, keyring):
        with result.capture_error():
            contents = sidecar.read_contents()
            matches_by_path[result.path] = query.find_matches(contents)
            if not (contents.transcript and contents.transcript.is_complete):
                untranscribed_paths.append(result.path)
                if not sidecar.exists():
                    bundle_by_missing_name[sidecar.path.name] = result.path

    rows = [
        {"bundle": str(result.path)} | match._asdict()
        for result in results
        for match in matches_by_path.get(result.path, ())
    ]
    report = {
        "matches": rows,
        "searched_count": len(matches_by_path),
        "untranscribed": list(map(str, untranscribed_paths)),
        "errors": [result.to_dict() for result in results if result.error],
    }
    print_result(as_json, report, "" if as_json else _format_matches(rows, len(matches_by_path)))
    if untranscribed_paths:
        print_warnings(_describe_detached_sidecars(paths, bundle_by_missing_name))
        print_warnings(
            [
                f"no complete transcript for {len(untranscribed_paths):,} of {len(results):,} "
                f"recordings, such as {untranscribed_paths[0]}; run `lmic-edge transcribe`"
            ]
        )
    raise_worst_error(results)


def _iter_sidecars(
    results: Sequence[BatchItemResult], keyring: Keyring
) -> Iterator[tuple[BatchItemResult, "Sidecar"]]:
    """Yield each result whose owner's key opens, with its sidecar. Store an error in the others.

    Verifying a header takes as long as searching a sidecar, so the keyring is given only the first
    bundle of each recipient.
    """
    from edge.library.sidecar import Sidecar, require_owner_key

    bundles_by_recipient: dict[bytes, list[tuple[BatchItemResult, bytes]]] = {}
    for result in results:
        with result.capture_error(), BundleReader(result.path) as reader:
            bundles = bundles_by_recipient.setdefault(reader.header.recipient_hash, [])
            bundles.append((result, reader.header.bundle_id))
    groups = {bundles[0][0].path: bundles for bundles in bundles_by_recipient.values()}
    for first_path, get_key in keyring.iter_bundle_keys(groups):
        key_result = BatchItemResult(first_path)
        with key_result.capture_error():
            require_owner_key(get_key())
        for result, bundle_id in groups[first_path]:
            result.error = key_result.error
            if not result.error:
                yield result, Sidecar(result.path, bundle_id, get_key().recipient)


def _describe_detached_sidecars(
    paths: Sequence[Path], bundle_by_missing_name: dict[str, Path]
) -> Iterator[str]:
    """Yield a warning for each missing sidecar that is elsewhere under a directory in `paths`."""
    for directory in filter(is_directory, paths if bundle_by_missing_name else ()):
        for path in directory.rglob(f"*{SIDECAR_SUFFIX}"):
            if bundle_path := bundle_by_missing_name.get(path.name):
                yield f"{path} belongs to {bundle_path}; move it into that bundle's directory"


def _format_matches(rows: Sequence[dict[str, Any]], searched_count: int) -> str:
    lines = []
    for row in rows:
        seconds = row["start_seconds"]
        # Rounding down lets `play --start` begin before the phrase.
        location = row["field"] if seconds is None else format_duration(int(seconds))
        lines.append(escape_control_characters(f"{row['bundle']}  {location}  {row['text']}"))
    summary = (
        f"{len(rows):,} match{'es' * (len(rows) != 1)} in {searched_count:,} searched "
        f"recording{'s' * (searched_count != 1)}."
    )
    return "\n".join([*lines, summary])
