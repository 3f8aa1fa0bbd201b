"""Fitting of one head: a cue head by its own loss, a variance head by maximum likelihood, a context head by PCA."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ...common.errors import DataError
from ...common.progress import create_progress_bar
from ...specialists.core.variance import HeadOutput, VarianceHead
from ...specialists.dinov2.heads import ContextHead, CueHead
from .samples import Sample, collate_features, collate_images, collate_labels, make_batches

BATCH_SIZE = 4  # frames
MAX_VARIANCE_CELLS = 400_000  # sampled from the held-out frames; a variance head has only a few hundred weights
VARIANCE_STEPS = 600
VARIANCE_BATCH_SIZE = 4096  # cells
WHITENING_EXPONENT = 0.5  # each principal component is divided by its standard deviation to this power


def _train_module[Batch](
    description: str,
    module: nn.Module,
    batches: Sequence[Batch],
    compute_loss: Callable[[Batch], Tensor],
    learning_rate: float,
) -> None:
    """Take one AdamW step on `module` for each of `batches`, with a one-cycle schedule, then set eval mode."""
    optimizer = torch.optim.AdamW(module.parameters(), learning_rate, weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, total_steps=len(batches) + 20, pct_start=0.1, cycle_momentum=False
    )
    module.train()
    with create_progress_bar(description, len(batches), "step") as progress_bar:
        for batch in batches:
            optimizer.zero_grad()
            compute_loss(batch).backward()
            nn.utils.clip_grad_norm_(module.parameters(), 1)
            optimizer.step()
            scheduler.step()
            progress_bar.update()
    module.eval()


def fit_cue_head(head: CueHead, samples: Sequence[Sample], epochs: int, device: torch.device) -> None:
    """Train a cue head in place.

    Args:
        head: The head, on `device`.
        samples: Training frames with backbone features.
        epochs: The number of passes over `samples`.
        device: The training device.
    """

    def compute_loss(batch: list[Sample]) -> Tensor:
        value, _ = head(collate_features(batch, device), collate_images(batch, device))
        return head.compute_loss(value, *collate_labels(batch, head.cue.name, device))

    rng = np.random.default_rng(0)
    batches = [batch for _ in range(epochs) for batch in make_batches(samples, BATCH_SIZE, rng)]
    _train_module(head.cue.name, head, batches, compute_loss, learning_rate=2e-3)


def fit_variance_head(
    cue_name: str,
    predict_batch: Callable[[list[Sample]], HeadOutput],
    samples: Sequence[Sample],
    device: torch.device,
    get_targets: Callable[[list[Sample]], tuple[Tensor, Tensor]] | None = None,
) -> VarianceHead:
    """Fit a variance head to a network's squared errors, by Gaussian negative log-likelihood.

    Args:
        cue_name: The cue that the network predicts.
        predict_batch: Returns the network's value and penultimate features for a batch.
        samples: Frames that the network was not trained on. Otherwise the head would learn the training error.
        device: The training device.
        get_targets: Returns the target and its valid mask for a batch, both (B, C, h, w). None selects the labels
            derived from depth.

    Returns:
        The head, in eval mode on `device`.

    Raises:
        DataError: If fewer than 2 cells have a valid target.
    """
    feature_chunks, error_chunks = [], []
    for batch in make_batches(samples, BATCH_SIZE):
        with torch.no_grad():
            value, penultimate = predict_batch(batch)
            target, valid_mask = get_targets(batch) if get_targets else collate_labels(batch, cue_name, device)
        cell_errors = ((value - target).square() * valid_mask).sum(1) / valid_mask.sum(1).clamp(min=1)
        valid_indices = valid_mask.any(1).flatten().nonzero()[:, 0]
        max_cell_count = MAX_VARIANCE_CELLS * len(batch) // len(samples)
        sampled_indices = valid_indices[torch.randperm(len(valid_indices))[:max_cell_count]]
        feature_chunks.append(penultimate.movedim(1, -1).flatten(0, 2)[sampled_indices].float())
        error_chunks.append(cell_errors.flatten()[sampled_indices])
    features = torch.cat(feature_chunks)[..., None, None]  # each cell is a 1x1 image
    squared_errors = torch.cat(error_chunks)
    cell_count = len(squared_errors)
    if cell_count < 2:
        raise DataError(
            f"Fitting the variance of {cue_name!r} needs at least 2 labeled cells, got {cell_count}. "
            "Use a cache with denser depth."
        )
    head = VarianceHead(features.shape[1]).to(device)

    def compute_negative_log_likelihood(indices: Tensor) -> Tensor:
        log_variance = head(features[indices]).flatten()
        return (squared_errors[indices] * (-log_variance).exp() + log_variance).mean() / 2

    index_batches = list(torch.randint(cell_count, (VARIANCE_STEPS, VARIANCE_BATCH_SIZE)))
    _train_module(f"{cue_name} variance", head, index_batches, compute_negative_log_likelihood, learning_rate=1e-2)
    return head


@torch.no_grad()
def fit_context_head(head: ContextHead, features: Iterable[Tensor], block_widths: list[int]) -> None:
    """Set a context head to the leading principal components of backbone features, partly whitened.

    Args:
        head: The head, which is modified in place.
        features: Batches of backbone features, each (B, C, h, w).
        block_widths: The channel count of each backbone block that is concatenated in C. Each block is scaled to a
            mean variance of 1 before the PCA.
    """
    token_count, token_sum, outer_product_sum = 0, torch.zeros(()).double(), torch.zeros(()).double()
    for batch in features:
        tokens = batch.movedim(1, -1).flatten(0, 2)
        token_count += len(tokens)
        token_sum = token_sum + tokens.sum(0).cpu().double()
        outer_product_sum = outer_product_sum + (tokens.T @ tokens).cpu().double()
    mean = token_sum / token_count
    covariance = outer_product_sum / token_count - mean.outer(mean)
    block_variances = covariance.diag().split(block_widths)
    channel_scales = torch.cat([block.mean().sqrt().clamp(min=1e-6).expand_as(block) for block in block_variances])
    eigenvalues, eigenvectors = torch.linalg.eigh(covariance / channel_scales.outer(channel_scales))  # ascending
    component_count = len(head.gain)
    component_std = eigenvalues.flip(0)[:component_count].clamp(min=1e-6).sqrt()
    whitened_std = component_std ** (1 - WHITENING_EXPONENT)
    head.mean.copy_(mean)
    head.spread.copy_(channel_scales)
    head.axes.copy_(eigenvectors.flip(1)[:, :component_count].T)
    # The first component is scaled to a standard deviation of 2, so that the stored range covers 4 of them.
    head.gain.copy_(2 * whitened_std / whitened_std[0] / component_std)
