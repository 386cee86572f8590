"""Recording and playback with the published codecs, which have seeded weights here."""

import shutil

import numpy as np
import pytest
import soundfile

from edge import api
from edge.bundle.reader import BundleReader
from edge.playback.decoder import iter_decoded_blocks
from edge.playback.decrypted_bundle import DecryptedBundle
from models_onnx.codecs import catalog
from models_onnx.codecs.loudness import normalize_clip
from models_onnx.codecs.validation import validate_codec
from tests.models_onnx.recording import record_and_compare
from tests.models_onnx.seeded_codecs import (
    install_seeded_codec,
    write_seeded_dac,
    write_seeded_xcodec,
)
from tests.models_onnx.streams import SPEECH
from tests.support.device import load_speech

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def models_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("LMIC_MODELS", str(tmp_path / "models"))
    yield
    shutil.rmtree(tmp_path)  # Full-size DAC takes 700 MB, and pytest keeps old directories.


@pytest.mark.parametrize(
    ("name", "write_model", "sample_rate", "kbps"),
    [
        ("dac-16khz", lambda directory: write_seeded_dac(directory, full_size=True), 16000, (6, 6)),
        (
            "dac-24khz",
            lambda directory: write_seeded_dac(directory, sample_rate=24000),
            24000,
            (18, 23),
        ),
        ("xcodec", write_seeded_xcodec, 16000, (4, 4)),
    ],
)
def test_published_codec_records_and_plays_in_both_modes(
    device, tmp_path, name, write_model, sample_rate, kbps
):
    write_model(tmp_path / "hub")
    install_seeded_codec(name, tmp_path / "hub", SPEECH)
    assert catalog.get_default_codec_name() == ("dac-16khz" if name == "dac-16khz" else "lite-2")
    validate_codec(catalog.load_codec(name))
    assert kbps[0] <= record_and_compare(device, tmp_path, "--codec", name)["kbps"] <= kbps[1]
    output_info = soundfile.info(tmp_path / "decoded.wav")
    assert (output_info.samplerate, output_info.duration) == (sample_rate, 0.7)

    samples, path = load_speech(0.3), tmp_path / "analog.lmic"
    api.record_array(
        samples, sample_rate, path, home=device.state_directory, codec=name, mode="analog"
    )
    with BundleReader(path) as bundle:
        readings = [
            r
            for b in iter_decoded_blocks(DecryptedBundle(bundle, device.key))
            for r in b.demodulation_results.values()
        ]
    codec, latents = catalog.load_codec(name), np.vstack([reading.latents for reading in readings])
    expected = codec.create_encoder().process_all(normalize_clip(samples, codec.info))
    # Seeded latents do not follow their prior, so recovery is approximate. Chance would give 0.
    # Analog mode transmits only the subspace that the quantizer reads: 96 of DAC's 1024 dimensions.
    basis = np.linalg.qr(codec.get_quantizer_directions().T)[0]
    centered = [((x - codec.get_latent_prior()[0]) @ basis).ravel() for x in (expected, latents)]
    assert np.corrcoef(centered)[0, 1] > 0.5
    assert api.play(path, device.key, tmp_path / "analog.wav").optics_match
