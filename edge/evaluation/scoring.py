"""The paper's metrics for one clip. Each score is a sum and a count, so clips can be pooled."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from edge.audit.corpus import SAMPLE_RATE
from edge.audit.metrics import speech
from edge.captures.normalization import MAX_LEVEL, restore_latents
from edge.errors import InputError
from edge.evaluation.image_metrics import SSIM_WINDOW_SIZE, compute_psnr, compute_ssim
from models_onnx.arrays import Bools, Floats, Ints
from models_onnx.codecs.runtime import Codec

if TYPE_CHECKING:
    from edge.audit.metrics.speakers import SpeakerEncoder

# The cosine similarity of speaker embeddings at which two clips count as one speaker.
SPEAKER_MATCH_THRESHOLD = 0.75
# A perfect frame has this PSNR, which keeps the mean finite.
_MAX_PSNR_DB = 100.0
# The largest RMS difference between the shown frames and the codec's latents, over the RMS of the
# mean-centered frames. Rounding to 8 bits gives about 0.02.
_MAX_CODEC_MISMATCH = 0.3

# The sum and the count of each metric, by name.
type Scores = dict[str, tuple[float, float]]


@dataclass(frozen=True, eq=False)
class Reference:
    """What one clip should be reconstructed as."""

    name: str
    # The frames (count, rows, columns), as levels from 0 to 255.
    levels: Floats
    # Each frame's (minimum, maximum) latent value.
    ranges: Floats | None = None
    audio: Floats | None = None
    transcript: str = ""


@dataclass(frozen=True)
class Reconstruction:
    reference: Reference
    # The estimate of `reference.levels`. None selects the codec's own output, as a control.
    levels: Floats | None
    # Whether each frame's exposure matches the key. Only the authentication test sets it.
    is_matched: Bools | None = None


class ScoredClip(NamedTuple):
    scores: Scores
    decoded_audio: Floats | None


@dataclass
class SpeechModels:
    """The recognizer and the speaker encoder, which are loaded on first use."""

    recognizer_name: str
    speaker_model_path: Path | None
    _transcripts: WeakKeyDictionary[Reference, str] = field(
        default_factory=WeakKeyDictionary, repr=False
    )

    def get_transcript(self, reference: Reference, original: Floats) -> str:
        """Return the transcript of `reference`, or else the recognizer's text for `original`."""
        if reference not in self._transcripts:
            self._transcripts[reference] = (
                reference.transcript or self.recognizer.transcribe_clips([original])[0]
            )
        return self._transcripts[reference]

    @cached_property
    def recognizer(self) -> speech.Whisper:
        return speech.Whisper(self.recognizer_name, tokens_per_second=6)

    @cached_property
    def speaker_encoder(self) -> "SpeakerEncoder":
        from edge.audit.metrics.speakers import load_speaker_encoder

        return load_speaker_encoder(self.speaker_model_path)


