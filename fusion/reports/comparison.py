"""The HTML page of a comparison: its table, and each model's depth on the frames where the models differ most."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...pipeline.cache import Cache
from ..evaluation.metrics import METRIC_LABELS
from ..evaluation.predictors import Predictor
from ..evaluation.scores import Score
from .frame_images import (
    ERROR_SCALE,
    build_legend,
    compute_scored_maps,
    fit_ground_truth_scale,
    render_frame_images,
    render_prediction_images,
)
from .pages import render_template
from .tables import Comparison, build_table

FRAME_COUNT = 5
MAX_NAMES_IN_TITLE = 4


def _select_most_different_frames(scores: Sequence[Score], metric: str) -> list[int]:
    """Return the indices of the frames with the largest range of `metric` across `scores`, largest first.

    Adjacent video frames are similar, so every sequence contributes one frame before any contributes two.
    """
    ranges = np.ptp([[frame.metrics[metric] for frame in score.frames] for score in scores], axis=0)
    counts_by_sequence, rank_in_sequence = Counter[str](), {}
    for index in np.argsort(-ranges, kind="stable").tolist():
        row = scores[0].frames[index].row
        sequence = row.sequence or row.id
        counts_by_sequence[sequence] += 1
        rank_in_sequence[index] = counts_by_sequence[sequence]
    selected_indices = sorted(rank_in_sequence, key=rank_in_sequence.__getitem__)[:FRAME_COUNT]
    return sorted(selected_indices, key=lambda index: -ranges[index])


def render_comparison_page(result: Comparison, cache: Cache, models: Mapping[str, tuple[Predictor, Score]]) -> str:
    """Return the HTML of `result`, with frames from `cache`. `models` maps each name to its predictor and score."""
    scores, metric = [score for _, score in models.values()], result.metrics[0]
    frame_indices = _select_most_different_frames(scores, metric)
    rows = [scores[0].frames[index].row for index in frame_indices]
    frames: list[dict[str, Any]] = []
    for name, (predictor, score) in models.items():  # one model at a time, since full-resolution maps are large
        depth_pairs = compute_scored_maps(cache, score.protocol, predictor, rows)
        if not frames:
            targets = [target for _, target in depth_pairs]
            depth_scale = fit_ground_truth_scale(cache, targets)
            for row, target in zip(rows, targets, strict=True):
                frames.append(render_frame_images(cache, row, target, depth_scale) | {"models": {}})
        for frame, index, (predicted, target) in zip(frames, frame_indices, depth_pairs, strict=True):
            images = render_prediction_images(predicted, target, depth_scale)
            frame["models"][name] = images | {"score": score.frames[index].metrics[metric]}
    first_name, *other_names = models
    title = ", ".join(models) if len(models) <= MAX_NAMES_IN_TITLE else f"{first_name} and {len(other_names)} others"
    return render_template(
        "comparison.html",
        title=title,
        cache=result.cache,
        metric=METRIC_LABELS[metric],
        table=build_table(result),
        frames=frames,
        legends={"Depth": build_legend(depth_scale), "Error": build_legend(ERROR_SCALE)},
    )
