"""Tests of the HTTP API with real bundles."""

import gc
import io
import weakref

import numpy as np
import pytest
import soundfile

from edge.bundle.records import FallbackRecord
from edge.keys.device_key import DeviceKey
from edge.playback.codec_cache import CodecCache
from edge.web import media
from edge.web.catalog import Entry
from edge.web.session import Session
from tests.support.device import PASSPHRASE, run_cli, run_cli_json
from tests.support.faults import read_payloads, rewrite_bundle
from tests.support.playback import wait_until
from tests.support.web import start_server

pytestmark = pytest.mark.slow


def test_locked_library_reveals_nothing(server):
    prefix = f"recordings/{server.unlock_library()['speech.lmic']['id']}"
    server.request_json("POST", "lock")
    for passphrase in "", "wrong passphrase":
        server.request_json("POST", "unlock", {"passphrase": passphrase}, 400)
    body = {"query": "cafe", "value": "x", "expected": "", "language": ""}
    for method, paths in {
        "GET": ["recordings", "recorder", prefix]
        + [f"{prefix}/{name}" for name in ("audio", "waveform", "signer")],
        "PUT": [f"{prefix}/notes"],
        "POST": ["search", "rescan", "recorder", f"{prefix}/excerpt", f"{prefix}/transcribe"],
    }.items():
        for path in paths:
            server.request_json(method, f"{path}?start=0&end=1", body, 423)


@pytest.mark.parametrize("is_idle", [False, True])
def test_locking_releases_the_key(device, recordings, is_idle):
    session = Session([recordings], [device.key_path], DeviceKey.from_file, 0 if is_idle else 600)
    session.unlock_library(PASSPHRASE)
    entry = session.get_catalog().find_entry(recordings / "speech.lmic")
    assert media.read_pcm(entry, (0, 1))
    key_reference = weakref.ref(entry.get_key())
    del entry
    session.lock_if_idle()
    assert (session.catalog is None) == is_idle
    session.lock_library()
    wait_until(lambda: gc.collect() >= 0 and key_reference() is None)


def test_polling_does_not_prevent_the_idle_lock(device, tmp_path):
    options = ["--psf", device.key_path, "--lock-after", 2]
    with start_server(tmp_path, *options) as server:
        server.request_json("POST", "unlock", {"passphrase": "wrong passphrase"}, 400)
        assert not server.request_json("POST", "unlock", {"passphrase": PASSPHRASE})["is_locked"]
        wait_until(lambda: server.send_request("GET", "api/recordings").status == 423)


def test_only_given_bundles_are_served(server):
    states = {name: row["state"] for name, row in server.unlock_library().items()}
    assert states.keys() == {"speech.lmic", "rescued.lmic", "damaged.lmic", "<img src=x>.lmic"}
    assert (states["damaged.lmic"], states["<img src=x>.lmic"]) == ("damaged", "unreadable")
    for name in "speech.lmic", "..%2Foutside.lmic", "0" * 16:
        server.request_json("GET", f"recordings/{name}/audio?start=0&end=1", None, 404)


def test_audio_and_excerpt_equal_those_of_the_commands(server, device, tmp_path):
    prefix = f"api/recordings/{server.unlock_library()['speech.lmic']['id']}"
    arguments = [server.library / "speech.lmic", "--psf", device.key_path, "--start", 3, "--end", 5]
    run_cli("play", *arguments, "-o", tmp_path / "audio.wav")
    chunks = [server.send_request("GET", f"{prefix}/audio?start={s}&end={s + 1}") for s in (3, 4)]
    samples = np.frombuffer(b"".join(chunk.body for chunk in chunks), "<i2")
    np.testing.assert_array_equal(samples, soundfile.read(tmp_path / "audio.wav", dtype="int16")[0])
    run_cli("excerpt", *arguments, "-o", tmp_path / "quote.wav")
    excerpt = server.send_request("POST", f"{prefix}/excerpt?start=3&end=5").body
    assert excerpt == (tmp_path / "quote.wav").read_bytes()
    assert server.request_json("POST", "verify-excerpt", excerpt)["start_seconds"] == 3
    error = server.request_json("POST", "verify-excerpt", excerpt + bytes(2**21), 400)["error"]
    assert "not an authentic excerpt" in error["message"]
    assert not list(server.temporary_directory.rglob("*.wav"))


@pytest.mark.parametrize("query", ["", "start=nan&end=1", "start=2&end=1", "start=0&end=1e9"])
def test_bad_span_is_refused(server, query):
    entry_id = server.unlock_library()["speech.lmic"]["id"]
    error = server.request_json("GET", f"recordings/{entry_id}/audio?{query}", None, 400)["error"]
    assert "span" in error["message"]


def test_rescued_spans_exclude_attested_audio(server, device):
    path = f"recordings/{server.unlock_library()['rescued.lmic']['id']}/waveform?start=0&end=4"
    waveform = server.request_json("GET", path)
    report = run_cli_json(
        "verify", server.library / "rescued.lmic", "--psf", device.key_path, expected_exit_code=3
    )
    assert len(waveform["peaks"]) == 4 * media.PEAKS_PER_SECOND
    assert report["attested_seconds"] > 0
    np.testing.assert_allclose(waveform["spans"]["rescued"], report["unattested_spans"])
    assert waveform["spans"]["unattested"] == []


def test_slot_rebuilt_from_rescued_slots_is_unattested(device, recordings, tmp_path):
    # Both recordings start with the same audio, so their first slots have the same codes.
    payloads = read_payloads(recordings / "rescued.lmic", device.key)
    [fallback] = [p for p in payloads if isinstance(p, FallbackRecord) and p.slot.position == 1]

    def replace_first_exposures(payloads):
        stream_info, first_exposure, second_exposure, *others = payloads
        assert (first_exposure.slot.position, second_exposure.slot) == (0, fallback.slot)
        return [stream_info, fallback, *others]

    path = rewrite_bundle(device, recordings / "speech.lmic", replace_first_exposures, tmp_path)
    spans = media.read_waveform(Entry("", path, device.key, CodecCache()), (0, 4))["spans"]
    slot_seconds = fallback.slot.frame_count / 50
    np.testing.assert_allclose(spans["unattested"], [(0, slot_seconds)])
    np.testing.assert_allclose(spans["rescued"], [(slot_seconds, 2 * slot_seconds)])
    assert spans["lost"] == []


def test_stale_edit_does_not_replace_notes(server):
    path = f"recordings/{server.unlock_library()['rescued.lmic']['id']}"
    server.request_json("PUT", f"{path}/notes", {"value": "first tab", "expected": ""})
    server.request_json("PUT", f"{path}/notes", {"value": "second tab", "expected": ""}, 409)
    assert server.request_json("GET", path)["notes"] == "first tab"
    assert all(b"first tab" not in file.read_bytes() for file in server.library.iterdir())


def test_anonymized_export_has_another_voice(server, whisper_base):
    prefix = f"api/recordings/{server.unlock_library()['speech.lmic']['id']}"
    response = server.send_request("POST", f"{prefix}/anonymized?start=1&end=3")
    assert response.status == 200, response.body
    samples, sample_rate = soundfile.read(io.BytesIO(response.body))
    original = server.send_request("GET", f"{prefix}/audio?start=1&end=3").body
    assert len(samples) == 2 * sample_rate
    assert samples.std() > 0.005
    assert abs(np.corrcoef(samples, np.frombuffer(original, "<i2"))[0, 1]) < 0.5
