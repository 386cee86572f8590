"""Write the test vectors, each with one fault: `python -m tests.vectors.generate DIRECTORY`.

Each expected verdict is stated here, never computed by a reader. Existing vectors are not
overwritten, because later releases must read exactly those bytes.
"""

import hashlib
import io
import json
import random
import sys
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import numpy as np

from edge.bundle import framing, parity
from tests import independent_reader
from tests.support import containers
from tests.support.containers import (
    build_key_header,
    build_npy,
    build_zip,
    flip_bit,
    overwrite_bytes,
)

# These sizes put padding before the final record.
PAYLOADS = [bytes([65 + index]) * size for index, size in enumerate([40, 0, 310, 100])]
ALL_RECORDS = 0, 1, 2, 3
# The first of these fills a span.
LONG_PAYLOADS = [b"L" * 122_880, *PAYLOADS]
# These are not complete, but miss no record. The same holds for `flip-header` and `healed` vectors.
VECTORS_WITH_ALL_RECORDS = {
    "flip-padding", "zeroed-header-sector", "repeated-record", "dropped-padding", "inserted-byte",
    "trailing-byte", "trailing-record", "trailing-final", "v2-cut-in-repair", "v2-cut-last-byte",
    "v2-trailing-byte", "v3-cut-in-repair", "v3-cut-last-byte", "v3-trailing-byte",
}  # fmt: skip
# The source and sequence number of the complete version 3 vectors.
ORIGINS = {
    "v3-complete.lmic": ("unknown", 0),
    "v3-complete-microphone.lmic": ("microphone", 1),
    "v3-complete-file.lmic": ("file", 0x01020304),
    "v3-complete-array.lmic": ("array", 2**32 - 1),
}
HEADER_FIELDS = {
    "magic": 0, "version": 8, "simulated": 9, "id": 10, "signer": 26, "recipient": 58,
    "wrapped-key": 90, "commitment": 1258, "signature": 1290, "third-copy": 3000, "zeros": 4095,
}  # fmt: skip
RECORD_FIELDS = {
    "marker": 0, "flag": 4, "length-high": 5, "length-low": 8, "index": 12, "link": 13, "crc": 45,
    "ciphertext": 49, "signature": -1,
}  # fmt: skip


