"""Reconstruct real DAC latent frames on the simulated rig: `python -m benchmarks.dac_frames PAIRS`.

PAIRS is an .npz file whose array `shown` holds 32x32 frames of levels from 0 to 255. The last fifth
is scored, and the prior is estimated from the rest.
"""

from pathlib import Path

import click
import numpy as np

from benchmarks.rigs import TableRow, calibrate_temporary_device, print_table
from calibration.signals.exposure import capture_images
from calibration.signals.patterns import make_gray_picture
from edge.evaluation.image_metrics import compute_psnr, compute_ssim
from edge.link.scrambler import Scrambler
from models_onnx.admm.runtime import LatentPrior, solve_admm

_MID_LEVEL = 127.5
# This fraction of the mean variance is added to each variance, as few frames estimate them.
_VARIANCE_SHRINKAGE = 0.2


@click.command(help=__doc__)
@click.argument("pairs_path", metavar="PAIRS", type=click.Path(exists=True, path_type=Path))
def main(pairs_path: Path) -> None:
    frames = np.load(pairs_path)["shown"]
    side, training_count = frames.shape[1], len(frames) * 4 // 5
    values = frames.reshape(len(frames), -1) / _MID_LEVEL - 1
    training_values, test_values = np.split(values, [training_count])
    permutations = [
        Scrambler(bytes(32)).generate_signed_permutation(index, side**2)
        for index in range(len(test_values))
    ]
    value_indices, signs = (np.stack(part) for part in zip(*permutations, strict=True))
    cells = signs * np.take_along_axis(test_values, value_indices, axis=1)

    with calibrate_temporary_device(seed=1) as device:
        settings, system = device.key.settings, device.key.get_analog_system(side)
        grid, acquisition = settings.make_analog_grid(side), settings.analog
        pictures = [
            make_gray_picture(grid, (row + 1) / 2, settings.screen_response) for row in cells
        ]
        images = capture_images(
            device.create_recorder().scheduler.capture_frames, pictures, acquisition.timing
        )
    measurements = system.prepare_measurements(
        acquisition.dequantize(acquisition.quantize(images)), np.zeros(2)
    )

    eigenvalues, eigenvectors = np.linalg.eigh(np.cov(training_values.T))
    # The mean of each value, and the variance along each eigenvector.
    priors = {
        "none": (np.zeros(side**2), np.full(side**2, np.square(training_values).mean())),
        "from the other frames": (
            training_values.mean(axis=0),
            eigenvalues + _VARIANCE_SHRINKAGE * eigenvalues.mean(),
        ),
    }
    rows: list[TableRow] = []
    for name, moments in priors.items():
        means, variances = (np.tile(moment, (len(test_values), 1, 1)) for moment in moments)
        prior = LatentPrior(value_indices, signs, means, eigenvectors, variances)
        solved_cells = solve_admm(system, measurements, prior)[0][0]
        permuted_values = signs * system.undo_brightness_normalization(solved_cells)
        solved_values = np.empty_like(solved_cells)
        np.put_along_axis(solved_values, value_indices, permuted_values, axis=1)
        reconstructed = (_MID_LEVEL * (solved_values + 1)).clip(0, 255).reshape(-1, side, side)
        psnr, ssim = (
            np.mean(list(map(metric, frames[training_count:], reconstructed)))
            for metric in (compute_psnr, compute_ssim)
        )
        rows.append({"prior": name, "PSNR": f"{psnr:.1f}", "SSIM": f"{ssim:.3f}"})
    print_table(rows)


if __name__ == "__main__":
    main()
