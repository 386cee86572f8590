"""Verifying and decrypting a bundle. Verification needs no secret, and does not import NumPy."""

import hashlib
import hmac
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

from edge.bundle import framing, scan
from edge.bundle.crypto import FileKeys, RecipientKey, compute_fingerprint, compute_sha256
from edge.bundle.framing import Header, RecordProof
from edge.bundle.source import FileSource
from edge.errors import DamagedError, IncompleteError, InputError, LmicError, WrongKeyError

Verdict = Literal["complete", "incomplete", "damaged", "unknown-signer"]

_ERROR_TYPES: dict[Verdict, type[LmicError]] = {
    "incomplete": IncompleteError,
    "damaged": DamagedError,
    "unknown-signer": WrongKeyError,
}
_DIGEST_CHUNK_BYTES = 1 << 20
_OTHER_COPY_HINT = "use another copy, if there is one"


class IntegrityReport(NamedTuple):
    """The result of verifying a bundle.

    `record_count` counts the authentic records after repair, without the final record.
    `has_all_records` means that no record is missing, up to and including the final one.
    `is_repaired` means that parity and the header's copies repair all of the damage.
    `hint`, if given, replaces the error's default hint.
    """

    verdict: Verdict
    record_count: int
    size_bytes: int
    message: str
    has_all_records: bool
    is_repaired: bool = False
    hint: str = ""

    def make_error(self) -> LmicError:
        """Return the exception for a verdict other than `complete`."""
        if self.hint:
            hint = self.hint
        elif self.is_repaired:
            hint = "`lmic-edge play` repairs it and plays all of it; check the disk that holds it"
        elif self.verdict == "unknown-signer":
            hint = "use the key or device.pub of the device that recorded it"
        elif self.has_all_records:
            hint = "`lmic-edge play --partial` plays all of it"
        elif self.record_count:
            hint = "`lmic-edge play --partial` plays what is still authentic"
        else:
            hint = _OTHER_COPY_HINT
        return _ERROR_TYPES[self.verdict](self.message, hint=hint)

    def raise_for_verdict(self) -> None:
        if self.verdict != "complete":
            raise self.make_error()


