"""The WAV files of a directory export, and the rules for replacing them when it is resumed.

Each file has a comment tag of HMACs under the bundle's file key. Without that key the tag, and the
name of an anonymized file, are indistinguishable from random text.
"""

import hashlib
import hmac
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from edge.audio.files import to_pcm16, write_audio
from edge.errors import InputError
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.playback.player import AudioStream
from edge.playback.result import Findings
from edge.playback.time_format import parse_local_time
from edge.storage.files import translate_os_errors
from models_onnx.arrays import Floats

# The tag of version 0.2 authenticates the number of samples, but not their values.
_LEGACY_TAG = re.compile(r"(lmic-edge (whole|partial) \d{1,10}) ([0-9a-f]{32})")
_MAC_DIGITS = 32
_NAME_DIGITS = 20
# Processors round the decoder's output differently, by one 16-bit step so far.
_ROUNDING_TOLERANCE = 2
_READ_BLOCK_SAMPLES = 1 << 18
# 2000-01-01 UTC, which FAT and ZIP can store. Real times would reveal the order of the export.
_ANONYMOUS_TIMESTAMP = 946_684_800


class ExistingExport(NamedTuple):
    """The properties of an existing WAV file that its comment tag authenticates."""

    is_complete: bool
    sample_count: int
    has_legacy_tag: bool = False
    # Whether it was made from a copy of the bundle that is identical to the present one.
    has_same_source: bool = False


