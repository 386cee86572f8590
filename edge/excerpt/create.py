"""Creates an excerpt from a bundle, reading only the blocks that hold its span."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from edge.bundle.commitment import (
    Frames,
    Stream,
    create_opening,
)
from edge.bundle.crypto import HASH_SIZE
from edge.bundle.framing import RecordProof
from edge.bundle.reader import BundleReader
from edge.bundle.records import AUDIO_SLOTS_PER_BLOCK
from edge.errors import IncompleteError, InputError
from edge.excerpt.container import SAMPLE_BYTES, build_header, write_proof_chunk
from edge.excerpt.proof import Proof, SlotProof, compute_max_frame_count
from edge.excerpt.result import Excerpt
from edge.excerpt.samples import iter_pcm_blocks, load_signed_codec
from edge.keys.device_key import DeviceKey
from edge.playback.blocks import (
    StoredBlock,
    compute_duration_seconds,
    iter_stored_blocks,
    read_last_block,
)
from edge.playback.decoder import decode_blocks
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.playback.result import format_spans, merge_spans
from edge.storage.files import require_writable_path, write_atomically

_MIN_BUNDLE_VERSION = 3
# A time this close to a frame boundary, in frames, is on it: 0.58 * 50 is 28.999999999999996.
_BOUNDARY_TOLERANCE_FRAMES = 1e-6
_GRANT_HINT = "share the whole recording with `lmic-edge key grant`"


def check_excerpt_paths(bundle_path: Path, output_path: Path, overwrite: bool) -> None:
    """Raise if the bundle's format or `output_path` is unusable. This needs no key."""
    _check_output_path(output_path, overwrite)
    with BundleReader(bundle_path) as reader:
        _require_supported_version(reader)


def _check_output_path(output_path: Path, overwrite: bool) -> None:
    if output_path.suffix.lower() != ".wav":
        raise InputError(
            f"an excerpt is a WAV file, so it cannot be written to {output_path}",
            hint="end the name in .wav",
        )
    require_writable_path(output_path, overwrite)


def _require_supported_version(reader: BundleReader) -> None:
    if reader.header.version < _MIN_BUNDLE_VERSION:
        raise InputError(
            f"{reader.path} has format {reader.header.version}, and an excerpt needs format "
            f"{_MIN_BUNDLE_VERSION} or later; `key grant` can share all of it",
            hint=_GRANT_HINT,
        )


def create_excerpt(
    bundle_path: Path,
    key: DeviceKey,
    output_path: Path,
    start_seconds: float,
    end_seconds: float,
    overwrite: bool,
) -> tuple[Excerpt, list[str]]:
    """Write the whole frames between the two times to `output_path`, with their proof.

    Return the excerpt and any warnings. The caller must check the excerpt's `gap_spans`.
    """
    _check_output_path(output_path, overwrite)
    proof, warnings = prove_span(bundle_path, key, start_seconds, end_seconds)
    with write_atomically(output_path, overwrite) as file:
        write_excerpt(proof, file)
    return Excerpt.from_proof(output_path, proof, signer_pinned=True), warnings


def prove_span(
    bundle_path: Path, key: DeviceKey, start_seconds: float, end_seconds: float
) -> tuple[Proof, list[str]]:
    """Return the proof of the whole frames between the two times, and any warnings."""
    with BundleReader(bundle_path) as reader:
        _require_supported_version(reader)
        bundle = DecryptedBundle(reader, key, partial=True, verify_all=False)
        if bundle.stream_info.mode != "exact":
            raise InputError(
                f"{bundle_path} was recorded in analog mode, which signs no codes for an excerpt; "
                "`key grant` can share all of it",
                hint=_GRANT_HINT,
            )
        proof = _build_proof(bundle, _select_frames(bundle, start_seconds, end_seconds))
    return proof, bundle.warnings


