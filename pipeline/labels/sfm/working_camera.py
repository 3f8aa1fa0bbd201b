"""The reduced, undistorted, gray images on which structure from motion runs."""

from pathlib import Path

import cv2
import numpy as np

from ....common.geometry.calibration import Calibration
from ....common.geometry.undistortion import compute_pinhole_intrinsics, get_undistortion
from ...media.images import read_image
from ...recordings.segments import compute_working_size


class WorkingCamera:
    """Maps between a source camera and the pinhole camera of the working images.

    Args:
        calibration: The source camera, with its size.

    Attributes:
        size: The (height, width) of the working images.
        pinhole: Their calibration.
    """

    def __init__(self, calibration: Calibration) -> None:
        assert calibration.size
        self.size = compute_working_size(calibration.size)
        intrinsics = compute_pinhole_intrinsics(calibration)
        self.pinhole = Calibration(intrinsics=intrinsics, size=calibration.size).resize_to(self.size)
        self._calibration = calibration

    def read_gray(self, path: Path) -> np.ndarray:
        """Return the working image, (H, W) uint8, of the image file at `path`."""
        return self._convert_channels(cv2.cvtColor(read_image(path), cv2.COLOR_RGB2GRAY))[0]

    def read_rgb(self, path: Path) -> np.ndarray:
        """Return the image file at `path` as the pinhole camera sees it, (3, H, W) uint8."""
        return self._convert_channels(read_image(path))

    def _convert_channels(self, image: np.ndarray) -> np.ndarray:
        resized = cv2.resize(image, self.size[::-1], interpolation=cv2.INTER_AREA)
        channels = np.atleast_3d(resized).transpose(2, 0, 1)
        undistortion = get_undistortion(self._calibration, self.size)
        return undistortion.undistort_image(channels) if undistortion else channels

    def compute_valid_mask(self) -> np.ndarray:
        """Return (H, W) uint8, which is 1 where the working image is inside the source image."""
        mask, undistortion = np.ones(self.size, np.uint8), get_undistortion(self._calibration, self.size)
        return undistortion.undistort_depth(mask) if undistortion else mask

    def distort_map(self, values: np.ndarray) -> np.ndarray:
        """Return `values`, (H, W) float32 of any size, on the source camera's pixels, by nearest-neighbor sampling."""
        if not (undistortion := get_undistortion(self._calibration, values.shape[:2])):
            return values
        table = undistortion.to_lens
        return cv2.remap(values, table[..., 0], table[..., 1], cv2.INTER_NEAREST, borderMode=cv2.BORDER_CONSTANT)
