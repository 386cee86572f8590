import io
import os
import random
import tracemalloc
import zlib

import pytest

from edge.bundle import framing, source
from edge.bundle.crypto import RecipientKey, compute_fingerprint
from edge.bundle.reader import BundleReader
from edge.errors import DamagedError, IncompleteError, InputError, LmicError, WrongKeyError
from tests import independent_reader
from tests.support import containers

PAYLOADS = [b"metadata", b"", b"x" * 30]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.lmic"


@pytest.fixture(params=[1, 2, 3])
def version(request):
    return request.param


@pytest.fixture
def sample(path, version):
    return containers.write_sample_bundle(path, PAYLOADS, version=version)


def read_data(path, data):
    path.write_bytes(data)
    return containers.read_bundle(path)


def verify_data(path, data):
    path.write_bytes(data)
    with BundleReader(path) as bundle:
        return bundle.verify_signatures(None)


def pack_record_header(header, length):
    fields = framing.MARKER + b"\0" + length.to_bytes(4) + bytes(36)
    return fields + zlib.crc32(header.bundle_id + fields).to_bytes(4)


@pytest.mark.slow
def test_any_bit_flip_is_damaged(path, sample):
    data, rng = sample.data, random.Random(0)
    first, final = sample.get_record_offset(0), data.index(framing.MARKER + b"\xff")
    offsets = [*range(0, len(data), 37), *range(first, min(final + 192, len(data))), len(data) - 1]
    flips = [(offset, rng.randrange(8)) for offset in offsets]
    flips += [(start + i, bit) for start in (1, final) for i in range(9) for bit in range(8)]
    assert {verify_data(path, containers.flip_bit(data, *flip)).verdict for flip in flips} == {
        "damaged"
    }


@pytest.mark.slow
def test_any_truncation_is_incomplete_and_keeps_whole_records(path, sample):
    first, end = sample.get_record_offset(0), len(sample.data)
    for size in [
        *range(100),
        *range(100, end, 61),
        *range(first - 6, min(first + 600, end)),
        end - 1,
    ]:
        report = verify_data(path, sample.data[:size])
        record_count = sum(
            sample.get_record_offset(index + 1) <= size for index in range(len(PAYLOADS))
        )
        assert report[:3] == ("incomplete", record_count, size)


@pytest.mark.slow
def test_both_readers_agree_on_random_edits(path, sample, version):
    rng = random.Random(1)
    donor_bytes = sample.data + containers.write_sample_bundle(path, PAYLOADS, version=version).data
    boundaries = [sample.get_record_offset(index) for index in range(4)] + [len(sample.data)]
    for _ in range(500):
        data = sample.data
        for _ in range(rng.randint(1, 3)):
            offset = rng.choice(
                [
                    rng.choice(boundaries),
                    rng.randrange(boundaries[0], boundaries[3]),
                    rng.randrange(boundaries[-1]),
                ]
            )
            origin = rng.randrange(len(donor_bytes))
            size = rng.choice([0, 1, 9, 129, 137, 161, 169, 600])
            replacement = rng.choice(
                [rng.randbytes(size), bytes(size), donor_bytes[origin:][:size], *sample.records]
            )
            data = (
                data[:offset]
                + replacement
                + data[offset + rng.choice([0, len(replacement), size]) :]
            )
        verdict, records = read_data(path, data)
        assert (verdict == "complete") == (data == sample.data)
        assert all(payload == PAYLOADS[index] for index, payload in records)
        independent_result = independent_reader.read_bundle(
            data, containers.SIGNER.public_key, containers.RECIPIENT.to_bytes()
        )
        assert (verdict, records) == independent_result
        assert (
            containers.is_intact_bundle(path)
            == independent_reader.verify_bundle(data, containers.SIGNER.public_key)[2]
        )


@pytest.fixture
def long_bundle(path):
    """A version 1 bundle, the offset of a sector, and the records outside that sector."""
    rng = random.Random(2)
    payloads = [rng.randbytes(4000) for _ in range(60)]
    sample, offset = containers.write_sample_bundle(path, payloads, version=1), 30 * 4096
    expected_records = [
        (index, payload)
        for index, payload in enumerate(payloads)
        if sample.get_record_offset(index + 1) <= offset
        or sample.get_record_offset(index) >= offset + 4096
    ]
    assert len(expected_records) == 58
    return sample.data, offset, expected_records


def test_corrupt_sector_loses_only_overlapping_records(path, long_bundle):
    data, offset, expected_records = long_bundle
    assert read_data(path, containers.overwrite_bytes(data, offset, b"\xff" * 4096)) == (
        "damaged",
        expected_records,
    )


