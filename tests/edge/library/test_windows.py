"""Windows cover the audio, end in pauses, and read no more input than they need."""

import itertools

import numpy as np

from edge.library.recognizer import SAMPLE_RATE
from edge.library.windows import WINDOW_SECONDS, split_windows


def test_windows_end_in_pauses_and_cover_input():
    samples = np.random.default_rng(0).standard_normal(620 * SAMPLE_RATE, np.float32)
    for start_seconds in 20, 293, 588:
        samples[start_seconds * SAMPLE_RATE : (start_seconds + 1) * SAMPLE_RATE] *= 0.1
    windows = list(split_windows(np.array_split(samples, 777)))
    assert (np.cumsum(list(map(len, windows))) // SAMPLE_RATE).tolist() == [293, 588, 620]
    np.testing.assert_array_equal(np.concatenate(windows), samples)


def test_input_is_not_read_ahead():
    counter = itertools.count()
    next(split_windows(np.zeros(SAMPLE_RATE, np.float32) for _ in counter))
    assert next(counter) == WINDOW_SECONDS + 1
