"""Colorize depth and cue maps, on fixed scales so that frames are comparable."""

from typing import NamedTuple

import cv2
import matplotlib
import numpy as np

from ...specialists.core.cues import LOG_VARIANCE_RANGE, PRIOR_SKY_DEPTH, Cue

MISSING_COLOR = (128, 128, 128)


class ColorScale(NamedTuple):
    """A colormap and the range of values that it spans."""

    colormap: str  # a matplotlib colormap name
    low: float
    high: float
    unit: str
    log: bool = False

    def colorize(self, values: np.ndarray) -> np.ndarray:
        """Colorize `values`, (h, w), to (h, w, 3) uint8. NaN is gray."""
        norm = (matplotlib.colors.LogNorm if self.log else matplotlib.colors.Normalize)(self.low, self.high, clip=True)
        rgb = matplotlib.colormaps[self.colormap](norm(np.nan_to_num(values, nan=self.low)), bytes=True)[..., :3]
        return np.where(np.isnan(values)[..., None], np.array(MISSING_COLOR, np.uint8), rgb)

    def sample_values(self, count: int) -> np.ndarray:
        """Return `count` values from `low` to `high`, evenly spaced on this scale."""
        return np.geomspace(self.low, self.high, count) if self.log else np.linspace(self.low, self.high, count)

    def format_ticks(self) -> list[str]:
        """Return five evenly spaced tick labels."""
        return [f"{value:.0f}" if abs(value) >= 10 else f"{value:.2g}" for value in self.sample_values(5)]


LOG_VARIANCE_SCALE = ColorScale("cividis", LOG_VARIANCE_RANGE[0], LOG_VARIANCE_RANGE[1], "log-variance")


def fit_depth_color_scale(depths: list[np.ndarray]) -> ColorScale:
    """Return a logarithmic scale over the central 99% of the positive values in `depths`."""
    positive_depths: list[np.ndarray] = [depth[depth > 0] for depth in depths]
    values: np.ndarray = np.concatenate(positive_depths or [np.empty(0)]).astype(float)
    low, high = np.quantile(values, [0.005, 0.995]) if values.size else (1, 10)
    return ColorScale("magma_r", float(low), float(max(high, 1.1 * low)), "m", log=True)


def dilate_sparse(values: np.ndarray) -> np.ndarray:
    """Dilate the non-NaN pixels of `values`, (h, w), if they are sparse, so that they are visible in a figure."""
    valid_mask = ~np.isnan(values)
    if valid_mask.mean() > 0.4:
        return values
    kernel_size = (3, 3) if valid_mask.mean() > 0.1 else (5, 5)
    blurred = cv2.blur(np.nan_to_num(values).astype(np.float32), kernel_size)
    weights = cv2.blur(valid_mask.astype(np.float32), kernel_size)
    neighbor_mean = np.where(weights > 1e-3, blurred / np.maximum(weights, 1e-3), np.nan)
    return np.where(valid_mask, values, neighbor_mean)


def colorize_cue(cue: Cue, value: np.ndarray) -> tuple[np.ndarray, str]:
    """Colorize `value`, a (C, h, w) map of `cue`. Return (h, w, 3) uint8 and a caption that describes the scale."""
    if cue.prior == "metres":
        scale = fit_depth_color_scale([np.where(value < PRIOR_SKY_DEPTH, value, 0)])
        return scale.colorize(np.where(value[0] > 0, value[0], np.nan)), f"{scale.low:.3g} to {scale.high:.3g} m"
    if not cue.is_bounded:
        cue = cue.model_copy(update={"low": float(value[:3].min()), "high": float(value[:3].max()) + 1e-6})
    range_label = f"{cue.low:.3g} to {cue.high:.3g}"
    levels = ((value[:3] - cue.low) / (cue.high - cue.low)).clip(0, 1)
    if cue.channels == 1:
        gray = (np.sqrt(levels[0, ..., None]) * 255).astype(np.uint8)  # the square root keeps faint edges visible
        return np.repeat(gray, 3, 2), f"black to white: {range_label}, square-root scale"
    if cue.channels > 3:  # a feature cue's range includes outliers, so only its central half is shown
        levels = (2 * levels - 0.5).clip(0, 1)
        range_label = f"{(3 * cue.low + cue.high) / 4:.3g} to {(cue.low + 3 * cue.high) / 4:.3g}"
    rgb = np.pad(levels, [(0, 3 - len(levels)), (0, 0), (0, 0)]).transpose(1, 2, 0)
    return (rgb * 255).astype(np.uint8), f"channels 1 to {len(levels)} as RGB: {range_label}"
