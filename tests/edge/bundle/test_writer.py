import errno
import os
import random
import resource
from contextlib import contextmanager
from itertools import pairwise

import pytest

from edge.bundle import framing, parity
from edge.bundle.reader import BundleReader
from edge.bundle.writer import BundleWriter
from edge.errors import DamagedError, InputError, LmicError
from tests import independent_reader
from tests.support import containers


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.lmic"


def create_writer(path, simulated=False):
    return BundleWriter(path, containers.SIGNER, containers.RECIPIENT.public_key, simulated)


@contextmanager
def limit_file_size(size):
    """Make the kernel fail writes beyond `size` bytes of a file, as a full disk does."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("simulated", [False, True])
def test_round_trip(path, simulated):
    with create_writer(path, simulated) as writer:
        writer.append_record(b"spoken words")
    writer.close()
    data = path.read_bytes()
    assert path.stat().st_mode & 0o777 == 0o600
    assert b"spoken" not in data and writer.scrambler_key not in data
    assert (
        independent_reader.derive_file_keys(data, containers.RECIPIENT.to_bytes())[1]
        == writer.scrambler_key
    )
    with BundleReader(path) as bundle:
        assert (bundle.header.version, bundle.header.simulated) == (3, simulated)
        assert bundle.verify_signatures(containers.SIGNER.public_key)[:3] == (
            "complete",
            1,
            len(data),
        )
        decryptor = containers.decrypt_bundle(bundle)
        assert decryptor.scrambler_key == writer.scrambler_key
        assert list(decryptor.iter_payloads()) == [(8192, b"spoken words")]


def test_both_readers_accept_every_version_1_padding(path):
    for size in range(250, 390):
        path.write_bytes(
            data := containers.write_sample_bundle(path, [bytes(size)], version=1).data
        )
        assert containers.read_bundle(path) == ("complete", [(0, bytes(size))])
        assert independent_reader.verify_bundle(data, containers.SIGNER.public_key)[0] == "complete"
        path.unlink()


def test_each_bundle_has_unique_keys(tmp_path):
    with create_writer(tmp_path / "a") as first, create_writer(tmp_path / "b") as second:
        assert first.scrambler_key != second.scrambler_key
        assert first.header.bundle_id != second.header.bundle_id


def test_existing_file_is_not_overwritten(path):
    with create_writer(path) as writer:
        with pytest.raises(LmicError, match="already exists"):
            create_writer(path)
        writer.append_record(b"a")
    assert containers.read_bundle(path) == ("complete", [(0, b"a")])


def test_exception_leaves_bundle_incomplete(path):
    with pytest.raises(KeyError), create_writer(path) as writer:
        writer.append_record(b"a")
        raise KeyError
    with pytest.raises(ValueError, match="closed"):
        writer.append_record(b"b")
    assert containers.read_bundle(path) == ("incomplete", [(0, b"a")])


def test_payload_size_limit(path):
    with create_writer(path) as writer:
        with pytest.raises(InputError, match="over the limit"):
            writer.append_record(bytes(framing.MAX_PAYLOAD_BYTES + 1))
        writer.append_record(bytes(framing.MAX_PAYLOAD_BYTES))
    assert containers.read_bundle(path) == ("complete", [(0, bytes(framing.MAX_PAYLOAD_BYTES))])


def test_failed_creation_leaves_no_file(path):
    with pytest.raises(LmicError, match="cannot write"), limit_file_size(100):
        create_writer(path)
    with pytest.raises(DamagedError, match="public key"):
        BundleWriter(path, containers.SIGNER, containers.RECIPIENT.public_key[:-1], False)
    assert not path.exists()


@pytest.mark.parametrize("is_space_freed", [False, True])
def test_full_disk_keeps_earlier_records(path, is_space_freed):
    writer = create_writer(path)
    writer.append_record(b"a")
    with pytest.raises(LmicError, match="cannot write"), limit_file_size(8600):
        writer.append_record(b"b" * 1000)
    written = path.read_bytes()
    if is_space_freed:
        writer.append_record(b"c")
        writer.close()
        assert containers.read_bundle(path) == (
            "complete",
            list(enumerate([b"a", b"b" * 1000, b"c"])),
        )
    else:
        with pytest.raises(LmicError, match="cannot write"), limit_file_size(8600):
            writer.close()
        assert containers.read_bundle(path) == ("incomplete", [(0, b"a")])
    # No offset ever held two ciphertexts, as a reused nonce would need.
    assert len(written) == 8600 and path.read_bytes().startswith(written)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.EIO, "I/O error")])
def test_close_completes_interrupted_append(path, monkeypatch, failure):
    def raise_failure(_):
        raise failure

    with create_writer(path) as writer, monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_failure)
        with pytest.raises((KeyboardInterrupt, LmicError)):
            writer.append_record(b"a")
    assert containers.read_bundle(path) == ("complete", [(0, b"a")])


@pytest.mark.parametrize("sector_size", [512, 4096])
def test_power_loss_at_any_sync_leaves_authentic_prefix(tmp_path, monkeypatch, sector_size):
    """Each sector that the unsynced write touches is kept, dropped, zeroed or garbled whole."""
    monkeypatch.setattr(parity, "SPAN_BYTES", 4000)
    rng, snapshots, crashed_path = random.Random(sector_size), [], tmp_path / "crashed"
    for trial in range(25):
        path = tmp_path / f"{trial}.lmic"
        payloads = [rng.randbytes(rng.choice([0, 260, 4000]) + rng.randrange(120)) for _ in "abc"]
        monkeypatch.setattr(os, "fsync", lambda _, path=path: snapshots.append(path.read_bytes()))
        snapshots.clear()
        with create_writer(path) as writer:
            end_offsets = [
                writer.append_record(payload) or len(snapshots[-1]) for payload in payloads
            ]
        for before, after in [pair for pair in pairwise(snapshots) if pair[0] != pair[1]] * 4:
            first = len(before) - len(before) % sector_size
            data = after
            for offset in range(first, len(after), sector_size):
                dropped = before[offset:].ljust(sector_size, b"\0")
                replacement = rng.choice(
                    [b"", dropped, bytes(sector_size), rng.randbytes(sector_size)]
                )
                data = containers.overwrite_bytes(data, offset, replacement)
            crashed_path.write_bytes(
                data := data[: rng.choice([None, rng.randint(first, len(data))])]
            )
            verdict, records = containers.read_bundle(crashed_path)
            assert (verdict == "complete") == (data == snapshots[-1])
            # A torn last write can look just like a bad sector at the end of a finished bundle.
            assert verdict == "incomplete" or after == snapshots[-1]
            assert set(records) <= set(enumerate(payloads))
            durable_count = sum(end <= first for end in end_offsets)
            assert records[:durable_count] == list(enumerate(payloads))[:durable_count]


@pytest.mark.parametrize("source", framing.AUDIO_SOURCES)
@pytest.mark.parametrize("sequence_number", [0, 1, framing.MAX_SEQUENCE_NUMBER])
def test_header_stores_source_and_sequence_number(path, source, sequence_number):
    data = containers.write_sample_bundle(
        path, [b"a"], source=source, sequence_number=sequence_number
    ).data
    path.write_bytes(data)
    with BundleReader(path) as bundle:
        assert (bundle.header.source, bundle.header.sequence_number) == (source, sequence_number)
    assert independent_reader.read_origin(data) == (source, sequence_number)


def test_record_proof_binds_commitment_to_signer_and_bundle(path):
    commitment, signer = bytes(range(32)), containers.SIGNER.public_key
    with create_writer(path) as writer:
        writer.append_record(b"a")
        with pytest.raises(ValueError, match="32 bytes, not 31"):
            writer.append_record(b"rejected", commitment[1:])
        writer.append_record(b"b", commitment)
    with BundleReader(path) as bundle:
        decryptor, header_digest = containers.decrypt_bundle(bundle), bundle.header.digest
        empty_proof, proof = (record.proof for record in decryptor.iter_records())
    data = path.read_bytes()
    salt_key = independent_reader.derive_file_keys(data, containers.RECIPIENT.to_bytes())[2]
    assert salt_key == writer.salt_key == decryptor.salt_key and salt_key not in data
    assert (empty_proof.commitment, proof.commitment) == (framing.NO_COMMITMENT, commitment)
    assert proof.is_signed_by(signer, header_digest)
    assert not proof.is_signed_by(containers.OTHER_SIGNER.public_key, header_digest)
    assert not proof.is_signed_by(signer, containers.flip_bit(header_digest, 0))
    for name, value in empty_proof._asdict().items():
        assert not proof._replace(**{name: value}).is_signed_by(signer, header_digest)
