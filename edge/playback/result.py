"""The result of verifying or playing a bundle, and operations on its (start, end) spans."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from edge.bundle.framing import AudioSource
from edge.bundle.reader import IntegrityReport, Verdict
from edge.errors import DamagedError, IncompleteError, LmicError

type Span = tuple[float, float]
# `Findings.optics_match` is True if at least this fraction of the audio is attested.
MIN_ATTESTED_FRACTION = 0.9
_MAX_LISTED_SPANS = 8


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Return the non-empty `spans` sorted, with overlapping and adjacent ones merged."""
    merged: list[Span] = []
    for start, end in sorted(span for span in spans if span[0] < span[1]):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(merged[-1][1], end))
        else:
            merged.append((start, end))
    return merged


def sum_span_lengths(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)


def format_spans(spans: list[Span]) -> str:
    """List the first few `spans`, which are in seconds, and count the remainder."""
    text = ", ".join(f"{start:.2f}-{end:.2f} s" for start, end in spans[:_MAX_LISTED_SPANS])
    omitted_count = len(spans) - _MAX_LISTED_SPANS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


@dataclass(frozen=True)
class Findings:
    """The result of verifying or playing one bundle.

    Spans are (start, end) in seconds. Audio is attested if its measurements prove that it passed
    through the key's mask. The fields from `mode` to `warnings` are set only if a key was given.
    """

    path: Path
    report: IntegrityReport
    simulated: bool | None
    mode: str | None = None
    # True if at least `MIN_ATTESTED_FRACTION` of the audio is attested. False if no audio is
    # recovered and the measurements do not fit the key's mask. Otherwise None.
    optics_match: bool | None = None
    # The median signal-to-residual ratio of the exposures under the optical model.
    optics_score_db: float | None = None
    audio_seconds: float | None = None
    attested_seconds: float | None = None
    # Spans that cannot be recovered, and are muted.
    lost: list[Span] = field(default_factory=list)
    # Spans in which the microphone delivered no samples.
    gaps: list[Span] = field(default_factory=list)
    # Spans that are signed and playable, but not attested.
    unattested: list[Span] = field(default_factory=list)
    # The names of the faults that the recorder stored in the trailer.
    faults: list[str] = field(default_factory=list)
    # Whether the trailer, which states the recording's length, was read.
    has_trailer: bool = False
    # False if the caller accepted another signer than the key's enrolled device.
    signed_by_enrolled_device: bool | None = None
    warnings: list[str] = field(default_factory=list)
    # The signed header supplies these two without a key. They are None if no record is authentic.
    source: AudioSource | None = None
    # This is also None if the recording is not numbered.
    sequence_number: int | None = None

    @property
    def repaired(self) -> bool:
        """Whether the file is damaged, and all of the damage was repaired while reading."""
        return self.report.is_repaired

    @property
    def lost_seconds(self) -> float:
        return round(sum_span_lengths(self.missing_spans), 4)

    @property
    def missing_spans(self) -> list[Span]:
        return merge_spans(self.lost + self.gaps)

    @property
    def verdict(self) -> Verdict:
        if self.optics_match is False:
            return "damaged"
        if self.report.verdict == "complete" and self.missing_spans:
            return "incomplete"
        return self.report.verdict

    def format_origin(self) -> str:
        """Return the sequence number, if there is one, and the source as text."""
        number = f"recording {self.sequence_number}, " if self.sequence_number else ""
        note = " (not heard by the microphone)" if self.source in ("file", "array") else ""
        return f"{number}source {self.source}{note}"

    def get_error(self) -> LmicError | None:
        """Return the error that describes any damage or missing audio, or None."""
        if self.optics_match is False:
            return DamagedError(
                f"{self.path} is forged, or the recorder did not detect a change to its rig: its "
                "light did not pass through this key's optics",
                hint="keep the bundle; if it is your own, calibrate the recorder again",
            )
        causes = []
        if self.lost:
            causes.append(f"cannot recover {format_spans(self.lost)}")
        if self.gaps:
            causes.append(f"the microphone delivered nothing for {format_spans(self.gaps)}")
        if self.report.verdict != "complete":
            if self.has_trailer and not (self.lost or self.report.has_all_records):
                causes.append("no audio was lost")
            error = self.report.make_error()
            return type(error)("; ".join([str(error), *causes]), hint=error.hint)
        if causes:
            return IncompleteError(
                f"{self.path}: {'; '.join(causes)}",
                hint="those spans play as silence; run `lmic-edge doctor` on the recorder",
            )
        return None

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that `--json` prints."""
        metadata: dict[str, Any] = {
            "bundle": str(self.path),
            "verdict": self.verdict,
            "simulated": self.simulated,
            "source": self.source,
            "sequence_number": self.sequence_number,
            "optics_match": self.optics_match,
        }
        if self.audio_seconds is not None:
            score_db = self.optics_score_db
            metadata |= {
                "mode": self.mode,
                "optics_score_db": None if score_db is None else round(score_db, 2),
                "audio_seconds": self.audio_seconds,
                "attested_seconds": self.attested_seconds,
                "lost_seconds": self.lost_seconds,
                "lost_spans": self.missing_spans,
                "gap_spans": self.gaps,
                "unattested_spans": self.unattested,
                "recorder_faults": self.faults,
                "repaired": self.repaired,
                "signed_by_enrolled_device": self.signed_by_enrolled_device,
            }
        return metadata
