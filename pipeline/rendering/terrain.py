"""Open terrain around the origin, where its height is 0. Resolution is highest towards +y, where cameras point."""

import math
from functools import cache, partial
from random import Random

import numpy as np

from .builder import MeshBuilder, ObjectGenerator
from .materials import Material, sample_color, sample_muted_color, sample_rough_texture
from .plants import add_conifer, add_palm, add_tree, sample_leaf_material
from .primitives import (
    BOX,
    DENSE_FOLIAGE,
    PRIMITIVE_CENTER,
    Primitive,
    make_grid_surface,
    revolve_profile,
    triangulate_sphere,
)
from .sampling import Range, sample_log_uniform
from .street import add_building
from .street_props import add_car
from .structures import add_lattice_tower, add_power_line
from .vectors import normalize

# In metres. Together they keep all terrain within 500 m of a camera.
_TERRAIN_RADIUS = 420.0
_MAX_HEIGHT = 170.0
_DISC = Primitive(revolve_profile([(0, 0), (0.5, 0)], 48))

# The height field is a log-polar grid, so that its resolution in the image is roughly independent of distance.
_RADII = np.append(0, np.geomspace(1, _TERRAIN_RADIUS, 75))
_AZIMUTH_PARAMETERS = np.linspace(-1, 1, 105)
_AZIMUTHS = math.pi * (0.42 * _AZIMUTH_PARAMETERS + 0.58 * _AZIMUTH_PARAMETERS**7)  # clockwise from +y
_GRID_X, _GRID_Y = np.outer(_RADII, np.sin(_AZIMUTHS)), np.outer(_RADII, np.cos(_AZIMUTHS))


def sample_rock_primitive(rng: Random) -> Primitive:
    """Sample one of 24 rock meshes from `rng`."""
    return _make_rock(rng.randrange(24))


@cache
def _make_rock(seed: int) -> Primitive:
    """Return a sphere clipped by 14 random planes."""
    rng = np.random.default_rng(seed)
    directions = normalize(triangulate_sphere(7, 11) - PRIMITIVE_CENTER)
    plane_normals = normalize(rng.normal(size=(14, 3)))
    plane_offsets = rng.uniform(0.32, 0.55, 14)
    inverse_radii = (directions @ plane_normals.T / plane_offsets).max(-1, keepdims=True).clip(1.6)
    return Primitive(directions / inverse_radii + PRIMITIVE_CENTER, crease_angle=int(rng.choice([15, 35, 70])))


def _generate_height_field(rng: Random, slope: float, flat_radius: float, has_lake: bool) -> np.ndarray:
    """Return heights in metres on the polar grid: a sum of 30 plane waves. See `Terrain` for the parameters."""
    radius = _RADII[:, None]
    wavelengths = np.geomspace(500, 1.5, 30)
    ridge_weight = rng.random()
    directions = np.array([rng.uniform(0, math.tau) for _ in wavelengths])
    phases = np.array([rng.uniform(0, math.tau) for _ in wavelengths])
    projections = _GRID_X[..., None] * np.cos(directions) + _GRID_Y[..., None] * np.sin(directions)
    waves = np.sin(projections * math.tau / wavelengths + phases, dtype=np.float32)
    waves = waves * (1 - ridge_weight) - 2 * ridge_weight * np.abs(waves)

    # Long wavelengths are attenuated near the origin, so that no hill fills the view.
    attenuation = radius / (radius + wavelengths / 3)
    amplitudes = 0.06 * slope * wavelengths * (wavelengths / 500) ** rng.uniform(0, 0.15) * attenuation
    basin = rng.uniform(0, 90) * slope * (radius / _TERRAIN_RADIUS) ** 2
    heights = ((waves - waves[0]) * amplitudes[:, None]).sum(-1) + basin
    heights *= 1 - np.exp(-((radius / flat_radius) ** 2))
    if has_lake:
        shore_y = flat_radius + sample_log_uniform(rng, 2, 25)
        lake_radius = sample_log_uniform(rng, 20, 600)
        center_distance = np.hypot(_GRID_X, _GRID_Y - (shore_y + lake_radius))
        lake_weight = ((lake_radius - center_distance) / (0.15 * lake_radius) + 0.2).clip(0, 1)
        heights += (-6 - heights) * lake_weight * (radius / flat_radius - 1).clip(0, 1)
    return _MAX_HEIGHT * np.tanh(heights / _MAX_HEIGHT)


