"""Band attributions from surrogate models, validated by deleting bands from the model's input."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from edge.audit.explain.bands import apply_band_masks
from edge.audit.explain.surrogates import fit_lemna, fit_lime
from models_onnx.arrays import Bools, Floats

METHODS = {"LIME": fit_lime, "LEMNA": fit_lemna}
_HELD_OUT_FRACTION = 0.2
_DELETED_FRACTION = 0.2
_RANDOM_DELETIONS = 16
_BATCH_SIZE = 4


@dataclass(frozen=True)
class Attribution:
    """The band importances that one method assigns to one model output."""

    importance: list[float]
    # The fit of the surrogate on held-out perturbations.
    r2: float
    mse: float
    # The unperturbed output, and its decrease without the top bands or as many random bands.
    intact: float
    top_drop: float
    random_drop: float

    @property
    def is_confirmed(self) -> bool:
        return self.top_drop > max(self.random_drop, 0)


def compute_attributions(
    samples: Floats,
    model: Callable[[Floats], Floats],
    bands: Floats,
    perturbation_count: int,
    on_progress: Callable[[int], object] = lambda _: None,
) -> list[dict[str, Attribution]]:
    """Return, for each output of `model`, the attribution of each of `METHODS`.

    `model` maps an array of shape (clips, samples) to one of shape (clips, outputs).
    """

    def evaluate_masks(masks: Bools, on_batch: Callable[[int], object] = lambda _: None) -> Floats:
        batch_outputs = []
        for start in range(0, len(masks), _BATCH_SIZE):
            batch_outputs.append(
                model(apply_band_masks(samples, bands, masks[start : start + _BATCH_SIZE]))
            )
            on_batch(len(batch_outputs[-1]))
        return np.concatenate(batch_outputs, dtype=np.float64)

    rng = np.random.default_rng(0)
    masks = rng.random((perturbation_count, len(bands))) > rng.uniform(
        0.05, 0.6, (perturbation_count, 1)
    )
    all_outputs, features = evaluate_masks(masks, on_progress), masks.astype(np.float64)
    held_out_count = round(perturbation_count * _HELD_OUT_FRACTION)
    deleted_count = max(1, round(_DELETED_FRACTION * len(bands)))

    def mask_top_bands(values: Floats) -> Bools:
        return np.asarray(np.argsort(np.argsort(-values)) >= deleted_count)

    intact = evaluate_masks(np.ones((1, len(bands)), bool))[0]
    random_outputs = evaluate_masks(
        mask_top_bands(rng.random((_RANDOM_DELETIONS, len(bands))))
    ).mean(axis=0)
    attributions: list[dict[str, Attribution]] = [{} for _ in intact]
    for index, outputs in enumerate(all_outputs.T):
        for name, fit in METHODS.items():
            surrogate = fit(features[held_out_count:], outputs[held_out_count:])
            importance = surrogate.compute_importance(features)
            mse = float(
                np.square(
                    surrogate.predict(features[:held_out_count]) - outputs[:held_out_count]
                ).mean()
            )
            variance = float(outputs[:held_out_count].var())
            attributions[index][name] = Attribution(
                importance.tolist(),
                1 - mse / variance if variance else 0.0,
                mse,
                float(intact[index]),
                float(intact[index] - evaluate_masks(mask_top_bands(importance[None]))[0, index]),
                float(intact[index] - random_outputs[index]),
            )
    return attributions
