"""Write the excerpt test vectors: python -m tests.excerpt_vectors.generate OUTPUT_DIRECTORY

Each vector has at most one fault. manifest.json gives its verdict under `--signer device.pub`.
"""

import json
import sys
from pathlib import Path

from edge.bundle.crypto import SigningKey, format_signer
from tests.support import excerpts
from tests.support.excerpts import build_excerpt

# The offsets in the proof of `frame_count` and `dropout_count`.
FRAME_COUNT_OFFSET, DROPOUT_COUNT_OFFSET = 73, 77


def build_vectors():
    """Return the vectors as {verdict: {name: bytes}}."""
    valid, with_dropout = build_excerpt(), build_excerpt(dropout_frames=[4, 5, 8])
    normalized = build_excerpt(normalized=True)
    # The proof's size is even with one value of the clock flag, and odd with the other.
    padded = next(
        data
        for data in (valid, build_excerpt(clock_synchronised=False))
        if len(excerpts.split_container(data)[2]) % 2
    )

    def set_count(offset, count):
        return excerpts.replace_proof_bytes(
            valid, lambda proof: proof[:offset] + count.to_bytes(4) + proof[offset + 4 :]
        )

    def split_dropout(proof):
        """Encode the frames 4 and 5 as two adjacent ranges."""
        ranges = [b"".join(index.to_bytes(8) for index in r) for r in ((4, 6), (4, 5, 5, 6))]
        proof = proof[:DROPOUT_COUNT_OFFSET] + (3).to_bytes(4) + proof[DROPOUT_COUNT_OFFSET + 4 :]
        return proof.replace(*ranges)

    forgeries = excerpts.build_forgeries(valid, build_excerpt(range(8, 16)), build_excerpt(seed=1))
    return {
        "complete": {
            "complete": valid,
            "complete-padded": padded,
            "complete-one-frame": build_excerpt(range(7, 8)),
            "complete-short-last-slot": build_excerpt(range(15, 18)),
            "complete-dropout-outside": build_excerpt(dropout_frames=[2, 11]),
            "complete-normalized": normalized,
        },
        "incomplete": {"dropout": with_dropout},
        "unknown-signer": {"other-signer": build_excerpt(signing_key=SigningKey(bytes(32)))},
        "damaged": forgeries
        | {
            "dropout-removed": excerpts.remove_dropouts(with_dropout),
            "dropout-not-canonical": excerpts.replace_proof_bytes(with_dropout, split_dropout),
            "gain-changed": excerpts.replace_gains(
                normalized, lambda gains: gains[:-1] + bytes([gains[-1] + 1])
            ),
            "gains-removed": excerpts.replace_gains(normalized, lambda _: b""),
            "gains-not-applied": excerpts.replace_samples(
                normalized, excerpts.decode_codes(excerpts.read_proof(normalized).frames.codes)
            ),
            "pad-byte": padded[:-1] + b"\1",
            "no-frames": set_count(FRAME_COUNT_OFFSET, 0),
            "huge-frame-count": set_count(FRAME_COUNT_OFFSET, 2**32 - 1),
            "huge-dropout-count": set_count(DROPOUT_COUNT_OFFSET, 2**32 - 1),
        },
    }


def write_vectors(output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    manifest = {}
    for verdict, vectors in build_vectors().items():
        for name, data in vectors.items():
            (output_directory / f"{name}.wav").write_bytes(data)
            manifest[f"{name}.wav"] = verdict
    (output_directory / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")
    (output_directory / "device.pub").write_text(format_signer(excerpts.SIGNING_KEY.public_key))


if __name__ == "__main__":
    write_vectors(Path(sys.argv[1]))
