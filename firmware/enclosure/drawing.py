"""Draws dimensioned sections of the enclosure, cut from the same solids that are printed."""

from pathlib import Path

import matplotlib
import numpy as np
from manifold3d import CrossSection, Manifold
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import PathPatch, Polygon, Rectangle
from matplotlib.path import Path as Outline

from firmware.enclosure.dimensions import (
    APERTURE_SIZE,
    BOARD_HOLE_SPACING,
    BOARD_SIDE,
    FLOOR_THICKNESS,
    SENSOR_SIZE,
    SHIM_THICKNESS,
    Dimensions,
    Size,
)
from firmware.enclosure.parts import make_assembly, make_components

_COLORS = {
    "base": "#b0b0b0",
    "body": "#707070",
    "lid": "#b0b0b0",
    "spacer": "#a1887f",
    "shim": "#ef9a9a",
    "aperture": "#202020",
    "board": "#2e7d32",
    "sensor": "#9fa8da",
    "panel": "#0288d1",
}
_DIMENSION_COLOR, _LIGHT_COLOR, _TAPE_COLOR = "#b00000", "#fff3c4", "#f9a825"
_TAPE_SIDE, _FILTER_SIDE = 12, 24


def save_drawing(dimensions: Dimensions, path: Path) -> None:
    """Write a side section, a plan and a detail of the camera's stack. The suffix is the format."""
    solids = make_assembly(dimensions) | make_components(dimensions)
    with matplotlib.rc_context({"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": "0"}):
        figure = Figure((11, 8.6))
        figure.suptitle("The compact build, in millimeters. Nobody has built it from this drawing.")
        _draw_section(figure.add_axes((0.01, 0.4, 0.52, 0.52)), dimensions, solids)
        _draw_plan(figure.add_axes((0.54, 0.4, 0.45, 0.52)), dimensions, solids)
        _draw_stack(figure.add_axes((0.01, 0.01, 0.98, 0.33)), dimensions, solids)
        figure.savefig(path, metadata={"Date": None})


def _fill_section(axes: Axes, section: CrossSection, color: str) -> None:
    rings = [Outline(np.vstack([ring, ring[:1]]), closed=True) for ring in section.to_polygons()]
    axes.add_patch(PathPatch(Outline.make_compound_path(*rings), fc=color, ec="black", lw=0.4))


def _set_view(axes: Axes, title: str, x_range: Size, y_range: Size) -> None:
    axes.set(title=title, xlim=x_range, ylim=y_range, aspect="equal")
    axes.set_axis_off()


def _draw_dimension(axes: Axes, start: Size, end: Size, label: str) -> None:
    """Draw a horizontal or vertical arrow, with its length substituted for {} in `label`."""
    arrow = {"arrowstyle": "<->", "color": _DIMENSION_COLOR, "shrinkA": 0, "shrinkB": 0}
    axes.annotate("", start, end, arrowprops=arrow, annotation_clip=False)
    is_vertical = start[0] == end[0]
    axes.annotate(
        label.format(f"{np.hypot(*np.subtract(end, start)):.1f}"),
        ((start[0] + end[0]) / 2, (start[1] + end[1]) / 2),
        (-3, 0) if is_vertical else (0, 3),
        textcoords="offset points",
        color=_DIMENSION_COLOR,
        rotation=90 * is_vertical,
        ha="right" if is_vertical else "center",
        va="center" if is_vertical else "bottom",
    )


def _draw_label(axes: Axes, text: str, target: Size, position: Size) -> None:
    alignment = "left" if position[0] > target[0] else "right"
    line = {"arrowstyle": "-", "lw": 0.6, "relpos": (alignment == "right", 0.5)}
    axes.annotate(text, target, position, arrowprops=line, ha=alignment, va="center")


def _draw_side_view(axes: Axes, dimensions: Dimensions, solids: dict[str, Manifold]) -> None:
    """Draw the plane y = 0, and the light from the panel to the aperture."""
    near, far = APERTURE_SIZE[0] / 2, dimensions.active_length / 2
    near_z, far_z = dimensions.diffuser_z, dimensions.panel_z
    corners = [(-near, near_z), (near, near_z), (far, far_z), (-far, far_z)]
    axes.add_patch(Polygon(corners, fc=_LIGHT_COLOR))
    _fill_section(axes, solids["lid"].rotate((-90, 0, 0)).project(), "#eeeeee")
    for name, solid in solids.items():
        _fill_section(axes, solid.rotate((-90, 0, 0)).slice(0), _COLORS[name])


