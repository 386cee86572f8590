import numpy as np
import pytest
from scipy import optimize

from calibration.optics.operator import ForwardOperator
from edge.errors import InputError
from edge.evaluation.solvers import UserSolver, solve_classical_admm


@pytest.fixture
def matrix():
    return np.random.default_rng(0).normal(size=(40, 15))


@pytest.mark.parametrize("coefficient_count", [7, 40])
def test_operator_and_adjoint_match_the_matrix(matrix, coefficient_count):
    matrix, rng = matrix[:coefficient_count], np.random.default_rng(1)
    operator = ForwardOperator.from_matrix(matrix, (3, 5))
    cells, measurements = rng.normal(size=(2, 15)), rng.normal(size=(2, coefficient_count))
    assert np.allclose(operator.forward(cells), cells @ matrix.T, atol=1e-4)
    assert np.allclose(operator.adjoint(measurements), measurements @ matrix, atol=1e-4)
    assert operator.squared_norm == pytest.approx(np.linalg.norm(matrix, 2) ** 2, rel=1e-4)


def test_classical_admm_matches_bounded_least_squares(matrix):
    measurement = matrix @ np.linspace(-2, 2, 15)
    [cells] = solve_classical_admm(measurement[None], ForwardOperator.from_matrix(matrix, (3, 5)))
    assert np.allclose(cells, optimize.lsq_linear(matrix, measurement, (-1, 1)).x, atol=1e-3)


@pytest.mark.parametrize(
    ("function", "expected_message"),
    [
        (lambda y, _: y, r"returned the shape \(1, 40\), not \(1, 15\)"),
        (lambda y, operator: operator.adjoint(y) * np.nan, "NaN or infinity"),
        (lambda *_: 1 / 0, r"ZeroDivisionError.* at .*test_solvers.py:\d+"),
        (lambda _, operator: operator.response.fill(0), "read-only"),
    ],
)
def test_faulty_user_solver_is_reported(matrix, function, expected_message):
    with pytest.raises(InputError, match=expected_message):
        UserSolver("a:b", function, "")(
            np.ones((1, 40)), ForwardOperator.from_matrix(matrix, (3, 5))
        )


@pytest.mark.parametrize("name", ["no_such_module:solve", "math:solve", "math:pi", ":"])
def test_invalid_solver_name_is_refused(name):
    with pytest.raises(InputError, match=f"the method {name}"):
        UserSolver.from_name(name)


def test_solver_loads_from_working_directory_and_tracks_its_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "unrelated")
    fingerprints = set()
    for source in ("solve = max", "solve = min"):
        (tmp_path / "local_solver.py").write_text(source)
        fingerprints.add(UserSolver.from_name("local_solver:solve").source_sha256)
    assert len(fingerprints) == 2
