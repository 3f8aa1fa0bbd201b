"""Semi-dense depth of a keyframe, from optical flow to other keyframes whose poses are known.

Each neighbor is first warped by the depth interpolated from the sparse points, so that the remaining flow is small
and patches have the same scale in both images. A pixel is kept where two neighbors give the same depth.
"""

from collections.abc import Mapping
from typing import NamedTuple

import cv2
import numpy as np
from scipy.spatial import KDTree

from ....common.geometry.calibration import Calibration
from ....common.geometry.images import Intrinsics, Size
from .reconstruction import SubModel

MAX_LOG_DEVIATION = 0.08  # of a label's depth
# For each neighbor: the median parallax in radians, and the side (1 is behind the keyframe, where more of it is seen).
NEIGHBOR_TARGETS = ((0.012, 1), (0.025, 1))
BASE_LOG_DEVIATION = 0.025  # from errors of pose and scale, and from windows that span a depth edge
MIN_POINTS = 15  # per keyframe
MAX_EPIPOLAR_ERROR = 0.5  # pixels of the label
MIN_CORRELATION = 0.7
MAX_LOG_DIFFERENCE = 0.06  # between the depths from the two neighbors
FLOW_DEVIATION = 0.15  # pixels of the label, where texture is strong
INTENSITY_DEVIATION = 0.5  # gray levels; the noise of a patch's mean
NOISE_VARIANCE = 0.3  # squared gray levels
_WINDOW = (7, 7)


class _InverseDepth(NamedTuple):
    value: np.ndarray  # (H, W), 0 where the match is rejected
    variance: np.ndarray  # (H, W)


def list_matchable_keyframes(model: SubModel) -> list[int]:
    """Return the keyframes of `model` that observe enough points to be labelled."""
    return np.flatnonzero(np.bincount(model.observations[:, 0]) >= MIN_POINTS).tolist()


def select_neighbors(model: SubModel, keyframe: int) -> list[int]:
    """Return the keyframes of `model` that share points with `keyframe` and best fit NEIGHBOR_TARGETS."""
    point_indices = model.get_point_indices(keyframe)
    observing_keyframes, shared_indices = model.observations[np.isin(model.observations[:, 1], point_indices)].T
    rays: np.ndarray = model.points[shared_indices] - model.centers[keyframe]
    other_rays: np.ndarray = model.points[shared_indices] - model.centers[observing_keyframes]
    angles = np.arctan2(np.linalg.norm(np.cross(rays, other_rays), axis=1), (rays * other_rays).sum(1))
    candidates, shared_counts = np.unique(observing_keyframes[observing_keyframes != keyframe], return_counts=True)
    parallaxes = np.array([np.median(angles[observing_keyframes == candidate]) for candidate in candidates]) + 1e-9
    sides = np.sign((model.centers[keyframe] - model.centers[candidates]) @ model.rotations[keyframe][2])
    weights, neighbors = shared_counts.astype(float), []
    for parallax, side in NEIGHBOR_TARGETS[: len(candidates)]:
        scores = weights * np.minimum(parallaxes / parallax, np.sqrt(parallax / parallaxes)) * (2 + (sides == side))
        neighbors.append(int(candidates[best := scores.argmax()]))
        weights[best] = 0
    return neighbors


