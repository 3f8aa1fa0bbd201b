"""The sparse depth options of `predict`, and reading a depth map for an image."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ...common.errors import ConfigurationError, DataError
from ...common.geometry.images import Size
from ...pipeline.media.depth import read_depth_header
from ...pipeline.media.images import apply_orientation, open_image, read_orientation
from ...pipeline.reading_rules import DatasetOptions, orient_size, read_metres
from ..sparse_depth.points import SparseDepth

# The parameter of `predict` for each parameter that the dataset readers name in their errors.
_PARAMETER_NAMES = {
    "depth_topic": "sparse_depth",
    "depth_scale": "sparse_depth_scale",
    "float_depth_scale": "sparse_depth_scale",
    "depth_range": "sparse_depth_range",
}


@contextmanager
def rename_depth_parameters() -> Iterator[None]:
    """Replace the dataset's parameters in an error's message with their sparse depth equivalents."""
    try:
        yield
    except (ConfigurationError, DataError) as error:
        pattern = f"(?<=`)({'|'.join(_PARAMETER_NAMES)})(?=[`=])"
        error.args = (re.sub(pattern, lambda match: _PARAMETER_NAMES[match[0]], str(error)),)
        raise


@dataclass(frozen=True)
class SparseDepthOptions:
    """The source of range measurements, and how to interpret them.

    Attributes:
        source: A depth map, a directory of depth maps, or the topic of a bag.
        scale: Units per metre, as a dataset's `depth_scale`.
        range: The plausible (minimum, maximum) of the maps in metres, as a dataset's `depth_range`.
        std: The standard deviation in metres, or a percentage of the depth such as "2%". By default it is estimated.
        orientation: The pixels of an image with an EXIF orientation that its map is aligned to, if both would fit.

    Raises:
        ConfigurationError: An option is invalid.
    """

    source: str
    scale: float | None = None
    range: tuple[float, float] | None = None
    std: float | str | None = None
    orientation: Literal["stored", "upright"] | None = None

    def __post_init__(self) -> None:
        if not self.source:
            raise ConfigurationError("`sparse_depth` must be a path or a topic, got an empty string.")
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise ConfigurationError(f"`sparse_depth_scale` must be positive units per metre, got {self.scale:g}.")
        if self.range is not None and not (len(self.range) == 2 and 0 <= self.range[0] < self.range[1] < math.inf):
            raise ConfigurationError(
                f"`sparse_depth_range` must be (min, max) in metres with 0 <= min < max, got {self.range}."
            )
        if self.std is not None and not 0 < self._parse_std() < math.inf:
            raise ConfigurationError(
                f"`sparse_depth_std` must be positive metres, or a percentage of the depth such as 2%, got {self.std}."
            )

    def _parse_std(self) -> float:
        try:
            return float(str(self.std).removesuffix("%"))
        except ValueError:
            return math.nan

    @property
    def dataset_options(self) -> DatasetOptions:
        """The options with which the dataset readers decode depth."""
        return DatasetOptions(depth_scale=self.scale, depth_range=self.range, depth_orientation=self.orientation)

    def add_std(self, measurements: np.ndarray, depth: np.ndarray) -> SparseDepth:
        """Return `measurements`, an (H, W) map or (N, 3) points whose metres are `depth`, with `std`."""
        if self.std is None:
            return SparseDepth(measurements)
        is_relative = str(self.std).endswith("%")
        return SparseDepth(measurements, depth * (self._parse_std() / 100) if is_relative else self._parse_std())


class SparseMap(NamedTuple):
    """A depth file.

    Attributes:
        path: The file.
        options: Its resolved depth scales and its orientation.
        is_sun3d: As for `read_metres`.
    """

    path: Path
    options: DatasetOptions
    is_sun3d: bool = False

    def read_metres(self) -> np.ndarray:
        """Return (H, W) float32 metres. A value that is not positive and finite is missing."""
        with rename_depth_parameters():
            return read_metres(self.path, self.options, self.is_sun3d)

    def read_for_image(self, name: object, size: Size, exif_code: int = 1) -> np.ndarray:
        """Return `read_metres` on the upright pixels of an image.

        Args:
            name: The image's name, for error messages.
            size: Its upright (height, width).
            exif_code: Its EXIF orientation.

        Raises:
            ConfigurationError: The map fits both the stored and the upright image, and no option selects one.
            DataError: The map is unreadable, or has another size.
        """
        depth = self.read_metres()
        codes = {"upright": 1, "stored": 1 if read_depth_header(self.path).has_orientation else exif_code}
        matching_codes = {code for code in codes.values() if orient_size(depth.shape[:2], code) == size}
        if not matching_codes:
            raise DataError(
                f"{self.path} is {depth.shape[0]}x{depth.shape[1]}, but {name} is {size[0]}x{size[1]}. Register the "
                "sparse depth to the image's pixels."
            )
        if len(matching_codes) == 1:
            return apply_orientation(depth, matching_codes.pop())
        if not self.options.depth_orientation:
            raise ConfigurationError(
                f"{name} has EXIF orientation {exif_code}, and {self.path} fits both its stored and its upright "
                "pixels. Set `sparse_depth_orientation='stored'` or `sparse_depth_orientation='upright'`."
            )
        return apply_orientation(depth, codes[self.options.depth_orientation])

    def read_for_photo(self, photo_path: Path, size: Size) -> np.ndarray:
        """Return `read_for_image` for the file `photo_path`, whose upright size is `size`."""
        with open_image(photo_path) as image:
            exif_code = read_orientation(image)
        return self.read_for_image(photo_path, size, exif_code)
