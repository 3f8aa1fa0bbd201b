"""Ray casting with Embree. Vectors are channel-first, (3, ...), because NumPy is slow along a last axis of size 3."""

from typing import NamedTuple

import numpy as np

from ...common.errors import ResourceError, translate_errors

SKY_DEPTH = 1000.0  # metres; the depth of a ray that misses all geometry
_INSTALL_HINT = (
    "Run `pip install embreex`. It has no wheel for Linux on ARM: there, use a dataset or recording of real frames, or "
    "run `thirdeye extract --dataset scenes` on another machine and copy the cache, which is sufficient for training."
)


class RayHits(NamedTuple):
    """The closest intersections of rays with a mesh. The trailing dimensions of each field are those of the rays."""

    triangle_id: np.ndarray  # -1 for a miss
    distance: np.ndarray  # the ray parameter, in multiples of the direction vector; SKY_DEPTH for a miss
    u: np.ndarray  # barycentric weight of the triangle's second vertex
    v: np.ndarray  # barycentric weight of its third vertex
    face_normal: np.ndarray  # (3, ...); unnormalized, with arbitrary sign


class RayTracer:
    """Intersection and occlusion queries against a triangle mesh.

    Args:
        vertices: (T, 3, 3) triangles, in metres.

    Raises:
        ResourceError: If embreex is not installed.
    """

    def __init__(self, vertices: np.ndarray) -> None:
        with translate_errors(
            "Rendering scenes requires embreex", _INSTALL_HINT, ImportError, error_type=ResourceError
        ):
            from embreex.mesh_construction import TriangleMesh
            from embreex.rtcore_scene import EmbreeScene
        self._scene = EmbreeScene()
        TriangleMesh(self._scene, vertices)
        self.cast_rays(np.zeros(3), np.ones((3, 1)))  # The first query builds the bounding volume hierarchy.

    def cast_rays(self, origin: np.ndarray, directions: np.ndarray) -> RayHits:
        """Return the closest hits of rays from one `origin`, (3,) in metres, along `directions`, (3, ...)."""
        packed_directions = _pack_vectors(directions)
        packed_origins = np.tile(origin.astype(np.float32), (len(packed_directions), 1))
        result = self._scene.run(packed_origins, packed_directions, output=True)
        batch_shape = directions.shape[1:]
        return RayHits(
            triangle_id=result["primID"].reshape(batch_shape),
            distance=np.minimum(result["tfar"], SKY_DEPTH).reshape(batch_shape),
            u=result["u"].reshape(batch_shape),
            v=result["v"].reshape(batch_shape),
            face_normal=result["Ng"].T.copy().reshape(directions.shape),
        )

    def is_unoccluded(self, origins: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Return whether each segment from `origins` to `origins + offsets`, (3, ...) in metres, misses the mesh."""
        max_distances = np.ones(origins[0].size, np.float32)
        result = self._scene.run(_pack_vectors(origins), _pack_vectors(offsets), dists=max_distances, query="OCCLUDED")
        return result.reshape(origins.shape[1:]) < 0


def _pack_vectors(vectors: np.ndarray) -> np.ndarray:
    """Convert `vectors`, (3, ...), to Embree's layout: contiguous (N, 3) float32."""
    return np.stack(list(vectors.reshape(3, -1)), axis=1, dtype=np.float32)
