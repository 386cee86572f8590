"""Time playback beside another checkout: `python -m benchmarks.playback CORPUS --baseline DIR`.

The baseline calibrates, since newer code reads older device state. On the reference rig, each
checkout records the same audio and reads its own bundle. A field rig takes minutes to simulate, so
both read the baseline's bundle there.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import click
import soundfile

from benchmarks.commands import MEASURE_SCRIPT
from benchmarks.rigs import PASSPHRASE, SAMPLE_RATE, TableRow, concatenate_corpus, print_table

_SHORT_SECONDS = 2
_DIRECTORY_TYPE = click.Path(file_okay=False, resolve_path=True, path_type=Path)


class Measurement(NamedTuple):
    seconds: float
    peak_megabytes: float


@dataclass(frozen=True)
class Checkout:
    """A source tree whose commands are timed."""

    name: str
    directory: Path

    def run_command(self, *arguments: object) -> Measurement:
        """Run this checkout's `lmic-edge`, and return its wall time and peak memory."""
        command = [sys.executable, "-m", "edge", *map(str, arguments)]
        process = subprocess.run(
            [sys.executable, "-c", MEASURE_SCRIPT, *command],
            cwd=self.directory,
            capture_output=True,
            text=True,
        )
        if process.returncode:
            raise click.ClickException(
                f"`{' '.join(command)}` failed in {self.directory} with exit code "
                f"{process.returncode}:\n{process.stderr}"
            )
        seconds, peak_kib = map(float, process.stdout.split())
        return Measurement(seconds, peak_kib * 1024 / 1e6)


@dataclass(frozen=True)
class CachedRig:
    """A simulated rig, whose calibration and bundles are kept in `cache_directory`."""

    cache_directory: Path
    seed: int
    is_field_rig: bool

    @property
    def name(self) -> str:
        return f"{'field' if self.is_field_rig else 'reference'}-{self.seed}"

    @property
    def key_path(self) -> Path:
        return self.cache_directory / self.name / "key.npz"

    def ensure_calibration(self, checkout: Checkout) -> None:
        if not self.key_path.exists():
            self.key_path.parent.mkdir(exist_ok=True)
            options = ["--rig", "sim", "--seed", self.seed, *["--field"] * self.is_field_rig]
            checkout.run_command(
                "calibrate-psf", *options, "--home", self.key_path.parent, "--out", self.key_path
            )

    def ensure_bundle(self, checkout: Checkout, corpus: Path, seconds: int) -> Path:
        """Return `checkout`'s bundle of `seconds` of `corpus`, and record it if it is missing."""
        path = self.cache_directory / f"{self.name}-{checkout.name}-{corpus.name}-{seconds}.lmic"
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=self.cache_directory) as directory_name:
                wav_path = Path(directory_name, "in.wav")
                new_path = Path(directory_name, "out.lmic")
                soundfile.write(wav_path, concatenate_corpus(corpus, seconds), SAMPLE_RATE)
                # Recording may update the state, which the other checkout must still read.
                home = shutil.copytree(self.key_path.parent, Path(directory_name, "home"))
                checkout.run_command("record", "--input", wav_path, "-o", new_path, "--home", home)
                new_path.rename(path)
        return path


def measure_commands(
    checkout: Checkout, key_path: Path, bundle_path: Path, seconds: int
) -> dict[str, Measurement]:
    """Measure the commands that read one bundle of `seconds` of audio."""
    with tempfile.TemporaryDirectory() as output_directory:
        arguments = [bundle_path, "--psf", key_path]
        play = ["play", *arguments, "-o", Path(output_directory, "out.wav"), "--force"]
        seek = [*play, "--start", seconds / 2, "--end", seconds / 2 + 0.5]
        checkout.run_command(*seek)  # This fills the page cache and the bytecode cache.
        return {
            "`play -o`": checkout.run_command(*play),
            "`verify --psf`": checkout.run_command("verify", *arguments),
            "`play -o`, 0.5 s from the middle": checkout.run_command(*seek),
        }


