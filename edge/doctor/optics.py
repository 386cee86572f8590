"""Checks of the camera, screen and mask: each part, and then the whole optical path."""

from contextlib import ExitStack
from functools import partial

import numpy as np

from calibration.signals.exposure import capture_images
from calibration.signals.patterns import Grid, make_solid_picture
from edge.config import Config
from edge.device.slow_link import SLOW_LINK_HINT, format_slow_link_warning
from edge.device.state import StateDirectory
from edge.device.state_format import EnrollmentHeader
from edge.doctor.aim import get_light_advice, make_symmetric_mask, measure_exposure
from edge.doctor.results import CheckResult, CheckWarning, ResultCollector
from edge.errors import HardwareError
from edge.record.faults import Fault
from edge.rig.clock import MonotonicClock
from edge.rig.factory import open_rig
from edge.rig.pi.camera import open_camera
from edge.rig.pi.mask import open_mask
from edge.rig.pi.screen import open_screen
from edge.rig.protocols import Rig
from edge.rig.scheduler import ExposureScheduler

# Opening a quarter of a working LCD multiplies its light by far more than this.
_MIN_MASK_CONTRAST = 1.3


def check_optics(
    results: ResultCollector,
    state_directory: StateDirectory,
    config: Config,
    header: EnrollmentHeader | None,
    can_record: bool = True,
) -> bool:
    """Check the enrolled rig, or the Pi's if `header` is None. Return whether it is simulated.

    `can_record` is whether the enrollment and the signing key loaded, which exposures need.
    """
    with ExitStack() as stack:
        rig: Rig | None
        if header and header.rig_name != "pi":
            rig = stack.enter_context(open_rig(header.rig_name, header.seed, config))
            detail = "simulated" if rig.simulated else header.rig_name
            for part in ("camera", "screen", "mask"):
                results.add_result(CheckResult(part, "ok", detail))
        elif (rig := _open_rig_parts(results, config, stack)) is None:
            for part in ("light", "exposures", "speed"):
                results.skip_check(part, "the camera, screen and mask")
            return False
        # The [mask] section does not describe a plug-in's mask.
        has_lcd_mask = config.mask.kind != "fixed" and (
            not header or header.rig_name in ("pi", "sim")
        )
        results.run_check("light", partial(_check_light, rig, has_lcd_mask))
        if header and can_record:
            with results.capture_failure("exposures"):
                _check_recorder(results, state_directory, config, rig)
        else:
            for part in ("exposures", "speed"):
                results.skip_check(part, "a valid signing key" if header else "a calibration")
        return bool(rig.simulated)


def _check_recorder(
    results: ResultCollector, state_directory: StateDirectory, config: Config, rig: Rig
) -> None:
    from edge.record.pipeline import create_recorder, load_codec
    from edge.record.throughput import measure_throughput

    recorder = create_recorder(state_directory, config, rig, load_codec(config))
    results.run_check("exposures", lambda: _check_exposures(recorder.check_optics()))
    measure_throughput(recorder, state_directory.path)
    results.run_check(
        "speed", lambda: _check_speed(recorder.real_time_factor, recorder.codec.info.kbps)
    )


def _open_rig_parts(results: ResultCollector, config: Config, stack: ExitStack) -> Rig | None:
    """Open and check each part of the Pi's rig on `stack`. Return None if any fails."""
    camera = screen = mask = None
    clock = MonotonicClock()
    with results.capture_failure("camera"):
        opened_camera = stack.enter_context(open_camera(config.camera))
        opened_camera.start(exposure_seconds=0.02, frame_seconds=0.1)
        opened_camera.next_frame(clock.now())
        results.add_result(CheckResult("camera", "ok", opened_camera.description))
        camera = opened_camera
    with results.capture_failure("screen"):
        screen = stack.enter_context(open_screen(config.screen))
        height, width = screen.size
        results.add_result(
            CheckResult("screen", "ok", f"{width}x{height} through {config.screen.driver}")
        )
    with results.capture_failure("mask"):
        mask = stack.enter_context(open_mask(config.mask))
        results.add_result(CheckResult("mask", "ok", config.mask.kind))
    if camera and screen and mask:
        return Rig(clock, screen, mask, camera, simulated=False)
    return None


def _check_light(rig: Rig, has_lcd_mask: bool) -> str:
    scheduler = ExposureScheduler(rig)
    rig.mask.set(make_symmetric_mask(rig.mask.shape))
    timing, white, black = measure_exposure(rig, scheduler)
    if has_lcd_mask:
        # The LCD cannot be read back, so only its effect on the light shows that it works.
        pictures = [make_solid_picture(Grid(1, 1, 0, 0, *rig.screen.size), (255, 255, 255))]
        open_level = capture_images(scheduler.capture_frames, pictures, timing).mean()
        rig.mask.set(np.zeros(rig.mask.shape, np.uint8))
        closed_level = capture_images(scheduler.capture_frames, pictures, timing).mean()
        if open_level < _MIN_MASK_CONTRAST * closed_level:
            raise HardwareError(
                "closing the mask does not dim the light",
                hint='with a diffuser, set kind = "fixed" under [mask] in lmic.toml; with an LCD, '
                "check its wiring, and top and left there",
            )
    detail = f"brightness {white:.2f}/s, room light {black / white:.0%}"
    if advice := get_light_advice(white, black / white):
        raise CheckWarning(detail, hint=advice)
    return detail


def _check_exposures(fault: Fault | None) -> str:
    if fault:
        error_type = CheckWarning if fault is Fault.UNCHECKED else HardwareError
        raise error_type(fault.value[0], hint=fault.value[1])
    return "match the pictures shown"


def _check_speed(real_time_factor: float, kbps: float) -> str:
    if real_time_factor < 1:
        raise CheckWarning(format_slow_link_warning(real_time_factor), hint=SLOW_LINK_HINT)
    return f"{real_time_factor:.1f}x real time at {kbps:g} kbit/s"