def test_unreadable_sector_loses_only_overlapping_records(path, long_bundle, monkeypatch):
    data, offset, expected_records = long_bundle

    monkeypatch.setattr(
        source, "open_regular_file", containers.make_failing_file_class(offset, offset + 4096)
    )
    assert read_data(path, data) == ("damaged", expected_records)


def test_marker_across_window_boundary_is_found(path, sample):
    for gap in range(source._WINDOW_BYTES - 5, source._WINDOW_BYTES + 1):
        data = sample.header_block + bytes(gap) + sample.data[sample.get_record_offset(0) :]
        assert read_data(path, data) == ("damaged", list(enumerate(PAYLOADS)))


def test_intact_bundle_needs_two_signature_checks(path, version, monkeypatch):
    data = containers.write_sample_bundle(path, [bytes(4000)] * 60, version=version).data
    calls, original = [], framing.is_valid_signature
    monkeypatch.setattr(
        framing, "is_valid_signature", lambda *args: calls.append(args) or original(*args)
    )
    assert verify_data(path, data)[:2] == ("complete", 60)
    assert len(calls) == 2


def test_nested_forgeries_are_hashed_at_most_twice(path, sample, monkeypatch):
    forged = pack_record_header(containers.parse_header(sample), 100_000) * 10_000
    sizes, original = [], framing._hash_record
    monkeypatch.setattr(
        framing,
        "_hash_record",
        lambda *arguments: sizes.append(len(arguments[1])) or original(*arguments),
    )
    report = verify_data(
        path, sample.header_block + forged + sample.data[sample.get_record_offset(0) :]
    )
    assert report[:2] == ("damaged", 3)
    assert len(forged) < sum(sizes) < 2.3 * len(forged)


def test_reading_uses_constant_memory(path):
    path.write_bytes(containers.write_sample_bundle(path, [bytes(50_000)] * 100).data)
    tracemalloc.start()
    try:
        with BundleReader(path) as bundle:
            assert sum(1 for _ in containers.decrypt_bundle(bundle).iter_payloads()) == 100
        assert tracemalloc.get_traced_memory()[1] < 1_500_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("length", [framing.MAX_PAYLOAD_BYTES + 1, 2**32 - 1])
def test_oversized_record_is_rejected_within_memory_limit_without_numpy(path, sample, length):
    header = containers.parse_header(sample)
    if length < 1 << 30:
        start = (
            sample.header_block
            + framing.pack_record(
                header, containers.SIGNER, 0, False, header.chain_hash, bytes(length + 16)
            )[0]
        )
    else:
        start = sample.header_block + pack_record_header(header, length)
    path.write_bytes(
        start + sample.final_record.lstrip(b"\0")[: framing.get_record_overhead(header.version)]
    )
    code = (
        "from edge.bundle.reader import BundleReader\n"
        "print(*BundleReader(sys.argv[1]).verify_signatures(None)[:2], 'numpy' in sys.modules)"
    )
    assert containers.run_with_resource_limits(code, path) == "damaged 0 False\n"


def test_each_verdict_raises_its_error_type(path, sample):
    verify_data(path, sample.data).raise_for_verdict()
    with BundleReader(path) as bundle, pytest.raises(WrongKeyError) as caught:
        bundle.verify_signatures(containers.OTHER_SIGNER.public_key).raise_for_verdict()
    assert compute_fingerprint(containers.SIGNER.public_key) in str(caught.value)
    assert compute_fingerprint(containers.OTHER_SIGNER.public_key) in str(caught.value)
    with pytest.raises(IncompleteError, match="interrupted or the file was cut") as caught:
        verify_data(path, sample.data[:-1]).raise_for_verdict()
    assert "--partial" in caught.value.hint
    with pytest.raises(DamagedError, match=f"after byte {sample.get_record_offset(1)}"):
        verify_data(path, sample.reorder_records(0, 2)).raise_for_verdict()


def test_missing_header_raises_on_use(path, sample):
    headless = bytes(sample.get_record_offset(0)) + sample.data[sample.get_record_offset(0) : -1]
    for data, error in (b"", IncompleteError), (headless, DamagedError):
        path.write_bytes(data)
        with BundleReader(path) as bundle, pytest.raises(error):
            containers.decrypt_bundle(bundle)


