"""The `transcribe` command, with a real Whisper model."""

import os
import shutil
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner

from edge.bundle.reader import BundleReader
from edge.cli.main import cli
from edge.library.models import resolve_model_directory
from edge.library.recognizer import Recognizer
from edge.library.sidecar import Sidecar
from edge.library.transcription import iter_transcription
from edge.playback.decrypted_bundle import DecryptedBundle
from tests.support.device import PASSPHRASE, load_speech, run_cli, run_cli_json
from tests.support.faults import record_samples
from tests.support.shared import build_once

MODEL = "openai/whisper-tiny"
SPEECH_SECONDS = 4.2
SPEECH_START_SECONDS = [4.0, 14.2]


@pytest.fixture(scope="module")
def inputs(device, reachable, tmp_path_factory):
    """A converted model, a bundle with two sentences after pauses, and one with only noise."""
    reachable(MODEL)

    def build_inputs(directory):
        rng, recorder = np.random.default_rng(0), device.create_recorder()[0]
        noise = 0.002 * rng.standard_normal(6 * 16000, np.float32)
        speech = load_speech(SPEECH_SECONDS)
        samples = np.concatenate([noise[: 4 * 16000], speech, noise, speech])
        record_samples(recorder, samples, directory / "speech.lmic")
        record_samples(recorder, noise[: 2 * 16000], directory / "noise.lmic")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LMIC_MODELS", str(directory / "models"))
            return directory, resolve_model_directory(MODEL, print)

    directory, model_directory = build_once(tmp_path_factory, "transcription", build_inputs)
    return SimpleNamespace(
        speech_path=directory / "speech.lmic",
        noise_path=directory / "noise.lmic",
        model_directory=model_directory,
        environment={"LMIC_MODELS": str(directory / "models")},
    )


def assert_sentence_times(bundle_path, device):
    """Check that both sentences are found once, with times within a second of the truth."""
    query = "these words were turned into light"
    matches = run_cli_json("search", query, bundle_path, "--psf", device.key_path)["matches"]
    starts = [match["start_seconds"] for match in matches]
    assert starts == pytest.approx(SPEECH_START_SECONDS, abs=1)
    matches = run_cli_json("search", "them back", bundle_path, "--psf", device.key_path)["matches"]
    ends = [match["end_seconds"] - SPEECH_SECONDS for match in matches]
    assert ends == pytest.approx(SPEECH_START_SECONDS, abs=1)


@pytest.mark.slow
def test_transcript_is_timed_encrypted_and_reused(inputs, device, tmp_path):
    bundle_path = tmp_path / "a.lmic"
    shutil.copy(inputs.speech_path, bundle_path)
    sidecar = Sidecar.from_bundle(bundle_path, device.key)
    sidecar.update_contents(notes="an earlier note")
    # With empty cache and temporary directories, and no hub, any other output would be visible.
    (home := tmp_path / "home").mkdir()
    environment = dict.fromkeys(["HOME", "TMPDIR", "XDG_CACHE_HOME", "HF_HOME"], str(home))
    environment |= inputs.environment | {"HF_HUB_OFFLINE": "1"}
    command = ["transcribe", bundle_path, "--psf", device.key_path]
    report = run_cli_json(*command, "--model", MODEL, env=environment, cwd=home)
    assert (report["language"], report["skipped"]) == ("en", False)
    assert set(tmp_path.rglob("*")) == {bundle_path, sidecar.path, home}
    assert bundle_path.read_bytes() == inputs.speech_path.read_bytes()
    assert b"words" not in sidecar.path.read_bytes()
    assert sidecar.read_contents().notes == "an earlier note"
    assert_sentence_times(bundle_path, device)

    stored_bytes = sidecar.path.read_bytes()
    for name, prefix in ("a.txt", "These"), ("a.srt", "1\n00:00:0"), ("a.VTT", "WEBVTT"):
        assert run_cli_json(*command, "-o", tmp_path / name)["skipped"]
        assert (tmp_path / name).read_text().startswith(prefix)
    run_cli(*command, "-o", f"{tmp_path}/out/", "--format", "srt")
    assert (tmp_path / "out" / "a.srt").read_text() == (tmp_path / "a.srt").read_text()
    assert "exists" in run_cli(*command, "-o", tmp_path / "a.txt", expected_exit_code=1).stderr
    result = run_cli(*command, "--language", "xx", env=inputs.environment, expected_exit_code=1)
    assert "does not support the language 'xx'" in result.stderr
    assert sidecar.path.read_bytes() == stored_bytes


