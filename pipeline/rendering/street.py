"""Streets, viewed from a car. The road runs along y and is centered on x = 0."""

import math
from collections.abc import Iterator
from random import Random

from .builder import MeshBuilder
from .camera import Camera, CameraPath
from .materials import Material, sample_color, sample_foliage, sample_plastic, sample_wall_paint, sample_wood
from .primitives import BOX, DENSE_FOLIAGE, FLOOR_QUAD, ROOF
from .sampling import Range, sample_sinusoid
from .scene import Lighting, Sky
from .street_props import (
    add_bollard,
    add_bush,
    add_car,
    add_pedestrian,
    add_street_lamp,
    add_street_tree,
    add_traffic_sign,
)
from .textures import FACADE_BAY_COUNT

# All lengths are in metres.
_CAMERA_HEIGHT = 1.65  # as in KITTI
_PATH_LENGTH = 40.0
_STREET_START_Y = -12.0
_MAX_CAR_Y = 90.0  # A more distant car would cover only a few pixels.
_KERB_HEIGHT = 0.12
_BAY_SIZE = 3.0  # width and height of the facade area around one window
_ROAD_MARKING = Material((0.92, 0.92, 0.88), "stone", 2.0)


def build_street(builder: MeshBuilder) -> tuple[Lighting, CameraPath]:
    """Add a road with an intersection, cars and buildings to `builder`. Return the lighting and camera path."""
    rng = builder.rng
    lane_width = rng.uniform(2.9, 3.6)
    end_y = rng.uniform(100, 170)
    lane_count = rng.choice([1, 1, 1, 2])  # per direction
    parking_width = rng.choice([0, 2.1, 2.1])
    kerb_x = lane_count * lane_width + parking_width
    intersection_y = rng.uniform(20, 100)
    _add_road(builder, lane_width, lane_count, kerb_x, intersection_y, end_y)

    styles = rng.choice([["town"], ["town", "houses"], ["houses"], ["houses", "park"], ["town", "park"]])
    for side in (-1, 1):
        style, pavement_width = rng.choice(styles), rng.uniform(1.8, 4)
        for y_min, y_max in ((_STREET_START_Y, intersection_y - 4), (intersection_y + 4, end_y)):
            # A block on the left is a block on the right, rotated by 180 degrees.
            with builder.push_group(None, (side * kerb_x, (y_min + y_max) / 2, 0), yaw=math.pi * (side < 0)):
                _add_block(builder, style, pavement_width, y_max - y_min)
            if parking_width:
                for y in _sample_positions(rng, max(y_min, 0) + 3, min(y_max - 3, _MAX_CAR_Y), (5.5, 15)):
                    _place_car(builder, side * (kerb_x - 1.05), y, direction=side)
    for y in _sample_positions(rng, 8, _MAX_CAR_Y, (12, 50)):
        _place_car(builder, -lane_width * (rng.randrange(lane_count) + 0.5), y, direction=-1)
    for y in _sample_positions(rng, _PATH_LENGTH + 8, _MAX_CAR_Y, (10, 40)):
        _place_car(builder, lane_width / 2, y, direction=1)
    with builder.push_group(None, (0, end_y, 0), yaw=math.pi / 2):  # closes the far end of the street
        _add_lots(builder, rng.choice(styles), x=0, length=110)

    path = _sample_camera_path(rng, lane_width)
    return _sample_lighting(rng), path


def _sample_positions(rng: Random, start: float, stop: float, spacing: Range) -> Iterator[float]:
    """Yield increasing positions in [`start`, `stop`), separated by gaps that are uniform in `spacing`."""
    min_spacing, max_spacing = spacing
    position = start + rng.uniform(0, max_spacing - min_spacing)
    while position < stop:
        yield position
        position += rng.uniform(min_spacing, max_spacing)


def _place_car(builder: MeshBuilder, x: float, y: float, direction: int) -> None:
    """Add a car at (`x`, `y`) that faces +y if `direction` is 1, and -y if it is -1."""
    with builder.push_group(None, (x, y, 0), yaw=math.pi * (direction < 0) + builder.rng.gauss(0, 0.02)):
        add_car(builder)


