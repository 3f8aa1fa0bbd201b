"""Batched pinhole geometry. Axes are x right, y down and z forward, and pixel centers are at integer coordinates."""

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_rays(intrinsics: Tensor, size: tuple[int, int], grid: tuple[int, int] | None = None) -> Tensor:
    """Compute the viewing ray through the center of each cell of a grid that spans the image.

    Args:
        intrinsics: (B, 4): fx, fy, cx and cy in pixels of the image.
        size: The image's (height, width).
        grid: The output's (h, w). By default, `size`.

    Returns:
        (B, 3, h, w) rays with z = 1, so that a ray multiplied by its depth is the point in metres.
    """
    row_count, column_count = grid or size
    fx, fy, cx, cy = intrinsics[:, :, None, None].unbind(1)
    v = (torch.arange(row_count, device=intrinsics.device)[:, None] + 0.5) * (size[0] / row_count) - 0.5
    u = (torch.arange(column_count, device=intrinsics.device) + 0.5) * (size[1] / column_count) - 0.5
    x, y = torch.broadcast_tensors((u - cx) / fx, (v - cy) / fy)
    return torch.stack([x, y, torch.ones_like(x)], 1)


def mirror_images(images: Tensor, intrinsics: Tensor) -> tuple[Tensor, Tensor]:
    """Return `images`, (B, C, H, W), and their `intrinsics`, (B, 4), flipped horizontally."""
    fx, fy, cx, cy = intrinsics.unbind(1)
    return images.flip(3), torch.stack([fx, fy, images.shape[3] - 1 - cx, cy], 1)


def compute_elevation(directions: Tensor, up: Tensor) -> Tensor:
    """Return the elevation in radians, (B, 1, h, w), of `directions`, (B, 3, h, w), for unit vectors `up`, (B, 3)."""
    sine = (F.normalize(directions, dim=1) * up[:, :, None, None]).sum(1, keepdim=True)
    return sine.clamp(-1 + 1e-6, 1 - 1e-6).asin()


def resample_maps(maps: Tensor, grid: tuple[int, ...]) -> Tensor:
    """Resize `maps`, (B, C, h, w), to `grid`: by average pooling for an integer factor, and otherwise bilinearly."""
    height, width = maps.shape[-2:]
    if (height, width) == tuple(grid):
        return maps
    if height % grid[0] == 0 and width % grid[1] == 0:
        return F.avg_pool2d(maps, (height // grid[0], width // grid[1]))
    return F.interpolate(maps, grid, mode="bilinear", antialias=height > grid[0] or width > grid[1])
