"""Speaker encoders, which map each 16 kHz clip to an embedding of unit length."""

import hashlib
import io
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Protocol

import numpy as np
import onnxruntime
import torch
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from edge.audit.corpus import SAMPLE_RATE
from edge.errors import InputError
from models_onnx.arrays import Floats

_WINDOW_SAMPLES, _HOP_SAMPLES = 400, 160
# Resemblyzer's settings: 1.6 s segments, 1.3 segments per second, and a level of at least -30 dB.
_SEGMENT_FRAMES, _SEGMENT_STEP_FRAMES, _MIN_RMS = 160, 77, 10 ** (-30 / 20)
_RESEMBLYZER_SHA256 = "39373b86598fa3da9fcddee6142382efe09777e8d37dc9c0561f41f0070f134e"


class SpeakerEncoder(Protocol):
    name: str

    def embed_clips(self, clips: Sequence[Floats]) -> Floats: ...


def _normalize_rows(vectors: Floats) -> Floats:
    return np.asarray(vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12))


def _load_resemblyzer_weights() -> dict[str, torch.Tensor]:
    hint = "run `pip install -I --no-deps resemblyzer==0.1.4`, or give --speaker-model"
    try:
        path = metadata.distribution("resemblyzer").locate_file("resemblyzer/pretrained.pt")
        pickled = Path(str(path)).read_bytes()
    except (metadata.PackageNotFoundError, OSError):
        raise InputError("Resemblyzer's speaker encoder is not installed", hint=hint) from None
    # PyTorch reads this old format only as a full pickle, which in another file could run code.
    if hashlib.sha256(pickled).hexdigest() != _RESEMBLYZER_SHA256:
        raise InputError(f"{path} is not Resemblyzer's published encoder", hint=hint)
    return dict(
        torch.load(io.BytesIO(pickled), map_location="cpu", weights_only=False)["model_state"]
    )


class Resemblyzer:
    """Resemblyzer's encoder. Only its weights are used: its code needs librosa and a compiler."""

    name = "Resemblyzer"

    def __init__(self) -> None:
        self._lstm = torch.nn.LSTM(40, 256, 3, batch_first=True)
        self._linear = torch.nn.Linear(256, 256)
        weights = _load_resemblyzer_weights()
        torch.nn.ModuleDict({"lstm": self._lstm, "linear": self._linear}).load_state_dict(
            {name: value for name, value in weights.items() if not name.startswith("similarity")}
        )
        filters = mel_filter_bank(
            _WINDOW_SAMPLES // 2 + 1, 40, 0, 8000, SAMPLE_RATE, "slaney", "slaney"
        )
        self._filters = torch.from_numpy(filters).float()

    @torch.inference_mode()
    def embed_clips(self, clips: Sequence[Floats]) -> Floats:
        segments = [self._extract_segments(clip) for clip in clips]
        batches = torch.split(torch.cat(segments), 64)
        final_states = torch.cat([self._lstm(batch)[1][0][-1] for batch in batches])
        vectors = torch.nn.functional.normalize(self._linear(final_states).relu())
        by_clip = torch.split(vectors, [len(rows) for rows in segments])
        return _normalize_rows(np.stack([rows.mean(0).numpy() for rows in by_clip]))

    def _extract_segments(self, clip: Floats) -> torch.Tensor:
        gain = max(1.0, _MIN_RMS / (float(np.sqrt(np.square(clip).mean())) + 1e-9))
        # The last segment is kept if the clip fills at least three quarters of it.
        length = max(
            len(clip) + _SEGMENT_FRAMES * _HOP_SAMPLES // 4, _SEGMENT_FRAMES * _HOP_SAMPLES
        )
        samples = torch.from_numpy(np.pad(clip * gain, (0, length - len(clip)))).float()
        window = torch.hann_window(_WINDOW_SAMPLES)
        spectra = samples.stft(
            _WINDOW_SAMPLES, _HOP_SAMPLES, window=window, pad_mode="constant", return_complex=True
        )
        mels: torch.Tensor = spectra.abs().square().T @ self._filters
        return mels.unfold(0, _SEGMENT_FRAMES, _SEGMENT_STEP_FRAMES).transpose(1, 2)


class OnnxEncoder:
    """An ONNX speaker encoder.

    Its input is samples (1, n), or mean-normalized Kaldi log filterbank energies (1, frames,
    bands).
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
            [self._input] = self._session.get_inputs()
            self.embed_clips([np.sin(np.arange(n, dtype=np.float32)) for n in (16000, 24000)])
        except Exception as error:  # onnxruntime's errors share no narrower base.
            raise InputError(
                f"cannot use {path} as a speaker encoder: {error}",
                hint="give an ONNX model whose one input is 16 kHz samples (1, any length) or "
                "filterbanks (1, any length, bands), and whose first output is the embedding",
            ) from error
        self.name = f"ONNX model {hashlib.sha256(path.read_bytes()).hexdigest()[:12]}"

    def embed_clips(self, clips: Sequence[Floats]) -> Floats:
        inputs = ({self._input.name: self._extract_features(clip)[None]} for clip in clips)
        return _normalize_rows(
            np.stack([self._session.run(None, feed)[0].ravel() for feed in inputs])
        )

    def _extract_features(self, clip: Floats) -> Floats:
        clip = np.pad(clip, (0, max(0, SAMPLE_RATE - len(clip)))).astype(np.float32)
        if len(self._input.shape) == 2:
            return clip
        band_count = self._input.shape[2] if isinstance(self._input.shape[2], int) else 80
        filters = mel_filter_bank(257, band_count, 20, 8000, SAMPLE_RATE, None, "kaldi", True)
        log_energies = spectrogram(
            clip * 32768,
            window_function(_WINDOW_SAMPLES, "povey", periodic=False),
            _WINDOW_SAMPLES,
            _HOP_SAMPLES,
            fft_length=512,
            power=2.0,
            center=False,
            preemphasis=0.97,
            mel_filters=filters,
            mel_floor=float(np.finfo(np.float32).eps),
            log_mel="log",
            remove_dc_offset=True,
        ).T
        return np.asarray(log_energies - log_energies.mean(axis=0), np.float32)


def load_speaker_encoder(model_path: Path | None) -> SpeakerEncoder:
    """Return the ONNX encoder at `model_path`, or Resemblyzer if that is None."""
    return OnnxEncoder(model_path) if model_path else Resemblyzer()
