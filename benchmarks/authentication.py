"""Try forgeries against `verify --psf`: `python -m benchmarks.authentication CORPUS`.

The forgers of the first table have the device's signing key and settings, and substitute other
optics. Their recorder stores every exposure, and a fallback record for every slot too, so a wrong
guess loses only that slot's attestation. The forger of the second table, `sketch_forger`, has only
a copy of the state directory.
"""

import itertools
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

import click
import numpy as np
from tqdm import tqdm

from benchmarks.rigs import (
    SAMPLE_RATE,
    Device,
    TableRow,
    calibrate_temporary_device,
    concatenate_corpus,
    override_method,
    print_table,
)
from benchmarks.sketch_forger import NOMINAL_SETTINGS, forge_bundle
from calibration.procedure.mask import generate_mask
from edge.device.state import StateDirectory
from edge.device.state_key import StateKeyError, create_state_key
from edge.playback.verify import verify_bundle
from edge.record.validation import ExposureValidator
from edge.rig.sim.optics import SimulatedOptics
from edge.rig.sim.rig import create_simulated_rig
from models_onnx.arrays import Floats

_FIRST_SEED = 1000
_OTHER_UNIT_SEED_OFFSET = 10_000
_GUESSED_EXPOSURE_COUNT = 32
# A state key file must be on another volume than the state directory. This one is in memory.
_KEY_VOLUME = Path("/dev/shm")


class BundleKind(StrEnum):
    """The optics that record a bundle. The values are row labels."""

    GENUINE = "genuine"
    OTHER_MASK = "another mask"
    OTHER_UNIT = "same mask, another unit"
    COMPUTED_PSF = "computed from the mask pattern"
    UNIT_PER_EXPOSURE = "same mask, another unit for each exposure"


@dataclass(frozen=True)
class Verdict:
    """The outcome of `verify --psf` for one bundle."""

    is_accepted: bool
    attested_fraction: float
    score_db: float


def verify_optics(device: Device, bundle_path: Path, mode: str) -> Verdict:
    """Verify the bundle as `verify --psf KEY --mode MODE` does."""
    result, error = verify_bundle(bundle_path, None, device.key, mode)
    attested_fraction = (result.attested_seconds or 0) / (result.audio_seconds or 1)
    return Verdict(error is None, attested_fraction, result.optics_score_db or 0)


def _iter_guessed_optics(device: Device) -> Iterator[SimulatedOptics]:
    """Yield other units with the device's mask.

    Units with less warp and tilt are closer to any real one, so the forger tries several scales.
    """
    mask = device.state_directory.load_enrollment().mask
    settings, rng = device.settings, np.random.default_rng(device.seed)
    for seed in itertools.count(device.seed * 1000):
        scale = rng.choice([0.25, 0.5, 1]).item()
        scaled = replace(settings, warp_px=scale * settings.warp_px, tilt=scale * settings.tilt)
        optics = create_simulated_rig(scaled, seed)[1]
        optics.set_mask(mask)
        yield optics


def run_substitution_trial(
    device: Device, kind: BundleKind, mode: str, group: int, audio: Floats
) -> Verdict:
    """Record `audio` with the device's state through the optics of `kind`, and verify it."""
    settings = NOMINAL_SETTINGS if kind is BundleKind.COMPUTED_PSF else device.settings
    seed = device.seed + (_OTHER_UNIT_SEED_OFFSET if kind is BundleKind.OTHER_UNIT else 0)
    rig, optics = create_simulated_rig(settings, seed)
    recorder = device.create_recorder(mode, group, rig)
    if kind is BundleKind.OTHER_MASK:
        optics.set_mask(generate_mask(rig.mask.shape))
    if kind is BundleKind.UNIT_PER_EXPOSURE:
        guesses = _iter_guessed_optics(device)
        override_method(
            optics.compute_electron_rate,
            lambda picture: next(guesses).compute_electron_rate(picture),
        )
        samples_per_slot = recorder.mode.frames_per_slot * recorder.codec.info.hop
        audio = np.resize(audio, _GUESSED_EXPOSURE_COUNT * samples_per_slot)
    if kind is not BundleKind.GENUINE:
        recorder.compensator = None
        # Without a baseline, every exposure is stored, and its fault adds a fallback record.
        recorder.validator = validate = ExposureValidator(None, recorder.mode, rig.camera.shape)
        if recorder.mode.is_analog:
            # The player prefers a fallback record to an analog exposure, so write none.
            recorder.validator = lambda picture, frame: replace(
                validate(picture, frame), fault=None
            )
    return verify_optics(device, device.record_audio(recorder, audio).path, mode)


