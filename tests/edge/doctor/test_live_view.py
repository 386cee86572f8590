"""Tests of the terminal view of `doctor --aim`."""

import os
import pty
import re
import select
import signal
import subprocess
import termios
import time

import numpy as np
import pytest

from edge.doctor.live_view import render_frame
from tests.support.device import CLI_COMMAND

FRAME_END = b"\x1b[J"


def parse_frame(frame):
    """Return the gray levels of a frame's pixels, from 0 to 23, and its lines without escapes."""
    lines = frame.decode().replace("\r", "").split("\n")
    cells = [re.findall(r"38;5;(\d+);48;5;(\d+)m\u2580", line) for line in lines]
    pixels = [row for line in cells if line for row in np.array(line, int).T - 232]
    return np.array(pixels), [re.sub(r"\x1b\[[\d;?]*[a-zA-Z]", "", line) for line in lines]


def read_until(descriptor, is_complete):
    output, deadline = b"", time.monotonic() + 120
    while not is_complete(output):
        assert time.monotonic() < deadline, output[-500:]
        assert select.select([descriptor], [], [], 120)[0], output[-500:]
        output += os.read(descriptor, 1 << 16)
    return output


def test_command_redraws_pseudo_terminal_until_interrupt(device, tmp_path):
    home = device.copy_state(tmp_path, "[sim]\nscreen_right_px = 100\n").state_directory
    controller, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (30, 100))
    environment = os.environ | {"TERM": "xterm-256color", "COLUMNS": "", "LINES": ""}
    command = [*CLI_COMMAND, "doctor", "--aim", "--home", home]
    process = subprocess.Popen(command, stdout=terminal, stderr=terminal, env=environment)
    try:
        output = read_until(controller, lambda output: output.count(FRAME_END) >= 3)
        termios.tcsetwinsize(terminal, (20, 60))
        output += read_until(controller, lambda output: output.count(FRAME_END) >= 3)
        process.send_signal(signal.SIGINT)
        output += read_until(controller, lambda output: re.search(b"(?s)1049l.*\n", output))
        assert process.wait(60) == 1
    finally:
        process.kill()
        os.close(controller)
        os.close(terminal)

    live_output, summary = output.split(b"\x1b[?25h\x1b[?1049l")
    assert live_output.startswith(b"\x1b[?1049h")
    frames = [parse_frame(frame) for frame in live_output.split(FRAME_END)[1:-1]]
    assert (frames[0][0].shape, frames[-1][0].shape) == ((50, 66), (30, 39))
    # The screen is to the right, so the mask's shadow leaves the left of the sensor dark.
    assert frames[0][0][:, :12].max() < 3 and frames[0][0][:, 25:].max() > 15
    readings = np.array(re.findall(rb"sharpness ([\d.]+) \(best ([\d.]+)\)", live_output), float)
    assert len(readings) >= 5
    np.testing.assert_array_equal(readings[:, 1], np.maximum.accumulate(readings[:, 0]))
    assert re.fullmatch(r"sharpness .*: aim right by about \d+% .*\r\n", summary.decode())


@pytest.mark.parametrize("seed", range(3))
def test_frame_fits_any_terminal(seed):
    rng = np.random.default_rng(seed)
    for column_count, line_count in [(1, 1), (80, 24), *rng.integers(2, 120, (8, 2)).tolist()]:
        image = rng.random((3, *rng.integers(60, 150, 2)), np.float32)
        frame = render_frame(image, ["reading " * 9, "advice " * 30], column_count, line_count)
        _, lines = parse_frame(frame)
        assert len(lines) <= line_count and max(map(len, lines)) <= max(column_count - 1, 1)


def test_image_keeps_orientation():
    image = np.zeros((3, 96, 128), np.float32)
    image[:, :48, 64:] = 0.01
    pixels, _ = parse_frame(render_frame(image, [], 80, 23))
    assert pixels.shape == (36, 48) and pixels[:17, 25:].min() == 23
    assert pixels[19:].max() == pixels[:, :23].max() == 0