def generate_v1_bundles(temporary_path):
    """Yield each vector's name, bytes, verdict and the indices of its authentic records."""
    write_sample = partial(containers.write_sample_bundle, temporary_path, version=1)
    sample, other_sample = (write_sample(PAYLOADS) for _ in range(2))
    data, get_offset, (r0, r1, r2, r3) = sample.data, sample.get_record_offset, sample.records
    final_offset, incomplete = len(data) - 129, data[: get_offset(4)]
    make_noise = random.Random(1).randbytes

    yield "complete", data, "complete", ALL_RECORDS
    yield "complete-no-records", write_sample([]).data, "complete", ()
    yield "complete-unpadded", write_sample(PAYLOADS[:1]).data, "complete", (0,)
    yield "other-signer", write_sample(PAYLOADS, containers.OTHER_SIGNER).data, "unknown-signer", ()
    yield "newer-version", data[:8] + b"\xff" + make_noise(100), "newer-version", ()
    yield "not-a-bundle", b"RIFF" + make_noise(100), "not-a-bundle", ()

    cuts = {
        "to-nothing": (0, 0), "in-magic": (5, 0), "in-first-copy": (700, 0),
        "in-second-copy": (2000, 0), "after-header": (4096, 0), "in-marker": (get_offset(2) + 2, 2),
        "in-length": (get_offset(2) + 7, 2), "in-ciphertext": (get_offset(2) + 129, 2),
        "in-signature": (get_offset(3) - 1, 2), "between-records": (get_offset(3), 3),
        "before-padding": (get_offset(4), 4), "in-padding": (final_offset - 1, 4),
        "in-final": (final_offset + 49, 4), "last-byte": (len(data) - 1, 4),
    }  # fmt: skip
    for name, (size, record_count) in cuts.items():
        yield f"cut-{name}", data[:size], "incomplete", ALL_RECORDS[:record_count]
    yield "torn-header", bytes(4096), "incomplete", ()
    yield "torn-first-record", sample.header_block + make_noise(len(r0)), "incomplete", ()
    yield "torn-zeroed-sector", overwrite_bytes(incomplete, 4608, bytes(512)), "incomplete", (0, 1)
    yield (
        "torn-garbled-sector",
        overwrite_bytes(incomplete, 4608, make_noise(512)),
        "incomplete",
        (0, 1),
    )
    yield (
        "torn-final",
        overwrite_bytes(data, final_offset, make_noise(129)),
        "incomplete",
        ALL_RECORDS,
    )
    yield (
        "dropped-write",
        overwrite_bytes(incomplete, get_offset(3), bytes(512)),
        "incomplete",
        (0, 1, 2),
    )

    for name, offset in HEADER_FIELDS.items():
        yield f"flip-header-{name}", flip_bit(data, offset, 1), "damaged", ALL_RECORDS
    for name, offset in RECORD_FIELDS.items():
        yield (
            f"flip-record-{name}",
            flip_bit(data, get_offset(2) + offset % len(r2)),
            "damaged",
            (0, 1, 3),
        )
        yield (
            f"flip-final-{name}",
            flip_bit(data, final_offset + offset % 129),
            "damaged",
            ALL_RECORDS,
        )
    yield "flip-first-record", flip_bit(data, get_offset(0) + 60), "damaged", (1, 2, 3)
    yield "flip-last-length", flip_bit(data, get_offset(3) + 6), "damaged", (0, 1, 2)
    yield "flip-padding", flip_bit(data, final_offset - 1), "damaged", ALL_RECORDS

    yield "zeroed-header-sector", overwrite_bytes(data, 0, bytes(512)), "damaged", ALL_RECORDS
    yield "zeroed-header-block", overwrite_bytes(data, 0, bytes(4096)), "damaged", ()
    yield "zeroed-record-sector", overwrite_bytes(data, 4096, bytes(512)), "damaged", (3,)
    yield "swapped-records", sample.reorder_records(0, 2, 1, 3), "damaged", (0, 2, 3)
    yield "repeated-record", sample.reorder_records(0, 1, 1, 2, 3), "damaged", ALL_RECORDS
    yield "dropped-first-record", sample.reorder_records(1, 2, 3), "damaged", (1, 2, 3)
    yield "dropped-middle-record", sample.reorder_records(0, 1, 3), "damaged", (0, 1, 3)
    yield "dropped-last-record", sample.reorder_records(0, 1, 2), "damaged", (0, 1, 2)
    yield "dropped-padding", incomplete + data[final_offset:], "damaged", ALL_RECORDS
    yield (
        "dropped-byte",
        data[: get_offset(2) + 99] + data[get_offset(2) + 100 :],
        "damaged",
        (0, 1, 3),
    )
    yield (
        "inserted-byte",
        data[: get_offset(2)] + b"\0" + data[get_offset(2) :],
        "damaged",
        ALL_RECORDS,
    )
    mixed = sample._replace(records=[r0, r1, other_sample.records[2], r3])
    yield "transplanted-record", mixed.data, "damaged", (0, 1, 3)
    yield "transplanted-final", incomplete + other_sample.final_record, "damaged", ALL_RECORDS
    yield "transplanted-header", other_sample.header_block + data[4096:], "damaged", ()
    yield "trailing-byte", data + b"\n", "damaged", ALL_RECORDS
    yield "trailing-record", data + r3, "damaged", ALL_RECORDS
    yield "trailing-final", data + data[final_offset:], "damaged", ALL_RECORDS


