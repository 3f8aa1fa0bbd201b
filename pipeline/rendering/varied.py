"""The scene kinds with randomized cameras.

Each generator returns the lighting and a camera path sampler. `normalized_focal` is the focal length divided by
sqrt(height * width).
"""

import cmath
import math
from functools import partial

from .builder import MeshBuilder, ObjectGenerator
from .camera_effects import sample_camera_effects
from .camera_paths import CameraPathSampler, PathCandidate, sample_linear_path, sample_orbit_path
from .daylight import sample_daylight
from .figures import add_person, add_random_figure
from .materials import sample_color
from .plants import add_conifer, add_flowers, add_palm, add_rosette, add_tree, sample_leaf_material
from .room import build_room
from .sampling import Range, sample_log_uniform
from .scene import Lighting
from .street import build_street
from .structures import add_fence, add_lattice_tower, add_power_line, add_stairs
from .tabletop import add_tabletop
from .terrain import Terrain


def _build_environment(builder: MeshBuilder, environment: str) -> tuple[Lighting, float, float]:
    """Add the `environment` "room", "street" or "terrain". Return its lighting, and x and y of a free ground point."""
    rng = builder.rng
    if environment == "terrain":
        terrain = Terrain(builder, slope=rng.uniform(0.05, 0.7), flat_radius=9)
        terrain.add_background(distance=12)
        terrain.scatter_objects([add_rosette, add_flowers], rng.choice([0, 25]), (1.5, 15), (0.2, 0.9))
        terrain.scatter_objects([add_fence], rng.randrange(2), (6, 15))
        terrain.scatter_objects([add_random_figure], rng.choice([0, 2, 5, 8]), (1.5, 14))
        return sample_daylight(rng), 0, 0
    with builder.randomize_textures(probability=rng.choice([0, 0.1, 0.25, 0.5])):
        lighting, path = build_room(builder) if environment == "room" else build_street(builder)
    x, y, _ = path(rng.uniform(0.3, 0.7)).position.tolist()
    if environment == "street":
        _scatter_on_road(builder, [add_random_figure, add_person], rng.choice([0, 2, 5, 8]), (y + 1, y + 25))
        return sample_daylight(rng), x, y
    direct_color = sample_color(rng, (0.03, 0.17), (-0.2, 0.35), (0.4, 2.4))
    ambient_color = sample_color(rng, (0.03, 0.17), (-0.2, 0.35), (0.2, 0.9))
    return lighting._replace(direct_color=direct_color, ambient_color=ambient_color), x, y


def _scatter_on_road(builder: MeshBuilder, generators: list[ObjectGenerator], count: int, y_range: Range) -> None:
    """Add `count` objects chosen from `generators`, with y log-uniform in `y_range` metres."""
    rng = builder.rng
    for _ in range(count):
        position = (rng.uniform(-4, 4), sample_log_uniform(rng, *y_range), 0)
        with builder.push_group(None, position, yaw=rng.uniform(0, math.tau)):
            rng.choice(generators)(builder)


def build_tabletop(builder: MeshBuilder, normalized_focal: float) -> tuple[Lighting, CameraPathSampler]:
    """Add a room with objects on a table to `builder`. The camera's distance scales with `normalized_focal`."""
    rng = builder.rng
    lighting, x, y = _build_environment(builder, "room")
    table_height = rng.uniform(0.4, 0.9)
    object_size = sample_log_uniform(rng, 0.07, 0.26)
    # The rotation puts the backdrop on the side of the nearest wall.
    with builder.push_group(None, (x, y, 0), yaw=math.pi), builder.randomize_textures(0.15, tile_size=0.25):
        add_tabletop(builder, table_height, rng.uniform(0.3, 0.48), object_size)

    def sample_candidate() -> PathCandidate:
        distance = object_size * normalized_focal * sample_log_uniform(rng, 2, 4.5)
        distance = min(max(distance, 0.3), 1.6)
        pitch = -rng.choice([rng.uniform(0, 0.3), rng.uniform(0.2, 0.8), rng.uniform(0, 1.3)])
        yaw = math.pi + rng.gauss(0, rng.choice([0.5, 2]))
        return sample_orbit_path(rng, (x, y, table_height + 0.45 * object_size), distance, pitch, yaw)

    lighting = lighting._replace(
        position=(x + rng.uniform(-0.6, 0.6), y + rng.uniform(0, 1.2), rng.uniform(1.7, 2.2)),
        occlusion_radius=1.5 * object_size,
        camera_effects=sample_camera_effects(rng, max_defocus=1),
    )
    return lighting, CameraPathSampler((x, y + 0.3, table_height + 0.9), sample_candidate)


