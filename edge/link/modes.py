"""The link modes, exact and analog, behind the interface that recording and playback use."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from calibration.optics.system import LinearSystem
from calibration.procedure.baseline import Baseline
from calibration.signals.patterns import Grid, Picture
from calibration.signals.settings import AcquisitionSettings, LinkSettings
from edge.bundle.records import (
    AUDIO_SLOTS_PER_BLOCK,
    MAX_FRAMES_PER_SLOT,
    MAX_GROUP,
    PARITY_SLOTS_PER_BLOCK,
)
from edge.errors import InputError
from edge.link.analog import AnalogLink
from edge.link.exact import ExactLink
from edge.link.payload import CodePacking, encode_parity_payloads, recover_erased_payloads
from edge.link.receivers import AnalogReceiver, ExactReceiver, Receiver
from edge.link.scrambler import Scrambler
from models_onnx.arrays import Floats
from models_onnx.codecs.runtime import Codec


class EncodedSlot(NamedTuple):
    picture: Picture
    # The values of a dark and of a fully lit cell in each analog frame, shaped (frames, 2).
    ranges: Floats


class CalibratedSystems(Protocol):
    """The calibrated optics, as a key holds them."""

    @property
    def system(self) -> LinearSystem: ...

    @property
    def fit_db(self) -> float: ...

    def get_analog_system(self, side: int) -> LinearSystem: ...


class LinkMode(ABC):
    """Modulates slots and builds their receiver. A slot's payload is its packed codes.

    The constructor's `codec` is a loader, which only a mode that needs the codec calls.
    """

    name: ClassVar[str]
    max_group: ClassVar[int]
    parity_slot_count: ClassVar[int]
    is_analog: ClassVar[bool]
    # Whether a forger who has only the mask's pattern cannot produce a match.
    resists_forgery: ClassVar[bool]
    # The files of a codec's directory that playback depends on.
    codec_files: ClassVar[tuple[str, ...]]

    grid: Grid
    capture: AcquisitionSettings
    frames_per_slot: int

    def __init__(
        self, settings: LinkSettings, packing: CodePacking, codec: Callable[[], Codec], group: int
    ) -> None:
        self.settings, self.packing, self.group = settings, packing, group

    @abstractmethod
    def encode_slot(
        self, scrambler: Scrambler, exposure_number: int, payload: bytes, latents: Floats | None
    ) -> EncodedSlot: ...

    @abstractmethod
    def make_receiver(self, systems: CalibratedSystems, scrambler: Scrambler) -> Receiver: ...

    @abstractmethod
    def get_baseline_residual_stats(self, baseline: Baseline) -> Floats: ...

    def encode_parity(self, payloads: Sequence[bytes]) -> list[bytes]:
        return []

    def recover_payloads(self, payloads: Sequence[bytes | None]) -> list[bytes | None]:
        """Return a block's audio payloads, from its audio and parity payloads. None is a loss."""
        return list(payloads)

    def compute_frame_rate(self, overhead_seconds: float) -> float:
        """Return the codec frames per second, with `overhead_seconds` added to each exposure."""
        cycle_seconds = self.capture.timing.get_cycle_seconds(overhead_seconds)
        return (
            self.frames_per_slot
            * AUDIO_SLOTS_PER_BLOCK
            / (AUDIO_SLOTS_PER_BLOCK + self.parity_slot_count)
            / cycle_seconds
        )


class ExactMode(LinkMode):
    """Carries error-protected codes as binary cells."""

    name, max_group, parity_slot_count = "exact", 1, PARITY_SLOTS_PER_BLOCK
    is_analog, resists_forgery, codec_files = False, True, ("decoder.onnx",)

    def __init__(
        self, settings: LinkSettings, packing: CodePacking, codec: Callable[[], Codec], group: int
    ) -> None:
        super().__init__(settings, packing, codec, group)
        self.frames_per_slot = min(
            packing.count_frames(settings.payload_bytes), MAX_FRAMES_PER_SLOT
        )
        if self.frames_per_slot < 1:
            raise InputError(
                f"the link cannot carry one frame of the codec: an exposure holds "
                f"{max(8 * settings.payload_bytes, 0)} bits, and a frame has {packing.frame_bits}",
                hint="brighten the screen, shield the camera from other light, and calibrate again",
            )
        self.grid, self.capture, self._link = settings.grid, settings.exact, ExactLink(settings)

    def encode_slot(
        self, scrambler: Scrambler, exposure_number: int, payload: bytes, latents: Floats | None
    ) -> EncodedSlot:
        return EncodedSlot(
            self._link.encode_payload(scrambler, exposure_number, payload),
            np.empty((0, 2), np.float32),
        )

    def make_receiver(self, systems: CalibratedSystems, scrambler: Scrambler) -> Receiver:
        return ExactReceiver(systems.system, self.capture, systems.fit_db, self._link, scrambler)

    def get_baseline_residual_stats(self, baseline: Baseline) -> Floats:
        return baseline.exact_residual_stats

    def encode_parity(self, payloads: Sequence[bytes]) -> list[bytes]:
        return encode_parity_payloads(payloads, self.settings.payload_bytes)

    def recover_payloads(self, payloads: Sequence[bytes | None]) -> list[bytes | None]:
        payload_bytes = self.settings.payload_bytes
        return recover_erased_payloads(
            [payload and payload[:payload_bytes] for payload in payloads], payload_bytes
        )


class AnalogMode(LinkMode):
    """Carries latent frames as gray cells, as the paper does."""

    name, max_group, parity_slot_count = "analog", MAX_GROUP, 0
    is_analog, resists_forgery = True, False
    codec_files = ("decoder.onnx", "quantizer.onnx", "latents.npz")

    def __init__(
        self, settings: LinkSettings, packing: CodePacking, codec: Callable[[], Codec], group: int
    ) -> None:
        super().__init__(settings, packing, codec, group)
        self._codec = codec()
        self._link = AnalogLink(settings, self._codec, group)
        self.grid, self.capture, self.frames_per_slot = self._link.grid, settings.analog, group**2

    def encode_slot(
        self, scrambler: Scrambler, exposure_number: int, payload: bytes, latents: Floats | None
    ) -> EncodedSlot:
        if latents is None:
            raise ValueError("`latents` must not be None in analog mode")
        return EncodedSlot(*self._link.encode_latents(scrambler, exposure_number, latents))

    def make_receiver(self, systems: CalibratedSystems, scrambler: Scrambler) -> Receiver:
        return AnalogReceiver(
            systems.get_analog_system(self.grid.rows),
            self.capture,
            self._link,
            scrambler,
            lambda latents: self.packing.pack_codes(self._codec.quantize_latents(latents)),
        )

    def get_baseline_residual_stats(self, baseline: Baseline) -> Floats:
        return baseline.analog_residual_stats[self.grid.rows]


MODES: dict[str, type[LinkMode]] = {mode.name: mode for mode in (ExactMode, AnalogMode)}


def get_mode_class(name: str, group: int = 1) -> type[LinkMode]:
    if name not in MODES or not 1 <= group <= MODES[name].max_group:
        raise InputError(
            f"there is no mode {name!r} with group {group}",
            hint=f"use mode exact, or mode analog with a group from 1 to {MAX_GROUP}",
        )
    return MODES[name]


def create_mode(
    settings: LinkSettings, codec: Codec, name: str = "exact", group: int = 1
) -> LinkMode:
    return get_mode_class(name, group)(
        settings, CodePacking.from_codec_info(codec.info), lambda: codec, group
    )
