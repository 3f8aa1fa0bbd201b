"""The renderer against analytic geometry, and the default scene kinds."""

import math
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from random import Random

import cv2
import numpy as np
import pytest

from thirdeye.pipeline.rendering import (
    CLASS_NAMES,
    KINDS,
    OBJECT_NAMES,
    SKY_DEPTH,
    Camera,
    Scene,
    build_scene,
    intrinsics,
    render,
)
from thirdeye.pipeline.rendering.builder import MeshBuilder
from thirdeye.pipeline.rendering.kinds import DEFAULT_KINDS
from thirdeye.pipeline.rendering.materials import Material
from thirdeye.pipeline.rendering.primitives import BOX, FLOOR_QUAD, SPHERE, WALL_QUAD
from thirdeye.pipeline.rendering.scene import Lighting

SIZE = (64, 64)
RAY_Y, RAY_X = (np.indices(SIZE) - 31.5) / 64  # At a focal length of 64 pixels, a pixel's ray is (RAY_X, RAY_Y, 1).
CAMERA = Camera.at((0, 0, 1.5))
FLOOR = ("floor", FLOOR_QUAD, (0, 0, 0), (900, 900, 0))
WALL = ("wall", WALL_QUAD, (0, 8, 0), (40, 0, 20))
SIGN = ("sign", WALL_QUAD, (0, 4, 1), (2, 0, 1))
VIEW_FIELDS = ("rgb", "depth", "normals", "edges", "layout", "classes")

get_scene = cache(build_scene)


def build_test_scene(*parts):
    """Return a gray scene of (class name, primitive, position, size) `parts`, lit from directly above."""
    builder = MeshBuilder(Random(0))
    for class_name, primitive, position, size in parts:
        with builder.push_group(class_name):
            builder.add_part(primitive, position, size, Material((0.7, 0.7, 0.7)))
    lighting = Lighting((0, 0, 1e4), 0, math.inf, (1, 1, 1), (0.2, 0.2, 0.2), occlusion_radius=0.5)
    return Scene(builder.build_mesh(), lighting, lambda t: CAMERA, normalized_focal=1.0)


def render_view(kind, seed=0, size=(48, 64)):
    scene = get_scene(kind, seed)
    return render(scene, scene.camera(0.3), size)


def compute_pixel_rays(view):
    """Return (H, W, 3) rays in camera coordinates with z = 1, from `view.intrinsics`."""
    fx, fy, cx, cy = view.intrinsics
    rows, columns = np.indices(view.depth.shape)
    return np.dstack([(columns - cx) / fx, (rows - cy) / fy, np.ones(rows.shape)])


def test_floor_ground_truth_matches_plane_equation():
    pitch = -0.2
    view = render(build_test_scene(FLOOR), Camera.at((0, 0, 1.5), pitch=pitch), SIZE)
    world_ray_z = math.sin(pitch) - RAY_Y * math.cos(pitch)
    is_floor = world_ray_z < 0
    expected_elevation = np.arcsin(world_ray_z / np.sqrt(RAY_X**2 + RAY_Y**2 + 1))

    np.testing.assert_allclose(view.depth, np.where(is_floor, -1.5 / world_ray_z, SKY_DEPTH), rtol=1e-4)
    assert np.abs(view.normals[is_floor] - [0, -math.cos(pitch), math.sin(pitch)]).max() < 1e-5
    np.testing.assert_array_equal(view.layout[..., 0], is_floor)
    np.testing.assert_array_equal(view.layout[..., 1], ~is_floor)
    np.testing.assert_allclose(view.layout[..., 2], expected_elevation, atol=1e-5)


