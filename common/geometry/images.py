"""Sizes, boxes and intrinsics, and resizing between a source frame and the cache's resolution."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from ..errors import ConfigurationError

Size = tuple[int, int]  # height, width
Box = tuple[int, int, int, int]  # top, left, height, width

DEFAULT_FIELD_OF_VIEW = 63  # field of view in degrees along the longer side: a Kinect's, and close to a phone's
MAX_FIELD_OF_VIEW = 140  # degrees; the limit of rectilinear lenses
ASPECT_RATIO_TOLERANCE = 0.02  # relative difference below which two aspect ratios are equal


class Intrinsics(NamedTuple):
    """Focal lengths `fx`, `fy` and principal point `cx`, `cy` in pixels, with pixel centers at integer coordinates."""

    fx: float
    fy: float
    cx: float
    cy: float

    @classmethod
    def from_matrix(cls, matrix: np.ndarray) -> Intrinsics:
        """Return the intrinsics in `matrix`, a (3, 3) camera matrix or a (3, 4) projection matrix."""
        return cls(float(matrix[0, 0]), float(matrix[1, 1]), float(matrix[0, 2]), float(matrix[1, 2]))

    @property
    def matrix(self) -> np.ndarray:
        """The (3, 3) camera matrix."""
        return np.array([[self.fx, 0, self.cx], [0, self.fy, self.cy], [0, 0, 1]])

    @property
    def focal_lengths(self) -> tuple[float, float]:
        """(fx, fy)."""
        return self.fx, self.fy

    @property
    def mean_focal(self) -> float:
        """The geometric mean of `fx` and `fy`."""
        return math.sqrt(self.fx * self.fy)

    @property
    def principal_point(self) -> tuple[float, float]:
        """(cx, cy)."""
        return self.cx, self.cy


def make_centered_intrinsics(size: Size, focal: float | None) -> Intrinsics:
    """Return intrinsics centered in `size`, with `focal` in pixels or, if it is None, the default field of view."""
    focal = focal or max(size) / 2 / math.tan(math.radians(DEFAULT_FIELD_OF_VIEW) / 2)
    return Intrinsics(focal, focal, (size[1] - 1) / 2, (size[0] - 1) / 2)


def compute_field_of_view(side: int, focal: float) -> float:
    """Return the field of view in degrees along `side`, where `side` and `focal` are in pixels."""
    return math.degrees(2 * math.atan(side / 2 / focal))


def check_focal(focal: float | None, size: Size) -> None:
    """Raise ConfigurationError unless `focal` is None or a plausible focal length in pixels for an image of `size`."""
    if focal is None:
        return
    if not 0 < focal < math.inf:
        raise ConfigurationError(
            f"A focal length of {focal} is not possible. `focal` must be positive and finite, in pixels."
        )
    if (angle := compute_field_of_view(max(size), focal)) > MAX_FIELD_OF_VIEW:
        raise ConfigurationError(
            f"A focal length of {focal:g} on an image of {size[0]}x{size[1]} gives a field of view of {angle:.0f}°, "
            "wider than any rectilinear lens. `focal` is in pixels: multiply millimetres by the image's width in "
            "pixels, and divide by the sensor's width in millimetres."
        )


def has_same_aspect_ratio(first: Sequence[int], second: Sequence[int]) -> bool:
    """Return whether the sizes `first` and `second` have the same aspect ratio, within the tolerance."""
    return abs(first[1] / first[0] * second[0] / second[1] - 1) <= ASPECT_RATIO_TOLERANCE


DEFAULT_PIXELS = 288 * 384
MIN_SIDE, MAX_SIDE = 16, 4096


def check_size(size: Size | None) -> None:
    """Raise ConfigurationError if a side of `size` is outside [MIN_SIDE, MAX_SIDE]."""
    if size and not all(MIN_SIDE <= side <= MAX_SIDE for side in size):
        raise ConfigurationError(
            f"`size` is out of range, got {size[0]}x{size[1]}. Each side must be {MIN_SIDE} to {MAX_SIDE} pixels."
        )


def compute_default_size(sizes: list[Size]) -> Size:
    """Return the median aspect ratio of `sizes` at about DEFAULT_PIXELS or fewer, with sides divisible by 16."""
    height, width = sorted(sizes, key=lambda size: size[1] / size[0])[len(sizes) // 2]
    scale = min(1, math.sqrt(DEFAULT_PIXELS / (height * width)))
    height, width = (min(max(round(side * scale / 16) * 16, 32), MAX_SIDE) for side in (height, width))
    return height, width


def resize_intrinsics(intrinsics: Sequence[float], box: Box, size: Size) -> Intrinsics:
    """Return `intrinsics` after cropping the image to `box` and resizing the crop to `size`."""
    fx, fy, cx, cy = map(float, intrinsics)
    top, left, height, width = box
    scale_x, scale_y = size[1] / width, size[0] / height
    return Intrinsics(fx * scale_x, fy * scale_y, (cx - left + 0.5) * scale_x - 0.5, (cy - top + 0.5) * scale_y - 0.5)


def select_interpolation(source: Size, size: Size) -> int:
    """Return OpenCV's interpolation flag for resizing from `source` to `size`."""
    return cv2.INTER_AREA if source[0] >= size[0] and source[1] >= size[1] else cv2.INTER_LINEAR


