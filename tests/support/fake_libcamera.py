"""A camera behind libcamera's Python API, for the real picamera2 to drive.

Only the bindings and the DMA heap are replaced, so the signatures, queueing, flushing and
time-outs that the driver meets are picamera2's own.
"""

import os
import threading
import time
from collections import deque
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np


@dataclass(frozen=True)
class Sensor:
    """`modes` gives the highest frame rate of each (bits, width, height)."""

    model: str
    modes: dict
    least_gain: float = 1.0
    # On a 16-bit scale.
    black: int = 4096
    max_frame_seconds: float = 10.0


# As `rpicam-hello --list-cameras` prints them.
IMX477 = Sensor(
    "imx477",
    {
        (10, 1332, 990): 120.05,
        (12, 2028, 1080): 50.03,
        (12, 2028, 1520): 40.01,
        (12, 4056, 3040): 10,
    },
)
IMX219 = Sensor(
    "imx219",
    {
        (8, 1640, 1232): 83.7,
        (8, 3280, 2464): 21.19,
        (10, 640, 480): 206.65,
        (10, 1640, 1232): 41.85,
        (10, 1920, 1080): 47.57,
        (10, 3280, 2464): 21.19,
    },
)
IMX708 = Sensor(
    "imx708",
    {(10, 1536, 864): 120.13, (10, 2304, 1296): 56.03, (10, 4608, 2592): 14.35},
    least_gain=1024 / (1024 - 112),
)
IMX296 = Sensor("imx296", {(10, 1456, 1088): 60.38}, black=3840)
# 65,535 rows of the binned mode, whose line length is fixed.
IMX355 = Sensor("imx355", {(10, 1640, 1232): 77.3, (10, 3280, 2464): 21}, max_frame_seconds=0.677)
# What picamera2 imports for previews, encoders and file formats, none of which the driver uses.
_STUB_MODULE_NAMES = (
    "Imath OpenEXR av jsonschema kms libarchive libarchive.read pidng pidng.camdefs pidng.core "
    "piexif prctl pykms simplejpeg videodev2"
)


def create_stub_modules():
    return {name: MagicMock() for name in _STUB_MODULE_NAMES.split()}


@dataclass
class Board:
    """The state of the fake hardware, which tests may change."""

    # The light, from 0 to 1, in red, green and blue, given when the exposure began.
    scene: object = lambda start: (0.5, 0.25, 0.125)
    is_pi5: bool = False
    bayer_order: str = "BGGR"
    connected: bool = True
    sensor: Sensor = IMX477
    always_compresses: bool = False
    stalled: bool = False
    # How many frames after each start still have automatic exposure and gain.
    unlocked_frames: float = 0
    # While this is clear, stopping the camera hangs.
    may_stop: threading.Event = None
    configurations: int = 0


board = Board()


class _Enum:
    def __getattr__(self, name):
        return name


class _Value:
    """Transform and ColorSpace: hashable, and copied by their constructors."""

    hflip = vflip = transpose = primaries = transferFunction = ycbcrEncoding = range = 0

    def __init__(self, other=None, **fields):
        vars(self).update(vars(other) if other else fields)

    def __hash__(self):
        return 0

    def __str__(self):
        return str(vars(self))


class Transform(_Value):
    pass


class ColorSpace(_Value):
    YcbcrEncoding = Range = _Enum()
    Sycc = Smpte170m = Rec709 = Raw = classmethod(lambda cls: cls())


@dataclass
class Size:
    width: int
    height: int

    def to_tuple(self):
        return self.width, self.height


class Rectangle:
    pass


@dataclass(frozen=True)
class _Id:
    name: str
    type: str = "Number"


class _Controls:
    draft = MagicMock()

    def __getattr__(self, name):
        return _Id(name)


controls = _Controls()
ControlType = Orientation = StreamRole = _Enum()
PixelFormat, SensorConfiguration = str, SimpleNamespace
FrameMetadata = SimpleNamespace(Status=_Enum())
_libcamera = SimpleNamespace(ColorSpace=ColorSpace, Transform=Transform)


class _Stream:
    def __init__(self):
        self.stream = self
        sizes = {}
        for bits, *size in board.sensor.modes:
            sizes.setdefault(f"SRGGB{bits}{'_CSI2P' * (bits > 8)}", []).append(Size(*size))
        self.formats = SimpleNamespace(pixel_formats=list(sizes), sizes=sizes.get)


class CameraConfiguration(list):
    Status = _Enum()
    at = list.__getitem__

    def validate(self):
        main, raw = self
        raw.size, bits = self.sensor_config.output_size, self.sensor_config.bit_depth
        packed = raw.pixel_format.endswith("_CSI2P")
        order, width = board.bayer_order, raw.size.width
        if board.is_pi5 and (packed or board.always_compresses):
            raw.pixel_format, row_bytes = f"{order}_PISP_COMP1", width
        elif packed:
            raw.pixel_format, row_bytes = f"S{order}{bits}_CSI2P", width * bits // 8
        else:
            raw.pixel_format, row_bytes = f"S{order}{16 if board.is_pi5 else bits}", width * 2
        raw.stride = row_bytes + -row_bytes % (64 if board.is_pi5 else 32)
        main.stride = main.size.width * 4
        for stream in self:
            stream.frame_size = stream.stride * stream.size.height
        return "Adjusted"


