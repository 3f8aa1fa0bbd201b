"""Low-detail street objects at real-world sizes. Each stands on the local origin and is aligned with the y axis."""

import math

from .builder import MeshBuilder
from .materials import BLACK, WHITE, Material, sample_color, sample_foliage, sample_muted_color
from .primitives import BOX, COARSE_SPHERE, DENSE_FOLIAGE, ROD, ROUNDED_BOX, TAPERED_BOX, WALL_QUAD, WHEEL

_GLASS = Material((0.1, 0.13, 0.16), gloss=1)
_METAL = Material((0.5, 0.52, 0.53), gloss=0.3)
_TAIL_LIGHT = Material((0.7, 0.06, 0.05), emission=0.2)
_BARK = Material((0.36, 0.3, 0.24), "stone")
# Length, body height and roof height in metres, and the cabin's fraction of the length.
_CAR_DIMENSIONS = [
    (4.6, 0.95, 1.42, 0.6),  # sedan
    (4, 0.98, 1.48, 0.7),  # hatchback
    (4.6, 1.12, 1.7, 0.7),  # SUV
    (5, 1.35, 2, 0.8),  # van
]


def add_car(builder: MeshBuilder) -> None:
    """Add a car that faces +y to `builder`."""
    rng = builder.rng
    is_saturated = rng.random() < 0.35
    hue = rng.choice([(-0.02, 0.02), (0.56, 0.64), (0.56, 0.64), (0.1, 0.45)])
    if is_saturated:
        color = sample_color(rng, hue, (0.5, 0.85), (0.3, 0.7))
    else:
        color = sample_color(rng, (0.6, 0.6), (0, 0.08), (0.1, 1))
    paint = Material(color, gloss=1)
    length, body_height, roof_height, cabin_fraction = rng.choice(_CAR_DIMENSIONS)
    width = rng.uniform(1.7, 1.9)
    cabin_length, cabin_height = length * cabin_fraction, roof_height - body_height
    cabin_y = -length * (cabin_fraction - 0.5) * 0.35
    cabin_base = (0, cabin_y, body_height - 0.1)
    with builder.push_group("car"):
        builder.add_part(ROUNDED_BOX, (0, 0, 0.2), (width, length, body_height - 0.2), paint)
        builder.add_part(TAPERED_BOX, cabin_base, (width * 0.9, cabin_length, cabin_height + 0.07), _GLASS)
        builder.add_part(BOX, (0, cabin_y, roof_height - 0.05), (width * 0.74, cabin_length * 0.62, 0.05), paint)
        builder.add_part(TAPERED_BOX, cabin_base, (width * 0.92, 0.16, cabin_height + 0.08), paint)  # center pillar
        for end, light in ((-1, _TAIL_LIGHT), (1, WHITE)):
            axle_y, light_y = end * length * 0.3, end * (length / 2 - 0.14)
            builder.add_part(BOX, (0, end * (length / 2 - 0.12), 0.25), (width * 0.8, 0.2, 0.16), BLACK)  # bumper
            builder.add_part(WALL_QUAD, (0, end * (length / 2 + 0.01), 0.48), (0.5, 0, 0.11), WHITE)  # number plate
            for side in (-1, 1):
                builder.add_part(BOX, (side * width * 0.32, light_y, body_height - 0.3), (0.32, 0.26, 0.13), light)
                builder.add_part(WHEEL, (side * (width / 2 - 0.1), axle_y, 0), (0.23, 0.66, 0.66), BLACK)
            builder.add_part(WHEEL, (0, axle_y, 0.14), (width + 0.05, 0.38, 0.38), _METAL)  # both hubcaps


