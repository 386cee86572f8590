"""Helpers that build, corrupt and read bundles and key files, for tests, vectors and fuzzers."""

import errno
import hashlib
import io
import json
import os
import subprocess
import sys
import zipfile
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from edge.bundle import framing, parity
from edge.bundle.crypto import FileKeys, RecipientKey, SigningKey, wrap_file_key
from edge.bundle.reader import BundleReader
from edge.bundle.writer import BundleWriter
from edge.errors import DamagedError, InputError, LmicError, WrongKeyError
from edge.keys import container, erasure, keyfile

SIGNER = SigningKey(bytes(range(32)))
OTHER_SIGNER = SigningKey(bytes(range(1, 33)))
RECIPIENT = RecipientKey(bytes(range(96)))
PASSPHRASE = "café horse battery"
# The passphrase of the version 1 vectors, which is too short for a new key file.
VERSION_1_PASSPHRASE = "café horse"
FAST_KDF_PARAMETERS = keyfile.KdfParameters(memory_kib=8, passes=1, lanes=1)


class SampleBundle(NamedTuple):
    """A complete bundle in parts. Each record includes any parity block that follows it."""

    header_block: bytes
    records: list[bytes]
    final_record: bytes

    @property
    def data(self):
        return self.header_block + b"".join(self.records) + self.final_record

    def get_record_offset(self, index):
        return len(self.header_block) + sum(map(len, self.records[:index]))

    def reorder_records(self, *indices):
        """Return the bundle's bytes with exactly the records at `indices`, in that order."""
        return self._replace(records=[self.records[index] for index in indices]).data


def write_sample_bundle(path, payloads, signer=SIGNER, version=framing.VERSION, **header_fields):
    """Return a bundle of `payloads`. The product's writer uses `path`, which is then deleted.

    From version 3, each record's commitment is the SHA-256 of its payload.
    """
    if version < framing.VERSION:
        return _build_old_bundle(payloads, signer, version)
    end_offsets = []
    with BundleWriter(path, signer, RECIPIENT.public_key, True, **header_fields) as writer:
        end_offsets.append(path.stat().st_size)
        for payload in payloads:
            writer.append_record(payload, hashlib.sha256(payload).digest())
            end_offsets.append(path.stat().st_size)
    data = path.read_bytes()
    path.unlink()
    records = [data[start:end] for start, end in pairwise(end_offsets)]
    return SampleBundle(data[: end_offsets[0]], records, data[end_offsets[-1] :])


def _build_old_bundle(payloads, signer, version):
    """Return a bundle of version 1 or 2, which the product's writer no longer writes."""
    file_key = os.urandom(32)
    prefix = framing.make_prefix(True, os.urandom(16), signer.public_key, RECIPIENT.public_key)
    prefix = overwrite_bytes(prefix[:90], 8, bytes([version]))
    keys = FileKeys.from_file_key(file_key, prefix)
    wrapped_key = wrap_file_key(file_key, RECIPIENT.public_key, prefix)
    header = framing.Header.create_signed(prefix, wrapped_key, keys.key_commitment, signer)
    ciphertexts = [
        keys.encrypt_record(index, index == len(payloads), payload)
        for index, payload in enumerate([*payloads, b""])
    ]
    return build_signed_bundle(header, ciphertexts, signer)


def build_signed_bundle(header, ciphertexts, signer=SIGNER):
    """Return a validly signed bundle of `ciphertexts`, the last of them in the final record."""
    records, span, chain_hash = [], b"", header.chain_hash
    for index, ciphertext in enumerate(ciphertexts):
        is_final = index == len(ciphertexts) - 1
        record, chain_hash = framing.pack_record(
            header, signer, index, is_final, chain_hash, ciphertext
        )
        span += record
        if header.version == 1 and is_final:
            record = framing.make_final_padding(sum(map(len, records))) + record
        elif header.version > 1 and (is_final or len(span) >= parity.SPAN_BYTES):
            record, span = record + parity.pack_span_trailer(header, span, is_final), b""
        records.append(record)
    return SampleBundle(header.pack_blocks(), records[:-1], records[-1])


def parse_header(sample):
    return framing.Header.from_bytes(
        sample.header_block[: framing.get_header_size(sample.header_block[8])]
    )


