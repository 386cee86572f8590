"""Measures `transcribe` and `search`: `python -m benchmarks.transcripts CORPUS`.

Recording the inputs takes far longer than most measurements, so keep them with --cache.
"""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import click
import numpy as np
from click.testing import CliRunner

from benchmarks.commands import time_command
from benchmarks.library import record_missing_bundles
from benchmarks.rigs import PASSPHRASE, SAMPLE_RATE, list_clips, load_audio, print_table
from edge.bundle.writer import BundleWriter
from edge.cli.passphrases import PassphraseCache
from edge.cli.search import search
from edge.device.state import StateDirectory
from edge.keys.device_key import DeviceKey
from edge.library.contents import Segment, Transcript, Word
from edge.library.models import resolve_model_directory
from edge.library.sidecar import Sidecar
from edge.record.pipeline import take_first_samples
from models_onnx.arrays import Floats

_PAUSE_SECONDS = (1.5, 1.5, 3.0, 1.5, 8.0)
_FRAME_SAMPLES = SAMPLE_RATE // 50
# A clip's speech extends from its first to its last frame within this ratio of its peak energy.
_SPEECH_ENERGY_RATIO = 10 ** (-25 / 10)
_WORDS_PER_MINUTE, _WORDS_PER_SEGMENT = 150, 12
_RARE_PHRASE = "zebra quartz ledger"
_REPEAT_COUNT = 3
# The same model and options as `transcribe`, in one call on the decoded file.
_BASELINE_SCRIPT = """
import pathlib, sys, soundfile
from edge.library.recognizer import DECODING_OPTIONS, load_whisper
samples = soundfile.read(sys.argv[2], dtype="float32")[0]
list(load_whisper(pathlib.Path(sys.argv[1])).transcribe(samples, **DECODING_OPTIONS)[0])
"""