def copy_card(state_path: Path, card_directory: Path, is_encrypted: bool) -> None:
    """Copy the unencrypted state in `state_path`, without any owner's key or bundle.

    If `is_encrypted`, the copy is encrypted under a key file whose volume is then removed.
    """
    shutil.copytree(state_path, card_directory, ignore=shutil.ignore_patterns("*.npz", "*.lmic"))
    if is_encrypted:
        state = StateDirectory(card_directory)
        with tempfile.TemporaryDirectory(dir=_KEY_VOLUME) as key_directory:
            state_key = create_state_key(str(Path(key_directory, "state.key")), card_directory)
            enrollment = replace(state.load_enrollment(), state_key=state_key)
            state.save_enrollment(enrollment, state.load_checked_signing_key())
            # With the key file present, the state must still load.
            StateDirectory(card_directory).load_checked_signing_key()


def run_card_trial(device: Device, audio: Floats, is_encrypted: bool, genuine: Verdict) -> TableRow:
    """Give the sketch forger a copy of the device's card, and verify the bundle that it makes."""
    row: TableRow = {"rig": device.seed, "state key": "key file" if is_encrypted else "none"}
    with tempfile.TemporaryDirectory() as scratch:
        card_directory = Path(scratch, "card")
        copy_card(device.directory, card_directory, is_encrypted)
        try:
            forgery = forge_bundle(card_directory, audio, Path(scratch, "forged.lmic"))
        except StateKeyError:
            outcome, residual, attested, score = "state unreadable", "", "", ""
        else:
            verdict = verify_optics(device, forgery.bundle_path, "exact")
            outcome = "accepted" if verdict.is_accepted else "refused"
            residual, score = f"{forgery.residual_db:.1f}", f"{verdict.score_db:.1f}"
            attested = f"{verdict.attested_fraction:.0%}"
    return row | {
        "forgery": outcome,
        "sketch residual, dB": residual,
        "attested": attested,
        "score, dB": score,
        "genuine score, dB": f"{genuine.score_db:.1f}",
    }


def summarize_verdicts(mode: str, kind: BundleKind, verdicts: list[Verdict]) -> TableRow:
    scores = np.percentile([verdict.score_db for verdict in verdicts], (0, 50, 100))
    return {
        "mode": mode,
        "bundle": kind,
        "accepted": f"{sum(verdict.is_accepted for verdict in verdicts)} of {len(verdicts)}",
        "most attested": f"{max(verdict.attested_fraction for verdict in verdicts):.0%}",
        "score, dB: lowest, median, highest": ", ".join(f"{score:.1f}" for score in scores),
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
@click.option("--keys", "key_count", default=20, help="Calibrations, each with a new mask.")
@click.option("--masks", "mask_count", default=5, help="Other masks for each key and mode.")
def main(corpus: Path, key_count: int, mask_count: int) -> None:
    clips = concatenate_corpus(corpus, key_count).reshape(key_count, SAMPLE_RATE)
    verdicts: dict[tuple[str, BundleKind], list[Verdict]] = defaultdict(list)
    card_rows = []
    for index, audio in enumerate(tqdm(clips, disable=None)):
        with calibrate_temporary_device(_FIRST_SEED + index) as device:
            for mode, group in (("exact", 1), ("analog", 1 + index % 4)):
                for kind in BundleKind:
                    for _ in range(mask_count if kind is BundleKind.OTHER_MASK else 1):
                        verdict = run_substitution_trial(device, kind, mode, group, audio)
                        verdicts[mode, kind].append(verdict)
            genuine = verdicts["exact", BundleKind.GENUINE][-1]
            for is_encrypted in (False, True):
                card_rows.append(run_card_trial(device, audio, is_encrypted, genuine))
    print_table([summarize_verdicts(*labels, trials) for labels, trials in verdicts.items()])
    print_table(card_rows)


if __name__ == "__main__":
    main()
