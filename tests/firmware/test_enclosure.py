"""Renders the enclosure, and checks its fit, its light path and its printability."""

import re
from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from manifold3d import Manifold

from calibration.procedure.diagnosis import GAP_RANGE_MM
from firmware.enclosure import parts
from firmware.enclosure.__main__ import main
from firmware.enclosure.dimensions import APERTURE_SIZE, MAX_SHIM_COUNT, Dimensions

PRINTED_DIRECTORY = Path(__file__).parents[2] / "firmware/printed"


def sample_dimensions(seed):
    """Return an off-center panel of 3.5 to 7 inches."""
    rng = np.random.default_rng(seed)
    length, width = np.interp(seed, [0, 3], [74, 155]), np.interp(seed, [0, 3], [49, 87])
    return Dimensions(
        panel_length=length + rng.uniform(12, 35),
        panel_width=width + rng.uniform(12, 35),
        active_length=length,
        active_width=width,
        active_offset_x=rng.uniform(-3, 3),
        active_offset_y=rng.uniform(-3, 3),
        distance_ratio=rng.uniform(0.4, 0.6),
        sensor_height=rng.uniform(-0.5, 1.5),
        shim_count=min(2 * seed, MAX_SHIM_COUNT),
    )


@pytest.fixture(params=[None, 0, 1, 2, 3])
def dimensions(request):
    return Dimensions() if request.param is None else sample_dimensions(request.param)


def read_triangles(path):
    """Return the vertices of a binary STL file, with shape (triangles, 3, 3)."""
    content = path.read_bytes()
    records = np.frombuffer(content[84:], np.uint8).reshape(-1, 50)
    assert len(records) == int.from_bytes(content[80:84], "little")
    return records[:, 12:48].copy().view("<f4").reshape(-1, 3, 3).astype(float)


def make_box(size, center):
    return Manifold.cube(size, center=True).translate(center)


def test_parts_and_components_do_not_collide(dimensions):
    solids = parts.make_assembly(dimensions) | parts.make_components(dimensions)
    for first, second in combinations(solids, 2):
        assert (solids[first] ^ solids[second]).volume() < 1e-6, (first, second)


def test_whole_lit_area_reaches_aperture_at_specified_distance(dimensions):
    assembly, components = parts.make_assembly(dimensions), parts.make_components(dimensions)
    diffuser_z = assembly["aperture"].bounding_box()[2]
    panel_z = components["panel"].bounding_box()[2]
    lit_size = dimensions.active_length, dimensions.active_width
    expected_distance = dimensions.distance_ratio * np.hypot(*lit_size)
    assert panel_z - diffuser_z == pytest.approx(expected_distance, abs=0.01)
    assert GAP_RANGE_MM[0] - 0.01 < diffuser_z - dimensions.sensor_height < GAP_RANGE_MM[1] + 0.01
    light = parts.make_frustum(APERTURE_SIZE, diffuser_z, lit_size, panel_z)
    for name, part in assembly.items():
        assert (part ^ light).volume() < 1e-3, name
    opening = make_box((14, 14, 1), (0, 0, diffuser_z)) - assembly["aperture"]
    assert opening.slice(diffuser_z + 1e-3).area() == pytest.approx(5.3 * 3.9, rel=0.01)


def test_optical_path_is_sealed_from_room(dimensions):
    solids = parts.make_assembly(dimensions) | parts.make_components(dimensions)
    screw_height = dimensions.floor_z + 6
    screws = [
        make_box((3, 3, screw_height), (x, y, screw_height / 2 - 2.5))
        for x in (-15, 15)
        for y in (-15, 15)
    ]
    air = make_box((500, 500, 500), (0, 0, 0)) - sum([*solids.values(), *screws], Manifold())
    probe = make_box((0.5, 0.5, 0.5), (0, 0, dimensions.diffuser_z))
    [cavity] = [region for region in air.decompose() if (region ^ probe).volume() > 0]
    _, _, bottom_z, _, _, top_z = cavity.bounding_box()
    assert (bottom_z, top_z) == pytest.approx((0, dimensions.panel_z), abs=0.01)


def test_panel_is_supported_and_clamped(dimensions):
    assembly, panel = parts.make_assembly(dimensions), parts.make_components(dimensions)["panel"]
    for name, direction in (("body", -1), ("lid", 1)):
        contact_area = (assembly[name] ^ panel.translate((0, 0, 0.1 * direction))).volume() / 0.1
        assert contact_area > 200, name


def test_parts_print_in_one_piece_without_supports(dimensions):
    for name, part in parts.make_printable_parts(dimensions).items():
        assert len(part.decompose()) == 1, name
        mesh = part.to_mesh()
        vertices = np.asarray(mesh.vert_properties)[np.asarray(mesh.tri_verts)]
        normals = np.cross(vertices[:, 1] - vertices[:, 0], vertices[:, 2] - vertices[:, 0])
        areas = np.linalg.norm(normals, axis=1) / 2
        is_overhang = (normals[:, 2] < -1.42 * areas) & (vertices[:, :, 2].max(axis=1) > 1e-3)
        # Only the ends of four screw holes are bridged.
        assert areas[is_overhang].sum() < 4 * np.pi * 3.2**2 * 0.75, name


@pytest.mark.slow
def test_command_renders_watertight_files_that_match_committed_ones(tmp_path):
    assert CliRunner().invoke(main, [str(tmp_path)]).exit_code == 0
    assert {path.name for path in tmp_path.iterdir()} == {
        path.name for path in PRINTED_DIRECTORY.iterdir()
    }
    for name, part in parts.make_printable_parts(Dimensions()).items():
        for directory in (tmp_path, PRINTED_DIRECTORY):
            triangles = read_triangles(directory / f"{name}.stl")
            edges = Counter(
                (tuple(triangle[index - 1]), tuple(triangle[index]))
                for triangle in triangles.tolist()
                for index in range(3)
            )
            assert all(count == edges[end, start] == 1 for (start, end), count in edges.items())
            assert np.linalg.det(triangles).sum() / 6 == pytest.approx(part.volume(), rel=1e-4)
            bounds = [*triangles.min(axis=(0, 1)), *triangles.max(axis=(0, 1))]
            assert bounds == pytest.approx(part.bounding_box(), abs=0.01)
    rendered_labels, committed_labels = (
        re.findall(r">([^<]+)</text>", (directory / "drawing.svg").read_text())
        for directory in (tmp_path, PRINTED_DIRECTORY)
    )
    assert rendered_labels == committed_labels and "63.4" in rendered_labels


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--active-length=140", "leaves a border of 1.75 mm"),
        ("--shim-count=6", "shim_count must be from 0 to 5, not 6"),
        ("--panel-width=nan", "panel_width must be from 50 to 300, not nan"),
    ],
)
def test_impossible_dimensions_are_refused(tmp_path, option, message):
    result = CliRunner().invoke(main, [str(tmp_path), option])
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, []) and message in result.output
