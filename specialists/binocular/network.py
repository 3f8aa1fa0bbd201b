"""The binocular segmentation-and-depth network of Goutcher, Barrington, Hibbard and Graham (2021)."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Annotated, NamedTuple

import safetensors.torch
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from ...common.atomic_io import write_atomically
from ...common.errors import PluginError, translate_errors
from ...common.strict_model import StrictModel
from ..core.weights import load_state_strictly, read_checkpoint, read_metadata

CLASS_COUNT = 25  # the background and 24 objects
MIN_CHANNELS = 8

type ChannelMap = dict[int, int]  # a layer's channel count in the paper -> its count after scaling by `width`


class BinocularConfig(StrictModel):
    """The network's hyperparameters. Each variant in the paper is one setting.

    Attributes:
        side: The height and width of the training images, in pixels.
        width: The multiplier of the paper's channel counts.
        binocular: Whether there are two encoders. Otherwise the network is a U-Net on the left image.
        depth: Whether there is a depth branch.
        lateral: Whether the depth branch has skip connections from the encoders at 1/8, 1/4 and 1/2 resolution.
        identical: Whether training feeds the left image to both encoders.
    """

    side: Annotated[int, Field(ge=32, le=4096, multiple_of=32)] = 224
    width: Annotated[float, Field(gt=0, le=1)] = 1
    binocular: bool = True
    depth: bool = True
    lateral: bool = True
    identical: bool = False


class BinocularOutput(NamedTuple):
    """The network's predictions.

    Attributes:
        logits: Class logits with the left eye first, (B, eyes, 25, H, W).
        depth: The left eye's normalized depth (0 is near, 1 is far), (B, H, W), or None without a depth branch.
    """

    logits: Tensor
    depth: Tensor | None


def _make_conv_block(*channels: int) -> nn.Sequential:
    """Return a 3x3 convolution for each consecutive pair of `channels`. As in the paper, batch norm follows ReLU."""
    block = nn.Sequential()
    for in_channels, out_channels in pairwise(channels):
        conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        block.append(nn.Sequential(conv, nn.ReLU(), nn.BatchNorm2d(out_channels, eps=1e-3)))
    return block


def _upsample_and_concat(x: Tensor, *skips: Tensor) -> Tensor:
    x = F.interpolate(x, scale_factor=2)
    return torch.cat([x, *skips], 1) if skips else x


class _Encoder(nn.Module):
    def __init__(self, dims: ChannelMap) -> None:
        super().__init__()
        self.stages = nn.ModuleList([_make_conv_block(3, dims[16], dims[16], dims[32], dims[32])])
        self.stages.extend(_make_conv_block(dims[dim // 2], dims[dim], dims[dim]) for dim in (64, 128, 256))

    def forward(self, rgb: Tensor) -> list[Tensor]:
        """Return the feature pyramid of `rgb`, (B, 3, H, W), at full, 1/2, 1/4 and 1/8 resolution."""
        pyramid = [self.stages[0](rgb)]
        for stage in self.stages[1:]:
            pyramid.append(stage(F.max_pool2d(pyramid[-1], 2)))
        return pyramid


class _SegmentationDecoder(nn.Module):
    def __init__(self, dims: ChannelMap, eye_count: int) -> None:
        super().__init__()
        self.first = _make_conv_block(eye_count * dims[256], dims[256], dims[256])
        self.stages = nn.ModuleList(
            _make_conv_block(dims[2 * dim] + dims[dim], dims[dim], dims[dim]) for dim in (128, 64, 32)
        )
        self.last = nn.Sequential(_make_conv_block(dims[32], dims[16], dims[16]), nn.Conv2d(dims[16], CLASS_COUNT, 1))

    def forward(self, binocular_features: Tensor, pyramid: list[Tensor]) -> Tensor:
        """Decode `binocular_features` to logits, (B, 25, H, W), with skip connections from one eye's `pyramid`."""
        x = self.first(binocular_features)
        for stage, skip in zip(self.stages, reversed(pyramid[:3]), strict=True):
            x = stage(_upsample_and_concat(x, skip))
        return self.last(x)


