"""`export --int8`: quantizes an exported graph, and measures the cost in AbsRel on validation frames.

Quantization moves depth by over 1% at single pixels with no loss of accuracy, so a comparison of the two depth maps
cannot judge it.
"""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from ...common.errors import ConfigurationError, RunError, format_count
from ...common.geometry.images import Intrinsics, Size, crop_and_resize, resize_intrinsics
from ...common.progress import create_progress_bar
from ...common.sampling import sample_evenly
from ...pipeline.cache import Cache, Reader
from .depth_model import DepthModel
from .export_checks import create_cpu_session, render_view
from .onnx_metadata import OnnxMetadata

MAX_ABS_REL_INCREASE = 0.002
# The change in one frame's AbsRel has a standard deviation of about 0.006, so this count resolves 0.001.
MAX_FRAME_COUNT = 64
RENDERED_FRAME_COUNT = 32
MAX_RENDERED_DEPTH = 80  # metres
MIN_STREET_ASPECT_RATIO = 2  # a wider image is a driving camera's, and gets streets instead of rooms
CALIBRATION_SCENES = ("room", 0), ("street", 0)
FIRST_VALIDATION_SEED = 4001  # the pretrained models were not trained on these scenes


class ValidationFrame(NamedTuple):
    """`rgb`, (H, W, 3) uint8, its `depth` in metres, 0 where unknown, and its `intrinsics` if they are known."""

    rgb: np.ndarray
    depth: np.ndarray
    intrinsics: Intrinsics | None


class ValidationSet(NamedTuple):
    """The `frames` that check quantization, their `description`, and whether their depth `is_metric`."""

    frames: list[ValidationFrame]
    description: str
    is_metric: bool


@dataclass
class Int8Check:
    """The AbsRel after quantization, `abs_rel`, and before it, `float_abs_rel`, on the described `frames`."""

    abs_rel: float
    float_abs_rel: float
    frames: str


def load_validation_set(model: DepthModel, cache: str | None, size: Size) -> ValidationSet:
    """Return validation frames of `cache`, else of the training cache of `model`, else rendered scenes of `size`.

    Raises:
        CacheError: `cache` cannot be read.
        ConfigurationError: `cache` has no validation frame with depth.
    """
    location = cache or ("" if model.run.is_pretrained else model.run.resolve_training_cache())
    if cache or "://" in location or os.path.exists(location):
        if (validation_set := _read_validation_set(location)).frames:
            return validation_set
        if cache:
            raise ConfigurationError(f"`cache={cache!r}` has no validation frame with depth. Use another, or omit it.")
    kind = "street" if size[1] >= MIN_STREET_ASPECT_RATIO * size[0] else "room"
    views = [render_view(kind, FIRST_VALIDATION_SEED + index, size) for index in range(RENDERED_FRAME_COUNT)]
    frames = [
        ValidationFrame(view.rgb, np.where(view.depth < MAX_RENDERED_DEPTH, view.depth, 0), view.intrinsics)
        for view in views
    ]
    return ValidationSet(frames, format_count(len(frames), f"rendered {kind}"), is_metric=True)


def _read_validation_set(location: str) -> ValidationSet:
    cache = Cache.open(location)
    rows = sample_evenly(
        [row for row in cache.list_frames("val") if cache.depth.layer.covers_frame(row)], MAX_FRAME_COUNT
    )
    reader, frames = Reader(cache, rows, fingerprints={}), []
    for row in rows:
        sample = reader.load_frame(row)
        if sample["valid"].any():
            rgb = (255 * sample["image"]).round().byte().permute(1, 2, 0).numpy()
            depth = sample["depth"].where(sample["valid"], 0)[0].numpy()
            frames.append(ValidationFrame(rgb, depth, Intrinsics(*row.intrinsics) if row.calibrated else None))
    description = f"{format_count(len(frames), 'validation frame')} of {location}"
    return ValidationSet(frames, description, cache.depth.layer.dataset_info.metric)


