"""The training set for captures of another camera: a LenslessMic partition or a file of pairs.

A frame lies in the span of any prior that it helped to estimate, which makes it far easier to
recover than a new frame. The examples are therefore split into folds, and each fold gets a prior
that was estimated without it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice

import numpy as np
import torch
from torch import Tensor

from calibration.captures.pairs import MIN_PAIR_COUNT, load_pairs
from calibration.captures.prior import FramePrior
from calibration.captures.reconstruction import LEARNED_FLOOR, FrameReconstructor
from calibration.captures.solver import WhitenedCapture, linearize_frame
from edge.captures.fit import fit_capture_key
from edge.errors import CalibrationError
from edge.evaluation.dataset import CaptureSet, Utterance
from models_onnx.arrays import Floats
from models_onnx.learned.runtime import DecoderInfo
from models_onnx.training.learned.loop import TrainingPhase
from models_onnx.training.learned.losses import compute_loss
from models_onnx.training.learned.network import DataTensors, LearnedAdmm, PriorTensors

MAX_MASK_COUNT = 3
MAX_PAIRS_PER_MASK = 160
_MAX_EXTRA_PRIOR_FRAMES = 2000
# Each example holds the eigenvectors of its own linear system, a matrix of (cells, cells).
_MAX_BASIS_BYTES = 2 << 30
_FOLD_COUNT = 16
_LEARNING_RATE = 0.006
_EXAMPLES_PER_BATCH = 4


@dataclass(frozen=True)
class _Example:
    """One capture's linearized problem, in the deviation of its levels from `prior_mean`."""

    levels: Tensor
    prior_mean: Tensor
    basis: Tensor
    eigenvalues: Tensor
    projected: Tensor
    prior: PriorTensors
    initial_deviation: Tensor


@dataclass(frozen=True)
class _FittedMask:
    reconstructor: FrameReconstructor
    # Screen levels from 0 to 1, with shape (frames, cell rows, cell columns).
    levels: Floats
    cell_pixels: tuple[int, int]
    captures: Sequence[Floats]


