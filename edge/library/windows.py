"""Splits an audio stream at pauses into windows of bounded length, for speech recognition."""

from collections.abc import Iterable, Iterator

import numpy as np

from edge.library.recognizer import SAMPLE_RATE
from models_onnx.arrays import Floats

# Each window's end costs the model up to 30 s of padding, and its length sets the peak memory.
WINDOW_SECONDS = 300
# A window ends in the middle of the interval of lowest energy within its last seconds.
_PAUSE_SEARCH_SAMPLES = 10 * SAMPLE_RATE
_PAUSE_SAMPLES = 3 * SAMPLE_RATE // 10


def split_windows(blocks: Iterable[Floats]) -> Iterator[Floats]:
    """Yield the samples of `blocks` in windows of at most `WINDOW_SECONDS`.

    Nothing is read ahead on another thread. The model's OpenMP threads occupy every core and spin
    at each barrier, so a thread that preempts one of them stalls them all.
    """
    pending_blocks: list[Floats] = []
    pending_count, max_count = 0, WINDOW_SECONDS * SAMPLE_RATE
    for block in blocks:
        pending_blocks.append(block)
        pending_count += len(block)
        while pending_count > max_count:
            samples = np.concatenate(pending_blocks)
            end_index = _find_pause(samples[:max_count])
            pending_blocks, pending_count = [samples[end_index:].copy()], pending_count - end_index
            yield samples[:end_index]
    if pending_count:
        yield np.concatenate(pending_blocks)


def _find_pause(samples: Floats) -> int:
    """Return the index at which the window that starts with `samples` ends."""
    search_start = len(samples) - _PAUSE_SEARCH_SAMPLES
    cumulative_energy = np.cumsum(np.square(samples[search_start:], dtype=np.float64))
    energies = cumulative_energy[_PAUSE_SAMPLES:] - cumulative_energy[:-_PAUSE_SAMPLES]
    return search_start + int(np.argmin(energies)) + _PAUSE_SAMPLES // 2
