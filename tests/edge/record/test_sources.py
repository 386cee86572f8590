"""Track selection through the recording pipeline."""

import pytest

from edge import api
from tests.support.audio_files import TrackSpec, mux_tracks, write_to_file
from tests.support.device import load_speech, run_cli


def test_record_file_selects_track_and_warns_of_skipped_track(device, tmp_path):
    tracks = [
        TrackSpec(load_speech(0.25), "pcm_s16le"),
        TrackSpec(load_speech(1), "pcm_mulaw"),
        TrackSpec(load_speech(0.5), "pcm_s16le"),
    ]
    path = write_to_file(tmp_path, mux_tracks("mov", tracks).replace(b"ulaw", b"zzzz"))
    with pytest.warns(UserWarning, match="skipped audio track 2") as caught:
        mixed = api.record_file(path, tmp_path / "mixed.lmic", home=device.state_directory)
    first = api.record_file(path, tmp_path / "first.lmic", home=device.state_directory, track=1)
    assert (mixed.audio_seconds, first.audio_seconds) == (0.5, 0.25)
    assert caught[0].filename == __file__


def test_track_option_requires_input(device):
    assert (
        "--track needs --input"
        in run_cli(
            "record", "--track", 1, "--home", device.state_directory, expected_exit_code=2
        ).stderr
    )
