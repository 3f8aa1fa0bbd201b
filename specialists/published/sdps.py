"""Normals from SDPS-Net (Chen et al. 2019): LCNet estimates each image's light, then NENet estimates the normals.

The networks' axes are x right, y up, z towards the camera. `Sdps` converts them to x right, y down, z forward.
"""

from functools import reduce
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...common.errors import ConfigurationError
from ...common.geometry.tensors import resample_maps
from ..core.base import Images
from ..core.cues import NORMALS
from ..core.variance import HeadOutput
from ..core.weights import download_from_hub, load_state_strictly, read_checkpoint
from .base import PublishedSpecialist, get_checkpoint_entry

HUB_REPO = "Guanying/SDPS-Net"
HUB_REVISION = "4d113f2719d375446cc106e66152d0da1c65fdc5"
CHECKPOINT_FILENAMES = ("LCNet_CVPR2019.pth.tar", "NENet_CVPR2019.pth.tar")


def _make_conv(in_channels: int, out_channels: int, stride: int = 1, kernel_size: int = 3) -> nn.Module:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2)
    return nn.Sequential(conv, nn.LeakyReLU(0.1))


def _make_deconv(in_channels: int, out_channels: int) -> nn.Module:
    deconv = nn.ConvTranspose2d(in_channels, out_channels, 4, stride=2, padding=1, bias=False)
    return nn.Sequential(deconv, nn.LeakyReLU(0.1))


def _make_numbered_sequential(prefix: str, *layers: nn.Module) -> nn.Sequential:
    """Return `layers` in a Sequential, named `prefix` plus a 1-based index, as in the checkpoints."""
    sequential = nn.Sequential()
    for index, layer in enumerate(layers, 1):
        sequential.add_module(f"{prefix}{index}", layer)
    return sequential


def _convert_to_camera_axes(vectors: Tensor) -> Tensor:
    """Convert `vectors`, (B, 3, ...), from the networks' axes to x right, y down, z forward."""
    return torch.cat([vectors[:, :1], -vectors[:, 1:]], 1)


