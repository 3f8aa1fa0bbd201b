"""The depth range of the frames that a run was fine-tuned on. Its bins still span the starting model's range."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from .run import Run

if TYPE_CHECKING:
    from ..data.training_set import TrainingSet

DEPTH_STATISTICS_FILE = "depth_statistics.safetensors"
FAR_QUANTILE = 0.99  # excludes a sensor's outliers


class DepthStatistics(NamedTuple):
    """Training depths in metres, as seen with the focal length `focal`, in pixels at the network's input size."""

    median: float
    far: float  # the FAR_QUANTILE
    focal: float


def save_depth_statistics(run: Run, datasets: Sequence[TrainingSet]) -> None:
    """Store the statistics of the metric `datasets` in `run`, if it was initialized from another run."""
    record = run.read_record()
    metric_datasets = [dataset for dataset in datasets if dataset.reader.depth.layer.dataset_info.metric]
    if not (record.init and metric_datasets):
        return
    log_focal = float(np.concatenate([dataset.log_focals for dataset in metric_datasets]).mean())
    quantiles = []
    for dataset in metric_datasets:
        focal_shift = dataset.log_focals - log_focal if record.recipe.model.camera else 0
        quantiles.append(np.quantile(dataset.log_depths - focal_shift, [0.5, FAR_QUANTILE]))
    median, far = np.exp(np.max(quantiles, 0))  # of the farthest dataset
    statistics = DepthStatistics(float(median), float(far), math.exp(log_focal))
    run.save_tensors(
        DEPTH_STATISTICS_FILE, {name: torch.tensor(value) for name, value in statistics._asdict().items()}, {}
    )


def load_depth_statistics(run: Run) -> DepthStatistics | None:
    """Return the statistics stored in `run`, or None if it has none."""
    if not (run.directory / DEPTH_STATISTICS_FILE).exists():
        return None
    tensors, _ = run.load_tensors(DEPTH_STATISTICS_FILE)
    return DepthStatistics(*(float(tensors[name]) for name in DepthStatistics._fields))