def generate_parity_bundles(temporary_path, version):
    """Yield the vectors that versions 2 and 3 share."""
    write_sample = partial(containers.write_sample_bundle, temporary_path, version=version)
    sample, other_sample = (write_sample(PAYLOADS) for _ in range(2))
    data, get_offset, make_noise = sample.data, sample.get_record_offset, random.Random(2).randbytes
    parity_offset = get_offset(4) + framing.get_record_overhead(version)

    yield "complete", data, "complete", ALL_RECORDS
    yield "complete-no-records", write_sample([]).data, "complete", ()
    yield "torn-header", bytes(8192), "incomplete", ()
    cuts = {
        "after-header": (8192, 0), "in-record": (get_offset(2) + 129, 2),
        "in-final": (parity_offset - 1, 4),
        "in-repair": (parity_offset + 100, 4), "last-byte": (len(data) - 1, 4),
    }  # fmt: skip
    for name, (size, record_count) in cuts.items():
        yield f"cut-{name}", data[:size], "incomplete", ALL_RECORDS[:record_count]
    for sector in range(4):
        yield (
            f"healed-sector-{sector}",
            overwrite_bytes(data, 4096 * sector, make_noise(4096)),
            "damaged",
            ALL_RECORDS,
        )
    flips = {
        "record": get_offset(2) + 60, "final": parity_offset - 1, "repair-head": parity_offset + 8,
        "repair-table": parity_offset + 13, "parity": parity_offset + 2000, "last-header": -1,
    }  # fmt: skip
    for name, offset in flips.items():
        yield f"healed-flip-{name}", flip_bit(data, offset), "damaged", ALL_RECORDS
    yield "healed-header-blocks", overwrite_bytes(data, 0, bytes(8192)), "damaged", ALL_RECORDS
    yield (
        "healed-stale-header",
        overwrite_bytes(data, 0, other_sample.header_block[:4096]),
        "damaged",
        ALL_RECORDS,
    )
    corrupt = overwrite_bytes(flip_bit(data, get_offset(2) + 60), parity_offset + 21, bytes(5120))
    yield "past-repair", corrupt, "damaged", (0, 1, 3)
    yield "dropped-middle-record", sample.reorder_records(0, 1, 3), "damaged", (0, 1, 3)
    yield "trailing-byte", data + b"\n", "damaged", ALL_RECORDS

    long_sample = write_sample(LONG_PAYLOADS)
    burst = overwrite_bytes(long_sample.data, 8192 + 122_000, make_noise(4096))
    yield "long-complete", long_sample.data, "complete", (*ALL_RECORDS, 4)
    yield "long-healed-across-repair", burst, "damaged", (*ALL_RECORDS, 4)
    yield (
        "long-unfinished",
        flip_bit(long_sample.data, 9000)[: long_sample.get_record_offset(2)],
        "damaged",
        (0, 1),
    )
    yield (
        "long-torn",
        flip_bit(long_sample.data, 131_100)[: long_sample.get_record_offset(1)],
        "incomplete",
        (0,),
    )


