from pathlib import Path

import numpy as np
import pytest
import soundfile

from edge import api
from edge.device.state import StateDirectory
from tests.support.device import (
    PASSPHRASE,
    SPEECH_PATH,
    apply_codec_round_trip,
    load_speech,
    run_cli_json,
)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda key: api.verify("b.lmic", "key.npz"), "key"),
        (lambda key: api.verify(None), "bundle"),
        (lambda key: api.verify("b.lmic", signer=b"device.pub"), "signer"),
        (lambda key: api.verify("b\0.lmic"), "bundle"),
        (lambda key: api.open_key("key.npz", b"bytes"), "passphrase"),
        (lambda key: api.play("b.lmic", Path("key.npz"), "a.wav"), "key"),
        (lambda key: api.play("b.lmic", key, "a.wav", overwrite="no"), "overwrite"),
        (lambda key: api.play("b.lmic", key, "a.wav", anonymize=True, voice=1), "voice"),
        (lambda key: api.record_file(np.zeros(9), "b.lmic"), "audio"),
        (lambda key: api.record_file(SPEECH_PATH, "b.lmic", mode="analog", group="2"), "group"),
        (lambda key: api.record_file(SPEECH_PATH, "b.lmic", channel="left"), "channel"),
        (lambda key: api.record_array([0.0], 16000, "b.lmic"), "samples"),
        (lambda key: api.record_array(np.zeros(9), 16e3, "b.lmic"), "sample_rate"),
        (lambda key: api.calibrate("key.npz", PASSPHRASE, seed="1"), "seed"),
        (lambda key: api.describe("b.lmic", "key.npz"), "key"),
        (lambda key: api.stream("b.lmic", key, start="1:30"), "start"),
        (lambda key: api.play("b.lmic", key, "a.wav", end="1:30"), "end"),
    ],
)
def test_type_error_names_argument(device, call, name):
    with pytest.raises(api.InputError, match=f"`{name}` of"):
        call(device.key)


def test_calibrate_record_and_stream(tmp_path, device, calibration, monkeypatch):
    mask = StateDirectory(device.state_directory).load_enrollment().mask
    monkeypatch.setattr("edge.device.enrollment.generate_mask", lambda *_: mask)
    monkeypatch.setattr("edge.device.enrollment.calibrate_rig", lambda *_: calibration[1])
    home, bundle, samples = tmp_path / "home", tmp_path / "b.lmic", load_speech(2)
    metadata = api.calibrate(
        f"{tmp_path}/keys/", PASSPHRASE, home=home, rig="sim", seed=device.seed
    )
    [key_path] = (tmp_path / "keys").iterdir()
    assert key_path.match(f"key-????-??-??-{metadata['key']}.npz") and metadata["out"] == str(
        key_path
    )
    api.record_array(np.stack([0 * samples, samples], 1), 16000, bundle, home=home, channel=2)
    key = api.open_key(key_path, PASSPHRASE)
    assert api.describe(bundle, key) == run_cli_json("info", bundle, "--psf", key_path)
    assert "started" not in api.describe(bundle)

    audio = api.stream(bundle, key)
    assert (audio.sample_rate, audio.findings) == (16000, None)
    blocks = list(audio)
    np.testing.assert_array_equal(
        np.concatenate(blocks), apply_codec_round_trip(samples, "lite-2", 16)
    )
    assert len(blocks) > 1 and audio.findings.optics_match
    excerpt_samples = np.concatenate(list(api.stream(bundle, key, start=0.5, end=1)))
    np.testing.assert_array_equal(excerpt_samples, np.concatenate(blocks)[8000:16000])
    api.play(bundle, key, tmp_path / "part.wav", start=0.5, end=1)
    np.testing.assert_allclose(soundfile.read(tmp_path / "part.wav")[0], excerpt_samples, atol=2e-5)

    for start, end in [(-1, 1), (1, 1), (np.nan, 1), (np.inf, None)]:
        with pytest.raises(api.InputError):
            api.stream(bundle, key, start=start, end=end)
    bundle.write_bytes(bundle.read_bytes()[:-9000])
    with pytest.raises(api.IncompleteError):
        api.stream(bundle, key)
