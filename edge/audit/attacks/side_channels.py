"""The side channels of a bundle that need no key: its size and its optical recording time."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from edge.audit.attacks.testbed import AttackTestbed
from edge.audit.corpus import SAMPLE_RATE
from edge.record.pipeline import create_recorder
from models_onnx.arrays import Floats
from models_onnx.codecs.runtime import Codec

RECORDING_SECONDS = 3


@dataclass(frozen=True)
class SideChannelMetrics:
    mode: str
    # The audio in one exposure, and so the precision with which the records give the duration.
    exposure_seconds: float
    speech_bytes: int
    silence_bytes: int
    speech_optical_seconds: float
    silence_optical_seconds: float


def measure_side_channels(
    testbed: AttackTestbed, codec: Codec, group: int, speech: Floats
) -> SideChannelMetrics:
    """Record bundles of `speech` and of digital silence. A `group` of 0 selects exact mode."""
    sizes, optical_seconds = [], []
    for audio in (
        np.resize(speech, RECORDING_SECONDS * SAMPLE_RATE),
        np.zeros(RECORDING_SECONDS * SAMPLE_RATE),
    ):
        with testbed.open_device() as rig, tempfile.TemporaryDirectory() as directory:
            mode = "analog" if group else "exact"
            recorder = create_recorder(
                testbed.state_directory,
                testbed.config,
                rig,
                codec,
                mode,
                group or 1,
                kbps=codec.info.kbps,
            )
            path = Path(directory) / "bundle.lmic"
            recorded = recorder.store_bundle(
                recorder.start_encoding([audio.astype(np.float32)], is_live=False), path
            )
            sizes.append(path.stat().st_size)
            optical_seconds.append(recorded.optical_seconds)
    exposure_seconds = recorder.mode.frames_per_slot / codec.info.frames_per_second
    name = f"analog G={group}" if group else "exact"
    return SideChannelMetrics(
        name, exposure_seconds, sizes[0], sizes[1], optical_seconds[0], optical_seconds[1]
    )
