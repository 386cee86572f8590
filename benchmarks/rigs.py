"""Shared by the benchmarks: calibrated simulated devices, corpus audio and Markdown tables."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import MethodType
from typing import Any, cast

import click
import numpy as np

from edge.audio.files import read_audio
from edge.bundle.reader import BundleReader
from edge.config import Config, load_config
from edge.device.enrollment import calibrate_device
from edge.device.state import StateDirectory
from edge.keys.device_key import DeviceKey
from edge.playback.decoder import iter_decoded_blocks
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.record import pipeline
from edge.record.block_writer import Recorded
from edge.record.recorder import Recorder
from edge.record.signals import StopRequest
from edge.record.sources import AudioSource, SourceKind
from edge.rig.factory import FIELD_RIG_NAME
from edge.rig.field.rig import create_field_rig
from edge.rig.field.simulation import FieldSimulation
from edge.rig.protocols import Rig
from edge.rig.sim.optics import SimulatedOptics
from edge.rig.sim.rig import create_simulated_rig
from edge.sim_config import SimSettings
from models_onnx.arrays import Floats, Ints
from models_onnx.audio_paths import find_audio_files
from models_onnx.codecs import catalog
from models_onnx.codecs.runtime import Codec

SAMPLE_RATE = 16000
# The frame rate of the built-in codecs.
FRAMES_PER_SECOND = 50
PASSPHRASE = "a simulated device"
_KEY_NAME = "key.npz"
_REPORT_NAME = "facts.json"

# One row of a table, by column heading.
type TableRow = dict[str, object]


@dataclass(frozen=True)
class Device:
    """A calibrated simulated rig, whose state is in `directory`, and its owner's key."""

    directory: Path
    seed: int
    settings: SimSettings
    key: DeviceKey
    calibration_report: dict[str, Any]
    is_field_rig: bool = False

    @property
    def state_directory(self) -> StateDirectory:
        return StateDirectory(self.directory)

    @property
    def key_path(self) -> Path:
        return self.directory / _KEY_NAME

    def open_rig(
        self, noise_seed: int | None = None
    ) -> tuple[Rig, SimulatedOptics | FieldSimulation]:
        """Open the rig anew, as each `record` command does. Return it and its simulation."""
        if self.is_field_rig:
            return create_field_rig(self.seed, noise_seed)
        return create_simulated_rig(self.settings, self.seed, noise_seed)

    def create_recorder(
        self,
        mode: str = "exact",
        group: int = 1,
        rig: Rig | None = None,
        codec: Codec | None = None,
    ) -> Recorder:
        """Build a recorder at `codec`'s bit rate. The default is `lite`, fixed at 6 kbit/s."""
        codec = codec or catalog.load_codec(catalog.LITE)
        rig = rig or self.open_rig()[0]
        return pipeline.create_recorder(
            self.state_directory, Config(), rig, codec, mode, group, codec.info.kbps
        )

    def record_audio(self, recorder: Recorder, audio: Floats) -> Recorded:
        """Record `audio` into the device's scratch bundle, which replaces the previous one."""
        bundle_path = self.directory / "bundle.lmic"
        bundle_path.unlink(missing_ok=True)
        return record_blocks(recorder, [audio], bundle_path)

    @contextmanager
    def open_decrypted_bundle(self, recorded: Recorded) -> Iterator[DecryptedBundle]:
        with BundleReader(recorded.path) as reader:
            yield DecryptedBundle(reader, self.key)


def record_blocks(
    recorder: Recorder,
    blocks: Iterable[Floats],
    bundle_path: Path,
    source_kind: SourceKind = SourceKind.ARRAY,
) -> Recorded:
    """Record `blocks` of samples into one bundle, and raise any error of the recording."""
    source = AudioSource(source_kind, blocks)
    outcome = pipeline.record_source(recorder, source, [bundle_path], StopRequest())
    if outcome.error:
        raise outcome.error
    return outcome.total


