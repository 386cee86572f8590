"""Reading and writing of audio files and pipes as streams of mono float32 blocks."""

import os
import struct
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import soundfile

from edge.errors import InputError
from edge.storage.files import write_atomically
from models_onnx.arrays import Floats, Ints

if TYPE_CHECKING:
    from edge.audio.reader import AudioReader

STANDARD_STREAM = Path("-")
# The values are libsndfile's container and subtype names.
_OUTPUT_FORMATS = {
    ".wav": ("WAV", "PCM_16"),
    ".flac": ("FLAC", "PCM_16"),
    ".aiff": ("AIFF", "PCM_16"),
    ".mp3": ("MP3", "MPEG_LAYER_III"),
    ".ogg": ("OGG", "VORBIS"),
    ".opus": ("OGG", "OPUS"),
}
# WAV and AIFF store byte counts in 32 bits. 1 MiB is reserved for the header and the tags.
MAX_WAV_SAMPLES = (2**32 - 2**20) // 2
_MAX_FLAC_SAMPLES = 2**36 - 1
# An expected sample count this close to the WAV limit selects RF64, since it is an estimate.
_RF64_THRESHOLD_RATIO = 0.99
# libvorbis copies each write to the stack, so longer writes are split.
_MAX_WRITE_SAMPLES = 1 << 16


def read_audio(
    source: Path,
    sample_rate: int,
    channel: int | None = None,
    default_channel: int = 0,
    track: int | None = None,
) -> "AudioReader":
    """Open `source` as an iterable of mono blocks within -1 to 1. `-` is standard input.

    `channel` counts from 1, and 0 mixes them. If it is None, `default_channel` is taken from audio
    that has such a channel. A source that is missing, unsupported or empty raises `InputError`
    from this call. One that is truncated or has undecodable parts raises `IncompleteError` after
    its last block. `track` selects one audio track, counted from 1; None mixes all that decode.
    """
    # FFmpeg is slow to load, and playback does not need it.
    from edge.audio.reader import AudioReader

    path = None if source == STANDARD_STREAM else source
    return AudioReader(path, sample_rate, channel, default_channel, track)


@contextmanager
def write_audio(
    path: Path,
    sample_rate: int,
    overwrite: bool = False,
    tags: Callable[[], dict[str, str]] = dict,
    expected_samples: int = 0,
    max_wav_samples: int = MAX_WAV_SAMPLES,
) -> Iterator[Callable[[Floats], None]]:
    """Yield `write_samples`. The file appears only on success. `-` is WAV on standard output.

    Only a WAV file takes `tags`, such as `date`. They are requested after the last sample.
    WAV output uses the 64-bit RF64 header if `expected_samples` approaches `max_wav_samples`.
    Audio that exceeds the container's limit raises `InputError`, at once if it is expected to.
    """
    needs_rf64 = expected_samples > _RF64_THRESHOLD_RATIO * max_wav_samples
    if path == STANDARD_STREAM:
        yield _start_piped_wav(sample_rate, expected_samples if needs_rf64 else None)
        return
    if path.suffix.lower() not in _OUTPUT_FORMATS:
        raise InputError(
            f"cannot infer an audio format from the file name {path}",
            hint=f"end the name in one of {', '.join(_OUTPUT_FORMATS)}",
        )
    container, subtype = _OUTPUT_FORMATS[path.suffix.lower()]
    if container == "WAV" and needs_rf64:
        container = "RF64"
    sample_limits = {"WAV": max_wav_samples, "AIFF": max_wav_samples, "FLAC": _MAX_FLAC_SAMPLES}

    def check_length(sample_count: int) -> None:
        limit = sample_limits.get(container)
        if limit is not None and sample_count > limit:
            raise InputError(
                f"cannot write {sample_count:,} samples to {path}: {container} holds at most "
                f"{limit:,} ({limit / sample_rate / 3600:.1f} hours)",
                hint=f"end the name in {'.wav' if container == 'FLAC' else '.flac'}",
            )

    check_length(expected_samples)
    # libsndfile calls back into Python. On the main thread, it would discard Ctrl-C.
    with write_atomically(path, overwrite) as file, ThreadPoolExecutor(1) as worker:
        output = _CheckedOutput(file.fileno())

        def call_in_worker(function: Callable[..., Any], *arguments: object) -> Any:
            """Call `function` on the worker thread, and raise any write error that it caused."""
            try:
                result = worker.submit(function, *arguments).result()
            except soundfile.LibsndfileError as error:
                raise InputError(
                    f"cannot write {path} ({error.error_string})", hint="try another format"
                ) from error
            if output.write_error:
                raise output.write_error
            return result

        sound_future = worker.submit(
            partial(soundfile.SoundFile, format=container), output, "w", sample_rate, 1, subtype
        )

        def write_samples(samples: Floats) -> None:
            check_length(sound_future.result().frames + len(samples))
            for start in range(0, len(samples), _MAX_WRITE_SAMPLES):
                call_in_worker(
                    sound_future.result().write,
                    to_pcm16(samples[start : start + _MAX_WRITE_SAMPLES]),
                )

        try:
            call_in_worker(sound_future.result)
            yield write_samples
            for name, text in tags().items():
                call_in_worker(setattr, sound_future.result(), name, text)
        finally:
            close_future = worker.submit(lambda: sound_future.result().close())
        call_in_worker(close_future.result)


