"""The paper's depth and segmentation metrics, computed for the left eye."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.special import ndtri

from ....specialists.binocular.network import CLASS_COUNT, BinocularNetwork
from .dataset import StereoDataset

# Metric -> display name.
METRIC_NAMES = {
    "rmse": "depth RMSE",
    "bias": "depth bias",
    "accuracy": "pixel accuracy",
    "hit_rate": "hit rate",
    "false_alarm_rate": "object false alarms",
    "d_prime": "d\N{PRIME}",
}


@dataclass
class Metrics:
    """The metrics of one condition on N images.

    Per-class values are taken over the images that contain the class, and are NaN if there is none.

    Attributes:
        rmse: The RMSE of normalized depth, (N,), or None without a depth branch.
        bias: The mean of ground truth minus prediction (positive is too near), (N,), or None without a depth branch.
        accuracy: The pixel accuracy, (N,).
        hit_rate: The mean hit rate, (25,).
        false_alarm_rate: The mean object false-alarm rate, (25,).
        d_prime: The mean d', (25,).
        d_prime_std: The standard deviation of d', (25,).
    """

    rmse: np.ndarray | None
    bias: np.ndarray | None
    accuracy: np.ndarray
    hit_rate: np.ndarray
    false_alarm_rate: np.ndarray
    d_prime: np.ndarray
    d_prime_std: np.ndarray

    def compute_means(self) -> dict[str, float | None]:
        """Return the mean of each metric in `METRIC_NAMES`, ignoring NaN, or None if it was not computed."""
        arrays = {name: getattr(self, name) for name in METRIC_NAMES}
        return {name: None if values is None else float(np.nanmean(values)) for name, values in arrays.items()}


def _compute_z_score(count: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Return the probit of `count` / `total`, with `count` clipped by half a pixel at each end to keep it finite."""
    return ndtri(np.clip(count, 0.5, total - 0.5) / total)


def compute_detection_metrics(confusion: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute signal detection metrics per image and class.

    False alarms are counted only on the pixels of other objects, not on the background.

    Args:
        confusion: Pixel counts by image, true class and predicted class, (N, 25, 25).

    Returns:
        The hit rate, the object false-alarm rate and d', each (N, 25). They are NaN where the image does not contain
        both the class and another object.
    """
    hits = confusion.diagonal(axis1=1, axis2=2)
    positives = confusion.sum(2)
    is_object = np.arange(CLASS_COUNT) > 0
    false_alarms = confusion[:, 1:].sum(1) - hits * is_object
    negatives = positives[:, 1:].sum(1, keepdims=True) - positives * is_object
    is_defined = (positives > 0) & (negatives > 0)
    positives, negatives = np.where(is_defined, positives, np.nan), np.where(is_defined, negatives, np.nan)
    d_prime = _compute_z_score(hits, positives) - _compute_z_score(false_alarms, negatives)
    return hits / positives, false_alarms / negatives, d_prime


@torch.no_grad()
def compute_metrics(network: BinocularNetwork, dataset: StereoDataset, viewing: str) -> Metrics:
    """Run `network` on every pair of `dataset` under `viewing`, a key of `VIEWINGS`, and return the metrics."""
    image_confusions, image_rmses, image_biases = [], [], []
    for batch in dataset.iterate_batches(viewing):
        output = network(*batch.images.unbind(1))
        confusion_indices = batch.classes[:, 0] * CLASS_COUNT + output.logits[:, 0].argmax(1)
        for indices in confusion_indices.flatten(1):
            counts = indices.bincount(minlength=CLASS_COUNT**2)
            image_confusions.append(counts.view(CLASS_COUNT, CLASS_COUNT).cpu().numpy())
        if output.depth is not None:
            depth_error = (batch.depth - output.depth).flatten(1)
            image_rmses += depth_error.square().mean(1).sqrt().tolist()
            image_biases += depth_error.mean(1).tolist()
    confusion = np.stack(image_confusions)
    hit_rate, false_alarm_rate, d_prime = map(np.ma.masked_invalid, compute_detection_metrics(confusion))
    return Metrics(
        rmse=np.array(image_rmses) if image_rmses else None,
        bias=np.array(image_biases) if image_biases else None,
        accuracy=confusion.trace(axis1=1, axis2=2) / confusion.sum((1, 2)),
        hit_rate=hit_rate.mean(0).filled(np.nan),
        false_alarm_rate=false_alarm_rate.mean(0).filled(np.nan),
        d_prime=d_prime.mean(0).filled(np.nan),
        d_prime_std=d_prime.std(0).filled(np.nan),
    )
