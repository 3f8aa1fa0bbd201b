"""The patterns in which `eval --sparse-depth` draws measurements from a depth map."""

import re
from typing import NamedTuple, Self

import numpy as np

from ...common.errors import ConfigurationError
from ...common.geometry.calibration import Calibration

LIDAR = "lidar"  # a pattern, and the cache's ground truth layer that it reads
BEAM_HALF_WIDTH = 0.2  # degrees: half the spacing of the beams of KITTI's lidar
ELEVATION_PERCENTILES = 0.5, 99.5  # of the measured pixels, between which the lines are spaced
MAX_LINE_COUNT = 128


class Pattern(NamedTuple):
    """A `kind` of pattern, "random", "lines" or "lidar", with its number of points or lines, `quantity`."""

    kind: str
    quantity: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the pattern `text`, or raise ConfigurationError unless it is "random:N", "lines:N" or "lidar"."""
        if text == LIDAR:
            return cls(LIDAR)
        match = re.fullmatch(r"(random|lines):([1-9][0-9]{0,8})", str(text))
        if not match or (match[1] == "lines" and int(match[2]) > MAX_LINE_COUNT):
            raise ConfigurationError(
                f"`sparse_depth` must be 'random:N' with N >= 1, 'lines:N' with N from 1 to {MAX_LINE_COUNT}, or "
                f"{LIDAR!r}, got {text!r}."
            )
        return cls(match[1], int(match[2]))

    def __str__(self) -> str:
        return self.kind if self.kind == LIDAR else f"{self.kind}:{self.quantity}"

    def select_pixels(
        self, valid_mask: np.ndarray, calibration: Calibration, generator: np.random.Generator
    ) -> np.ndarray:
        """Return the bool mask of the measured pixels.

        Args:
            valid_mask: (H, W) bool, the pixels that have a depth.
            calibration: The camera, in pixels of `valid_mask`.
            generator: The source of randomness.
        """
        indices = np.flatnonzero(valid_mask)
        if self.kind == "random":
            indices = generator.choice(indices, min(self.quantity, len(indices)), replace=False)
        elif self.kind == "lines" and len(indices):
            rows, columns = np.divmod(indices, valid_mask.shape[1])
            x, y, _ = calibration.unproject_pixels(np.column_stack([columns, rows])).T
            elevations = np.degrees(np.arctan2(-y, np.hypot(x, 1)))
            indices = indices[_select_scan_lines(elevations, columns, self.quantity)]
        mask = np.zeros(valid_mask.shape, bool)
        mask.flat[indices] = True
        return mask


def _select_scan_lines(elevations: np.ndarray, columns: np.ndarray, line_count: int) -> np.ndarray:
    """Return the index of the nearest point in each column to each of `line_count` evenly spaced elevations.

    One line is horizontal, like the plane of a 2D lidar, or as near to it as `elevations` reach.
    """
    lowest, highest = np.nanpercentile(elevations, ELEVATION_PERCENTILES)
    spacing = max(highest - lowest, BEAM_HALF_WIDTH) / line_count
    first_elevation = lowest + (np.clip(0, lowest, highest - 1e-6) - lowest) % spacing
    lines = np.rint((elevations - first_elevation) / spacing).clip(0, line_count - 1)
    distances = np.abs(elevations - first_elevation - lines * spacing)
    candidates = np.flatnonzero(distances < BEAM_HALF_WIDTH)
    candidates = candidates[distances[candidates].argsort(kind="stable")]
    _, nearest = np.unique(columns[candidates] * line_count + lines[candidates], return_index=True)
    return candidates[nearest]
