"""Accumulation of decoded blocks into the lost, attested and unattested spans of `Findings`."""

import math
import statistics

from calibration.optics.match import WRONG_MASK_FIT_DB
from edge.bundle.records import Trailer
from edge.playback.decoder import DecodedBlock, iter_decoded_blocks
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.playback.result import (
    MIN_ATTESTED_FRACTION,
    Findings,
    Span,
    merge_spans,
    sum_span_lengths,
)


class ResultAccumulator:
    """Collects spans, in samples. It keeps no codes, so blocks can stream through it."""

    def __init__(self, bundle: DecryptedBundle) -> None:
        self._bundle = bundle
        self._lost_spans: list[Span] = []
        self._attested_spans: list[Span] = []
        self._unattested_spans: list[Span] = []
        self._gap_spans: list[Span] = []
        self._fits_db: list[float] = []
        self._sample_count = 0
        self._trailer: Trailer | None = None

    def add_block(self, block: DecodedBlock) -> DecodedBlock:
        """Add the spans and fits of `block`, and return it unchanged."""
        hop = self._bundle.stream_info.hop
        for frame_range in block.frame_ranges:
            recovered_spans = (
                self._attested_spans if frame_range.is_attested else self._unattested_spans
            )
            spans = self._lost_spans if frame_range.codes is None else recovered_spans
            spans[-1:] = merge_spans(
                [*spans[-1:], (frame_range.start_frame * hop, frame_range.end_frame * hop)]
            )
            self._sample_count = frame_range.end_frame * hop
        self._gap_spans += [(gap.start, gap.start + gap.samples) for gap in block.dropouts]
        self._fits_db += [result.fit_db for result in block.demodulation_results.values()]
        self._trailer = block.trailer
        return block

    def get_result(
        self, receptive_field_samples: int = 0, start_sample: int = 0, end_sample: float = math.inf
    ) -> Findings:
        """Return the findings for the samples from `start_sample` up to `end_sample`.

        Each lost span is widened by `receptive_field_samples` on both sides.
        """
        bundle, trailer = self._bundle, self._trailer
        sample_rate = bundle.stream_info.sample_rate
        end_sample = max(
            start_sample,
            min(
                end_sample,
                trailer.samples if trailer else self._sample_count - receptive_field_samples,
            ),
        )

        def to_seconds(spans: list[Span], margin: int = 0) -> list[Span]:
            return merge_spans(
                (
                    max(start - margin, start_sample) / sample_rate,
                    min(end + margin, end_sample) / sample_rate,
                )
                for start, end in spans
            )

        audio_seconds = (end_sample - start_sample) / sample_rate
        attested_seconds = sum_span_lengths(to_seconds(self._attested_spans))
        score_db = statistics.median(self._fits_db) if self._fits_db else None
        optics_match = None
        if attested_seconds and attested_seconds >= MIN_ATTESTED_FRACTION * audio_seconds - 1e-9:
            optics_match = True
        elif score_db is not None and not (
            start_sample or self._attested_spans or self._unattested_spans
        ):
            # An authentic recorder could have produced any playable audio, or any higher score.
            optics_match = False if score_db < WRONG_MASK_FIT_DB else None
        return Findings(
            bundle.path,
            bundle.report,
            bundle.header.simulated,
            bundle.stream_info.mode,
            optics_match,
            score_db,
            audio_seconds,
            round(attested_seconds, 7),
            to_seconds(self._lost_spans, receptive_field_samples),
            to_seconds(self._gap_spans),
            to_seconds(self._unattested_spans),
            trailer.faults.split() if trailer else [],
            trailer is not None and not start_sample,
            bundle.signed_by_enrolled_device,
            list(bundle.warnings),
            source=bundle.header.source,
            sequence_number=bundle.header.sequence_number or None,
        )


def analyze_bundle(bundle: DecryptedBundle) -> Findings:
    """Recover all codes of `bundle` and return the findings, without decoding them to audio."""
    accumulator = ResultAccumulator(bundle)
    for block in iter_decoded_blocks(bundle):
        accumulator.add_block(block)
    return accumulator.get_result()
