"""Helpers that calibrate a simulated device, and run the real command line."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import soundfile

import edge
from edge.device.enrollment import calibrate_device
from edge.device.state import StateDirectory
from edge.device.state_key import create_state_key
from edge.keys.device_key import DeviceKey
from edge.record.recorder import Recorder
from edge.rig.sim.rig import create_simulated_rig
from edge.sim_config import SimSettings
from models_onnx.codecs import catalog
from tests.support import forked

PASSPHRASE = "correct horse battery staple"
SPEECH_PATH = Path(edge.__file__).parent / "demo" / "speech.flac"
RECORDING_NOISE_SEED = 99
CLI_COMMAND = [sys.executable, "-m", "edge"]


def run_cli(*arguments, expected_exit_code=0, env=None, **options):
    """Run `lmic-edge`, check its exit code, and return the completed process."""
    environment = os.environ | {"LMIC_PASSPHRASE": PASSPHRASE} | (env or {})
    environment = {name: value for name, value in environment.items() if value is not None}
    arguments = list(map(str, arguments))
    if forked.can_run_forked(environment, options):
        result = forked.run_forked(arguments, environment, **options)
    else:
        options = {"text": True, "timeout": 300} | options
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        result = subprocess.run(
            [*CLI_COMMAND, *arguments], capture_output=True, env=environment, **options
        )
    assert "Traceback" not in str(result.stderr), result.stderr
    assert result.returncode == expected_exit_code, result.stderr
    return result


def run_cli_json(*arguments, **options):
    return json.loads(run_cli(*arguments, "--json", **options).stdout)


def load_speech(seconds):
    """Return the demo clip at 16 kHz, repeated or truncated to `seconds`."""
    return np.resize(soundfile.read(SPEECH_PATH, dtype="float32")[0], round(seconds * 16000))


def apply_codec_round_trip(samples, codec_name="lite", kbps=6):
    """Return the samples that exact playback must produce for this input."""
    codec = catalog.load_codec(codec_name).with_bit_rate(kbps)
    return codec.create_decoder().process_all(
        codec.quantize_latents(codec.create_encoder().process_all(samples))
    )[: len(samples)]


@dataclass(frozen=True)
class CalibratedDevice:
    state_directory: Path
    key_path: Path
    metadata: dict
    seed = 7

    @classmethod
    def from_calibration(cls, directory, noise_seed=1):
        """Calibrate with a fixed mask, probes and noise. Recordings use another noise seed."""
        home, key = directory / "home", directory / "key.npz"
        home.mkdir(exist_ok=True)
        (home / "lmic.toml").write_text(f"[sim]\nnoise_seed = {noise_seed}\n")
        rng = np.random.default_rng(noise_seed)
        metadata = calibrate_device(StateDirectory(home), key, PASSPHRASE, "sim", cls.seed, rng=rng)
        (home / "lmic.toml").write_text(f"[sim]\nnoise_seed = {RECORDING_NOISE_SEED}\n")
        return cls(home, key, metadata)

    @cached_property
    def key(self):
        return DeviceKey.from_file(self.key_path, PASSPHRASE)

    def copy_state(self, directory, config=""):
        """Return this device with a copy of its state in `directory`, and `config` as lmic.toml."""
        # Other tests record with the shared state concurrently, so the copy gets a new counter.
        ignore = shutil.ignore_patterns("sequence.json*")
        home = Path(shutil.copytree(self.state_directory, directory / "home", ignore=ignore))
        config += "" if "[sim]" in config else "\n[sim]\n"
        seeded_config = config.replace("[sim]", f"[sim]\nnoise_seed = {RECORDING_NOISE_SEED}")
        (home / "lmic.toml").write_text(seeded_config)
        return replace(self, state_directory=home)

    def encrypt_state(self, state_key_path):
        """Encrypt a copied state in place, under a key file on another volume. Return `self`."""
        state = StateDirectory(self.state_directory)
        state_key = create_state_key(str(state_key_path), state.path)
        state.save_enrollment(replace(state.load_enrollment(), state_key=state_key))
        return self

    def create_recorder(self, mode="exact", group=1, wrap_rig=lambda rig: rig, **settings):
        """Return an in-process recorder and its optics. `wrap_rig` can inject faults."""
        rig, optics = create_simulated_rig(SimSettings(**settings), self.seed, RECORDING_NOISE_SEED)
        return Recorder(
            StateDirectory(self.state_directory),
            wrap_rig(rig),
            catalog.load_codec("lite"),
            mode,
            group,
        ), optics
