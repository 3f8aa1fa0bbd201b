"""Render a prediction as an image: colorized, in gray levels, next to its photo, or with its cues."""

import math

import cv2
import numpy as np
from PIL import Image, ImageDraw

from ...common.geometry.cropping import crop_to_box
from ...common.geometry.images import select_interpolation
from ...pipeline.media.colormaps import LOG_VARIANCE_SCALE, ColorScale, colorize_cue
from ...specialists.core.cues import get_variance_key
from .maps import DepthMaps

MIN_VIEW_SIDE, MAX_VIEW_SIDE = 384, 1280  # pixels along the longer side of each view in `draw_side_by_side`
TILE_WIDTH, TITLE_HEIGHT = 384, 20  # pixels, in `draw_cue_panel`


def colorize_depth(prediction: DepthMaps, scale: ColorScale) -> np.ndarray:
    """Return the depth of `prediction` in the colors of `scale`, as (H, W, 3) uint8. NaN is black."""
    levels = (prediction.log_depth - math.log(scale.low)) / math.log(scale.high / scale.low)
    quantized = np.rint(255 * np.nan_to_num(levels, nan=1).clip(0, 1)).astype(np.uint8)
    color_indices = prediction.resize_to_image(quantized, 0)
    colors = cv2.applyColorMap(color_indices, scale.colorize(scale.sample_values(256))[:, None])
    if prediction.content_box[2:] != color_indices.shape or prediction.calibration.distorted:
        colors[np.isnan(prediction.depth)] = 0
    return colors


def encode_gray_levels(depth: np.ndarray, near: float, far: float) -> np.ndarray:
    """Return `depth` as (H, W) uint16, linear in inverse depth from 0 at `far` to 65535 at `near`. NaN is 0."""
    levels = (1 / depth - 1 / far) / (1 / near - 1 / far)
    return np.rint(65535 * np.nan_to_num(levels).clip(0, 1)).astype(np.uint16)


def draw_side_by_side(prediction: DepthMaps, scale: ColorScale) -> np.ndarray:
    """Return the photo and the depth of `prediction`, with a color bar for `scale`, as uint8 RGB.

    A wide photo is stacked vertically. The height and width are even, as H.264 requires.
    """
    size = prediction.rgb.shape[:2]
    resize_factor = np.clip(max(size), MIN_VIEW_SIDE, MAX_VIEW_SIDE) / max(size)
    height, width = (2 * max(round(side * resize_factor / 2), 1) for side in size)
    views = [
        cv2.resize(rgb, (width, height), interpolation=select_interpolation(size, (height, width)))
        for rgb in (prediction.rgb, colorize_depth(prediction, scale))
    ]
    canvas: np.ndarray = np.concatenate(views, 0 if width > 2 * height else 1)
    canvas = np.pad(canvas, [(0, 0), (0, max(MIN_VIEW_SIDE - canvas.shape[1], 0)), (0, 0)])
    return np.concatenate([canvas, _draw_legend(scale, canvas.shape[1], " m" if prediction.metric else "")])


def _draw_legend(scale: ColorScale, width: int, unit: str) -> np.ndarray:
    font_size = max(width // 70, 12)
    legend, bar_width = Image.new("RGB", (width, 2 * math.ceil(1.5 * font_size)), "white"), width - 2 * font_size
    bar = scale.colorize(scale.sample_values(bar_width)[None]).repeat(font_size, 0)
    legend.paste(Image.fromarray(bar), (font_size, font_size // 2))
    for index, (tick, anchor) in enumerate(zip(scale.format_ticks(), "lmmmr", strict=True)):
        position = font_size + index * bar_width / 4, 1.7 * font_size
        ImageDraw.Draw(legend).text(position, tick + unit, "black", anchor=f"{anchor}a", font_size=font_size)
    return np.asarray(legend)


def draw_cue_panel(prediction: DepthMaps, scale: ColorScale) -> np.ndarray:
    """Return a grid for `prediction`: the photo above its depth in `scale`, then each cue above its log-variance."""
    photo = crop_to_box(prediction.rgb, prediction.content_box)
    columns = [[("image", photo), ("depth", scale.colorize(np.exp(prediction.log_depth)))]]
    for cue in prediction.cue_declarations:
        value, log_variance = (prediction.cues[key].numpy() for key in (cue.name, get_variance_key(cue.name)))
        columns.append(
            [(cue.name, colorize_cue(cue, value)[0]), ("log-variance", LOG_VARIANCE_SCALE.colorize(log_variance[0]))]
        )
    map_height, map_width = prediction.log_depth.shape
    tile_height = max(TILE_WIDTH * map_height // map_width, 1)
    row_height = tile_height + TITLE_HEIGHT
    panel = Image.new("RGB", (TILE_WIDTH * len(columns), 2 * row_height), "white")
    for column_index, tiles in enumerate(columns):
        for row_index, (title, rgb) in enumerate(tiles):
            left, top = column_index * TILE_WIDTH, row_index * row_height
            ImageDraw.Draw(panel).text((left + 4, top + 2), title, "black", font_size=14)
            panel.paste(Image.fromarray(rgb).resize((TILE_WIDTH - 2, tile_height)), (left, top + TITLE_HEIGHT))
    return np.asarray(panel)