def _add_road(
    builder: MeshBuilder, lane_width: float, lane_count: int, kerb_x: float, intersection_y: float, end_y: float
) -> None:
    rng = builder.rng
    asphalt_color = sample_color(rng, (0.08, 0.12), (-0.06, 0.06), (0.38, 0.62))
    asphalt = Material(asphalt_color, "stone", rng.uniform(3, 7), gloss=0.1)
    with builder.push_group("road"):
        builder.add_part(FLOOR_QUAD, (0, 100, 0), (600, 600, 0), asphalt)
        for index, y in enumerate(_sample_positions(rng, 0, 60, (6, 25))):
            patch = asphalt._replace(texture=rng.choice(["leaves", "fabric", "creased"]))
            position = (rng.uniform(-lane_width, lane_width), y, 0.001 + index * 1e-4)  # The offset avoids z-fighting.
            builder.add_part(FLOOR_QUAD, position, (rng.uniform(0.6, 2), rng.uniform(1, 6), 0), patch)
        if rng.random() < 0.85:  # dashed lane lines
            for line_index in range(1 - lane_count, lane_count):
                for y in range(0, int(end_y), 8):
                    builder.add_part(FLOOR_QUAD, (line_index * lane_width, y, 0.004), (0.14, 3.5, 0), _ROAD_MARKING)
        if rng.random() < 0.6:  # solid edge lines
            for side in (-1, 1):
                x = side * (lane_count * lane_width - 0.2)
                builder.add_part(FLOOR_QUAD, (x, end_y / 2, 0.004), (0.14, end_y, 0), _ROAD_MARKING)
        if rng.random() < 0.5:  # pedestrian crossing
            for x in range(1 - int(kerb_x), int(kerb_x)):
                builder.add_part(FLOOR_QUAD, (x, intersection_y - 7, 0.005), (0.5, 3, 0), _ROAD_MARKING)


def _add_block(builder: MeshBuilder, style: str, pavement_width: float, length: float) -> None:
    """Add a pavement, props and lots at x > 0. The kerb runs along the y axis, and the road is at x < 0."""
    rng = builder.rng
    paving_color = sample_color(rng, (0.03, 0.12), (0.02, 0.18), (0.55, 0.75))
    paving = Material(paving_color, rng.choice(["tiles", "bricks", "stone"]), 2.0)
    kerb = Material((0.74, 0.73, 0.7), "stone")
    with builder.push_group("pavement"):
        builder.add_part(BOX, (0.08, 0, 0), (0.18, length + 0.02, _KERB_HEIGHT + 0.01), kerb)
        builder.add_part(BOX, (pavement_width / 2, 0, 0), (pavement_width, length, _KERB_HEIGHT), paving)
    with builder.push_group("pavement" if style == "town" else "terrain"):
        ground = paving if style == "town" else sample_foliage(rng, tile_size=3.0)
        builder.add_part(BOX, (pavement_width + 100, 0, 0), (200, length, _KERB_HEIGHT), ground)

    generators = [add_street_lamp, add_traffic_sign, add_bollard, add_pedestrian]
    generators += [add_street_tree] * rng.choice([0, 1, 4])
    with builder.push_group(None, (0, 0, _KERB_HEIGHT)):
        for y in _sample_positions(rng, 1 - length / 2, length / 2, (4, 14)):
            with builder.push_group(None, (rng.uniform(0.5, 1.2), y, 0)):
                rng.choice(generators)(builder)
        _add_lots(builder, style, pavement_width, length)


