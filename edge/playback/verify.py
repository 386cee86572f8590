"""Verification of one bundle. Without a key, neither NumPy nor a model is loaded."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from edge.bundle.reader import BundleReader
from edge.errors import IncompleteError, LmicError
from edge.playback.result import MIN_ATTESTED_FRACTION, Findings, format_spans
from edge.playback.signers import check_signatures

if TYPE_CHECKING:
    from edge.keys.device_key import DeviceKey
    from edge.playback.codec_cache import CodecCache


def verify_bundle(
    path: Path,
    signer: bytes | None,
    key: "DeviceKey | None",
    mode: str = "exact",
    codec_cache: "CodecCache | None" = None,
) -> tuple[Findings, LmicError | None]:
    """Verify the signatures and, with `key`, the optics. Return the findings and any error.

    Unlike in playback, too little attested audio is an error. Exposures of a mode that does not
    resist forgery attest audio only if `mode` names that mode.
    """
    with BundleReader(path) as bundle:
        report = bundle.verify_signatures(signer)
        if key is not None and report.verdict != "unknown-signer":
            report = check_signatures(bundle, key)
        if key is None or not report.record_count:
            findings = Findings(path, report, simulated=None)
            if report.record_count:
                findings = replace(
                    findings,
                    simulated=bundle.header.simulated,
                    source=bundle.header.source,
                    sequence_number=bundle.header.sequence_number or None,
                )
            return findings, findings.get_error()
        from edge.playback.accumulator import analyze_bundle
        from edge.playback.decrypted_bundle import DecryptedBundle

        decrypted = DecryptedBundle(bundle, key, partial=True, codec_cache=codec_cache)
        # Playback accepts repaired damage, but verification reports it.
        findings = replace(analyze_bundle(decrypted), report=report)
    error, audio_seconds = findings.get_error(), findings.audio_seconds
    if not (
        decrypted.mode.resists_forgery or findings.mode == mode or findings.optics_match is False
    ):
        whole_span = [(0.0, audio_seconds)] if audio_seconds else []
        findings = replace(findings, optics_match=None, attested_seconds=0.0, unattested=whole_span)
        return findings, error or IncompleteError(
            f"{path} is signed, but in {findings.mode} mode, whose optics can be forged from the "
            "mask's pattern",
            hint=f"if you expected that mode, accept it with `--mode {findings.mode}`",
        )
    if audio_seconds and not (error or findings.optics_match):
        error = IncompleteError(
            f"{path} is signed, but only {findings.attested_seconds:.1f} s of its "
            f"{audio_seconds:.1f} s are proved to have passed through the mask, which is under "
            f"{MIN_ATTESTED_FRACTION:.0%}; not attested: {format_spans(findings.unattested)}",
            hint="it still plays; run `lmic-edge doctor` on the recorder",
        )
    return findings, error
