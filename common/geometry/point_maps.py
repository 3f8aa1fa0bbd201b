"""Unproject a depth map to 3D points."""

import numpy as np

from .calibration import Calibration


def unproject_depth(depth: np.ndarray, calibration: Calibration, step: int = 1) -> np.ndarray:
    """Return the point of every `step`-th row and column of a depth map.

    Args:
        depth: (H, W) float32 metres along the optical axis.
        calibration: The camera, with the size (H, W).
        step: The row and column stride.

    Returns:
        (ceil(H / step), ceil(W / step), 3) float32 metres: x right, y down, z forward.
    """
    depth = depth[::step, ::step]
    if calibration.distorted:
        return (calibration.compute_pixel_rays(step) * depth[..., None]).astype(np.float32)
    fx, fy, cx, cy = calibration.intrinsics  # a pinhole camera needs no float64 rays
    rows, columns = step * np.indices(depth.shape, np.float32)
    x, y = (columns - cx) / fx, (rows - cy) / fy
    return np.dstack([x * depth, y * depth, depth])
