import gzip

import numpy as np
import pytest
import soundfile
from PIL import Image

from edge.captures.files import find_shown_file, read_frames
from edge.storage.protected_files import BUNDLE_MAGIC
from models_onnx.errors import LmicError
from tests.support.captures import write_video

FRAMES = np.random.default_rng(0).integers(0, 256, (6, 40, 51), dtype=np.uint8)


def read_all_frames(path, allow_color=True):
    return np.stack(list(read_frames(path, "captured", allow_color=allow_color)))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(
    "stored",
    [
        FRAMES,
        FRAMES.astype(">u2"),
        FRAMES.astype(np.float16),
        np.asfortranarray(FRAMES, np.float64),
        FRAMES[..., None],
        np.stack([FRAMES] * 3, axis=1),
        np.stack([FRAMES] * 3 + [0 * FRAMES], axis=-1),
    ],
)
def test_array_layouts_give_equal_frames(tmp_path, save, stored):
    save(tmp_path / "a.npz", captured=stored, notes=np.array([{}]))
    assert np.array_equal(read_all_frames(tmp_path / "a.npz", allow_color=False), FRAMES)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": FRAMES}, "no array named `captured`.*images"),
        ({"captured": FRAMES[:0]}, "no frames"),
        ({"captured": FRAMES.ravel()}, "shape"),
        ({"captured": FRAMES.astype(object)}, "object"),
        ({"captured": FRAMES * 1j}, "complex"),
        ({"captured": FRAMES * np.array([1, 1, np.nan, 1, 1, 1])[:, None, None]}, "frame 2.*NaN"),
        ({"captured": np.stack([FRAMES, FRAMES, ~FRAMES], axis=-1)}, "in color"),
        ({"captured": np.zeros((0, 5000, 5000))}, "over the limit"),
    ],
)
def test_invalid_array_error_names_cause(tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(LmicError, match=cause):
        read_all_frames(tmp_path / "a.npz", allow_color=False)


def test_dataset_videos_are_paired_and_lossless(tmp_path):
    lensless = write_video(tmp_path / "lensless_measurement" / "a.mkv", FRAMES)
    assert np.array_equal(read_all_frames(lensless), FRAMES)
    with pytest.raises(LmicError, match="lensed"):
        find_shown_file(lensless)
    lensed = write_video(tmp_path / "lensed" / "a.mkv", FRAMES)
    assert find_shown_file(lensless) == lensed


@pytest.mark.parametrize("kept_fraction", [0, 0.003, 0.5, 0.8])
@pytest.mark.parametrize("name", ["a.npz", "a.npy", "a.mkv"])
def test_truncated_file_is_rejected(tmp_path, name, kept_fraction):
    np.savez(tmp_path / "a.npz", captured=FRAMES)
    np.save(tmp_path / "a.npy", FRAMES)
    write_video(tmp_path / "a.mkv", FRAMES)
    data = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(data[: int(kept_fraction * len(data))])
    with pytest.raises(LmicError, match="not a readable"):
        read_all_frames(tmp_path / name)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "GIF", "TIFF", "BMP", "WebP"])
def test_image_format_is_detected_from_content(tmp_path, image_format):
    Image.fromarray(FRAMES[0]).save(tmp_path / "a.npz", image_format)
    with pytest.raises(LmicError, match=rf"a\.npz is a {image_format} image, not an \.npz"):
        read_all_frames(tmp_path / "a.npz")


@pytest.mark.parametrize("audio_format", ["WAV", "FLAC", "Ogg"])
def test_audio_format_is_detected_from_content(tmp_path, audio_format):
    soundfile.write(tmp_path / "a", np.zeros(100), 16000, format=audio_format)
    with pytest.raises(LmicError, match=f"is an? {audio_format} .*not an .npz"):
        read_all_frames(tmp_path / "a")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"1,2,3\n4,5,6\n", "is a text file"),
        (BUNDLE_MAGIC + bytes(100), "is a recording bundle"),
        (gzip.compress(b"frames", mtime=0), "is a gzip archive"),
        (b"\0\0\0\x20ftypisom" + bytes(100), "is an MP4"),
        (b"\x01\x02\x03\x04" * 50, "not a readable .npz, .npy or .mkv file: .*01 02 03 04"),
    ],
)
def test_other_file_types_are_named(tmp_path, content, message):
    (tmp_path / "a").write_bytes(content)
    with pytest.raises(LmicError, match=message):
        read_all_frames(tmp_path / "a")
