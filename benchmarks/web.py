"""Time the library page in Chromium: `python -m benchmarks.web CORPUS`.

It measures the delay from a click to sound in a long recording, and scrolling through a long list.
Recording the inputs takes far longer than the measurements, so keep them with --cache.
"""

import itertools
import math
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import click
from playwright.sync_api import Page, sync_playwright

from benchmarks.library import record_missing_bundles
from benchmarks.rigs import PASSPHRASE, SAMPLE_RATE, concatenate_corpus, print_table
from edge.keys.device_key import DeviceKey
from edge.library.recognizer import Recognizer
from edge.record.pipeline import take_first_samples
from edge.web.app import create_app
from edge.web.server import run_server
from edge.web.session import Session

_CLICK_COUNT = 15
_SPEECH_SECONDS = 600
# It stores the delay from a click until the time at which the next audio buffer starts to play.
_PROBE_SCRIPT = """
addEventListener("pointerup", (event) => {
  Object.assign(window, { clickTime: event.timeStamp, delaySeconds: null });
}, true);
const start = AudioBufferSourceNode.prototype.start;
AudioBufferSourceNode.prototype.start = function (time) {
  window.delaySeconds ??= (performance.now() - clickTime) / 1000 + time - this.context.currentTime;
  start.call(this, time);
};
"""
_SCROLL_SCRIPT = """async () => {
  const viewport = document.getElementById("list-viewport"), intervals = [];
  let previous = await new Promise(requestAnimationFrame);
  for (let frame = 1; frame <= 600; frame++) {
    viewport.scrollTop = viewport.scrollHeight * frame / 600;
    const now = await new Promise(requestAnimationFrame);
    intervals.push(now - previous);
    previous = now;
  }
  return intervals;
}"""


def measure_list(page: Page, url: str) -> dict[str, str]:
    """Unlock the library, and scroll to the last row, which is the oldest recording."""
    page.goto(url)
    page.fill("#passphrase", PASSPHRASE)
    start_time = time.perf_counter()
    page.keyboard.press("Enter")
    page.wait_for_selector("#list li")
    first_rows_seconds = time.perf_counter() - start_time
    page.wait_for_selector("#list-status:not(:has-text('checking'))")
    checked_seconds = time.perf_counter() - start_time
    intervals = sorted(page.evaluate(_SCROLL_SCRIPT))
    return {
        "unlock to the first rows": f"{first_rows_seconds:.2f} s",
        f"unlock until {page.inner_text('#list-status')} are checked": f"{checked_seconds:.2f} s",
        "frame interval while scrolling": f"median {statistics.median(intervals):.1f} ms, "
        f"99th percentile {intervals[math.floor(0.99 * len(intervals))]:.1f} ms",
    }


def measure_clicks(page: Page, bundle_name: str) -> dict[str, str]:
    """Open the visible row `bundle_name`, and click at random positions of its whole waveform."""
    page.click(f"#list b:text-is('{bundle_name}')")
    for _ in range(10):
        page.click("#zoom-out")
    rng, delays = random.Random(0), []
    width = page.evaluate("() => document.getElementById('waveform').clientWidth")
    for _ in range(_CLICK_COUNT):
        page.click("#waveform", position={"x": rng.uniform(0, 0.98 * width), "y": 30})
        while (delay := page.evaluate("() => window.delaySeconds")) is None:
            page.wait_for_timeout(50)
        delays.append(delay)
        page.wait_for_timeout(rng.uniform(500, 3000))
    label = f"click to sound in {page.inner_text('#time').split()[-1]}, {_CLICK_COUNT} clicks"
    return {label: f"median {statistics.median(delays):.2f} s, maximum {max(delays):.2f} s"}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("corpus", type=click.Path(exists=True, resolve_path=True, path_type=Path))
@click.option(
    "--cache",
    "cache_directory",
    type=click.Path(resolve_path=True, path_type=Path),
    help="Keep the recorded inputs in this directory, which benchmarks.library can share.",
)
@click.option("--seconds", "long_seconds", default=10800, help="The length of the long bundle.")
@click.option("--rows", "row_count", default=2000, help="The number of recordings in the list.")
def main(corpus: Path, cache_directory: Path | None, long_seconds: int, row_count: int) -> None:
    with tempfile.TemporaryDirectory() as work_directory, sync_playwright() as playwright:
        cache_directory = cache_directory or Path(work_directory, "cache")
        long_path = cache_directory / f"{long_seconds}.lmic"
        # It is recorded after the long one, which is therefore the last row.
        short_path = cache_directory / f"after-{long_seconds}.lmic"
        audio = concatenate_corpus(corpus, _SPEECH_SECONDS)
        blocks = take_first_samples(itertools.repeat(audio), long_seconds * SAMPLE_RATE)
        audio_by_path = {long_path: blocks, short_path: [audio[:SAMPLE_RATE]]}
        record_missing_bundles(cache_directory, 0, audio_by_path)
        copy_paths = [
            Path(shutil.copy(short_path, Path(work_directory, f"copy-{index}.lmic")))
            for index in range(row_count - 1)
        ]
        key_path = cache_directory / "keys" / "0.npz"
        session = Session([long_path, *copy_paths], [key_path], DeviceKey.from_file, 86400)
        app = create_app(session, cache_directory / "home-0", Recognizer(), repr)
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        with run_server(app, 0) as url:
            page = browser.new_page()
            page.add_init_script(_PROBE_SCRIPT)
            page.set_default_timeout(600_000)
            results = measure_list(page, url) | measure_clicks(page, long_path.name)
            browser.close()
            session.close_session()
    print_table([{"measurement": label, "result": result} for label, result in results.items()])


if __name__ == "__main__":
    main()
