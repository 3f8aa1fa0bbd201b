"""`SparseDepthNetwork`: both stages of sparse depth fusion, as one module that can be traced for ONNX."""

import math
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from ...common.geometry.images import Size
from .attention import REFERENCE_STD, LocalAttention, LocalInputs
from .gaussian_process import GaussianProcess, Measurements
from .guides import LOG_DEPTH, LOG_ERROR, SKY, SLOPE, Guides, resize_maps, sample_maps
from .neighbors import (
    NEIGHBOR_COUNT,
    PADDING_COORDINATE,
    Neighbors,
    find_cell_indices,
    find_neighbors,
    gather_points,
    merge_cells,
    split_into_cells,
)

WEIGHTS_PATH = Path(__file__).with_name("weights.safetensors")
MAX_ANCHOR_COUNT = 512  # of the measurements that the Gaussian process is conditioned on
NODE_COUNT = 4096  # of the grid on which the Gaussian process is evaluated
UPSAMPLING_DEPTH_SCALE = 0.05  # the difference in log depth that halves a node's weight for a pixel
# Chunks that fit a CPU's cache. A GPU and an exported graph take larger ones, which only bound memory.
CPU_CHUNK_SIZE, LARGE_CHUNK_SIZE = 256, 8192
MAX_RELATIVE_STD = 100.0


def normalize_points(points: Tensor, image_size: Size) -> Measurements:
    """Convert `points`, (N, 4) u, v, metres and standard deviation in an image of `image_size`, to `Measurements`.

    A row is padding if it is outside the image, or if its depth is not positive and finite.
    """
    positions = (2 * points[:, :2] + 1) / points.new_tensor(image_size[::-1]) - 1
    x, y = positions.unbind(1)
    valid_mask = (x.abs() <= 1) & (y.abs() <= 1) & (points[:, 2] > 0) & (points[:, 2] < 1e30)
    depth = torch.where(valid_mask, points[:, 2], 1.0)
    relative_std = torch.where(valid_mask, points[:, 3] / depth, 0.0).clamp(max=MAX_RELATIVE_STD)
    positions = torch.where(valid_mask[:, None], positions, 0.0)
    return Measurements(positions, depth.log(), relative_std.square(), valid_mask.float())


def compute_dither(pixels: Tensor) -> Tensor:
    """Return (N,) values in (0, 1) for `pixels`, (N, 2). The pixels below any threshold are spread evenly."""
    x, y = (pixels + 0.5).floor().unbind(1)
    # The R2 low-discrepancy sequence in 13-bit fixed point, so that float32 arithmetic is exact in every runtime.
    phase = x * (6185 / 8192) + y * (4667 / 8192)
    return phase - phase.floor() + 0.5 / 8192


def _create_grid(size: Size, device: torch.device) -> Tensor:
    """Return (2, h, w): the x and y in [-1, 1] of the pixel centers of a map of `size`."""
    rows, columns = ((2 * torch.arange(length, device=device) + 1) / length - 1 for length in size)
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"))


def upsample_jointly(values: Tensor, node_log_depth: Tensor, log_depth: Tensor) -> Tensor:
    """Upsample `values`, (F, h, w), bilinearly, except across depth edges.

    Args:
        values: The maps on the grid of nodes.
        node_log_depth: (h, w), the predicted log depth at the nodes.
        log_depth: (H, W), the same at the output's resolution.
    """
    taps = []
    for node_count, length in zip(node_log_depth.shape, log_depth.shape, strict=True):
        coordinates = (torch.arange(length, device=values.device) + 0.5) * (node_count / length) - 0.5
        first = coordinates.floor()
        taps.append([
            (index.clamp(0.0, node_count - 1.0).long(), 1 - (coordinates - index).abs()) for index in (first, first + 1)
        ])  # fmt: skip
    nodes = torch.cat([node_log_depth[None], values]).mT
    sums, total_weights = values.new_zeros(()), values.new_zeros(())
    for column_indices, column_weights in taps[1]:
        columns = nodes.index_select(1, column_indices).mT.contiguous()
        for row_indices, row_weights in taps[0]:
            corner = columns.index_select(1, row_indices)
            dissimilarity = ((corner[0] - log_depth) / UPSAMPLING_DEPTH_SCALE).square()
            weights = row_weights[:, None] * column_weights / (1 + dissimilarity)
            sums, total_weights = sums + weights * corner[1:], total_weights + weights
    return sums / total_weights


def _get_chunk_size(device: torch.device) -> int:
    return CPU_CHUNK_SIZE if device.type == "cpu" and not torch.compiler.is_exporting() else LARGE_CHUNK_SIZE


