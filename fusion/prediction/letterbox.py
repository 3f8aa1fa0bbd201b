"""Detect letterbox and pillarbox bars. Unlike a dark scene, a bar is uniform, neutral and ends in a straight edge."""

from typing import NamedTuple

import cv2
import numpy as np

from ...common.geometry.images import MIN_SIDE, Box

# Intensities are 8-bit levels.
MAX_BLACK_LEVEL = 20  # limited-range video has its black at 16
MAX_TINT = 6  # between the mean levels of a bar's channels
MAX_ROW_DEVIATION = 3.0  # mean absolute deviation that compression causes in one row of a bar
MAX_OUTER_DEVIATION = 0.5  # the same for the outer half of a bar, where a dark scene has sensor noise
MIN_CONTRAST = 12  # above the black level, for a pixel to count as content
BLOCK_SIZE = 8  # rows next to the content that have strong compression artifacts
MIN_RINGING_ROWS, RINGING_FRACTION = 16, 0.02  # rows, and fraction of the side, that ringing may reach into a bar
# The fraction of a bar's edge that must border on content: for a single bar, and for one with an opposite bar.
MIN_EDGE_FRACTION_SINGLE, MIN_EDGE_FRACTION_PAIRED = 0.9, 0.5
MIN_THICKNESS = 0.01  # fraction of the side. Thinner bars do not affect the prediction
MAX_OVERLAY_COUNT = 3  # logos or captions in one bar. More bright regions indicate stars or distant lights
MIN_BLACK_FRACTION = 0.75  # of a video's bars, for them to persist. The remainder allows for subtitles
SAMPLES_PER_ROW = 512
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


class _Candidate(NamedTuple):
    """The black rows at one border of an image."""

    thickness: int = 0
    edge_fraction: float = 0  # of the inner edge that borders on content
    empty_thickness: int = 0  # rows before the first bright region
    bright_region_count: int = 0


def find_content_box(rgb: np.ndarray, previous_box: Box | None = None) -> Box:
    """Return the content box of an image: the region inside any black bars.

    Args:
        rgb: (H, W, 3) uint8.
        previous_box: The content box of the previous video frame. It is reused while its bars remain black.
    """
    height, width = rgb.shape[:2]
    if previous_box and previous_box[2:] != (height, width) and _is_black_outside(rgb, previous_box):
        return previous_box
    top, bottom = _measure_bars(rgb)
    left, right = _measure_bars(rgb[top : height - bottom].swapaxes(0, 1))
    if left or right:  # side bars lower the edge fraction of the top and bottom bars
        top, bottom = _measure_bars(rgb[:, left : width - right])
    return top, left, height - top - bottom, width - left - right


def _is_black_outside(rgb: np.ndarray, box: Box) -> bool:
    top, left, height, width = box
    if top + height > rgb.shape[0] or left + width > rgb.shape[1]:
        return False
    bars = rgb[:top], rgb[top + height :], rgb[:, :left], rgb[:, left + width :]
    return all((bar[::2, ::2, 1] <= MAX_BLACK_LEVEL).mean() >= MIN_BLACK_FRACTION for bar in bars if bar.size)


def _measure_bars(rgb: np.ndarray) -> tuple[int, int]:
    """Return the thickness in rows of the top bar and of the bottom bar."""
    sampled = rgb[:, :: max(rgb.shape[1] // SAMPLES_PER_ROW, 1)]
    if min(sampled[0].mean(), sampled[-1].mean()) > MAX_BLACK_LEVEL + MAX_ROW_DEVIATION:  # fast path for most photos
        return 0, 0
    luma = sampled @ _LUMA_WEIGHTS
    candidates = [_find_candidate(rgb, luma), _find_candidate(rgb[::-1], luma[::-1])]
    tolerance = 2 + MIN_THICKNESS * len(rgb)
    is_symmetric = abs(candidates[0].thickness - candidates[1].thickness) <= tolerance
    # Bright regions are overlays only within a symmetric pair of bars. Elsewhere they are content, such as the moon.
    max_region_count = MAX_OVERLAY_COUNT if is_symmetric else 0
    first, second = (
        candidate if candidate.bright_region_count <= max_region_count else _Candidate(candidate.empty_thickness)
        for candidate in candidates
    )
    top, bottom = _resolve_thickness(first, second, tolerance), _resolve_thickness(second, first, tolerance)
    return (top, bottom) if len(rgb) - top - bottom >= max(MIN_SIDE, len(rgb) / 5) else (0, 0)


def _resolve_thickness(candidate: _Candidate, opposite: _Candidate, tolerance: float) -> int:
    """Return the thickness of the bar in `candidate`, or 0. Thicknesses within `tolerance` rows are equal."""
    is_paired = opposite.thickness >= candidate.thickness - tolerance
    if candidate.edge_fraction >= (MIN_EDGE_FRACTION_PAIRED if is_paired else MIN_EDGE_FRACTION_SINGLE):
        return candidate.thickness
    # Dark content hides this bar's edge, so assume the thickness of the opposite bar.
    if opposite.edge_fraction >= MIN_EDGE_FRACTION_PAIRED and candidate.thickness >= opposite.thickness - tolerance:
        return min(candidate.thickness, opposite.thickness)
    return 0


def _find_candidate(rgb: np.ndarray, luma: np.ndarray) -> _Candidate:
    """Measure the uniformly black rows at the top of `rgb`. `luma` is its (H, N) luma at N sampled columns."""
    black_level = float(np.median(luma[0]))
    top_color: np.ndarray = np.median(rgb[0], axis=0)
    if black_level > MAX_BLACK_LEVEL or np.ptp(top_color) > MAX_TINT:
        return _Candidate()
    offsets: np.ndarray = luma - black_level
    deviations: np.ndarray = np.abs(offsets).mean(1)
    if not (first_row := int(np.argmax(deviations > MAX_ROW_DEVIATION))):
        return _Candidate()
    edge_deviations: np.ndarray = deviations[first_row - 1 : first_row + BLOCK_SIZE]
    thickness = first_row + int(np.diff(edge_deviations).argmax())
    if not max(MIN_THICKNESS * len(luma), 2) <= thickness <= len(luma) - 2:
        return _Candidate()
    if deviations[: thickness // 2].mean() > MAX_OUTER_DEVIATION:
        return _Candidate()
    # One row on each side of the edge is skipped, since resampling blends them.
    bar_luma: np.ndarray = np.maximum(luma[thickness - 2], black_level)
    edge_contrast: np.ndarray = luma[thickness + 1] - bar_luma
    edge_fraction = float((edge_contrast > MIN_CONTRAST).mean())

    # Stars are too small to change a row's mean, and sampling misses them, so this search uses every column.
    ringing_rows = max(MIN_RINGING_ROWS, round(RINGING_FRACTION * len(luma)))
    interior = rgb[: max(thickness - ringing_rows, 0)]
    threshold = round(black_level) + MIN_CONTRAST
    if interior.max(initial=0) <= threshold:
        return _Candidate(thickness, edge_fraction, thickness)
    is_bright: np.ndarray = interior > threshold
    bright_mask: np.ndarray = np.ascontiguousarray(is_bright.any(2), np.uint8)
    # Dilation merges the glyphs of a caption into one region.
    kernel: np.ndarray = np.ones((ringing_rows, ringing_rows), np.uint8)
    regions: np.ndarray = cv2.dilate(bright_mask, kernel)
    label_count, _ = cv2.connectedComponents(regions)
    return _Candidate(thickness, edge_fraction, int(bright_mask.any(1).argmax()), label_count - 1)
