import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.signal
import soundfile

from edge.audio import devices
from edge.audio.devices import Gap, Loudspeaker, Microphone
from edge.errors import HardwareError

TIMES = np.arange(16000) / 16000
CHIRP = 0.5 * scipy.signal.chirp(TIMES, 200, 1, 3000, phi=90)
TONE = np.sin(2 * np.pi * 500 * np.arange(9600) / 48000)


def read_until(microphone, timestamp):
    blocks = []
    while not blocks or blocks[-1].end_time < timestamp:
        block = microphone.read(5)
        assert block is not None
        blocks.append(block)
    return blocks


def concatenate_blocks(blocks):
    return np.concatenate([block.samples for block in blocks])


def find_chirp(blocks):
    """Return the chirp's start time and its normalized correlation with `CHIRP`."""
    captured = concatenate_blocks(blocks)
    start = np.abs(scipy.signal.correlate(captured, CHIRP, "valid")).argmax()
    # The envelope is insensitive to a fractional delay.
    analytic = scipy.signal.hilbert(captured[start : start + len(CHIRP)])
    match = abs(np.vdot(analytic, CHIRP)) / np.vdot(CHIRP, CHIRP)
    return blocks[0].time + start / 16000, match


def test_microphone_captures_complete_signal_with_correct_timestamps(pulseaudio, tmp_path):
    soundfile.write(tmp_path / "chirp.wav", np.r_[np.zeros(4000), CHIRP], 16000)
    with Microphone("PULS", 16000) as microphone:
        blocks = read_until(microphone, 0)
        start_time = time.monotonic()
        assert pulseaudio.play_file(tmp_path / "chirp.wav").wait() == 0
        end_time = time.monotonic()
        blocks += read_until(microphone, end_time + 0.3)
    chirp_time, match = find_chirp(blocks)
    assert match == pytest.approx(1, abs=0.02)
    assert start_time < chirp_time < end_time - 0.8
    assert not any(isinstance(block, Gap) for block in blocks)


def test_loudspeaker_plays_all_samples(pulseaudio):
    with Microphone("pulse", 16000) as microphone:
        with Loudspeaker("pulse", 16000) as write:
            write(np.zeros(4000))
            write(CHIRP[:5])
            write(CHIRP[5:])
        blocks = read_until(microphone, time.monotonic() + 0.3)
    assert find_chirp(blocks)[1] == pytest.approx(1, abs=0.02)


@pytest.mark.slow
def test_loudspeaker_has_no_underrun_between_writes(pulseaudio):
    with Microphone("pulse", 16000) as microphone:
        with Loudspeaker("pulse", 16000) as write:
            write(np.r_[np.zeros(24000), CHIRP[:8000]])
            time.sleep(0.8)
            write(CHIRP[8000:])
        blocks = read_until(microphone, time.monotonic() + 0.3)
    assert find_chirp(blocks)[1] == pytest.approx(1, abs=0.02)


def test_interrupt_discards_queued_loudspeaker_samples(pulseaudio):
    with Microphone("pulse", 16000) as microphone:
        with pytest.raises(KeyboardInterrupt), Loudspeaker("pulse", 16000) as write:
            write(np.r_[np.zeros(48000), CHIRP])
            raise KeyboardInterrupt
        blocks = read_until(microphone, time.monotonic() + 0.3)
    assert np.abs(concatenate_blocks(blocks)).max() < 0.01


def test_microphone_seeks_to_exact_timestamp(pulseaudio):
    with Microphone("pulse", 16000) as microphone, Loudspeaker("pulse", 16000) as write:
        write(CHIRP)
        write(np.zeros(100))  # Returns once the device has the chirp.
        earlier = read_until(microphone, time.monotonic() - 0.2)
        press_time = earlier[-4].time + 100.5 / 16000
        microphone.seek_to_time(press_time)
        kept = [microphone.read(5) for _ in range(4)]
        assert 0 <= kept[0].time - press_time < 1 / 16000
        np.testing.assert_array_equal(
            concatenate_blocks(kept), concatenate_blocks(earlier[-4:])[101:]
        )
        assert np.abs(concatenate_blocks(kept)).max() > 0.4

        microphone.seek_to_time(press_time := time.monotonic() + 0.1)
        assert microphone.read(5).time >= press_time


def test_queue_overflow_produces_gap(pulseaudio):
    with Microphone("pulse", 16000, max_buffers=8) as microphone:
        blocks = read_until(microphone, time.monotonic() + 0.3)
        time.sleep(1)
        blocks += read_until(microphone, time.monotonic())
    assert sum(len(block) for block in blocks if isinstance(block, Gap)) > 0.3 * 16000
    assert sum(map(len, blocks)) / 16000 == pytest.approx(
        blocks[-1].end_time - blocks[0].time, abs=0.2
    )


def test_disconnect_raises_and_reconnect_produces_gap(pulseaudio, monkeypatch):
    with Microphone("pulse", 16000) as microphone:
        read_until(microphone, 0)
        pulseaudio.stop()
        disconnect_time = time.monotonic()
        with monkeypatch.context() as patch, pytest.raises(HardwareError, match="stopped"):
            patch.setattr(microphone, "stall_timeout_seconds", 0.3)
            read_until(microphone, disconnect_time + 10)
        with pytest.raises(HardwareError, match="microphone"):
            microphone.reopen()
        pulseaudio.start()
        reconnect_time = time.monotonic()
        microphone.reopen()
        gap, block = microphone.read(5), microphone.read(5)
    assert (type(gap), type(block)) == (Gap, devices.AudioBlock)
    assert gap.time < disconnect_time + 0.1 and gap.end_time > reconnect_time - 0.1


