import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from calibration.signals.tiling import FrameTiling


def test_frames_fill_rows_first_with_black_gaps_and_padding():
    pictures = FrameTiling(2, 2, 0, 1).tile_frames(np.arange(1, 6).reshape(5, 1, 1))
    assert pictures.tolist() == [[[1, 0, 2], [3, 0, 4]], [[5, 0, 0], [0, 0, 0]]]


@settings(max_examples=50, derandomize=True, database=None, deadline=None)
@given(
    st.builds(FrameTiling, *[st.integers(1, 4)] * 2, *[st.integers(0, 3)] * 2), st.integers(1, 20)
)
def test_split_inverts_tile(tiling, frame_count):
    frames = np.random.default_rng(0).normal(size=(frame_count, 3, 5))
    assert np.array_equal(tiling.split_pictures(tiling.tile_frames(frames))[:frame_count], frames)
