"""Installs a published codec from Hugging Face, or from a directory that holds the same files."""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soxr
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from safetensors import SafetensorError, safe_open

from models_onnx.arrays import Floats
from models_onnx.checksums import check_file_size
from models_onnx.codecs import catalog, dac, xcodec
from models_onnx.codecs.description import (
    DAC,
    DAC_24,
    DAC_RECEPTIVE_FIELD_FRAMES,
    DESCRIPTION_FILENAME,
    NORMALIZED_CODECS,
    XCODEC,
    CodecInfo,
    write_info,
)
from models_onnx.codecs.integrity import write_codec_manifest
from models_onnx.codecs.loudness import normalize_clip
from models_onnx.codecs.quantizer import Quantizer
from models_onnx.codecs.runtime import Codec
from models_onnx.codecs.similarity import measure_similarity
from models_onnx.errors import ModelError
from models_onnx.graphs import hub

CONFIG_FILENAME, WEIGHTS_FILENAME = "config.json", "model.safetensors"
SPEECH_SAMPLE_RATE = 16000
# docs/codecs.md gives the scores of working codecs and of random weights.
MIN_SPEECH_CORRELATION = 0.5
MAX_LEVEL_CHANGE_DB = 6
# The errors that a missing or wrongly shaped tensor raises during conversion or inference.
_INVALID_WEIGHTS_ERRORS = (
    SafetensorError,
    ValueError,
    TypeError,
    LookupError,
    ModelError,
    Fail,
    InvalidArgument,
)


