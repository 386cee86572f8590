"""Hash checks and size limits for model files."""

import hashlib
import io
import os
import shutil
import zipfile

import numpy as np
import onnx
import pytest

from edge import api
from models_onnx import checksums
from models_onnx.anonymizer.voices import VoicePool
from models_onnx.codecs import catalog
from models_onnx.codecs.dequantizer import Dequantizer
from models_onnx.errors import ModelError
from models_onnx.graphs.streaming import open_session
from tests.support.device import SPEECH_PATH

CODEC_FILENAMES = ["codec.toml", "encoder.onnx", "quantizer.onnx", "decoder.onnx", "latents.npz"]


@pytest.fixture
def package_copy(tmp_path, monkeypatch):
    """Substitute a writable copy for the packaged models."""
    directory = shutil.copytree(checksums.PACKAGE_DIRECTORY, tmp_path / "package")
    monkeypatch.setattr(checksums, "PACKAGE_DIRECTORY", directory)
    return directory


@pytest.fixture
def custom_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LMIC_MODELS", str(tmp_path / "models"))
    return shutil.copytree(catalog.get_codec_directories()["lite"], tmp_path / "models/custom")


def corrupt_file(path):
    """Change the contents of `path`, leaving a graph or a description loadable."""
    data = bytearray(path.read_bytes())
    if path.suffix == ".toml":
        data = data.replace(b"16000", b"16001")
    else:
        start = len(data) // 2
        data[start : start + 8] = bytes(8)
    assert data != path.read_bytes()
    path.write_bytes(data)


def test_pinned_hashes_cover_every_packaged_model_file():
    paths = [
        path
        for path in checksums.PACKAGE_DIRECTORY.rglob("*")
        if path.suffix in (".onnx", ".npz", ".toml")
    ]
    assert len(paths) == sum(map(len, checksums.PINNED_SHA256.values()))
    for path in paths:
        actual = hashlib.sha256(path.read_bytes()).hexdigest()
        assert checksums.get_pinned_hashes(path.parent)[path.name] == actual


@pytest.mark.parametrize(
    "relative_path",
    [
        *(f"codecs/lite-2/{name}" for name in CODEC_FILENAMES),
        "admm/levels.onnx",
        "admm/latent.onnx",
    ],
)
def test_corrupt_packaged_file_prevents_recording(device, tmp_path, package_copy, relative_path):
    corrupt_file(package_copy / relative_path)
    with pytest.raises(ModelError, match=f"{relative_path} is damaged") as failure:
        api.record_file(
            SPEECH_PATH, tmp_path / "b.lmic", home=device.state_directory, codec="lite-2"
        )
    assert "reinstall" in failure.value.hint
    assert not (tmp_path / "b.lmic").exists()


@pytest.mark.parametrize("filename", CODEC_FILENAMES)
@pytest.mark.parametrize("damage", [corrupt_file, os.unlink])
def test_listing_reports_damaged_builtin_codec(package_copy, filename, damage):
    damage(package_copy / "codecs/lite" / filename)
    codecs = catalog.list_installed_codecs()
    assert isinstance(codecs["lite"], ModelError) and filename in str(codecs["lite"])
    assert codecs["lite-2"].name == "lite-2"


def test_playback_verifies_only_the_files_that_it_loads(package_copy):
    directory = package_copy / "codecs/lite"
    corrupt_file(directory / "encoder.onnx")
    assert (
        len(catalog.load_codec("lite").create_decoder().process_all(np.zeros((2, 12), int))) == 640
    )
    corrupt_file(directory / "decoder.onnx")
    for load in (catalog.load_codec("lite").create_decoder, lambda: Dequantizer(directory, 256)):
        with pytest.raises(ModelError, match=r"decoder\.onnx is damaged"):
            load()


def test_each_file_is_hashed_once(package_copy, monkeypatch):
    hashed_paths, file_digest = [], hashlib.file_digest

    def record_digest(file, algorithm):
        hashed_paths.append(file.name)
        return file_digest(file, algorithm)

    monkeypatch.setattr(hashlib, "file_digest", record_digest)
    for _ in range(2):
        codec = catalog.load_verified_codec("lite")
        codec.create_encoder()
        codec.compute_decoding_sha256(["decoder.onnx"])
    assert len(hashed_paths) == len(set(hashed_paths)) == 9


