"""Furnished rooms. The camera moves along x at low y, and pans across the room."""

import math
from random import Random

from .builder import MeshBuilder
from .camera import Camera, CameraPath
from .floor_plan import FURNITURE_SPECS, FloorPlan
from .materials import WHITE, Material, sample_color, sample_muted_color, sample_wall_paint, sample_wood
from .primitives import BOX, FLOOR_QUAD, TRUNCATED_CONE
from .sampling import sample_sinusoid
from .scene import Lighting

# Keys of FURNITURE_SPECS in order of placement. Large items come first, while there is free space for them.
_ROOM_INVENTORIES = (
    "bed door window wardrobe nightstand nightstand dresser desk chair lamp",  # bedroom
    "sofa door window television coffee_table armchair bookcase sofa armchair nightstand lamp plant",  # living room
    "counter counter fridge door window island dining_set counter chair",  # kitchen
    "dining_set door window window dresser bookcase dresser chair plant lamp",  # dining room
    "desk desk door window bookcase bookcase desk table dresser wardrobe chair chair plant",  # office
)
_COMMON_INVENTORY = "picture shelf picture picture picture container container container dresser chair table"
_SECOND_ROOM_INVENTORY = "window bookcase dresser armchair picture plant"
_WALL_THICKNESS = 0.12  # metres
_MAX_TOTAL_LENGTH = 7.6  # metres; keeps the diagonal under 10 m at the maximum width and height


def build_room(builder: MeshBuilder) -> tuple[Lighting, CameraPath]:
    """Add a furnished room, and optionally a second room, to `builder`. Return the lighting and camera path."""
    rng = builder.rng
    width, length, height = rng.uniform(3.0, 5.6), rng.uniform(3.6, 7.0), rng.uniform(2.4, 3.0)
    has_second_room = length < 5.6 and rng.random() < 0.5
    total_length = min(length + rng.uniform(2, 3), _MAX_TOTAL_LENGTH) if has_second_room else length
    paint = sample_wall_paint(rng)
    _add_floor_and_ceiling(builder, width, total_length, height)
    _add_walls(builder, width, total_length, height, paint)

    path = _sample_camera_path(rng, width, length)
    plan = FloorPlan(builder, width, 0, length)
    for step in range(6):
        x, y, _ = path(step / 5).position.tolist()
        plan.reserve_box((x, y, 1.5), (0.65, 0.75, 1.5))
    if has_second_room:
        _add_partition(builder, plan, width, length, height, paint)
        second_plan = FloorPlan(builder, width, length + _WALL_THICKNESS, total_length)
        for name in _SECOND_ROOM_INVENTORY.split():
            second_plan.place_furniture(FURNITURE_SPECS[name])
    for name in rng.choice(_ROOM_INVENTORIES).split() + _COMMON_INVENTORY.split():
        plan.place_furniture(FURNITURE_SPECS[name])

    if rng.random() < 0.55:
        _add_rug(builder, width, length)
    with builder.push_group("lamp"):
        shade = Material((1, 0.97, 0.9), emission=1.5)
        builder.add_part(TRUNCATED_CONE, (width / 2, length * 0.6, height - 0.12), (0.42, 0.42, 0.118), shade)
    return _sample_lighting(rng, width, length, height), path


def _add_floor_and_ceiling(builder: MeshBuilder, width: float, length: float, height: float) -> None:
    rng = builder.rng
    tile_color = sample_color(rng, (0.05, 0.14), (0.02, 0.3), (0.5, 0.92))
    tiles = Material(tile_color, "tiles", rng.uniform(1.2, 2.2), gloss=0.6)
    planks = [sample_wood(rng, "planks", tile_size) for tile_size in (2.0, 1.5)]
    carpet = Material(sample_muted_color(rng), "fabric")
    floor = rng.choice([*planks, tiles, carpet])
    ceiling = Material((0.95, 0.94, 0.92), rng.choice(["plain", "plain", "plain", "tiles"]), 2.4, emission=0.12)
    size = (width + _WALL_THICKNESS, length + _WALL_THICKNESS, 0)
    for class_name, z, material in (("floor", 0, floor), ("ceiling", height, ceiling)):
        with builder.push_group(class_name):
            builder.add_part(FLOOR_QUAD, (width / 2, length / 2, z), size, material)