def crop_and_resize(rgb: np.ndarray, box: Box, size: Size) -> np.ndarray:
    """Crop `rgb`, (H, W, 3), to `box` and resize it to `size`. The result is (3, *size)."""
    top, left, height, width = box
    crop = rgb[top : top + height, left : left + width]
    if crop.shape[:2] != size:
        crop = cv2.resize(crop, size[::-1], interpolation=select_interpolation((height, width), size))
    return np.ascontiguousarray(crop.transpose(2, 0, 1))


def scale_box(box: Box, source: Size, target: tuple[int, ...]) -> Box:
    """Scale `box` from an image of size `source` to a map of size `target` with the same field of view."""
    top, left, height, width = (round(box[i] * target[i % 2] / source[i % 2]) for i in range(4))
    return top, left, height, width


def resize_depth(target: np.ndarray, source: Size, box: Box, size: Size, sparse: bool = False) -> np.ndarray:
    """Crop and resize a depth map with nearest-neighbor sampling: interpolation would create flying pixels.

    Args:
        target: The (H, W) depth map, with 0 for missing values.
        source: The size of the image that `box` refers to.
        box: The crop.
        size: The output size.
        sparse: When downsampling, fill each empty output pixel with the minimum depth that falls in it.

    Returns:
        A depth map of `size`, with the dtype of `target`.
    """
    top, left, height, width = scale_box(box, source, target.shape)
    rows = top + ((np.arange(size[0]) + 0.5) * height / size[0]).astype(int)
    columns = left + ((np.arange(size[1]) + 0.5) * width / size[1]).astype(int)
    if (window := target[top : top + height, left : left + width]).shape == size == (height, width):
        return window.copy()
    resized = target.take(rows, 0).take(columns, 1)
    if sparse and (height > size[0] or width > size[1]):  # nearest-neighbor sampling misses most points
        min_depth = np.full(size, np.inf)
        y, x = window.nonzero()
        cells = ((y + 0.5) * size[0] / height).astype(int), ((x + 0.5) * size[1] / width).astype(int)
        np.minimum.at(min_depth, cells, window[y, x])
        resized = np.where((resized == 0) & (min_depth < np.inf), min_depth, resized).astype(target.dtype)
    return resized


def uncrop_depth(depth: np.ndarray, source: Size, box: Box, size: Size) -> np.ndarray:
    """Paste `depth`, predicted for `box` of an image of size `source`, into an edge-padded map of `size`."""
    top, left, height, width = scale_box(box, source, size)
    resized = cv2.resize(depth, (width, height), interpolation=cv2.INTER_LINEAR)
    return np.pad(resized, [(top, size[0] - top - height), (left, size[1] - left - width)], "edge")


KB_SIZE = (352, 1216)


def compute_kb_crop(size: tuple[int, ...]) -> Box:
    """Return the KITTI benchmark crop of an image of `size`: the bottom 352 rows and the central 1216 columns."""
    height, width = min(size[0], KB_SIZE[0]), min(size[1], KB_SIZE[1])
    return size[0] - height, (size[1] - width) // 2, height, width
