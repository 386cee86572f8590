"""Kill the recorder at random times and measure the loss: `python -m benchmarks.kills CORPUS`.

The recorder runs in a child process on the simulated rig. Its audio arrives on the rig's clock,
as a live microphone's would, and the parent sends SIGKILL while it works.
"""

import multiprocessing
import random
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import click
import numpy as np
import soundfile

from benchmarks.rigs import (
    FRAMES_PER_SECOND,
    SAMPLE_RATE,
    calibrate_temporary_device,
    concatenate_corpus,
    override_method,
    print_table,
)
from edge import api
from edge.bundle.records import Dropout
from edge.config import Config
from edge.device.state import StateDirectory
from edge.keys.device_key import DeviceKey
from edge.record.encoder import FrameGroup
from edge.record.pipeline import open_recorder, start_encoding
from edge.record.sources import AudioSource, SourceKind
from models_onnx.arrays import Floats
from models_onnx.codecs import catalog
from models_onnx.codecs.runtime import Codec

_AUDIO_SECONDS = 14
_KILL_RANGE_SECONDS = (0.1, 11)
# The rig's clock advances in steps, each of which takes some real time, so that a kill can arrive
# at any time on that clock.
_CLOCK_STEP_SECONDS = 0.02
_REAL_SECONDS_PER_STEP = 0.0005
_POLL_SECONDS = 0.001
_MAX_KILL_DELAY_SECONDS = 0.02
_PCM16_STEP = 2**-15


@dataclass(frozen=True)
class KillResult:
    verdict: str
    # Whether the recovered audio equals the start of the codec's round trip.
    correct: bool
    recovered_seconds: float
    lost_seconds: float


def _compute_frame_ready_times(codec: Codec, audio: Floats) -> list[float]:
    """Return the time at which each frame leaves a live encoder, which buffers some audio."""
    encoder, block_size = codec.create_encoder(), SAMPLE_RATE // FRAMES_PER_SECOND
    return [
        (start + block_size) / SAMPLE_RATE
        for start in range(0, len(audio), block_size)
        for _ in encoder.push_rows(audio[start : start + block_size])
    ]


def _record_live(
    state_path: Path, audio: Floats, bundle_path: Path, elapsed_seconds: "Synchronized[float]"
) -> None:
    """Record `audio` at the pace of the rig's clock, and publish that in `elapsed_seconds`."""
    with open_recorder(StateDirectory(state_path), Config(), catalog.LITE) as recorder:
        clock = recorder.rig.clock
        start_time = clock.now()
        ready_times = _compute_frame_ready_times(recorder.codec, audio)
        encoder_queue = start_encoding(recorder, AudioSource(SourceKind.ARRAY, [audio]))
        get_next_items, sleep_until = encoder_queue.get_next_items, clock.sleep_until
        frame_count = 0

        def wait_for_next_group(max_group_count: int) -> tuple[list[FrameGroup], list[Dropout]]:
            nonlocal frame_count
            groups, _ = get_next_items(1)
            frame_count += sum(len(group.codes) for group in groups)
            clock.sleep_until(start_time + ready_times[min(frame_count, len(ready_times)) - 1])
            return groups, []

        def sleep_in_steps(deadline: float) -> None:
            while clock.now() < deadline:
                sleep_until(min(deadline, clock.now() + _CLOCK_STEP_SECONDS))
                elapsed_seconds.value = clock.now() - start_time
                time.sleep(_REAL_SECONDS_PER_STEP)

        # A live recorder cannot see the next group in advance.
        override_method(encoder_queue.peek_group, lambda: None)
        override_method(get_next_items, wait_for_next_group)
        override_method(sleep_until, sleep_in_steps)
        recorder.store_bundle(encoder_queue, bundle_path)


def run_kill_trial(
    state_path: Path, key: DeviceKey, audio: Floats, after_seconds: float, output_directory: Path
) -> KillResult:
    """Kill a recorder `after_seconds` into `audio`, and play what it stored."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["edge.api", "edge.rig.sim.rig"])
    bundle_path, wav_path = output_directory / "killed.lmic", output_directory / "killed.wav"
    bundle_path.unlink(missing_ok=True)
    elapsed_seconds = context.Value("d", 0.0, lock=False)
    child = context.Process(
        target=_record_live, args=(state_path, audio, bundle_path, elapsed_seconds)
    )
    child.start()
    while elapsed_seconds.value < after_seconds and child.is_alive():
        time.sleep(_POLL_SECONDS)
    # The rig's clock stops while the recorder computes and writes. A random delay covers that too.
    time.sleep(random.uniform(0, _MAX_KILL_DELAY_SECONDS))
    child.kill()
    child.join()

    try:
        result = api.play(bundle_path, key, wav_path, partial=True, overwrite=True)
    except api.IncompleteError:
        return KillResult("incomplete", True, 0, elapsed_seconds.value)
    decoded = soundfile.read(wav_path)[0]
    expected = np.concatenate(list(catalog.load_codec(catalog.LITE).roundtrip_audio([audio])))
    is_correct = bool(np.abs(decoded - expected[: len(decoded)].clip(-1, 1)).max() <= _PCM16_STEP)
    recovered_seconds = len(decoded) / SAMPLE_RATE
    return KillResult(
        result.verdict, is_correct, recovered_seconds, elapsed_seconds.value - recovered_seconds
    )


@click.command(help=__doc__)
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
@click.option("--kills", "kill_count", default=200, show_default=True, help="The number of trials.")
def main(corpus: Path, kill_count: int) -> None:
    audio = concatenate_corpus(corpus, _AUDIO_SECONDS)
    kill_times = np.random.default_rng(0).uniform(*_KILL_RANGE_SECONDS, kill_count)
    with calibrate_temporary_device(seed=1) as device, tempfile.TemporaryDirectory() as scratch:
        results = [
            run_kill_trial(device.directory, device.key, audio, kill_time, Path(scratch))
            for kill_time in kill_times
        ]
    lost_seconds = [result.lost_seconds for result in results]
    print_table(
        [
            {
                "kills": kill_count,
                "reported incomplete": sum(result.verdict == "incomplete" for result in results),
                "correct prefix": sum(result.correct for result in results),
                "median loss, s": f"{np.median(lost_seconds):.2f}",
                "worst loss, s": f"{max(lost_seconds):.2f}",
            }
        ]
    )


if __name__ == "__main__":
    main()
