"""Track the service's memory over long use: `python -m benchmarks.soak HOME`.

HOME is a state directory with a simulated enrollment. A scripted button and microphone make one
long recording and many short ones, as fast as the bundles are stored. This needs Linux.
"""

import os
import resource
import tempfile
import threading
import time
from collections import deque
from pathlib import Path

import click
import numpy as np

from benchmarks.rigs import SAMPLE_RATE, load_audio, override_method
from edge.audio.timeline import AudioBlock
from edge.config import Config, ControlsConfig, RecordingConfig
from edge.demo.stages import SPEECH_PATH
from edge.device.state import StateDirectory
from edge.record.block_writer import Recorded
from edge.record.encoder import EncodedAudioQueue
from edge.record.pipeline import ProgressCallback, open_recorder
from edge.record.recorder import Recorder
from edge.rig.protocols import ButtonEvent, Controls, LedPattern
from edge.service.daemon import RecorderService
from models_onnx.codecs import catalog

_BLOCK_SAMPLES = 800
# How far the microphone may run ahead of the stored audio.
_MAX_LEAD_SECONDS = 10
# The next press comes while up to this many recordings are still being exposed.
_MAX_PENDING_RECORDINGS = 2
_POLL_SECONDS = 0.005
_CHECKPOINT_TOLERANCE_SECONDS = 0.1


class StorageCounter:
    """Counts the bundles and the audio that `recorder` stores."""

    def __init__(self, recorder: Recorder) -> None:
        self.bundle_count = 0
        self.stored_seconds = 0.0
        self.fallback_seconds = 0.0
        self._original_store_bundle = recorder.store_bundle
        override_method(recorder.store_bundle, self._store_bundle)

    def _store_bundle(
        self, encoder_queue: EncodedAudioQueue, path: Path, on_progress: ProgressCallback
    ) -> Recorded:
        previous_seconds = self.stored_seconds

        def report_progress(recorded: Recorded) -> None:
            self.stored_seconds = previous_seconds + recorded.audio_seconds
            on_progress(recorded)

        recorded = self._original_store_bundle(encoder_queue, path, report_progress)
        self.stored_seconds = previous_seconds + recorded.audio_seconds
        self.fallback_seconds += recorded.rescued_seconds
        self.bundle_count += 1
        return recorded


class ScriptedDevices:
    """The button, the LED and the microphone. The button is held once for each of `durations`."""

    def __init__(self, counter: StorageCounter, durations: list[float]) -> None:
        self.led_patterns: set[LedPattern] = set()
        self._counter = counter
        self._durations = deque(durations)
        self._speech = load_audio(SPEECH_PATH)
        self._sample_count = 0
        self._press_count = 0
        self._held_seconds = 0.0
        self._release_time: float | None = None

    def wait_for_event(self, timeout: float) -> ButtonEvent | None:
        now = self._sample_count / SAMPLE_RATE
        if self._release_time is not None:
            if now < self._release_time:
                return None
            self._release_time = None
            return ButtonEvent(False, now)
        pending_count = self._press_count - self._counter.bundle_count
        # The service is ready once it has set the LED.
        if not (self.led_patterns and self._durations) or pending_count > _MAX_PENDING_RECORDINGS:
            time.sleep(_POLL_SECONDS)
            return None
        self._press_count += 1
        self._release_time = now + self._durations.popleft() - 1e-6
        return ButtonEvent(True, now)

    def read(self, timeout: float) -> AudioBlock | None:
        if self._release_time is not None:
            if self._held_seconds > self._counter.stored_seconds + _MAX_LEAD_SECONDS:
                time.sleep(timeout)
                return None
            self._held_seconds += _BLOCK_SAMPLES / SAMPLE_RATE
        start = self._sample_count
        self._sample_count += _BLOCK_SAMPLES
        samples = self._speech.take(np.arange(start, self._sample_count), mode="wrap")
        return AudioBlock(start / SAMPLE_RATE, SAMPLE_RATE, samples)

    def set_pattern(self, pattern: LedPattern) -> None:
        self.led_patterns.add(pattern)

    def reopen(self) -> None:
        """Do nothing, since this microphone is never unplugged."""

    def seek_to_time(self, timestamp: float) -> None:
        """Do nothing, since every press coincides with the start of the next block."""


def format_resource_usage() -> str:
    """Return table cells with the resident megabytes, the threads and the open files."""
    page_count = int(Path("/proc/self/statm").read_text().split()[1])
    file_count = len(list(Path("/proc/self/fd").iterdir()))
    resident_mb = page_count * os.sysconf("SC_PAGE_SIZE") / 1e6
    return f"{resident_mb:.0f} | {threading.active_count()} | {file_count}"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("state_path", metavar="HOME", type=click.Path(exists=True, path_type=Path))
@click.option("--minutes", default=60.0, help="The length of the long recording.")
@click.option("--presses", "press_count", default=500, help="One-second recordings after it.")
def main(state_path: Path, minutes: float, press_count: int) -> None:
    long_seconds = minutes * 60
    # The stored seconds after which a row is printed, and its label.
    checkpoints = deque((long_seconds * n / 6, f"minute {minutes * n / 6:g}") for n in range(1, 7))
    checkpoints += [
        (long_seconds + press_count * n / 5, f"press {press_count * n // 5}") for n in range(1, 6)
    ]
    click.echo("| after | resident MB | threads | open files |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as output_directory:
        config = Config(
            RecordingConfig(folder=output_directory), controls=ControlsConfig(mode="hold")
        )
        with open_recorder(StateDirectory(state_path), config, catalog.LITE) as recorder:
            if not recorder.rig.simulated:
                raise click.UsageError(f"the rig enrolled in {state_path} is not simulated")
            counter = StorageCounter(recorder)
            devices = ScriptedDevices(counter, [long_seconds, *[1.0] * press_count])

            def should_stop() -> bool:
                reached_seconds = counter.stored_seconds + _CHECKPOINT_TOLERANCE_SECONDS
                while checkpoints and reached_seconds >= checkpoints[0][0]:
                    click.echo(f"| {checkpoints.popleft()[1]} | {format_resource_usage()} |")
                has_fault = LedPattern.FAULT in devices.led_patterns
                return counter.bundle_count > press_count or has_fault

            controls = Controls(devices, devices)
            RecorderService(recorder, devices, controls, config, state_path).run(should_stop)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    click.echo(
        f"\nPeak {peak_mb:.0f} MB. {counter.bundle_count} bundles hold "
        f"{counter.stored_seconds:.0f} s, {counter.fallback_seconds:.0f} s of it as rescue records."
    )
    if LedPattern.FAULT in devices.led_patterns:
        raise click.ClickException(f"the service had a fault after {counter.bundle_count} bundles")


if __name__ == "__main__":
    main()
