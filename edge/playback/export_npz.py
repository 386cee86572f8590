"""Export of every stage of a recording to an .npz file. docs/recordings.md lists the arrays."""

import json
from collections.abc import Callable
from dataclasses import asdict
from itertools import tee
from pathlib import Path

import numpy as np

from edge.bundle.records import AUDIO_SLOTS_PER_BLOCK, Exposure, make_malformed_error
from edge.keys.device_key import DeviceKey
from edge.playback.accumulator import ResultAccumulator
from edge.playback.blocks import StoredBlock, check_output_length, iter_stored_blocks
from edge.playback.decoder import DecodedBlock, FrameRange, decode_blocks
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.playback.result import Findings
from edge.storage.npz import StreamingNpzWriter, open_npz_writer
from models_onnx.codecs.gains import decode_gains_db, slice_gains

_CHUNK_FRAMES = 4096


def export_npz(
    bundle: DecryptedBundle,
    key: DeviceKey,
    output_path: Path,
    overwrite: bool,
    on_progress: Callable[[float], object] = lambda _: None,
) -> Findings:
    """Write the arrays of `bundle` to `output_path`, and return the verification result.

    `on_progress` receives the duration in seconds of each exported frame range. If the measurements
    do not match the optics of `key`, raise `DamagedError` and leave no file.
    """
    stream_info, accumulator = bundle.stream_info, ResultAccumulator(bundle)
    with open_npz_writer(output_path, overwrite) as writer:
        frame_writer = _FrameArrayWriter(bundle, writer)
        exposure_writer = _ExposureArrayWriter(bundle, writer)
        stored_blocks, blocks_to_decode = tee(iter_stored_blocks(bundle))
        decoded_blocks = decode_blocks(bundle, blocks_to_decode)
        for stored_block, block in zip(stored_blocks, decoded_blocks, strict=True):
            check_output_length(bundle, stored_block.end_frame * stream_info.hop)
            accumulator.add_block(block)
            exposure_writer.add_block(stored_block, block)
            for position, frame_range in enumerate(block.frame_ranges):
                frame_writer.add_frames(
                    frame_range, is_fallback=position in stored_block.fallback_payloads
                )
                on_progress(_count_frames(frame_range) * stream_info.hop / stream_info.sample_rate)
        findings = accumulator.get_result()
        if findings.optics_match is False and (error := findings.get_error()):
            raise error
        writer.write_arrays(
            psf=key.model.get_centered_psf().astype(np.float32),
            gaps=np.reshape(findings.gaps, (-1, 2)),
            facts=json.dumps(asdict(stream_info) | findings.to_dict()),
        )
    return findings


def _count_frames(frame_range: FrameRange) -> int:
    return frame_range.end_frame - frame_range.start_frame


class _FrameArrayWriter:
    """Writes the arrays that have one row for each codec frame."""

    def __init__(self, bundle: DecryptedBundle, writer: StreamingNpzWriter) -> None:
        self._codec_info, self._writer = bundle.codec.info, writer
        self._dequantize = bundle.codec_cache.get_dequantizer(bundle.stream_info.codec)
        writer.declare_array("codes", np.int32, self._codec_info.codebooks)
        writer.declare_array("latents", np.float32, self._codec_info.latent_size)
        writer.declare_array("gains_db", np.float32, 2)
        for name in ("lost", "rescued", "attested"):
            writer.declare_array(name, bool)

    def add_frames(self, frame_range: FrameRange, is_fallback: bool) -> None:
        """Append `frame_range`. A lost frame has codes of -1 and other values of NaN."""
        codec_info, is_lost = self._codec_info, frame_range.codes is None
        for start_frame in range(frame_range.start_frame, frame_range.end_frame, _CHUNK_FRAMES):
            frame_count = min(frame_range.end_frame - start_frame, _CHUNK_FRAMES)
            first_row = start_frame - frame_range.start_frame
            gains_db = np.full((frame_count, 2), np.nan if is_lost else 0)
            if frame_range.gains:
                gains_db = decode_gains_db(slice_gains(frame_range.gains, first_row, frame_count))
            if frame_range.codes is None:
                codes = np.full((frame_count, codec_info.codebooks), -1)
                latents = np.full((frame_count, codec_info.latent_size), np.nan)
            else:
                codes = frame_range.codes[first_row : first_row + frame_count]
                if codes.max() >= codec_info.codebook_size:
                    raise make_malformed_error()
                latents = self._dequantize(codes)
            self._writer.append_rows(
                codes=codes,
                latents=latents,
                gains_db=gains_db,
                lost=np.full(frame_count, is_lost),
                rescued=np.full(frame_count, is_fallback and not is_lost),
                attested=np.full(frame_count, frame_range.is_attested),
            )


