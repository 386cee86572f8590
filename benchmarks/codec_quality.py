"""Score the built-in codecs and Opus: `python -m benchmarks.codec_quality CORPUS`.

Only the parts of the corpus directory that were held out from training are used.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import click
import numpy as np
import torch
from scipy import signal

from benchmarks.opus import roundtrip_opus
from benchmarks.rigs import SAMPLE_RATE, TableRow, print_table
from benchmarks.speech_metrics import compute_pesq_wb
from edge.audit.corpus import read_manifest
from edge.audit.explain.characters import CharacterRecognizer
from edge.audit.metrics.speech import Whisper, compute_si_sdr, compute_stoi, compute_word_error_rate
from models_onnx.arrays import Floats
from models_onnx.audio_paths import find_audio_files
from models_onnx.codecs import catalog
from models_onnx.training.common import corpus

CLEAN_SPEECH = "Clean speech"
REVERBERANT_SPEECH = "In rooms"
MUSIC = "Music"
_DEFAULT_CODECS = ("lite@6", "lite-2@6", "opus@6", "lite-2@12", "opus@12", "lite-2@16", "opus@16")
_QUIET_DBFS = -50
_PCM16_SCALE = 32768
_MUSIC_CLIP_SECONDS = 10
_ROOM_SNR_DB = 20
_RT60_RANGE_SECONDS = (0.3, 0.6)
_DIRECT_TO_REVERBERANT_DB = 3
# Reverberation above this frequency decays faster.
_ROOM_CROSSOVER_HZ = 2000
# Discrete early reflections precede the diffuse tail, which starts after this delay.
_TAIL_DELAY_SECONDS = 0.02
_EARLY_REFLECTION_COUNT = 8
_TONE_FREQUENCIES_HZ = np.geomspace(200, 6000, 24)
# A tone's power is measured within this distance of its frequency.
_TONE_HALF_BANDWIDTH_HZ = 25
# A tone of this amplitude is 3 dB below speech of this RMS level.
_TONE_AMPLITUDE = 0.05

type RoundTrip = Callable[[Floats], Floats]


def make_roundtrip_function(label: str) -> RoundTrip:
    """Return a function that encodes and decodes audio with the codec `label`, as NAME@KBPS."""
    name, _, kbps = label.rpartition("@")
    if name == "opus":
        return partial(roundtrip_opus, kbps=float(kbps))
    codec = catalog.load_codec(name).with_bit_rate(float(kbps))
    if codec.info.sample_rate != SAMPLE_RATE:
        raise click.UsageError(
            f"the metrics need {SAMPLE_RATE} Hz, but {name} has {codec.info.sample_rate} Hz"
        )
    return lambda audio: np.concatenate(list(codec.roundtrip_audio([audio])))


def scale_to_level(audio: Floats, rms: float) -> Floats:
    """Scale `audio` to the level `rms`, and quantize it to 16 bits."""
    quantized = np.round(audio * (_PCM16_SCALE * rms / audio.std()))
    return np.asarray(quantized / _PCM16_SCALE, np.float32)


def simulate_room(clip: Floats, noise: Floats, rng: np.random.Generator) -> Floats:
    """Add reverberation and `noise` to `clip`.

    Unlike the rooms in training, this one has early reflections, and its treble decays faster.
    """
    times = np.arange(SAMPLE_RATE) / SAMPLE_RATE
    decay = 10 ** (-3 * times / rng.uniform(*_RT60_RANGE_SECONDS))
    tail = rng.normal(size=SAMPLE_RATE)
    bass = signal.lfilter(*signal.butter(1, _ROOM_CROSSOVER_HZ, fs=SAMPLE_RATE), tail)
    impulse_response = (bass * decay + (tail - bass) * decay**1.5) * (times > _TAIL_DELAY_SECONDS)
    reflection_gains = rng.normal(0, 5, _EARLY_REFLECTION_COUNT)
    impulse_response[rng.integers(40, 320, _EARLY_REFLECTION_COUNT)] = reflection_gains
    impulse_response *= 10 ** (-_DIRECT_TO_REVERBERANT_DB / 20) / np.linalg.norm(impulse_response)
    impulse_response[0] = 1
    reverberant = signal.fftconvolve(clip, impulse_response)[: len(clip)]
    noise = np.resize(np.roll(noise, rng.integers(len(noise))), len(clip))
    noise = scale_to_level(noise, float(reverberant.std()) / 10 ** (_ROOM_SNR_DB / 20))
    return scale_to_level(reverberant + noise, float(clip.std()))


def load_test_conditions(
    corpus_directory: Path, speech_paths: list[Path]
) -> dict[str, list[Floats]]:
    """Return the clips of each test condition, by its title."""
    speech, rng = list(map(corpus.read_clip, speech_paths)), np.random.default_rng(0)
    noise = np.concatenate(corpus.read_noise(corpus_directory, held_out=True))
    music = np.concatenate(corpus.read_alternate_clips(corpus_directory / "music", held_out=True))
    quiet_rms = 10 ** (_QUIET_DBFS / 20)
    return {
        CLEAN_SPEECH: speech,
        REVERBERANT_SPEECH: [simulate_room(clip, noise, rng) for clip in speech],
        f"At {_QUIET_DBFS} dBFS": [scale_to_level(clip, quiet_rms) for clip in speech[::6]],
        "Other languages": corpus.read_alternate_clips(
            corpus_directory / "languages", held_out=True
        ),
        MUSIC: np.array_split(music, len(music) // (_MUSIC_CLIP_SECONDS * SAMPLE_RATE))[::3],
    }


def compute_level_db(decoded: Floats, original: Floats) -> float:
    """Return the RMS level of `decoded` relative to `original`."""
    return float(20 * np.log10(decoded.std() / original.std() + 1e-9))


def measure_tone_errors(roundtrip: RoundTrip, speech: Floats) -> Iterator[float]:
    """Add each test tone to `speech`, and yield the change of its power, in dB, after coding."""
    times = np.arange(len(speech)) / SAMPLE_RATE
    for tone_hz in _TONE_FREQUENCIES_HZ:
        audio = speech + _TONE_AMPLITUDE * np.sin(2 * np.pi * tone_hz * times)
        frequencies, power = signal.periodogram(
            [roundtrip(audio.astype(np.float32)), audio], SAMPLE_RATE, "hann"
        )
        is_in_band = np.abs(frequencies - tone_hz) <= _TONE_HALF_BANDWIDTH_HZ
        decoded_power, original_power = power[:, is_in_band].sum(axis=1)
        yield float(10 * np.log10(decoded_power / original_power + 1e-12))


@cache
def _load_transcribers() -> dict[str, Callable[[list[Floats]], list[str]]]:
    recognizer = CharacterRecognizer("facebook/wav2vec2-base-960h")
    return {
        "wav2vec2": lambda clips: list(map(recognizer.transcribe_clip, clips)),
        "Whisper": Whisper("openai/whisper-base").transcribe_clips,
    }


def score_clips(originals: list[Floats], decoded: list[Floats], transcripts: list[str]) -> TableRow:
    """Return the mean metrics. Only clips with a non-empty transcript count for the WER.

    If `decoded` is `originals`, the metrics that compare the two are left blank.
    """
    row: TableRow = {}
    if indices := [index for index, transcript in enumerate(transcripts) if transcript]:
        for name, transcribe_clips in _load_transcribers().items():
            # bfloat16 is several times faster on processors that support it.
            with torch.autocast("cpu", torch.bfloat16):
                hypotheses = transcribe_clips([decoded[index] for index in indices])
            rate = compute_word_error_rate([transcripts[index] for index in indices], hypotheses)
            row[f"WER %, {name}"] = f"{100 * rate:.1f}"
    for name, compute_metric, decimals in (
        ("STOI", compute_stoi, 3),
        ("PESQ", compute_pesq_wb, 2),
        ("SI-SDR, dB", compute_si_sdr, 1),
        ("level, dB", lambda original, clip: compute_level_db(clip, original), 1),
    ):
        row[name] = ""
        if decoded is not originals:
            row[name] = f"{np.mean(list(map(compute_metric, originals, decoded))):.{decimals}f}"
    return row


def score_tones(roundtrip: RoundTrip, speech: Floats) -> TableRow:
    """Return the range of the tones' level errors, without and with `speech`."""
    row: TableRow = {}
    for name, background in (("alone", 0 * speech), ("over speech", speech)):
        errors_db = list(measure_tone_errors(roundtrip, background))
        row[f"tones {name}, dB"] = f"{min(errors_db):+.1f} to {max(errors_db):+.1f}"
    return row


