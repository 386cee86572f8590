"""ADMM unrolled in PyTorch, for training and export only.

Both networks estimate the cells x from whitened measurements y = A x + n. With the
eigendecomposition A^T A = V diag(s) V^T, the arguments are `basis` V (problems, cells, rank),
`eigenvalues` s (problems, 1, rank) and `projected` V^T A^T y (problems, exposures, rank).

Each iteration solves the data term exactly in this eigenbasis, and then applies the prior. The
penalties and the dual step sizes are learned for each iteration. The parameters' names are stored
in the exported graphs.
"""

import torch
from torch import Tensor, nn


def _solve_data_term(
    projected: Tensor, basis: Tensor, eigenvalues: Tensor, center: Tensor, penalty: Tensor
) -> Tensor:
    """Return the x that minimizes |y - A x|^2 + penalty |x - center|^2:

    x = center + V (V^T A^T y - s V^T center) / (s + penalty)
    """
    # The first center is a scalar zero, which saves a matrix product.
    residual = projected - eigenvalues * (center @ basis) if center.dim() else projected
    return center + (residual / (eigenvalues + penalty)) @ basis.transpose(1, 2)


def compute_fit_db(
    measurements: Tensor, projected: Tensor, basis: Tensor, eigenvalues: Tensor, cells: Tensor
) -> Tensor:
    """Return each exposure's signal-to-residual ratio in dB, at the best nonnegative gain.

    The explained power is E = max(<y, A x>, 0)^2 / |A x|^2, and the ratio is E / (|y|^2 - E).
    """
    coefficients = cells @ basis
    inner_product = (projected * coefficients).sum(dim=(0, 2)).clamp(min=0)
    explained_power = inner_product * (
        inner_product / ((eigenvalues * coefficients * coefficients).sum(dim=(0, 2)) + 1e-6)
    )
    total_power = (measurements * measurements).sum(dim=(0, 2))
    return 10 * torch.log10(
        (explained_power + 1e-6)
        / ((total_power - explained_power).clamp(min=0) + 1e-6 * total_power + 1)
    )


class BinaryPriorAdmm(nn.Module):
    """ADMM with a binary prior: each cell is -1 (dark) or 1 (lit). It returns posterior means.

    The prior step's penalty is each cell's own precision, so that a weakly measured cell gets a
    smaller log-likelihood ratio (LLR).
    """

    def __init__(self, iteration_count: int) -> None:
        super().__init__()
        self.iteration_count = iteration_count
        # Iteration k has the penalty exp(log_penalties[k]) / mean(1 / (s + 1)) **
        # penalty_powers[k].
        self.log_penalties = nn.Parameter(torch.zeros(iteration_count))
        self.penalty_powers = nn.Parameter(torch.linspace(0, 0.8, iteration_count))
        self.log_trust = nn.Parameter(torch.zeros(iteration_count))
        # The columns are the LLR's damping factor and the dual step size.
        self.dual_steps = nn.Parameter(torch.full((iteration_count, 2), 0.1))

    def compute_penalties(self, eigenvalues: Tensor) -> Tensor:
        """Return each iteration's penalty, with the shape (problems, iterations, 1)."""
        mean_variance = (1 / (eigenvalues + 1)).mean(dim=2, keepdim=True)
        return self.log_penalties[:, None].exp() * mean_variance ** -self.penalty_powers[:, None]

    def compute_half_llr(self, projected: Tensor, basis: Tensor, eigenvalues: Tensor) -> Tensor:
        """Return L, half of each cell's LLR of being lit.

        From z = L = 0, each iteration has a penalty rho, a gain g, a damping factor d and a dual
        step size e. With v = diag((A^T A + rho I)^-1):

            x = argmin |y - A x|^2 + rho |x - z|^2
            L = d L + (1 - d) g (x / v - rho z)
            c = tanh(L)
            z = c - e (1 - c^2) (L - (1 / v - rho) c) / rho
        """
        penalties = self.compute_penalties(eigenvalues)
        variances = (1 / (eigenvalues + penalties)) @ (basis * basis).transpose(1, 2)
        center = half_llr = torch.zeros(())
        for index in range(self.iteration_count):
            penalty, variance = penalties[:, index, None], variances[:, index, None]
            data_estimate = _solve_data_term(projected, basis, eigenvalues, center, penalty)
            new_half_llr = self.log_trust[index].exp() * (
                data_estimate / variance - penalty * center
            )
            half_llr = new_half_llr + self.dual_steps[index, 0] * (half_llr - new_half_llr)
            cells = torch.tanh(half_llr)
            dual = (1 - cells * cells) * (half_llr - (1 / variance - penalty) * cells)
            center = cells - self.dual_steps[index, 1] * dual / penalty
        return half_llr

    def estimate_cells(self, projected: Tensor, basis: Tensor, eigenvalues: Tensor) -> Tensor:
        return torch.tanh(self.compute_half_llr(projected, basis, eigenvalues))

    def forward(
        self, measurements: Tensor, response: Tensor, basis: Tensor, eigenvalues: Tensor
    ) -> tuple[Tensor, Tensor]:
        projected = measurements @ response
        cells = self.estimate_cells(projected, basis, eigenvalues)
        return cells, compute_fit_db(measurements, projected, basis, eigenvalues, cells.sign())


