"""Streams audio through the graphs of a codec directory."""

import copy
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np

from models_onnx.arrays import Floats, Ints
from models_onnx.codecs.description import PUBLISHED_CODECS
from models_onnx.codecs.files import CodecFiles
from models_onnx.codecs.gains import GainRemover
from models_onnx.codecs.loudness import NormalizingEncoder
from models_onnx.errors import ModelError
from models_onnx.graphs.streaming import GraphStream

# The code that a decoder receives for each codebook that the bit rate omits.
ABSENT_CODE = -1


class Codec:
    """A codec at one of its bit rates. `info.codebooks` is the number in use."""

    def __init__(self, directory: Path, thread_count: int = 0) -> None:
        self._files = CodecFiles(directory, thread_count)
        self.info = self._files.info

    def with_codebooks(self, count: int) -> Self:
        """Return a copy that uses the first `count` codebooks and shares the loaded graphs."""
        full_info = self._files.info
        if count not in full_info.kbps_by_codebook_count:
            raise ModelError(
                f"codec {full_info.name} cannot use {count} codebooks",
                hint="install the codec that the recorder had",
            )
        other = copy.copy(self)
        other.info = replace(full_info, codebooks=count)
        return other

    def with_bit_rate(self, kbps: float) -> Self:
        """Return a copy at the highest supported bit rate that does not exceed `kbps`."""
        full_info = self._files.info
        if not min(full_info.kbps_by_codebook_count.values()) <= kbps <= full_info.kbps:
            raise ModelError(
                f"codec {full_info.name} has no rate of {kbps:g} kbit/s",
                hint=f"it works at {full_info.kbps_range_text}; "
                "change --kbps, or kbps in lmic.toml",
            )
        return self.with_codebooks(
            max(n for n, rate in full_info.kbps_by_codebook_count.items() if rate <= kbps)
        )

    def create_encoder(self) -> GraphStream:
        """Return a stream from samples to latent frames, ceil(samples / hop) of them in total."""
        return GraphStream(self._files.encoder, np.float32)

    def create_normalizing_encoder(self) -> NormalizingEncoder:
        """Return an encoder for audio of any level. Only its gains can restore that level."""
        return NormalizingEncoder(self.create_encoder(), self.info)

    def create_decoder(self) -> GraphStream:
        """Return a stream from codes to samples, `hop` per frame, aligned with the input audio."""
        pad_widths = (0, 0), (0, self._files.info.codebooks - self.info.codebooks)
        return GraphStream(
            self._files.decoder,
            np.int64,
            lambda codes: np.pad(codes, pad_widths, constant_values=ABSENT_CODE),
        )

    def quantize_latents(self, latents: Floats) -> Ints:
        """Return the codes (frames, codebooks) of `latents` (frames, latent size).

        The batch size is fixed, so a frame's codes do not depend on the other frames in the call.
        """
        session, count = self._files.quantizer, self.info.codebooks
        batch_size = session.get_inputs()[0].shape[0]
        padded = np.pad(latents.astype(np.float32), ((0, -len(latents) % batch_size), (0, 0)))
        codes = np.empty((len(padded), count), np.int64)
        for start in range(0, len(padded), batch_size):
            [all_codes] = session.run(None, {"input": padded[start : start + batch_size]})
            codes[start : start + batch_size] = all_codes[:, :count]
        return codes[: len(latents)]

    def roundtrip_audio(self, blocks: Iterable[Floats]) -> Iterator[Floats]:
        """Encode and decode, yielding as many samples as were given."""
        encoder, decoder = self.create_normalizing_encoder(), self.create_decoder()
        gain_remover = GainRemover(self.info.hop, self.info.normalize_loudness)

        def decode_latents(latents: Floats) -> Floats:
            gain_remover.add_frames(len(latents), encoder.pop_gains(len(latents)))
            return gain_remover.restore_level(decoder.push_rows(self.quantize_latents(latents)))

        remaining_samples = 0
        for block in blocks:
            decoded = decode_latents(encoder.push_rows(block))
            remaining_samples += len(block) - len(decoded)
            yield decoded
        decoded = decode_latents(encoder.flush_output())
        flushed = gain_remover.restore_level(decoder.flush_output())
        yield np.concatenate([decoded, flushed])[:remaining_samples]

    def compute_decoding_sha256(self, filenames: Sequence[str]) -> str:
        """Return a hash of the codec's parameters and of `filenames` in its directory."""
        info = self.info
        sizes = info.sample_rate, info.hop, info.latent_size, info.codebooks, info.codebook_size
        # A published codec is built on each machine and may differ in rounding, so only the hash of
        # its source weights identifies it.
        hashes = () if info.name in PUBLISHED_CODECS else map(self._files.get_sha256, filenames)
        parts = [info.weights_sha256, *map(str, sizes), *hashes]
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def get_quantizer_directions(self) -> Floats:
        """Return vectors (count, latent size) that span the subspace that the quantizer reads."""
        return self._files.statistics["directions"]

    def get_latent_prior(self) -> tuple[Floats, Floats]:
        """Return the mean and covariance of unquantized latent frames."""
        return self._files.statistics["mean"], self._files.statistics["covariance"]
