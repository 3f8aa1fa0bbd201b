"""Pinhole cameras. World coordinates are in metres with z up; camera axes are x right, y down and z forward."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ...common.geometry.images import Intrinsics, make_centered_intrinsics
from .vectors import Vec3

BASELINE = 0.065  # default stereo baseline in metres: the human interpupillary distance

type CameraPath = Callable[[float], Camera]  # maps t in [0, 1] to a pose


def make_intrinsics(normalized_focal: float, size: tuple[int, int]) -> Intrinsics:
    """Return intrinsics with square pixels and a centered principal point.

    Args:
        normalized_focal: The focal length divided by sqrt(height * width), which suits any aspect ratio.
        size: The image's (height, width) in pixels.

    Raises:
        ValueError: If `size` is not positive.
    """
    height, width = size
    if height < 1 or width < 1:
        raise ValueError(f"`size` must be a positive (height, width), got {size}")
    return make_centered_intrinsics(size, normalized_focal * math.sqrt(height * width))


@dataclass(frozen=True, eq=False)
class Camera:
    """A camera-to-world pose: `world = rotation @ point + position`.

    Attributes:
        position: (3,) camera center, in metres.
        rotation: (3, 3) matrix whose columns are the camera's axes.
    """

    position: np.ndarray
    rotation: np.ndarray

    @classmethod
    def at(cls, position: Vec3, yaw: float = 0, pitch: float = 0, roll: float = 0) -> Camera:
        """Return a pose from Euler angles. With zero angles the camera is level and faces +y.

        Args:
            position: The camera center, in metres.
            yaw: The rotation to the left, in radians.
            pitch: The upward rotation, in radians.
            roll: The clockwise rotation about the optical axis, in radians.
        """
        forward = np.array([-math.sin(yaw) * math.cos(pitch), math.cos(yaw) * math.cos(pitch), math.sin(pitch)])
        right = np.array([math.cos(yaw), math.sin(yaw), 0.0])
        down = np.cross(forward, right)
        cos, sin = math.cos(roll), math.sin(roll)
        rotation = np.stack([cos * right + sin * down, cos * down - sin * right, forward], axis=1)
        return cls(np.array(position, float), rotation)

    def right(self, baseline: float = BASELINE) -> Camera:
        """Return the right camera of a rectified stereo pair, offset by `baseline` metres."""
        return Camera(self.position + baseline * self.rotation[:, 0], self.rotation)

    def generate_rays(self, intrinsics: Intrinsics, columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Generate the rays through image points.

        Args:
            intrinsics: The pinhole intrinsics.
            columns: The points' x coordinates, in pixels.
            rows: Their y coordinates, broadcastable with `columns`.

        Returns:
            (3, ...) float32 world directions, scaled so that the ray parameter equals z-depth.
        """
        x = (columns - intrinsics.cx) / intrinsics.fx
        y = (rows - intrinsics.cy) / intrinsics.fy
        components = [right * x + (down * y + forward) for right, down, forward in self.rotation.tolist()]
        return np.stack(components, dtype=np.float32)
