"""Specialists based on OpenCV filters. They need no download, and are far less accurate than learned specialists.

Each computes an ensemble of estimates, at different scales or under different assumptions, and reports its variance.
"""

import cv2
import numpy as np
import torch

from ...common.geometry.tensors import compute_elevation, compute_rays
from ..core.base import CueMap, Images, Specialist
from ..core.cues import EDGES, LAYOUT, NORMALS

GRADIENT_SIGMAS = (1, 2, 4)  # in cells of the cue's grid
# Each is (camera pitch in radians, color tolerance as a squared distance in CIELAB / 100).
LAYOUT_HYPOTHESES = ((-0.1, 0.01), (0.0, 0.03), (0.1, 0.09))


def _compute_gradients(image: np.ndarray, sigma: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the x and y gradients of `image`, normalized so that a step's response is independent of `sigma`."""
    blurred = cv2.GaussianBlur(image, (0, 0), sigma)
    return cv2.Sobel(blurred, -1, 1, 0, scale=sigma / 8), cv2.Sobel(blurred, -1, 0, 1, scale=sigma / 8)


def _compute_squared_distance(lab: np.ndarray, color: np.ndarray) -> np.ndarray:
    difference: np.ndarray = lab - color
    return np.square(difference).sum(2)


def _estimate_layouts(lab: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Return one layout per hypothesis, (N, 3, h, w), from `lab`, (h, w, 3), and the rays `directions`, (3, h, w)."""
    height, width = lab.shape[:2]
    strip_height, margin = max(height // 8, 1), width // 4
    center_columns = lab[:, margin : width - margin]
    ground_color: np.ndarray = np.median(center_columns[-strip_height:], (0, 1))
    ceiling_color: np.ndarray = np.median(center_columns[:strip_height], (0, 1))
    ground_distance, ceiling_distance = (
        _compute_squared_distance(lab, color) for color in (ground_color, ceiling_color)
    )
    estimates = []
    for pitch, tolerance in LAYOUT_HYPOTHESES:
        up = torch.tensor([[0, -np.cos(pitch), np.sin(pitch)]], dtype=torch.float32)
        elevation_angle = compute_elevation(torch.from_numpy(directions)[None], up)[0, 0].numpy()
        ground = (-elevation_angle / 0.2).clip(0, 1) * np.exp(-ground_distance / tolerance)
        ceiling = (elevation_angle / 0.3).clip(0, 1) * np.exp(-ceiling_distance / tolerance)
        estimates.append([ground, ceiling, elevation_angle])
    return np.array(estimates)


class _ClassicalSpecialist(Specialist):
    variance = "disagreement between estimates"
    licence = "as ThirdEye"
    source = "no weights"
    min_variance: float  # added to the variance of the estimates

    def compute_estimates(self, lab: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Compute the ensemble for one image.

        Args:
            lab: The image on the cue's grid, as CIELAB / 100, (h, w, 3).
            directions: The viewing rays on the cue's grid, (3, h, w).

        Returns:
            N estimates of the cue, (N, C, h, w).
        """
        raise NotImplementedError

    def combine_estimates(self, estimates: np.ndarray) -> np.ndarray:
        """Reduce `estimates`, (N, C, h, w), to the cue's value, (C, h, w)."""
        return estimates.mean(0)

    def __call__(self, images: Images) -> CueMap:
        grid_height, grid_width = self.cue.grid(*images.size)
        batch_directions = compute_rays(images.intrinsics, images.size, (grid_height, grid_width)).cpu().numpy()
        batch_rgb = images.rgb.permute(0, 2, 3, 1).cpu().numpy()
        values, variances = [], []
        for rgb, directions in zip(batch_rgb, batch_directions, strict=True):
            resized = cv2.resize(rgb, (grid_width, grid_height), interpolation=cv2.INTER_AREA)
            estimates = self.compute_estimates(cv2.cvtColor(resized, cv2.COLOR_RGB2Lab) / 100, directions)
            values.append(self.combine_estimates(estimates))
            variances.append(estimates.var(0).mean(0, keepdims=True) + self.min_variance)
        return CueMap(torch.from_numpy(np.stack(values)), torch.from_numpy(np.stack(variances)).log())


class ClassicalEdges(_ClassicalSpecialist):
    """Edges from multi-scale color gradients. Object boundaries respond at every scale, and texture does not."""

    cue = EDGES
    min_variance = 1e-3

    def compute_estimates(self, lab: np.ndarray, directions: np.ndarray) -> np.ndarray:
        squared_magnitudes = []
        for sigma in GRADIENT_SIGMAS:
            gradient_x, gradient_y = _compute_gradients(lab, sigma)
            squared_magnitudes.append(np.square(gradient_x).sum(2) + np.square(gradient_y).sum(2))
        return 1 - np.exp(-np.stack(squared_magnitudes)[:, None] / 0.01)


class ClassicalLayout(_ClassicalSpecialist):
    """Layout for a level camera. Ground and ceiling are the pixels that match the bottom and top rows in color."""

    cue = LAYOUT
    min_variance = 0.01

    def compute_estimates(self, lab: np.ndarray, directions: np.ndarray) -> np.ndarray:
        return _estimate_layouts(lab, directions)


class ClassicalNormals(_ClassicalSpecialist):
    """Normals of a horizontal ground and ceiling, and of vertical surfaces elsewhere, tilted by shading gradients."""

    cue = NORMALS
    min_variance = 0.1

    def compute_estimates(self, lab: np.ndarray, directions: np.ndarray) -> np.ndarray:
        ground, ceiling, elevation_angle = _estimate_layouts(lab, directions).mean(0)
        # Three hypotheses for the upward-facing surfaces: none, the ground alone, or everything below the horizon.
        upward_weights = [0 * ground, ground, (-elevation_angle / 0.4).clip(0, 1)]
        downward_weight = ceiling / 4
        log_lightness = np.log(lab[..., 0] + 0.1)
        estimates = []
        for sigma, upward_weight in zip(GRADIENT_SIGMAS, upward_weights, strict=True):
            # With the light near the camera, a normal tilts in the direction of decreasing lightness.
            gradient_x, gradient_y = _compute_gradients(log_lightness, sigma)
            vertical_weight = 1 - np.maximum(upward_weight, downward_weight)
            normal_x = -gradient_x * vertical_weight
            normal_y = downward_weight - upward_weight - gradient_y * vertical_weight
            normals = np.stack([normal_x, normal_y, -vertical_weight - 1e-3])
            estimates.append(normals / np.linalg.norm(normals, axis=0))
        return np.array(estimates)

    def combine_estimates(self, estimates: np.ndarray) -> np.ndarray:
        mean = estimates.mean(0)
        return mean / np.linalg.norm(mean, axis=0)
