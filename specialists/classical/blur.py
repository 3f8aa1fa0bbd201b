"""Defocus estimation by gradient ratio: the depth-from-blur cue of the paper's section 7.3.

For a step edge with blur sigma, the peak gradient at Gaussian scale s is proportional to 1 / sqrt(sigma^2 + s^2). The
ratio of the peaks at two scales therefore determines sigma, independently of the edge's contrast.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.geometry.tensors import resample_maps
from ..core.base import CueMap, Images, Specialist
from ..core.cues import Cue

BLUR = Cue(name="blur", channels=1, low=0, high=8, stride=4, description="defocus: a Gaussian's sigma in pixels")

FINE_SCALE, COARSE_SCALE = 1.0, 2.0  # standard deviations of the derivative filters, in pixels
NOISE_GRADIENT = 0.005  # the gradient magnitude of typical noise, in intensity per pixel
# Edges are sparse, so each cell is a weighted mean of a small window, a large window and a prior.
# Each window is (standard deviation in cells, weight, added variance in square pixels).
POOLING_WINDOWS = ((2.0, 1.0, 0.0), (8.0, 0.02, 1.0))
PRIOR_WEIGHT, PRIOR_MEAN, PRIOR_VARIANCE = 1e-5, 2.0, 4.0


def _apply_gaussian(maps: Tensor, scale: float, derivative_dim: int | None = None) -> Tensor:
    """Filter `maps`, (B, C, h, w), with a Gaussian of `scale` pixels, or its derivative along `derivative_dim`."""
    radius = math.ceil(4 * scale)
    offsets = torch.arange(-radius, radius + 1).to(maps)
    kernel = (-offsets.square() / (2 * scale**2)).softmax(0)
    kernel_y, kernel_x = (kernel * offsets / scale**2 if dim == derivative_dim else kernel for dim in (2, 3))
    padded = F.pad(maps.flatten(0, 1)[:, None], (radius,) * 4, mode="replicate")
    filtered_y = F.conv2d(padded, kernel_y.view(1, 1, -1, 1))
    return F.conv2d(filtered_y, kernel_x.view(1, 1, 1, -1)).view(maps.shape)


def _get_neighbors_across_edge(maps: Tensor, is_vertical_edge: Tensor) -> tuple[Tensor, Tensor]:
    """Return the left and right neighbors in `maps` where `is_vertical_edge`, and the upper and lower elsewhere."""
    padded = F.pad(maps, (1, 1, 1, 1), mode="replicate")
    preceding = torch.where(is_vertical_edge, padded[..., 1:-1, :-2], padded[..., :-2, 1:-1])
    following = torch.where(is_vertical_edge, padded[..., 1:-1, 2:], padded[..., 2:, 1:-1])
    return preceding, following


def _compute_sigma(log_ratio: Tensor) -> Tensor:
    """Return the blur in pixels for `log_ratio`, the log of the fine peak gradient divided by the coarse one."""
    squared_ratio_minus_one = (2 * log_ratio).expm1().clamp(min=1e-6)
    sigma_squared = (COARSE_SCALE**2 - FINE_SCALE**2) / squared_ratio_minus_one - FINE_SCALE**2
    return sigma_squared.clamp(0, BLUR.high**2).sqrt()


def _estimate_edge_blur(gray: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Estimate the blur at the edges of `gray`, (B, 1, H, W) in [0, 1].

    Returns:
        A weight that is 0 except at gradient maxima, sigma in pixels, and the variance of sigma. Each is (B, 1, H, W).
    """
    # Channel 0 is the fine scale, and channel 1 the coarse scale.
    gradient_y, gradient_x = (
        torch.cat([_apply_gaussian(gray, scale, dim) for scale in (FINE_SCALE, COARSE_SCALE)], 1) for dim in (2, 3)
    )
    magnitude = torch.hypot(gradient_y, gradient_x).clamp(min=1e-8)
    log_magnitude = magnitude.log()
    is_vertical_edge = gradient_x[:, 1:].abs() > gradient_y[:, 1:].abs()
    preceding, following = _get_neighbors_across_edge(log_magnitude, is_vertical_edge)
    # Non-maximum suppression uses the coarse scale, which is less sensitive to noise.
    is_peak = ((log_magnitude >= preceding) & (log_magnitude >= following))[:, 1:]

    # The log of a Gaussian profile is a parabola, so three samples give its subpixel peak.
    slope = (following - preceding) / 2
    curvature = (2 * log_magnitude - preceding - following).clamp(min=1e-6)
    peak_offset = (slope / curvature).clamp(-1, 1)
    log_peak = log_magnitude + slope * peak_offset - curvature * peak_offset.square() / 2
    log_ratio = log_peak[:, :1] - log_peak[:, 1:]

    coarse_magnitude = magnitude[:, 1:]
    # The constant term models edges that are not ideal steps, and the second term the noise at weak edges.
    log_ratio_std = 0.02 + 0.05 * NOISE_GRADIENT / coarse_magnitude
    sigma_std = (_compute_sigma(log_ratio - log_ratio_std) - _compute_sigma(log_ratio + log_ratio_std)) / 2
    signal_to_noise = (coarse_magnitude - NOISE_GRADIENT / 2).clamp(min=0).div(NOISE_GRADIENT)
    weight = is_peak * signal_to_noise.square().clamp(max=16) / 16
    return weight, _compute_sigma(log_ratio), sigma_std.square()


class Blur(Specialist):
    """Estimates defocus blur.

    It does not distinguish defocus from other soft edges, such as shadows, or the two sides of the focal plane.
    """

    cue = BLUR
    variance = "spread and noise of the edges nearby"
    licence = "no weights"
    source = "no weights"

    def __call__(self, images: Images) -> CueMap:
        weight, sigma, variance = _estimate_edge_blur(images.rgb.mean(1, keepdim=True))
        # The three channels are the weighted moments of sigma of order 0, 1 and 2.
        pixel_moments = weight * torch.cat([torch.ones_like(sigma), sigma, sigma.square() + variance], 1)
        cell_moments = resample_maps(pixel_moments, self.cue.grid(*images.size))
        prior_moments = cell_moments.new_tensor([1, PRIOR_MEAN, PRIOR_MEAN**2 + PRIOR_VARIANCE])
        moments = PRIOR_WEIGHT * prior_moments[:, None, None]
        for scale, window_weight, added_variance in POOLING_WINDOWS:
            window_moments = window_weight * _apply_gaussian(cell_moments, scale)
            window_moments[:, 2] += added_variance * window_moments[:, 0]
            moments = moments + window_moments
        mean, mean_square = (moments[:, 1:] / moments[:, :1]).split(1, 1)
        return CueMap(mean, (mean_square - mean.square()).clamp(min=0.01).log())
