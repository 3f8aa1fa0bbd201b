"""Keeps the starting model's metric scale when no label has one. It would drift under a scale-invariant loss."""

import statistics
from collections.abc import Sequence

import torch

from ...common.sampling import sample_evenly
from ..data.loader import iterate_eval_batches
from ..data.training_set import TrainingSet
from ..model.network import FusionNetwork
from ..runs.run import BEST_WEIGHTS_FILE, Run, RunRecord

FRAME_COUNT = 16  # per cache


def should_inherit_scale(record: RunRecord, initial_run: Run | None) -> bool:
    """Return whether `record` is a warm start from the metric `initial_run`, on labels without metric scale."""
    is_warm_start = initial_run and record.recipe.keep_start and initial_run.read_record().metric_sources
    has_scale_parameter = record.recipe.model.camera
    return bool(is_warm_start and has_scale_parameter) and not any(source.dataset.metric for source in record.sources)


@torch.no_grad()
def measure_log_scale(network: FusionNetwork, datasets: Sequence[TrainingSet], device: torch.device) -> float:
    """Return the mean, over training frames of `datasets`, of the median log depth of `network` where there are labels.

    The network is moved to `device`, and put in evaluation mode.
    """
    network.to(device).eval()
    return statistics.fmean(
        float(network(batch).log_depth[batch["valid"]].median())
        for dataset in datasets
        for batch in iterate_eval_batches(dataset.reader, sample_evenly(dataset.train, FRAME_COUNT), device, 1)
    )


def restore_log_scale(run: Run, log_scale: float, datasets: Sequence[TrainingSet], device: torch.device) -> None:
    """Rescale the best weights of `run` so that `measure_log_scale` on `datasets` and `device` gives `log_scale`."""
    network = run.load_network(device)
    network.log_focal += measure_log_scale(network, datasets, device) - log_scale
    run.save_tensors(BEST_WEIGHTS_FILE, network.state_dict(), run.load_tensors(BEST_WEIGHTS_FILE)[1])
