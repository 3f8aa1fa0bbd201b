"""Adds uncertainty in proportion to the distance of an image's `context` features from the training frames'."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.sampling import sample_evenly
from ...pipeline.cache import FrameRecord, Reader
from ..data.loader import iterate_eval_batches
from ..data.training_set import TrainingSet
from .run import Run

FEATURES_FILE = "features.safetensors"
FEATURE_CUE = "context"
MAX_FRAME_COUNT = 600  # training frames; a quarter as many validation frames are sampled
COMPONENT_COUNT = 192  # the leading components encode the type of scene
ERROR_PER_DISTANCE = 0.25  # log-depth error per unit of cosine distance beyond the validation median


def _pool_features(context: Tensor) -> Tensor:
    """Average `context`, (B, C', h, w), into (B, C) unit vectors."""
    return F.normalize(context[:, :COMPONENT_COUNT].float().mean((2, 3)), dim=1)


class OutOfDistributionEstimator(NamedTuple):
    """A nearest-neighbor estimator of the error that distribution shift adds.

    Attributes:
        train_features: The (N, C) pooled features of training frames.
        median_distance: The median distance of the validation frames, on which the uncertainty is calibrated.
    """

    train_features: Tensor
    median_distance: Tensor

    @classmethod
    def load(cls, run: Run, device: torch.device) -> Self | None:
        """Load the estimator of `run` onto `device`. Returns None for a run without `context` or of format 1."""
        if not (run.directory / FEATURES_FILE).exists():
            return None
        tensors, _ = run.load_tensors(FEATURES_FILE)
        return cls(tensors["known"].float().to(device), tensors["usual"].to(device))

    def compute_distance(self, features: Tensor) -> Tensor:
        """Return the cosine distance, (B,), from each of the pooled `features` to the nearest training frame."""
        return 1 - (features @ self.train_features.T).amax(1)

    def estimate_error(self, context: Tensor) -> Tensor:
        """Return the log-depth error, (B,), to add to the network's estimate for `context`, (B, C, h, w)."""
        return ERROR_PER_DISTANCE * (self.compute_distance(_pool_features(context)) - self.median_distance).relu()


def _load_warm_start_estimator(run: Run, device: torch.device) -> OutOfDistributionEstimator | None:
    record = run.read_record()
    is_warm_start = record.init and record.recipe.keep_start
    return OutOfDistributionEstimator.load(Run.from_name(record.init), device) if is_warm_start else None


def save_training_features(run: Run, datasets: Sequence[TrainingSet], device: torch.device) -> None:
    """Store pooled features of a sample of `datasets` in `run`, computed on `device`, if there is a `context`."""

    def sample_features(reader: Reader, rows: list[FrameRecord], fraction: float) -> list[Tensor]:
        sampled_rows = sample_evenly(rows, max(round(MAX_FRAME_COUNT * fraction), 1))
        return [_pool_features(batch[FEATURE_CUE]) for batch in iterate_eval_batches(reader, sampled_rows, device, 4)]

    if FEATURE_CUE not in run.read_record().cues:
        return
    frame_count = sum(len(dataset.train) for dataset in datasets)
    train_batches, val_batches = [], []
    for dataset in datasets:
        fraction = len(dataset.train) / frame_count
        train_batches += sample_features(dataset.reader, dataset.train, fraction)
        val_batches += sample_features(dataset.reader, dataset.val, fraction / 4)
    estimator = OutOfDistributionEstimator(torch.cat(train_batches), torch.zeros(()))
    if val_batches:
        estimator = estimator._replace(median_distance=estimator.compute_distance(torch.cat(val_batches)).median())
    elif initial_estimator := _load_warm_start_estimator(run, device):
        # The run also keeps the calibration of its uncertainty, which was measured at this distance.
        estimator = estimator._replace(median_distance=initial_estimator.median_distance)
    run.save_tensors(FEATURES_FILE, {"known": estimator.train_features.half(), "usual": estimator.median_distance}, {})
