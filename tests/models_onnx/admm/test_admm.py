"""Compares the packaged graphs with a direct ADMM implementation on the full matrix."""

from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from models_onnx.admm.runtime import GRAPH_DIRECTORY, LatentPrior, solve_admm, solve_first_iteration


def read_parameters(name, directory=GRAPH_DIRECTORY):
    graph = onnx.load(directory / f"{name}.onnx").graph
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}


def read_penalties_and_steps(name, directory=GRAPH_DIRECTORY):
    actual = read_parameters(name, directory)
    return np.exp(actual["log_penalties"]), actual["dual_steps"]


def solve_gaussian_reference(matrix, measurements, prior_step, start, penalties, dual_steps):
    cells, dual = start, np.zeros_like(start)
    for (rho, tau), (after_data, after_prior) in zip(penalties, dual_steps, strict=True):
        normal = matrix.T @ matrix + rho * np.eye(len(cells))
        solved = np.linalg.solve(normal, matrix.T @ measurements + rho * cells - dual)
        dual = dual + after_data * rho * (solved - cells)
        cells = prior_step(solved + dual / tau, tau)
        dual = dual + after_prior * tau * (solved - cells)
    return cells


def solve_binary_reference(matrix, measurements):
    parameters = read_parameters("levels")
    gram = matrix.T @ matrix
    identity = np.eye(matrix.shape[1])
    uncertainty = np.linalg.inv(gram + identity).diagonal().mean()
    penalties = np.exp(parameters["log_penalties"]) / uncertainty ** parameters["penalty_powers"]
    center = half_llr = np.zeros(len(gram))
    steps = zip(penalties, np.exp(parameters["log_trust"]), parameters["dual_steps"], strict=True)
    for rho, gain, (damping, step) in steps:
        inverse = np.linalg.inv(gram + rho * identity)
        solved = inverse @ (matrix.T @ measurements + rho * center)
        tau = 1 / inverse.diagonal() - rho
        half_llr = damping * half_llr + (1 - damping) * gain * ((tau + rho) * solved - rho * center)
        cells = np.tanh(half_llr)
        center = cells - step * (1 - cells**2) * (half_llr - tau * cells) / rho
    return cells


def make_blurring_problem(rng, cells, strength):
    """Return a matrix whose gain falls by 30 dB over its spectrum, and its decomposition."""
    left = np.linalg.qr(rng.standard_normal((2 * cells, cells)))[0]
    basis = np.linalg.qr(rng.standard_normal((cells, cells)))[0]
    gains = strength * np.geomspace(1, 0.03, cells)
    parts = {"response": left * gains, "basis": basis, "eigenvalues": gains[None] ** 2}
    return left * gains @ basis.T, SimpleNamespace(
        **{n: p[None].astype(np.float32) for n, p in parts.items()}
    )


@pytest.mark.parametrize("seed", range(3))
def test_binary_graph_matches_reference(seed):
    rng = np.random.default_rng(seed)
    matrix, data = make_blurring_problem(rng, 60 + 7 * seed, 20)
    measurements = rng.choice([-1, 1], (5, matrix.shape[1])) @ matrix.T + rng.standard_normal(
        (5, len(matrix))
    )
    cells, fit_db = solve_admm(data, measurements[None].astype(np.float32))
    for row, actual, fit in zip(measurements, cells[0], fit_db, strict=True):
        expected = solve_binary_reference(matrix, row)
        assert actual == pytest.approx(expected, abs=2e-3)
        explained_fraction = (
            np.dot(row, matrix @ np.sign(expected)) ** 2
            / np.sum(row**2)
            / np.sum((matrix @ np.sign(expected)) ** 2)
        )
        assert fit == pytest.approx(
            10 * np.log10(explained_fraction / (1 - explained_fraction)), abs=0.1
        )


