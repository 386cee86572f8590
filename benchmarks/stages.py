"""Time the recorder's own work and the optical decoder: `python -m benchmarks.stages CORPUS`."""

import json
import subprocess
import time
import timeit
from pathlib import Path

import click
import numpy as np

from benchmarks.rigs import (
    FRAMES_PER_SECOND,
    Device,
    TableRow,
    calibrate_temporary_device,
    concatenate_corpus,
    override_method,
    print_table,
    record_blocks,
)
from calibration.signals.patterns import Picture
from edge.playback.accumulator import analyze_bundle
from edge.record.block_writer import Recorded
from edge.record.sources import SourceKind
from edge.rig.pi.binning import RawLayout, bin_raw_frame
from edge.rig.protocols import Frame
from models_onnx.arrays import Floats
from models_onnx.codecs import catalog
from models_onnx.codecs.runtime import Codec

_AUDIO_SECONDS = 60
_REPEAT_COUNT = 3
# The approximate size of one microphone buffer.
_BLOCK_SAMPLES = 683
_CODEC_RATES = ((catalog.LITE_2, 16), (catalog.LITE_2, 12), (catalog.LITE, 6))
# The camera's raw buffers in its binned and full modes: (rows, columns including padding).
_RAW_SHAPES = ((1520, 2032), (3040, 4064))
_SENSOR_WIDTH, _SENSOR_HEIGHT = 4056, 3040
_BLACK_LEVELS = [4096] * 4


def measure_recorder_load(
    device: Device, audio: Floats, raw_shape: tuple[int, int], codec: Codec
) -> tuple[float, Recorded]:
    """Record `audio`, and return the CPU seconds per audio second, and the recording.

    The simulator's time is subtracted. The work of the Pi's drivers, which is binning a raw frame
    and making a surface for each picture, is added.
    """
    # pygame prints a banner when it is imported, which --help should not.
    import pygame

    recorder = device.create_recorder(codec=codec)
    raw_frame = np.random.default_rng(0).integers(256, 900, raw_shape, np.uint16).view(np.uint8)
    height = raw_shape[0]
    width = height * _SENSOR_WIDTH // _SENSOR_HEIGHT
    layout = RawLayout.from_format("SBGGR12", 12, (width, height))
    simulate_frame, show_picture = recorder.rig.camera.next_frame, recorder.rig.screen.show
    simulator_seconds = 0.0

    def bin_and_simulate_frame(exposed_after: float) -> Frame:
        nonlocal simulator_seconds
        bin_raw_frame(raw_frame, layout, _BLACK_LEVELS)
        simulation_start = time.thread_time()
        frame = simulate_frame(exposed_after)
        simulator_seconds += time.thread_time() - simulation_start
        return frame

    def render_and_show_picture(picture: Picture) -> float:
        pygame.surfarray.make_surface(picture.levels.T)
        return show_picture(picture)

    override_method(simulate_frame, bin_and_simulate_frame)
    override_method(show_picture, render_and_show_picture)
    bundle_path = device.directory / f"{height}-{codec.info.kbps}.lmic"
    start_time = time.process_time()
    blocks = np.array_split(audio, len(audio) // _BLOCK_SAMPLES)
    recorded = record_blocks(recorder, blocks, bundle_path, SourceKind.MICROPHONE)
    return (time.process_time() - start_time - simulator_seconds) / _AUDIO_SECONDS, recorded


def measure_decoder_time(device: Device, recorded: Recorded) -> float:
    """Return the wall time per audio second from a bundle to its codes, with the key unlocked."""

    def decode_bundle() -> None:
        with device.open_decrypted_bundle(recorded) as bundle:
            if error := analyze_bundle(bundle).get_error():
                raise error

    return min(timeit.repeat(decode_bundle, repeat=_REPEAT_COUNT, number=1)) / _AUDIO_SECONDS


@click.command(help=__doc__)
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
@click.option(
    "--lensless-python", help="An interpreter that has `lensless`, to time the paper's decoders."
)
def main(corpus: Path, lensless_python: str | None) -> None:
    audio = concatenate_corpus(corpus, _AUDIO_SECONDS)
    rows = []
    with calibrate_temporary_device(seed=1) as device:
        for name, kbps in _CODEC_RATES:
            row: TableRow = {"recorder, % of a core": f"{name} at {kbps} kbit/s"}
            for raw_shape in _RAW_SHAPES:
                codec = catalog.load_codec(name).with_bit_rate(kbps)
                load, recorded = measure_recorder_load(device, audio, raw_shape, codec)
                row[f"{raw_shape[0]} raw rows"] = f"{100 * load:.1f}"
            rows.append(row)
        own_seconds = measure_decoder_time(device, recorded)
    print_table(rows)

    seconds_by_decoder = {"lmic-edge": own_seconds}
    if lensless_python:
        command = [lensless_python, "-P", str(Path(__file__).with_name("lensless_peer.py"))]
        report = json.loads(subprocess.check_output(command).splitlines()[-1])
        name = f"lensless Learned, {report['parameters']:,} parameters"
        seconds_by_decoder[name] = report["Learned"] * FRAMES_PER_SECOND
        seconds_by_decoder["lensless ADMM-100"] = report["ADMM-100"] * FRAMES_PER_SECOND
    print_table(
        [
            {
                "decoder": name,
                "s per audio s": f"{seconds:.4g}",
                "times ours": f"{seconds / own_seconds:,.0f}",
            }
            for name, seconds in seconds_by_decoder.items()
        ]
    )


if __name__ == "__main__":
    main()
