"""Solvers that need only the measurements and the forward operator: ADMM-100, and the user's."""

import hashlib
import importlib
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from calibration.optics.operator import ForwardOperator
from edge.errors import InputError
from models_onnx.arrays import Floats

# Maps measurements (exposures, coefficients) to intensities (exposures, cells) from -1 to 1.
type Solver = Callable[[Floats, ForwardOperator], Floats]

_ADMM_ITERATION_COUNT = 100
# The penalty of a rank-deficient operator, whose median eigenvalue is 0.
_MIN_PENALTY = 1.0
_INTERFACE_HINT = (
    "define solve(measurements, operator), and return finite intensities of the shape "
    "(len(measurements), operator.cell_count)"
)


def solve_classical_admm(measurements: Floats, operator: ForwardOperator) -> Floats:
    """Minimize |A @ x - y|^2 subject to -1 <= x <= 1, by 100 iterations of scaled ADMM.

    The penalty rho is the median eigenvalue of A.T @ A, and nothing is learned:

        x = argmin |y - A @ x|^2 + rho |x - (z - u)|^2
        z = clip(x + u, -1, 1)
        u = u + x - z
    """
    penalty = max(float(np.median(operator.eigenvalues)), _MIN_PENALTY)
    solve_data_step = operator.make_proximal_operator(measurements, penalty)
    cells = dual = np.zeros((len(measurements), operator.cell_count), np.float32)
    for _ in range(_ADMM_ITERATION_COUNT):
        unconstrained = solve_data_step(cells - dual)
        cells = np.clip(unconstrained + dual, -1, 1)
        dual = dual + unconstrained - cells
    return cells


@dataclass(frozen=True)
class UserSolver:
    """The function that `name`, of the form module:function, refers to. Its results are checked."""

    name: str
    function: Solver
    # The hash of the module's file. Editing that file invalidates the cached results.
    source_sha256: str

    @classmethod
    def from_name(cls, name: str) -> Self:
        """Import the function, from the working directory or from `sys.path`."""
        module_name, _, function_name = name.partition(":")
        # The directory is searched last, so that its files cannot shadow an installed package.
        if (working_directory := str(Path.cwd())) not in sys.path:
            sys.path.append(working_directory)
        try:
            module = importlib.import_module(module_name)
            function = getattr(module, function_name)
        except Exception as error:  # The user's module can raise any exception.
            raise InputError(
                f"cannot load the method {name}: {error!r}",
                hint="give module:function, such as solver:solve for solver.py in this directory",
            ) from error
        if not callable(function):
            raise InputError(f"the method {name} is not a function", hint=_INTERFACE_HINT)
        source_path = getattr(module, "__file__", None)
        source = Path(source_path).read_bytes() if source_path else b""
        return cls(name, function, hashlib.sha256(source).hexdigest())

    def __call__(self, measurements: Floats, operator: ForwardOperator) -> Floats:
        try:
            # Other methods use the same arrays afterwards.
            cells = np.asarray(self.function(measurements.copy(), operator.make_read_only()), float)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise InputError(
                f"the method {self.name} raised {error!r} at {frame.filename}:{frame.lineno}",
                hint=_INTERFACE_HINT,
            ) from error
        expected_shape = len(measurements), operator.cell_count
        if cells.shape != expected_shape:
            raise InputError(
                f"the method {self.name} returned the shape {cells.shape}, not {expected_shape}",
                hint=_INTERFACE_HINT,
            )
        if not np.isfinite(cells).all():
            raise InputError(
                f"the method {self.name} returned NaN or infinity", hint=_INTERFACE_HINT
            )
        return cells.clip(-1, 1).astype(np.float32)
