"""The interface of a track decoder, and the events that it yields."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from models_onnx.arrays import Floats

BLOCK_FRAMES = 16384


class UnreadableSegmentError(Exception):
    """A file segment cannot be opened. The message gives the cause."""


class UnsupportedFormatError(UnreadableSegmentError):
    """A file segment cannot be opened, but shows no sign of damage."""


@dataclass(frozen=True)
class PcmBlock:
    """Decoded samples. `channels` has shape (channels, frames)."""

    sample_rate: int
    channels: Floats
    # The file stores floating-point samples, which may exceed full scale by any amount.
    is_float: bool = False


@dataclass(frozen=True)
class DecodeGap:
    """Audio that is missing because of damage. Times are in seconds of output."""

    start_seconds: float
    duration_seconds: float | None = None
    # Silence replaces the missing audio, so that later samples keep their time.
    is_filled: bool = False

    def __str__(self) -> str:
        if self.duration_seconds is None:
            return f"an unknown length at {self.start_seconds:.2f} s"
        if self.is_filled:
            return (
                f"{self.start_seconds:.2f} s to {self.start_seconds + self.duration_seconds:.2f} s"
            )
        return f"{self.duration_seconds:.2f} s from {self.start_seconds:.2f} s on"


@dataclass(frozen=True)
class Pause:
    """An interval for which an intact file stores no packets, such as a DTX pause."""

    start_seconds: float
    duration_seconds: float
    is_filled: bool


type DecoderEvent = PcmBlock | DecodeGap | Pause


class TrackDecoder(Protocol):
    """Decodes one audio track of a file segment, once."""

    is_float: bool
    # The timestamp of the first sample. It is known once that sample is decoded.
    start_seconds: float
    # For each audio track of the segment, whether a decoder for it exists.
    decodable_tracks: list[bool]

    @property
    def duration_seconds(self) -> float | None:
        """The estimated duration, or None if the container does not state it."""

    def iter_events(self) -> Iterator[DecoderEvent]:
        """Yield events in order of time, except that an unfilled gap may come late."""
