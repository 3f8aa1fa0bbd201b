"""Unit meshes from which scenes are assembled. Each spans about [-0.5, 0.5] in x and y, and [0, 1] in z."""

from collections.abc import Callable, Sequence

import numpy as np

from .vectors import normalize

PRIMITIVE_CENTER = np.array([0, 0, 0.5])


class Primitive:
    """A triangle mesh with vertex normals and texture coordinates.

    Args:
        vertices: (T, 3, 3) triangles. Degenerate triangles are dropped.
        crease_angle: Adjacent faces whose normals differ by fewer degrees than this are smooth-shaded.
        uv_mapping: Maps `vertices` to (T, 3, 2) texture coordinates. The default, box projection, shows seams on
            round surfaces.
        normals: (T, 3, 3) vertex normals. The default computes them in O(T^2) time and memory.

    Attributes:
        uvs: (T, 3, 2) texture coordinates.
        uv_axes: (T, 2) indices of the axes along which u and v run.
    """

    def __init__(
        self,
        vertices: np.ndarray,
        crease_angle: float = 50,
        uv_mapping: Callable[[np.ndarray], np.ndarray] | None = None,
        normals: np.ndarray | None = None,
    ) -> None:
        edges = vertices[:, 1:] - vertices[:, :1]
        area_vectors = np.cross(edges[:, 0], edges[:, 1])
        has_area = np.abs(area_vectors).sum(1) > 1e-9  # Surfaces of revolution are degenerate at their poles.
        vertices, face_normals = vertices[has_area], normalize(area_vectors[has_area])
        normals = (
            _compute_vertex_normals(vertices, face_normals, crease_angle) if normals is None else normals[has_area]
        )
        self.vertices = vertices.astype(np.float32)
        self.normals = normals.astype(np.float32)

        # Box projection: u and v are the two axes other than the dominant axis of the face normal.
        self.uv_axes = np.array([[1, 2], [0, 2], [0, 1]])[np.abs(face_normals).argmax(1)]
        if uv_mapping:
            self.uv_axes[:] = (0, 1)
            uvs = uv_mapping(vertices)
        else:
            uvs = np.take_along_axis(vertices + np.array([0.5, 0.5, 0]), self.uv_axes[:, None], 2)
        self.uvs = uvs.astype(np.float32)


def _compute_vertex_normals(vertices: np.ndarray, face_normals: np.ndarray, crease_angle: float) -> np.ndarray:
    """Return (T, 3, 3) averages of the `face_normals` that share a vertex and are within `crease_angle` degrees."""
    corner_normals = face_normals.repeat(3, axis=0)
    positions = vertices.reshape(-1, 3).round(5) + 0.0  # Adding 0.0 converts -0.0 to 0.0.
    vertex_ids = np.unique(positions, axis=0, return_inverse=True)[1].ravel()
    is_same_vertex = vertex_ids[:, None] == vertex_ids
    is_smooth = corner_normals @ corner_normals.T > np.cos(np.radians(crease_angle))
    # Weighting by corner angle makes the normal independent of how quads are triangulated.
    to_previous = normalize(np.roll(vertices, 1, axis=1) - vertices)
    to_next = normalize(np.roll(vertices, -1, axis=1) - vertices)
    corner_angles = np.arccos((to_previous * to_next).sum(-1).clip(-1, 1)).reshape(-1, 1)
    return normalize((is_same_vertex & is_smooth) @ (corner_normals * corner_angles)).reshape(-1, 3, 3)


def project_to_xy(vertices: np.ndarray) -> np.ndarray:
    """Return the planar texture coordinates, (..., 2), of `vertices`, (..., 3)."""
    return vertices[..., :2]


def triangulate_grid(grid: np.ndarray) -> np.ndarray:
    """Return (T, 3, 3) triangles, two per cell of the point `grid`, (rows, columns, 3)."""
    top_left, top_right = grid[:-1, :-1], grid[:-1, 1:]
    bottom_left, bottom_right = grid[1:, :-1], grid[1:, 1:]
    corners = [top_left, top_right, bottom_right, top_left, bottom_right, bottom_left]
    return np.stack(corners, axis=2).reshape(-1, 3, 3)


def make_grid_surface(grid: np.ndarray, planar_uvs: bool = False) -> Primitive:
    """Return a smooth-shaded surface through a grid of points.

    Args:
        grid: (rows, columns, 3) points.
        planar_uvs: Whether to use x and y as texture coordinates, instead of box projection.
    """
    grid = grid.astype(np.float32)
    normals = normalize(np.cross(np.gradient(grid, axis=0), np.gradient(grid, axis=1)))
    uv_mapping = project_to_xy if planar_uvs else None
    return Primitive(triangulate_grid(grid), uv_mapping=uv_mapping, normals=triangulate_grid(normals))


def revolve_profile(profile: Sequence[tuple[float, float]], segment_count: int = 12) -> np.ndarray:
    """Return the (T, 3, 3) triangles that revolve the (radius, z) `profile` about z in `segment_count` steps."""
    radius, z = np.array(profile).T[:, :, None]
    angle = (np.arange(segment_count + 1) + 0.5) * 2 * np.pi / segment_count
    coordinates = np.broadcast_arrays(radius * np.cos(angle), radius * np.sin(angle), z)
    return triangulate_grid(np.stack(coordinates, axis=-1))


