"""Measure `play --anonymize` beyond what `audit run` does: `python -m benchmarks.anonymity AUDIO`.

AUDIO is a directory with `train/`, `test/`, `languages/` and a `manifest.tsv`.
"""

from collections.abc import Callable
from pathlib import Path

import click
import jiwer
import numpy as np

from benchmarks.rigs import SAMPLE_RATE, TableRow, list_clips, load_audio, print_table
from edge.audit.corpus import Clip, read_corpus, read_manifest
from edge.audit.explain.characters import CharacterRecognizer
from edge.audit.metrics.anonymity import AnonymizedClips
from edge.audit.metrics.speakers import OnnxEncoder, Resemblyzer, SpeakerEncoder
from edge.audit.metrics.speech import Whisper, compute_word_error_rate, split_words
from edge.audit.metrics.zebra import compute_zebra_metrics
from models_onnx.anonymizer.backbone import normalize_level
from models_onnx.anonymizer.pitch import PitchTracker
from models_onnx.arrays import Floats
from models_onnx.codecs import catalog
from models_onnx.training.anonymizer.examples import fit_lda
from models_onnx.training.common import corpus

_LANGUAGE_CODES = {"Mandarin": "zh", "Japanese": "ja", "Spanish": "es"}
_VOICES_PER_CLIP = 4
# The attacker trains on this many segments of each speaker, and keeps this many LDA dimensions.
_SEGMENT_SAMPLES = 4 * SAMPLE_RATE
_MIN_SEGMENT_COUNT = 3
_MAX_SEGMENT_COUNT = 6
_LDA_DIMENSION_COUNT = 100


def compute_pitch_correlation(tracker: PitchTracker, original: Floats, anonymized: Floats) -> float:
    """Return the Pearson correlation of F0, in Hz, over the frames that are voiced in both."""
    tracks = [tracker.track_pitch(normalize_level(audio)) for audio in (original, anonymized)]
    is_voiced = tracks[0].voiced & tracks[1].voiced
    hertz = np.exp([track.log_hertz[is_voiced] for track in tracks])
    return float(np.asarray(np.corrcoef(hertz))[0, 1])


def compute_mean_pitch_correlation(outputs: AnonymizedClips, clips: list[Clip]) -> float:
    correlations = [
        compute_pitch_correlation(outputs.anonymizer.tracker, clip.samples, anonymized)
        for clip, anonymized in zip(clips, outputs.anonymize_clips(clips), strict=True)
    ]
    return float(np.mean(correlations))


def format_utility_row(
    label: str, error_unit: str, error_rates: list[float], pitch_correlation: float
) -> TableRow:
    """Format the `error_rates` of the original, played and anonymized speech, in that order."""
    row: TableRow = {"speech, recogniser": label, "errors in": error_unit}
    for heading, rate in zip(("original", "playback", "anonymised"), error_rates, strict=True):
        row[heading] = f"{100 * rate:.1f}"
    return row | {"F0 correlation": f"{pitch_correlation:.2f}"}


def measure_english(outputs: AnonymizedClips, test_clips: list[Clip]) -> list[TableRow]:
    """Return one row of word error rates for each recognizer."""
    clips = [clip for clip in test_clips if clip.transcript]
    transcripts = [clip.transcript for clip in clips]
    versions = (
        [clip.samples for clip in clips],
        list(map(outputs.roundtrip_clip, clips)),
        outputs.anonymize_clips(clips),
    )
    pitch_correlation = compute_mean_pitch_correlation(outputs, clips)
    whisper = Whisper("openai/whisper-base")
    # wav2vec2 shares no weights with the anonymizer, and has no language model to correct words.
    transcribers: dict[str, Callable[[Floats], str]] = {
        "whisper-base": lambda audio: whisper.transcribe_clips([audio])[0],
        "wav2vec2-base-960h": CharacterRecognizer("facebook/wav2vec2-base-960h").transcribe_clip,
    }
    rows = []
    for name, transcribe_audio in transcribers.items():
        error_rates = [
            compute_word_error_rate(transcripts, list(map(transcribe_audio, version)))
            for version in versions
        ]
        rows.append(format_utility_row(f"English, {name}", "words", error_rates, pitch_correlation))
    return rows


