"""Fuses a prior's fine detail with the network's metric scale. Maps are (B, 1, H, W), and depth is in log metres.

The prior is aligned to metric scale, and its residual to the network's depth is split into frequency bands: the mean,
two Gaussian blurs and the remainder. Each band is added with a blend weight. Where the two disagree over a wide
region, the result is the network's depth.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...specialists.core.cues import PRIOR_SKY_DEPTH

GRID_CELL_COUNT = 48 * 64  # of the grid on which the prior and the network are compared
BROAD_SIGMA, MEDIUM_SIGMA = 0.25, 0.08  # as fractions of the geometric mean of the image's sides
MIN_REGION_WIDTH = 7  # cells. The network is unreliable on narrower structures, so the prior is kept there
MAX_DEPTH_RATIO = 3.0  # the maximum ratio of the prior's depth to the network's farthest depth
# Before fitting: the network's mean, half of its broad band and none of its detail.
DEFAULT_BLEND_WEIGHTS, DEFAULT_TOLERANCE = (1.0, 0.5, 0.0, 0.0), 0.7


class Decomposition(NamedTuple):
    """The maps that `blend_depths` combines, at the prior's size."""

    prior: Tensor  # in log metres
    bands: Tensor  # (B, 3, H, W): the mean, broad and medium bands of `network` minus `prior`
    network: Tensor  # in log metres
    gate: Tensor  # 1 where the network's depth replaces the prior
    sky: Tensor  # 1 where the prior is at infinity


def blend_depths(maps: Decomposition, blend_weights: Tensor) -> Tensor:
    """Return the log depth of `maps` with `blend_weights`, (4,): the network's weight in each band and the rest."""
    corrected = maps.prior + (maps.bands * blend_weights[:3, None, None]).sum(1, keepdim=True)
    gate = (blend_weights[3] + (1 - blend_weights[3]) * maps.gate) * (1 - maps.sky)
    return corrected + gate * (maps.network - corrected)


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum((2, 3), keepdim=True) / (weights.sum((2, 3), keepdim=True) + 1e-12)


def _blur(values: Tensor, weights: Tensor, relative_sigma: float) -> Tensor:
    """Apply a weighted Gaussian blur. The result tends to zero far from any nonzero weight."""
    sigma = relative_sigma * math.sqrt(values.shape[2] * values.shape[3])
    axes = (torch.arange(side, device=values.device) / sigma for side in values.shape[2:])
    kernel_y, kernel_x = ((-((axis[:, None] - axis) ** 2) / 2).softmax(1) for axis in axes)
    return kernel_y @ (values * weights) @ kernel_x.T / (kernel_y @ weights @ kernel_x.T + 1e-3)


