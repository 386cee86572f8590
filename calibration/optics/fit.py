"""The fit of the optical model to displayed patterns and their images, by L-BFGS."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import optimize

from calibration.optics.geometry import Geometry
from calibration.optics.model import OpticalModel
from calibration.optics.objective import ModelParameters, Objective, TrainingPairs
from calibration.optics.preconditioner import Preconditioner
from models_onnx.arrays import Floats

__all__ = ["TrainingPairs", "fit_joint_model", "fit_model"]

# The iterations of each round. Each round rebuilds the preconditioner, and the first fits only the
# PSF.
_ROUND_ITERATIONS = (3, 16, 14)
_JOINT_ROUND_ITERATIONS = (6, 14)


def fit_model(
    pairs: TrainingPairs,
    bins_per_pixel: Floats,
    round_iterations: tuple[int, ...] = _ROUND_ITERATIONS,
    on_step: Callable[[], object] = lambda: None,
) -> tuple[OpticalModel, float]:
    """Return a model with one PSF per color, and the screen's gamma.

    `bins_per_pixel` is the initial 2x2 map from screen to sensor, and `on_step` is called after
    each iteration. Binary patterns do not constrain gamma, which then stays at 2.2.
    """
    objective = Objective(pairs, Geometry.from_linear_map(pairs.grid, bins_per_pixel))
    parameters = objective.make_initial_parameters()
    for round_index, iteration_count in enumerate(round_iterations):
        parameters = _run_lbfgs_round(
            objective, parameters, iteration_count, round_index > 0, on_step
        )
    return objective.build_model(parameters), parameters.gamma


def fit_joint_model(
    pairs: TrainingPairs, separate_model: OpticalModel, mixing: Floats
) -> OpticalModel:
    """Return a model with one PSF per pair of sensor color and screen color.

    The fit starts from `separate_model`, whose colors the 3x3 matrix `mixing` maps to the sensor's.
    """
    objective = Objective(pairs, separate_model.geometry)
    initial_model = replace(
        separate_model, psf=mixing[..., None, None].astype(np.float32) * separate_model.psf
    )
    parameters = objective.extract_parameters(initial_model)
    for round_index, iteration_count in enumerate(_JOINT_ROUND_ITERATIONS):
        parameters = _run_lbfgs_round(
            objective, parameters, iteration_count, round_index > 0, lambda: None
        )
    return objective.build_model(parameters)


def _run_lbfgs_round(
    objective: Objective,
    origin: ModelParameters,
    iteration_count: int,
    fit_all: bool,
    on_step: Callable[[], object],
) -> ModelParameters:
    preconditioner = Preconditioner(objective, origin, fit_all)
    # The first L-BFGS step has length 1, so scale the variables by the expected distance.
    step_scale = np.sqrt(objective.compute_loss_and_gradient(origin, fit_all=False)[0]) / 2

    def evaluate_scaled_loss(point: Floats) -> tuple[float, Floats]:
        loss, gradient = objective.compute_loss_and_gradient(
            preconditioner.to_parameters(point * step_scale), fit_all
        )
        return loss / step_scale**2, preconditioner.transform_gradient(gradient) / step_scale

    result = optimize.minimize(
        evaluate_scaled_loss,
        np.zeros(preconditioner.size),
        jac=True,
        method="L-BFGS-B",
        callback=lambda _: on_step(),
        options={"maxiter": iteration_count, "maxcor": 20, "gtol": 0, "ftol": 1e-6},
    )
    return preconditioner.to_parameters(result.x * step_scale)
