"""The recording pipeline: build a recorder, encode an audio source, and store its bundles.

`record`, `demo` and `edge.api` call `record_source`. The service runs its two stages,
`start_encoding` and `store_bundles`, on different threads.
"""

import itertools
import math
import os
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

from edge.audio.timeline import AudioBlock
from edge.config import Config
from edge.device.state import StateDirectory
from edge.errors import IncompleteError
from edge.link.modes import get_mode_class
from edge.record.block_writer import Recorded
from edge.record.encoder import EncodedAudioQueue
from edge.record.recorder import Recorder
from edge.record.signals import StopRequest
from edge.record.sources import AudioSource, SourceKind
from edge.rig.factory import open_rig
from edge.rig.protocols import Rig
from edge.storage.files import translate_os_errors
from models_onnx.arrays import Floats
from models_onnx.codecs import catalog
from models_onnx.codecs.runtime import Codec

type ProgressCallback = Callable[[Recorded], object]


@dataclass(frozen=True)
class RecordingOutcome:
    """A finished recording. The caller reports it, and then raises `error` if there is one."""

    # The sums over all bundles, with the path and the sequence number of the first.
    total: Recorded
    bundle_paths: list[Path]
    is_silent: bool
    warnings: list[str]
    error: Exception | None


def load_codec(config: Config, name: str | None = None) -> Codec:
    return catalog.load_verified_codec(name or config.recording.codec)


def create_recorder(
    state_directory: StateDirectory,
    config: Config,
    rig: Rig,
    codec: Codec,
    mode: str = "exact",
    group: int = 1,
    kbps: float | None = None,
) -> Recorder:
    """Build a recorder for an open rig. `kbps` overrides the bit rate in `config`."""
    kbps = config.recording.kbps if kbps is None else kbps
    return Recorder(
        state_directory, rig, codec, mode, group, config.recording.min_free_mb * 10**6, kbps
    )


@contextmanager
def open_recorder(
    state_directory: StateDirectory,
    config: Config,
    codec_name: str | None = None,
    mode: str = "exact",
    group: int = 1,
    kbps: float | None = None,
) -> Iterator[Recorder]:
    """Open the rig that is enrolled in `state_directory`, and yield its recorder."""
    get_mode_class(mode, group)
    enrollment, loaded_codec = state_directory.load_enrollment(), load_codec(config, codec_name)
    with open_rig(enrollment.rig_name, enrollment.seed, config) as rig:
        yield create_recorder(state_directory, config, rig, loaded_codec, mode, group, kbps)


def create_bundle_path(directory: Path) -> Path:
    """Create `directory`, and return a new bundle path in it.

    The random suffix keeps names unique when the clock is wrong or repeats a time.
    """
    with translate_os_errors("create", directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory / f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}-{secrets.token_hex(6)}.lmic"


def iter_numbered_paths(path: Path) -> Iterator[Path]:
    """Yield NAME.lmic, then those of NAME-2.lmic, NAME-3.lmic and so on that do not exist."""
    yield path
    numbered_paths = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    yield from itertools.filterfalse(os.path.lexists, numbered_paths)


def take_first_samples[Samples: (Floats, Floats | AudioBlock)](
    audio: Iterable[Samples], sample_count: int
) -> Iterator[Samples]:
    """Yield the blocks of `audio`, cut off after `sample_count` samples."""
    for block in audio:
        yield (
            replace(block, samples=block.samples[:sample_count])
            if isinstance(block, AudioBlock)
            else block[:sample_count]
        )
        sample_count -= len(block)
        if sample_count <= 0:
            return


def start_encoding(
    recorder: Recorder, source: AudioSource, stop: StopRequest | None = None
) -> EncodedAudioQueue:
    """Start the encoder thread for `source`. Only the microphone cannot wait for the optics."""
    return recorder.start_encoding(
        source.blocks,
        is_live=source.kind is SourceKind.MICROPHONE,
        stop_request=stop,
        source=source.kind.signed_name,
    )


def store_bundles(
    recorder: Recorder,
    encoder_queue: EncodedAudioQueue,
    paths: Iterable[Path],
    on_progress: ProgressCallback,
) -> Iterator[Recorded]:
    """Store `encoder_queue`, and yield each bundle once it is closed.

    A new bundle begins, at the next of `paths`, whenever one reaches the duration limit.
    """
    for path in paths:
        yield recorder.store_bundle(encoder_queue, path, on_progress)
        if not encoder_queue.begin_next_bundle():
            return


def record_source(
    recorder: Recorder,
    source: AudioSource,
    paths: Iterable[Path],
    stop: StopRequest,
    seconds: float | None = None,
    on_progress: ProgressCallback = lambda _: None,
) -> RecordingOutcome:
    """Record `source`, or its first `seconds`, into bundles at `paths`.

    A live source continues in further bundles at the duration limit. A file or an array can be
    read again, so it gets one bundle, which is removed if reading or encoding fails.
    """
    is_live = source.kind.is_live
    if seconds is not None:
        sample_count = round(seconds * recorder.codec.info.sample_rate)
        source = replace(source, blocks=take_first_samples(source.blocks, sample_count))
    stop.aborts_at_once, stop.is_recording = not is_live, True
    encoder_queue = start_encoding(recorder, source, stop)
    bundles: list[Recorded] = []

    def report_progress(current_bundle: Recorded) -> None:
        if encoder_queue.error and not is_live:
            encoder_queue.abort_encoding()
        on_progress(_sum_bundles([*bundles, current_bundle]))

    try:
        paths = paths if is_live else itertools.islice(paths, 1)
        for bundle in store_bundles(recorder, encoder_queue, paths, report_progress):
            bundles.append(bundle)
        has_more_audio = not encoder_queue.has_ended
        was_stopped = stop.is_requested
    finally:
        stop.end_input()
        encoder_queue.discard_remaining()

    total = _sum_bundles(bundles)
    if encoder_queue.error and not is_live:
        recorder.discard_bundle(total)
        raise encoder_queue.error
    error = encoder_queue.error
    if not error and has_more_audio:
        error = IncompleteError(
            f"the audio is longer than a bundle's limit: {total.path} holds only the first "
            f"{total.audio_seconds:.1f} s",
            hint="split the audio, and record the rest separately",
        )
    elif not error and encoder_queue.is_truncated:
        error = total.make_truncation_error()
    # A stopped pipe ends in the middle of its file, which is not damage.
    elif not error and source.reader and not (is_live and was_stopped):
        error = source.reader.get_gap_error(before_seconds=seconds or math.inf)
        if error:
            error.hint = f"{total.path} holds all the rest; copy or export the file again"

    bundle_paths = [bundle.path for bundle in bundles]
    warnings = list(source.reader.warnings) if source.reader else []
    warnings += [
        f"a bundle reached its limit of {recorder.max_bundle_seconds:g} s; the recording "
        f"continues in {path}"
        for path in bundle_paths[1:]
    ]
    return RecordingOutcome(total, bundle_paths, encoder_queue.is_silent, warnings, error)


def _sum_bundles(bundles: list[Recorded]) -> Recorded:
    return replace(
        bundles[0],
        audio_seconds=sum(bundle.audio_seconds for bundle in bundles),
        optical_seconds=sum(bundle.optical_seconds for bundle in bundles),
        exposures=sum(bundle.exposures for bundle in bundles),
        rescued_seconds=sum(bundle.rescued_seconds for bundle in bundles),
        faults=list(dict.fromkeys(fault for bundle in bundles for fault in bundle.faults)),
    )
