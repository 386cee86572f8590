"""Tests of concurrent decoding: its order, its bounded read-ahead, and equal results."""

import itertools
import threading

import numpy as np
import pytest

from edge.bundle.reader import BundleReader
from edge.playback.blocks import iter_stored_blocks
from edge.playback.decoder import decode_blocks, iter_decoded_blocks
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.playback.prefetch import map_prefetched
from tests.support.device import load_speech
from tests.support.faults import disable_validation, make_frame_corrupter, record_samples


def test_results_keep_order_when_later_item_finishes_first():
    third_started = threading.Event()

    def wait_for_third(item):
        if item == 2:
            third_started.set()
        return item, item == 0 or third_started.wait(timeout=30)

    assert list(map_prefetched(wait_for_third, range(4), 2)) == [(i, True) for i in range(4)]


def test_first_result_needs_no_other_item():
    items = itertools.count()
    assert next(map_prefetched(str, items, 2)) == "0"
    assert next(items) == 1


def test_read_ahead_is_bounded():
    items = itertools.count()
    assert list(itertools.islice(map_prefetched(str, items, 2), 3)) == ["0", "1", "2"]
    assert next(items) == 5


def test_worker_error_is_raised_at_its_item():
    results = map_prefetched(int, ["1", "invalid", "3"], 2)
    assert next(results) == 1
    with pytest.raises(ValueError, match="invalid"):
        next(results)


def test_batches_equal_single_blocks(device, tmp_path):
    """The second batch has a block that needs parity, and a last block of one exposure."""
    recorder = disable_validation(device.create_recorder(wrap_rig=make_frame_corrupter({20}))[0])
    seconds = (32 * recorder.mode.frames_per_slot + 5) / 50
    path = record_samples(recorder, load_speech(seconds), tmp_path / "b.lmic").path
    with BundleReader(path) as reader:
        bundle = DecryptedBundle(reader, device.key)
        expected_blocks = [
            next(decode_blocks(bundle, [block])) for block in iter_stored_blocks(bundle)
        ]
        actual_blocks = list(iter_decoded_blocks(bundle))
    assert [len(block.demodulation_results) for block in actual_blocks] == [16, 18, 1]
    for actual, expected in zip(actual_blocks, expected_blocks, strict=True):
        assert actual.demodulation_results == expected.demodulation_results
        for actual_range, expected_range in zip(
            actual.frame_ranges, expected.frame_ranges, strict=True
        ):
            assert actual_range.is_attested
            np.testing.assert_array_equal(actual_range.codes, expected_range.codes)