def override_method[Result](
    method: Callable[..., Result], replacement: Callable[..., Result]
) -> None:
    """Replace the bound `method` on its own instance only.

    Passing the method, and not its name, lets the type checker detect a renamed method.
    """
    setattr(cast(MethodType, method).__self__, method.__name__, replacement)


@contextmanager
def calibrate_temporary_device(
    seed: int, field: bool = False, mask_seed: int | None = None, **sim_settings: float
) -> Iterator[Device]:
    """Calibrate the reference rig of `seed`, or its field rig, in a temporary directory.

    `mask_seed` selects the mask and the probes, and defaults to `seed`. `sim_settings` override
    fields of `SimSettings`.
    """
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        lines = ["[sim]", *(f"{name} = {value}" for name, value in sim_settings.items())]
        (directory / "lmic.toml").write_text("\n".join(lines))
        report = calibrate_device(
            StateDirectory(directory),
            directory / _KEY_NAME,
            PASSPHRASE,
            FIELD_RIG_NAME if field else "sim",
            seed,
            rng=np.random.default_rng(seed if mask_seed is None else mask_seed),
        )
        yield _load_device(directory, seed, report, field)


@contextmanager
def open_cached_device(seed: int, field: bool, cache_directory: Path | None) -> Iterator[Device]:
    """Yield a copy of the calibration in `cache_directory`, calibrating first if it has none."""
    if cache_directory is None:
        with calibrate_temporary_device(seed, field) as device:
            yield device
        return
    cached_directory = cache_directory / f"{'field' if field else 'reference'}-{seed}"
    if not (cached_directory / _REPORT_NAME).exists():
        with calibrate_temporary_device(seed, field) as device:
            shutil.copytree(device.directory, cached_directory, dirs_exist_ok=True)
            (cached_directory / _REPORT_NAME).write_text(json.dumps(device.calibration_report))
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(shutil.copytree(cached_directory, directory_name, dirs_exist_ok=True))
        report = json.loads((directory / _REPORT_NAME).read_text())
        yield _load_device(directory, seed, report, field)


def _load_device(directory: Path, seed: int, report: dict[str, Any], is_field_rig: bool) -> Device:
    key = DeviceKey.from_file(directory / _KEY_NAME, PASSPHRASE)
    return Device(directory, seed, load_config(directory).sim, key, report, is_field_rig)


def list_clips(corpus: Path) -> list[Path]:
    paths = find_audio_files(corpus)
    if not paths:
        raise click.UsageError(f"there is no audio file in {corpus}")
    return paths


def load_audio(path: Path) -> Floats:
    return np.concatenate(list(read_audio(path, SAMPLE_RATE)))


def concatenate_corpus(corpus: Path, seconds: float) -> Floats:
    """Return the first `seconds` of the concatenated clips, repeated if they are too short."""
    clips: list[Floats] = []
    for path in list_clips(corpus):
        if sum(map(len, clips)) < seconds * SAMPLE_RATE:
            clips.append(load_audio(path))
    return np.resize(np.concatenate(clips), round(seconds * SAMPLE_RATE))


def encode_codes(codec: Codec, audio: Floats) -> Ints:
    """Return the codes of `audio`, with shape (frames, codebooks)."""
    return codec.quantize_latents(codec.create_encoder().process_all(audio))


def recover_codes(bundle: DecryptedBundle) -> Ints:
    """Return the bundle's codes, with shape (frames, codebooks) and -1 for each lost code."""
    lost_frame = np.full((1, bundle.stream_info.codebooks), -1)
    return np.concatenate(
        [
            lost_frame.repeat(frame_range.end_frame - frame_range.start_frame, axis=0)
            if frame_range.codes is None
            else frame_range.codes
            for block in iter_decoded_blocks(bundle)
            for frame_range in block.frame_ranges
        ]
    )


def print_table(rows: Sequence[TableRow]) -> None:
    """Print `rows` as a Markdown table, with the first row's keys as headings."""
    lines: list[Iterable[object]] = [rows[0], ["---"] * len(rows[0])]
    lines += [row.values() for row in rows]
    click.echo("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n")