class Terrain:
    """A height field with an optional lake, on which objects can be scattered. The constructor adds its mesh.

    Args:
        builder: The destination of the terrain and its objects.
        slope: The typical gradient of the hills, in metres per metre.
        camera_height: The maximum height of the camera, in metres.
        flat_radius: The radius of the nearly flat area around the origin, in metres.
        lake_probability: The probability that the terrain has a lake.
    """

    def __init__(
        self,
        builder: MeshBuilder,
        slope: float,
        camera_height: float = 2.0,
        flat_radius: float = 5.0,
        lake_probability: float = 0.2,
    ) -> None:
        rng = builder.rng
        has_lake = rng.random() < lake_probability
        self._builder = builder
        self._water_level = -rng.uniform(0.3, 1.2) if has_lake else -math.inf
        # The outer edge rises almost to the camera's height. Otherwise sky would be visible below the horizon.
        min_heights = camera_height - 3.5 - 0.8 * (_TERRAIN_RADIUS - _RADII[:, None])
        self._heights = np.maximum(_generate_height_field(rng, slope, flat_radius, has_lake), min_heights)
        color = sample_color(rng, (0.03, 0.13), (0.03, 0.55), (0.3, 0.8))
        self._material = Material(color, sample_rough_texture(rng), rng.uniform(1, 5))
        with builder.push_group("land"):
            surface = make_grid_surface(np.dstack([_GRID_X, _GRID_Y, self._heights]))
            builder.add_part(surface, (0, 0, 0), (1, 1, 1), self._material)
        if has_lake:
            water = Material(sample_color(rng, (0.35, 0.6), (0.2, 0.8), (0.15, 0.5)), "creased", 9, gloss=1)
            with builder.push_group("water"):
                builder.add_part(_DISC, (0, 0, self._water_level), (2 * _TERRAIN_RADIUS, 2 * _TERRAIN_RADIUS, 0), water)

    def scatter_objects(
        self, generators: list[ObjectGenerator], count: int, distance_range: Range, scale_range: Range = (1, 1)
    ) -> None:
        """Add objects at random positions on the terrain, mostly towards +y.

        Args:
            generators: The objects to choose from, uniformly.
            count: The number of positions to sample. Those under water are skipped.
            distance_range: The log-uniform range of distances from the origin, in metres.
            scale_range: The log-uniform range of scale factors.
        """
        rng = self._builder.rng
        for _ in range(count):
            distance = sample_log_uniform(rng, *distance_range)
            azimuth_index = round(rng.triangular(0, len(_AZIMUTHS) - 1))
            x, y, z = (
                float(np.interp(distance, _RADII, grid[:, azimuth_index])) for grid in (_GRID_X, _GRID_Y, self._heights)
            )
            if z > self._water_level:
                yaw, scale = rng.uniform(0, math.tau), sample_log_uniform(rng, *scale_range)
                with self._builder.push_group(None, (x, y, z), yaw, scale):
                    rng.choice(generators)(self._builder)

    def add_boulder(self, builder: MeshBuilder) -> None:
        """Add a partly buried rock of the terrain's material to `builder`."""
        rng = builder.rng
        size = (rng.uniform(1, 2), rng.uniform(1, 2), rng.uniform(0.7, 2))
        rock = sample_rock_primitive(rng)
        with builder.push_group("rock"):
            builder.add_part(rock, (0, 0, -0.3 * size[2]), size, self._material, tilt=rng.gauss(0, 0.2))

    def add_background(self, distance: float, max_tree_count: int = 9) -> None:
        """Scatter random numbers of trees, rocks, houses, cars and pylons.

        Args:
            distance: The distance from the origin at which trees begin, in metres. Rocks begin at half of it.
            max_tree_count: The maximum number of detailed trees. Distant trees are additional.
        """
        rng = self._builder.rng
        add_distant_tree = partial(_add_distant_tree, material=sample_leaf_material(rng))
        broadleaf: list[ObjectGenerator] = [partial(add_tree, branch_levels=2), rng.choice([add_tree, add_palm])]
        species: list[ObjectGenerator] = rng.choice([broadleaf, broadleaf, [add_conifer]])
        tree_density = rng.choice([0, 0.4, 1, 1])
        self.scatter_objects(species, int(max_tree_count * tree_density), (distance, 4 * distance + 30), (4, 13))
        self.scatter_objects([add_distant_tree], int(30 * tree_density), (distance + 45, 350), (6, 15))
        self.scatter_objects([self.add_boulder], rng.choice([0, 8, 40]), (distance / 2, 100), (0.2, 2.5))
        self.scatter_objects([self.add_boulder], rng.choice([0, 0, 10]), (distance + 40, 300), (5, 25))
        structures: list[ObjectGenerator] = [_add_house, _add_house, add_car, add_power_line, add_lattice_tower]
        self.scatter_objects(structures, rng.choice([0, 2, 7]), (distance + 8, 120))


def _add_distant_tree(builder: MeshBuilder, material: Material) -> None:
    with builder.push_group("vegetation"):
        builder.add_part(DENSE_FOLIAGE, (0, 0, -0.15), (0.9, 0.9, 1), material)


def _add_house(builder: MeshBuilder) -> None:
    rng = builder.rng
    length = 3 * rng.randint(2, 6)
    add_building(builder, setback=-4.5, length=length, floor_count=rng.randint(1, 4))
    with builder.push_group("building"):  # The foundation fills the gap under a house on a slope.
        builder.add_part(BOX, (0, 0, -8), (9, length, 8), Material(sample_muted_color(rng), "bricks", 3))
