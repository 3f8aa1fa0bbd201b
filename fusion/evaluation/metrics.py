"""The standard depth metrics for one image. A score is their mean over images."""

import numpy as np

# Each mapping is from a metric's key to its display name.
STANDARD_METRICS = {
    "abs_rel": "AbsRel",
    "sq_rel": "SqRel",
    "rmse": "RMSE",
    "rmse_log": "log-RMSE",
    "log10": "log10",
    "silog": "SILog",
    "delta1": "δ1",
    "delta2": "δ2",
    "delta3": "δ3",
}
BOUNDARY_F1 = "boundary_f1"
KITTI_METRICS = {"sq_error_rel": "sqErrorRel", "abs_error_rel": "absErrorRel", "irmse": "iRMSE"}
SPARSE_DEPTH_METRICS = {"mae": "MAE", "imae": "iMAE", "predicted_abs_rel": "predicted AbsRel"}
METRIC_LABELS = STANDARD_METRICS | {BOUNDARY_F1: "boundary F1"} | KITTI_METRICS | SPARSE_DEPTH_METRICS
HIGHER_IS_BETTER = {"delta1", "delta2", "delta3", BOUNDARY_F1}
BOUNDARY_RATIOS = np.linspace(1.05, 1.25, 10)
# The fraction of valid pixels whose lower neighbour is also valid. It is about 0.5 for KITTI's annotated depth.
MIN_DENSE_FRACTION = 0.9


def compute_depth_metrics(predicted: np.ndarray, target: np.ndarray) -> dict[str, float]:
    """Return the `STANDARD_METRICS` of `predicted` against `target`, both (N,) positive metres with N >= 1."""
    predicted, target = predicted.astype(np.float64), target.astype(np.float64)
    difference, log_error = predicted - target, np.log(predicted / target)
    ratio = np.maximum(predicted / target, target / predicted)
    metrics = {
        "abs_rel": np.mean(np.abs(difference) / target),
        "sq_rel": np.mean(difference**2 / target),
        "rmse": np.sqrt(np.mean(difference**2)),
        "rmse_log": np.sqrt(np.mean(log_error**2)),
        "log10": np.mean(np.abs(log_error)) / np.log(10),
        "silog": 100 * np.std(log_error),
        **{f"delta{power}": np.mean(ratio < 1.25**power) for power in (1, 2, 3)},
    }
    return {key: float(value) for key, value in metrics.items()}


def compute_kitti_metrics(predicted: np.ndarray, target: np.ndarray) -> dict[str, float]:
    """Return `compute_depth_metrics(predicted, target)` plus `KITTI_METRICS`, in percent or, for iRMSE, in 1/km."""
    predicted, target = predicted.astype(np.float64), target.astype(np.float64)
    relative_error, inverse_error = predicted / target - 1, 1 / predicted - 1 / target
    return compute_depth_metrics(predicted, target) | {
        "sq_error_rel": float(100 * np.mean(relative_error**2)),
        "abs_error_rel": float(100 * np.mean(np.abs(relative_error))),
        "irmse": float(1000 * np.sqrt(np.mean(inverse_error**2))),
    }


def is_dense(valid_mask: np.ndarray) -> bool:
    """Return whether ground truth with `valid_mask`, (H, W), is dense enough to locate depth boundaries."""
    valid_pair_count = np.count_nonzero(valid_mask[1:] & valid_mask[:-1])
    return bool(valid_pair_count > MIN_DENSE_FRACTION * np.count_nonzero(valid_mask[:-1]))


def compute_boundary_f1(predicted: np.ndarray, target: np.ndarray, valid_mask: np.ndarray) -> float:
    """Return Depth Pro's F1 score of the depth discontinuities between adjacent pixels, with no spatial tolerance.

    Args:
        predicted: (H, W) depth.
        target: (H, W) ground-truth depth.
        valid_mask: (H, W) boolean. Only pairs of valid pixels count, so that a hole creates no boundary.
    """
    log_depths = np.log(np.where(valid_mask, np.stack([predicted, target]), np.float32("nan")))
    thresholds = np.log(BOUNDARY_RATIOS)[:, None]
    precision, recall = 0.0, 0.0  # averaged over four directions
    for axis in 1, 2:
        gradients = np.diff(log_depths, axis=axis).reshape(2, -1)
        is_candidate = (np.abs(gradients) > thresholds[0]).any(0)  # most pairs are below every threshold
        gradients = gradients[:, is_candidate]
        for sign in 1, -1:
            predicted_edges, target_edges = sign * gradients[:, None] > thresholds
            true_positives = (predicted_edges & target_edges).sum(1)
            precision += true_positives / np.maximum(predicted_edges.sum(1), 1) / 4
            recall += true_positives / np.maximum(target_edges.sum(1), 1) / 4
    f1_by_threshold = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    return float(np.average(f1_by_threshold, weights=BOUNDARY_RATIOS))
