"""The whitened forward operator that a solver receives.

For cell intensities x, from -1 (dark) to 1 (fully lit), a whitened measurement is

    y = A @ x + n

where n is approximately white noise of unit variance.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from calibration.optics.system import LinearSystem
from calibration.optics.system_builder import diagonalize_response
from models_onnx.arrays import Floats


@dataclass(frozen=True)
class ForwardOperator:
    """The operator A, stored as A @ V, where A.T @ A = V @ diag(eigenvalues) @ V.T."""

    # A @ V with shape (coefficients, rank), V with shape (cells, rank), and shape (rank,).
    response: Floats
    basis: Floats
    eigenvalues: Floats
    # The rows and columns of the screen's cells, which are flattened in row-major order.
    grid_shape: tuple[int, int]

    @classmethod
    def from_matrix(cls, matrix: Floats, grid_shape: tuple[int, int]) -> Self:
        """Diagonalize `matrix`, which is A with shape (coefficients, cells)."""
        response = np.array(matrix[None], np.float32)
        basis, eigenvalues = diagonalize_response(response)
        return cls(response[0], basis[0], eigenvalues[0, 0], grid_shape)

    @classmethod
    def from_system(cls, system: LinearSystem, grid_shape: tuple[int, int]) -> Self:
        """Return a view of `system`, a gray system with one problem."""
        return cls(system.response[0], system.basis[0], system.eigenvalues[0, 0], grid_shape)

    def make_read_only(self) -> Self:
        """Return an operator whose arrays are read-only views of these."""
        response, basis, eigenvalues = (
            np.broadcast_to(array, array.shape)
            for array in (self.response, self.basis, self.eigenvalues)
        )
        return replace(self, response=response, basis=basis, eigenvalues=eigenvalues)

    @property
    def cell_count(self) -> int:
        return len(self.basis)

    @property
    def squared_norm(self) -> float:
        """The largest eigenvalue of A.T @ A: the Lipschitz constant of the data gradient."""
        return float(self.eigenvalues.max())

    def forward(self, cells: Floats) -> Floats:
        """Apply A to `cells` (..., cells), and return (..., coefficients)."""
        return np.asarray(cells @ self.basis @ self.response.T)

    def adjoint(self, measurements: Floats) -> Floats:
        """Apply A.T to `measurements` (..., coefficients), and return (..., cells)."""
        return np.asarray(measurements @ self.response @ self.basis.T)

    def make_proximal_operator(
        self, measurements: Floats, penalty: float
    ) -> Callable[[Floats], Floats]:
        """Return the function from z to the minimizer of |y - A @ x|^2 + `penalty` * |x - z|^2.

        This is ADMM's exact data step. Each row of `measurements` is one y.
        """
        projected = measurements @ self.response

        def solve_data_step(center: Floats) -> Floats:
            gradient = projected - self.eigenvalues * (center @ self.basis)
            return np.asarray(center + gradient / (self.eigenvalues + penalty) @ self.basis.T)

        return solve_data_step