@pytest.mark.parametrize("seed", range(3))
def test_early_exit_graphs_match_the_first_iteration_and_the_fit(seed):
    rng = np.random.default_rng(seed)
    matrix, data = make_blurring_problem(rng, 60 + 7 * seed, 20)
    true_cells = rng.choice([-1.0, 1.0], (5, matrix.shape[1]))
    signals = true_cells @ matrix.T
    measurements = signals + rng.standard_normal(signals.shape)
    cells, compute_fit_db = solve_first_iteration(data, measurements[None].astype(np.float32))

    parameters = {name: value[0] for name, value in read_parameters("levels").items()}
    gram, identity = matrix.T @ matrix, np.eye(matrix.shape[1])
    uncertainty = np.linalg.inv(gram + identity).diagonal().mean()
    rho = np.exp(parameters["log_penalties"]) / uncertainty ** parameters["penalty_powers"]
    inverse = np.linalg.inv(gram + rho * identity)
    gain = (1 - parameters["dual_steps"][0]) * np.exp(parameters["log_trust"])
    half_llr = gain * measurements @ matrix @ inverse / inverse.diagonal().mean()
    assert cells[0] == pytest.approx(np.tanh(half_llr), abs=2e-3)

    explained = (measurements * signals).sum(axis=1) ** 2 / (signals**2).sum(axis=1)
    expected_db = 10 * np.log10(explained / ((measurements**2).sum(axis=1) - explained))
    assert compute_fit_db(true_cells[None].astype(np.float32)) == pytest.approx(
        expected_db, abs=0.1
    )


def test_admm_has_fewer_bit_errors_than_linear_solve():
    rng = np.random.default_rng(0)
    matrix, data = make_blurring_problem(rng, 400, 25)
    true_cells = rng.choice([-1, 1], (50, 400))
    measurements = true_cells @ matrix.T + rng.standard_normal((50, 800))
    linear = np.linalg.solve(matrix.T @ matrix + np.eye(400), matrix.T @ measurements.T).T
    unrolled = solve_admm(data, measurements[None].astype(np.float32))[0][0]
    linear_errors, errors = ((np.sign(actual) != true_cells).sum() for actual in (linear, unrolled))
    assert linear_errors > 100
    assert errors < linear_errors / 5


@pytest.mark.parametrize("frames", [1, 4])
def test_latent_graph_matches_reference_and_exact_posterior(frames):
    rng, size, rank = np.random.default_rng(frames), 64, 20
    cells = frames * size
    matrix, data = make_blurring_problem(rng, cells, 60)
    prior = LatentPrior(
        rng.permutation(cells)[None],
        rng.choice([-1.0, 1.0], (1, cells)),
        rng.normal(0, 0.1, (1, frames, size)),
        np.linalg.qr(rng.standard_normal((size, rank)))[0],
        rng.uniform(0.1, 0.6, (1, frames, rank)),
    )
    scramble = prior.signs[0][:, None] * np.eye(cells)[prior.value_indices[0]]
    root = scramble @ np.kron(np.eye(frames), prior.directions) * np.sqrt(prior.variances.ravel())
    mean, covariance = scramble @ prior.mean.ravel(), root @ root.T
    measurements = matrix @ (
        mean + root @ rng.standard_normal(frames * rank)
    ) + rng.standard_normal(2 * cells)

    def prior_step(x, tau):
        return mean + covariance @ np.linalg.solve(covariance + np.eye(cells) / tau, x - mean)

    factors, dual_steps = read_penalties_and_steps("latent")
    penalties = factors * prior.build_graph_inputs(data.eigenvalues)["penalties"]
    actual = solve_admm(data, measurements[None, None].astype(np.float32), prior)[0][0, 0]
    assert actual == pytest.approx(
        solve_gaussian_reference(matrix, measurements, prior_step, mean, penalties, dual_steps),
        abs=1e-3,
    )
    gain = covariance @ matrix.T @ np.linalg.inv(matrix @ covariance @ matrix.T + np.eye(2 * cells))
    assert actual == pytest.approx(mean + gain @ (measurements - matrix @ mean), abs=0.02)
