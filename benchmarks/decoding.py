"""Measure audio decoding in `record --input`: `python -m benchmarks.decoding CORPUS`.

It reports the decoder's fraction of the command's time, and its peak memory on long files.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import av
import click
import numpy as np
import soundfile
import soxr

from benchmarks.commands import time_command
from benchmarks.rigs import (
    SAMPLE_RATE,
    TableRow,
    calibrate_temporary_device,
    concatenate_corpus,
    print_table,
)
from models_onnx.arrays import Floats

# The codec, sample rate and channel layout of each test file.
_FILE_FORMATS = {
    "plain.wav": ("pcm_s16le", 16000, "mono"),
    "disc.wav": ("pcm_s16le", 44100, "stereo"),
    "disc.flac": ("flac", 44100, "stereo"),
    "podcast.mp3": ("libmp3lame", 44100, "stereo"),
    "memo.m4a": ("aac", 48000, "mono"),
    "talk.opus": ("libopus", 48000, "stereo"),
    "browser.webm": ("libopus", 48000, "mono"),
}
_LONG_FILE_NAMES = ("plain.wav", "podcast.mp3", "memo.m4a", "browser.webm")
_BIT_RATE_PER_CHANNEL = 64_000
_FRAME_SAMPLES = 4096
# The time covers everything from the file to the codec's input, including loading FFmpeg.
_DECODE_SCRIPT = """
import re, sys, time
from pathlib import Path
import soxr
from edge.audio.files import read_audio
start_time = time.perf_counter()
sample_count = sum(map(len, read_audio(Path(sys.argv[1]), int(sys.argv[2]))))
peak_kib = re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]
print(time.perf_counter() - start_time, sample_count, peak_kib)
"""


class DecodingCost(NamedTuple):
    wall_seconds: float
    audio_seconds: float
    peak_mb: float


def write_test_file(path: Path, speech: Floats, repeat_count: int = 1) -> None:
    """Encode `speech` in the format of `path.name`, and repeat its packets `repeat_count` times.

    Encoding hours of audio would take longer than the rest of the benchmark.
    """
    codec_name, sample_rate, layout = _FILE_FORMATS[path.name]
    mono = soxr.resample(speech, SAMPLE_RATE, sample_rate)
    # The right channel is an attenuated and delayed copy of the left.
    channels = np.array(
        [mono, 0.8 * np.roll(mono, 9)] if layout == "stereo" else [mono], np.float32
    )
    if path.suffix == ".mp3":
        # PyAV's LAME encoder fails to flush at this sample rate.
        soundfile.write(path, channels.T, sample_rate)
        path.write_bytes(path.read_bytes() * repeat_count)
        return
    with av.open(path, "w") as container:
        stream: Any = container.add_stream(codec_name, sample_rate, layout=layout)
        stream.codec_context.bit_rate = _BIT_RATE_PER_CHANNEL * len(channels)
        packets = []
        for start in range(0, len(mono), _FRAME_SAMPLES):
            samples = channels[:, start : start + _FRAME_SAMPLES].copy()
            frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
            frame.sample_rate, frame.pts = sample_rate, start
            packets += stream.encode(frame)
        packets += stream.encode()
        if repeat_count == 1:
            container.mux(packets)
            return
        timestamp = 0
        for original in packets * repeat_count:
            packet = av.Packet(bytes(original))
            packet.stream, packet.time_base = stream, original.time_base
            packet.pts = packet.dts = timestamp
            packet.duration = original.duration
            timestamp += original.duration
            container.mux(packet)


def measure_decoding(path: Path) -> DecodingCost:
    """Decode `path` in a new process."""
    output = subprocess.check_output([sys.executable, "-c", _DECODE_SCRIPT, path, str(SAMPLE_RATE)])
    wall_seconds, sample_count, peak_kib = map(float, output.split())
    return DecodingCost(wall_seconds, sample_count / SAMPLE_RATE, peak_kib * 1024 / 1e6)


def measure_decoding_fraction(path: Path, state_path: Path) -> TableRow:
    """Compare the time to decode `path` with the time to record it."""
    command: list[str | Path] = [sys.executable, "-m", "edge", "record", "--home", state_path]
    start_time = time.perf_counter()
    subprocess.run([*command, "--codec", "lite", "--input", path], check=True, capture_output=True)
    recording_seconds = time.perf_counter() - start_time
    decoding_seconds = measure_decoding(path).wall_seconds
    return {
        "file": "{}: {}, {} Hz {}".format(path.suffix, *_FILE_FORMATS[path.name]),
        "record --input": f"{recording_seconds:.2f} s",
        "decoding": f"{decoding_seconds:.2f} s",
        "share": f"{decoding_seconds / recording_seconds:.1%}",
    }


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("corpus", type=click.Path(exists=True, path_type=Path))
@click.option("--seconds", default=300, help="The length of the files that are timed.")
@click.option("--hours", default=3.0, help="The length of the files for peak memory.")
@click.option("--record-long", is_flag=True, help="Also record the last long file, which is slow.")
def main(corpus: Path, seconds: int, hours: float, record_long: bool) -> None:
    speech = concatenate_corpus(corpus, seconds)
    with tempfile.TemporaryDirectory() as scratch, calibrate_temporary_device(1) as device:
        time_rows = []
        for name in _FILE_FORMATS:
            write_test_file(Path(scratch, name), speech)
            time_rows.append(measure_decoding_fraction(Path(scratch, name), device.directory))
        print_table(time_rows)

        memory_rows: list[TableRow] = []
        for name in _LONG_FILE_NAMES:
            path = Path(scratch, name)
            short_cost = measure_decoding(path)
            write_test_file(path, speech, max(round(hours * 3600 / seconds), 1))
            long_cost = measure_decoding(path)
            memory_rows.append(
                {
                    "decoding alone": path.suffix,
                    f"peak on {seconds} s": f"{short_cost.peak_mb:.0f} MB",
                    "long file": f"{long_cost.audio_seconds / 3600:.2f} h",
                    "peak": f"{long_cost.peak_mb:.0f} MB",
                }
            )
        print_table(memory_rows)
        if record_long:
            command = f"record --home {device.directory} --codec lite --input {path}"
            click.echo(f"record --input, long {path.name}: {time_command(command)}")


if __name__ == "__main__":
    main()
