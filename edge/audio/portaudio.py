"""Selection of a PortAudio device by name, at its native sample rate and channel count."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from edge.errors import HardwareError

type StreamDirection = Literal["input", "output"]
_DEVICE_ROLES = {"input": "microphone", "output": "loudspeaker"}
_MAX_HARDWARE_CHANNELS = 16
_opened_streams: weakref.WeakSet[Any] = weakref.WeakSet()


def _import_sounddevice() -> Any:
    try:
        import sounddevice
    except OSError as error:
        raise HardwareError(
            f"cannot use audio devices: {error}",
            hint="`sudo apt install libportaudio2`, or use files: `play -o`, `record --input`",
        ) from error
    return sounddevice


@contextmanager
def translate_portaudio_errors(direction: StreamDirection) -> Iterator[None]:
    """Convert PortAudio errors to `HardwareError`."""
    try:
        yield
    except _import_sounddevice().PortAudioError as error:
        raise HardwareError(
            f"cannot use the {_DEVICE_ROLES[direction]}: {error}",
            hint="check that it is plugged in, and that no other program holds it; "
            "`sudo systemctl stop lmic-edge` stops the service",
        ) from error


def open_stream(direction: StreamDirection, name: str, channel: int = 0, **options: Any) -> Any:
    """Return a raw float32 stream, not yet started, that includes `channel` (counted from 1).

    An empty `name` selects the default device. `options` go to the sounddevice stream. Its NumPy
    streams are avoided, because they assign to `ndarray.shape`, which NumPy 2.5 deprecates.
    """
    sounddevice = _import_sounddevice()
    with translate_portaudio_errors(direction):
        # PortAudio enumerates devices only at initialization, which closes every stream.
        if all(stream.closed for stream in _opened_streams):
            sounddevice._terminate()
            sounddevice._initialize()
        device = _find_device(sounddevice, direction, name)
        channel_count = device[f"max_{direction}_channels"]
        if channel > channel_count:
            raise HardwareError(
                f"the {_DEVICE_ROLES[direction]} has no channel {channel}: it has {channel_count}",
                hint="check --channel, and channel under [audio] in lmic.toml",
            )
        is_input = direction == "input"
        stream = (sounddevice.RawInputStream if is_input else sounddevice.RawOutputStream)(
            device=device["index"],
            samplerate=device["default_samplerate"],
            # Sound servers and ALSA's plug-ins report dozens of channels that do not exist.
            channels=channel_count if channel_count <= _MAX_HARDWARE_CHANNELS else max(2, channel),
            dtype="float32",
            **options,
        )
    _opened_streams.add(stream)
    return stream


def _find_device(sounddevice: Any, direction: StreamDirection, name: str) -> Any:
    """Return the one device that matches `name`.

    Device indices are not used: they differ between a login and a service, and between boots.
    """
    role = _DEVICE_ROLES[direction]
    devices = [d for d in sounddevice.query_devices() if d[f"max_{direction}_channels"]]
    if not devices:
        raise HardwareError(f"no {role} is connected", hint="plug one in, and join the group audio")
    if query := name.strip().casefold():
        matches = [d for d in devices if query == d["name"].casefold()]
        matches = matches or [d for d in devices if query in d["name"].casefold()]
    else:
        matches = [d for d in devices if d["index"] == sounddevice.default.device[direction]]
        matches = matches or [d for d in devices if "(hw:" in d["name"]]
    if len(matches) != 1:
        problem = f"{len(matches) or 'no'} {role}s match {name!r}"
        names = ", ".join(f'"{d["name"]}"' for d in matches or devices)
        raise HardwareError(
            problem if query else f"the system has no default {role}",
            hint=f"set {role} under [audio] in lmic.toml to part of one of these: {names}",
        )
    return matches[0]
