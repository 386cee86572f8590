import numpy as np
import pytest
import soundfile

from models_onnx.codecs import catalog
from models_onnx.errors import LmicError
from tests.models_onnx.streams import SPEECH
from tests.support.models_command import run_models

pytestmark = pytest.mark.usefixtures("models_workspace")


def test_roundtrip_writes_codec_output_and_requires_force():
    assert run_models("roundtrip in.flac -o out.wav")["audio_seconds"] == 12345 / 16000
    expected = np.concatenate(list(catalog.load_codec("lite-2").roundtrip_audio([SPEECH[:12345]])))
    np.testing.assert_allclose(soundfile.read("out.wav")[0], expected, atol=2**-15)
    with pytest.raises(LmicError, match="exists"):
        run_models("roundtrip in.flac -o out.wav")
    assert run_models("roundtrip in.flac -o out.wav --force")["codec"] == "lite-2"
