"""The ring scene: 24 objects on a disc under a textured dome. The camera circles near the edge and looks inwards."""

import math
from random import Random

import numpy as np

from .builder import MeshBuilder
from .camera import Camera, CameraPath
from .classes import OBJECT_NAMES
from .materials import Material, sample_color, sample_painting
from .primitives import FLOOR_QUAD, Primitive, revolve_profile
from .ring_objects import OBJECT_PARTS
from .sampling import sample_sinusoid
from .scene import Lighting

_DOME_RADIUS = 5.2  # metres; also the radius of the disc
_OBJECT_AREA_RADIUS = 3.1  # metres; the camera moves outside this radius


def _project_stereographic(vertices: np.ndarray) -> np.ndarray:
    """Return the dome's texture coordinates. This projection is conformal and has no seam."""
    return 2 * vertices[..., :2] / (1 + vertices[..., 2:])


_DOME_PROFILE = [(np.cos(elevation) / 2, np.sin(elevation)) for elevation in np.linspace(0, np.pi / 2, 9)]
_DOME = Primitive(revolve_profile(_DOME_PROFILE, 32), uv_mapping=_project_stereographic)


def build_ring(builder: MeshBuilder) -> tuple[Lighting, CameraPath]:
    """Add the disc, the dome and one instance of each object to `builder`. Return the lighting and camera path."""
    rng = builder.rng
    diameter = 2 * _DOME_RADIUS
    with builder.push_group("background"):
        floor = Material(sample_color(rng, (0.05, 0.15), (0.05, 0.3), (0.55, 0.8)), "stone", rng.uniform(2, 4))
        builder.add_part(FLOOR_QUAD, (0, 0, 0), (diameter, diameter, 0), floor)
        dome = sample_painting(rng, emission=0.35)._replace(tile_size=rng.uniform(6, 11))
        builder.add_part(_DOME, (0, 0, -0.001), (diameter, diameter, _DOME_RADIUS), dome, yaw=rng.uniform(0, math.tau))
    _add_objects(builder)
    path = _sample_camera_path(rng)
    lighting = Lighting(
        position=(rng.uniform(-1.5, 1.5), rng.uniform(-1.5, 1.5), 3.8),
        radius=0.4,
        falloff_distance=8.0,
        direct_color=(0.6, 0.58, 0.54),
        ambient_color=(0.7, 0.7, 0.72),
        occlusion_radius=0.9,
    )
    return lighting, path


def _add_objects(builder: MeshBuilder) -> None:
    """Add the objects in random order on a golden-angle spiral, which guarantees a minimum spacing."""
    rng = builder.rng
    start_angle = rng.uniform(0, math.tau)
    for index, name in enumerate(rng.sample(OBJECT_NAMES, len(OBJECT_NAMES))):
        radius = _OBJECT_AREA_RADIUS * math.sqrt((index + 0.5) / len(OBJECT_NAMES))
        angle = start_angle + index * math.pi * (3 - 5**0.5)
        x = radius * math.cos(angle) + rng.uniform(-0.1, 0.1)
        y = radius * math.sin(angle) + rng.uniform(-0.1, 0.1)
        with builder.push_group(name, (x, y, 0), yaw=rng.uniform(0, math.tau), scale=rng.uniform(0.65, 0.85)):
            for part in OBJECT_PARTS[name]:
                builder.add_part(*part)


def _sample_camera_path(rng: Random) -> CameraPath:
    start_angle = rng.uniform(0, math.tau)
    radius_curve = sample_sinusoid(rng, 4.2, 4.45, cycles=3)
    z_curve = sample_sinusoid(rng, 1.1, 1.5, cycles=2)
    yaw_jitter = sample_sinusoid(rng, -0.25, 0.25, cycles=4)
    pitch_curve = sample_sinusoid(rng, -0.33, -0.2, cycles=3)

    def compute_pose(t: float) -> Camera:
        angle = start_angle + 0.9 * math.tau * t  # less than a full circle, so that the first and last frames differ
        position = (radius_curve(t) * math.cos(angle), radius_curve(t) * math.sin(angle), z_curve(t))
        return Camera.at(position, angle + math.pi / 2 + yaw_jitter(t), pitch_curve(t))

    return compute_pose
