"""Frozen DINOv2. One forward pass serves all four default cues."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...common.device import cpu_has_bfloat16
from ...common.errors import DataError
from ..core.adapter import Adapter
from ..core.base import Images
from ..core.weights import compute_checksum, download_from_hub, load_state_strictly, read_checkpoint
from .cpu import convert_to_bfloat16, replace_linears_with_convolutions

PATCH_SIZE = 14
STRIDE = 16  # the input is resized by 14/16, so that a token covers 16 pixels of the original
MAX_LOADED_NETWORKS = 8  # each adapter has its own copy of the backbone
_float32_only = ContextVar("float32_only", default=False)


def normalize_imagenet(rgb: Tensor) -> Tensor:
    """Standardize `rgb`, (B, 3, H, W) in [0, 1], with ImageNet's mean and standard deviation."""
    mean, std = rgb.new_tensor([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)])[:, :, None, None]
    return (rgb - mean) / std


@dataclass(frozen=True)
class Backbone:
    """One DINOv2 variant.

    Attributes:
        architecture: The timm model name.
        revision: The commit on the Hugging Face hub.
        sha256: The hash of the weights that the heads were fitted to, for fingerprints.
        checksum: The XXH3 of the same file, which is verified at each load. SHA-256 would take a second.
        layers: The indices of the blocks that the cue heads read.
        context_layers: The indices of the blocks that the context is projected from, a superset of `layers`.
        width: The channels of each block's output.
        context_channels: The channels of the context cue.
        parameters: The parameter count.
        adapter: The update that is merged into the weights, if any.
    """

    architecture: str
    revision: str
    sha256: str
    checksum: str
    layers: tuple[int, ...]
    context_layers: tuple[int, ...]
    width: int
    context_channels: int
    parameters: int
    adapter: Adapter | None = None

    @property
    def repo(self) -> str:
        """The repository on the Hugging Face hub."""
        return f"timm/{self.architecture}.lvd142m"

    def get_widths(self, layers: tuple[int, ...]) -> list[int]:
        """Return the channel count of each of `layers`."""
        return [self.width] * len(layers)

    def load(self, device: torch.device) -> nn.Module:
        """Return the network on `device`, loading it on first use."""
        return get_network(self, device)

    def extract_features(self, images: Images, layers: tuple[int, ...]) -> Tensor:
        """Return the outputs of `layers` for `images`, (B, width * layers, ceil(H / 16), ceil(W / 16)) float32.

        The forward pass runs once per batch, and is shared by all callers.
        """
        tokens = images.shared(self, lambda: self._compute_tokens(images.rgb))
        features = torch.cat([tokens[layer] for layer in layers], 2).float()
        return features.unflatten(1, [(side + STRIDE - 1) // STRIDE for side in images.size]).permute(0, 3, 1, 2)

    def _compute_tokens(self, rgb: Tensor) -> dict[int, Tensor]:
        # float16 has three more mantissa bits than bfloat16, so a cache begun on a CPU can be completed on a GPU.
        with torch.autocast("cuda", torch.float16, enabled=rgb.is_cuda):
            return self.run_network(get_network(self, rgb.device), rgb)

    def create_network(self) -> nn.Module:
        """Return a new float32 network on the CPU with the published weights, without `adapter`."""
        hint = "Connect to the hub once, or extract with `preset='classical'`, which downloads nothing."
        path = download_from_hub(self.repo, "model.safetensors", hint, self.revision)
        if compute_checksum(path) != self.checksum:
            raise DataError(
                f"{path} is not the DINOv2 that the heads were fitted to. Delete it to download it again, "
                "or extract with `preset='classical'`."
            )
        import timm

        with torch.device("meta"):  # skips the random initialization that would be overwritten
            model = timm.create_model(self.architecture, dynamic_img_size=True)
        load_state_strictly(model, read_checkpoint(path), path, assign=True)
        return model

    def run_network(self, model: nn.Module, rgb: Tensor) -> dict[int, Tensor]:
        """Return what the cues share: the tokens of `model` for `rgb`, (B, h * w, width), by block index."""
        size = [math.ceil(side / STRIDE) * PATCH_SIZE for side in rgb.shape[2:]]
        rgb = normalize_imagenet(F.interpolate(rgb, size, mode="bilinear", antialias=True))
        tokens = model.forward_intermediates(  # type: ignore[operator]
            rgb, list(self.context_layers), norm=True, output_fmt="NLC", intermediates_only=True
        )
        return dict(zip(self.context_layers, tokens, strict=True))


BACKBONES = {
    "dinov2-b": Backbone(
        "vit_base_patch14_dinov2",
        "4685c99dabffe5affac90bd99dbffd25801ae58d",
        "55cbb5d887b336d430e649c277b85a1429e724871f9d02ac16203235886d8c7b",
        "17b74aa96047d60b501b4f4034c46b1e",
        layers=(8, 11),
        context_layers=(6, 8, 10, 11),
        width=768,
        context_channels=896,  # 1.5 MB per KITTI frame
        parameters=86_579_712,
    ),
    "dinov2-s": Backbone(
        "vit_small_patch14_dinov2",
        "4610ca143709d58a633b6397a74412c2c3842454",
        "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
        "3472fadbcc9e4553b3ecc5ae3a5b3bf3",
        layers=(2, 5, 8, 11),
        context_layers=(2, 5, 8, 11),
        width=384,
        context_channels=384,
        parameters=22_056_192,
    ),
    "dinov2-l": Backbone(
        "vit_large_patch14_dinov2",
        "4741e1cafbf45415e77074bb0cb42dba76c8684a",
        "0424a5d1b515278cba3c6640ccbeaacc41de59d3a93df0dd5e494285eea2b355",
        "19711a0f864055b796b667b272ed65f0",
        layers=(),
        context_layers=(13, 17, 21, 23),
        width=1024,
        context_channels=896,
        parameters=304_367_616,
    ),
}


@contextmanager
def force_float32_backbones() -> Iterator[None]:
    """Disable bfloat16 on the CPU for the calling thread. ONNX export traces and verifies in float32."""
    token = _float32_only.set(True)
    try:
        yield
    finally:
        _float32_only.reset(token)


def get_network(backbone: Backbone, device: torch.device) -> nn.Module:
    """Return the network of `backbone` on `device`, which is loaded once per process and precision."""
    use_bfloat16 = device.type == "cpu" and cpu_has_bfloat16() and not _float32_only.get()
    return _load_network(backbone, device, use_bfloat16)


@lru_cache(MAX_LOADED_NETWORKS)
def _load_network(backbone: Backbone, device: torch.device, use_bfloat16: bool) -> nn.Module:
    model = backbone.create_network()
    if backbone.adapter:
        backbone.adapter.merge_into(model)
    return prepare_for_inference(model, device, use_bfloat16)


def prepare_for_inference(model: nn.Module, device: torch.device, use_bfloat16: bool) -> nn.Module:
    """Return the timm ViT `model` frozen on `device`, with bfloat16 blocks if `use_bfloat16` is set."""
    model = convert_to_bfloat16(model) if use_bfloat16 else replace_linears_with_convolutions(model)
    return model.to(device).eval().requires_grad_(False)
