"""A check of a codec through the command line."""

import soundfile

from edge import api
from tests.support.device import load_speech, run_cli, run_cli_json


def record_and_compare(device, directory, *codec_options):
    """Record a clip, assert that exact playback equals the round trip, and return the JSON."""
    clip, bundle = directory / "clip.wav", directory / "exact.lmic"
    soundfile.write(clip, load_speech(0.7), 16000)
    result = run_cli_json(
        "record", "--input", clip, "--home", device.state_directory, "-o", bundle, *codec_options
    )
    assert api.play(bundle, device.key, directory / "decoded.wav").optics_match
    rate_options = ["--kbps", result["kbps"]]
    run_cli(
        "models", "roundtrip", clip, "-o", directory / "codec.wav", *codec_options, *rate_options
    )
    assert (directory / "decoded.wav").read_bytes() == (directory / "codec.wav").read_bytes()
    return result
