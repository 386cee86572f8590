"""End-to-end tests of the page in Chromium, each with an axe-core accessibility check."""

import base64
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import expect

from edge import api
from edge.audio.timeline import Gap
from edge.bundle.crypto import read_signer
from edge.library.sidecar import Sidecar
from tests.support.device import PASSPHRASE, SPEECH_PATH, load_speech, run_cli
from tests.support.faults import record_samples
from tests.support.pulseaudio import pulseaudio  # noqa: F401
from tests.support.web import start_chromium, start_server

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)
MARKUP = "<img src=x onerror=alert(1)> & <script>"


# Playwright runs an event loop, which must not outlive this module.
@pytest.fixture(scope="module")
def browser():
    with start_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error or a violation of the security policy."""
    page, errors = browser.new_page(viewport={"width": 1240, "height": 780}), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", lambda log: "Security Policy" in log.text and errors.append(log.text))
    yield page
    page.close()
    assert not errors


def check_accessibility(page, state_name):
    """Run axe-core, and save a screenshot if $LMIC_SCREENSHOTS names a directory."""
    if directory := os.environ.get("LMIC_SCREENSHOTS"):
        page.screenshot(path=Path(directory, f"{state_name}.png"))
    results = Axe().run(page)
    assert results.violations_count == 0, results.generate_report()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def open_recording(page, server, file_name):
    row = server.unlock_library()[file_name]
    page.goto(server.url)
    page.locator("#list button", has_text=row["title"] or file_name).click()


def test_unlock_and_lock(page, server):
    server.request_json("POST", "lock")
    page.goto(server.url)
    page.fill("#passphrase", "wrong passphrase")
    page.keyboard.press("Enter")
    expect(page.locator("#unlock-error")).to_contain_text("passphrase")
    check_accessibility(page, "locked")
    page.fill("#passphrase", PASSPHRASE)
    page.keyboard.press("Enter")
    expect(page.locator("#list li")).to_have_count(4)
    expect(page.locator("#list")).to_contain_text("<img src=x>.lmic")
    page.get_by_role("button", name="Lock", exact=True).click()
    expect(page.locator("#passphrase")).to_be_visible()
    assert ".lmic" not in page.content()
    assert server.request_json("GET", "session")["is_locked"]


def test_search_plays_the_match_and_transcript_follows(page, server):
    server.unlock_library()
    page.goto(server.url)
    page.fill("#search", "CAFE s'il")
    expect(page.locator("#matches mark")).to_have_text("café, s'il")
    page.click("#matches button")
    expect(page.locator("#transcript span.current")).to_have_text(re.compile("vous|plaît|bold"))
    expect(page.locator("#transcript")).to_contain_text("<b>bold</b>")
    expect(page.locator("#state")).to_have_text("Verified")
    page.locator("#transcript span span", has_text="segment").click()
    expect(page.locator("#time")).to_have_text("0:12 / 0:12")
    expect(page.locator("#play")).to_have_text("Play")
    page.locator("#detail").focus()
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#time")).to_have_text("0:07 / 0:12")
    page.keyboard.press("]")
    expect(page.locator("#speed")).to_have_value("1.25")
    check_accessibility(page, "search")
    page.keyboard.press("Space")
    expect(page.locator("#time")).to_have_text("0:12 / 0:12")


@pytest.mark.parametrize("speed", [0.5, 1.5, 2])
def test_speed_changes_duration_and_keeps_pitch(page, server, speed):
    page.goto(server.url)
    script = """async (speed) => {
      const { TimeStretcher } = await import(`${location.href}static/stretch.js`);
      const stretcher = new TimeStretcher(16000, speed);
      const tone = Float32Array.from({ length: 64000 }, (_, i) => Math.sin(i * Math.PI / 40));
      const chunks = [tone.slice(0, 9001), tone.slice(9001)];
      const output = chunks.flatMap((chunk) => [...stretcher.processSamples(chunk)]);
      const crossings = output.filter((value, i) => value > 0.5 && output[i - 1] <= 0.5);
      return [output.length, crossings.length];
    }"""
    sample_count, cycle_count = page.evaluate(script, speed)
    assert sample_count == pytest.approx(64000 / speed, rel=0.02)
    assert cycle_count / sample_count * 16000 == pytest.approx(200, rel=0.01)


def test_title_and_notes_stay_text(page, server, device):
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 390, "height": 780})
    open_recording(page, server, "speech.lmic")
    page.fill("#title", MARKUP)
    page.fill("#notes", f"{MARKUP}\nsecond line")
    expect(page.locator("#save-status")).to_have_text("Saved")
    contents = Sidecar.from_bundle(server.library / "speech.lmic", device.key).read_contents()
    assert (contents.title, contents.notes) == (MARKUP, f"{MARKUP}\nsecond line")
    page.locator("#back").scroll_into_view_if_needed()
    check_accessibility(page, "narrow-dark")
    page.click("#back")
    expect(page.locator("#list")).to_contain_text(MARKUP)
    assert page.locator("nav img").count() == 0


@pytest.mark.parametrize(
    ("file_name", "expected_label", "theme"),
    [("rescued.lmic", "Rescued", "light"), ("damaged.lmic", "Lost", "dark")],
)
def test_irregular_spans_are_explained(page, server, file_name, expected_label, theme):
    page.emulate_media(color_scheme=theme)
    open_recording(page, server, file_name)
    expect(page.locator("#legend")).to_contain_text(expected_label)
    check_accessibility(page, expected_label.lower())


def test_grant_and_second_passphrase_open_marked_recordings(page, device, tmp_path):
    device, library, keys = device.copy_state(tmp_path), tmp_path / "library", tmp_path / "keys"
    library.mkdir()
    keys.mkdir()
    recorder, speech = device.create_recorder()[0], load_speech(1)
    blocks = [speech, Gap(0, 16000, np.zeros(8000, np.float32)), speech]
    recorder.store_bundle(recorder.start_encoding(blocks, is_live=False), library / "dropout.lmic")
    record_samples(device.create_recorder("analog", 4)[0], speech[:4000], library / "analog.lmic")
    shutil.copy(device.key_path, keys)
    sidecar = Sidecar.from_bundle(library / "dropout.lmic", device.key)
    sidecar.update_contents(notes="for the owner only")
    grant_passphrase, grant_options = PASSPHRASE[::-1], ["--psf", keys, "-o", keys / "grant.npz"]
    environment = {"LMIC_NEW_PASSPHRASE": grant_passphrase}
    run_cli("key", "grant", library / "dropout.lmic", *grant_options, env=environment)

    def submit_passphrase(passphrase):
        page.fill("#passphrase", passphrase)
        page.keyboard.press("Enter")

    with start_server(library, "--psf", keys) as server:
        page.goto(server.url)
        submit_passphrase(grant_passphrase)
        page.click("#list button:has-text('dropout.lmic')")
        expect(page.locator("#legend")).to_contain_text("Dropout0:01.0\u20130:01.5")
        expect(page.locator("#state")).to_have_text("Incomplete")
        expect(page.locator("#grant-notice")).to_be_visible()
        expect(page.locator("#detail-error")).to_be_empty()
        expect(page.locator("#notes")).to_have_value("")
        check_accessibility(page, "grant")
        page.click("#list button:has-text('analog.lmic')")
        expect(page.locator("#state")).to_have_text("No key")
        page.click("#add-passphrase")
        submit_passphrase(grant_passphrase)
        expect(page.locator("#unlock-error")).to_contain_text("passphrase")
        page.click("#unlock-cancel")
        page.click("#list button:has-text('analog.lmic')")
        page.click("#add-passphrase")
        submit_passphrase(PASSPHRASE)
        page.click("#list button:has-text('analog.lmic')")
        expect(page.locator("#state")).to_have_text("Unattested")
        expect(page.locator("#legend")).to_contain_text("Unattested0:00.0\u20130:00.2")
        page.click("#list button:has-text('dropout.lmic')")
        expect(page.locator("#notes")).to_have_value("for the owner only")
        expect(page.locator("#grant-notice")).to_be_hidden()
        expect(page.locator("#add-passphrase")).to_be_hidden()


def test_saved_excerpt_verifies_without_a_key(page, server, device, tmp_path):
    open_recording(page, server, "speech.lmic")
    expect(page.locator("#transcript")).to_contain_text("café")
    page.locator("#transcript span span", has_text="vous").select_text()
    expect(page.locator("#selection-start")).to_have_value("0:03.00")
    expect(page.locator("#selection-end")).to_have_value("0:03.50")
    box = page.locator("#waveform").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 20)
    page.mouse.up()
    with page.expect_download() as download:
        page.click("#save-excerpt")
    excerpt_path, signer_path = tmp_path / "quote.wav", tmp_path / "device.pub"
    download.value.save_as(excerpt_path)
    excerpt = api.verify_excerpt(excerpt_path)
    assert (excerpt.start_seconds, excerpt.end_seconds) == pytest.approx((3, 6), abs=0.05)
    with page.expect_download() as download:
        page.click("#save-signer")
    download.value.save_as(signer_path)
    assert read_signer(signer_path) == device.key.signer

    def drop_file(name, data):
        script = """([name, bytes]) => {
          const dataTransfer = new DataTransfer();
          dataTransfer.items.add(new File([Uint8Array.fromBase64(bytes)], name));
          dispatchEvent(new DragEvent("drop", { dataTransfer }));
        }"""
        page.evaluate(script, [name, base64.b64encode(data).decode()])

    with start_server() as keyless_server:
        page.goto(keyless_server.url)
        expect(page.locator("#keyless")).to_be_visible()
        heading, data = page.locator("#verify-result h3"), excerpt_path.read_bytes()
        drop_file("quote.wav", data)
        expect(heading).to_contain_text("signer is not checked")
        page.set_input_files("#signer-file", signer_path)
        expect(heading).to_have_text("Authentic, and signed by that device")
        check_accessibility(page, "verify")
        drop_file("edited.wav", data[:1000] + bytes([data[1000] ^ 16]) + data[1001:])
        expect(heading).to_have_text("Not verified")


def test_damaged_sidecar_and_conflicting_edit_lose_no_text(page, server, device):
    sidecar = Sidecar.from_bundle(server.library / "damaged.lmic", device.key)
    sidecar.update_contents(notes="old")
    sidecar.path.write_bytes(sidecar.path.read_bytes()[:-1])
    open_recording(page, server, "damaged.lmic")
    page.click("#reset-sidecar")
    expect(page.locator("#notes")).to_be_editable()
    assert len(list(server.library.glob("*.damaged"))) == 1
    sidecar.update_contents(notes="other tab")
    page.fill("#notes", "this tab")
    expect(page.locator("#save-status")).to_have_text("Not saved")
    assert sidecar.read_contents().notes == "other tab"
    page.click("#overwrite")
    expect(page.locator("#save-status")).to_have_text("Saved")
    assert sidecar.read_contents().notes == "this tab"


def test_long_list_renders_only_visible_rows(page, device, tmp_path):
    for index in range(2000):
        (tmp_path / f"{index:04}.lmic").write_text("This is not a bundle.")
    environment = {"LMIC_PASSPHRASE": PASSPHRASE}
    with start_server(tmp_path, "--psf", device.key_path, env=environment) as server:
        page.goto(server.url)
        expect(page.locator("#list-status")).to_have_text("2,000 recordings")
        page.locator("#list-viewport").evaluate("(list) => list.scrollTo(0, list.scrollHeight)")
        page.locator("#list button", has_text="1999.lmic").click()
        expect(page.locator("#state-error")).to_contain_text("1999.lmic is not a bundle")
        assert page.locator("#list li").count() < 50
        check_accessibility(page, "unreadable")


def test_transcription_shows_progress_and_text(page, server, reachable):
    reachable("openai/whisper-tiny")
    open_recording(page, server, "rescued.lmic")
    page.fill("#language", "en")
    page.click("#transcribe")
    expect(page.locator("#transcription-progress")).to_be_visible()
    expect(page.locator("#transcription-progress")).to_be_hidden(timeout=240_000)
    expect(page.locator("#transcript-error")).to_be_empty()
    expect(page.locator("#transcript")).to_contain_text(re.compile(r"(\w+\W+){4}"))


@pytest.mark.skipif(not shutil.which("pulseaudio"), reason="needs PulseAudio")
def test_first_recording_in_an_empty_library(page, device, tmp_path, pulseaudio):  # noqa: F811
    home, library = device.copy_state(tmp_path).state_directory, tmp_path / "library"
    library.mkdir()
    options = ["--psf", device.key_path, "--home", home]
    with start_server(library, *options, env={"LMIC_PASSPHRASE": PASSPHRASE}) as server:
        page.goto(server.url)
        expect(page.locator("#no-selection")).to_contain_text("No recordings yet")
        check_accessibility(page, "empty")
        page.click("#record-open")
        page.click("#record-toggle")
        expect(page.locator("#record-status")).to_contain_text("Recording from")
        with pulseaudio.play_file(SPEECH_PATH) as player:
            expect(page.locator("#record-level")).not_to_have_attribute("value", "-60")
            expect(page.locator("#sensor-image")).to_be_visible()
            expect(page.locator("#record-timer")).not_to_have_text("0:00")
            check_accessibility(page, "recording")
            player.terminate()
        page.click("#record-toggle")
        expect(page.locator("#metadata")).to_contain_text("Microphone")
        assert len(list(library.glob("*.lmic"))) == 1
    expect(page.locator("#page-error")).to_contain_text("The library has stopped")
    expect(page.locator("#list li")).to_have_count(0)
