"""One image's depth map, and the maps derived from it: uncertainty, masks and points."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import cv2
import numpy as np

from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Box, Intrinsics
from ...common.geometry.point_maps import unproject_depth
from .masks import find_flying_pixels

if TYPE_CHECKING:
    from ...pipeline.cache import Batch
    from ...specialists.core.cues import Cue

FocalSource = Literal["given", "EXIF", "KITTI's intrinsics", "training camera"]


@dataclass
class DepthMaps:
    """The network's output for one image, and the maps derived from it. `Prediction` documents the fields."""

    rgb: np.ndarray
    calibration: Calibration
    focal_source: FocalSource
    metric: bool
    opaque_mask: np.ndarray | None
    content_box: Box
    log_depth: np.ndarray
    relative_error: np.ndarray
    coarse_sky: np.ndarray
    cues: Batch
    cue_declarations: list[Cue]
    png16_max_depth: float
    sparse_points: np.ndarray | None = None

    @property
    def intrinsics(self) -> Intrinsics:
        """fx, fy, cx, cy in pixels of `rgb`."""
        return self.calibration.intrinsics

    def resize_to_image(self, values: np.ndarray, fill_value: float = np.nan) -> np.ndarray:
        """Resize a map of the content box to align with `rgb`.

        Args:
            values: An (h, w) map that covers `content_box`.
            fill_value: The value for the letterbox.

        Returns:
            An (H, W) map with the dtype of `values`.
        """
        top, left, height, width = self.content_box
        image_size = self.rgb.shape[:2]
        if values.shape != (height, width):
            values = cv2.resize(values, (width, height), interpolation=cv2.INTER_LINEAR)
        padding = (top, image_size[0] - top - height), (left, image_size[1] - left - width)
        return values if values.shape == image_size else np.pad(values, padding, constant_values=fill_value)

    @cached_property
    def depth(self) -> np.ndarray:
        """(H, W) float32 metres along the optical axis.

        NaN in a letterbox, and where a very wide lens exceeds the undistorted image's field of view.
        """
        return self.resize_to_image(np.exp(self.log_depth))

    @property
    def uncertainty(self) -> np.ndarray:
        """(H, W) float32, the expected absolute error in metres. It is higher for an out-of-distribution image."""
        return self.resize_to_image(self.relative_error) * self.depth

    @cached_property
    def sky(self) -> np.ndarray:
        """(H, W) bool, True in the sky. There, `depth` is the model's maximum rather than an estimate."""
        return self.resize_to_image(255 * self.coarse_sky.astype(np.uint8), 0) > 127

    @property
    def log_depth_without_sky(self) -> np.ndarray:
        """`log_depth` with NaN in the sky, which would dominate a color range. Unmasked if all of it is sky."""
        masked = np.where(self.coarse_sky, np.float32("nan"), self.log_depth)
        return masked if np.isfinite(masked).any() else self.log_depth

    @property
    def valid_mask(self) -> np.ndarray:
        """(H, W) bool, True where `depth` is finite and the image is opaque."""
        return np.isfinite(self.depth) & (True if self.opaque_mask is None else self.opaque_mask)

    @cached_property
    def surface(self) -> np.ndarray:
        """(H, W) bool, `valid_mask` without the sky and flying pixels."""
        is_flying = self.resize_to_image(find_flying_pixels(self.log_depth, self.content_box[2:]), False)
        return self.valid_mask & ~self.sky & ~is_flying

    def points(self, step: int = 1) -> np.ndarray:
        """Unproject `depth` to 3D points, accounting for lens distortion.

        Args:
            step: The row and column stride.

        Returns:
            (H, W, 3) float32 metres for `step=1`: x right, y down, z forward. Index it with `surface` to exclude NaN,
            the sky and flying pixels.
        """
        return unproject_depth(self.depth, self.calibration, step)
