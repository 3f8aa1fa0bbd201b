"""The scene kinds with randomized cameras."""

import math
from functools import cache
from random import Random

import numpy as np
import pytest

from thirdeye.pipeline.cache import Cache, Reader
from thirdeye.pipeline.datasets import scenes
from thirdeye.pipeline.datasets.base import DatasetOptions
from thirdeye.pipeline.datasets.scenes import Scenes
from thirdeye.pipeline.rendering import CLASS_NAMES, KINDS, SKY_DEPTH, Camera, Scene, build_scene, intrinsics, render
from thirdeye.pipeline.rendering.builder import MeshBuilder
from thirdeye.pipeline.rendering.camera_paths import CameraPathSampler, NoCameraPathError
from thirdeye.pipeline.rendering.daylight import sample_daylight
from thirdeye.pipeline.rendering.kinds import DEFAULT_KINDS, FAR_KINDS, FAR_KINDS_MAX_DEPTH
from thirdeye.pipeline.rendering.materials import WHITE
from thirdeye.pipeline.rendering.primitives import BOX, ROD, SPHERE, make_grid_surface
from thirdeye.pipeline.rendering.terrain import Terrain
from thirdeye.pipeline.rendering.textures import TEXTURE_GENERATORS
from thirdeye.pipeline.rendering.tracing import RayTracer

VARIED_KINDS = [kind for kind in KINDS if kind not in DEFAULT_KINDS]
SEEDS = range(5)
SIZE = (48, 64)
IMAGE_TEXTURE_NAMES = ["print0", "print1", "print4", "print5"]

get_scene = cache(build_scene)


@cache
def render_views(kind, size=SIZE):
    """Return two views of the scene of each seed."""
    seeded_scenes = [get_scene(kind, seed) for seed in SEEDS]
    return [render(scene, scene.camera(t), size) for scene in seeded_scenes for t in (1 / 6, 5 / 6)]


@cache
def render_lake(snow_altitude):
    """Return a view of fixed terrain with a lake, and snow above `snow_altitude` metres."""
    builder = MeshBuilder(Random(1))
    Terrain(builder, slope=1, lake_probability=1)
    lighting = sample_daylight(Random(0))
    weather = lighting.sky.weather._replace(snow_altitude=snow_altitude)
    lighting = lighting._replace(sky=lighting.sky._replace(weather=weather))
    camera = Camera.at((0, 0, 2), pitch=-0.1)
    return render(Scene(builder.build_mesh(), lighting, lambda t: camera, normalized_focal=0.6), camera, SIZE)


def unproject_depth(view):
    """Return (H, W, 3) points in camera coordinates, from `view.depth` and `view.intrinsics`."""
    fx, fy, cx, cy = view.intrinsics
    rows, columns = np.indices(view.depth.shape)
    return np.dstack([(columns - cx) / fx, (rows - cy) / fy, np.ones(rows.shape)]) * view.depth[..., None]


def make_class_mask(view, *class_names):
    return np.isin(view.classes, [CLASS_NAMES.index(name) for name in class_names])


def make_static_candidate(camera):
    return (lambda t: camera), 0.5


def generate_gray_texture(name):
    return TEXTURE_GENERATORS[name](np.random.default_rng(0))[..., :3].mean(-1)


@pytest.fixture
def sphere_tracer():
    """A ray tracer of one sphere of radius 3 m, centered on (0, 5, 3)."""
    builder = MeshBuilder(Random(0))
    builder.add_part(SPHERE, (0, 5, 0), (6, 6, 6), WHITE)
    return RayTracer(builder.build_mesh().vertices)


@pytest.mark.parametrize("kind", VARIED_KINDS)
def test_normals_match_depth_gradients(kind):
    for view in render_views(kind, (96, 128)):
        points = unproject_depth(view)
        expected = np.cross(points[1:, :-1] - points[:-1, :-1], points[:-1, 1:] - points[:-1, :-1])
        cosine = (expected * view.normals[:-1, :-1]).sum(-1) / np.linalg.norm(expected, axis=-1)
        is_valid = ((view.depth < SKY_DEPTH) & ~view.edges)[:-1, :-1]
        # The median tolerates the invalid finite differences next to silhouettes, which are common in foliage.
        assert np.median(cosine[is_valid]) > math.cos(math.radians(15))


@pytest.mark.parametrize("kind", VARIED_KINDS)
def test_only_sky_exceeds_max_depth(kind):
    for view in render_views(kind):
        is_sky = make_class_mask(view, "sky")
        np.testing.assert_array_equal(view.depth == SKY_DEPTH, is_sky)
        assert view.depth[~is_sky].max() < (FAR_KINDS_MAX_DEPTH if kind in FAR_KINDS else 10)


