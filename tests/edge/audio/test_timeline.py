import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.audio.timeline import AudioBlock, Gap, Timeline


def generate_tone(times):
    return np.sin(2 * np.pi * 50 * times)


def capture_buffers(indices, get_delay=lambda index: 0, flagged=(), rate=48000, drift=1):
    """Return the blocks for the 50 ms buffers at `indices` of a tone that starts at 100 s."""
    timeline, blocks = Timeline(16000), []
    for index in indices:
        samples = generate_tone(index / 20 + np.arange(rate // 20) / rate)
        buffer = AudioBlock(100 + index / 20 * drift + get_delay(index), rate, samples)
        blocks += timeline.add_buffer(buffer, index in flagged)
    return blocks + timeline.finish_run()


@pytest.mark.parametrize("rate", [8000, 16000, 44100, 48000])
def test_callback_jitter_does_not_shift_timestamps(rate):
    blocks = capture_buffers(range(100), lambda index: index % 7 * 0.05, rate=rate)
    assert sum(map(len, blocks)) == 5 * 16000
    for block in blocks[1:-1]:
        times = block.time + np.arange(len(block)) / 16000
        np.testing.assert_allclose(block.samples, generate_tone(times), atol=2e-3)


@pytest.mark.parametrize("flagged", [[13], []], ids=["reported", "unreported"])
def test_lost_buffers_produce_one_gap(flagged):
    blocks = capture_buffers([*range(10), *range(13, 100)], flagged=flagged)
    assert [len(block) for block in blocks if isinstance(block, Gap)] == [2400]
    assert [block.end_time for block in blocks[:-1]] == pytest.approx([b.time for b in blocks[1:]])
    assert blocks[-1].end_time == pytest.approx(105)


@pytest.mark.parametrize("drift", [0.999, 1.001])
def test_clock_drift_produces_no_gaps(drift):
    blocks = capture_buffers(range(4000), rate=8000, drift=drift)
    assert not any(isinstance(block, Gap) for block in blocks)
    assert blocks[-1].end_time == pytest.approx(100 + 200 * drift, abs=0.003)


@settings(derandomize=True, max_examples=50)
@given(st.floats(allow_nan=False) | st.floats(9, 12), st.sampled_from([AudioBlock, Gap]))
def test_block_splits_at_timestamp(timestamp, block_type):
    times = 10 + np.arange(16) / 16
    block = block_type(10, 16, times)
    before, after = block.slice_until(timestamp), block.slice_from(timestamp)
    assert before.samples.tolist() == times[times < timestamp].tolist()
    assert after.samples.tolist() == times[times >= timestamp].tolist()
    assert (before.end_time, after.end_time, type(after)) == (after.time, 11, block_type)
