"""Rectifies the images of a stereo rig, and maps disparity back to depth on the left camera's own pixels."""

import math
from functools import cached_property, lru_cache
from typing import Any

import cv2
import numpy as np

from ....common.errors import DataError
from ....common.geometry.calibration import Calibration
from ....common.geometry.images import Intrinsics
from ....common.geometry.stereo_rig import StereoRig
from ....common.geometry.undistortion import MAX_HALF_ANGLE

MAX_BASELINE_TILT = 45  # degrees between the baseline and the image plane
MAX_AREA_GROWTH = 1.5  # the rectified image's pixel count, relative to the left image's
_BORDER_SAMPLE_COUNT = 65


def _compute_rectifying_rotation(rig: StereoRig) -> np.ndarray:
    """Return the (3, 3) rotation from the left camera's frame to one whose x axis points at the right camera."""
    x_axis = -rig.rotation_matrix.T @ rig.translation / rig.baseline
    mean_optical_axis = rig.rotation_matrix[2] + [0, 0, 1]
    y_axis = np.cross(mean_optical_axis, x_axis)
    if np.linalg.norm(y_axis) < 2 * math.cos(math.radians(MAX_BASELINE_TILT)):
        raise DataError(
            f"The stereo calibration cannot be rectified: with the translation {rig.translation}, the cameras are not "
            "side by side, or do not face the same way. Check its rotation and translation."
        )
    y_axis /= np.linalg.norm(y_axis)
    return np.stack([x_axis, y_axis, np.cross(x_axis, y_axis)])


def _fit_pinhole_camera(camera: Calibration, rotation: np.ndarray) -> Calibration:
    """Return a pinhole camera that covers the view of `camera` after `rotation`, up to MAX_HALF_ANGLE."""
    assert camera.size
    height, width = camera.size
    grid = np.meshgrid(*(np.linspace(0, side - 1, _BORDER_SAMPLE_COUNT) for side in (width, height)))
    rays = camera.unproject_pixels(np.stack(grid, 2).reshape(-1, 2)) @ rotation.T
    rays = rays[rays[:, 2] > 0]  # also removes NaN
    limit = math.tan(math.radians(MAX_HALF_ANGLE))
    coordinates = (rays[:, :2] / rays[:, 2:]).clip(-limit, limit)
    (left, top), extent = coordinates.min(0), np.ptp(coordinates, 0)
    focal = min(camera.intrinsics.mean_focal, math.sqrt(MAX_AREA_GROWTH * height * width / extent.prod()))
    size = round(focal * extent[1]) + 1, round(focal * extent[0]) + 1
    return Calibration(intrinsics=Intrinsics(focal, focal, float(-left * focal), float(-top * focal)), size=size)


class Rectification:
    """The mapping between a rig's images and a pair of identical, row-aligned pinhole cameras.

    Sides are indexed by 0 for the left camera and 1 for the right one.

    Args:
        rig: A rig whose cameras have the sizes of the images.

    Attributes:
        camera: The rectified camera of both sides.

    Raises:
        DataError: The cameras are not side by side.
    """

    def __init__(self, rig: StereoRig) -> None:
        self.rig = rig
        left_rotation = _compute_rectifying_rotation(rig)
        self._rotations = left_rotation, left_rotation @ rig.rotation_matrix.T
        self._cameras = rig.left, rig.right
        self.camera = _fit_pinhole_camera(rig.left, left_rotation)

    @cached_property
    def _remap_tables(self) -> list[np.ndarray]:
        """For each side, (H, W, 2) float32: the source (x, y) of each rectified pixel."""
        assert self.camera.size
        tables = []
        for camera, rotation in zip(self._cameras, self._rotations, strict=True):
            build_maps: Any = cv2.fisheye.initUndistortRectifyMap if camera.fisheye else cv2.initUndistortRectifyMap
            distortion = np.array(camera.distortion or (0.0,) * 4)
            maps = build_maps(
                camera.matrix, distortion, rotation, self.camera.matrix, self.camera.size[::-1], cv2.CV_32FC1
            )
            tables.append(np.stack(maps, 2))
        return tables

    @cached_property
    def valid_masks(self) -> list[np.ndarray]:
        """For each side, (H, W) bool: the rectified pixels that are inside the source image."""
        sizes = [camera.size or () for camera in self._cameras]
        return [
            ((table > -0.5) & (table < np.array(size[::-1]) - 0.5)).all(2)
            for table, size in zip(self._remap_tables, sizes, strict=True)
        ]

    @cached_property
    def _left_pixel_lookup(self) -> tuple[np.ndarray, np.ndarray]:
        """The rectified (x, y) of each left pixel, (h, w, 2), and the rectified z of its ray of unit depth, (h, w)."""
        rays: np.ndarray = self.rig.left.compute_pixel_rays() @ self._rotations[0].T
        is_visible = rays[..., 2] > 0
        rays[~is_visible] = -1e3, -1e3, 1  # far outside the rectified image
        pixels = self.camera.project(rays.reshape(-1, 3)).reshape(*is_visible.shape, 2)
        return pixels.clip(-1e4, 1e4).astype(np.float32), rays[..., 2].astype(np.float32)

    def rectify_image(self, image: np.ndarray, side: int) -> np.ndarray:
        """Rectify `image`, (h, w) of the camera `side`, replicating its border."""
        table = self._remap_tables[side]
        return cv2.remap(image, table[..., 0], table[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    def rectify_points(self, pixels: np.ndarray, side: int) -> np.ndarray:
        """Return the rectified (x, y) of `pixels`, (N, 2) of the camera `side`, and NaN where a pixel has no ray."""
        return self.camera.project(self._cameras[side].unproject_pixels(pixels) @ self._rotations[side].T)

    def sample_left_pixels(self, values: np.ndarray) -> np.ndarray:
        """Return the nearest of the rectified `values`, (H, W) float32, for each left pixel, and 0 outside them."""
        table, _ = self._left_pixel_lookup
        return cv2.remap(values, table[..., 0], table[..., 1], cv2.INTER_NEAREST)

    def convert_to_depth(self, disparity: np.ndarray) -> np.ndarray:
        """Convert rectified `disparity`, (H, W), to metres along the left optical axis, (h, w). 0 stays invalid."""
        disparity = self.sample_left_pixels(disparity)
        numerator = np.float32(self.camera.intrinsics.fx * self.rig.baseline)
        denominator = disparity * self._left_pixel_lookup[1]
        return np.divide(numerator, denominator, out=np.zeros_like(disparity), where=disparity > 0)


@lru_cache(maxsize=8)
def get_rectification(rig: StereoRig) -> Rectification:
    """Return the cached rectification of `rig`, whose cameras have the sizes of the images."""
    return Rectification(rig)