def _draw_section(axes: Axes, dimensions: Dimensions, solids: dict[str, Manifold]) -> None:
    _draw_side_view(axes, dimensions, solids)
    left, _, bottom, right, _, _ = solids["base"].bounding_box()
    top, panel_z = solids["lid"].bounding_box()[5], dimensions.panel_z
    lit_x = dimensions.active_length / 2
    _set_view(axes, "Section along the panel", (left - 16, right + 4), (bottom - 13, top + 6))
    _draw_dimension(axes, (left - 6, bottom), (left - 6, top), "{}")
    _draw_dimension(axes, (left, bottom - 10), (right, bottom - 10), "{}")
    _draw_dimension(axes, (0, dimensions.diffuser_z), (0, panel_z), "{}")
    _draw_dimension(axes, (-lit_x, panel_z + 5), (lit_x, panel_z + 5), "panel, face down: lit {}")
    axes.text(0, top - 14, "lid, over the Pi on the panel's back", ha="center")
    axes.text(left + 13, dimensions.floor_z + 7, "body")
    axes.text(left + 13, bottom + 5, "base")


def _draw_plan(axes: Axes, dimensions: Dimensions, solids: dict[str, Manifold]) -> None:
    body = solids["body"]
    _fill_section(axes, body.slice(dimensions.floor_z + FLOOR_THICKNESS - 0.01), "#eeeeee")
    _fill_section(axes, body.slice(dimensions.panel_z - 0.01), "#b0b0b0")
    _fill_section(axes, body.slice(dimensions.rim_z - 0.01), _COLORS["body"])
    left, front, _, right, back, _ = body.bounding_box()
    _set_view(axes, "Body, from above", (left - 16, right + 4), (front - 13, back + 14))
    x, y = dimensions.active_length / 2, dimensions.active_width / 2
    axes.add_patch(Rectangle((-x, -y), 2 * x, 2 * y, fill=False, ls="--", ec=_COLORS["panel"]))
    _draw_dimension(axes, (left - 6, front), (left - 6, back), "{}")
    _draw_dimension(axes, (x - 4, -y), (x - 4, y), "lit {}")
    hole = BOARD_HOLE_SPACING / 2
    _draw_dimension(axes, (-hole, hole + 3), (hole, hole + 3), "M2 screws, {} square")
    length, width = dimensions.grow_panel_outline(dimensions.clearance)
    start = dimensions.panel_center[0] - length / 2
    _draw_dimension(
        axes, (start, back + 3), (start + length, back + 3), f"recess {{}} x {width:.1f}"
    )
    axes.text(0, front - 7, "the camera's ribbon leaves on this side", ha="center")


def _draw_stack(axes: Axes, dimensions: Dimensions, solids: dict[str, Manifold]) -> None:
    _draw_side_view(axes, dimensions, solids)
    tape_z, floor_z, pixel_z = dimensions.diffuser_z, dimensions.floor_z, dimensions.sensor_height
    _set_view(axes, "The camera's stack", (-35, 35), (-6, floor_z + 8))
    for length, z, color in (
        (SENSOR_SIZE[0], pixel_z, "#1a237e"),
        (_TAPE_SIDE, tape_z - 0.1, _TAPE_COLOR),
        (_FILTER_SIDE, floor_z, "#00acc1"),
    ):
        axes.plot((-length / 2, length / 2), (z, z), color=color, lw=2, solid_capstyle="butt")
    aperture_x, edge, label_z = APERTURE_SIZE[0] / 2, BOARD_SIDE / 2, floor_z + FLOOR_THICKNESS + 2
    _draw_dimension(axes, (6.4, pixel_z), (6.4, tape_z), "{}")
    axes.plot((SENSOR_SIZE[0] / 2, 6.8), (pixel_z, pixel_z), color=_DIMENSION_COLOR, lw=0.5)
    aperture_label = f"aperture {{}} x {APERTURE_SIZE[1]}"
    _draw_dimension(axes, (-aperture_x, label_z), (aperture_x, label_z), aperture_label)
    _draw_dimension(axes, (-edge, -4.5), (edge, -4.5), "{} square")
    spacer_z = dimensions.spacer_thickness
    _draw_label(axes, "body's floor", (-edge, floor_z + 2), (-edge - 2, label_z))
    _draw_label(axes, "aperture plate", (-edge, floor_z - 0.5), (-edge - 2, floor_z - 1))
    _draw_label(axes, "tape", (-5.5, tape_z - 0.1), (-edge - 2, 0.5))
    _draw_label(axes, "sensor's pixels", (-2, pixel_z), (-edge - 2, -3))
    _draw_label(axes, "neutral-density filter", (11, floor_z), (edge - 4, label_z))
    shim_label = f"shims, {dimensions.shim_count} x {SHIM_THICKNESS}"
    _draw_label(axes, shim_label, (edge, (spacer_z + tape_z) / 2), (edge + 2, tape_z - 0.5))
    _draw_label(axes, f"spacer, {spacer_z:.1f}", (edge, spacer_z / 2), (edge + 2, 0.7))
    _draw_label(axes, "camera's board and gasket", (edge, -1), (edge + 2, -1.7))
