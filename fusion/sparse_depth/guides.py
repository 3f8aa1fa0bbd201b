"""The maps that decide which pixels a measurement corrects: predicted depth, its error, color and context."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.geometry.images import Size
from ...pipeline.cache import Batch

CONTEXT_CHANNEL_COUNT = 32
EDGE_WINDOW_SIZE = 5  # network pixels
SLOPE_STEP = 3  # network pixels on each side of a central difference
REFERENCE_ERROR = 0.1  # LOG_ERROR is relative to it
# The channels of `Guides.maps`.
LOG_DEPTH, LOG_ERROR, EDGE, SKY, COLOR, SLOPE = 0, 1, 2, 3, slice(4, 7), slice(7, 9)


class DepthEstimate(NamedTuple):
    """A run's output for one image, before lens distortion is applied. Each map has its own resolution.

    Attributes:
        log_depth: (1, 1, h, w) log metres, after post-processing.
        relative_error: (1, 1, h, w), the expected absolute error as a fraction of depth.
        sky: (1, 1, h, w) float, 1 in the sky and 0 elsewhere.
        image: (1, 3, h, w) in [0, 1], the network's input.
        context: (1, C, h, w), the context cue. None if the run has none.
    """

    log_depth: Tensor
    relative_error: Tensor
    sky: Tensor
    image: Tensor
    context: Tensor | None

    @classmethod
    def from_arrays(
        cls, log_depth: np.ndarray, relative_error: np.ndarray, sky: np.ndarray, inputs: Batch
    ) -> DepthEstimate:
        """Combine the (h, w) maps `log_depth`, `relative_error` and `sky` with the network's `inputs` for one image."""
        image = inputs["image"]
        log_depth_map, error_map, sky_map = (
            torch.from_numpy(values).to(image)[None, None] for values in (log_depth, relative_error, sky)
        )
        return cls(log_depth_map, error_map, sky_map, image, inputs.get("context"))

    @property
    def size(self) -> Size:
        """The (h, w) of `log_depth`."""
        return self.log_depth.shape[2], self.log_depth.shape[3]


class Guides(NamedTuple):
    """Features of one image, aligned with its distorted pixels.

    Attributes:
        maps: (9, h, w) at the resolution of the predicted depth, with the channels named in this module.
        context: (CONTEXT_CHANNEL_COUNT, h', w'), centered, with a mean squared norm of 1.
        half_extent: Half the image's (width, height), in units of the square root of its area.
    """

    maps: Tensor
    context: Tensor
    half_extent: tuple[float, float]


def squash(values: Tensor, scale: float | Tensor) -> Tensor:
    """Map `values` monotonically to (-1, 1), with `scale` mapped to 0.5."""
    return values / (values.abs() + scale)


def resize_maps(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Resize `maps`, (1, C, h, w), bilinearly to `size`."""
    return maps if tuple(maps.shape[2:]) == tuple(size) else F.interpolate(maps, size, mode="bilinear")


def sample_maps(maps: Tensor, positions: Tensor) -> Tensor:
    """Return (N, C) bilinear samples of `maps`, (C, h, w), at `positions`, (N, 2) x and y in [-1, 1]."""
    return F.grid_sample(maps[None], positions[None, None], padding_mode="border", align_corners=False)[0, :, 0].T


def build_guides(estimate: DepthEstimate, aspect_ratio: float, lens_grid: Tensor | None = None) -> Guides:
    """Compute the guides of one image.

    Args:
        estimate: The run's output.
        aspect_ratio: The image's width over its height.
        lens_grid: (1, 2, h, w): the x and y in [-1, 1] of each distorted pixel in the undistorted image, or None.
    """
    size, network_size = estimate.log_depth.shape[2:], estimate.image.shape[2:]
    half_extent = aspect_ratio**0.5 / 2, aspect_ratio**-0.5 / 2
    log_depth = resize_maps(estimate.log_depth, network_size)
    channels = [
        estimate.log_depth,
        (estimate.relative_error.clamp(min=1e-3) / REFERENCE_ERROR).log(),
        squash(_compute_local_range(log_depth), 0.2),
        estimate.sky,
        estimate.image,
        _compute_slopes(log_depth, half_extent),
    ]
    maps = torch.cat([resize_maps(channel, size) for channel in channels], 1)
    context = _normalize_context(F.avg_pool2d(estimate.image, 8) if estimate.context is None else estimate.context)
    if lens_grid is not None:
        maps, context = _distort_maps(maps, lens_grid), _distort_maps(context, lens_grid)
    return Guides(maps[0], context[0], half_extent)


def _compute_local_range(log_depth: Tensor) -> Tensor:
    extremes, padding = torch.cat([log_depth, -log_depth], 1), EDGE_WINDOW_SIZE // 2
    extremes = F.pad(extremes, (padding,) * 4, mode="replicate")
    for axis in 2, 3:  # several times faster on a CPU than max_pool2d
        length = extremes.shape[axis] - 2 * padding
        extremes = torch.stack([extremes.narrow(axis, start, length) for start in range(EDGE_WINDOW_SIZE)]).amax(0)
    return extremes.sum(1, keepdim=True)


def _compute_slopes(log_depth: Tensor, half_extent: tuple[float, float]) -> Tensor:
    """Return (1, 2, h, w): approximately the x and y of the unit surface normal, relative to the viewing ray."""
    height, width = log_depth.shape[2:]
    step, span = SLOPE_STEP, 2 * SLOPE_STEP
    padded = F.pad(log_depth, (step,) * 4, mode="replicate")
    horizontal = (padded[:, :, step:-step, span:] - padded[:, :, step:-step, :-span]) * (width / half_extent[0])
    vertical = (padded[:, :, span:, step:-step] - padded[:, :, :-span, step:-step]) * (height / half_extent[1])
    slopes = torch.cat([horizontal, vertical], 1) / (2 * span)
    return slopes / (4 + slopes.square().sum(1, keepdim=True)).sqrt()


def _normalize_context(context: Tensor) -> Tensor:
    """Standardize per image. Only distances between its vectors are used, so any specialist's context is valid."""
    context = context[:, :CONTEXT_CHANNEL_COUNT]
    context = context - context.mean((2, 3), keepdim=True)
    context = context / (context.square().sum(1).mean() + 1e-8).sqrt()
    return F.pad(context, (0, 0, 0, 0, 0, CONTEXT_CHANNEL_COUNT - context.shape[1]))


def _distort_maps(maps: Tensor, lens_grid: Tensor) -> Tensor:
    grid = resize_maps(lens_grid, maps.shape[2:]).permute(0, 2, 3, 1)
    return F.grid_sample(maps, grid, padding_mode="border", align_corners=False)
