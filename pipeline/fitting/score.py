"""`thirdeye specialists score`: score cached cues against labels derived from ground-truth depth."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from ...common.errors import DataError
from ...specialists.core.cues import EDGES, LAYOUT, NORMALS, get_variance_key
from ..cache.cache import Cache
from ..cache.reader import Reader
from .labels import LABELED_CUES, Label, has_labels
from .samples import iterate_labels

EDGE_THRESHOLD = 0.15  # the minimum probability of a predicted edge
EDGE_TOLERANCE = 0.0075  # the matching distance as a fraction of the image diagonal, as in BSDS500


@dataclass
class CueScore:
    """The scores of one cue. Each is computed per frame, then averaged.

    Attributes:
        specialist: The specialist that computed the cue.
        ause: The area under the sparsification error curve of the cue's variance.
        ause_constant: The AUSE of a constant variance, as a baseline.
        labelled: The fraction of cells that have a label.
        scores: The cue's accuracy metrics, by name.
    """

    specialist: str
    ause: float
    ause_constant: float
    labelled: float
    scores: dict[str, float]


@dataclass
class CueScores:
    """The result of `thirdeye specialists score`.

    Attributes:
        split: The scored split.
        frames: The number of frames with valid depth.
        cues: The scores, by cue.
    """

    split: str
    frames: int
    cues: dict[str, CueScore]


def compute_ause(errors: np.ndarray, variances: np.ndarray) -> float:
    """Compute the area under the sparsification error curve (AUSE).

    The curve is the mean error that remains as cells are removed in order of decreasing variance, minus the same for
    decreasing error. Cells of equal variance count with their mean error, so their order has no effect.

    Args:
        errors: The non-negative error of each cell, (N,).
        variances: The predicted variance of each cell, or any increasing function of it, (N,).

    Returns:
        The area divided by the mean error. 0 is a perfect ranking.
    """
    if not errors.any():
        return 0.0
    _, group_indices, group_sizes = np.unique(variances, return_inverse=True, return_counts=True)
    errors_by_variance = np.repeat(np.bincount(group_indices, errors) / group_sizes, group_sizes)
    remaining_counts = np.arange(1, len(errors) + 1)
    error_curve = (errors_by_variance.cumsum() - np.sort(errors).cumsum()) / remaining_counts
    return float(np.mean(error_curve) / errors.mean())


def _score_normals(value: np.ndarray, label: Label) -> dict[str, float]:
    """Return the mean and median angle in degrees between `value`, (3, h, w), and `label`."""
    cosine = (value * label.value).sum(0) / np.maximum(np.linalg.norm(value, axis=0), 1e-6)
    angles = np.degrees(np.arccos(cosine[label.valid_mask[0]].clip(-1, 1)))
    return {"mean_angle": angles.mean(), "median_angle": np.median(angles)}


def _score_edges(value: np.ndarray, label: Label) -> dict[str, float]:
    """Return the F1 of `value`, (1, H, W), within `EDGE_TOLERANCE` of `label`, or {} if `label` has no edge."""
    predicted = (value[0] >= EDGE_THRESHOLD) & label.valid_mask[0]
    ground_truth = label.value[0] > 0
    if not ground_truth.any():
        return {}
    max_distance = max(EDGE_TOLERANCE * np.hypot(*ground_truth.shape), 1)
    is_near_ground_truth, is_near_predicted = (
        cv2.distanceTransform((~edges).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE) <= max_distance
        for edges in (ground_truth, predicted)
    )
    precision = is_near_ground_truth[predicted].mean() if predicted.any() else 0
    recall = is_near_predicted[ground_truth].mean()
    return {"f1": 2 * precision * recall / max(precision + recall, 1e-12)}


def _score_layout(value: np.ndarray, label: Label) -> dict[str, float]:
    """Return the mean elevation error in degrees, and the ground and ceiling IoU, of `value`, (3, h, w), to `label`."""
    elevation_error = np.abs(value[2] - label.value[2])[label.valid_mask[2]]
    scores = {"horizon_angle": np.degrees(elevation_error.mean())}
    for channel, name in enumerate(("ground_iou", "ceiling_iou")):
        predicted = (value[channel] > 0.5) & label.valid_mask[channel]
        ground_truth = (label.value[channel] > 0.5) & label.valid_mask[channel]
        union = predicted | ground_truth
        if union.mean() > 0.01:  # the IoU of a nearly empty union is skipped
            scores[name] = (predicted & ground_truth).sum() / union.sum()
    return scores


def _score_variance(value: np.ndarray, log_variance: np.ndarray, label: Label) -> dict[str, float]:
    """Return how well `log_variance`, (h, w), ranks the errors of `value`, (C, h, w), and the fraction labeled."""
    is_labeled = label.valid_mask.any(0)
    squared_error_sum = ((value - label.value) ** 2 * label.valid_mask).sum(0)
    errors = (squared_error_sum[is_labeled] / label.valid_mask.sum(0)[is_labeled]).astype(float)
    return {
        "ause": compute_ause(errors, log_variance[is_labeled]),
        "ause_constant": compute_ause(errors, np.zeros_like(errors)),
        "labelled": is_labeled.mean(),
    }


_SCORE_FUNCTIONS: dict[str, Callable[[np.ndarray, Label], dict[str, float]]] = {
    EDGES.name: _score_edges,
    NORMALS.name: _score_normals,
    LAYOUT.name: _score_layout,
}


def score_cues(cache_path: str | os.PathLike[str], split: str = "test") -> CueScores:
    """Score the cached edges, normals and layout, and their variances.

    Args:
        cache_path: The path or URL of a cache with metric depth.
        split: "train", "val" or "test".

    Returns:
        The scores of each of these cues that the cache contains.

    Raises:
        DataError: If no frame of `split` has both metric depth and one of these cues.
    """
    cache = Cache.open(cache_path)
    rows = [row for row in cache.list_frames(split) if row.truths]
    layers = {name: storage.layer for name, storage in cache.get_cue_layers().items() if has_labels(storage.layer.cue)}
    reader = Reader(cache, rows, {name: layer.fingerprint for name, layer in layers.items()})
    values_by_cue: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    frame_count = 0
    for row, labels in iterate_labels(cache, rows):
        frame = reader.load_frame(row)
        frame_count += 1
        for cue_name in layers:
            value, label = frame[cue_name].numpy(), labels[cue_name]
            if not label.valid_mask.any():
                continue
            log_variance = frame[get_variance_key(cue_name)][0].numpy()
            frame_scores = _SCORE_FUNCTIONS[cue_name](value, label) | _score_variance(value, log_variance, label)
            for metric, metric_value in frame_scores.items():
                values_by_cue[cue_name][metric].append(float(metric_value))
    if not values_by_cue:
        raise DataError(
            f"{cache.store} has no frame in `split={split!r}` with both depth and one of the cues "
            f"{', '.join(map(repr, LABELED_CUES))}. Select another `split`, or extract these cues."
        )
    cue_scores = {}
    for cue_name, values_by_metric in values_by_cue.items():
        means = {metric: float(np.mean(values)) for metric, values in values_by_metric.items()}
        variance_scores = {metric: means.pop(metric) for metric in ("ause", "ause_constant", "labelled")}
        cue_scores[cue_name] = CueScore(layers[cue_name].version.specialist, **variance_scores, scores=means)
    return CueScores(split, frame_count, cue_scores)
