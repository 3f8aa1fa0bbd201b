"""`thirdeye.SparseDepth`: a user's range measurements, and their conversion to validated points."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...common.errors import DataError
from ...common.geometry.images import Box, Size


@dataclass(frozen=True)
class SparseDepth:
    """Range measurements of one image, with their standard deviation.

    Attributes:
        depth: An (H, W) float map of the image's size, or (N, 3) points of u, v and depth. u is the column and v the
            row, with pixel centers at integers. Depth is in metres along the optical axis. A depth that is not
            positive and finite is missing.
        std: The standard deviation in metres: a number, an (H, W) map for a map, or (N,) for points. By default the
            noise is estimated from the measurements.
    """

    depth: ArrayLike
    std: ArrayLike | None = None


type SparseDepthLike = SparseDepth | ArrayLike


def convert_to_points(sparse_depth: SparseDepthLike, image_size: Size, name: object = "the image") -> np.ndarray:
    """Validate `sparse_depth`, and list the measurements that are not missing.

    Args:
        sparse_depth: The measurements, as for `SparseDepth`.
        image_size: The image's (height, width).
        name: The image's name, for error messages.

    Returns:
        (N, 4) float32: u, v, depth and standard deviation, which is 0 if it is not specified.

    Raises:
        DataError: The shape, dtype or standard deviation is invalid.
    """
    if not isinstance(sparse_depth, SparseDepth):
        sparse_depth = SparseDepth(sparse_depth)
    values = _convert_to_array(sparse_depth.depth, f"`sparse_depth` of {name}")
    if values.shape == tuple(image_size):
        if values.dtype.kind != "f":
            raise DataError(
                f"`sparse_depth` of {name} is a map of {values.dtype}, whose unit is unknown. Convert it to float "
                "metres."
            )
        depth = values
        valid_mask = np.isfinite(depth) & (depth > 0)
        rows, columns = np.nonzero(valid_mask)
    elif values.shape[1:] == (3,) or values.shape == (0,):
        values = values.reshape(-1, 3)
        depth = values[:, 2]
        valid_mask = np.isfinite(values).all(1) & (depth > 0)
        columns, rows = values[valid_mask, :2].T
    else:
        raise DataError(
            f"`sparse_depth` must be a map of shape {tuple(image_size)}, like {name}, or (N, 3) points of u, v and "
            f"metres, got shape {values.shape}."
        )
    std = _convert_to_array(0 if sparse_depth.std is None else sparse_depth.std, f"`std` of {name}")
    if std.shape not in ((), depth.shape):
        raise DataError(f"`std` of {name} must be a number or have shape {depth.shape}, got shape {std.shape}.")
    std = np.broadcast_to(std, depth.shape)[valid_mask]
    if not (std >= 0).all():
        raise DataError(f"`std` of {name} must be at least 0 metres for each measurement, got {std.min():g}.")
    return np.stack([columns, rows, depth[valid_mask], std], 1, dtype=np.float32)[np.isfinite(std)]


def _convert_to_array(values: Any, description: str) -> np.ndarray:
    if hasattr(values, "detach"):  # a tensor. This module does not import torch
        values = values.detach().cpu()
        values = (values.float() if values.is_floating_point() else values).numpy()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DataError(f"{description} must be an array of numbers, got rows of different lengths.") from error
    if array.dtype.kind not in "fiu":
        raise DataError(f"{description} must be an array of numbers, got {type(values).__name__} of {array.dtype}.")
    return np.where(np.ma.getmaskarray(values), 0, array) if np.ma.isMaskedArray(values) else array


def select_points_in_box(points: np.ndarray, box: Box) -> np.ndarray:
    """Return the rows of `points`, (N, 4) with u and v first, that lie in `box`, (top, left, height, width)."""
    top, left, height, width = box
    columns, rows = points[:, 0] + 0.5 - left, points[:, 1] + 0.5 - top
    return points[(columns >= 0) & (columns < width) & (rows >= 0) & (rows < height)]
