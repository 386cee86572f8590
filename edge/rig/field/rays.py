"""Traces chief rays from the monitor through the center of the mask to the sensor.

Vectors are (down, right) along the last axis. A ray's slope is its lateral offset divided by its
depth. As on the reference rig, the image is upright.
"""

import numpy as np
from scipy.spatial.transform import Rotation

from edge.rig.field.disturbance import Placement
from edge.rig.field.parameters import EDGE_RADIANS, FieldRigParameters
from edge.rig.sim.propagation import MM_PER_PX
from models_onnx.arrays import Floats

_GLASS_INDEX = 1.52
# On the reference rig a ray of slope 1 lands this far out. Its blur, tilt and warp are stated by
# where a ray lands there, and are carried over to other gaps by angle.
REFERENCE_PX_PER_SLOPE = 306.0


def trace_rays(
    parameters: FieldRigParameters, placement: Placement, screen_mm: Floats
) -> tuple[Floats, ...]:
    """Return slope, depth in mm and flux per unit area for offsets `screen_mm` from the center.

    flux = cos(emission) cos(incidence) / distance^2 * angular_dimming * gradient
    """
    rotation = np.radians(parameters.turn_degrees + placement.monitor_turn_degrees)
    lower, right = np.radians(parameters.lean_degrees)
    pose = Rotation.from_rotvec([right, -lower, 0]) * Rotation.from_rotvec([0, 0, rotation])
    axes = pose.as_matrix()
    center = np.add((*parameters.offset_mm, parameters.monitor.distance_mm), placement.monitor_mm)
    points = center + screen_mm @ axes[:, :2].T
    depth, length = points[..., 2], np.linalg.norm(points, axis=-1)
    slope = points[..., :2] / depth[..., None]

    cos_emission, cos_incidence = np.minimum(points @ axes[:, 2] / length, 1), depth / length
    dimming = np.exp(
        -((np.degrees(np.arccos(cos_emission)) / parameters.monitor_dimming_degrees) ** 2)
        - (np.degrees(np.arccos(cos_incidence)) / parameters.pixel_dimming_degrees) ** 2
    )
    direction = np.random.default_rng([parameters.seed, 2]).uniform(0, 2 * np.pi)
    tilt = (
        1
        + parameters.reference.tilt
        * (slope @ _make_unit_vector(direction))
        * REFERENCE_PX_PER_SLOPE
        / 128
    )
    return slope, depth, cos_emission * cos_incidence / length**2 * dimming * np.maximum(tilt, 0)


def compute_refraction_px(
    parameters: FieldRigParameters, gap_mm: float, slope: Floats
) -> tuple[Floats, Floats]:
    """Return a ray's lateral displacement across the gap, and its 2x2 Jacobian by `slope`.

    By Snell's law, with glass fraction g and refractive index n:

        displacement = gap * slope * (1 - g + g / sqrt(1 + (1 - 1 / n^2) |slope|^2))
    """
    # Glass displaces a ray `1 / sqrt(refraction_term)` times as far as air does.
    index_term = 1 - _GLASS_INDEX**-2
    refraction_term = 1 + index_term * (slope**2).sum(axis=-1)[..., None]
    gap_px, glass_fraction = gap_mm / MM_PER_PX, parameters.glass_fraction
    effective_gap_px = gap_px * (1 - glass_fraction + glass_fraction / np.sqrt(refraction_term))
    radial = (gap_px * glass_fraction * index_term * refraction_term**-1.5)[
        ..., None
    ] * _compute_outer_product(slope)
    return effective_gap_px * slope, effective_gap_px[..., None] * np.eye(2) - radial


def compute_warp_px(parameters: FieldRigParameters, slope: Floats) -> Floats:
    """Return a smooth random displacement, whose peak on the reference screen is `warp_px`."""
    rng = np.random.default_rng([parameters.seed, 3])
    directions, phases = rng.uniform(0, 2 * np.pi, (2, 2, 3))
    wave_vectors = (
        _make_unit_vector(directions)
        * 2
        * np.pi
        * REFERENCE_PX_PER_SLOPE
        / rng.uniform(500, 1000, (2, 3))
    )

    def sum_waves(slopes: Floats) -> Floats:
        return np.asarray(np.sin(np.tensordot(slopes, wave_vectors, 1) + phases).sum(axis=-1))

    whole_screen = np.moveaxis(np.mgrid[-0.54:0.54:25j, -0.87:0.87:39j], 0, -1)
    largest = np.linalg.norm(sum_waves(whole_screen), axis=-1).max()
    return np.asarray(sum_waves(slope) * parameters.reference.warp_px / largest)


def compute_blur_covariance(parameters: FieldRigParameters, slope: Floats) -> Floats:
    """Return the 2x2 blur covariance in px^2: isotropic blur plus a radial smear."""
    center = parameters.reference.blur_centre_px
    blur_at_180_px = parameters.reference.blur_at_180_px
    squared_radius = (slope**2).sum(axis=-1) * (REFERENCE_PX_PER_SLOPE / 180) ** 2
    isotropic_px = center + (blur_at_180_px - center) * squared_radius
    smear = _compute_outer_product(slope * parameters.slant_blur_px / np.tan(EDGE_RADIANS))
    return np.asarray(isotropic_px[..., None, None] ** 2 * np.eye(2) + smear)


def compute_closed_transmission(parameters: FieldRigParameters, slope: Floats) -> Floats:
    """Return a closed cell's transmission, which depends on a ray's angle and direction."""
    direction = np.arctan2(slope[..., 0], slope[..., 1]) - np.radians(
        parameters.leak_direction_degrees
    )
    maximum, minimum = parameters.closed_at_edge
    at_edge = minimum + (maximum - minimum) * (1 + np.cos(direction)) / 2
    growth = (at_edge - parameters.closed_on_axis) * _compute_squared_angle_ratio(slope)
    return np.asarray(np.clip(parameters.closed_on_axis + growth, 0, 1))


def compute_crosstalk(parameters: FieldRigParameters, slope: Floats) -> Floats:
    """Return the fraction of a pixel's light that its neighbors collect."""
    return np.minimum(
        parameters.crosstalk_on_axis
        + parameters.crosstalk_at_edge * _compute_squared_angle_ratio(slope),
        1,
    )


def _compute_squared_angle_ratio(slope: Floats) -> Floats:
    """Return (angle of incidence / EDGE_RADIANS)^2."""
    return np.asarray((np.arctan(np.linalg.norm(slope, axis=-1)) / EDGE_RADIANS) ** 2)


def _make_unit_vector(direction: float | Floats) -> Floats:
    return np.stack([np.sin(direction), np.cos(direction)])


def _compute_outer_product(vectors: Floats) -> Floats:
    return vectors[..., :, None] * vectors[..., None, :]
