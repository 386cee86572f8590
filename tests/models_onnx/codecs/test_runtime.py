import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from models_onnx.codecs import catalog
from models_onnx.codecs.runtime import Codec
from models_onnx.errors import ModelError
from tests.models_onnx.streams import SPEECH, run_stream

seeded = settings(max_examples=15, deadline=None, derandomize=True, database=None)


@pytest.fixture(scope="module")
def lite():
    return catalog.load_codec("lite-2").with_bit_rate(12)


@pytest.fixture
def codec_copy(tmp_path):
    return shutil.copytree(catalog.get_codec_directories()["lite-2"], tmp_path / "lite-2")


@seeded
@given(st.integers(0, 30000), st.lists(st.integers(0, 30000), max_size=6))
@example(0, [])
@example(1, [0, 1])
@example(16000, [3200, 3200, 6399])
def test_output_is_independent_of_input_splits(lite, length, split_indices):
    audio, frame_split_indices = SPEECH[:length], sorted(index // 320 for index in split_indices)
    latents = run_stream(lite.create_encoder(), audio)
    codes = lite.quantize_latents(latents)
    decoded = run_stream(lite.create_decoder(), codes)
    frame_count = -(-length // 320)
    assert (latents.shape, codes.shape, decoded.shape) == (
        (frame_count, 256),
        (frame_count, 24),
        (frame_count * 320,),
    )
    assert np.array_equal(run_stream(lite.create_encoder(), audio, split_indices), latents)
    assert np.array_equal(
        np.vstack([*map(lite.quantize_latents, np.split(latents, frame_split_indices))]), codes
    )
    assert np.array_equal(run_stream(lite.create_decoder(), codes, frame_split_indices), decoded)
    roundtrip_output = np.concatenate(
        list(lite.roundtrip_audio(np.split(audio, sorted(split_indices))))
    )
    assert np.array_equal(roundtrip_output, decoded[:length])


def test_near_tie_code_is_independent_of_batch_position(lite):
    latents = run_stream(lite.create_encoder(), SPEECH)
    low, high = latents[:100], latents[100:200]
    for _ in range(30):
        middle = (low + high) / 2
        same = (lite.quantize_latents(middle) == lite.quantize_latents(low)).all(
            axis=1, keepdims=True
        )
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    assert (lite.quantize_latents(low) != lite.quantize_latents(high)).any(axis=1).all()
    assert np.array_equal(
        [lite.quantize_latents(frame[None])[0] for frame in high], lite.quantize_latents(high)
    )


def test_output_is_independent_of_thread_count(lite):
    single_threaded, multi_threaded = (
        codec.roundtrip_audio([SPEECH])
        for codec in (lite, catalog.load_codec("lite-2", thread_count=2).with_bit_rate(12))
    )
    assert np.array_equal(
        np.concatenate(list(single_threaded)), np.concatenate(list(multi_threaded))
    )


def test_encoder_latency_is_under_300_ms(lite):
    encoder, frame_count, pending_counts = lite.create_encoder(), 0, []
    for start in range(0, 16000, 80):
        frame_count += len(encoder.push_rows(SPEECH[start : start + 80]))
        pending_counts.append(start + 80 - frame_count * 320)
    assert max(pending_counts) < 0.3 * 16000


def test_decoding_needs_only_decoder_graph(lite, codec_copy):
    (codec_copy / "encoder.onnx").unlink()
    (codec_copy / "quantizer.onnx").unlink()
    codes = np.arange(240).reshape(10, 24)
    assert np.array_equal(
        run_stream(Codec(codec_copy).with_bit_rate(12).create_decoder(), codes),
        run_stream(lite.create_decoder(), codes),
    )


@pytest.mark.parametrize("name", ["codec.toml", "encoder.onnx", "decoder.onnx", "latents.npz"])
def test_truncated_file_is_named_in_error(codec_copy, name):
    (codec_copy / name).write_bytes((codec_copy / name).read_bytes()[:100])
    with pytest.raises(ModelError, match=name) as failure:
        codec = Codec(codec_copy)
        codec.get_latent_prior()
        list(codec.roundtrip_audio([SPEECH]))
    assert "reinstall" in failure.value.hint


@pytest.mark.parametrize("name", ["../lite", "/", "", "lite/", "LITE", "\x1b[2J", "x" * 10000])
def test_codec_name_cannot_select_path(name):
    with pytest.raises(ModelError, match="no codec named") as failure:
        catalog.load_codec(name)
    assert str(failure.value).isprintable() and len(str(failure.value)) < 100


def test_running_codec_imports_no_onnx_or_torch():
    script = (
        f"import sys; from models_onnx.codecs import catalog;"
        f"catalog.{catalog.list_installed_codecs.__name__}();"
        f"print('numpy' in sys.modules); codec = catalog.{catalog.load_codec.__name__}('lite');"
        f"list(codec.{Codec.roundtrip_audio.__name__}([[0.0]]));"
        "print({'torch', 'onnx'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["False", "set()"]