class FirstIteration(nn.Module):
    """The first iteration of `network`, which costs one matrix product instead of nine.

    Every cell gets the mean of the variances v, which avoids another pass over `basis`.
    """

    def __init__(self, network: BinaryPriorAdmm) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, measurements: Tensor, response: Tensor, basis: Tensor, eigenvalues: Tensor
    ) -> tuple[Tensor, Tensor]:
        projected = measurements @ response
        penalty = self.network.compute_penalties(eigenvalues)[:, :1]
        variance = (1 / (eigenvalues + penalty)).mean(dim=2, keepdim=True)
        data_estimate = _solve_data_term(projected, basis, eigenvalues, torch.zeros(()), penalty)
        gain = (1 - self.network.dual_steps[0, 0]) * self.network.log_trust[0].exp()
        return torch.tanh(gain * data_estimate / variance), projected


class FitScore(nn.Module):
    """The fit, in dB, of cells that are already known."""

    def forward(
        self,
        measurements: Tensor,
        projected: Tensor,
        basis: Tensor,
        eigenvalues: Tensor,
        cells: Tensor,
    ) -> Tensor:
        return compute_fit_db(measurements, projected, basis, eigenvalues, cells)


class GaussianPriorAdmm(nn.Module):
    """ADMM with a Gaussian prior on scrambled latent frames, in Peaceman-Rachford form.

    `prior` holds the tensors of `LatentPrior.build_graph_inputs`, which define the mean m and the
    covariance C of the cells. From z = m and u = 0, each iteration has penalties rho and tau and
    dual step sizes a and b:

        x = argmin |y - A x|^2 + rho |x - (z - u / rho)|^2
        u = u + a rho (x - z)
        z = m + C (tau C + I)^-1 (tau (x - m) + u)
        u = u + b tau (x - z)
    """

    def __init__(self, iteration_count: int) -> None:
        super().__init__()
        self.iteration_count = iteration_count
        self.log_penalties = nn.Parameter(torch.zeros(iteration_count, 2))
        self.dual_steps = nn.Parameter(torch.full((iteration_count, 2), 0.7))

    def estimate_cells(
        self, projected: Tensor, basis: Tensor, eigenvalues: Tensor, *prior: Tensor
    ) -> Tensor:
        cell_indices, value_indices, signs, mean, directions, variances, penalties = prior
        prior_mean = signs * mean.flatten(1).gather(1, value_indices)

        def compute_posterior_mean(weighted_estimate: Tensor, precision: Tensor) -> Tensor:
            frames = (
                (signs * (weighted_estimate[0] - precision * prior_mean))
                .gather(1, cell_indices)
                .view_as(mean)
            )
            shrunk = (frames @ directions) * (variances / (variances * precision + 1))
            return (
                prior_mean + signs * (shrunk @ directions.T).flatten(1).gather(1, value_indices)
            )[None]

        scaled_penalties = self.log_penalties.exp() * penalties
        cells, dual = prior_mean[None], torch.zeros(())
        for index in range(self.iteration_count):
            rho, tau = scaled_penalties[index, 0], scaled_penalties[index, 1]
            data_estimate = _solve_data_term(projected, basis, eigenvalues, cells - dual / rho, rho)
            dual = dual + self.dual_steps[index, 0] * rho * (data_estimate - cells)
            cells = compute_posterior_mean(tau * data_estimate + dual, tau)
            dual = dual + self.dual_steps[index, 1] * tau * (data_estimate - cells)
        return cells

    def forward(
        self,
        measurements: Tensor,
        response: Tensor,
        basis: Tensor,
        eigenvalues: Tensor,
        *prior: Tensor,
    ) -> tuple[Tensor, Tensor]:
        projected = measurements @ response
        cells = self.estimate_cells(projected, basis, eigenvalues, *prior)
        return cells, compute_fit_db(measurements, projected, basis, eigenvalues, cells)
