"""One rendered frame and its ground truth."""

from functools import cached_property

import numpy as np

from .camera import Camera
from .classes import CLASS_IDS, LEVEL_GROUND_CLASS_IDS, OVERHEAD_CLASS_IDS, SLOPED_GROUND_CLASS_IDS
from .edges import find_occlusion_edges
from .gbuffer import GBuffer, build_gbuffer
from .scene import Scene
from .shading import shade_image


class View:
    """A rendered frame. Ground truth is exact at pixel centers, and each array is computed on first access.

    Args:
        scene: The scene to render.
        camera: The camera pose.
        size: The image's (height, width) in pixels.

    Attributes:
        camera: The camera pose.
        intrinsics: The scene's intrinsics at `size`.
    """

    def __init__(self, scene: Scene, camera: Camera, size: tuple[int, int]) -> None:
        self.camera = camera
        self.intrinsics = scene.intrinsics(size)
        rows, columns = np.indices(size, np.float32, sparse=True)
        self._scene = scene
        self._ray_directions = camera.generate_rays(self.intrinsics, columns, rows)
        self._hits = scene.tracer.cast_rays(camera.position, self._ray_directions)

    @cached_property
    def depth(self) -> np.ndarray:
        """(H, W) float32: z-depth in metres, and `SKY_DEPTH` on sky pixels."""
        return self._hits.distance.copy()  # The caller may modify it before the other arrays are computed.

    @cached_property
    def rgb(self) -> np.ndarray:
        """(H, W, 3) uint8: the shaded image."""
        return shade_image(self._scene, self._gbuffer, self.intrinsics.fx)

    @cached_property
    def normals(self) -> np.ndarray:
        """(H, W, 3) float32: unit normals in camera axes, facing the camera; opposite to the ray on sky pixels."""
        x, y, z = self._gbuffer.normal
        camera_axes = self.camera.rotation.T.tolist()
        return np.stack([axis[0] * x + axis[1] * y + axis[2] * z for axis in camera_axes], axis=-1)

    @cached_property
    def edges(self) -> np.ndarray:
        """(H, W) bool: the nearer pixel of each pair of neighbors across an occlusion boundary."""
        return find_occlusion_edges(self._scene.tracer, self.camera, self.intrinsics, self._hits)

    @cached_property
    def layout(self) -> np.ndarray:
        """(H, W, 3) float32: ground mask, ceiling or sky mask, and the ray's elevation in radians."""
        is_level_ground = np.isin(self.classes, LEVEL_GROUND_CLASS_IDS) & (self._gbuffer.normal[2] > 0.9)
        is_ground = is_level_ground | np.isin(self.classes, SLOPED_GROUND_CLASS_IDS)
        is_overhead = np.isin(self.classes, OVERHEAD_CLASS_IDS) & ~is_ground
        elevation = np.arcsin(self._gbuffer.view_direction[2].clip(-1, 1))
        return np.stack([is_ground, is_overhead, elevation], axis=-1)

    @cached_property
    def classes(self) -> np.ndarray:
        """(H, W) uint8: indices into `CLASS_NAMES`."""
        return np.where(self._gbuffer.is_sky, CLASS_IDS["sky"], self._scene.mesh.class_ids[self._gbuffer.part_id])

    @cached_property
    def _gbuffer(self) -> GBuffer:
        return build_gbuffer(self._scene.mesh, self.camera.position, self._ray_directions, self._hits)


def render(scene: Scene, camera: Camera, size: tuple[int, int]) -> View:
    """Render one frame.

    Args:
        scene: The result of `build_scene`.
        camera: The camera pose. For a stereo pair, also render `camera.right()`.
        size: The image's (height, width) in pixels.

    Returns:
        The image and its ground truth.

    Raises:
        ValueError: If `size` is not positive.
    """
    return View(scene, camera, size)