class Request:
    Status = _Enum()
    status = "Complete"

    def __init__(self, cookie):
        self.cookie, self.buffers, self.metadata = cookie, {}, {}
        self.add_buffer = self.buffers.__setitem__

    def reuse(self):
        self.metadata = {}


class Camera:
    id = "/base/soc/i2c0mux/i2c@1/imx477@1a"

    def __init__(self, manager):
        names = ["ExposureTime", "AnalogueGain", "ColourGains", "FrameDurationLimits"]
        self.controls = {_Id(name): SimpleNamespace(min=0, max=0, default=0) for name in names}
        self._manager, self._queued = manager, deque()
        self.acquire = self.release = lambda: None
        self.create_request, self.queue_request = Request, self._queued.append

    @property
    def properties(self):
        return {_Id("Model"): board.sensor.model, _Id("ColorFilterArrangement"): 0}

    def generate_configuration(self, roles):
        return CameraConfiguration(_Stream() for _ in roles)

    def configure(self, configuration):
        self._raw, self._bits = configuration[1], configuration.sensor_config.bit_depth
        rate = board.sensor.modes[self._bits, *self._raw.size.to_tuple()]
        self.controls[controls.FrameDurationLimits].min = int(1e6 / rate)
        self.controls[controls.FrameDurationLimits].max = int(1e6 * board.sensor.max_frame_seconds)
        self.controls[controls.AnalogueGain].min = board.sensor.least_gain
        board.configurations += 1

    def start(self, values):
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._stream_frames, args=(values,), daemon=True)
        self._thread.start()

    def stop(self):
        self._stopping.set()
        self._thread.join()
        self._queued.clear()
        if board.may_stop:
            board.may_stop.wait()

    def _stream_frames(self, values):
        # libcamera silently clamps the frame duration, and then the exposure to fit it.
        limits = self.controls[controls.FrameDurationLimits]
        period_us = min(max(values[controls.FrameDurationLimits][0], limits.min), limits.max)
        exposure_us = min(values[controls.ExposureTime], period_us - 22 * 15.2)
        period = period_us / 1e6
        readout_at, count = time.monotonic(), 0
        while not self._stopping.wait((readout_at := readout_at + period) - time.monotonic()):
            count += 1
            if board.stalled or not self._queued:
                continue
            locked = count > board.unlocked_frames
            # Whole rows of 15.2 microseconds.
            exposure = int(exposure_us // 15.2 * 15.2) if locked else 1000
            request = self._queued.popleft()
            self.fill_buffer(request.buffers[self._raw], readout_at - exposure / 1e6, readout_at)
            gain = max(values[controls.AnalogueGain], board.sensor.least_gain)
            request.metadata = {
                controls.SensorTimestamp: int(readout_at * 1e9),
                controls.ExposureTime: exposure,
                controls.AnalogueGain: gain if locked else 8.0,
                controls.SensorBlackLevels: (board.sensor.black,) * 4,
            }
            self._manager.ready.append(request)
            os.eventfd_write(self._manager.event_fd, 1)

    def fill_buffer(self, buffer, start, end):
        size, light, spare_bits = self._raw.size, board.scene(start), 16 - self._bits
        black, full = board.sensor.black >> spare_bits, 0xFFFF >> spare_bits
        two_rows = np.full((2, self._raw.stride // 2), 0xFFFF, "<u2")
        for site, color in enumerate(board.bayer_order):
            level = min(full, round(black + (full - black) * light["RGB".index(color)]))
            two_rows[site // 2, site % 2 : size.width : 2] = level << spare_bits * board.is_pi5
        buffer.memory.view("<u2").reshape(size.height // 2, 2, -1)[:] = two_rows


class CameraManager:
    def __init__(self):
        self.event_fd, self.ready = os.eventfd(0, os.EFD_NONBLOCK), deque()
        self._camera = Camera(self)

    @classmethod
    def singleton(cls):
        return _manager

    @property
    def cameras(self):
        return [self._camera] if board.connected else []

    def get_ready_requests(self):
        os.eventfd_write(self.event_fd, 1)
        os.eventfd_read(self.event_fd)
        return [self.ready.popleft() for _ in range(len(self.ready))]


_manager = CameraManager()


class Buffer:
    metadata = SimpleNamespace(status="Success")

    def __init__(self, size):
        self.memory = np.zeros(size, np.uint8)

    def __enter__(self):
        return self.memory

    def __exit__(self, *exception):
        pass


class Allocator:
    needs_sync = False

    def allocate(self, configuration, use_case):
        self._buffers = {
            stream: [Buffer(stream.frame_size) for _ in range(stream.buffer_count)]
            for stream in configuration
        }

    def buffers(self, stream):
        return self._buffers[stream]

    def sync(self, allocator, buffer, write):
        return buffer

    def acquire(self, buffers):
        pass

    release = acquire
