"""Regular expressions that match the first bytes of audio files and of their tags."""

import re

ID3 = rb"ID3[\x02-\x04]\0[\0\x10\x20\x40\x80\xc0][\0-\x7f]{4}"
APE_TAG = rb"APETAGEX"
# The first frame of an MP3 that states its length.
XING = rb"\xff[\xe2-\xfb]....(?:\0{7}|\0{15}|\0{30})(?:Xing|Info)\0\0\0"
MPEG_FRAME = rb"\xff[\xe0-\xff]"
ADTS_FRAME = rb"\xff[\xf0\xf1\xf8\xf9]"
FLAC = rb"fLaC[\0\x80]\0\0\x22"
OGG = rb"OggS\0[\x02\x06]"
MATROSKA = rb"\x1a\x45\xdf\xa3.{1,40}\x42\x82"
ASF = rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11"
MP4 = rb"\0\0\0.ftyp"
# `flac --keep-foreign-metadata` stores a WAV header after the bytes "riff".
WAV = rb"RIFF(?<!riffRIFF)....WAVEfmt "
# These are too long to occur by chance, so they are safe to search for.
FILE_SIGNATURES = (XING, FLAC, OGG, MATROSKA, ASF, MP4, WAV)


def match_signature(header: bytes, *patterns: bytes) -> re.Match[bytes] | None:
    """Return the match if `header` starts with any of `patterns`."""
    return re.match(b"|".join(patterns), header, re.DOTALL)
