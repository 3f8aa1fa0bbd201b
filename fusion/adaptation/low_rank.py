"""The trainable form of an adapter: low-rank branches beside the frozen linear layers of a vision transformer."""

import math
from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...specialists.core.adapter import Adapter

# The factor on the `up` parameters. Under Adam, it is their learning rate relative to the fusion network's.
UP_GAIN = 5.0


def create_identity_adapter(layers: Mapping[str, nn.Linear], rank: int, seed: int) -> Adapter:
    """Return an adapter of `rank` that leaves `layers` unchanged, with `down` factors drawn from `seed`."""
    generator = torch.Generator().manual_seed(seed)
    return Adapter.from_factors(
        {
            name: (
                torch.randn(rank, layer.in_features, generator=generator) / math.sqrt(layer.in_features),
                torch.zeros(layer.out_features, rank),
            )
            for name, layer in layers.items()
        }
    )


class TrainableAdapter(nn.Module):
    """The factors of an adapter as parameters, which start from `initial_adapter`."""

    def __init__(self, initial_adapter: Adapter) -> None:
        super().__init__()
        self.layer_names = list(initial_adapter.factors)
        self.down = nn.ParameterList(down.float() for down, _ in initial_adapter.factors.values())
        self.up = nn.ParameterList(up.float() / UP_GAIN for _, up in initial_adapter.factors.values())

    def attach_to(self, network: nn.Module) -> None:
        """Add each branch's output to that of its layer in `network`.

        Unlike a parametrization of the weight, a branch needs no gradient of the full matrix, which saves a third of
        the multiplications.
        """
        for index, name in enumerate(self.layer_names):
            network.get_submodule(name).register_forward_hook(partial(self._add_branch, index))

    def _add_branch(self, index: int, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output + F.linear(UP_GAIN * F.linear(inputs[0], self.down[index]), self.up[index])

    def to_adapter(self) -> Adapter:
        """Return a frozen copy of the current factors."""
        factors = zip(self.layer_names, self.down, self.up, strict=True)
        return Adapter.from_factors({name: (down, UP_GAIN * up) for name, down, up in factors})
