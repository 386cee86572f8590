"""A solver of your own: `lmic-edge evaluate DIR --method projected_gradient:solve`.

Run the command in this directory, or add this directory to PYTHONPATH.
"""

import numpy as np

ITERATION_COUNT = 60


def solve(measurements, operator):
    """Minimize |A x - y|^2 subject to -1 <= x <= 1, by accelerated projected gradient (FISTA).

    `measurements` has the shape (exposures, coefficients), and the result (exposures, cells).
    """
    cells = extrapolated = np.zeros((len(measurements), operator.cell_count), np.float32)
    for iteration in range(ITERATION_COUNT):
        gradient = operator.adjoint(operator.forward(extrapolated) - measurements)
        previous, cells = cells, np.clip(extrapolated - gradient / operator.squared_norm, -1, 1)
        extrapolated = cells + iteration / (iteration + 3) * (cells - previous)
    return cells