class _DepthBranch(nn.Module):
    def __init__(self, dims: ChannelMap, eye_count: int, lateral: bool) -> None:
        super().__init__()
        self.lateral = lateral
        # The authors' code has 9,376 parameters fewer than their paper. The fifth convolution here adds that number.
        self.down = nn.Sequential(
            _make_conv_block(eye_count * dims[256], dims[16], dims[16], dims[32], dims[32], dims[32]),
            nn.MaxPool2d(2),
            _make_conv_block(dims[32], dims[64], dims[64], dims[128], dims[128]),
            nn.MaxPool2d(2),
            _make_conv_block(dims[128], dims[256], dims[256]),
            nn.Upsample(scale_factor=2),
            _make_conv_block(dims[256], dims[256], dims[256], dims[128], dims[128]),
        )
        skip_count = eye_count if lateral else 0
        self.stages = nn.ModuleList(
            _make_conv_block(dims[2 * dim] + skip_count * dims[4 * dim], dims[dim], dims[dim]) for dim in (64, 32, 16)
        )
        self.last = nn.Conv2d(dims[16], 1, 1)

    def forward(self, binocular_features: Tensor, pyramids: list[list[Tensor]]) -> Tensor:
        """Decode `binocular_features` to depth, (B, H, W), with skip connections from `pyramids` if `lateral`."""
        x = self.down(binocular_features)
        for stage, level in zip(self.stages, (3, 2, 1), strict=True):
            skips = [pyramid[level] for pyramid in pyramids] if self.lateral else []
            x = stage(_upsample_and_concat(x, *skips))
        return F.interpolate(self.last(x), scale_factor=2)[:, 0]


class BinocularNetwork(nn.Module):
    """An encoder and a segmentation decoder per eye, and a depth branch, built from the hyperparameters `config`."""

    def __init__(self, config: BinocularConfig) -> None:
        super().__init__()
        self.config = config
        eye_count = 2 if config.binocular else 1
        dims = {dim: max(round(dim * config.width), MIN_CHANNELS) for dim in (16, 32, 64, 128, 256)}
        self.encoders = nn.ModuleList(_Encoder(dims) for _ in range(eye_count))
        self.segmenters = nn.ModuleList(_SegmentationDecoder(dims, eye_count) for _ in range(eye_count))
        self.depth = _DepthBranch(dims, eye_count, config.lateral) if config.depth else None
        for module in self.modules():  # Keras's default initialization
            if isinstance(module, nn.Conv2d) and module.bias is not None:
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)

    def _encode_pair(self, left: Tensor, right: Tensor) -> tuple[Tensor, list[list[Tensor]]]:
        """Return the concatenated 1/8-resolution features of `left` and `right`, and each eye's feature pyramid."""
        images = (rgb.contiguous(memory_format=torch.channels_last) for rgb in (left, right))
        # The monocular variant has one encoder, so zip drops `right`.
        pyramids = [encoder(rgb) for encoder, rgb in zip(self.encoders, images, strict=False)]
        return torch.cat([pyramid[3] for pyramid in pyramids], 1), pyramids

    def forward(self, left: Tensor, right: Tensor) -> BinocularOutput:
        """Predict classes and depth from `left` and `right`, (B, 3, H, W) in [0, 1], with H and W multiples of 32."""
        binocular_features, pyramids = self._encode_pair(left, right)
        # Stacking with the class dimension last preserves the channels-last memory layout.
        eye_logits = [
            segmenter(binocular_features, pyramid).permute(0, 2, 3, 1)
            for segmenter, pyramid in zip(self.segmenters, pyramids, strict=True)
        ]
        depth = self.depth(binocular_features, pyramids).float() if self.depth else None
        return BinocularOutput(torch.stack(eye_logits, 1).float().permute(0, 1, 4, 2, 3), depth)

    def predict_left_logits(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the left eye's logits, (B, 25, H, W), for `left` and `right`, at half the cost of `forward`."""
        binocular_features, pyramids = self._encode_pair(left, right)
        return self.segmenters[0](binocular_features, pyramids[0])

    def save_checkpoint(self, path: Path, fitted_on: list[str]) -> None:
        """Write the weights, the config and `fitted_on` (the training data's descriptions) to `path` as safetensors."""
        tensors = {key: tensor.cpu().contiguous() for key, tensor in self.state_dict().items()}
        metadata = {"design": self.config.model_dump_json(), "fitted_on": json.dumps(fitted_on)}
        write_atomically(path, safetensors.torch.save(tensors, metadata))


def read_checkpoint_metadata(path: Path) -> tuple[BinocularConfig, list[str]]:
    """Read the metadata of a binocular checkpoint.

    Args:
        path: A file that `BinocularNetwork.save_checkpoint` wrote.

    Returns:
        The network's config, and the descriptions of its training data.

    Raises:
        PluginError: If the metadata is missing or invalid.
    """
    failure = f"Cannot read {path} as a binocular network"
    hint = "Use a VARIANT.safetensors file that `thirdeye binocular train` wrote."
    with translate_errors(failure, hint, (KeyError, ValueError), error_type=PluginError):
        metadata = read_metadata(path)
        return BinocularConfig.model_validate_json(metadata["design"]), json.loads(metadata["fitted_on"])


def load_network(path: Path, device: torch.device) -> BinocularNetwork:
    """Load the checkpoint at `path` onto `device`, and return the network in eval mode."""
    config, _ = read_checkpoint_metadata(path)
    network = BinocularNetwork(config)
    load_state_strictly(network, read_checkpoint(path), path)
    return network.to(device).eval()
