"""The local stage: each pixel attends to its nearest measurements, which restores detail and calibrates the error."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .guides import squash
from .layers import build_mlp
from .neighbors import Neighbors, gather_points

HEAD_COUNT = 2
POINT_WIDTH, PAIR_WIDTH, PIXEL_WIDTH = 24, 16, 16
SKY_RADIUS = 0.012  # in units of the square root of the image's area. Farther sky pixels ignore a measurement
MIN_SQUARED_DISTANCE = 0.012  # in half neighborhood radii. It bounds the weight of a coincident measurement
# The rows of a pixel's features. Log depth and LOG_STD are the global stage's. A point has two more rows.
X, Y, LOG_DEPTH, LOG_STD, LOG_ERROR, EDGE, SKY, COLOR = 0, 1, 2, 3, 4, 5, 6, slice(7, 10)
MEASURED_LOG_DEPTH, RELIABILITY = 10, 11
ATTRIBUTES = slice(LOG_STD, SKY + 1)
REFERENCE_STD = 0.03  # LOG_STD is relative to it


class LocalInputs(NamedTuple):
    """The inputs of `LocalAttention` for one image. Coordinates and radii are in units of the square root of its area.

    Attributes:
        pixels: (10, CELL_SIZE ** 2, C), the features of each cell's pixels, with the rows named in this module.
        points: (12, N), the features of the measurements.
        point_cells: (N,), the index of each measurement's cell.
        neighbors: The nearest measurements of each cell.
    """

    pixels: Tensor
    points: Tensor
    point_cells: Tensor
    neighbors: Neighbors


def _apply_layer(layer: Any, features: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Apply `layer` along the first axis, and add `offsets`. With cells last, element-wise operations vectorize."""
    bias = layer.bias.reshape(-1, *(1,) * (features.ndim - 1))
    products = (layer.weight @ features.flatten(1)).unflatten(1, features.shape[1:])
    return products.add_(bias if offsets is None else bias + offsets)


def _apply_mlp(mlp: nn.Sequential, features: Tensor, hidden_offsets: Tensor | None = None) -> Tensor:
    hidden_layer, _, output_layer = mlp
    return _apply_layer(output_layer, _apply_layer(hidden_layer, features, hidden_offsets).relu_())


def _compare_features(query: Tensor, points: Tensor, radii: Tensor) -> list[Tensor]:
    """Return the features of the pairs of `query` and `points`, which broadcast.

    The first is the log of the squared distance in half `radii`. Scaling precedes broadcasting, to save time.
    """
    scale = 2 / radii
    dx, dy = scale * query[X] - scale * points[X], scale * query[Y] - scale * points[Y]
    squared_dx = dx * dx
    depth_step = query[LOG_DEPTH] - points[LOG_DEPTH]
    depth_distance = depth_step.abs()
    depth_scale = 3 / (depth_distance + 0.08)
    color_distance = (query[COLOR] - points[COLOR]).abs().sum(0)
    return [
        torch.addcmul(squared_dx + MIN_SQUARED_DISTANCE, dy, dy).log(),
        squared_dx,
        dy,
        depth_step * depth_scale,
        depth_distance * depth_scale,
        0.9 / (color_distance + 0.3),
    ]


def _encode_radii(radii: Tensor) -> Tensor:
    return 0.7 * (radii.clamp(min=0.005) / 0.05).log()


