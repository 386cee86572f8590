"""Every file decodes completely, or its missing spans are reported."""

import io
import itertools
import re
import socket
import struct
from contextlib import suppress

import av
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.audio.files import read_audio
from edge.errors import IncompleteError, InputError
from tests.support.audio_files import (
    encode_audio,
    generate_sweep,
    mux_audio,
    read_samples,
    write_to_file,
)


def generate_signal(rate, seconds):
    """Return a chirp of constant level, with noise that keeps it from compressing to nothing."""
    times = np.arange(round(rate * seconds)) / rate
    hiss = np.random.default_rng(0).normal(0, 0.01, len(times))
    return 0.3 * np.sin(2000 * times + 200 * times**2) + hiss


def make_soundfile_encoder(container, subtype=None):
    return lambda seconds, rate, channels: encode_audio(
        np.tile(generate_signal(rate, seconds)[:, None], channels), rate, container, subtype
    )


def make_ffmpeg_encoder(container, codec, **options):
    return lambda seconds, rate, channels: mux_audio(
        generate_signal(rate, seconds), container, codec, rate, channels, **options
    )


ENCODERS = {
    "wav": make_soundfile_encoder("WAV"),
    "rf64": make_soundfile_encoder("RF64"),
    "w64": make_soundfile_encoder("W64"),
    "aiff": make_soundfile_encoder("AIFF"),
    "caf": make_soundfile_encoder("CAF"),
    "flac": make_soundfile_encoder("FLAC"),
    "mp3": make_soundfile_encoder("MP3"),
    "vorbis": make_soundfile_encoder("OGG", "VORBIS"),
    "opus": make_soundfile_encoder("OGG", "OPUS"),
    "aac": make_ffmpeg_encoder("adts", "aac"),
    "m4a": make_ffmpeg_encoder("ipod", "aac"),
    "fragmented": make_ffmpeg_encoder("mp4", "aac", movflags="empty_moov", frag_duration="500000"),
    "webm": make_ffmpeg_encoder("webm", "libopus", cluster_time_limit="500"),
    "browser": make_ffmpeg_encoder("webm", "libopus", live="1", cluster_time_limit="500"),
    "mp4 video": make_ffmpeg_encoder("mp4", "aac", video=True),
    "mkv video": make_ffmpeg_encoder("matroska", "flac", video=True),
}
ENDIANS = ("FILE", "LITTLE", "BIG")


def make_file(kind, seconds=1, rate=16000, channels=1):
    return ENCODERS[kind](seconds, rate, channels)


def assert_complete(decoded, seconds):
    # AAC without an edit list keeps its encoder's delay and padding.
    assert -0.01 < len(decoded) / 16000 - seconds < 0.12 * seconds
    assert decoded.std() == pytest.approx(0.21, abs=0.02)


def read_with_gaps(path):
    audio = read_audio(path, 16000)
    return np.concatenate(list(audio.iter_available_blocks())), audio.gaps


@pytest.mark.parametrize("kind", ENCODERS)
@pytest.mark.slow
def test_concatenated_files_with_different_rates_and_channels(source, kind):
    """https://github.com/libsndfile/libsndfile/issues/277"""
    first = make_file(kind)
    assert_complete(read_samples(source(first + first + make_file(kind, 1, 48000, 2))), 3)


def test_concatenated_files_with_different_formats(source):
    kinds = ["wav", "mp3", "opus", "flac", "m4a", "webm", "mp3"]
    assert len(read_samples(source(b"".join(map(make_file, kinds))))) / 16000 == pytest.approx(
        7, abs=0.05
    )


@pytest.mark.parametrize("kind", ENCODERS)
def test_zero_padding_is_ignored(source, kind):
    # With no stated length, zeros at the end of a WebM are a cut.
    padding = bytes(0 if kind == "browser" else 300)
    assert_complete(read_samples(source(bytes(5001) + make_file(kind) + padding)), 1)


