"""Metrics for aligned 16 kHz mono audio: STOI, SI-SDR, mel distance and word error rate."""

import importlib
import re
import unicodedata
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import jiwer
import numpy as np
import pystoi

from edge.audit.corpus import SAMPLE_RATE
from edge.errors import InputError
from models_onnx.arrays import Floats

_BATCH_SIZE = 16
MIN_STOI_SAMPLES = SAMPLE_RATE // 2
# The window lengths of DAC's mel loss, and the number of mel bands for each.
_MEL_BAND_COUNTS = {32: 5, 64: 10, 128: 20, 256: 40, 512: 80, 1024: 160, 2048: 320}
_MIN_MEL_MAGNITUDE = 1e-5
# Added to both energies of SI-SDR, so that equal or silent clips have a finite score.
_ENERGY_FLOOR = 1e-10


def compute_stoi(original: Floats, decoded: Floats) -> float:
    """Return the short-time objective intelligibility (at most 1) of two aligned clips."""
    if len(original) < MIN_STOI_SAMPLES:
        return 0.0
    with warnings.catch_warnings(action="ignore"):
        return float(pystoi.stoi(original, decoded, SAMPLE_RATE))


def compute_si_sdr(original: Floats, decoded: Floats) -> float:
    """Return the scale-invariant signal-to-distortion ratio, in dB."""
    reference, estimate = (audio.astype(np.float64) - audio.mean() for audio in (original, decoded))
    target = reference * (estimate @ reference) / (reference @ reference + _ENERGY_FLOOR)
    error = estimate - target
    return float(10 * np.log10((target @ target + _ENERGY_FLOOR) / (error @ error + _ENERGY_FLOOR)))


def compute_mel_distance(original: Floats, decoded: Floats) -> float:
    """Return the mean absolute difference of log10 mel magnitudes, summed over seven scales."""
    distance = 0.0
    for window_length in _MEL_BAND_COUNTS:
        first, second = (_compute_log_mel(audio, window_length) for audio in (original, decoded))
        distance += float(np.abs(first - second).mean())
    return distance


def _compute_log_mel(audio: Floats, window_length: int) -> Floats:
    padded = np.pad(audio, window_length // 2, mode="reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, window_length)[:: window_length // 4]
    magnitudes = np.abs(np.fft.rfft(frames * np.hanning(window_length + 1)[:-1]))
    mel_magnitudes = magnitudes @ _make_mel_filters(window_length)
    return np.asarray(np.log10(np.maximum(mel_magnitudes, _MIN_MEL_MAGNITUDE)))


@cache
def _make_mel_filters(window_length: int) -> Floats:
    from transformers.audio_utils import mel_filter_bank

    bin_count, band_count = window_length // 2 + 1, _MEL_BAND_COUNTS[window_length]
    return np.asarray(
        mel_filter_bank(bin_count, band_count, 0, SAMPLE_RATE / 2, SAMPLE_RATE, "slaney", "slaney")
    )


def split_words(text: str) -> list[str]:
    """Return the words of `text`, without case or punctuation."""
    normalized = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    return re.findall(r"\w+(?:'\w+)*", normalized)


def count_word_errors(reference: str, transcript: str) -> int:
    """Count substitutions, deletions and insertions. `reference` needs at least one word."""
    counts = jiwer.process_words(
        " ".join(split_words(reference)), " ".join(split_words(transcript))
    )
    return counts.substitutions + counts.deletions + counts.insertions


def compute_word_error_rate(references: Sequence[str], transcripts: Sequence[str]) -> float:
    """Return the total word errors divided by the total number of reference words."""
    errors = sum(count_word_errors(*pair) for pair in zip(references, transcripts, strict=True))
    return errors / sum(len(split_words(reference)) for reference in references)


def load_pretrained(model_class: Any, model: str, model_type: str) -> tuple[Any, Any]:
    """Load a network and its processor. `model` is a Hugging Face name or a directory."""
    # These calls are untyped, and the import takes seconds.
    transformers: Any = importlib.import_module("transformers")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        if transformers.AutoConfig.from_pretrained(model).model_type != model_type:
            raise ValueError(f"it is not a {model_type} model")
        return model_class.from_pretrained(model), transformers.AutoProcessor.from_pretrained(model)
    except (OSError, ValueError) as error:
        raise InputError(
            f"cannot load the model {model}: {str(error).splitlines()[0]}",
            hint=f"check the network, or give --recogniser the directory of a {model_type} model",
        ) from error


class Whisper:
    """A Whisper recognizer with greedy decoding.

    `tokens_per_second` limits the output, because Whisper can repeat hundreds of words on an
    unintelligible clip.
    """

    # The window that Whisper was trained on. A shorter one is faster, but drops whole sentences.
    window_samples = 30 * SAMPLE_RATE

    def __init__(self, model: str, tokens_per_second: int = 8, language: str = "en") -> None:
        from transformers import WhisperForConditionalGeneration

        self._tokens_per_second = tokens_per_second
        self._network, self._processor = load_pretrained(
            WhisperForConditionalGeneration, model, "whisper"
        )
        multilingual = self._network.generation_config.is_multilingual
        self._task = {"language": language, "task": "transcribe"} if multilingual else {}

    def transcribe_clips(self, clips: Sequence[Floats]) -> list[str]:
        """Return each clip's transcript. A clip longer than `window_samples` is split."""
        import torch

        windows = [
            (clip_index, clip[start : start + self.window_samples])
            for clip_index, clip in enumerate(clips)
            for start in range(0, len(clip), self.window_samples)
        ]
        texts = [""] * len(clips)
        for batch_start in range(0, len(windows), _BATCH_SIZE):
            clip_indices, audio = zip(
                *windows[batch_start : batch_start + _BATCH_SIZE], strict=True
            )
            with torch.autocast("cpu", enabled=False):  # The extractor converts to NumPy.
                features = self._processor.feature_extractor(
                    list(audio), sampling_rate=SAMPLE_RATE, return_tensors="pt"
                ).input_features
            max_tokens = 10 + self._tokens_per_second * max(map(len, audio)) // SAMPLE_RATE
            tokens = self._network.generate(features, max_new_tokens=max_tokens, **self._task)
            batch_texts = self._processor.batch_decode(tokens, skip_special_tokens=True)
            for clip_index, text in zip(clip_indices, batch_texts, strict=True):
                texts[clip_index] = f"{texts[clip_index]} {text.strip()}".strip()
        return texts
