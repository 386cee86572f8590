from dataclasses import replace

import numpy as np
import pytest

from calibration.optics.geometry import Geometry
from calibration.optics.objective import ModelParameters, Objective, TrainingPairs
from calibration.optics.preconditioner import Preconditioner
from calibration.signals.patterns import Grid

GRID = Grid(5, 6, 0, 0, 1, 1)
GEOMETRY = Geometry.from_linear_map(GRID, np.array([[1.9, 0.5], [0.4, -2.1]]))
FIELD_NAMES = ("psf", "maps", "log_shading", "gamma")


@pytest.fixture(params=["separate", "joint"])
def problem(request):
    """An objective with odd sizes, two colors, and bins that clip in some frames."""
    rng = np.random.default_rng(0)
    shape = (7, 2, 13, 17)
    weights = rng.uniform(0.5, 2, shape) * (rng.random(shape) > 0.2)
    pairs = TrainingPairs(GRID, rng.random((7, 2, GRID.cells)), 2 + rng.random(shape), weights)
    objective = Objective(pairs, GEOMETRY)
    start = objective.make_initial_parameters()
    joint_axis = (2,) if request.param == "joint" else ()
    psf = rng.normal(0, 0.3, (*joint_axis, *start.psf.shape)).astype(np.float32)
    maps = start.maps + rng.normal(0, 0.03, start.maps.shape)
    return objective, ModelParameters(psf, maps, rng.normal(0, 0.05, start.log_shading.shape), 1.9)


@pytest.mark.parametrize(
    ("field_name", "row"),
    [("psf", ...), ("log_shading", ...), ("gamma", ...), *(("maps", row) for row in range(4))],
)
def test_gradient_matches_finite_differences(problem, field_name, row):
    objective, parameters = problem
    gradient = np.asarray(
        getattr(objective.compute_loss_and_gradient(parameters, True)[1], field_name)
    )
    step = np.zeros_like(gradient)
    step[row] = 0.01 * gradient[row] / np.linalg.norm(gradient[row])
    if row in (0, 1):
        step[row, 1:3] = 0  # The gradient leaves out how these change a cell's shape.
    forward_loss, backward_loss = (
        objective.compute_loss_and_gradient(
            replace(parameters, **{field_name: getattr(parameters, field_name) + signed_step}),
            False,
        )[0]
        for signed_step in (step, -step)
    )
    assert (forward_loss - backward_loss) / 2 == pytest.approx(np.vdot(gradient, step), rel=0.03)


def test_preconditioner_passes_adjoint_test(problem):
    objective, parameters = problem
    preconditioner = Preconditioner(objective, parameters, fit_all=True)
    gradient = objective.compute_loss_and_gradient(parameters, True)[1]
    point = np.random.default_rng(1).normal(size=preconditioner.size)
    moved = preconditioner.to_parameters(point)
    forward = sum(
        np.vdot(getattr(moved, name) - getattr(parameters, name), getattr(gradient, name))
        for name in FIELD_NAMES
    )
    assert forward == pytest.approx(point @ preconditioner.transform_gradient(gradient), rel=1e-3)


def test_row_flicker_is_eliminated_despite_clipping(problem):
    objective, parameters = problem
    gains = np.random.default_rng(2).normal(0, 0.01, (2, 7, 1, 1, 1))

    def compute_flicker_loss(profile):
        images = np.ones(objective.weights.shape) * (1 + gains[0] + gains[1] * profile)
        flickering = Objective(replace(objective.pairs, images=images), GEOMETRY)
        return flickering.compute_loss_and_gradient(
            replace(parameters, psf=0 * parameters.psf), False
        )[0]

    row_ramp, column_ramp = np.linspace(-1, 1, 13)[:, None], np.linspace(-1, 1, 17)
    assert compute_flicker_loss(row_ramp) < 0.3 * compute_flicker_loss(column_ramp)
