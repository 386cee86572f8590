"""The audit runner, which caches each finished row so that an interrupted run can resume."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from edge.audit.attacks.conditions import Experiment
from edge.audit.attacks.side_channels import measure_side_channels
from edge.audit.attacks.testbed import AttackTestbed
from edge.audit.cache import load_or_compute
from edge.audit.corpus import SAMPLE_RATE, read_attacker_speech, read_corpus, select_trial_clips
from edge.audit.metrics import anonymity
from edge.audit.metrics.evaluator import Evaluator
from edge.audit.metrics.speakers import load_speaker_encoder
from edge.audit.metrics.speech import Whisper, split_words
from edge.audit.report.media import encode_audio_uri
from edge.audit.rows import Condition
from edge.config import load_config
from edge.errors import InputError
from edge.record.pipeline import create_recorder, load_codec
from edge.storage.files import translate_os_errors

type Report = dict[str, Any]
type ProgressTracker = Callable[[Iterable[Condition], int], Iterable[Condition]]
_SAMPLE_SECONDS = 5
# This suffices for fast English speech. Unintelligible clips always reach the limit.
_TOKENS_PER_SECOND = 4


@dataclass(frozen=True)
class AuditPlan:
    """The inputs and options of one audit run."""

    corpus: Path
    # Its lmic.toml sets the simulated rig and the default codec.
    home: Path
    seed: int
    codec: str | None
    seconds: float
    # Analog group sizes. 0 selects exact mode.
    groups: Sequence[int]
    attacks: Sequence[str]
    known_percentages: Sequence[int]
    recognizer: str
    speaker_model: Path | None
    attacker_speech: Path | None


class Audit:
    """One audit. Its rows are cached in `cache_directory`, under a hash of all their inputs."""

    def __init__(self, plan: AuditPlan, cache_directory: Path) -> None:
        self.plan, config = plan, load_config(plan.home)
        corpus = read_corpus(plan.corpus)
        attacker_speech = read_attacker_speech(plan.attacker_speech)
        trial_clips = select_trial_clips(corpus, plan.seconds)
        self.codec = load_codec(config, plan.codec)
        if self.codec.info.sample_rate != SAMPLE_RATE:
            raise InputError(
                f"the audit's metrics need {SAMPLE_RATE} Hz, but codec {self.codec.info.name} "
                f"works at {self.codec.info.sample_rate} Hz",
                hint="choose another with --codec",
            )
        encoder = load_speaker_encoder(plan.speaker_model)
        recognizer = Whisper(plan.recognizer, _TOKENS_PER_SECOND)
        self.evaluator = evaluator = Evaluator(corpus, trial_clips, recognizer, encoder)
        self.setup: Report = {
            "version": metadata.version("lmic-edge"),
            "codec": self.codec.info.name,
            "codec_sha256": self.codec.info.weights_sha256,
            "anonymizer_sha256": anonymity.hash_anonymizer_weights(),
            "seed": plan.seed,
            "rig": asdict(config.sim),
            "recogniser": plan.recognizer,
            "window_seconds": recognizer.window_samples // SAMPLE_RATE,
            "speaker_encoder": encoder.name,
            "speakers": len(evaluator.speakers),
            "corpus_clips": len(corpus),
            "seconds_per_speaker": plan.seconds,
            "tried_clips": [clip.name for clip in trial_clips],
            "tried_seconds": sum(len(clip.samples) for clip in trial_clips) / SAMPLE_RATE,
            "targets": int(evaluator.is_target.sum()),
            "nontargets": int((~evaluator.is_target).sum()),
            "has_transcripts": evaluator.has_transcripts,
            "attacker_seconds": 0
            if attacker_speech is None
            else len(attacker_speech) / SAMPLE_RATE,
        }
        cache_inputs = [
            self.setup,
            config.recording.kbps,
            [(clip.name, clip.transcript) for clip in corpus],
        ]
        digest = hashlib.sha256(json.dumps(cache_inputs).encode())
        for array in (
            *self.codec.get_latent_prior(),
            *(clip.samples for clip in corpus),
            attacker_speech,
        ):
            digest.update(b"" if array is None else array.tobytes())
        self._directory = cache_directory / digest.hexdigest()[:16]
        with translate_os_errors("create", self._directory):
            cache_directory.mkdir(mode=0o700, exist_ok=True)
            self._directory.mkdir(exist_ok=True)
        self.testbed = AttackTestbed.load_or_calibrate(
            self._directory / "device", plan.home, plan.seed
        )
        with self.testbed.open_device() as rig:
            recorder = create_recorder(self.testbed.state_directory, config, rig, self.codec)
        self.codec, self.setup["kbps"] = recorder.codec, recorder.codec.info.kbps
        self.experiment = Experiment(self.testbed, self.codec, trial_clips, attacker_speech)

    def iter_conditions(self) -> Iterable[Condition]:
        plan = self.plan
        yield from self.experiment.iter_conditions(
            plan.groups, plan.attacks, plan.known_percentages
        )
        if "anonymity" in plan.attacks:
            yield from anonymity.AnonymizedClips(
                self.codec, self.evaluator.corpus, self.evaluator.trial_clips
            ).iter_conditions()

    def run_conditions(
        self, track_progress: ProgressTracker = lambda conditions, _: conditions
    ) -> Report:
        """Score all conditions, and return the results that the report is rendered from."""
        rows = [
            load_or_compute(
                self._directory,
                f"{condition.mode} {condition.name} {condition.role}",
                partial(self._score_condition, condition),
            )
            for condition in track_progress(
                self.iter_conditions(), sum(1 for _ in self.iter_conditions())
            )
        ]
        footprints = [
            load_or_compute(
                self._directory, f"footprint {group}", partial(self._measure_side_channels, group)
            )
            for group in self.plan.groups
        ]
        references = self.evaluator.references
        setup = self.setup | {
            "words": sum(len(split_words(reference)) for reference in references),
            "said": references[0],
            "sample": self.evaluator.trial_clips[self.evaluator.passages[0][0]].name,
        }
        return {
            "setup": setup,
            "rows": rows,
            "footprints": footprints,
            "anonymity": anonymity.assess_anonymity(rows),
        }

    def _score_condition(self, condition: Condition) -> Report:
        decoded = condition.render_trials()
        scores = self.evaluator.score_clips(decoded, condition.render_enrollment())
        sample = np.concatenate([decoded[index] for index in self.evaluator.passages[0]])
        return {
            "mode": condition.mode,
            "name": condition.name,
            "role": condition.role,
            "outcome": scores.outcome,
            **asdict(scores),
            "audio": encode_audio_uri(sample[: _SAMPLE_SECONDS * SAMPLE_RATE]),
        }

    def _measure_side_channels(self, group: int) -> Report:
        return asdict(
            measure_side_channels(
                self.testbed, self.codec, group, self.evaluator.trial_clips[0].samples
            )
        )
