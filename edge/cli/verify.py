"""The `verify` command."""

from pathlib import Path
from typing import Any

import click

from edge.bundle.crypto import read_signer
from edge.cli.batch import (
    VERDICT_BY_EXIT_CODE,
    BatchItemResult,
    BundleBatch,
    bundles_argument,
    count_states,
    describe_failure,
    find_worst_error,
    print_warnings,
    raise_worst_error,
)
from edge.cli.common import (
    PATH_TYPE,
    escape_control_characters,
    json_option,
    make_keyring_option,
    passphrase_option,
    print_result,
)
from edge.cli.excerpt import is_excerpt_path, report_excerpts
from edge.errors import LmicError
from edge.keys.keyring import KeyProvider
from edge.playback.result import Findings, format_spans
from edge.playback.sequence import find_sequence_gaps
from edge.playback.verify import verify_bundle

_UNPROTECTED_STATE_NOTE = (
    "note: this recorder's state is not encrypted, so anyone who has copied its SD card can "
    "forge a bundle that passes this check"
)


@click.command()
@bundles_argument
@click.option(
    "--signer",
    "signer_path",
    type=PATH_TYPE,
    help="The device.pub that must have signed the bundles.",
)
@click.option(
    "--mode",
    type=click.Choice(["exact", "analog"]),
    default="exact",
    help="With analog, also accept analog-mode measurements, which are easier to forge.",
)
@make_keyring_option(required=False)
@passphrase_option
@json_option
def verify(
    paths: tuple[Path, ...],
    signer_path: Path | None,
    mode: str,
    key_paths: tuple[Path, ...],
    passphrase_file: Path | None,
    as_json: bool,
) -> None:
    """Check signatures and, with a key, that the light passed through its mask.

    With several bundles or a directory, the exit code is the highest of theirs. A WAV file from
    `excerpt` is checked against its proof, with no key or passphrase.
    """
    signer = None if signer_path is None else read_signer(signer_path)
    if any(map(is_excerpt_path, paths)):
        report_excerpts(paths, signer, key_paths, passphrase_file, as_json)
        return
    batch = BundleBatch(paths, key_paths, passphrase_file)
    is_pinned = bool(signer_path or key_paths)

    def verify_item(result: BatchItemResult, get_key: KeyProvider) -> None:
        result.metadata = dict.fromkeys(["simulated", "source", "sequence_number", "optics_match"])
        key = None
        if key_paths:
            result.metadata["state_protection"] = None
            key = get_key()
            # Keys from earlier releases lack this entry, and their state was not encrypted.
            result.metadata["state_protection"] = key.facts.get("state_protection", "none")
        findings, result.error = verify_bundle(result.path, signer, key, mode, batch.codec_cache)
        result.metadata |= findings.to_dict()
        if not findings.repaired:
            print_warnings(findings.warnings)
        if result.error is None:
            result.summary = escape_control_characters(_format_summary(findings, is_pinned))
            is_unprotected = result.metadata.get("state_protection") == "none"
            if key and is_unprotected and not key.facts["simulated"]:
                result.summary += f"\n{_UNPROTECTED_STATE_NOTE}"

    batch.process_items("Verifying", verify_item)
    _report_results(as_json, batch, is_pinned)
    raise_worst_error(batch.results)


def _report_results(as_json: bool, batch: BundleBatch, is_pinned: bool) -> None:
    """Print each bundle's result, with the worst verdict and optics match as the overall ones."""
    results = batch.results
    rows = [result.to_dict() | {"verdict": _get_verdict(result.error)} for result in results]
    optics_matches = {row["optics_match"] for row in rows}
    report: dict[str, Any] = {
        "verdict": _get_verdict(find_worst_error(results)),
        "optics_match": next(value for value in (False, None, True) if value in optics_matches),
        "signer_pinned": is_pinned,
        "bundles": rows,
    }
    lines = [result.summary for result in results if result.summary]
    if batch.is_multiple:
        states = (
            describe_failure(result.error) if result.error else "complete" for result in results
        )
        report["totals"], summary = count_states(states)
        gaps = find_sequence_gaps(result.path for result in results)
        report["missing_recordings"] = [gap._asdict() for gap in gaps]
        lines += [f"{summary}.", *(gap.format_message() for gap in gaps)]
    print_result(as_json, report if batch.is_multiple else rows[0] | report, "\n".join(lines))


def _get_verdict(error: LmicError | None) -> str | None:
    return VERDICT_BY_EXIT_CODE[error.exit_code if error else 0]


def _format_summary(findings: Findings, is_pinned: bool) -> str:
    parts = [f"{findings.path}: complete"]
    if findings.simulated:
        parts.append("simulated")
    parts.append(
        "signed by that device" if is_pinned else "signer not checked (give --signer or --psf)"
    )
    parts.append(findings.format_origin())
    if findings.optics_match:
        parts.append(
            f"{findings.mode} mode, optics match (score {findings.optics_score_db:.1f} dB), "
            f"{findings.attested_seconds:.1f} of {findings.audio_seconds:.1f} s attested"
        )
    if findings.unattested:
        parts.append(f"not optically attested: {format_spans(findings.unattested)}")
    return ", ".join(parts)
