"""The training objective: the network's forward pass and the weighted sum of all loss terms."""

import torch
from torch import Tensor, nn

from ...common.errors import PluginError
from ...common.plugins import import_code, wrap_plugin_error
from ...pipeline.cache import Batch
from ..model.network import FusionNetwork, NetworkOutput
from ..runs.recipe import LossSettings
from . import losses


class Objective(nn.Module):
    """The network and its loss in one module, so that they compile to one graph.

    Args:
        network: The network to train.
        weights: The weight of each loss term.
        teacher: For fine-tuning, the frozen initial network.
        half_dtype: The autocast dtype of both networks, or None for float32.
    """

    def __init__(
        self,
        network: FusionNetwork,
        weights: LossSettings,
        teacher: FusionNetwork | None = None,
        half_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.teacher, self.half_dtype = teacher, half_dtype
        self.network, self.weights = network, weights
        self.custom_losses = {name: import_code(name) for name in weights.own}

    def forward(self, batch: Batch, clip_length: int = 1) -> dict[str, Tensor]:
        """Return each unweighted loss term by name, and their weighted sum as "total", with one value per clip.

        `batch` holds clips of `clip_length` frames in time order.
        """
        memory, previous, step_terms = None, None, []
        for tensors in zip(*(tensor.chunk(clip_length) for tensor in batch.values()), strict=True):
            frames = dict(zip(batch, tensors, strict=True))
            with self._autocast(frames):
                output = self.network(frames, memory)
            error, mask = losses.compute_log_error(output.log_depth, frames), frames["valid"].float()
            prior, label_weights = self.network.bins.prior, losses.compute_label_weights(frames)
            terms = losses.compute_depth_losses(output, error, mask, prior, self.weights, label_weights)
            auxiliary_terms = self._compute_auxiliary_terms(output, frames, error, mask)
            if self.weights.flicker and previous:
                previous_error, previous_mask = previous
                auxiliary_terms["flicker"] = losses.compute_flicker_loss(error, previous_error, mask, previous_mask)
            elif self.weights.flicker:
                auxiliary_terms["flicker"] = error.new_zeros(len(error))
            for name, term in auxiliary_terms.items():
                terms |= {name: term, "total": terms["total"] + self.weights.get_term_weight(name) * term}
            memory, previous = output.memory, (error, mask)
            step_terms.append(terms)
        return {name: torch.stack([terms[name] for terms in step_terms]).mean(0) for name in step_terms[0]}

    def _autocast(self, frames: Batch) -> torch.autocast:
        return torch.autocast(frames["image"].device.type, self.half_dtype, enabled=self.half_dtype is not None)

    def _compute_auxiliary_terms(
        self, output: NetworkOutput, frames: Batch, error: Tensor, mask: Tensor
    ) -> dict[str, Tensor]:
        """Return the unweighted terms of a single time step that `compute_depth_losses` does not."""
        # Computed even at weight 0, since DDP requires a gradient for the uncertainty head.
        terms = {"uncertainty": losses.compute_laplace_nll(output.log_error, error, mask)}
        if self.weights.sky or self.weights.column_depth:
            terms |= self._compute_pseudo_label_terms(output.log_depth, frames)
        if self.teacher and self.weights.distillation:
            with torch.no_grad(), self._autocast(frames):
                teacher_log_depth = self.teacher(frames).log_depth
            terms["distillation"] = losses.compute_distillation_loss(output.log_depth, teacher_log_depth, mask)
        return terms | {name: self._compute_custom_term(name, output.log_depth, frames) for name in self.custom_losses}

    def _compute_pseudo_label_terms(self, log_depth: Tensor, frames: Batch) -> dict[str, Tensor]:
        is_sky, column_depth = losses.make_sky_pseudo_labels(frames)
        terms = {}
        if self.weights.column_depth:
            terms["column_depth"] = losses.compute_column_depth_loss(log_depth, column_depth) * frames["metric"]
        if self.weights.sky:
            min_log_depth = self.network.bins.prior[-2] + self.network.compute_focal_shift(frames["intrinsics"])
            terms["sky"] = losses.compute_sky_loss(log_depth, min_log_depth, is_sky)
        return terms

    def _compute_custom_term(self, name: str, log_depth: Tensor, frames: Batch) -> Tensor:
        try:
            loss = self.custom_losses[name](log_depth, frames)
        except Exception as error:
            raise wrap_plugin_error(name, error) from error
        if not (isinstance(loss, Tensor) and loss.shape in ((), log_depth.shape[:1]) and loss.requires_grad):
            raise PluginError(
                f"The loss {name} must return a tensor of shape () or ({len(log_depth)},) that is differentiable with "
                "respect to log_depth."
            )
        return loss.expand(len(log_depth))
