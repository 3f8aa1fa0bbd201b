"""Assembly of transformed primitives into one triangle mesh."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from random import Random
from typing import NamedTuple

import numpy as np

from .classes import CLASS_IDS
from .materials import Material, sample_print, sample_rough_texture
from .primitives import Primitive
from .textures import TEXTURE_IDS
from .vectors import Point, Vec3

type ObjectGenerator = Callable[[MeshBuilder], object]  # adds one object at the builder's local origin


class Mesh(NamedTuple):
    """T triangles in world coordinates, which belong to P parts. A part is one instance of a primitive."""

    vertices: np.ndarray  # (T, 3, 3), metres
    normals: np.ndarray  # (T, 3, 3), per vertex; unnormalized, with arbitrary sign
    uvs: np.ndarray  # (T, 3, 2), in tiles
    part_ids: np.ndarray  # (T,)
    material_table: np.ndarray  # (7, P): red, green, blue, texture id, tiles per metre, gloss, emission
    class_ids: np.ndarray  # (P,) uint8


class MeshBuilder:
    """Accumulates parts under a stack of local transforms.

    Args:
        rng: The scene's random generator, which object generators read as `builder.rng`.
    """

    def __init__(self, rng: Random) -> None:
        self.rng = rng
        self._instances: dict[Primitive, list[tuple[float, ...]]] = defaultdict(list)
        self._origin = (0.0, 0.0, 0.0)
        self._yaw = 0.0
        self._scale = 1.0
        self._class_id = 0
        self._material_override: Callable[[Material], Material] | None = None

    @contextmanager
    def push_group(
        self, class_name: str | None, position: Vec3 = (0, 0, 0), yaw: float = 0, scale: float = 1
    ) -> Iterator[None]:
        """Apply a semantic class and a local transform to the parts added inside the context.

        Args:
            class_name: One of `CLASS_NAMES`, or None to inherit the parent group's class.
            position: The local origin, in the parent's coordinates.
            yaw: The counterclockwise rotation about z, in radians.
            scale: The uniform scale factor.
        """
        parent_state = self._origin, self._yaw, self._scale, self._class_id
        self._origin = self._transform_to_world(position)
        self._yaw += yaw
        self._scale *= scale
        if class_name:
            self._class_id = CLASS_IDS[class_name]
        try:
            yield
        finally:
            self._origin, self._yaw, self._scale, self._class_id = parent_state

    @contextmanager
    def randomize_textures(self, probability: float, tile_size: float = 2.0) -> Iterator[None]:
        """Assign random image textures or rough textures to the materials added inside the context.

        Args:
            probability: The probability that a material is replaced.
            tile_size: The median size of one texture tile, in metres.
        """

        @cache  # Parts that share a material share its replacement.
        def override_material(material: Material) -> Material:
            printed = sample_print(self.rng, tile_size)._replace(emission=material.emission)
            rough = material._replace(texture=sample_rough_texture(self.rng), tile_size=printed.tile_size)
            return self.rng.choice([printed, printed, rough]) if self.rng.random() < probability else material

        previous_override = self._material_override
        self._material_override = override_material
        try:
            yield
        finally:
            self._material_override = previous_override

    def add_part(
        self, primitive: Primitive, position: Vec3, size: Vec3, material: Material, yaw: float = 0, tilt: float = 0
    ) -> None:
        """Add one instance of a primitive.

        Args:
            primitive: The unit mesh to instantiate.
            position: The center of its base, in local coordinates (metres at scale 1).
            size: Its extent along x, y and z before rotation, in the same units.
            material: Its material.
            yaw: The counterclockwise rotation about z, in radians, applied after `tilt`.
            tilt: The rotation of its z axis towards +y, in radians.
        """
        world_size = (max(extent * self._scale, 1e-4) for extent in size)
        transform = (*self._transform_to_world(position), *world_size, self._yaw + yaw, tilt)
        if self._material_override:
            material = self._material_override(material)
        color, texture, tile_size, gloss, emission = material
        record = (*transform, *color, TEXTURE_IDS[texture], tile_size, gloss, emission, self._class_id)
        self._instances[primitive].append(record)

    def add_segment(
        self, primitive: Primitive, start: Point, end: Point, width: float, material: Material, depth: float = 0
    ) -> None:
        """Add one instance of a primitive whose z axis joins two points.

        Args:
            primitive: The unit mesh to instantiate.
            start: The center of its base, in local coordinates (metres at scale 1).
            end: The center of its top.
            width: The extent of its cross-section along its own x axis.
            material: Its material.
            depth: The extent along its own y axis; 0 selects `width`.
        """
        x, y, z = map(float, start)
        dx, dy, dz = float(end[0]) - x, float(end[1]) - y, float(end[2]) - z
        yaw = math.atan2(-dx, dy)
        tilt = math.atan2(math.hypot(dx, dy), dz)
        length = math.hypot(dx, dy, dz)
        self.add_part(primitive, (x, y, z), (width, depth or width, length), material, yaw, tilt)

    def build_mesh(self) -> Mesh:
        """Return the mesh of all parts added so far."""
        batches = []
        part_count = 0
        for primitive, records in self._instances.items():
            batches.append(_instantiate_primitive(primitive, np.array(records, np.float32), part_count))
            part_count += len(records)
        vertices, normals, uvs, part_ids, materials, class_ids = map(np.concatenate, zip(*batches, strict=True))
        return Mesh(vertices, normals, uvs, part_ids, materials.T.copy(), class_ids)

    def _transform_to_world(self, point: Vec3) -> Vec3:
        x, y, z = point
        origin_x, origin_y, origin_z = self._origin
        cos, sin = math.cos(self._yaw) * self._scale, math.sin(self._yaw) * self._scale
        return origin_x + cos * x - sin * y, origin_y + sin * x + cos * y, origin_z + self._scale * z


def _instantiate_primitive(primitive: Primitive, records: np.ndarray, first_part_id: int) -> tuple[np.ndarray, ...]:
    """Return the fields of `Mesh` for N instances of `primitive`, vectorized over their `records`, (N, 16)."""
    origin, size = records[:, :3], records[:, 3:6]
    yaw, tilt = records[:, 6], records[:, 7]
    materials, class_ids = records[:, 8:15], records[:, 15]

    cos_yaw, sin_yaw, cos_tilt, sin_tilt = np.cos(yaw), np.sin(yaw), np.cos(tilt), np.sin(tilt)
    x_axis = [cos_yaw, sin_yaw, 0 * cos_yaw]
    y_axis = [-sin_yaw * cos_tilt, cos_yaw * cos_tilt, -sin_tilt]
    z_axis = [-sin_yaw * sin_tilt, cos_yaw * sin_tilt, cos_tilt]
    basis = np.array([x_axis, y_axis, z_axis]).transpose(2, 0, 1)  # (N, 3 axes, 3)
    vertex_basis: np.ndarray = basis * size[:, :, None]
    normal_basis: np.ndarray = basis / size[:, :, None]
    vertices: np.ndarray = primitive.vertices.reshape(-1, 3) @ vertex_basis + origin[:, None]
    normals: np.ndarray = primitive.normals.reshape(-1, 3) @ normal_basis

    tile_size = materials[:, 4:5]
    tiles_per_side: np.ndarray = size / np.maximum(tile_size, 1e-6)
    tile_counts: np.ndarray = np.where(tile_size > 0, tiles_per_side, 1)
    uvs = primitive.uvs * tile_counts[:, primitive.uv_axes][:, :, None]
    tiles_per_metre: np.ndarray = tile_counts / size
    materials[:, 4] = np.median(tiles_per_metre, axis=1)  # Replaces the tile size with tiles per metre.

    part_ids = np.arange(first_part_id, first_part_id + len(records)).repeat(len(primitive.vertices))
    triangle_fields = (vertices.reshape(-1, 3, 3), normals.reshape(-1, 3, 3), uvs.reshape(-1, 3, 2))
    return *triangle_fields, part_ids, materials, class_ids.astype(np.uint8)