def _add_walls(builder: MeshBuilder, width: float, length: float, height: float, paint: Material) -> None:
    rng = builder.rng
    baseboard = rng.choice([WHITE, WHITE, sample_wood(rng)])
    accent_color = sample_muted_color(rng)
    accent = Material(accent_color, rng.choice(["plain", "plain", "plain", "bricks", "stripes", "planks"]), 1.3)
    wall_centers = ((width / 2, 0), (width, length / 2), (width / 2, length), (0, length / 2))
    for wall_index, (x, y) in enumerate(wall_centers):
        wall_length = length if wall_index % 2 else width
        size = (wall_length + _WALL_THICKNESS, _WALL_THICKNESS, height + 0.2)
        material = accent if rng.random() < 0.15 else paint
        with builder.push_group("wall", (x, y, 0), yaw=wall_index * math.pi / 2):
            builder.add_part(BOX, (0, -_WALL_THICKNESS / 2, -0.1), size, material)
            builder.add_part(BOX, (0, 0, 0), (wall_length, 0.018, 0.1), baseboard)


def _add_partition(
    builder: MeshBuilder, plan: FloorPlan, width: float, y: float, height: float, paint: Material
) -> None:
    """Add a wall at `y` with an open doorway, and reserve the space in front of the doorway in `plan`."""
    door_width = builder.rng.uniform(0.85, 1.7)
    door_left = builder.rng.uniform(0.2, width - door_width - 0.2)
    door_center, door_right = door_left + door_width / 2, door_left + door_width
    with builder.push_group("wall", (0, y + _WALL_THICKNESS / 2, 0)):
        for left, right, z in ((0, door_left, 0.0), (door_left, door_right, 2.05), (door_right, width, 0.0)):
            builder.add_part(BOX, ((left + right) / 2, 0, z), (right - left, _WALL_THICKNESS, height - z), paint)
        for x in (door_left, door_right):
            builder.add_part(BOX, (x, 0, 0), (0.07, _WALL_THICKNESS + 0.03, 2.05), WHITE)
        builder.add_part(BOX, (door_center, 0, 2.04), (door_width + 0.08, _WALL_THICKNESS + 0.04, 0.07), WHITE)
    plan.reserve_box((door_center, y, 1), (door_width / 2 + 0.05, 0.5, 1.1))


def _add_rug(builder: MeshBuilder, room_width: float, room_length: float) -> None:
    rng = builder.rng
    color, texture = sample_muted_color(rng), rng.choice(["ornament", "ornament", "fabric", "stripes"])
    material = Material(color, texture, rng.uniform(0.8, 2))
    with builder.push_group("rug", (room_width / 2, room_length * 0.6, 0.005), yaw=rng.gauss(0, 0.04)):
        size = (room_width * rng.uniform(0.35, 0.65), room_length * rng.uniform(0.3, 0.5), 0)
        builder.add_part(FLOOR_QUAD, (0, 0, 0), size, material)


def _sample_camera_path(rng: Random, width: float, length: float) -> CameraPath:
    start_x = rng.uniform(0.65, width * 0.35)
    end_x = width - rng.uniform(0.65, width * 0.35)
    if rng.random() < 0.5:
        start_x, end_x = end_x, start_x
    y_curve = sample_sinusoid(rng, 0.6, 0.6 + 0.17 * length, cycles=0.5)
    z_curve = sample_sinusoid(rng, 1.1, 1.7, cycles=0.7)
    pitch_degrees = sample_sinusoid(rng, rng.uniform(-25, -15), rng.uniform(-10, 5))
    roll_degrees = sample_sinusoid(rng, -3, 3)
    # The camera turns away from the nearer side wall, which keeps most of the room in view.
    yaw_amplitude = math.copysign(rng.uniform(0.5, 0.85), end_x - start_x)
    mean_yaw = rng.uniform(-0.15, 0.15)

    def compute_pose(t: float) -> Camera:
        position = (start_x + (end_x - start_x) * t, y_curve(t), z_curve(t))
        yaw = mean_yaw + yaw_amplitude * (2 * t - 1)
        return Camera.at(position, yaw, math.radians(pitch_degrees(t)), math.radians(roll_degrees(t)))

    return compute_pose


def _sample_lighting(rng: Random, width: float, length: float, height: float) -> Lighting:
    return Lighting(
        position=(width * rng.uniform(0.25, 0.75), length * rng.uniform(0.15, 0.75), height - rng.uniform(0.45, 0.7)),
        direct_color=sample_color(rng, (0.07, 0.13), (0, 0.3), (0.8, 1.8)),
        ambient_color=sample_color(rng, (0.05, 0.12), (-0.1, 0.16), (0.3, 0.7)),
        radius=rng.uniform(0.08, 0.25),
        falloff_distance=rng.uniform(2.2, 4),
        occlusion_radius=0.9,
    )
