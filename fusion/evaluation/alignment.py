"""Per-image alignment of a prediction's scale and shift to the ground truth."""

import numpy as np

from ...common.errors import DataError

# The description of each alignment. It is part of `EvaluationProtocol.describe`, which is hashed.
ALIGNMENTS = {
    "none": "no scale alignment",
    "median": "median scaling",
    "scale-shift": "scale and shift fitted",
    "disparity": "scale and shift fitted in inverse depth",
}


def _fit_scale_and_shift(predicted: np.ndarray, masked_target: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return all of `predicted` after a least-squares affine fit of `predicted[mask]` to `masked_target`."""
    masked_prediction = predicted[mask].astype(np.float64)
    centered = masked_prediction - masked_prediction.mean()
    scale = (centered * masked_target).mean() / centered.var() if np.ptp(masked_prediction) else 0
    return (predicted - masked_prediction.mean()) * scale + masked_target.mean()


def align_depth(
    predicted: np.ndarray,
    target: np.ndarray,
    mask: np.ndarray,
    alignment: str,
    frame_id: str,
    max_depth: float | None = None,
) -> np.ndarray:
    """Align a predicted depth map to the ground truth.

    Args:
        predicted: (H, W) depth. The reciprocal of a shifted inverse depth may be negative or infinite, which only
            "disparity" can fit.
        target: (H, W) ground-truth depth.
        mask: (H, W) boolean: the pixels that the fit uses.
        alignment: A key of `ALIGNMENTS`.
        frame_id: The frame's id, for error messages.
        max_depth: The upper bound of the result under "disparity". Defaults to the maximum of `target[mask]`.

    Returns:
        (H, W) depth in the unit of `target`.

    Raises:
        DataError: If `predicted` has values that `alignment` cannot fit.
    """
    if alignment == "none":
        return predicted
    masked_target = target[mask].astype(np.float64)
    if alignment == "disparity":
        if not predicted[mask].all():
            raise DataError(
                f"The prediction for {frame_id} contains a depth of 0. If it is inverse depth, add `inverse=True`."
            )
        inverse_depth = np.divide(1, predicted, np.zeros(predicted.shape), where=predicted != 0, dtype=np.float64)
        min_inverse_depth = 1 / (max_depth or masked_target.max())
        return 1 / _fit_scale_and_shift(inverse_depth, 1 / masked_target, mask).clip(min=min_inverse_depth)
    if not np.isfinite(predicted[mask]).all():
        raise DataError(
            f"The prediction for {frame_id} contains an inverse depth of 0, which `align={alignment!r}` cannot fit. "
            "Use `align='disparity'`."
        )
    if alignment == "scale-shift":
        return _fit_scale_and_shift(predicted, masked_target, mask)
    predicted_median = np.median(predicted[mask].astype(np.float64))
    if predicted_median <= 0:
        raise DataError(
            f"The prediction for {frame_id} has a median of {predicted_median:g}, but `align='median'` requires a "
            "positive one. Save positive depth."
        )
    return predicted * (np.median(masked_target) / predicted_median)