def test_other_file_types_are_reported(path, tmp_path):
    with pytest.raises(LmicError, match="No such file"):
        BundleReader(path)
    with pytest.raises(LmicError, match="directory"):
        BundleReader(tmp_path)
    for data, cause in (b"fLaC" * 2000, "not a bundle"), (framing.MAGIC + b"\7", "version 7"):
        with pytest.raises(InputError, match=cause):
            verify_data(path, data)


def test_wrong_key_error_names_both_fingerprints(path, sample):
    path.write_bytes(sample.data)
    other = RecipientKey.generate()
    fingerprints = ".*".join(
        compute_fingerprint(key.public_key) for key in (containers.RECIPIENT, other)
    )
    with BundleReader(path) as bundle, pytest.raises(WrongKeyError, match=fingerprints):
        bundle.unwrap_file_key(other)


@pytest.mark.parametrize("fault", ["signer", "simulated", "commitment", "ephemeral key"])
def test_resigned_header_does_not_decrypt(path, sample, fault):
    original_header = containers.parse_header(sample)
    signer = containers.OTHER_SIGNER if fault == "signer" else containers.SIGNER
    prefix = original_header.prefix[:9] + bytes([fault != "simulated"]) + original_header.bundle_id
    prefix += signer.public_key + original_header.prefix[58:]
    wrapped = containers.overwrite_bytes(
        original_header.wrapped_key, 1088, bytes(32 if fault == "ephemeral key" else 0)
    )
    commitment = bytes(32) if fault == "commitment" else original_header.key_commitment
    header = framing.Header.create_signed(prefix, wrapped, commitment, signer)
    assert (
        verify_data(
            path,
            containers.build_signed_bundle(
                header, containers.extract_ciphertexts(sample), signer
            ).data,
        ).verdict
        == "complete"
    )
    with BundleReader(path) as bundle, pytest.raises(DamagedError, match="signed again"):
        containers.decrypt_bundle(bundle)


def test_undecryptable_record_is_reported_after_the_others(path, sample):
    first, *other_ciphertexts = containers.extract_ciphertexts(sample)
    path.write_bytes(
        containers.build_signed_bundle(
            containers.parse_header(sample), [containers.flip_bit(first, 0), *other_ciphertexts]
        ).data
    )
    records = []
    with BundleReader(path) as bundle, pytest.raises(DamagedError, match="only 2 of its 3"):
        records.extend(containers.iter_indexed_records(bundle))
    assert records == list(enumerate(PAYLOADS))[1:]


def test_modification_after_verification_is_detected(path, long_bundle):
    data, offset, _ = long_bundle
    path.write_bytes(data)
    with BundleReader(path) as bundle:
        assert bundle.verify_signatures(containers.SIGNER.public_key).verdict == "complete"
        path.write_bytes(containers.flip_bit(data, offset))
        with pytest.raises(DamagedError, match="only 59 of its 60"):
            list(containers.iter_indexed_records(bundle))


def test_file_key_decrypts_only_its_bundle(path, sample):
    path.write_bytes(sample.data)
    with BundleReader(path) as bundle:
        file_key = bundle.unwrap_file_key(containers.RECIPIENT)
        assert [
            payload for _, payload in bundle.create_decryptor(file_key).iter_payloads()
        ] == PAYLOADS
    path.unlink()
    path.write_bytes(containers.write_sample_bundle(path, PAYLOADS).data)
    with BundleReader(path) as bundle, pytest.raises(WrongKeyError, match="another bundle"):
        bundle.create_decryptor(file_key)


def test_reading_from_offset_skips_earlier_spans(path, version, monkeypatch):
    rng = random.Random(3)
    payloads = [rng.randbytes(rng.randrange(6000)) for _ in range(200)]
    sample = containers.write_sample_bundle(path, payloads, version=version)
    path.write_bytes(sample.data)
    expected_payloads = [
        (sample.get_record_offset(index), payload) for index, payload in enumerate(payloads)
    ]
    window_offsets, original = [], source.FileSource._load_window
    with BundleReader(path) as bundle:
        decryptor = containers.decrypt_bundle(bundle)
        monkeypatch.setattr(
            source.FileSource,
            "_load_window",
            lambda *arguments: window_offsets.append(arguments[1]) or original(*arguments),
        )
        for start in (
            1,
            expected_payloads[150][0],
            expected_payloads[150][0] + 1,
            expected_payloads[-1][0] + 1,
            10**9,
        ):
            window_offsets.clear()
            assert list(decryptor.iter_payloads(start)) == [
                pair for pair in expected_payloads if pair[0] >= start
            ]
            assert min(window_offsets, default=start) > start - 130_000