class CaptureTrainingSet:
    """Real captures of the masks that have the most utterances. `on_progress` counts the work.

    Of a file of pairs, only the part that `evaluate` does not score is read.
    """

    default_step_count = 300

    def __init__(self, capture_set: CaptureSet, on_progress: Callable[[], object]) -> None:
        by_mask = sorted(capture_set.group_by_mask().values(), key=len, reverse=True)
        if capture_set.is_pairs_file:
            by_mask = [list(capture_set.utterances[:1])]
        # If no mask has enough pairs, fitting the first one raises the error that says so.
        selected = list(islice(filter(_has_enough_pairs, by_mask), MAX_MASK_COUNT)) or by_mask[:1]
        by_mask = selected + [utterances for utterances in by_mask if utterances not in selected]
        masks = [_fit_mask(utterances, on_progress) for utterances in selected]
        if len(shapes := {mask.levels.shape[1:] for mask in masks}) > 1:
            raise CalibrationError(
                f"the shown frames of {capture_set.name} differ in size: {sorted(shapes)}",
                hint="train on frames of one size",
            )
        levels = np.concatenate([mask.levels for mask in masks])
        extra_levels = islice(_iter_unused_levels(by_mask, masks), _MAX_EXTRA_PRIOR_FRAMES)
        prior_levels = np.stack([frame.ravel() for frame in chain(levels, extra_levels)])
        prior = FramePrior.from_frames(prior_levels)
        self.frame_prior = prior.mean, prior.covariance_factor
        self.info = DecoderInfo("captures", "", 1, levels[0].size)

        sources = [(mask.reconstructor, capture) for mask in masks for capture in mask.captures]
        example_count = min(len(levels), _MAX_BASIS_BYTES // (4 * levels[0].size ** 2))
        fold_count = min(_FOLD_COUNT, example_count // _EXAMPLES_PER_BATCH)
        self._folds: list[list[_Example]] = []
        for indices in np.array_split(np.arange(example_count), fold_count):
            fold_prior = FramePrior.from_frames(np.delete(prior_levels, indices, axis=0))
            fold = []
            for index in indices:
                reconstructor, captured = sources[index]
                if capture := reconstructor.whiten_capture(captured):
                    fold.append(_make_example(capture, fold_prior, levels[index]))
                on_progress()
            self._folds += [fold] if fold else []
        self.frame_count = sum(map(len, self._folds))

    def initialize_network(self, network: LearnedAdmm) -> None:
        examples = chain.from_iterable(self._folds)
        network.initialize_power_mean(torch.cat([example.prior.variances for example in examples]))

    def plan_phases(self, step_count: int) -> list[TrainingPhase]:
        return [TrainingPhase(self._compute_batch_loss, step_count, _LEARNING_RATE)]

    def _compute_batch_loss(self, network: LearnedAdmm) -> Tensor:
        fold = self._folds[int(torch.randint(len(self._folds), ()))]
        examples = [fold[index] for index in torch.randperm(len(fold))[:_EXAMPLES_PER_BATCH]]

        def apply_bases(vectors: Tensor, transpose: bool) -> Tensor:
            bases = (example.basis.T if transpose else example.basis for example in examples)
            return torch.stack(list(map(torch.mv, bases, vectors)))

        data = DataTensors(
            torch.cat([example.projected for example in examples]),
            torch.cat([example.eigenvalues for example in examples]),
            lambda cells: apply_bases(cells, transpose=True),
            lambda modes: apply_bases(modes, transpose=False),
        )
        priors = [example.prior for example in examples]
        prior = PriorTensors(
            *(
                torch.cat([getattr(prior, name) for prior in priors])
                if name != "directions"
                else priors[0].directions
                for name in PriorTensors._fields
            )
        )
        initial_deviations = torch.stack([example.initial_deviation for example in examples])
        estimated = examples[0].prior_mean + network.estimate_frames(
            data, prior, initial_deviations
        )
        expected = torch.stack([example.levels for example in examples])
        return compute_loss(estimated.view_as(expected), expected)


def _has_enough_pairs(utterances: Sequence[Utterance]) -> bool:
    pair_counts = accumulate(utterance.count_pictures() for utterance in utterances)
    return any(pair_count >= MIN_PAIR_COUNT for pair_count in pair_counts)


def _fit_mask(utterances: Sequence[Utterance], on_progress: Callable[[], object]) -> _FittedMask:
    all_pairs = chain.from_iterable(utterance.iter_pairs() for utterance in utterances)
    shown, captures = zip(*islice(all_pairs, MAX_PAIRS_PER_MASK), strict=True)
    pairs = load_pairs(shown, captures)
    reconstructor = FrameReconstructor(fit_capture_key(pairs, on_progress))
    return _FittedMask(reconstructor, pairs.levels, pairs.cell_pixels, captures)


def _iter_unused_levels(
    by_mask: Sequence[Sequence[Utterance]], masks: Sequence[_FittedMask]
) -> Iterator[Floats]:
    """Yield the levels of the pictures of `by_mask` that are not among those of `masks`."""
    height, width = masks[0].cell_pixels
    for index, utterances in enumerate(by_mask):
        pictures = chain.from_iterable(
            utterance.tiling.tile_frames(utterance.read_shown_frames()) for utterance in utterances
        )
        used_count = len(masks[index].levels) if index < len(masks) else 0
        for picture in islice(pictures, used_count, None):
            if (cells := picture[::height, ::width]).shape == masks[0].levels.shape[1:]:
                yield cells / np.float32(255)


def _make_example(capture: WhitenedCapture, prior: FramePrior, levels: Floats) -> _Example:
    frame = linearize_frame(capture, prior, LEARNED_FLOOR)
    problem = frame.equations.diagonalize()
    inputs = frame.make_latent_prior().build_graph_inputs(problem.eigenvalues)
    # The examples of a fold share one matrix of directions.
    inputs |= {"directions": prior.eigendecomposition[0], "penalties": inputs["penalties"][None]}
    return _Example(
        torch.from_numpy(levels),
        torch.from_numpy(prior.mean),
        torch.from_numpy(problem.basis[0]),
        torch.from_numpy(problem.eigenvalues[0]),
        torch.from_numpy((problem.measurements @ problem.response)[0]),
        PriorTensors(**{name: torch.from_numpy(array) for name, array in inputs.items()}),
        torch.from_numpy(frame.deviation),
    )
