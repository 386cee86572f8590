"""The `service` fixture: the service on a thread, with a microphone whose samples are known."""

import logging
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from edge.audio.timeline import AudioBlock
from edge.config import Config, ControlsConfig, RecordingConfig
from edge.errors import HardwareError
from edge.rig.protocols import ButtonEvent, Controls
from edge.service.daemon import RecorderService
from edge.service.limits import ServiceLimits
from tests.support.device import apply_codec_round_trip, load_speech
from tests.support.playback import decode_bundle, wait_until

SAMPLE_RATE = 16000


class SkippingClock:
    """A monotonic clock that a test can move forward without waiting."""

    def __init__(self):
        self.skipped_seconds = 0.0

    def now(self):
        return time.monotonic() + self.skipped_seconds

    def sleep_until(self, moment):
        while self.now() < moment:
            time.sleep(0.005)


class ServiceHarness:
    """A fake microphone, button and LED. Clearing `camera_gate` blocks the camera."""

    def __init__(self, device, state_path, systemd):
        self.device, self.state_path, self.systemd = device, state_path, systemd
        self.output_directory = state_path / "recordings"
        self.led_history, self.is_microphone_connected, self.is_camera_working = [], True, True
        self.camera_gate, self.stop_event = threading.Event(), threading.Event()
        self.camera_gate.set()
        self.is_camera_blocked = False
        self.recorder, self.optics = device.create_recorder(wrap_rig=self._inject_camera_faults)
        self.microphone_samples, self._button_events = load_speech(300), queue.SimpleQueue()
        self.clock, self._iteration_count = SkippingClock(), 0
        self._start_time, self._next_sample_index = self.clock.now(), 0
        # The result of each `recorder.start_encoding`, oldest first.
        self.encoder_queues = []
        start_encoder = self.recorder.start_encoding

        def start_and_track(*arguments, **options):
            self.encoder_queues.append(start_encoder(*arguments, **options))
            return self.encoder_queues[-1]

        self.recorder.start_encoding = start_and_track
        self._service_future = None

    def start_service(self, mode="hold", output_directory="", status_file=None, **limits):
        """Run the service, with `limits` in place of those fields of `ServiceLimits`."""
        limits = ServiceLimits(recheck_interval_seconds=0.15, reopen_interval_seconds=0.1, **limits)
        config = Config(
            RecordingConfig(folder=str(output_directory)), controls=ControlsConfig(mode=mode)
        )
        service = RecorderService(
            self.recorder,
            self,
            Controls(self, self),
            config,
            self.state_path,
            self.clock,
            limits,
            status_file,
        )
        self._service_future = ThreadPoolExecutor(1).submit(service.run, self.stop_event.is_set)
        wait_until(lambda: "READY=1" in self.systemd.messages)

    def stop_service(self):
        self.stop_event.set()
        self.camera_gate.set()
        future, self._service_future = self._service_future, None
        if future:
            future.result(60)

    def advance_clock(self, seconds):
        """Move the clock forward, and wait for a whole iteration of the service's loop."""
        self.clock.skipped_seconds += seconds
        target_count = self._iteration_count + 2
        wait_until(lambda: self._iteration_count >= target_count or self._service_future.done())

    def set_button(self, pressed):
        """Queue a button event, and return the index of the first sample after it."""
        sample_index = self._get_sample_index()
        self._button_events.put(
            ButtonEvent(pressed, self._start_time + (sample_index - 0.5) / SAMPLE_RATE)
        )
        return sample_index

    def hold_button(self, seconds):
        start = self.set_button(True)
        self.advance_clock(seconds)
        return start, self.set_button(False)

    def get_bundle_paths(self, log):
        """Return the paths of the stored bundles, in the order in which they were closed."""
        return [record.args[0] for record in log.records if record.msg.startswith("stored")]

    def assert_bundle_samples(self, path, start, stop=None):
        """Assert that the bundle is complete and holds samples `start` to `stop`."""
        decoded, result = decode_bundle(path, self.device.key)
        reference = self.microphone_samples[start : stop or start + len(decoded)]
        np.testing.assert_array_equal(decoded, apply_codec_round_trip(reference))
        assert result.verdict == "complete"
        return result

    def wait_for_event(self, timeout):
        event = None if self._button_events.empty() else self._button_events.get()
        if isinstance(event, Exception):
            raise event
        return event

    def inject_button_error(self):
        self._button_events.put(HardwareError("cannot use GPIO17", hint="check the pin"))

    def set_pattern(self, pattern):
        self._iteration_count += 1
        if self.led_history[-1:] != [pattern.name]:
            self.led_history.append(pattern.name)

    def reopen(self):
        self._require_microphone()
        self._next_sample_index = self._get_sample_index()

    def seek_to_time(self, moment):
        self._next_sample_index = int(np.ceil((moment - self._start_time) * SAMPLE_RATE))

    def read(self, timeout):
        self._require_microphone()
        self.clock.sleep_until(self.clock.now() + 0.02)
        # Like a sound card, it has a latency, here of 50 ms.
        start, end = self._next_sample_index, self._get_sample_index() - 800
        if end <= start:
            return None
        self._next_sample_index = end
        return AudioBlock(
            self._start_time + start / SAMPLE_RATE, SAMPLE_RATE, self.microphone_samples[start:end]
        )

    def _require_microphone(self):
        if not self.is_microphone_connected:
            raise HardwareError("no microphone is connected", hint="plug one in")

    def _get_sample_index(self):
        return int((self.clock.now() - self._start_time) * SAMPLE_RATE)

    def _inject_camera_faults(self, rig):
        next_frame = rig.camera.next_frame

        def get_next_frame(exposed_after):
            self.is_camera_blocked = not self.camera_gate.is_set()
            self.camera_gate.wait()
            if not self.is_camera_working:
                raise HardwareError("no frame", hint="check the cable")
            return next_frame(exposed_after)

        rig.camera.next_frame = get_next_frame
        return rig


@pytest.fixture
def service(device, tmp_path, systemd, caplog):
    caplog.set_level(logging.INFO, "lmic-edge")
    harness = ServiceHarness(device, tmp_path, systemd)
    yield harness
    harness.stop_service()
