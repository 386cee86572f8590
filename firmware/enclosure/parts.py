"""The solids of the enclosure and of the components that it holds, in their assembled positions."""

from itertools import product

from manifold3d import CrossSection, Manifold

from firmware.enclosure.dimensions import (
    APERTURE_PLATE_THICKNESS,
    APERTURE_SIZE,
    BASE_HEIGHT,
    BOARD_HOLE_SPACING,
    BOARD_SIDE,
    FLOOR_THICKNESS,
    LEDGE_WIDTH,
    SENSOR_PACKAGE_SIZE,
    SHIM_THICKNESS,
    WALL_THICKNESS,
    Dimensions,
    Size,
)

# A screw cuts its own thread in a pilot hole, and passes through a clearance hole.
_M2_PILOT_DIAMETER, _M2_CLEARANCE_DIAMETER = 1.8, 2.4
_M3_PILOT_DIAMETER, _M3_CLEARANCE_DIAMETER, _M3_HEAD_DIAMETER = 2.6, 3.4, 6.4
_M3_PILOT_DEPTH, _M3_SEAT_THICKNESS = 12.0, 4.0
_BOSS_DIAMETER = 10.0
# Clears the sensor's package and the tape, and covers the two screw holes of the lens housing.
_SPACER_WINDOW_SIZE = (14.0, 14.0)
_FLOOR_WINDOW_MARGIN = 1.5
_RIBBON_SLOT_WIDTH, _RIBBON_SLOT_HEIGHT = 24.0, 14.0
_LID_SKIRT_HEIGHT, _LID_LEG_WIDTH = 8.0, 12.0
_LED_DIAMETER = 5.2
# The board with its gasket, and the sensor's cover glass above the pixels. Both are estimates.
_BOARD_THICKNESS, _COVER_GLASS_HEIGHT = 2.0, 1.0
_CIRCLE_SEGMENT_COUNT = 24


def _make_rectangle(size: Size, center: Size = (0, 0)) -> CrossSection:
    return CrossSection.square(size, center=True).translate(center)


def _make_circles(diameter: float, centers: list[Size]) -> CrossSection:
    circle = CrossSection.circle(diameter / 2, _CIRCLE_SEGMENT_COUNT)
    return sum((circle.translate(center) for center in centers), CrossSection())


def _extrude(section: CrossSection, bottom_z: float, top_z: float) -> Manifold:
    # Multiples of 1/1024 add without rounding, so faces that touch coincide exactly.
    bottom_z, top_z = (round(z * 1024) / 1024 for z in (bottom_z, top_z))
    return section.extrude(top_z - bottom_z).translate((0, 0, bottom_z))


def _get_corners(size: Size, center: Size = (0, 0)) -> list[Size]:
    return [
        (center[0] + x * size[0] / 2, center[1] + y * size[1] / 2)
        for x, y in product((-1, 1), repeat=2)
    ]


def make_frustum(bottom_size: Size, bottom_z: float, top_size: Size, top_z: float) -> Manifold:
    return Manifold.hull_points(
        [
            (*corner, z)
            for size, z in ((bottom_size, bottom_z), (top_size, top_z))
            for corner in _get_corners(size)
        ]
    )


def _make_flared_window(dimensions: Dimensions, margin: float) -> Manifold:
    """Return the aperture plus `margin`, widening through the floor to pass the panel's light."""
    slope = max(1, dimensions.active_length / 2 / dimensions.distance)
    heights = -0.1, APERTURE_PLATE_THICKNESS + FLOOR_THICKNESS + 0.1
    bottom, top = (
        (APERTURE_SIZE[0] + growth, APERTURE_SIZE[1] + growth)
        for growth in (2 * (margin + slope * height) for height in heights)
    )
    z = dimensions.diffuser_z
    return make_frustum(bottom, z + heights[0], top, z + heights[1])


def _make_camera_holes(diameter: float) -> CrossSection:
    return _make_circles(diameter, _get_corners((BOARD_HOLE_SPACING, BOARD_HOLE_SPACING)))


def _make_camera_plate() -> CrossSection:
    return _make_rectangle((BOARD_SIDE, BOARD_SIDE)) - _make_camera_holes(_M2_CLEARANCE_DIAMETER)


def _make_corner_circles(dimensions: Dimensions, diameter: float) -> CrossSection:
    """Return circles at the four screws that join the body to the lid and to the base."""
    screw_spacing = dimensions.grow_panel_outline(dimensions.clearance + WALL_THICKNESS + 1)
    return _make_circles(diameter, _get_corners(screw_spacing, dimensions.panel_center))


def _make_outline(dimensions: Dimensions) -> CrossSection:
    bosses = _make_corner_circles(dimensions, _BOSS_DIAMETER)
    return _make_rectangle(dimensions.outer_size, dimensions.panel_center) + bosses


def _make_cover(dimensions: Dimensions, joint_z: float, outer_z: float) -> Manifold:
    """Return a tray that is open at `joint_z` and closed at `outer_z`, with counterbored holes."""
    direction = 1 if outer_z > joint_z else -1
    interior = _make_rectangle(dimensions.interior_size, dimensions.panel_center)
    cutouts = (
        (interior, joint_z, outer_z - direction * WALL_THICKNESS),
        (_make_corner_circles(dimensions, _M3_CLEARANCE_DIAMETER), joint_z, outer_z),
        (
            _make_corner_circles(dimensions, _M3_HEAD_DIAMETER),
            joint_z + direction * _M3_SEAT_THICKNESS,
            outer_z,
        ),
    )
    cover = _extrude(_make_outline(dimensions), *sorted((joint_z, outer_z)))
    for section, *z_range in cutouts:
        cover -= _extrude(section, *sorted(z_range))
    return cover


