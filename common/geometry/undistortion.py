"""Remap between a distorted image and the pinhole image that the networks take as input."""

import math
from functools import lru_cache

import cv2
import numpy as np

from ..errors import translate_errors
from .calibration import Calibration
from .images import Intrinsics, Size

MAX_HALF_ANGLE = 60  # degrees from the optical axis, in x and in y. Beyond it, a pinhole image is too stretched
REMAP_SUBPIXEL_STEPS = 32  # cv2.remap quantizes coordinates to 1/32 pixel
MIN_INVERTIBLE_FRACTION = 0.05  # of the image. A circular fisheye in a wide frame has about 0.3


def _unproject_grid(calibration: Calibration, side_count: int) -> np.ndarray:
    """Return the (N, 2) normalized coordinates of a grid of `side_count` squared points over the image."""
    assert calibration.size
    height, width = calibration.size
    grid = np.meshgrid(np.linspace(-0.5, width - 0.5, side_count), np.linspace(-0.5, height - 0.5, side_count))
    coordinates = calibration.unproject_pixels(np.stack(grid, 2).reshape(-1, 2))[:, :2]
    if np.isfinite(coordinates).mean() < MIN_INVERTIBLE_FRACTION:
        raise ValueError(
            f"distortion={calibration.distortion} with fx={calibration.intrinsics.fx:g} is not invertible in most of a "
            f"{height}x{width} image"
        )
    return coordinates


def check_invertible(calibration: Calibration) -> None:
    """Raise ValueError if almost no pixel of `calibration`, which must have a size, can be undistorted."""
    _unproject_grid(calibration, 17)


@lru_cache(maxsize=64)
def compute_pinhole_intrinsics(calibration: Calibration) -> Intrinsics:
    """Return the intrinsics of the undistorted image: the same size as `calibration`, covering up to MAX_HALF_ANGLE.

    Raises:
        DataError: The distortion is not invertible.
    """
    assert calibration.size
    if not calibration.distorted:
        return calibration.intrinsics
    height, width = calibration.size
    limit = math.tan(math.radians(MAX_HALF_ANGLE))
    with translate_errors("The calibration is invalid", "Check its coefficients and their order."):
        coordinates = _unproject_grid(calibration, 65).clip(-limit, limit)
        (left, top), (right, bottom) = np.nanmin(coordinates, 0).tolist(), np.nanmax(coordinates, 0).tolist()
        if left == right or top == bottom:
            raise ValueError(
                f"with intrinsics={calibration.intrinsics}, no pixel is within {MAX_HALF_ANGLE}° of the axis"
            )
    fx, fy = width / (right - left), height / (bottom - top)
    return Intrinsics(fx, fy, -left * fx - 0.5, -top * fy - 0.5)


class Undistortion:
    """Remap tables for one calibration and one map size.

    Args:
        calibration: A calibration with a size.
        size: The (height, width) of the maps to remap.

    Attributes:
        to_pinhole: (H, W, 2) float32, the distorted (x, y) of each pinhole pixel.
        to_lens: (H, W, 2) float32, the pinhole (x, y) of each distorted pixel.
        covered: (H, W) bool, the distorted pixels that are inside the pinhole image.
    """

    def __init__(self, calibration: Calibration, size: Size) -> None:
        lens = calibration.resize_to(size)
        pinhole = Calibration(intrinsics=compute_pinhole_intrinsics(calibration), size=calibration.size).resize_to(size)
        self.to_pinhole = _build_remap_table(lens, pinhole)
        self.to_lens = _build_remap_table(pinhole, lens)
        self.covered = ((self.to_lens > -1) & (self.to_lens < size[::-1])).all(2)

    def undistort_image(self, rgb: np.ndarray) -> np.ndarray:
        """Undistort `rgb`, (3, H, W), replicating the border outside the source image."""
        return np.stack([_remap(channel, self.to_pinhole) for channel in rgb])

    def undistort_depth(self, depth: np.ndarray) -> np.ndarray:
        """Undistort `depth`, (H, W), with nearest-neighbor sampling and 0 outside the source image."""
        columns, rows = np.rint(self.to_pinhole).astype(int).transpose(2, 0, 1) + 1
        return np.pad(depth, 1)[rows.clip(0, depth.shape[0] + 1), columns.clip(0, depth.shape[1] + 1)]

    def distort_map(self, values: np.ndarray) -> np.ndarray:
        """Remap `values`, (H, W) float32, from the pinhole image to the distorted image."""
        return _remap(values, self.to_lens)


def _build_remap_table(source: Calibration, target: Calibration) -> np.ndarray:
    """Return (H, W, 2) float32: the (x, y) in `source` of each pixel of `target`."""
    target_rays = target.compute_pixel_rays()
    rays = np.nan_to_num(target_rays.reshape(-1, 3), nan=1e3)  # pixels without a ray map far outside the image
    rays[:, 2] = 1
    pixels = source.project(rays).clip(-1e4, 1e4)
    quantized_pixels = np.rint(REMAP_SUBPIXEL_STEPS * pixels) / REMAP_SUBPIXEL_STEPS
    return quantized_pixels.astype(np.float32).reshape(*target_rays.shape[:2], 2)


def _remap(values: np.ndarray, table: np.ndarray) -> np.ndarray:
    return cv2.remap(values, table[..., 0], table[..., 1], cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


@lru_cache(maxsize=8)
def get_undistortion(calibration: Calibration | None, size: Size) -> Undistortion | None:
    """Return the cached remap tables of `calibration` for maps of `size`, or None if it has no distortion."""
    return Undistortion(calibration, size) if calibration and calibration.distorted else None