def iter_utterances(corpus: Path) -> Iterator[tuple[Floats, Floats]]:
    """Yield, without end, a pause and a clip that is trimmed to its speech."""
    paths = list_clips(corpus)
    shuffled_indices = np.random.default_rng(0).permutation(len(paths))
    for index, seconds in zip(itertools.cycle(shuffled_indices), itertools.cycle(_PAUSE_SECONDS)):
        samples = load_audio(paths[index])
        frames = samples[: len(samples) // _FRAME_SAMPLES * _FRAME_SAMPLES]
        frames = frames.reshape(-1, _FRAME_SAMPLES)
        energies = np.square(frames).sum(axis=1)
        active = np.flatnonzero(energies >= _SPEECH_ENERGY_RATIO * energies.max())
        pause = np.zeros(round(seconds * SAMPLE_RATE), np.float32)
        yield pause, frames[active[0] : active[-1] + 1].ravel()


def copy_recording(corpus: Path, cache: Path, seconds: int) -> Path:
    """Return a copy, in the current directory, of a cached bundle with `seconds` of utterances."""
    cached_path = cache / f"utterances-{seconds}.lmic"
    blocks = itertools.chain.from_iterable(iter_utterances(corpus))
    record_missing_bundles(
        cache, 0, {cached_path: take_first_samples(blocks, seconds * SAMPLE_RATE)}
    )
    return Path(shutil.copy(cached_path, "."))


def measure_timestamps(corpus: Path, transcript: Transcript) -> dict[str, object]:
    """Compare the bounds of each whole utterance with those of the words nearest to it."""
    spans, position = [], 0.0
    for pause, speech in iter_utterances(corpus):
        start_seconds = position + len(pause) / SAMPLE_RATE
        position = start_seconds + len(speech) / SAMPLE_RATE
        spans.append((start_seconds, position))
        if position > transcript.transcribed_seconds:
            break
    starts, ends = np.array(spans).T
    words_by_span: list[list[Word]] = [[] for _ in spans]
    stray_count = 0
    for word in (word for segment in transcript.segments for word in segment.words):
        midpoint = (word.start_seconds + word.end_seconds) / 2
        distances = np.maximum(starts - midpoint, midpoint - ends)
        words_by_span[int(distances.argmin())].append(word)
        stray_count += int(distances.min() > 1)
    errors = [
        abs(error)
        for (start, end), words in zip(spans[:-1], words_by_span, strict=False)
        if words
        for error in (words[0].start_seconds - start, words[-1].end_seconds - end)
    ]
    return {
        "utterances": len(spans) - 1,
        "without text": words_by_span[:-1].count([]),
        "median error": f"{statistics.median(errors):.2f} s",
        "maximum error": f"{max(errors):.2f} s",
        "bounds within 1 s": f"{sum(error <= 1 for error in errors)} of {len(errors)}",
        "words in silence": stray_count,
    }


def compare_with_library(bundle_path: Path, model_directory: Path) -> dict[str, object]:
    """Time `transcribe`, and faster-whisper alone on the decoded audio, as whole processes."""
    time_command(f"play {bundle_path} --psf key.npz -o decoded.wav")
    start_time = time.perf_counter()
    baseline_command = [sys.executable, "-c", _BASELINE_SCRIPT, str(model_directory), "decoded.wav"]
    subprocess.run(baseline_command, check=True)
    library_seconds, start_time = time.perf_counter() - start_time, time.perf_counter()
    usage = time_command(f"transcribe {bundle_path} --psf key.npz --model model")
    return {
        "recording": bundle_path.stem,
        "transcribe": usage,
        "library alone": f"{library_seconds:.2f} s",
        "ratio": f"{(time.perf_counter() - start_time) / library_seconds:.2f}",
    }


def synthesize_transcript(vocabulary: list[str], minutes: int, seed: int) -> Transcript:
    """Return random words. For a `seed` divisible by 10, `_RARE_PHRASE` spans two segments."""
    indices = np.random.default_rng(seed).integers(
        len(vocabulary), size=minutes * _WORDS_PER_MINUTE
    )
    texts = [vocabulary[index] for index in indices]
    if seed % 10 == 0:
        texts[_WORDS_PER_SEGMENT - 1 : _WORDS_PER_SEGMENT + 2] = [
            f" {text}" for text in _RARE_PHRASE.split()
        ]
    step = 60 / _WORDS_PER_MINUTE
    words = (Word(index * step, (index + 1) * step, text) for index, text in enumerate(texts))
    segments = map(Segment.from_words, itertools.batched(words, _WORDS_PER_SEGMENT, strict=False))
    return Transcript.from_segments("synthetic", "en", segments, minutes * 60, is_complete=True)


def write_empty_bundles(cache: Path, directory: Path, bundle_count: int) -> list[Path]:
    """Write bundles without audio. `search` reads only their first 64 KiB, for the header."""
    directory.mkdir()
    state_directory = StateDirectory(cache / "home-0")
    signing_key = state_directory.load_checked_signing_key()
    recipient = state_directory.load_enrollment().recipient_public_key
    paths = [directory / f"{index}.lmic" for index in range(bundle_count)]
    for path in paths:
        with BundleWriter(path, signing_key, recipient, simulated=True) as writer:
            writer.append_record(bytes(1 << 16))
    return paths


def measure_search(
    paths: list[Path], key: DeviceKey, vocabulary: list[str], minutes: int
) -> list[dict[str, object]]:
    """Time `search` with an open key, over `paths` with transcripts of `minutes` each."""
    transcripts = [synthesize_transcript(vocabulary, minutes, seed) for seed in range(50)]
    for path, transcript in zip(paths, itertools.cycle(transcripts)):
        Sidecar.from_bundle(path, key).update_contents(path.stem, "Some notes.", transcript)
    rows: list[dict[str, object]] = []
    for query in _RARE_PHRASE, "of the":
        durations = []
        for _ in range(_REPEAT_COUNT):
            with mock.patch.object(PassphraseCache, "open_key", return_value=key):
                start_time = time.perf_counter()
                arguments = [query, str(paths[0].parent), "--psf", "key.npz", "--json"]
                result = CliRunner().invoke(search, arguments, catch_exceptions=False)
                durations.append(time.perf_counter() - start_time)
        report = json.loads(result.stdout)
        rows.append(
            {
                "query": query,
                "recordings": f"{report['searched_count']:,} of {minutes} min",
                "matches": len(report["matches"]),
                "time": f"{statistics.median(durations):.2f} s",
            }
        )
    return rows


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("corpus", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option("--cache", type=click.Path(resolve_path=True, path_type=Path), help="For bundles.")
@click.option("--model", default="openai/whisper-base", help="As for `transcribe`.")
@click.option("--seconds", default=1200, help="The recording for the time ratio and timestamps.")
@click.option("--long-seconds", default=10800, help="The recording for memory use; 0 skips it.")
@click.option("--bundles", "bundle_count", default=2000, help="The recordings to search.")
@click.option(
    "--minutes", "durations", multiple=True, default=[20, 60], help="A transcript length to search."
)
def main(
    corpus: Path,
    cache: Path | None,
    model: str,
    seconds: int,
    long_seconds: int,
    bundle_count: int,
    durations: tuple[int, ...],
) -> None:
    model_directory = resolve_model_directory(model, click.echo).resolve()
    with tempfile.TemporaryDirectory() as work_directory:
        os.chdir(work_directory)
        os.environ.update(LMIC_MODELS="models", LMIC_PASSPHRASE=PASSPHRASE)
        cache = cache or Path(work_directory, "cache")
        bundle_path = copy_recording(corpus, cache, seconds)
        Path("model").symlink_to(model_directory)
        Path("key.npz").symlink_to(cache / "keys" / "0.npz")
        print_table([compare_with_library(bundle_path, model_directory)])

        key = DeviceKey.from_file(Path("key.npz"), PASSPHRASE)
        transcript = Sidecar.from_bundle(bundle_path, key).read_contents().transcript
        if not (transcript and transcript.segments):
            raise click.ClickException(f"no speech was recognized in {corpus}")
        print_table([measure_timestamps(corpus, transcript)])
        vocabulary = [word.text for segment in transcript.segments for word in segment.words]
        paths = write_empty_bundles(cache, Path("search"), bundle_count)
        tables = (measure_search(paths, key, vocabulary, minutes) for minutes in durations)
        print_table(list(itertools.chain.from_iterable(tables)))
        if long_seconds:
            long_path = copy_recording(corpus, cache, long_seconds)
            usage = time_command(f"transcribe {long_path} --psf key.npz --model model --restart")
            print_table([{"recording": long_path.stem, "transcribe": usage}])


if __name__ == "__main__":
    main()
