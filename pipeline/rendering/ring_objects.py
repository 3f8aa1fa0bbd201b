"""The ring's 24 fruits, vegetables and toys, as lists of parts. Each is at most about 1 unit wide and 1.2 high."""

import math
from typing import NamedTuple

import numpy as np

from .materials import BLACK, STEEL, WHITE, Material
from .primitives import (
    BOTTLE,
    BOX,
    COARSE_SPHERE,
    CONE,
    CYLINDER,
    DENSE_FOLIAGE,
    ROD,
    ROUNDED_BOX,
    SPARSE_FOLIAGE,
    SPHERE,
    WHEEL,
    Primitive,
    project_to_xy,
    revolve_profile,
    triangulate_grid,
    triangulate_sphere,
)
from .vectors import Vec3


class Part(NamedTuple):
    """The arguments of `MeshBuilder.add_part`."""

    primitive: Primitive
    position: Vec3
    size: Vec3
    material: Material
    yaw: float = 0
    tilt: float = 0


_TORUS_PROFILE = [(0.34 + 0.16 * np.sin(angle), 0.5 - 0.5 * np.cos(angle)) for angle in np.linspace(0, math.tau, 7)]
_PEAR_PROFILE = [(0, 0), (0.3, 0.04), (0.48, 0.2), (0.48, 0.4), (0.28, 0.66), (0.2, 0.9), (0.1, 0.98), (0, 1)]
_TORUS = Primitive(revolve_profile(_TORUS_PROFILE, 14), crease_angle=70)
_PEAR = Primitive(revolve_profile(_PEAR_PROFILE), crease_angle=70)
_MELON = Primitive(triangulate_sphere(9, 16), uv_mapping=project_to_xy)
_GRAPE = Primitive(triangulate_sphere(5, 10), crease_angle=70)


def _make_banana() -> Primitive:
    """Return a section of a torus whose tube tapers to zero at both ends."""
    arc_angle, tube_angle = np.meshgrid(np.linspace(-1.3, 1.3, 11), np.linspace(0, math.tau, 8))
    tube_radius = 0.13 * np.sqrt(np.maximum(1 - (arc_angle / 1.3) ** 4, 0))
    arc_radius = 0.48 + tube_radius * np.cos(tube_angle)
    x = tube_radius * np.sin(tube_angle)
    y = arc_radius * np.sin(arc_angle)
    z = 0.61 - arc_radius * np.cos(arc_angle)
    return Primitive(triangulate_grid(np.stack([x, y, z], axis=-1)), crease_angle=70)


def _make_material(red: float, green: float, blue: float, texture: str = "creased", tile_size: float = 1.0) -> Material:
    return Material((red, green, blue), texture, tile_size, gloss=0.5)


_RED = _make_material(0.85, 0.13, 0.12)
_YELLOW = _make_material(1, 0.86, 0.18)
_BLUE = _make_material(0.16, 0.36, 0.85)
_GREEN = _make_material(0.25, 0.6, 0.18)
_ORANGE = _make_material(1, 0.55, 0.1, "fabric")
_BROWN = _make_material(0.6, 0.4, 0.22, "fabric")
_LEAF = _make_material(0.3, 0.6, 0.22, "leaves")
_CREAM = _make_material(0.95, 0.88, 0.74)


def _make_sphere(position: Vec3, diameter: float, material: Material, primitive: Primitive = SPHERE) -> Part:
    return Part(primitive, position, (diameter, diameter, diameter), material)


def _make_stalk(z: float, diameter: float = 0.05, material: Material = _BROWN) -> Part:
    return Part(ROD, (0, 0, z), (diameter, diameter, 0.2), material, tilt=0.25)


def _make_circle_points(count: int, radius: float, z: float) -> list[Vec3]:
    angles = [math.tau * index / count for index in range(count)]
    return [(radius * math.cos(angle), radius * math.sin(angle), z) for angle in angles]


def _make_mirrored_parts(primitive: Primitive, position: Vec3, size: Vec3, material: Material) -> list[Part]:
    """Return one part at `position` and one at its reflection in the plane x = 0."""
    x, y, z = position
    return [Part(primitive, (side * x, y, z), size, material) for side in (-1, 1)]


