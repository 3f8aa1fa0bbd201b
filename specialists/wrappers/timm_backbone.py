"""`CUE=timm:NAME`: any timm backbone, with the same heads as the default specialists."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...common.errors import ConfigurationError, translate_errors
from ...common.geometry.tensors import resample_maps
from ..core.adapter import Adapter
from ..core.base import Images
from ..core.weights import compute_sha256, download_from_hub
from ..dinov2.backbone import MAX_LOADED_NETWORKS, STRIDE
from ..dinov2.cpu import replace_linears_with_convolutions
from ..dinov2.heads import HEADS
from ..dinov2.specialist import BackboneSpecialist

PREFIX = "timm:"
MAX_CONTEXT_CHANNELS = 512
RELATIVE_BLOCK_DEPTHS = (0.6, 0.75, 0.9, 1.0)  # the blocks that are read from an isotropic network, such as a ViT


def add_pretrained_tag(name: str) -> str:
    """Return `name` with its pretrained tag, as `timm:resnet18.a1_in1k`, since timm's default tags can change.

    Raises:
        ConfigurationError: timm has no such model, or no weights for it.
    """
    import timm

    hint = "Select a name from timm.list_pretrained()."
    with translate_errors(f"timm has no backbone {name!r}", hint, RuntimeError, error_type=ConfigurationError):
        config = timm.models.get_pretrained_cfg(name.removeprefix(PREFIX), allow_unregistered=False)
    if not (config and config.hf_hub_id):
        raise ConfigurationError(f"{name} has no published weights. {hint}")
    return f"{PREFIX}{config.architecture}.{config.tag}" if config.tag else name


@dataclass(frozen=True)
class TimmBackbone:
    """A timm feature extractor with the interface of `Backbone`.

    Attributes:
        name: timm's model name, with its pretrained tag.
        adapter: The update that is merged into the weights, if any.
    """

    name: str
    adapter: Adapter | None = None

    @cached_property
    def config(self) -> Any:
        """timm's pretrained configuration."""
        import timm

        return timm.models.get_pretrained_cfg(self.name)

    def _create_model(self, **options: Any) -> tuple[Any, bool]:
        """Return the feature extractor that timm creates with `options`, and whether its input size is dynamic."""
        import timm

        failure = f"timm:{self.name} does not output feature maps"
        with translate_errors(failure, "Select another backbone.", RuntimeError, error_type=ConfigurationError):
            if not self.config.fixed_input_size:
                return timm.create_model(self.name, features_only=True, **options), True
            try:
                return timm.create_model(self.name, features_only=True, dynamic_img_size=True, **options), True
            except TypeError:  # Swin and BEiT, among others, do not accept `dynamic_img_size`
                return timm.create_model(self.name, features_only=True, **options), False

    @cached_property
    def _meta_model_and_dynamic_size(self) -> tuple[Any, bool]:
        with torch.device("meta"):
            return self._create_model()

    @property
    def _meta_model(self) -> Any:
        return self._meta_model_and_dynamic_size[0]

    @cached_property
    def layers(self) -> tuple[int, ...]:
        """Indices of the last stages with a stride of 8 or more, or of four late blocks of an isotropic network."""
        reductions = [stage["reduction"] for stage in self._meta_model.feature_info.info]
        if len(set(reductions)) == 1:
            return tuple(sorted({math.ceil(depth * len(reductions)) - 1 for depth in RELATIVE_BLOCK_DEPTHS}))
        return tuple(index for index, reduction in enumerate(reductions) if reduction >= 8)[-4:]

    @property
    def context_layers(self) -> tuple[int, ...]:
        """The layers that the context reads, which are those that the cue heads read."""
        return self.layers

    def get_widths(self, layers: tuple[int, ...]) -> list[int]:
        """Return the channel count of each of `layers`."""
        return [self._meta_model.feature_info.info[layer]["num_chs"] for layer in layers]

    @property
    def context_channels(self) -> int:
        """The number of principal components in the context."""
        return min(sum(self.get_widths(self.layers)), MAX_CONTEXT_CHANNELS)

    @property
    def parameters(self) -> int:
        """The parameter count."""
        return sum(weight.numel() for weight in self._meta_model.parameters())

    @property
    def repo(self) -> str:
        """The Hugging Face repository of the weights."""
        return self.config.hf_hub_id

    @cached_property
    def _weights_path(self) -> Path:
        return download_from_hub(self.repo, "model.safetensors", "Connect to the hub once, or select another backbone.")

    @cached_property
    def sha256(self) -> str:
        """The hash of the weights, which are downloaded if necessary."""
        return compute_sha256(self._weights_path)

    def load(self, device: torch.device) -> nn.Module:
        """Return the frozen network on `device`, loading it on first use."""
        return _load_network(self, device)

    def create_network(self) -> nn.Module:
        """Return a new float32 network on the CPU with the published weights, without `adapter`."""
        overlay = {"file": str(self._weights_path), "custom_load": False}
        return self._create_model(out_indices=self.layers, pretrained=True, pretrained_cfg_overlay=overlay)[0]

    def extract_features(self, images: Images, layers: tuple[int, ...]) -> Tensor:
        """Run the backbone, once per batch.

        Args:
            images: The input batch.
            layers: Ignored, since the heads and the context both read `self.layers`.

        Returns:
            (B, C, ceil(H / 16), ceil(W / 16)) float32, with each layer normalized over its channels.
        """
        return images.shared(self, lambda: self.run_network(self.load(images.rgb.device), images.rgb)).float()

    def run_network(self, model: Any, rgb: Tensor) -> Tensor:
        """Return what the cues share: the result of `extract_features`, from `model` and `rgb`."""
        _, has_dynamic_size = self._meta_model_and_dynamic_size
        grid = tuple(math.ceil(side / STRIDE) for side in rgb.shape[2:])
        reductions = model.feature_info.reduction()
        if not has_dynamic_size:
            input_size = self.config.input_size[1:]
        elif len(set(reductions)) == 1:  # one token per grid cell
            input_size = [cell_count * reductions[0] for cell_count in grid]
        else:
            input_size = [math.ceil(side / max(reductions)) * max(reductions) for side in rgb.shape[2:]]
        mean, std = rgb.new_tensor([self.config.mean, self.config.std])[:, :, None, None]
        feature_maps = model((resample_maps(rgb, tuple(input_size)) - mean) / std)
        if getattr(model, "output_fmt", None) != "NHWC":
            feature_maps = [features.permute(0, 2, 3, 1) for features in feature_maps]
        normalized_maps = (F.layer_norm(features, features.shape[3:]).permute(0, 3, 1, 2) for features in feature_maps)
        return torch.cat([resample_maps(features, grid) for features in normalized_maps], 1)


