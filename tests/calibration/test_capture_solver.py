import numpy as np
import pytest
from scipy import optimize

from calibration.captures.prior import FramePrior
from calibration.captures.solver import NormalEquations, WhitenedCapture, linearize_frame

CELL_COUNT, GAMMA = 36, 2.2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("coefficient_count", [20, 90])
def test_unrolled_solution_minimizes_nonlinear_objective(seed, coefficient_count):
    rng = np.random.default_rng(seed)
    frames = 0.5 + 0.03 * rng.normal(size=(13, 5)) @ rng.normal(size=(5, CELL_COUNT))
    prior, levels = FramePrior.from_frames(frames[1:]), frames[0] + rng.normal(0, 0.02, CELL_COUNT)
    response = rng.normal(0, 30, (coefficient_count, CELL_COUNT)).astype(np.float32)
    measurement = (response @ levels**GAMMA + rng.normal(size=coefficient_count)).astype(np.float32)
    capture = WhitenedCapture(response, measurement, GAMMA, coefficient_count)
    frame = linearize_frame(capture, prior, 0.002)
    deviation, fit_db = frame.solve_unrolled()

    factor = prior.covariance_factor.astype(float)
    covariance = factor @ factor.T + frame.variance_floor * np.eye(CELL_COUNT)
    whitener = np.linalg.inv(np.linalg.cholesky(covariance))
    expected = optimize.least_squares(
        lambda x: np.r_[measurement - response @ (prior.mean + x) ** GAMMA, whitener @ x],
        np.zeros(CELL_COUNT),
    ).x
    np.testing.assert_allclose(deviation, expected, atol=3e-3)
    assert fit_db > frame.match_threshold_db


@pytest.mark.parametrize("row_count", [5, 30])
def test_diagonalized_problem_preserves_residual_energy(row_count):
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((row_count, 12), np.float32)
    y, x = rng.standard_normal(row_count, np.float32), rng.normal(size=12)
    problem = NormalEquations(matrix.T @ matrix, y @ matrix, float(y @ y)).diagonalize()
    residual = problem.measurements[0, 0] - problem.response[0] @ (x @ problem.basis[0])
    assert residual @ residual == pytest.approx(np.square(y - matrix @ x).sum(), rel=1e-3)
