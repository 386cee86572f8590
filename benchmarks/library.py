"""Time the commands on many bundles and on a long one: `python -m benchmarks.library CORPUS`.

Recording the inputs takes far longer than timing the commands, so keep them with --cache.
"""

import itertools
import os
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np

from benchmarks.commands import time_command
from benchmarks.rigs import PASSPHRASE, SAMPLE_RATE, concatenate_corpus, print_table, record_blocks
from edge.config import Config
from edge.device.enrollment import calibrate_device
from edge.device.state import StateDirectory
from edge.record.pipeline import open_recorder, take_first_samples
from models_onnx.arrays import Floats

_CALIBRATION_COUNT = 3
_SPEECH_SECONDS = 600
_SHORT_SECONDS = 2


def record_missing_bundles(
    cache_directory: Path, seed: int, audio_by_path: dict[Path, Iterable[Floats]]
) -> None:
    """Record each bundle that does not exist yet, on the reference rig of `seed`.

    A bundle gets its final name only when it is complete, so an interrupted run can resume.
    """
    state_directory = StateDirectory(cache_directory / f"home-{seed}")
    key_path = cache_directory / "keys" / f"{seed}.npz"
    if not key_path.exists():
        key_path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(seed)
        calibrate_device(state_directory, key_path, PASSPHRASE, "sim", seed, rng=rng)
    temporary_path = cache_directory / "unfinished"
    with open_recorder(state_directory, Config()) as recorder:
        for path, blocks in audio_by_path.items():
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
                temporary_path.unlink(missing_ok=True)
                record_blocks(recorder, blocks, temporary_path)
                temporary_path.rename(path)


def fill_cache(cache_directory: Path, corpus: Path, long_seconds: int, bundle_count: int) -> None:
    """Record a short bundle, a long one, and a directory of one-second bundles for three keys."""
    audio = concatenate_corpus(corpus, _SPEECH_SECONDS)
    long_audio = take_first_samples(itertools.repeat(audio), long_seconds * SAMPLE_RATE)
    record_missing_bundles(
        cache_directory,
        0,
        {
            cache_directory / f"{_SHORT_SECONDS}.lmic": [audio[: _SHORT_SECONDS * SAMPLE_RATE]],
            cache_directory / f"{long_seconds}.lmic": long_audio,
        },
    )
    clips = audio.reshape(-1, SAMPLE_RATE)
    bundle_directory = cache_directory / f"{bundle_count}-bundles"
    for seed in range(_CALIBRATION_COUNT):
        record_missing_bundles(
            cache_directory,
            seed,
            {
                bundle_directory / f"{index}.lmic": [clips[index % len(clips)]]
                for index in range(seed, bundle_count, _CALIBRATION_COUNT)
            },
        )


def list_fast_commands(name: str, seconds: int | None) -> dict[str, str]:
    """Return commands by row label. `seconds` is a bundle's length, or None for a directory."""
    commands = {
        "info": f"info {name}",
        "info --psf": f"info {name} --psf keys",
        "verify": f"verify {name}",
    }
    if seconds:
        span = f"--start {seconds - 1} --end {seconds}"
        commands["play, the last second"] = f"play {name} --psf keys {span} -o {name}-end.wav"
        commands["key grant"] = f"key grant {name} --psf keys -o {name}-grant.npz"
    return commands


def list_slow_commands(name: str, seconds: int | None) -> dict[str, str]:
    """Return the commands that decode every exposure, like `list_fast_commands`."""
    audio_suffix, arrays_suffix = (".wav", ".npz") if seconds else ("-audio/", "-arrays/")
    return {
        "play -o": f"play {name} --psf keys -o {name}{audio_suffix}",
        "export": f"export {name} --psf keys -o {name}{arrays_suffix}",
        "verify --psf": f"verify {name} --psf keys",
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("corpus", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option(
    "--cache",
    "cache_directory",
    type=click.Path(resolve_path=True, path_type=Path),
    help="Keep the recorded inputs in this directory.",
)
@click.option("--seconds", "long_seconds", default=10800, help="The length of the long bundle.")
@click.option("--bundles", "bundle_count", default=2000, help="The number of one-second bundles.")
@click.option("--jobs", "job_count", default=2, help="The number of slow commands run in parallel.")
def main(
    corpus: Path, cache_directory: Path | None, long_seconds: int, bundle_count: int, job_count: int
) -> None:
    short_name, long_name = f"{_SHORT_SECONDS}.lmic", f"{long_seconds}.lmic"
    directory_name = f"{bundle_count}-bundles"
    seconds_by_input = {long_name: long_seconds, directory_name: None, short_name: _SHORT_SECONDS}
    with tempfile.TemporaryDirectory() as work_directory:
        os.chdir(work_directory)
        os.environ.update(LMIC_MODELS="models", LMIC_PASSPHRASE=PASSPHRASE)
        os.environ["LMIC_NEW_PASSPHRASE"] = "the grant's own passphrase"
        cache_directory = cache_directory or Path(work_directory, "cache")
        fill_cache(cache_directory, corpus, long_seconds, bundle_count)
        for name in (*seconds_by_input, "keys"):
            Path(name).symlink_to(cache_directory / name)
        timings = {
            (label, name): time_command(command)
            for name, seconds in seconds_by_input.items()
            for label, command in list_fast_commands(name, seconds).items()
        }
        slow_commands = {
            (label, name): command
            for name, seconds in seconds_by_input.items()
            for label, command in list_slow_commands(name, seconds).items()
        }
        with ThreadPoolExecutor(job_count) as pool:
            slow_timings = pool.map(time_command, slow_commands.values())
            timings.update(zip(slow_commands, slow_timings, strict=True))
        timings["play -o, resumed with nothing left", directory_name] = time_command(
            slow_commands["play -o", directory_name]
        )
    headings = {
        short_name: f"{_SHORT_SECONDS} s",
        long_name: f"{long_seconds:,} s",
        directory_name: f"{bundle_count:,} of 1 s",
    }
    print_table(
        [
            {"command": label}
            | {heading: timings.get((label, name), "") for name, heading in headings.items()}
            for label in dict.fromkeys(label for label, _ in timings)
        ]
    )
    click.echo(f"`play -o`, `export` and `verify --psf` ran {job_count} at a time.")


if __name__ == "__main__":
    main()