class LocalAttention(nn.Module):
    """Corrects each pixel by a convex combination of the offsets that its nearest measurements imply, and of 0."""

    def __init__(self) -> None:
        super().__init__()
        self.neighbor_layer = nn.Linear(10, 16)
        self.point_head = build_mlp(16 + 9, POINT_WIDTH, PAIR_WIDTH)
        self.pair_head = build_mlp(10, PAIR_WIDTH, 2 * HEAD_COUNT)
        self.pixel_head = build_mlp(4 * HEAD_COUNT + 6, PIXEL_WIDTH, HEAD_COUNT + 2)
        self.transfer_bias = nn.Parameter(torch.linspace(2, -1, HEAD_COUNT))

    def embed_points(self, inputs: LocalInputs, indices: Tensor) -> Tensor:
        """Return (PAIR_WIDTH, M): how the points of `inputs` at `indices`, (M,), agree with their neighbors."""
        points, cells = inputs.points.index_select(1, indices), inputs.point_cells.index_select(0, indices)
        neighbor_indices, tapers, radii = (values.index_select(-1, cells) for values in inputs.neighbors)
        neighbors = gather_points(inputs.points, neighbor_indices)
        residuals = points[MEASURED_LOG_DEPTH] - points[LOG_DEPTH]
        measured_step = squash(points[MEASURED_LOG_DEPTH] - neighbors[MEASURED_LOG_DEPTH], 0.08)
        residual_step = squash(residuals - neighbors[MEASURED_LOG_DEPTH] + neighbors[LOG_DEPTH], 0.04)
        pair_features = _compare_features(points[:, None], neighbors, radii)
        pair_features += [2 * measured_step, 3 * measured_step.abs(), 2 * residual_step, 3 * residual_step.abs()]
        messages = _apply_layer(self.neighbor_layer, torch.stack(pair_features)).relu()
        pooled = (messages * tapers).sum(1) / (tapers.sum(0) + 0.1)
        features = [
            2 * squash(residuals, 0.05),
            3 * squash(residuals.abs(), 0.05),
            3 * squash(residuals.abs(), 0.5),
            2 * points[RELIABILITY] - 2,
            _encode_radii(radii),
        ]
        return _apply_mlp(self.point_head, torch.cat([pooled, torch.stack(features), points[ATTRIBUTES]]))

    def forward(self, pixels: Tensor, points: Tensor, embeddings: Tensor, tapers: Tensor, radii: Tensor) -> Tensor:
        """Refine the pixels of C cells.

        Args:
            pixels: (10, P, C), the features of each cell's P pixels.
            points: (12, K, C), the features of each cell's K neighbors.
            embeddings: (PAIR_WIDTH, K, C), their results of `embed_points`.
            tapers: (K, C), their tapers.
            radii: (C,), the radius of each cell's neighborhood.

        Returns:
            (2, P, C): log metres, and the logarithm of their expected absolute error.
        """
        query, points, tapers = pixels[:, None], points[:, :, None], tapers[:, None]
        features = _compare_features(query, points, radii)
        log_distance = features[0]
        direct_offsets = points[MEASURED_LOG_DEPTH] - query[LOG_DEPTH]
        mismatch = direct_offsets.abs()
        mismatch_scale = 3 / (mismatch + 0.08)
        features += [direct_offsets * mismatch_scale, mismatch * mismatch_scale]
        features += [query[LOG_STD].expand_as(mismatch), (2 * query[EDGE]).expand_as(mismatch)]
        logits, transfer = _apply_mlp(self.pair_head, torch.stack(features), embeddings[:, :, None]).chunk(2)
        # A transfer of 1 adds the point's residual to the pixel, and a transfer of 0 copies the point's depth.
        transfer = (transfer + self.transfer_bias[:, None, None, None]).sigmoid()
        offsets = torch.addcmul(direct_offsets, transfer, query[LOG_DEPTH] - points[LOG_DEPTH])
        weights = (2 * logits - log_distance).clamp(-30.0, 20.0).exp() * (tapers * points[RELIABILITY])
        total_weights = weights.sum(1)
        corrections = (weights * offsets).sum(1) / (total_weights + 1)
        spreads = (weights * (offsets - corrections[:, None]).abs()).sum(1) / (total_weights + 1)

        summary = [
            2 * squash(corrections, 0.05),
            3 * squash(corrections.abs(), 0.1),
            0.5 * (spreads / 0.01 + 0.1).log(),
            0.25 * (total_weights + 0.01).log(),
            pixels[ATTRIBUTES],
            3 * squash((corrections[:1] - corrections[1:]).abs(), 0.03),
            _encode_radii(radii).expand_as(pixels[:1]),
        ]
        mixture_logits, log_gain = _apply_mlp(self.pixel_head, torch.cat(summary)).split([HEAD_COUNT + 1, 1])
        correction = (mixture_logits.softmax(0)[1:] * corrections).sum(0)
        min_log_distance = torch.where(tapers > 0, log_distance, 10.0).amin(0)
        squared_distance = (min_log_distance.exp() - MIN_SQUARED_DISTANCE) * (radii / 2).square()
        sky_falloff = (-(squared_distance / SKY_RADIUS**2).square().clamp(max=30.0)).exp()
        correction = correction * (1 - pixels[SKY] * (1 - sky_falloff))
        log_error = pixels[LOG_STD] + log_gain[0] + math.log(REFERENCE_STD)
        return torch.stack([pixels[LOG_DEPTH] + correction, log_error])