def add_street_tree(builder: MeshBuilder) -> None:
    """Add a tree with three dense foliage clusters to `builder`."""
    rng = builder.rng
    trunk_height, crown_diameter = rng.uniform(2.4, 3.6), rng.uniform(2.6, 4.6)
    foliage = sample_foliage(rng)
    trunk_diameter = rng.uniform(0.22, 0.45)
    trunk_size = (trunk_diameter, trunk_diameter, trunk_height + crown_diameter / 2)
    with builder.push_group("vegetation"):
        builder.add_part(ROD, (0, 0, 0), trunk_size, _BARK, tilt=rng.gauss(0, 0.03))
        for index in range(3):
            x, y = rng.uniform(-0.25, 0.25) * crown_diameter, rng.uniform(-0.25, 0.25) * crown_diameter
            z = trunk_height + index * crown_diameter * 0.22
            size = (crown_diameter, crown_diameter, crown_diameter * rng.uniform(0.8, 1.2))
            builder.add_part(DENSE_FOLIAGE, (x, y, z), size, foliage, yaw=rng.uniform(0, math.tau))


def add_bush(builder: MeshBuilder) -> None:
    """Add a bush to `builder`."""
    rng = builder.rng
    width, height = rng.uniform(1.2, 2.4), rng.uniform(1.2, 2.6)
    foliage = sample_foliage(rng, tile_size=2.5)
    with builder.push_group("vegetation"):
        builder.add_part(DENSE_FOLIAGE, (0, 0, -0.25 * height), (width, width * 1.5, height), foliage)


def add_street_lamp(builder: MeshBuilder) -> None:
    """Add a street lamp whose arm extends towards -x to `builder`."""
    with builder.push_group("pole"):
        builder.add_part(ROD, (0, 0, 0), (0.16, 0.16, 7), _METAL)
        builder.add_part(ROD, (0, 0, 6.9), (0.09, 0.09, 1.6), _METAL, yaw=math.pi / 2, tilt=1.35)
        builder.add_part(BOX, (-1.7, 0, 7.2), (0.7, 0.28, 0.13), _METAL)


def add_traffic_sign(builder: MeshBuilder) -> None:
    """Add a round or square sign on a pole to `builder`."""
    rng = builder.rng
    border = Material(rng.choice([(0.75, 0.1, 0.1), (0.1, 0.28, 0.68), (0.92, 0.75, 0.12)]), gloss=0.3)
    primitive, z = rng.choice([WHEEL, BOX]), rng.uniform(2.0, 2.5)
    with builder.push_group("pole"):
        builder.add_part(ROD, (0, 0, 0), (0.08, 0.08, z + 0.5), _METAL)
    with builder.push_group("sign", (0, -0.06, z), yaw=math.pi / 2):
        builder.add_part(primitive, (0, 0, 0), (0.02, 0.68, 0.68), border)
        builder.add_part(primitive, (0, 0, 0.13), (0.03, 0.42, 0.42), WHITE)


def add_bollard(builder: MeshBuilder) -> None:
    """Add a bollard or, with probability 1/3, a waste bin to `builder`."""
    diameter = builder.rng.choice([0.12, 0.12, 0.5])
    with builder.push_group("pole"):
        builder.add_part(ROD, (0, 0, 0), (diameter, diameter, 0.95), Material(sample_muted_color(builder.rng)))


def add_pedestrian(builder: MeshBuilder) -> None:
    """Add a walking person with rigid limbs to `builder`."""
    rng = builder.rng
    coat = Material(sample_muted_color(rng))
    trousers = Material(sample_color(rng, (0.6, 0.6), (0, 0.5), (0.12, 0.4)))
    stride_angle = rng.uniform(0, 0.3)
    with builder.push_group("person", yaw=rng.gauss(0, 0.6), scale=rng.uniform(0.92, 1.07)):
        for side in (-1, 1):
            leg_tilt, arm_tilt = math.pi + side * stride_angle, math.pi - side * stride_angle
            builder.add_part(ROD, (side * 0.1, 0, 0.9), (0.17, 0.18, 0.93), trousers, tilt=leg_tilt)
            builder.add_part(ROD, (side * 0.25, 0, 1.42), (0.1, 0.11, 0.62), coat, tilt=arm_tilt)
        builder.add_part(ROUNDED_BOX, (0, 0, 0.82), (0.44, 0.27, 0.68), coat)
        skin = Material(sample_color(rng, (0.05, 0.08), (0.3, 0.5), (0.35, 0.9)))
        builder.add_part(COARSE_SPHERE, (0, 0, 1.49), (0.18, 0.2, 0.25), skin)