class BundleReader:
    """An open bundle file. Opening raises `InputError` for another file type or a newer version."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._source = FileSource(self.path)
        try:
            self._leading_bytes = self._source.read_bytes(0, 2 * framing.HEADER_BLOCK_SIZE)
            self._header = self._find_header()
            if self._header is None:
                self._check_file_type()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._source.close()

    @property
    def header(self) -> Header:
        """The header. Raises `IncompleteError` or `DamagedError` if no copy of it is valid."""
        if self._header is None:
            raise self._report.make_error()
        return self._header

    def verify_signatures(self, signer: bytes | None) -> IntegrityReport:
        """Verify every byte, and that the header names the public key `signer`.

        If `signer` is None, the report shows that the bundle is intact, but not who made it.
        """
        if self._header and signer is not None and signer != self._header.signer:
            actual, expected = compute_fingerprint(self._header.signer), compute_fingerprint(signer)
            return self._make_report(
                "unknown-signer", 0, f"signed by device {actual}, not {expected}"
            )
        return self._report

    def verify_ends(self, signer: bytes | None) -> IntegrityReport:
        """Verify the header and the last few spans, in time independent of the bundle's length.

        The report assumes that the records in between are intact, so read those with
        `require_consecutive`. If either end is damaged, or the bundle is of version 1, this
        returns the result of `verify_signatures`.
        """
        header = self._header
        if header and signer in (None, header.signer):
            result = scan.scan_bundle_tail(self._source, header)
            if result and (report := self._classify_scan(result)).verdict != "damaged":
                return report
        return self.verify_signatures(signer)

    def compute_file_digest(self) -> bytes:
        """Return the SHA-256 of the file as it is stored, with unreadable sectors as zeros."""
        digest = hashlib.sha256()
        for offset in range(0, self._source.size, _DIGEST_CHUNK_BYTES):
            digest.update(self._source.read_bytes(offset, _DIGEST_CHUNK_BYTES))
        return digest.digest()

    def unwrap_file_key(self, recipient_key: RecipientKey) -> bytes:
        """Return the 32-byte file key, which decrypts this bundle and no other."""
        header = self.header
        if compute_sha256(recipient_key.public_key) != header.recipient_hash:
            raise WrongKeyError(
                f"{self.path} is for key {header.recipient_fingerprint}, "
                f"but this key is {compute_fingerprint(recipient_key.public_key)}",
                hint="use the key from the calibration that was in force when it was recorded",
            )
        file_key = recipient_key.unwrap_file_key(header.wrapped_key, header.prefix)
        if file_key is None or self._derive_file_keys(file_key) is None:
            raise DamagedError(
                f"{self.path} is forged: its header was changed and signed again",
                hint=_OTHER_COPY_HINT,
            )
        return file_key

    def create_decryptor(self, file_key: bytes) -> "RecordDecryptor":
        """Return a decryptor. The signer and the verdict are left to `verify_signatures`."""
        keys = self._derive_file_keys(file_key)
        if keys is None:
            raise WrongKeyError(
                f"this key opens another bundle than {self.path}",
                hint="use the key that was granted for this bundle, or its calibration's key",
            )
        return RecordDecryptor(self, self._source, keys)

    def _derive_file_keys(self, file_key: bytes) -> FileKeys | None:
        keys = FileKeys.from_file_key(file_key, self.header.prefix)
        return (
            keys if hmac.compare_digest(keys.key_commitment, self.header.key_commitment) else None
        )

    def _find_header(self) -> Header | None:
        """Return the first valid header copy that matches record 0, or else the first valid one."""
        source, first_valid, seen_copies = self._source, None, set()
        for offset, size in framing.iter_header_locations(source.size):
            copy = source.read_bytes(offset, size)
            if copy not in seen_copies and (header := Header.from_bytes(copy)):
                # A card can return a deleted bundle's sector in place of this one's.
                if framing.parse_record_size(
                    header,
                    source.read_bytes(header.first_record_offset, framing.RECORD_HEADER_SIZE),
                ):
                    return header
                first_valid = first_valid or header
            seen_copies.add(copy)
        return first_valid

    @cached_property
    def _report(self) -> IntegrityReport:
        if self._is_truncated_in_header():
            return self._make_report("incomplete", 0, "incomplete: it ends before its first record")
        if self._header is None:
            return self._make_report("damaged", 0, "damaged or forged: its header is unreadable")
        return self._classify_scan(scan.scan_bundle(self._source, self._header))

    def _classify_scan(self, result: scan.ScanResult) -> IntegrityReport:
        """Combine `result` with the state of the header blocks into a verdict."""
        record_count, has_all_records, is_finished, damage_offset, has_original_layout = result
        is_header_damaged = not self._leading_bytes.startswith(self.header.pack_blocks())
        verdict: Verdict
        if is_header_damaged or damage_offset is not None:
            location = "in its header" if is_header_damaged else f"after byte {damage_offset}"
            verdict = "damaged"
            description = f"damaged{'' if has_all_records else ' or forged'} {location}"
        elif is_finished:
            return self._make_report("complete", record_count, "complete", has_all_records)
        else:
            verdict = "incomplete"
            description = "incomplete: the recording was interrupted or the file was cut"
        if has_all_records:
            description += ", but no audio was lost"
        else:
            description += f" (authentic records: {record_count})"
        report = self._make_report(verdict, record_count, description, has_all_records)
        return report._replace(is_repaired=has_original_layout)

    def _make_report(
        self, verdict: Verdict, record_count: int, description: str, has_all_records: bool = False
    ) -> IntegrityReport:
        return IntegrityReport(
            verdict,
            record_count,
            self._source.size,
            f"{self.path} is {description}",
            has_all_records,
        )

    def _is_truncated_in_header(self) -> bool:
        if self._header:
            return self._source.size <= self._header.first_record_offset
        return self._source.size <= 2 * framing.HEADER_BLOCK_SIZE and not self._has_first_record()

    def _has_first_record(self) -> bool:
        starts = framing.HEADER_BLOCK_SIZE, 2 * framing.HEADER_BLOCK_SIZE
        return framing.MARKER in (
            self._source.read_bytes(offset, len(framing.MARKER)) for offset in starts
        )

    def _check_file_type(self) -> None:
        """Raise `InputError` unless a file without a valid header is a damaged or cut bundle."""
        magic, version = self._leading_bytes[:8], self._leading_bytes[8:9]
        if magic == framing.MAGIC and version > bytes([framing.VERSION]):
            raise InputError(
                f"{self.path} is a bundle of version {version[0]}, newer than {framing.VERSION}",
                hint="upgrade lmic-edge",
            )
        is_unwritten = self._is_truncated_in_header() and not any(self._leading_bytes)
        if not (framing.MAGIC.startswith(magic) or is_unwritten or self._has_first_record()):
            if b"header.npy" in self._leading_bytes[:64]:
                raise InputError(
                    f"{self.path} is not a bundle, but a key",
                    hint="give each key a --psf of its own, or name their directory",
                )
            raise InputError(
                f"{self.path} is not a bundle", hint="name a .lmic file that lmic-edge recorded"
            )


class DecryptedRecord(NamedTuple):
    """An authentic record at byte `offset`. Its `proof` is None before version 3."""

    offset: int
    record_index: int
    payload: bytes
    proof: RecordProof | None
    # Whether parity changed any of its stored bytes.
    is_repaired: bool


class RecordDecryptor:
    """Decrypts a bundle's records. It is usable until its `BundleReader` is closed."""

    def __init__(self, bundle: BundleReader, source: FileSource, keys: FileKeys) -> None:
        self._bundle, self._source, self._keys = bundle, source, keys
        self.scrambler_key, self.salt_key = keys.scrambler_key, keys.salt_key

    def iter_payloads(self, start_offset: int = 0) -> Iterator[tuple[int, bytes]]:
        """Yield the offset and the payload of each record of `iter_records`."""
        return ((record.offset, record.payload) for record in self.iter_records(start_offset))

    def iter_records(
        self, start_offset: int = 0, require_consecutive: bool = False
    ) -> Iterator[DecryptedRecord]:
        """Yield each authentic record from byte `start_offset` on, except for the final one.

        After the last one, raise `DamagedError` if a signed record failed to decrypt. When reading
        from the start, also raise it if `verify_signatures` counts more: the file has changed.

        With `require_consecutive`, instead raise `DamagedError` as soon as a record is missing or
        fails to decrypt. That mode never scans the rest of the bundle.
        """
        header, decrypted_count, failed_count = self._bundle.header, 0, 0
        next_index = 0 if start_offset <= header.first_record_offset else None
        for offset, data, record in scan.iter_authentic_records(self._source, header, start_offset):
            index = record.record_index
            if require_consecutive and next_index is not None and index != next_index:
                raise self._make_damage_error(f"its record {next_index} is missing")
            next_index = index + 1
            if record.is_final:
                break
            payload = self._keys.decrypt_record(index, record.is_final, record.ciphertext)
            if payload is not None:
                decrypted_count += 1
                is_repaired = self._source.read_bytes(offset, len(data)) != data
                yield DecryptedRecord(offset, index, payload, record.proof, is_repaired)
            elif require_consecutive:
                raise self._make_damage_error(f"its record {index} cannot be decrypted")
            else:
                failed_count += 1
        if start_offset or require_consecutive:
            signed_count = decrypted_count + failed_count
        else:
            signed_count = self._bundle.verify_signatures(None).record_count
        if decrypted_count < signed_count:
            raise self._make_damage_error(
                f"only {decrypted_count} of its {signed_count} signed records can be read"
            )

    def _make_damage_error(self, cause: str) -> DamagedError:
        return DamagedError(
            f"{self._bundle.path} is damaged or forged: {cause}", hint=_OTHER_COPY_HINT
        )