def _make_eyes(y: float, z: float) -> list[Part]:
    return _make_mirrored_parts(COARSE_SPHERE, (0.08, y, z), (0.06, 0.06, 0.06), BLACK)


OBJECT_PARTS: dict[str, list[Part]] = {
    "apple": [Part(SPHERE, (0, 0, 0), (0.8, 0.8, 0.72), _RED), _make_stalk(0.68)],
    "pear": [Part(_PEAR, (0, 0, 0), (0.7, 0.7, 0.95), _make_material(0.72, 0.8, 0.28, "stone")), _make_stalk(0.92)],
    "banana": [Part(_make_banana(), (0, 0, 0), (1, 1, 1), _YELLOW)],
    "orange": [_make_sphere((0, 0, 0), 0.75, _ORANGE), _make_sphere((0, 0, 0.71), 0.07, _GREEN, COARSE_SPHERE)],
    "lemon": [
        Part(SPHERE, (0, 0, 0), (0.56, 0.8, 0.56), _YELLOW._replace(texture="fabric")),
        Part(COARSE_SPHERE, (0, 0, 0.17), (0.22, 0.96, 0.22), _YELLOW),
    ],
    "grapes": [
        _make_sphere(position, 0.26, _make_material(0.48, 0.2, 0.55), _GRAPE)
        for count, radius, z in ((8, 0.3, 0), (6, 0.22, 0.19), (3, 0.13, 0.39), (1, 0, 0.58))
        for position in _make_circle_points(count, radius, z)
    ],
    "pineapple": [
        Part(SPHERE, (0, 0, 0), (0.58, 0.58, 0.85), _make_material(0.9, 0.66, 0.22, "plaid", 0.7)),
        *(Part(CONE, (0, 0, 0.76), (0.15, 0.07, 0.48), _GREEN, yaw, tilt=0.45) for yaw in range(6)),
    ],
    "watermelon": [Part(_MELON, (0, 0, 0), (0.78, 1, 0.76), _make_material(0.3, 0.62, 0.27, "stripes"))],
    "carrot": [
        Part(CONE, (0, -0.25, 0.16), (0.32, 0.32, 0.8), _ORANGE._replace(texture="wood"), tilt=1.72),
        _make_sphere((0, -0.36, 0.03), 0.38, _LEAF, SPARSE_FOLIAGE),
    ],
    "pumpkin": [
        *(
            Part(COARSE_SPHERE, position, (0.52, 0.52, 0.68), _make_material(0.92, 0.42, 0.08))
            for position in _make_circle_points(8, 0.23, 0)
        ),
        _make_stalk(0.58, 0.1, _GREEN),
    ],
    "mushroom": [
        Part(CYLINDER, (0, 0, 0), (0.3, 0.3, 0.6), _CREAM),
        Part(SPHERE, (0, 0, 0.48), (0.9, 0.9, 0.38), _make_material(0.72, 0.45, 0.3, "stone")),
    ],
    "aubergine": [
        Part(_PEAR, (0, -0.48, 0.25), (0.5, 0.5, 0.92), _make_material(0.27, 0.1, 0.33), tilt=1.5),
        _make_sphere((0, 0.4, 0.2), 0.22, _GREEN, COARSE_SPHERE),
    ],
    "broccoli": [
        Part(CYLINDER, (0, 0, 0), (0.26, 0.26, 0.55), _make_material(0.62, 0.78, 0.42)),
        Part(DENSE_FOLIAGE, (0, 0, 0.34), (0.95, 0.95, 0.66), _LEAF),
    ],
    "pepper": [
        *(Part(COARSE_SPHERE, position, (0.42, 0.42, 0.8), _GREEN) for position in _make_circle_points(4, 0.15, 0)),
        _make_stalk(0.7, 0.08, _LEAF),
    ],
    "corn": [
        Part(SPHERE, (0, 0, 0), (0.36, 0.36, 1.15), _make_material(1, 0.85, 0.3, "bricks", 0.6)),
        *(Part(COARSE_SPHERE, (0, 0, 0), (0.28, 0.14, 0.75), _LEAF, yaw=index * 2.1, tilt=0.35) for index in range(3)),
    ],
    "doughnut": [
        Part(_TORUS, (0, 0, 0), (0.95, 0.95, 0.32), _BROWN),
        Part(_TORUS, (0, 0, 0.13), (0.92, 0.92, 0.24), _make_material(1, 0.6, 0.75, "fabric")),
    ],
    "duck": [
        Part(SPHERE, (0, -0.05, 0), (0.62, 0.85, 0.5), _YELLOW),
        _make_sphere((0, 0.18, 0.42), 0.4, _YELLOW),
        Part(COARSE_SPHERE, (0, 0.4, 0.55), (0.2, 0.24, 0.08), _ORANGE),
        *_make_eyes(0.34, 0.66),
    ],
    "teddy": [
        Part(SPHERE, (0, 0, 0), (0.55, 0.48, 0.66), _BROWN),
        _make_sphere((0, 0, 0.58), 0.44, _BROWN),
        *_make_mirrored_parts(COARSE_SPHERE, (0.17, 0, 0.92), (0.16, 0.1, 0.16), _BROWN),
        *_make_mirrored_parts(COARSE_SPHERE, (0.2, 0.26, 0), (0.22, 0.42, 0.22), _BROWN),
        *_make_mirrored_parts(COARSE_SPHERE, (0.3, 0.1, 0.36), (0.18, 0.34, 0.18), _BROWN),
        *_make_eyes(0.19, 0.82),
    ],
    "snowman": [
        _make_sphere((0, 0, 0), 0.65, WHITE),
        _make_sphere((0, 0, 0.55), 0.44, WHITE),
        Part(CYLINDER, (0, 0, 0.94), (0.28, 0.28, 0.24), BLACK),
        Part(CONE, (0, 0.2, 0.76), (0.07, 0.07, 0.2), _ORANGE, tilt=1.57),
        *_make_eyes(0.19, 0.81),
    ],
    "rocket": [
        Part(CYLINDER, (0, 0, 0.12), (0.36, 0.36, 0.73), STEEL),
        Part(CONE, (0, 0, 0.85), (0.37, 0.37, 0.38), _RED),
        *(Part(CONE, position, (0.2, 0.2, 0.48), _RED) for position in _make_circle_points(3, 0.25, 0)),
    ],
    "robot": [
        *_make_mirrored_parts(BOX, (0.14, 0, 0), (0.17, 0.22, 0.36), STEEL),
        Part(ROUNDED_BOX, (0, 0, 0.33), (0.55, 0.36, 0.48), _BLUE),
        *_make_mirrored_parts(BOX, (0.34, 0, 0.35), (0.12, 0.14, 0.42), STEEL),
        Part(BOX, (0, 0, 0.8), (0.32, 0.28, 0.27), STEEL),
        *_make_eyes(0.14, 0.93),
    ],
    "train": [
        Part(BOX, (0, 0, 0.12), (0.42, 0.92, 0.14), _RED),
        Part(WHEEL, (0, 0.15, 0.25), (0.56, 0.34, 0.34), _GREEN, yaw=math.pi / 2),
        Part(BOX, (0, -0.28, 0.26), (0.4, 0.32, 0.48), _BLUE),
        Part(ROD, (0, 0.3, 0.55), (0.13, 0.13, 0.22), BLACK),
        *(Part(WHEEL, (0, y, 0), (0.52, 0.27, 0.27), BLACK) for y in (-0.28, 0.28)),
    ],
    "skittle": [Part(BOTTLE, (0, 0, 0), (0.42, 0.42, 0.95), _CREAM), _make_sphere((0, 0, 0.86), 0.27, _RED)],
    "stacker": [
        Part(ROD, (0, 0, 0), (0.16, 0.16, 0.98), _CREAM),
        *(
            Part(_TORUS, (0, 0, 0.2 * level), (0.85 - 0.15 * level, 0.85 - 0.15 * level, 0.22), material)
            for level, material in enumerate((_BLUE, _GREEN, _YELLOW, _RED))
        ),
    ],
}
