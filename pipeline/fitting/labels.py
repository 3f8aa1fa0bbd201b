"""Labels for edges, normals and layout, derived from dense or sparse ground-truth depth and the intrinsics."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch

from ...common.geometry.images import Intrinsics
from ...common.geometry.tensors import compute_elevation, compute_rays
from ...specialists.core.cues import EDGES, LAYOUT, NORMALS, Cue

LABELED_CUES = {cue.name: cue for cue in (EDGES, NORMALS, LAYOUT)}
MIN_SKY_DEPTH = 500.0  # metres; renderers assign the sky a large finite depth
PLANE_WINDOW_SIGMA = 0.015  # of the Gaussian window, as a fraction of the focal length: about 0.9 degrees
MAX_PLANE_RESIDUAL = 0.03  # relative RMS residual; above it, the window spans two surfaces
MIN_OCCLUSION_STEP = 0.08  # in log depth
MIN_GROUND_DISTANCE = 0.9  # metres below the camera; a nearer horizontal surface can be a table
MIN_CEILING_DISTANCE = 0.4  # metres above the camera


class Label(NamedTuple):
    """The label of one cue for one frame, on the cue's grid.

    Attributes:
        value: float32, (C, h, w).
        valid_mask: bool, (C, h, w).
    """

    value: np.ndarray
    valid_mask: np.ndarray


class _LocalPlanes(NamedTuple):
    normals: np.ndarray  # (3, h, w): unit vectors that face the camera
    is_planar: np.ndarray  # (h, w): where `normals` is valid
    depth: np.ndarray  # (h, w): the fitted depth in metres, or 0 without measurements


def has_labels(cue: Cue) -> bool:
    """Return whether `cue` has the name and the shape of a cue that `derive_labels` covers."""
    return cue.name in LABELED_CUES and cue.has_same_shape(LABELED_CUES[cue.name])


def derive_labels(depth: np.ndarray, intrinsics: Intrinsics) -> dict[str, Label]:
    """Derive the labels of one frame.

    Args:
        depth: Ground-truth depth in metres, with 0 for no measurement, (H, W).
        intrinsics: fx, fy, cx, cy in pixels of `depth`.

    Returns:
        A label for each of `LABELED_CUES`, in the units and axes that the cue declares.
    """
    size = depth.shape[0], depth.shape[1]
    cell_rays = compute_rays(torch.tensor([intrinsics], dtype=torch.float64), size, NORMALS.grid(*size))[0].numpy()
    planes = _fit_local_planes(depth, intrinsics, cell_rays)
    normals_mask = np.broadcast_to(planes.is_planar, planes.normals.shape).copy()
    sky_fraction = _downsample((depth >= MIN_SKY_DEPTH).astype(np.float64), planes.is_planar.shape)
    return {
        "edges": _derive_edges(depth),
        "normals": Label(planes.normals.astype(np.float32), normals_mask),
        "layout": _derive_layout(planes, cell_rays, sky_fraction),
    }


def _downsample(values: np.ndarray, grid_size: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(values, (grid_size[1], grid_size[0]), interpolation=cv2.INTER_AREA)


def _fit_local_planes(depth: np.ndarray, intrinsics: Intrinsics, cell_rays: np.ndarray) -> _LocalPlanes:
    """Fit a plane to `depth`, (H, W), in a Gaussian window around each cell of `cell_rays`, (3, h, w).

    On a plane, inverse depth q is linear in the ray (x, y, 1), with coefficients proportional to the normal. Each fit
    is therefore a weighted linear regression, whose sums are Gaussian blurs. Missing depth has weight 0.
    """
    weight = ((depth > 0) & (depth < MIN_SKY_DEPTH)).astype(np.float64)
    q = weight / np.maximum(depth, 1e-6)
    x, y, _ = compute_rays(torch.tensor([intrinsics], dtype=torch.float64), (depth.shape[0], depth.shape[1]))[0].numpy()
    fx, fy = intrinsics[:2]
    sigma_x, sigma_y = max(PLANE_WINDOW_SIGMA * fx, 1.0), max(PLANE_WINDOW_SIGMA * fy, 1.0)  # pixels
    # Averaging over a 4x4 cell already contributes a variance of 1.25 square pixels.
    cell_sigma_x, cell_sigma_y = (math.sqrt(max(sigma**2 - 1.25, 1.0)) / NORMALS.stride for sigma in (sigma_x, sigma_y))

    def sum_over_window(values: np.ndarray) -> np.ndarray:
        cell_means = _downsample(values, cell_rays.shape[1:])
        return cv2.GaussianBlur(cell_means, (0, 0), cell_sigma_x, sigmaY=cell_sigma_y, borderType=cv2.BORDER_CONSTANT)

    weight_sum = sum_over_window(weight)

    def compute_mean(weighted_values: np.ndarray) -> np.ndarray:
        return sum_over_window(weighted_values) / np.maximum(weight_sum, 1e-12)

    mean_x, mean_y, mean_q = compute_mean(weight * x), compute_mean(weight * y), compute_mean(weight * q)
    cov_xx = compute_mean(weight * x * x) - mean_x * mean_x
    cov_xy = compute_mean(weight * x * y) - mean_x * mean_y
    cov_yy = compute_mean(weight * y * y) - mean_y * mean_y
    cov_xq = compute_mean(weight * x * q) - mean_x * mean_q
    cov_yq = compute_mean(weight * y * q) - mean_y * mean_q
    cov_qq = compute_mean(weight * q * q) - mean_q * mean_q

    has_support = weight_sum > 0.01
    determinant = cov_xx * cov_yy - cov_xy**2
    # Collinear points, such as a single lidar ring, do not determine a plane.
    is_well_posed = has_support & (determinant > 0.02 * (sigma_x / fx * sigma_y / fy) ** 2)
    determinant = np.where(is_well_posed, determinant, 1)
    slope_x = (cov_xq * cov_yy - cov_yq * cov_xy) / determinant
    slope_y = (cov_yq * cov_xx - cov_xq * cov_xy) / determinant
    coefficients = np.stack([slope_x, slope_y, mean_q - slope_x * mean_x - slope_y * mean_y])
    normals = -coefficients / np.maximum(np.linalg.norm(coefficients, axis=0), 1e-12)

    residual_variance = cov_qq - slope_x * cov_xq - slope_y * cov_yq
    is_planar = is_well_posed & (residual_variance < (MAX_PLANE_RESIDUAL * mean_q) ** 2)
    fitted_q = np.where(is_planar, (coefficients * cell_rays).sum(0), mean_q)
    fitted_depth = np.where(has_support & (fitted_q > 0), 1 / np.maximum(fitted_q, 1e-12), 0)
    return _LocalPlanes(normals, is_planar, fitted_depth)


def _derive_edges(depth: np.ndarray) -> Label:
    """Label the nearer pixel of each discontinuity in `depth`, (H, W), that the adjacent slopes do not explain."""
    valid_mask = depth > 0
    inverse_depth: np.ndarray = np.where(valid_mask, 1 / np.maximum(depth, 1e-6), 0).astype(np.float32)
    radius = 2
    point_count = valid_mask.sum()
    covered_area = cv2.dilate(valid_mask.astype(np.uint8), np.ones((9, 9), np.uint8)).sum()
    if 0 < point_count < 0.6 * covered_area:  # sparse depth: interpolate, and measure steps over a larger radius
        point_spacing = math.sqrt(covered_area / point_count)
        density = cv2.GaussianBlur(valid_mask.astype(np.float32), (0, 0), point_spacing / 2)
        inverse_depth = cv2.GaussianBlur(inverse_depth, (0, 0), point_spacing / 2) / np.maximum(density, 1e-9)
        valid_mask = density > 0.1 / point_spacing**2
        radius = math.ceil(1.5 * point_spacing)
    edges_x, valid_x = _find_row_edges(inverse_depth, valid_mask, radius)
    edges_y, valid_y = (mask.T for mask in _find_row_edges(inverse_depth.T, valid_mask.T, radius))
    edges = edges_x | edges_y
    return Label(edges[None].astype(np.float32), (edges | (valid_x & valid_y))[None])


def _find_row_edges(inverse_depth: np.ndarray, valid_mask: np.ndarray, radius: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the discontinuities along each row of `inverse_depth`, (H, W).

    Returns:
        The edge mask, and the mask of pixels whose neighbors within `radius` are all in `valid_mask`. Both are (H, W).
    """
    padding, width = 3 * radius, inverse_depth.shape[1]
    padded = np.pad(inverse_depth, [(0, 0), (padding, padding)], "edge")

    def get_shifted(offset: int) -> np.ndarray:
        return padded[:, padding + offset : padding + offset + width]

    # A step lies between a pixel and its right neighbor. Sensors blur it, so it is measured over `radius` on each side.
    left, right = get_shifted(1 - radius), get_shifted(radius)
    span = 2 * radius - 1
    sign = np.sign(right - left)
    left_slope = sign * (left - get_shifted(1 - radius - span))
    right_slope = sign * (get_shifted(radius + span) - right)
    step_height = np.abs(right - left) - np.maximum(left_slope, right_slope).clip(0)
    min_step_height = -math.expm1(-MIN_OCCLUSION_STEP) * np.maximum(left, right)

    previous_gradient, gradient, next_gradient = (
        sign * (get_shifted(offset + 1) - get_shifted(offset)) for offset in (-1, 0, 1)
    )
    is_steepest = (gradient > previous_gradient) & (gradient >= next_gradient)
    is_window_valid = cv2.erode(valid_mask.astype(np.uint8), np.ones((1, 2 * radius + 1), np.uint8)) > 0
    is_step = is_window_valid & is_steepest & (step_height > min_step_height)

    edges = is_step & (sign < 0)  # the left pixel is nearer
    edges[:, 1:] |= (is_step & (sign > 0))[:, :-1]  # the right pixel is nearer
    return edges, is_window_valid


