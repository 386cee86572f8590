"""The `demo` command."""

import itertools
import secrets
import shlex
from pathlib import Path

import click

from edge.cli.calibrate import calibrate_with_progress, format_link_summary
from edge.cli.common import PATH_TYPE, json_option, print_result, print_stderr
from edge.cli.record import format_summary, show_recording_progress
from edge.storage.files import require_new_path, translate_os_errors, write_atomically

_OUTPUT_NAMES = ("device", "key.npz", "passphrase.txt", "bundle.lmic", "heard.wav", "stages.png")


@click.command()
@click.argument("audio", type=PATH_TYPE, required=False)
@click.option(
    "--out", type=PATH_TYPE, help="A directory for the results.  [default: demo, demo-2, ...]"
)
@json_option
def demo(audio: Path | None, out: Path | None, as_json: bool) -> None:
    """Calibrate the simulated rig, record AUDIO or a built-in clip, verify, play and draw it."""
    from edge import api
    from edge.config import Config
    from edge.demo.drawing import draw_stages
    from edge.demo.stages import SPEECH_PATH, collect_stages
    from edge.device.state import StateDirectory
    from edge.keys.device_key import DeviceKey
    from edge.record.pipeline import open_recorder, record_source
    from edge.record.signals import StopRequest
    from edge.record.sources import open_file_source
    from models_onnx.codecs import catalog

    if audio and (audio == Path("-") or audio.is_fifo()):
        raise click.UsageError("the demo reads its audio twice, so it needs a file")
    audio_path = audio or SPEECH_PATH
    sample_rate = catalog.load_codec(catalog.get_default_codec_name()).info.sample_rate
    stop = StopRequest()
    # Opened first, so that an unusable file is refused before the calibration.
    audio_source = click.get_current_context().with_resource(
        open_file_source(audio_path, sample_rate, stop)
    )
    candidate_directories = (
        Path("demo" if number == 1 else f"demo-{number}") for number in itertools.count(1)
    )
    output_directory = out or next(name for name in candidate_directories if not name.exists())
    with translate_os_errors("create", output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
    state_path, key_path, passphrase_path, bundle_path, decoded_path, figure_path = (
        output_directory / name for name in _OUTPUT_NAMES
    )
    for name in _OUTPUT_NAMES:
        require_new_path(output_directory / name)

    passphrase = secrets.token_urlsafe(18)
    with write_atomically(passphrase_path) as file:
        file.write(f"{passphrase}\n".encode())
    print_stderr("1/4 Calibrating a simulated rig behind a new secret mask")
    link_metadata = calibrate_with_progress(state_path, key_path, passphrase, "sim", 0)
    print_stderr(f"    {format_link_summary(link_metadata)}")

    print_stderr("2/4 Recording")
    with (
        open_recorder(StateDirectory(state_path), Config()) as recorder,
        show_recording_progress(
            audio_source.reader.duration_seconds if audio_source.reader else None
        ) as on_progress,
    ):
        outcome = record_source(
            recorder, audio_source, [bundle_path], stop, on_progress=on_progress
        )
    for warning in outcome.warnings:
        print_stderr(f"warning: {warning}")
    if outcome.error:
        raise outcome.error
    recorded = outcome.total
    print_stderr(f"    {format_summary(recorded, is_simulated=True)}")

    print_stderr("3/4 Verifying, and recovering the audio from the measurements")
    key = DeviceKey.from_file(key_path, passphrase)
    api.verify(bundle_path, key)
    result = api.play(bundle_path, key, decoded_path)

    print_stderr("4/4 Drawing every stage")
    with write_atomically(figure_path) as file:
        draw_stages(collect_stages(audio_path, bundle_path, key, decoded_path)).save(
            file, "PNG", optimize=True
        )

    key_options = ["--psf", key_path, "--passphrase-file", passphrase_path]
    play_command, ui_command = (
        shlex.join(map(str, ["lmic-edge", *arguments, *key_options]))
        for arguments in (["play", bundle_path], ["ui", output_directory, "--home", state_path])
    )
    text = (
        f"Listen to {decoded_path} and look at {figure_path}. To play the bundle yourself:\n"
        f"  {play_command}\n"
        f"To open it in the browser, and record your own voice there:\n  {ui_command}"
    )
    metadata = result.to_dict() | {
        "out": str(output_directory),
        "optical_seconds": recorded.optical_seconds,
    }
    print_result(as_json, link_metadata | metadata, text)
