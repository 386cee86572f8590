"""Creates and verifies excerpts in memory, so that no audio reaches a temporary file."""

import io
from pathlib import Path

from edge.bundle.crypto import parse_signer_file
from edge.excerpt.create import prove_span, write_excerpt
from edge.excerpt.result import Excerpt
from edge.excerpt.verify import verify_excerpt_file
from edge.playback.result import Span
from edge.web.catalog import Entry


def export_excerpt(entry: Entry, span: Span) -> bytes:
    file = io.BytesIO()
    write_excerpt(prove_span(entry.path, entry.get_key(), *span)[0], file)
    return file.getvalue()


def verify_excerpt_bytes(data: bytes, signer_data: bytes | None) -> Excerpt:
    """Verify the WAV file in `data` against the device.pub in `signer_data`, if there is one."""
    signer = None if signer_data is None else parse_signer_file(signer_data, "the signer's file")
    return verify_excerpt_file(io.BytesIO(data), Path("the file"), signer)
