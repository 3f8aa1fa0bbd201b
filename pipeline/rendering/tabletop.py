"""A table with objects for close-ups. Each object is about 1 unit wide, and is scaled by the enclosing group."""

import math
from random import Random

import numpy as np

from .builder import MeshBuilder, ObjectGenerator
from .clutter import scatter_clutter
from .figures import add_random_figure
from .materials import (
    Material,
    sample_cloth,
    sample_color,
    sample_muted_color,
    sample_plastic,
    sample_print,
    sample_rough_texture,
    sample_veneer,
    sample_wall_paint,
    sample_wood,
)
from .plants import add_flowers, add_rosette, add_tree
from .primitives import BOTTLE, BOX, CONE, CYLINDER, POT, ROD, ROUNDED_BOX, SPHERE, make_grid_surface
from .ring_objects import OBJECT_PARTS
from .sampling import sample_log_uniform
from .structures import add_fence, add_lattice_tower
from .terrain import sample_rock_primitive
from .vectors import Vec3


def add_tabletop(builder: MeshBuilder, height: float, half_size: float, object_size: float) -> None:
    """Add a table with 6 to 28 objects, and optionally a tablecloth and a backdrop on its +y side.

    Args:
        builder: The destination.
        height: The height of the table's surface, in metres.
        half_size: The nominal half-width in metres. The top measures 2.8 by 2.4 times this.
        object_size: The nominal size of the objects, in metres.
    """
    rng = builder.rng
    with builder.push_group("table"):
        material = rng.choice([sample_veneer(rng), sample_wood(rng, "planks"), sample_print(rng, tile_size=0.7)])
        top = rng.choice([BOX, BOX, CYLINDER])
        builder.add_part(top, (0, 0, height - 0.03), (2.8 * half_size, 2.4 * half_size, 0.03), material)
        builder.add_part(CYLINDER, (0, 0, 0), (0.12, 0.12, height - 0.02), material)
    with builder.push_group("curtain", (0, 0, height)):
        if rng.random() < 0.3:
            _add_cloth(builder, (0, 0, 0), size=2.2 * half_size)
        backdrop_selector = rng.random()
        if backdrop_selector < 0.3:
            _add_cloth(builder, (0, 1.2 * half_size, 0.3), size=2, tilt=math.pi / 2)
        elif backdrop_selector < 0.55:
            backdrop = rng.choice([sample_print(rng, tile_size=1), sample_wall_paint(rng)])
            builder.add_part(BOX, (0, 1.2 * half_size, -height), (2.4, 0.02, height + 1.1), backdrop)

    all_generators: list[ObjectGenerator] = [_add_vessel, _add_primitive, _add_toy] * 2
    all_generators += [_add_stack, _add_stone, _add_plant, _add_stationery, _add_miniature_structure, add_random_figure]
    generators = rng.sample(all_generators, rng.choice([1, 3, 12, 12]))
    scatter_radius = min(2.5 * object_size, half_size)
    for _ in range(rng.randint(6, 28)):
        x = rng.triangular(-1, 1) * scatter_radius * 1.3
        y = rng.triangular(-1, 1) * scatter_radius
        yaw, scale = rng.uniform(0, math.tau), object_size * sample_log_uniform(rng, 0.45, 1.3)
        with builder.push_group("clutter", (x, y, height), yaw, scale):
            rng.choice(generators)(builder)


def _sample_object_material(rng: Random) -> Material:
    saturated = Material(sample_color(rng, (0, 1), (0.4, 0.95), (0.5, 1)), gloss=rng.random())
    materials = [saturated, sample_plastic(rng), sample_veneer(rng), sample_cloth(rng)]
    materials += [sample_print(rng, tile_size=0.25) for _ in range(2)]
    return rng.choice(materials)


def _add_cloth(builder: MeshBuilder, position: Vec3, size: float, tilt: float = 0) -> None:
    """Add a square cloth of `size` metres, whose folds are a sum of five phase-modulated plane waves."""
    rng = builder.rng
    coordinates = np.linspace(-0.5, 0.5, 56)
    x, y = np.meshgrid(coordinates, coordinates)
    folds = np.zeros_like(x)
    for index in range(5):
        phase = rng.gauss(0, 22) * x + rng.gauss(0, 12) * y
        modulation = 2 * np.sin(rng.gauss(0, 7) * y + rng.gauss(0, 5) * x + index)
        folds += np.sin(phase + modulation)
    z = np.square(0.5 + folds / 8) * rng.uniform(0.04, 0.13)
    surface = make_grid_surface(np.dstack([x, y, z]), planar_uvs=True)
    material = rng.choice([sample_cloth(rng), sample_print(rng, tile_size=0.5)])
    builder.add_part(surface, position, (size, size, size), material, tilt=tilt)


