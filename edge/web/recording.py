"""Records the microphone through a simulated rig, and reports what the optics show."""

import base64
import io
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from calibration.signals.exposure import CapturedFrame
from calibration.signals.patterns import Picture
from edge.audio.timeline import AudioBlock
from edge.config import load_config
from edge.device.state import StateDirectory
from edge.errors import LmicError
from edge.record.signals import StopRequest
from edge.rig.factory import FIELD_RIG_NAME
from edge.rig.preview import normalize_to_uint8
from edge.web.errors import serialize_error
from models_onnx.arrays import Bytes, Floats

if TYPE_CHECKING:
    from edge.record.validation import ValidationResult


def has_simulated_enrollment(home: Path) -> bool:
    try:
        return StateDirectory(home).read_header().rig_name in ("sim", FIELD_RIG_NAME)
    except LmicError:
        return False


class RecordingTask:
    """One recording, on a thread. `add_bundles` receives the paths and returns the first's ID."""

    def __init__(
        self, home: Path, directory: Path | None, add_bundles: Callable[[list[Path]], str | None]
    ) -> None:
        self._home, self._directory, self._add_bundles = home, directory, add_bundles
        self._stop, self._phase = StopRequest(), "starting"
        self._elapsed_seconds = self._peak_level = 0.0
        self._exposure: tuple[Picture, CapturedFrame] | None = None
        self._result: dict[str, Any] = {}
        self.thread = threading.Thread(target=self._run, daemon=True)
        self.thread.start()

    def stop_recording(self) -> None:
        self._stop.end_input()

    def get_status(self) -> dict[str, Any]:
        is_saving = self._phase != "finished" and self._stop.is_requested
        status = {
            "phase": "saving" if is_saving else self._phase,
            "elapsed_seconds": self._elapsed_seconds,
            "peak_level": self._peak_level,
        }
        if exposure := self._exposure:
            status["screen_image"] = _encode_data_url(exposure[0].levels)
            status["sensor_image"] = _encode_data_url(normalize_to_uint8(exposure[1].image))
        return status | self._result

    def _run(self) -> None:
        try:
            self._record_microphone()
        except Exception as error:
            self._result = self._result | {"error": serialize_error(error)}
        self._exposure, self._phase = None, "finished"

    def _record_microphone(self) -> None:
        from edge.record.pipeline import create_bundle_path, open_recorder, record_source
        from edge.record.sources import open_microphone_source

        config = load_config(self._home)
        directory = self._directory or config.recording.resolve_directory(self._home)
        with open_recorder(StateDirectory(self._home), config) as recorder:
            recorder.require_free_space(create_bundle_path(directory).parent)
            validate, sample_rate = recorder.validator, recorder.codec.info.sample_rate

            def observe_exposure(picture: Picture, frame: CapturedFrame) -> "ValidationResult":
                self._exposure = picture, frame
                return validate(picture, frame)

            recorder.validator = observe_exposure
            if self._stop.is_requested:
                return
            with open_microphone_source(
                config.audio.microphone, sample_rate, config.audio.channel, self._stop
            ) as source:
                self._phase = "recording"
                outcome = record_source(
                    recorder,
                    replace(source, blocks=self._meter_blocks(source.blocks, sample_rate)),
                    map(create_bundle_path, itertools.repeat(directory)),
                    self._stop,
                )
        self._result = {
            "id": self._add_bundles(outcome.bundle_paths),
            "is_silent": outcome.is_silent,
        }
        if outcome.error:
            raise outcome.error

    def _meter_blocks(
        self, blocks: Iterable[Floats | AudioBlock], sample_rate: int
    ) -> Iterator[Floats | AudioBlock]:
        for block in blocks:
            samples = block.samples if isinstance(block, AudioBlock) else block
            block_seconds = len(samples) / sample_rate
            self._elapsed_seconds += block_seconds
            # The level decays by 40 dB a second, so that a peak is visible between two polls.
            decayed_level = self._peak_level * 0.01**block_seconds
            self._peak_level = max(decayed_level, float(np.abs(samples).max(initial=0)))
            yield block


def _encode_data_url(levels: Bytes) -> str:
    """Encode an image of shape (3, rows, columns) as a PNG data URL."""
    buffer = io.BytesIO()
    Image.fromarray(levels.transpose(1, 2, 0)).save(buffer, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
