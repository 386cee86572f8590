"""Custom codecs, through the command line."""

import shutil

import onnx
import pytest

from edge import api
from models_onnx.codecs import catalog
from tests.models_onnx.recording import record_and_compare
from tests.support.device import SPEECH_PATH, run_cli_json


@pytest.fixture(autouse=True)
def models_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LMIC_MODELS", str(tmp_path / "models"))
    return tmp_path / "models"


@pytest.fixture
def custom_directory(models_directory):
    """Copy `lite` without changing the name in its codec.toml."""
    return shutil.copytree(catalog.get_codec_directories()["lite"], models_directory / "my codec")


def edit_description(directory, old, new):
    path = directory / "codec.toml"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_custom_codec_takes_directory_name(device, tmp_path, custom_directory):
    edit_description(custom_directory, "reach_frames = 16\n", "")
    assert record_and_compare(device, tmp_path, "--codec", "my codec")["codec"] == "my codec"
    assert run_cli_json("models", "list")["codecs"][-1]["name"] == "my codec"
    shutil.rmtree(custom_directory)
    with pytest.raises(api.ModelError, match="no codec named 'my codec'"):
        api.play(tmp_path / "exact.lmic", device.key, tmp_path / "again.wav")


def remove_metadata(directory):
    model = onnx.load(directory / "encoder.onnx")
    del model.metadata_props[:]
    onnx.save(model, directory / "encoder.onnx")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / "codec.toml").unlink(), "cannot read .*codec.toml"),
        (lambda f: edit_description(f, "hop = 320\n", ""), "'hop' is missing"),
        (lambda f: edit_description(f, "hop = 320", "hop = 320\nhops = 1"), "'hops' is unknown"),
        (lambda f: edit_description(f, "hop = 320", 'hop = "320"'), "hop must be a whole number"),
        (lambda f: edit_description(f, "= 16000", "= 0"), "sample_rate must be from 8000"),
        (lambda f: edit_description(f, "hop = 320", "hop = 512"), r"encoder.onnx turns \[3200\]"),
        (lambda f: edit_description(f, "codebooks = 12", "codebooks = 9"), "quantizer.onnx turns"),
        (
            lambda f: edit_description(f, "size = 1024", "size = 512"),
            "codes outside a codebook_size of 512",
        ),
        (
            lambda f: edit_description(f, "frames = 16", "frames = 3"),
            "further away than reach_frames",
        ),
        (lambda f: (f / "decoder.onnx").unlink(), "cannot read .*decoder.onnx"),
        (lambda f: shutil.copy(f / "encoder.onnx", f / "decoder.onnx"), "decoder.onnx turns"),
        (remove_metadata, "encoder.onnx cannot stream"),
    ],
)
def test_invalid_codec_prevents_recording(device, tmp_path, custom_directory, damage, cause):
    damage(custom_directory)
    with pytest.raises(api.ModelError, match=cause):
        api.record_file(
            SPEECH_PATH, tmp_path / "b.lmic", home=device.state_directory, codec="my codec"
        )
    assert not (tmp_path / "b.lmic").exists()


def test_invalid_description_is_listed_as_broken(custom_directory):
    edit_description(custom_directory, "hop = 320", "hop = ")
    listed = run_cli_json("models", "list")
    assert [codec["name"] for codec in listed["codecs"]] == ["lite", "lite-2"]
    assert "codec.toml" in listed["broken"]["my codec"]
