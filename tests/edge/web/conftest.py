"""One library, one server and one browser, which the tests of the page share."""

import shutil

import pytest

from edge.library.sidecar import Sidecar
from tests.support.device import load_speech
from tests.support.faults import make_frame_corrupter, record_samples
from tests.support.shared import build_once
from tests.support.sidecars import make_transcript
from tests.support.web import start_server


@pytest.fixture(scope="session")
def recordings(device, tmp_path_factory):
    """A read-only directory of bundles, with a transcript for speech.lmic."""

    def record_bundles(directory):
        copy, bundles = device.copy_state(directory), directory / "bundles"
        bundles.mkdir()
        record_samples(copy.create_recorder()[0], load_speech(12), bundles / "speech.lmic")
        faulty_recorder, _ = copy.create_recorder(wrap_rig=make_frame_corrupter(range(4, 1000)))
        record_samples(faulty_recorder, load_speech(4), bundles / "rescued.lmic")
        record_samples(copy.create_recorder()[0], load_speech(6), bundles / "damaged.lmic")
        data = bytearray((bundles / "damaged.lmic").read_bytes())
        quarter = len(data) // 4
        data[quarter : 3 * quarter] = bytes(2 * quarter)
        (bundles / "damaged.lmic").write_bytes(data)
        (bundles / "<img src=x>.lmic").write_text("This is not a bundle.")
        transcript = make_transcript("Un café, s'il vous plaît. <b>bold</b>", "second segment")
        Sidecar.from_bundle(bundles / "speech.lmic", device.key).update_contents(
            transcript=transcript
        )
        return bundles

    return build_once(tmp_path_factory, "web-recordings", record_bundles)


@pytest.fixture(scope="session")
def server(device, recordings, tmp_path_factory):
    """A server for a copy of `recordings`. Its `temporary_directory` is its TMPDIR."""
    directory = tmp_path_factory.mktemp("web")
    library = shutil.copytree(recordings, directory / "library")
    shutil.copy(library / "speech.lmic", directory / "outside.lmic")
    temporary_directory = directory / "tmp"
    temporary_directory.mkdir()
    home = device.copy_state(directory).state_directory
    options = ["--psf", device.key_path, "--home", home, "--model", "openai/whisper-tiny"]
    with start_server(library, *options, env={"TMPDIR": str(temporary_directory)}) as server:
        server.library, server.temporary_directory = library, temporary_directory
        yield server
