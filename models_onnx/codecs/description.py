"""Reading and writing codec.toml, which describes a codec directory."""

import json
import re
import reprlib
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import tomli

from models_onnx.checksums import verify_packaged_file
from models_onnx.errors import ModelError

DESCRIPTION_FILENAME = "codec.toml"
DAC, DAC_24, XCODEC = PUBLISHED_CODECS = "dac-16khz", "dac-24khz", "xcodec"
# These were trained only on audio of one loudness.
NORMALIZED_CODECS = DAC, DAC_24
# A revision is the hash of a commit on the hub.
REVISION_PATTERN = re.compile("[0-9a-f]{40}")
# DAC's decoder has a receptive field of 10 frames on each side. Winograd tiles can propagate a
# rounding error about as far again.
DAC_RECEPTIVE_FIELD_FRAMES = 21
REINSTALL_HINT = (
    "reinstall lmic-edge for a built-in codec, run `lmic-edge models fetch NAME --force` for a "
    "published one, or see docs/codecs.md for one of your own"
)
# Parsing a dotted TOML key takes time and memory quadratic in its length.
_MAX_LINE_LENGTH = 1024
# Shorter frames cannot resolve the K-weighting, and longer ones cannot follow a change of level.
_NORMALIZED_FRAME_SECONDS_RANGE = 0.005, 0.1
_TYPE_NAMES: dict[object, str] = {
    str: "a quoted string",
    int: "a whole number",
    bool: "true or false",
}
# The inclusive ranges that the bundle format can store.
_FIELD_RANGES = {
    "sample_rate": (8000, 192_000),
    "hop": (1, 4096),
    "latent_size": (1, 65_536),
    "codebooks": (1, 64),
    "codebook_size": (2, 65_536),
    "reach_frames": (0, 1000),
}


@dataclass(frozen=True)
class CodecInfo:
    """A codec's parameters. The field names are the keys of codec.toml; `hop` is in samples."""

    name: str
    weights_sha256: str
    sample_rate: int
    hop: int
    latent_size: int
    codebooks: int
    codebook_size: int
    # The decoder's receptive field on each side of a frame.
    reach_frames: int
    # The minimum number of codebooks that the decoder accepts.
    fewest_codebooks: int
    # Whether the encoder's input is scaled to the loudness that DAC was trained on.
    normalize_loudness: bool = False
    # The hub commit of a published codec's weights. It is empty if unknown.
    revision: str = ""

    def __post_init__(self) -> None:
        for field in fields(self):
            if type(value := getattr(self, field.name)) is not field.type:
                expected = _TYPE_NAMES[field.type]
                raise ValueError(f"{field.name} must be {expected}, not {reprlib.repr(value)}")
        for name, (low, high) in (
            _FIELD_RANGES | {"fewest_codebooks": (1, self.codebooks)}
        ).items():
            if not low <= getattr(self, name) <= high:
                raise ValueError(f"{name} must be from {low} to {high}, not {getattr(self, name)}")
        low_seconds, high_seconds = _NORMALIZED_FRAME_SECONDS_RANGE
        frame_seconds = self.hop / self.sample_rate
        if self.normalize_loudness and not low_seconds <= frame_seconds <= high_seconds:
            raise ValueError(
                f"normalize_loudness needs a hop of {low_seconds} to {high_seconds} s, "
                f"not {frame_seconds:g} s"
            )
        if self.revision and not REVISION_PATTERN.fullmatch(self.revision):
            raise ValueError(
                f"revision must be 40 hexadecimal digits, not {reprlib.repr(self.revision)}"
            )

    @property
    def frames_per_second(self) -> float:
        return self.sample_rate / self.hop

    @property
    def code_bits(self) -> int:
        return (self.codebook_size - 1).bit_length()

    @property
    def kbps(self) -> float:
        return self.kbps_by_codebook_count[self.codebooks]

    @property
    def kbps_by_codebook_count(self) -> dict[int, float]:
        """The bit rate in kbit/s for each supported number of codebooks."""
        counts = range(self.fewest_codebooks, self.codebooks + 1)
        return {n: round(n * self.code_bits * self.frames_per_second / 1000, 3) for n in counts}

    @property
    def kbps_range_text(self) -> str:
        min_kbps = self.kbps_by_codebook_count[self.fewest_codebooks]
        return f"{min_kbps:g} to " * (min_kbps < self.kbps) + f"{self.kbps:g} kbit/s"


def read_info(directory: Path) -> CodecInfo:
    """Read and validate codec.toml in `directory`. The directory's name is the codec's name."""
    verify_packaged_file(directory / DESCRIPTION_FILENAME, REINSTALL_HINT)
    try:
        text = (directory / DESCRIPTION_FILENAME).read_text(encoding="utf-8-sig")
        if (length := max(map(len, text.split("\n")))) > _MAX_LINE_LENGTH:
            raise ValueError(
                f"a line has {length} characters, over the limit of {_MAX_LINE_LENGTH}"
            )
        values = tomli.loads(text)
        defaults = {
            "reach_frames": DAC_RECEPTIVE_FIELD_FRAMES,
            "fewest_codebooks": values.get("codebooks", 1),
            "normalize_loudness": directory.name in NORMALIZED_CODECS,
            "revision": "",
        }
        values = defaults | values | {"name": directory.name}
        field_names = {field.name for field in fields(CodecInfo)}
        if invalid_keys := sorted(field_names ^ set(values)):
            problem = "missing" if invalid_keys[0] in field_names else "unknown"
            raise ValueError(f"{invalid_keys[0]!r} is {problem}")
        return CodecInfo(**values)
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(
            f"cannot read {directory / DESCRIPTION_FILENAME}: {error}", hint=REINSTALL_HINT
        ) from error


def write_info(directory: Path, info: CodecInfo) -> None:
    lines = [f"{key} = {json.dumps(value)}\n" for key, value in asdict(info).items()]
    (directory / DESCRIPTION_FILENAME).write_text("".join(lines), encoding="utf-8")
