"""Transcribes a bundle in constant memory, with checkpoints in its sidecar."""

import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from edge.audio.dsp import resample_blocks
from edge.errors import LmicError
from edge.library.contents import Transcript
from edge.library.recognizer import SAMPLE_RATE, Recognizer
from edge.library.sidecar import Sidecar
from edge.library.windows import split_windows
from edge.playback.blocks import read_duration_seconds
from edge.playback.decrypted_bundle import DecryptedBundle
from edge.playback.player import AudioStream

_CHECKPOINT_INTERVAL_SECONDS = 2.0
# A remainder this short holds no word. It also covers the rounding of stored times.
_MIN_REMAINDER_SECONDS = 0.1


class Progress(NamedTuple):
    """`playback_error` is set on the last item if this run met lost or damaged audio."""

    completed_seconds: float
    total_seconds: float
    transcript: Transcript
    playback_error: LmicError | None = None


def iter_transcription(
    bundle: DecryptedBundle,
    sidecar: Sidecar | None,
    recognizer: Recognizer,
    language: str | None = None,
    restart: bool = False,
) -> Generator[Progress]:
    """Yield the progress at the start and after each segment. The last transcript is complete.

    Closing the generator cancels the work, and the next call resumes it. A stored transcript is
    replaced if `restart` is set, or if it is incomplete and from another model. If `sidecar` is
    None, nothing is stored.
    """
    total_seconds = read_duration_seconds(bundle)
    stored = sidecar.read_contents().transcript if sidecar else None
    if stored and not restart:
        # A transcript of a truncated copy is complete, but shorter than the whole recording.
        if (
            stored.is_complete
            and total_seconds - stored.transcribed_seconds < _MIN_REMAINDER_SECONDS
        ):
            yield Progress(total_seconds, total_seconds, stored)
            return
        restart = stored.model != recognizer.model
    transcript = (
        replace(stored, is_complete=False)
        if stored and not restart
        else Transcript(recognizer.model)
    )
    if sidecar:
        sidecar.require_writable()
    yield Progress(transcript.transcribed_seconds, total_seconds, transcript)

    recognizer.load_model(language)
    unsaved_transcript, checkpoint_time = None, time.monotonic()
    try:
        with closing(
            _extend_transcript(transcript, bundle, total_seconds, recognizer, language)
        ) as steps:
            for progress in steps:
                unsaved_transcript = progress.transcript
                is_due = time.monotonic() - checkpoint_time >= _CHECKPOINT_INTERVAL_SECONDS
                if sidecar and (is_due or progress.transcript.is_complete):
                    sidecar.update_contents(transcript=progress.transcript)
                    unsaved_transcript, checkpoint_time = None, time.monotonic()
                yield progress
    finally:
        if sidecar and unsaved_transcript:
            sidecar.update_contents(transcript=unsaved_transcript)


def _extend_transcript(
    transcript: Transcript,
    bundle: DecryptedBundle,
    total_seconds: float,
    recognizer: Recognizer,
    language: str | None,
) -> Generator[Progress]:
    """Yield `transcript` with each further segment of `bundle`, and finally the complete one."""
    start_seconds, playback_error = transcript.transcribed_seconds, None
    if not start_seconds or total_seconds - start_seconds >= _MIN_REMAINDER_SECONDS:
        audio = AudioStream(bundle, start_seconds)
        blocks = resample_blocks(audio, audio.sample_rate, SAMPLE_RATE)
        for samples in split_windows(blocks):
            window_language, segments = recognizer.recognize_speech(
                samples, start_seconds, language, transcript.language
            )
            for segment in segments:
                transcript = replace(
                    transcript.with_segments([segment]),
                    language=transcript.language or window_language,
                    transcribed_seconds=max(segment.end_seconds, transcript.transcribed_seconds),
                )
                yield Progress(transcript.transcribed_seconds, total_seconds, transcript)
            start_seconds += len(samples) / SAMPLE_RATE
            transcript = replace(transcript, transcribed_seconds=start_seconds)
            yield Progress(min(start_seconds, total_seconds), total_seconds, transcript)
        playback_error = audio.get_result().get_error()
    transcript = replace(transcript, transcribed_seconds=total_seconds, is_complete=True)
    yield Progress(total_seconds, total_seconds, transcript, playback_error)
