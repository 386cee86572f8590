"""The recorder warns before recording an analog group that its link cannot carry."""

import warnings
from dataclasses import replace

import pytest

from calibration.signals.patterns import Grid
from edge import api
from edge.link.intelligibility import get_intelligibility_warning, predict_max_group
from edge.link.modes import create_mode
from models_onnx.codecs import catalog
from tests.support.device import SPEECH_PATH, load_speech, run_cli


def make_settings(device, rows, columns, exact_window, analog_window):
    settings = device.key.settings
    return replace(
        settings,
        grid=Grid(rows, columns, 0, 0, 64, 64),
        exact=replace(settings.exact, window=exact_window),
        analog=replace(settings.analog, window=analog_window),
    )


# Field rigs 229, 204 and 224, with the largest group whose measured STOI was at least 0.85.
@pytest.mark.parametrize(
    ("link", "codec_name", "expected_group"),
    [
        ((17, 21, (40, 53), (49, 65)), "lite", 3),
        ((17, 21, (40, 53), (49, 65)), "lite-2", 1),
        ((23, 24, (37, 44), (45, 56)), "lite-2", 2),
        ((19, 31, (27, 40), (42, 56)), "lite", 4),
        ((19, 31, (27, 40), (42, 56)), "lite-2", 3),
    ],
)
def test_predicted_group_matches_measurements(device, link, codec_name, expected_group):
    settings = make_settings(device, *link)
    assert predict_max_group(settings, catalog.load_codec(codec_name)) == expected_group


def test_warning_recommends_exact_mode_if_no_group_fits(device):
    settings, codec = make_settings(device, 9, 9, (20, 20), (24, 24)), catalog.load_codec("lite-2")
    warning = get_intelligibility_warning(create_mode(settings, codec, "analog"), codec)
    assert warning.endswith("; use mode exact")


def test_exact_mode_has_no_warning(device):
    codec = catalog.load_codec("lite-2")
    assert get_intelligibility_warning(create_mode(device.key.settings, codec), codec) is None


@pytest.mark.parametrize(("group", "expects_warning"), [(3, False), (4, True)])
def test_command_and_api_warn_for_large_group(device, tmp_path, group, expects_warning):
    arguments = ["--input", SPEECH_PATH, "--seconds", 0.1, "--home", device.state_directory]
    output_path = tmp_path / "command.lmic"
    process = run_cli("record", *arguments, "--mode", "analog", "--group", group, "-o", output_path)
    assert ("a group of at most 3" in process.stderr) == expects_warning
    with warnings.catch_warnings(record=True, action="always") as caught:
        api.record_array(
            load_speech(0.1),
            16000,
            tmp_path / "api.lmic",
            home=device.state_directory,
            mode="analog",
            group=group,
        )
    assert any("unintelligible" in str(item.message) for item in caught) == expects_warning
