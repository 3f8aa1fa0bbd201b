"""Thin, open structures at real-world sizes. Each stands on the local origin and extends along x."""

from itertools import pairwise
from random import Random

import numpy as np

from .builder import MeshBuilder
from .materials import (
    BLACK,
    STEEL,
    WHITE,
    Material,
    sample_muted_color,
    sample_plastic,
    sample_rough_texture,
    sample_wood,
)
from .primitives import BOX, ROD


def _sample_structure_material(rng: Random) -> Material:
    return rng.choice([STEEL, BLACK, WHITE, sample_plastic(rng), sample_wood(rng)])


def add_fence(builder: MeshBuilder) -> None:
    """Add a fence to `builder`: pickets, vertical bars, rails only, or a square or diagonal wire mesh."""
    rng = builder.rng
    material = _sample_structure_material(rng)
    half_length, height, spacing = rng.uniform(1.5, 5), rng.uniform(0.8, 2.2), rng.uniform(0.09, 0.25)
    picket_width = spacing * rng.uniform(0.3, 0.7)
    primitive, bar_width = rng.choice([(BOX, picket_width), (ROD, 0.025), (ROD, 0.012), (ROD, 0.007)])
    bar_slopes = rng.choice([(0,), (0,), (-1, 1), ()])  # dx/dz of each set of parallel bars
    is_square_mesh = bar_width < 0.02 and bar_slopes == (0,)
    with builder.push_group("fence"):
        for x in np.linspace(-half_length, half_length, round(half_length) + 1):
            builder.add_part(BOX, (x, 0, -0.5), (0.07, 0.07, height + 0.6), material)  # post
        rail_count = round(height / spacing) if is_square_mesh else rng.randint(2, 4)
        rail_width = bar_width if is_square_mesh else 0.04
        for z in np.linspace(0.15, height, rail_count):
            builder.add_segment(ROD, (-half_length, 0, z), (half_length, 0, z), rail_width, material)
        for slope in bar_slopes:
            for x in np.arange(-half_length - abs(slope) * height, half_length, spacing):
                if slope:  # Diagonal bars are clipped to the fence's rectangle.
                    z_min, z_max = max(-half_length - x, 0), min(half_length - x, height)
                    bottom, top = (slope * (x + z_min), 0, z_min), (slope * (x + z_max), 0, z_max)
                else:
                    bottom, top = (x, 0, 0), (x, 0, height)
                builder.add_segment(primitive, bottom, top, bar_width, material, depth=min(bar_width, 0.02))


def add_power_line(builder: MeshBuilder) -> None:
    """Add two poles joined by parabolic cables to `builder`."""
    rng = builder.rng
    material = _sample_structure_material(rng)
    half_length, height, sag = rng.uniform(4, 14), rng.uniform(4, 8), rng.uniform(0.2, 1)
    with builder.push_group("pole"):
        for x in (-half_length, half_length):
            builder.add_part(ROD, (x, 0, -1), (0.2, 0.2, height + 1.2), material)
            builder.add_part(BOX, (x, 0, height - 0.1), (0.1, 1.6, 0.1), material)  # crossarm
        for y in np.linspace(-0.7, 0.7, rng.randint(2, 4)):
            cable_points = [(half_length * t, y, height - sag * (1 - t * t)) for t in np.linspace(-1, 1, 9)]
            for start, end in pairwise(cable_points):
                builder.add_segment(ROD, start, end, 0.03, BLACK)


def add_lattice_tower(builder: MeshBuilder) -> None:
    """Add a diagonally braced tower to `builder`: a straight scaffold or a tapered pylon."""
    rng = builder.rng
    material = _sample_structure_material(rng)
    radius, taper, bar_width = rng.uniform(0.8, 2.2), rng.choice([1, 0.8]), rng.uniform(0.04, 0.12)
    base_corners = radius * np.array([[1, 0, 0], [0, 1, 0], [-1, 0, 0], [0, -1, 0], [1, 0, 0]])  # a closed loop
    level_count = rng.randint(3, 7)
    levels = [base_corners * taper**level + (0, 0, 1.4 * radius * level - 0.3) for level in range(level_count)]
    with builder.push_group("pole"):
        for lower, upper in pairwise(levels):
            for corner in range(4):
                for start, end in pairwise([lower[corner], upper[corner], upper[corner + 1], lower[corner]]):
                    builder.add_segment(ROD, start, end, bar_width, material)


def add_stairs(builder: MeshBuilder) -> None:
    """Add stairs that ascend towards +x, with a railing on each side, to `builder`."""
    rng = builder.rng
    railing = _sample_structure_material(rng)
    stone = Material(sample_muted_color(rng), sample_rough_texture(rng), 2.0)
    step_count, width = rng.randint(4, 14), rng.uniform(1, 4)
    step_depth, step_height = 0.3, 0.17
    with builder.push_group("building"):
        for step in range(step_count):
            builder.add_part(BOX, (step_depth * step, 0, -0.5), (step_depth, width, 0.67 + step_height * step), stone)
    with builder.push_group("fence"):
        for y in (0.05 - width / 2, width / 2 - 0.05):
            handrail_end = (step_depth * step_count - step_depth, y, 0.93 + step_height * step_count)
            builder.add_segment(ROD, (0, y, 1.1), handrail_end, 0.05, railing)
            for step in range(step_count):
                builder.add_part(ROD, (step_depth * step, y, step_height * step), (0.025, 0.025, 1.1), railing)
