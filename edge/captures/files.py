"""Streaming readers of gray frames in .npz, .npy and the LenslessMic dataset's .mkv files."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from edge.captures.formats import ACCEPTED_FORMATS, detect_capture_format
from edge.errors import CalibrationError
from edge.storage.files import open_regular_file, translate_os_errors
from edge.storage.npz import translate_array_errors
from models_onnx.arrays import Floats
from models_onnx.npz import NotPlainError, open_archive, read_header, read_values

MAX_FRAME_PIXELS = 1 << 24
# An array in Fortran order cannot be streamed, so it is read whole, up to this size.
_MAX_FORTRAN_ORDER_BYTES = 1 << 31
_CHANNEL_COUNTS = (1, 3, 4)
_MAX_PIXEL_VALUE = 1e12
_SHAPE_HINT = "give real numbers shaped (frames, rows, columns), with or without a color axis"
type _Frames = Iterator[NDArray[Any]]


def read_frames(path: Path, array_name: str, *, allow_color: bool) -> Iterator[Floats]:
    """Yield the file's frames as float32 arrays of shape (rows, columns).

    `array_name` selects the array of an .npz file. Color frames are averaged if `allow_color`, and
    otherwise rejected.
    """
    frame_count = 0
    for frame_count, frame in enumerate(_read_raw_frames(path, array_name), 1):
        description = f"frame {frame_count - 1} of `{array_name}` in {path}"
        if frame.ndim == 3:
            frame = (np.moveaxis(frame, -1, 0) if frame.shape[-1] in _CHANNEL_COUNTS else frame)[:3]
            if not allow_color and (frame > frame[0]).any() | (frame < frame[0]).any():
                raise CalibrationError(f"{description} is in color", hint="show gray frames")
            frame = frame.mean(axis=0, dtype=np.float64)
        if not np.abs(frame, dtype=np.float64).max() < _MAX_PIXEL_VALUE:
            raise CalibrationError(
                f"{description} holds NaN, infinity or a magnitude of {_MAX_PIXEL_VALUE:g} or more",
                hint="repair or drop that frame",
            )
        yield frame.astype(np.float32)
    if not frame_count:
        raise CalibrationError(
            f"`{array_name}` in {path} has no frames", hint="check how it was saved"
        )


def find_shown_file(captures_path: Path) -> Path:
    """Return the path of the shown frames that belong to `captures_path`.

    An .npz file holds both arrays. The dataset stores `lensed/NAME.mkv` next to
    `lensless_*/NAME.mkv`.
    """
    if detect_capture_format(captures_path) == "npz":
        return captures_path
    lensed_path = captures_path.absolute().parent.parent / "lensed" / captures_path.name
    if not lensed_path.is_file() or lensed_path.samefile(captures_path):
        raise CalibrationError(
            f"{captures_path} is not an .npz file of pairs, and no "
            f"lensed/{captures_path.name} lies beside its directory",
            hint="name the frames that were shown with --shown",
        )
    return lensed_path


def write_npy_header(file: IO[bytes], shape: tuple[int, ...]) -> None:
    """Write the header of a float32 array at offset 0.

    NumPy pads it to the same length for any frame count, so it can be rewritten after the data.
    """
    file.seek(0)
    header = {"descr": np.dtype(np.float32).str, "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(file, header)


def _read_raw_frames(path: Path, array_name: str) -> _Frames:
    capture_format = detect_capture_format(path)
    parse_errors = translate_array_errors(str(path), ACCEPTED_FORMATS)
    with open_regular_file(path) as file, translate_os_errors("read", path), parse_errors:
        if capture_format == "mkv":
            yield from _read_mkv_frames(file, path)
        elif capture_format == "npy":
            yield from _read_npy_frames(file, str(path))
        else:
            yield from _read_npz_frames(file, path, array_name)


def _read_npz_frames(file: BinaryIO, path: Path, array_name: str) -> _Frames:
    with open_archive(file) as members:
        if array_name not in members:
            raise CalibrationError(
                f"{path} has no array named `{array_name}`; it holds {list(members)[:8]}",
                hint="save it with numpy.savez(path, shown=..., captured=...)",
            )
        with members[array_name].open() as stream:
            yield from _read_npy_frames(stream, f"`{array_name}` in {path}")


def _read_npy_frames(stream: IO[bytes], description: str) -> _Frames:
    try:
        header = read_header(stream, description)
    except NotPlainError as error:
        raise CalibrationError(
            f"{description} holds objects or records, not plain numbers", hint=_SHAPE_HINT
        ) from error
    frame_count, *frame_shape = header.shape if len(header.shape) > 2 else (1, *header.shape)
    is_frame_shape = len(frame_shape) == 2 or (
        len(frame_shape) == 3 and {frame_shape[0], frame_shape[2]} & {*_CHANNEL_COUNTS}
    )
    if header.dtype.kind not in "biuf" or not is_frame_shape or min(frame_shape) < 1:
        raise CalibrationError(
            f"{description} is {header.dtype} of shape {header.shape}", hint=_SHAPE_HINT
        )
    _check_frame_size(math.prod(sorted(frame_shape)[-2:]), description)
    if header.order == "C":
        yield from (
            read_values(stream, replace(header, shape=tuple(frame_shape)))
            for _ in range(frame_count)
        )
    elif header.data_bytes <= _MAX_FORTRAN_ORDER_BYTES:
        yield from read_values(stream, replace(header, shape=(frame_count, *frame_shape)))
    else:
        raise CalibrationError(
            f"{description} is in Fortran order and over the limit of "
            f"{_MAX_FORTRAN_ORDER_BYTES:,} bytes",
            hint="save numpy.ascontiguousarray of it",
        )


def _read_mkv_frames(file: IO[bytes], path: Path) -> _Frames:
    import av

    try:
        with av.open(file, "r", format="matroska") as container:
            if not container.streams.video:
                raise ValueError("it holds no video")
            stream, seconds = container.streams.video[0], 0.0
            _check_frame_size(stream.codec_context.width * stream.codec_context.height, str(path))
            for frame in container.decode(stream):
                seconds = frame.time or seconds
                yield frame.to_ndarray(format="gray")
            # A truncated Matroska file decodes without error, but its header has the full duration.
            missing_seconds = (container.duration or 0) / av.time_base - seconds
            if (
                len(container.streams) == 1
                and missing_seconds * float(stream.guessed_rate or 0) > 1.5
            ):
                raise EOFError("it ends early")
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from error


def _check_frame_size(pixel_count: int, description: str) -> None:
    if pixel_count > MAX_FRAME_PIXELS:
        raise CalibrationError(
            f"the frames of {description} have {pixel_count:,} pixels, over the "
            f"limit of {MAX_FRAME_PIXELS:,}",
            hint="scale them down",
        )