@lru_cache(MAX_LOADED_NETWORKS)
def _load_network(backbone: TimmBackbone, device: torch.device) -> nn.Module:
    model = backbone.create_network()
    if backbone.adapter:
        backbone.adapter.merge_into(model)
    return replace_linears_with_convolutions(model).to(device).eval().requires_grad_(False)


class TimmSpecialist(BackboneSpecialist):
    """A cue head or a context projection on a timm backbone.

    Args:
        name: `timm:NAME`.
        cue: The cue's name.
        weights: A head from `thirdeye specialists fit` or, for a context, the projection that `extract` fitted.
    """

    def __init__(self, name: str, cue: str, weights: Path | None = None) -> None:
        backbone = TimmBackbone(add_pretrained_tag(name).removeprefix(PREFIX))
        super().__init__(PREFIX + backbone.name, cue, backbone, weights)
        self.licence, self.source = backbone.config.license or self.licence, f"huggingface.co/{backbone.repo}"

    def identity(self) -> dict[str, str]:
        if not self.weights and (cue := self.cue.name) in HEADS:
            raise ConfigurationError(
                f"{cue}={self.name} needs a head. Fit one with `thirdeye specialists fit --cache PATH --specialist "
                f"{cue}={self.name}`, and set `weights={{{cue!r}: 'FILE'}}`."
            )
        return super().identity()
