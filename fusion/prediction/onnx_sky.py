"""`find_sky` with a fixed sequence of operators, for an exported graph."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...specialists.core.cues import PRIOR_SKY_DEPTH
from .masks import MAX_CEILING_DEPTH, MIN_SKY_DEPTH_FRACTION, SKY_GROWTH_FRACTION

BISECTION_STEP_COUNT = 12
SWEEP_DIMS = 2, 3, 2, 3  # the region grows along paths of up to this many straight segments


def find_sky_statically(depth: Tensor, far_depth: Tensor, layout: Tensor | None, prior_depth: Tensor | None) -> Tensor:
    """Return the sky mask, (1, 1, H, W) float32 of 0 and 1. The arguments are those of `find_sky`, with a batch axis.

    It differs from `find_sky` only where a part of the sky is connected to the rest by a winding path.
    """
    sky = torch.zeros_like(depth) if prior_depth is None else (prior_depth >= PRIOR_SKY_DEPTH).float()
    if layout is None:
        return sky
    min_depth = (MIN_SKY_DEPTH_FRACTION * far_depth).clamp(min=MAX_CEILING_DEPTH)
    is_ceiling_or_sky = F.interpolate(layout[:, 1:2], depth.shape[2:], mode="bilinear") > 0.5
    seeds = (is_ceiling_or_sky & (depth > min_depth)).float()
    passable = (depth > SKY_GROWTH_FRACTION * _compute_masked_median(depth, seeds, min_depth)).float()
    for dim in SWEEP_DIMS:
        seeds = torch.maximum(_sweep_seeds(seeds, passable, dim, 1), _sweep_seeds(seeds, passable, dim, -1))
    return torch.maximum(sky, seeds)


def _compute_masked_median(values: Tensor, mask: Tensor, low: Tensor) -> Tensor:
    """Return the median of the `values` where `mask` is 1, which are at least `low`, by bisection."""
    masked_values, high, half_count = values * mask, values.max(), mask.sum() / 2
    for _ in range(BISECTION_STEP_COUNT):
        middle = (low + high) / 2
        is_too_low = (masked_values > middle).float().sum() > half_count
        low, high = torch.where(is_too_low, middle, low), torch.where(is_too_low, high, middle)
    return (low + high) / 2


def _sweep_seeds(seeds: Tensor, passable: Tensor, dim: int, direction: int) -> Tensor:
    """Extend `seeds` along `dim`, forward if `direction` is 1, through each run of `passable` pixels."""
    length = seeds.shape[dim]

    def shift_maps(maps: Tensor, distance: int) -> Tensor:
        remainder = maps.narrow(dim, 0 if direction > 0 else distance, length - distance)
        return F.pad(remainder, (0, 0) * (3 - dim) + (distance, 0)[::direction])

    for distance in (2**exponent for exponent in range((length - 1).bit_length())):
        seeds = torch.maximum(seeds, shift_maps(seeds, distance) * passable)
        passable = passable * shift_maps(passable, distance)  # whether the last 2 * distance pixels are passable
    return seeds