def _estimate_up_vector(normals: np.ndarray) -> np.ndarray | None:
    """Return the unit vector that most of `normals`, (N, 3), are parallel or orthogonal to, or None if ambiguous."""
    up = np.array([0.0, -1.0, 0.0])
    for tolerance_degrees in (45, 30, 20, 15, 10, 10, 7):
        cosine = np.abs(normals @ up)
        parallel = normals[cosine > math.cos(math.radians(tolerance_degrees))]
        orthogonal = normals[cosine < math.sin(math.radians(tolerance_degrees))]
        eigenvalues, eigenvectors = np.linalg.eigh(orthogonal.T @ orthogonal - parallel.T @ parallel)
        up = eigenvectors[:, 0] * np.sign(eigenvectors[:, 0] @ up)
    # A single wall does not constrain the rotation about its normal, which leaves two equal eigenvalues.
    is_constrained = eigenvalues[1] - eigenvalues[0] > max(0.02 * len(normals), 3)
    return up if is_constrained and up[1] < -0.5 else None


def _derive_layout(planes: _LocalPlanes, cell_rays: np.ndarray, sky_fraction: np.ndarray) -> Label:
    """Label the ground, the ceiling or sky, and the elevation angle. The label is invalid if gravity is ambiguous."""
    normals, is_planar, depth = planes
    value, valid_mask = np.zeros(normals.shape, np.float32), np.zeros(normals.shape, bool)
    up = _estimate_up_vector(normals[:, is_planar].T)
    if up is None:
        return Label(value, valid_mask)
    has_depth = depth > 0
    height = np.tensordot(up, cell_rays * depth, 1)  # metres above the camera
    normal_dot_up = np.tensordot(up, normals, 1)
    height_tolerance = 0.06 + 0.015 * depth
    # The ground (channel 0) is the lowest horizontal surface, and the ceiling (channel 1) the highest.
    for channel, sign, min_distance in (0, -1, MIN_GROUND_DISTANCE), (1, 1, MIN_CEILING_DISTANCE):
        valid_mask[channel] = has_depth | (sky_fraction > 0.5)
        vertical_distance = sign * height
        alignment = -sign * normal_dot_up  # 1 on a horizontal surface that faces the camera
        is_candidate = is_planar & (alignment > 0.9) & (vertical_distance > 0)
        if is_candidate.mean() < 0.005:
            continue
        farthest_distance = np.quantile(vertical_distance[is_candidate], 0.95)
        plane_distance = np.median(vertical_distance[is_candidate & (vertical_distance > farthest_distance - 0.2)])
        is_beyond_plane = has_depth & (vertical_distance > plane_distance + 3 * height_tolerance)
        if is_beyond_plane.mean() > 0.03:
            continue  # the plane is furniture
        is_on_plane = has_depth & (vertical_distance > plane_distance - height_tolerance)
        is_surface = is_on_plane & (~is_planar | (alignment > 0.7))
        value[channel] = is_surface
        valid_mask[channel] &= ~is_surface | (plane_distance > min_distance)
    value[1] = np.maximum(value[1], sky_fraction)
    value[2] = compute_elevation(torch.from_numpy(cell_rays)[None], torch.from_numpy(up)[None])[0, 0].numpy()
    valid_mask[2] = True
    return Label(value, valid_mask)
