"""The `play` command."""

import importlib
import math
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edge.cli.batch import BundleBatch, OutputPaths, bundles_argument, report_outputs, signer_option
from edge.cli.common import (
    PATH_STRING,
    force_option,
    home_option,
    json_option,
    make_keyring_option,
    parse_time_option,
    passphrase_option,
)
from edge.playback.codec_cache import CodecCache
from edge.playback.signers import parse_signer
from edge.storage.files import require_writable_path

if TYPE_CHECKING:
    from edge.cli.play_command import PlayCommand


@click.command()
@bundles_argument
@make_keyring_option(required=True)
@click.option(
    "-o",
    "--out",
    "output",
    type=PATH_STRING,
    help="Write to this audio file or directory, or to - (standard output), and do not play.",
)
@click.option(
    "--start", metavar="T", callback=parse_time_option, help="Start time: seconds, or [h:]mm:ss."
)
@click.option(
    "--end", metavar="T", callback=parse_time_option, help="End time, in the same format."
)
@click.option(
    "--partial", is_flag=True, help="Play the authentic part of a truncated or damaged bundle."
)
@click.option("--anonymize", is_flag=True, help="Convert the speech to a new, synthetic voice.")
@click.option(
    "--voice", metavar="NAME", help="With --anonymize, use the same voice for the same NAME."
)
@signer_option
@force_option
@home_option
@passphrase_option
@json_option
def play(
    paths: tuple[Path, ...],
    key_paths: tuple[Path, ...],
    output: str | None,
    start: float | None,
    end: float | None,
    partial: bool,
    anonymize: bool,
    voice: str | None,
    signer_argument: str | None,
    force: bool,
    home: Path,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Verify a bundle, then play it or write its audio.

    With several bundles or a directory, -o is a directory that gets NAME.wav for each NAME.lmic.
    A repeated run writes only the missing audio. With --anonymize, file names are pseudorandom.
    """
    if output == "-" and as_json:
        raise click.UsageError("--json and `-o -` cannot share standard output")
    if voice is not None and not anonymize:
        raise click.UsageError("--voice needs --anonymize")
    span = start or 0, math.inf if end is None else end
    if span[1] <= span[0]:
        raise click.UsageError(f"--end must come after --start: {span[1]:g} s <= {span[0]:g} s")
    signer = parse_signer(signer_argument)
    batch = BundleBatch(paths, key_paths, passphrase_file)
    output_paths = None if output is None else OutputPaths(batch, output, ".wav")
    as_rows = output_paths.is_directory if output_paths else batch.is_multiple
    is_seek = (start, end) != (None, None)
    if as_rows and is_seek:
        raise click.UsageError("--start and --end take one bundle, and no directory")
    if output_paths and not as_rows and output != "-":
        require_writable_path(output_paths.path, force)

    with ThreadPoolExecutor(1) as executor:
        # This overlaps with the decryption of the key, which releases the interpreter lock.
        preloading = executor.submit(_preload_playback, batch.codec_cache)

        @cache
        def get_command() -> "PlayCommand":
            wait([preloading])
            from edge.cli.play_command import PlayCommand

            return PlayCommand(
                batch.codec_cache,
                output_paths,
                span,
                is_seek,
                partial,
                anonymize,
                voice,
                signer,
                force,
                home,
            )

        if anonymize:
            get_command()  # A missing model is reported before the passphrase is requested.
        batch.process_items(
            "Writing" if output_paths else "Playing",
            lambda result, get_key: get_command().play_bundle(result, get_key),
            # The order in which anonymized files are created must not reveal their bundles.
            shuffle=anonymize and output_paths is not None,
            is_concurrent=not anonymize and output_paths is not None,
        )
    report_outputs(as_json, batch.results, as_rows, "written" if output_paths else "played")


def _preload_playback(codec_cache: CodecCache) -> None:
    """Import the player and load the usual decoder. Any error recurs where they are needed."""
    from models_onnx.codecs.catalog import LITE_2

    importlib.import_module("edge.cli.play_command")
    codec_cache.get_codec(LITE_2).create_decoder()