@click.command(help=__doc__)
@click.argument(
    "corpus_directory",
    metavar="CORPUS",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.option(
    "--codec", "labels", multiple=True, default=_DEFAULT_CODECS, help="NAME@KBPS. Repeatable."
)
@click.option(
    "--wer-every", default=1, help="Transcribe every Nth clip of manifest.tsv; 0 for none."
)
def main(corpus_directory: Path, labels: tuple[str, ...], wer_every: int) -> None:
    paths, manifest = find_audio_files(corpus_directory / "test"), read_manifest(corpus_directory)
    speech_transcripts = [
        manifest[path.resolve()] if index % wer_every == 0 else ""
        for index, path in enumerate(paths if wer_every else [])
    ]
    roundtrips = {label: make_roundtrip_function(label) for label in labels}
    conditions = load_test_conditions(corpus_directory, paths)
    for title, clips in conditions.items():
        transcripts = speech_transcripts if title in (CLEAN_SPEECH, REVERBERANT_SPEECH) else []
        click.echo(f"{title}: {len(clips)} clips\n")
        rows = [{"codec": "none"} | score_clips(clips, clips, transcripts)] if transcripts else []
        for label, roundtrip in roundtrips.items():
            decoded = list(map(roundtrip, clips))
            rows.append({"codec": label} | score_clips(clips, decoded, transcripts))
            click.echo(rows[-1], err=True)
        print_table(rows)
    speech = scale_to_level(conditions[CLEAN_SPEECH][0][: 3 * SAMPLE_RATE], _TONE_AMPLITUDE)
    print_table(
        [
            {"codec": label} | score_tones(roundtrip, speech)
            for label, roundtrip in roundtrips.items()
        ]
    )


if __name__ == "__main__":
    main()