@pytest.mark.parametrize("kind", VARIED_KINDS)
def test_sky_is_overhead_in_layout(kind):
    for view in render_views(kind):
        _, is_overhead, elevation = view.layout[make_class_mask(view, "sky")].T
        assert is_overhead.all()
        assert (elevation > math.radians(-4)).all()


@pytest.mark.parametrize("kind", VARIED_KINDS)
def test_views_are_neither_empty_nor_obstructed(kind):
    for view in render_views(kind):
        assert make_class_mask(view, "sky").mean() < 0.85
        assert np.quantile(view.depth, 0.1) > 0.1
        assert view.rgb.std() > 4


@pytest.mark.parametrize("kind", VARIED_KINDS)
def test_intrinsics_function_matches_each_seed(kind):
    for seed in SEEDS:
        assert get_scene(kind, seed).intrinsics(SIZE) == intrinsics(kind, seed, SIZE)


@pytest.mark.parametrize("kind", VARIED_KINDS)
def test_camera_path_is_collision_free(kind):
    for seed in SEEDS:
        scene = get_scene(kind, seed)
        positions = np.array([scene.camera(t).position for t in np.linspace(0, 1, 51)]).T
        assert scene.tracer.is_unoccluded(positions[:, :-1], np.diff(positions)).all()


@pytest.mark.parametrize("kind", VARIED_KINDS)
def test_camera_rotation_is_smooth(kind):
    for seed in SEEDS:
        rotations = [get_scene(kind, seed).camera(t).rotation for t in np.linspace(0, 1, 51)]
        assert np.abs(np.diff(rotations, axis=0)).max() < 0.12


def test_tabletop_views_are_close_ups():
    assert all(0.2 < np.median(view.depth) < 2.5 for view in render_views("tabletop"))


def test_figures_views_contain_person_or_animal():
    assert all(make_class_mask(view, "person", "animal").mean() > 0.002 for view in render_views("figures"))


def test_garden_views_contain_plants_and_structures():
    masks = [make_class_mask(view, "vegetation", "fence", "pole") for view in render_views("garden")]
    assert np.mean(masks) > 0.15


def test_camera_parameters_cover_wide_ranges():
    views = [view for kind in VARIED_KINDS for view in render_views(kind)]
    focals = np.array([view.intrinsics.fx for view in views])
    heights = np.array([view.camera.position[2] for view in views])
    pitches = np.arcsin([view.camera.rotation[2, 2] for view in views])
    rolls = np.arcsin([view.camera.rotation[2, 0] for view in views])
    assert focals.max() > 3 * focals.min()
    assert heights.max() > 6 * heights.min()
    assert pitches.min() < -0.8 and pitches.max() > 0.2
    assert np.abs(rolls).max() > 0.3


def test_snow_changes_color_but_not_depth():
    without_snow, with_snow = render_lake(math.inf), render_lake(-50)
    is_land = make_class_mask(with_snow, "land")
    assert with_snow.rgb[is_land].mean() > 1.3 * without_snow.rgb[is_land].mean()
    np.testing.assert_array_equal(with_snow.depth, without_snow.depth)


def test_snow_and_water_are_ground_in_layout():
    view = render_lake(-50)
    is_ground = make_class_mask(view, "land", "water")
    np.testing.assert_array_equal(view.layout[..., 0], is_ground)
    np.testing.assert_array_equal(view.layout[..., 1], ~is_ground)


def test_water_depth_is_a_horizontal_plane():
    view = render_lake(-50)
    is_water = make_class_mask(view, "water")
    heights = unproject_depth(view)[is_water] @ view.camera.rotation[2]
    assert is_water.mean() > 0.02
    assert np.ptp(heights) < 1e-3


def test_scattered_objects_lie_on_terrain():
    def add_marker(builder):
        builder.add_part(BOX, (0, 0, 0), (0, 0, 0), WHITE)

    builder = MeshBuilder(Random(0))
    terrain = Terrain(builder, slope=2, lake_probability=0)
    tracer = RayTracer(builder.build_mesh().vertices)
    terrain.scatter_objects([add_marker], count=20, distance_range=(2, 300))

    triangles_per_marker = len(BOX.vertices)
    positions = builder.build_mesh().vertices[-20 * triangles_per_marker :: triangles_per_marker, 0]
    down = np.array([[0], [0], [-1]])
    distances = [tracer.cast_rays(position + np.array([0.002, 0, 5]), down).distance for position in positions]
    np.testing.assert_allclose(distances, 5, atol=0.02)


