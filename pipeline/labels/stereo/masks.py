"""Regions of an image in which stereo matching only extrapolates from their borders: the sky and textureless areas."""

import cv2
import numpy as np

TEXTURE_WINDOW_SIZE = 15
MIN_TEXTURE = 0.25  # gray levels per pixel; about the quantization noise of an 8-bit image
MAX_SKY_GRADIENT = 1.5  # gray levels per pixel
MIN_SKY_FRACTION = 0.002  # of the image, for a region at the top border
SKY_BRIGHTNESS_PERCENTILE = 60  # of the image, which the sky's mean exceeds
SKY_MARGIN = 2  # pixels; the gradient filter keeps a smooth region this far from its border


def compute_texture(gray: np.ndarray) -> np.ndarray:
    """Return the local RMS of the horizontal gradient of `gray`, (H, W) uint8, in gray levels per pixel."""
    gradient = cv2.Sobel(gray, cv2.CV_32F, 1, 0, scale=1 / 8)
    return np.sqrt(cv2.blur(gradient * gradient, (TEXTURE_WINDOW_SIZE, TEXTURE_WINDOW_SIZE)).clip(0))


def find_sky(gray: np.ndarray) -> np.ndarray:
    """Return the (H, W) bool mask of the sky in the upright image `gray`, (H, W) uint8.

    The sky is each bright, smooth region at the top border, and the equally bright ones in the same rows, which wires
    and branches separate from it. A blank ceiling also qualifies, and cannot be matched either.
    """
    x_gradient, y_gradient = (cv2.Sobel(gray, cv2.CV_32F, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    is_smooth = (cv2.magnitude(x_gradient, y_gradient) < MAX_SKY_GRADIENT).astype(np.uint8)
    is_smooth = cv2.erode(is_smooth, np.ones((3, 3), np.uint8))  # cuts the leaks through gaps in an edge
    _, regions, statistics, _ = cv2.connectedComponentsWithStats(is_smooth, connectivity=4)
    _, tops, _, heights, areas = statistics.T
    brightness: np.ndarray = np.bincount(regions.ravel(), gray.ravel(), len(areas)) / areas.clip(1)
    is_bright = brightness >= np.percentile(gray[::4, ::4], SKY_BRIGHTNESS_PERCENTILE)
    is_seed = is_bright & (tops == 0) & (areas > MIN_SKY_FRACTION * gray.size)
    is_seed[0] = False  # region 0 is the background
    if not is_seed.any():
        return np.zeros(gray.shape, bool)
    is_sky = is_seed | ((brightness >= 0.9 * brightness[is_seed].min()) & (tops < heights[is_seed].max()))
    is_sky[0] = False
    kernel = np.ones((2 * SKY_MARGIN + 1,) * 2, np.uint8)
    return cv2.dilate(is_sky.astype(np.uint8)[regions], kernel) > 0
