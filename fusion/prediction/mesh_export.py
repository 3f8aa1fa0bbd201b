"""Encode a prediction as a PLY point cloud or a textured glTF mesh."""

import io
import math
from itertools import count
from typing import Any

import cv2
import numpy as np
from PIL import Image

from .maps import DepthMaps
from .settings import OutputSettings

MAX_TEXTURE_SIDE = 4096  # pixels: the limit of mobile browsers
UNLIT_EXTENSION = "KHR_materials_unlit"


def _select_pixels(prediction: DepthMaps, settings: OutputSettings) -> np.ndarray:
    return prediction.valid_mask if settings.all_points else prediction.surface


def _find_min_step(mask: np.ndarray, max_count: int) -> int:
    """Return the smallest row and column step that selects at most `max_count` pixels of `mask`."""
    initial_step = max(math.isqrt(np.count_nonzero(mask) // max_count), 1)
    return next(step for step in count(initial_step) if np.count_nonzero(mask[::step, ::step]) <= max_count)


def encode_ply(prediction: DepthMaps, settings: OutputSettings) -> bytes:
    """Return the colored points of `prediction` that `settings` selects, as a binary PLY in metres."""
    # Not trimesh's writer: version 5.3 adds an alpha byte to each vertex and omits the comment on units and axes. For
    # a million points it takes 0.16 s of CPU time plus 1.1 s to import, against 0.04 s here.
    mask = _select_pixels(prediction, settings)
    step = _find_min_step(mask, settings.max_points)
    mask = mask[::step, ::step]
    vertices = np.empty(np.count_nonzero(mask), [("point", "<f4", 3), ("color", "u1", 3)])
    vertices["point"] = prediction.points(step)[mask]
    vertices["color"] = prediction.rgb[::step, ::step][mask]
    header = [
        "ply",
        "format binary_little_endian 1.0",
        "comment metres; x right, y down, z forward",
        f"element vertex {len(vertices)}",
        *(f"property float {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        "end_header\n",
    ]
    return "\n".join(header).encode() + vertices.tobytes()


def encode_glb(prediction: DepthMaps, settings: OutputSettings) -> bytes:
    """Return a textured mesh of the points of `prediction` that `settings` selects, as binary glTF.

    It is in metres and glTF's axes: x right, y up, with the camera at the origin looking along -z.
    """
    import trimesh  # imported lazily: it takes a second

    mask = _select_pixels(prediction, settings)
    # The mesh needs no higher resolution than the network's output. The texture has the photo's detail.
    upsampling_factor = math.sqrt(math.prod(prediction.content_box[2:]) / prediction.log_depth.size)
    step = max(round(upsampling_factor), _find_min_step(mask, settings.max_points))
    rows, columns, faces = _triangulate_grid(mask, step)
    vertices = prediction.points(step)[rows, columns] * [1, -1, -1]
    height, width = mask.shape
    u, v = (step * columns + 0.5) / width, (step * rows + 0.5) / height
    material = trimesh.visual.material.PBRMaterial(
        baseColorTexture=_create_texture(prediction.rgb), metallicFactor=0, doubleSided=True
    )
    visual = trimesh.visual.TextureVisuals(np.column_stack([u, 1 - v]), material)
    scene = trimesh.Scene(trimesh.Trimesh(vertices, faces, visual=visual, process=False))
    return trimesh.exchange.gltf.export_glb(scene, include_normals=False, tree_postprocessor=_mark_materials_unlit)


def _triangulate_grid(mask: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Triangulate the grid of every `step`-th pixel of `mask`.

    A quad is kept only if all of its pixels are in `mask`, so that no triangle spans a depth edge.

    Returns:
        The grid rows and grid columns of the vertices, (V,) each, and the vertex indices of the faces, (F, 3).
    """
    kernel = np.ones((step + 1, step + 1), np.uint8)
    quad_mask = cv2.erode(mask.view(np.uint8), kernel, anchor=(0, 0))[::step, ::step]
    quad_rows, quad_columns = quad_mask[:-1, :-1].nonzero()
    grid_width = quad_mask.shape[1]
    top_left_indices = quad_rows * grid_width + quad_columns
    corner_offsets = [0, grid_width, 1, 1, grid_width, grid_width + 1]  # two triangles that face the camera
    grid_indices, faces = np.unique(top_left_indices[:, None] + corner_offsets, return_inverse=True)
    rows, columns = np.divmod(grid_indices, grid_width)
    return rows, columns, faces.reshape(-1, 3)


def _create_texture(rgb: np.ndarray) -> Image.Image:
    """Return `rgb` as a JPEG image. trimesh would store any other image as a much larger PNG."""
    image = Image.fromarray(rgb)
    image.thumbnail((MAX_TEXTURE_SIDE, MAX_TEXTURE_SIDE))
    image.save(buffer := io.BytesIO(), "jpeg", quality=95)
    return Image.open(buffer)


def _mark_materials_unlit(gltf_tree: dict[str, Any]) -> None:
    """Disable shading, since the texture already contains the scene's lighting."""
    for material in gltf_tree.get("materials", ()):
        material["extensions"] = {UNLIT_EXTENSION: {}}
        gltf_tree["extensionsUsed"] = [UNLIT_EXTENSION]
