"""Collects the intermediate data of one exposure of a finished recording."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from calibration.optics.system import LinearSystem
from calibration.optics.system_builder import build_color_system
from calibration.signals.measurement import compute_inverse_dct
from edge.audio.files import read_audio
from edge.bundle.reader import BundleReader
from edge.bundle.records import AUDIO_SLOTS_PER_BLOCK, Exposure
from edge.keys.device_key import DeviceKey
from edge.playback.decoder import iter_decoded_blocks
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.record.pipeline import take_first_samples
from models_onnx.admm.runtime import solve_admm
from models_onnx.arrays import Bools, Floats
from models_onnx.codecs.loudness import normalize_clip

SPEECH_PATH = Path(__file__).parent / "speech.flac"


@dataclass(frozen=True)
class PipelineStages:
    """The data at each stage of the pipeline. Images have shape (colors, rows, columns)."""

    original: Floats
    decoded: Floats
    sample_rate: int
    kbps: float
    # The samples that the chosen exposure carries.
    sample_range: tuple[int, int]
    latents: Floats
    displayed_bits: Bools
    psf: Floats
    sensor_image: Floats
    correct_key_bits: Bools
    wrong_key_bits: Bools


def collect_stages(
    source: Path, bundle_path: Path, key: DeviceKey, decoded_path: Path
) -> PipelineStages:
    """Return the stages of the loudest exposure in the bundle's first block."""
    with BundleReader(bundle_path) as bundle:
        decrypted_bundle = DecryptedBundle(bundle, key)
        stream_info, codec = decrypted_bundle.stream_info, decrypted_bundle.codec
        slot_samples = stream_info.frames_per_slot * stream_info.hop
        original, decoded = (
            _read_first_samples(path, stream_info.sample_rate, AUDIO_SLOTS_PER_BLOCK * slot_samples)
            for path in (source, decoded_path)
        )
        slots = np.pad(original, (0, -len(original) % slot_samples)).reshape(-1, slot_samples)
        loudest_index = int(slots.std(axis=1).argmax())
        exposure = next(
            record
            for record in decrypted_bundle.iter_payloads()
            if isinstance(record, Exposure) and record.slot.position == loudest_index
        )
        frame_range = next(iter_decoded_blocks(decrypted_bundle)).frame_ranges[loudest_index]

    settings, model = key.settings, key.model
    payload = (
        b""
        if frame_range.codes is None
        else decrypted_bundle.mode.packing.pack_codes(frame_range.codes)
    )
    screen = decrypted_bundle.mode.encode_slot(
        decrypted_bundle.scrambler, exposure.slot.exposure_index, payload, None
    ).picture
    measured = settings.exact.dequantize(exposure.counts[None])

    def solve_bits(system: LinearSystem) -> Bools:
        cells = solve_admm(system, system.prepare_measurements(measured, np.array(exposure.shift)))[
            0
        ]
        return np.asarray(cells.reshape(screen.levels.shape) > 0)

    # Rotating the color channels of the PSF simulates an unrelated mask.
    other_mask = replace(model, psf=np.roll(model.psf, 1, axis=0))
    exposure_seconds = settings.exact.timing.exposure_seconds
    wrong_system = build_color_system(
        other_mask, key.system.unmix, settings.grid, key.system.whitener, exposure_seconds
    )
    latents = codec.create_encoder().process_all(normalize_clip(original, codec.info))
    return PipelineStages(
        original,
        decoded,
        stream_info.sample_rate,
        codec.info.kbps,
        (loudest_index * slot_samples, min((loudest_index + 1) * slot_samples, len(original))),
        latents[frame_range.start_frame : frame_range.end_frame],
        screen.levels > 0,
        model.get_centered_psf(),
        compute_inverse_dct(measured[0], model.sensor_shape),
        solve_bits(key.system),
        solve_bits(wrong_system),
    )


def _read_first_samples(path: Path, sample_rate: int, sample_count: int) -> Floats:
    return np.concatenate(list(take_first_samples(read_audio(path, sample_rate), sample_count)))
