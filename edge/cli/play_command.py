"""Playback of each bundle of the `play` command to the loudspeaker, a file or a directory."""

import os
from dataclasses import dataclass
from pathlib import Path

from edge.audio.files import STANDARD_STREAM, write_audio
from edge.bundle.reader import BundleReader
from edge.cli.batch import BatchItemResult, OutputPaths, print_warnings
from edge.cli.common import print_stderr
from edge.cli.progress import create_progress_bar, show_playback_position
from edge.errors import IncompleteError, InputError
from edge.keys.keyring import KeyProvider
from edge.playback.anonymize import derive_voice_seed, load_anonymizer
from edge.playback.codec_cache import CodecCache
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.playback.export_wav import ExistingExport, WavExport
from edge.playback.player import AudioFilter, AudioStream
from edge.playback.result import Findings, Span, format_spans
from edge.playback.signers import Signer
from edge.storage.files import require_writable_path, translate_os_errors
from edge.storage.paths import create_private_directory


@dataclass
class PlayCommand:
    """The options of `play`. `span` is in seconds, and no `output_paths` means the loudspeaker."""

    codec_cache: CodecCache
    output_paths: OutputPaths | None
    span: Span
    is_seek: bool
    partial: bool
    anonymize: bool
    voice: str | None
    signer: Signer | None
    force: bool
    home: Path

    def __post_init__(self) -> None:
        self._anonymizer = load_anonymizer(print_stderr) if self.anonymize else None
        self._exported_paths: set[Path] = set()

    def play_bundle(self, result: BatchItemResult, get_key: KeyProvider) -> None:
        """Send one bundle to the loudspeaker, a file or a directory, and fill in `result`."""
        with BundleReader(result.path) as reader:
            # A listener does not wait for a scan. Each record is authenticated before it is played.
            verify_all = not self.is_seek and self.output_paths is not None
            bundle = DecryptedBundle(
                reader, get_key(), self.partial, self.codec_cache, self.signer, verify_all
            )
            seed = None if self.voice is None else derive_voice_seed(get_key(), self.voice)
            audio_filter = self._anonymizer(seed) if self._anonymizer else None
            if self.output_paths is None:
                self._store_result(result, self._play_on_loudspeaker(bundle, audio_filter), None)
            elif self.output_paths.is_directory:
                export = WavExport(bundle, self.anonymize, seed)
                self._export_to_directory(result, bundle, audio_filter, export, self.output_paths)
            else:
                path = self.output_paths.path
                self._store_result(result, self._write_file(bundle, audio_filter, path), path)

    def _play_on_loudspeaker(
        self, bundle: DecryptedBundle, audio_filter: AudioFilter | None
    ) -> Findings:
        from edge.audio.devices import Loudspeaker
        from edge.config import load_config

        stream, start = AudioStream(bundle, *self.span), self.span[0]
        with (
            show_playback_position(
                bundle.path.name, start, start + stream.estimate_duration_seconds()
            ) as advance,
            Loudspeaker(load_config(self.home).audio.loudspeaker, stream.sample_rate) as write,
        ):
            for samples in stream.apply_filter(audio_filter):
                write(samples)
                advance(len(samples) / stream.sample_rate)
            return stream.get_result()

    def _write_file(
        self, bundle: DecryptedBundle, audio_filter: AudioFilter | None, path: Path
    ) -> Findings:
        stream = AudioStream(bundle, *self.span)
        sample_rate, sample_count = stream.sample_rate, stream.estimate_sample_count()
        with (
            create_progress_bar("Written", sample_count / sample_rate, "s") as bar,
            write_audio(path, sample_rate, self.force, expected_samples=sample_count) as write,
        ):
            for samples in stream.apply_filter(audio_filter):
                write(samples)
                bar.update(len(samples) / sample_rate)
            # This raises if there is no audio, so that no file appears.
            return stream.get_result()

    def _export_to_directory(
        self,
        result: BatchItemResult,
        bundle: DecryptedBundle,
        audio_filter: AudioFilter | None,
        export: WavExport,
        output_paths: OutputPaths,
    ) -> None:
        identifying_path = None
        if self.anonymize:
            identifying_path = self._find_identifying_file(bundle, output_paths)
            create_private_directory(output_paths.path)
            path = output_paths.path / export.derive_anonymous_name()
        else:
            path = output_paths.prepare_path(bundle.path)
        # Copies of one bundle share an anonymous name, and --force must not pick the worse one.
        overwrite = self.force and path not in self._exported_paths
        if not overwrite and os.path.lexists(path):
            existing = export.read_existing(path)
            if not export.can_improve(path, existing):
                self._store_skipped_result(result, bundle, path, existing)
                return
            overwrite = True
        stream = AudioStream(bundle)
        chunks = stream.apply_filter(audio_filter)
        with create_progress_bar("Written", stream.estimate_duration_seconds, "s") as bar:
            for sample_count in export.write_file(path, overwrite, stream, chunks):
                bar.update(sample_count / stream.sample_rate)
        self._exported_paths.add(path)
        if identifying_path:
            _remove_export(identifying_path, output_paths.path)
        self._store_result(result, stream.get_result(), path)

    def _find_identifying_file(
        self, bundle: DecryptedBundle, output_paths: OutputPaths
    ) -> Path | None:
        """Return an earlier export under the bundle's own name, which only --force replaces."""
        path = output_paths.get_target_path(bundle.path)
        if not os.path.lexists(path):
            return None
        if not self.force:
            raise InputError(
                f"{path} exists, but is not an anonymous export in this voice: its name "
                f"identifies {bundle.path}",
                hint="export to another directory; --force replaces it with an anonymous file",
            )
        require_writable_path(path, overwrite=True)
        return path

    def _store_result(
        self, result: BatchItemResult, findings: Findings, output_path: Path | None
    ) -> None:
        print_warnings(findings.warnings)
        if findings.unattested:
            spans = f"{format_spans(findings.unattested)} of {result.path}"
            print_stderr(f"warning: not proved to have passed through the mask: {spans}")
        result.metadata = findings.to_dict() | {"anonymized": self.anonymize}
        if self.output_paths and self.output_paths.is_directory:
            result.metadata |= {"out": str(output_path), "skipped": False}
        text = f"{findings.audio_seconds:.1f} s of {'anonymized ' if self.anonymize else ''}audio"
        if output_path != STANDARD_STREAM:
            result.summary = (
                f"Played {text}." if output_path is None else f"Wrote {text} to {output_path}."
            )
            result.summary += f" Origin: {findings.format_origin()}."
        result.error = findings.get_error()
        if result.error and self.partial:
            is_whole = findings.has_trailer and not findings.lost
            played = "all of the audio" if is_whole else "only what is authentic"
            result.error.hint = f"{played} was played; keep the bundle"

    def _store_skipped_result(
        self,
        result: BatchItemResult,
        bundle: DecryptedBundle,
        output_path: Path,
        existing: ExistingExport,
    ) -> None:
        print_warnings(bundle.warnings)
        verdict = bundle.report.verdict
        if verdict != "complete":
            result.error = bundle.report.make_error()
            result.error.hint = (
                f"{output_path} was kept, since replacing it would lose audio or add none; "
                "keep the bundle"
            )
        elif not existing.is_complete:
            verdict = "incomplete"
            result.error = IncompleteError(
                f"{bundle.path} lacks some of its audio, so {output_path} has silence there",
                hint="`lmic-edge verify --psf` names the times",
            )
        result.metadata = {
            "bundle": str(bundle.path),
            "verdict": verdict,
            "source": bundle.header.source,
            "sequence_number": bundle.header.sequence_number or None,
            "audio_seconds": existing.sample_count / bundle.stream_info.sample_rate,
            "anonymized": self.anonymize,
            "out": str(output_path),
            "skipped": True,
            "repaired": bundle.report.is_repaired,
            "signed_by_enrolled_device": bundle.signed_by_enrolled_device,
        }


def _remove_export(path: Path, output_directory: Path) -> None:
    """Delete `path`, and the subdirectories of `output_directory` that this leaves empty."""
    with translate_os_errors("remove", path):
        path.unlink()
        for directory in path.parents:
            if directory == output_directory or any(directory.iterdir()):
                break
            directory.rmdir()
