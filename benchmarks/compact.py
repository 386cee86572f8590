"""Calibrate and record on simulated compact builds: `python -m benchmarks.compact CORPUS`."""

import tempfile
from pathlib import Path

import click
import numpy as np

from benchmarks.link import count_wrong_frames
from benchmarks.rigs import PASSPHRASE, Device, TableRow, concatenate_corpus, print_table
from calibration.procedure.characterization import measure_peak_rates
from calibration.signals.patterns import Grid
from edge.config import CONFIG_FILE_NAME, load_config
from edge.device.enrollment import calibrate_device
from edge.device.state import StateDirectory
from edge.errors import CalibrationError
from edge.keys.device_key import DeviceKey
from edge.rig.factory import COMPACT_RIG_NAME
from edge.rig.field.compact import sample_compact_parameters
from edge.rig.field.rig import create_field_rig
from edge.rig.field.simulation import FieldSimulation
from edge.rig.protocols import Rig
from edge.rig.scheduler import ExposureScheduler
from edge.sim_config import SimSettings
from models_onnx.arrays import Floats

_RECORDING_SECONDS = 10


class CompactDevice(Device):
    def open_rig(self, noise_seed: int | None = None) -> tuple[Rig, FieldSimulation]:
        parameters = sample_compact_parameters(self.seed, self.settings)
        return create_field_rig(self.seed, noise_seed, parameters)


def calibrate_compact_device(directory: Path, seed: int, light_factor: float) -> CompactDevice:
    """Calibrate the compact rig of `seed` in `directory`, with `light_factor` times its light."""
    electrons_per_second = light_factor * SimSettings().green_electrons_per_second
    (directory / CONFIG_FILE_NAME).write_text(
        f"[sim]\ngreen_electrons_per_second = {electrons_per_second}\n"
    )
    key_path = directory / "key.npz"
    report = calibrate_device(
        StateDirectory(directory),
        key_path,
        PASSPHRASE,
        COMPACT_RIG_NAME,
        seed,
        rng=np.random.default_rng(seed),
    )
    key = DeviceKey.from_file(key_path, PASSPHRASE)
    return CompactDevice(directory, seed, load_config(directory).sim, key, report)


def evaluate_rig(seed: int, light_factor: float, speech: Floats) -> tuple[TableRow, bool]:
    """Return one rig's table row, and whether it recorded `speech` exactly and in real time."""
    parameters = sample_compact_parameters(seed, SimSettings())
    panel = parameters.monitor
    row: TableRow = {
        "seed": seed,
        "panel": f"{panel.inches:g} inch {panel.width}x{panel.height} at {panel.distance_mm:g} mm",
        "off-center, mm": f"{np.hypot(*parameters.offset_mm):.0f}",
        "gap, mm": f"{parameters.gap_mm:.1f}",
    }
    with tempfile.TemporaryDirectory() as directory_name:
        try:
            device = calibrate_compact_device(Path(directory_name), seed, light_factor)
        except CalibrationError as error:
            return row | {"brightness": f"refused: {error}"}, False
        rig = device.open_rig()[0]
        screen = Grid(1, 1, 0, 0, *rig.screen.size)
        brightness, _, _ = measure_peak_rates(ExposureScheduler(rig).capture_frames, screen)
        recorded, wrong_count = count_wrong_frames(device, speech)
    real_time_factor = recorded.audio_seconds / recorded.optical_seconds
    row |= {
        "brightness": f"{brightness:.1f}",
        "grid": device.calibration_report["grid"],
        "calibration, rig s": round(device.calibration_report["rig_seconds"]),
        "x real time": f"{real_time_factor:.2f}",
        "frames wrong or rescued": wrong_count,
    }
    return row, real_time_factor >= 1 and wrong_count == 0


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
@click.option("--rigs", "rig_count", default=10, help="The number of rigs.")
@click.option("--seed", "first_seed", default=1000, help="The seed of the first rig.")
@click.option("--light", "light_factor", default=1.0, help="Multiplies each rig's light.")
def main(corpus: Path, rig_count: int, first_seed: int, light_factor: float) -> None:
    speech = concatenate_corpus(corpus, _RECORDING_SECONDS)
    rows, failed_seeds = [], []
    for seed in range(first_seed, first_seed + rig_count):
        row, has_passed = evaluate_rig(seed, light_factor, speech)
        click.echo(row, err=True)
        rows.append(row)
        if not has_passed:
            failed_seeds.append(seed)
    print_table(rows)
    if failed_seeds:
        raise click.ClickException(f"seeds {failed_seeds} did not record exactly in real time")


if __name__ == "__main__":
    main()
