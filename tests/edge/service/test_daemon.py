import threading
from dataclasses import replace

import pytest

from edge.bundle.reader import BundleReader
from edge.errors import HardwareError
from tests.support.device import run_cli_json
from tests.support.playback import decode_bundle, wait_until


def wait_for_bundles(service, caplog, count):
    wait_until(lambda: len(service.get_bundle_paths(caplog)) == count)
    return service.get_bundle_paths(caplog)


def test_toggle_records_samples_between_presses(service, caplog, systemd):
    # A click before the service starts must be ignored.
    service.set_button(True)
    service.set_button(False)
    service.start_service("toggle")
    start, _ = service.hold_button(0.3)
    service.advance_clock(0.3)
    stop, _ = service.hold_button(0.05)
    result = service.assert_bundle_samples(*wait_for_bundles(service, caplog, 1), start, stop)
    assert result.optics_match and not result.unattested
    systemd.wait_for_status("ready")
    assert service.led_history == ["READY", "RECORDING", "FINISHING", "READY"]
    assert systemd.statuses == ["ready", "recording", "finishing", "ready"]


def test_press_during_backlog_starts_new_recording(service, caplog, systemd):
    service.start_service()
    service.camera_gate.clear()
    spans = [service.hold_button(seconds) for seconds in (0.3, 0.03, 0.2)]
    wait_until(lambda: caplog.messages.count("recording") == 3)
    systemd.wait_for_status("finishing")
    service.camera_gate.set()
    for path, span in zip(wait_for_bundles(service, caplog, 3), spans, strict=True):
        assert not service.assert_bundle_samples(path, *span).unattested


def test_shutdown_closes_live_and_pending_bundles(service, caplog, systemd):
    service.start_service()
    service.camera_gate.clear()
    spans = [service.hold_button(0.2), service.hold_button(0.2), (service.set_button(True), None)]
    wait_until(lambda: caplog.messages.count("recording") == 3)
    service.advance_clock(0.2)
    service.stop_event.set()
    wait_until(lambda: "STOPPING=1" in systemd.messages)
    wait_until(lambda: all(queue.should_bypass_optics for queue in service.encoder_queues))
    service.stop_service()
    for path, span in zip(wait_for_bundles(service, caplog, 3), spans, strict=True):
        result = service.assert_bundle_samples(path, *span)
        assert result.faults == ["hurried"] and result.audio_seconds >= 0.2


def test_full_session_queue_sheds_load_and_refuses_presses(service, caplog):
    service.start_service(max_pending_recordings=3)
    service.camera_gate.clear()
    spans = [service.hold_button(0.1)]
    wait_until(lambda: service.is_camera_blocked)  # An earlier bypass would empty the queue.
    spans += [service.hold_button(0.1) for _ in range(3)]
    assert "3 recordings are waiting" in service.systemd.wait_for_status("fault")
    wait_until(lambda: service.encoder_queues[0].should_bypass_optics)
    service.camera_gate.set()
    paths = wait_for_bundles(service, caplog, 3)
    assert service.assert_bundle_samples(paths[0], *spans[0]).faults == ["hurried"]
    assert service.assert_bundle_samples(paths[2], *spans[2]).faults == []


def test_full_encoder_queue_switches_previous_recording_to_fallback(service, caplog):
    service.start_service()
    service.camera_gate.clear()
    first = service.hold_button(0.1)
    wait_until(lambda: "recording" in caplog.messages)
    service.recorder.max_backlog_seconds = 1.5 * service.recorder.mode.frames_per_slot / 50
    second = service.hold_button(1.2)
    wait_until(lambda: service.encoder_queues[0].should_bypass_optics)
    service.camera_gate.set()
    first_path, second_path = wait_for_bundles(service, caplog, 2)
    assert service.assert_bundle_samples(first_path, *first).faults == ["hurried"]
    # Its own queue may have drained by the time that it is exposed.
    assert service.assert_bundle_samples(second_path, *second).faults in ([], ["hurried"])


@pytest.mark.parametrize(
    ("codec_name", "hint"), [("lite", "check the cooling"), ("dac", 'set codec = "lite-2"')]
)
def test_slow_encoder_ends_recording_and_keeps_audio(
    service, caplog, monkeypatch, codec_name, hint
):
    service.start_service(max_unencoded_seconds=10)
    codec_info = service.recorder.codec.info
    encoder_gate, encoder = threading.Event(), service.recorder.codec.create_encoder
    monkeypatch.setattr(
        service.recorder.codec, "create_encoder", lambda: encoder_gate.wait() and encoder()
    )
    start = service.set_button(True)
    # The bundle gets its description, with the codec's true name, before the name is replaced.
    wait_until(lambda: list(service.output_directory.iterdir()))
    service.recorder.codec.info = replace(codec_info, name=codec_name)
    service.advance_clock(10.5)
    status = service.systemd.wait_for_status("fault")
    assert "fell too far behind" in status and hint in status
    encoder_gate.set()
    assert (
        service.assert_bundle_samples(*wait_for_bundles(service, caplog, 1), start).audio_seconds
        > 10
    )


