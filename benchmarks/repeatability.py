"""Calibrate field rigs repeatedly, and compare rates: `python -m benchmarks.repeatability CORPUS`.

Only the mask, the probes and the noise differ between the calibrations of one rig.
"""

from pathlib import Path

import click
import numpy as np

from benchmarks.rigs import calibrate_temporary_device, concatenate_corpus, print_table
from edge.rig.field.parameters import sample_parameters
from models_onnx.arrays import Floats

_CANDIDATE_RIG_COUNT = 100
_RECORDING_SECONDS = 60


def compute_timing_difficulty(seed: int) -> float:
    """Return the product of a field rig's two flicker amplitudes and its panel's slowness."""
    rig = sample_parameters(seed)
    tail_seconds = 10 * rig.tail_fraction * rig.tail_seconds
    panel_seconds = rig.lag_seconds + 3 * rig.response_seconds + tail_seconds
    return rig.mask_ripple * rig.backlight_ripple * panel_seconds


def measure_rates(seed: int, mask_seed: int, speech: Floats) -> tuple[float, float]:
    """Return the reported and the achieved multiple of real time at 6 kbit/s."""
    with calibrate_temporary_device(seed, field=True, mask_seed=mask_seed) as device:
        recorded = device.record_audio(device.create_recorder(), speech)
        reported = device.calibration_report["times_real_time"]
        achieved = (recorded.audio_seconds - recorded.rescued_seconds) / recorded.optical_seconds
        click.echo(
            f"rig {seed}, mask {mask_seed}: reported {reported:.2f}x, achieved {achieved:.2f}x, "
            f"grid {device.calibration_report['grid']}, {device.key.settings.exact.timing}",
            err=True,
        )
        return reported, achieved


@click.command(help=__doc__)
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
@click.option("--rigs", "rig_count", default=5, show_default=True, help="How many rigs to select.")
@click.option("--seed", "first_seed", default=300, show_default=True, help="The first candidate.")
@click.option("--calibrations", "calibration_count", default=8, show_default=True)
@click.option("--field", "field_seeds", type=int, multiple=True, help="Use this rig instead.")
def main(
    corpus: Path,
    rig_count: int,
    first_seed: int,
    calibration_count: int,
    field_seeds: tuple[int, ...],
) -> None:
    speech = concatenate_corpus(corpus, _RECORDING_SECONDS)
    candidates = range(first_seed, first_seed + _CANDIDATE_RIG_COUNT)
    rows: list[dict[str, object]] = []
    hardest_seeds = sorted(candidates, key=compute_timing_difficulty, reverse=True)[:rig_count]
    for seed in field_seeds or hardest_seeds:
        reported, achieved = np.transpose(
            [measure_rates(seed, mask_seed, speech) for mask_seed in range(calibration_count)]
        )
        rows.append(
            {
                "rig": seed,
                "slowest": f"{achieved.min():.2f}x",
                "fastest": f"{achieved.max():.2f}x",
                "slowest / fastest": f"{achieved.min() / achieved.max():.0%}",
                "largest error of the reported rate": f"{abs(reported / achieved - 1).max():.1%}",
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main()
