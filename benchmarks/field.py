"""Calibrate, record on and disturb field rigs: `python -m benchmarks.field CORPUS`."""

import multiprocessing
import resource
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from tqdm import tqdm

from benchmarks import disturbances
from benchmarks.disturbances import DISTURBANCE_KINDS
from benchmarks.disturbed_rig import DisturbedRig
from benchmarks.link import count_failures_with_added_noise, count_wrong_frames
from benchmarks.losses import TrialResult, run_loss_trials, summarize_trials
from benchmarks.rigs import (
    SAMPLE_RATE,
    Device,
    TableRow,
    calibrate_temporary_device,
    concatenate_corpus,
    print_table,
)
from edge.errors import CalibrationError
from edge.playback.accumulator import analyze_bundle
from models_onnx.arrays import Floats

_RECORDING_SECONDS = 30
_DISTURBED_RECORDING_SECONDS = 6
_RNG = np.random.default_rng(0)
# Disturbances that a rig on a desk is likely to meet.
DESK_DISTURBANCES = {
    "monitor 10 mm sideways": disturbances.translate_screen(0, 10),
    "monitor 10 mm down": disturbances.translate_screen(10, 0),
    "monitor 10 mm nearer": disturbances.change_screen_distance(-10),
    "monitor 10 mm farther": disturbances.change_screen_distance(10),
    "monitor turned 2 degrees": disturbances.rotate_screen(2),
    "mask slid 0.1 mm": disturbances.translate_mask(0.1),
    "gap 2% wider": disturbances.scale_mask_gap(0.02),
    "brightness 60%": disturbances.scale_brightness(0.6),
    "brightness 140%": disturbances.scale_brightness(1.4),
    "240 Hz PWM at 70%": disturbances.make_pwm_flicker(0.7, 240),
    "3% of the picture covered": (
        DISTURBANCE_KINDS["picture's centre covered"].create_disturbance(0.03, _RNG)
    ),
    "three exposures shaken": replace(
        DISTURBANCE_KINDS["shaken"].create_disturbance(1, _RNG), frame_indices=range(3, 6)
    ),
}


class AudioFractions(NamedTuple):
    """The fractions of a recording that needed no fallback record, and that are attested."""

    optical: float
    attested: float


@dataclass(frozen=True)
class RigResult:
    row: TableRow
    real_time_factor: float
    # By key of `DESK_DISTURBANCES`.
    desk_fractions: dict[str, AudioFractions]
    loss_trials: list[TrialResult]


def measure_desk_disturbances(device: Device, speech: Floats) -> dict[str, AudioFractions]:
    fractions = {}
    for name, disturbance in DESK_DISTURBANCES.items():
        # A transient disturbance is measured against the whole of `speech`.
        is_transient = disturbance.frame_indices.start > 0
        audio = speech if is_transient else speech[: _DISTURBED_RECORDING_SECONDS * SAMPLE_RATE]
        rig = DisturbedRig(device, [disturbance], noise_seed=1).rig
        recorded = device.record_audio(device.create_recorder(rig=rig), audio)
        with device.open_decrypted_bundle(recorded) as bundle:
            result = analyze_bundle(bundle)
        if error := result.get_error():
            raise error
        fractions[name] = AudioFractions(
            1 - recorded.rescued_seconds / recorded.audio_seconds,
            (result.attested_seconds or 0) / recorded.audio_seconds,
        )
    return fractions


def evaluate_rig(
    corpus: Path, trial_count: int, seed: int, is_field_rig: bool, measure_desk: bool
) -> RigResult:
    """Calibrate one rig, and measure its link, `trial_count` loss trials and the desk cases."""
    label = f"field {seed}" if is_field_rig else "reference"
    try:
        with calibrate_temporary_device(seed, is_field_rig) as device:
            peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            speech = concatenate_corpus(corpus, _RECORDING_SECONDS)
            recorded, wrong_count = count_wrong_frames(device, speech)
            real_time_factor = recorded.audio_seconds / recorded.optical_seconds
            row: TableRow = {
                "rig": label,
                "grid": device.calibration_report["grid"],
                "calibration, rig s": round(device.calibration_report["rig_seconds"]),
                "peak MB": peak_mb,
                "x real time": f"{real_time_factor:.2f}",
                "kB/s": f"{recorded.path.stat().st_size / recorded.audio_seconds / 1000:.0f}",
                "unreadable at +6 dB": count_failures_with_added_noise(device, recorded, 6),
                "frames wrong or rescued": wrong_count,
            }
            rng = np.random.default_rng(seed)
            loss_trials = list(run_loss_trials(device, speech, trial_count, rng, {}))
            desk_fractions = measure_desk_disturbances(device, speech) if measure_desk else {}
            return RigResult(row, real_time_factor, desk_fractions, loss_trials)
    except CalibrationError as error:
        return RigResult({"rig": label, "grid": f"refused: {error}"}, 0, {}, [])


def print_desk_table(reference: RigResult, field_results: list[RigResult]) -> None:
    fractions_by_name = defaultdict(list)
    for result in field_results:
        for name, pair in result.desk_fractions.items():
            fractions_by_name[name].append(pair)
    format_pair = "{:.0%}, {:.0%}".format
    rows: list[TableRow] = [
        {
            "change": name,
            "reference: not rescued, attested": format_pair(*reference.desk_fractions[name]),
            "field, median": format_pair(*np.median(pairs, axis=0)),
            "field rigs with 95% of both": sum(min(pair) >= 0.95 for pair in pairs),
        }
        for name, pairs in fractions_by_name.items()
    ]
    if rows:
        print_table(rows)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
@click.option("--rigs", "rig_count", default=40, help="The number of field rigs.")
@click.option("--seed", "first_seed", default=200, help="The seed of the first field rig.")
@click.option("--desks", "desk_count", default=10, help="Rigs that also get the desk disturbances.")
@click.option("--disturbed", "trial_count", default=8, help="Random disturbances for each rig.")
@click.option("--jobs", "job_count", default=1, help="The number of parallel processes.")
def main(
    corpus: Path, rig_count: int, first_seed: int, desk_count: int, trial_count: int, job_count: int
) -> None:
    # The reference rig comes first.
    seeds = [1, *range(first_seed, first_seed + rig_count)]
    field_flags = [index > 0 for index in range(len(seeds))]
    desk_flags = [index <= desk_count for index in range(len(seeds))]
    # Each rig gets a new process, so that its peak memory is measured alone.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(job_count, context, max_tasks_per_child=1) as pool:
        results = pool.map(
            partial(evaluate_rig, corpus, trial_count), seeds, field_flags, desk_flags
        )
        reference, *field_results = tqdm(results, total=len(seeds), disable=None)
    print_table([result.row for result in (reference, *field_results)])
    factors = [result.real_time_factor for result in field_results]
    slowest, median, fastest = np.percentile(factors, (0, 50, 100))
    click.echo(
        f"Field rigs: slowest {slowest:.2f}x, median {median:.2f}x, fastest {fastest:.2f}x.\n"
    )
    print_desk_table(reference, field_results)
    loss_trials = [trial for result in field_results for trial in result.loss_trials]
    print_table([summarize_trials("on field rigs", loss_trials)])
    if incomplete_trials := [trial for trial in loss_trials if not trial.is_complete]:
        raise click.ClickException(f"audio was lost: {incomplete_trials}")


if __name__ == "__main__":
    main()
