"""Random camera paths, and rejection sampling of one that is collision-free and has informative views."""

import math
from collections.abc import Callable
from random import Random
from typing import NamedTuple

import numpy as np

from ...common.geometry.images import Intrinsics
from .camera import Camera, CameraPath, make_intrinsics
from .sampling import sample_sinusoid
from .tracing import RayTracer
from .vectors import Vec3, normalize

_MIN_CLEARANCE = 0.12  # metres between the camera and any geometry
_MAX_SCORED_PATHS = 40
_MAX_SAMPLED_PATHS = 3 * _MAX_SCORED_PATHS
_WAYPOINT_TIMES = [index / 6 for index in range(7)]
_PREVIEW_SIZE = (9, 12)  # (height, width) at which views are scored
_CLEARANCE_DIRECTIONS = normalize(np.indices((6, 6, 6)).reshape(3, 1, -1) - 2.5, axis=0)

type PathCandidate = tuple[CameraPath, float]  # a path, and the minimum acceptable near depth of its views in metres


class NoCameraPathError(Exception):
    """None of the sampled camera paths is collision-free."""


class CameraPathSampler(NamedTuple):
    """A distribution of camera paths, and the criteria for accepting one.

    Attributes:
        anchor: A point in free space, in metres. A camera with line of sight to it is neither inside an object nor
            behind a wall.
        sample_candidate: Returns a new random path on each call.
        min_depth_ratio: The minimum acceptable ratio of a view's far depth (90th percentile) to its near depth (10th).
    """

    anchor: Vec3
    sample_candidate: Callable[[], PathCandidate]
    min_depth_ratio: float = 1.0

    def select_path(self, tracer: RayTracer, normalized_focal: float) -> CameraPath:
        """Return the first collision-free path that violates no view criterion, or else the one that violates fewest.

        Args:
            tracer: The scene's ray tracer.
            normalized_focal: The focal length divided by sqrt(height * width).

        Raises:
            NoCameraPathError: If every sampled path collides with the geometry.
        """
        intrinsics = make_intrinsics(normalized_focal, _PREVIEW_SIZE)
        violation_counts: list[int] = []
        paths: list[CameraPath] = []
        for _ in range(_MAX_SAMPLED_PATHS):
            path, min_depth = self.sample_candidate()
            if not self._is_collision_free(path, tracer):
                continue
            paths.append(path)
            violation_counts.append(self._count_violations(path, min_depth, tracer, intrinsics))
            if violation_counts[-1] == 0 or len(paths) == _MAX_SCORED_PATHS:
                break
        if not paths:
            raise NoCameraPathError
        return paths[np.argmin(violation_counts)]

    def _is_collision_free(self, path: CameraPath, tracer: RayTracer) -> bool:
        waypoints = np.array([self.anchor, *(path(t).position for t in _WAYPOINT_TIMES)]).T
        if not tracer.is_unoccluded(waypoints[:, :-1], np.diff(waypoints)).all():
            return False
        origins, offsets = np.broadcast_arrays(waypoints[:, 1:, None], _MIN_CLEARANCE * _CLEARANCE_DIRECTIONS)
        return bool(tracer.is_unoccluded(origins, offsets).all())

    def _count_violations(self, path: CameraPath, min_depth: float, tracer: RayTracer, intrinsics: Intrinsics) -> int:
        """Count the failed view criteria, summed over three poses on `path`."""
        rows, columns = np.indices(_PREVIEW_SIZE)
        violation_count = 0
        for camera in map(path, _WAYPOINT_TIMES[1::2]):
            hits = tracer.cast_rays(camera.position, camera.generate_rays(intrinsics, columns, rows))
            near_depth, far_depth = np.quantile(hits.distance, [0.1, 0.9])
            is_empty = (hits.triangle_id < 0).mean() > 0.75 or len(np.unique(hits.triangle_id)) < 10
            is_flat = far_depth < self.min_depth_ratio * near_depth
            is_obstructed = near_depth < min_depth
            violation_count += int(is_empty) + int(is_flat) + int(is_obstructed)
        return violation_count


def _sample_roll(rng: Random) -> Callable[[float], float]:
    """Sample the roll in radians as a function of t. Most samples are nearly level."""
    amplitude = rng.choice([0.03, 0.03, 0.03, 0.08, 0.08, 0.08, 0.25, 0.7])
    return sample_sinusoid(rng, -amplitude, amplitude, 0.7)


def sample_orbit_path(rng: Random, target: Vec3, distance: float, pitch: float, yaw: float) -> PathCandidate:
    """Sample an arc around a point that stays near the image center.

    Args:
        rng: The random generator.
        target: The look-at point, in metres.
        distance: The nominal distance to `target`, in metres.
        pitch: The nominal pitch, in radians.
        yaw: The nominal yaw at t = 0.5, in radians.
    """
    distance_curve = sample_sinusoid(rng, 0.8 * distance, 1.25 * distance, 0.7)
    arc_angle = rng.choice([-1, 1]) * rng.uniform(0.4, 1)
    pitch_curve = sample_sinusoid(rng, 0.7 * pitch, 1.15 * pitch)
    yaw_jitter = sample_sinusoid(rng, -0.07, 0.07)
    roll_curve = _sample_roll(rng)

    def compute_pose(t: float) -> Camera:
        heading = yaw + arc_angle * (t - 0.5)
        forward = Camera.at(target, heading, pitch_curve(t)).rotation[:, 2]
        x, y, z = target - distance_curve(t) * forward
        return Camera.at((x, y, z), heading + yaw_jitter(t), pitch_curve(t), roll_curve(t))

    return compute_pose, 0.4 * distance


def sample_linear_path(rng: Random, start: Vec3, length: float, yaw: float, min_depth: float) -> PathCandidate:
    """Sample a horizontal straight path with a panning camera. Higher cameras tend to pitch further down.

    Args:
        rng: The random generator.
        start: The position at t = 0, in metres.
        length: The length of the path, in metres.
        yaw: The yaw at t = 0.5, in radians.
        min_depth: The minimum acceptable near depth of its views, in metres.
    """
    x, y, z = start
    azimuth = rng.uniform(0, math.tau)
    dx, dy = length * math.cos(azimuth), length * math.sin(azimuth)
    typical_pitch = rng.gauss(-0.08 - 0.1 * math.log(z / 1.2), 0.15)
    # Upward pitches are oversampled, because many are rejected as empty views.
    pitch = rng.choice([*[typical_pitch] * 3, rng.uniform(-1.3, 0), rng.uniform(0.1, 0.5), rng.uniform(0.1, 0.9)])
    pan_angle = rng.choice([-1, 1]) * rng.uniform(0.5, 1.2)
    pitch_curve = sample_sinusoid(rng, pitch - 0.12, pitch + 0.12)
    roll_curve = _sample_roll(rng)

    def compute_pose(t: float) -> Camera:
        return Camera.at((x + dx * t, y + dy * t, z), yaw + pan_angle * (t - 0.5), pitch_curve(t), roll_curve(t))

    return compute_pose, min_depth
