"""Adapts a user's nn.Module to the interface of the fusion network."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...common.errors import PluginError
from ...common.geometry.tensors import resample_maps
from ...common.plugins import wrap_plugin_error
from ...pipeline.cache import Batch
from ...specialists.core.cues import Cue, get_variance_key
from .network import FusionNetwork, NetworkOutput
from .settings import ModelSettings


class DepthRange(nn.Module):
    """Replaces AdaptiveBins with only its `prior`: the `bin_count` + 1 quantiles of the training log depth."""

    def __init__(self, bin_count: int) -> None:
        super().__init__()
        self.prior = nn.Buffer(torch.linspace(-1, 3, bin_count + 1))


class CustomNetwork(FusionNetwork):
    """Wraps a user's network. It has no gates or memory, and predicts one uncertainty for all pixels.

    Args:
        cues: The input cues, which are passed to `network_class`.
        settings: The model settings. `network` is the name used in error messages.
        network_class: The user's class.

    Raises:
        PluginError: `network_class` is not an nn.Module, or its constructor failed.
    """

    def __init__(self, cues: Sequence[Cue], settings: ModelSettings, network_class: type[nn.Module]) -> None:
        super().__init__(cues, settings)
        self.name = str(settings.network)
        if not (isinstance(network_class, type) and issubclass(network_class, nn.Module)):
            raise PluginError(f"{self.name} is not a network. Make it a subclass of torch.nn.Module.")
        try:
            self.own = network_class(list(cues))
        except Exception as error:
            raise wrap_plugin_error(self.name, error) from error

    def _build_layers(self, cues: Sequence[Cue], settings: ModelSettings) -> None:
        self.cue_inputs = []
        self.bins = DepthRange(settings.bins)  # type: ignore[assignment]
        self.offset = nn.Buffer(torch.zeros(()))  # set before training, to give the initial output metric scale
        self.log_error = nn.Parameter(torch.tensor([-2.0]))
        # Only the keys that exist at inference, so that the network cannot read the ground truth.
        self.input_keys = [
            "image",
            "intrinsics",
            *(key for cue in cues for key in (cue.name, get_variance_key(cue.name))),
        ]

    def forward(self, batch: Batch, memory: Tensor | None = None) -> NetworkOutput:
        """Run the user's network on `batch`, and resize and rescale its log depth. `memory` is ignored."""
        batch_size, _, height, width = batch["image"].shape
        try:
            log_depth = self.own({key: batch[key] for key in self.input_keys})
        except Exception as error:
            raise wrap_plugin_error(self.name, error) from error
        if not (isinstance(log_depth, Tensor) and log_depth.dim() == 4 and log_depth.shape[:2] == (batch_size, 1)):
            actual = (
                f"shape {tuple(log_depth.shape)}" if isinstance(log_depth, Tensor) else f"a {type(log_depth).__name__}"
            )
            raise PluginError(
                f"{self.name} returned {actual}. Return log depth as a tensor of shape ({batch_size}, 1, h, w)."
            )
        shift = self.compute_focal_shift(batch["intrinsics"]) + self.offset
        return NetworkOutput(
            log_depth=resample_maps(log_depth.float(), (height, width)) + shift[:, None, None, None],
            bin_edges=self.bins.prior.expand(batch_size, -1),
            memory=shift.new_zeros(batch_size, 0, self.settings.memory_width),
            cue_penalty=torch.zeros_like(shift),
            log_error=self.log_error.repeat(batch_size, 1, math.ceil(height / 4), math.ceil(width / 4)),
        )
