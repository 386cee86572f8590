"""Renders what the camera sees, for `doctor --snapshot`."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from calibration.procedure.characterization import MIN_EXPOSURE_SECONDS
from calibration.signals.exposure import CapturedFrame, Timing
from calibration.signals.patterns import Grid, Picture, make_solid_picture
from edge.doctor.aim import make_symmetric_mask
from edge.doctor.sharpness import make_spot_picture
from edge.rig.preview import measure_peak_level, normalize_to_uint8
from edge.rig.protocols import Rig
from edge.rig.scheduler import ExposureScheduler

_EXPOSURE_SECONDS, _SETTLE_SECONDS = (0.3, 0.06, MIN_EXPOSURE_SECONDS), 0.3
_MAX_PEAK_LEVEL = 0.8
_ZOOM, _CAPTION_HEIGHT_PX, _GAP_PX = 4, 30, 8


def capture_snapshot(rig: Rig) -> tuple[Image.Image, dict[str, float]]:
    """Return an image of three views, and the peak of each in full scales per second.

    An LCD shows a fixed pattern, never the secret one.
    """
    rig.mask.set(make_symmetric_mask(rig.mask.shape))
    scheduler, screen = ExposureScheduler(rig), Grid(1, 1, 0, 0, *rig.screen.size)
    views = {
        "white": make_solid_picture(screen, (255, 255, 255)),
        "spot": make_spot_picture(rig.screen.size),
        "black": make_solid_picture(screen, (0, 0, 0)),
    }
    frames = {name: _capture_unclipped_frame(scheduler, picture) for name, picture in views.items()}
    images = {name: frame.image / np.float32(seconds) for name, (frame, seconds) in frames.items()}
    # Subtract the room light, which is brighter than the spot.
    images["spot"] -= images["black"]
    peaks = {name: measure_peak_level(image) for name, image in images.items()}

    height, width = (_ZOOM * bins for bins in rig.camera.shape[1:])
    canvas = Image.new("RGB", (3 * width + 2 * _GAP_PX, _CAPTION_HEIGHT_PX + height), "#333")
    for index, (name, image) in enumerate(images.items()):
        left = index * (width + _GAP_PX)
        view = Image.fromarray(np.moveaxis(normalize_to_uint8(image), 0, 2))
        canvas.paste(
            view.resize((width, height), Image.Resampling.NEAREST), (left, _CAPTION_HEIGHT_PX)
        )
        clipped_fraction = frames[name][0].clipped_fraction
        caption = f"{name}: peak {peaks[name]:.3f}/s, clipped {clipped_fraction:.1%}"
        ImageDraw.Draw(canvas).text((left + 6, 5), caption, font=ImageFont.load_default(16))
    return canvas, peaks


def _capture_unclipped_frame(
    scheduler: ExposureScheduler, picture: Picture
) -> tuple[CapturedFrame, float]:
    """Return the longest exposure that does not clip, or else the shortest, and its duration."""
    for seconds in _EXPOSURE_SECONDS:
        [frame] = scheduler.capture_frames([picture], Timing(seconds, _SETTLE_SECONDS))
        if measure_peak_level(frame.image) < _MAX_PEAK_LEVEL:
            break
    return frame, seconds