def _select_frames(bundle: DecryptedBundle, start_seconds: float, end_seconds: float) -> range:
    """Return the frames that lie wholly between the two times, so that none outside is revealed."""
    stream_info, last_block = bundle.stream_info, read_last_block(bundle)
    frame_rate = stream_info.sample_rate / stream_info.hop
    duration_seconds = compute_duration_seconds(bundle, last_block)
    if not 0 <= start_seconds < end_seconds:
        raise InputError(
            f"there is no audio from {start_seconds:g} s to {end_seconds:g} s",
            hint="give a start from 0 on, and an end after it",
        )
    if last_block.trailer is None and end_seconds >= duration_seconds + 1 / frame_rate:
        raise IncompleteError(
            f"{bundle.path} is incomplete, and nothing after {duration_seconds:.3f} s was stored",
            hint=f"give an end of at most {duration_seconds:.3f}",
        )
    if start_seconds >= duration_seconds:
        raise InputError(
            f"{bundle.path} ends before {start_seconds:g} s",
            hint=f"give a start within its length of {duration_seconds:.2f} s",
        )
    start_frame = math.ceil(start_seconds * frame_rate - _BOUNDARY_TOLERANCE_FRAMES)
    end_frame = last_block.end_frame
    if end_seconds < duration_seconds:
        end_frame = math.floor(end_seconds * frame_rate + _BOUNDARY_TOLERANCE_FRAMES)
    elif end_seconds >= duration_seconds + 1 / frame_rate:
        bundle.warnings.append(
            f"{bundle.path} ends at {duration_seconds:.2f} s, as does the excerpt"
        )
    if end_frame <= start_frame:
        raise InputError(
            f"there is no whole frame from {start_seconds:g} s to {end_seconds:g} s",
            hint=f"give a longer span; a frame lasts {1 / frame_rate:g} s",
        )
    if end_frame - start_frame > (max_frame_count := compute_max_frame_count(stream_info)):
        raise InputError(
            f"the span lasts {(end_frame - start_frame) / frame_rate:,.2f} s, over the limit of "
            f"{max_frame_count / frame_rate:,.0f} s",
            hint=f"make several excerpts, or {_GRANT_HINT}",
        )
    return range(start_frame, end_frame)


def _build_proof(bundle: DecryptedBundle, disclosed: range) -> Proof:
    """Return the proof of the frames in `disclosed`, with a placeholder for the samples' hash."""
    stream = Stream.from_header(bundle.header, bundle.stream_info_payload)
    slot_proofs: list[SlotProof] = []
    parts: list[Frames] = []
    for slot, record in _iter_proved_slots(bundle, disclosed):
        opening = create_opening(bundle.salt_key, slot, disclosed)
        slot_proofs.append(SlotProof(slot.indices, record.record_hash, record.signature, opening))
        parts.append(slot.select_range(disclosed))
    _require_all_frames(bundle, disclosed, [part.indices for part in parts])
    frames = Frames(
        disclosed.start,
        np.concatenate([part.codes for part in parts]),
        [flag for part in parts for flag in part.dropout_flags],
        b"".join(part.gains for part in parts),
    )
    header = bundle.header
    return Proof(header.signer, header.digest, stream, frames, slot_proofs, bytes(HASH_SIZE))


def _iter_proved_slots(
    bundle: DecryptedBundle, disclosed: range
) -> Iterator[tuple[Frames, RecordProof]]:
    """Yield each recovered slot that overlaps `disclosed`, with the record that commits to it."""
    for block in decode_blocks(bundle, _iter_overlapping_blocks(bundle, disclosed)):
        for slot, record in block.committed_slots:
            if (
                record
                and slot.indices.start < disclosed.stop
                and disclosed.start < slot.indices.stop
            ):
                yield slot, record


def _iter_overlapping_blocks(bundle: DecryptedBundle, disclosed: range) -> Iterator[StoredBlock]:
    frames_per_block = bundle.stream_info.frames_per_slot * AUDIO_SLOTS_PER_BLOCK
    for block in iter_stored_blocks(bundle, disclosed.start // frames_per_block):
        yield block
        if block.end_frame >= disclosed.stop:
            return


def _require_all_frames(bundle: DecryptedBundle, disclosed: range, proved: list[range]) -> None:
    """Raise `IncompleteError` unless the ordered ranges in `proved` cover `disclosed`."""
    frame_seconds = bundle.stream_info.hop / bundle.stream_info.sample_rate
    gap_starts = [disclosed.start, *(indices.stop for indices in proved)]
    gap_ends = [*(indices.start for indices in proved), disclosed.stop]
    missing_spans = merge_spans(
        (start * frame_seconds, end * frame_seconds)
        for start, end in zip(gap_starts, gap_ends, strict=True)
    )
    if missing_spans:
        raise IncompleteError(
            f"cannot prove {format_spans(missing_spans)} of {bundle.path}: the audio or its "
            "signed record is lost",
            hint=f"choose a span without those times, or {_GRANT_HINT}",
        )


def write_excerpt(proof: Proof, file: BinaryIO) -> None:
    """Decode the frames of `proof`, and write them and the completed proof to `file`."""
    stream_info, codes = proof.stream_info, proof.frames.codes
    codec, samples_hash = load_signed_codec(stream_info), hashlib.sha256()
    data_size = len(codes) * stream_info.hop * SAMPLE_BYTES
    file.write(build_header(stream_info.sample_rate, data_size, len(proof.to_bytes())))
    for samples in iter_pcm_blocks(codec, proof.frames):
        file.write(samples.tobytes())
        samples_hash.update(samples.tobytes())
    write_proof_chunk(file, replace(proof, samples_hash=samples_hash.digest()).to_bytes())
