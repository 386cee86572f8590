"""Tests that a seek authenticates the played span and the bundle's end, and reads little else."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile

from edge import api
from edge.bundle.reader import BundleReader
from edge.bundle.records import AUDIO_SLOTS_PER_BLOCK, FallbackRecord, Slot, Trailer
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.playback.metadata import read_encrypted_metadata, read_header_metadata
from edge.storage.sectors import SectorReader
from tests.support.device import load_speech, run_cli, run_cli_json
from tests.support.faults import read_payloads, record_samples, rewrite_bundle

BLOCK_COUNT = 48
SPAN_BLOCK = 20
# Players skip this record type. It gives a block of fallback records the size of exposures.
PADDING_PAYLOAD = b"\x80" + bytes(8000)


@pytest.fixture(scope="module")
def bundle_path(device, tmp_path_factory):
    """A bundle of about 7 minutes and 6 MB, whose slots are fallback records of random codes."""
    directory = tmp_path_factory.mktemp("seek")
    short_path = record_samples(device.create_recorder()[0], load_speech(0.2), directory / "s").path
    stream_info = read_payloads(short_path, device.key)[0]
    frame_count, rng = stream_info.frames_per_slot, np.random.default_rng(0)
    payload_bytes = -(-frame_count * stream_info.codebooks * stream_info.code_bits // 8)

    def generate_payloads(original):
        for block_index in range(BLOCK_COUNT):
            yield stream_info
            for position in range(AUDIO_SLOTS_PER_BLOCK):
                slot = Slot(block_index, position, frame_count)
                yield FallbackRecord(slot, rng.bytes(payload_bytes))
                yield PADDING_PAYLOAD
        [trailer] = [payload for payload in original if isinstance(payload, Trailer)]
        slot_count = BLOCK_COUNT * AUDIO_SLOTS_PER_BLOCK
        yield replace(trailer, samples=slot_count * frame_count * stream_info.hop)

    return rewrite_bundle(device, short_path, generate_payloads, directory)


@pytest.fixture(scope="module")
def span(device, bundle_path):
    """The keyword arguments of a span that covers the block `SPAN_BLOCK`."""
    with BundleReader(bundle_path) as reader:
        stream_info = DecryptedBundle(reader, device.key).stream_info
    block_seconds = AUDIO_SLOTS_PER_BLOCK * stream_info.frames_per_slot * stream_info.hop / 16000
    return {"start": SPAN_BLOCK * block_seconds, "end": (SPAN_BLOCK + 1) * block_seconds}


@pytest.fixture
def read_counts(bundle_path, monkeypatch):
    """How many times each byte of the bundle has been read."""
    counts, read_range = np.zeros(bundle_path.stat().st_size, np.uint8), SectorReader.read_range

    def read_and_count(reader, offset, size):
        counts[offset : offset + size] += 1
        return read_range(reader, offset, size)

    monkeypatch.setattr(SectorReader, "read_range", read_and_count)
    return counts


def write_damaged_copy(bundle_path, output_directory, block_position, byte_count):
    """Invert `byte_count` bytes, starting at the fractional block index `block_position`."""
    data = np.fromfile(bundle_path, np.uint8)
    offset = int(len(data) * block_position / BLOCK_COUNT)
    data[offset : offset + byte_count] ^= 0xFF
    data.tofile(damaged_path := output_directory / "damaged.lmic")
    return damaged_path


def stream_samples(path, device, **options):
    return np.concatenate(list(api.stream(path, device.key, **options)))


def test_seek_reads_fraction_of_bundle(device, bundle_path, span, read_counts):
    samples = stream_samples(bundle_path, device, **span)
    assert len(samples) == round((span["end"] - span["start"]) * 16000)
    assert 0 < np.count_nonzero(read_counts) < len(read_counts) / 2


def test_info_with_key_reads_little_more_than_info(device, bundle_path, read_counts):
    with BundleReader(bundle_path) as reader:
        read_header_metadata(reader)
        keyless_bytes = read_counts.sum()
        metadata = read_encrypted_metadata(reader, device.key, count_records=True)
    assert read_counts.sum() < 1.3 * keyless_bytes
    assert metadata["audio_seconds"] > 300
    assert metadata["exposures"] is None


def test_damage_outside_span_fails_only_whole_playback(device, bundle_path, span, tmp_path):
    damaged_path = write_damaged_copy(bundle_path, tmp_path, 35, 60_000)
    np.testing.assert_array_equal(
        stream_samples(damaged_path, device, **span), stream_samples(bundle_path, device, **span)
    )
    arguments = [damaged_path, "--psf", device.key_path]
    run_cli("play", *arguments, "-o", tmp_path / "a.wav", "--start", 100, "--end", 101)
    assert soundfile.info(tmp_path / "a.wav").frames == 16000
    run_cli("play", *arguments, "-o", tmp_path / "b.wav", expected_exit_code=4)
    run_cli("verify", damaged_path, expected_exit_code=4)


def test_damage_inside_span_is_reported(device, bundle_path, span, tmp_path):
    damaged_path = write_damaged_copy(bundle_path, tmp_path, SPAN_BLOCK + 0.3, 60_000)
    with pytest.raises(api.DamagedError, match="damaged or forged after byte"):
        stream_samples(damaged_path, device, **span)
    options = ["--psf", device.key_path, "--start", span["start"], "--end", span["end"]]
    run_cli("play", damaged_path, *options, "-o", tmp_path / "a.wav", expected_exit_code=4)
    assert not (tmp_path / "a.wav").exists()
    options += ["--partial", "-o", tmp_path / "b.wav"]
    report = run_cli_json("play", damaged_path, *options, expected_exit_code=4)
    [(lost_start, lost_end)] = report["lost_spans"]
    assert report["verdict"] == "damaged"
    assert span["start"] < lost_start < lost_end < span["end"]


def test_repaired_damage_inside_span_warns(device, bundle_path, span, tmp_path):
    damaged_path = write_damaged_copy(bundle_path, tmp_path, SPAN_BLOCK + 0.5, 1)
    with pytest.warns(UserWarning, match="the damage was repaired"):
        samples = stream_samples(damaged_path, device, **span)
    np.testing.assert_array_equal(samples, stream_samples(bundle_path, device, **span))


def test_seek_detects_truncated_end(device, bundle_path, span, tmp_path):
    truncated_path = tmp_path / "truncated.lmic"
    truncated_path.write_bytes(bundle_path.read_bytes()[:-100_000])
    with pytest.raises(api.IncompleteError):
        stream_samples(truncated_path, device, **span)