def build_figures(builder: MeshBuilder, normalized_focal: float) -> tuple[Lighting, CameraPathSampler]:
    """Add an environment with a central figure to `builder`. The camera's distance scales with `normalized_focal`."""
    rng = builder.rng
    environment = rng.choice(["room", "street", "terrain", "terrain"])
    lighting, x, y = _build_environment(builder, environment)
    is_indoors = environment == "room"
    if is_indoors:
        y += 1  # The free point is near a wall, where there is no space for the camera.
    yaw = rng.gauss(math.pi, 1.2)
    with builder.push_group(None, (x, y, 0), yaw):
        head = add_person(builder) if is_indoors else add_random_figure(builder)
    head_x, head_y, head_z = head.tolist()
    head_offset = complex(head_x, head_y) * cmath.rect(1, yaw)  # x + iy in world axes
    figure_size = abs(head_offset) + head_z
    view_scale = sample_log_uniform(rng, 0.5, 2 if is_indoors else 4)  # the image's extent, relative to `figure_size`
    # A close-up is centered on the head, and a wide view on the body.
    head_weight = min(0.65 / view_scale, 1)
    target_z = head_z * (0.42 + 0.48 * head_weight)
    target = (x + head_offset.real * head_weight, y + head_offset.imag * head_weight, target_z)

    def sample_candidate() -> PathCandidate:
        pitch = rng.gauss(-0.12, 0.2) if rng.random() < 0.8 else rng.uniform(-1.2, 0.5)
        distance = max(view_scale * figure_size * normalized_focal * rng.uniform(0.7, 1.2), 0.6)
        max_distance, yaw_std = (rng.uniform(1.3, 3.5), 1.5) if is_indoors else (20, 0.5)
        return sample_orbit_path(rng, target, min(distance, max_distance), pitch, rng.gauss(0, yaw_std))

    effects = sample_camera_effects(rng, max_defocus=min(0.7 / view_scale, 1))
    lighting = lighting._replace(occlusion_radius=0.8, camera_effects=effects)
    return lighting, CameraPathSampler((x, y, 2.2), sample_candidate)


def build_garden(builder: MeshBuilder, normalized_focal: float) -> tuple[Lighting, CameraPathSampler]:
    """Add terrain with nearby plants and thin structures to `builder`. `normalized_focal` is unused."""
    rng = builder.rng
    terrain = Terrain(builder, slope=rng.uniform(0.05, 0.6))
    add_grass = partial(add_rosette, material=sample_leaf_material(rng))
    terrain.add_background(distance=25, max_tree_count=0)
    with builder.randomize_textures(probability=0.05):
        terrain.scatter_objects([add_tree, add_tree, add_conifer, add_palm], rng.choice([1, 3, 7]), (3, 25), (3, 11))
        terrain.scatter_objects([partial(add_tree, branch_levels=2)], rng.randint(0, 5), (2, 12), (0.8, 2.5))
        terrain.scatter_objects([add_grass, add_rosette, add_flowers], rng.choice([15, 45]), (1, 12), (0.25, 1.2))
        structures: list[ObjectGenerator] = [*[add_fence] * 3, add_stairs, add_lattice_tower, add_power_line]
        terrain.scatter_objects(structures, rng.randint(1, 6), (2.5, 16))

    def sample_candidate() -> PathCandidate:
        start = (rng.uniform(-1, 1), rng.uniform(-2, 0), sample_log_uniform(rng, 0.3, 2.5))
        return sample_linear_path(rng, start, length=1.5, yaw=rng.gauss(0, 0.2), min_depth=0.5)

    lighting = sample_daylight(rng)
    lighting = lighting._replace(occlusion_radius=1.0, camera_effects=sample_camera_effects(rng, max_defocus=0.5))
    return lighting, CameraPathSampler((0, 0, 3.5), sample_candidate, min_depth_ratio=rng.choice([1.8, 3, 3]))


