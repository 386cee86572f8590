"""Type aliases for the NumPy arrays that cross module boundaries."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Bools = NDArray[np.bool_]
type Bytes = NDArray[np.uint8]
