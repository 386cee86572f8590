"""The `record` command."""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from edge.cli.common import PATH_TYPE, home_option, json_option, print_result, print_stderr
from edge.cli.progress import create_progress_bar, set_progress
from edge.storage.files import require_new_path

if TYPE_CHECKING:
    from edge.record.block_writer import Recorded

channel_option = click.option(
    "--channel",
    type=click.IntRange(0),
    metavar="N",
    help="Take only this channel, counted from 1. 0 mixes them.",
)
track_option = click.option(
    "--track",
    type=click.IntRange(1),
    metavar="N",
    help="Read only this audio track of the file, counted from 1.  [default: mix all tracks]",
)
kbps_option = partial(click.option, "--kbps", type=click.FloatRange(0), metavar="N")


@click.command()
@click.option(
    "--input", "source", type=PATH_TYPE, help="An audio file or -, in place of the microphone."
)
@channel_option
@track_option
@click.option("--seconds", type=click.FloatRange(0.001, 604800), help="Stop after this much audio.")
@click.option(
    "--mode",
    type=click.Choice(["exact", "analog"]),
    default="exact",
    show_default=True,
    help="Error-protected codes, or the paper's gray latent frames.",
)
@click.option("--group", type=click.IntRange(1, 4), help="Analog: show G x G frames at a time.")
@click.option("--codec", help="An installed codec, in place of the configured one.")
@kbps_option(help="The bit rate.  [default: the highest that the link sustains]")
@click.option(
    "-o", "--out", type=PATH_TYPE, help="The new bundle.  [default: in the recordings directory]"
)
@home_option
@json_option
def record(
    source: Path | None,
    channel: int | None,
    track: int | None,
    seconds: float | None,
    mode: str,
    group: int | None,
    codec: str | None,
    kbps: float | None,
    out: Path | None,
    home: Path,
    as_json: bool,
) -> None:
    """Record the microphone, until Ctrl-C, or a file."""
    if group is not None and mode != "analog":
        raise click.UsageError("--group needs --mode analog")
    if track is not None and source is None:
        raise click.UsageError("--track needs --input")
    if seconds is not None and math.isnan(seconds):
        raise click.UsageError("--seconds must be a number, not nan")
    if out == Path("-"):
        raise click.UsageError("a bundle is synced record by record, so it must go to a file")
    if out is not None:
        require_new_path(out)

    from edge.config import load_config
    from edge.device.state import StateDirectory
    from edge.link.intelligibility import get_intelligibility_warning
    from edge.record.pipeline import (
        create_bundle_path,
        iter_numbered_paths,
        open_recorder,
        record_source,
    )
    from edge.record.signals import StopRequest, handle_stop_signals
    from edge.record.sources import open_file_source, open_microphone_source
    from edge.record.throughput import measure_throughput

    config, stop = load_config(home), StopRequest()
    with ExitStack() as stack:
        recorder = stack.enter_context(
            open_recorder(StateDirectory(home), config, codec, mode, group or 1, kbps)
        )
        if link_warning := get_intelligibility_warning(recorder.mode, recorder.codec):
            print_stderr(f"warning: {link_warning}")
        sample_rate = recorder.codec.info.sample_rate
        directory = config.recording.resolve_directory(home)
        recorder.require_free_space((out or create_bundle_path(directory)).parent)
        paths = (
            iter_numbered_paths(out)
            if out
            else map(create_bundle_path, itertools.repeat(directory))
        )
        # The handlers stay until the result is printed, since a signal may be repeated.
        click.get_current_context().with_resource(handle_stop_signals(stop.handle_signal))
        if source is None:
            measure_throughput(recorder, home)
            microphone_channel = config.audio.channel if channel is None else channel
            audio = stack.enter_context(
                open_microphone_source(
                    config.audio.microphone, sample_rate, microphone_channel, stop
                )
            )
            print_stderr("Recording. Press Ctrl-C to stop.")
        else:
            max_seconds = recorder.max_bundle_seconds
            audio = stack.enter_context(
                open_file_source(
                    source,
                    sample_rate,
                    stop,
                    channel=channel,
                    default_channel=config.audio.channel,
                    track=track,
                    max_seconds=math.inf if seconds and seconds <= max_seconds else max_seconds,
                )
            )
        reader = audio.reader
        if reader and reader.channel and channel is None:
            print_stderr(
                f"Taking only channel {reader.channel}, as lmic.toml says; --channel 0 mixes all"
            )
        total_seconds = min(
            filter(None, (seconds, reader.duration_seconds if reader else None)), default=None
        )
        with show_recording_progress(total_seconds) as on_progress:
            outcome = record_source(recorder, audio, paths, stop, seconds, on_progress)

    recorded = outcome.total
    metadata = {
        "bundle": str(recorded.path),
        "bundles": list(map(str, outcome.bundle_paths)),
        "audio_seconds": recorded.audio_seconds,
        "optical_seconds": round(recorded.optical_seconds, 3),
        "exposures": recorded.exposures,
        "rescued_seconds": round(recorded.rescued_seconds, 3),
        "faults": [fault.name.lower() for fault in recorded.faults],
        "bytes": sum(path.stat().st_size for path in outcome.bundle_paths if path.exists()),
        "codec": recorder.codec.info.name,
        "kbps": recorded.kbps,
        "simulated": recorder.rig.simulated,
        "silent": outcome.is_silent,
        "source": recorded.source,
        "sequence_number": recorded.sequence_number or None,
    }
    text = format_summary(recorded, recorder.rig.simulated)
    print_result(as_json, metadata, text + (" It is pure silence." if outcome.is_silent else ""))
    for warning in outcome.warnings:
        print_stderr(f"warning: {warning}")
    if outcome.is_silent:
        remedy = "the input and --channel" if reader else "the microphone with `lmic-edge doctor`"
        print_stderr(f"warning: the recording is pure silence; check {remedy}")
    if outcome.error:
        raise outcome.error


def format_summary(recorded: "Recorded", is_simulated: bool) -> str:
    text = (
        f"Stored {recorded.audio_seconds:.1f} s of audio in {recorded.path} as "
        f"{recorded.exposures} exposures at {recorded.kbps:g} kbit/s, "
        f"in {recorded.optical_seconds:.1f} s of "
        f"{'simulated ' if is_simulated else ''}rig time."
    )
    if recorded.rescued_seconds:
        text += f" {recorded.rescued_seconds:.1f} s are kept as rescue records."
    return text


@contextmanager
def show_recording_progress(total_seconds: float | None) -> Iterator[Callable[["Recorded"], None]]:
    """Yield a callback that advances a progress bar, and warns once of each fault."""
    reported_faults = set()
    with create_progress_bar("Stored", total_seconds, "s") as bar:

        def update_progress(recorded: "Recorded") -> None:
            for fault in recorded.faults:
                if fault not in reported_faults:
                    reported_faults.add(fault)
                    bar.clear()
                    print_stderr(f"warning: {fault}")
            set_progress(bar, recorded.audio_seconds)

        yield update_progress
