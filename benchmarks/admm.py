"""Compare ADMM's bit errors with those of one linear solve: `python -m benchmarks.admm`."""

from pathlib import Path

import click
import numpy as np

from benchmarks.rigs import TableRow, calibrate_temporary_device, print_table
from calibration.optics.system import LinearSystem
from calibration.procedure.coding import TARGET_MARGIN_DB, amplify_residual
from calibration.signals.exposure import capture_images
from calibration.signals.patterns import make_binary_picture
from models_onnx.admm.runtime import solve_admm
from models_onnx.arrays import Floats

_EXPOSURE_COUNT = 300
_EXTRA_NOISE_DB = (0, 3, 6, 9)
# The (seed, is_field_rig) of the rigs for training. No benchmark uses them.
_TRAINING_RIGS = ((101, False), (0, True), (1, True), (9, True))
_TRAINING_ANALOG_SIDES = (16, 32, 48, 64)


def solve_linear_mmse(system: LinearSystem, measurements: Floats, extra_db: float) -> Floats:
    """Return the linear minimum mean square error estimate, given the true noise power."""
    noise_power = 10 ** ((extra_db - TARGET_MARGIN_DB) / 10)
    coefficients = measurements @ system.response / (system.eigenvalues + noise_power)
    return np.asarray(coefficients @ system.basis.swapaxes(1, 2))


def save_training_systems(output_directory: Path) -> None:
    """Write the linear systems on which the ADMM networks are trained."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for seed, is_field_rig in _TRAINING_RIGS:
        with calibrate_temporary_device(seed, is_field_rig) as device:
            systems = {f"levels-{seed}": device.key.system}
            if not is_field_rig:
                for side in _TRAINING_ANALOG_SIDES:
                    systems[f"latent-{side}"] = device.key.get_analog_system(side)
        for name, system in systems.items():
            np.savez(output_directory / name, basis=system.basis, eigenvalues=system.eigenvalues)


@click.command(help=__doc__)
@click.option(
    "--save-systems",
    "output_directory",
    type=click.Path(path_type=Path),
    help="Only write training data to this directory.",
)
def main(output_directory: Path | None) -> None:
    if output_directory is not None:
        save_training_systems(output_directory)
        return
    with calibrate_temporary_device(seed=1) as device:
        system, settings = device.key.system, device.key.settings
        bits = np.random.default_rng(0).integers(0, 2, (_EXPOSURE_COUNT, 3, settings.grid.cells))
        pictures = [make_binary_picture(settings.grid, frame) for frame in bits]
        images = capture_images(
            device.create_recorder().scheduler.capture_frames, pictures, settings.exact.timing
        )
    measurements = system.prepare_measurements(
        settings.exact.dequantize(settings.exact.quantize(images)), np.zeros(2)
    )
    rows = []
    for extra_db in _EXTRA_NOISE_DB:
        noisy = amplify_residual(system, measurements, bits, extra_db)
        cells_by_decoder = {
            "linear": solve_linear_mmse(system, noisy, extra_db),
            "ADMM": solve_admm(system, noisy)[0],
        }
        row: TableRow = {"added noise, dB": extra_db}
        for name, cells in cells_by_decoder.items():
            bit_error_rate = ((cells > 0).swapaxes(0, 1) != bits).mean()
            row[f"{name}: wrong bits per million"] = round(1e6 * bit_error_rate)
        rows.append(row)
    print_table(rows)


if __name__ == "__main__":
    main()