class SparseDepthNetwork(nn.Module):
    """Fuses measurements with any run's depth. All shapes depend only on the shapes of the inputs."""

    def __init__(self) -> None:
        super().__init__()
        self.gaussian_process, self.attention = GaussianProcess(), LocalAttention()

    @classmethod
    def load(cls, path: Path = WEIGHTS_PATH) -> Self:
        """Return the network with the weights in `path`, on the CPU."""
        with torch.random.fork_rng(devices=[]):  # initialization must not advance the caller's generator
            network = cls()
        network.load_state_dict(load_file(path))
        return network.eval().requires_grad_(False)

    def forward(self, guides: Guides, measurements: Measurements, size: Size, is_metric: bool = True) -> Tensor:
        """Fuse the measurements of one image.

        Args:
            guides: The image's guides.
            measurements: At least one row, which may be padding.
            size: The (H, W) of the result.
            is_metric: Whether the predicted depth is in metres.

        Returns:
            (2, H, W): log metres, and the logarithm of their expected absolute error.
        """
        inputs = self.run_global_stage(guides, measurements, size, is_metric)
        chunk_size = _get_chunk_size(inputs.points.device)
        point_chunks = torch.arange(inputs.points.shape[1], device=inputs.points.device).split(16 * chunk_size)
        embeddings = torch.cat([self.attention.embed_points(inputs, indices) for indices in point_chunks], 1)
        chunks = zip(*(values.split(chunk_size, -1) for values in (inputs.pixels, *inputs.neighbors)), strict=True)
        cells = [
            self.attention(
                pixels, gather_points(inputs.points, indices), gather_points(embeddings, indices), *cell_inputs
            )
            for pixels, indices, *cell_inputs in chunks
        ]
        return merge_cells(torch.cat(cells, 2), size)

    def run_global_stage(
        self, guides: Guides, measurements: Measurements, size: Size, is_metric: bool = True
    ) -> LocalInputs:
        """Apply the Gaussian process, and return the local stage's inputs. The parameters are those of `forward`."""
        anchor_count = min(len(measurements.valid), MAX_ANCHOR_COUNT)
        measurements = Measurements(
            *(F.pad(values, (0, 0) * (values.ndim - 1) + (0, NEIGHBOR_COUNT + 1)) for values in measurements)
        )
        positions = measurements.positions
        pixels = ((positions + 1) * positions.new_tensor(size[::-1]) - 1) / 2
        neighbors = find_neighbors(torch.where(measurements.valid[:, None] > 0, pixels, PADDING_COORDINATE), size)
        point_cells = find_cell_indices(pixels, size)
        # Dividing by the density of points spreads the anchors evenly, and keeps isolated points.
        priority = measurements.valid * neighbors.radii.index_select(0, point_cells).square() / compute_dither(pixels)
        anchors = measurements.select((priority / (1 + measurements.variance / 0.1**2)).topk(anchor_count).indices)

        maps = self._correct_maps(guides, anchors, size, is_metric)
        half_extent = positions.new_tensor(guides.half_extent)
        coordinates = _create_grid(size, positions.device) * half_extent[:, None, None]
        samples = sample_maps(maps, positions)
        reliability = 1 / (1 + measurements.variance / (REFERENCE_STD * samples[:, 1].exp()).square())
        reliability = reliability / (1 + measurements.variance.square())  # no learned weight offsets a huge variance
        points = torch.cat([positions * half_extent, samples, torch.stack([measurements.log_depth, reliability], 1)], 1)
        # With fewer than NEIGHBOR_COUNT measurements, the last neighbors are padding.
        indices, tapers, radii = neighbors
        neighbors = Neighbors(indices[:anchor_count], tapers[:anchor_count], radii / math.sqrt(math.prod(size)))
        return LocalInputs(
            split_into_cells(torch.cat([coordinates, maps])), points.T.contiguous(), point_cells, neighbors
        )

    def _correct_maps(self, guides: Guides, anchors: Measurements, size: Size, is_metric: bool) -> Tensor:
        """Return (8, *size): the rows of `LocalInputs.pixels` from LOG_DEPTH on."""
        posterior = self.gaussian_process.condition(guides, anchors, is_metric)
        half_width, half_height = guides.half_extent
        grid_size = math.ceil(2 * half_height * NODE_COUNT**0.5), math.ceil(2 * half_width * NODE_COUNT**0.5)
        nodes = _create_grid(grid_size, guides.maps.device).flatten(1).T
        chunks = nodes.split(2 * _get_chunk_size(nodes.device))
        moments = torch.cat(
            [torch.stack(self.gaussian_process.predict(guides, posterior, chunk)) for chunk in chunks], 1
        )

        predicted = guides.maps[None, LOG_DEPTH : LOG_DEPTH + 1]
        log_depth = resize_maps(predicted.exp(), size).log()[0, 0]  # as `Prediction.depth` interpolates
        node_log_depth = sample_maps(predicted[0], nodes).reshape(grid_size)
        correction, std = upsample_jointly(moments.unflatten(1, grid_size), node_log_depth, log_depth)
        other_maps = resize_maps(guides.maps[None, LOG_ERROR : SLOPE.start], size)[0]
        sky = other_maps[SKY - LOG_ERROR]
        correction = (1 - sky) * correction + sky * (0.0 if is_metric else posterior.log_scale)
        return torch.cat([torch.stack([log_depth + correction, (std / REFERENCE_STD).log()]), other_maps])
