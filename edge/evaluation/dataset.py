"""Reading of a partition of the LenslessMic dataset, or of one .npz file of pairs.

A partition has these files:

    audio/NAME.flac, audio/NAME.txt      the source audio and its transcript (optional)
    CODEC/lensed/NAME.mkv                min-max normalized latent frames, never grouped
    CODEC/lensed/NAME_{min,max}_vals.pth the range of each frame (optional)
    CODEC/lensless_TAG/NAME.mkv          the captures, one for each group of frames
    CODEC/lensless_TAG/NAME.txt          the mask's label (absent if all share one mask)
"""

import hashlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from calibration.signals.tiling import FrameTiling
from edge.audit.text_files import read_lines
from edge.captures.files import read_frames
from edge.errors import InputError
from edge.storage.files import open_regular_file
from models_onnx.arrays import Floats

CAPTURE_DIRECTORY_PREFIX = "lensless_"
_GROUP_PATTERN = re.compile(r"_group_([1-9])_([1-9])_(\d{1,2})_(\d{1,2})(?:_|$)")
_COPY_HINT = "download that file of the dataset again"
# A file of pairs is one utterance. This fraction of its frames is fitted, and the rest are scored.
_FITTED_FRACTION = 0.8


@dataclass(frozen=True)
class Utterance:
    """The files of one utterance. Nothing is read until a method is called."""

    name: str
    mask_label: str
    shown_path: Path
    captured_path: Path
    tiling: FrameTiling
    audio_path: Path | None = None
    # The frames of the files that belong to this utterance. Only files of pairs are split.
    start_frame: int = 0
    end_frame: int | None = None

    @property
    def range_paths(self) -> list[Path]:
        return [self.shown_path.with_name(f"{self.name}_{end}_vals.pth") for end in ("min", "max")]

    @property
    def has_audio(self) -> bool:
        """Whether the files exist that the audio metrics need."""
        return self.audio_path is not None and any(path.exists() for path in self.range_paths)

    def read_shown_frames(self) -> Floats:
        """Return the ungrouped frames (count, rows, columns), as levels from 0 to 255."""
        frames = read_frames(self.shown_path, "shown", allow_color=False)
        shown = np.stack(list(frames))
        return (shown if shown.max() > 1 else 255 * shown)[self.start_frame : self.end_frame]

    def count_pictures(self) -> int:
        return math.ceil(len(self.read_shown_frames()) / self.tiling.frame_count)

    def iter_pairs(self) -> Iterator[tuple[Floats, Floats]]:
        """Yield each displayed picture (levels from 0 to 255) with its capture."""
        pictures = self.tiling.tile_frames(self.read_shown_frames())
        captures = read_frames(self.captured_path, "captured", allow_color=True)
        capture_count = 0
        for capture in islice(captures, self.start_frame, self.end_frame):
            if capture_count < len(pictures):
                yield pictures[capture_count], capture
            capture_count += 1
        if capture_count != len(pictures):
            raise InputError(
                f"{self.captured_path} has {capture_count} captures, but {self.shown_path} gives "
                f"{len(pictures)} pictures of {self.tiling.rows}x{self.tiling.columns} frames",
                hint=_COPY_HINT,
            )

    def read_ranges(self, frame_count: int) -> Floats | None:
        """Return each frame's (minimum, maximum) latent value, or None without those files."""
        if not any(path.exists() for path in self.range_paths):
            return None
        return np.stack([_read_scalars(path, frame_count) for path in self.range_paths], axis=1)


@dataclass(frozen=True)
class CaptureSet:
    """The utterances of one CODEC/lensless_TAG directory, or the two parts of a file of pairs."""

    name: str
    # The name of the CODEC directory. Empty for a file of pairs.
    codec_directory_name: str
    tiling: FrameTiling
    utterances: Sequence[Utterance]

    @property
    def is_pairs_file(self) -> bool:
        return not self.codec_directory_name

    @property
    def group(self) -> int | str:
        """G, or "ROWSxCOLUMNS" for a grouping that is not square."""
        rows, columns = self.tiling.rows, self.tiling.columns
        return rows if rows == columns else f"{rows}x{columns}"

    def compute_fingerprint(self) -> str:
        """Return a hash of the mask labels, and of the path, size and mtime of every input file."""
        digest = hashlib.sha256()
        for item in self.utterances:
            paths = [item.shown_path, item.captured_path, *item.range_paths]
            paths += (
                [item.audio_path, item.audio_path.with_suffix(".txt")] if item.audio_path else []
            )
            for path in filter(Path.exists, paths):
                stat = path.stat()
                digest.update(
                    ascii((item.mask_label, path, stat.st_size, stat.st_mtime_ns)).encode()
                )
        return digest.hexdigest()

    def group_by_mask(self) -> dict[str, list[Utterance]]:
        by_mask: dict[str, list[Utterance]] = {}
        for utterance in self.utterances:
            by_mask.setdefault(utterance.mask_label, []).append(utterance)
        return by_mask


