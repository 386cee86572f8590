"""The NoPSF network: a regression from features of measurements to frames."""

from collections.abc import Callable

import numpy as np
import torch

from models_onnx.arrays import Floats

_TRAINING_STEPS = 400
_HIDDEN_SIZE, _DROPOUT, _LEARNING_RATE, _TRAINING_BATCH_SIZE = 256, 0.3, 2e-3, 128


def train_regression(examples: Floats, targets: Floats) -> Callable[[Floats], Floats]:
    """Train a regression from the rows of `examples` to those of `targets`, and return it.

    The network sums a linear layer and a one-hidden-layer MLP. Its input is a frame and both
    neighbors.
    """

    def stack_context(rows: Floats) -> torch.Tensor:
        scaled = torch.tensor((rows - rows.mean(axis=0)) / (rows.std() + 1e-9), dtype=torch.float32)
        return torch.cat([scaled.roll(shift, 0) for shift in (-1, 0, 1)], dim=1)

    torch.manual_seed(0)
    inputs, centered = stack_context(examples), targets - targets.mean(axis=0)
    normalized_targets = torch.tensor(centered / centered.std(), dtype=torch.float32)
    input_size, output_size, layers = inputs.shape[1], normalized_targets.shape[1], torch.nn
    direct = layers.Linear(input_size, output_size)
    hidden = layers.Sequential(
        layers.Linear(input_size, _HIDDEN_SIZE),
        layers.GELU(),
        layers.Dropout(_DROPOUT),
        layers.Linear(_HIDDEN_SIZE, output_size),
    )
    optimizer = torch.optim.AdamW([*direct.parameters(), *hidden.parameters()], weight_decay=1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, _LEARNING_RATE, _TRAINING_STEPS)
    for batch in torch.randint(len(inputs), (_TRAINING_STEPS, _TRAINING_BATCH_SIZE)):
        optimizer.zero_grad()
        (
            direct(inputs[batch]) + hidden(inputs[batch]) - normalized_targets[batch]
        ).square().mean().backward()
        optimizer.step()
        schedule.step()
    hidden.eval()
    target_mean, target_std = targets.mean(axis=0), centered.std()

    @torch.no_grad()
    def predict_targets(queries: Floats) -> Floats:
        query_inputs = stack_context(queries)
        predictions = (direct(query_inputs) + hidden(query_inputs)).numpy()
        return np.asarray(target_mean + predictions * (target_std / predictions.std()))

    return predict_targets