def _predict_frame(session: Any, metadata: OnnxMetadata, frame: ValidationFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the predicted and the true depth of the center of `frame`, cropped to the file's aspect ratio."""
    frame_size, size = np.array(frame.depth.shape), metadata.input_size
    height, width = np.rint(np.multiply(size, min(frame_size / size))).astype(int).clip(min=1).tolist()
    top, left = ((frame_size - (height, width)) // 2).tolist()
    box = top, left, height, width
    intrinsics = resize_intrinsics(frame.intrinsics, box, size) if frame.intrinsics else metadata.intrinsics
    inputs = _build_inputs(session, crop_and_resize(frame.rgb, box, size).transpose(1, 2, 0), intrinsics)
    depth = session.run(["depth"], inputs)[0][0]
    if metadata.scales_with_focal and "intrinsics" not in inputs:
        depth = depth * intrinsics.mean_focal / metadata.intrinsics.mean_focal
    return cv2.resize(depth, (width, height)), frame.depth[top : top + height, left : left + width]


def _build_inputs(session: Any, rgb: np.ndarray, intrinsics: Intrinsics) -> dict[str, np.ndarray]:
    """Return the inputs of `session` for `rgb` and `intrinsics`, with no sparse depth."""
    inputs = {"image": np.ascontiguousarray(rgb)[None], "intrinsics": np.array([intrinsics], np.float32)}
    return {value.name: inputs.get(value.name, np.zeros(value.shape, np.float32)) for value in session.get_inputs()}


def _compute_abs_rel(proto: Any, metadata: OnnxMetadata, validation_set: ValidationSet, label: str) -> float:
    """Return the mean AbsRel of the ModelProto `proto`. Relative depth is aligned by its median."""
    session, abs_rels = create_cpu_session(proto), []
    with create_progress_bar(label, len(validation_set.frames)) as progress_bar:
        for frame in validation_set.frames:
            depth, ground_truth = _predict_frame(session, metadata, frame)
            if (valid_mask := (ground_truth > 0) & np.isfinite(depth)).any():
                ratios = depth[valid_mask] / ground_truth[valid_mask]
                is_metric = validation_set.is_metric and metadata.unit == "metres"
                abs_rels.append(np.abs(ratios / (1 if is_metric else np.median(ratios)) - 1).mean())
            progress_bar.update()
    return float(np.mean(abs_rels))


def _measure_channel_maxima(proto: Any, metadata: OnnxMetadata, names: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the largest magnitude in each channel of the values `names` of `proto`, on CALIBRATION_SCENES."""
    for name in names:
        proto.graph.output.add(name=name)
    session = create_cpu_session(proto)
    del proto.graph.output[-len(names) :]
    maxima = []
    for kind, seed in CALIBRATION_SCENES:
        rgb = cv2.resize(render_view(kind, seed, metadata.input_size).rgb, metadata.input_size[::-1])
        activations = session.run(names, _build_inputs(session, rgb, metadata.intrinsics))
        maxima.append([np.abs(values).reshape(-1, values.shape[-1]).max(0) for values in activations])
    return {name: np.max(scene_maxima, 0) for name, *scene_maxima in zip(names, *maxima, strict=True)}


def quantize_and_check(
    proto: Any, metadata: OnnxMetadata, validation_set: ValidationSet, half: bool, exact_inputs: Collection[str]
) -> Int8Check:
    """Quantize the backbone's matrix products in place, and compare the AbsRel before and after.

    Args:
        proto: The exported ModelProto, in float32.
        metadata: Its metadata.
        validation_set: The frames to score.
        half: Whether to also store the remaining weights as float16.
        exact_inputs: The inputs downstream of which all weights stay in float32.

    Raises:
        ConfigurationError: `proto` has no backbone.
        RunError: AbsRel rises by more than MAX_ABS_REL_INCREASE.
    """
    from ..onnx_export.weights import convert_weights_to_half, list_large_products, quantize_products

    if not (products := list_large_products(proto, exact_inputs)):
        raise ConfigurationError("`int8` quantizes a transformer backbone, and this run has none. Use `half`.")
    float_abs_rel = _compute_abs_rel(proto, metadata, validation_set, "float32")
    activation_names = list(dict.fromkeys(product.input[0] for product in products))
    quantize_products(proto, products, _measure_channel_maxima(proto, metadata, activation_names))
    if half:
        convert_weights_to_half(proto, exact_inputs)
    abs_rel = _compute_abs_rel(proto, metadata, validation_set, "int8")
    if not abs_rel <= float_abs_rel + MAX_ABS_REL_INCREASE:
        raise RunError(
            f"`int8` raises AbsRel from {float_abs_rel:.4f} to {abs_rel:.4f} on {validation_set.description}, by more "
            f"than {MAX_ABS_REL_INCREASE}, so nothing was written. Use `half`, or a `cache` with more frames of your "
            "camera."
        )
    return Int8Check(abs_rel, float_abs_rel, validation_set.description)
