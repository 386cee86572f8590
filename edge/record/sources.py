"""The audio sources of a recording: the microphone, a pipe, a file or an array."""

import io
import math
import os
import select
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from numpy.typing import NDArray

from edge.audio.devices import Microphone
from edge.audio.files import STANDARD_STREAM
from edge.audio.timeline import AudioBlock
from edge.bundle import framing
from edge.bundle.records import MAX_RECORDING_SECONDS
from edge.errors import InputError
from edge.record.signals import StopRequest
from edge.storage.files import translate_os_errors
from models_onnx.arrays import Floats

if TYPE_CHECKING:
    from edge.audio.reader import AudioReader

_POLL_SECONDS = 0.1
# A writer that received the same stop signal has this long to flush its buffers into the pipe.
_PIPE_DRAIN_SECONDS = 1.0
# Linux's default for /proc/sys/fs/pipe-max-size, so that one read empties a pipe.
_MAX_PIPE_BYTES = 1 << 20


class SourceKind(Enum):
    """Where audio comes from, which decides how it is stopped, limited and signed."""

    MICROPHONE = "microphone"
    PIPE = "pipe"
    FILE = "file"
    ARRAY = "array"

    @property
    def is_live(self) -> bool:
        """Whether the audio cannot be read a second time."""
        return self in (SourceKind.MICROPHONE, SourceKind.PIPE)

    @property
    def signed_name(self) -> framing.AudioSource:
        """The source that a bundle's header states. A pipe is signed as a file."""
        return "file" if self is SourceKind.PIPE else self.value


@dataclass(frozen=True)
class AudioSource:
    """Mono blocks at the codec's sample rate. `reader` decodes them; the microphone has none."""

    kind: SourceKind
    blocks: Iterable[Floats | AudioBlock]
    reader: "AudioReader | None" = None


@contextmanager
def open_microphone_source(
    name: str, sample_rate: int, channel: int, stop: StopRequest
) -> Iterator[AudioSource]:
    """Open a microphone whose audio ends with the last sample before `stop.input_end_time`."""

    def read_blocks(microphone: Microphone) -> Iterator[AudioBlock]:
        while True:
            if (block := microphone.read(_POLL_SECONDS)) is not None:
                end_time = stop.input_end_time
                yield block.slice_until(end_time)
                if block.end_time >= end_time:
                    return

    with Microphone(name, sample_rate, channel=channel) as microphone:
        stop.is_recording = True
        yield AudioSource(SourceKind.MICROPHONE, read_blocks(microphone))


@contextmanager
def open_file_source(
    path: Path,
    sample_rate: int,
    stop: StopRequest,
    *,
    channel: int | None = None,
    default_channel: int = 0,
    track: int | None = None,
    max_seconds: float = MAX_RECORDING_SECONDS,
) -> Iterator[AudioSource]:
    """Open an audio file or a pipe; `-` is standard input.

    Refuse a file that states a duration over `max_seconds`. A pipe may have any duration.
    """
    # FFmpeg is slow to import, and the microphone does not need it.
    from edge.audio.reader import AudioReader

    file_path = None if path == STANDARD_STREAM else path
    with ExitStack() as stack:
        pipe = None
        if _is_pipe(file_path):
            with translate_os_errors("read", path):
                raw_file = io.FileIO(file_path or sys.stdin.fileno(), closefd=bool(file_path))
            pipe = cast("BinaryIO", _StoppablePipe(stack.enter_context(raw_file), stop))
            # The reader consumes several seconds of the pipe before it returns its first block.
            stop.is_recording = True
        reader = AudioReader(
            file_path,
            sample_rate,
            channel,
            default_channel,
            track=track,
            stream=pipe,
            max_seconds=math.inf if pipe else max_seconds,
        )
        if not pipe:
            _require_duration(reader.name, reader.duration_seconds or 0, max_seconds)
        yield AudioSource(
            SourceKind.PIPE if pipe else SourceKind.FILE, reader.iter_available_blocks(), reader
        )


def open_array_source(
    samples: NDArray[Any],
    array_sample_rate: int,
    sample_rate: int,
    *,
    channel: int | None = None,
    default_channel: int = 0,
    max_seconds: float = MAX_RECORDING_SECONDS,
) -> AudioSource:
    """Read `samples`, shaped (frames,) or (frames, channels), unless they exceed `max_seconds`."""
    from edge.audio.array_reader import ArrayReader
    from edge.audio.reader import SAMPLE_RATES

    # `ArrayReader` reports an invalid shape or rate itself, but first reads all the samples.
    if samples.ndim and array_sample_rate in SAMPLE_RATES:
        _require_duration("the array", len(samples) / array_sample_rate, max_seconds)
    reader = ArrayReader(samples, array_sample_rate, sample_rate, channel, default_channel)
    return AudioSource(SourceKind.ARRAY, reader.iter_available_blocks(), reader)


def _require_duration(name: str, seconds: float, max_seconds: float) -> None:
    if seconds > max_seconds:
        raise InputError(
            f"{name} is {seconds:.1f} s long, and a bundle holds at most {max_seconds:g} s "
            f"({max_seconds / 86400:.3g} days)",
            hint="split the audio, or pipe it as WAV to `lmic-edge record --input -`, which "
            "starts a new bundle at the limit",
        )


def _is_pipe(path: Path | None) -> bool:
    """Return whether `path`, or standard input if it is None, is a pipe or a socket."""
    try:
        mode = (path.stat() if path else os.fstat(sys.stdin.fileno())).st_mode
    except (OSError, AttributeError):
        return False  # `AudioReader` reports the missing file or standard input.
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


class _StoppablePipe(io.RawIOBase):
    """A pipe that reaches end of file after a stop request, even if its writer keeps it open."""

    def __init__(self, file: io.FileIO, stop: StopRequest) -> None:
        self._file, self._stop = file, stop
        self._unread = memoryview(b"")
        self._has_ended = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (self._unread or self._has_ended):
            # One more read follows the deadline, for whatever is waiting in the pipe by then.
            self._has_ended = time.monotonic() > self._stop.input_end_time + _PIPE_DRAIN_SECONDS
            # Windows can select only sockets, so there the read waits for the writer.
            if sys.platform == "win32" or select.select([self._file], [], [], _POLL_SECONDS)[0]:
                self._unread = memoryview(os.read(self._file.fileno(), _MAX_PIPE_BYTES))
                self._has_ended |= not self._unread
        byte_count = min(len(buffer), len(self._unread))
        buffer[:byte_count], self._unread = self._unread[:byte_count], self._unread[byte_count:]
        return byte_count
