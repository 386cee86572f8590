"""A raw Bayer camera through picamera2, as a free-running raw stream."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

from edge.config import CameraConfig
from edge.errors import HardwareError
from edge.rig.drivers import STOP_SERVICE_HINT, import_library, translate_driver_errors
from edge.rig.pi.binning import RawLayout, bin_raw_frame
from edge.rig.protocols import MIN_BLANKING_SECONDS, Frame

DEFAULT_TIMEOUT_SECONDS = 2.0
# Frame periods added to the timeout. libcamera withholds the first few frames of a stream.
_STARTUP_TIMEOUT_FRAMES = 12
_STREAMING_TIMEOUT_FRAMES = 3
_CABLE_HINT = "power off, reseat the camera's ribbon cable at both ends, and start again"


class PiCamera:
    """A `Camera` on a Picamera2 `device`. `mode` is "WIDTHxHEIGHT", or empty for half size."""

    def __init__(self, picamera2: Any, device: Any, mode: str, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._picamera2, self._device = picamera2, device
        self._exposure_seconds = self._frame_seconds = 0.0
        self._timeout_frames = 0
        # picamera2 picks the nearest mode. Half size is the whole sensor, binned, where it can bin.
        half_size = tuple(pixels // 2 for pixels in device.sensor_resolution)
        size = tuple(map(int, mode.split("x"))) if mode else half_size
        # Configure only once: repeated buffer allocation exhausts the Pi 4's video memory.
        device.configure(
            device.create_video_configuration(
                main={"size": (320, 240)},
                # A Pi 5 applies lossy compression to packed formats, which are the default.
                raw={"format": "SBGGR12", "size": size},
                sensor={"output_size": size, "bit_depth": 12},
                buffer_count=4,
                queue=True,
                display=None,
                encode=None,
            )
        )
        configuration, model = device.camera_configuration(), device.camera_properties["Model"]
        if not configuration["raw"]:
            raise HardwareError(
                f"the camera ({model}) delivers no raw frames",
                hint="use one on a ribbon cable; with two cameras, set number under [camera]",
            )
        width, height = configuration["raw"]["size"]
        if mode and (width, height) != size:
            raise HardwareError(
                f"the camera ({model}) has no {mode} mode",
                hint="delete mode under [camera] in lmic.toml; with two cameras, set number there",
            )
        bits = configuration["sensor"]["bit_depth"]
        self._layout = RawLayout.from_format(configuration["raw"]["format"], bits, (width, height))
        self.shape = self._layout.binned_shape
        self.description = f"{model}, {bits}-bit {width}x{height}"
        min_frame_us, max_frame_us, _ = device.camera_controls["FrameDurationLimits"]
        # The mode's shortest frame is its readout and a few blank rows.
        self.readout_seconds: float = min_frame_us / 1e6
        self._max_frame_seconds: float = max_frame_us / 1e6
        # The minimum gain of an IMX708 is 1.12.
        self._gain: float = max(1.0, device.camera_controls["AnalogueGain"][0])

    def start(self, exposure_seconds: float, frame_seconds: float) -> float:
        frame_seconds = self._select_frame_seconds(exposure_seconds, frame_seconds)
        # Controls set on a running stream take effect several frames late.
        _stop_with_timeout(self._device, self._device.stop, self._timeout_seconds)
        with translate_driver_errors("cannot start the camera", _CABLE_HINT):
            self._device.set_controls(
                {
                    "ExposureTime": max(1, round(exposure_seconds * 1e6)),
                    "FrameDurationLimits": (round(frame_seconds * 1e6),) * 2,
                    "AnalogueGain": self._gain,
                    "ColourGains": (1.0, 1.0),
                }
            )
            self._device.start()
        self._exposure_seconds, self._frame_seconds = exposure_seconds, frame_seconds
        self._timeout_frames = _STARTUP_TIMEOUT_FRAMES
        return frame_seconds

    def _select_frame_seconds(self, exposure_seconds: float, requested_seconds: float) -> float:
        """Return a frame period within the mode's limits, to which libcamera clamps silently.

        A request above the maximum is divided into equal frames, if the exposure fits in one.
        """
        min_seconds = max(exposure_seconds + MIN_BLANKING_SECONDS, self.readout_seconds)
        if min_seconds > self._max_frame_seconds:
            raise HardwareError(
                f"the camera ({self.description}) cannot expose for {exposure_seconds:.3f} s: "
                f"its frames last at most {self._max_frame_seconds:.3f} s",
                hint="give it more light, then run `lmic-edge calibrate-psf`",
            )
        frame_count = math.ceil(requested_seconds / self._max_frame_seconds)
        return max(requested_seconds / frame_count, min_seconds)

    def next_frame(self, exposed_after: float) -> Frame:
        timeout_seconds = self._timeout_seconds + self._timeout_frames * self._frame_seconds
        deadline = max(exposed_after, time.monotonic()) + timeout_seconds
        message = f"the camera delivered no frame within {timeout_seconds:.1f} s"
        hint = _CABLE_HINT
        while request := self._capture_request(exposed_after, deadline):
            try:
                metadata = request.get_metadata()
                exposure, gain = metadata["ExposureTime"] / 1e6, metadata["AnalogueGain"]
                # The sensor rounds the exposure to whole rows.
                is_exposure_locked = math.isclose(
                    exposure, self._exposure_seconds, rel_tol=0.01, abs_tol=1e-4
                )
                if is_exposure_locked and math.isclose(gain, self._gain, rel_tol=0.02):
                    with self._picamera2.MappedArray(request, "raw", write=False) as raw:
                        binned = bin_raw_frame(
                            raw.array, self._layout, metadata["SensorBlackLevels"]
                        )
                    self._timeout_frames = _STREAMING_TIMEOUT_FRAMES
                    return Frame(*binned, metadata["SensorTimestamp"] / 1e9, exposure)
            finally:
                request.release()
            message = (
                f"the camera exposes for {exposure:.4f} s at gain {gain:.2f}, "
                f"not {self._exposure_seconds:.4f} s at gain {self._gain:.2f}"
            )
            hint = "update libcamera with `sudo apt full-upgrade`, then calibrate again"
        raise HardwareError(message, hint=hint)

    def _capture_request(self, exposed_after: float, deadline: float) -> Any:
        """Return the next request, or None at `deadline`. picamera2 has no default timeout."""
        remaining_seconds = deadline - time.monotonic()
        if remaining_seconds <= 0:
            return None
        flush_before_ns = math.ceil(max(exposed_after, 0) * 1e9)
        with translate_driver_errors("cannot read the camera", _CABLE_HINT):
            try:
                return self._device.capture_request(wait=remaining_seconds, flush=flush_before_ns)
            except TimeoutError:
                self._device.cancel_all_and_flush()
                return None


def _stop_with_timeout(device: Any, action: Callable[[], None], timeout_seconds: float) -> None:
    """Run `action`, which stops or closes `device`, for at most twice `timeout_seconds`.

    With a loose cable the call may never return, so it runs in a daemon thread.
    """
    future: Future[None] = Future()

    def run_action() -> None:
        try:
            # Cancel any interrupted capture, which would block the stop request.
            device.cancel_all_and_flush()
            action()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_action, daemon=True).start()
    with translate_driver_errors("cannot stop the camera", _CABLE_HINT):
        try:
            future.result(2 * timeout_seconds)
        except TimeoutError:
            raise HardwareError(
                f"the camera did not stop within {2 * timeout_seconds:.1f} s", hint=_CABLE_HINT
            ) from None


@contextmanager
def open_camera(
    config: CameraConfig, timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS
) -> Iterator[PiCamera]:
    """Open the camera. A frame may be `timeout_seconds` plus a few frame periods late."""
    os.environ.setdefault("LIBCAMERA_LOG_LEVELS", "*:WARN")
    picamera2 = import_library("picamera2", "python3-picamera2")
    with translate_driver_errors(
        "cannot open the camera", f"join the group video; {STOP_SERVICE_HINT}"
    ):
        if len(picamera2.Picamera2.global_camera_info()) <= config.number:
            raise HardwareError(
                f"camera {config.number} is not connected",
                hint="run `sudo apt update && sudo apt full-upgrade` and reboot, which a Camera "
                "Module 2 with an IMX355 sensor needs; if `rpicam-hello --list-cameras` still "
                f"does not list it, {_CABLE_HINT}",
            )
        device = picamera2.Picamera2(config.number)
    try:
        with translate_driver_errors("cannot configure the camera", "check [camera] in lmic.toml"):
            camera = PiCamera(picamera2, device, config.mode, timeout_seconds)
        yield camera
    finally:
        # A failure to close must not hide the failure that caused it, or fail finished work.
        with suppress(HardwareError):
            _stop_with_timeout(device, device.close, timeout_seconds)