def test_stalled_device_raises_hardware_error(pulseaudio, monkeypatch):
    with Microphone("pulse", 16000) as microphone:
        read_until(microphone, 0)
        monkeypatch.setattr(microphone, "stall_timeout_seconds", 0.3)
        pulseaudio.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(HardwareError, match="stopped"):
                read_until(microphone, time.monotonic() + 10)
        finally:
            pulseaudio.process.send_signal(signal.SIGCONT)


@pytest.fixture
def cards(monkeypatch):
    """Mock sound cards that accept only 48 kHz stereo, with no default device."""
    import sounddevice

    cards = SimpleNamespace(names=[], opened=[], gains=[0.2, 0.4], offsets=[0, 0])
    device_info = {"max_input_channels": 2, "default_samplerate": 48000.0}

    class Stream:
        def __init__(self, device, samplerate, channels, callback, **options):
            if (samplerate, channels) != (48000, 2):
                raise sounddevice.PortAudioError("Invalid sample rate", -9997)
            self.samplerate, self.closed, self.callback = samplerate, False, callback
            self.name = cards.relative_paths[device]
            cards.opened.append(self)

        def start(self):
            self.deliver(age=1, overflow=False)

        def deliver(self, age, overflow):
            times = SimpleNamespace(currentTime=9, inputBufferAdcTime=9 - age)
            samples = np.float32(TONE[:, None] * cards.gains + cards.offsets)
            self.callback(samples.tobytes(), 9600, times, SimpleNamespace(input_overflow=overflow))

        def close(self, ignore_errors):
            self.closed = True

    def query_devices():
        return [
            {"index": index, "name": name, **device_info}
            for index, name in enumerate(cards.relative_paths)
        ]

    monkeypatch.setattr(sounddevice, "query_devices", query_devices)
    monkeypatch.setattr(sounddevice, "RawInputStream", Stream)
    monkeypatch.setattr(sounddevice, "default", SimpleNamespace(device={"input": -1}))
    return cards


USB, HAT = "USB PnP Sound Device: Audio (hw:2,0)", "snd_rpi_googlevoicehat (hw:1,0)"


def test_microphone_opens_at_native_sample_rate(cards):
    """https://github.com/OHF-Voice/linux-voice-assistant/issues/5"""
    cards.relative_paths = [USB, "dsnoop"]
    with Microphone("", 16000) as microphone:
        block = microphone.read(0)
    assert block.sample_rate == 16000
    np.testing.assert_allclose(block.samples[500:], 0.3 * TONE[::3][500 : len(block)], atol=1e-3)


@pytest.mark.parametrize(
    ("gains", "offsets", "channel", "expected"),
    [
        ([0, 0.2], [0, 0], 0, 0.2),
        ([0.2, -0.2], [0, 0], 0, 0.2),
        ([0.01, 0], [-0.055, 0.3], 0, 0.01),
        ([0.5, 0.1], [0, -0.055], 2, 0.1),
    ],
    ids=["dead", "opposed", "offset", "chosen"],
)
def test_microphone_downmixes_channels(cards, gains, offsets, channel, expected):
    cards.relative_paths, cards.gains, cards.offsets = [USB], gains, offsets
    with Microphone("", 16000, channel=channel) as microphone:
        captured = microphone.read(0).samples
    np.testing.assert_allclose(captured[500:], expected * TONE[::3][500 : len(captured)], atol=1e-3)


def test_missing_channel_raises_hardware_error(cards):
    cards.relative_paths = [USB]
    with pytest.raises(HardwareError, match="no channel 3: it has 2"):
        Microphone("", 16000, channel=3).reopen()


def test_reopen_finds_device_after_index_change(cards):
    """https://github.com/spatialaudio/python-sounddevice/issues/570"""
    cards.relative_paths = [USB, HAT]
    with Microphone("usb", 16000) as microphone:
        cards.relative_paths = [HAT, USB]
        microphone.reopen()
    assert [(stream.name, stream.closed) for stream in cards.opened] == [(USB, True)] * 2


def test_empty_name_selects_default_device(cards):
    import sounddevice

    cards.relative_paths, sounddevice.default.device["input"] = [USB, HAT], 1
    with Microphone("", 16000):
        assert cards.opened[0].name == HAT


def test_driver_overflow_produces_gap(cards):
    cards.relative_paths = [USB]
    with Microphone("", 16000) as microphone:
        cards.opened[0].deliver(age=0.75, overflow=True)
        blocks = list(iter(lambda: microphone.read(0), None))
    assert [len(block) >= 800 for block in blocks if isinstance(block, Gap)] == [True]


@pytest.mark.parametrize(
    ("names", "name", "cause", "hint"),
    [
        ([], "", "no microphone is connected", "group audio"),
        ([USB, HAT], "", "no default microphone", HAT),
        ([USB, HAT], "Yeti", "no microphones match 'Yeti'", USB),
        ([USB, HAT], "hw", "2 microphones match 'hw'", HAT),
    ],
)
def test_unresolved_name_lists_devices(cards, names, name, cause, hint):
    cards.relative_paths = names
    with pytest.raises(HardwareError, match=cause) as caught, Microphone(name, 16000):
        pass
    assert hint in caught.value.hint


def test_missing_portaudio_gives_install_hint():
    script = """
import ctypes.util
ctypes.util.find_library = lambda name: None
from edge.audio.devices import HardwareError, Loudspeaker
try:
    Loudspeaker("", 16000).__enter__()
except HardwareError as error:
    print(error.hint)
"""
    assert b"libportaudio2" in subprocess.check_output([sys.executable, "-c", script])
