"""The losses of the LenslessMic paper: MSE and SSIM on normalized frames, and SSIM on raw ones."""

import torch
from torch import Tensor

# The constants of Wang et al. (2004), for a data range of 1.
_WINDOW_SIZE, _WINDOW_DEVIATION = 11, 1.5
_LUMINANCE_CONSTANT, _CONTRAST_CONSTANT = 0.01**2, 0.03**2
_MIN_RANGE = 1e-3


def _make_window_matrix(length: int) -> Tensor:
    """Return one Gaussian window per row, at every position where it fits in `length` pixels."""
    size = min(_WINDOW_SIZE, length)
    offsets = torch.arange(length) - torch.arange(length - size + 1)[:, None] - (size - 1) / 2
    windows = torch.exp(-0.5 * (offsets / _WINDOW_DEVIATION) ** 2) * (offsets.abs() < size / 2)
    return windows / windows.sum(dim=1, keepdim=True)


def compute_mean_ssim(first: Tensor, second: Tensor) -> Tensor:
    """Return the differentiable mean SSIM of frames (..., rows, columns) with a range of 1."""
    row_windows, column_windows = map(_make_window_matrix, first.shape[-2:])
    # One Kronecker product is faster than two batches of small matrix products.
    windows = torch.kron(row_windows, column_windows).T
    first, second = first.flatten(-2), second.flatten(-2)
    first_mean, second_mean = first @ windows, second @ windows
    mean_product, mean_squares = first_mean * second_mean, first_mean**2 + second_mean**2
    covariance = (first * second) @ windows - mean_product
    variance_sum = (first * first + second * second) @ windows - mean_squares
    luminance = (2 * mean_product + _LUMINANCE_CONSTANT) / (mean_squares + _LUMINANCE_CONSTANT)
    structure = (2 * covariance + _CONTRAST_CONSTANT) / (variance_sum + _CONTRAST_CONSTANT)
    return (luminance * structure).mean()


def compute_loss(estimated: Tensor, expected: Tensor) -> Tensor:
    """Return MSE + (1 - SSIM) + (1 - raw SSIM) for frames of shape (..., rows, columns).

    All terms are in units of each expected frame's range. Normalization also subtracts its minimum.
    """
    minimum = expected.amin(dim=(-2, -1), keepdim=True)
    value_range = (expected.amax(dim=(-2, -1), keepdim=True) - minimum).clamp(min=_MIN_RANGE)
    estimated, expected, minimum = (x / value_range for x in (estimated, expected, minimum))
    return (
        (estimated - expected).square().mean()
        + (1 - compute_mean_ssim(estimated - minimum, expected - minimum))
        + (1 - compute_mean_ssim(estimated, expected))
    )