def measure_language(outputs: AnonymizedClips, corpus_directory: Path, language: str) -> TableRow:
    """Return the character error rates of the clips in `language`."""
    transcripts = read_manifest(corpus_directory)
    source_names = read_manifest(corpus_directory, "corpus")
    paths = [path.resolve() for path in list_clips(corpus_directory / "languages")]
    clips = [
        Clip("", path.name, load_audio(path), transcripts[path])
        for path in paths
        if language in source_names[path]
    ]
    # Each `Clip` object is anonymized with a new random voice.
    repeated_clips = [
        Clip("", clip.name, clip.samples, clip.transcript) for clip in clips * _VOICES_PER_CLIP
    ]
    whisper = Whisper("openai/whisper-small", 12, _LANGUAGE_CODES[language])

    def compute_character_error_rate(reference_clips: list[Clip], audio: list[Floats]) -> float:
        references = ["".join(split_words(clip.transcript)) for clip in reference_clips]
        hypotheses = ["".join(split_words(text)) for text in whisper.transcribe_clips(audio)]
        return float(jiwer.cer(references, hypotheses))

    error_rates = [
        compute_character_error_rate(clips, [clip.samples for clip in clips]),
        compute_character_error_rate(clips, list(map(outputs.roundtrip_clip, clips))),
        compute_character_error_rate(repeated_clips, outputs.anonymize_clips(repeated_clips)),
    ]
    pitch_correlation = compute_mean_pitch_correlation(outputs, repeated_clips)
    return format_utility_row(
        f"{language}, whisper-small", "characters", error_rates, pitch_correlation
    )


def anonymize_training_speakers(
    outputs: AnonymizedClips, corpus_directory: Path
) -> list[list[Floats]]:
    """Return segments of each training speaker, each anonymized with a different voice."""
    speakers = []
    for recordings in corpus.read_speakers(corpus_directory, held_out=False):
        audio = np.concatenate(recordings)
        segment_count = min(len(audio) // _SEGMENT_SAMPLES, _MAX_SEGMENT_COUNT)
        if segment_count >= _MIN_SEGMENT_COUNT:
            segments = audio[: segment_count * _SEGMENT_SAMPLES].reshape(segment_count, -1)
            clips = [Clip("", "", segment, "") for segment in segments]
            speakers.append(outputs.anonymize_clips(clips))
    return speakers


def measure_informed_attacker(
    encoder: SpeakerEncoder,
    training_speakers: list[list[Floats]],
    test_clips: list[Clip],
    anonymized_clips: list[Floats],
) -> TableRow:
    """Return the equal error rates before and after the attacker adapts to the anonymizer.

    The attacker fits a linear discriminant analysis (LDA) to `training_speakers`, which finds the
    directions of the embedding that still depend on the speaker.
    """
    speaker_ids = np.array([clip.speaker for clip in test_clips])
    pair_indices = np.triu_indices(len(test_clips), 1)
    is_same_speaker = (speaker_ids[:, None] == speaker_ids)[pair_indices]
    training_embeddings = [encoder.embed_clips(segments) for segments in training_speakers]
    embeddings = encoder.embed_clips(anonymized_clips)
    projection = fit_lda(training_embeddings, _LDA_DIMENSION_COUNT)
    adapted = (embeddings - np.concatenate(training_embeddings).mean(axis=0)) @ projection

    def format_eer(vectors: Floats) -> str:
        unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        similarities = (unit_vectors @ unit_vectors.T)[pair_indices]
        return f"{100 * compute_zebra_metrics(similarities, is_same_speaker).eer:.1f}"

    return {
        "speaker model": encoder.name,
        "AA EER %": format_eer(embeddings),
        "after learning": format_eer(adapted),
    }


@click.command(help=__doc__)
@click.argument(
    "corpus_directory",
    metavar="AUDIO",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
)
@click.option(
    "--speaker-model",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A second speaker encoder, in ONNX format.",
)
def main(corpus_directory: Path, speaker_model: Path | None) -> None:
    test_clips = read_corpus(corpus_directory / "test")
    codec = catalog.load_codec(catalog.get_default_codec_name())
    outputs = AnonymizedClips(codec, test_clips, test_clips)
    rows = measure_english(outputs, test_clips)
    rows += [measure_language(outputs, corpus_directory, language) for language in _LANGUAGE_CODES]
    print_table(rows)

    encoders: list[SpeakerEncoder] = [Resemblyzer()]
    if speaker_model:
        encoders.append(OnnxEncoder(speaker_model))
    training_speakers = anonymize_training_speakers(outputs, corpus_directory)
    anonymized_clips = outputs.anonymize_clips(test_clips)
    print_table(
        [
            measure_informed_attacker(encoder, training_speakers, test_clips, anonymized_clips)
            for encoder in encoders
        ]
    )


if __name__ == "__main__":
    main()