@pytest.mark.parametrize("cause", ["covered", "stalled"])
def test_optical_fault_is_reported_and_loses_no_audio(service, caplog, systemd, cause):
    def set_working(working):
        service.optics.brightness = float(working or cause != "covered")
        service.is_camera_working = working or cause != "stalled"

    hint = "screen is on and uncovered" if cause == "covered" else "check their cables"
    set_working(False)
    service.start_service()
    assert hint in systemd.wait_for_status("fault")
    set_working(True)
    systemd.wait_for_status("ready")

    set_working(False)
    span = service.hold_button(0.3)
    assert service.assert_bundle_samples(*wait_for_bundles(service, caplog, 1), *span).unattested
    assert hint in systemd.wait_for_status("fault")
    set_working(True)
    systemd.wait_for_status("ready")
    assert service.led_history[:2] + service.led_history[-2:] == ["FAULT", "READY"] * 2
    assert sum(hint in message for message in caplog.messages) == 2


def test_missing_microphone_closes_bundle_and_refuses_press(service, caplog, systemd):
    service.start_service()
    start = service.set_button(True)
    service.advance_clock(0.3)
    service.is_microphone_connected = False
    assert "plug one in" in systemd.wait_for_status("fault")
    service.advance_clock(0.2)
    stop = service.set_button(False)
    decoded, result = decode_bundle(*wait_for_bundles(service, caplog, 1), service.device.key)
    assert len(decoded) == stop - start
    [(gap_start, gap_end)] = result.gaps
    assert 0 < gap_start < gap_end - 0.2 and gap_end == result.audio_seconds

    service.hold_button(0.05)
    wait_until(lambda: "a press was refused" in caplog.text)
    service.is_microphone_connected = True
    systemd.wait_for_status("ready")
    assert len(list(service.output_directory.iterdir())) == 1


def test_full_disk_closes_bundles_and_refuses_presses(service, caplog, systemd):
    service.start_service()
    service.camera_gate.clear()
    spans = [service.hold_button(0.2), (service.set_button(True), None)]
    wait_until(lambda: caplog.messages.count("recording") == 2)
    service.recorder.min_free_bytes = 10**18
    service.camera_gate.set()
    for path, span in zip(wait_for_bundles(service, caplog, 2), spans, strict=True):
        assert "disk" in service.assert_bundle_samples(path, *span).faults
    service.set_button(False)
    service.hold_button(0.05)
    wait_until(lambda: "a press was refused" in caplog.text)
    assert "make room" in systemd.wait_for_status("fault")
    service.recorder.min_free_bytes = 0
    systemd.wait_for_status("ready")
    assert len(list(service.output_directory.iterdir())) == 2


def test_unusable_output_directory_uses_fallback(service, caplog, systemd, tmp_path):
    (tmp_path / "usb").touch()
    service.start_service(output_directory=tmp_path / "usb" / "bundles")
    span = service.hold_button(0.2)
    [path] = wait_for_bundles(service, caplog, 1)
    assert path.parent == service.output_directory
    assert not service.assert_bundle_samples(path, *span).unattested
    assert f"bundles go to {service.output_directory}" in systemd.wait_for_status("fault")
    (tmp_path / "usb").unlink()
    systemd.wait_for_status("ready")


def test_audio_is_buffered_until_directory_is_writable(service, caplog, systemd, tmp_path):
    service.start_service()
    service.camera_gate.clear()
    spans = [service.hold_button(0.2), service.hold_button(0.2)]
    wait_until(lambda: caplog.messages.count("recording") == 2)
    store_bundle = service.recorder.store_bundle

    def store_and_remove_directory(*arguments):
        del service.recorder.store_bundle
        recorded = store_bundle(*arguments)
        service.output_directory.rename(tmp_path / "away")
        service.output_directory.touch()
        return recorded

    service.recorder.store_bundle = store_and_remove_directory
    spans.append(service.hold_button(0.2))
    wait_until(lambda: caplog.messages.count("recording") == 3)
    service.camera_gate.set()
    assert "cannot create" in systemd.wait_for_status("fault")
    service.advance_clock(0.2)
    service.output_directory.unlink()
    assert not service.assert_bundle_samples(
        wait_for_bundles(service, caplog, 3)[2], *spans[2]
    ).unattested