def test_segment_connects_its_endpoints():
    builder = MeshBuilder(Random(0))
    start, end = np.array([1, 2, 3]), np.array([-2, 0.5, 1])
    builder.add_segment(ROD, start, end, 0.01, WHITE)
    vertices = builder.build_mesh().vertices.reshape(-1, 3)
    is_at_start, is_at_end = (np.linalg.norm(vertices - point, axis=1) < 0.0051 for point in (start, end))
    assert is_at_start.any() and is_at_end.any()
    assert (is_at_start | is_at_end).all()


def test_grid_surface_normals_match_analytic_normals():
    x, y = np.meshgrid(np.linspace(-1, 1, 41), np.linspace(-1, 1, 41))
    surface = make_grid_surface(np.dstack([x, y, x * y]))
    x, y, _ = surface.vertices.T
    expected = np.array([-y, -x, np.ones_like(x)]) / np.sqrt(x * x + y * y + 1)
    np.testing.assert_allclose(np.abs((surface.normals.T * expected).sum(0)), 1, atol=1e-4)


def test_sampler_skips_colliding_paths_and_empty_views(sphere_tracer):
    inside_sphere = Camera.at((0, 5, 3))
    facing_away = Camera.at((0, 0, 3), yaw=math.pi)
    facing_sphere = Camera.at((0, 0, 3))
    candidates = map(make_static_candidate, (inside_sphere, facing_away, facing_sphere))
    path = CameraPathSampler((0, -1, 3), lambda: next(candidates)).select_path(sphere_tracer, normalized_focal=1)
    assert path(0) is facing_sphere


def test_sampler_raises_if_all_paths_collide(sphere_tracer):
    inside_sphere = Camera.at((0, 5, 3))
    sampler = CameraPathSampler((0, -1, 3), lambda: make_static_candidate(inside_sphere))
    with pytest.raises(NoCameraPathError):
        sampler.select_path(sphere_tracer, normalized_focal=1)


def test_scene_without_camera_path_is_resampled(monkeypatch):
    original_scene = get_scene("varied-room", 0)
    select_path = CameraPathSampler.select_path

    def fail_once(*arguments):
        monkeypatch.setattr(CameraPathSampler, "select_path", select_path)
        raise NoCameraPathError

    monkeypatch.setattr(CameraPathSampler, "select_path", fail_once)
    assert not np.array_equal(build_scene("varied-room", 0).mesh.vertices, original_scene.mesh.vertices)


@pytest.mark.parametrize("name", IMAGE_TEXTURE_NAMES)
def test_image_texture_is_tileable(name):
    gray = generate_gray_texture(name)
    seam_difference = np.abs(gray[0] - gray[-1]).mean()
    assert seam_difference < 2 * np.abs(np.diff(gray, axis=0)).mean()


@pytest.mark.parametrize("name", IMAGE_TEXTURE_NAMES)
def test_image_texture_has_natural_spectral_slope(name):
    spectrum = np.abs(np.fft.rfft(generate_gray_texture(name))).mean(0)
    frequencies = np.arange(4, 64)
    slope, _ = np.polyfit(np.log(frequencies), np.log(spectrum[frequencies]), 1)
    assert -1.8 < slope < -0.4


def test_distant_terrain_is_cached_as_valid_training_depth(cli):
    cli("extract --dataset scenes --kinds landscape,tabletop --scenes 2 --size 32x48 --preset classical")
    store = Cache.open("store/scenes.zarr")
    rows = store.list_frames("train")[:3]
    for row in rows:
        frame, expected = Reader(store, rows).load_frame(row), scenes.render_frame(row.id, (32, 48), False)
        is_sky = make_class_mask(expected, "sky")
        np.testing.assert_array_equal(frame["sky"][0], is_sky)
        np.testing.assert_array_equal(frame["valid"][0], ~is_sky)
        np.testing.assert_allclose(frame["depth"][0], expected.depth, atol=1e-3)
    assert is_sky.any() and expected.depth[~is_sky].max() > 80
    cli("train --cache store/scenes.zarr --steps 2")


def test_dataset_excludes_varied_kinds_by_default():
    frames = Scenes(DatasetOptions(scenes=9)).list_frames()
    assert {frame.id.split("/")[0] for frame in frames} == {"room", "street", "ring"}


def test_dataset_max_depth_is_80_without_far_kinds():
    assert Scenes(DatasetOptions(scenes=9)).info.max_depth == 80
    assert Scenes(DatasetOptions(kinds=("tabletop", "street"))).info.max_depth == 80
