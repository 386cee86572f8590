"""Generators of audio files, and the `source` fixture that serves them as a file or a pipe."""

import io
import os
import tempfile
import threading
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np
import pytest
import soundfile

from edge.audio.files import read_audio


def generate_sweep(rate, seconds=0.5):
    """Return a chirp. It never repeats, so a shift of one sample is detectable."""
    time = np.arange(round(rate * seconds)) / rate
    return 0.5 * np.sin(np.pi * time / seconds) * np.sin(2000 * time + 3000 * time**2 / seconds)


def encode_audio(samples, rate=16000, container="WAV", subtype=None, **options):
    buffer = io.BytesIO()
    soundfile.write(buffer, samples, rate, subtype, format=container, **options)
    return buffer.getvalue()


def mux_audio(samples, container, codec, rate=48000, channels=1, video=False, **options):
    """Encode `samples` with FFmpeg. With `video`, a video stream precedes the audio stream."""
    buffer, layout = io.BytesIO(), f"{channels}c"
    with av.open(buffer, "w", container, container_options=options) as file:
        video_stream = file.add_stream("mpeg4", 5, width=32, height=32) if video else None
        audio_stream = file.add_stream(codec, rate, layout=layout)
        if video_stream:
            for _ in range(5 * len(samples) // rate + 5):
                file.mux(video_stream.encode(av.VideoFrame(32, 32, "yuv420p")))
            file.mux(video_stream.encode())
        values = np.repeat(samples, channels)[None].astype(np.float32)
        frame = av.AudioFrame.from_ndarray(values, "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        file.mux(audio_stream.encode(frame) + audio_stream.encode())
    return buffer.getvalue()


class TrackSpec(NamedTuple):
    samples: np.ndarray
    codec: str = "aac"
    rate: int = 16000
    channel_count: int = 1
    start_seconds: float = 0
    # Takes a packet's timestamp in seconds. Dropping packets simulates DTX.
    keeps_packet: Callable[[float], bool] = lambda time: True


def mux_tracks(container, tracks, video_seconds=0, video_codec="mpeg4", **options):
    """Return a file with one audio stream for each `TrackSpec`, and optionally a video stream."""
    # The MP4 muxer reopens the file by name for `faststart`.
    with tempfile.NamedTemporaryFile() as output:
        with av.open(output.name, "w", container, container_options=options) as file:
            _write_tracks(file, tracks, video_seconds, video_codec)
        return output.read()


def _write_tracks(file, tracks, video_seconds, video_codec):
    packets = []
    video = file.add_stream(video_codec, 25, width=32, height=32) if video_seconds else None
    streams = [
        file.add_stream(track.codec, track.rate, layout=f"{track.channel_count}c")
        for track in tracks
    ]
    for stream, track in zip(streams, tracks, strict=True):
        stream.codec_context.bit_rate = 32000 * track.channel_count * max(track.rate // 24000, 1)
    file.start_encoding()
    if video:
        for index in range(round(25 * video_seconds)):
            picture = av.VideoFrame.from_ndarray(np.zeros((48, 32), np.uint8), "yuv420p")
            picture.pts = index
            packets += video.encode(picture)
        packets += video.encode()
    for stream, track in zip(streams, tracks, strict=True):
        packets += _encode_track(stream, track)
    file.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))


def _encode_track(stream, track):
    packets, frame_size = [], 4096
    for start in range(0, len(track.samples), frame_size):
        values = np.repeat(track.samples[start : start + frame_size], track.channel_count)
        frame = av.AudioFrame.from_ndarray(np.float32([values]), "flt", f"{track.channel_count}c")
        frame.sample_rate, frame.time_base = track.rate, Fraction(1, track.rate)
        frame.pts = round(track.start_seconds * track.rate) + start
        packets += stream.encode(frame)
    if len(track.samples):
        packets += stream.encode()
    return [packet for packet in packets if track.keeps_packet(packet.pts * packet.time_base)]


def read_samples(path, channel=None):
    blocks = list(read_audio(path, 16000, channel))
    assert all(block.dtype == np.float32 and block.ndim == 1 for block in blocks)
    return np.concatenate(blocks)


def write_to_file(directory, data):
    path = directory / "Réunion du 3 MAI.WAV"
    path.write_bytes(data)
    return path


def write_to_pipe(directory, data):
    path = directory / "pipe"
    path.unlink(missing_ok=True)
    os.mkfifo(path)

    def write_data():
        try:
            path.write_bytes(data)
        except BrokenPipeError:
            return

    threading.Thread(target=write_data, daemon=True).start()
    return path


@pytest.fixture(params=[write_to_file, write_to_pipe])
def source(request, tmp_path):
    return lambda data: request.param(tmp_path, data)
