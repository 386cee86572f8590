import json
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.numpy import load_file, save_file
from transformers import DacModel

from models_onnx.codecs import catalog, fetch
from models_onnx.codecs.validation import validate_codec
from models_onnx.errors import ModelError
from tests.models_onnx.seeded_codecs import install_seeded_codec, write_seeded_dac
from tests.models_onnx.streams import SPEECH, run_stream

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.setenv("LMIC_MODELS", str(tmp_path / "models"))
    yield tmp_path / "models"
    shutil.rmtree(tmp_path)  # Full-size models take 700 MB, and pytest keeps old directories.


@pytest.fixture
def source(tmp_path):
    write_seeded_dac(tmp_path / "source")
    return tmp_path / "source"


def install_dac(source, name="dac-16khz"):
    return install_seeded_codec(name, source, SPEECH[:4000])


@torch.inference_mode()
def assert_matches_transformers(source, lengths, name="dac-16khz"):
    install_dac(source, name)
    codec, reference = catalog.load_codec(name), DacModel.from_pretrained(source)
    for length in lengths:
        audio = SPEECH[4000 : 4000 + length]
        latents = run_stream(codec.create_encoder(), audio, [100, 9000])
        codes = codec.quantize_latents(latents)
        decoded = run_stream(codec.create_decoder(), codes, [1, 30])
        expected = reference.encoder(
            torch.from_numpy(np.pad(audio, (0, -length % 320)))[None, None]
        )
        assert np.abs(latents - expected[0].T.numpy()).max() < 2e-4 * expected.abs().max()
        # A near tie may flip a code, and with it the later codes of that frame.
        is_equal = codes == reference.quantizer(expected)[1][0].T.numpy()
        assert np.count_nonzero(~is_equal.all(axis=1)) <= len(codes) // 20
        expected = reference.decode(audio_codes=torch.from_numpy(codes.T)[None]).audio_values[0]
        assert len(decoded) == 320 * len(codes) == len(expected) + 8
        assert expected.std() > 0.01
        np.testing.assert_allclose(decoded[:-8], expected, atol=1e-4)


def test_full_size_graphs_match_transformers(tmp_path):
    write_seeded_dac(tmp_path / "source", full_size=True)
    assert_matches_transformers(tmp_path / "source", [12345])
    assert catalog.load_codec("dac-16khz").get_quantizer_directions().shape == (96, 1024)


def test_graphs_match_transformers_at_chunk_boundaries(source):
    assert_matches_transformers(source, [1, 320, 8320, 8640, 8641, 40000])
    validate_codec(catalog.load_codec("dac-16khz"))


@torch.inference_mode()
def test_24_khz_graphs_match_transformers(tmp_path):
    reference = write_seeded_dac(tmp_path / "source", sample_rate=24000)
    assert_matches_transformers(tmp_path / "source", [12345], "dac-24khz")
    codec = catalog.load_codec("dac-24khz").with_bit_rate(6)
    codes = codec.quantize_latents(codec.create_encoder().process_all(SPEECH[:9600]))
    assert codes.shape == (30, 8)
    expected = reference.decode(audio_codes=torch.from_numpy(codes.T)[None]).audio_values[0]
    np.testing.assert_allclose(codec.create_decoder().process_all(codes)[:-8], expected, atol=1e-4)


def test_published_weights_match_transformers():
    weights = try_to_load_from_cache("descript/dac_16khz", fetch.WEIGHTS_FILENAME)
    if not isinstance(weights, str):
        pytest.skip("the published weights are not cached; `lmic-edge models fetch` gets them")
    assert_matches_transformers(Path(weights).parent, [40000])
    fetch.install_codec("dac-16khz", Path(weights).parent, SPEECH)
    decoded = np.concatenate(list(catalog.load_codec("dac-16khz").roundtrip_audio([SPEECH])))
    assert np.corrcoef(decoded, SPEECH)[0, 1] > 0.5


def test_fetched_dac_becomes_default(source):
    assert catalog.get_default_codec_name() == "lite-2"
    with pytest.raises(ModelError, match="not installed") as failure:
        catalog.load_codec("dac-16khz")
    assert "models fetch" in failure.value.hint
    edit_config(source, hop_length=512)
    info = install_dac(source)
    assert (info.hop, info.latent_size, info.codebooks, info.codebook_size) == (320, 256, 12, 1024)
    assert catalog.list_installed_codecs()["dac-16khz"] == info
    assert catalog.get_default_codec_name() == "dac-16khz"
    assert np.linalg.eigvalsh(catalog.load_codec("dac-16khz").get_latent_prior()[1]).min() > 0


def test_random_weights_are_not_installed(source):
    with pytest.raises(ModelError, match="do not reproduce the demo clip"):
        fetch.install_codec("dac-16khz", source, SPEECH)
    assert catalog.get_default_codec_name() == "lite-2"


def edit_config(source, **changes):
    path = source / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(source, bias):
    tensors = load_file(source / "model.safetensors")
    del tensors["decoder.conv1.bias"]
    replacement = {} if bias is None else {"decoder.conv1.bias": np.float32(bias)}
    save_file(tensors | replacement, source / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (partial(edit_config, sampling_rate=44100), "sampling_rate is 44100"),
        (lambda source: (source / "config.json").write_text("<html>"), "cannot read .*config"),
        (lambda source: (source / "config.json").write_text("[" * 10**6), "cannot read .*config"),
        (lambda source: os.truncate(source / "config.json", 1 << 30), "over the limit"),
        (lambda source: (source / "model.safetensors").unlink(), "cannot read .*model"),
        (lambda source: os.truncate(source / "model.safetensors", 10**5), "cannot read .*model"),
        (partial(edit_weights, bias=None), "decoder.conv1.bias"),
        (partial(edit_weights, bias=[np.nan] * 64), "not finite"),
        (partial(edit_weights, bias=[0] * 5), "does not hold the weights of dac-16khz"),
    ],
)
def test_invalid_source_leaves_installed_codec_intact(source, models, damage, cause):
    install_dac(source)
    before = {path: path.read_bytes() for path in models.glob("*/*")}
    damage(source)
    with pytest.raises(ModelError, match=cause):
        install_dac(source)
    assert {path: path.read_bytes() for path in models.glob("*/*")} == before


@pytest.mark.parametrize(
    "filename", ["codec.toml", "encoder.onnx", "quantizer.onnx", "decoder.onnx", "latents.npz"]
)
def test_fetched_codec_is_verified_against_install_hashes(source, models, filename):
    install_dac(source)
    path = models / "dac-16khz" / filename
    data = path.read_bytes()
    path.write_bytes(data.replace(b"16000", b"16001") if filename == "codec.toml" else data[:-1])
    with pytest.raises(ModelError, match=f"{filename} is damaged") as failure:
        catalog.load_verified_codec("dac-16khz")
    assert "fetch dac-16khz --force" in failure.value.hint
    install_dac(source)
    assert catalog.load_verified_codec("dac-16khz").info.sample_rate == 16000


def test_source_inside_install_directory_is_preserved(source, models):
    inside = shutil.copytree(source, models / "dac-16khz")
    assert install_dac(inside) == install_dac(inside)
