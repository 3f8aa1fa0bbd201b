"""Measurements that cover many pixels, as from a depth camera: thinning before fusion, and restoration after it."""

import cv2
import numpy as np
import torch
from torch import Tensor

from ...common.geometry.images import Size
from .neighbors import count_cells, find_cell_indices
from .network import compute_dither

AGREEMENT_TOLERANCE = 0.03  # of log depth, between adjacent pixels of one surface
MIN_AGREEING_NEIGHBOR_COUNT = 2  # of 8. A line that is one pixel wide has 2
MAX_INLIER_ERRORS = 4.0  # multiples of the fused depth's expected error
MIN_RELATIVE_ERROR = 0.002  # of a measured pixel
MEDIAN_CURVATURE_PER_STD = 0.6745 * 6**0.5  # the median absolute second difference of unit Gaussian noise


def thin_points(points: Tensor, image_size: Size, size: Size) -> Tensor:
    """Return one of `points`, (N, 4) in an image of `image_size`, per cell of a map of `size`."""
    pixels = (points[:, :2] + 0.5) * points.new_tensor([size[1] / image_size[1], size[0] / image_size[0]]) - 0.5
    cells, point_count = find_cell_indices(pixels, size), len(points)
    keys = (compute_dither(points[:, :2]) * 8192).long() * point_count + torch.arange(point_count)
    row_count, column_count = count_cells(size)
    selected_keys = keys.new_full((row_count * column_count,), -1).scatter_reduce(0, cells, keys, "amax")
    return points[selected_keys[selected_keys >= 0] % point_count]


def estimate_noise(log_depth: np.ndarray) -> float:
    """Return the standard deviation of the noise in `log_depth`, (H, W) with NaN in holes, or 0 if it is too sparse."""
    curvature: np.ndarray = np.abs(np.diff(log_depth[::4], 2))  # about 0 on a smooth surface
    curvature = curvature[np.isfinite(curvature)]
    return float(np.median(curvature)) / MEDIAN_CURVATURE_PER_STD if len(curvature) else 0.0


def restore_measurements(
    log_depth: np.ndarray, relative_error: np.ndarray, points: np.ndarray, image_size: Size
) -> tuple[np.ndarray, np.ndarray]:
    """Weight each pixel's own measurement against the fused depth by variance, at the image's resolution.

    A measurement is ignored if it disagrees with both the fused depth and the adjacent measurements.

    Args:
        log_depth: (h, w) fused log metres.
        relative_error: (h, w), their expected absolute error.
        points: (N, 4) u, v, metres and standard deviation, all inside the image.
        image_size: The image's (H, W).

    Returns:
        `log_depth` and `relative_error`, (H, W) each.
    """
    height, width = image_size
    log_depth, relative_error = cv2.resize(log_depth, (width, height)), cv2.resize(relative_error, (width, height))
    columns, rows = np.floor(points[:, :2] + 0.5).astype(int).T
    pixels = rows.clip(max=height - 1), columns.clip(max=width - 1)
    measured, relative_std = np.full(image_size, np.nan, np.float32), np.zeros(image_size, np.float32)
    measured[pixels], relative_std[pixels] = np.log(points[:, 2]), points[:, 3] / points[:, 2]
    relative_std[relative_std == 0] = estimate_noise(measured)

    padded = np.pad(measured, 1, constant_values=np.nan)
    agreeing_counts = np.zeros(image_size, np.uint8)  # includes the pixel itself
    for row, column in np.ndindex(3, 3):
        neighbor: np.ndarray = padded[row : row + height, column : column + width]
        agreeing_counts += np.abs(neighbor - measured) < AGREEMENT_TOLERANCE
    residual: np.ndarray = measured - log_depth
    is_inlier = agreeing_counts > MIN_AGREEING_NEIGHBOR_COUNT
    is_inlier = (is_inlier | (np.abs(residual) < MAX_INLIER_ERRORS * relative_error)) & np.isfinite(residual)
    residual = np.where(is_inlier, residual, np.float32(0))
    fused_variance: np.ndarray = np.square(relative_error) + np.square(residual)
    gain: np.ndarray = is_inlier * fused_variance / (fused_variance + np.square(relative_std))
    restored_error = np.maximum(np.sqrt((1 - gain) * fused_variance), np.float32(MIN_RELATIVE_ERROR))
    return log_depth + gain * residual, np.where(is_inlier, restored_error, relative_error)