class LCNet(nn.Module):
    """The light calibration network, which classifies the azimuth, elevation and intensity of each image's light."""

    def __init__(self) -> None:
        super().__init__()
        conv_args = (4, 64, 2), (64, 128, 2), (128, 128), (128, 128, 2), (128, 128), (128, 256, 2), (256, 256)
        self.featExtractor = _make_numbered_sequential("conv", *(_make_conv(*args) for args in conv_args))
        self.classifier = _make_numbered_sequential(
            "conv", _make_conv(512, 256), *(_make_conv(256, 256, stride=2) for _ in range(3))
        )
        for name, class_count in ("dir_x_est", 36), ("dir_y_est", 36), ("int_est", 20):
            head = nn.Sequential(_make_conv(256, 64, kernel_size=1), nn.Sequential(nn.Conv2d(64, class_count, 1)))
            self.classifier.add_module(name, head)

    def forward(self, rgb_and_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Estimate the light of each image.

        Args:
            rgb_and_mask: Stacks of N masked images with the mask as fourth channel, (B, N, 4, H, W).

        Returns:
            Unit light directions, (B, N, 3), and relative intensities, (B, N).
        """
        stack_shape = rgb_and_mask.shape[:2]
        resized = F.interpolate(rgb_and_mask.flatten(0, 1), (128, 128), mode="bilinear")  # as in training: no antialias
        local_features = self.featExtractor(resized).unflatten(0, stack_shape)
        global_features = local_features.amax(1, keepdim=True).expand_as(local_features)
        x = torch.cat([local_features, global_features], 2).flatten(0, 1)
        layers = list(self.classifier)
        shared_layers, heads = layers[:4], layers[4:]
        for layer in shared_layers:
            x = layer(x)
        azimuth_bin, elevation_bin, intensity_bin = (head(x).argmax(1).view(stack_shape) for head in heads)
        # Decode to bin centers: 36 bins of 5 degrees over [-90, 90], and 20 intensity bins over [0.2, 2].
        azimuth, elevation = (5 * azimuth_bin - 87.5).deg2rad(), (5 * elevation_bin - 87.5).deg2rad()
        components = [elevation.cos() * azimuth.sin(), elevation.sin(), elevation.cos() * azimuth.cos()]
        return torch.stack(components, 2), 0.2 + 0.09 * (intensity_bin + 0.5)


class NENet(nn.Module):
    """The normal estimation network, which max-pools features over the images and regresses normals."""

    def __init__(self) -> None:
        super().__init__()
        conv_args = (6, 64), (64, 128, 2), (128, 128), (128, 256, 2), (256, 256)
        self.extractor = _make_numbered_sequential(
            "conv", *(_make_conv(*args) for args in conv_args), _make_deconv(256, 128), _make_conv(128, 128)
        )
        self.regressor = _make_numbered_sequential(
            "deconv", _make_conv(128, 128), _make_conv(128, 128), _make_deconv(128, 64)
        )
        self.regressor.add_module("est_normal", nn.Sequential(nn.Conv2d(64, 3, 3, padding=1, bias=False)))

    def forward(self, rgb: Tensor, directions: Tensor, intensities: Tensor) -> tuple[Tensor, Tensor]:
        """Estimate normals from images with known lights.

        Args:
            rgb: Stacks of N masked images in [0, 1], (B, N, 3, H, W). H and W are multiples of 4.
            directions: Unit light directions, (B, N, 3).
            intensities: Relative light intensities, (B, N).

        Returns:
            Unit normals, (B, 3, H, W), and the penultimate features, (B, 64, H, W).
        """

        def extract_features(image_index: int) -> Tensor:
            image = rgb[:, image_index] / intensities[:, image_index, None, None, None]
            direction_map = directions[:, image_index, :, None, None].expand_as(image)
            return self.extractor(torch.cat([image, direction_map], 1))

        # A running maximum keeps memory independent of N, which can be about 100.
        x = reduce(torch.maximum, map(extract_features, range(rgb.shape[1])))
        *hidden_layers, output_layer = self.regressor
        for layer in hidden_layers:
            x = layer(x)
        return F.normalize(output_layer(x), dim=1), x


class SdpsNetwork(nn.Module):
    """LCNet followed by NENet."""

    def __init__(self) -> None:
        super().__init__()
        self.lcnet, self.nenet = LCNet(), NENet()

    def forward(self, rgb: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Estimate lights and normals, in the networks' axes.

        Args:
            rgb: Stacks of N images in [0, 1], (B, N, 3, H, W).
            mask: 1 on the object and 0 elsewhere, (H, W).

        Returns:
            Unit normals, (B, 3, H, W), the penultimate features, (B, 64, H, W), unit light directions, (B, N, 3), and
            light intensities, (B, N).
        """
        height, width = mask.shape
        rgb_and_mask = torch.cat([rgb * mask, mask.expand_as(rgb[:, :, :1])], 2)
        padded = F.pad(rgb_and_mask, (0, -width % 4, 0, -height % 4))
        directions, intensities = self.lcnet(padded)
        normals, features = self.nenet(padded[:, :, :3], directions, intensities)
        return normals[..., :height, :width], features[..., :height, :width], directions, intensities


class PhotometricStereo(NamedTuple):
    """The result of photometric stereo. Axes are x right, y down, z forward.

    Attributes:
        normals: Unit vectors that face the camera, and 0 outside the mask, (3, H, W).
        light_directions: Unit vectors from the object to each light, (N, 3).
        light_intensities: Relative intensities from 0.2 to 2, (N,).
    """

    normals: Tensor
    light_directions: Tensor
    light_intensities: Tensor


class Sdps(PublishedSpecialist[SdpsNetwork]):
    """SDPS-Net as the normals specialist, which treats each image as an unmasked stack of size 1.

    `photometric_stereo` runs the network on several lightings of one object, as it was trained.
    """

    cue = NORMALS
    parameters = 4_409_692 + 2_210_048
    licence = "MIT"
    source = f"huggingface.co/{HUB_REPO}"

    network_factory = SdpsNetwork
    penultimate_channels = 64
    download_hint = (
        f"Download {' and '.join(CHECKPOINT_FILENAMES)} from {source} and pass `weights={{'normals': 'DIRECTORY'}}`."
    )

    def predict(self, images: Images) -> HeadOutput:
        """Return the unit normals, (B, 3, h, w), and the penultimate features, (B, 64, h, w), of `images`."""
        normals, features, _, _ = self.network(images.rgb[:, None], images.rgb.new_ones(images.size))
        grid_size = self.cue.grid(*images.size)
        normals = resample_maps(_convert_to_camera_axes(normals), grid_size)
        return HeadOutput(F.normalize(normals, dim=1), resample_maps(features, grid_size))

    def photometric_stereo(self, rgb: Tensor, mask: Tensor) -> PhotometricStereo:
        """Estimate the normals and lights of one object, seen from one viewpoint under N distant lights.

        Args:
            rgb: One image per light, (N, 3, H, W) in [0, 1].
            mask: Nonzero on the object, (H, W).

        Returns:
            The normals, and the direction and intensity of each light.

        Raises:
            ConfigurationError: If the shapes do not match, or `rgb` is empty or not floating-point.
        """
        if not (rgb.is_floating_point() and mask.ndim == 2 and rgb.shape[1:] == (3, *mask.shape) and len(rgb)):
            raise ConfigurationError(
                "`rgb` must be floats in [0, 1] of shape (N, 3, H, W) with N > 0, and `mask` must have shape (H, W), "
                f"got {rgb.dtype} of shape {tuple(rgb.shape)} and a mask of shape {tuple(mask.shape)}."
            )
        rgb = rgb.to(next(self.network.parameters()))
        mask = (mask != 0).to(rgb)
        normals, _, directions, intensities = self.network(rgb[None], mask)
        masked_normals = _convert_to_camera_axes(normals)[0] * mask
        return PhotometricStereo(masked_normals, _convert_to_camera_axes(directions[0]), intensities[0])

    def _resolve_published_paths(self) -> list[Path]:
        if self.weights:
            return [self.weights / name for name in CHECKPOINT_FILENAMES]
        return [
            download_from_hub(HUB_REPO, name, self._missing_weights_hint, HUB_REVISION) for name in CHECKPOINT_FILENAMES
        ]

    def _load_published_weights(self, paths: list[Path]) -> None:
        self._build_network({}, paths[0])
        for subnetwork, path in zip((self.network.lcnet, self.network.nenet), paths, strict=True):
            state_dict = get_checkpoint_entry(read_checkpoint(path), "state_dict", path)
            load_state_strictly(subnetwork, state_dict, path, assign=True)
