"""The `transcribe` command."""

from contextlib import closing
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edge.bundle.reader import BundleReader
from edge.cli.batch import (
    BatchItemResult,
    BundleBatch,
    OutputPaths,
    bundles_argument,
    print_warnings,
    report_outputs,
    signer_option,
)
from edge.cli.common import (
    PATH_STRING,
    force_option,
    json_option,
    make_keyring_option,
    passphrase_option,
    print_stderr,
)
from edge.cli.progress import create_progress_bar, set_progress
from edge.errors import LmicError
from edge.keys.keyring import KeyProvider
from edge.library.models import DEFAULT_MODEL
from edge.playback.signers import parse_signer
from edge.playback.time_format import format_duration
from edge.storage.files import require_writable_path, write_atomically

if TYPE_CHECKING:
    from edge.library.sidecar import Sidecar
    from edge.library.transcription import Progress

_FORMATS = ("txt", "srt", "vtt")


@click.command()
@bundles_argument
@make_keyring_option(required=True)
@click.option(
    "--model",
    metavar="NAME|DIR",
    help=f"A Whisper model, such as small or openai/whisper-base [default: {DEFAULT_MODEL}].",
)
@click.option("--language", metavar="L", help="A language code, such as fr. Detected by default.")
@click.option(
    "-o",
    "--out",
    type=PATH_STRING,
    help="Also write the text, unencrypted: a .txt, .srt or .vtt file, or a directory.",
)
@click.option(
    "--format",
    "directory_format",
    type=click.Choice(_FORMATS),
    help="The format of the files in an output directory [default: txt].",
)
@click.option("--restart", is_flag=True, help="Discard the stored transcript, and start again.")
@click.option("--partial", is_flag=True, help="Take what is authentic of a cut or damaged bundle.")
@signer_option
@force_option
@passphrase_option
@json_option
def transcribe(
    paths: tuple[Path, ...],
    key_paths: tuple[Path, ...],
    model: str | None,
    language: str | None,
    out: str | None,
    directory_format: str | None,
    restart: bool,
    partial: bool,
    signer_argument: str | None,
    force: bool,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Transcribe recordings on this machine, and store the text encrypted beside each bundle.

    An interrupted run resumes. A complete transcript is kept, unless you give --restart, or
    another --model or --language than it was made with.
    """
    if model is not None and not model.strip():
        raise click.UsageError("--model is empty")
    language = language and language.lower()
    signer = parse_signer(signer_argument)
    batch = BundleBatch(paths, key_paths, passphrase_file)
    outputs = _create_output_paths(batch, out, directory_format, force)

    from edge.library.recognizer import Recognizer, SpeechModelError
    from edge.library.sidecar import Sidecar
    from edge.library.subtitles import FORMATTER_BY_SUFFIX
    from edge.library.transcription import iter_transcription
    from edge.playback.decrypted_bundle import DecryptedBundle

    get_recognizer = cache(lambda name: Recognizer(name, print_stderr))

    def transcribe_bundle(result: BatchItemResult, get_key: KeyProvider) -> None:
        sidecar = Sidecar.from_bundle(result.path, get_key())
        stored = sidecar.read_contents().transcript
        recognizer = get_recognizer(
            model or (stored.model if stored and not restart else DEFAULT_MODEL)
        )
        should_restart = restart or bool(
            stored
            and (
                stored.model != recognizer.model
                or (language and stored.language not in ("", language))
            )
        )
        output_path = outputs and outputs.prepare_path(result.path)
        if output_path:
            require_writable_path(output_path, force)
        needs_work = should_restart or not (stored and stored.is_complete)
        is_stored = not (output_path and needs_work) or _check_sidecar_writable(sidecar)
        with BundleReader(result.path) as reader:
            bundle = DecryptedBundle(reader, get_key(), partial, batch.codec_cache, signer)
            print_warnings(bundle.warnings)
            steps = iter_transcription(
                bundle, sidecar if is_stored else None, recognizer, language, should_restart
            )
            with closing(steps):
                first = last = next(steps)
                if not first.transcript.is_complete:
                    recognizer.load_model(language)
                    with create_progress_bar("Transcribed", first.total_seconds, "s") as bar:
                        # The remaining time is estimated from this run's progress alone.
                        bar.n = bar.last_print_n = bar.initial = first.completed_seconds
                        bar.refresh()
                        for last in steps:
                            set_progress(bar, last.completed_seconds)
        _describe_result(result, first, last, sidecar.path if is_stored else None)
        if output_path:
            text = FORMATTER_BY_SUFFIX[output_path.suffix.lower()](last.transcript)
            with write_atomically(output_path, force) as file:
                file.write(text.encode())
            result.metadata["out"] = str(output_path)
            result.summary += f" Wrote {output_path}, unencrypted."

    for result, get_key in batch.iter_items("Transcribing"):
        with result.capture_error():
            transcribe_bundle(result, get_key)
        if isinstance(result.error, SpeechModelError):
            raise result.error
    report_outputs(as_json, batch.results, batch.is_multiple, "transcribed")


def _create_output_paths(
    batch: BundleBatch, out: str | None, directory_format: str | None, force: bool
) -> OutputPaths | None:
    outputs = None if out is None else OutputPaths(batch, out, f".{directory_format or 'txt'}")
    if directory_format and not (outputs and outputs.is_directory):
        raise click.UsageError("--format needs -o DIRECTORY/; a file's suffix sets its format")
    if outputs and not outputs.is_directory:
        if outputs.path.suffix[1:].lower() not in _FORMATS:
            raise click.UsageError("-o must end in .txt, .srt, .vtt or /")
        require_writable_path(outputs.path, force)
    return outputs


def _check_sidecar_writable(sidecar: "Sidecar") -> bool:
    """Return whether `sidecar` can be written, and print a warning if it cannot."""
    try:
        sidecar.require_writable()
    except LmicError as error:
        print_warnings([f"{error}; the transcript is not stored, so `search` will not find it"])
        return False
    return True


def _describe_result(
    result: BatchItemResult, first: "Progress", last: "Progress", sidecar_path: Path | None
) -> None:
    """Fill in `result` from the `first` and `last` progress of a run."""
    transcript, is_skipped = last.transcript, first.transcript.is_complete
    segment_count = len(transcript.segments)
    result.error = last.playback_error
    result.metadata = {
        "bundle": str(result.path),
        "sidecar": sidecar_path and str(sidecar_path),
        "model": transcript.model,
        "language": transcript.language or None,
        "audio_seconds": last.total_seconds,
        "segment_count": segment_count,
        "skipped": is_skipped,
        "resumed_from_seconds": None if is_skipped else first.completed_seconds,
    }
    speech = (
        f"{segment_count:,} segment{'s' * (segment_count != 1)} in language {transcript.language}"
        if segment_count
        else "no speech"
    )
    action = "already transcribed" if is_skipped else "transcribed"
    if first.completed_seconds and not is_skipped:
        action = f"resumed at {format_duration(first.completed_seconds)}"
    result.summary = f"{result.path}: {action}, {speech}, {format_duration(last.total_seconds)}."