def build_landscape(builder: MeshBuilder, normalized_focal: float) -> tuple[Lighting, CameraPathSampler]:
    """Add hilly terrain with distant objects to `builder`. `normalized_focal` is unused."""
    rng = builder.rng
    camera_height = rng.uniform(0.5, 2.5) if rng.random() < 0.6 else sample_log_uniform(rng, 2.5, 50)
    slope = sample_log_uniform(rng, 0.3, 2)
    terrain = Terrain(builder, slope, camera_height, flat_radius=2 + camera_height / 2, lake_probability=0.5)
    terrain.add_background(distance=8 + camera_height / 2)
    terrain.scatter_objects([terrain.add_boulder], rng.choice([0, 30]), (2, 25), (0.08, 0.7))
    terrain.scatter_objects([add_random_figure], rng.choice([0, 0, 3]), (4, 30))

    def sample_candidate() -> PathCandidate:
        start = (0, 0, camera_height * rng.uniform(0.8, 1))
        length = 1 + camera_height / 4
        return sample_linear_path(rng, start, length, yaw=rng.gauss(0, 0.25), min_depth=camera_height)

    lighting = sample_daylight(rng)
    lighting = lighting._replace(occlusion_radius=4.0, camera_effects=sample_camera_effects(rng, max_defocus=0))
    min_depth_ratio = rng.choice([2.5, 4, 8, 12])
    return lighting, CameraPathSampler((0, 0, camera_height), sample_candidate, min_depth_ratio)


def build_varied_room(builder: MeshBuilder, normalized_focal: float) -> tuple[Lighting, CameraPathSampler]:
    """Add a room to `builder`. The minimum depth of its views increases with `normalized_focal`."""
    rng = builder.rng
    lighting, x, y = _build_environment(builder, "room")

    def sample_candidate() -> PathCandidate:
        start = (x + rng.uniform(-2, 2), y + rng.uniform(-0.5, 3), rng.uniform(0.2, 2.3))
        min_depth = 0.6 + 0.4 * normalized_focal
        return sample_linear_path(rng, start, length=0.8, yaw=rng.uniform(0, math.tau), min_depth=min_depth)

    lighting = lighting._replace(camera_effects=sample_camera_effects(rng, max_defocus=0.3))
    return lighting, CameraPathSampler((x, y, 1.5), sample_candidate)


def build_varied_street(builder: MeshBuilder, normalized_focal: float) -> tuple[Lighting, CameraPathSampler]:
    """Add a street with figures, power lines and fences to `builder`. `normalized_focal` is unused."""
    rng = builder.rng
    lighting, x, y = _build_environment(builder, "street")
    _scatter_on_road(builder, [add_power_line, add_fence], rng.randint(0, 2), (y + 5, y + 40))

    def sample_candidate() -> PathCandidate:
        height = rng.uniform(1, 2) if rng.random() < 0.4 else sample_log_uniform(rng, 0.25, 12)
        start = (rng.uniform(-5, 5), y, height)
        return sample_linear_path(rng, start, length=4, yaw=rng.gauss(0, 0.5), min_depth=min(height, 1.5))

    lighting = lighting._replace(camera_effects=sample_camera_effects(rng, max_defocus=0.2))
    return lighting, CameraPathSampler((x, y, 2), sample_candidate)
