"""Writing a bundle, with an fsync after each record."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from edge.bundle import framing, parity
from edge.bundle.crypto import FILE_KEY_SIZE, FileKeys, SigningKey, wrap_file_key
from edge.bundle.framing import NO_COMMITMENT, AudioSource
from edge.errors import InputError
from edge.storage.files import create_private_file, sync_directory, translate_os_errors
from edge.storage.locks import lock_file


class _WriterState(NamedTuple):
    """The writer's progress. It is replaced in one assignment, so Ctrl-C cannot split an update."""

    record_count: int
    chain_hash: bytes
    # The records since the last parity block.
    span: bytes
    synced_size: int
    pending_bytes: bytes


class BundleWriter:
    """Creates a bundle at `path`, which must not exist.

    The header signs `source` and `sequence_number`, where 0 means that there is no number.
    As a context manager it completes the bundle, or leaves it incomplete after an exception.
    """

    def __init__(
        self,
        path: str | Path,
        signing_key: SigningKey,
        recipient_public: bytes,
        simulated: bool,
        source: AudioSource = "unknown",
        sequence_number: int = 0,
    ) -> None:
        self.path = Path(path)
        file_key = os.urandom(FILE_KEY_SIZE)
        prefix = framing.make_prefix(
            simulated,
            os.urandom(framing.BUNDLE_ID_SIZE),
            signing_key.public_key,
            recipient_public,
            source,
            sequence_number,
        )
        self._signing_key = signing_key
        self._keys = FileKeys.from_file_key(file_key, prefix)
        self.scrambler_key, self.salt_key = self._keys.scrambler_key, self._keys.salt_key
        self.header = framing.Header.create_signed(
            prefix,
            wrap_file_key(file_key, recipient_public, prefix),
            self._keys.key_commitment,
            signing_key,
        )
        self._state = _WriterState(0, self.header.chain_hash, b"", 0, self.header.pack_blocks())
        self._lock = threading.Lock()
        with translate_os_errors("write", self.path):
            self._file = create_private_file(self.path)
            try:
                # `sync` skips a bundle while it is locked.
                lock_file(self._file)
                self._write_pending()
                sync_directory(self.path.parent)
            except BaseException:
                self.close_incomplete()
                self.path.unlink()
                raise

    def append_record(self, payload: bytes, commitment: bytes = NO_COMMITMENT) -> None:
        """Encrypt, sign, write and fsync one record, with the slot `commitment` if it has one.

        If the write fails or is interrupted, the record stays queued, and the next `append_record`
        or `close` writes the same bytes again. Thus no nonce is reused, and a bundle that lacks the
        record is never complete. Do not append `payload` a second time.
        """
        if len(payload) > framing.MAX_PAYLOAD_BYTES:
            raise InputError(
                f"a record of {len(payload):,} bytes is over the limit of "
                f"{framing.MAX_PAYLOAD_BYTES:,}",
                hint="record smaller measurements",
            )
        if len(commitment) != len(NO_COMMITMENT):
            raise ValueError(f"a commitment has {len(NO_COMMITMENT)} bytes, not {len(commitment)}")
        with self._lock:
            self._queue_record(payload, commitment, is_final=False)
            self._write_pending()

    def close(self) -> None:
        """Write the final record. The file is closed even if that fails."""
        with self._lock:
            if self._file.closed:
                return
            try:
                # Sync first, so that a power cut cannot leave a final record after a torn one.
                self._write_pending()
                self._queue_record(b"", NO_COMMITMENT, is_final=True)
                self._write_pending()
            finally:
                self.close_incomplete()

    def close_incomplete(self) -> None:
        """Close the file without writing the final record."""
        with suppress(OSError):
            self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type is None:
            self.close()
        else:
            self.close_incomplete()

    def _queue_record(self, payload: bytes, commitment: bytes, is_final: bool) -> None:
        record_index, chain_hash, span, synced_size, pending_bytes = self._state
        ciphertext = self._keys.encrypt_record(record_index, is_final, payload)
        record, chain_hash = framing.pack_record(
            self.header,
            self._signing_key,
            record_index,
            is_final,
            chain_hash,
            ciphertext,
            commitment,
        )
        span, pending_bytes = span + record, pending_bytes + record
        if is_final or len(span) >= parity.SPAN_BYTES:
            span, pending_bytes = (
                b"",
                pending_bytes + parity.pack_span_trailer(self.header, span, is_final),
            )
        self._state = _WriterState(record_index + 1, chain_hash, span, synced_size, pending_bytes)

    def _write_pending(self) -> None:
        synced_size, pending_bytes = self._state.synced_size, self._state.pending_bytes
        if not pending_bytes:
            return
        with translate_os_errors("write", self.path):
            self._file.seek(synced_size)
            unwritten = memoryview(pending_bytes)
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
            os.fsync(self._file.fileno())
        self._state = self._state._replace(
            synced_size=synced_size + len(pending_bytes), pending_bytes=b""
        )
