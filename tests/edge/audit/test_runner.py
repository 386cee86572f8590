import json
import shutil
import sys
from dataclasses import replace

import pytest
import soundfile
from click.testing import CliRunner

from edge.cli.main import cli
from edge.errors import InputError
from models_onnx.codecs import files
from tests.support.device import PASSPHRASE, load_speech, run_cli
from tests.support.public import assert_released_keys
from tests.support.seeded_audit import seed_random_sources

pytestmark = pytest.mark.slow


TRANSCRIPT = "These words were turned into light, <img src=x> and only one key brings them back."


def make_failing_function(message):
    def raise_error(*_, **__):
        raise InputError(message, hint="")

    return raise_error


def test_run_reports_resumes_and_invalidates_cache_on_codec_change(
    tmp_path, reachable, whisper_base, monkeypatch, device
):
    def copy_calibrated_device(state_directory, key_path, passphrase, *_, **__):
        shutil.copytree(device.state_directory, state_directory.path, dirs_exist_ok=True)
        passphrase_path = tmp_path / "passphrase"
        passphrase_path.write_text(passphrase)
        (old_path := tmp_path / "old").write_text(PASSPHRASE)
        run_cli(
            "key",
            "passwd",
            device.key_path,
            "--passphrase-file",
            old_path,
            "--new-passphrase-file",
            passphrase_path,
            "--out",
            key_path,
        )

    monkeypatch.setattr("edge.audit.attacks.testbed.calibrate_device", copy_calibrated_device)
    seed_random_sources(monkeypatch)
    for speaker, rate in {"<i>low": 13500, "high": 17500}.items():
        (directory := tmp_path / "corpus" / speaker).mkdir(parents=True)
        for seconds in (4.2, 5):
            soundfile.write(directory / f"{seconds}.flac", load_speech(seconds), rate)
        (directory / "4.2.txt").write_text(TRANSCRIPT)
    output_path = tmp_path / "report.html"
    arguments = ["audit", "run", str(tmp_path / "corpus"), "--out", str(output_path), "--json"]
    arguments += ["--mode", "exact", "--attack", "film", "--attack", "anonymity", "--seconds", "5"]
    arguments += ["--recogniser", reachable("openai/whisper-tiny")]

    result = CliRunner().invoke(cli, arguments, catch_exceptions=False)
    results = json.loads(result.stdout)
    assert_released_keys("audit run", results)
    original, playback, default, unscrambled, plain_playback, *anonymized = results["rows"]
    assert [row["role"] for row in (default, unscrambled)] == ["default", "unscrambled"]
    for row in (original, playback, unscrambled):
        assert row["outcome"] == "leak"
        assert row["stoi"]["value"] > 0.8
        assert row["wer"]["value"] < 0.6
    assert default["stoi"]["value"] < 0.5
    assert default["wer"]["value"] > 0.8
    assert plain_playback["wer"]["value"] < 0.6
    assert [row["wer"]["value"] < 0.7 for row in anonymized] == [True] * 3
    assert results["anonymity"]["wer"] == anonymized[0]["wer"]["value"]
    [sizes] = results["footprints"]
    assert sizes["speech_bytes"] == pytest.approx(sizes["silence_bytes"], rel=0.02)
    page = output_path.read_text()
    assert page.count('src="data:audio/mpeg') == 8
    assert results["anonymity"]["summary"] in page
    assert "&lt;i&gt;low" in page and "&lt;img src=x&gt;" in page
    assert "<i>" not in page and "<img src=x" not in page and "http:" not in page

    assert "already exists" in CliRunner().invoke(cli, arguments).stderr
    monkeypatch.setattr(
        "edge.audit.metrics.evaluator.Evaluator.score_clips", make_failing_function("scored again")
    )
    monkeypatch.setattr(
        "edge.audit.attacks.testbed.calibrate_device", make_failing_function("started afresh")
    )
    assert json.loads(CliRunner().invoke(cli, [*arguments, "--force"]).stdout) == results

    read_info = files.read_info
    monkeypatch.setattr(files, "read_info", lambda f: replace(read_info(f), weights_sha256="0"))
    assert "started afresh" in CliRunner().invoke(cli, [*arguments, "--force"]).stderr


def test_missing_extra_error_names_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "edge.audit.report.page", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    result = CliRunner().invoke(
        cli, ["audit", "run", str(tmp_path), "-o", str(tmp_path / "r.html")]
    )
    assert result.exit_code == 1
    assert ".[audit]" in result.stderr
