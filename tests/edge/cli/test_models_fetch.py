from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from models_onnx.codecs import requirements
from models_onnx.errors import LmicError
from tests.models_onnx.transform_codec import write_transform_dac
from tests.support.device import run_cli, run_cli_json
from tests.support.hub import serve_dac_revisions
from tests.support.models_command import run_models

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("models_workspace")]

OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40


def test_fetch_from_directory_changes_default(tmp_path):
    assert run_models("list")["default"] == "lite-2"
    write_transform_dac(tmp_path / "source")
    fetched = run_models("fetch --from source")
    assert (fetched["normalize_loudness"], fetched["revision"]) == (True, "")
    assert [codec["name"] for codec in run_models("list")["codecs"]] == [
        "lite",
        "lite-2",
        "dac-16khz",
    ]
    assert run_models("roundtrip in.flac -o dac.wav")["codec"] == "dac-16khz"
    assert run_models("roundtrip in.flac -o lite.wav --codec lite")["codec"] == "lite"
    with pytest.raises(LmicError, match="already installed"):
        run_models("fetch --from source")
    refetched = run_models(f"fetch --from source --force --revision {OLD_COMMIT}")
    assert refetched == fetched | {"revision": OLD_COMMIT}


@pytest.mark.parametrize(
    ("transform", "cause"),
    [
        (lambda weight: np.random.default_rng(0).permutation(weight, axis=1), r"is -?0\.[0-2]"),
        (lambda weight: weight / 10, r"changes by -2\d\.\d dB"),
    ],
)
def test_weights_that_do_not_reproduce_speech_are_refused(tmp_path, transform, cause):
    path = write_transform_dac(tmp_path / "source") / "model.safetensors"
    tensors = load_file(path)
    weight = np.ascontiguousarray(transform(tensors["decoder.conv1.weight"]))
    save_file(tensors | {"decoder.conv1.weight": weight}, path)
    with pytest.raises(LmicError, match=f"do not reproduce the demo clip.*{cause}"):
        run_models("fetch --from source")
    assert run_models("list")["default"] == "lite-2"
    assert not list(Path("models").glob("*/*"))


def test_fetch_records_and_selects_hub_revision(tmp_path):
    directories = {
        commit: write_transform_dac(tmp_path / commit, seed)
        for seed, commit in enumerate([OLD_COMMIT, NEW_COMMIT])
    }
    with serve_dac_revisions(directories, tmp_path / "cache") as env:
        env["LMIC_MODELS"] = str(tmp_path / "models")
        latest = run_cli_json("models", "fetch", env=env)
        assert latest["revision"] == NEW_COMMIT
        assert run_models(f"fetch --revision {NEW_COMMIT}")["revision"] == NEW_COMMIT
        with pytest.raises(LmicError, match="already installed"):
            run_models(f"fetch --revision {OLD_COMMIT}")
        command = ["models", "fetch", "dac-16khz", "--force", "--revision"]
        old = run_cli_json(*command, OLD_COMMIT, env=env)
        assert old["revision"] == OLD_COMMIT and old["weights_sha256"] != latest["weights_sha256"]
        failure = run_cli(*command, "c" * 40, env=env, expected_exit_code=1)
        assert "cannot download descript/dac_16khz" in failure.stderr
    [snapshot] = (tmp_path / "cache").glob(f"hub/*/snapshots/{NEW_COMMIT}")
    assert run_models(f"fetch --force --from {snapshot}")["revision"] == NEW_COMMIT


@pytest.mark.parametrize("arguments", ["whisper-base --revision main", "--from . --revision main"])
def test_unusable_revision_is_usage_error(arguments):
    stderr = run_cli("models", "fetch", *arguments.split(), expected_exit_code=2).stderr
    assert "--revision" in stderr


@pytest.mark.parametrize(("allowed_load", "default"), [(0, "lite-2"), (1000, "dac-16khz")])
def test_fetch_if_real_time_keeps_only_fast_codec(tmp_path, monkeypatch, allowed_load, default):
    """The estimate is favorable, so the measurement of the installed codec decides."""
    monkeypatch.setattr("edge.doctor.codec.MAX_REAL_TIME_FACTOR", allowed_load)
    monkeypatch.setattr(requirements, "estimate_encoding_seconds", lambda _: 0)
    write_transform_dac(tmp_path / "source")
    assert run_models("fetch --from source --if-real-time")["name"] == default
    assert run_models("list")["default"] == default


@pytest.mark.parametrize(
    ("limit_name", "limit"),
    [
        ("edge.doctor.codec.MAX_REAL_TIME_FACTOR", 1e-4),
        ("models_onnx.codecs.requirements.MIN_MEMORY_MEGABYTES", 10**9),
    ],
)
def test_fetch_if_real_time_downloads_nothing_on_weak_machine(monkeypatch, limit_name, limit):
    monkeypatch.setattr(limit_name, limit)
    monkeypatch.setattr(
        "models_onnx.codecs.fetch.download_codec", lambda *_: pytest.fail("a download started")
    )
    assert run_models("fetch --if-real-time") == {"name": "lite-2"}
    assert not Path("models").exists()


def test_fetch_accepts_hub_timeouts_above_epoll_limit(tmp_path):
    directories = {NEW_COMMIT: write_transform_dac(tmp_path / "source")}
    with serve_dac_revisions(directories, tmp_path / "cache") as env:
        env["LMIC_MODELS"] = str(tmp_path / "models")
        env["HF_HUB_ETAG_TIMEOUT"] = env["HF_HUB_DOWNLOAD_TIMEOUT"] = str(10**9)
        assert run_cli_json("models", "fetch", env=env)["revision"] == NEW_COMMIT
