"""Fits the refinement's blend weights and tolerance after training with a prior.

The fit uses validation frames, since the network is much more accurate on its training frames than in use.
"""

from collections.abc import Sequence

import torch
from scipy.optimize import minimize
from torch import Tensor

from ...common.sampling import sample_evenly
from ...pipeline.cache import Batch
from ..data.loader import iterate_eval_batches
from ..data.training_set import TrainingSet
from ..model.refinement import DEFAULT_BLEND_WEIGHTS, Decomposition, Refinement, blend_depths
from ..runs.run import BEST_WEIGHTS_FILE, Run

REFINED_ABS_REL_KEY = "refined_abs_rel"  # in the metadata of the best weights
MAX_FRAME_COUNT = 100  # per cache
PIXEL_COUNT = 2_000  # per frame
TOLERANCES = (10.0, 0.7, 0.45, 0.3, 0.2, 0.12)
# The cost is log AbsRel, so both constants are relative changes of the error.
MIN_COST_REDUCTION = 0.01  # required of a lower tolerance, which replaces more of the prior's detail
DETAIL_PENALTY = 0.02  # per unit of blend weight on the network's own, blurrier detail


def _sample_pixels(refinement: Refinement, log_depth: Tensor, batch: Batch) -> list[list[Tensor]]:
    """For each tolerance, return one frame's decomposition and then its true log depth, each (1, C, 1, PIXEL_COUNT)."""
    valid_indices = batch["valid"].flatten().nonzero()[:, 0]
    indices = valid_indices[torch.linspace(0, len(valid_indices) - 1, PIXEL_COUNT).long()]
    target, samples = batch["depth"].log(), []
    if not batch["metric"].item():
        target = target + (log_depth - target)[batch["valid"]].mean()
    for tolerance in TOLERANCES:
        refinement.tolerance.fill_(tolerance)
        maps = *refinement.decompose_depths(log_depth, batch["prior"]), target
        samples.append([values.flatten(2)[:, :, None, indices].cpu() for values in maps])
    return samples


def _fit_blend_weights(maps: Decomposition, target: Tensor) -> tuple[float, float, Tensor]:
    """Return the minimum cost, its AbsRel against the log depth `target`, and the blend weights that reach it."""

    def compute_abs_rel(blend_weights: Tensor) -> Tensor:
        return (blend_depths(maps, blend_weights) - target).expm1().abs().mean()

    @torch.enable_grad()
    def compute_cost_and_gradient(values: Sequence[float]) -> tuple[float, list[float]]:
        blend_weights = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        cost = (compute_abs_rel(blend_weights) + 1e-6).log() + DETAIL_PENALTY * blend_weights[3]
        (gradient,) = torch.autograd.grad(cost, blend_weights)
        return cost.item(), gradient.tolist()

    # Weights of 0 select the prior and weights of 1 the network, so the result costs no more than either alone.
    results = [
        minimize(compute_cost_and_gradient, initial_weights, jac=True, bounds=[(0, 1)] * 4, tol=1e-5)
        for initial_weights in (DEFAULT_BLEND_WEIGHTS, (0, 0, 0, 0), (1, 1, 1, 1))
    ]
    best_result = min(results, key=lambda result: result.fun)
    blend_weights = torch.tensor(best_result.x.round(2), dtype=torch.float32)
    return best_result.fun, float(compute_abs_rel(blend_weights)), blend_weights


@torch.no_grad()
def fit_refinement(run: Run, datasets: Sequence[TrainingSet], device: torch.device) -> None:
    """Fit the refinement, and rewrite the best weights with it and its AbsRel.

    Args:
        run: The trained run. Without a prior, it is not modified.
        datasets: The caches' frames. Without validation frames, the run is not modified.
        device: The device that runs the network.
    """
    has_prior = any(version.cue.prior for version in run.read_record().cues.values())
    if not (has_prior and any(dataset.val for dataset in datasets)):
        return
    network = run.load_network(device)
    refinement = network.refinement
    assert refinement
    samples_by_frame = [
        _sample_pixels(refinement, network(batch).log_depth, batch)
        for dataset in datasets
        for batch in iterate_eval_batches(dataset.reader, sample_evenly(dataset.val, MAX_FRAME_COUNT), device, 1)
    ]
    best_cost, metadata = float("inf"), run.load_tensors(BEST_WEIGHTS_FILE)[1]
    for tolerance, samples in zip(TOLERANCES, zip(*samples_by_frame, strict=True), strict=True):
        *maps, target = map(torch.cat, zip(*samples, strict=True))
        cost, abs_rel, blend_weights = _fit_blend_weights(Decomposition(*maps), target)
        if cost < best_cost - MIN_COST_REDUCTION:
            best_cost, metadata[REFINED_ABS_REL_KEY] = cost, abs_rel
            refinement.load_state_dict({"shares": blend_weights, "tolerance": torch.tensor(tolerance)})
    run.save_tensors(BEST_WEIGHTS_FILE, network.state_dict(), metadata)
