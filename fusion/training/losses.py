"""The loss terms (Eq. 5 to 7, and the bins' KL term). Each is masked, and returns one value per frame, (B,).

Maps are (B, 1, H, W), and depth is in log metres unless stated. `error` is the result of `compute_log_error`, and
`mask` is 1.0 at measured pixels. A frame without valid pixels has a loss and a gradient of zero.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...common.geometry.tensors import resample_maps
from ...pipeline.cache import Batch
from ...specialists.core.cues import LAYOUT, get_variance_key
from ..data.augment import CLEAN_LAYOUT_KEY
from ..model.network import NetworkOutput
from ..runs.recipe import LossSettings

GRADIENT_LEVEL_COUNT = 5
SSIM_WINDOW_SIZE = 8
FLICKER_BLOCK_SIZE = 32
DISTILLATION_BLOCK_SIZE = 8
MIN_OUTDOOR_DEPTH = 25.0  # metres; a frame with ground truth beyond this is assumed to have no ceiling
MIN_SKY_PROBABILITY = 0.6
MAX_SOLID_PROBABILITY = 0.15  # the sky probability below which a cell is a solid object
MAX_SKY_LOG_VARIANCE = -1.7
LABEL_ERROR_FLOOR = 0.05  # of log depth; about the network's own error, below which a more precise label adds nothing


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum((1, 2, 3)) / mask.sum((1, 2, 3)).clamp(min=1)


def _sum_blocks(values: Tensor, block_size: int) -> Tensor:
    return F.avg_pool2d(values, block_size, ceil_mode=True, divisor_override=1)


def _sum_2x2_blocks(values: Tensor) -> Tensor:
    """Return `_sum_blocks(values, 2)`, three times faster on a CPU."""
    rows, columns = values.shape[2:]
    padded = F.pad(values, (0, columns % 2, 0, rows % 2)) if rows % 2 or columns % 2 else values
    left, right = padded.unflatten(2, (-1, 2)).sum(3).unflatten(3, (-1, 2)).unbind(4)
    return left + right


def compute_scale_invariant_loss(error: Tensor, mask: Tensor, invariance: float, root: bool) -> Tensor:
    """Return mean(`error`^2) - `invariance` * mean(`error`)^2 over `mask`, or its square root if `root` is set."""
    loss = _compute_masked_mean(error.square(), mask) - invariance * _compute_masked_mean(error, mask).square()
    loss = loss.clamp(min=0)
    return (loss + 1e-6).sqrt() - 1e-3 if root else loss  # the offset avoids the infinite gradient of sqrt at 0


def compute_gradient_loss(error: Tensor, mask: Tensor) -> Tensor:
    """Return the multi-scale L1 norm of the spatial gradient of `error` over `mask`.

    Lidar points are rarely adjacent, so each level compares the mean errors of blocks that contain at least one point.
    """
    error_sum, point_count = error * mask, mask
    mean_error, is_occupied = error, mask
    loss = error.new_zeros(len(error))
    for level in range(GRADIENT_LEVEL_COUNT):
        if level:
            error_sum, point_count = _sum_2x2_blocks(error_sum), _sum_2x2_blocks(point_count)
            mean_error, is_occupied = error_sum / point_count.clamp(min=1), point_count.clamp(max=1)
        loss = loss + _compute_masked_mean(mean_error.diff(dim=3).abs(), is_occupied[..., 1:] * is_occupied[..., :-1])
        loss = loss + _compute_masked_mean(mean_error.diff(dim=2).abs(), is_occupied[:, :, 1:] * is_occupied[:, :, :-1])
    return loss / GRADIENT_LEVEL_COUNT


def compute_ssim_loss(log_depth: Tensor, log_target: Tensor, mask: Tensor) -> Tensor:
    """Return (1 - SSIM) / 2 of the depths `log_depth` and `log_target`, with window statistics taken over `mask`."""
    point_count = _sum_blocks(mask, SSIM_WINDOW_SIZE)
    # Normalized by the frame's geometric mean depth, so that the SSIM constants suit both rooms and streets.
    log_scale = _compute_masked_mean(log_target, mask)[:, None, None, None]
    x, y = (log_depth - log_scale).exp() * mask, (log_target - log_scale).exp() * mask
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = (
        _sum_blocks(values, SSIM_WINDOW_SIZE) / point_count.clamp(min=1) for values in (x, y, x * x, y * y, x * y)
    )
    luminance = (2 * mean_x * mean_y + 1e-4) / (mean_x**2 + mean_y**2 + 1e-4)
    covariance = mean_xy - mean_x * mean_y
    structure = (2 * covariance + 9e-4) / ((mean_xx - mean_x**2 + mean_yy - mean_y**2).clamp(min=0) + 9e-4)
    return _compute_masked_mean(((1 - luminance * structure) / 2).clamp(0, 1), (point_count >= 2).float())


def compute_bin_divergence(edges: Tensor, prior: Tensor) -> Tensor:
    """Return the KL divergence of the training depths' distribution over the bins from the uniform distribution.

    Args:
        edges: (B, K + 1) bin edges.
        prior: (K + 1,) quantiles of the training depths.
    """
    bin_count = len(prior) - 1
    lower = torch.searchsorted(prior, edges.detach().contiguous()).clamp(1, bin_count) - 1
    cumulative = (lower + (edges - prior[lower]) / (prior[lower + 1] - prior[lower])) / bin_count
    probability = cumulative.diff(dim=1).clamp(min=1e-8)
    return (probability * (probability * bin_count).log()).sum(1)


def compute_flicker_loss(error: Tensor, previous_error: Tensor, mask: Tensor, previous_mask: Tensor) -> Tensor:
    """Return the L1 difference of the block means of `error` over `mask` and `previous_error` over `previous_mask`.

    The blocks are large enough to show mostly the same surfaces in consecutive frames.
    """
    count, previous_count = _sum_blocks(mask, FLICKER_BLOCK_SIZE), _sum_blocks(previous_mask, FLICKER_BLOCK_SIZE)
    mean = _sum_blocks(error * mask, FLICKER_BLOCK_SIZE) / count.clamp(min=1)
    previous_mean = _sum_blocks(previous_error * previous_mask, FLICKER_BLOCK_SIZE) / previous_count.clamp(min=1)
    return _compute_masked_mean((mean - previous_mean).abs(), (count * previous_count).clamp(max=1))


def compute_sky_loss(log_depth: Tensor, min_log_depth: Tensor, is_sky: Tensor) -> Tensor:
    """Return the hinge loss of `log_depth` below `min_log_depth`, (B,), where `is_sky`, averaged over all pixels."""
    return ((min_log_depth[:, None, None, None] - log_depth).relu() * is_sky).mean((1, 2, 3))


def make_sky_pseudo_labels(batch: Batch) -> tuple[Tensor, Tensor]:
    """Label the pixels of `batch` that lie above the range sensor's field of view.

    Returns:
        The sky mask, (B, 1, H, W): the ground truth's sky and, outdoors, unmeasured pixels that the layout cue
        classifies as sky. And pseudo-labels in metres on the layout cue's grid, 0 where there is none: the remaining
        cells above the measurements are mostly trees and walls, which are vertical, so they get the depth of the
        highest measurement in their column.
    """
    layout = batch.get(CLEAN_LAYOUT_KEY, batch.get(LAYOUT.name))
    if layout is None or layout.shape[1] != LAYOUT.channels:
        return batch["sky"], torch.zeros_like(batch["depth"][:, :, :1, :1])
    sky_probability, grid = layout[:, 1:2], layout.shape[2:]
    depth = F.adaptive_max_pool2d(batch["depth"] * batch["valid"], grid)
    # The cue does not distinguish ceiling from sky, but the frame's depth range does.
    is_outdoors = depth.amax((2, 3), keepdim=True) > MIN_OUTDOOR_DEPTH
    is_unmeasured = F.max_pool2d(depth, 3, 1, 1) == 0
    is_confident = batch[get_variance_key(LAYOUT.name)] < MAX_SKY_LOG_VARIANCE  # false under cue dropout
    is_candidate = is_outdoors & is_unmeasured & is_confident
    is_sky_cell = is_candidate & (sky_probability > MIN_SKY_PROBABILITY)
    is_sky = batch["sky"] | (F.interpolate(is_sky_cell.float(), batch["sky"].shape[2:]) > 0)
    measurements_above = (depth > 0).cumsum(2)
    column_depth = (depth * (measurements_above == 1)).sum(2, keepdim=True)
    is_solid = (sky_probability < MAX_SOLID_PROBABILITY) & (resample_maps(batch["sky"].float(), grid) == 0)
    return is_sky, column_depth * (is_candidate & is_solid & (measurements_above == 0))


def compute_column_depth_loss(log_depth: Tensor, target_depth: Tensor) -> Tensor:
    """Return the L1 loss of `log_depth` against log `target_depth`, masked where `target_depth` (metres) is 0.

    Without this term, the sky loss spreads to every pixel that has no ground truth.
    """
    error = resample_maps(log_depth, target_depth.shape[2:]) - target_depth.clamp(min=1e-3).log()
    return (error.abs() * (target_depth > 0)).mean((1, 2, 3))


def compute_distillation_loss(log_depth: Tensor, teacher_log_depth: Tensor, mask: Tensor) -> Tensor:
    """Return the L1 distance of `log_depth` from `teacher_log_depth` in blocks where `mask` has no measurement."""
    point_count = _sum_blocks(mask, DISTILLATION_BLOCK_SIZE)
    distance = _sum_blocks((log_depth - teacher_log_depth).abs(), DISTILLATION_BLOCK_SIZE) / DISTILLATION_BLOCK_SIZE**2
    return (distance * (point_count == 0)).mean((1, 2, 3))


def compute_laplace_nll(log_scale: Tensor, error: Tensor, mask: Tensor) -> Tensor:
    """Return the negative log-likelihood of `error` over `mask`, up to a constant, under a Laplace distribution.

    `log_scale` is (B, 1, h, w), and is the only input that receives a gradient.
    """
    grid = log_scale.shape[2:]
    coverage = resample_maps(mask, grid)
    mean_error = resample_maps(error.detach().abs() * mask, grid) / coverage.clamp(min=1e-6)
    return _compute_masked_mean(mean_error * (-log_scale).exp() + log_scale + 3, (coverage > 0).float())


def compute_log_error(log_depth: Tensor, batch: Batch) -> Tensor:
    """Return `log_depth` minus the log ground truth of `batch`, centred for frames without metric scale."""
    error = log_depth - torch.where(batch["valid"], batch["depth"], 1).log()  # masked first: NaN * 0 is NaN
    offset = torch.where(batch["metric"], 0, _compute_masked_mean(error, batch["valid"].float()))
    return error - offset[:, None, None, None]


def compute_label_weights(batch: Batch) -> Tensor:
    """Return the weight of each pixel of `batch`: 1 for a measurement, less for an uncertain computed label, else 0."""
    mask = batch["valid"].float()
    if (log_variance := batch.get(get_variance_key("depth"))) is None:
        return mask
    return mask / (1 + log_variance.exp() / LABEL_ERROR_FLOOR**2)


def compute_validation_metrics(output: NetworkOutput, batch: Batch) -> Tensor:
    """Return (B, 3) for `output` on `batch`: AbsRel, and the actual and predicted mean absolute log error."""
    error = compute_log_error(output.log_depth, batch)
    maps = error.expm1().abs(), error.abs(), resample_maps(output.log_error.exp(), error.shape[2:])
    return torch.stack([_compute_masked_mean(values, batch["valid"]) for values in maps], 1)


def compute_depth_losses(
    output: NetworkOutput,
    error: Tensor,
    mask: Tensor,
    prior: Tensor,
    weights: LossSettings,
    label_weights: Tensor | None = None,
) -> dict[str, Tensor]:
    """Compute the supervised terms that have a non-zero weight.

    Args:
        output: The network's output.
        error: The error of `output.log_depth`.
        mask: The measured pixels.
        prior: (K + 1,) quantiles of the training depths.
        weights: The weight of each term.
        label_weights: The weight of each pixel in the two per-pixel terms. Defaults to `mask`.

    Returns:
        Each unweighted term by name, and their weighted sum as "total".
    """
    pixel_weights = mask if label_weights is None else label_weights
    optional_terms: dict[str, Callable[[], Tensor]] = {
        "absolute": lambda: _compute_masked_mean(error.abs(), pixel_weights),
        "gradient": lambda: compute_gradient_loss(error, mask),
        "ssim": lambda: compute_ssim_loss(output.log_depth, (output.log_depth - error).detach(), mask),
        "cue": lambda: output.cue_penalty,
        "bins": lambda: compute_bin_divergence(output.bin_edges, prior),
    }
    terms = {name: compute_term() for name, compute_term in optional_terms.items() if getattr(weights, name)}
    main_term = compute_scale_invariant_loss(error, pixel_weights, weights.scale_invariance, weights.root)
    total = weights.main * main_term + sum(getattr(weights, name) * term for name, term in terms.items())
    return {"total": total, "scale_invariant": main_term, **terms}
