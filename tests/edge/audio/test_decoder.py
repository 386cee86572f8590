"""Intact files that resemble damaged ones: DTX pauses, a longer video, unsupported formats."""

import re
import struct

import numpy as np
import pytest

from edge.audio.files import read_audio
from edge.errors import IncompleteError, InputError
from tests.support.audio_files import (
    TrackSpec,
    encode_audio,
    mux_tracks,
    read_samples,
    write_to_file,
)

RATE = 16000
TONE = 0.3 * np.sin(2000 * np.arange(8 * 48000) / 48000)
DTX_CONTAINERS = {
    "webm": ("webm", {}),
    "live webm": ("webm", {"live": "1", "cluster_time_limit": "500"}),
    "ogg": ("ogg", {"page_duration": "20000"}),
    "mp4": ("mp4", {"movflags": "faststart"}),
    "fragmented mp4": ("mp4", {"movflags": "empty_moov", "frag_duration": "500000"}),
}
PACKET_FILTERS = {
    "keepalive": lambda time: not 2 < time < 5 or time % 0.4 < 0.02,
    "no packets": lambda time: not 2 < time < 5,
    "short pauses": lambda time: not 2 < time < 5 or time % 0.06 < 0.02,
}
VIDEO_CONTAINERS = {
    "asf": ("wmav2", "wmv2"),
    "avi": ("libmp3lame", "mpeg4"),
    "flv": ("aac", "flv"),
    "matroska": ("aac", "mpeg4"),
    "mov": ("pcm_s16le", "mpeg4"),
    "mp4": ("aac", "mpeg4"),
    "mpeg": ("mp2", "mpeg2video"),
    "mpegts": ("aac", "mpeg2video"),
    "mxf": ("pcm_s16le", "mpeg2video"),
    "nut": ("mp2", "mpeg4"),
    "ogg": ("libopus", "libvpx"),
    "rm": ("ac3", "rv10"),
    "webm": ("libopus", "libvpx"),
}


def mux_with_pause(kind, pattern):
    container, options = DTX_CONTAINERS[kind]
    samples = TONE.copy()
    samples[round(1.8 * 48000) : round(5.2 * 48000)] = 0
    track = TrackSpec(samples, "libopus", 48000, keeps_packet=PACKET_FILTERS[pattern])
    return mux_tracks(container, [track], **options)


def mux_with_longer_video(container):
    audio_codec, video_codec = VIDEO_CONTAINERS[container]
    return mux_tracks(container, [TrackSpec(TONE[: 4 * 48000], audio_codec, 48000)], 6, video_codec)


@pytest.mark.parametrize("pattern", PACKET_FILTERS)
@pytest.mark.parametrize("kind", DTX_CONTAINERS)
@pytest.mark.slow
def test_dtx_pause_becomes_silence_of_the_same_length(source, kind, pattern):
    decoded = read_samples(source(mux_with_pause(kind, pattern)))
    assert len(decoded) / RATE == pytest.approx(8, abs=0.11)
    assert np.abs(decoded[2 * RATE : 5 * RATE]).max() < 0.02
    assert decoded[round(5.3 * RATE) :].std() == pytest.approx(0.21, abs=0.01)


@pytest.mark.parametrize("removed_count", [1, 3])
@pytest.mark.parametrize("pattern", ["keepalive", "no packets"])
@pytest.mark.parametrize(
    ("kind", "marker"), [("live webm", b"\x1f\x43\xb6\x75"), ("fragmented mp4", b"....moof")]
)
@pytest.mark.slow
def test_removed_clusters_are_not_dtx_pauses(source, kind, marker, pattern, removed_count):
    data = mux_with_pause(kind, pattern)
    offsets = [match.start() for match in re.finditer(marker, data, re.DOTALL)]
    with pytest.raises(IncompleteError, match=r"lacks (an unknown length at )?[56]\.\d\d s"):
        read_samples(source(data[: offsets[-2 - removed_count]] + data[offsets[-2] :]))


@pytest.mark.parametrize("kind", DTX_CONTAINERS)
@pytest.mark.parametrize("damage", ["truncation", "zeros"])
@pytest.mark.slow
def test_damage_is_reported_despite_dtx_pauses(tmp_path, kind, damage):
    data = mux_with_pause(kind, "keepalive")
    offset = len(data) * 3 // 4
    tail = b"" if damage == "truncation" else bytes(5000) + data[offset + 5000 :]
    with pytest.raises(IncompleteError):
        read_samples(write_to_file(tmp_path, data[:offset] + tail))


def test_missing_mp4_fragment_is_not_a_pause(tmp_path):
    options = DTX_CONTAINERS["fragmented mp4"][1] | {"movflags": "empty_moov+default_base_moof"}
    data = mux_tracks("mp4", [TrackSpec(TONE, "aac", 48000)], **options)
    starts = [index - 4 for index in range(len(data)) if data.startswith(b"moof", index)]
    with pytest.raises(IncompleteError):
        read_samples(write_to_file(tmp_path, data[: starts[4]] + data[starts[5] :]))


def test_pause_beyond_the_limit_is_omitted_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr("edge.audio.ffmpeg.MAX_PAUSE_SECONDS", 2)
    audio = read_audio(write_to_file(tmp_path, mux_with_pause("webm", "no packets")), RATE)
    assert sum(map(len, audio)) / RATE == pytest.approx(5, abs=0.05)
    (warning,) = audio.warnings
    assert "omitted a pause of 3 s" in warning


@pytest.mark.parametrize("container", VIDEO_CONTAINERS)
@pytest.mark.slow
def test_longer_video_is_not_damage(source, container):
    decoded = read_samples(source(mux_with_longer_video(container)))
    assert decoded[: 4 * RATE].std() == pytest.approx(0.21, abs=0.01)
    # The MXF muxer pads the audio to the video's length.
    assert len(decoded) / RATE == pytest.approx(4, abs=0.15) or container == "mxf"


@pytest.mark.parametrize("container", ["asf", "avi", "flv", "matroska", "mxf", "ogg", "webm"])
def test_truncation_is_reported_despite_longer_video(tmp_path, container):
    data = mux_with_longer_video(container)
    with pytest.raises(IncompleteError):
        read_samples(write_to_file(tmp_path, data[: len(data) // 2]))


def test_headerless_gsm_is_decoded(source):
    data = encode_audio(TONE[: 6 * 16000 : 6], 8000, "RAW", "GSM610")
    decoded = read_samples(source(data))
    assert len(decoded) == 2 * RATE
    assert decoded.std() == pytest.approx(0.21, abs=0.02)


@pytest.mark.parametrize("subtype", ["ULAW", "ALAW", "PCM_16"])
@pytest.mark.parametrize("silent_frames", [0, 800])
def test_headerless_pcm_is_refused_with_a_conversion_hint(source, subtype, silent_frames):
    data = encode_audio(np.r_[np.zeros(silent_frames), TONE[::6]], 8000, "RAW", subtype)
    with pytest.raises(InputError) as caught:
        read_audio(source(data), RATE)
    assert "damaged" not in str(caught.value)
    assert "headerless audio" in caught.value.hint


def test_caf_with_empty_packet_table_is_not_called_damaged(source):
    data = mux_tracks("caf", [TrackSpec(TONE[:48000], "adpcm_ima_qt", 48000)])
    offset = data.index(b"data")
    packet_table = b"pakt" + struct.pack(">qqqii", 24, 0, 0, -226426880, 63)
    with pytest.raises(InputError, match="supported format") as caught:
        read_audio(source(data[:offset] + packet_table + data[offset:]), RATE)
    assert "damaged" not in str(caught.value)
