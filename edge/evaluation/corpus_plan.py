"""The evaluation of a speech corpus through a simulated rig."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from calibration.procedure.mask import generate_mask
from edge.audit.attacks.layouts import AnalogLayout
from edge.audit.attacks.testbed import AttackTestbed
from edge.audit.corpus import SAMPLE_RATE, Clip, read_attacker_speech, read_clip, read_manifest
from edge.audit.metrics.speech import MIN_STOI_SAMPLES
from edge.captures.normalization import compute_ranges, normalize_latents
from edge.errors import InputError
from edge.evaluation import tasks
from edge.evaluation.device import SimulatedDevice
from edge.evaluation.methods import NO_PRIOR, NO_PSF, UNROLLED, Method
from edge.evaluation.scoring import Reconstruction, Reference, Scorer
from edge.evaluation.simulation import ExposureBatch, record_latents
from edge.evaluation.tasks import NotApplicableError, Plan, RowLabel, Task
from edge.link.modes import get_mode_class
from models_onnx.admm.runtime import solve_admm
from models_onnx.arrays import Bools, Floats
from models_onnx.audio_paths import find_audio_files
from models_onnx.codecs.loudness import normalize_clip
from models_onnx.codecs.runtime import Codec
from models_onnx.learned.runtime import DecoderInfo

if TYPE_CHECKING:
    from edge.audit.attacks.conditions import AttackedRecording, Attacker

RIGHT_PSF, WRONG_PSF = "right PSF", "wrong PSF"
_MIN_PEAK = 1e-4


def select_clips(directory: Path, seconds: float) -> list[Clip]:
    """Return a fixed random sample of the clips under `directory` that lasts `seconds` or more.

    Clips that are silent or too short for STOI are left out.
    """
    paths, manifest = find_audio_files(directory), read_manifest(directory)
    clips: list[Clip] = []
    sample_count = 0
    for index in np.random.default_rng(0).permutation(len(paths)).tolist():
        clip = read_clip(paths[index], directory, paths[index].parent.name, manifest)
        if len(clip.samples) >= MIN_STOI_SAMPLES and np.abs(clip.samples).max() > _MIN_PEAK:
            clips.append(clip)
            sample_count += len(clip.samples)
        if sample_count >= seconds * SAMPLE_RATE:
            break
    if not clips:
        raise InputError(
            f"{directory} has no CODEC/lensless_TAG/NAME.mkv, no pairs.npz, and no audible audio "
            f"file of {MIN_STOI_SAMPLES / SAMPLE_RATE:g} s or more",
            hint="give a partition of the LenslessMic dataset, or a directory of speech",
        )
    return sorted(clips, key=lambda clip: clip.name)


class _EncodedCorpus:
    """The clips' latents, and what the attacks on them share. Both are computed on first use."""

    def __init__(
        self,
        clips: Sequence[Clip],
        codec: Codec,
        device: SimulatedDevice,
        attacker_speech: Floats | None,
    ) -> None:
        self._clips, self.codec, self.device = clips, codec, device
        self._attacker_speech = attacker_speech

    @cached_property
    def clip_latents(self) -> list[Floats]:
        return [self.codec.create_encoder().process_all(clip.samples) for clip in self._clips]

    @cached_property
    def references(self) -> list[Reference]:
        references = []
        for clip, latents in zip(self._clips, self.clip_latents, strict=True):
            ranges = compute_ranges(latents)
            levels = normalize_latents(latents, ranges)
            references.append(Reference(clip.name, levels, ranges, clip.samples, clip.transcript))
        return references

    @cached_property
    def attacker(self) -> "Attacker":
        from edge.audit.attacks.conditions import Attacker

        state_directory, key = self.device.calibration
        if self.device.rig_name != "sim" or key.model.is_joint:
            raise NotApplicableError(
                "the attacker measures other masks on a noiseless copy of the rig, which only the "
                "reference rig with separable colors has",
                hint="run it on the default rig",
            )
        return Attacker(AttackTestbed(state_directory, key), self.codec, self._attacker_speech)

    def get_codec_outputs(self) -> list[Reconstruction]:
        return [Reconstruction(reference, None) for reference in self.references]

    def split_latents(
        self, latents: Floats, is_matched: Bools | None = None
    ) -> list[Reconstruction]:
        """Split the estimated `latents` of the concatenated clips, and drop any padding."""
        reconstructions, start = [], 0
        for reference, expected in zip(self.references, self.clip_latents, strict=True):
            frames = slice(start, start := start + len(expected))
            levels = normalize_latents(latents[frames], compute_ranges(expected))
            reconstructions.append(
                Reconstruction(
                    reference, levels, None if is_matched is None else is_matched[frames]
                )
            )
        return reconstructions


