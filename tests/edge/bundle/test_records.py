import json
import struct
import zlib
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from edge.bundle.records import (
    Dropout,
    Exposure,
    FallbackRecord,
    Slot,
    StreamInfo,
    Trailer,
    decode_payload,
    encode_payload,
)
from edge.errors import DamagedError, InputError

STREAM_INFO = StreamInfo("exact", 1, 24, "lite", "ab", 16000, 320, 12, 10, "2027-01-01", True)
SIMPLE_PAYLOADS = [
    STREAM_INFO,
    Dropout(5, 7),
    Trailer(9, 1.5, "dark"),
    FallbackRecord(Slot(3, 2, 1), b"codes"),
    replace(STREAM_INFO, normalized=True, codec_revision="0a" * 20),
    FallbackRecord(Slot(3, 2, 2), b"codes", gains=b"\0\1\1\xff"),
]


def make_random_exposure(rng):
    shape = (3, *rng.integers(1, 30, 2))
    counts = rng.integers(-(2**31), 2**31, shape) >> rng.integers(0, 31, shape)
    return Exposure(
        Slot(70000, 17, 300),
        counts,
        rng.normal(size=(4, 2)).astype(np.float32),
        gains=rng.bytes(rng.choice([0, 600])),
    )


def test_payload_round_trip():
    assert [
        decode_payload(encode_payload(payload)) for payload in SIMPLE_PAYLOADS
    ] == SIMPLE_PAYLOADS
    for seed in range(20):
        exposure = make_random_exposure(np.random.default_rng(seed))
        decoded = decode_payload(encode_payload(exposure))
        assert (decoded.slot, decoded.gains) == (exposure.slot, exposure.gains)
        assert np.array_equal(decoded.counts, exposure.counts)
        assert np.array_equal(decoded.ranges, exposure.ranges)


def test_corrupt_payloads_raise_only_lmic_errors():
    rng, rejected_count = np.random.default_rng(0), 0
    for payload in [*SIMPLE_PAYLOADS, make_random_exposure(rng)] * 400:
        record = bytearray(encode_payload(payload))
        record[rng.integers(len(record))] = rng.integers(256)
        rejected_count += 1
        with suppress(DamagedError, InputError):
            decode_payload(bytes(record[: rng.choice([len(record), rng.integers(len(record))])]))
            rejected_count -= 1
    assert rejected_count > 1000


@pytest.mark.parametrize(
    "record",
    [
        b"\x02" + struct.pack(">IBHBBB", 0, 0, 1, 4, 4, 0) + zlib.compress(bytes(1 << 24)),
        b"\x01" + json.dumps(vars(STREAM_INFO) | {"hop": 10**9}).encode(),
        b"\x01" + json.dumps(vars(STREAM_INFO) | {"hop": "320"}).encode(),
        b'\x05{"samples":1,"optical_seconds":NaN,"faults":""}',
        b"\x04" + b"[" * 60000,
        b"\x00" + bytes(20),
        b"\x43" + struct.pack(">IBH", 0, 0, 2) + bytes(3),
        encode_payload(
            replace(make_random_exposure(np.random.default_rng(0)), shift=(float("nan"), 0))
        ),
    ],
    ids=["bomb", "huge", "type", "nan", "nested", "type 0", "short gains", "shift"],
)
def test_malformed_payloads_are_rejected(record):
    with pytest.raises(DamagedError):
        decode_payload(record)
