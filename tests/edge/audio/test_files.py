import io
import signal
import stat
import struct
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from edge.audio.files import read_audio, write_audio
from edge.errors import InputError, LmicError
from tests.support.audio_files import (
    encode_audio,
    generate_sweep,
    mux_audio,
    read_samples,
    write_to_file,
    write_to_pipe,
)


@pytest.mark.parametrize(
    ("container", "subtype", "rate", "channels", "tolerance"),
    [
        ("WAV", "PCM_U8", 8000, 1, 0.02),
        ("WAV", "PCM_16", 44100, 2, 1e-3),
        ("WAV", "PCM_24", 96000, 1, 1e-3),
        ("WAV", "PCM_32", 192000, 2, 1e-3),
        ("WAV", "FLOAT", 22050, 1, 1e-3),
        ("WAV", "DOUBLE", 11025, 1, 1e-3),
        ("WAV", "ULAW", 8000, 1, 0.03),
        ("WAVEX", "PCM_24", 48000, 8, 1e-3),
        ("FLAC", "PCM_16", 32000, 6, 1e-3),
        ("MP3", None, 44100, 2, 0.03),
        ("OGG", "VORBIS", 44100, 2, 0.03),
        ("OGG", "OPUS", 48000, 1, 0.03),
    ],
)
def test_formats_decode_to_same_aligned_samples(
    source, container, subtype, rate, channels, tolerance
):
    samples = np.tile(generate_sweep(rate, 1)[:, None], channels)
    decoded = read_samples(source(encode_audio(samples, rate, container, subtype)))
    np.testing.assert_allclose(decoded, generate_sweep(16000, 1), atol=tolerance)


@pytest.mark.parametrize(
    ("riff_size", "data_size"),
    [(0, 0), (36, 0), (0xFFFFFFFF, 0xFFFFFFFF), (0x7FFFF024, 0x7FFFF000), (0x80000024, 2**31)],
)
def test_wav_with_placeholder_sizes(source, riff_size, data_size):
    data = bytearray(encode_audio(generate_sweep(16000, 2)))
    struct.pack_into("<I", data, 4, riff_size)
    struct.pack_into("<I", data, 40, data_size)
    np.testing.assert_allclose(read_samples(source(data)), generate_sweep(16000, 2), atol=1e-4)


def test_flac_of_unknown_length(source):
    data = bytearray(encode_audio(generate_sweep(16000, 2), container="FLAC"))
    data[22:42] = bytes(20)
    np.testing.assert_allclose(read_samples(source(data)), generate_sweep(16000, 2), atol=1e-4)


def test_vbr_mp3_without_xing_header_decodes_completely(source):
    loud_then_silent = np.r_[np.random.default_rng(0).uniform(-0.5, 0.5, 8000), np.zeros(80000)]
    data = encode_audio(
        loud_then_silent, container="MP3", bitrate_mode="VARIABLE", compression_level=0
    )
    second_frame = data.index(data[:2], 100)
    assert len(read_samples(source(data[second_frame:]))) >= len(loud_then_silent)


def test_mp3_with_cover_art(source):
    tag = b"ID3\3\0\0" + bytes([0, 16, 0, 0]) + bytes(16 << 14)
    decoded = read_samples(source(tag + encode_audio(generate_sweep(16000), container="MP3")))
    np.testing.assert_allclose(decoded, generate_sweep(16000), atol=0.06)


def test_mp3_with_partial_first_and_last_frames(source):
    data = mux_audio(
        generate_sweep(48000, 4), "mp3", "libmp3lame", write_xing="0", id3v2_version="0"
    )
    fraction = (len(data) - 1102) / len(data)
    assert len(read_samples(source(data[101:-1001]))) / 16000 == pytest.approx(
        4 * fraction, abs=0.1
    )


APE_TAG = b"APETAGEX" + struct.pack("<4I8x", 2000, 9000, 1, 0xA0000000) + b"\xff\xfb\x90" * 3000


@pytest.mark.parametrize(
    "trailer", [b"TAG" + bytes(125), bytes(5000), APE_TAG], ids=["tag", "padding", "ape"]
)
def test_mp3_trailer_is_ignored(source, trailer):
    assert (
        len(read_samples(source(encode_audio(generate_sweep(16000), container="MP3") + trailer)))
        == 8000
    )


@pytest.mark.parametrize("subtype", ["PCM_16", "ULAW"])
def test_trailing_wav_metadata_is_not_decoded(source, subtype):
    data = bytearray(encode_audio(generate_sweep(16000), subtype=subtype) + b"LIST\4\0\0\0INFO")
    struct.pack_into("<I", data, 4, len(data) - 8)
    assert len(read_samples(source(data))) == 8000


@settings(max_examples=30, derandomize=True, deadline=None)
@given(frames=st.integers(1, 40000), rate=st.integers(8000, 192000))
def test_resampling_preserves_duration(tmp_path_factory, frames, rate):
    path = write_to_file(
        tmp_path_factory.mktemp("audio"), encode_audio(np.full(frames, 0.25), rate)
    )
    assert abs(len(read_samples(path)) - max(1, frames * 16000 / rate)) <= 0.5


def test_matching_sample_rate_is_bit_exact(source):
    samples = np.random.default_rng(0).integers(-32768, 32768, 40000).astype(np.int16)
    np.testing.assert_array_equal(read_samples(source(encode_audio(samples))) * 32768, samples)


