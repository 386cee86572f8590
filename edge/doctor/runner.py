"""Runs every check in turn.

Each check's module is imported inside `capture_failure`, so a broken library fails only the
checks that use it.
"""

from functools import partial
from pathlib import Path

from edge.config import CONFIG_FILE_NAME, Config, load_config
from edge.doctor import gpio, system
from edge.doctor.results import CheckResult, ResultCollector


def run_all_checks(state_directory: Path, results: ResultCollector) -> None:
    # If the configuration file is invalid, the other checks use the defaults.
    config, config_path = Config(), state_directory / CONFIG_FILE_NAME
    with results.capture_failure("config"):
        config = load_config(state_directory)
        results.add_result(
            CheckResult(
                "config", "ok", str(config_path) if config_path.exists() else "the defaults"
            )
        )
    results.run_check("libraries", system.check_libraries)
    if results.run_check("onnxruntime", system.check_onnxruntime):
        with results.capture_failure("codec"):
            from edge.doctor import codec

            results.run_check("codec", lambda: codec.check_codec(config.recording.codec))
    else:
        results.skip_check("codec", "onnxruntime")

    header, can_record, is_simulated = None, False, False
    with results.capture_failure("enrolment"):
        from edge.device.state import StateDirectory
        from edge.doctor import state as state_checks

        header, can_record = state_checks.check_enrollment(results, StateDirectory(state_directory))
    output_directory = config.recording.resolve_directory(state_directory)
    results.run_check(
        "recordings",
        lambda: system.check_output_directory(output_directory, config.recording.min_free_mb),
    )
    results.run_check("clock", system.check_clock)
    results.run_check("swap", system.check_swap)
    with results.capture_failure("optics"):
        from edge.device.state import StateDirectory
        from edge.doctor.optics import check_optics

        state = StateDirectory(state_directory)
        is_simulated = check_optics(results, state, config, header, can_record)
    if header is None:
        for part in ("state_key", "numbering"):
            results.skip_check(part, "a calibration")
    else:
        state = StateDirectory(state_directory)
        check_key = partial(state_checks.check_state_key, state, header, is_simulated)
        results.run_check("state_key", check_key)
        check_counter = partial(state_checks.check_sequence_counter, state)
        results.run_check("numbering", check_counter, is_required=False)

    # Other rigs than the Pi's can record files without a microphone, a button or an LED.
    is_pi = header is None or header.rig_name == "pi"
    with results.capture_failure("sound"):
        from edge.doctor.audio import check_loudspeaker, check_microphone

        audio = config.audio
        results.run_check(
            "microphone", lambda: check_microphone(audio.microphone, audio.channel), is_pi
        )
        results.run_check(
            "loudspeaker", lambda: check_loudspeaker(audio.loudspeaker), is_required=False
        )
    results.run_check("button", lambda: gpio.check_button(config.controls.button_pin), is_pi)
    results.run_check("led", lambda: gpio.check_led(config.controls.led_pin), is_pi)
