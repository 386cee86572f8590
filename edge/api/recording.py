"""The public functions that use a rig."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from edge.api.arguments import StrPath, check_argument_types
from edge.config import load_config
from edge.device.state import StateDirectory
from edge.errors import InputError
from edge.keys.passphrase import validate_new_passphrase
from edge.link.intelligibility import get_intelligibility_warning
from edge.record.block_writer import Recorded
from edge.record.pipeline import iter_numbered_paths, open_recorder, record_source
from edge.record.recorder import Recorder
from edge.record.signals import StopRequest
from edge.record.sources import AudioSource, open_array_source, open_file_source
from edge.rig.factory import FIELD_RIG_NAME
from edge.storage.files import require_new_path
from edge.storage.paths import KeyOutputPath, get_default_state_directory

# Opens the audio, given the recorder, the configured channel and the stop request.
type _SourceOpener = Callable[[Recorder, int, StopRequest], AbstractContextManager[AudioSource]]


@check_argument_types
def calibrate(
    out: StrPath,
    passphrase: str,
    *,
    home: StrPath | None = None,
    rig: str = "pi",
    seed: int = 0,
    field: bool = False,
    mask: np.ndarray[Any, Any] | None = None,
) -> dict[str, Any]:
    """Calibrate a rig and enroll it in `home`, as `calibrate-psf` does.

    `out` is the path of the new key, or a directory in which it is named after its fingerprint.
    `mask` is a pattern for a simulated rig to use in place of a random one.
    """
    from edge.device.enrollment import calibrate_device

    if not 0 <= seed <= 2**32:
        raise InputError(f"there is no unit {seed}", hint="pass a seed from 0 to 2**32")
    if (seed and rig == "pi") or (field and rig != "sim"):
        raise InputError("`seed` and `field` choose a simulated unit", hint='pass rig="sim"')
    if mask is not None and rig == "pi":
        raise InputError("`mask` applies only to a simulated rig", hint='pass rig="sim"')
    validate_new_passphrase(passphrase)
    key_output, rig_name = KeyOutputPath(out), FIELD_RIG_NAME if field else rig
    metadata = calibrate_device(
        _resolve_state_directory(home),
        key_output.path,
        passphrase,
        rig_name,
        int(seed),
        mask_pattern=mask,
    )
    return metadata | {"out": str(key_output.rename_to_fingerprint(metadata["key"]))}


@check_argument_types
def record_file(
    audio: StrPath,
    bundle: StrPath,
    *,
    home: StrPath | None = None,
    codec: str | None = None,
    mode: str = "exact",
    group: int = 1,
    channel: int | None = None,
    kbps: float | None = None,
    track: int | None = None,
) -> Recorded:
    """Record an audio file through the rig that is enrolled in `home`.

    `track` selects one audio track, counted from 1. By default all tracks are mixed, and each
    one that cannot be decoded is named in a `UserWarning`.
    """

    def open_source(
        recorder: Recorder, default_channel: int, stop: StopRequest
    ) -> AbstractContextManager[AudioSource]:
        return open_file_source(
            Path(audio),
            recorder.codec.info.sample_rate,
            stop,
            channel=channel,
            default_channel=default_channel,
            track=track,
            max_seconds=recorder.max_bundle_seconds,
        )

    return _run_recording(
        open_source, Path(bundle), _resolve_state_directory(home), codec, mode, group, kbps
    )


@check_argument_types
def record_array(
    samples: np.ndarray[Any, Any],
    sample_rate: int,
    bundle: StrPath,
    *,
    home: StrPath | None = None,
    codec: str | None = None,
    mode: str = "exact",
    group: int = 1,
    channel: int | None = None,
    kbps: float | None = None,
) -> Recorded:
    """Record `samples`, shaped (frames,) or (frames, channels), as `record_file` would."""

    def open_source(
        recorder: Recorder, default_channel: int, _: StopRequest
    ) -> AbstractContextManager[AudioSource]:
        source = open_array_source(
            samples,
            int(sample_rate),
            recorder.codec.info.sample_rate,
            channel=channel,
            default_channel=default_channel,
            max_seconds=recorder.max_bundle_seconds,
        )
        return nullcontext(source)

    return _run_recording(
        open_source, Path(bundle), _resolve_state_directory(home), codec, mode, group, kbps
    )


def _resolve_state_directory(home: StrPath | None) -> StateDirectory:
    return StateDirectory(get_default_state_directory() if home is None else Path(home))


def _run_recording(
    open_source: _SourceOpener,
    path: Path,
    state_directory: StateDirectory,
    codec: str | None,
    mode: str,
    group: int,
    kbps: float | None,
) -> Recorded:
    require_new_path(path)
    config, stop = load_config(state_directory.path), StopRequest()
    with open_recorder(state_directory, config, codec, mode, group, kbps) as recorder:
        recorder.require_free_space(path.parent)
        if link_warning := get_intelligibility_warning(recorder.mode, recorder.codec):
            _warn_caller(link_warning)
        with open_source(recorder, config.audio.channel, stop) as source:
            outcome = record_source(recorder, source, iter_numbered_paths(path), stop)
    for message in outcome.warnings:
        _warn_caller(message)
    if outcome.error:
        raise outcome.error
    return outcome.total


def _warn_caller(message: str) -> None:
    warnings.warn(message, skip_file_prefixes=(str(Path(__file__).parent),))
