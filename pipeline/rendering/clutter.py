"""Small indoor objects. Each is added with its base at the builder's local origin, unless it takes a position."""

import math

from .builder import MeshBuilder
from .materials import (
    BLACK,
    STEEL,
    WHITE,
    Material,
    sample_cloth,
    sample_color,
    sample_foliage,
    sample_muted_color,
    sample_painting,
    sample_plastic,
    sample_wood,
)
from .primitives import BOTTLE, BOX, COARSE_SPHERE, POT, ROD, ROUNDED_BOX, SPARSE_FOLIAGE, TRUNCATED_CONE
from .vectors import Vec3

_SLOT_WIDTH = 0.25  # metres of surface per scattered object


def scatter_clutter(builder: MeshBuilder, center: Vec3, width: float, depth: float, allow_tall: bool = True) -> None:
    """Add a row of random objects to a horizontal surface.

    Args:
        builder: The destination.
        center: The center of the surface, in metres.
        width: Its extent along x, in metres.
        depth: Its extent along y, in metres.
        allow_tall: Whether to include lamps and plants, which are taller than 0.3 m.
    """
    rng = builder.rng
    center_x, center_y, z = center
    generators = [_add_bottle, _add_bottle, _add_bowl, _add_book_stack, _add_book_stack, _add_carton, _add_mug]
    if allow_tall:
        generators += [_add_table_lamp, _add_small_plant]
    slot_count = max(1, int(width / _SLOT_WIDTH))
    for slot in range(slot_count):
        if rng.random() < 0.65:
            x = center_x + width * ((slot + 0.5) / slot_count - 0.5)
            y = center_y + rng.uniform(-0.5, 0.5) * max(depth - _SLOT_WIDTH, 0)
            with builder.push_group("clutter", (x, y, z), yaw=rng.uniform(0, math.tau), scale=rng.uniform(0.8, 1.1)):
                rng.choice(generators)(builder)


def add_lamp(builder: MeshBuilder, height: float, diameter: float) -> None:
    """Add a lamp to `builder`, with the given `height` and shade `diameter` in metres."""
    rng = builder.rng
    shade = Material(sample_color(rng, (0.08, 0.14), (0.05, 0.3), (0.85, 1)), emission=rng.choice([0.1, 0.9]))
    stem = rng.choice([BLACK, STEEL, sample_wood(rng)])
    shade_height = diameter * 0.7
    with builder.push_group("lamp"):
        builder.add_part(TRUNCATED_CONE, (0, 0, 0), (diameter * 0.6, diameter * 0.6, 0.04), stem)
        builder.add_part(ROD, (0, 0, 0), (0.03, 0.03, height - 0.1), stem)
        builder.add_part(TRUNCATED_CONE, (0, 0, height - shade_height), (diameter, diameter, shade_height), shade)


def add_potted_plant(builder: MeshBuilder, height: float, diameter: float) -> None:
    """Add a potted plant to `builder`, with the given `height` and foliage `diameter` in metres."""
    rng = builder.rng
    with builder.push_group("vegetation"):
        pot = Material(sample_muted_color(rng), gloss=0.3)
        builder.add_part(POT, (0, 0, 0), (diameter * 0.5, diameter * 0.5, height * 0.28), pot)
        builder.add_part(ROD, (0, 0, 0), (0.02, 0.02, height * 0.6), sample_wood(rng))
        foliage = sample_foliage(rng, tile_size=1.0)
        builder.add_part(SPARSE_FOLIAGE, (0, 0, height * 0.25), (diameter, diameter, height * 0.75), foliage)


def add_monitor(builder: MeshBuilder, position: Vec3, width: float) -> None:
    """Add a flat screen that faces +y to `builder`, with the given `position` and `width` in metres."""
    rng = builder.rng
    display = rng.choice([sample_painting(rng, emission=0.3), Material((0.06, 0.07, 0.08), gloss=1)])
    with builder.push_group("screen", position):
        builder.add_part(BOX, (0, 0, 0), (width * 0.35, 0.18, 0.015), BLACK)  # base
        builder.add_part(BOX, (0, -0.02, 0), (0.06, 0.03, 0.2), BLACK)  # column
        builder.add_part(BOX, (0, 0, 0.1), (width, 0.04, width * 0.6), BLACK)  # bezel
        builder.add_part(BOX, (0, 0.005, 0.12), (width - 0.04, 0.04, width * 0.6 - 0.04), display)


def _add_table_lamp(builder: MeshBuilder) -> None:
    add_lamp(builder, height=0.48, diameter=0.28)


def _add_small_plant(builder: MeshBuilder) -> None:
    add_potted_plant(builder, height=0.45, diameter=0.3)


def _add_bottle(builder: MeshBuilder) -> None:
    rng = builder.rng
    diameter, height = rng.uniform(0.06, 0.13), rng.uniform(0.16, 0.27)
    builder.add_part(BOTTLE, (0, 0, 0), (diameter, diameter, height), sample_plastic(rng))


def _add_mug(builder: MeshBuilder) -> None:
    rng = builder.rng
    builder.add_part(POT, (0, 0, 0), (0.09, 0.09, 0.1), rng.choice([WHITE, sample_plastic(rng)]))


def _add_bowl(builder: MeshBuilder) -> None:
    rng = builder.rng
    builder.add_part(POT, (0, 0, 0), (0.24, 0.24, 0.07), rng.choice([WHITE, sample_wood(rng)]))
    builder.add_part(COARSE_SPHERE, (0.02, 0, 0.03), (0.09, 0.09, 0.09), sample_plastic(rng))


def _add_book_stack(builder: MeshBuilder) -> None:
    rng = builder.rng
    for index in range(rng.randint(1, 4)):
        cover = rng.choice([WHITE, sample_plastic(rng), sample_painting(rng)])
        builder.add_part(BOX, (0, 0, index * 0.028), (0.17, 0.24, 0.028), cover, yaw=rng.gauss(0, 0.25))


def _add_carton(builder: MeshBuilder) -> None:
    rng = builder.rng
    size = (rng.uniform(0.1, 0.22), rng.uniform(0.06, 0.18), rng.uniform(0.08, 0.25))
    primitive = rng.choice([BOX, BOX, ROUNDED_BOX])
    builder.add_part(primitive, (0, 0, 0), size, rng.choice([sample_painting(rng), sample_cloth(rng)]))
