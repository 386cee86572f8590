"""The `export` command."""

from pathlib import Path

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
)
from edge.cli.progress import create_progress_bar
from edge.keys.keyring import KeyProvider
from edge.playback.signers import parse_signer
from edge.storage.files import require_writable_path


@click.command()
@bundles_argument
@make_keyring_option(required=True)
@click.option(
    "-o", "--out", "output", type=PATH_STRING, required=True, help="An .npz file, or a directory."
)
@click.option(
    "--partial", is_flag=True, help="Export the authentic part of a truncated or damaged bundle."
)
@signer_option
@force_option
@passphrase_option
@json_option
def export(
    paths: tuple[Path, ...],
    key_paths: tuple[Path, ...],
    output: str,
    partial: bool,
    signer_argument: str | None,
    force: bool,
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Write a recording's pictures, measurements, codes, latents and PSF as arrays.

    The file is not encrypted, and its codes are the audio. For an audio file, use `play -o`.
    """
    signer = parse_signer(signer_argument)
    batch = BundleBatch(paths, key_paths, passphrase_file)
    output_paths = OutputPaths(batch, output, ".npz")
    if not output_paths.is_directory:
        if output_paths.path.suffix.lower() != ".npz":
            raise click.UsageError(
                f"-o must end in .npz or /, but is {output!r}; for an audio file, use `play -o`"
            )
        require_writable_path(output_paths.path, force)

    from edge.playback.blocks import read_duration_seconds
    from edge.playback.decrypted_bundle import DecryptedBundle
    from edge.playback.export_npz import export_npz

    def export_bundle(result: BatchItemResult, get_key: KeyProvider) -> None:
        with BundleReader(result.path) as reader:
            bundle = DecryptedBundle(reader, get_key(), partial, batch.codec_cache, signer)
            output_path = output_paths.prepare_path(result.path)
            with create_progress_bar(
                "Exported", lambda: read_duration_seconds(bundle), "s"
            ) as progress_bar:
                findings = export_npz(bundle, get_key(), output_path, force, progress_bar.update)
        print_warnings(findings.warnings)
        result.metadata = findings.to_dict() | {"out": str(output_path)}
        result.error = findings.get_error()
        result.summary = (
            f"Wrote the arrays of {findings.audio_seconds:.1f} s to {output_path}, unencrypted."
        )
        if result.error and (partial or findings.report.verdict == "complete"):
            result.error.hint = "the arrays `lost` and `gaps` mark the missing audio"

    batch.process_items("Exporting", export_bundle)
    report_outputs(as_json, batch.results, output_paths.is_directory)
