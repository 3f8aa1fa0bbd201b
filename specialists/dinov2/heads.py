"""Small heads that predict a cue from backbone features, and their training losses."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...common.geometry.tensors import compute_elevation, compute_rays, resample_maps
from ..core.base import Images
from ..core.cues import EDGES, LAYOUT, NORMALS, Cue
from ..core.variance import HeadOutput, VarianceHead
from .cpu import apply_linear


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum() / mask.sum().clamp(min=1)


class CueHead(nn.Module):
    """Mixes tokens of `channels` channels on their grid, upsamples them 4x, and adds detail from the image."""

    cue: Cue
    width = 96  # channels on the backbone's grid
    fine_width = 16  # channels at 1/4 size
    penultimate_width = fine_width

    def __init__(self, channels: int) -> None:
        super().__init__()
        width, fine_width = self.width, self.fine_width
        self.dropout = nn.Dropout2d(0.1)
        self.reduce = nn.Conv2d(channels, width, 1)
        self.ray = nn.Conv2d(2, width, 1)
        self.mix = nn.Sequential(nn.GroupNorm(1, width), nn.GELU(), nn.Conv2d(width, width, 3, padding=1))
        self.scene = nn.Sequential(nn.GELU(), nn.Conv2d(width, width, 1))
        self.spread = nn.Sequential(nn.GELU(), nn.Conv2d(width, 16 * fine_width, 1), nn.PixelShuffle(4))
        self.image_stem = nn.Conv2d(3, fine_width, 4, stride=4)
        self.refine = nn.Sequential(
            nn.ReLU(),
            nn.Conv2d(fine_width, fine_width, 3, padding=1),
            nn.ReLU(),
            nn.Conv2d(fine_width, fine_width, 3, padding=1),
        )
        self.variance = VarianceHead(self.penultimate_width)

    def encode(self, features: Tensor, images: Images) -> tuple[Tensor, Tensor, Tensor]:
        """Encode `features`, (B, C, h, w), and their `images`.

        Returns:
            Tokens (B, width, h, w), cells (B, fine_width, 4h, 4w), and the normalized image (B, 3, 16h, 16w).
        """
        rows, columns = features.shape[2:]
        tokens = self.reduce(self.dropout(features))
        tokens = tokens + self.ray(compute_rays(images.intrinsics, images.size, (rows, columns))[:, :2])
        tokens = tokens + self.scene(tokens.mean((2, 3), keepdim=True))
        tokens = tokens + self.mix(tokens)
        image = (resample_maps(images.rgb, (16 * rows, 16 * columns)) - 0.45) * 4
        image = image.contiguous(memory_format=torch.channels_last)
        cells = self.spread(tokens) + self.image_stem(image)
        return tokens, cells + self.refine(cells), image

    def compute_loss(self, value: Tensor, label: Tensor, mask: Tensor) -> Tensor:
        """Return the scalar loss of `value` against `label` over `mask`, all (B, C, h, w)."""
        raise NotImplementedError


class NormalsHead(CueHead):
    """Predicts unit surface normals."""

    cue = NORMALS

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.out = nn.Conv2d(self.fine_width, 3, 1)

    def forward(self, features: Tensor, images: Images) -> HeadOutput:
        cells = resample_maps(self.encode(features, images)[1], self.cue.grid(*images.size))
        return HeadOutput(F.normalize(self.out(cells), dim=1), cells)

    def compute_loss(self, value: Tensor, label: Tensor, mask: Tensor) -> Tensor:
        # The chord length approximates the angle, and unlike arccos has a finite gradient at zero.
        return _compute_masked_mean(((value - label).square().sum(1) + 1e-4).sqrt(), mask[:, 0])


class LayoutHead(CueHead):
    """Predicts ground and sky probabilities, and the elevation angle from one gravity direction per image."""

    cue = LAYOUT
    width, fine_width = 48, 8
    penultimate_width = fine_width

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.out = nn.Conv2d(self.fine_width, 2, 1)
        self.tilt = nn.Sequential(nn.GELU(), nn.Conv2d(self.width, 2, 1))

    def forward(self, features: Tensor, images: Images) -> HeadOutput:
        tokens, cells, _ = self.encode(features, images)
        grid = self.cue.grid(*images.size)
        cells = resample_maps(cells, grid)
        # A single gravity direction makes the horizon a straight line by construction.
        roll, pitch = (0.2 * self.tilt(tokens).mean((2, 3))).unbind(1)
        up = F.normalize(torch.stack([roll, -torch.ones_like(roll), pitch], 1), dim=1)
        angle = compute_elevation(compute_rays(images.intrinsics, images.size, grid), up)
        return HeadOutput(torch.cat([self.out(cells).sigmoid(), angle], 1), cells)

    def compute_loss(self, value: Tensor, label: Tensor, mask: Tensor) -> Tensor:
        surface_loss = F.binary_cross_entropy(value[:, :2], label[:, :2], reduction="none")
        return _compute_masked_mean(surface_loss, mask[:, :2]) + _compute_masked_mean(
            (value[:, 2] - label[:, 2]).abs(), mask[:, 2]
        )


class EdgesHead(CueHead):
    """Predicts the probability of an occlusion boundary at full resolution."""

    cue = EDGES
    width = 64
    penultimate_width = 4

    def __init__(self, channels: int) -> None:
        super().__init__(channels)
        self.detail = nn.Sequential(nn.Conv2d(3, 32, 6, stride=4, padding=1), nn.ReLU())
        self.join = nn.Sequential(nn.Conv2d(self.fine_width + 32, 48, 1), nn.ReLU())
        self.out = nn.Conv2d(48, 16, 1)
        nn.init.constant_(self.out.bias, -4)  # type: ignore[arg-type]  # about one pixel in fifty is an edge

    def forward(self, features: Tensor, images: Images) -> HeadOutput:
        _, cells, image = self.encode(features, images)
        # Each cell predicts its 16 pixels, at a tenth of the cost of full-resolution convolutions.
        logits = F.pixel_shuffle(self.out(self.join(torch.cat([cells, self.detail(image)], 1))), 4)
        logits = resample_maps(logits, images.size)
        value = logits.sigmoid()
        if self.training:
            return HeadOutput(value, logits)  # only the variance head reads the maps below
        local_means = [F.avg_pool2d(value, window, 1, window // 2, count_include_pad=False) for window in (3, 7)]
        return HeadOutput(value, torch.cat([logits, value, *local_means], 1))

    def compute_loss(self, value: Tensor, label: Tensor, mask: Tensor) -> Tensor:
        return _compute_masked_mean(F.binary_cross_entropy(value, label, reduction="none"), mask)


class ContextHead(nn.Module):
    """Projects `channels` features onto `component_count` principal axes. The residual gives the log-variance."""

    LIMIT = 8.0

    def __init__(self, channels: int, component_count: int) -> None:
        super().__init__()
        self.mean = nn.Parameter(torch.zeros(channels), requires_grad=False)
        self.spread = nn.Parameter(torch.ones(channels), requires_grad=False)  # weights all blocks equally
        self.axes = nn.Parameter(torch.zeros(component_count, channels), requires_grad=False)  # orthonormal rows
        self.gain = nn.Parameter(torch.ones(component_count), requires_grad=False)  # scales to the stored range

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        centered = (features.permute(0, 2, 3, 1) - self.mean).div_(self.spread)
        components = apply_linear(centered, self.axes)
        residual_variance = (centered.norm(dim=-1).square() - components.norm(dim=-1).square()) / len(self.mean)
        value = (components * self.gain).clamp(-self.LIMIT, self.LIMIT)
        return value.permute(0, 3, 1, 2), residual_variance.clamp(min=1e-5).log()[:, None]


HEADS: dict[str, type[CueHead]] = {head.cue.name: head for head in (EdgesHead, NormalsHead, LayoutHead)}
