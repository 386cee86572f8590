import numpy as np
import pytest
import soundfile

from edge.audio.array_reader import ArrayReader
from edge.audio.files import read_audio
from edge.errors import InputError
from tests.support.device import load_speech

STEREO = np.stack([load_speech(3), 0.02 - load_speech(3)], axis=1)


@pytest.mark.parametrize(
    ("samples", "subtype", "channel"),
    [
        (load_speech(1), "FLOAT", None),
        (STEREO * 9, "FLOAT", None),
        ((STEREO * 30000).astype(np.int16), "PCM_16", None),
        ((STEREO * 2e9).astype(np.int32), "PCM_32", 2),
    ],
)
def test_array_matches_equivalent_file(tmp_path, samples, subtype, channel):
    soundfile.write(tmp_path / "a.wav", samples, 44100, subtype)
    expected = np.concatenate(list(read_audio(tmp_path / "a.wav", 16000, channel)))
    actual = np.concatenate(list(ArrayReader(samples, 44100, 16000, channel, 0)))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("samples", "rate", "message"),
    [
        (STEREO.T, 16000, "shape"),
        (np.zeros(0), 16000, "the array is empty"),
        (np.arange(9), 16000, "int64"),
        (np.full(9, np.nan), 16000, "NaN"),
        (np.zeros(9), 16, "sample rate"),
    ],
)
def test_invalid_array_raises_input_error(samples, rate, message):
    with pytest.raises(InputError, match=message):
        ArrayReader(samples, rate, 16000, None, 0)