@dataclass
class Scorer:
    """Scores images. A `codec` adds the audio metrics, and `models` add WER and speaker match."""

    codec: Codec | None
    models: SpeechModels | None
    _codec_outputs: WeakKeyDictionary[Reference, tuple[Ints, Floats]] = field(
        default_factory=WeakKeyDictionary
    )

    def __post_init__(self) -> None:
        if self.codec and self.codec.info.sample_rate != SAMPLE_RATE:
            raise InputError(
                f"the audio metrics need {SAMPLE_RATE} Hz, but codec {self.codec.info.name} works "
                f"at {self.codec.info.sample_rate} Hz",
                hint="choose another with --codec, or use --metrics image",
            )

    @property
    def fingerprint(self) -> str:
        """Identifies the settings that determine the scores."""
        return repr((self.codec and self.codec.info, self.models))

    def score_clips(self, reconstructions: Sequence[Reconstruction]) -> list[ScoredClip]:
        scored_clips = list(map(self._score_clip, reconstructions))
        audible = [
            (reconstruction.reference, original, clip.decoded_audio, clip.scores)
            for reconstruction, clip in zip(reconstructions, scored_clips, strict=True)
            if clip.decoded_audio is not None
            and (original := reconstruction.reference.audio) is not None
        ]
        if self.models and audible:
            references, originals, decoded, all_scores = zip(*audible, strict=True)
            speech_scores = _score_speech(self.models, references, originals, decoded)
            for scores, additions in zip(all_scores, speech_scores, strict=True):
                scores |= additions
        return scored_clips

    def _score_clip(self, reconstruction: Reconstruction) -> ScoredClip:
        reference, levels = reconstruction.reference, reconstruction.levels
        scores = {} if levels is None else score_images(reference, levels)
        if reconstruction.is_matched is not None:
            scores["accepted"] = float(reconstruction.is_matched.mean() > 0.5), 1
        original, ranges = reference.audio, reference.ranges
        if self.codec is None or original is None or ranges is None:
            return ScoredClip(scores, None)
        if reference not in self._codec_outputs:
            codes = _encode_reference(self.codec, reference, original, ranges)
            self._codec_outputs[reference] = codes, self.codec.create_decoder().process_all(codes)
        expected_codes, codec_output = self._codec_outputs[reference]
        sample_count = min(len(original), len(codec_output))
        decoded = codec_output = codec_output[:sample_count]
        if levels is not None:
            codes = self.codec.quantize_latents(restore_latents(levels, ranges))
            decoded = self.codec.create_decoder().process_all(codes)[:sample_count]
            is_correct = codes == expected_codes
            scores |= {
                "si_sdr": (speech.compute_si_sdr(codec_output, decoded), 1),
                "mel_distance": (speech.compute_mel_distance(codec_output, decoded), 1),
                "qm1": (float(is_correct[:, :1].all(axis=1).sum()), len(codes)),
                "qm2": (float(is_correct[:, :2].all(axis=1).sum()), len(codes)),
            }
        scores["stoi"] = speech.compute_stoi(original[:sample_count], decoded), 1
        return ScoredClip(scores, decoded)


def score_images(reference: Reference, levels: Floats) -> Scores:
    """Return PSNR, SSIM and MSE. MSE is in latent units, or without ranges on a scale of 0 to 1."""
    expected, frame_count = reference.levels, len(levels)
    ranges = np.tile([0.0, 1.0], (frame_count, 1)) if reference.ranges is None else reference.ranges
    squared_errors = np.square((levels - expected) / MAX_LEVEL).mean(axis=(1, 2))
    psnrs = np.minimum(list(map(compute_psnr, expected, levels)), _MAX_PSNR_DB)
    scores: Scores = {
        "psnr": (float(psnrs.sum()), frame_count),
        "mse": (float(squared_errors @ np.square(ranges[:, 1] - ranges[:, 0])), frame_count),
    }
    if min(expected.shape[1:]) >= SSIM_WINDOW_SIZE:
        scores["ssim"] = sum(map(compute_ssim, expected, levels)), frame_count
    return scores


def _encode_reference(codec: Codec, reference: Reference, audio: Floats, ranges: Floats) -> Ints:
    """Return the codes of `audio`, after checking that its latents are the shown frames."""
    shown = restore_latents(reference.levels, ranges)
    latents = codec.create_encoder().process_all(audio)[: len(shown)]
    if latents.shape != shown.shape:
        problem = f"it gives latents of the shape {latents.shape}, not {shown.shape}"
    elif (mismatch := np.std(latents - shown) / (shown.std() + 1e-20)) > _MAX_CODEC_MISMATCH:
        problem = f"the relative error is {mismatch:.2f}, over {_MAX_CODEC_MISMATCH}"
    else:
        return codec.quantize_latents(latents)
    raise InputError(
        f"codec {codec.info.name} does not reproduce the frames of {reference.name} from its "
        f"peak-normalized audio: {problem}",
        hint="give --codec the codec that made the frames, or use --metrics image",
    )


def _score_speech(
    models: SpeechModels,
    references: Sequence[Reference],
    originals: Sequence[Floats],
    decoded: Sequence[Floats],
) -> list[Scores]:
    """Return each clip's word errors and speaker match."""
    embeddings = [models.speaker_encoder.embed_clips(clips) for clips in (originals, decoded)]
    cosines = (embeddings[0] * embeddings[1]).sum(axis=1)
    all_scores: list[Scores] = [
        {"speaker_match": (float(cosine >= SPEAKER_MATCH_THRESHOLD), 1)} for cosine in cosines
    ]
    for scores, reference, original, hypothesis in zip(
        all_scores, references, originals, models.recognizer.transcribe_clips(decoded), strict=True
    ):
        transcript = models.get_transcript(reference, original)
        if word_count := len(speech.split_words(transcript)):
            scores["wer"] = speech.count_word_errors(transcript, hypothesis), word_count
    return all_scores
