"""Crop an image and its calibration, without resampling."""

import numpy as np

from .calibration import Calibration
from .images import Box, Intrinsics


def crop_to_box(pixels: np.ndarray, box: Box) -> np.ndarray:
    """Return the view of `pixels`, (H, W, ...), that `box` covers."""
    top, left, height, width = box
    return pixels[top : top + height, left : left + width]


def crop_calibration(calibration: Calibration, box: Box) -> Calibration:
    """Return `calibration` for the image cropped to `box`. A box that exceeds the image pads it."""
    top, left, height, width = box
    fx, fy, cx, cy = calibration.intrinsics
    intrinsics = Intrinsics(fx, fy, cx - left, cy - top)
    return calibration.model_copy(update={"intrinsics": intrinsics, "size": (height, width)})
