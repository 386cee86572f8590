import io
import json
import os
import random
import tracemalloc
import unicodedata
import zipfile

import numpy as np
import pytest

from edge.errors import DamagedError, WrongKeyError
from edge.keys import erasure, keyfile
from edge.keys.container import MAX_KEY_BYTES
from edge.keys.keyfile import decrypt_key_file, encrypt_key_file, read_plaintext_fingerprint
from models_onnx.errors import LmicError
from tests import independent_reader
from tests.support import containers

ARRAYS = {"psf": np.arange(6, dtype=np.float32).reshape(2, 3).T, "file": np.array("a secret")}
V1_KEY = containers.build_key_file(
    containers.build_zip({"a.npy": containers.build_npy("|u1", (2,), b"ab")})
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "key.npz"


def read_verdict(path, data):
    path.write_bytes(data)
    return containers.read_key(path)[0]


def test_round_trip_with_default_kdf_and_unicode_normalization(path):
    path.write_bytes(
        data := encrypt_key_file(ARRAYS, unicodedata.normalize("NFD", containers.PASSPHRASE))
    )
    for arrays in (
        decrypt_key_file(path, containers.PASSPHRASE).arrays,
        independent_reader.decrypt_key_file(data, containers.PASSPHRASE),
    ):
        np.testing.assert_equal(arrays, ARRAYS)
    assert (
        independent_reader.has_valid_container(data)
        and not decrypt_key_file(path, containers.PASSPHRASE).was_repaired
    )
    with np.load(path, allow_pickle=False) as outer:
        assert list(outer) == ["header", "sealed"]
        header = json.loads(outer["header"].tobytes())
    assert (header["memory_kib"], header["passes"], header["lanes"]) == (65536, 3, 4)
    assert b"psf" not in data and ARRAYS["psf"].tobytes() not in data


def test_encryption_is_randomized():
    assert containers.encrypt_test_key(ARRAYS) != containers.encrypt_test_key(ARRAYS)


def test_wrong_and_short_passphrases(path):
    for short in "", "eleven long":
        with pytest.raises(LmicError, match="shorter than 12"):
            encrypt_key_file(ARRAYS, short)
    path.write_bytes(containers.encrypt_test_key(ARRAYS, "the right words"))
    for passphrase in "The right words", "the right words ", "", "\udcff":
        with pytest.raises(WrongKeyError, match="wrong passphrase"):
            decrypt_key_file(path, passphrase)


def build_random_key(size):
    arrays = {"noise": np.random.default_rng(size).integers(0, 256, size, np.uint8)}
    return arrays, containers.encrypt_test_key(arrays, fingerprint="0123456789abcdef")


def assert_repaired(path, data, arrays):
    path.write_bytes(data)
    decrypted = decrypt_key_file(path, containers.PASSPHRASE)
    assert decrypted.was_repaired
    np.testing.assert_equal(decrypted.arrays, arrays)
    assert read_plaintext_fingerprint(path) == "0123456789abcdef"


@pytest.mark.parametrize("size", [1, 60_000, 70_000])
def test_lost_sector_is_repaired(path, size):
    (arrays, valid_key), rng = build_random_key(size), random.Random(size)
    for offset in [*range(0, len(valid_key), 4096), *rng.sample(range(len(valid_key)), 5)]:
        assert_repaired(
            path,
            containers.overwrite_bytes(valid_key, offset, rng.choice([bytes, rng.randbytes])(4096)),
            arrays,
        )


def test_unreadable_sector_is_repaired(path, monkeypatch):
    arrays, valid_key = build_random_key(20_000)
    for offset in 0, 8192, len(valid_key) // 4096 * 4096:
        monkeypatch.setattr(
            keyfile, "open_regular_file", containers.make_failing_file_class(offset, offset + 4096)
        )
        assert_repaired(path, valid_key, arrays)


@pytest.mark.parametrize("size", [1, 1_100_000])
def test_100_bit_flips_are_repaired(path, size):
    (arrays, valid_key), rng = build_random_key(size), random.Random(size)
    all_offsets, stride = range(len(valid_key)), len(valid_key) // 100 // 64 * 64
    regions = all_offsets, all_offsets[:900], all_offsets[-900:], all_offsets[5::stride]
    for region in regions:
        data = valid_key
        for offset in rng.sample(region, 100):
            data = containers.flip_bit(data, offset, rng.randrange(8))
        assert_repaired(path, data, arrays)
    np.testing.assert_equal(
        independent_reader.decrypt_key_file(data, containers.PASSPHRASE), arrays
    )
    with pytest.raises(WrongKeyError):
        decrypt_key_file(path, "other words entirely")


def test_129_lost_shards_report_damage(path):
    arrays, valid_key = build_random_key(60_000)
    start = 848 + 64 * 10
    assert_repaired(path, containers.overwrite_bytes(valid_key, start, bytes(64 * 128)), arrays)
    for data in (
        containers.overwrite_bytes(valid_key, start, bytes(64 * 129)),
        valid_key[:30_000],
        bytes(9000) + valid_key[9000:],
    ):
        assert read_verdict(path, data) == "damaged"


def test_truncated_repair_data_and_trailing_bytes_are_tolerated(path):
    arrays, valid_key = build_random_key(1000)
    for data in valid_key[:-1], valid_key[:-4096], valid_key + bytes(500):
        assert_repaired(path, data, arrays)
    with pytest.raises(WrongKeyError):
        decrypt_key_file(path, "other words entirely")


def test_compute_message_size_inverts_encoding():
    for boundary in (16 * (64 << n) ** 2 for n in range(3)):
        for size in boundary - 1, boundary, boundary + 1:
            assert (
                erasure.compute_message_size(size + len(erasure.encode_repair_data(bytes(size))))
                == size
            )


def test_v1_requires_only_header_and_ciphertext(path):
    rng, header_end = random.Random(0), 168 + len(containers.build_key_header())
    required_offsets = {*range(168, header_end), *range(header_end + 168, len(V1_KEY) - 134)}
    for offset in range(len(V1_KEY)):
        expected = "damaged" if offset in required_offsets else "healed"
        assert read_verdict(path, containers.flip_bit(V1_KEY, offset, rng.randrange(8))) == expected
        if offset not in required_offsets:
            assert containers.read_key(path, "wrong")[0] == "wrong-passphrase"
        assert read_verdict(path, V1_KEY[:offset]) == (
            "damaged" if offset <= max(required_offsets) else "healed"
        )


def test_v1_opens_without_framing(path):
    with np.load(io.BytesIO(V1_KEY)) as outer:
        members = dict(outer)
    header, ciphertext = (array.tobytes() for array in members.values())
    np.savez_compressed(path, **members)
    random_bytes = random.Random(1).randbytes
    for data in (
        path.read_bytes(),
        bytes(168) + header + bytes(168) + ciphertext + bytes(134),
        random_bytes(9) + header + random_bytes(700) + ciphertext + random_bytes(5000),
    ):
        assert read_verdict(path, data) == "healed"
        assert containers.read_key(path, "wrong")[0] == "wrong-passphrase"
        assert read_plaintext_fingerprint(path) is None


def test_plaintext_fingerprint_is_authenticated(path):
    path.write_bytes(valid_key := build_random_key(1)[1])
    assert read_plaintext_fingerprint(path) == "0123456789abcdef"
    header = valid_key[168:680].replace(b"0123456789abcdef", b"fedcba9876543210")
    members = {b"header.npy": header, b"sealed.npy": valid_key[848:-134]}
    assert read_verdict(path, independent_reader.build_zip_container(members)) == "wrong-passphrase"
    path.write_bytes(containers.encrypt_test_key(ARRAYS))
    assert read_plaintext_fingerprint(path) is None


def test_malformed_headers_are_rejected(path):
    headers = [
        b"",
        b"[]",
        b"1",
        b"{}",
        b"\xff",
        b"[" * 60_000,
        b'{"version": ' + b"9" * 5000 + b"}",
    ]
    for field in json.loads(containers.build_key_header()):
        headers += [
            containers.build_key_header(**{field: invalid_value})
            for invalid_value in (None, True, -1, 0, 1.0, "x", [], {})
        ]
    for header in [
        *headers,
        containers.build_key_header(lanes=2),
        containers.build_key_header(fingerprint=1),
    ]:
        path.write_bytes(containers.build_key_file(containers.build_zip({}), header))
        with pytest.raises(DamagedError, match="malformed"):
            decrypt_key_file(path, containers.PASSPHRASE)


def test_plain_npz_is_rejected(path):
    np.savez(path, shown=np.zeros(3))
    with pytest.raises(DamagedError, match="is not a key"):
        decrypt_key_file(path, containers.PASSPHRASE)


def test_unreadable_arrays_are_not_encrypted():
    with pytest.raises(LmicError, match="over the limit"):
        encrypt_key_file(
            {"psf": np.zeros(MAX_KEY_BYTES - 500, np.uint8)},
            containers.PASSPHRASE,
            kdf_parameters=containers.FAST_KDF_PARAMETERS,
        )
    with pytest.raises(LmicError, match="not a plain array"):
        encrypt_key_file(
            {"when": np.zeros(1, "M8[s]")},
            containers.PASSPHRASE,
            kdf_parameters=containers.FAST_KDF_PARAMETERS,
        )


def test_peak_memory_is_about_twice_key_size(path):
    matrix = np.ones(30 << 20, np.uint8)
    tracemalloc.start()
    try:
        path.write_bytes(
            encrypt_key_file(
                {"matrix": matrix},
                containers.PASSPHRASE,
                kdf_parameters=containers.FAST_KDF_PARAMETERS,
            )
        )
        opened = decrypt_key_file(path, containers.PASSPHRASE).arrays
        assert tracemalloc.get_traced_memory()[1] < 2.3 * matrix.nbytes
    finally:
        tracemalloc.stop()
    assert np.array_equal(opened["matrix"], matrix)


def test_limits_hold_under_a_memory_cap(tmp_path):
    def build_key_with_header(**changes):
        return containers.build_key_file(
            containers.build_zip({}), containers.build_key_header(**changes)
        )

    bomb = containers.build_zip({"a.npy": bytes(MAX_KEY_BYTES + 1)}, zipfile.ZIP_DEFLATED)
    cases = [
        (b"", "over the limit of 67,108,864"),
        (build_key_with_header(memory_kib=(1 << 20) + 1), "memory_kib over the limit"),
        (build_key_with_header(passes=11), "passes over the limit"),
        (build_key_with_header(lanes=9, memory_kib=72), "lanes over the limit"),
        (build_key_with_header(note="x" * 65536), "over the limit of 65,536"),
        (build_key_with_header(memory_kib=1 << 20), "needs 1024 MiB of memory"),
        (containers.build_key_file(bomb), "unpacks to 67,108,865 bytes"),
    ]
    paths = [tmp_path / f"{index}.npz" for index in range(len(cases))]
    for path, (data, _) in zip(paths, cases, strict=True):
        path.write_bytes(data)
    os.truncate(paths[0], 1 << 31)
    code = (
        "from edge.keys.keyfile import LmicError, decrypt_key_file\n"
        "for path in sys.argv[2:]:\n"
        "    try: decrypt_key_file(path, sys.argv[1])\n"
        "    except LmicError as error: print(error)"
    )
    messages = containers.run_with_resource_limits(code, containers.PASSPHRASE, *paths).splitlines()
    for message, (_, cause) in zip(messages, cases, strict=True):
        assert cause in message
