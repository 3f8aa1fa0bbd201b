"""Plants with individual leaves and branches. Each is about 1 unit high, and is scaled by the enclosing group."""

import math
from random import Random

import numpy as np

from .builder import MeshBuilder
from .materials import Material, sample_color, sample_plastic, sample_rough_texture, sample_wood
from .primitives import COARSE_SPHERE, CONE, ROD, Primitive, make_leaf_cluster, revolve_profile, triangulate_grid


def _make_blade() -> Primitive:
    """Return a leaf blade that arches towards +y."""
    grid = [
        [[x * math.sin(0.5 + 2.6 * t), t * t, t * (2.4 - 1.4 * t)] for x in (-0.5, 0.5)] for t in np.linspace(0, 1, 6)
    ]
    return Primitive(triangulate_grid(np.array(grid)), crease_angle=80)


_SMALL_LEAVES = make_leaf_cluster(2, leaf_count=150, leaf_size=0.075, core_size=0)
_LARGE_LEAVES = make_leaf_cluster(3, leaf_count=70, leaf_size=0.13, core_size=0)
_BRANCH = Primitive(revolve_profile([(0.5, 0), (0.33, 1.02)], 6), crease_angle=80)
_BLADE = _make_blade()


def sample_leaf_material(rng: Random) -> Material:
    """Sample a leaf material from `rng`: green or, with probability 1/6, an autumn or blossom color."""
    hue = rng.choice([(0.17, 0.36)] * 5 + [(-0.05, 0.15)])
    return Material(sample_color(rng, hue, (0.35, 0.8), (0.3, 0.72)), "leaves", 2.0, gloss=0.15, emission=0.08)


def add_tree(builder: MeshBuilder, branch_levels: int = 3) -> None:
    """Add a tree with `branch_levels` recursive forks to `builder`. One in five is leafless, with one more level."""
    rng = builder.rng
    bark = Material(sample_color(rng, (0.05, 0.12), (0.05, 0.45), (0.2, 0.7)), sample_rough_texture(rng), 1.0)
    leaf_cluster = rng.choice([_SMALL_LEAVES, _LARGE_LEAVES])
    leaf_material = sample_leaf_material(rng)
    is_leafless = rng.random() < 0.2
    direction_std = rng.uniform(0.35, 0.7)

    def add_branch(start: np.ndarray, direction: np.ndarray, length: float, width: float, levels_left: int) -> None:
        end = start + direction * length / math.hypot(*direction)
        builder.add_segment(_BRANCH, start, end, width, bark)
        if levels_left:
            for _ in range(rng.choice([2, 3, 3])):
                deviation = [rng.gauss(0, direction_std), rng.gauss(0, direction_std), 0.1]
                child_direction = (end - start) / length + deviation
                add_branch(end, child_direction, length * rng.uniform(0.55, 0.8), width * 0.6, levels_left - 1)
        elif not is_leafless:
            diameter = rng.uniform(0.6, 1) / (1 + 0.6 * branch_levels)
            position, size = tuple(end - (0, 0, diameter / 2)), (diameter, diameter, diameter * 0.8)
            builder.add_part(leaf_cluster, position, size, leaf_material, yaw=rng.uniform(0, math.tau))

    trunk_direction = np.array([rng.gauss(0, 0.08), rng.gauss(0, 0.08), 1])
    trunk_length, trunk_width = rng.uniform(0.3, 0.48), rng.uniform(0.02, 0.06)
    with builder.push_group("vegetation"):
        add_branch(np.array([0, 0, -0.05]), trunk_direction, trunk_length, trunk_width, branch_levels + is_leafless)


def add_conifer(builder: MeshBuilder) -> None:
    """Add a conifer to `builder`."""
    rng = builder.rng
    needles = Material(sample_color(rng, (0.25, 0.4), (0.4, 0.7), (0.25, 0.45)), "leaves", 4.0)
    base_diameter = rng.uniform(0.3, 0.5)
    with builder.push_group("vegetation"):
        builder.add_part(_BRANCH, (0, 0, -0.1), (0.025, 0.025, 1), sample_wood(rng))
        for z in (0.15, 0.32, 0.5, 0.66, 0.8):
            diameter = base_diameter * (1.05 - z)
            builder.add_part(CONE, (0, 0, z), (diameter * 0.55, diameter * 0.55, 0.28), needles)
            yaw = rng.uniform(0, math.tau)
            builder.add_part(_SMALL_LEAVES, (0, 0, z - 0.05), (diameter, diameter, 0.24), needles, yaw)


def add_rosette(builder: MeshBuilder, material: Material | None = None) -> None:
    """Add radial blades of `material` (default: random) to `builder`: a grass tuft, fern or agave."""
    rng = builder.rng
    material = material or sample_leaf_material(rng)
    blade_width = 0.03 * 7 ** rng.random()
    with builder.push_group("vegetation"):
        for _ in range(rng.randint(7, 16)):
            size = (blade_width, rng.uniform(0.2, 0.8), rng.uniform(0.4, 1))
            builder.add_part(_BLADE, (0, 0, 0), size, material, yaw=rng.uniform(0, math.tau), tilt=rng.uniform(0, 0.5))


def add_palm(builder: MeshBuilder) -> None:
    """Add a palm tree to `builder`."""
    rng = builder.rng
    trunk_top = (rng.gauss(0, 0.08), rng.gauss(0, 0.08), 0.8)
    with builder.push_group("vegetation"):
        builder.add_segment(_BRANCH, (0, 0, -0.05), trunk_top, 0.045, sample_wood(rng, "slats"))
    with builder.push_group(None, trunk_top, scale=0.3):
        add_rosette(builder)
        add_rosette(builder)


def add_flowers(builder: MeshBuilder) -> None:
    """Add a flowering plant to `builder`."""
    rng = builder.rng
    leaves, petals = sample_leaf_material(rng), sample_plastic(rng)
    diameter = rng.uniform(0.06, 0.2)
    with builder.push_group("vegetation"):
        builder.add_part(_LARGE_LEAVES, (0, 0, 0), (0.7, 0.7, 0.55), leaves)
        for _ in range(rng.randint(3, 8)):
            stem_top = (rng.gauss(0, 0.2), rng.gauss(0, 0.2), rng.uniform(0.5, 1))
            builder.add_segment(ROD, (0, 0, 0), stem_top, 0.012, leaves)
            yaw, tilt = rng.uniform(0, math.tau), rng.uniform(0, 1)
            builder.add_part(COARSE_SPHERE, stem_top, (diameter, diameter, diameter / 2), petals, yaw, tilt)