def make_body(dimensions: Dimensions) -> Manifold:
    """Return the dark chamber, with the camera under its floor and the panel in its rim."""
    center, floor_z, rim_z = dimensions.panel_center, dimensions.floor_z, dimensions.rim_z
    recess = _make_rectangle(dimensions.grow_panel_outline(dimensions.clearance), center)
    pilot_holes = _make_corner_circles(dimensions, _M3_PILOT_DIAMETER)
    floor_top_z = floor_z + FLOOR_THICKNESS
    return (
        _extrude(_make_outline(dimensions), floor_z, rim_z)
        - _extrude(_make_rectangle(dimensions.interior_size, center), floor_top_z, rim_z)
        - _extrude(recess, dimensions.panel_z, rim_z)
        - _make_flared_window(dimensions, _FLOOR_WINDOW_MARGIN)
        - _extrude(_make_camera_holes(_M2_PILOT_DIAMETER), floor_z, floor_top_z)
        - _extrude(pilot_holes, floor_z, floor_z + _M3_PILOT_DEPTH)
        - _extrude(pilot_holes, rim_z - _M3_PILOT_DEPTH, rim_z)
    )


def make_base(dimensions: Dimensions) -> Manifold:
    """Return the tray that covers the camera, with a slot for its ribbon cable."""
    floor_z, width = dimensions.floor_z, dimensions.outer_size[1]
    slot = _make_rectangle((_RIBBON_SLOT_WIDTH, width), (0, -width / 2))
    return _make_cover(dimensions, floor_z, floor_z - BASE_HEIGHT) - _extrude(
        slot, floor_z - _RIBBON_SLOT_HEIGHT, floor_z
    )


def make_lid(dimensions: Dimensions) -> Manifold:
    """Return the cover of the Pi. Its legs clamp the panel, and its sides are open for cables."""
    (length, width), (x, y) = dimensions.interior_size, dimensions.panel_center
    top_z = dimensions.rim_z + dimensions.lid_height + WALL_THICKNESS
    openings = _make_rectangle((2 * length, width - 2 * _LID_LEG_WIDTH), (x, y))
    openings += _make_rectangle((length - 2 * _LID_LEG_WIDTH, 2 * width), (x, y))
    control_x = x - length / 2 + LEDGE_WIDTH + 12
    holes = _make_circles(dimensions.button_diameter + dimensions.clearance, [(control_x, y)])
    holes += _make_circles(_LED_DIAMETER, [(control_x, y + 16)])
    return (
        _make_cover(dimensions, dimensions.rim_z, top_z)
        - _extrude(openings, dimensions.rim_z, top_z - _LID_SKIRT_HEIGHT)
        - _extrude(holes, dimensions.rim_z, top_z)
    )


def make_spacer(bottom_z: float, top_z: float) -> Manifold:
    return _extrude(_make_camera_plate() - _make_rectangle(_SPACER_WINDOW_SIZE), bottom_z, top_z)


def make_aperture_plate(dimensions: Dimensions) -> Manifold:
    """Return the plate that carries the tape on its lower face."""
    plate = _extrude(_make_camera_plate(), dimensions.diffuser_z, dimensions.floor_z)
    return plate - _make_flared_window(dimensions, 0)


def make_assembly(dimensions: Dimensions) -> dict[str, Manifold]:
    """Return the printed parts by name. The shims are one solid, absent if there are none."""
    parts = {
        "base": make_base(dimensions),
        "spacer": make_spacer(0, dimensions.spacer_thickness),
        "aperture": make_aperture_plate(dimensions),
        "body": make_body(dimensions),
        "lid": make_lid(dimensions),
    }
    if dimensions.shim_count:
        parts["shim"] = make_spacer(dimensions.spacer_thickness, dimensions.diffuser_z)
    return parts


def make_components(dimensions: Dimensions) -> dict[str, Manifold]:
    """Return simplified solids of the purchased parts on the optical path."""
    panel = _make_rectangle(dimensions.grow_panel_outline(0), dimensions.panel_center)
    cover_glass_z = dimensions.sensor_height + _COVER_GLASS_HEIGHT
    return {
        "board": _extrude(_make_camera_plate(), -_BOARD_THICKNESS, 0),
        "sensor": _extrude(_make_rectangle(SENSOR_PACKAGE_SIZE), 0, max(cover_glass_z, 0.1)),
        "panel": _extrude(panel, dimensions.panel_z, dimensions.rim_z),
    }


def make_printable_parts(dimensions: Dimensions) -> dict[str, Manifold]:
    """Return one of each part, oriented to print without supports and resting on z = 0."""
    parts = make_assembly(dimensions) | {"shim": make_spacer(0, SHIM_THICKNESS)}
    parts["lid"] = parts["lid"].rotate((180, 0, 0))
    return {name: part.translate((0, 0, -part.bounding_box()[2])) for name, part in parts.items()}
