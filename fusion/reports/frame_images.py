"""A scored frame's image, ground truth, depth and error, as data URLs on color scales that frames share."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from ...common.geometry.images import scale_box
from ...pipeline.cache import Cache, FrameRecord
from ...pipeline.media.colormaps import ColorScale, dilate_sparse, fit_depth_color_scale
from ..evaluation.predictors import Predictor
from ..evaluation.protocols import EvaluationProtocol
from .pages import encode_data_url

MAX_IMAGE_SIDE = 640
MAX_LOSSLESS_PIXELS = 20_000
ERROR_SCALE = ColorScale("RdBu_r", -50, 50, "% of the true depth; red is too far, blue too near")


def encode_image(rgb: np.ndarray) -> str:
    """Return `rgb`, (H, W, 3) uint8, as a WebP data URL, downscaled to at most `MAX_IMAGE_SIDE`."""
    image, buffer = Image.fromarray(np.ascontiguousarray(rgb)), io.BytesIO()
    image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    image.save(buffer, "webp", quality=85, lossless=image.width * image.height < MAX_LOSSLESS_PIXELS, method=2)
    return encode_data_url(buffer.getvalue(), "webp")


def build_legend(scale: ColorScale) -> dict[str, Any]:
    """Return the template variables of the color bar of `scale`."""
    color_bar = scale.colorize(scale.sample_values(256)[None])
    return {"url": encode_image(color_bar), "ticks": scale.format_ticks(), "unit": scale.unit}


def compute_scored_maps(
    cache: Cache, protocol: EvaluationProtocol, predictor: Predictor, rows: Sequence[FrameRecord]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the prediction and the ground truth of each frame as they are scored.

    Args:
        cache: The cache that holds `rows`.
        protocol: The protocol that selects the ground truth, and aligns and clamps the prediction.
        predictor: The source of the predictions.
        rows: The frames.

    Returns:
        Pairs of (H, W) depth maps, cropped to the cached image. The ground truth is NaN at unscored pixels.
    """
    depth_pairs = []
    for row, predicted in zip(rows, predictor(rows), strict=True):
        target = cache.read_ground_truth(protocol.ground_truth, row)[0]
        mask = protocol.compute_valid_mask(target)
        predicted = protocol.align_and_clamp(predicted, target, mask, row.id)
        top, left, height, width = scale_box(row.box, row.source_size, target.shape)
        crop = slice(top, top + height), slice(left, left + width)
        depth_pairs.append((predicted[crop], np.where(mask, target, np.nan)[crop]))
    return depth_pairs


def fit_ground_truth_scale(cache: Cache, targets: list[np.ndarray]) -> ColorScale:
    """Return a color scale that covers the depth maps `targets`, labelled with the depth unit of `cache`."""
    return fit_depth_color_scale(targets)._replace(unit="m" if cache.manifest.dataset.metric else "of unknown unit")


def render_frame_images(cache: Cache, row: FrameRecord, target: np.ndarray, depth_scale: ColorScale) -> dict[str, Any]:
    """Return the template variables of the image of `row` in `cache`, and of its `target` on `depth_scale`."""
    rgb = cache.image.read([row])[0]["value"].transpose(1, 2, 0)
    return {
        "id": row.id,
        "aspect": target.shape[1] / target.shape[0],
        "image": encode_image(rgb),
        "ground_truth": encode_image(depth_scale.colorize(dilate_sparse(target))),
    }


def render_prediction_images(predicted: np.ndarray, target: np.ndarray, depth_scale: ColorScale) -> dict[str, Any]:
    """Return the template variables of `predicted` on `depth_scale`, and of its relative error against `target`."""
    error_rgb = ERROR_SCALE.colorize(dilate_sparse(100 * (predicted - target) / target))
    return {"depth": encode_image(depth_scale.colorize(predicted)), "error": encode_image(error_rgb)}
