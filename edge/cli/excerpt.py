"""The `excerpt` command, and the part of `verify` that checks excerpts."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edge.cli.batch import (
    VERDICT_BY_EXIT_CODE,
    BatchItemResult,
    find_worst_error,
    print_warnings,
    raise_worst_error,
)
from edge.cli.common import (
    PATH_TYPE,
    escape_control_characters,
    force_option,
    json_option,
    make_keyring_option,
    parse_time_option,
    passphrase_option,
    print_result,
)
from edge.cli.key import read_key_signer
from edge.cli.passphrases import PassphraseCache
from edge.errors import LmicError
from edge.keys.keyring import Keyring
from edge.playback.result import format_spans
from edge.playback.time_format import parse_local_time
from edge.storage.files import open_regular_file
from edge.storage.protected_files import BUNDLE_MAGIC

if TYPE_CHECKING:
    from edge.excerpt.result import Excerpt

_SOURCE_STATEMENTS = {
    "microphone": "The device took the audio from its microphone.",
    "file": "The audio did NOT come from the microphone: it was imported from a file.",
    "array": "The audio did NOT come from the microphone: a program supplied it as an array.",
    "unknown": "The source of the audio is unknown.",
}


@click.command()
@click.argument("bundle_path", metavar="BUNDLE", type=PATH_TYPE)
@make_keyring_option(required=True)
@click.option(
    "--start",
    "start_seconds",
    metavar="T",
    required=True,
    callback=parse_time_option,
    help="The start of the span: seconds, or [h:]mm:ss.",
)
@click.option(
    "--end",
    "end_seconds",
    metavar="T",
    required=True,
    callback=parse_time_option,
    help="The end of the span.",
)
@click.option("-o", "--out", type=PATH_TYPE, required=True, help="The .wav file to write.")
@force_option
@passphrase_option
@json_option
def excerpt(
    bundle_path: Path,
    key_paths: tuple[Path, ...],
    start_seconds: float,
    end_seconds: float,
    out: Path,
    force: bool,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Write part of a recording as a WAV file that anyone can verify without a key.

    The codec uses context, so keep the span 0.5 s after, or 0.1 s before, a word that must stay
    secret. With DAC, keep it 0.5 s away on both sides.
    """
    if end_seconds <= start_seconds:
        raise click.UsageError("--end must come after --start")

    from edge.excerpt.create import check_excerpt_paths, create_excerpt

    check_excerpt_paths(bundle_path, out, force)
    keyring = Keyring(key_paths, PassphraseCache(passphrase_file).open_key)
    for _, get_key in keyring.iter_bundle_keys([bundle_path]):
        result, warnings = create_excerpt(
            bundle_path, get_key(), out, start_seconds, end_seconds, force
        )
        print_warnings(warnings)
        summary = (
            f"Wrote {out}: {_format_span(result)} of {bundle_path}. Send it unchanged. Its "
            "recipient verifies it with your device.pub, which `lmic-edge key signer` exports."
        )
        print_result(as_json, result.to_dict(), escape_control_characters(summary))
        result.raise_for_dropouts()


def is_excerpt_path(path: Path) -> bool:
    """Return whether `verify` should treat `path` as an excerpt rather than as bundles."""
    with suppress(LmicError, OSError), open_regular_file(path) as file:
        magic = file.read(len(BUNDLE_MAGIC))
        return magic.startswith(b"RIFF") or (
            path.suffix.lower() == ".wav" and magic != BUNDLE_MAGIC
        )
    return False


def report_excerpts(
    paths: Sequence[Path],
    signer: bytes | None,
    key_paths: tuple[Path, ...],
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Verify and describe each excerpt in `paths`, and raise the error with the highest code.

    If there is no `signer`, the device of the keys in `key_paths` is the required signer.
    """
    from edge.excerpt.verify import verify_excerpt

    if other_paths := [path for path in paths if not is_excerpt_path(path)]:
        raise click.UsageError(f"{other_paths[0]} is not a WAV file; verify excerpts separately")
    if signer is None and key_paths:
        signer = read_key_signer(key_paths, passphrase_file)
    results, rows = [BatchItemResult(path) for path in paths], []
    for result in results:
        with result.capture_error():
            verified = verify_excerpt(result.path, signer)
            result.metadata, result.summary = verified.to_dict(), format_excerpt_report(verified)
            verified.raise_for_dropouts()
        row = {"excerpt": str(result.path), "verdict": _get_verdict(result.error)} | result.metadata
        rows.append(row | ({"error": str(result.error)} if result.error else {}))
    overall = {
        "verdict": _get_verdict(find_worst_error(results)),
        "signer_pinned": signer is not None,
        "excerpts": rows,
    }
    text = "\n\n".join(result.summary for result in results if result.summary)
    print_result(as_json, overall if len(rows) > 1 else rows[0] | overall, text)
    raise_worst_error(results)


def _get_verdict(error: LmicError | None) -> str | None:
    return VERDICT_BY_EXIT_CODE[error.exit_code if error else 0]


def _format_span(excerpt: "Excerpt") -> str:
    return format_spans([(excerpt.start_seconds, excerpt.end_seconds)])


def format_excerpt_report(excerpt: "Excerpt") -> str:
    """State in plain words what `excerpt` proves and what it does not."""
    # The signer chooses `started`, so it is shown only after it has been parsed as a time.
    start_time = parse_local_time(excerpt.started)
    started = start_time.isoformat(" ", "seconds") if start_time else "an unreadable time"
    signer = f"Device {excerpt.device}" if excerpt.signer_pinned else f"Key {excerpt.device}"
    statements = [
        f"{signer} signed this audio as one uncut span, {_format_span(excerpt)} of recording "
        f"{excerpt.id}.",
        f"By the device's clock, the recording started at {started}.",
        _SOURCE_STATEMENTS[excerpt.source],
    ]
    if excerpt.simulated:
        statements.append("The rig was simulated: no real optics were used.")
    if excerpt.gap_spans:
        statements.append(
            f"There is a dropout: no sound was captured for {format_spans(excerpt.gap_spans)}."
        )
    limits = [
        "That the clock was right."
        + ("" if excerpt.clock_synchronised else " It was NOT synchronized."),
        "That the sound was live, and not played into the device.",
        "That the audio passed through the optics, or that nobody misused the signing key.",
        "What was said before or after this span.",
    ]
    if excerpt.rounded_samples:
        limits.append(
            f"The last bit of {excerpt.rounded_samples:,} samples, which differ by one step from "
            "this machine's decoding. Another processor's rounding explains a small number."
        )
    if excerpt.signer_pinned:
        headline = f"{excerpt.verdict}, signed by that device"
        statements_title = "Proved:"
    else:
        headline = f"{excerpt.verdict}, signer not checked (give --signer device.pub)"
        statements_title = "Stated by the signer:"
        limits.insert(0, "Who signed it. Anyone can make such a file with a key of their own.")
    lines = [f"{excerpt.path}: {headline}"]
    for title, sentences in (statements_title, statements), ("Not proved:", limits):
        lines += [title, *(f"  {sentence}" for sentence in sentences)]
    return "\n".join(map(escape_control_characters, lines))
