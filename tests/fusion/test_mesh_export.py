"""Point clouds and meshes, from exact depth that is downsampled to a network's resolution."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import trimesh

import thirdeye
from thirdeye.fusion.prediction.masks import find_sky

SIZE, FOCAL = (240, 320), 260.0
GLTF_TO_CAMERA_AXES = [1, -1, -1]


@pytest.fixture
def street_scene(trained_run):
    """Return the prediction and exact depth of a red board at 4 m, a green road, a blue wall at 40 m and the sky."""
    rows, columns = np.indices(SIZE)
    road_depth = FOCAL * 1.5 / (rows - 119.5).clip(min=1e-3)
    board_mask = (np.abs(columns - 120) < 40) & (rows > 70) & (road_depth > 4)
    road_mask = ~board_mask & (road_depth < 40)
    depth = np.select([board_mask, road_mask, rows > 50], [4, road_depth, 40], 100).astype(np.float32)
    rgb = (255 * np.dstack([board_mask, road_mask, ~board_mask & ~road_mask])).astype(np.uint8)
    log_depth = cv2.resize(np.log(depth), (192, 144), interpolation=cv2.INTER_AREA)
    prediction = thirdeye.load(trained_run).predict(rgb, FOCAL)
    return replace(prediction, log_depth=log_depth, coarse_sky=log_depth > np.log(99)), depth


@pytest.fixture
def prediction(street_scene):
    return street_scene[0]


def compute_scene_distance(points):
    """Return each point's relative distance from the nearest surface. The axes are x right, y down, z forward."""
    _, y, z = points.T
    return np.min([np.abs(z / 4 - 1), np.abs(z / 40 - 1), np.abs(y / 1.5 - 1)], 0)


def export_points(prediction, **options):
    prediction.save("a.ply", **options)
    return trimesh.load("a.ply").vertices


def export_mesh(prediction):
    prediction.save("a.glb")
    return trimesh.load("a.glb", force="mesh", process=False)


def test_all_points_keeps_flying_pixels(prediction):
    points = export_points(prediction, all_points=True)
    assert len(points) == prediction.depth.size
    assert (compute_scene_distance(points[points[:, 2] < 99]) > 0.1).sum() > 500


def test_point_cloud_excludes_sky_and_flying_pixels(prediction):
    assert compute_scene_distance(export_points(prediction)).max() < 0.1


def test_max_points_subsamples_point_cloud(prediction):
    assert 2500 < len(export_points(prediction, max_points=5000)) <= 5000


def test_surface_mask_keeps_true_surfaces(street_scene):
    prediction, depth = street_scene
    assert prediction.surface[(np.abs(prediction.depth / depth - 1) < 0.03) & (depth < 100)].mean() > 0.97
    assert prediction.surface[132:140, 200:].all()  # the road from 20 to 30 m, whose depth grows by 8% per row


def test_mesh_is_cut_at_edges_and_faces_camera(prediction):
    mesh = export_mesh(prediction)
    assert len(mesh.faces) > 25_000
    assert compute_scene_distance(mesh.triangles_center * GLTF_TO_CAMERA_AXES).max() < 0.1
    assert ((mesh.face_normals * mesh.triangles_center).sum(1) < 0).all()


def test_mesh_texture_aligns_with_geometry(prediction):
    mesh = export_mesh(prediction)
    _, y, z = (mesh.vertices * GLTF_TO_CAMERA_AXES).T
    dominant_channels = mesh.visual.material.to_color(mesh.visual.uv)[:, :3].argmax(1)
    board_mask, road_mask, wall_mask = (y < 0.5) & (z < 5), z < 3.5, y < -3
    for channel, mask in enumerate([board_mask, road_mask, wall_mask]):
        assert (dominant_channels[mask] == channel).mean() > 0.99


def test_transparent_image_gives_empty_geometry(prediction):
    transparent = replace(prediction, opaque_mask=np.zeros(SIZE, bool))
    for name in "a.glb", "a.ply":
        transparent.save(name)
        assert trimesh.load(name).is_empty


def test_sky_requires_layout_label_and_far_depth():
    depth = np.float32([[90, 90, 60, 4, 90]])  # sky, unlabeled adjacent sky, tower, ceiling, far wall
    layout = np.float32([[[0] * 5], [[1, 0, 0, 1, 0]], [[0] * 5]])
    assert find_sky(depth, 100, layout, None).tolist() == [[True, True, False, False, False]]
    assert not find_sky(depth / 10, 10, layout, None).any()  # an indoor model


def test_sky_follows_metric_prior():
    depth, prior_depth = np.float32([[90, 90, 60, 4, 90]]), np.float32([[5, 1e4, 0, 5, 900]])
    assert find_sky(depth, 100, None, prior_depth).tolist() == [[False, True, False, False, False]]
