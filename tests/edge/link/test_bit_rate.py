import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edge import api
from edge.link.bit_rate import select_max_sustainable_bit_rate
from models_onnx.codecs import catalog
from tests.support.device import SPEECH_PATH, load_speech, run_cli, run_cli_json

CODEC = catalog.load_codec("lite-2")


@settings(derandomize=True, max_examples=50)
@given(st.floats(0.5, 40))
def test_selects_highest_rate_with_headroom(link_kbps):
    kbps = select_max_sustainable_bit_rate(
        CODEC, lambda codec: link_kbps / codec.info.kbps
    ).info.kbps
    assert kbps == 6 or link_kbps / kbps >= 1.3
    assert kbps == 16 or link_kbps / (kbps + 0.5) < 1.3


def test_constant_throughput_selects_highest_rate():
    assert select_max_sustainable_bit_rate(CODEC, lambda _: 0.05).info.kbps == 16


def test_kbps_option_overrides_config(device, tmp_path):
    home = device.copy_state(tmp_path, "[recording]\nkbps = 9").state_directory
    command = ["record", "--input", SPEECH_PATH, "--seconds", 0.5, "--home", home]
    assert run_cli_json(*command)["kbps"] == 9
    report = run_cli_json(*command, "--kbps", 12.2)
    assert report["kbps"] == api.describe(report["bundle"], device.key)["kbps"] == 12
    assert "6 to 16 kbit/s" in run_cli(*command, "--kbps", 3, expected_exit_code=1).stderr


@pytest.mark.parametrize(("codec", "kbps"), [("lite", 12), ("lite-2", 17), ("lite-2", np.nan)])
def test_unsupported_rate_is_refused(device, tmp_path, codec, kbps):
    with pytest.raises(api.ModelError, match="has no rate"):
        api.record_file(
            SPEECH_PATH, tmp_path / "b.lmic", home=device.state_directory, codec=codec, kbps=kbps
        )
    assert not (tmp_path / "b.lmic").exists()


def test_lower_rate_plays_seeks_and_exports(device, tmp_path):
    audio, bundle = load_speech(2), tmp_path / "b.lmic"
    api.record_array(audio, 16000, bundle, home=device.state_directory, kbps=7.5)
    expected = np.concatenate(list(CODEC.with_bit_rate(7.5).roundtrip_audio([audio])))
    decoded = np.concatenate(list(api.stream(bundle, device.key, start=1.5)))
    np.testing.assert_array_equal(decoded, expected[24000:])
    run_cli("export", bundle, "--psf", device.key_path, "-o", tmp_path / "arrays.npz")
    arrays = np.load(tmp_path / "arrays.npz")
    assert arrays["codes"].shape == (100, 15)
    first_codes = CODEC.quantize_latents(arrays["latents"])[:, 0]
    assert np.mean(first_codes == arrays["codes"][:, 0]) > 0.6
