"""Maximum a posteriori (MAP) estimation of one frame's screen levels.

For a whitened capture y with response A, the screen levels l minimize

    |y - A @ l ** gamma|^2 + (l - mean).T @ inv(C) @ (l - mean),  C = L @ L.T + floor * I

where the mean and L come from `FramePrior`. Two Gauss-Newton iterations, solved by Cholesky
factorization, find the point at which to linearize l ** gamma and estimate `floor` by MacKay's
evidence update. An unrolled ADMM then solves the linearized problem.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from calibration.captures.prior import FramePrior
from calibration.optics.match import compute_match_threshold_db
from models_onnx.admm.runtime import LatentPrior, solve_admm
from models_onnx.arrays import Floats

_LINEARIZATION_ITERATIONS = 2
# The gamma curve is flat at black, where its tangent carries no information on the level.
_MIN_LINEARIZATION_LEVEL = 0.1
# The bounds of the variance floor, for levels from 0 to 1.
_FLOOR_RANGE = (2e-4, 0.25)


@dataclass(frozen=True)
class WhitenedCapture:
    """The model `measurement` = `response` @ levels ** `gamma` + white noise."""

    # The shape is (coefficients, cells).
    response: Floats
    measurement: Floats
    gamma: float
    # The expected squared norm of the noise.
    noise_energy: float

    @cached_property
    def _gram(self) -> Floats:
        return np.asarray(self.response.T @ self.response)

    def linearize(self, levels: Floats, origin: Floats) -> "NormalEquations":
        """Return the least-squares problem in l - `origin`, with the tangent taken at `levels`."""
        levels = np.maximum(levels, _MIN_LINEARIZATION_LEVEL).astype(np.float32)
        slope = self.gamma * levels ** (self.gamma - 1)
        residual = self.measurement - self.response @ (
            levels**self.gamma + slope * (origin - levels)
        )
        return NormalEquations(
            self._gram * np.outer(slope, slope),
            slope * (residual @ self.response),
            float(residual @ residual),
        )


@dataclass(frozen=True)
class DiagonalizedProblem:
    """A `DataTerm` of the ADMM solvers, and its measurements (1, 1, rank + 1)."""

    basis: Floats
    eigenvalues: Floats
    measurements: Floats

    @property
    def response(self) -> Floats:
        rank = self.basis.shape[2]
        return np.asarray(np.eye(rank + 1, rank, dtype=np.float32) * np.sqrt(self.eigenvalues))


@dataclass(frozen=True)
class NormalEquations:
    """The terms of |y - A @ x|^2: `gram` is A.T @ A, `projected` A.T @ y, and `energy` y.T @ y."""

    gram: Floats
    projected: Floats
    energy: float

    def diagonalize(self) -> DiagonalizedProblem:
        """Return an equivalent problem with one measurement per eigenvector of `gram`.

        One more measurement holds the energy that lies outside the range of A.
        """
        eigenvalues, basis = linalg.eigh(self.gram, driver="evd", check_finite=False)
        # Rounding can make the smallest eigenvalues negative.
        eigenvalues = np.maximum(eigenvalues, np.finfo(np.float32).eps * eigenvalues.mean())
        in_range = self.projected @ basis / np.sqrt(eigenvalues)
        out_of_range = np.sqrt(max(self.energy - float(in_range @ in_range), 0))
        return DiagonalizedProblem(
            np.ascontiguousarray(basis[None]),
            eigenvalues[None, None],
            np.append(in_range, out_of_range).astype(np.float32)[None, None],
        )


@dataclass(frozen=True)
class LinearizedFrame:
    """The linear problem of one capture, in the deviation of the levels from `prior.mean`."""

    equations: NormalEquations
    prior: FramePrior
    variance_floor: float
    # The solution of the last Gauss-Newton iteration.
    deviation: Floats
    # The lowest fit at which the capture matches the optics.
    match_threshold_db: float

    def make_latent_prior(self) -> LatentPrior:
        """Return N(0, C) in the form that the ADMM solvers take."""
        eigenvectors, variances = self.prior.eigendecomposition
        return _make_unscrambled_prior(eigenvectors, variances + self.variance_floor)

    def solve_unrolled(self) -> tuple[Floats, float]:
        """Return the deviation and its fit in dB, from the ADMM solver of analog mode."""

        def multiply_by_root(matrix: Floats) -> Floats:
            return self.prior.apply_covariance_power(matrix, self.variance_floor, 0.5)

        # Substituting x = sqrt(C) @ w makes the prior white. Without that, a few ADMM iterations
        # do not converge on unscrambled frames.
        equations, cell_count = self.equations, len(self.deviation)
        problem = NormalEquations(
            multiply_by_root(multiply_by_root(equations.gram).T),
            multiply_by_root(equations.projected),
            equations.energy,
        ).diagonalize()
        white_prior = _make_unscrambled_prior(
            np.eye(cell_count, dtype=np.float32), np.ones(cell_count)
        )
        solution, fit_db = solve_admm(problem, problem.measurements, white_prior)
        return multiply_by_root(solution[0, 0]), float(fit_db[0])


def linearize_frame(
    capture: WhitenedCapture, prior: FramePrior, variance_floor: float
) -> LinearizedFrame:
    """Linearize `capture` near its MAP estimate. `variance_floor` is the floor's initial value."""
    equations = capture.linearize(prior.mean, prior.mean)
    for _ in range(_LINEARIZATION_ITERATIONS):
        deviation, variance_floor = _solve_and_update_floor(equations, prior, variance_floor)
        equations = capture.linearize((prior.mean + deviation).clip(0, 1), prior.mean)
    # Unscrambled frames differ in contrast, so the threshold follows each frame's own SNR.
    signal_to_noise = max(equations.energy / capture.noise_energy - 1, 1e-6)
    threshold_db = compute_match_threshold_db(10 * np.log10(signal_to_noise))
    return LinearizedFrame(equations, prior, variance_floor, deviation, threshold_db)


def _solve_and_update_floor(
    equations: NormalEquations, prior: FramePrior, variance_floor: float
) -> tuple[Floats, float]:
    """Return the MAP deviation x, and MacKay's update of `variance_floor`.

    With the posterior covariance P = inv(gram + inv(C)), the update multiplies the floor by

        |inv(C) @ x|^2 / trace(inv(C) - inv(C) @ P @ inv(C))

    This raises the floor for a frame that is unlike the fitted ones.
    """

    def apply_precision(matrix: Floats) -> Floats:
        return prior.apply_covariance_power(matrix, variance_floor, -1)

    precision = apply_precision(np.eye(len(prior.mean), dtype=np.float32))
    # The matrix is symmetric, and LAPACK factorizes its transpose without a copy.
    cholesky = linalg.cholesky(
        (precision + equations.gram).T, lower=True, overwrite_a=True, check_finite=False
    )
    posterior_root = linalg.lapack.strtri(cholesky, lower=True, overwrite_c=True)[0]
    deviation = posterior_root @ equations.projected @ posterior_root
    ratio = np.square(precision @ deviation).sum() / max(
        np.trace(precision) - np.square(apply_precision(posterior_root)).sum(), 1e-12
    )
    return deviation, float(np.clip(variance_floor * ratio, *_FLOOR_RANGE))


def _make_unscrambled_prior(directions: Floats, variances: Floats) -> LatentPrior:
    ones = np.ones((1, len(directions)))
    return LatentPrior(
        np.arange(len(directions))[None], ones, 0 * ones[None], directions, variances[None, None]
    )
