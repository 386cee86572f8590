"""The enclosure's parameters, and the dimensions that follow from them, in millimeters.

The z axis is the optical axis. z = 0 is the top of the gasket on the camera's board, and x runs
along the long sides of the sensor and the panel.
"""

import math
from dataclasses import dataclass, field, fields
from typing import Any

type Size = tuple[float, float]

# The High Quality Camera. The package's size is estimated from a photograph.
BOARD_SIDE = 38.0
BOARD_HOLE_SPACING = 30.0
SENSOR_SIZE = (6.287, 4.712)
SENSOR_PACKAGE_SIZE = (10.4, 8.3)
# The aperture of the simulated diffuser.
APERTURE_SIZE = (5.3, 3.9)
# The gap with the spacer alone. Each shim adds its thickness.
MIN_GAP = 2.5
SHIM_THICKNESS = 0.4
MAX_SHIM_COUNT = 5
APERTURE_PLATE_THICKNESS = 1.0
FLOOR_THICKNESS = 3.0
WALL_THICKNESS = 2.0
# The width of the panel's border that rests on the body.
LEDGE_WIDTH = 3.0
BASE_HEIGHT = 22.0
_MIN_PANEL_SIDE = 50.0
_MAX_VALUE = 300.0


def _make_parameter(default: float, description: str, minimum: float = 0.1) -> Any:
    return field(default=default, metadata={"help": description, "minimum": minimum})


@dataclass(frozen=True)
class Dimensions:
    """The defaults fit the 5 inch Raspberry Pi Touch Display 2."""

    panel_length: float = _make_parameter(143.5, "The panel's long side.", _MIN_PANEL_SIDE)
    panel_width: float = _make_parameter(91.5, "The panel's short side.", _MIN_PANEL_SIDE)
    panel_edge_thickness: float = _make_parameter(2.0, "The panel's thickness at its corners.")
    active_length: float = _make_parameter(110.5, "The lit area's long side.", 40)
    active_width: float = _make_parameter(62.0, "The lit area's short side.", 30)
    active_offset_x: float = _make_parameter(0.0, "The lit area's offset along the length.", -20)
    active_offset_y: float = _make_parameter(0.0, "The lit area's offset along the width.", -20)
    distance_ratio: float = _make_parameter(0.5, "Diffuser to panel, over the diagonal.", 0.4)
    sensor_height: float = _make_parameter(0.5, "The pixels' height above the camera's gasket.", -1)
    shim_count: int = _make_parameter(1, "The number of shims in the drawing.", 0)
    clearance: float = _make_parameter(0.3, "The clearance on each side of the panel.", 0)
    lid_height: float = _make_parameter(48.0, "The space behind the panel, for the Pi.", 20)
    button_diameter: float = _make_parameter(12.0, "The button's mounting hole.", 3)

    def __post_init__(self) -> None:
        maxima = {"shim_count": MAX_SHIM_COUNT, "button_diameter": 19, "clearance": 1}
        maxima |= {"distance_ratio": 1, "sensor_height": 3}
        for parameter in fields(self):
            value, minimum = getattr(self, parameter.name), parameter.metadata["minimum"]
            maximum = maxima.get(parameter.name, _MAX_VALUE)
            if not minimum <= value <= maximum:
                raise ValueError(
                    f"{parameter.name} must be from {minimum:g} to {maximum:g}, not {value:g}"
                )
        for axis, outline, active, offset in (
            ("length", self.panel_length, self.active_length, self.active_offset_x),
            ("width", self.panel_width, self.active_width, self.active_offset_y),
        ):
            if (border := (outline - active) / 2 - abs(offset)) < LEDGE_WIDTH:
                raise ValueError(
                    f"panel_{axis} {outline:g} leaves a border of {border:g} mm beside "
                    f"active_{axis} {active:g}, but the ledge needs {LEDGE_WIDTH:g}; mount the "
                    "panel on a larger plate, and give that plate's size"
                )

    @property
    def gap(self) -> float:
        """The distance from the sensor's pixels to the diffuser."""
        return MIN_GAP + self.shim_count * SHIM_THICKNESS

    @property
    def distance(self) -> float:
        """The distance from the diffuser to the panel's front."""
        return self.distance_ratio * math.hypot(self.active_length, self.active_width)

    @property
    def spacer_thickness(self) -> float:
        return self.sensor_height + MIN_GAP

    @property
    def diffuser_z(self) -> float:
        return self.sensor_height + self.gap

    @property
    def floor_z(self) -> float:
        return self.diffuser_z + APERTURE_PLATE_THICKNESS

    @property
    def panel_z(self) -> float:
        return self.diffuser_z + self.distance

    @property
    def rim_z(self) -> float:
        return self.panel_z + self.panel_edge_thickness

    @property
    def panel_center(self) -> Size:
        """The center of the panel's outline, which puts its lit area on the optical axis."""
        return -self.active_offset_x, -self.active_offset_y

    @property
    def interior_size(self) -> Size:
        return self.grow_panel_outline(-LEDGE_WIDTH)

    @property
    def outer_size(self) -> Size:
        return self.grow_panel_outline(self.clearance + WALL_THICKNESS)

    def grow_panel_outline(self, margin: float) -> Size:
        return self.panel_length + 2 * margin, self.panel_width + 2 * margin