@pytest.mark.parametrize(
    "kind", [kind for kind in ENCODERS if kind not in ("browser", "mkv video")]
)
def test_duration_is_known_before_decoding(tmp_path, kind):
    audio = read_audio(write_to_file(tmp_path, make_file(kind, 2) + make_file(kind)), 16000)
    assert audio.duration_seconds == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize("container", sorted(set(soundfile.available_formats()) - {"RAW", "SD2"}))
@pytest.mark.slow
def test_all_libsndfile_formats_match_libsndfile(source, container):
    compared_count = 0
    for subtype, endian in itertools.product(soundfile.available_subtypes(container), ENDIANS):
        if not soundfile.check_format(container, subtype, endian):
            continue
        try:
            data = encode_audio(generate_sweep(8000), 8000, container, subtype, endian=endian)
            expected, rate = soundfile.read(io.BytesIO(data))
        except soundfile.LibsndfileError:
            continue
        decoded, expected = read_samples(source(data)), soxr.resample(expected, rate, 16000)
        assert len(decoded) >= min(len(expected), 8000) - 1, (subtype, endian)
        count = min(len(decoded), len(expected))
        assert np.std(decoded[:count] - expected[:count]) < 0.02, (subtype, endian)
        compared_count += 1
    assert compared_count


@pytest.mark.parametrize("container", ["WAV", "WAVEX", "RF64", "W64", "AIFF", "CAF", "AU"])
@pytest.mark.parametrize("stated", [0, 8000])
def test_stale_header_sizes_are_ignored(source, container, stated):
    """https://github.com/bastibe/python-soundfile/issues/228"""
    samples = generate_sweep(16000, 2)
    early, whole = (encode_audio(part, container=container) for part in (samples[:stated], samples))
    np.testing.assert_allclose(
        read_samples(source(early + whole[len(early) :])), samples, atol=1e-4
    )


def test_concatenated_wavs_with_unknown_sizes(source):
    first, second = make_file("wav", 3), make_file("wav", 3, 48000, 2)
    assert_complete(
        read_samples(source(b"".join(w[:40] + b"\xff" * 4 + w[44:] for w in (first, second)))), 6
    )


def compute_crc(data, bits, polynomial):
    value = 0
    for byte in data:
        value ^= byte << bits - 8
        for _ in range(8):
            value = (value << 1 ^ (polynomial if value >> bits - 1 else 0)) & (1 << bits) - 1
    return value


@pytest.mark.parametrize(("bits", "code"), [(12, 2), (20, 5)])
def test_flac_with_unusual_bit_depth(source, bits, code):
    """The file is one verbatim frame, as specified in RFC 9639."""
    values = np.rint(generate_sweep(16000, 0.256) * 2 ** (bits - 1)).astype(int)
    stream_info = (16000 << 44 | bits - 1 << 36 | 4096).to_bytes(8)
    header = b"fLaC\x80\0\0\x22" + struct.pack(">HH6x", 4096, 4096) + stream_info + bytes(16)
    frame = bytes([0xFF, 0xF8, 0xC5, code << 1, 0])
    packed = int("".join(f"{value % 2**bits:0{bits}b}" for value in values), 2)
    frame += bytes([compute_crc(frame, 8, 0x07), 2]) + packed.to_bytes(512 * bits)
    decoded = read_samples(source(header + frame + compute_crc(frame, 16, 0x8005).to_bytes(2)))
    np.testing.assert_array_equal(decoded * 2 ** (bits - 1), values)


def split_ogg_pages(data):
    return [bytearray(b"OggS" + page) for page in data.split(b"OggS")[1:]]


@pytest.mark.parametrize("ends", [[], [-2, -1], [3, -1]], ids=["missing", "doubled", "early"])
@pytest.mark.slow
def test_opus_with_wrong_end_flags(source, ends):
    pages = split_ogg_pages(make_file("opus", 4))
    flagged = [pages[index] for index in ends]
    for page in pages[2:]:
        page[5] = page[5] & 3 | 4 * (page in flagged)
        page[22:26] = bytes(4)
        page[22:26] = compute_crc(page, 32, 0x04C11DB7).to_bytes(4, "little")
    assert_complete(read_samples(source(b"".join(pages))), 4)
    assert_complete(read_samples(source(b"".join(pages) * 2)), 8)