def test_sphere_ground_truth_matches_sphere_equation():
    view = render(build_test_scene(("apple", SPHERE, (0, 4, 0.5), (2, 2, 2))), CAMERA, SIZE)
    squared_ray_norm = RAY_X**2 + RAY_Y**2 + 1
    discriminant = 16 - 15 * squared_ray_norm  # of |depth * ray - (0, 0, 4)| = 1
    is_interior = discriminant > 0.3  # Excludes the silhouette, where the tessellation error is largest.
    depth = (4 - np.sqrt(discriminant[is_interior])) / squared_ray_norm[is_interior]
    normals = np.stack([RAY_X[is_interior] * depth, RAY_Y[is_interior] * depth, depth - 4], axis=-1)

    np.testing.assert_allclose(view.depth[is_interior], depth, atol=0.07)
    assert (view.normals[is_interior] * normals).sum(-1).min() > math.cos(math.radians(4))
    assert (view.classes[is_interior] == CLASS_NAMES.index("apple")).all()
    assert (view.classes[discriminant < 0] == CLASS_NAMES.index("sky")).all()


def test_edges_mark_only_the_occluder_silhouette():
    view = render(build_test_scene(FLOOR, WALL, SIGN), CAMERA, SIZE)
    expected = np.zeros(SIZE, bool)
    expected[24:40, 16:48] = True  # 2 m by 1 m at a depth of 4 m is 32 by 16 pixels.
    expected[25:39, 17:47] = False
    np.testing.assert_array_equal(view.edges, expected)


def test_plane_at_grazing_angle_has_no_edges():
    tiles = [("floor", FLOOR_QUAD, (0, y, 0), (90, 2, 0)) for y in range(1, 60, 2)]
    view = render(build_test_scene(*tiles, ("wall", WALL_QUAD, (0, 60, 0), (90, 0, 90))), CAMERA, SIZE)
    assert np.abs(np.diff(view.depth, axis=0)).max() > 10
    assert not view.edges.any()


def test_occluder_casts_shadow_on_floor():
    view = render(build_test_scene(FLOOR, ("table", BOX, (-5, 5, 3), (10, 10, 0.1))), CAMERA, SIZE)
    shadowed, lit = view.rgb[50:, :28], view.rgb[50:, 36:]
    assert shadowed.max() < 0.6 * lit.min()


def test_disparity_equals_focal_times_baseline_over_depth():
    scene = build_test_scene(WALL, SIGN)
    left_mask, right_mask = (render(scene, camera, SIZE).depth < 5 for camera in (CAMERA, CAMERA.right(0.25)))
    np.testing.assert_array_equal(right_mask, np.roll(left_mask, -4, axis=1))  # 64 * 0.25 / 4


@pytest.mark.parametrize("kind", DEFAULT_KINDS)
def test_stereo_warp_error_is_lowest_at_true_baseline(kind):
    scene, size = get_scene(kind, 1), (96, 128)
    left, right = (render(scene, camera, size) for camera in (scene.camera(0.5), scene.camera(0.5).right()))
    rows, columns = np.indices(size, np.float32)

    def compute_warp_error(baseline):
        disparity = left.intrinsics.fx * baseline / left.depth
        warped = cv2.remap(right.rgb, columns - disparity, rows, cv2.INTER_LINEAR)
        return cv2.absdiff(warped, left.rgb)[:, 10:-10].mean()

    assert compute_warp_error(0.065) < min(compute_warp_error(0), compute_warp_error(0.13))


@pytest.mark.parametrize("kind", DEFAULT_KINDS)
def test_arrays_have_documented_shapes_and_dtypes(kind):
    view = render_view(kind)
    arrays = {name: getattr(view, name) for name in VIEW_FIELDS}
    assert {name: (array.shape, array.dtype.name) for name, array in arrays.items()} == {
        "rgb": ((48, 64, 3), "uint8"),
        "depth": ((48, 64), "float32"),
        "normals": ((48, 64, 3), "float32"),
        "edges": ((48, 64), "bool"),
        "layout": ((48, 64, 3), "float32"),
        "classes": ((48, 64), "uint8"),
    }


@pytest.mark.parametrize("kind", KINDS)
def test_intrinsics_function_matches_rendered_view(kind):
    assert render_view(kind).intrinsics == intrinsics(kind, 0, (48, 64))


@pytest.mark.parametrize("kind", DEFAULT_KINDS)
def test_principal_point_is_image_center(kind):
    _, _, cx, cy = render_view(kind).intrinsics
    assert (cx, cy) == (31.5, 23.5)