@pytest.mark.slow
def test_cancelled_transcription_resumes(inputs, device, tmp_path):
    shutil.copy(inputs.speech_path, bundle_path := tmp_path / "a.lmic")
    sidecar = Sidecar.from_bundle(bundle_path, device.key)
    recognizer = Recognizer(str(inputs.model_directory))
    with (
        BundleReader(bundle_path) as reader,
        closing(
            iter_transcription(DecryptedBundle(reader, device.key), sidecar, recognizer)
        ) as steps,
    ):
        progress = next(step for step in steps if "back" in step.transcript.text)
        sidecar.update_contents(title="edited during transcription")
    assert not sidecar.read_contents().transcript.is_complete
    report = run_cli_json("transcribe", bundle_path, "--psf", device.key_path)
    assert report["resumed_from_seconds"] == pytest.approx(progress.completed_seconds, abs=1e-3)
    assert sidecar.read_contents().title == "edited during transcription"
    assert_sentence_times(bundle_path, device)


@pytest.mark.slow
def test_noise_yields_no_text_and_restart_repeats_work(inputs, device, tmp_path):
    shutil.copy(inputs.noise_path, tmp_path)
    command = ["transcribe", tmp_path, "--psf", device.key_path, "--model", inputs.model_directory]
    assert "transcribed, no speech" in run_cli(*command).stdout
    (row,) = run_cli_json(*command, "--restart")["bundles"]
    assert (row["segment_count"], row["language"], row["skipped"]) == (0, None, False)


@pytest.mark.slow
def test_truncated_bundle_needs_partial_and_is_extended_later(inputs, device, tmp_path):
    data, bundle_path = inputs.speech_path.read_bytes(), tmp_path / "a.lmic"
    bundle_path.write_bytes(data[: len(data) * 2 // 3])
    command = ["transcribe", bundle_path, "--psf", device.key_path]
    command += ["--model", inputs.model_directory]
    assert "error" in run_cli_json(*command, expected_exit_code=3)
    assert run_cli_json(*command, "--partial", expected_exit_code=3)["segment_count"] >= 1
    bundle_path.write_bytes(data)
    assert 8.2 < run_cli_json(*command)["resumed_from_seconds"] < 14.2
    assert_sentence_times(bundle_path, device)


@pytest.mark.slow
def test_read_only_directory_needs_output(inputs, device, tmp_path, monkeypatch):
    (card := tmp_path / "card").mkdir()
    bundle_path = shutil.copy(inputs.noise_path, card)
    # Permission bits do not restrict root, so the access check itself is replaced.
    monkeypatch.setattr(os, "access", lambda path, mode: os.fspath(path) != str(card))
    monkeypatch.setenv("LMIC_PASSPHRASE", PASSPHRASE)
    command = ["transcribe", bundle_path, "--psf", str(device.key_path)]
    command += ["--model", str(inputs.model_directory)]
    result = CliRunner().invoke(cli, command)
    assert result.exit_code == 1 and "not writable" in result.stderr
    result = CliRunner().invoke(cli, [*command, "-o", str(tmp_path / "a.vtt")])
    assert result.exit_code == 0 and "the transcript is not stored" in result.stderr
    assert (tmp_path / "a.vtt").read_text() == "WEBVTT\n\n"
    assert len(list(card.iterdir())) == 1


@pytest.mark.parametrize(
    ("options", "exit_code", "message"),
    [
        (["-o", "a.pdf"], 2, "-o must end in"),
        (["--format", "srt"], 2, "--format needs"),
        (["--model", "./absent"], 1, "does not exist"),
        (["--model", "no-such-size"], 1, "expected one of"),
        (["--model", "damaged-model"], 1, "cannot load the model"),
    ],
)
def test_invalid_option_is_refused(recordings, device, tmp_path, options, exit_code, message):
    bundle_path = shutil.copy(recordings.short_bundle, tmp_path)
    (model_directory := tmp_path / "damaged-model").mkdir()
    for filename in "model.bin", "config.json", "tokenizer.json":
        (model_directory / filename).touch()
    command = ["transcribe", bundle_path, "--psf", device.key_path, *options]
    assert message in run_cli(*command, expected_exit_code=exit_code, cwd=tmp_path).stderr
    assert not list(tmp_path.glob("*.sidecar"))


@pytest.mark.slow
def test_converted_weights_equal_reference_converter(inputs, tmp_path):
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(MODEL).convert(str(tmp_path / "reference"), quantization="int8")
    for filename in "model.bin", "vocabulary.json":
        expected = (tmp_path / "reference" / filename).read_bytes()
        is_equal = (inputs.model_directory / filename).read_bytes() == expected
        assert is_equal, filename