@pytest.mark.parametrize("kind", sorted(set(ENCODERS) - {"aac", "m4a", "mp4 video"}))
@pytest.mark.slow
def test_truncation_is_reported_and_audio_is_kept(source, kind):
    data = make_file(kind, 6)
    path = source(data[: len(data) * 3 // 4])
    decoded, (gap,) = read_with_gaps(path)
    assert 2.5 < gap.start_seconds == pytest.approx(len(decoded) / 16000, abs=0.01)
    assert (
        gap.duration_seconds is None
        or gap.start_seconds + gap.duration_seconds == pytest.approx(6, abs=0.05)
    )


@pytest.mark.parametrize("kind", list(ENCODERS)[5:])
@pytest.mark.parametrize("filler", [bytes(1500), b"U" * 1500], ids=["zeros", "junk"])
@pytest.mark.slow
def test_corruption_raises_after_last_block(tmp_path, kind, filler):
    data = bytearray(make_file(kind, 6))
    data[len(data) // 2 : len(data) // 2 + 1500] = filler
    seconds = 0
    with pytest.raises(IncompleteError, match=r"lacks .*\b[123]\.\d\d s") as caught:
        for block in read_audio(write_to_file(tmp_path, data), 16000):
            seconds += len(block) / 16000
    assert caught.value.exit_code == 3
    assert seconds > (2.5 if kind == "fragmented" else 5.3)


def test_missing_ogg_page_is_filled_with_silence(source):
    pages = split_ogg_pages(make_file("opus", 4))
    decoded, (gap,) = read_with_gaps(source(b"".join(pages[:3] + pages[4:])))
    assert re.fullmatch(r"(0\.9|1\.0)\d s to (1\.9|2\.0)\d s", str(gap))
    assert len(decoded) == pytest.approx(64000, abs=200) and not decoded[17000:31000].any()


def test_mp4_without_index_raises_input_error(source):
    with pytest.raises(InputError, match="index is missing"):
        read_audio(source(make_file("m4a")[:-1000]), 16000)


def test_video_without_audio_raises_input_error(source):
    with av.open(data := io.BytesIO(), "w", "mp4") as file:
        video = file.add_stream("mpeg4", 5, width=32, height=32)
        file.mux(video.encode(av.VideoFrame(32, 32, "yuv420p")) + video.encode())
    with pytest.raises(InputError, match="no audio track"):
        read_audio(source(data.getvalue()), 16000)


def test_playlists_and_urls_are_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real.mp3").write_bytes(make_file("mp3"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/real.mp3"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for text in hls.format(url), hls.format("real.mp3"), "ffconcat version 1.0\nfile real.mp3":
            (tmp_path / "list.m3u8").write_text(text)
            with pytest.raises(InputError, match="not audio"):
                read_audio(tmp_path / "list.m3u8", 16000)
        for name in url, "concat:real.mp3", "file:real.mp3":
            with pytest.raises(InputError, match="No such file"):
                read_audio(type(tmp_path)(name), 16000)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


SHORT_FILES = {kind: make_file(kind, 0.3) for kind in ENCODERS}


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    kind=st.sampled_from(list(SHORT_FILES)),
    offset=st.integers(0, 120) | st.integers(0, 9000),
    removed=st.integers(0, 8) | st.just(10**6),
    inserted=st.binary(max_size=8),
)
@pytest.mark.slow
def test_arbitrary_corruption_gives_audio_or_typed_error(
    tmp_path_factory, kind, offset, removed, inserted
):
    data = SHORT_FILES[kind][:offset] + inserted + SHORT_FILES[kind][offset + removed :]
    with suppress(InputError, IncompleteError):
        assert (
            np.abs(read_samples(write_to_file(tmp_path_factory.mktemp("audio"), data))).max() <= 1
        )


@pytest.mark.parametrize("kind", ENCODERS)
def test_truncated_header_raises_error(tmp_path, kind):
    for size in range(1, 40, 3):
        with pytest.raises((InputError, IncompleteError)):
            read_samples(write_to_file(tmp_path, SHORT_FILES[kind][:size]))
