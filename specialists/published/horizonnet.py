"""Layout from HorizonNet (Sun et al. 2019), which predicts wall-floor and wall-ceiling boundaries in a panorama."""

import math
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...common.errors import ConfigurationError
from ...common.geometry.tensors import compute_elevation, compute_rays, resample_maps
from ..core.base import Images
from ..core.cues import LAYOUT
from ..core.variance import HeadOutput
from ..core.weights import load_state_strictly, read_checkpoint
from ..dinov2.backbone import normalize_imagenet
from .base import PublishedSpecialist, get_checkpoint_entry
from .panorama import project_to_panorama, sample_columns

PANORAMA_SIZE = (512, 1024)  # height and width of the network's input, in pixels
SEQUENCE_LENGTH = 256  # each step predicts four columns of the panorama
BACKBONES = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152", "resnext50_32x4d", "resnext101_32x8d")
BOUNDARY_TEMPERATURE = math.radians(1)  # at this angle beyond a boundary, the probability is sigmoid(1)
POOLED_CHANNELS = 32  # the last hidden layer is average-pooled to this many channels for the variance head


def _apply_circular_padding(module: nn.Module) -> None:
    """Make the horizontal padding of every convolution in `module` circular, in place.

    Each padded convolution becomes index 1 of a Sequential, which matches the `.1` in the checkpoints' keys.
    """
    for name, child in list(module.named_children()):
        if isinstance(child, nn.Conv2d) and child.padding != (0, 0):
            padding_y, padding_x = map(int, child.padding)
            child.padding = (padding_y, 0)
            module.add_module(name, nn.Sequential(nn.CircularPad2d((padding_x, padding_x, 0, 0)), child))
        else:
            _apply_circular_padding(child)