@pytest.mark.parametrize("rate", [16000, 192000])
def test_single_sample_input(source, rate):
    assert read_samples(source(encode_audio([0.5], rate))).tolist() == [0.5]


@pytest.mark.parametrize("gain", [3, 32767])
def test_floats_above_full_scale_are_normalized(source, gain):
    clean = generate_sweep(16000)
    decoded = read_samples(source(encode_audio(clean * gain, subtype="FLOAT")))
    np.testing.assert_allclose(decoded, clean / np.abs(clean).max(), atol=1e-5)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (encode_audio(np.zeros(0)), "holds no samples"),
        (encode_audio([0, np.nan], subtype="FLOAT"), "NaN"),
        (encode_audio([0, np.inf], subtype="FLOAT"), "infinite"),
        (encode_audio([0.0], rate=1), "sample rate of 1 Hz"),
        (b"\0\0\0 ftypM4A " + bytes(100), "supported format"),
        (encode_audio([0.0])[:30], "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_audio_raises_before_iteration(source, data, cause):
    with pytest.raises(InputError, match=cause):
        read_audio(source(data), 16000)


def test_missing_file_and_directory_raise_input_error(tmp_path):
    with pytest.raises(InputError, match=r"absent\.wav: No such file"):
        read_audio(tmp_path / "absent.wav", 16000)
    with pytest.raises(InputError, match="Is a directory"):
        read_audio(tmp_path, 16000)


def test_pipe_buffer_limit_is_enforced(tmp_path, monkeypatch):
    monkeypatch.setattr("edge.audio.source.MAX_BUFFERED_BYTES", 1000)
    with pytest.raises(InputError, match="limited to"):
        read_audio(
            write_to_pipe(tmp_path, encode_audio(generate_sweep(16000), container="FLAC")), 16000
        )


@pytest.mark.slow
def test_long_wav_uses_bounded_memory(source):
    path = source(encode_audio(np.zeros(4_000_000, np.int16)))
    tracemalloc.start()
    length = sum(len(block) for block in read_audio(path, 16000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == 4_000_000
    assert peak < 2_000_000


@pytest.mark.parametrize("suffix", [".wav", ".WAV", ".flac", ".aiff", ".mp3", ".ogg", ".opus"])
def test_written_file_is_private_and_reads_back(tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    with write_audio(path, 16000) as write:
        for block in np.array_split(generate_sweep(16000), 3):
            write(block)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    np.testing.assert_allclose(read_samples(path), generate_sweep(16000), atol=0.06)


def test_loud_samples_are_clipped_and_not_wrapped(tmp_path):
    with write_audio(tmp_path / "out.wav", 16000) as write:
        write(np.array([1.0, 1.5, -1.5, 0.5]))
    written = soundfile.read(tmp_path / "out.wav", dtype="int16")[0]
    assert written.tolist() == [32767, 32767, -32768, 16384]


def test_nothing_is_overwritten_unasked_or_left_half_written(tmp_path):
    existing_path = write_to_file(tmp_path, b"precious")
    with pytest.raises(LmicError, match="exists"), write_audio(existing_path, 16000):
        pass
    with pytest.raises(KeyboardInterrupt), write_audio(existing_path, 16000, overwrite=True):
        raise KeyboardInterrupt
    with pytest.raises(InputError, match="format"), write_audio(tmp_path / "out.txt", 16000):
        pass
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"precious"]


def test_standard_streams_work_without_portaudio():
    copy = """
import sys
sys.modules["sounddevice"] = None
from pathlib import Path
from edge.audio.files import read_audio, write_audio
with write_audio(Path("-"), 16000) as write:
    for block in read_audio(Path("-"), 16000):
        write(block)
"""
    piped = subprocess.check_output(
        [sys.executable, "-c", copy], input=encode_audio(generate_sweep(48000), 48000)
    )
    decoded, rate = soundfile.read(io.BytesIO(piped))
    assert rate == 16000
    np.testing.assert_allclose(decoded, generate_sweep(16000), atol=1e-3)


@pytest.mark.parametrize("suffix", [".wav", ".flac", ".aiff", ".mp3", ".ogg", ".opus"])
@pytest.mark.slow
def test_a_disk_that_fills_at_any_point_leaves_an_error_and_no_file(tmp_path, suffix):
    fill = """
import resource, sys
from pathlib import Path
import numpy as np
from edge.audio.files import write_audio
from edge.errors import LmicError
path = Path(sys.argv[1])
def save():
    with write_audio(path, 16000) as write:
        write(np.random.default_rng(0).uniform(-0.5, 0.5, 20000))
save()
size = path.stat().st_size
path.unlink()
for room in (10, size // 2, size - 200, size - 1):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    try:
        save()
    except LmicError as error:
        print(error)
"""
    path = tmp_path / f"out{suffix}"
    result = subprocess.run([sys.executable, "-c", fill, path], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"cannot write {path}: File too large\n" * 4, "")
    assert not list(tmp_path.iterdir())


def test_sigint_interrupts_read_from_stalled_pipe():
    wait = """
import signal
from pathlib import Path
from edge.audio.files import read_audio
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
for block in read_audio(Path("-"), 16000):
    print(flush=True)
"""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", wait], **pipes) as process:
        try:
            process.stdin.write(encode_audio(generate_sweep(16000, 20))[:-100_000])
            process.stdin.flush()
            process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == -signal.SIGINT
        finally:
            process.kill()


def test_help_and_playback_do_not_load_ffmpeg():
    check = "import sys, edge.api, edge.cli.main, edge.audio.files; sys.exit('av' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
