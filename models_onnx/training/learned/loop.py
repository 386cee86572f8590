"""The optimization loop of the learned decoder."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from models_onnx.training.common.loop import DECAY_FRACTION
from models_onnx.training.common.muon import Muon
from models_onnx.training.learned.network import LearnedAdmm

_SOLVER_LEARNING_RATE = 0.02
# With fewer frames than this, the learning rate of the denoiser falls in proportion, since
# it would memorize the frames.
_FULL_RATE_FRAME_COUNT = 20_000
_WARMUP_FRACTION = 0.02


@dataclass(frozen=True)
class TrainingPhase:
    # Returns the loss of the network on a random batch.
    compute_batch_loss: Callable[[LearnedAdmm], Tensor]
    step_count: int
    denoiser_learning_rate: float


def train_network(
    network: LearnedAdmm, phase: TrainingPhase, frame_count: int, on_step: Callable[[], object]
) -> list[float]:
    """Train `network` in place on a set of `frame_count` frames, and return each step's loss.

    The learning rates rise linearly, and then decay linearly towards zero.
    """
    matrices: list[Tensor] = []
    vectors: list[Tensor] = [network.log_temporal_gains]
    for name, parameter in network.denoiser.named_parameters():
        (matrices if name.endswith("weight") else vectors).append(parameter)
    solver_rate, denoiser_rate = torch.zeros(()), torch.zeros(())
    muon = Muon(matrices, denoiser_rate, weight_decay=0.05)
    adam = torch.optim.Adam(
        [
            {"params": network.get_solver_parameters(), "lr": solver_rate},
            {"params": vectors, "lr": denoiser_rate},
        ],
        betas=(0.9, 0.98),
        fused=True,
    )
    data_scale = min(1, frame_count / _FULL_RATE_FRAME_COUNT)
    losses, step_count = [], phase.step_count
    for step in range(step_count):
        warmup = (step + 1) / (_WARMUP_FRACTION * step_count)
        scale = min(warmup, 1, (1 - step / step_count) / DECAY_FRACTION)
        solver_rate.fill_(_SOLVER_LEARNING_RATE * scale)
        denoiser_rate.fill_(phase.denoiser_learning_rate * scale * data_scale)
        loss = phase.compute_batch_loss(network)
        network.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        muon.step()
        adam.step()
        losses.append(loss.item())
        on_step()
    return losses
