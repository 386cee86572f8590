"""The audit conditions for `play --anonymize`, and their assessment against its targets."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from edge.audit.corpus import Clip
from edge.audit.rows import PLAYBACK, Condition, Row
from models_onnx.anonymizer import backbone
from models_onnx.anonymizer.runtime import (
    SYNTHESIZER_FILENAME,
    VOICES_FILENAME,
    WEIGHTS_DIRECTORY,
    Anonymizer,
)
from models_onnx.anonymizer.voices import Voice
from models_onnx.arrays import Floats
from models_onnx.codecs.runtime import Codec

ROLE = "anonymised"
# Attack scenarios: the trials are anonymized, and the enrollment is original (OA) or not (AA).
OA, AA = "original enrolment (OA)", "anonymised enrolment (AA)"
ONE_VOICE = "anonymised enrolment, one --voice for all"
MIN_EER = {OA: 0.40, AA: 0.25}
MAX_WER_RATIO = 1.5


def hash_anonymizer_weights() -> str:
    files = (WEIGHTS_DIRECTORY / name for name in (SYNTHESIZER_FILENAME, VOICES_FILENAME))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class AnonymizedClips:
    """Anonymizes each clip as a separate recording, and caches the results.

    Exact playback equals the codec's output, so no rig is needed.
    """

    def __init__(self, codec: Codec, corpus: Sequence[Clip], trial_clips: Sequence[Clip]) -> None:
        self._codec, self._corpus, self._trial_clips = codec, corpus, trial_clips
        self._cache: dict[tuple[Clip, bool], Floats] = {}

    def iter_conditions(self) -> Iterator[Condition]:
        yield Condition(
            "", PLAYBACK, ROLE, lambda: list(map(self.roundtrip_clip, self._trial_clips))
        )
        yield Condition("", OA, ROLE, lambda: self.anonymize_clips(self._trial_clips))
        yield Condition(
            "",
            AA,
            ROLE,
            lambda: self.anonymize_clips(self._trial_clips),
            lambda: self.anonymize_clips(self._corpus),
        )
        # With one shared voice, any remaining linkability comes from the original speakers.
        yield Condition(
            "",
            ONE_VOICE,
            ROLE,
            lambda: self.anonymize_clips(self._trial_clips, one_voice=True),
            lambda: self.anonymize_clips(self._corpus, one_voice=True),
        )

    def roundtrip_clip(self, clip: Clip) -> Floats:
        return np.concatenate(list(self._codec.roundtrip_audio([clip.samples])))

    def anonymize_clips(self, clips: Sequence[Clip], one_voice: bool = False) -> list[Floats]:
        for clip in clips:
            if (clip, one_voice) not in self._cache:
                voice = self._shared_voice if one_voice else None
                blocks = self.anonymizer.convert_voice([self.roundtrip_clip(clip)], voice)
                self._cache[clip, one_voice] = np.concatenate(list(blocks))
        return [self._cache[clip, one_voice] for clip in clips]

    @cached_property
    def anonymizer(self) -> Anonymizer:
        backbone.install_if_missing()
        return Anonymizer()

    @cached_property
    def _shared_voice(self) -> Voice:
        return self.anonymizer.pool.draw_voice(b"audit")


def assess_anonymity(rows: Sequence[Row]) -> dict[str, Any] | None:
    """Compare the anonymizer's rows with its targets. Return None if `rows` has none."""
    rows_by_name = {row["name"]: row for row in rows if row["role"] == ROLE}
    if not rows_by_name:
        return None
    # An attacker who knows that the new voice is far from the old can prefer the lowest scores.
    eers = {
        name: min(rows_by_name[name]["eer"]["value"], rows_by_name[name]["eer_reversed"])
        for name in MIN_EER
    }
    wer, playback_wer = (rows_by_name[name]["wer"]["value"] for name in (OA, PLAYBACK))
    targets_met = all(eers[name] >= minimum for name, minimum in MIN_EER.items())
    targets_met = targets_met and wer <= MAX_WER_RATIO * playback_wer
    return {
        "targets_met": targets_met,
        "eer_oa": eers[OA],
        "eer_aa": eers[AA],
        "wer": wer,
        "playback_wer": playback_wer,
        "summary": f"The anonymiser {'meets' if targets_met else 'misses'} its targets. EER is "
        f"{eers[OA]:.1%} with original enrolment (target {MIN_EER[OA]:.0%}) and {eers[AA]:.1%} "
        f"with anonymised enrolment (target {MIN_EER[AA]:.0%}). WER goes from {playback_wer:.1%} "
        f"to {wer:.1%} (at most {MAX_WER_RATIO} times as much).",
    }
