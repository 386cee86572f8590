"""A low-rank Gaussian prior over screen levels, as in probabilistic PCA."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from models_onnx.arrays import Floats

_MAX_RANK = 256
# The standard deviations of a new frame's offset, and of the relative scale of the mean pattern.
_OFFSET_DEVIATION = 0.15
_SCALE_DEVIATION = 0.3


@dataclass(frozen=True)
class FramePrior:
    """The distribution N(mean, L @ L.T + floor * I). The decoder estimates `floor` per frame."""

    mean: Floats
    # The matrix L, with shape (cells, rank).
    covariance_factor: Floats

    @classmethod
    def make_uninformed(cls, cell_count: int) -> "FramePrior":
        """Return a prior of independent cells around a common, unknown gray level."""
        return cls(
            np.full(cell_count, 0.5, np.float32), np.full((cell_count, 1), _OFFSET_DEVIATION)
        )

    @classmethod
    def from_frames(cls, levels: Floats) -> "FramePrior":
        """Estimate the prior from `levels` (frames, cells), allowing a new offset and scale."""
        mean = levels.mean(axis=0)
        samples = [*(levels - mean) / np.sqrt(len(levels)), _SCALE_DEVIATION * (mean - mean.mean())]
        samples.append(np.full_like(mean, _OFFSET_DEVIATION))
        eigenvectors, singular_values, _ = np.linalg.svd(np.transpose(samples), full_matrices=False)
        return cls(
            mean.astype(np.float32),
            (eigenvectors * singular_values)[:, :_MAX_RANK].astype(np.float32),
        )

    @cached_property
    def eigendecomposition(self) -> tuple[Floats, Floats]:
        """The eigenvectors (cells, cells) and eigenvalues of L @ L.T."""
        eigenvectors, singular_values, _ = np.linalg.svd(self.covariance_factor.astype(np.float32))
        return eigenvectors, np.pad(
            singular_values**2, (0, len(eigenvectors) - len(singular_values))
        )

    def apply_covariance_power(self, matrix: Floats, floor: float, exponent: float) -> Floats:
        """Return `matrix` @ (L @ L.T + `floor` * I) ** `exponent`."""
        eigenvectors, variances = self.eigendecomposition
        rank = self.covariance_factor.shape[1]
        directions = eigenvectors[:, :rank]
        gains = (variances[:rank].astype(np.float64) + floor) ** exponent - floor**exponent
        result = (matrix @ directions * gains.astype(np.float32)) @ directions.T
        result += floor**exponent * matrix
        return np.asarray(result)
