"""The codec output does not depend on the block sizes that a file or microphone delivers."""

import numpy as np
import pytest

from models_onnx.codecs import catalog

SAMPLES = np.random.default_rng(0).uniform(-0.3, 0.3, 32000).astype(np.float32)


@pytest.fixture(scope="module")
def codec():
    return catalog.load_codec(catalog.LITE)


def run_stream(stream, rows, chunk_count):
    return np.concatenate(
        [*map(stream.push_rows, np.array_split(rows, chunk_count)), stream.flush_output()]
    )


def encode_and_decode(codec, samples, chunk_count):
    codes = codec.quantize_latents(run_stream(codec.create_encoder(), samples, chunk_count))
    return run_stream(codec.create_decoder(), codes, chunk_count)


@pytest.mark.parametrize(("length", "padded_length"), [(1, 320), (31992, 32000), (32000, 32000)])
def test_roundtrip_keeps_final_samples(codec, length, padded_length):
    """https://github.com/descriptinc/descript-audio-codec/issues/37"""
    assert len(encode_and_decode(codec, SAMPLES[:length], 1)) == padded_length


def test_output_does_not_depend_on_chunk_length(codec):
    """https://github.com/descriptinc/descript-audio-codec/issues/39"""
    np.testing.assert_array_equal(
        encode_and_decode(codec, SAMPLES, 47), encode_and_decode(codec, SAMPLES, 1)
    )
