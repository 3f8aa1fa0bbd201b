"""Projection between a level pinhole camera and an equirectangular panorama centered on its optical axis.

Longitude runs from -pi at the panorama's left edge to pi at its right, and elevation from pi/2 at the top to -pi/2.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.geometry.tensors import resample_maps


def project_to_panorama(rgb: Tensor, intrinsics: Tensor, size: tuple[int, int]) -> Tensor:
    """Project pinhole images into equirectangular panoramas.

    Args:
        rgb: Images, (B, 3, H, W).
        intrinsics: fx, fy, cx, cy in pixels of `rgb`, (B, 4).
        size: The panoramas' height and width in pixels.

    Returns:
        Panoramas, (B, 3, *size), that are 0 outside the camera's field of view.
    """
    row_count, column_count = size
    height, width = rgb.shape[2:]
    angle_below_horizon = ((torch.arange(row_count, device=rgb.device)[:, None] + 0.5) / row_count - 0.5) * math.pi
    longitude = ((torch.arange(column_count, device=rgb.device) + 0.5) / column_count - 0.5) * 2 * math.pi
    x, y = torch.broadcast_tensors(longitude.tan(), angle_below_horizon.tan() / longitude.cos())
    is_in_front = longitude.abs() < math.pi / 2
    columns_per_radian = column_count / (2 * math.pi)

    panoramas = []
    for image, (fx, fy, cx, cy) in zip(rgb, intrinsics.tolist(), strict=True):
        # Downsample to the panorama's angular resolution first, to prevent aliasing.
        downsampled_height = math.ceil(height * min(1, columns_per_radian / fy))
        downsampled_width = math.ceil(width * min(1, columns_per_radian / fx))
        downsampled = resample_maps(image[None], (downsampled_height, downsampled_width))
        grid = torch.stack([(fx * x + cx + 0.5) / width, (fy * y + cy + 0.5) / height], 2) * 2 - 1
        is_visible = is_in_front & (grid.abs() <= 1).all(2)
        colors = F.grid_sample(downsampled, grid[None].clamp(-1, 1), padding_mode="border", align_corners=False)
        panoramas.append(colors * is_visible)
    return torch.cat(panoramas)


def sample_columns(column_values: Tensor, directions: Tensor) -> Tensor:
    """Interpolate a panorama's per-column values at the longitude of each viewing ray.

    Args:
        column_values: Values from the panorama's left edge to its right, (B, C, W).
        directions: Rays with positive z (x right, y down, z forward), (B, 3, h, w).

    Returns:
        The interpolated values, (B, C, h, w).
    """
    grid_x = torch.atan2(directions[:, 0], directions[:, 2]) / math.pi
    grid = torch.stack([grid_x, torch.zeros_like(grid_x)], 3)
    return F.grid_sample(column_values[:, :, None], grid, align_corners=False)