def _add_vessel(builder: MeshBuilder) -> None:
    """Add a vase, bowl or jar: a surface of revolution with a random profile, open at the top."""
    rng = builder.rng
    z = np.linspace(0, 1, 14)[:, None]
    radius = np.full_like(z, 0.33)
    for harmonic in (1, 2):
        amplitude, phase = rng.uniform(0, 0.2) / harmonic, rng.uniform(0, math.tau)
        radius += amplitude * np.sin(3.5 * harmonic * z + phase)
    radius[0] = 0  # Closes the bottom.
    angle = np.linspace(0, math.tau, 21)
    surface = make_grid_surface(np.dstack(np.broadcast_arrays(radius * np.cos(angle), radius * np.sin(angle), z)))
    diameter, height = rng.uniform(0.5, 1.3), rng.uniform(0.4, 1.7)
    builder.add_part(surface, (0, 0, 0), (diameter, diameter, height), _sample_object_material(rng))


def _add_primitive(builder: MeshBuilder) -> None:
    rng = builder.rng
    primitive = rng.choice([BOX, BOX, BOX, CYLINDER, CONE, SPHERE, ROUNDED_BOX, BOTTLE, POT])
    width = rng.uniform(0.4, 1)
    depth = rng.uniform(0.1, 0.7) if primitive is BOX else width
    height = width if primitive is SPHERE else rng.uniform(0.5, 1.5)
    material = _sample_object_material(rng)
    tilt = rng.choice([0, 0, 0, rng.uniform(0, 1.5)])
    builder.add_part(primitive, (0, 0, 0), (width, depth, height), material, tilt=tilt)


def _add_stack(builder: MeshBuilder) -> None:
    rng = builder.rng
    primitive = rng.choice([BOX, BOX, ROUNDED_BOX, POT])
    z = 0.0
    for _ in range(rng.randint(2, 6)):
        size = (rng.uniform(0.6, 1.2), rng.uniform(0.6, 1), rng.uniform(0.08, 0.35))
        position = (rng.gauss(0, 0.06), 0, z)
        builder.add_part(primitive, position, size, _sample_object_material(rng), yaw=rng.gauss(0, 0.3))
        z += size[2]


def _add_toy(builder: MeshBuilder) -> None:
    for part in builder.rng.choice(list(OBJECT_PARTS.values())):
        builder.add_part(*part)


def _add_stone(builder: MeshBuilder) -> None:
    rng = builder.rng
    material = Material(sample_muted_color(rng), rng.choice(["stone", "clouds", sample_rough_texture(rng)]), 0.3)
    size = (rng.uniform(0.7, 1.6), 1, rng.uniform(0.5, 1.3))
    builder.add_part(sample_rock_primitive(rng), (0, 0, 0), size, material, tilt=rng.gauss(0, 0.4))


def _add_plant(builder: MeshBuilder) -> None:
    builder.add_part(POT, (0, 0, 0), (0.6, 0.6, 0.5), _sample_object_material(builder.rng))
    with builder.push_group(None, (0, 0, 0.4), scale=1.4):
        builder.rng.choice([add_rosette, add_rosette, add_flowers, add_tree])(builder)


def _add_stationery(builder: MeshBuilder) -> None:
    """Add up to one clutter object, such as a mug, and 1 to 6 tilted pencils."""
    rng = builder.rng
    with builder.push_group(None, scale=4):
        scatter_clutter(builder, (0, 0, 0), 0.25, 0.25, allow_tall=False)
    for _ in range(rng.randint(1, 6)):
        material = sample_plastic(rng)
        yaw, tilt = rng.uniform(0, math.tau), rng.uniform(0, 1.5)
        builder.add_part(ROD, (0, 0, 0), (0.04, 0.04, 1.3), material, yaw, tilt)


def _add_miniature_structure(builder: MeshBuilder) -> None:
    with builder.push_group(None, scale=0.25):
        builder.rng.choice([add_fence, add_lattice_tower])(builder)
