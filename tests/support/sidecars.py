"""Builds transcripts, and sidecar files without the package's writer."""

import hashlib
import json
import struct

from edge.library.contents import Segment, Transcript, Word
from tests import independent_sidecar_reader as independent

METADATA = {
    "title": "Entretien à Besançon",
    "notes": "Line one\nLine two 🎙",
    "transcript": {"model": "small", "language": "fr", "transcribed_ms": 4500, "complete": True},
}
TEXT = " Où 𠮷 est\n l'été?\n".encode()
WORD_ROWS = [(100, 400, 0), (400, 900, 3), (1000, 1500, 5), (3000, 4250, 10)]


def make_transcript(*segment_texts, is_complete=True):
    """Split each text at "|" or before spaces. Word `j` of segment `i` starts at 10 i + j s."""
    segments = []
    for segment_index, text in enumerate(segment_texts):
        words = text.split("|") if "|" in text else [f" {word}" for word in text.split()]
        segments.append(
            Segment.from_words(
                Word(start, start + 0.5, word)
                for start, word in enumerate(words, 10 * segment_index)
            )
        )
    return Transcript.from_segments("test", "en", segments, 10 * len(segments), is_complete)


def pack_plaintext(metadata=METADATA, text=TEXT, word_rows=WORD_ROWS):
    sections = [
        metadata if isinstance(metadata, bytes) else json.dumps(metadata).encode(),
        text,
        b"".join(struct.pack(">III", *row) for row in word_rows),
    ]
    return struct.pack(">III", *map(len, sections)) + b"".join(sections)


def encrypt_plaintext(plaintext, owner_secret, bundle_id, version=1, padded_size=2**16):
    """Return a sidecar whose salt is derived from `plaintext`, so that it is reproducible."""
    header = independent.MAGIC + bytes([version]) + bundle_id + hashlib.sha256(plaintext).digest()
    cipher = independent.create_cipher(owner_secret, header)
    return header + cipher.encrypt(independent.NONCE, plaintext.ljust(padded_size, b"\0"), None)


def describe_contents(contents):
    """Convert `SidecarContents` to the independent reader's representation."""
    transcript = contents.transcript
    return {
        "title": contents.title,
        "notes": contents.notes,
        "transcript": transcript
        and {
            "model": transcript.model,
            "language": transcript.language,
            "transcribed_ms": round(transcript.transcribed_seconds * 1000),
            "complete": transcript.is_complete,
            "segments": [
                [
                    [round(start * 1000), round(end * 1000), text]
                    for start, end, text in segment.words
                ]
                for segment in transcript.segments
            ],
        },
    }
