"""Encodes solids as binary STL."""

import struct

import numpy as np
from manifold3d import Manifold

_HEADER = b"lmic-edge enclosure, in millimeters".ljust(80)
_TRIANGLE_DTYPE = np.dtype([("normal", "<f4", 3), ("vertices", "<f4", (3, 3)), ("unused", "<u2")])
# In millimeters. Shorter edges would collapse when the coordinates are rounded to 32 bits.
_TOLERANCE = 0.001


def encode_stl(solid: Manifold) -> bytes:
    mesh = solid.simplify(_TOLERANCE).to_mesh()
    vertices = np.asarray(mesh.vert_properties)[np.asarray(mesh.tri_verts)]
    normals = np.cross(vertices[:, 1] - vertices[:, 0], vertices[:, 2] - vertices[:, 0])
    triangles = np.zeros(len(vertices), _TRIANGLE_DTYPE)
    triangles["vertices"] = vertices
    triangles["normal"] = normals / np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-12)
    return _HEADER + struct.pack("<I", len(triangles)) + triangles.tobytes()
