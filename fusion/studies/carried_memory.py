"""Whether carrying the memory along a video lowers its error or its flicker."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ...pipeline.cache import FrameRecord
from ..data.loader import iterate_eval_batches
from ..evaluation.predictors import RunPredictor
from ..training.losses import compute_flicker_loss, compute_log_error, compute_validation_metrics
from .statistics import run_paired_t_test


@dataclass
class CarriedMemoryResult:
    """The error on consecutive frames at the cache's size, with the memory reset for each frame or carried.

    Flicker is the mean absolute change in log-depth error from the previous frame, in the blocks of the flicker loss.

    Attributes:
        frames: The number of scored frames, each of which has a predecessor.
        abs_rel_reset: AbsRel with the memory reset.
        abs_rel_carried: AbsRel with the memory carried.
        abs_rel_p: The p-value of their difference, paired over frames.
        flicker_reset: Flicker with the memory reset.
        flicker_carried: Flicker with the memory carried.
        flicker_p: The p-value of their difference, paired over frames.
    """

    frames: int
    abs_rel_reset: float
    abs_rel_carried: float
    abs_rel_p: float
    flicker_reset: float
    flicker_carried: float
    flicker_p: float


def find_segments(rows: Sequence[FrameRecord], max_frame_count: int) -> list[list[FrameRecord]]:
    """Return the longest segments of two or more consecutive `rows`, truncated to `max_frame_count` frames in all."""
    segments: list[list[FrameRecord]] = []
    for row in sorted((row for row in rows if row.sequence), key=lambda row: (row.sequence, row.position)):
        if not segments or (segments[-1][-1].sequence, segments[-1][-1].position + 1) != (row.sequence, row.position):
            segments.append([])
        segments[-1].append(row)
    selected_segments = []
    for segment in sorted(segments, key=len, reverse=True):
        if len(segment := segment[:max_frame_count]) > 1:
            selected_segments.append(segment)
            max_frame_count -= len(segment)
    return selected_segments


def _score_segment(predictor: RunPredictor, rows: Sequence[FrameRecord], carry_memory: bool) -> list[list[float]]:
    """Return the AbsRel and flicker of each of the consecutive `rows` that has valid depth, as its predecessor does."""
    scores, memory = [], None
    previous: tuple[Tensor, Tensor] | None = None
    for batch in iterate_eval_batches(predictor.reader, rows, predictor.device, 1):
        output = predictor.network(batch, memory)
        error, mask = compute_log_error(output.log_depth, batch), batch["valid"].float()
        if previous and previous[1].any() and mask.any():
            flicker = compute_flicker_loss(error, previous[0], mask, previous[1])
            scores.append([float(compute_validation_metrics(output, batch)[0, 0]), float(flicker)])
        memory, previous = output.memory if carry_memory else None, (error, mask)
    return scores


def probe_carried_memory(
    predictor: RunPredictor, rows: Sequence[FrameRecord], max_frame_count: int
) -> CarriedMemoryResult | None:
    """Score `predictor` on at most `max_frame_count` consecutive frames among `rows`. Return None if there are none."""
    segments = find_segments(rows, max_frame_count)
    reset_scores, carried_scores = (
        [scores for segment in segments for scores in _score_segment(predictor, segment, carry_memory)]
        for carry_memory in (False, True)
    )
    if not reset_scores:
        return None
    values: list[float] = []
    for reset, carried in zip(np.transpose(reset_scores), np.transpose(carried_scores), strict=True):
        values += float(reset.mean()), float(carried.mean()), run_paired_t_test(carried, reset).p
    return CarriedMemoryResult(len(reset_scores), *values)
