"""Semi-global matching of a rectified pair, with a variance for each disparity.

The constants were chosen on twelve KITTI 2015 scenes that are not from the drives of Eigen's test split.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from .masks import MIN_TEXTURE, compute_texture

BLOCK_SIZE = 3
SMOOTHNESS_PENALTIES = 16 * BLOCK_SIZE**2, 96 * BLOCK_SIZE**2  # of a disparity step of one pixel, and of a larger one
SUBPIXEL_STEPS = 16  # OpenCV's disparities are fixed-point, and their count is a multiple of this
MAX_DISPARITY_FRACTION = 0.4  # of the width
MAX_LEFT_RIGHT_DIFFERENCE = 2.0  # pixels
MIN_REGION_PIXELS = 200  # smaller regions of similar disparity are mismatches
SPREAD_WINDOW_SIZE, HOLE_WINDOW_SIZE = 7, 15
MAX_RELATIVE_DEVIATION = 0.17  # of a disparity; this also rejects all below about 4 pixels
# The variance of a disparity in square pixels is a weighted sum of squared terms, fitted by maximum likelihood.
BASE_VARIANCE = 0.5
LEFT_RIGHT_WEIGHT, SPREAD_WEIGHT, HOLE_WEIGHT, TEXTURE_WEIGHT = 0.1, 0.12, 90.0, 0.15


class Disparity(NamedTuple):
    """The matches of a rectified left image.

    Attributes:
        value: (H, W) float32 pixels, and 0 where there is no reliable match.
        log_variance: (H, W) float32, the natural logarithm of the variance of log disparity, and so of log depth.
    """

    value: np.ndarray
    log_variance: np.ndarray


def _match_images(left: np.ndarray, right: np.ndarray, max_disparity: float) -> np.ndarray:
    """Return the (H, W) float32 disparity of `left` up to `max_disparity`. It is negative where there is no match."""
    disparity_count = SUBPIXEL_STEPS * max(math.ceil(max_disparity / SUBPIXEL_STEPS), 1)
    matcher = cv2.StereoSGBM.create(
        numDisparities=disparity_count,
        blockSize=BLOCK_SIZE,
        P1=SMOOTHNESS_PENALTIES[0],
        P2=SMOOTHNESS_PENALTIES[1],
        disp12MaxDiff=1,
        preFilterCap=31,
        uniquenessRatio=10,
        mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
    )
    # OpenCV skips the first `disparity_count` columns.
    left, right = (cv2.copyMakeBorder(image, 0, 0, disparity_count, 0, cv2.BORDER_REPLICATE) for image in (left, right))
    return matcher.compute(left, right)[:, disparity_count:] / np.float32(SUBPIXEL_STEPS)


def _downsample_image(image: np.ndarray, factor: int) -> np.ndarray:
    size = max(image.shape[1] // factor, 1), max(image.shape[0] // factor, 1)
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _estimate_max_disparity(
    left: np.ndarray, right: np.ndarray, left_mask: np.ndarray, right_mask: np.ndarray
) -> float:
    """Return the disparity of the nearest sizeable surface, from a match at a quarter of the resolution."""
    limit = MAX_DISPARITY_FRACTION * left.shape[1]
    left, right = _downsample_image(left, 4), _downsample_image(right, 4)
    left_mask, right_mask = (_downsample_image(mask.astype(np.float32), 4) > 0.99 for mask in (left_mask, right_mask))
    disparity = _match_images(left, right, limit / 4)
    right_disparity = np.where(right_mask, _match_right_image(left, right, limit / 4, 1), -1)
    is_visible = left_mask & (compute_texture(left) > 4 * MIN_TEXTURE)
    is_matched, _ = _check_consistency(disparity * is_visible, right_disparity, 1, MIN_REGION_PIXELS // 2)
    return min(4 * (float((disparity * is_matched).max()) + 3), limit)


def _match_right_image(left: np.ndarray, right: np.ndarray, max_disparity: float, factor: int) -> np.ndarray:
    """Return the (H, W) disparity of `right`, which is matched at a resolution that is lower by `factor`."""
    # Rotating by 180° exchanges the cameras, and reverses the matcher's vertical pass, so its errors differ.
    first, second = (cv2.flip(_downsample_image(image, factor), -1) for image in (right, left))
    disparity = cv2.flip(_match_images(first, second, max_disparity / factor), -1) * (left.shape[1] / first.shape[1])
    return cv2.resize(disparity, left.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


def _check_consistency(
    disparity: np.ndarray, right_disparity: np.ndarray, tolerance: float, min_region_pixels: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of the sizeable regions in which both disparities agree, and their absolute difference."""
    rows, columns = np.indices(disparity.shape, np.float32)
    right_disparity = cv2.remap(right_disparity, columns - disparity, rows, cv2.INTER_NEAREST, borderValue=(-1,))
    difference = np.abs(right_disparity - disparity)
    is_consistent = (disparity > 0) & (right_disparity >= 0) & (difference <= tolerance)
    fixed_point = (disparity * is_consistent * SUBPIXEL_STEPS).astype(np.int16)
    return cv2.filterSpeckles(fixed_point, 0, min_region_pixels, SUBPIXEL_STEPS)[0] > 0, difference


def _compute_local_mean(values: np.ndarray, window_size: int) -> np.ndarray:
    return cv2.blur(values, (window_size, window_size))


def compute_disparity(left: np.ndarray, right: np.ndarray, left_mask: np.ndarray, right_mask: np.ndarray) -> Disparity:
    """Match a rectified pair.

    Args:
        left: The left image, (H, W) uint8.
        right: The right image.
        left_mask: (H, W) bool, the pixels of `left` that may be matched.
        right_mask: The same for `right`.

    Returns:
        The disparities that both images agree on, that have texture, and whose relative deviation is at most
        MAX_RELATIVE_DEVIATION.
    """
    max_disparity = _estimate_max_disparity(left, right, left_mask, right_mask)
    disparity = _match_images(left, right, max_disparity)
    # The right disparity only checks the left one, so half the resolution is enough.
    right_disparity = np.where(right_mask, _match_right_image(left, right, max_disparity, 2), -1)
    is_matched, difference = _check_consistency(
        disparity, right_disparity, MAX_LEFT_RIGHT_DIFFERENCE, MIN_REGION_PIXELS
    )

    weights = is_matched.astype(np.float32)
    coverage = _compute_local_mean(weights, SPREAD_WINDOW_SIZE).clip(1e-6)
    mean = _compute_local_mean(disparity * weights, SPREAD_WINDOW_SIZE) / coverage
    spread = (_compute_local_mean(disparity * disparity * weights, SPREAD_WINDOW_SIZE) / coverage - mean * mean).clip(0)
    hole_fraction, texture = 1 - _compute_local_mean(weights, HOLE_WINDOW_SIZE), compute_texture(left)
    variance: np.ndarray = BASE_VARIANCE + LEFT_RIGHT_WEIGHT * difference**2 + SPREAD_WEIGHT * spread
    variance += HOLE_WEIGHT * hole_fraction**2 + TEXTURE_WEIGHT / texture.clip(MIN_TEXTURE) ** 2

    disparity = np.where(np.abs(mean - disparity) < 1, mean, disparity)  # smooths the subpixel fit's staircase
    relative_variance: np.ndarray = variance / disparity.clip(1e-3) ** 2
    is_reliable = is_matched & left_mask & (texture >= MIN_TEXTURE) & (relative_variance <= MAX_RELATIVE_DEVIATION**2)
    return Disparity(disparity * is_reliable, np.log(relative_variance))
