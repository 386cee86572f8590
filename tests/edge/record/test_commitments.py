"""Each slot's commitment equals the one that a reader derives from the bundle's records."""

import signal
from datetime import datetime

import numpy as np
import pytest

from edge.audio.timeline import Gap
from edge.bundle import records
from edge.bundle.commitment import Frames, Stream, commit_slot
from edge.bundle.framing import NO_COMMITMENT
from edge.bundle.reader import BundleReader
from edge.bundle.records import AUDIO_SLOTS_PER_BLOCK, Dropout, Exposure, FallbackRecord
from edge.record.pipeline import iter_numbered_paths, record_source
from edge.record.signals import StopRequest
from edge.record.sources import AudioSource, SourceKind
from tests.support.device import load_speech
from tests.support.faults import make_frame_corrupter, read_file_key, read_payloads

RATE, HOP = 16000, 320


def insert_gaps(sample_count, gap_spans):
    """Return speech with the (start, end) sample spans zeroed, and its blocks with those gaps."""
    samples, blocks, position = load_speech(sample_count / RATE), [], 0
    for start, end in gap_spans:
        samples[start:end] = 0
        blocks += [samples[position:start], Gap(0, RATE, samples[start:end])]
        position = end
    return samples, [*blocks, samples[position:]]


def encode_codes(recorder, samples):
    return recorder.codec.quantize_latents(recorder.codec.create_encoder().process_all(samples))


def read_records(device, path):
    """Return the header, the salt key, and each record's raw payload and commitment."""
    with BundleReader(path) as reader:
        decryptor = reader.create_decryptor(read_file_key(path, device.key))
        pairs = [(record.payload, record.proof.commitment) for record in decryptor.iter_records()]
        return reader.header, decryptor.salt_key, pairs


def check_commitments(device, path, codes):
    """Assert every record's commitment, from only the earlier records of its own block.

    Return the indices of the frames that are committed, and of those that have a dropout flag.
    """
    header, salt_key, pairs = read_records(device, path)
    committed, flagged = set(), set()
    for raw_payload, commitment in pairs:
        payload, expected = records.decode_payload(raw_payload), NO_COMMITMENT
        if isinstance(payload, records.StreamInfo):
            stream = Stream.from_header(header, raw_payload)
            frames_per_slot = payload.frames_per_slot
            is_lost = np.zeros((len(codes), HOP), bool)
        elif isinstance(payload, Dropout):
            is_lost.ravel()[payload.start : payload.start + payload.samples] = True
        elif (
            isinstance(payload, Exposure | FallbackRecord)
            and (slot := payload.slot).position < AUDIO_SLOTS_PER_BLOCK
        ):
            start = (slot.block_index * AUDIO_SLOTS_PER_BLOCK + slot.position) * frames_per_slot
            indices = np.arange(start, start + slot.frame_count)
            flags = is_lost[indices].any(axis=1)
            expected = commit_slot(salt_key, stream, Frames(start, codes[indices], flags.tolist()))
            committed.update(indices.tolist())
            flagged.update(indices[flags].tolist())
        assert commitment == expected, payload
    return committed, flagged


def get_overlapped_frames(gap_spans, first_sample=0):
    return {
        (sample - first_sample) // HOP
        for start, end in gap_spans
        for sample in range(max(start, first_sample), end)
    }


def get_block_samples(recorder):
    return AUDIO_SLOTS_PER_BLOCK * recorder.mode.frames_per_slot * HOP


@pytest.mark.parametrize("scenario", ["optical", "corrupt exposures", "load shedding"])
def test_commitments_flag_gaps_across_block_boundary(device, tmp_path, scenario):
    # Exposure 17 is a parity slot, whose loss gives the whole block fallback records.
    corrupt_indices = {2, 17} if scenario == "corrupt exposures" else set()
    recorder, _ = device.create_recorder(wrap_rig=make_frame_corrupter(corrupt_indices))
    recorder.compensator = None
    boundary = get_block_samples(recorder)
    gap_spans = [(0, 1), (HOP * 7, HOP * 9), (9999, 12000), (boundary - 321, boundary + 1)]
    gap_spans.append((boundary + 9000, boundary + 9100))
    samples, blocks = insert_gaps(boundary + 9100, gap_spans)
    stop = StopRequest(grace_seconds=0)
    stop.is_recording = True
    encoder_queue = recorder.start_encoding(blocks, is_live=True, stop_request=stop)

    def shed_load(progress):
        if scenario == "load shedding":
            stop.handle_signal(signal.SIGTERM)

    recorded = recorder.store_bundle(encoder_queue, tmp_path / "a.lmic", shed_load)
    assert recorded.exposures and bool(recorded.rescued_seconds) == (scenario != "optical")
    codes = encode_codes(recorder, samples)
    assert check_commitments(device, recorded.path, codes) == (
        set(range(len(codes))),
        get_overlapped_frames(gap_spans),
    )


def test_gap_continues_in_bundle_after_failed_write(device, tmp_path):
    recorder, _ = device.create_recorder()
    boundary = get_block_samples(recorder)
    gap_spans = [(100, 200), (boundary - 1000, boundary + 5000), (boundary + 8000, boundary + 8001)]
    samples, blocks = insert_gaps(boundary + RATE, gap_spans)
    encoder_queue = recorder.start_encoding(blocks, is_live=True)

    def fail_in_second_block(progress):
        if progress.audio_seconds > boundary / RATE + 0.01:
            raise OSError("the disk is gone")

    with pytest.raises(OSError, match="gone"):
        recorder.store_bundle(encoder_queue, tmp_path / "first.lmic", fail_in_second_block)
    second = recorder.store_bundle(encoder_queue, tmp_path / "second.lmic")
    codes = encode_codes(recorder, samples)
    first_frames, _ = check_commitments(device, tmp_path / "first.lmic", codes)
    assert first_frames > set(range(boundary // HOP))
    assert check_commitments(device, second.path, codes[boundary // HOP :]) == (
        set(range(RATE // HOP)),
        get_overlapped_frames(gap_spans, boundary),
    )
    start_times = [
        datetime.fromisoformat(read_payloads(path, device.key)[0].started)
        for path in (tmp_path / "first.lmic", second.path)
    ]
    assert (start_times[1] - start_times[0]).total_seconds() == pytest.approx(
        boundary / RATE, abs=1
    )


def test_commitments_restart_at_duration_limit(device, tmp_path):
    recorder, _ = device.create_recorder()
    recorder.max_bundle_seconds = 1
    samples, blocks = insert_gaps(RATE + 8000, [(RATE - 500, RATE + 700)])
    source, paths = AudioSource(SourceKind.MICROPHONE, blocks), iter_numbered_paths(tmp_path / "a")
    first, second = record_source(recorder, source, paths, StopRequest()).bundle_paths
    first_codes, second_codes = (encode_codes(recorder, part) for part in np.split(samples, [RATE]))
    assert check_commitments(device, first, first_codes) == (set(range(50)), {48, 49})
    assert check_commitments(device, second, second_codes) == (set(range(25)), {0, 1, 2})


def test_analog_records_have_no_commitment(device, tmp_path):
    recorder, _ = device.create_recorder("analog", 1, make_frame_corrupter({1}))
    recorder.compensator = None
    encoder_queue = recorder.start_encoding([load_speech(0.06)], is_live=False)
    recorded = recorder.store_bundle(encoder_queue, tmp_path / "a.lmic")
    assert recorded.exposures and recorded.rescued_seconds
    assert {commitment for _, commitment in read_records(device, recorded.path)[2]} == {
        NO_COMMITMENT
    }
