"""Masks of the pixels that lie on no surface: the sky, and flying pixels at depth discontinuities."""

import cv2
import numpy as np

from ...common.geometry.images import Size
from ...specialists.core.cues import PRIOR_SKY_DEPTH

MIN_SKY_DEPTH_FRACTION = 0.5  # of the network's maximum depth
SKY_GROWTH_FRACTION = 0.85  # of the sky's median depth. Blur lowers the depth near its boundary
MAX_CEILING_DEPTH = 15.0  # metres. An indoor model predicts ceilings near its maximum depth
MAX_RELATIVE_STEP = 0.05  # the relative depth change between adjacent network pixels of one surface
SLOPE_WINDOW_SIZE = 31  # pixels over which the slope of the local plane is estimated


def find_sky(
    depth: np.ndarray, far_depth: float, layout: np.ndarray | None, prior_depth: np.ndarray | None
) -> np.ndarray:
    """Segment the sky.

    Args:
        depth: (H, W) metres.
        far_depth: The network's maximum depth in metres.
        layout: The layout cue, (3, h, w), if the run has it.
        prior_depth: (H, W) metres from a metric prior, if the model has one.

    Returns:
        (H, W) bool. All False if both `layout` and `prior_depth` are None.
    """
    sky_mask = np.zeros(depth.shape, bool) if prior_depth is None else prior_depth >= PRIOR_SKY_DEPTH
    if layout is not None:
        is_ceiling_or_sky = cv2.resize(layout[1], depth.shape[::-1]) > 0.5
        seed_mask = is_ceiling_or_sky & (depth > max(MIN_SKY_DEPTH_FRACTION * far_depth, MAX_CEILING_DEPTH))
        if seed_mask.any():  # the cue is coarse, so grow the seeds into connected pixels of similar depth
            from scipy.ndimage import binary_propagation  # imported lazily: the import is slow

            sky_mask |= binary_propagation(seed_mask, mask=depth > SKY_GROWTH_FRACTION * np.median(depth[seed_mask]))
    return sky_mask


def find_flying_pixels(log_depth: np.ndarray, size: Size) -> np.ndarray:
    """Return a bool mask of `size`: the pixels that resizing `log_depth` interpolates across a depth edge."""
    height, width = np.minimum(log_depth.shape, size)
    if min(height, width) < 2:
        return np.zeros(size, bool)
    inverse_depth = cv2.resize(np.nan_to_num(np.exp(-log_depth), nan=1e-6), (width, height))
    vertical_steps = _compute_vertical_steps(inverse_depth)
    horizontal_steps = _compute_vertical_steps(inverse_depth.T).T
    edge_mask = np.hypot(vertical_steps, horizontal_steps) > MAX_RELATIVE_STEP
    return edge_mask[_compute_cell_indices(size[0], height)][:, _compute_cell_indices(size[1], width)]


def _compute_cell_indices(output_length: int, input_length: int) -> np.ndarray:
    """Return, for each output pixel of a linear resize, the index of the first of its two input pixels."""
    output_centers = np.arange(output_length) + 0.5
    input_coordinates = output_centers * input_length / output_length - 0.5
    return input_coordinates.astype(int).clip(max=input_length - 2)


def _compute_vertical_steps(inverse_depth: np.ndarray) -> np.ndarray:
    """Return (H - 1, W - 1): the relative vertical depth change in each cell between four pixels.

    A plane's inverse depth has a constant slope. Subtracting it keeps a distant road, which is as steep as many edges.
    """
    from scipy.ndimage import median_filter  # imported lazily: the import is slow

    slope: np.ndarray = np.diff(inverse_depth, axis=0)
    plane_slope = median_filter(slope, (SLOPE_WINDOW_SIZE, 1))
    magnitude: np.ndarray = np.abs(slope)
    plane_deviation: np.ndarray = np.abs(slope - plane_slope)
    residual: np.ndarray = np.minimum(magnitude, plane_deviation)
    farther_inverse_depth: np.ndarray = np.minimum(inverse_depth[1:], inverse_depth[:-1])
    steps: np.ndarray = residual / farther_inverse_depth
    return np.maximum(steps[:, 1:], steps[:, :-1])
