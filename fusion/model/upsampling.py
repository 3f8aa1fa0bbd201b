"""Upsampling of log depth from 1/4 size, (B, 1, h, w), to full size, (B, 1, 4h, 4w)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

GUIDE_WIDTH = 32
LOGIT_SCALE = 4  # a sharp edge needs large logits, which a short run would not otherwise reach


def upsample_bilinear(log_depth: Tensor) -> Tensor:
    """Upsample `log_depth` by bilinear interpolation."""
    return F.interpolate(log_depth, scale_factor=4, mode="bilinear")


def upsample_guided(
    log_depth: Tensor, guide: Tensor, weights: Tensor | None = None, radius: int = 4, epsilon: float = 1e-3
) -> Tensor:
    """Upsample with the paper's guided filter (Eq. 3).

    Args:
        log_depth: (B, 1, h, w).
        guide: (B, 1, 4h, 4w).
        weights: (B, 1, 4h, 4w): the positive weight of each pixel's squared error. Where they are low, `epsilon`
            dominates and the result is smooth. None weights all pixels by 1.
        radius: The box filter's radius in pixels.
        epsilon: The regularizer that is added to the local variance of `guide`.
    """

    def apply_box_filter(x: Tensor) -> Tensor:
        row_means = F.avg_pool2d(x, (1, 2 * radius + 1), 1, (0, radius), count_include_pad=False)
        return F.avg_pool2d(row_means, (2 * radius + 1, 1), 1, (radius, 0), count_include_pad=False)

    mean_weight = 1 if weights is None else apply_box_filter(weights)

    def compute_local_mean(x: Tensor) -> Tensor:
        return apply_box_filter(x) if weights is None else apply_box_filter(weights * x) / mean_weight

    depth = upsample_bilinear(log_depth)
    mean_guide, mean_depth = compute_local_mean(guide), compute_local_mean(depth)
    covariance = compute_local_mean(guide * depth) - mean_guide * mean_depth
    variance = compute_local_mean(guide * guide) - mean_guide**2
    slope = covariance / (variance + epsilon / mean_weight)
    return apply_box_filter(slope) * guide + apply_box_filter(mean_depth - slope * mean_guide)


class ConvexUpsampler(nn.Module):
    """Predicts each pixel as a convex combination of its four nearest cells, which preserves depth discontinuities.

    Args:
        cell_width: The channel count of the decoder's feature map.
    """

    nearest: Tensor

    def __init__(self, cell_width: int) -> None:
        super().__init__()
        self.cells = nn.Conv2d(cell_width, GUIDE_WIDTH, 1)
        self.image_stem = nn.Conv2d(3, GUIDE_WIDTH, 4, stride=4, bias=False)
        self.steps = nn.Linear(9, GUIDE_WIDTH, bias=False)
        # For each of a cell's 16 pixels, the bilinear weights of the 3x3 neighbors select the four nearest, and
        # initialize the bias.
        pixel_offsets = (torch.arange(4) - 1.5) / 4
        tent = (1 - (pixel_offsets - torch.arange(-1, 2)[:, None]).abs()).clamp(min=0)
        bilinear_weights, nearest = (tent[:, None, :, None] * tent[None, :, None, :]).reshape(9, 16).topk(4, dim=0)
        self.register_buffer("nearest", F.one_hot(nearest.flatten(), 9).float())
        self.weights = nn.Parameter(torch.zeros(4 * 16 + 1, GUIDE_WIDTH))  # the last row weights color distance
        self.bias = nn.Parameter(F.pad(bilinear_weights.log().flatten(), (0, 1)))

    def _unfold_neighbors(self, maps: Tensor) -> Tensor:
        """Return each cell's 3x3 neighborhood, (B, C, 9, h w), in `maps`, (B, C, h, w)."""
        return F.unfold(F.pad(maps, (1, 1, 1, 1), "replicate"), 3).unflatten(1, (-1, 9))

    def _compute_color_distance(self, image: Tensor) -> Tensor:
        """Return the L1 color distance, (B, 4, 16, h w), from each of a cell's pixels to its four nearest cells."""
        pixels = F.pixel_unshuffle(image.contiguous(), 4).unflatten(1, (3, 16))
        # One channel at a time is faster.
        red, green, blue = (
            (self.nearest @ neighbors).unflatten(1, (4, 16)).sub_(channel.flatten(2)[:, None]).abs_()
            for neighbors, channel in zip(
                self._unfold_neighbors(pixels.mean(2)).unbind(1), pixels.unbind(1), strict=True
            )
        )
        return red.add_(green).add_(blue)

    def forward(self, log_depth: Tensor, cells: Tensor, image: Tensor, cue_features: Tensor | int) -> Tensor:
        """Upsample log depth.

        Args:
            log_depth: (B, 1, h, w).
            cells: (B, cell_width, h, w) decoder features.
            image: The (B, 3, 4h, 4w) normalized image.
            cue_features: The (B, GUIDE_WIDTH, h, w) projection of the fine cues, or 0.
        """
        batch_size, _, height, width = log_depth.shape
        neighbors = self._unfold_neighbors(log_depth)[:, 0]
        depth_differences = (10 * (neighbors - log_depth.flatten(2))).detach().tanh()
        features = self.cells(cells) + self.image_stem(image) + cue_features
        hidden = F.relu(features.flatten(2).mT + self.steps(depth_differences.mT))
        with torch.autocast(log_depth.device.type, enabled=False):
            outputs = torch.baddbmm(
                self.bias[:, None], LOGIT_SCALE * self.weights.expand(batch_size, -1, -1), hidden.float().mT
            )
            logits, color_weight = outputs.split([4 * 16, 1], 1)
            # A pixel most likely has the depth of the cell with the most similar color.
            distance = self._compute_color_distance(image)
            weights = logits.unflatten(1, (4, 16)).addcmul(color_weight[:, None], distance, value=-1).softmax(1)
            upsampled = (weights * (self.nearest @ neighbors).view(weights.shape)).sum(1)
        return F.pixel_shuffle(upsampled.view(batch_size, 16, height, width), 4)
