"""The nearest measurements of each cell, a square of pixels that share one neighbor search."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.geometry.images import Size

CELL_SIZE = 4  # pixels
NEIGHBOR_COUNT = 12
MAX_RADIUS = 0.25  # in units of the square root of the area. A farther point has a taper of 0
PADDING_COORDINATE = -1e5  # beyond any search radius
MAX_EXPORTED_DISTANCE_COUNT = 2**25  # per chunk of the exhaustive search, which bounds its memory


class Neighbors(NamedTuple):
    """The neighbors of C cells in row-major order.

    Attributes:
        indices: (NEIGHBOR_COUNT, C), indices of points.
        tapers: (NEIGHBOR_COUNT, C) weights that fall to 0 at `radii`, so that a change of neighbors leaves no seam.
        radii: (C,), the distance in pixels from the cell's center to the nearest point that is not a neighbor, up to
            MAX_RADIUS.
    """

    indices: Tensor
    tapers: Tensor
    radii: Tensor


def count_cells(size: Size) -> Size:
    """Return the numbers of rows and columns of cells that cover a map of `size`."""
    return math.ceil(size[0] / CELL_SIZE), math.ceil(size[1] / CELL_SIZE)


def split_into_cells(maps: Tensor) -> Tensor:
    """Rearrange `maps`, (F, H, W), to (F, CELL_SIZE ** 2, C). The border is replicated to fill the last cells."""
    channel_count, height, width = maps.shape
    row_count, column_count = count_cells((height, width))
    maps = F.pad(maps[None], (0, -width % CELL_SIZE, 0, -height % CELL_SIZE), mode="replicate")
    cells = maps.reshape(channel_count, row_count, CELL_SIZE, column_count, CELL_SIZE).permute(0, 2, 4, 1, 3)
    return cells.reshape(channel_count, CELL_SIZE**2, row_count * column_count)


def merge_cells(cells: Tensor, size: Size) -> Tensor:
    """Invert `split_into_cells`: rearrange `cells` to maps of `size`."""
    row_count, column_count = count_cells(size)
    maps = cells.reshape(-1, CELL_SIZE, CELL_SIZE, row_count, column_count).permute(0, 3, 1, 4, 2)
    return maps.reshape(-1, row_count * CELL_SIZE, column_count * CELL_SIZE)[:, : size[0], : size[1]]


def find_cell_indices(pixels: Tensor, size: Size) -> Tensor:
    """Return the (N,) index of the cell nearest to each of `pixels`, (N, 2) x and y in a map of `size`."""
    row_count, column_count = count_cells(size)
    columns, rows = ((pixels + 0.5) / CELL_SIZE).floor().unbind(1)
    return (rows.clamp(0.0, row_count - 1.0) * column_count + columns.clamp(0.0, column_count - 1.0)).long()


def find_neighbors(pixels: Tensor, size: Size) -> Neighbors:
    """Find the nearest points of each cell of a map of `size`.

    Args:
        pixels: (N, 2) x and y with N > NEIGHBOR_COUNT. Padding has PADDING_COORDINATE, and gets a taper of 0.
        size: The map's (height, width).
    """
    rows, columns = (
        torch.arange(count, device=pixels.device) * CELL_SIZE + (CELL_SIZE - 1) / 2 for count in count_cells(size)
    )
    centers = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2).reshape(-1, 2)
    if torch.compiler.is_exporting():
        indices = search_exhaustively(pixels, rows, columns)
    else:
        from scipy.spatial import KDTree  # imported lazily: it would slow the start of every `predict`

        tree = KDTree(pixels.cpu().numpy())
        _, tree_indices = tree.query(centers.cpu().numpy(), NEIGHBOR_COUNT + 1, workers=torch.get_num_threads())
        indices = torch.from_numpy(tree_indices).to(pixels.device)
    indices = indices.T.contiguous()
    x, y = gather_points(pixels.T, indices) - centers.T[:, None]
    squared_distances = x.square() + y.square()
    squared_radii = squared_distances[-1].clamp(1.0, MAX_RADIUS**2 * math.prod(size))
    tapers = (1 - squared_distances[:-1] / squared_radii).clamp(min=0.0)
    return Neighbors(indices[:-1], tapers, squared_radii.sqrt())


def search_exhaustively(pixels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return (C, NEIGHBOR_COUNT + 1) sorted indices into `pixels` for the grid of `rows` and `columns`."""
    horizontal, vertical = (columns[:, None] - pixels[:, 0]).square(), (rows[:, None] - pixels[:, 1]).square()
    chunks = vertical.split(max(MAX_EXPORTED_DISTANCE_COUNT // horizontal.numel(), 1))
    distances = ((chunk[:, None] + horizontal).flatten(0, 1) for chunk in chunks)
    return torch.cat([chunk.topk(NEIGHBOR_COUNT + 1, largest=False).indices for chunk in distances])


def gather_points(features: Tensor, indices: Tensor) -> Tensor:
    """Return the columns of `features`, (F, N), at `indices`, (K, C), as (F, K, C)."""
    return features.index_select(1, indices.flatten()).unflatten(1, indices.shape)
