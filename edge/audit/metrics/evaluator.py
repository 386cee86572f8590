"""Intelligibility and speaker linkability scores for processed versions of the trial clips."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edge.audit.corpus import Clip
from edge.audit.metrics.bootstrap import (
    Estimate,
    draw_bootstrap_counts,
    estimate_ratio,
    summarize_bootstrap,
)
from edge.audit.metrics.speakers import SpeakerEncoder
from edge.audit.metrics.speech import Whisper, compute_stoi, count_word_errors, split_words
from edge.audit.metrics.zebra import ScoreBins, compute_ece_profile, compute_zebra_metrics
from models_onnx.arrays import Floats, Ints

_PERMUTATION_COUNT = 50_000
CHANCE_EER, CHANCE_D_ECE, CHANCE_WER = 0.45, 0.02, 0.95
# A run tests about 40 conditions, so about 1 run in 250 has a false positive.
_SIGNIFICANCE_LEVEL = 1e-4


@dataclass(frozen=True)
class Scores:
    """The intelligibility and speaker-linkability metrics of one condition."""

    stoi: Estimate
    wer: Estimate
    eer: Estimate
    # The EER of the negated scores.
    eer_reversed: float
    d_ece: Estimate
    log10_l: float
    tag: str
    # The p-value of a permutation test on the speaker labels.
    p_value: float
    ece_profile: list[float]
    # The recognizer's transcript for the first passage.
    heard: str

    @property
    def outcome(self) -> str:
        """Either `leak`, `chance`, or `unclear` if a target is missed without significance."""
        if self.p_value <= _SIGNIFICANCE_LEVEL or self.wer.high < CHANCE_WER:
            return "leak"
        unlinked = self.eer.value >= CHANCE_EER and self.d_ece.value < CHANCE_D_ECE
        return "chance" if unlinked and self.wer.value >= CHANCE_WER else "unclear"


class Evaluator:
    """Scores trials in which each of `trial_clips` is compared with every other corpus clip."""

    def __init__(
        self,
        corpus: Sequence[Clip],
        trial_clips: Sequence[Clip],
        recognizer: Whisper,
        encoder: SpeakerEncoder,
    ) -> None:
        self.corpus, self.trial_clips = corpus, trial_clips
        self.recognizer, self.encoder = recognizer, encoder
        self.speakers = list(dict.fromkeys(clip.speaker for clip in corpus))
        self._trial_speakers, self._enrolled_speakers = (
            self._get_speaker_indices(trial_clips),
            self._get_speaker_indices(corpus),
        )
        self.is_trial = np.array([[clip is not other for other in corpus] for clip in trial_clips])
        self.is_target = (self._trial_speakers[:, None] == self._enrolled_speakers)[self.is_trial]
        self.has_transcripts = any(split_words(clip.transcript) for clip in trial_clips)
        self.passages = self._group_passages()
        self._bootstrap_counts = draw_bootstrap_counts(len(self.speakers))

    @cached_property
    def references(self) -> list[str]:
        """The reference text of each passage. Without transcripts, the originals are recognized."""
        if self.has_transcripts:
            return [
                " ".join(self.trial_clips[i].transcript for i in passage)
                for passage in self.passages
            ]
        return self._transcribe_passages([clip.samples for clip in self.trial_clips])

    def score_clips(
        self, decoded: Sequence[Floats], enrollment: Sequence[Floats] | None = None
    ) -> Scores:
        """Score `decoded`, the processed audio of each trial clip.

        `enrollment` is the processed audio of each corpus clip. None enrolls the originals.
        """
        enrolled = (
            self._original_embeddings
            if enrollment is None
            else self.encoder.embed_clips(enrollment)
        )
        cosines = self.encoder.embed_clips(decoded) @ enrolled.T
        # Rounding keeps floating-point noise in equal embeddings from ranking the trials.
        scores = cosines[self.is_trial].round(5)
        measures = compute_zebra_metrics(scores, self.is_target)
        texts = self._transcribe_passages(decoded)

        lengths = np.array([len(clip.samples) for clip in self.trial_clips])
        stois = [
            compute_stoi(clip.samples, samples)
            for clip, samples in zip(self.trial_clips, decoded, strict=True)
        ]
        word_counts = np.array([len(split_words(reference)) for reference in self.references])
        # The cap keeps insertions in one passage from hiding a leak in another.
        errors = [
            min(count_word_errors(reference, text), word_count) if word_count else 0
            for reference, text, word_count in zip(self.references, texts, word_counts, strict=True)
        ]
        pooled = self._resample_blocks(scores)
        return Scores(
            self._estimate_ratio(np.array(stois) * lengths, lengths, self._trial_speakers),
            self._estimate_ratio(
                np.array(errors),
                word_counts,
                self._trial_speakers[[passage[0] for passage in self.passages]],
            ),
            summarize_bootstrap([blocks.compute_eer() for blocks in pooled]),
            compute_zebra_metrics(-scores, self.is_target).eer,
            summarize_bootstrap([blocks.compute_d_ece() for blocks in pooled]),
            measures.log10_l,
            measures.tag,
            self._compute_p_value(cosines),
            compute_ece_profile(pooled[0]),
            texts[0],
        )

    @cached_property
    def _original_embeddings(self) -> Floats:
        return self.encoder.embed_clips([clip.samples for clip in self.corpus])

    def _get_speaker_indices(self, clips: Sequence[Clip]) -> Ints:
        return np.array([self.speakers.index(clip.speaker) for clip in clips])

    def _group_passages(self) -> list[list[int]]:
        """Group clip indices into passages of one speaker that fit the recognizer's window."""
        passages: list[list[int]] = []
        speaker, remaining_samples = None, 0
        for index, clip in enumerate(self.trial_clips):
            if self.has_transcripts and not split_words(clip.transcript):
                continue
            if clip.speaker != speaker or len(clip.samples) > remaining_samples:
                passages.append([])
                speaker, remaining_samples = clip.speaker, self.recognizer.window_samples
            passages[-1].append(index)
            remaining_samples -= len(clip.samples)
        return passages

    def _transcribe_passages(self, decoded: Sequence[Floats]) -> list[str]:
        joined = [
            np.concatenate([decoded[index] for index in passage]) for passage in self.passages
        ]
        return self.recognizer.transcribe_clips(joined)

    def _estimate_ratio(self, numerators: Floats, denominators: Ints, speakers: Ints) -> Estimate:
        return estimate_ratio(self._bootstrap_counts[:, speakers], numerators, denominators)

    def _resample_blocks(self, scores: Floats) -> list[ScoreBins]:
        trial_indices, enrolled_indices = np.nonzero(self.is_trial)
        resampled = []
        for counts in self._bootstrap_counts:
            # A speaker drawn twice doubles their targets, and each non-target on either side.
            nontarget_weights = np.where(
                self.is_target, 1, counts[self._enrolled_speakers[enrolled_indices]]
            )
            weights = counts[self._trial_speakers[trial_indices]] * nontarget_weights
            if weights[self.is_target].any() and weights[~self.is_target].any():
                resampled.append(
                    ScoreBins.from_scores(scores, self.is_target, weights).pool_adjacent_violators()
                )
        return resampled

    def _compute_p_value(self, cosines: Floats) -> float:
        """Return the p-value of a permutation test on the speaker labels of the trial clips.

        Centering each enrolled clip's scores reveals links that are too weak to change the EER.
        """
        centered = (cosines - cosines.mean(axis=0)) * self.is_trial
        membership = (self._enrolled_speakers[:, None] == np.arange(len(self.speakers))).astype(
            float
        )
        affinity = (centered @ membership / np.maximum(self.is_trial @ membership, 1)).round(5)
        labels = np.tile(self._trial_speakers, (_PERMUTATION_COUNT, 1))
        labels[1:] = np.random.default_rng(0).permuted(labels[1:], axis=1)
        totals = affinity[np.arange(len(affinity)), labels].sum(axis=1)
        return float(np.mean(totals >= totals[0] - 1e-9))
