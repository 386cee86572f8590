"""Builds small signed excerpts without a recorder, and edits excerpts as a forger would."""

import hashlib
from dataclasses import replace

import numpy as np

from edge.bundle.commitment import Frames, Stream, commit_slot, create_opening
from edge.bundle.crypto import SigningKey
from edge.bundle.records import StreamInfo, encode_payload
from edge.excerpt.proof import Proof, SlotProof
from edge.excerpt.samples import iter_pcm_blocks
from models_onnx.codecs import catalog
from tests.independent_excerpt_reader import build_container, compute_hash, split_container

SIGNING_KEY = SigningKey(bytes(range(32)))
SALT_KEY = bytes(range(32, 64))
FRAMES_PER_SLOT, FRAME_COUNT = 5, 18


def build_excerpt(
    disclosed=range(3, 11),
    dropout_frames=(),
    seed=0,
    signing_key=SIGNING_KEY,
    normalized=False,
    **description,
):
    """Return an excerpt of a recording of `FRAME_COUNT` random frames, which `seed` determines.

    `description` overrides fields of the signed `StreamInfo`.
    """
    codec, rng = catalog.load_codec("lite"), np.random.default_rng(seed)
    stream_info = StreamInfo(
        "exact",
        1,
        FRAMES_PER_SLOT,
        "lite",
        codec.info.weights_sha256,
        16000,
        320,
        12,
        10,
        "2027-01-07T12:00:00+00:00",
        True,
        codec.compute_decoding_sha256(["decoder.onnx"]),
        normalized,
    )
    payload = encode_payload(replace(stream_info, **description))
    stream, header_digest = Stream(rng.bytes(16), False, "microphone", payload), rng.bytes(32)
    flags = [index in dropout_frames for index in range(FRAME_COUNT)]
    codes = rng.integers(1024, size=(FRAME_COUNT, 12))
    gains = rng.integers(80, 140, 2 * FRAME_COUNT, np.uint8).tobytes() if normalized else b""
    recording, slots = Frames(0, codes, flags, gains), []
    for start in range(0, FRAME_COUNT, FRAMES_PER_SLOT):
        slot = recording.select_range(range(start, start + FRAMES_PER_SLOT))
        record_hash, commitment = rng.bytes(32), commit_slot(SALT_KEY, stream, slot)
        digest = compute_hash(b"lmic/3 record", header_digest, record_hash, commitment)
        if set(slot.indices) & set(disclosed):
            signature = signing_key.sign_message(b"lmic/1 sig" + digest)
            opening = create_opening(SALT_KEY, slot, disclosed)
            slots.append(SlotProof(slot.indices, record_hash, signature, opening))
    frames = recording.select_range(disclosed)
    samples = decode_codes(frames.codes, frames.gains).tobytes()
    samples_hash = hashlib.sha256(samples).digest()
    proof = Proof(signing_key.public_key, header_digest, stream, frames, slots, samples_hash)
    return build_container(16000, samples, proof.to_bytes())


def decode_codes(codes, gains=b""):
    frames = Frames(0, codes, [False] * len(codes), gains)
    return np.concatenate(list(iter_pcm_blocks(catalog.load_codec("lite"), frames)))


def read_samples(data):
    return np.frombuffer(split_container(data)[1], "<i2")


def read_proof(data):
    return Proof.from_bytes(split_container(data)[2])


def replace_samples(data, samples):
    """Return the excerpt `data` with other samples, and with its unsigned hash corrected."""
    sample_rate, _, proof_bytes = split_container(data)
    sample_bytes = np.asarray(samples, "<i2").tobytes()
    return build_container(
        sample_rate, sample_bytes, proof_bytes[:-32] + compute_hash(sample_bytes)
    )


def replace_proof_bytes(data, transform):
    sample_rate, sample_bytes, proof_bytes = split_container(data)
    return build_container(sample_rate, sample_bytes, transform(proof_bytes))


def replace_proof_fields(data, **fields):
    return replace_proof_bytes(data, lambda _: replace(read_proof(data), **fields).to_bytes())


def insert_chunk(data, offset, chunk):
    """Insert `chunk` at `offset`, and correct the RIFF size."""
    body = data[8:offset] + chunk + data[offset:]
    return b"RIFF" + len(body).to_bytes(4, "little") + body


