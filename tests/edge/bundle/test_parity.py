"""Repair of corrupt and unreadable sectors by parity blocks."""

import os
import random

import pytest

from edge.bundle import framing, parity, source
from edge.bundle.reader import BundleReader
from tests import independent_reader
from tests.support import containers

OVERHEAD = framing.get_record_overhead(framing.VERSION)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return tmp_path / "a.lmic"


def write_random_bundle(path, sizes):
    rng = random.Random(len(sizes))
    payloads = [rng.randbytes(size) for size in sizes]
    return containers.write_sample_bundle(path, payloads), list(enumerate(payloads))


def assert_repaired(path, data, records):
    path.write_bytes(data)
    assert containers.read_bundle(path) == ("damaged", records)
    assert containers.is_intact_bundle(path)


@pytest.mark.parametrize(
    "sizes",
    [[], [10], [100] * 40, [4500] * 29, [parity.SPAN_BYTES - OVERHEAD], [40, 300_000]],
    ids=["empty", "tiny", "small records", "two spans", "final record alone", "huge record"],
)
@pytest.mark.slow
def test_any_single_sector_is_repaired(path, sizes):
    (sample, records), rng = write_random_bundle(path, sizes), random.Random(0)
    for offset in range(0, len(sample.data), 4096):
        replacement = rng.choice([bytes(4096), b"\xff" * 4096, rng.randbytes(4096)])
        assert_repaired(path, containers.overwrite_bytes(sample.data, offset, replacement), records)


@pytest.mark.slow
def test_unaligned_burst_is_repaired(path):
    rng = random.Random(1)
    for extra in 0, 1, 1023, 2500:
        sample, records = write_random_bundle(path, [parity.SPAN_BYTES - OVERHEAD + extra, extra])
        for offset in *range(1, 9000, 700), *range(125_000, len(sample.data) - 8, 331):
            assert_repaired(
                path, containers.overwrite_bytes(sample.data, offset, rng.randbytes(4096)), records
            )
        path.unlink()


def test_unreadable_sector_is_repaired(path, monkeypatch):
    sample, records = write_random_bundle(path, [4500] * 30)
    for offset in 0, 8192, 65536, 32 * 4096, len(sample.data) // 4096 * 4096:
        monkeypatch.setattr(
            source, "open_regular_file", containers.make_failing_file_class(offset, offset + 4096)
        )
        assert_repaired(path, sample.data, records)


def test_misdirected_sector_is_repaired(path):
    sample, records = write_random_bundle(path, [100] * 200)
    assert_repaired(
        path, containers.overwrite_bytes(sample.data, 12288, sample.data[40960:45056]), records
    )


@pytest.mark.slow
def test_overhead_is_under_five_percent_and_each_span_repairs_a_sector(path):
    sample, records = write_random_bundle(path, [4400] * 500)
    data = sample.data
    parity_bytes = sum(len(record) - (4400 + OVERHEAD) for record in sample.records)
    assert 0.04 < parity_bytes / (500 * (4400 + OVERHEAD)) < 0.05
    for offset in range(0, len(data), 34 * 4096):
        data = containers.overwrite_bytes(data, offset, bytes(4096))
    assert_repaired(path, data, records)
    assert (
        independent_reader.read_bundle(
            data, containers.SIGNER.public_key, containers.RECIPIENT.to_bytes()
        )[1]
        == records
    )
    with BundleReader(path) as bundle:
        for index in range(0, 500, 7):
            first_payload = next(
                containers.decrypt_bundle(bundle).iter_payloads(sample.get_record_offset(index) - 9)
            )
            assert first_payload == (sample.get_record_offset(index), records[index][1])


@pytest.mark.slow
def test_incomplete_bundle_is_protected_up_to_last_span(path):
    sample, records = write_random_bundle(path, [4400] * 60)
    incomplete = sample.data[: sample.get_record_offset(60)]
    for offset in range(0, sample.get_record_offset(54) - 4096, 3 * 4096):
        path.write_bytes(containers.overwrite_bytes(incomplete, offset, bytes(4096)))
        assert containers.read_bundle(path) == ("damaged", records)
        assert not containers.is_intact_bundle(path)


@pytest.mark.parametrize("replacement", [bytes(3 * 4096), b""], ids=["zeroed", "left out"])
def test_unrepairable_damage_loses_only_overlapping_records(path, replacement):
    (sample, records), offset = write_random_bundle(path, [4400] * 90), 45 * 4096
    path.write_bytes(sample.data[:offset] + replacement + sample.data[offset + 3 * 4096 :])
    expected_records = [
        (index, payload)
        for index, payload in records
        if not offset - (4400 + OVERHEAD) < sample.get_record_offset(index) < offset + 3 * 4096
    ]
    assert containers.read_bundle(path) == ("damaged", expected_records)
    assert len(expected_records) >= 86 and not containers.is_intact_bundle(path)


def test_forged_parity_cannot_inject_bytes(path):
    sample, records = write_random_bundle(path, [200] * 3)
    span = b"".join(sample.records) + sample.final_record[:OVERHEAD]
    forged = parity.pack_span_trailer(
        containers.parse_header(sample), containers.flip_bit(span, 500), is_final=True
    )
    path.write_bytes(sample.header_block + span + forged)
    assert containers.read_bundle(path) == ("damaged", [records[0], records[2]])


def test_forged_parity_headers_take_linear_time(path, monkeypatch):
    sample, records = write_random_bundle(path, [100_000])
    forged = parity._pack_block_header(containers.parse_header(sample), 0, 100_000) * 5000
    sizes, compute_patches = [], parity._compute_patches
    monkeypatch.setattr(
        parity,
        "_compute_patches",
        lambda *arguments: sizes.append(len(arguments[0])) or compute_patches(*arguments),
    )
    path.write_bytes(data := sample.data[: sample.get_record_offset(1)] + forged)
    with BundleReader(path) as bundle:
        assert bundle.verify_signatures(None).record_count == len(records)
    assert 0 < sum(sizes) < 4 * len(data)
