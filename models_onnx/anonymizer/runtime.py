"""Streams speech through the anonymizer.

No input sample reaches the output, which is synthesized by filtering a pulse train and noise.
"""

import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from models_onnx.anonymizer.backbone import Backbone, normalize_level
from models_onnx.anonymizer.frames import HOP_SAMPLES, iter_windows
from models_onnx.anonymizer.pitch import PitchTracker, synthesize_pulses
from models_onnx.anonymizer.voices import Voice, VoicePool
from models_onnx.arrays import Floats
from models_onnx.errors import ModelError
from models_onnx.graphs.streaming import GraphStream, open_session
from models_onnx.npz import PARSE_ERRORS

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"
SYNTHESIZER_FILENAME, VOICES_FILENAME = "synthesiser.onnx", "voices.npz"
_REINSTALL_HINT = "reinstall lmic-edge"
# The minimum number of voiced frames that gives a usable embedding of the input speaker.
_MIN_VOICED_FRAMES = 15


class Anonymizer:
    """A voice converter with the weights in `directory`. A `thread_count` of 0 uses every core."""

    def __init__(self, directory: Path = WEIGHTS_DIRECTORY, thread_count: int = 0) -> None:
        self.backbone, self.tracker = Backbone(thread_count), PitchTracker(thread_count)
        self._synthesizer = open_session(
            directory / SYNTHESIZER_FILENAME, thread_count, _REINSTALL_HINT
        )
        try:
            self.pool = VoicePool.from_file(directory / VOICES_FILENAME)
        except (OSError, *PARSE_ERRORS) as error:
            raise ModelError(
                f"cannot read {directory / VOICES_FILENAME}: {error}", hint=_REINSTALL_HINT
            ) from error

    def convert_voice(
        self, blocks: Iterable[Floats], voice: Voice | None = None
    ) -> Iterator[Floats]:
        """Yield the 16 kHz speech of `blocks` in `voice`, with the same total number of samples.

        If `voice` is None, a random pseudo-speaker that is dissimilar to the input speaker is used.
        """
        stream, noise_rng = GraphStream(self._synthesizer, np.float32), np.random.default_rng()
        seed, phase, remaining_samples = secrets.token_bytes(32), 0.0, 0
        for window in iter_windows(blocks):
            samples = normalize_level(window.samples)
            pitch, (speaker, content) = (
                self.tracker.track_pitch(samples),
                self.backbone.compute_states(samples),
            )
            if voice is None and pitch.voiced.sum() >= _MIN_VOICED_FRAMES:
                voice = self.pool.draw_voice(
                    seed, far_from=self.pool.compute_embedding(speaker[pitch.voiced])
                )
            embedding, log_f0_mean, log_f0_std = voice or self.pool.draw_voice(seed)
            log_hertz = pitch.map_to_range(log_f0_mean, log_f0_std)[window.core_frames]
            pulse_train, phase = synthesize_pulses(log_hertz, phase)
            # Playback marks a lost span with digital silence, which must stay silent.
            is_audible = samples.reshape(-1, HOP_SAMPLES)[window.core_frames].any(
                axis=1, keepdims=True
            )
            row_parts = [
                content[window.core_frames],
                log_hertz[:, None],
                np.tile(embedding, (len(log_hertz), 1)),
                is_audible * pulse_train.reshape(-1, HOP_SAMPLES),
                is_audible * noise_rng.standard_normal((len(log_hertz), HOP_SAMPLES)),
            ]
            output = stream.push_rows(np.concatenate(row_parts, axis=1, dtype=np.float32))
            remaining_samples += window.core_sample_count - len(output)
            yield _require_finite(output)
        yield _require_finite(stream.flush_output()[:remaining_samples])


def _require_finite(samples: Floats) -> Floats:
    if not np.isfinite(samples).all():
        raise ModelError(
            "the anonymizer's models gave samples that are not numbers",
            hint=f"run `lmic-edge models fetch whisper-base --force`, or {_REINSTALL_HINT}",
        )
    return samples