class _GroupExperiments:
    """The experiments at one group size, which share the recordings of the corpus."""

    def __init__(self, corpus: _EncodedCorpus, group: int) -> None:
        self._corpus, self._group = corpus, group

    def run_method(self, method: Method) -> list[Reconstruction]:
        if method.name == NO_PSF:
            return self._corpus.split_latents(self._unscrambled[1].estimate_latents_without_psf())
        if method.name == UNROLLED:
            return self._corpus.split_latents(_decode_as_player(self._batches)[0])
        solve = self._select_solver(method)
        latents = [batch.decode_latents(solve(batch)) for batch in self._batches]
        return self._corpus.split_latents(np.concatenate(latents))

    def run_guessed_psf(self, percent: int) -> list[Reconstruction]:
        layout, recording = self._unscrambled
        cells = recording.estimate_cells_with_guessed_psf(percent)
        return self._corpus.split_latents(layout.estimate_latents(cells))

    def authenticate_genuine(self) -> list[Reconstruction]:
        return self._corpus.split_latents(*_decode_as_player(self._batches))

    def authenticate_forged(self) -> list[Reconstruction]:
        """Record each clip through its own random mask, and decode it with the enrolled key."""
        corpus, all_latents, all_matches = self._corpus, [], []
        state_directory, key = corpus.device.calibration
        mask_shape = state_directory.load_enrollment().mask.shape
        for index, latents in enumerate(corpus.clip_latents):
            # The second seed word separates these masks from that of any calibration seed.
            mask = generate_mask(mask_shape, np.random.default_rng([index, 1, 1]))
            batches = record_latents(state_directory, key, corpus.codec, self._group, latents, mask)
            decoded, is_matched = _decode_as_player(list(batches))
            all_latents.append(decoded[: len(latents)])
            all_matches.append(is_matched[: len(latents)])
        return corpus.split_latents(np.concatenate(all_latents), np.concatenate(all_matches))

    def _select_solver(self, method: Method) -> Callable[[ExposureBatch], Floats]:
        if solver := method.solver:
            return lambda batch: solver(batch.measurements, batch.operator)
        if method.name == NO_PRIOR:
            return _solve_without_prior
        info = self._corpus.codec.info
        decoder = method.select_decoder(
            DecoderInfo("rig", info.name, self._group**2, info.latent_size)
        )
        return lambda batch: decoder.solve(batch.system, batch.measurements[None], batch.prior)[0][
            0
        ]

    @cached_property
    def _batches(self) -> list[ExposureBatch]:
        corpus = self._corpus
        latents = np.concatenate(corpus.clip_latents)
        return list(record_latents(*corpus.device.calibration, corpus.codec, self._group, latents))

    @cached_property
    def _unscrambled(self) -> tuple[AnalogLayout, "AttackedRecording"]:
        """The audit's recording in the paper's layout: tiled, min-max normalized frames."""
        attacker, codec = self._corpus.attacker, self._corpus.codec
        from edge.audit.attacks.conditions import AttackedRecording

        layout = AnalogLayout(attacker.testbed.key, codec, attacker.latents, self._group)
        latents = np.concatenate(self._corpus.clip_latents)
        return layout, AttackedRecording(attacker, layout, latents, is_scrambled=False)


def _decode_as_player(batches: Sequence[ExposureBatch]) -> tuple[Floats, Bools]:
    """Return the player's latents, and whether each frame's exposure matches the key."""
    results = [
        (result.latents, result.is_match)
        for batch in batches
        for result in batch.receiver.decode_exposures(batch.exposures)
        if result.latents is not None
    ]
    return (
        np.concatenate([latents for latents, _ in results]),
        np.concatenate([np.full(len(latents), is_match) for latents, is_match in results]),
    )


