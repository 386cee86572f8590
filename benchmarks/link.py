"""Measure exact mode's rate, size, margin and exactness: `python -m benchmarks.link CORPUS`."""

from pathlib import Path

import click
import numpy as np

from benchmarks.rigs import (
    FRAMES_PER_SECOND,
    SAMPLE_RATE,
    Device,
    TableRow,
    calibrate_temporary_device,
    concatenate_corpus,
    encode_codes,
    list_clips,
    load_audio,
    print_table,
    recover_codes,
)
from calibration.procedure.coding import amplify_residual
from edge.bundle.records import Exposure
from edge.link.exact import ExactLink
from edge.playback.player import AudioStream
from edge.record.block_writer import Recorded
from models_onnx.admm.runtime import solve_admm
from models_onnx.arrays import Floats

# The `SimSettings` of reference rigs with worse optics.
_DEGRADED_RIGS: dict[str, dict[str, float]] = {
    "a tenth of the light": {"green_electrons_per_second": 900},
    "1.5x the blur": {"blur_centre_px": 4.5, "blur_at_180_px": 6},
}
_MAX_DEGRADED_RIG_MINUTES = 3
# The length of the recording from which the rate, size and margin are measured.
_RECORDING_SECONDS = 60


def count_failures_with_added_noise(device: Device, recorded: Recorded, extra_db: float) -> str:
    """Amplify each exposure's residual by `extra_db`, and count those that no longer decode.

    This checks the margin that calibration reports, on a later recording and the real decoder.
    """
    settings, system = device.key.settings, device.key.system
    with device.open_decrypted_bundle(recorded) as bundle:
        exposures = [payload for payload in bundle.iter_payloads() if isinstance(payload, Exposure)]
        results, scrambler = bundle.receiver.decode_exposures(exposures), bundle.scrambler
    link = ExactLink(settings)
    exposure_indices = [exposure.slot.exposure_index for exposure in exposures]
    levels = [
        link.encode_payload(scrambler, index, result.payload or b"").levels
        for index, result in zip(exposure_indices, results, strict=True)
    ]
    bits = np.reshape(levels, (len(levels), 3, -1)).astype(np.int64) // 255
    measurements = [
        system.prepare_measurements(
            settings.exact.dequantize(exposure.counts[None]), np.array(exposure.shift)
        )
        for exposure in exposures
    ]
    noisy = amplify_residual(system, np.concatenate(measurements, axis=1), bits, extra_db)
    cells = solve_admm(system, noisy)[0].swapaxes(0, 1)
    failure_count = link.decode_payloads(scrambler, exposure_indices, cells).count(None)
    return f"{failure_count} of {len(cells)}"


def count_wrong_frames(device: Device, audio: Floats) -> tuple[Recorded, int]:
    """Record `audio`, and count the frames that are wrong, lost or stored as fallback records."""
    recorder = device.create_recorder()
    recorded = device.record_audio(recorder, audio)
    with device.open_decrypted_bundle(recorded) as bundle:
        is_wrong = (recover_codes(bundle) != encode_codes(recorder.codec, audio)).any(axis=1)
    return recorded, int(is_wrong.sum()) + round(FRAMES_PER_SECOND * recorded.rescued_seconds)


def count_exact_clips(device: Device, clips: list[Floats]) -> int:
    """Count the clips that play back as the codec's round trip, without fallback records."""
    recorder, exact_count = device.create_recorder(), 0
    for clip in clips:
        recorded = device.record_audio(recorder, clip)
        with device.open_decrypted_bundle(recorded) as bundle:
            decoded = np.concatenate(list(AudioStream(bundle)))
        expected = np.concatenate(list(recorder.codec.roundtrip_audio([clip])))
        exact_count += np.array_equal(decoded, expected) and not recorded.rescued_seconds
    return exact_count


def measure_rig(
    label: str, device: Device, corpus: Path, play_every_clip: bool, minutes: float
) -> TableRow:
    """Return one rig's row, after recording at least `minutes` of audio in total."""
    recorded, wrong_count = count_wrong_frames(
        device, concatenate_corpus(corpus, _RECORDING_SECONDS)
    )
    row: TableRow = {
        "rig": label,
        "grid": device.calibration_report["grid"],
        "exposure, s": device.calibration_report["exposure_seconds"],
        "calibration, rig s": device.calibration_report["rig_seconds"],
        "x real time": f"{recorded.audio_seconds / recorded.optical_seconds:.2f}",
        "kB/s": f"{recorded.path.stat().st_size / recorded.audio_seconds / 1000:.1f}",
        "margin, dB": device.calibration_report["margin_db"],
        "unreadable at +6 dB": count_failures_with_added_noise(device, recorded, 6),
    }
    clips = [load_audio(path) for path in list_clips(corpus)] if play_every_clip else []
    row["clips equal"] = f"{count_exact_clips(device, clips)} of {len(clips)}" if clips else ""
    recorded_seconds = _RECORDING_SECONDS + sum(map(len, clips)) / SAMPLE_RATE
    if (remaining_seconds := 60 * minutes - recorded_seconds) > 0:
        wrong_count += count_wrong_frames(device, concatenate_corpus(corpus, remaining_seconds))[1]
    return row | {
        "minutes": f"{max(minutes, recorded_seconds / 60):.0f}",
        "bad frames": wrong_count,
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
@click.option("--seeds", "rig_count", default=10, help="The number of reference rigs.")
@click.option("--clip-seeds", "clip_rig_count", default=5, help="Rigs that also play every clip.")
@click.option("--minutes", default=18.0, help="The length of the audio for each rig.")
def main(corpus: Path, rig_count: int, clip_rig_count: int, minutes: float) -> None:
    rows = []
    for seed in range(1, rig_count + 1):
        with calibrate_temporary_device(seed) as device:
            play_every_clip = seed <= clip_rig_count
            rows.append(measure_rig(f"seed {seed}", device, corpus, play_every_clip, minutes))
    degraded_minutes = min(minutes, _MAX_DEGRADED_RIG_MINUTES)
    for label, sim_settings in _DEGRADED_RIGS.items():
        with calibrate_temporary_device(1, field=False, mask_seed=1, **sim_settings) as device:
            rows.append(measure_rig(label, device, corpus, False, degraded_minutes))
    print_table(rows)


if __name__ == "__main__":
    main()
