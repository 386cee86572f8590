"""Checks of the microphone and the loudspeaker."""

from dataclasses import dataclass
from typing import SupportsFloat

import numpy as np

from edge.audio.devices import Gap, Loudspeaker, Microphone
from edge.audio.dsp import SILENT_PEAK
from edge.doctor.results import CheckWarning
from edge.errors import HardwareError
from models_onnx.arrays import Floats

_SAMPLE_RATE = 16000
_MIN_PEAK_DBFS, _CLIPPING_DBFS = -65.0, -0.2
# Noise this far below another channel does not degrade the mix.
_NOISE_MARGIN_DB = 30
# A channel with this much more noise than another is a floating input, not a microphone.
_FLOATING_INPUT_MARGIN_DB = 15


@dataclass(frozen=True)
class ChannelLevels:
    """The levels of one channel in dBFS, without its DC offset."""

    number: int
    peak_dbfs: float
    rms_dbfs: float
    is_silent: bool
    is_clipping: bool
    is_noise_only: bool

    @classmethod
    def from_samples(cls, number: int, samples: Floats, sample_rate: int) -> "ChannelLevels":
        # A card may deliver zeros while it starts, before its DC offset appears.
        samples = np.trim_zeros(samples, "f") if samples[: len(samples) // 2].any() else samples
        signal = samples - np.median(samples)
        peak = float(np.abs(signal).max())
        is_silent = peak <= SILENT_PEAK
        is_clipping = not is_silent and _to_decibels(np.abs(samples).max()) > _CLIPPING_DBFS
        is_noise_only = not is_silent and _is_hiss_or_hum(signal, sample_rate)
        return cls(
            number,
            _to_decibels(peak),
            _to_decibels(signal.std()),
            is_silent,
            is_clipping,
            is_noise_only,
        )

    def __str__(self) -> str:
        return "silent" if self.is_silent else f"peak {self.peak_dbfs:.0f} dBFS"


def _to_decibels(amplitude: SupportsFloat) -> float:
    return float(20 * np.log10(max(float(amplitude), 1e-10)))


def _is_hiss_or_hum(signal: Floats, sample_rate: int) -> bool:
    """Return whether the signal is stationary, and is spectrally flat or peaks at mains hum."""
    window_size = sample_rate // 20
    windows = signal[: len(signal) // window_size * window_size].reshape(-1, window_size)
    low, high = np.percentile(windows.std(axis=1), [10, 90])
    spectrum = (np.abs(np.fft.rfft(windows * np.hanning(window_size))) ** 2).mean(axis=0) + 1e-30
    frequencies = np.fft.rfftfreq(window_size, 1 / sample_rate)
    band = spectrum[(frequencies > 200) & (frequencies < 3500)]
    flatness = np.exp(np.log(band).mean()) / band.mean()
    return bool(high < 2 * low and (flatness > 0.1 or frequencies[spectrum.argmax()] < 130))


def check_microphone(device_name: str, channel: int = 0) -> str:
    """Capture one second, and check the levels. `channel` counts from 1, and 0 mixes all."""
    channels, dropped_seconds = _measure_channels(device_name, channel)
    detail = str(channels[0])
    if len(channels) > 1:
        detail = ", ".join(f"channel {levels.number} {levels}" for levels in channels)
    selected = [
        levels for levels in channels if channel in (0, levels.number) and not levels.is_silent
    ]
    best = _select_best_channel(channels)
    channel_hint = best and f"set channel = {best.number} under [audio] in lmic.toml"
    if not selected:
        raise HardwareError(
            f"{detail}: the chosen channel is pure silence" if best else "it delivers pure silence",
            hint=channel_hint
            or "unmute it in alsamixer (F4), or set microphone under [audio] in lmic.toml",
        )
    if (
        best
        and channel_hint
        and (noisy := [levels for levels in selected if _is_degrading_mix(levels, best)])
    ):
        raise CheckWarning(
            f"{detail}: channel {noisy[0].number} holds only noise", hint=channel_hint
        )
    if any(levels.is_clipping for levels in selected):
        raise CheckWarning(f"{detail}: it clips", hint="lower its gain in alsamixer (F4)")
    if max(levels.peak_dbfs for levels in selected) < _MIN_PEAK_DBFS:
        raise CheckWarning(
            f"{detail}: very quiet",
            hint="speak during the check, or raise its gain in alsamixer (F4)",
        )
    if dropped_seconds:
        raise CheckWarning(
            f"{dropped_seconds:.2f} s of sound was dropped",
            hint="stop other programs, and plug it in without a hub",
        )
    return detail


def _measure_channels(name: str, channel: int) -> tuple[list[ChannelLevels], float]:
    """Return the levels of every channel, and the duration of dropped audio in seconds."""
    buffers: list[tuple[Floats, int]] = []
    sample_count = dropped_count = 0
    with Microphone(
        name, _SAMPLE_RATE, channel=channel, on_buffer=lambda *b: buffers.append(b)
    ) as device:
        while sample_count - dropped_count < _SAMPLE_RATE:
            if (block := device.read(1)) is not None:
                sample_count += len(block)
                dropped_count += len(block) * isinstance(block, Gap)
    rows, sample_rate = np.concatenate([channels for channels, _ in buffers], axis=1), buffers[0][1]
    return [
        ChannelLevels.from_samples(number, row, sample_rate) for number, row in enumerate(rows, 1)
    ], dropped_count / _SAMPLE_RATE


def _select_best_channel(channels: list[ChannelLevels]) -> ChannelLevels | None:
    """Return the loudest channel with a signal or, in a quiet room, the least noisy one."""
    active = sorted(
        (levels for levels in channels if not levels.is_silent), key=lambda levels: levels.rms_dbfs
    )
    return next(
        (levels for levels in reversed(active) if not levels.is_noise_only),
        active[0] if active else None,
    )


def _is_degrading_mix(channel: ChannelLevels, best: ChannelLevels) -> bool:
    if best.is_noise_only:
        # Quiet ambient noise on one channel, beside an unused input, is not a fault.
        return channel.is_noise_only and channel.rms_dbfs > max(
            best.rms_dbfs + _FLOATING_INPUT_MARGIN_DB, -40
        )
    return channel.is_noise_only and channel.rms_dbfs > best.rms_dbfs - _NOISE_MARGIN_DB


def check_loudspeaker(device_name: str) -> str:
    times = np.arange(_SAMPLE_RATE // 4) / _SAMPLE_RATE
    with Loudspeaker(device_name, _SAMPLE_RATE) as write:
        write(0.1 * np.hanning(len(times)) * np.sin(2 * np.pi * 660 * times))
    return "you should have heard a beep"