def _solve_without_prior(batch: ExposureBatch) -> Floats:
    """Run the unrolled ADMM with a white prior that has the cells' total variance.

    Brightness normalization removes nearly all evidence of the cells' mean, so model error would
    determine it. The scrambler makes the true mean close to 0, so it is set to 0.
    """
    variances = batch.prior.variances
    white_prior = replace(batch.prior, variances=np.full_like(variances, variances.mean()))
    [cells], _ = solve_admm(batch.system, batch.measurements[None], white_prior)
    return np.asarray(cells - cells.mean(axis=1, keepdims=True))


@dataclass(frozen=True)
class CorpusOptions:
    methods: Sequence[Method]
    groups: Sequence[int]
    # Any of `tasks.METHODS`, `tasks.PSF_SWEEP` and `tasks.AUTHENTICATION`.
    experiments: Sequence[str]
    known_percentages: Sequence[int]
    attacker_speech_directory: Path | None


def plan_corpus(
    clips: Sequence[Clip],
    codec: Codec,
    device: SimulatedDevice,
    scorer: Scorer,
    options: CorpusOptions,
) -> Plan:
    """Return one task for each row. The W sweep and authentication use the first group size."""
    for group in options.groups:
        get_mode_class("analog", group)
    attacker_speech = read_attacker_speech(options.attacker_speech_directory)
    # The clips are scored at the level at which the recorder gives them to the codec.
    clips = [replace(clip, samples=normalize_clip(clip.samples, codec.info)) for clip in clips]
    corpus = _EncodedCorpus(clips, codec, device, attacker_speech)
    inputs = [device.fingerprint, asdict(codec.info), [(c.name, c.transcript) for c in clips]]
    digest = hashlib.sha256(json.dumps(inputs).encode())
    for samples in (*(clip.samples for clip in clips), attacker_speech):
        digest.update(b"" if samples is None else samples.tobytes())

    def make_task(
        experiment: str,
        method: Method,
        group: int,
        reconstruct_clips: Callable[[], Sequence[Reconstruction]],
    ) -> Task:
        label = RowLabel(experiment, device.description, method.name, group)
        return Task(label, "", digest.hexdigest() + method.fingerprint, scorer, reconstruct_clips)

    def iter_group_tasks(group: int) -> Iterator[Task]:
        experiments = _GroupExperiments(corpus, group)
        if tasks.METHODS in options.experiments:
            for method in options.methods:
                yield make_task(
                    tasks.METHODS, method, group, partial(experiments.run_method, method)
                )
        if group != options.groups[0]:
            return
        if tasks.PSF_SWEEP in options.experiments:
            for percent in options.known_percentages:
                run_attack = partial(experiments.run_guessed_psf, percent)
                yield make_task(tasks.PSF_SWEEP, Method(f"W = {percent}%"), group, run_attack)
        if tasks.AUTHENTICATION in options.experiments:
            for name, run_test in (
                (RIGHT_PSF, experiments.authenticate_genuine),
                (WRONG_PSF, experiments.authenticate_forged),
            ):
                yield make_task(tasks.AUTHENTICATION, Method(name), group, run_test)

    plan = Plan(is_simulated=True)
    if scorer.codec:
        plan.tasks.append(make_task(tasks.CODEC, Method("codec"), 1, corpus.get_codec_outputs))
    plan.tasks += [task for group in options.groups for task in iter_group_tasks(group)]
    seconds = sum(len(clip.samples) for clip in clips) / SAMPLE_RATE
    plan.notes.append(
        f"The results are simulated: {len(clips)} clips ({seconds:.0f} s) with the codec "
        f"{codec.info.name}, through {device.description}."
    )
    labels = [task.label for task in plan.tasks]
    if any(label.method == NO_PSF or label.experiment == tasks.PSF_SWEEP for label in labels):
        plan.notes.append(
            f"{NO_PSF} and the W sweep attack the paper's unscrambled layout, and not the "
            "recorder's scrambled one."
        )
    return plan
