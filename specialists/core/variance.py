"""Log-variance estimation: training-free estimates, the paper's variance head, and specialists that support it."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ...common.geometry.tensors import mirror_images
from .base import Images, Specialist
from .cues import LOG_VARIANCE_RANGE, Cue

MIRRORED_VIEWS = "disagreement between mirrored views"


def compute_disagreement_log_variance(cue: Cue, squared_differences: Tensor) -> Tensor:
    """Convert `squared_differences`, (B, N, h, w), between estimates of `cue` to a log-variance, (B, 1, h, w)."""
    # Estimates that agree can still be wrong.
    min_variance = (0.01 * (cue.high - cue.low)) ** 2 if cue.is_bounded else 1e-6
    return (squared_differences.mean(1, keepdim=True) + min_variance).log()


def predict_mirrored(cue: Cue, images: Images, estimate: Callable[[Images], Tensor]) -> Tensor:
    """Apply `estimate` to the flipped `images`, and flip its (B, C, h, w) result back as `cue` declares."""
    mirrored_value = estimate(Images(*mirror_images(images.rgb, images.intrinsics))).flip(3)
    mirrored_value[:, list(cue.mirror_negates)] *= -1
    return mirrored_value


def compute_mirror_log_variance(
    cue: Cue, images: Images, value: Tensor, estimate: Callable[[Images], Tensor]
) -> Tensor:
    """Estimate a log-variance from the disagreement between an image and its horizontal flip.

    Args:
        cue: The cue's declaration.
        images: The input batch.
        value: (B, C, h, w), the result of `estimate(images)`.
        estimate: The function from images to the cue's value.

    Returns:
        (B, 1, h, w).
    """
    mirrored_value = predict_mirrored(cue, images, estimate)
    # Two views give a single sample of the variance, so it is averaged over 3x3 cells.
    variance = F.avg_pool2d((value - mirrored_value).square() / 2, 3, stride=1, padding=1, count_include_pad=False)
    return compute_disagreement_log_variance(cue, variance)


class VarianceHead(nn.Module):
    """A per-cell MLP from a penultimate layer, (B, `channels`, h, w), to a log-variance, (B, 1, h, w)."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.BatchNorm2d(channels, affine=False), nn.Conv2d(channels, 16, 1), nn.ReLU(), nn.Conv2d(16, 1, 1)
        )

    def forward(self, penultimate: Tensor) -> Tensor:
        low, high = LOG_VARIANCE_RANGE
        return low + (high - low) * self.layers(penultimate).sigmoid()


class HeadOutput(NamedTuple):
    """A cue's value and the features for its variance head, on the cue's grid."""

    value: Tensor  # (B, C, h, w)
    penultimate: Tensor  # (B, F, h, w): the variance head's input


class FittableSpecialist(Specialist):
    """A specialist whose variance head `thirdeye specialists fit` can train."""

    def predict(self, images: Images) -> HeadOutput:
        """Return the cue's value for `images`, and the variance head's input."""
        raise NotImplementedError

    def save_fitted(self, head: VarianceHead, fitted_on: list[str], path: Path) -> None:
        """Write this specialist's weights, with `head` and its training data `fitted_on`, to `path` as safetensors."""
        raise NotImplementedError