class _CheckedOutput:
    """A file object that stores its first write error, which libsndfile ignores while closing."""

    def __init__(self, file_descriptor: int) -> None:
        self._file_descriptor = file_descriptor
        self.write_error: OSError | None = None

    def write(self, data: bytes) -> int:
        remaining = memoryview(data)
        try:
            while remaining and not self.write_error:
                remaining = remaining[os.write(self._file_descriptor, remaining) :]
        except OSError as error:
            self.write_error = error
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return os.lseek(self._file_descriptor, offset, whence)

    def tell(self) -> int:
        return self.seek(0, os.SEEK_CUR)


def _start_piped_wav(sample_rate: int, rf64_samples: int | None) -> Callable[[Floats], None]:
    """Write a WAV header of unknown length, or an RF64 header (EBU Tech 3306) for that count."""
    if sys.stdout.isatty():
        raise InputError(
            "standard output is a terminal", hint="redirect it to a pipe, or give a file name"
        )
    unknown_size = 0xFFFFFFFF
    # The fields are chunk size, format (PCM), channels, rate, byte rate, block size and bits.
    format_fields = struct.pack("<IHHIIHH", 16, 1, 1, sample_rate, 2 * sample_rate, 2, 16)
    chunks = struct.pack("<4s20s4sI", b"fmt ", format_fields, b"data", unknown_size)
    if rf64_samples is not None:
        data_size, ds64 = 2 * rf64_samples, struct.Struct("<4sIQQQI")
        riff_size = len(b"WAVE") + ds64.size + len(chunks) + data_size
        chunks = ds64.pack(b"ds64", ds64.size - 8, riff_size, data_size, rf64_samples, 0) + chunks
    magic = b"RIFF" if rf64_samples is None else b"RF64"
    _write_stdout(struct.pack("<4sI4s", magic, unknown_size, b"WAVE") + chunks)

    def write_samples(samples: Floats) -> None:
        _write_stdout(to_pcm16(samples).tobytes())

    return write_samples


def _write_stdout(data: bytes) -> None:
    remaining = memoryview(data)
    # Unbuffered standard output may accept only part of a write.
    while remaining:
        remaining = remaining[sys.stdout.buffer.write(remaining) :]
    sys.stdout.buffer.flush()


def to_pcm16(samples: Floats) -> Ints:
    """Convert samples within -1 to 1 to little-endian 16-bit PCM, with rounding and clipping."""
    return np.rint(samples * 32768).clip(-32768, 32767).astype("<i2")