def compute_depth(
    model: SubModel, keyframe: int, images: Mapping[int, np.ndarray], valid_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the depth of a keyframe at half the working size.

    Args:
        model: The sub-model.
        keyframe: The keyframe's index in `model`.
        images: The working images of `keyframe` and of its neighbors, by index in `model`.
        valid_mask: (H, W) uint8, nonzero where the images have content.

    Returns:
        The depth in the unit of `model`, or 0 where it is unknown, and the variance of its logarithm. Both are (H, W)
        float32.
    """
    height, width = images[keyframe].shape
    size = height // 2, width // 2
    camera = Calibration(intrinsics=Intrinsics.from_matrix(model.matrix), size=(height, width)).resize_to(size)
    reduced_images = {
        index: cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA) for index, image in images.items()
    }
    points, point_variances = model.compute_camera_points(keyframe)
    pixels = camera.project(points)
    initial_inverse_depth = _interpolate_points(pixels, 1 / points[:, 2], size)

    matches = [
        _match_neighbor(model, (keyframe, neighbor), reduced_images, camera, initial_inverse_depth)
        for neighbor in images
        if neighbor != keyframe
    ]
    weight_sum, weighted_sum = np.full(size, 1e-20, np.float32), np.zeros(size, np.float32)
    for match in matches:
        is_close = [np.abs(match.value - other.value) < MAX_LOG_DIFFERENCE * match.value for other in matches]
        weight = (np.sum(is_close, 0) >= 2) / match.variance  # a match is close to itself
        weight_sum += weight
        weighted_sum += weight * match.value
    depth: np.ndarray = weight_sum / np.maximum(weighted_sum, 1e-20)
    variance: np.ndarray = depth**2 / weight_sum + BASE_LOG_DEVIATION**2
    is_valid = (weighted_sum > 0) & (variance < MAX_LOG_DEVIATION**2)
    is_valid &= _average(cv2.resize(valid_mask, size[::-1]).astype(np.float32)) > 0.99
    is_valid &= _average(is_valid.astype(np.float32)) > 0.5  # isolated pixels agree by chance
    depth, variance = np.where(is_valid, depth, 0), np.where(is_valid, variance, 1)

    columns, rows = np.rint(pixels).astype(int).clip(0, (size[1] - 1, size[0] - 1)).T
    is_added = (point_variances < MAX_LOG_DEVIATION**2) & ~is_valid[rows, columns]
    index = rows[is_added], columns[is_added]
    depth[index], variance[index] = points[is_added, 2], point_variances[is_added] + BASE_LOG_DEVIATION**2
    return depth.astype(np.float32), variance.astype(np.float32)


def _interpolate_points(pixels: np.ndarray, values: np.ndarray, size: Size) -> np.ndarray:
    """Return a smooth (H, W) map from `values` at `pixels`, (N, 2), that ignores single outliers."""
    grid_size = max(size[0] // 8, 1), max(size[1] // 8, 1)
    rows, columns = np.indices(grid_size) + 0.5
    grid = np.dstack([columns * size[1] / grid_size[1], rows * size[0] / grid_size[0]])
    # Depth changes faster down an image than across it, as on the ground.
    _, indices = KDTree(pixels * (1, 2)).query(grid * (1, 2), k=5)
    coarse_map = cv2.GaussianBlur(np.median(values[indices], 2).astype(np.float32), (0, 0), 1.5)
    return cv2.resize(coarse_map, size[::-1], interpolation=cv2.INTER_LINEAR)


def _average(values: np.ndarray) -> np.ndarray:
    return cv2.blur(values, _WINDOW)


def _match_neighbor(
    model: SubModel,
    pair: tuple[int, int],
    images: Mapping[int, np.ndarray],
    camera: Calibration,
    initial_inverse_depth: np.ndarray,
) -> _InverseDepth:
    """Return the inverse depth of the first keyframe of `pair`, triangulated with the second."""
    keyframe, neighbor = pair
    image, neighbor_image = images[keyframe], images[neighbor]
    rows, columns = np.indices(image.shape, np.float32)
    # A pixel p of inverse depth d is at H p + d e in the neighbor, in homogeneous coordinates.
    world_to_pixels = camera.matrix @ model.rotations[neighbor]
    homography = world_to_pixels @ model.rotations[keyframe].T @ np.linalg.inv(camera.matrix)
    ex, ey, ez = (world_to_pixels @ (model.centers[keyframe] - model.centers[neighbor])).tolist()
    hx, hy, hz = (a * columns + b * rows + c for a, b, c in homography.tolist())

    def project_pixels(inverse_depth: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        z = np.maximum(hz + inverse_depth * ez, 1e-3)
        return (hx + inverse_depth * ex) / z, (hy + inverse_depth * ey) / z, z

    def sample_bilinear(values: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return cv2.remap(values, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)

    initial_x, initial_y, _ = project_pixels(initial_inverse_depth)
    flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    flow_estimator.setFinestScale(0)
    flow_estimator.setVariationalRefinementIterations(0)
    warped_image = sample_bilinear(neighbor_image, initial_x, initial_y)
    flow = flow_estimator.calc(image, warped_image, None)
    x, y = (sample_bilinear(values, columns + flow[..., 0], rows + flow[..., 1]) for values in (initial_x, initial_y))

    # The least-squares solution of (hx + d ex, hy + d ey) = (x, y) (hz + d ez).
    line_x, line_y = ex - x * ez, ey - y * ez
    squared_length: np.ndarray = line_x**2 + line_y**2 + 1e-12
    inverse_depth: np.ndarray = (line_x * (x * hz - hx) + line_y * (y * hz - hy)) / squared_length
    projected_x, projected_y, z = project_pixels(inverse_depth)
    is_valid = np.hypot(projected_x - x, projected_y - y) < MAX_EPIPOLAR_ERROR
    is_valid &= (np.minimum(x, y) > 0) & (x < image.shape[1] - 1) & (y < image.shape[0] - 1)
    intensities = image.astype(np.float32)
    matched_intensities = sample_bilinear(neighbor_image.astype(np.float32), projected_x, projected_y)
    is_valid &= _compute_correlation(intensities, matched_intensities) > MIN_CORRELATION

    # Only the gradient along the epipolar line determines depth.
    gradient_x, gradient_y = (cv2.Sobel(intensities, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
    gradient_energy = _average((gradient_x * line_x + gradient_y * line_y) ** 2 / squared_length)
    pixel_variance: np.ndarray = FLOW_DEVIATION**2 + INTENSITY_DEVIATION**2 / (np.abs(gradient_energy) + 1e-6)
    variance: np.ndarray = pixel_variance * z**2 / squared_length
    return _InverseDepth(np.where(is_valid, inverse_depth, 0), variance)


def _compute_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the normalized cross-correlation of each window. It is near 0 where a window has no texture."""
    first_mean, second_mean = _average(first), _average(second)
    first_variance, second_variance = _average(first**2) - first_mean**2, _average(second**2) - second_mean**2
    covariance = _average(first * second) - first_mean * second_mean
    return covariance / np.sqrt((first_variance + NOISE_VARIANCE) * (second_variance + NOISE_VARIANCE))
