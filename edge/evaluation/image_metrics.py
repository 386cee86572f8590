"""PSNR and SSIM between frames of screen levels from 0 to 255."""

import numpy as np
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from models_onnx.arrays import Floats, Ints

_DATA_RANGE = 255
SSIM_WINDOW_SIZE = 11


def compute_psnr(first: Floats | Ints, second: Floats | Ints) -> float:
    """Return the peak signal-to-noise ratio in dB, which is infinite for equal frames."""
    frames = np.asarray([first, second], np.float64)
    with np.errstate(divide="ignore"):
        psnr = peak_signal_noise_ratio(*frames, data_range=_DATA_RANGE)  # type: ignore[no-untyped-call]
    return float(psnr)


def compute_ssim(first: Floats | Ints, second: Floats | Ints) -> float:
    """Return the mean SSIM over all whole 11x11 Gaussian windows (Wang et al., 2004)."""
    frames = np.asarray([first, second], np.float64)
    return float(
        structural_similarity(  # type: ignore[no-untyped-call]
            *frames,
            data_range=_DATA_RANGE,
            gaussian_weights=True,
            sigma=1.5,
            use_sample_covariance=False,
        )
    )
