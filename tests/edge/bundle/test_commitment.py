"""Properties of the slot commitment: completeness, binding, hiding and opening size."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from edge.bundle.commitment import (
    Frames,
    Stream,
    commit_slot,
    compute_dropout_flags,
    compute_opening_size,
    create_opening,
    recompute_commitment,
)
from edge.bundle.records import MAX_FRAMES_PER_SLOT, Dropout
from tests import independent_reader
from tests.support.containers import flip_bit

SALT_KEY = bytes(range(32))
STREAM = Stream(bytes(range(16)), False, "microphone", b"\1{}")


def make_slot(frame_count, start_frame=100):
    rng = np.random.default_rng(frame_count)
    flags = (rng.random(frame_count) < 0.3).tolist()
    return Frames(start_frame, rng.integers(1 << 16, size=(frame_count, 3)), flags)


def iter_subranges(indices):
    boundaries = range(indices.start, indices.stop + 1)
    return itertools.starmap(range, itertools.combinations(boundaries, 2))


def list_leaves(slot):
    return list(zip(slot.indices, slot.dropout_flags, slot.codes.tolist(), strict=True))


def split_opening(opening):
    return [opening[offset : offset + 32] for offset in range(0, len(opening), 32)]


@pytest.mark.parametrize("frame_count", [*range(1, 10), 16, 17, 24])
def test_every_range_opens_and_matches_independent_reader(frame_count):
    slot = make_slot(frame_count)
    commitment, leaves = commit_slot(SALT_KEY, STREAM, slot), list_leaves(slot)
    assert commitment == independent_reader.compute_commitment(SALT_KEY, STREAM.to_bytes(), leaves)
    root_seed = independent_reader.derive_root_seed(SALT_KEY, leaves)
    for disclosed in iter_subranges(slot.indices):
        opening, frames = create_opening(SALT_KEY, slot, disclosed), slot.select_range(disclosed)
        assert opening == independent_reader.open_subtree(root_seed, leaves, disclosed)
        assert len(opening) == compute_opening_size(slot.indices, disclosed)
        assert recompute_commitment(STREAM, slot.indices, frames, opening) == commitment


def test_disclosed_frames_may_extend_beyond_slot():
    recording = make_slot(30, start_frame=0)
    slot = recording.select_range(range(10, 20))
    for disclosed in range(30), range(5, 13), range(17, 25):
        opening = create_opening(SALT_KEY, slot, disclosed)
        frames = recording.select_range(disclosed)
        actual = recompute_commitment(STREAM, slot.indices, frames, opening)
        assert actual == commit_slot(SALT_KEY, STREAM, slot)


def test_any_changed_input_changes_commitment():
    slot, disclosed = make_slot(13), range(103, 109)
    opening, frames = create_opening(SALT_KEY, slot, disclosed), slot.select_range(disclosed)
    forged_frames = [replace(frames, codes=frames.codes[::-1])]
    for row, column in np.ndindex(frames.codes.shape):
        codes = frames.codes.copy()
        codes[row, column] ^= 1 << (5 * column + row)
        forged_frames.append(replace(frames, codes=codes))
    for row in range(len(disclosed)):
        flags = [flag != (index == row) for index, flag in enumerate(frames.dropout_flags)]
        forged_frames.append(replace(frames, dropout_flags=flags))
    forged_streams = [
        STREAM._replace(**{name: value})
        for name, value in Stream(bytes(16), True, "file", b"\1{ }")._asdict().items()
    ]
    arguments = [
        (STREAM, slot.indices, frames, opening),
        (STREAM, range(113, 126), replace(frames, start_frame=116), opening),
        *((STREAM, slot.indices, forged, opening) for forged in forged_frames),
        *((forged, slot.indices, frames, opening) for forged in forged_streams),
        *((STREAM, slot.indices, frames, flip_bit(opening, n)) for n in range(len(opening))),
    ]
    assert len(set(itertools.starmap(recompute_commitment, arguments))) == len(arguments)


def test_opening_reveals_no_seed_of_hidden_frames():
    def iter_subtrees(seed, leaves):
        yield seed, {frame_index for frame_index, _, _ in leaves}
        if len(leaves) > 1:
            for child in independent_reader.split_subtree(seed, leaves):
                yield from iter_subtrees(*child)

    slot = make_slot(13)
    leaves = list_leaves(slot)
    covered_frames = dict(
        iter_subtrees(independent_reader.derive_root_seed(SALT_KEY, leaves), leaves)
    )
    for disclosed in iter_subranges(slot.indices):
        values = split_opening(create_opening(SALT_KEY, slot, disclosed))
        assert set().union(*(covered_frames.get(value, ()) for value in values)) == set(disclosed)


def test_equal_frames_have_unrelated_hashes():
    silence = Frames(0, np.zeros((8, 3), int), [False] * 8)
    values = [
        value
        for salt_key in (SALT_KEY, bytes(32))
        for start in (0, 8)
        for value in split_opening(
            create_opening(salt_key, replace(silence, start_frame=start), range(start, start + 1))
        )
    ]
    assert len(set(values)) == len(values) == 16


def test_opening_size_is_logarithmic():
    rng, indices = random.Random(0), range(MAX_FRAMES_PER_SLOT)
    assert compute_opening_size(indices, indices) == 32
    for _ in range(200):
        disclosed = range(*sorted(rng.sample(indices, 2)))
        assert compute_opening_size(indices, disclosed) <= 2 * 10 * 32


def test_invalid_opening_is_rejected():
    slot = make_slot(4)
    opening = create_opening(SALT_KEY, slot, slot.indices)
    for wrong_size in opening[:-1], opening * 2, b"":
        with pytest.raises(ValueError, match="instead of 32"):
            recompute_commitment(STREAM, slot.indices, slot, wrong_size)
    with pytest.raises(ValueError, match="no frame"):
        recompute_commitment(STREAM, range(4), slot, opening)
    with pytest.raises(ValueError, match="4 frames have 3 flags"):
        replace(slot, dropout_flags=[False] * 3)


def test_stream_parsing_is_strict():
    data = STREAM.to_bytes()
    assert Stream.from_bytes(data) == STREAM
    for malformed in data[:17], flip_bit(data, 16, 1), flip_bit(data, 17, 2):
        with pytest.raises(ValueError, match=r"fewer than|invalid"):
            Stream.from_bytes(malformed)


def test_dropout_flags_match_sample_overlap():
    rng, hop, indices = random.Random(1), 8, range(5, 15)
    for _ in range(300):
        dropouts = [Dropout(rng.randrange(140), rng.randrange(1, 30)) for _ in range(2)]
        samples = itertools.chain(*(range(d.start, d.start + d.samples) for d in dropouts))
        flagged_frames = {sample // hop for sample in samples}
        expected = [frame_index in flagged_frames for frame_index in indices]
        assert compute_dropout_flags(dropouts, indices, hop) == expected
    assert compute_dropout_flags([Dropout(16, 0)], range(4), hop) == [False, False, True, False]
    assert compute_dropout_flags([Dropout(0, 2**47)], range(2), hop) == [True, True]