class HeightReduction(nn.Module):
    """Reduces the feature map of one encoder stage, which has `channels` channels, to a sequence over longitude."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layer = nn.ModuleList()
        for in_channels, out_channels in pairwise(channels // divisor for divisor in (1, 2, 2, 4, 8)):
            conv = nn.Conv2d(in_channels, out_channels, 3, stride=(2, 1), padding=1)
            self.layer.append(nn.ModuleDict({"layers": nn.Sequential(conv, nn.BatchNorm2d(out_channels), nn.ReLU())}))

    def forward(self, x: Tensor) -> Tensor:
        """Map `x`, (B, C, h, w), to a sequence, (B, C / 8 * h / 16, 256)."""
        for block in self.layer:
            x = block.get_submodule("layers")(x)
        margin = SEQUENCE_LENGTH // x.shape[3]  # one padded column, after upsampling
        padded = F.pad(x.flatten(1, 2), (1, 1), mode="circular")
        return F.interpolate(padded, SEQUENCE_LENGTH + 2 * margin, mode="linear")[..., margin:-margin]


class HorizonNetwork(nn.Module):
    """The HorizonNet architecture. The arguments are the `kwargs` entry of a checkpoint.

    Args:
        backbone: The torchvision encoder, one of `BACKBONES`.
        use_rnn: Whether the head is a bidirectional LSTM. Otherwise it is an MLP.

    Raises:
        ValueError: If `backbone` is not supported.
    """

    def __init__(self, backbone: str, use_rnn: bool) -> None:
        from torchvision.models import get_model  # imported lazily: it takes a second

        super().__init__()
        if backbone not in BACKBONES:
            raise ValueError(f"backbone must be one of {', '.join(BACKBONES)}, got {backbone!r}")
        encoder = get_model(backbone)
        stage_channels = [encoder.fc.in_features // divisor for divisor in (8, 4, 2, 1)]
        del encoder.fc, encoder.avgpool
        self.feature_extractor = nn.ModuleDict({"encoder": encoder})
        self.reduce_height_module = nn.ModuleDict({"ghc_lst": nn.ModuleList(map(HeightReduction, stage_channels))})
        # Each stage doubles the channels and halves the height, so all four contribute equally many features.
        feature_dim = 4 * stage_channels[0]
        self.bi_rnn = nn.LSTM(feature_dim, 512, 2, batch_first=True, bidirectional=True) if use_rnn else None
        self.linear: nn.Module = (
            nn.Linear(1024, 12)
            if use_rnn
            else nn.Sequential(nn.Linear(feature_dim, 512), nn.ReLU(), nn.Identity(), nn.Linear(512, 12))
        )
        _apply_circular_padding(self)

    def forward(self, rgb: Tensor) -> tuple[Tensor, Tensor]:
        """Predict the layout of each panorama column.

        Args:
            rgb: Panoramas in [0, 1], (B, 3, 512, 1024).

        Returns:
            The predictions, (B, 3, 1024), and the last hidden layer, (B, 256, D). The three channels are the corner
            logit, and the ceiling and floor boundaries in radians below the horizon.
        """
        encoder_layers = list(self.feature_extractor["encoder"].children())
        stem, stages = nn.Sequential(*encoder_layers[:-4]), encoder_layers[-4:]
        x = stem(normalize_imagenet(rgb))
        stage_sequences = []
        for stage, reduction in zip(stages, self.reduce_height_module["ghc_lst"].children(), strict=True):
            x = stage(x)
            stage_sequences.append(reduction(x))
        sequence = torch.cat(stage_sequences, 1).transpose(1, 2)
        if self.bi_rnn is None:
            *hidden_layers, output_layer = self.linear.children()
            hidden = nn.Sequential(*hidden_layers)(sequence)
        else:
            hidden, _ = self.bi_rnn(sequence)
            output_layer = self.linear
        step_outputs = output_layer(hidden).unflatten(2, (3, 4))  # (B, step, channel, column within the step)
        return step_outputs.transpose(1, 2).flatten(2), hidden


class Room(NamedTuple):
    """A room layout at 1024 longitudes, from the panorama's left edge to its right.

    Attributes:
        ceiling: The wall-ceiling boundary in radians above the horizon, (B, 1024).
        floor: The wall-floor boundary in radians above the horizon (so negative), (B, 1024).
        corner: The probability of a wall-wall boundary, (B, 1024).
    """

    ceiling: Tensor
    floor: Tensor
    corner: Tensor


class HorizonNet(PublishedSpecialist[HorizonNetwork]):
    """HorizonNet as the layout specialist, which assumes a level camera and projects each image into a panorama.

    `on_panorama` runs the network on full panoramas, as it was trained.
    """

    cue = LAYOUT
    parameters = 81_570_348
    licence = "MIT; its training sets have their own terms"
    source = "the links at github.com/sunset1995/HorizonNet"

    network_factory = HorizonNetwork
    penultimate_channels = POOLED_CHANNELS + 5  # plus two boundary distances and the cue's three channels
    download_hint = (
        f"Download resnet50_rnn__st3d.pth or another checkpoint from {source} and pass `weights={{'layout': 'FILE'}}`."
    )

    def predict(self, images: Images) -> HeadOutput:
        """Return the layout cue, (B, 3, h, w), and the variance head's input, (B, 37, h, w), of `images`."""
        room, hidden = self._predict_room(project_to_panorama(images.rgb, images.intrinsics, PANORAMA_SIZE))
        directions = compute_rays(images.intrinsics, images.size, self.cue.grid(*images.size))
        elevation_angle = compute_elevation(directions, directions.new_tensor([[0, -1, 0]]))
        # Clamping each boundary to its side of the horizon keeps the sum of the two probabilities at or below 1.
        boundaries = torch.stack([room.floor.clamp(max=0), room.ceiling.clamp(min=0)], 1)
        floor, ceiling = sample_columns(boundaries, directions).split(1, 1)
        signed_distance = torch.cat([floor - elevation_angle, elevation_angle - ceiling], 1)
        value = torch.cat([(signed_distance / BOUNDARY_TEMPERATURE).sigmoid(), elevation_angle], 1)
        # The hidden layer is constant within a column, so the variance head also receives row-dependent inputs.
        pooled_hidden = hidden.unflatten(2, (POOLED_CHANNELS, -1)).mean(3).transpose(1, 2)
        column_features = sample_columns(pooled_hidden, directions)
        return HeadOutput(value, torch.cat([column_features, signed_distance.abs(), value], 1))

    def on_panorama(self, rgb: Tensor) -> Room:
        """Predict the room layout of full panoramas.

        Args:
            rgb: Equirectangular panoramas of 360 by 180 degrees with vertical walls, (B, 3, H, 2H) in [0, 1].

        Returns:
            The boundaries and the corner probability of each column.

        Raises:
            ConfigurationError: If `rgb` has another shape or is not floating-point.
        """
        if not (rgb.is_floating_point() and rgb.ndim == 4 and rgb.shape[1] == 3 and rgb.shape[3] == 2 * rgb.shape[2]):
            raise ConfigurationError(
                f"`rgb` must be floats in [0, 1] of shape (B, 3, H, 2H), got {rgb.dtype} of shape {tuple(rgb.shape)}. "
                "Pad a vertically cropped panorama with black."
            )
        rgb = rgb.to(next(self.network.parameters()))
        room, _ = self._predict_room(resample_maps(rgb, PANORAMA_SIZE))
        return room

    def _predict_room(self, panoramas: Tensor) -> tuple[Room, Tensor]:
        """Return the layout and the last hidden layer, (B, 256, D), of `panoramas`, (B, 3, 512, 1024)."""
        predictions, hidden = self.network(panoramas)
        corner_logit, ceiling, floor = predictions.unbind(1)
        return Room(-ceiling, -floor, corner_logit.sigmoid()), hidden

    def _resolve_published_paths(self) -> list[Path]:
        if self.weights is None:
            raise ConfigurationError(
                f"HorizonNet's weights cannot be downloaded automatically. {self._missing_weights_hint}"
            )
        return [self.weights]

    def _load_published_weights(self, paths: list[Path]) -> None:
        (path,) = paths
        checkpoint = read_checkpoint(path)
        # The architecture is read from "kwargs", because some released file names do not match their contents.
        self._build_network(get_checkpoint_entry(checkpoint, "kwargs", path), path)
        load_state_strictly(self.network, get_checkpoint_entry(checkpoint, "state_dict", path), path, assign=True)
