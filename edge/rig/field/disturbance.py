"""Changes that can affect a field rig after calibration."""

from dataclasses import dataclass

from edge.rig.field.parameters import Pair


@dataclass(frozen=True)
class Placement:
    """The displacement of the parts from their initial positions."""

    # Down, right, and away from the camera.
    monitor_mm: tuple[float, float, float] = (0.0, 0.0, 0.0)
    monitor_turn_degrees: float = 0.0
    mask_slide_mm: Pair = (0.0, 0.0)
    mask_turn_degrees: float = 0.0
    gap_factor: float = 1.0


@dataclass(frozen=True)
class Disturbance(Placement):
    """A placement, with the backlight's settings and vibration."""

    brightness: float = 1.0
    # The backlight is on for the fraction `pwm_duty` of each period.
    pwm_hz: float = 240.0
    pwm_duty: float = 1.0
    # The vibration amplitude of the image on the sensor.
    shake_px: float = 0.0
    shake_hz: float = 8.0

    def __post_init__(self) -> None:
        if not 0 <= self.pwm_duty <= 1:
            raise ValueError(f"pwm_duty must be from 0 to 1, not {self.pwm_duty}")
        for name in ("gap_factor", "pwm_hz", "shake_hz"):
            if not getattr(self, name) > 0:
                raise ValueError(f"{name} must be above 0, not {getattr(self, name)}")
        if not self.brightness >= 0:
            raise ValueError(f"brightness must be at least 0, not {self.brightness}")

    @property
    def placement(self) -> Placement:
        return Placement(
            self.monitor_mm,
            self.monitor_turn_degrees,
            self.mask_slide_mm,
            self.mask_turn_degrees,
            self.gap_factor,
        )