@dataclass(frozen=True)
class PublishedCodec:
    """The source and parameters of a published codec. The methods implement DAC."""

    name: str
    repository: str
    sample_rate: int
    codebooks: int
    fewest_codebooks: int
    required_megabytes: int

    @property
    def hint(self) -> str:
        return (
            f"put {CONFIG_FILENAME} and {WEIGHTS_FILENAME} from "
            f"https://huggingface.co/{self.repository} in a "
            f"directory, then run `lmic-edge models fetch {self.name} --from DIRECTORY`"
        )

    def compare_settings(self, config: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        """Return the actual and the required value of each setting that the graphs depend on."""
        # hop_length is ignored, because one published revision had an incorrect value.
        required = {
            "sampling_rate": self.sample_rate,
            "downsampling_ratios": list(dac.STRIDES),
            "n_codebooks": self.codebooks,
        }
        return {key: (config.get(key), value) for key, value in required.items()}

    def save_graphs(
        self, directory: Path, weights: dac.WeightLoader, config: dict[str, Any]
    ) -> Quantizer:
        """Save encoder.onnx and decoder.onnx in `directory`, and return the quantizer."""
        quantizer = dac.read_quantizer(weights, self.codebooks)
        dac.save_encoder(directory / "encoder.onnx", weights)
        dac.save_decoder(directory / "decoder.onnx", weights, quantizer)
        return quantizer


class _Xcodec(PublishedCodec):
    def compare_settings(self, config: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        comparisons = {"model_type": (config.get("model_type"), "xcodec")}
        for setting, value in xcodec.REQUIRED_SETTINGS.items():
            section, _, key = setting.rpartition(".")
            comparisons[setting] = (
                dict(config.get(section, {} if section else config)).get(key, value),
                value,
            )
        return comparisons

    def save_graphs(
        self, directory: Path, weights: dac.WeightLoader, config: dict[str, Any]
    ) -> Quantizer:
        quantizer = xcodec.read_quantizer(weights)
        xcodec.save_encoder(directory / "encoder.onnx", weights, config["semantic_model_config"])
        xcodec.save_decoder(directory / "decoder.onnx", weights, quantizer)
        return quantizer


PUBLISHED_CODEC_SPECS = {
    codec.name: codec
    for codec in (
        PublishedCodec(DAC, "descript/dac_16khz", 16000, 12, 12, 400),
        PublishedCodec(DAC_24, "descript/dac_24khz", 24000, 32, 1, 400),
        _Xcodec(XCODEC, "hf-audio/xcodec-hubert-librispeech", 16000, xcodec.CODEBOOK_COUNT, 1, 800),
    )
}


def download_codec(name: str, revision: str | None = None) -> Path:
    """Download the codec's published files, and return their directory in Hugging Face's cache.

    That directory's name is the hash of the commit, which is `revision` or else the latest.
    """
    return hub.download_snapshot(
        PUBLISHED_CODEC_SPECS[name].repository,
        [CONFIG_FILENAME, WEIGHTS_FILENAME],
        PUBLISHED_CODEC_SPECS[name].hint,
        revision,
    )


def install_codec(name: str, source: Path, speech: Floats, revision: str = "") -> CodecInfo:
    """Build the codec from the files in `source`, test it, and only then install it.

    `speech` is a few seconds at `SPEECH_SAMPLE_RATE`, for that test and for the latent prior.
    `revision` is the hub commit of the files, if it is known.
    """
    published = PUBLISHED_CODEC_SPECS[name]
    config = read_config(published, source / CONFIG_FILENAME)
    with hub.stage_installation(
        catalog.get_codec_directories()[name] / DESCRIPTION_FILENAME, published.required_megabytes
    ) as staging_directory:
        path = source / WEIGHTS_FILENAME
        return build_codec(published, config, path, staging_directory, speech, revision)


def read_config(published: PublishedCodec, path: Path) -> dict[str, Any]:
    """Read config.json at `path`, and check that it describes the codec `published`."""
    check_file_size(path, published.hint)
    try:
        config = dict(json.loads(path.read_bytes()))
        settings = published.compare_settings(config)
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise ModelError(f"cannot read {path}: {error}", hint=published.hint) from error
    for key, (actual, required) in settings.items():
        if actual != required:
            raise ModelError(
                f"{path} is not that of {published.name}: {key} is {actual}, not {required}",
                hint=published.hint,
            )
    return config


def build_codec(
    published: PublishedCodec,
    config: dict[str, Any],
    path: Path,
    directory: Path,
    speech: Floats,
    revision: str,
) -> CodecInfo:
    """Convert the safetensors file at `path` into a codec in `directory`, and record its hashes."""
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        tensors: Any = safe_open(path, "numpy")
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read {path}: {error}", hint=published.hint) from error
    names = set(tensors.keys())

    def read_weight(name: str) -> Floats:
        if name not in names:
            raise KeyError(name)
        tensor = np.asarray(tensors.get_tensor(name), np.float32)
        if not np.isfinite(tensor).all():
            raise ValueError(f"{name} is not finite")
        return tensor

    try:
        quantizer = published.save_graphs(directory, read_weight, config)
        quantizer.save_graph(directory)
        sizes = (
            quantizer.input_projections.shape[2],
            published.codebooks,
            quantizer.codebooks.shape[1],
        )
        info = CodecInfo(
            published.name,
            digest,
            published.sample_rate,
            dac.HOP_SAMPLES,
            *sizes,
            DAC_RECEPTIVE_FIELD_FRAMES,
            published.fewest_codebooks,
            published.name in NORMALIZED_CODECS,
            revision,
        )
        write_info(directory, info)
        codec = Codec(directory)
        quantizer.save_prior(directory, *estimate_prior(codec, quantizer, speech))
        codec.create_decoder().push_rows(np.zeros((dac.CHUNK_FRAMES, info.codebooks), np.int64))
    except _INVALID_WEIGHTS_ERRORS as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ModelError(
            f"{path} does not hold the weights of {published.name}: {cause}", hint=published.hint
        ) from error
    check_speech_roundtrip(published, codec, speech)
    write_codec_manifest(directory, info)
    return info


def check_speech_roundtrip(published: PublishedCodec, codec: Codec, speech: Floats) -> None:
    """Raise ModelError unless `codec` decodes its encoding of `speech` to the same speech.

    The comparison precedes the removal of the gain, which would give any output the right level.
    """
    sample_rate = codec.info.sample_rate
    reference = normalize_clip(soxr.resample(speech, SPEECH_SAMPLE_RATE, sample_rate), codec.info)
    codes = codec.quantize_latents(codec.create_encoder().process_all(reference))
    decoded = codec.create_decoder().process_all(codes)[: len(reference)]
    correlation, level_change_db = (
        measure_similarity(reference, decoded, sample_rate)
        if np.isfinite(decoded).all()
        else (math.nan, math.nan)
    )
    if not (correlation >= MIN_SPEECH_CORRELATION and abs(level_change_db) <= MAX_LEVEL_CHANGE_DB):
        raise ModelError(
            f"these weights of {published.name} do not reproduce the demo clip, so they were not "
            f"installed: the spectral correlation is {correlation:.2f} (minimum "
            f"{MIN_SPEECH_CORRELATION}), and the level changes by {level_change_db:+.1f} dB "
            f"(maximum {MAX_LEVEL_CHANGE_DB})",
            hint=f"choose other weights with --revision, or {published.hint}",
        )


def estimate_prior(codec: Codec, quantizer: Quantizer, speech: Floats) -> tuple[Floats, Floats]:
    """Return the mean and covariance of the codec's latent frames.

    A frame is modeled as a sum of independent, equiprobable codewords plus a residual. The
    codebooks summarize the training data. The residual's covariance is assumed diagonal, so a short
    clip of `speech` suffices to estimate it.
    """
    latents = codec.create_encoder().process_all(speech)
    centered = quantizer.codebooks - quantizer.codebooks.mean(axis=1, keepdims=True)
    residual, covariance = latents.astype(np.float64), np.zeros(2 * latents.shape[1:])
    for codes, codewords, output_projection in zip(
        codec.quantize_latents(latents).T, centered, quantizer.output_projections, strict=True
    ):
        residual -= codewords[codes] @ output_projection
        covariance += output_projection.T @ np.cov(codewords.T) @ output_projection
    return residual.mean(axis=0), covariance + np.diag(residual.var(axis=0))
