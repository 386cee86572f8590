"""Write a set of golden files in the current format: `python -m tests.golden.generate DIRECTORY`.

A released set must never be regenerated. The grid is small only to keep the key file small.
"""

import hashlib
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.rigs import recover_codes
from edge import api
from edge.audio.timeline import Gap
from edge.bundle.reader import BundleReader
from edge.config import Config
from edge.device.enrollment import calibrate_device
from edge.device.state import StateDirectory
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.record.pipeline import open_recorder
from tests.support.device import PASSPHRASE, load_speech
from tests.support.faults import corrupt_frame, wrap_camera_frames


def compute_codes_digest(path, key):
    with BundleReader(path) as bundle:
        codes = recover_codes(DecryptedBundle(bundle, key))
    return hashlib.sha256(codes.astype(">u2").tobytes()).hexdigest()


def write_golden_files(output_directory):
    output_directory.mkdir()
    state_directory, audio = StateDirectory(output_directory / "device"), load_speech(1.5)[8000:]
    calibrate_device(
        state_directory,
        output_directory / "key.npz",
        PASSPHRASE,
        "sim",
        max_cells=144,
        rng=np.random.default_rng(0),
    )
    key = api.open_key(output_directory / "key.npz", PASSPHRASE)

    def inject_faults(frame_index, frame):
        """Force two fallback records: one beside a stored exposure, and one without."""
        if frame_index == 5:
            frame.image[:] = 0
        return corrupt_frame(frame) if frame_index == 3 else frame

    digests = {}
    for name, mode, blocks in (
        ("exact", "exact", [audio]),
        ("faults", "exact", [audio[:4000], Gap(0, 16000, np.zeros(800, np.float32)), audio[:4000]]),
        ("analog", "analog", [audio[:4000]]),
        ("normalized", "exact", [audio[:3200], audio[3200:8000] / 10]),
    ):
        path = output_directory / f"{name}.lmic"
        with open_recorder(state_directory, Config(), "lite", mode) as recorder:
            if name == "normalized":
                recorder.codec.info = replace(recorder.codec.info, normalize_loudness=True)
            if name == "faults":
                recorder.compensator = None
                recorder.scheduler = type(recorder.scheduler)(
                    wrap_camera_frames(recorder.rig, inject_faults)
                )
            encoder_queue = recorder.start_encoding(blocks, is_live=False, source="array")
            recorder.store_bundle(encoder_queue, path)
        api.play(path, key, output_directory / f"{name}.flac", partial=True)
        if name in ("exact", "faults"):
            digests[name] = compute_codes_digest(path, key)
    (output_directory / "codes.json").write_text(json.dumps(digests, indent=2) + "\n")


if __name__ == "__main__":
    write_golden_files(Path(sys.argv[1]))
