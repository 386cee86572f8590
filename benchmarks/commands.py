"""Time every command as a whole process: `python -m benchmarks.commands CORPUS`."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import soundfile

from benchmarks.rigs import PASSPHRASE, SAMPLE_RATE, concatenate_corpus, print_table

_PROGRAM = str(Path(sys.executable).with_name("lmic-edge"))
_WAV_HEADER_BYTES = 44
_SAMPLE_BYTES = 2
_REPEAT_COUNT = 3
# Longer audio is timed only once, and not in analog mode.
_MAX_SHORT_SECONDS = 60
_EXCERPT_SECONDS = 30
_FAST_COMMANDS = ("--help", "models list", "key info", "key passwd", "key signer")
# A child's peak memory starts at its parent's, so a small intermediate process runs the command.
MEASURE_SCRIPT = """
import os, subprocess, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start_time, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def time_command(command: str, repeat_count: int = 1) -> str:
    """Run `lmic-edge COMMAND`, and format the wall time and peak memory of the median run."""
    runs = []
    for _ in range(repeat_count):
        process = subprocess.run(
            [sys.executable, "-c", MEASURE_SCRIPT, _PROGRAM, *command.split()],
            capture_output=True,
            text=True,
        )
        if process.returncode:
            raise click.ClickException(
                f"`{command}` failed with exit code {process.returncode}:\n{process.stderr}"
            )
        runs.append(tuple(map(float, process.stdout.split())))
    seconds, peak_kib = sorted(runs)[repeat_count // 2]
    timing = f"{seconds:.2f} s, {peak_kib * 1024 / 1e6:.0f} MB"
    click.echo(f"{command}: {timing}", err=True)
    return timing


def time_first_sample(bundle_name: str, start_seconds: float) -> float:
    """Return the time until `play --start` writes its first sample to standard output."""
    start_time = time.perf_counter()
    command = f"play {bundle_name} --psf key.npz --start {start_seconds} -o -"
    with subprocess.Popen([_PROGRAM, *command.split()], stdout=subprocess.PIPE) as process:
        output = process.stdout and process.stdout.read(_WAV_HEADER_BYTES + _SAMPLE_BYTES)
        seconds = time.perf_counter() - start_time
        process.kill()
    if not output or len(output) <= _WAV_HEADER_BYTES:
        raise click.ClickException(f"`{command}` wrote no samples")
    return seconds


def time_audio_commands(corpus: Path, seconds: int, skipped: tuple[str, ...]) -> dict[str, str]:
    """Time the commands that process `seconds` of audio, in the current directory.

    A command is left out if its label contains one of `skipped`. An existing bundle is reused.
    """
    wav, bundle = f"{seconds}.wav", f"{seconds}.lmic"
    soundfile.write(wav, concatenate_corpus(corpus, seconds), SAMPLE_RATE)
    is_short = seconds <= _MAX_SHORT_SECONDS
    timings = {}
    if not Path(bundle).exists():
        timings["record --input, with the simulator"] = time_command(
            f"record --input {wav} -o {bundle}"
        )
    latencies = [time_first_sample(bundle, tenths * seconds / 10) for tenths in range(10)]
    timings["play --start, to the first sample"] = f"{min(latencies):.2f} to {max(latencies):.2f} s"
    with_key, output = f"{bundle} --psf key.npz", "-o decoded.wav --force"
    span = f"--start {max(seconds - _EXCERPT_SECONDS, 0)} --end {seconds}"
    commands = {
        "play -o": f"play {with_key} {output}",
        "play --anonymize -o": f"play {with_key} --anonymize {output}",
        "verify --psf": f"verify {with_key}",
        "verify": f"verify {bundle}",
        "info": f"info {bundle}",
        "info --psf": f"info {with_key}",
        "export": f"export {with_key} -o arrays.npz --force",
        f"excerpt, up to {_EXCERPT_SECONDS} s": f"excerpt {with_key} {span} -o quote.wav --force",
        "verify, of that excerpt": "verify quote.wav",
        "models roundtrip": f"models roundtrip {wav} {output}",
    }
    for label, command in commands.items():
        if not any(word in label for word in skipped):
            is_fast = is_short or label.startswith("info")
            timings[label] = time_command(command, _REPEAT_COUNT if is_fast else 1)
    if is_short:
        Path(analog_bundle := f"analog-{bundle}").unlink(missing_ok=True)
        timings["record --mode analog --group 4"] = time_command(
            f"record --input {wav} -o {analog_bundle} --mode analog --group 4"
        )
        timings["play -o, analog"] = time_command(f"play {analog_bundle} --psf key.npz {output}")
    return timings


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("corpus", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--seconds", "durations", multiple=True, default=[2, 600], help="A length to time.")
@click.option("--skip", "skipped", multiple=True, help="Leave out the rows with this in the label.")
@click.option(
    "--cache",
    "cache_directory",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keeps the calibration and the bundles, whose commands are then timed only once.",
)
def main(
    corpus: Path, durations: tuple[int, ...], skipped: tuple[str, ...], cache_directory: Path | None
) -> None:
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = cache_directory or Path(temporary_directory)
        work_directory.mkdir(parents=True, exist_ok=True)
        os.chdir(work_directory)
        os.environ.update(LMIC_HOME="home", LMIC_MODELS="models", LMIC_PASSPHRASE=PASSPHRASE)
        os.environ["LMIC_NEW_PASSPHRASE"] = PASSPHRASE
        repeat_counts = {}
        if not Path("key.npz").exists():
            repeat_counts = dict.fromkeys(
                ["calibrate-psf --rig sim --seed 1", "demo", "models fetch whisper-base"], 1
            )
        repeat_counts |= dict.fromkeys(_FAST_COMMANDS, _REPEAT_COUNT)
        print_table(
            [
                {"command": f"`{command}`", "time, peak memory": time_command(command, count)}
                for command, count in repeat_counts.items()
            ]
        )
        columns = {
            f"{seconds:,} s of audio": time_audio_commands(corpus, seconds, skipped)
            for seconds in durations
        }
    labels = dict.fromkeys(label for timings in columns.values() for label in timings)
    print_table(
        [
            {"command": label}
            | {heading: timings.get(label, "") for heading, timings in columns.items()}
            for label in labels
        ]
    )


if __name__ == "__main__":
    main()