def generate_v3_bundles(temporary_path):
    yield from generate_parity_bundles(temporary_path, 3)
    for source in "microphone", "file", "array":
        _, sequence_number = ORIGINS[f"v3-complete-{source}.lmic"]
        sample = containers.write_sample_bundle(
            temporary_path, PAYLOADS, source=source, sequence_number=sequence_number
        )
        yield f"complete-{source}", sample.data, "complete", ALL_RECORDS
    data = sample.data
    get_offset = sample.get_record_offset
    header = containers.parse_header(sample)
    header_bytes = header.to_bytes()

    yield "newer-version", data[:8] + b"\4" + data[9:1359], "newer-version", ()
    for name, offset in {"source": 90, "number": 94}.items():
        yield f"flip-header-{name}", flip_bit(data, offset), "damaged", ALL_RECORDS
    # These edit all seven copies of the header.
    for name, (offset, value) in {"source": (90, 1), "number": (94, 7), "version": (8, 2)}.items():
        edited_header = overwrite_bytes(header_bytes, offset, bytes([value]))
        yield f"changed-{name}", data.replace(header_bytes, edited_header), "damaged", ()
    # The signing key's holder cannot relabel a recording without signing each record again.
    for name, source_code, verdict in ("resigned", 1, "incomplete"), ("invalid", 4, "damaged"):
        fields = overwrite_bytes(header_bytes[:-64], 90, bytes([source_code]))
        message = b"lmic/1 sig" + hashlib.sha256(b"lmic/1 header" + fields).digest()
        signed_header = fields + containers.SIGNER.sign_message(message)
        yield f"{name}-source", data.replace(header_bytes, signed_header), verdict, ()

    def replace_commitments(commitments):
        """Replace commitments by record index, and recompute the parity so that it repairs none."""
        edited = data
        for index, commitment in commitments.items():
            edited = overwrite_bytes(edited, get_offset(index) + 49, commitment)
        end = get_offset(4) + framing.get_record_overhead(3)
        return edited[:end] + parity.pack_span_trailer(header, edited[get_offset(0) : end], True)

    swapped = {0: sample.records[2][49:81], 2: sample.records[0][49:81]}
    yield "healed-flip-commitment", flip_bit(data, get_offset(2) + 49), "damaged", ALL_RECORDS
    yield "zeroed-commitment", replace_commitments({2: bytes(32)}), "damaged", (0, 1, 3)
    yield "swapped-commitments", replace_commitments(swapped), "damaged", (1, 3)
    yield "changed-final-commitment", replace_commitments({4: b"\1"}), "incomplete", ALL_RECORDS


def generate_commitments():
    """Yield known answers of the slot commitment, as the independent reader computes them."""
    rng = random.Random(4)
    for start_frame, frame_count, disclosed in [
        (0, 1, range(1)),
        (48, 2, range(49, 50)),
        (7, 7, range(9, 12)),
        (24, 24, range(24, 48)),
        (2**32, 37, range(2**32 + 5, 2**32 + 30)),
    ]:
        salt_key, stream = rng.randbytes(32), rng.randbytes(16) + b'\0\1\1{"mode":"exact"}'
        leaves = [
            (frame_index, rng.random() < 0.2, [rng.randrange(1 << 16) for _ in range(3)])
            for frame_index in range(start_frame, start_frame + frame_count)
        ]
        root_seed = independent_reader.derive_root_seed(salt_key, leaves)
        yield {
            "salt_key": salt_key.hex(),
            "stream": stream.hex(),
            "start_frame": start_frame,
            "dropout_flags": [flag for _, flag, _ in leaves],
            "codes": [codes for _, _, codes in leaves],
            "commitment": independent_reader.compute_commitment(salt_key, stream, leaves).hex(),
            "disclosed": [disclosed.start, disclosed.stop],
            "opening": independent_reader.open_subtree(root_seed, leaves, disclosed).hex(),
        }


def make_key_arrays():
    secrets = {"recipient": containers.RECIPIENT.to_bytes(), "signer": containers.SIGNER.public_key}
    return {name: np.frombuffer(value, np.uint8) for name, value in secrets.items()}


