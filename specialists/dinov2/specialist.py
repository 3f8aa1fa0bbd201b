"""The default specialists: small frozen heads on one shared DINOv2."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ...common.errors import ConfigurationError
from ..core.adapter import ADAPTER_KEY, SEEN_IMAGES_PREFIX, Adapter, select_head_tensors
from ..core.base import CueMap, Images, Specialist
from ..core.cues import Cue
from ..core.meta_modules import build_without_weights
from ..core.weights import (
    compute_sha256,
    from_stored_names,
    load_state_strictly,
    read_checkpoint,
    read_metadata,
    to_stored_names,
)
from .backbone import BACKBONES, STRIDE
from .heads import HEADS, ContextHead

CUES = (*HEADS, "context")
# The large backbone adds a second context, since the two backbones' errors are partly independent.
CUES_BY_BACKBONE = {"dinov2-b": CUES, "dinov2-s": CUES, "dinov2-l": ("deep_context",)}
CONTEXT_CUES = ("context", "deep_context")


def get_pretrained_head_path(name: str, cue: str) -> Path:
    """Return the path of the packaged head for `cue` on the backbone `name`."""
    return Path(__file__).parent / "weights" / name / f"{cue}.safetensors"


class BackboneSpecialist(Specialist):
    """A cue head or a context projection on a frozen backbone.

    Args:
        name: The specialist's name.
        cue: The cue's name.
        backbone: An object with the interface of `Backbone`.
        weights: The head's safetensors file, which may also hold an adapter of the backbone.
    """

    def __init__(self, name: str, cue: str, backbone: Any, weights: Path | None) -> None:
        super().__init__(weights)
        adapter = Adapter.read(weights) if weights and weights.is_file() else None
        # Cues share one forward pass if their backbones are equal, which includes the adapter.
        self.name, self.backbone = name, replace(backbone, adapter=adapter) if adapter else backbone
        self.layers = self.backbone.layers if cue in HEADS else self.backbone.context_layers
        if cue not in HEADS:
            self.cue = Cue(
                name=cue,
                channels=self.backbone.context_channels,
                low=-ContextHead.LIMIT,
                high=ContextHead.LIMIT,
                stride=STRIDE,
                mirror_view=cue == "context",  # a second pass of the large backbone is not worth its cost
                description="principal components of the backbone's features",
            )
            self.variance = "what the projection leaves out"
        else:
            self.cue, self.variance = HEADS[cue].cue, "fitted head"
        with build_without_weights():
            self.parameters = self.backbone.parameters + sum(
                weight.numel() for weight in self.create_head().parameters()
            )

    def create_head(self) -> nn.Module:
        """Return an untrained head for this cue and backbone."""
        channels = sum(self.backbone.get_widths(self.layers))
        return HEADS[self.cue.name](channels) if self.cue.name in HEADS else ContextHead(channels, self.cue.channels)

    def identity(self) -> dict[str, str]:
        head = {"head": compute_sha256(self.weights)} if self.weights else {}
        adapter = {ADAPTER_KEY: self.backbone.adapter.sha256} if self.backbone.adapter else {}
        return {"backbone": self.backbone.sha256, "layers": str(self.layers), **head, **adapter}

    def fitted_on(self) -> list[str]:
        return json.loads(read_metadata(self.weights).get("fitted_on", "[]")) if self.weights else []

    def load(self, device: torch.device) -> None:
        label = f"{self.cue.name}={self.name}"
        if not self.weights:
            raise ConfigurationError(f"{label} has no head. Set `weights={{{self.cue.name!r}: 'FILE'}}`.")
        # The heads of DINOv2-S and B both read 1,536 channels, so shapes alone cannot distinguish them.
        fitted_label = read_metadata(self.weights).get("specialist")
        if fitted_label not in (None, label):
            raise ConfigurationError(
                f"{self.weights} was fitted for {fitted_label}, not {label}. Select that with `specialists`."
            )
        self.head = self.create_head()
        state = from_stored_names(select_head_tensors(read_checkpoint(self.weights)))
        load_state_strictly(self.head, state, self.weights)
        self.head.to(device).eval().requires_grad_(False)
        self.backbone.load(device)

    def serialize_head(self, head: nn.Module, fitted_on: list[str]) -> bytes:
        """Return the safetensors file of `head`, with its training data `fitted_on` as metadata."""
        tensors = {
            key: (tensor.half() if tensor.dim() > 1 else tensor).cpu().contiguous()
            for key, tensor in head.state_dict().items()
        }
        metadata = {"specialist": f"{self.cue.name}={self.name}", "fitted_on": json.dumps(fitted_on)}
        return safetensors.torch.save(to_stored_names(tensors), metadata)

    def serialize_with_adapter(
        self, adapter: Adapter, seen_images: Mapping[str, Tensor], fitted_on: list[str]
    ) -> bytes:
        """Return this specialist's safetensors file with `adapter` in place of any that it has.

        Args:
            adapter: The backbone's adapter.
            seen_images: The hashes of the images that the adapter trained and validated on.
            fitted_on: A description of each dataset that it trained on.
        """
        assert self.weights
        tensors = select_head_tensors(read_checkpoint(self.weights)) | adapter.to_tensors()
        tensors |= {SEEN_IMAGES_PREFIX + key: tensor for key, tensor in seen_images.items()}
        changes = {ADAPTER_KEY: adapter.sha256, "fitted_on": json.dumps(self.fitted_on() + fitted_on)}
        return safetensors.torch.save(tensors, read_metadata(self.weights) | changes)

    def __call__(self, images: Images) -> CueMap:
        features = self.backbone.extract_features(images, self.layers)
        if isinstance(self.head, ContextHead):
            return CueMap(*self.head(features))
        value, penultimate = self.head(features, images)
        return CueMap(value, self.head.get_submodule("variance")(penultimate))


class Dinov2(BackboneSpecialist):
    """The specialist for `cue` on the DINOv2 backbone `name`. `weights` replaces the packaged head."""

    licence = "Apache-2.0 (backbone); heads fitted on NYU Depth v2 and KITTI (non-commercial)"

    def __init__(self, name: str, cue: str, weights: Path | None = None) -> None:
        super().__init__(name, cue, BACKBONES[name], weights or get_pretrained_head_path(name, cue))
        self.source = f"huggingface.co/{self.backbone.repo}; the head ships with ThirdEye"
