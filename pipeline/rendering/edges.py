"""Occlusion boundaries, detected by ray casting against the geometry instead of by thresholding the depth map."""

import numpy as np

from ...common.geometry.images import Intrinsics
from .camera import Camera
from .tracing import RayHits, RayTracer

_BISECTION_STEPS = 8
# A smaller depth difference, such as that of a picture on a wall or a rug on a floor, is not a discontinuity.
_MIN_JUMP_METRES = 0.04
_MIN_RELATIVE_JUMP = 0.015


def find_occlusion_edges(tracer: RayTracer, camera: Camera, intrinsics: Intrinsics, hits: RayHits) -> np.ndarray:
    """Mark the nearer pixel of each 4-connected pair that spans a depth discontinuity.

    The interval between the two pixels is bisected with additional rays. On a slope or at a crease, the depth
    difference shrinks with the interval. At an occlusion it does not.

    Args:
        tracer: The scene's ray tracer.
        camera: The pose from which `hits` were traced.
        intrinsics: The intrinsics with which they were traced.
        hits: The primary ray hits, (H, W).

    Returns:
        (H, W) bool.
    """
    height, width = hits.distance.shape
    pixel_indices = np.arange(height * width).reshape(height, width)
    triangle_id = hits.triangle_id
    left = pixel_indices[:, :-1][triangle_id[:, :-1] != triangle_id[:, 1:]]
    top = pixel_indices[:-1][triangle_id[:-1] != triangle_id[1:]]
    right: np.ndarray = left + 1
    bottom: np.ndarray = top + width
    first_pixels: np.ndarray = np.concatenate([left, top])
    second_pixels: np.ndarray = np.concatenate([right, bottom])
    pairs: np.ndarray = np.stack([first_pixels, second_pixels])  # (2, N)

    rows, columns = np.divmod(pairs, width)
    depths = hits.distance.ravel()[pairs]
    nearer_pixels = np.where(depths[0] < depths[1], pairs[0], pairs[1])
    endpoints = np.stack([columns, rows, depths], dtype=np.float32)  # (3, 2, N): x, y and depth of both ends
    for _ in range(_BISECTION_STEPS):
        is_candidate = _is_discontinuous(endpoints[2])
        endpoints, nearer_pixels = endpoints.compress(is_candidate, axis=2), nearer_pixels[is_candidate]
        midpoint = (endpoints[:, 0] + endpoints[:, 1]) / 2
        directions = camera.generate_rays(intrinsics, midpoint[0], midpoint[1])
        midpoint[2] = tracer.cast_rays(camera.position, directions).distance
        depth_steps: np.ndarray = midpoint[2] - endpoints[2]
        first_step, second_step = np.abs(depth_steps)
        in_first_half: np.ndarray = first_step > second_step
        is_replaced: np.ndarray = np.stack([~in_first_half, in_first_half])
        np.copyto(endpoints, midpoint[:, None], where=is_replaced)

    edges = np.zeros((height, width), bool)
    edges.flat[nearer_pixels[_is_discontinuous(endpoints[2])]] = True
    return edges


def _is_discontinuous(depths: np.ndarray) -> np.ndarray:
    """Return whether each pair of `depths`, (2, N) in metres, differs by more than both thresholds."""
    threshold = np.maximum(_MIN_JUMP_METRES, _MIN_RELATIVE_JUMP * depths.min(0))
    return np.abs(depths[0] - depths[1]) > threshold