class _ExposureArrayWriter:
    """Writes the arrays that have one row for each exposure.

    A bundle stores no display pattern, so each is modulated again from the recovered payload.
    """

    def __init__(self, bundle: DecryptedBundle, writer: StreamingNpzWriter) -> None:
        self._bundle, self._mode, self._writer = bundle, bundle.mode, writer
        self._blank_levels = np.zeros((3, self._mode.grid.rows, self._mode.grid.columns), np.uint8)
        writer.declare_array("shown", np.uint8, *self._blank_levels.shape)
        writer.declare_array("shown_exact", bool)
        writer.declare_array("measurements", np.float32, 3, *self._mode.capture.window)
        writer.declare_array("exposure_frames", np.int64, 2)
        writer.declare_array("spare", bool)

    def add_block(self, stored_block: StoredBlock, block: DecodedBlock) -> None:
        mode = self._mode
        payloads = {
            position: mode.packing.pack_codes(frame_range.codes)
            for position, frame_range in enumerate(block.frame_ranges)
            if frame_range.codes is not None
        }
        recovered_frames = sum(_count_frames(block.frame_ranges[position]) for position in payloads)
        parity_slots = [
            exposure.slot
            for position, exposure in stored_block.exposures.items()
            if position >= AUDIO_SLOTS_PER_BLOCK
        ]
        # A parity slot states its block's frame count. Its payload depends on all of those frames.
        if parity_slots and parity_slots[0].frame_count == recovered_frames:
            payloads |= dict(
                enumerate(mode.encode_parity(list(payloads.values())), AUDIO_SLOTS_PER_BLOCK)
            )
        for position, exposure in stored_block.exposures.items():
            if exposure.counts.shape[1:] != mode.capture.window:
                raise make_malformed_error()
            is_parity = position >= AUDIO_SLOTS_PER_BLOCK
            slot_index = stored_block.index * AUDIO_SLOTS_PER_BLOCK + (0 if is_parity else position)
            start_frame = slot_index * mode.frames_per_slot
            self._add_display_pattern(exposure, payloads.get(position), block)
            self._writer.append_rows(
                measurements=mode.capture.dequantize(exposure.counts[None]),
                exposure_frames=[start_frame, start_frame + exposure.slot.frame_count],
                spare=is_parity,
            )

    def _add_display_pattern(
        self, exposure: Exposure, payload: bytes | None, block: DecodedBlock
    ) -> None:
        """Append the pattern that `exposure` measured, or zeros if it cannot be recovered."""
        mode, slot, levels = self._mode, exposure.slot, self._blank_levels
        demodulated = block.demodulation_results.get(slot.position)
        # The unquantized latents of an analog pattern exist only in its measurement.
        latents = demodulated.latents if demodulated and demodulated.payload is not None else None
        if payload is not None and not (mode.is_analog and latents is None):
            modulated = mode.encode_slot(
                self._bundle.scrambler, slot.exposure_index, payload, latents
            )
            levels = modulated.picture.levels
        self._writer.append_rows(
            shown=levels, shown_exact=payload is not None and not mode.is_analog
        )