def _dilate(values: Tensor, kernel_size: int) -> Tensor:
    return F.max_pool2d(values, kernel_size, 1, kernel_size // 2)


def _downsample(maps: Tensor, grid_size: tuple[int, int]) -> Tensor:
    """Average 16 samples per cell, so that the cost does not depend on the image's size."""
    return F.avg_pool2d(F.interpolate(maps, (4 * grid_size[0], 4 * grid_size[1]), mode="bilinear"), 4)


class Refinement(nn.Module):
    """Refines the network's depth with a prior.

    Args:
        kind: The `prior` field of the cue: "metres" or "inverse".
    """

    shares: Tensor  # (4,): the blend weights
    tolerance: Tensor  # the log-depth residual at which the gate is 0.5

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.register_buffer("shares", torch.tensor(DEFAULT_BLEND_WEIGHTS))
        self.register_buffer("tolerance", torch.tensor(DEFAULT_TOLERANCE))

    def forward(self, log_depth: Tensor, prior: Tensor) -> Tensor:
        """Return the network's `log_depth` refined with the cue values `prior`, at the size of `prior`."""
        return blend_depths(self.decompose_depths(log_depth, prior), self.shares)

    def decompose_depths(self, log_depth: Tensor, prior: Tensor) -> Decomposition:
        """Align `prior` to `log_depth`, and split their residual into bands. The two may differ in size."""
        grid_height = math.sqrt(log_depth.shape[2] / log_depth.shape[3] * GRID_CELL_COUNT)
        grid_size = math.ceil(grid_height), math.ceil(GRID_CELL_COUNT / grid_height)
        network_log_depth = F.interpolate(log_depth, prior.shape[2:], mode="bilinear")
        log_max_depth = log_depth.amax((2, 3), keepdim=True) + math.log(MAX_DEPTH_RATIO)
        if self.kind == "metres":
            sky_mask, hole_mask = (prior >= PRIOR_SKY_DEPTH).float(), (prior <= 0).float()
        else:  # relative models clip inverse depth at zero, for the sky or the farthest surface
            sky_mask = (prior.abs() <= 1e-4 * prior.amax((2, 3), keepdim=True)).float()
            hole_mask = torch.zeros_like(prior)
        valid_mask = (1 - sky_mask) * (1 - hole_mask)
        weights = valid_fraction = _downsample(valid_mask, grid_size)

        def average_valid_pixels(maps: Tensor) -> Tensor:
            return _downsample(maps * valid_mask, grid_size) / (valid_fraction + 1e-9)

        prior_cells, target_cells = average_valid_pixels(prior), average_valid_pixels((-network_log_depth).exp())
        for _ in range(2):  # the second iteration excludes the cells that the first one gated
            prior_log_depth = self._convert_to_log_depth(prior, prior_cells, target_cells, weights, log_max_depth)
            residual = average_valid_pixels(network_log_depth - prior_log_depth)
            mean = _compute_weighted_mean(residual, weights)
            broad_band = _blur(residual - mean, weights, BROAD_SIGMA)
            # A morphological opening keeps wide regions with their outlines, and removes narrow ones.
            eroded = -_dilate(-(residual - mean - broad_band).abs(), MIN_REGION_WIDTH)
            opened = _dilate(eroded, MIN_REGION_WIDTH + 2)
            gate = (2 * opened / self.tolerance - 1.5).clamp(0, 1)
            weights = valid_fraction * (1 - gate)
        medium_band = _blur(residual - mean - broad_band, weights, MEDIUM_SIGMA)
        stacked = torch.cat([mean.expand_as(broad_band), broad_band, medium_band, gate], 1)
        stacked = F.interpolate(stacked, prior.shape[2:], mode="bilinear")
        gate = torch.maximum(stacked[:, 3:], hole_mask)
        return Decomposition(prior_log_depth, stacked[:, :3], network_log_depth, gate, sky_mask)

    def _convert_to_log_depth(
        self, prior: Tensor, prior_cells: Tensor, target_cells: Tensor, weights: Tensor, log_max_depth: Tensor
    ) -> Tensor:
        """Return `prior` in log metres.

        An inverse prior gets the scale and shift that align `prior_cells` with `target_cells`, the network's inverse
        depth.
        """
        if self.kind == "metres":
            return torch.where(prior < PRIOR_SKY_DEPTH, prior.clamp(min=1e-3).log(), log_max_depth)
        weights = weights / (target_cells + 1e-6)  # so that near surfaces do not dominate
        prior_mean = _compute_weighted_mean(prior_cells, weights)
        target_mean = _compute_weighted_mean(target_cells, weights)
        # Match the mean absolute deviations. Least squares would flatten the prior where the network is inaccurate.
        prior_deviation = _compute_weighted_mean((prior_cells - prior_mean).abs(), weights)
        target_deviation = _compute_weighted_mean((target_cells - target_mean).abs(), weights)
        scale = target_deviation / (prior_deviation + 1e-12)
        inverse_depth = scale * (prior - prior_mean) + target_mean
        min_inverse_depth = (-log_max_depth).exp()
        return -(min_inverse_depth + F.softplus(inverse_depth / min_inverse_depth - 1, 4) * min_inverse_depth).log()
