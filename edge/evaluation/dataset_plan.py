"""The evaluation of a dataset. No utterance is scored with a model that was fitted to it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice

import numpy as np

from calibration.captures.camera import FittedCamera
from calibration.captures.fit import fit_camera
from calibration.captures.pairs import bin_frame, load_pairs
from calibration.captures.prior import FramePrior
from calibration.captures.reconstruction import FrameReconstructor
from calibration.errors import CalibrationError
from calibration.optics.operator import ForwardOperator
from calibration.signals.measurement import compute_dct
from calibration.signals.tiling import FrameTiling
from edge.audio.files import read_audio
from edge.audit.corpus import SAMPLE_RATE, read_sidecar_transcript
from edge.captures.normalization import MAX_LEVEL
from edge.errors import InputError
from edge.evaluation import tasks
from edge.evaluation.dataset import CaptureSet, Utterance
from edge.evaluation.methods import LEARNED, NO_PRIOR, NO_PSF, Method
from edge.evaluation.scoring import Reconstruction, Reference, Scorer, SpeechModels
from edge.evaluation.solvers import Solver
from edge.evaluation.tasks import NotApplicableError, Plan, RowLabel, Task
from models_onnx.arrays import Floats
from models_onnx.codecs import catalog
from models_onnx.codecs.description import DAC, XCODEC
from models_onnx.codecs.runtime import Codec
from models_onnx.learned.runtime import DecoderInfo

# The codec of each CODEC directory. Any other directory needs an installed codec of its own name.
_CODECS_BY_DIRECTORY = {
    "32x32_120_16khz_original": DAC,
    "32x32_80_16khz_xcodec_hubert_general_audio": XCODEC,
}
# A mask's utterances form the fewest folds that leave each fit `_SUFFICIENT_PAIR_COUNT` pairs.
_SUFFICIENT_PAIR_COUNT, _MAX_FOLD_COUNT = 100, 5
_FITTED_PAIR_COUNT, _PRIOR_FRAME_COUNT, _NO_PSF_PAIR_COUNT = 200, 2000, 3000
_MIN_RUN_LENGTH, _PRIOR_UTTERANCE_COUNT = 25, 50
# NoPSF reads at most this many DCT coefficients along each axis of a binned capture.
_NO_PSF_WINDOW = 32


@dataclass(frozen=True)
class _FittedKey:
    name: str
    camera: FittedCamera


class _MaskFit:
    """A camera and a prior, fitted on first use to the `training` utterances of one mask."""

    def __init__(self, description: str, training: Sequence[Utterance]) -> None:
        self._description, self._training = description, training
        self._reconstructors: dict[str, FrameReconstructor] = {}

    def reconstruct_pictures(self, method: Method, captures: Iterator[Floats]) -> Floats:
        """Return the displayed picture of each capture, as levels from 0 to 255."""
        if isinstance(key := self._key_or_error, NotApplicableError):
            raise key
        variant = method.name if method.name in (NO_PRIOR, LEARNED) else ""
        if variant not in self._reconstructors:
            problem = DecoderInfo("captures", "", 1, key.camera.model.geometry.field.cells)
            decoder = method.select_decoder(problem) if variant == LEARNED else None
            self._reconstructors[variant] = FrameReconstructor(key, variant != NO_PRIOR, decoder)
        reconstructor = self._reconstructors[variant]
        if method.solver:
            solve = partial(_solve_capture, method.solver, reconstructor, key.camera)
            return np.stack(list(map(solve, captures)))
        # One capture at a time, so that frames that do not match the fit are scored too.
        frames = (next(reconstructor.reconstruct_frames([capture])) for capture in captures)
        return np.stack([frame.levels for frame in frames])

    @cached_property
    def _key_or_error(self) -> _FittedKey | NotApplicableError:
        """The key. A failure is cached too, so that each method does not repeat the fit."""
        if not self._training:
            return NotApplicableError(
                f"{self._description} has only one utterance, which cannot be both fitted and "
                "scored",
                hint="add another utterance with that mask",
            )
        pairs = [
            pair for pairs in _read_pairs(self._training, _FITTED_PAIR_COUNT) for pair in pairs
        ]
        try:
            camera = fit_camera(load_pairs(*zip(*pairs, strict=True)), lambda: None)[0]
        except CalibrationError as error:
            return NotApplicableError(
                f"cannot fit {self._description} to its other utterances: {error}", hint=error.hint
            )
        if camera.cell_pixels == (1, 1):
            camera = replace(camera, prior=self._fit_prior())
        return _FittedKey(f"the fit of {self._description}", camera)

    def _fit_prior(self) -> FramePrior:
        sample = self._training[:: math.ceil(len(self._training) / _PRIOR_UTTERANCE_COUNT)]
        frames = np.concatenate([utterance.read_shown_frames() for utterance in sample])
        frames = frames[:: math.ceil(len(frames) / _PRIOR_FRAME_COUNT)]
        return fit_tiled_prior(frames / MAX_LEVEL, self._training[0].tiling)


def fit_tiled_prior(frames: Floats, tiling: FrameTiling) -> FramePrior:
    """Return the prior of pictures whose tiles are independent samples of `frames` (0 to 1)."""
    prior = FramePrior.from_frames(frames.reshape(len(frames), -1))
    mean = np.tile(prior.mean, tiling.frame_count)
    factor = np.kron(np.eye(tiling.frame_count, dtype=np.float32), prior.covariance_factor.T)
    mean, factor = (
        tiling.tile_frames(rows.reshape(-1, *frames.shape[1:])) for rows in (mean, factor)
    )
    return FramePrior(mean.ravel(), factor.reshape(len(factor), -1).T)


def _solve_capture(
    solver: Solver, reconstructor: FrameReconstructor, camera: FittedCamera, captured: Floats
) -> Floats:
    """Solve one capture for the intensities x = 2 * levels ** gamma - 1, and return the levels."""
    grid, levels = camera.model.geometry.field, camera.prior.mean
    if capture := reconstructor.whiten_capture(captured):
        matrix = capture.response / 2
        operator = ForwardOperator.from_matrix(matrix, (grid.rows, grid.columns))
        [cells] = solver((capture.measurement - matrix.sum(axis=1))[None], operator)
        levels = ((cells + 1) / 2) ** (1 / capture.gamma)
    return np.kron(MAX_LEVEL * levels.reshape(grid.rows, grid.columns), np.ones(camera.cell_pixels))


class _NoPsfFit:
    """The NoPSF network, trained on first use on `training`, utterances of other masks."""

    def __init__(self, training: Sequence[Utterance]) -> None:
        self._training = training

    def reconstruct_pictures(self, method: Method, captures: Iterator[Floats]) -> Floats:
        if not self._training:
            raise NotApplicableError(
                "NoPSF is trained on other masks than the one it scores, but there is only one",
                hint="add captures with another mask",
            )
        return self._network(_extract_features(list(captures))).clip(0, MAX_LEVEL)

    @cached_property
    def _network(self) -> Callable[[Floats], Floats]:
        from edge.audit.attacks.regression import train_regression

        all_pictures, all_features = [], []
        for pairs in _read_pairs(self._training, _NO_PSF_PAIR_COUNT):
            pictures, captures = zip(*pairs, strict=True)
            all_pictures.append(np.stack(pictures))
            all_features.append(_extract_features(captures))
        targets, features = np.concatenate(all_pictures), np.concatenate(all_features)
        shape, scale = targets.shape[1:], features.std(axis=0) + 1e-9
        predict = train_regression(features / scale, targets.reshape(len(targets), -1))
        return lambda queries: predict(queries / scale).reshape(-1, *shape)


def _extract_features(captures: Sequence[Floats]) -> Floats:
    """Return the low DCT coefficients of one utterance's captures, without their mean."""
    images = np.stack(list(map(bin_frame, captures)))
    rows, columns = (min(size, _NO_PSF_WINDOW) for size in images.shape[1:])
    features = compute_dct(images - images.mean(axis=0), (rows, columns))
    return features.reshape(len(images), -1)


