"""What an authentic excerpt states about its recording."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from edge.bundle.crypto import compute_fingerprint
from edge.bundle.framing import AudioSource
from edge.errors import IncompleteError
from edge.playback.result import Span, format_spans

if TYPE_CHECKING:
    from edge.excerpt.proof import Proof


@dataclass(frozen=True)
class Excerpt:
    """An authentic excerpt. Times are in seconds from the start of the recording."""

    path: Path
    # The fingerprint of the key that signed it.
    device: str
    # Whether the signer was compared with a key that the caller trusts.
    signer_pinned: bool
    # The bundle's ID, in hexadecimal.
    id: str
    source: AudioSource
    simulated: bool
    # The start of the recording by the device's clock, as the signer wrote it.
    started: str
    clock_synchronised: bool
    codec: str
    start_seconds: float
    end_seconds: float
    # Where the microphone delivered nothing, rounded outward to frames.
    gap_spans: list[Span]
    # The number of samples that differ from this machine's decoding by one 16-bit step.
    rounded_samples: int

    @classmethod
    def from_proof(
        cls, path: Path, proof: "Proof", signer_pinned: bool, rounded_samples: int = 0
    ) -> Self:
        stream, stream_info = proof.stream, proof.stream_info

        def to_seconds(frame_indices: range) -> Span:
            hop, sample_rate = stream_info.hop, stream_info.sample_rate
            return frame_indices.start * hop / sample_rate, frame_indices.stop * hop / sample_rate

        start_seconds, end_seconds = to_seconds(proof.frames.indices)
        return cls(
            path=path,
            device=compute_fingerprint(proof.signer),
            signer_pinned=signer_pinned,
            id=stream.bundle_id.hex(),
            source=stream.source,
            simulated=stream.simulated,
            started=stream_info.started,
            clock_synchronised=stream_info.clock_synchronised,
            codec=stream_info.codec,
            start_seconds=start_seconds,
            end_seconds=end_seconds,
            gap_spans=list(map(to_seconds, proof.dropout_ranges)),
            rounded_samples=rounded_samples,
        )

    @property
    def verdict(self) -> Literal["complete", "incomplete"]:
        return "incomplete" if self.gap_spans else "complete"

    def raise_for_dropouts(self) -> None:
        if self.gap_spans:
            raise IncompleteError(
                f"{self.path} is incomplete: the microphone delivered nothing for "
                f"{format_spans(self.gap_spans)} of the recording",
                hint="the rest of it is authentic; a span without those times is complete",
            )

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        return {"excerpt": str(fields.pop("path")), "verdict": self.verdict} | fields