def test_damage_without_lost_records_is_reported_as_lossless(path, sample):
    for data in (
        containers.flip_bit(sample.data, 2000),
        sample.data + b"\n",
        sample.reorder_records(0, 1, 1, 2),
    ):
        report = verify_data(path, data)
        assert (report.verdict, report.has_all_records) == ("damaged", True)
        assert "no audio was lost" in report.message and "plays all" in report.make_error().hint
    for data in sample.reorder_records(0, 1), sample.data[: sample.get_record_offset(3)]:
        report = verify_data(path, data)
        assert not report.has_all_records and "no audio" not in report.message


@pytest.fixture
def multi_span_sample(path, monkeypatch):
    """A bundle of 400 records in 15 spans."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    return containers.write_sample_bundle(path, [bytes(4400)] * 400)


def verify_ends(path, data, signer=containers.SIGNER.public_key):
    path.write_bytes(data)
    with BundleReader(path) as bundle:
        return bundle.verify_ends(signer)


@pytest.mark.slow
def test_verify_ends_matches_full_scan_when_only_the_ends_differ(path, multi_span_sample):
    data, rng = multi_span_sample.data, random.Random(4)
    variants = [data, data[:-1], data + b"\n", containers.flip_bit(data, 30), data[:9000], b""]
    for distance in 1, 1400, 7000, *rng.sample(range(1, 250_000), 20):
        variants += [data[:-distance], containers.flip_bit(data, len(data) - distance)]
    variants.append(multi_span_sample.reorder_records(*range(399)))
    variants.append(data[:-500_000] + bytes(500_000))
    for variant in variants:
        assert verify_ends(path, variant) == verify_data(path, variant)
    assert verify_ends(path, data, containers.OTHER_SIGNER.public_key).verdict == "unknown-signer"


def test_verify_ends_of_short_bundle_is_full_scan(path, sample):
    for data in sample.data, sample.data[:-1], sample.reorder_records(0, 2):
        assert verify_ends(path, data) == verify_data(path, data)


@pytest.mark.parametrize(("cut_size", "verdict"), [(0, "complete"), (50_000, "incomplete")])
def test_seek_does_not_read_the_middle(path, multi_span_sample, monkeypatch, cut_size, verdict):
    data, get_offset = multi_span_sample.data, multi_span_sample.get_record_offset
    path.write_bytes(data[: len(data) - cut_size])
    read_offsets = []

    class TracingFile(io.FileIO):
        def read(self, size):
            read_offsets.append(self.tell())
            return super().read(size)

    monkeypatch.setattr(source, "open_regular_file", TracingFile)
    with BundleReader(path) as bundle:
        assert bundle.verify_ends(None).verdict == verdict
        records = containers.decrypt_bundle(bundle).iter_records(get_offset(10), True)
        assert [next(records).record_index for _ in range(3)] == [10, 11, 12]
    assert read_offsets
    assert not [offset for offset in read_offsets if get_offset(90) < offset < get_offset(270)]


@pytest.mark.parametrize(
    ("fault", "missing_index"),
    [("removed", 50), ("swapped", 50), ("early final record", 50), ("first removed", 0)],
)
def test_consecutive_read_stops_at_missing_record(path, multi_span_sample, fault, missing_index):
    records, final_record = multi_span_sample.records, multi_span_sample.final_record
    changed_records = {
        "removed": records[:50] + records[51:],
        "swapped": [*records[:50], records[51], records[50], *records[52:]],
        "early final record": [*records[:50], final_record, *records[50:]],
        "first removed": records[1:],
    }[fault]
    path.write_bytes(multi_span_sample._replace(records=changed_records).data)
    indices = []
    with BundleReader(path) as bundle:
        found = containers.decrypt_bundle(bundle).iter_records(require_consecutive=True)
        with pytest.raises(DamagedError, match=f"record {missing_index} is missing"):
            indices.extend(record.record_index for record in found)
    assert indices == list(range(missing_index))


def test_consecutive_read_stops_at_undecryptable_record(path, sample):
    ciphertexts = containers.extract_ciphertexts(sample)
    ciphertexts[1] = containers.flip_bit(ciphertexts[1], 0)
    path.write_bytes(
        containers.build_signed_bundle(containers.parse_header(sample), ciphertexts).data
    )
    with BundleReader(path) as bundle, pytest.raises(DamagedError, match="1 cannot be decrypted"):
        list(containers.decrypt_bundle(bundle).iter_records(require_consecutive=True))
