"""Tests of the recording counter."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from edge.device.sequence import NOT_NUMBERED, SequenceCounter
from edge.device.state import StateDirectory
from edge.doctor.state import check_sequence_counter
from edge.errors import LmicError


def test_concurrent_recorders_get_consecutive_numbers(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        numbers = pool.map(lambda _: SequenceCounter(tmp_path).allocate_number(), range(24))
    assert sorted(numbers) == list(range(1, 25))


def test_only_last_number_can_be_released(tmp_path):
    counter = SequenceCounter(tmp_path)
    counter.release_number(NOT_NUMBERED)
    first, second = counter.allocate_number(), counter.allocate_number()
    counter.release_number(first)
    assert counter.read_last_number() == 2
    counter.release_number(second)
    assert counter.allocate_number() == 2


def test_bit_flip_never_gives_wrong_number(tmp_path):
    counter = SequenceCounter(tmp_path)
    valid = b'{"last_number": 417, "copy": 417}'
    for bit_index in range(8 * len(valid)):
        corrupt = (int.from_bytes(valid) ^ 1 << bit_index).to_bytes(len(valid))
        counter.path.write_bytes(corrupt)
        assert counter.allocate_number() in (NOT_NUMBERED, 418)
    counter.path.write_bytes(valid)
    assert counter.allocate_number() == 418


@pytest.mark.parametrize("text", ["", "[]", '{"last_number": -1, "copy": -1}', "[" * 300])
def test_damaged_counter_is_kept_and_reported(tmp_path, text):
    state = StateDirectory(tmp_path)
    state.sequence_counter.path.write_text(text)
    assert state.sequence_counter.allocate_number() == NOT_NUMBERED
    assert state.sequence_counter.path.read_text() == text
    with pytest.raises(LmicError, match=r"sequence\.json"):
        check_sequence_counter(state)


def test_exhausted_counter_gives_no_number(tmp_path):
    counter = SequenceCounter(tmp_path)
    counter.path.write_text('{"last_number": 4294967294, "copy": 4294967294}')
    assert [counter.allocate_number() for _ in range(2)] == [2**32 - 1, NOT_NUMBERED]


def test_read_only_directory_gives_no_number(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert SequenceCounter(tmp_path).allocate_number() == NOT_NUMBERED
    with pytest.raises(LmicError, match="not numbered"):
        check_sequence_counter(StateDirectory(tmp_path))
