"""Tests of `play --anonymize` and of the installation of its model."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

from edge import api
from edge.audit.metrics.speakers import Resemblyzer
from edge.audit.metrics.speech import Whisper, compute_word_error_rate
from edge.keys.device_key import DeviceKey
from edge.playback.anonymize import derive_voice_seed
from models_onnx.anonymizer import backbone
from models_onnx.anonymizer.runtime import Anonymizer
from models_onnx.anonymizer.voices import VoicePool
from tests.support.device import load_speech, run_cli, run_cli_json
from tests.support.faults import record_samples

pytestmark = pytest.mark.slow

DURATION_SECONDS = 7.01


@pytest.fixture(scope="module")
def bundle(device, tmp_path_factory):
    path = tmp_path_factory.mktemp("anonymize") / "bundle.lmic"
    record_samples(device.create_recorder()[0], load_speech(DURATION_SECONDS), path)
    return path


@pytest.fixture
def play_command(device, bundle):
    return ["play", bundle, "--psf", device.key_path, "--anonymize"]


def read_samples(path):
    return soundfile.read(path, dtype="float32")[0]


def test_first_run_fetches_model_and_changes_only_voice(play_command, tmp_path, reachable):
    reachable(backbone.REPOSITORY)
    (output_directory := tmp_path / "out").mkdir()
    env = {"LMIC_MODELS": str(tmp_path / "models"), "PYTHONPROFILEIMPORTTIME": "1"}
    process = run_cli(
        *play_command, "-o", output_directory / "a.wav", env=env, cwd=output_directory
    )
    assert "fetching openai/whisper-base" in process.stderr and " torch\n" not in process.stderr
    assert "7.0 s of anonymized audio" in process.stdout
    second_process = run_cli(
        *play_command,
        "-o",
        output_directory / "b.wav",
        env=env | {"TMPDIR": str(output_directory)},
        cwd=output_directory,
    )
    assert "huggingface_hub" not in second_process.stderr
    assert sorted(path.name for path in output_directory.iterdir()) == ["a.wav", "b.wav"]

    original, anonymized = load_speech(DURATION_SECONDS), read_samples(output_directory / "a.wav")
    # A 44-byte WAV header has no room for tags.
    assert (output_directory / "a.wav").stat().st_size == 44 + 2 * len(original)
    reference_text, *anonymized_texts = Whisper(reachable("openai/whisper-tiny")).transcribe_clips(
        [original, anonymized, read_samples(output_directory / "b.wav")]
    )
    assert compute_word_error_rate([reference_text] * 2, anonymized_texts) < 0.3
    first_half, second_half, converted = Resemblyzer().embed_clips(
        [*np.array_split(original, 2), anonymized]
    )
    assert max(converted @ first_half, converted @ second_half) < first_half @ second_half - 0.08


def test_voice_is_random_unless_named(device, bundle, tmp_path, whisper_base, monkeypatch):
    embeddings, convert_voice, draw_voice = [], Anonymizer.convert_voice, VoicePool.draw_voice

    def convert_and_capture(self, blocks, voice):
        """Capture the voice that is passed in, or else the one that the conversion draws."""
        with monkeypatch.context() as patch:
            patch.setattr(VoicePool, "draw_voice", draw_and_capture)
            yield from convert_voice(self, blocks, voice and capture_voice(voice))

    def draw_and_capture(*arguments, **options):
        return capture_voice(draw_voice(*arguments, **options))

    def capture_voice(voice):
        embeddings.append(voice.embedding.tobytes())
        return voice

    monkeypatch.setattr(Anonymizer, "convert_voice", convert_and_capture)
    for name in (None, None, "witness 2", "Zoë 1", " zoe\u0308  1"):
        api.play(bundle, device.key, tmp_path / "a.wav", overwrite=True, anonymize=True, voice=name)
    assert (len(embeddings), len(set(embeddings))) == (5, 4)
    assert embeddings[3] == embeddings[4]


def test_voice_seed_depends_on_key(device):
    other_key = DeviceKey(device.key.arrays | {"recipient": device.key.arrays["recipient"] ^ 1})
    assert derive_voice_seed(device.key, "a") != derive_voice_seed(other_key, "a")


def test_truncated_bundle_is_anonymized(device, bundle, tmp_path, whisper_base):
    (truncated_path := tmp_path / "cut.lmic").write_bytes(
        bundle.read_bytes()[: bundle.stat().st_size // 2]
    )
    arguments = [
        "play",
        truncated_path,
        "--psf",
        device.key_path,
        "--anonymize",
        "--voice",
        "a",
        "--partial",
    ]
    report = run_cli_json(*arguments, "-o", tmp_path / "a.flac", expected_exit_code=3)
    anonymized = read_samples(tmp_path / "a.flac")
    assert report["anonymized"] and 2 < report["audio_seconds"] == len(anonymized) / 16000 < 5
    assert abs(np.corrcoef(anonymized, load_speech(report["audio_seconds"]))[0, 1]) < 0.2


def test_missing_or_corrupt_model_produces_no_output(play_command, tmp_path):
    env = {"LMIC_MODELS": str(tmp_path / "models"), "HF_HUB_CACHE": str(tmp_path / "cache")}
    process = run_cli(
        *play_command, "-o", "-", expected_exit_code=1, env=env | {"HF_HUB_OFFLINE": "1"}
    )
    assert "models fetch whisper-base --from DIRECTORY" in process.stderr and not process.stdout

    (graph_path := tmp_path / "models/whisper-base/encoder.onnx").parent.mkdir(parents=True)
    graph_path.write_bytes(b"damaged")
    process = run_cli(*play_command, "-o", tmp_path / "a.wav", expected_exit_code=1, env=env)
    assert "models fetch whisper-base --force" in process.stderr
    assert not (tmp_path / "a.wav").exists()


def test_missing_extra_produces_no_output(device, bundle, tmp_path, monkeypatch):
    for module in ("runtime", "pitch"):
        monkeypatch.delitem(sys.modules, f"models_onnx.anonymizer.{module}")
    monkeypatch.setitem(sys.modules, "swift_f0", None)
    with pytest.raises(api.LmicError, match="anonymize extra"):
        api.play(bundle, device.key, tmp_path / "a.wav", anonymize=True)
    assert not list(tmp_path.iterdir())


def test_voice_requires_anonymize_and_name(device, bundle, play_command, tmp_path):
    output_path = tmp_path / "a.wav"
    process = run_cli(*play_command[:-1], "--voice", "a", "-o", output_path, expected_exit_code=2)
    assert "needs --anonymize" in process.stderr
    with pytest.raises(api.InputError, match="without `anonymize`"):
        api.play(bundle, device.key, output_path, voice="")
    with pytest.raises(api.InputError, match="empty"):
        api.play(bundle, device.key, output_path, anonymize=True, voice=" ")
    assert not output_path.exists()


def test_fetch_from_directory_validates_weights(tmp_path, whisper_base):
    env = {"LMIC_MODELS": str(tmp_path / "models")}
    weights_path = tmp_path / backbone.WEIGHTS_FILENAME
    fetch_command = ["models", "fetch", "whisper-base", "--from", tmp_path]
    assert "cannot read" in run_cli(*fetch_command, env=env, expected_exit_code=1).stderr
    save_file({"model.encoder.conv1.bias": np.zeros(512, np.float32)}, weights_path)
    process = run_cli(*fetch_command, env=env, expected_exit_code=1)
    assert "is not the weights of openai/whisper-base" in process.stderr
    shutil.copy(hf_hub_download(backbone.REPOSITORY, backbone.WEIGHTS_FILENAME), weights_path)
    model_directory = Path(run_cli_json(*fetch_command, env=env)["folder"])
    assert (model_directory / "encoder.onnx").read_bytes() == backbone.get_graph_path().read_bytes()
