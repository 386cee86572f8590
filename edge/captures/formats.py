"""Detection of a capture file's format from its magic number."""

import re
from pathlib import Path
from typing import Literal

from edge.errors import CalibrationError, DamagedError
from edge.storage.files import open_regular_file, translate_os_errors
from edge.storage.protected_files import BUNDLE_MAGIC

type CaptureFormat = Literal["npz", "npy", "mkv"]

ACCEPTED_FORMATS = ".npz, .npy or .mkv"
_HEADER_BYTES = 64
_MAGIC_NUMBERS: dict[bytes, CaptureFormat] = {
    b"PK": "npz",
    b"\x93NUM": "npy",
    b"\x1aE\xdf\xa3": "mkv",
}
# Patterns that match the header of common unsupported files. They only improve the error message.
_UNSUPPORTED_FORMATS = {
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image",
    rb"GIF8": "a GIF image",
    rb"II[*+]\0|MM\0[*+]": "a TIFF image",
    rb"BM.{4}\0{4}": "a BMP image",
    rb"RIFF.{4}WEBP": "a WebP image",
    rb"P[1-6]\s": "a Netpbm image",
    rb"RIFF.{4}AVI ": "an AVI video",
    rb".{4}ftyp": "an MP4, MOV or HEIF file",
    rb"(RIFF|RF64).{4}WAVE": "a WAV audio file",
    rb"fLaC": "a FLAC audio file",
    rb"ID3": "an MP3 audio file",
    rb"OggS": "an Ogg media file",
    rb"\x89HDF": "an HDF5 file",
    rb"MATLAB": "a MATLAB file",
    rb"\x80[\x02-\x05]": "a Python pickle",
    rb"%PDF": "a PDF document",
    rb"\x1f\x8b": "a gzip archive",
    re.escape(BUNDLE_MAGIC): "a recording bundle",
    rb"(\xef\xbb\xbf)?[\s -~]+\Z": "a text file",
}


def detect_capture_format(path: Path) -> CaptureFormat:
    """Return the format of the file at `path`, judged by its content and not by its suffix.

    Raise `CalibrationError` for a known unsupported format, and `DamagedError` for an unknown one.
    """
    with open_regular_file(path) as file, translate_os_errors("read", path):
        header = file.read(_HEADER_BYTES)
    for magic, capture_format in _MAGIC_NUMBERS.items():
        if header.startswith(magic):
            return capture_format
    hint = "save the frames with numpy.save as one array of shape (frames, rows, columns)"
    for pattern, description in _UNSUPPORTED_FORMATS.items():
        if re.match(pattern, header, re.DOTALL):
            raise CalibrationError(
                f"{path} is {description}, not an {ACCEPTED_FORMATS} file", hint=hint
            )
    reason = f"it starts with the bytes {header[:8].hex(' ')}" if header else "it is empty"
    raise DamagedError(
        f"{path} is not a readable {ACCEPTED_FORMATS} file: {reason}",
        hint=f"copy it again, or {hint}",
    )
