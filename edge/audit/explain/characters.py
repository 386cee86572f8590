"""Character alignment with wav2vec2, and the log odds of those characters in perturbed audio."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from transformers import Wav2Vec2ForCTC

from edge.audit.corpus import SAMPLE_RATE, read_audio_prefix
from edge.audit.metrics.speech import load_pretrained, split_words
from edge.errors import InputError
from models_onnx.arrays import Floats

MAX_UTTERANCE_SECONDS = 30
_HOP_SAMPLES = 320
_CONTEXT_FRAMES = 15


@dataclass(frozen=True)
class Character:
    text: str
    token: int
    first_frame: int
    end_frame: int


@dataclass(frozen=True)
class Transcription:
    """An aligned clip. `units` are the words or single characters to explain."""

    name: str
    transcript: str
    samples: Floats
    # The offset of `samples` in the file.
    start_seconds: float
    units: list[list[Character]]
    recognizer: "CharacterRecognizer"

    def get_span_seconds(self, unit: list[Character]) -> tuple[float, float]:
        start, end = (
            n * _HOP_SAMPLES / SAMPLE_RATE for n in (unit[0].first_frame, unit[-1].end_frame)
        )
        return self.start_seconds + start, self.start_seconds + end

    def compute_log_odds(self, clips: Floats) -> Floats:
        """Return the mean log odds of each unit's characters, with shape (clips, units).

        Each character may shift by one frame.
        """
        logits = self.recognizer.compute_logits(clips)

        def compute_character_log_odds(character: Character) -> torch.Tensor:
            nearby_logits = logits[:, max(0, character.first_frame - 1) : character.end_frame + 1]
            other_logits = nearby_logits.index_fill(2, torch.tensor(character.token), -torch.inf)
            return (nearby_logits[..., character.token] - other_logits.logsumexp(2)).amax(1)

        means = [
            torch.stack([compute_character_log_odds(character) for character in unit]).mean(0)
            for unit in self.units
        ]
        return torch.stack(means, dim=1).numpy()


def join_characters(unit: list[Character]) -> str:
    return "".join(character.text for character in unit)


def read_utterance(path: Path) -> Floats:
    samples, is_complete = read_audio_prefix(path, MAX_UTTERANCE_SECONDS)
    if not is_complete or len(samples) < SAMPLE_RATE // 10:
        raise InputError(
            f"{path} is not between 0.1 and {MAX_UTTERANCE_SECONDS} s long",
            hint="cut out the sentence that you want explained",
        )
    return samples


class CharacterRecognizer:
    """A wav2vec2 CTC model, whose per-character logits are explained."""

    def __init__(self, model: str) -> None:
        self._network, self._processor = load_pretrained(Wav2Vec2ForCTC, model, "wav2vec2")

    @torch.inference_mode()
    def compute_logits(self, clips: Floats) -> torch.Tensor:
        inputs = self._processor.feature_extractor(
            list(clips), sampling_rate=SAMPLE_RATE, return_tensors="pt"
        )
        logits: torch.Tensor = self._network(inputs.input_values).logits
        return logits

    def transcribe_clip(self, samples: Floats) -> str:
        return " ".join(map(join_characters, self._recognize_words(samples)))

    def align_units(
        self, name: str, samples: Floats, by_word: bool, target_word: str | None
    ) -> Transcription:
        """Recognize and align `samples`, cropped to the first `target_word` if one is given."""
        recognized_words = self._recognize_words(samples)
        transcript, first_frame = " ".join(map(join_characters, recognized_words)), 0
        if target_word is not None:
            recognized_words = [
                word
                for word in recognized_words
                if split_words(join_characters(word)) == split_words(target_word)
            ][:1]
        if not recognized_words:
            description = "any word" if target_word is None else repr(target_word)
            raise InputError(
                f"the recognizer did not hear {description} in {name}",
                hint=f"it heard {transcript!r}" if transcript else "give a clip of speech",
            )
        if target_word is not None:
            [word] = recognized_words
            first_frame = max(0, word[0].first_frame - _CONTEXT_FRAMES)
            samples = samples[
                first_frame * _HOP_SAMPLES : (word[-1].end_frame + _CONTEXT_FRAMES) * _HOP_SAMPLES
            ]
            recognized_words = [
                [
                    replace(
                        character,
                        first_frame=character.first_frame - first_frame,
                        end_frame=character.end_frame - first_frame,
                    )
                    for character in word
                ]
            ]
        units = (
            recognized_words
            if by_word
            else [[character] for word in recognized_words for character in word]
        )
        return Transcription(
            name, transcript, samples, first_frame * _HOP_SAMPLES / SAMPLE_RATE, units, self
        )

    def _recognize_words(self, samples: Floats) -> list[list[Character]]:
        """Return the characters of each word, by greedy CTC decoding."""
        tokenizer, frame = self._processor.tokenizer, 0
        recognized_words: list[list[Character]] = [[]]
        for token, run in itertools.groupby(
            self.compute_logits(samples[None])[0].argmax(1).tolist()
        ):
            text, end = tokenizer.convert_ids_to_tokens(token), frame + len(list(run))
            if text == tokenizer.word_delimiter_token:
                recognized_words.append([])
            elif token != tokenizer.pad_token_id:
                recognized_words[-1].append(Character(text, token, frame, end))
            frame = end
        return [word for word in recognized_words if word]
