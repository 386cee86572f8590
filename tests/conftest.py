"""Fixtures that all tests share."""

import os
import signal
from functools import partial

import huggingface_hub
import pytest

from edge.device import enrollment
from edge.keys import key
from edge.keys.keyfile import KdfParameters
from models_onnx.anonymizer import backbone
from tests.support import forked
from tests.support.device import CalibratedDevice, run_cli_json
from tests.support.shared import build_once


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Do not import modules of slow tests.")


def pytest_configure():
    # A shell's background job ignores SIGINT, and commands under test would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_ignore_collect(collection_path, config):
    """With --quick, skip each module that is marked slow as a whole: it may import PyTorch."""
    if config.getoption("quick") and collection_path.match("test_*.py"):
        return "\npytestmark = pytest.mark.slow" in collection_path.read_text() or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark as slow every test that needs a calibration or a model from the hub."""
    for item in items:
        if {"calibration", "demo", "reachable"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def isolated_state(tmp_path_factory):
    """Hide the developer's own device state, passphrase and fetched codecs from the tests."""
    directory = tmp_path_factory.mktemp("state")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LMIC_HOME", str(directory / "home"))
        patch.setenv("LMIC_MODELS", str(directory / "models"))
        for name in [name for name in os.environ if name.startswith("LMIC_") and "PASS" in name]:
            patch.delenv(name)
        forked.start_server()
        yield


@pytest.fixture(scope="session")
def calibration(tmp_path_factory, isolated_state):
    """The reference device, and the return value of its `calibrate_rig` call."""
    return build_once(tmp_path_factory, "calibration", calibrate_test_device)


def calibrate_test_device(directory):
    """Calibrate with cheap KDF parameters. Return the device and `calibrate_rig`'s result."""
    results, calibrate = [], enrollment.calibrate_rig

    def calibrate_and_capture(*arguments):
        results.append(calibrate(*arguments))
        return results[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(enrollment, "calibrate_rig", calibrate_and_capture)
        patch.setattr(
            key,
            "encrypt_key_file",
            partial(key.encrypt_key_file, kdf_parameters=KdfParameters(64, 1, 1)),
        )
        return CalibratedDevice.from_calibration(directory), results[0]


@pytest.fixture(scope="session")
def device(calibration):
    """The reference rig, calibrated once. Treat it as read-only."""
    return calibration[0]


@pytest.fixture(scope="session")
def demo(tmp_path_factory, isolated_state):
    """The output directory and the JSON report of one run of `demo`. Treat it as read-only."""
    return build_once(
        tmp_path_factory, "demo", lambda cwd: (cwd / "demo", run_cli_json("demo", cwd=cwd))
    )


@pytest.fixture(scope="session")
def reachable():
    """A function that returns a model's name, or skips the test if the hub cannot supply it."""

    def require_model(model):
        try:
            huggingface_hub.hf_hub_download(model, "config.json")
        except OSError as error:
            pytest.skip(f"{model} is unreachable: {error}")
        return model

    return require_model


@pytest.fixture(scope="session")
def whisper_base(reachable, isolated_state):
    """Install the anonymizer's public model."""
    reachable(backbone.REPOSITORY)
    backbone.install_backbone()
