"""The reliability gate (Eq. 1), and the projection of each cue into the network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...specialists.core.cues import Cue
from .settings import ModelSettings


def _compute_frame_log_variance(log_variance: Tensor) -> Tensor:
    """Return the log of each frame's mean variance, (B, 1, 1, 1)."""
    return log_variance.exp().mean((2, 3), keepdim=True).log()


class CueInput(nn.Module):
    """All parameters of one cue, grouped so that a cue can be added to a trained network.

    Args:
        cue: The cue's declaration.
        settings: The gate's settings and the stages' widths.
        guide_width: The channel count of the convex upsampler's guide, or 0 if there is none.
    """

    centre: Tensor
    worst: Tensor
    scale: Tensor

    def __init__(self, cue: Cue, settings: ModelSettings, guide_width: int) -> None:
        super().__init__()
        self.cue, self.settings = cue, settings
        self.register_buffer("centre", torch.zeros(()))  # the energy-weighted mean log-variance
        self.register_buffer("worst", torch.zeros(()))  # the log of the maximum per-frame mean variance
        self.register_buffer("scale", torch.ones(()))  # the root mean square of the values
        # A cue finer than 1/4 size is pixel-unshuffled instead of downsampled, which preserves thin lines.
        self.is_fine = cue.stride < 4
        joins_v3 = cue.stride >= 16 and settings.coarse_cues_join_v3
        widths = {"v2": settings.v2_width}
        widths |= {"v3": settings.v3_widths[1]} if joins_v3 else {}
        widths |= {"guide": guide_width} if self.is_fine and guide_width else {}
        self.widths = widths  # output channels by destination
        self.weights = nn.Linear(cue.channels * (16 if self.is_fine else 1), sum(widths.values()), bias=False)
        self.uncertainty_weights = nn.Parameter(torch.zeros(settings.v2_width))

    def _normalize_prior(self, value: Tensor) -> Tensor:
        """Convert a depth prior to units that are comparable between frames. Other cues are unchanged."""
        if self.cue.prior == "metres":
            return torch.where(value > 0, value.clamp(0.1, 300).log() - 1, 0)
        if self.cue.prior == "inverse":
            centered = value - value.mean((2, 3), keepdim=True)
            return centered / (centered.abs().mean((2, 3), keepdim=True) + 1e-6)
        return value

    @torch.no_grad()
    def calibrate(self, value: Tensor, log_variance: Tensor) -> None:
        """Set the gate's statistics from `value`, (B, C, h, w), and `log_variance`, (B, 1, h, w), of training frames.

        The mean log-variance is weighted by the cue's energy. An edge map has low variance only where it is empty, so
        an unweighted mean would suppress every edge.
        """
        energy = self._normalize_prior(value).square().mean(1, keepdim=True) + 1e-12
        self.centre.copy_((energy * log_variance).sum() / energy.sum())
        self.worst.copy_(_compute_frame_log_variance(log_variance).max())
        min_scale = 1e-3 * (self.cue.high - self.cue.low) if self.cue.is_bounded else 1e-6
        self.scale.copy_(energy.mean().sqrt().clamp(min=min_scale))

    @torch.no_grad()
    def zero_v2_weights(self) -> None:
        """Set the projection into V2 to zero. The other destinations keep their weights."""
        self.weights.weight[: self.widths["v2"]] = 0

    def compute_excess(self, log_variance: Tensor) -> Tensor:
        """Return the centered and clamped `log_variance`, (B, 1, h, w). The gate is exp(-excess)."""
        if not self.settings.gating:
            return torch.zeros_like(log_variance)
        excess = (log_variance - self.centre).clamp(*self.settings.gate_clamp)
        if not self.settings.frame_gate:
            return excess
        # Per cell, noise has about the variance of a true edge. Only the mean over the frame separates them.
        frame_excess = _compute_frame_log_variance(log_variance) - self.worst
        return excess + frame_excess.clamp(0.0, self.settings.gate_clamp[1])

    def forward(self, value: Tensor, excess: Tensor) -> dict[str, Tensor]:
        """Gate and project the cue.

        Args:
            value: (B, C, h, w) cue values, at the image's size if `is_fine`.
            excess: (B, 1, h, w), from `compute_excess`.

        Returns:
            A (B, width, h', w') map for each destination in `widths`: at 1/4 size if `is_fine`, else at the cue's.
        """
        value, gate = self._normalize_prior(value), (-excess).exp() / self.scale
        if self.is_fine:
            projected = self.weights(F.pixel_unshuffle(value * gate, 4).permute(0, 2, 3, 1))
        else:  # the gate is a scalar per cell, so it is applied after the projection, which has fewer channels
            projected = self.weights(value.permute(0, 2, 3, 1)) * gate.permute(0, 2, 3, 1)
        projections = projected.permute(0, 3, 1, 2).split(list(self.widths.values()), 1)
        return dict(zip(self.widths, projections, strict=True))