def _add_lots(builder: MeshBuilder, style: str, x: float, length: float) -> None:
    """Add a row of buildings or gardens of `length` metres along y, extending from `x` towards +x."""
    rng = builder.rng
    y = -length / 2
    while (remaining_length := length / 2 - y) >= 2 * _BAY_SIZE:
        lot_length = _BAY_SIZE * min(rng.randint(3, 6), remaining_length // _BAY_SIZE)
        with builder.push_group(None, (x, y + lot_length / 2, 0)):
            if style == "town":
                add_building(builder, rng.choice([0, 0, 0.6, 2]), lot_length, floor_count=rng.randint(2, 6))
            else:
                _add_garden(builder, lot_length, has_house=style == "houses")
        gap = rng.choice([0, 0, 0, 3]) if style == "town" else 0.5
        y += lot_length + gap


def _add_garden(builder: MeshBuilder, length: float, has_house: bool) -> None:
    rng = builder.rng
    plant_position = (rng.uniform(1.5, 4), rng.uniform(-0.5, 0.5) * length, 0)
    with builder.push_group(None, plant_position, scale=rng.uniform(0.9, 1.4)):
        rng.choice([add_street_tree, add_street_tree, add_bush])(builder)
    if not has_house:
        with builder.push_group("vegetation"):
            size = (rng.uniform(9, 14), length * 1.4, rng.uniform(9, 17))
            builder.add_part(DENSE_FOLIAGE, (rng.uniform(10, 24), 0, -2), size, sample_foliage(rng, tile_size=7.0))
        return
    house_length = max(length - _BAY_SIZE, 2 * _BAY_SIZE)
    add_building(builder, setback=rng.uniform(3, 7), length=house_length, floor_count=rng.randint(1, 3))
    boundaries = [  # (class name, thickness, material)
        ("vegetation", 0.7, sample_foliage(rng, tile_size=2)),
        ("fence", 0.2, sample_wood(rng, "stripes", tile_size=2)),
        ("fence", 0.2, _sample_brick(rng)),
    ]
    class_name, thickness, material = rng.choice(boundaries)
    with builder.push_group(class_name):
        builder.add_part(BOX, (0.4, -1, 0), (thickness, length - 3, rng.uniform(0.6, 1.6)), material)


def _sample_brick(rng: Random) -> Material:
    return Material(sample_color(rng, (0.02, 0.09), (0.1, 0.55), (0.35, 0.68)), "bricks", 2.0)


def add_building(builder: MeshBuilder, setback: float, length: float, floor_count: int) -> None:
    """Add a building, 9 m deep, whose front faces -x.

    Args:
        builder: The destination.
        setback: The x coordinate of the front, in metres.
        length: The extent along y, in metres.
        floor_count: The number of floors, each 3 m high.
    """
    rng = builder.rng
    height, depth = floor_count * _BAY_SIZE, 3 * _BAY_SIZE
    facade_index = rng.choice([0, 0, 1, 2, 3 if floor_count > 3 else 0])
    wall = _sample_brick(rng) if facade_index == 1 else sample_wall_paint(rng)
    facade = Material(wall.color, f"facade{facade_index}", _BAY_SIZE * FACADE_BAY_COUNT)
    trim = Material(sample_color(rng, (0.03, 0.12), (0, 0.3), (0.35, 0.85)), "stone", 3.0)
    with builder.push_group("building", (setback + depth / 2, 0, 0)):
        builder.add_part(BOX, (0, 0, 0), (depth, length, height), facade)
        builder.add_part(BOX, (0, 0, 0), (depth + 0.1, length + 0.06, 0.6), trim)  # plinth
        builder.add_part(BOX, (0, 0, height - 0.1), (depth + 0.6, length + 0.3, 0.3), trim)  # cornice
        if floor_count < 4 or rng.random() < 0.4:
            roof_size = (depth + 0.9, length + 0.6, rng.uniform(2.2, 4))
            builder.add_part(ROOF, (0, 0, height + 0.2), roof_size, _sample_brick(rng))
        door_y = _BAY_SIZE * (rng.randrange(round(length / _BAY_SIZE)) + 0.5) - length / 2
        builder.add_part(BOX, (-depth / 2, door_y, 0), (0.16, 1.5, 2.45), sample_wood(rng))
        if rng.random() < 0.5:  # shop sign or awning
            builder.add_part(BOX, (-depth / 2, door_y, 2.6), (rng.choice([0.3, 1.8]), 2.9, 0.45), sample_plastic(rng))
        if rng.random() < 0.4:  # balconies
            for floor in range(1, floor_count):
                builder.add_part(BOX, (-depth / 2 - 0.45, door_y, floor * _BAY_SIZE + 0.1), (0.9, 2.6, 0.95), trim)


def _sample_camera_path(rng: Random, lane_width: float) -> CameraPath:
    x_curve = sample_sinusoid(rng, lane_width / 2 - 0.4, lane_width / 2 + 0.3)
    yaw_curve = sample_sinusoid(rng, -0.2, 0.2)
    pitch_curve = sample_sinusoid(rng, -0.025, 0.012, cycles=2)
    roll_curve = sample_sinusoid(rng, -0.015, 0.015, cycles=2)

    def compute_pose(t: float) -> Camera:
        return Camera.at((x_curve(t), _PATH_LENGTH * t, _CAMERA_HEIGHT), yaw_curve(t), pitch_curve(t), roll_curve(t))

    return compute_pose


def _sample_lighting(rng: Random) -> Lighting:
    azimuth, elevation = rng.uniform(0, math.tau), rng.uniform(0.45, 1.1)
    sun_distance = 1e4
    horizontal_distance = sun_distance * math.cos(elevation)
    sun_x, sun_y = horizontal_distance * math.cos(azimuth), horizontal_distance * math.sin(azimuth)
    is_overcast = rng.random() < 0.25
    if is_overcast:
        direct = sample_color(rng, (0.09, 0.13), (0.05, 0.22), (0.15, 0.35))
        ambient = sample_color(rng, (0.58, 0.62), (0, 0.1), (0.7, 0.95))
        zenith = sample_color(rng, (0.57, 0.61), (0.05, 0.15), (0.8, 0.98))
    else:
        direct = sample_color(rng, (0.09, 0.13), (0.05, 0.22), (1.3, 2.2))
        ambient = sample_color(rng, (0.58, 0.62), (0.12, 0.3), (0.38, 0.62))
        zenith = sample_color(rng, (0.57, 0.61), (0.35, 0.62), (0.8, 0.98))
    horizon = sample_color(rng, (0.55, 0.6), (0.03, 0.14), (0.88, 0.98))
    cloud_cover = rng.uniform(0.6, 0.9) if is_overcast else rng.uniform(0, 0.5)
    return Lighting(
        position=(sun_x, sun_y, sun_distance * math.sin(elevation)),
        radius=sun_distance * (0.15 if is_overcast else 0.012),
        falloff_distance=math.inf,
        direct_color=direct,
        ambient_color=ambient,
        occlusion_radius=3.0,
        sky=Sky(zenith, horizon, cloud_cover, visibility=rng.uniform(350, 1200)),
    )