def extract_ciphertexts(sample):
    """Return the ciphertext of each record of `sample`, including the final one."""
    header, ciphertexts = parse_header(sample), []
    for data in *sample.records, sample.final_record.lstrip(b"\0"):
        size = framing.parse_record_size(header, data[: framing.RECORD_HEADER_SIZE])
        ciphertexts.append(framing.Record.from_bytes(header, data[:size]).ciphertext)
    return ciphertexts


def flip_bit(data, offset, bit=0):
    changed = bytearray(data)
    changed[offset] ^= 1 << bit
    return bytes(changed)


def overwrite_bytes(data, offset, replacement):
    """Return `data` with `replacement` at `offset`, keeping the length of `data`."""
    return (data[:offset] + replacement + data[offset + len(replacement) :])[: len(data)]


def decrypt_bundle(bundle):
    return bundle.create_decryptor(bundle.unwrap_file_key(RECIPIENT))


def iter_indexed_records(bundle):
    """Yield the index and the payload of each authentic record."""
    for record in decrypt_bundle(bundle).iter_records():
        yield record.record_index, record.payload


def read_bundle(path):
    """Return the verdict and the authentic records, as `play --partial` would read them."""
    try:
        with BundleReader(path) as bundle:
            report = bundle.verify_signatures(SIGNER.public_key)
            records = list(iter_indexed_records(bundle)) if report.record_count else []
    except InputError as error:
        return "newer-version" if "newer" in str(error) else "not-a-bundle", []
    assert len(records) == report.record_count
    return report.verdict, records


def encrypt_test_key(arrays, passphrase=PASSPHRASE, fingerprint=""):
    return keyfile.encrypt_key_file(arrays, passphrase, fingerprint, FAST_KDF_PARAMETERS)


def is_intact_bundle(path):
    """Return whether no record of the bundle is missing, whatever its verdict."""
    with suppress(InputError), BundleReader(path) as bundle:
        return bundle.verify_signatures(SIGNER.public_key).has_all_records
    return False


def read_key(path, passphrase=PASSPHRASE):
    """Return the verdict and the arrays of the key file at `path`."""
    try:
        arrays, is_repaired = keyfile.decrypt_key_file(path, passphrase)
        return "healed" if is_repaired else "complete", arrays
    except DamagedError:
        return "damaged", {}
    except WrongKeyError:
        return "wrong-passphrase", {}
    except LmicError as error:
        return "newer-version" if "newer" in str(error) else "refused", {}


def hash_authentic_records(records):
    digest = hashlib.sha256()
    for index, payload in records:
        digest.update(index.to_bytes(4) + len(payload).to_bytes(4) + payload)
    return digest.hexdigest()


def build_key_header(**changes):
    fields = {"version": 1, **FAST_KDF_PARAMETERS._asdict(), "salt": "00" * 16, "nonce": "00" * 12}
    header = json.dumps(fields | changes).encode()
    return header.ljust(512) if changes.get("version") == 2 else header


def build_key_file(contents, header=None, passphrase=PASSPHRASE):
    """Return a key file with valid checksums and a low KDF cost, whatever `header` says."""
    header = build_key_header() if header is None else header
    key = keyfile._derive_encryption_key(passphrase, keyfile._parse_header(build_key_header(), ""))
    ciphertext = ChaCha20Poly1305(key).encrypt(bytes(12), contents, header)
    if header.startswith(b'{"version": 2,'):
        ciphertext += erasure.encode_repair_data(header + ciphertext)
    return b"".join(container.build_zip_container(header, ciphertext))


def make_failing_file_class(start, end):
    """Return a file class that fails with EIO from offset `start` to `end`, like a bad sector."""

    class FailingFile(io.FileIO):
        def read(self, size):
            if start <= self.tell() < end:
                raise OSError(errno.EIO, "Input/output error")
            return super().read(min(size, start - self.tell()) if self.tell() < start else size)

    return FailingFile


def build_npy(descr, shape, data=b""):
    text = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text + data


def build_zip(members, method=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def run_with_resource_limits(code, *arguments):
    """Run Python with 1 GB of address space and 10 s of processor time, and return its output."""
    limits = (
        "import os, resource, sys\n"
        "os.environ['OPENBLAS_NUM_THREADS'] = '1'\n"
        "resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))\n"
        "resource.setrlimit(resource.RLIMIT_CPU, (10, 10))\n"
    )
    command = [sys.executable, "-c", limits + code, *map(str, arguments)]
    root = Path(__file__).parents[2]
    process = subprocess.run(command, capture_output=True, text=True, cwd=root, timeout=300)
    assert process.returncode == 0, process.stderr
    return process.stdout
