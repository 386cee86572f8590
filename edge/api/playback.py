"""The public functions that read a bundle."""

import math
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from edge.api.arguments import StrPath, check_argument_types
from edge.audio.files import write_audio
from edge.bundle.crypto import read_signer
from edge.bundle.reader import BundleReader
from edge.errors import InputError
from edge.keys.device_key import DeviceKey
from edge.keys.key import Key
from edge.link.modes import get_mode_class
from edge.playback.anonymize import derive_voice_seed, load_anonymizer
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.playback.metadata import read_encrypted_metadata, read_header_metadata
from edge.playback.player import AudioFilter, AudioStream
from edge.playback.result import Findings
from edge.playback.signers import parse_signer
from edge.playback.verify import verify_bundle
from models_onnx.arrays import Floats

_StreamContext = AbstractContextManager[tuple[AudioStream, AudioFilter | None]]


@check_argument_types
def open_key(path: StrPath, passphrase: str) -> Key:
    """Decrypt and return the key file or grant at `path`."""
    key = Key.from_file(Path(path), passphrase)
    return DeviceKey.from_key(key) if DeviceKey.is_type_of(key) else key


@check_argument_types
def describe(bundle: StrPath, key: Key | None = None) -> dict[str, Any]:
    """Return the metadata that `info --json` prints. `key` adds the encrypted fields.

    A truncated or damaged bundle raises no error: the `verdict` entry reports it.
    """
    with BundleReader(Path(bundle)) as reader:
        encrypted_metadata = {}
        if key is not None:
            encrypted_metadata = read_encrypted_metadata(
                reader, DeviceKey.from_key(key), count_records=True
            )
        return read_header_metadata(reader) | encrypted_metadata


@check_argument_types
def verify(
    bundle: StrPath, key: Key | None = None, *, signer: StrPath | None = None, mode: str = "exact"
) -> Findings:
    """Verify `bundle`, and raise `LmicError` unless it is complete.

    With `key`, the measurements must also match that key's mask. `signer` is the path of the
    device.pub that must have signed it. `mode="analog"` also accepts analog-mode measurements.
    """
    get_mode_class(mode)  # This rejects an unknown mode.
    signer_key = None if signer is None else read_signer(Path(signer))
    device_key = None if key is None else DeviceKey.from_key(key)
    findings, error = verify_bundle(Path(bundle), signer_key, device_key, mode)
    if error:
        raise error
    return findings


@check_argument_types
def play(
    bundle: StrPath,
    key: Key,
    out: StrPath,
    *,
    start: float = 0,
    end: float | None = None,
    partial: bool = False,
    overwrite: bool = False,
    anonymize: bool = False,
    voice: str | None = None,
    signer: StrPath | None = None,
) -> Findings:
    """Write the audio from `start` to `end` seconds to the file `out`.

    `partial` accepts a truncated or damaged bundle. Without it, a muted span raises `LmicError`
    after the file is written. `anonymize` converts the voice, and `voice` names a repeatable one.
    `signer`, a fingerprint or the path of a device.pub, replaces the key's enrolled device as the
    required signer.
    """
    stream_context = _open_stream(bundle, key, start, end, partial, anonymize, voice, signer)
    with stream_context as (audio_stream, audio_filter):
        sample_rate, sample_count = audio_stream.sample_rate, audio_stream.estimate_sample_count()
        with write_audio(
            Path(out), sample_rate, overwrite, expected_samples=sample_count
        ) as write_samples:
            for samples in audio_stream.apply_filter(audio_filter):
                write_samples(samples)
            findings = audio_stream.get_result()
    _check_result(findings, partial)
    return findings


class Audio(Iterator[Floats]):
    """An iterator of mono float32 blocks. `findings` is None until it is exhausted."""

    sample_rate: int
    findings: Findings | None = None

    def __init__(self, stream_context: _StreamContext, partial: bool) -> None:
        self._blocks = self._iter_blocks(stream_context, partial)
        # The first item is a placeholder, so that an unplayable bundle raises here.
        next(self._blocks)

    def __next__(self) -> Floats:
        return next(self._blocks)

    def _iter_blocks(self, stream_context: _StreamContext, partial: bool) -> Iterator[Floats]:
        with stream_context as (audio_stream, audio_filter):
            self.sample_rate = audio_stream.sample_rate
            yield np.empty(0)
            yield from audio_stream.apply_filter(audio_filter)
            self.findings = findings = audio_stream.get_result()
        _check_result(findings, partial)


@check_argument_types
def stream(
    bundle: StrPath,
    key: Key,
    *,
    start: float = 0,
    end: float | None = None,
    partial: bool = False,
    anonymize: bool = False,
    voice: str | None = None,
    signer: StrPath | None = None,
) -> Audio:
    """Return an iterator of audio blocks. The parameters are those of `play`.

    Without `partial`, a muted span raises `LmicError` after the last block.
    """
    return Audio(_open_stream(bundle, key, start, end, partial, anonymize, voice, signer), partial)


@contextmanager
def _open_stream(
    bundle: StrPath,
    key: Key,
    start: float,
    end: float | None,
    partial: bool,
    anonymize: bool,
    voice: str | None,
    signer: StrPath | None,
) -> Iterator[tuple[AudioStream, AudioFilter | None]]:
    """Open `bundle`, and yield its audio stream and the anonymizing filter, if any."""
    if voice is not None and not anonymize:
        raise InputError(
            f"voice={voice!r} was given without `anonymize`", hint="pass anonymize=True"
        )
    key = DeviceKey.from_key(key)
    seed = None if voice is None else derive_voice_seed(key, voice)
    with BundleReader(Path(bundle)) as reader:
        span = float(start), math.inf if end is None else float(end)
        decrypted = DecryptedBundle(
            reader, key, partial, signer=parse_signer(signer), verify_all=span == (0, math.inf)
        )
        audio_stream = AudioStream(decrypted, *span)
        yield audio_stream, load_anonymizer()(seed) if anonymize else None


def _check_result(findings: Findings, partial: bool) -> None:
    """Issue the warnings of `findings`, and raise its error unless `partial` is set."""
    for message in findings.warnings:
        warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),))
    if not partial and (error := findings.get_error()):
        raise error
