"""The Muon optimizer, batched over matrices of equal shape, with a tensor as its learning rate.

torch.optim.Muon processes one matrix at a time, which at this size costs more than the backward
pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Approximate U V^T for each matrix U S V^T, by five Newton-Schulz iterations.

    The coefficients are those of Jordan et al. (2024).
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    x: Tensor = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    # Many CPUs only emulate bfloat16, which is slow.
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.float()


class Muon:
    """The Muon optimizer, which orthogonalizes the momentum of each weight matrix."""

    def __init__(
        self, matrices: Sequence[Tensor], learning_rate: Tensor, weight_decay: float
    ) -> None:
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        shapes = dict.fromkeys(matrix.shape for matrix in matrices)
        self.groups = [[m for m in matrices if m.shape == shape] for shape in shapes]
        self.momenta = [torch.zeros_like(torch.stack(group)) for group in self.groups]

    @torch.no_grad()
    def step(self) -> None:
        """Apply one update: orthogonalized Nesterov momentum, with decoupled weight decay."""
        for group, momentum in zip(self.groups, self.momenta, strict=True):
            gradient = torch.stack(
                [matrix.grad for matrix in group if matrix.grad is not None]
            ).nan_to_num(0, 0, 0)
            momentum.lerp_(gradient, 0.05)
            # This scale matches the RMS of AdamW's update, so both can share a learning rate.
            update = (
                orthogonalize_matrices(gradient.lerp(momentum, 0.95))
                * 0.2
                * max(group[0].shape) ** 0.5
            )
            update = self.learning_rate * (update + self.weight_decay * torch.stack(group))
            torch._foreach_sub_(group, list(update.contiguous()))
