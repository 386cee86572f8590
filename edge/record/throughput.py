"""Measures a rig's real throughput, which a slow computer may hold below the nominal one."""

import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from edge.errors import LmicError
from edge.record.recorder import Recorder

_TEST_SLOT_COUNT = 6


def measure_throughput(recorder: Recorder, directory: Path) -> None:
    """Time a trial recording of noise in `directory`, and update the recorder's bit rate.

    Live audio that the optics cannot keep up with waits in memory, where a power cut loses it. A
    failed trial changes nothing: recordings meet the same fault, and report it.
    """
    # A simulated clock does not count computing time. The check also starts a real camera.
    if recorder.rig.simulated or recorder.check_optics():
        return
    shape = (_TEST_SLOT_COUNT, recorder.mode.frames_per_slot * recorder.codec.info.hop)
    noise = np.random.default_rng(0).normal(0, 0.03, shape).astype(np.float32)
    encoder_queue = recorder.start_encoding(noise, is_live=False)
    with (
        suppress(OSError, LmicError),
        tempfile.TemporaryDirectory(dir=directory) as temporary_directory,
    ):
        recorded = recorder.store_bundle(
            encoder_queue, Path(temporary_directory, "trial.lmic"), is_numbered=False
        )
        if recorded.exposures and not recorded.faults:
            recorder.update_bit_rate(recorded.optical_seconds / recorded.exposures)
    encoder_queue.discard_remaining()
