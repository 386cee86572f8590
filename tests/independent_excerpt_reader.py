"""An excerpt verifier written from docs/format-excerpts.md, which imports nothing from `edge`.

It takes only the codec from the project, since the format defines the samples by its output.
"""

import hashlib
import io
import json
import struct
from types import SimpleNamespace

import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from models_onnx.codecs import catalog


def compute_hash(*parts):
    return hashlib.sha256(b"".join(parts)).digest()


def require(condition):
    if not condition:
        raise ValueError("invalid excerpt")


def build_container(sample_rate, samples, proof):
    body = b"WAVEfmt " + struct.pack("<IHHIIHH", 16, 1, 1, sample_rate, 2 * sample_rate, 2, 16)
    for name, payload in (b"data", samples), (b"lmic", proof):
        body += name + struct.pack("<I", len(payload)) + payload + bytes(len(payload) % 2)
    return b"RIFF" + struct.pack("<I", len(body)) + body


def split_container(data):
    """Return the sample rate, the sample bytes and the proof."""
    sample_rate, data_size = struct.unpack_from("<I12xI", data, 24)
    [proof_size] = struct.unpack_from("<I", data, 48 + data_size)
    parts = sample_rate, data[44 : 44 + data_size], data[52 + data_size :][:proof_size]
    require(proof_size <= 32 << 20 and data == build_container(*parts))
    return parts


def parse_excerpt(data):
    """Perform steps 1 to 3, and return the proof's fields.

    `openings` lists each opening value with its range of frames, and whether it is a seed.
    """
    sample_rate, samples, proof = split_container(data)
    reader = io.BytesIO(proof)

    def read_bytes(size):
        require(len(value := reader.read(size)) == size)
        return value

    def read_integer(size):
        return int.from_bytes(read_bytes(size))

    require(read_integer(1) == 1)
    signer, header_digest = read_bytes(32), read_bytes(32)
    first_frame, frame_count, dropout_count = read_integer(8), read_integer(4), read_integer(4)
    stream = read_bytes(read_integer(4))
    require(stream[16] in (0, 1) and stream[17] <= 3 and stream[18] == 1)
    description = json.loads(stream[19:])
    slot_size, hop, codebooks, code_bits = (
        description[name] for name in ("frames_per_slot", "hop", "codebooks", "code_bits")
    )
    require(1 <= slot_size <= 1024 and 1 <= codebooks <= 64 and 1 <= code_bits <= 16)
    require(description["mode"] == "exact" and description["sample_rate"] == sample_rate)
    require(1 <= frame_count <= 500_000 and frame_count * hop <= 3600 * sample_rate)
    require(first_frame < 2**48 and len(samples) == 2 * frame_count * hop)
    end_frame = first_frame + frame_count

    dropouts = [(read_integer(8), read_integer(8)) for _ in range(dropout_count)]
    edges = [first_frame - 1, *(edge for pair in dropouts for edge in pair), end_frame + 1]
    require(edges == sorted(set(edges)))
    bit_count = frame_count * codebooks * code_bits
    bits = "".join(f"{byte:08b}" for byte in read_bytes((bit_count + 7) // 8))
    require("1" not in bits[bit_count:])
    codes = np.reshape(
        [int(bits[offset : offset + code_bits], 2) for offset in range(0, bit_count, code_bits)],
        (frame_count, codebooks),
    )
    gain_size = 2 if description.get("normalized") else 0
    gains = [read_bytes(gain_size) for _ in range(frame_count)]

    def compute_node(seed, start, end):
        if end - start == 1:
            flag = any(first <= start < last for first, last in dropouts)
            frame = struct.pack(f">Q?{codebooks}H", start, flag, *codes[start - first_frame])
            return compute_hash(b"\0", seed, frame, gains[start - first_frame])
        middle = (start + end + 1) // 2
        return compute_hash(
            b"\1",
            compute_node(compute_hash(b"\2", seed), start, middle),
            compute_node(compute_hash(b"\3", seed), middle, end),
        )

    openings = []

    def open_node(start, end):
        is_disclosed = first_frame <= start and end <= end_frame
        if is_disclosed or end <= first_frame or end_frame <= start:
            openings.append((value := read_bytes(32), range(start, end), is_disclosed))
            return compute_node(value, start, end) if is_disclosed else value
        middle = (start + end + 1) // 2
        return compute_hash(b"\1", open_node(start, middle), open_node(middle, end))

    for slot_start in range(first_frame - first_frame % slot_size, end_frame, slot_size):
        count, record_hash, signature = read_integer(2), read_bytes(32), read_bytes(64)
        require(min(slot_size, end_frame - slot_start) <= count <= slot_size)
        root = open_node(slot_start, slot_start + count)
        commitment = compute_hash(
            b"lmic/3 slot", compute_hash(stream), struct.pack(">QH", slot_start, count), root
        )
        digest = compute_hash(b"lmic/3 record", header_digest, record_hash, commitment)
        Ed25519PublicKey.from_public_bytes(signer).verify(signature, b"lmic/1 sig" + digest)
    require(reader.read() == compute_hash(samples))
    return SimpleNamespace(
        signer=signer,
        description=description,
        first_frame=first_frame,
        dropouts=dropouts,
        codes=codes,
        gains=gains,
        openings=openings,
        samples=np.frombuffer(samples, "<i2"),
    )


def check_samples(excerpt):
    """Perform steps 4 and 5. Raise LookupError if the installed codec is another one."""
    description = excerpt.description
    codec = catalog.load_codec(description["codec"]).with_codebooks(description["codebooks"])
    info = codec.info
    if (info.weights_sha256, codec.compute_decoding_sha256(["decoder.onnx"])) != (
        description["codec_sha256"],
        description["decoding_sha256"],
    ):
        raise LookupError("the codec is not installed")
    require(all(getattr(info, n) == description[n] for n in ("sample_rate", "hop", "code_bits")))
    require(excerpt.codes.max() < info.codebook_size)
    frames = codec.create_decoder().process_all(excerpt.codes).reshape(-1, info.hop)
    for frame, gain_codes in zip(frames, excerpt.gains, strict=True):
        if gain_codes:
            start, end = (10 ** ((80 - code) / 80) for code in gain_codes)
            frame *= start + (end - start) * np.arange(info.hop) / info.hop
    decoded = np.rint(32768 * frames.ravel())
    differences = np.abs(decoded.clip(-32768, 32767) - excerpt.samples)
    require(differences.max() <= 1)
    seconds = np.flatnonzero(differences) // info.sample_rate
    require(np.bincount(seconds, minlength=1).max() <= info.sample_rate // 10)


def get_verdict(data, signer=None):
    try:
        excerpt = parse_excerpt(data)
        if signer not in (None, excerpt.signer):
            return "unknown-signer"
        check_samples(excerpt)
    except (ValueError, IndexError, KeyError, TypeError, struct.error, InvalidSignature):
        return "damaged"
    return "incomplete" if excerpt.dropouts else "complete"
