"""Record on a disturbed rig and count the lost audio: `python -m benchmarks.losses CORPUS`.

Each kind's strength follows an adaptive staircase: up after a recording without fallback records,
and down after one with them. Most recordings therefore lie near the recorder's detection
threshold, where an undetected disturbance is most likely to lose audio.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import click
import numpy as np
from tqdm import tqdm

from benchmarks.disturbances import DISTURBANCE_KINDS, REFERENCE_ONLY_KINDS
from benchmarks.disturbed_rig import DisturbedRig
from benchmarks.rigs import (
    SAMPLE_RATE,
    Device,
    TableRow,
    concatenate_corpus,
    encode_codes,
    open_cached_device,
    print_table,
    recover_codes,
)
from edge.playback.accumulator import analyze_bundle
from models_onnx.arrays import Floats
from models_onnx.codecs import catalog

_STAIRCASE_FACTOR = 1.35
# The probabilities that a trial combines several kinds, disturbs only a few exposures, uses analog
# mode, or lies far above the threshold.
_COMBINED_PROBABILITY = 0.25
_TRANSIENT_PROBABILITY = 0.4
_ANALOG_PROBABILITY = 0.2
_SEVERE_PROBABILITY = 0.2
# A trial's strength is the staircase's, times a random factor in one of these ranges.
_NORMAL_FACTOR_RANGE = (0.8, 1.5)
_SEVERE_FACTOR_RANGE = (1.5, 6)
_MAX_EXPOSURE_COUNT = 20
_MAX_TRANSIENT_EXPOSURE_COUNT = 6
_FULLY_ATTESTED_FRACTION = 0.999
_SPEECH_SECONDS = 60


@dataclass(frozen=True)
class TrialResult:
    kinds: list[str]
    mode: str
    is_transient: bool
    fallback_fraction: float
    attested_fraction: float
    # Whether `play` would return every frame, with the right codes in exact mode, and exit with 0.
    is_complete: bool
    # The fraction of frames whose first code is correct.
    first_code_accuracy: float


def run_loss_trials(
    device: Device,
    speech: Floats,
    trial_count: int,
    rng: np.random.Generator,
    strengths: dict[str, float],
    analog_fraction: float = _ANALOG_PROBABILITY,
) -> Iterator[TrialResult]:
    """Yield the results of disturbed recordings, and update the staircases in `strengths`."""
    codec = catalog.load_codec(catalog.LITE)
    kind_names = [
        name
        for name in DISTURBANCE_KINDS
        if not (device.is_field_rig and name in REFERENCE_ONLY_KINDS)
    ]
    for kind_index in np.resize(rng.permutation(len(kind_names)), trial_count):
        kinds = [kind_names[kind_index]]
        if rng.random() < _COMBINED_PROBABILITY:
            kinds = sorted({*kinds, *rng.choice(kind_names, rng.integers(1, 3)).tolist()})
        is_transient, is_severe = rng.random(2) < (_TRANSIENT_PROBABILITY, _SEVERE_PROBABILITY)
        is_analog = rng.random() < analog_fraction
        mode, group = ("analog", int(rng.integers(1, 5))) if is_analog else ("exact", 1)
        exposure_count = int(rng.integers(1, _MAX_EXPOSURE_COUNT + 1))

        disturbances = []
        for name in kinds:
            kind = DISTURBANCE_KINDS[name]
            strength = strengths.setdefault(name, kind.initial_strength)
            strength *= rng.uniform(*(_SEVERE_FACTOR_RANGE if is_severe else _NORMAL_FACTOR_RANGE))
            disturbance = kind.create_disturbance(strength / np.sqrt(len(kinds)), rng)
            if is_transient:
                start = int(rng.integers(exposure_count))
                stop = start + rng.integers(1, _MAX_TRANSIENT_EXPOSURE_COUNT + 1)
                disturbance = replace(disturbance, frame_indices=range(start, stop))
            disturbances.append(disturbance)

        rig = DisturbedRig(device, disturbances, int(rng.integers(2**32))).rig
        recorder = device.create_recorder(mode, group, rig, codec)
        slot_count = exposure_count - rng.random()
        sample_count = int(slot_count * recorder.mode.frames_per_slot * codec.info.hop) + 1
        audio = speech[rng.integers(len(speech) - sample_count) :][:sample_count]
        recorded = device.record_audio(recorder, audio)
        with device.open_decrypted_bundle(recorded) as bundle:
            result = analyze_bundle(bundle)
            is_code_correct = recover_codes(bundle) == encode_codes(codec, audio)

        if len(kinds) == 1 and not is_severe:
            step = 1 / _STAIRCASE_FACTOR if recorded.rescued_seconds else _STAIRCASE_FACTOR
            strengths[kinds[0]] *= step
        audio_seconds = sample_count / SAMPLE_RATE
        is_complete = (
            result.get_error() is None
            and result.audio_seconds == audio_seconds
            and (is_analog or bool(is_code_correct.all()))
        )
        yield TrialResult(
            kinds,
            mode,
            bool(is_transient),
            recorded.rescued_seconds / audio_seconds,
            (result.attested_seconds or 0) / audio_seconds,
            is_complete,
            is_code_correct[:, 0].mean(),
        )


def summarize_trials(label: str, results: list[TrialResult]) -> TableRow:
    fallback_results = [result for result in results if result.fallback_fraction]
    return {
        "recordings": label,
        "count": len(results),
        "with a rescue": len(fallback_results),
        "with audio that only a rescue record gave": sum(
            result.attested_fraction < _FULLY_ATTESTED_FRACTION for result in fallback_results
        ),
        "first codes right": f"{np.mean([result.first_code_accuracy for result in results]):.1%}",
        "with audio lost": sum(not result.is_complete for result in results),
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
@click.option("--units", "rig_count", default=5, help="The number of rigs to calibrate.")
@click.option("--recordings", "trial_count", default=200, help="Disturbed recordings per rig.")
@click.option("--calm-minutes", "undisturbed_minutes", default=12, help="Undisturbed, per rig.")
@click.option("--seed", "first_seed", default=100, help="The seed of the first rig.")
@click.option("--field", "field_seeds", type=int, multiple=True, help="Use this field rig instead.")
@click.option(
    "--analog-fraction", default=_ANALOG_PROBABILITY, help="The fraction of analog recordings."
)
@click.option(
    "--cache", "cache_directory", type=click.Path(path_type=Path), help="Keep calibrations here."
)
def main(
    corpus: Path,
    rig_count: int,
    trial_count: int,
    undisturbed_minutes: int,
    first_seed: int,
    field_seeds: tuple[int, ...],
    analog_fraction: float,
    cache_directory: Path | None,
) -> None:
    speech, rng = concatenate_corpus(corpus, _SPEECH_SECONDS), np.random.default_rng(first_seed)
    results_by_label: dict[str, list[TrialResult]] = defaultdict(list)
    strengths: dict[str, float] = {}
    # The seconds of fallback records in each undisturbed minute.
    undisturbed_fallback_seconds = []
    for seed in field_seeds or range(first_seed, first_seed + rig_count):
        with open_cached_device(seed, bool(field_seeds), cache_directory) as device:
            results = run_loss_trials(device, speech, trial_count, rng, strengths, analog_fraction)
            for result in tqdm(results, disable=None):
                duration_label = "brief" if result.is_transient else "lasting"
                count_label = "combined" if len(result.kinds) > 1 else "alone"
                for label in ("all", result.mode, duration_label, count_label):
                    results_by_label[label].append(result)
                if not result.is_complete:
                    click.echo(f"audio was lost on rig {seed}: {result}", err=True)
            for _ in range(undisturbed_minutes):
                recorded = device.record_audio(device.create_recorder(), speech)
                undisturbed_fallback_seconds.append(recorded.rescued_seconds)
    print_table([summarize_trials(*item) for item in sorted(results_by_label.items())])
    print_table(
        [{"kind": name, "threshold": f"{value:.2g}"} for name, value in sorted(strengths.items())]
    )
    if minutes := len(undisturbed_fallback_seconds):
        fraction = np.mean(undisturbed_fallback_seconds) / _SPEECH_SECONDS
        click.echo(f"Undisturbed, {fraction:.3%} of {minutes} minutes was rescued.")
    if lost_count := sum(not result.is_complete for result in results_by_label["all"]):
        raise click.ClickException(f"audio was lost in {lost_count} recordings")


if __name__ == "__main__":
    main()