def find_capture_sets(path: Path) -> list[CaptureSet]:
    """Return the capture sets at `path`, or an empty list if it is not such a dataset.

    `path` is a partition, one of its CODEC or lensless_TAG directories, an .npz file of pairs, or a
    directory that contains pairs.npz.
    """
    pairs_path = path if path.is_file() else path / "pairs.npz"
    if pairs_path.is_file():
        return [_read_pairs_file(pairs_path)]
    path, pattern = path.resolve(), f"{CAPTURE_DIRECTORY_PREFIX}*/"
    candidates = [*path.glob(pattern), *path.glob(f"*/{pattern}")]
    if path.name.startswith(CAPTURE_DIRECTORY_PREFIX):
        candidates.append(path)
    capture_sets = map(_read_capture_directory, sorted(candidates))
    return [capture_set for capture_set in capture_sets if capture_set.utterances]


def _read_pairs_file(path: Path) -> CaptureSet:
    """Split the file into two utterances: the frames to fit, and the frames to score."""
    whole = Utterance(path.stem, "", path, path, FrameTiling())
    fitted_count = round(_FITTED_FRACTION * len(whole.read_shown_frames()))
    parts = replace(whole, end_frame=fitted_count), replace(whole, start_frame=fitted_count)
    return CaptureSet(path.name, "", whole.tiling, parts)


def _read_capture_directory(directory: Path) -> CaptureSet:
    tiling = FrameTiling()
    if match := _GROUP_PATTERN.search(directory.name):
        tiling = FrameTiling(*map(int, match.groups()))
    elif "group" in directory.name:
        raise InputError(
            f"cannot read the grouping from the name of {directory}",
            hint="end it in _group_ROWS_COLUMNS_ROWGAP_COLUMNGAP, such as _group_2_2_0_0",
        )
    codec_directory, utterances = directory.parent, []
    for captured_path in sorted(directory.glob("[!.]*.mkv")):
        name, label_path = captured_path.stem, captured_path.with_suffix(".txt")
        shown_path = codec_directory / "lensed" / captured_path.name
        if not shown_path.is_file():
            raise InputError(
                f"{captured_path} has no shown frames: {shown_path} is missing", hint=_COPY_HINT
            )
        mask_label = "".join(read_lines(label_path)).strip() if label_path.is_file() else ""
        audio_paths = (
            codec_directory.parent / "audio" / f"{name}{suffix}" for suffix in (".flac", ".wav")
        )
        audio_path = next(filter(Path.is_file, audio_paths), None)
        utterances.append(
            Utterance(name, mask_label, shown_path, captured_path, tiling, audio_path)
        )
    return CaptureSet(
        f"{codec_directory.name}/{directory.name}", codec_directory.name, tiling, utterances
    )


def _read_scalars(path: Path, expected_count: int) -> Floats:
    """Read a `torch.save` of a list of one-element tensors, without executing its pickle."""
    import torch

    with open_regular_file(path) as file:
        try:
            tensors = torch.load(file, map_location="cpu", weights_only=True)
            values = np.array([float(tensor) for tensor in tensors], np.float32)
        except Exception as error:  # The errors of torch.load share no narrower base class.
            raise InputError(
                f"{path} is not a saved list of one-element tensors, and nothing else is loaded",
                hint=_COPY_HINT,
            ) from error
    if len(values) != expected_count or not np.isfinite(values).all():
        raise InputError(
            f"{path} has {np.isfinite(values).sum()} finite values, but its utterance has "
            f"{expected_count} frames",
            hint=_COPY_HINT,
        )
    return values