def measure_directory(
    checkout: Checkout, key_path: Path, bundle_path: Path, bundle_count: int
) -> dict[str, Measurement]:
    """Measure the commands on a directory of `bundle_count` copies of `bundle_path`."""
    with tempfile.TemporaryDirectory() as bundles, tempfile.TemporaryDirectory() as outputs:
        for index in range(bundle_count):
            shutil.copy(bundle_path, Path(bundles, f"{index}.lmic"))
        arguments = [bundles, "--psf", key_path]
        suffix = f"{bundle_count} bundles of {_SHORT_SECONDS} s"
        return {
            f"`play -o`, {suffix}": checkout.run_command("play", *arguments, "-o", outputs),
            f"`verify --psf`, {suffix}": checkout.run_command("verify", *arguments),
        }


def format_rows(rig_name: str, results: dict[str, dict[str, Measurement]]) -> list[TableRow]:
    """Return a row for each command, from `results` by checkout name and then by command."""
    rows = []
    for command, current in results["current"].items():
        row: TableRow = {"rig": rig_name, "command": command}
        for name, measurements in results.items():
            row[name] = "{:.2f} s, {:.0f} MB".format(*measurements[command])
        if "baseline" in results:
            row["speedup"] = f"{results['baseline'][command].seconds / current.seconds:.2f}"
        rows.append(row)
    return rows


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("corpus", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--cache", "cache_directory", type=_DIRECTORY_TYPE, help="Keeps rigs and bundles.")
@click.option("--baseline", "baseline_directory", type=_DIRECTORY_TYPE, help="Another checkout.")
@click.option("--seconds", default=600, help="The length of the recording.")
@click.option("--seed", "reference_seed", default=1, help="The seed of the reference rig.")
@click.option("--field", "field_seeds", type=int, multiple=True, help="The seed of a field rig.")
@click.option("--bundles", "bundle_count", default=0, help="Also time this many short bundles.")
@click.option("--prepare-only", is_flag=True, help="Fill the cache, and time nothing.")
def main(
    corpus: Path,
    cache_directory: Path | None,
    baseline_directory: Path | None,
    seconds: int,
    reference_seed: int,
    field_seeds: tuple[int, ...],
    bundle_count: int,
    prepare_only: bool,
) -> None:
    checkouts = [Checkout("current", Path(__file__).resolve().parents[1])]
    if baseline_directory:
        checkouts.insert(0, Checkout("baseline", baseline_directory))
    with tempfile.TemporaryDirectory() as temporary_directory:
        cache_directory = cache_directory or Path(temporary_directory)
        cache_directory.mkdir(parents=True, exist_ok=True)
        # Both checkouts get cached bytecode, even if one of them is read-only.
        os.environ.update(
            LMIC_PASSPHRASE=PASSPHRASE,
            PYTHONPYCACHEPREFIX=str(cache_directory / "bytecode"),
            PYTHONDONTWRITEBYTECODE="",
        )
        rigs = [CachedRig(cache_directory, reference_seed, is_field_rig=False)]
        rigs += [CachedRig(cache_directory, seed, is_field_rig=True) for seed in field_seeds]
        for rig in rigs:
            rig.ensure_calibration(checkouts[0])
            results = {}
            for checkout in checkouts:
                recorder = checkouts[0] if rig.is_field_rig else checkout
                path = rig.ensure_bundle(recorder, corpus, seconds)
                if prepare_only:
                    continue
                results[checkout.name] = measure_commands(checkout, rig.key_path, path, seconds)
                if bundle_count and not rig.is_field_rig:
                    path = rig.ensure_bundle(checkout, corpus, _SHORT_SECONDS)
                    results[checkout.name] |= measure_directory(
                        checkout, rig.key_path, path, bundle_count
                    )
            if results:
                print_table(format_rows(f"{rig.name}, {seconds} s", results))


if __name__ == "__main__":
    main()
