"""The geometry buffer: per-pixel attributes of the visible surfaces."""

from typing import NamedTuple

import numpy as np

from .builder import Mesh
from .tracing import RayHits
from .vectors import dot, normalize


class GBuffer(NamedTuple):
    """Surface attributes in world coordinates. `position` and `uv` are undefined on sky pixels."""

    is_sky: np.ndarray  # (H, W) bool
    part_id: np.ndarray  # (H, W), -1 on sky pixels
    depth: np.ndarray  # (H, W), z-depth in metres
    view_direction: np.ndarray  # (3, H, W), unit vectors from the camera to the surface
    position: np.ndarray  # (3, H, W), metres
    normal: np.ndarray  # (3, H, W), unit vectors that face the camera
    uv: np.ndarray  # (2, H, W), in tiles


def build_gbuffer(mesh: Mesh, origin: np.ndarray, directions: np.ndarray, hits: RayHits) -> GBuffer:
    """Interpolate vertex attributes at the primary ray hits.

    Args:
        mesh: The geometry that was traced.
        origin: (3,) camera center, in metres.
        directions: (3, H, W) primary rays, scaled so that the ray parameter equals z-depth.
        hits: The rays' intersections with `mesh`.
    """
    is_sky = hits.triangle_id < 0
    view_direction = normalize(directions, axis=0)
    triangle_id = hits.triangle_id.astype(np.intp)

    def interpolate_attribute(values: np.ndarray) -> np.ndarray:
        first, second, third = values.transpose(1, 2, 0).take(triangle_id, axis=2, mode="wrap")
        return first * (1 - hits.u - hits.v) + second * hits.u + third * hits.v

    face_normal = hits.face_normal * -np.sign(dot(hits.face_normal, view_direction))
    normal = interpolate_attribute(mesh.normals)
    normal *= np.sign(dot(normal, face_normal))
    # Near a silhouette, the interpolated normal of a visible triangle can face away from the camera.
    np.copyto(normal, face_normal, where=dot(normal, view_direction) >= 0)
    np.copyto(normal, -view_direction, where=is_sky)

    return GBuffer(
        is_sky=is_sky,
        part_id=np.where(is_sky, -1, mesh.part_ids.take(triangle_id)),
        depth=hits.distance,
        view_direction=view_direction,
        position=directions * hits.distance + origin.astype(np.float32)[:, None, None],
        normal=normalize(normal, axis=0),
        uv=interpolate_attribute(mesh.uvs),
    )