def build_forgeries(data, other_span, other_bundle):
    """Return, by name, copies of the excerpt `data` that have one fault each.

    `other_span` and `other_bundle` are authentic excerpts of the same length and signer.
    """
    samples, proof = read_samples(data), read_proof(data)
    sample_rate, sample_bytes, proof_bytes = split_container(data)
    frames, stream, proof_offset = proof.frames, proof.stream, 44 + len(sample_bytes)
    is_target = np.arange(len(samples)) == np.argmin(np.abs(samples.astype(int)))
    list_chunk = b"LIST\4\0\0\0INFO"
    stereo_fields = b"\2\0" + data[24:28] + (4 * sample_rate).to_bytes(4, "little") + b"\4\0"

    def replace_frames(**fields):
        forged = replace_proof_fields(data, frames=replace(frames, **fields))
        return replace_samples(forged, decode_codes(fields.get("codes", frames.codes)))

    def replace_first_slot(**fields):
        first, *others = proof.slots
        return replace_proof_fields(data, slots=[first._replace(**fields), *others])

    def use_proof_of(other):
        return replace_samples(other, samples)

    later_payload = stream.stream_info_payload.replace(b'"started":"2', b'"started":"3')
    return {
        "sample-one-step": build_container(
            sample_rate, (samples + is_target).astype("<i2").tobytes(), proof_bytes
        ),
        "sample-two-steps-rehashed": replace_samples(data, samples + 2 * is_target),
        "samples-reordered": replace_samples(data, np.roll(samples, 320)),
        "samples-muted": replace_samples(data, 0 * samples),
        "samples-removed": replace_samples(data, samples[:-320]),
        "samples-appended": replace_samples(data, np.append(samples, samples[:320])),
        "sample-rate": build_container(sample_rate // 2, sample_bytes, proof_bytes),
        "channels": data[:22] + stereo_fields + data[34:],
        "chunk-before-data": insert_chunk(data, 36, list_chunk),
        "chunk-before-proof": insert_chunk(data, proof_offset, list_chunk),
        "chunk-after-proof": insert_chunk(data, len(data), list_chunk),
        "second-data-chunk": insert_chunk(data, len(data), b"data\2\0\0\0\xff\x7f"),
        "trailing-byte": data + b"\0",
        "truncated": data[:-2],
        "no-proof": insert_chunk(data[:proof_offset], proof_offset, b""),
        "proof-of-other-span": use_proof_of(other_span),
        "proof-of-other-bundle": use_proof_of(other_bundle),
        "slots-of-other-bundle": replace_proof_fields(data, slots=read_proof(other_bundle).slots),
        "proof-extra-byte": replace_proof_bytes(data, lambda old: old + b"\0"),
        "proof-version": replace_proof_bytes(data, lambda old: b"\2" + old[1:]),
        "codes-changed": replace_frames(codes=frames.codes ^ 1),
        "codes-reordered": replace_frames(codes=frames.codes[::-1]),
        "offset": replace_frames(
            start_frame=frames.start_frame + proof.stream_info.frames_per_slot
        ),
        "dropout-added": replace_frames(dropout_flags=[True, *frames.dropout_flags[1:]]),
        "source": replace_proof_fields(
            data, stream=stream._replace(source="file" if stream.source != "file" else "microphone")
        ),
        "simulated": replace_proof_fields(
            data, stream=stream._replace(simulated=not stream.simulated)
        ),
        "start-time": replace_proof_fields(
            data, stream=stream._replace(stream_info_payload=later_payload)
        ),
        "signer": replace_proof_fields(data, signer=SigningKey(bytes(32)).public_key),
        "signature": replace_first_slot(signature=proof.slots[1].signature),
        "opening": replace_first_slot(opening=proof.slots[0].opening[::-1]),
        "slot-shortened": replace_first_slot(frame_indices=proof.slots[0].frame_indices[:-1]),
    }


def replace_gains(data, transform):
    """Return the excerpt `data` with the gains `transform(gains)`, and with matching samples."""
    frames = read_proof(data).frames
    frames = replace(frames, gains=transform(frames.gains))
    forged = replace_proof_fields(data, frames=frames)
    return replace_samples(forged, decode_codes(frames.codes, frames.gains))


def remove_dropouts(data):
    frames = read_proof(data).frames
    return replace_proof_fields(
        data, frames=replace(frames, dropout_flags=[False] * len(frames.codes))
    )
