"""Tests that parallel decoding equals one continuous stream bit for bit."""

import numpy as np
import pytest

from models_onnx.codecs import catalog
from models_onnx.codecs.parallel import ParallelDecoder


@pytest.mark.parametrize("name", catalog.BUILT_IN_CODECS)
@pytest.mark.parametrize(
    "frame_count", [0, 1, 100, 301, pytest.param(2341, marks=pytest.mark.slow)]
)
def test_samples_equal_continuous_stream(name, frame_count):
    codec, rng = catalog.load_codec(name), np.random.default_rng(frame_count)
    codes = rng.integers(codec.info.codebook_size, size=(frame_count, codec.info.codebooks))
    decoder = ParallelDecoder(codec)
    parts = np.split(codes, np.sort(rng.integers(frame_count + 1, size=5)))
    samples = np.concatenate([*map(decoder.push_rows, parts), decoder.flush_output()])
    np.testing.assert_array_equal(samples, codec.create_decoder().process_all(codes))
