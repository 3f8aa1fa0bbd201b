"""Low-rank adapters (Hu et al. 2021) of a backbone's linear layers. They are stored in the file of a cue's head."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from ...common.errors import DataError
from .weights import read_checkpoint, read_metadata

# The key prefixes, in a head's file, of the adapter's factors and of the hashes of the images that it trained on.
FACTOR_PREFIX, SEEN_IMAGES_PREFIX = "adapter/", "seen/"
ADAPTER_KEY = "adapter"  # in the file's metadata, and in the specialist's identity


@dataclass(frozen=True)
class Adapter:
    """An update `up @ down` of the weight of each adapted linear layer. Adapters with equal factors are equal.

    Attributes:
        sha256: The hash of the factors.
        factors: By layer name, `down`, (rank, in_features), and `up`, (out_features, rank), in float16.
    """

    sha256: str
    factors: Mapping[str, tuple[Tensor, Tensor]] = field(compare=False, repr=False)

    @classmethod
    def from_factors(cls, factors: Mapping[str, tuple[Tensor, Tensor]]) -> Self:
        """Return the adapter of `factors`, rounded to the stored precision."""
        rounded, digest = {}, hashlib.sha256()
        for name in sorted(factors):
            down, up = (factor.detach().to("cpu", torch.float16).contiguous() for factor in factors[name])
            rounded[name] = down, up
            digest.update(f"{name}{tuple(down.shape)}{tuple(up.shape)}".encode())
            digest.update(down.numpy().tobytes() + up.numpy().tobytes())
        return cls(digest.hexdigest(), rounded)

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return the adapter in the head's file at `path`, or None if it has none.

        Raises:
            DataError: The file is unreadable, or its factors do not match the hash in its metadata.
        """
        if not (expected_sha256 := read_metadata(path).get(ADAPTER_KEY)):
            return None
        tensors = select_prefixed(read_checkpoint(path), FACTOR_PREFIX)
        names = [name for key in tensors if f"{(name := key.removesuffix('/down'))}/up" in tensors]
        adapter = cls.from_factors({name: (tensors[f"{name}/down"], tensors[f"{name}/up"]) for name in names})
        if adapter.sha256 != expected_sha256:
            raise DataError(f"The adapter in {path} does not match its hash. Restore the file from a copy.")
        return adapter

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the factors by their keys in a head's file."""
        return {
            f"{FACTOR_PREFIX}{name}/{role}": factor
            for name, factors in self.factors.items()
            for role, factor in zip(("down", "up"), factors, strict=True)
        }

    @torch.no_grad()
    def merge_into(self, network: nn.Module) -> None:
        """Add the updates to the weights of `network` in place, so that inference costs no more than before.

        Raises:
            DataError: `network` has no linear layer with the name and shape of one of the updates.
        """
        layers = dict(network.named_modules())
        for name, (down, up) in self.factors.items():
            layer, shape = layers.get(name), (len(up), down.shape[-1])
            if not (isinstance(layer, nn.Linear) and layer.weight.shape == shape):
                raise DataError(
                    f"The adapter updates {name!r} of shape {shape}, which is not a linear layer of its backbone. "
                    "Install the release of timm that it was trained with, or adapt again."
                )
            # Not in place: the weight may be a memory map of the downloaded file.
            layer.weight = nn.Parameter(layer.weight + up.float() @ down.float(), requires_grad=False)


def select_prefixed(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the `tensors` whose keys start with `prefix`, without it."""
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def select_head_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the `tensors` of a head's file that belong to the head itself."""
    return {key: tensor for key, tensor in tensors.items() if not key.startswith((FACTOR_PREFIX, SEEN_IMAGES_PREFIX))}