@pytest.mark.parametrize(
    ("filename", "load"),
    [("synthesiser.onnx", lambda path: open_session(path, 1)), ("voices.npz", VoicePool.from_file)],
)
def test_corrupt_anonymizer_file_is_rejected(package_copy, filename, load):
    path = package_copy / "anonymizer/weights" / filename
    corrupt_file(path)
    with pytest.raises(ModelError, match=f"{filename} is damaged"):
        load(path)


def test_export_manifest_permits_retrained_packaged_model(package_copy):
    path = package_copy / "admm/levels.onnx"
    original = path.read_bytes()
    path.write_bytes(b"retrained")
    checksums.write_manifest(path.parent, [path.name])
    checksums.verify_packaged_file(path)
    path.write_bytes(original)  # Reinstallation leaves the manifest behind.
    checksums.verify_packaged_file(path)
    corrupt_file(path)
    with pytest.raises(ModelError, match="is damaged"):
        checksums.verify_packaged_file(path)


@pytest.mark.parametrize("name", ["custom", "dac-16khz"])
@pytest.mark.parametrize("filename", CODEC_FILENAMES[1:])
@pytest.mark.slow
def test_codec_without_manifest_is_pinned_at_first_use(custom_directory, name, filename):
    directory = custom_directory.rename(custom_directory.with_name(name))
    catalog.load_verified_codec(name)
    corrupt_file(directory / filename)
    with pytest.raises(ModelError, match=f"{filename} is damaged"):
        catalog.load_verified_codec(name)


@pytest.mark.parametrize("method", ["new weights_sha256", "delete manifest", "rename"])
def test_custom_codec_files_can_be_replaced(custom_directory, method):
    catalog.load_verified_codec("custom")
    with (custom_directory / "decoder.onnx").open("ab") as file:
        file.write(b"\x32\x01!")  # A doc_string field.
    if method == "rename":
        custom_directory = custom_directory.rename(custom_directory.with_name("renamed"))
    elif method == "delete manifest":
        (custom_directory / checksums.MANIFEST_FILENAME).unlink()
    else:
        path = custom_directory / "codec.toml"
        path.write_text(path.read_text().replace('sha256 = "', 'sha256 = "new'))
    catalog.load_verified_codec(custom_directory.name)
    corrupt_file(custom_directory / "decoder.onnx")
    with pytest.raises(ModelError, match="is damaged"):
        catalog.load_verified_codec(custom_directory.name)


def write_zip_bomb(path):
    np.savez_compressed(path, mean=np.zeros(65 << 20, np.uint8))


def write_false_header(path):
    header = io.BytesIO()
    fields = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("covariance.npy", header.getvalue())


def replace_with_fifo(path):
    path.unlink()
    os.mkfifo(path)


def set_metadata(path, **changes):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {p.key: p.value for p in model.metadata_props} | changes)
    onnx.save(model, path)


def add_huge_state(path):
    model = onnx.load(path)
    state = onnx.helper.make_tensor_value_info("huge", onnx.TensorProto.FLOAT, [10**6, 10**6])
    model.graph.input.append(state)
    model.graph.output.append(state)
    onnx.save(model, path)


@pytest.mark.parametrize(
    ("filename", "damage", "cause"),
    [
        ("latents.npz", write_zip_bomb, "over the limit of 67,108,864"),
        ("latents.npz", write_false_header, "does not match its size"),
        ("latents.npz", lambda path: os.truncate(path, 1 << 30), "over the limit"),
        ("latents.npz", lambda path: np.savez(path, directions=np.ones(9000)), "9000 rows"),
        ("latents.npz", replace_with_fifo, "not a regular file"),
        ("codec.toml", lambda path: os.truncate(path, 1 << 30), "over the limit of 16,384"),
        ("codec.toml", lambda path: path.write_text("a = " + "[\n" * 5000), "cannot read"),
        ("codec.toml", lambda path: path.write_text("a." * 5000 + "a = 1"), "limit of 1024"),
        ("codec.toml", replace_with_fifo, "not a regular file"),
        ("decoder.onnx", lambda path: os.truncate(path, 3 << 30), "over the limit"),
        ("encoder.onnx", lambda path: set_metadata(path, delay="9" * 12), "over the limit"),
        ("encoder.onnx", lambda path: set_metadata(path, frames="0"), "limit is 1 to 4096"),
        ("encoder.onnx", add_huge_state, "over the limit"),
    ],
)
def test_file_over_limit_is_rejected(custom_directory, filename, damage, cause):
    damage(custom_directory / filename)
    with pytest.raises(ModelError, match=cause) as failure:
        catalog.load_verified_codec("custom").get_latent_prior()
    assert filename in str(failure.value)
