"""Writes the sidecar vectors: python -m tests.sidecar_vectors.generate DIRECTORY

They belong to tests/golden/v2/exact.lmic. golden.sidecar is not a generated vector: the package's
first sidecar writer produced it, and it is never rewritten.
"""

import sys
from pathlib import Path

from edge.bundle.reader import BundleReader
from edge.keys.device_key import DeviceKey
from tests.support.device import PASSPHRASE
from tests.support.sidecars import WORD_ROWS, encrypt_plaintext, pack_plaintext

BUNDLE_PATH = Path(__file__).parents[1] / "golden" / "v2" / "exact.lmic"
KEY_PATH = BUNDLE_PATH.with_name("key.npz")


def read_identity():
    """Return the owner's secret and the bundle ID."""
    with BundleReader(BUNDLE_PATH) as reader:
        return DeviceKey.from_file(KEY_PATH, PASSPHRASE).recipient, reader.header.bundle_id


def build_vectors(owner_secret, bundle_id):
    def encrypt(plaintext, **options):
        return encrypt_plaintext(plaintext, owner_secret, bundle_id, **options)

    valid = encrypt(pack_plaintext())
    other_bundle = encrypt_plaintext(pack_plaintext(), owner_secret, bytes(16))
    notes_only = {"title": "", "notes": "n", "transcript": None, "future_field": 1}
    return {
        "valid.sidecar": valid,
        "notes-only.sidecar": encrypt(pack_plaintext(notes_only, b"", [])),
        "newer-version.sidecar": encrypt(pack_plaintext(), version=2, padded_size=0),
        "empty.sidecar": b"",
        "truncated.sidecar": valid[:4096],
        "unpadded.sidecar": encrypt(pack_plaintext(), padded_size=0),
        "padding-bit-flipped.sidecar": valid[:9000] + bytes([valid[9000] ^ 1]) + valid[9001:],
        "bundle-id-replaced.sidecar": valid[:25] + other_bundle[25:],
        "offset-past-text.sidecar": encrypt(
            pack_plaintext(word_rows=[*WORD_ROWS, (5000, 5000, 18)])
        ),
    }


if __name__ == "__main__":
    for name, data in build_vectors(*read_identity()).items():
        Path(sys.argv[1], name).write_bytes(data)