def _read_pairs(
    utterances: Sequence[Utterance], pair_count: int
) -> Iterator[list[tuple[Floats, Floats]]]:
    """Yield runs of consecutive pairs from a sample of `utterances`, `pair_count` at most.

    Each run is the middle of its utterance, because both ends tend to be silent.
    """
    order = np.random.default_rng(0).permutation(len(utterances)).tolist()
    for used_count, index in enumerate(order):
        if not pair_count:
            return
        quota = math.ceil(pair_count / (len(order) - used_count))
        quota = min(max(quota, _MIN_RUN_LENGTH), pair_count)
        start = max(0, (utterances[index].count_pictures() - quota) // 2)
        pairs = list(islice(utterances[index].iter_pairs(), start, start + quota))
        pair_count -= len(pairs)
        yield pairs


class _ScoredUtterance:
    """An utterance whose reference is read once, for all methods."""

    def __init__(self, utterance: Utterance, codec: Codec | None) -> None:
        self._utterance, self._needs_audio = utterance, codec is not None

    @cached_property
    def _reference(self) -> Reference:
        utterance = self._utterance
        levels = utterance.read_shown_frames()
        reference = Reference(utterance.name, levels, utterance.read_ranges(len(levels)))
        if not (self._needs_audio and utterance.audio_path):
            return reference
        # The dataset's frames were encoded from the first channel, scaled to a peak of 1.
        audio = np.concatenate(list(read_audio(utterance.audio_path, SAMPLE_RATE, channel=1)))
        audio /= np.abs(audio).max() or 1
        return replace(
            reference, audio=audio, transcript=read_sidecar_transcript(utterance.audio_path)
        )

    def get_codec_output(self) -> list[Reconstruction]:
        return [Reconstruction(self._reference, None)]

    def reconstruct(self, fit: _MaskFit | _NoPsfFit, method: Method) -> list[Reconstruction]:
        reference, captures = self._reference, (pair[1] for pair in self._utterance.iter_pairs())
        pictures = fit.reconstruct_pictures(method, captures)
        levels = self._utterance.tiling.split_pictures(pictures)[: len(reference.levels)]
        if self._utterance.shown_path != self._utterance.captured_path:
            return [Reconstruction(reference, levels)]
        # A file of pairs is one utterance, so its confidence intervals resample frames.
        return [
            Reconstruction(Reference(f"{reference.name}-{index}", expected[None]), frame[None])
            for index, (expected, frame) in enumerate(
                zip(reference.levels, levels, strict=True), self._utterance.start_frame
            )
        ]


@dataclass(frozen=True)
class DatasetOptions:
    methods: Sequence[Method]
    # The group sizes to score. Empty selects all.
    groups: Sequence[int]
    # The most utterances to score in each capture set. None scores all.
    max_utterance_count: int | None
    codec_name: str | None
    scores_audio: bool
    models: SpeechModels | None


def plan_dataset(capture_sets: Sequence[CaptureSet], options: DatasetOptions) -> Plan:
    """Return one task for each capture set, utterance and method."""
    plan, groups = Plan(is_simulated=False), [item.group for item in capture_sets]
    if missing := [group for group in options.groups if group not in groups]:
        raise InputError(
            f"the dataset has no captures at G={missing[0]}",
            hint=f"give --group one of {', '.join(map(str, dict.fromkeys(groups)))}",
        )
    for capture_set in capture_sets:
        if options.groups and capture_set.group not in options.groups:
            continue
        codec = _load_codec(capture_set, options, plan.notes) if options.scores_audio else None
        plan.tasks += _iter_tasks(capture_set, options, Scorer(codec, options.models))
        if capture_set.is_pairs_file:
            plan.notes.append(
                f"{capture_set.name} is one utterance. The optics and the prior are fitted to its "
                f"first {capture_set.utterances[0].end_frame} frames and the rest are scored, "
                "which favors the prior."
            )
    return plan


def _load_codec(capture_set: CaptureSet, options: DatasetOptions, notes: list[str]) -> Codec | None:
    """Return the set's codec, or append to `notes` why the set has only image metrics."""
    audible_count = sum(utterance.has_audio for utterance in capture_set.utterances)
    directory_name = capture_set.codec_directory_name
    name = options.codec_name or _CODECS_BY_DIRECTORY.get(directory_name, directory_name)
    if not audible_count:
        reason = "it has no source audio with normalization files"
    elif options.codec_name or (
        name in catalog.get_codec_directories() and catalog.is_installed(name)
    ):
        if silent_count := len(capture_set.utterances) - audible_count:
            notes.append(
                f"{silent_count} utterances of {capture_set.name} have only image metrics: they "
                "have no source audio or no normalization files."
            )
        return catalog.load_codec(name)
    elif directory_name in _CODECS_BY_DIRECTORY:
        reason = f"its codec is not installed; run `lmic-edge models fetch {name}`"
    else:
        reason = f"no installed codec is named {name}; name its codec with --codec"
    notes.append(f"{capture_set.name} has only image metrics: {reason}.")
    return None


def _iter_tasks(capture_set: CaptureSet, options: DatasetOptions, scorer: Scorer) -> Iterator[Task]:
    fingerprint, by_mask = capture_set.compute_fingerprint(), capture_set.group_by_mask()
    mask_folds = list(by_mask.values())[::2], list(by_mask.values())[1::2]
    # A mask at an even index is scored by the network of the odd ones, and conversely.
    no_psf_fits = [_NoPsfFit([item for mask in fold for item in mask]) for fold in mask_folds[::-1]]
    assignments = (
        (utterance, fit, no_psf_fits[mask_index % 2])
        for mask_index, (mask_label, utterances) in enumerate(by_mask.items())
        for utterance, fit in _assign_fits(capture_set, mask_label, utterances)
    )
    for utterance, fit, no_psf_fit in islice(assignments, options.max_utterance_count):
        scored = _ScoredUtterance(utterance, scorer.codec)
        if scorer.codec and utterance.has_audio:
            label = RowLabel(tasks.CODEC, capture_set.name, "codec", capture_set.group)
            yield Task(label, utterance.name, fingerprint, scorer, scored.get_codec_output)
        for method in options.methods:
            yield Task(
                RowLabel(tasks.METHODS, capture_set.name, method.name, capture_set.group),
                utterance.name,
                fingerprint + method.fingerprint,
                scorer,
                partial(scored.reconstruct, no_psf_fit if method.name == NO_PSF else fit, method),
            )


def _assign_fits(
    capture_set: CaptureSet, mask_label: str, utterances: Sequence[Utterance]
) -> Iterator[tuple[Utterance, _MaskFit]]:
    """Yield each utterance to score, with a fit to other `utterances` of the same mask."""
    description = f"mask {mask_label}" if mask_label else "the unlabeled mask"
    if capture_set.is_pairs_file:
        yield utterances[1], _MaskFit(description, utterances[:1])
        return
    for scored, training in split_folds(utterances):
        fit = _MaskFit(description, training)
        yield from ((utterance, fit) for utterance in scored)


def split_folds(utterances: Sequence[Utterance]) -> list[tuple[list[Utterance], list[Utterance]]]:
    """Return (scored, training) utterances for cross-validation. Each is scored exactly once."""
    # A sample bounds the training pairs from below, and avoids reading every file of a large mask.
    pair_counts = {item: item.count_pictures() for item in utterances[: 2 * _MAX_FOLD_COUNT]}
    folds: list[tuple[list[Utterance], list[Utterance]]] = [(list(utterances), [])]
    for fold_count in range(2, min(len(utterances), _MAX_FOLD_COUNT) + 1):
        scored_folds = [list(utterances[start::fold_count]) for start in range(fold_count)]
        folds = [
            (scored, [item for other in scored_folds if other is not scored for item in other])
            for scored in scored_folds
        ]
        training_counts = [sum(pair_counts.get(item, 0) for item in fold[1]) for fold in folds]
        if min(training_counts) >= _SUFFICIENT_PAIR_COUNT:
            break
    return folds
