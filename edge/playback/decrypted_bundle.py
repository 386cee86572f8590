"""A bundle that is verified and opened with a key, and read record by record."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest

from edge.bundle.crypto import RecipientKey, compute_fingerprint
from edge.bundle.reader import BundleReader, DecryptedRecord, IntegrityReport
from edge.bundle.records import (
    Exposure,
    FallbackRecord,
    Payload,
    Slot,
    StreamInfo,
    decode_payload,
    make_malformed_error,
)
from edge.errors import DamagedError, InputError, ModelError
from edge.keys.device_key import DeviceKey
from edge.keys.grant import Grant
from edge.link.modes import LinkMode, get_mode_class
from edge.link.payload import CodePacking
from edge.link.receivers import Receiver
from edge.link.scrambler import Scrambler
from edge.playback.codec_cache import CodecCache
from edge.playback.signers import Signer, check_signatures
from models_onnx.codecs.catalog import BUILT_IN_CODECS, format_install_hint, require_installed
from models_onnx.codecs.runtime import Codec

# A search for an offset stops at this interval, which is about the size of one block.
_SEEK_RESOLUTION_BYTES = 1 << 16
# This index is past the last block of any recording.
END_BLOCK_INDEX = 1 << 32
# Hashes of different weights differ in about 60 of 64 digits, so this many indicate corruption.
_MAX_CORRUPT_HASH_DIGITS = 8


class DecryptedBundle:
    """A verified bundle, whose records are decrypted with `key` as they are read.

    A verdict other than `complete` raises, unless `partial` is set and some record is authentic. A
    fully repaired bundle counts as complete. `signer` replaces the key's enrolled device as the
    required signer. `warnings` lists what was accepted although it is irregular.

    Without `verify_all`, the constructor verifies only the header and the end of the file. Other
    records are authenticated when they are read. The first one that is missing or damaged starts a
    scan of the whole file, whose verdict replaces `report` and raises as it would have here.
    """

    def __init__(
        self,
        bundle: BundleReader,
        key: DeviceKey,
        partial: bool = False,
        codec_cache: CodecCache | None = None,
        signer: Signer | None = None,
        verify_all: bool = True,
    ) -> None:
        self.path, self._reader, self._key = bundle.path, bundle, key
        self._allows_partial, self._is_scanned = partial, verify_all
        self.compute_file_digest = bundle.compute_file_digest
        self.codec_cache = codec_cache or CodecCache()
        self.warnings: list[str] = []
        self._accept_report(check_signatures(bundle, key, signer, verify_all))
        self.header = bundle.header
        self.signed_by_enrolled_device = self.header.signer == key.signer
        if not self.signed_by_enrolled_device:
            self.warnings.append(
                f"{self.path} is signed by device {compute_fingerprint(self.header.signer)}, "
                f"not by the enrolled device {compute_fingerprint(key.signer)}, "
                "so its origin is not authenticated"
            )
        if grant := Grant.from_key(key):
            self.file_key = grant.file_key
        else:
            self.file_key = bundle.unwrap_file_key(RecipientKey.from_bytes(key.recipient))
        self._decryptor = bundle.create_decryptor(self.file_key)
        self.scrambler = Scrambler(self._decryptor.scrambler_key)
        self.salt_key = self._decryptor.salt_key
        candidates = (
            (payload, record.payload)
            for payload, record in self._read_records(0)
            if isinstance(payload, StreamInfo)
        )
        if (first := next(candidates, None)) is None:
            raise make_malformed_error() if self.is_intact else self.report.make_error()
        self.stream_info, self.stream_info_payload = first

    def _accept_report(self, report: IntegrityReport) -> None:
        """Store `report`, and raise if its verdict does not allow playback."""
        if report.is_repaired:
            if (warning := f"{report.message}: the damage was repaired") not in self.warnings:
                self.warnings.append(warning)
            report = report._replace(verdict="complete")
        self.report = report
        if not (self._allows_partial and report.record_count):
            report.raise_for_verdict()

    @property
    def is_intact(self) -> bool:
        return self.report.verdict == "complete"

    @cached_property
    def mode(self) -> LinkMode:
        stream_info = self.stream_info
        try:
            mode = get_mode_class(stream_info.mode, stream_info.group)(
                self._key.settings,
                CodePacking(stream_info.codebooks, stream_info.code_bits),
                lambda: self.codec,
                stream_info.group,
            )
        except InputError as error:
            raise make_malformed_error() from error
        if mode.frames_per_slot != stream_info.frames_per_slot:
            raise make_malformed_error()
        return mode

    @cached_property
    def receiver(self) -> Receiver:
        return self.mode.make_receiver(self._key, self.scrambler)

    @cached_property
    def codec(self) -> Codec:
        stream_info = self.stream_info
        require_installed(stream_info.codec, stream_info.codec_revision)
        codec = self.codec_cache.get_codec(stream_info.codec).with_codebooks(stream_info.codebooks)
        self._check_codec_hashes(codec)
        if (codec.info.sample_rate, codec.info.hop, CodePacking.from_codec_info(codec.info)) != (
            stream_info.sample_rate,
            stream_info.hop,
            CodePacking(stream_info.codebooks, stream_info.code_bits),
        ):
            raise make_malformed_error()
        return codec

    def _check_codec_hashes(self, codec: Codec) -> None:
        """Raise `ModelError` unless `codec` is the one that the recorder used.

        A built-in codec verifies its own files. If the recorder had the same weights but stored
        another hash, the recorder's copy was corrupt, which only adds a warning.
        """
        stream_info, name = self.stream_info, codec.info.name
        subject, recorded, local = "weights", stream_info.codec_sha256, codec.info.weights_sha256
        differing_digits = sum(a != b for a, b in zip_longest(recorded, local))
        if not differing_digits and stream_info.decoding_sha256:
            subject, recorded = "files", stream_info.decoding_sha256
            local = codec.compute_decoding_sha256(get_mode_class(stream_info.mode).codec_files)
        if recorded == local:
            return
        message = (
            f"{self.path} was made with other {subject} of codec {name} than this machine has "
            f"({recorded[:12]!r}, not {local[:12]!r})"
        )
        if name not in BUILT_IN_CODECS or differing_digits > _MAX_CORRUPT_HASH_DIGITS:
            raise ModelError(message, hint=format_install_hint(name, stream_info.codec_revision))
        self.warnings.append(
            f"{message}: the recorder's copy is damaged, so reinstall lmic-edge on the recorder"
        )

    def iter_payloads(self, first_block: int = 0) -> Iterator[Payload]:
        """Yield the payloads in order, starting at or before the block `first_block`."""
        return (payload for payload, _ in self.iter_records(first_block))

    def iter_records(self, first_block: int) -> Iterator[tuple[Payload, DecryptedRecord]]:
        """Yield the same payloads as `iter_payloads`, each with its record."""
        for payload, record in self._read_records(self._find_offset_before(first_block)):
            if isinstance(payload, StreamInfo) and payload != self.stream_info:
                raise DamagedError(
                    f"{self.path} is signed, but its descriptions disagree",
                    hint="treat the device's signing key as leaked",
                )
            yield payload, record

    def _find_offset_before(self, block_index: int) -> int:
        """Return a byte offset that is shortly before every record of the block `block_index`."""
        size_bytes = self.report.size_bytes
        if block_index == END_BLOCK_INDEX:
            # The last slot is normally near the end, where exponential search finds it at once.
            distance = _SEEK_RESOLUTION_BYTES // 4
            while distance < size_bytes and self._read_next_slot(size_bytes - distance) is None:
                distance *= 2
            return max(size_bytes - distance, 0)
        # Version 1 stores a long dropout only where it begins, so it is read from the start.
        low, high = 0, size_bytes if block_index and self.header.version > 1 else 0
        while high - low > _SEEK_RESOLUTION_BYTES:
            middle = (low + high) // 2
            slot = self._read_next_slot(middle)
            low, high = (middle, high) if slot and slot.block_index < block_index else (low, middle)
        return low

    def _read_next_slot(self, offset: int) -> Slot | None:
        """Return the first slot from byte `offset` on. Missing records here start no scan."""
        payloads = (decode_payload(r.payload) for r in self._iter_available_records(offset))
        return next((p.slot for p in payloads if isinstance(p, Exposure | FallbackRecord)), None)

    def _read_records(self, start_offset: int) -> Iterator[tuple[Payload, DecryptedRecord]]:
        """Yield the payloads of known types from byte `start_offset` on, with their records."""
        for record in self._iter_verified_records(start_offset):
            if (payload := decode_payload(record.payload)) is not None:
                yield payload, record

    def _iter_verified_records(self, start_offset: int) -> Iterator[DecryptedRecord]:
        """Yield the authentic records, and ensure that `report` covers any that are skipped."""
        next_index = 0
        if not self._is_scanned:
            with suppress(DamagedError):
                for record in self._decryptor.iter_records(start_offset, require_consecutive=True):
                    if record.is_repaired:
                        break
                    start_offset, next_index = record.offset, record.record_index + 1
                    yield record
                else:
                    return
            self._accept_report(self._reader.verify_signatures(None))
            self._is_scanned = True
        records = self._iter_available_records(start_offset)
        yield from (record for record in records if record.record_index >= next_index)

    def _iter_available_records(self, start_offset: int) -> Iterator[DecryptedRecord]:
        """Yield the authentic records from byte `start_offset` on, and skip the missing ones."""
        try:
            yield from self._decryptor.iter_records(start_offset)
        except DamagedError:
            # Any other verdict already reports damage.
            if self.is_intact:
                raise