class WavExport:
    """The WAV file of one bundle, in the original voice or in one anonymized voice."""

    def __init__(
        self, bundle: DecryptedBundle, is_anonymized: bool, voice_seed: bytes | None
    ) -> None:
        self._bundle, self._is_anonymized = bundle, is_anonymized
        self._voice_id = bytes([is_anonymized]) + (voice_seed or b"")

    def derive_anonymous_name(self) -> str:
        """Return a stable file name that only the file key can link to the bundle."""
        return f"{self._compute_mac(b'lmic/3 export name')[:_NAME_DIGITS]}.wav"

    def write_file(
        self, path: Path, overwrite: bool, stream: AudioStream, chunks: Iterable[Floats]
    ) -> Iterator[int]:
        """Write `chunks`, the filtered audio of `stream`, and yield each chunk's sample count.

        The file appears when the iterator ends. An anonymized file gets no date.
        """
        digest, tags = hashlib.sha256(), dict[str, str]()
        start_time, sample_rate = self._bundle.stream_info.started, stream.sample_rate
        if not self._is_anonymized and parse_local_time(start_time):
            tags["date"] = start_time
        expected_samples = stream.estimate_sample_count()
        with write_audio(
            path, sample_rate, overwrite, tags.copy, expected_samples
        ) as write_samples:
            for samples in chunks:
                write_samples(samples)
                digest.update(to_pcm16(samples).tobytes())
                yield len(samples)
            tags["comment"] = self._make_tag(digest.digest(), _is_complete(stream.get_result()))
        if self._is_anonymized:
            with translate_os_errors("set the modification time of", path):
                os.utime(path, (_ANONYMOUS_TIMESTAMP, _ANONYMOUS_TIMESTAMP))

    def read_existing(self, path: Path) -> ExistingExport:
        """Authenticate the file at `path`; raise `InputError` if it is not this export."""
        with self._open_wav(path) as wav_file:
            tag, sample_count = wav_file.comment, wav_file.frames
            if legacy_match := _LEGACY_TAG.fullmatch(tag):
                message = (
                    f"lmic/2 export {legacy_match[1]} {sample_count} ".encode() + self._voice_id
                )
                if legacy_match[3] == self._compute_mac(message):
                    return ExistingExport(
                        legacy_match[2] == "whole", sample_count, has_legacy_tag=True
                    )
            elif len(tag) == 2 * _MAC_DIGITS:
                digest = hashlib.sha256()
                for samples in wav_file.blocks(_READ_BLOCK_SAMPLES, dtype="int16"):
                    digest.update(samples.astype("<i2").tobytes())
                for is_complete in (True, False):
                    expected_tag = self._make_tag(digest.digest(), is_complete)
                    if tag[:_MAC_DIGITS] == expected_tag[:_MAC_DIGITS]:
                        return ExistingExport(
                            is_complete, sample_count, has_same_source=tag == expected_tag
                        )
        raise self._make_mismatch_error(path)

    def can_improve(self, path: Path, existing: ExistingExport) -> bool:
        """Return whether the bundle has all the audio of the file at `path`, and more.

        Raise `InputError` if a file with a legacy tag turns out to have corrupt samples.
        """
        if not existing.has_legacy_tag and (existing.is_complete or existing.has_same_source):
            return False
        stream = AudioStream(self._bundle)
        if self._is_anonymized:
            # Converted samples cannot be compared, so no time within the file may be lost.
            sample_count, findings = sum(map(len, stream)), stream.get_result()
            existing_seconds = existing.sample_count / stream.sample_rate
            if any(start < existing_seconds for start, _ in findings.lost):
                return False
            return _is_complete(findings) or sample_count > existing.sample_count
        with self._open_wav(path) as wav_file:
            difference = _compare_samples(wav_file, stream)
        is_complete = _is_complete(stream.get_result())
        if existing.has_legacy_tag and (
            difference.changes_audio
            or (difference.removes_audio and is_complete)
            or (difference.adds_audio and existing.is_complete)
        ):
            raise self._make_mismatch_error(path)
        if existing.is_complete or difference.removes_audio or difference.changes_audio:
            return False
        return difference.adds_audio or is_complete

    def _make_tag(self, samples_digest: bytes, is_complete: bool) -> str:
        """Return a MAC of the samples, followed by one of the bundle's bytes if audio is lost."""
        message = b"lmic/3 export audio" + bytes([is_complete]) + samples_digest + self._voice_id
        audio_mac, source_digest = self._compute_mac(message), b""
        if not is_complete:
            source_digest = self._bundle.compute_file_digest()
        message = b"lmic/3 export source" + audio_mac.encode() + source_digest
        return audio_mac + self._compute_mac(message)

    def _compute_mac(self, message: bytes) -> str:
        return hmac.digest(self._bundle.file_key, message, "sha256").hex()[:_MAC_DIGITS]

    @contextmanager
    def _open_wav(self, path: Path) -> Iterator[soundfile.SoundFile]:
        """Open `path`; raise `InputError` unless it is a readable file in the export's format."""
        expected_format = self._bundle.stream_info.sample_rate, 1, "PCM_16"
        with suppress(soundfile.LibsndfileError, OSError):
            if path.is_file():
                with path.open("rb") as file, soundfile.SoundFile(file) as wav_file:
                    if (
                        wav_file.samplerate,
                        wav_file.channels,
                        wav_file.subtype,
                    ) == expected_format:
                        yield wav_file
                        return
        raise self._make_mismatch_error(path)

    def _make_mismatch_error(self, path: Path) -> InputError:
        return InputError(
            f"{path} exists, but is not a finished export of {self._bundle.path} in this voice: "
            "it is corrupt, was edited, or holds other audio",
            hint="move it away or export to another directory; --force writes every file again",
        )


class _SampleDifference(NamedTuple):
    """The effect of replacing a file with newly decoded audio, in which lost samples are 0."""

    adds_audio: bool
    removes_audio: bool
    changes_audio: bool


def _compare_samples(wav_file: soundfile.SoundFile, chunks: Iterable[Floats]) -> _SampleDifference:
    """Compare the samples of `wav_file` with `chunks`, within `_ROUNDING_TOLERANCE`."""
    adds_audio = removes_audio = changes_audio = False
    for samples in chunks:
        new_samples = to_pcm16(samples).astype(np.int32)
        old_samples = wav_file.read(len(samples), dtype="int16")
        adds_audio |= len(old_samples) < len(new_samples)
        new_samples = new_samples[: len(old_samples)]
        is_different = np.abs(new_samples - old_samples) > _ROUNDING_TOLERANCE
        adds_audio |= bool((is_different & (old_samples == 0)).any())
        removes_audio |= bool((is_different & (new_samples == 0)).any())
        changes_audio |= bool((is_different & (old_samples != 0) & (new_samples != 0)).any())
    return _SampleDifference(
        adds_audio, removes_audio or wav_file.tell() < wav_file.frames, changes_audio
    )


def _is_complete(findings: Findings) -> bool:
    return findings.has_trailer and not findings.missing_spans