def generate_v2_keys():
    data = containers.encrypt_test_key(make_key_arrays(), fingerprint="0123456789abcdef")
    rng = random.Random(3)
    flipped = data
    for offset in rng.sample(range(len(data)), 100):
        flipped = flip_bit(flipped, offset, rng.randrange(8))

    yield "complete", data, "complete"
    yield (
        "other-passphrase",
        containers.encrypt_test_key(make_key_arrays(), "another passphrase"),
        "wrong-passphrase",
    )
    yield "first-sector", overwrite_bytes(data, 0, rng.randbytes(4096)), "healed"
    yield "last-sector", overwrite_bytes(data, len(data) // 4096 * 4096, bytes(4096)), "healed"
    yield "hundred-flips", flipped, "healed"
    yield "cut-in-repair", data[:-4096], "healed"
    yield "cut-in-ciphertext", data[:1000], "damaged"
    yield "past-repair", overwrite_bytes(data, 1000, bytes(len(data) - 2000)), "damaged"


def generate_v1_keys():
    """Yield each vector's name, bytes and verdict."""
    np.savez(packed := io.BytesIO(), **make_key_arrays())
    build_key = partial(containers.build_key_file, passphrase=containers.VERSION_1_PASSPHRASE)
    data = build_key(packed.getvalue())
    contents = build_zip({"a.npy": build_npy("|u1", (1,), b"a")})

    yield "complete", data, "complete"
    yield "other-passphrase", build_key(contents, passphrase="another"), "wrong-passphrase"
    yield "newer-version", build_key(contents, build_key_header(version=255)), "newer-version"
    for name, offset in {"date": 12, "header": 180, "sealed": 600, "directory": -40}.items():
        yield f"flip-{name}", flip_bit(data, offset), "damaged" if offset > 168 else "healed"
    yield "cut-to-nothing", b"", "damaged"
    yield "cut-last-byte", data[:-1], "healed"
    yield "trailing-byte", data + b"\0", "healed"
    headers = {"memory_kib": (1 << 20) + 1, "passes": 11, "lanes": 0, "salt": "00", "nonce": 7}
    for name, value in headers.items():
        yield f"bad-{name}", build_key(contents, build_key_header(**{name: value})), "damaged"
    yield (
        "huge-shape",
        build_key(build_zip({"a.npy": build_npy("<f8", (1 << 24, 1 << 23))})),
        "damaged",
    )
    yield "pickle", build_key(build_zip({"a.npy": build_npy("|O", (1,), b"N." * 4)})), "damaged"
    bzip2 = build_zip({"a.npy": build_npy("|u1", (0,))}, zipfile.ZIP_BZIP2)
    yield "bzip2", build_key(bzip2), "damaged"


def write_vectors(output_directory):
    output_directory.mkdir(parents=True, exist_ok=True)
    files, manifest = {}, {"bundles": {}, "keys": {}}
    manifest["passphrases"] = {
        "key-*": containers.VERSION_1_PASSPHRASE,
        "v2-key-*": containers.PASSPHRASE,
    }
    manifest["released_sha256"] = "over index (4 bytes, big-endian), length (4), payload of each"
    for prefix, generate_bundles, generate_keys in (
        ("", generate_v1_bundles, generate_v1_keys),
        ("v2-", partial(generate_parity_bundles, version=2), generate_v2_keys),
        # The key file has no version 3.
        ("v3-", generate_v3_bundles, tuple),
    ):
        with tempfile.TemporaryDirectory() as temporary_path:
            for name, data, verdict, indices in generate_bundles(Path(temporary_path) / "sample"):
                payloads = LONG_PAYLOADS if name.startswith("long") else PAYLOADS
                has_all_records = (
                    "healed" in name
                    or "flip-header" in name
                    or prefix + name in VECTORS_WITH_ALL_RECORDS
                )
                files[f"{prefix}{name}.lmic"] = data
                manifest["bundles"][f"{prefix}{name}.lmic"] = {
                    "verdict": verdict,
                    "whole": verdict == "complete" or has_all_records,
                    "released_sha256": containers.hash_authentic_records(
                        (n, payloads[n]) for n in indices
                    ),
                }
        for name, data, verdict in generate_keys():
            files[f"{prefix}key-{name}.npz"] = data
            manifest["keys"][f"{prefix}key-{name}.npz"] = verdict
    manifest["origins"] = ORIGINS
    commitment_lines = ",\n".join(map(json.dumps, generate_commitments()))
    files["v3-commitments.json"] = f"[\n{commitment_lines}\n]\n".encode()
    for name, data in files.items():
        if not (output_directory / name).exists():
            (output_directory / name).write_bytes(data)
    (output_directory / "manifest.json").write_text(json.dumps(manifest, indent=1) + "\n")


if __name__ == "__main__":
    write_vectors(Path(sys.argv[1]))
