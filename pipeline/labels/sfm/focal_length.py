"""The focal length of an uncalibrated camera, from reconstructions in which it was a free parameter."""

from collections.abc import Iterable

import numpy as np

from ....common.geometry.images import Size, compute_field_of_view
from .reconstruction import SubModel

MIN_TURN_DEGREES = 10.0  # without a turn of the optical axis, every focal length explains the images equally well
FIELD_OF_VIEW_RANGE = 10.0, 140.0  # degrees


def estimate_focal_length(models: Iterable[SubModel], size: Size) -> float | None:
    """Return the focal length in pixels of working images of `size`, or None if none of `models` determines it."""
    focal_lengths, weights = [], []
    for model in models:
        optical_axes: np.ndarray = model.rotations[:, 2]
        turn = np.degrees(np.arccos(min((optical_axes @ optical_axes.T).min(), 1)))
        field_of_view = compute_field_of_view(max(size), model.matrix[0, 0])
        if turn >= MIN_TURN_DEGREES and FIELD_OF_VIEW_RANGE[0] < field_of_view < FIELD_OF_VIEW_RANGE[1]:
            focal_lengths.append(model.matrix[0, 0])
            weights.append(turn * len(model.observations))
    return float(np.quantile(focal_lengths, 0.5, weights=weights, method="inverted_cdf")) if weights else None