def test_removed_disk_moves_remaining_audio_to_fallback(service, caplog, tmp_path):
    service.start_service(output_directory=tmp_path / "usb")
    store_bundle, progress_reports = service.recorder.store_bundle, []
    service.recorder.store_bundle = lambda encoder_queue, path, on_progress: store_bundle(
        encoder_queue,
        path,
        lambda recorded: (progress_reports.append(recorded), on_progress(recorded)),
    )
    service.set_button(True)
    wait_until(lambda: progress_reports)
    (tmp_path / "usb").rename(tmp_path / "pulled")
    [path] = wait_for_bundles(service, caplog, 1)
    assert path.parent == service.output_directory
    assert "ended by a failed write" in service.systemd.wait_for_status("fault")
    [first] = (tmp_path / "pulled").iterdir()
    decoded, result = decode_bundle(first, service.device.key, partial=True)
    assert result.verdict == "incomplete" and len(decoded) > 0
    assert run_cli_json("verify", path)["verdict"] == "complete"


def test_watchdog_pings_stop_when_worker_stalls(service, systemd):
    def count_watchdog_pings():
        return systemd.messages.count("WATCHDOG=1")

    service.start_service()
    wait_until(lambda: count_watchdog_pings() >= 2)
    service.camera_gate.clear()
    service.hold_button(0.1)
    wait_until(lambda: service.is_camera_blocked)
    systemd.wait_for_status("finishing")
    service.advance_clock(61)
    assert "hung" in systemd.wait_for_status("fault")
    stalled_ping_count = count_watchdog_pings()
    service.advance_clock(0.3)
    assert count_watchdog_pings() == stalled_ping_count
    service.camera_gate.set()
    systemd.wait_for_status("ready")
    wait_until(lambda: count_watchdog_pings() > stalled_ping_count)


def test_button_error_closes_bundle_and_stops_service(service, caplog, systemd):
    service.start_service()
    start = service.set_button(True)
    service.advance_clock(0.3)
    service.inject_button_error()
    wait_until(lambda: "STOPPING=1" in systemd.messages)
    with pytest.raises(HardwareError, match="GPIO17"):
        service.stop_service()
    assert (
        service.assert_bundle_samples(*wait_for_bundles(service, caplog, 1), start).audio_seconds
        >= 0.25
    )


def test_library_error_message_is_not_logged(service, caplog, monkeypatch):
    def raise_with_latents(latents):
        raise ValueError(f"secret {latents}")

    service.start_service()
    monkeypatch.setattr(service.recorder.codec, "quantize_latents", raise_with_latents)
    service.hold_button(0.1)
    assert "encoding failed: ValueError" in service.systemd.wait_for_status("fault")
    assert "secret" not in caplog.text


def test_silence_fault_is_active_until_sound_is_recorded(service, caplog, systemd):
    speech_samples = service.microphone_samples
    service.microphone_samples = 0 * speech_samples
    service.start_service(silence_grace_seconds=0.1)
    service.set_button(True)
    assert "pure silence so far" in systemd.wait_for_status("fault")
    service.set_button(False)
    (path,) = wait_for_bundles(service, caplog, 1)
    wait_until(lambda: f"{path} holds pure silence" in systemd.statuses[-1])
    assert service.led_history[-1] == "FAULT" and f"{path} holds pure silence" in caplog.text
    service.hold_button(0.3)
    second_path = wait_for_bundles(service, caplog, 2)[1]
    wait_until(lambda: f"{second_path} holds pure silence" in systemd.statuses[-1])
    assert "has cleared" not in caplog.text
    service.microphone_samples = speech_samples
    service.hold_button(0.3)
    wait_for_bundles(service, caplog, 3)
    wait_until(lambda: service.led_history[-1] == "READY")
    assert caplog.messages.count("the silence fault has cleared") == 1


def test_recording_continues_in_new_bundle_at_duration_limit(service, caplog, systemd):
    service.recorder.max_bundle_seconds = 1
    service.start_service()
    start, stop = service.hold_button(2.5)
    offsets = range(start, stop, 16000)
    for path, offset in zip(wait_for_bundles(service, caplog, len(offsets)), offsets, strict=True):
        service.assert_bundle_samples(path, offset, min(offset + 16000, stop))
    systemd.wait_for_status("ready")
    assert service.led_history == ["READY", "RECORDING", "FINISHING", "READY"]


def test_bundles_are_signed_as_microphone_and_numbered_in_order(service, caplog):
    service.start_service()
    service.hold_button(0.1)
    service.hold_button(0.1)
    first_path, second_path = wait_for_bundles(service, caplog, 2)
    with BundleReader(first_path) as first, BundleReader(second_path) as second:
        assert first.header.source == second.header.source == "microphone"
        assert 0 < first.header.sequence_number < second.header.sequence_number
