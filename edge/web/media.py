"""Produces the audio, the waveform and the exports of a span, in memory."""

import io
from collections.abc import Iterable
from itertools import takewhile
from typing import Any

import numpy as np
import soundfile

from edge.audio.files import to_pcm16
from edge.bundle.records import AUDIO_SLOTS_PER_BLOCK
from edge.errors import DamagedError, IncompleteError
from edge.playback.anonymize import load_anonymizer
from edge.playback.blocks import iter_stored_blocks
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.playback.player import AudioStream
from edge.playback.result import Span, merge_spans
from edge.web.catalog import Entry
from models_onnx.arrays import Floats

PEAKS_PER_SECOND = 50


def read_pcm(entry: Entry, span: Span) -> bytes:
    """Return `span` as little-endian 16-bit samples. A span that is all lost may have none."""
    with entry.open_bundle() as bundle:
        return to_pcm16(_concatenate_chunks(AudioStream(bundle, *span))).tobytes()


def read_waveform(entry: Entry, span: Span) -> dict[str, Any]:
    """Return the peaks of `span`, from 0 to 255, and its irregular spans by type."""
    with entry.open_bundle() as bundle:
        stream = AudioStream(bundle, *span)
        magnitudes = np.abs(_concatenate_chunks(stream))
        try:
            findings = stream.get_result()
            # A slot with a fallback record may also have an exposure that attests it.
            unattested = _subtract_spans(findings.unattested, _find_fallback_spans(bundle, span))
            rescued = _subtract_spans(findings.unattested, unattested)
            if not bundle.mode.resists_forgery:
                unattested = _subtract_spans([span], [*findings.lost, *rescued])
            spans = {
                "rescued": rescued,
                "lost": findings.lost,
                "dropout": findings.gaps,
                "unattested": unattested,
            }
        except (DamagedError, IncompleteError):
            # `get_result` raises if the span holds no audio at all.
            spans = {"lost": [span]}
    starts = np.arange(0, len(magnitudes), stream.sample_rate / PEAKS_PER_SECOND).astype(int)
    peaks = np.maximum.reduceat(magnitudes, starts) if len(starts) else magnitudes
    return {"peaks": np.rint(peaks.clip(0, 1) * 255).astype(int).tolist(), "spans": spans}


def export_anonymized(entry: Entry, span: Span) -> bytes:
    """Return `span` in a new random voice, as a WAV file with no metadata."""
    audio_filter, file = load_anonymizer()(None), io.BytesIO()
    with entry.open_bundle() as bundle:
        stream = AudioStream(bundle, *span)
        samples = _concatenate_chunks(stream.apply_filter(audio_filter))
        stream.get_result()
    soundfile.write(file, to_pcm16(samples), stream.sample_rate, format="WAV")
    return file.getvalue()


def _concatenate_chunks(chunks: Iterable[Floats]) -> Floats:
    return np.concatenate([np.empty(0, np.float32), *chunks])


def _find_fallback_spans(bundle: DecryptedBundle, span: Span) -> list[Span]:
    """Return the parts of `span` whose slots have a fallback record."""
    stream_info, (start, end) = bundle.stream_info, span
    slot_seconds = stream_info.frames_per_slot * stream_info.hop / stream_info.sample_rate
    block_seconds = slot_seconds * AUDIO_SLOTS_PER_BLOCK
    blocks = iter_stored_blocks(bundle, int(start / block_seconds))
    slot_indices = (
        block.index * AUDIO_SLOTS_PER_BLOCK + position
        for block in takewhile(lambda block: block.index * block_seconds < end, blocks)
        for position in block.fallback_payloads
        if position < AUDIO_SLOTS_PER_BLOCK
    )
    return merge_spans(
        (max(index * slot_seconds, start), min((index + 1) * slot_seconds, end))
        for index in slot_indices
    )


def _subtract_spans(spans: list[Span], removed_spans: list[Span]) -> list[Span]:
    """Return the parts of `spans` outside `removed_spans`, without rounding residue."""
    for removed_start, removed_end in removed_spans:
        spans = [
            part
            for start, end in spans
            for part in ((start, min(end, removed_start)), (max(start, removed_end), end))
            if part[1] - part[0] > 1e-6
        ]
    return spans
