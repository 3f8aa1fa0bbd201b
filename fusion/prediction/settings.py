"""Options for visualizations and point clouds, and the per-input scales derived from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import matplotlib
import numpy as np

from ...common.errors import ConfigurationError
from ...pipeline.media.colormaps import ColorScale, fit_depth_color_scale

DEFAULT_COLORMAP = "magma_r"
DEFAULT_MAX_POINTS = 1_000_000
MAX_PNG16_VALUE = 65534  # some sensors use 65535 for a missing measurement


class OutputSettings(NamedTuple):
    """The settings that all outputs of one photo or video share.

    Attributes:
        color_scale: The colormap and its range in metres.
        gray_range: The depths of white and of black in metres.
        units_per_metre: The scale of the 16-bit depth PNG.
        max_points: The maximum number of points in a point cloud or mesh.
        all_points: Whether a point cloud or mesh keeps the sky and flying pixels.
    """

    color_scale: ColorScale
    gray_range: tuple[float, float]
    units_per_metre: float
    max_points: int
    all_points: bool


@dataclass(frozen=True)
class OutputOptions:
    """The user's options for visualizations and point clouds.

    Attributes:
        colormap: A matplotlib colormap, which runs from near to far.
        range: (near, far) in metres for colors and gray levels. If None, it is fitted to each input.
        max_points: The maximum number of points in a point cloud or mesh.
        all_points: Whether a point cloud or mesh keeps the sky and flying pixels.

    Raises:
        ConfigurationError: An option is invalid.
    """

    colormap: str = DEFAULT_COLORMAP
    range: Sequence[float] | None = None
    max_points: int = DEFAULT_MAX_POINTS
    all_points: bool = False

    def __post_init__(self) -> None:
        if self.colormap not in matplotlib.colormaps:
            raise ConfigurationError(
                f"`colormap` must name a matplotlib colormap, such as 'turbo', 'Spectral' or 'viridis', got "
                f"{self.colormap!r}. The suffix '_r' reverses a colormap."
            )
        if self.range is not None and not (len(self.range) == 2 and 0 < self.range[0] < self.range[1] < math.inf):
            raise ConfigurationError(
                f"`range` must be (near, far) in metres with 0 < near < far, got {tuple(self.range)}."
            )
        if self.max_points < 1:
            raise ConfigurationError(f"`max_points` must be at least 1, got {self.max_points}.")

    def build_settings(self, log_depths: Sequence[np.ndarray], units_per_metre: float) -> OutputSettings:
        """Resolve the options for one input.

        Args:
            log_depths: The input's maps in log metres. If `range` is None, the gray levels span all their values, and
                the colors all but the outliers.
            units_per_metre: The scale of the 16-bit depth PNG.
        """
        depths = [np.exp(log_depth) for log_depth in log_depths]
        color_scale = fit_depth_color_scale(depths)._replace(colormap=self.colormap)
        near, far = float(min(map(np.nanmin, depths))), float(max(map(np.nanmax, depths)))
        if self.range is not None:
            near, far = map(float, self.range)
            color_scale = color_scale._replace(low=near, high=far)
        gray_range = near, max(far, near * 1.0001)  # not empty, even for constant depth
        return OutputSettings(color_scale, gray_range, units_per_metre, self.max_points, self.all_points)


def select_units_per_metre(max_depth: float) -> float:
    """Return the finest 16-bit scale that represents `max_depth` metres: 1000, KITTI's 256, or a power of ten."""
    for units_per_metre in 1000, 256:
        if max_depth * units_per_metre < MAX_PNG16_VALUE:
            return units_per_metre
    return 10 ** math.floor(math.log10(MAX_PNG16_VALUE / max_depth))
