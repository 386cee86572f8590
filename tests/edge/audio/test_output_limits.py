"""Output that exceeds a container's size limit."""

import io
from pathlib import Path

import numpy as np
import pytest
import soundfile

from edge.audio.files import write_audio
from edge.errors import InputError

SAMPLES = np.arange(-1000, 1000) / 32768


@pytest.mark.parametrize(("limit", "container"), [(4000, "WAV"), (1999, "RF64")])
def test_long_wav_becomes_rf64_with_tags(tmp_path, limit, container):
    path = tmp_path / "out.wav"
    with write_audio(path, 16000, False, lambda: {"comment": "tag"}, 2000, limit) as write:
        write(SAMPLES)
    with soundfile.SoundFile(path) as sound:
        assert (sound.format, sound.comment) == (container, "tag")
        np.testing.assert_array_equal(sound.read(), SAMPLES)


@pytest.mark.parametrize(("limit", "header_size"), [(4000, 44), (1999, 80)])
def test_long_piped_wav_becomes_rf64(capsysbinary, limit, header_size):
    with write_audio(Path("-"), 16000, expected_samples=2000, max_wav_samples=limit) as write:
        write(SAMPLES)
    data = capsysbinary.readouterr().out
    assert len(data) == header_size + 2 * len(SAMPLES)
    np.testing.assert_array_equal(soundfile.read(io.BytesIO(data))[0], SAMPLES)


@pytest.mark.parametrize(("name", "expected_samples"), [("out.aiff", 2000), ("out.wav", 0)])
def test_overflow_is_an_error(tmp_path, name, expected_samples):
    with (
        pytest.raises(InputError, match="at most 1,999"),
        write_audio(tmp_path / name, 16000, False, dict, expected_samples, 1999) as write,
    ):
        write(SAMPLES[:1000])
        assert not expected_samples, "a known length must be refused before any work"
        write(SAMPLES[1000:])
    assert not list(tmp_path.iterdir())
