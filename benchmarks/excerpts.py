"""Measures excerpts of a long bundle: `python -m benchmarks.excerpts CORPUS`.

Recording the bundle takes far longer than timing the commands, so keep it with --cache. A cache
from `benchmarks.library` can be reused.
"""

import itertools
import os
import tempfile
from pathlib import Path

import click

from benchmarks.commands import time_command
from benchmarks.library import record_missing_bundles
from benchmarks.rigs import PASSPHRASE, SAMPLE_RATE, concatenate_corpus, print_table
from edge.bundle.crypto import HASH_SIZE
from edge.bundle.reader import BundleReader
from edge.excerpt.container import read_container
from edge.record.pipeline import take_first_samples

_CORPUS_SECONDS = 600
_REPEATS = 3


def measure_excerpt(bundle_name: str, start_seconds: int, span_seconds: int) -> dict[str, object]:
    """Time `excerpt` and `verify` as whole processes, and measure the size of the proof."""
    span = f"--start {start_seconds} --end {start_seconds + span_seconds}"
    create_time = time_command(
        f"excerpt {bundle_name} --psf keys {span} -o q.wav --force", _REPEATS
    )
    with Path("q.wav").open("rb") as file:
        proof_size = len(read_container(file).proof_bytes)
    return {
        "span": f"{span_seconds} s from {start_seconds:,} s",
        "excerpt": create_time,
        "verify": time_command("verify q.wav --signer device.pub", _REPEATS),
        "proof": f"{proof_size / span_seconds:,.0f} B/s",
    }


def compute_bundle_growth(path: Path) -> float:
    """Return the relative growth from the commitment in each record, without its parity."""
    with BundleReader(path) as reader:
        report = reader.verify_signatures(None)
    commitment_bytes = HASH_SIZE * (report.record_count + 1)
    return commitment_bytes / (report.size_bytes - commitment_bytes)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("corpus", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--cache", type=click.Path(resolve_path=True, path_type=Path), help="For the bundle.")
@click.option("--seconds", "bundle_seconds", default=10800, help="The length of the bundle.")
@click.option("--span", "span_seconds", default=30, help="The length of each excerpt, in seconds.")
def main(corpus: Path, cache: Path | None, bundle_seconds: int, span_seconds: int) -> None:
    with tempfile.TemporaryDirectory() as work_directory:
        os.chdir(work_directory)
        os.environ.update(LMIC_MODELS="models", LMIC_PASSPHRASE=PASSPHRASE)
        cache, bundle_name = cache or Path(work_directory, "cache"), f"{bundle_seconds}.lmic"
        audio = itertools.repeat(concatenate_corpus(corpus, _CORPUS_SECONDS))
        samples = take_first_samples(audio, bundle_seconds * SAMPLE_RATE)
        record_missing_bundles(cache, 0, {cache / bundle_name: samples})
        for name in bundle_name, "keys":
            Path(name).symlink_to(cache / name)
        time_command("key signer --psf keys/0.npz -o device.pub")
        last_start = bundle_seconds - span_seconds
        starts = 0, last_start // 2, last_start
        print_table([measure_excerpt(bundle_name, start, span_seconds) for start in starts])
        growth = compute_bundle_growth(Path(bundle_name))
    click.echo(f"Commitments enlarge the bundle by {growth:.2%}, before their share of parity.")


if __name__ == "__main__":
    main()
