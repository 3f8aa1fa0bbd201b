"""A camera with lens distortion, in OpenCV's pinhole or fisheye model."""

from typing import Any, Self

import cv2
import numpy as np
from pydantic import model_validator

from ..errors import DataError
from ..strict_model import StrictModel
from .images import Box, Intrinsics, Size, check_focal, has_same_aspect_ratio, resize_intrinsics

MAX_IMAGE_SIDE = 10**6  # pixels
MAX_PARAMETER = 1e9  # magnitude of an intrinsic or a distortion coefficient
MAX_REPROJECTION_ERROR = 0.05  # pixels


class Calibration(StrictModel):
    """A calibrated camera. Pixel centers are at integer coordinates, and the axes are x right, y down, z forward.

    Attributes:
        intrinsics: fx, fy, cx and cy in pixels.
        size: The calibrated (height, width). If None, the size of the image that the calibration is applied to.
        distortion: OpenCV's k1, k2, p1, p2, k3 and so on, or k1 to k4 if `fisheye` is True.
        fisheye: Whether `distortion` follows OpenCV's fisheye model.
    """

    intrinsics: Intrinsics
    size: Size | None = None
    distortion: tuple[float, ...] = ()
    fisheye: bool = False

    @model_validator(mode="after")
    def _validate_parameters(self) -> Self:
        if min(self.intrinsics.focal_lengths) <= 0:
            raise ValueError(f"fx and fy must be positive, got {self.intrinsics.focal_lengths}")
        if self.size and not all(0 < side <= MAX_IMAGE_SIDE for side in self.size):
            raise ValueError(f"height and width must be positive and at most {MAX_IMAGE_SIDE}, got {self.size!s:.50}")
        if abs(largest := max(*self.intrinsics, *self.distortion, key=abs)) > MAX_PARAMETER:
            raise ValueError(f"intrinsics and distortion must be within ±{MAX_PARAMETER:g}, got {largest:g}")
        model, lengths = ("fisheye", (4,)) if self.fisheye else ("pinhole", (0, 4, 5, 8, 12, 14))
        if len(self.distortion) not in lengths:
            expected = " or ".join(map(str, lengths))
            raise ValueError(f"the {model} model takes {expected} coefficients, got {len(self.distortion)}")
        return self

    @property
    def distorted(self) -> bool:
        """Whether the projection differs from an ideal pinhole's."""
        return self.fisheye or any(self.distortion)

    @property
    def matrix(self) -> np.ndarray:
        """The (3, 3) camera matrix."""
        return self.intrinsics.matrix

    def resize_to(self, size: Size) -> Calibration:
        """Return the calibration of the image resized to `size`, which may change its aspect ratio."""
        intrinsics = self.intrinsics
        if self.size and self.size != size:
            intrinsics = resize_intrinsics(intrinsics, (0, 0, *self.size), size)
        return self.model_copy(update={"intrinsics": intrinsics, "size": size})

    def apply_roi(self, roi: Box, binning: Size) -> Calibration:
        """Return the calibration of a cropped and binned image, as ROS CameraInfo defines it.

        Args:
            roi: (y_offset, x_offset, height, width) in unbinned pixels. A side of 0 means the full side.
            binning: (binning_y, binning_x). 0 means 1.

        Raises:
            ValueError: `size` is None, or `roi` exceeds it or is smaller than one bin.
        """
        row_step, column_step = max(binning[0], 1), max(binning[1], 1)
        if not any(roi) and row_step == column_step == 1:
            return self
        if not self.size:
            raise ValueError("roi and binning require the full image's width and height")
        top, left, height, width = *roi[:2], roi[2] or self.size[0], roi[3] or self.size[1]
        size = height // row_step, width // column_step
        if top + height > self.size[0] or left + width > self.size[1] or not min(size):
            raise ValueError(f"roi={roi} with binning={binning} does not fit a {self.size[0]}x{self.size[1]} image")
        box = top, left, size[0] * row_step, size[1] * column_step  # incomplete bins are discarded
        return self.model_copy(update={"intrinsics": resize_intrinsics(self.intrinsics, box, size), "size": size})

    def scale_to_image(self, size: Size, name: object = "The image") -> Calibration:
        """Return the calibration of an image that has the calibrated size or is a scaled copy.

        Args:
            size: The image's (height, width).
            name: The image's name in error messages.

        Raises:
            DataError: The aspect ratio differs or, without a calibrated size, the principal point is near a border.
            ConfigurationError: The field of view is too wide for a pinhole camera.
        """
        description = f"{name} is {size[0]}x{size[1]}"
        if self.size and not has_same_aspect_ratio(self.size, size):
            raise DataError(
                f"{description}, which is no scaled copy of the calibrated {self.size[0]}x{self.size[1]}. Pass the "
                "calibration of this camera and capture mode."
            )
        cx, cy = self.intrinsics.principal_point
        if not self.size and not (0.1 < cx / size[1] < 0.9 and 0.1 < cy / size[0] < 0.9):
            raise DataError(
                f"{description}, but the principal point is cx={cx:g}, cy={cy:g}. Pass `intrinsics` in pixels of this "
                "image, or a calibration file that specifies its size."
            )
        calibration = self.resize_to(size)
        if not self.fisheye:
            check_focal(calibration.intrinsics.fx, size)
        return calibration

    def project(self, points: np.ndarray) -> np.ndarray:
        """Project `points`, (N, 3) with z > 0, to (N, 2) pixel coordinates (x, y)."""
        if not (self.distorted and len(points)):
            return points[:, :2] / points[:, 2:] * self.intrinsics.focal_lengths + self.intrinsics.principal_point
        project_points = cv2.fisheye.projectPoints if self.fisheye else cv2.projectPoints
        zero = np.zeros(3)  # rotation and translation
        pixels, _ = project_points(points[:, None].astype(float), zero, zero, self.matrix, np.array(self.distortion))
        return pixels.reshape(-1, 2)

    def unproject_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Unproject `pixels`, (N, 2), to (N, 3) rays with z = 1. NaN where none exists, as outside a fisheye circle."""
        if not self.distorted:
            coordinates = (pixels - self.intrinsics.principal_point) / self.intrinsics.focal_lengths
            return np.column_stack([coordinates, np.ones(len(pixels))])
        # OpenCV's default of five iterations leaves errors of several pixels for a wide-angle lens.
        criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 100, 1e-8 if self.fisheye else 1e-3
        undistort_points: Any = cv2.fisheye.undistortPoints if self.fisheye else cv2.undistortPoints
        normalized_points = undistort_points(
            pixels[:, None].astype(float), self.matrix, np.array(self.distortion), R=None, P=None, criteria=criteria
        )
        rays = np.column_stack([normalized_points.reshape(-1, 2), np.ones(len(pixels))])
        converged = np.abs(self.project(rays) - pixels).max(1) < MAX_REPROJECTION_ERROR
        rays[~converged] = np.nan
        return rays

    def compute_pixel_rays(self, step: int = 1) -> np.ndarray:
        """Return the (H, W, 3) rays of every `step`-th row and column."""
        assert self.size
        rows, columns = np.mgrid[: self.size[0] : step, : self.size[1] : step]
        return self.unproject_pixels(np.column_stack([columns.ravel(), rows.ravel()])).reshape(*rows.shape, 3)

    def project_visible_points(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (M,) indices of those `points`, (N, 3), that are in the image, and their (M, 2) pixels (x, y)."""
        assert self.size
        indices = np.flatnonzero(np.isfinite(points).all(1) & (points[:, 2] > 0))
        pixels = self.project(points[indices])
        in_bounds = ((pixels > -0.5) & (pixels < np.array(self.size[::-1]) - 0.5)).all(1)
        indices, pixels = indices[in_bounds], pixels[in_bounds]
        if self.distorted and len(indices):  # the polynomial maps some points far outside the view into the image
            points = points[indices]
            visible = np.abs(self.unproject_pixels(pixels) - points / points[:, 2:]).max(1) < 1e-2
            return indices[visible], pixels[visible]
        return indices, pixels

    def rasterize_depth(self, points: np.ndarray) -> np.ndarray:
        """Rasterize `points`, (N, 3), to an (H, W) float32 map of the minimum z per pixel, and 0 in empty pixels."""
        assert self.size
        indices, pixels = self.project_visible_points(points)
        depth = np.full(self.size, np.inf, np.float32)
        columns, rows = pixels.round().astype(int).T
        np.minimum.at(depth, (rows, columns), points[indices, 2].astype(np.float32))
        return np.nan_to_num(depth, posinf=0)
