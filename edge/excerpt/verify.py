"""Verifies an excerpt. This needs the codec, but no key, passphrase or PSF."""

import hashlib
from collections import Counter
from pathlib import Path
from typing import BinaryIO

import numpy as np

from edge.bundle.crypto import compute_fingerprint
from edge.errors import DamagedError, WrongKeyError
from edge.excerpt.container import SAMPLE_BYTES, SAMPLES_OFFSET, build_header, read_container
from edge.excerpt.proof import Proof
from edge.excerpt.result import Excerpt
from edge.excerpt.samples import iter_pcm_blocks, load_signed_codec
from edge.storage.files import open_regular_file, translate_os_errors

# Other processors round the decoder's output differently, by at most this many 16-bit steps.
_MAX_SAMPLE_DIFFERENCE = 1
# Rounding affects few samples. At most 1 in this many may differ in each second, so that a forger
# cannot add a dense one-step signal.
_ROUNDED_SAMPLE_DIVISOR = 10
_HASH_BLOCK_BYTES = 1 << 20


def verify_excerpt(path: Path, signer: bytes | None) -> Excerpt:
    """Return what the excerpt at `path` proves. The caller must check its `gap_spans`.

    Raise `DamagedError` if the file was changed or has no proof, and `WrongKeyError` if its signer
    is not `signer`. With no `signer`, the file is checked only against the key that it contains.
    """
    with open_regular_file(path) as file, translate_os_errors("read", path):
        return verify_excerpt_file(file, path, signer)


def verify_excerpt_file(file: BinaryIO, path: Path, signer: bytes | None) -> Excerpt:
    """Verify the seekable `file` as `verify_excerpt` does. `path` is only its name in messages."""
    try:
        proof = _read_signed_proof(file)
        if signer is not None and signer != proof.signer:
            raise WrongKeyError(
                f"{path} is signed by device {compute_fingerprint(proof.signer)}, "
                f"not {compute_fingerprint(signer)}",
                hint="use the device.pub of the device that recorded it",
            )
        rounded_samples = _compare_samples(file, proof)
    except ValueError as error:
        raise DamagedError(
            f"{path} is not an authentic excerpt: {error}",
            hint="ask for the unchanged file that `lmic-edge excerpt` wrote",
        ) from error
    return Excerpt.from_proof(path, proof, signer is not None, rounded_samples)


def _read_signed_proof(file: BinaryIO) -> Proof:
    """Perform every check that needs no codec, and raise `ValueError` if one fails."""
    header, data_size, proof_bytes = read_container(file)
    proof = Proof.from_bytes(proof_bytes)
    sample_rate = proof.stream_info.sample_rate
    sample_count = len(proof.frames.codes) * proof.stream_info.hop
    if header != build_header(sample_rate, sample_count * SAMPLE_BYTES, len(proof_bytes)):
        raise ValueError(
            f"its header does not match its proof, which is for {sample_count:,} mono 16-bit "
            f"samples at {sample_rate} Hz"
        )
    file.seek(SAMPLES_OFFSET)
    samples_hash = hashlib.sha256()
    for offset in range(0, data_size, _HASH_BLOCK_BYTES):
        samples_hash.update(file.read(min(_HASH_BLOCK_BYTES, data_size - offset)))
    if samples_hash.digest() != proof.samples_hash:
        raise ValueError("its samples do not match the hash in its proof")
    proof.check_signatures()
    return proof


def _compare_samples(file: BinaryIO, proof: Proof) -> int:
    """Return how many samples differ from the decoded codes, or raise `ValueError` if too much."""
    stream_info, codes = proof.stream_info, proof.frames.codes
    codec = load_signed_codec(stream_info)
    signed_format = stream_info.sample_rate, stream_info.hop, stream_info.code_bits
    if signed_format != (codec.info.sample_rate, codec.info.hop, codec.info.code_bits):
        raise ValueError(f"codec {codec.info.name} has no rate, hop and code bits {signed_format}")
    if codes.max() >= codec.info.codebook_size:
        raise ValueError(f"codec {codec.info.name} has no code {codes.max()}")
    file.seek(SAMPLES_OFFSET)
    sample_index = 0
    rounded_counts_by_second = Counter[int]()
    for expected in iter_pcm_blocks(codec, proof.frames):
        actual = np.frombuffer(file.read(expected.nbytes), expected.dtype)
        differences = np.abs(actual.astype(np.int32) - expected)
        if len(changed := np.flatnonzero(differences > _MAX_SAMPLE_DIFFERENCE)):
            seconds = (sample_index + changed[0]) / stream_info.sample_rate
            raise ValueError(f"its samples are not the signed audio, {seconds:.2f} s into the file")
        rounded_indices = sample_index + np.flatnonzero(differences)
        rounded_counts_by_second.update((rounded_indices // stream_info.sample_rate).tolist())
        sample_index += len(expected)
    for second, count in rounded_counts_by_second.items():
        if count > stream_info.sample_rate // _ROUNDED_SAMPLE_DIVISOR:
            raise ValueError(
                f"{count:,} of its samples differ from the signed audio, {second} s into the file"
            )
    return rounded_counts_by_second.total()