def triangulate_sphere(ring_count: int, segment_count: int) -> np.ndarray:
    """Return the (T, 3, 3) triangles of a UV sphere of diameter 1, with `ring_count` by `segment_count` faces."""
    polar_angles = np.linspace(0, np.pi, ring_count + 1)
    return revolve_profile([(np.sin(angle) / 2, (1 - np.cos(angle)) / 2) for angle in polar_angles], segment_count)


def make_leaf_cluster(seed: int, leaf_count: int, leaf_size: float, core_size: float) -> Primitive:
    """Return randomly oriented leaf triangles around a perturbed sphere, which give plants an irregular silhouette.

    Args:
        seed: The random seed.
        leaf_count: The number of leaves.
        leaf_size: The distance from a leaf's center to its vertices, relative to the cluster's diameter.
        core_size: The sphere's diameter in the same unit; 0 omits it.
    """
    rng = np.random.default_rng(seed)
    core = triangulate_sphere(4, 7) - PRIMITIVE_CENTER
    core *= core_size * (1 + 0.2 * np.sin(core @ rng.normal(0, 9, (3, 1))))
    directions = normalize(rng.normal(size=(leaf_count, 1, 3)))
    leaf_centers = directions * rng.uniform(0.45 * core_size + 0.05, 0.48, (leaf_count, 1, 1))
    leaves = leaf_centers + normalize(rng.normal(size=(leaf_count, 3, 3))) * leaf_size
    return Primitive(np.concatenate([core, leaves]) + PRIMITIVE_CENTER, crease_angle=80)


def _sweep_square(profile: Sequence[tuple[float, float]]) -> np.ndarray:
    """Return the triangles of a solid with square cross-sections, given its (half-width, z) `profile`."""
    return revolve_profile(profile, 4) * [np.sqrt(2), np.sqrt(2), 1]


def _triangulate_rounded_box() -> np.ndarray:
    """Return a subdivided cube projected onto a superellipsoid of exponent 6."""
    coordinates = np.array([-1, -0.68, 0.68, 1])
    top = triangulate_grid(np.stack([*np.meshgrid(coordinates, coordinates), np.ones((4, 4))], axis=-1))
    bottom = -top[:, ::-1]
    cube = np.concatenate([np.roll(face, shift, axis=-1) for face in (top, bottom) for shift in range(3)])
    return cube / np.linalg.norm(cube, 6, axis=-1, keepdims=True) * 0.515 + PRIMITIVE_CENTER


def _triangulate_pleated_quad() -> np.ndarray:
    x = np.linspace(-0.5, 0.5, 25)
    rows = [np.stack([x, np.sin(x * 34 + z) / 2, np.full(25, z)], axis=-1) for z in (0, 1)]
    return triangulate_grid(np.stack(rows))


def _triangulate_tapered_box() -> np.ndarray:
    """Return a box that narrows to 80% in x and 60% in y at the top."""
    box = _sweep_square(_CYLINDER_PROFILE)
    return box * (1 - box[..., 2:] * [0.2, 0.4, 0])


def _rotate_z_to_x(vertices: np.ndarray) -> np.ndarray:
    return np.roll(vertices - PRIMITIVE_CENTER, 1, axis=-1) + PRIMITIVE_CENTER


_CYLINDER_PROFILE = [(0, 0), (0.5, 0), (0.5, 1), (0, 1)]
_BOTTLE_PROFILE = [(0.42, 0), (0.5, 0.3), (0.45, 0.55), (0.18, 0.75), (0.18, 1), (0, 1)]

BOX = Primitive(_sweep_square(_CYLINDER_PROFILE))
WALL_QUAD = Primitive(triangulate_grid(np.array([[[x, 0, z] for x in (-0.5, 0.5)] for z in (0, 1)])))  # in y = 0
FLOOR_QUAD = Primitive(triangulate_grid(np.array([[[x, y, 0] for x in (-0.5, 0.5)] for y in (-0.5, 0.5)])))  # in z = 0
TAPERED_BOX = Primitive(_triangulate_tapered_box(), crease_angle=5)
ROOF = Primitive(_sweep_square([(0, 0), (0.5, 0), (0.08, 1), (0, 1)]), crease_angle=5)
ROUNDED_BOX = Primitive(_triangulate_rounded_box(), crease_angle=70)
CYLINDER = Primitive(revolve_profile(_CYLINDER_PROFILE, 16))
ROD = Primitive(revolve_profile(_CYLINDER_PROFILE[1:], 6), crease_angle=70)  # a low-poly cylinder with no bottom cap
WHEEL = Primitive(_rotate_z_to_x(revolve_profile(_CYLINDER_PROFILE, 10)))
CONE = Primitive(revolve_profile([(0, 0), (0.5, 0), (0, 1)]))
TRUNCATED_CONE = Primitive(revolve_profile([(0.5, 0), (0.3, 1), (0, 1)]))
POT = Primitive(revolve_profile([(0.33, 0), (0.5, 1), (0.44, 1), (0.3, 0.3), (0, 0.3)]))
BOTTLE = Primitive(revolve_profile(_BOTTLE_PROFILE, 8), crease_angle=60)
SPHERE = Primitive(triangulate_sphere(9, 16))
COARSE_SPHERE = Primitive(triangulate_sphere(4, 8), crease_angle=70)
PLEATED_QUAD = Primitive(_triangulate_pleated_quad(), crease_angle=89)
DENSE_FOLIAGE = make_leaf_cluster(0, leaf_count=170, leaf_size=0.075, core_size=0.72)
SPARSE_FOLIAGE = make_leaf_cluster(1, leaf_count=110, leaf_size=0.12, core_size=0.3)