@pytest.mark.parametrize("kind", DEFAULT_KINDS)
def test_normals_are_unit_vectors_facing_camera(kind):
    view = render_view(kind)
    np.testing.assert_allclose(np.linalg.norm(view.normals, axis=-1), 1, atol=1e-4)
    assert (view.normals * compute_pixel_rays(view)).sum(-1).max() < 1e-5


@pytest.mark.parametrize("kind", DEFAULT_KINDS)
def test_ground_pixels_unproject_to_zero_height(kind):
    view = render_view(kind)
    points = compute_pixel_rays(view) * view.depth[..., None]
    heights = points @ view.camera.rotation[2] + view.camera.position[2]
    assert np.abs(heights[view.layout[..., 0] == 1]).max() < 0.14  # The tolerance is the height of a kerb.


def test_rendering_is_deterministic_across_threads():
    def serialize_view(view):
        return [getattr(view, name).tobytes() for name in VIEW_FIELDS]

    def build_and_render(kind):
        scene = build_scene(kind, 0)  # Bypasses the cache of `get_scene`.
        return serialize_view(render(scene, scene.camera(0.3), (48, 64)))

    with ThreadPoolExecutor(2) as pool:
        threaded_results = list(pool.map(build_and_render, KINDS))
    assert threaded_results == [serialize_view(render_view(kind)) for kind in KINDS]


def test_different_seeds_give_different_scenes():
    assert not np.array_equal(render_view("room", seed=0).depth, render_view("room", seed=1).depth)


@pytest.mark.parametrize("kind", DEFAULT_KINDS)
def test_camera_path_is_smooth(kind):
    for seed in range(6):
        scene = get_scene(kind, seed)
        for t in np.linspace(0, 0.999, 12):
            camera, next_camera = scene.camera(t), scene.camera(t + 0.001)
            assert np.linalg.norm(next_camera.position - camera.position) < 0.05
            assert np.abs(next_camera.rotation - camera.rotation).max() < 0.02


@pytest.mark.parametrize(("kind", "max_distance"), [("room", 10), ("street", math.inf), ("ring", 10)])
def test_distance_from_camera_to_geometry_is_bounded(kind, max_distance):
    directions = np.random.default_rng(0).normal(size=(3, 500))
    directions /= np.linalg.norm(directions, axis=0)
    for seed in range(6):
        scene = get_scene(kind, seed)
        for t in np.linspace(0, 0.999, 12):
            distances = scene.tracer.cast_rays(scene.camera(t).position, directions).distance
            assert distances.min() > 0.4
            assert distances.max() < max_distance


def test_ring_labels_are_background_and_24_objects():
    scene = get_scene("ring", 0)
    class_ids = np.unique([render(scene, scene.camera(t), (96, 96)).classes for t in np.linspace(0, 1, 6)])
    assert [CLASS_NAMES[class_id] for class_id in class_ids] == ["background", *OBJECT_NAMES]
    assert len(OBJECT_NAMES) == 24


@pytest.mark.parametrize("size", [(1, 1), (2, 9), (9, 2)])
def test_tiny_images_render(size):
    view = render_view("room", size=size)
    assert all(getattr(view, name).shape[:2] == size for name in VIEW_FIELDS)


def test_unknown_kind_is_rejected():
    with pytest.raises(ValueError, match=r"room, street, ring.*'forest'"):
        build_scene("forest", 0)


def test_out_of_range_path_parameter_is_rejected():
    with pytest.raises(ValueError, match=r"`t`.*got 2"):
        build_test_scene(FLOOR).camera(2)


def test_empty_image_size_is_rejected():
    with pytest.raises(ValueError, match=r"`size`.*\(0, 8\)"):
        render(build_test_scene(FLOOR), CAMERA, (0, 8))


@pytest.mark.parametrize(
    ("kind", "mean_intensity", "mean_inverse_depth"),
    [("room", 122.17, 0.38593), ("street", 143.56, 0.07884), ("ring", 145.75, 0.25869)],
)
def test_image_statistics_match_current_revision(kind, mean_intensity, mean_inverse_depth):
    view = render_view(kind)
    assert view.rgb.mean() == pytest.approx(mean_intensity, abs=0.1)
    assert (1 / view.depth).mean() == pytest.approx(mean_inverse_depth, rel=1e-3)
