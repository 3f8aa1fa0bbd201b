"""The encoder stages V1, V2 and V3, and the decoder block. Feature maps are (B, C, h, w), in channels-last layout."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d, StdConv2d
from timm.models.swin_transformer import (
    PatchMerging,
    SwinTransformerBlock,
    WindowAttention,
    window_partition,
    window_reverse,
)
from torch import Tensor, nn

from .memory import MemoryAccess
from .settings import ModelSettings

HEAD_COUNT = 4
SWIN_WINDOW_SIZE = 7
SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def build_v1_stem(settings: ModelSettings) -> nn.Module:
    """Return two weight-standardized stride-2 convolutions and a projection to V2's width, sized by `settings`."""
    first_width, second_width = settings.v1_widths
    return nn.Sequential(
        _ScaledStdConv2d(3, first_width),
        _Selu(),
        _ScaledStdConv2d(first_width, second_width),
        _Selu(),
        nn.Conv2d(second_width, settings.v2_width, 1),
    )


class _ScaledStdConv2d(StdConv2d):
    """timm standardizes each filter to unit variance. Scaling by 1/sqrt(fan-in) preserves the activations' variance."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, stride=2, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x * self.weight[0].numel() ** -0.5)


class _Selu(nn.Module):
    """Equivalent to nn.SELU, which uses `expm1` and is five times slower on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        positive = x.relu()
        return torch.add(SELU_SCALE * positive, (x - positive).exp() - 1, alpha=SELU_SCALE * SELU_ALPHA)


class _Float32CpuConv2d(nn.Conv2d):
    """Disables CPU autocast, since the backward pass of a depthwise convolution is twice as slow in bfloat16."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            return super().forward(x.float())


class V2(nn.Module):
    """A depthwise-separable 5x5 convolution, then window attention gated by the cues' uncertainty."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width, self.window = settings.v2_width, settings.v2_window
        self.separable = nn.Sequential(
            _Float32CpuConv2d(width, width, 5, padding=2, groups=width),
            LayerNorm2d(width),
            nn.GELU(),
            nn.Conv2d(width, width, 1),
        )
        self.norm = nn.LayerNorm(width)
        self.attention = WindowAttention(width, HEAD_COUNT, window_size=self.window)

    def forward(self, x: Tensor, uncertainty: Tensor) -> Tensor:
        """Transform `x`, (B, C, h, w). `uncertainty` has the same shape, and mixes the cues' log-variances."""
        x = x + self.separable(x)
        (height, width), window = x.shape[2:], (self.window, self.window)
        padding = 0, 0, 0, -width % self.window, 0, -height % self.window
        tokens = F.pad(self.norm(x.permute(0, 2, 3, 1)), padding)
        attended = self.attention(window_partition(tokens, window).flatten(1, 2))
        attended = window_reverse(attended.unflatten(1, window), window, *tokens.shape[1:3])[:, :height, :width]
        return x + attended.permute(0, 3, 1, 2) * uncertainty.sigmoid()


class _SwinBlock(SwinTransformerBlock):
    """Masks attention with -10,000. The exponential of timm's -100 is subnormal, which is 2.5x slower on a Xeon."""

    def get_attn_mask(self, *args: Any, **kwargs: Any) -> Tensor | None:
        mask = super().get_attn_mask(*args, **kwargs)
        return None if mask is None else 100 * mask


class V3Stage(nn.Module):
    """Patch merging to half the resolution, then Swin blocks that each read and write the memory.

    Args:
        in_channels: The input's channel count.
        width: The output's channel count.
        block_count: The number of Swin blocks.
        settings: The MLP ratio and the memory's settings.
    """

    def __init__(self, in_channels: int, width: int, block_count: int, settings: ModelSettings) -> None:
        super().__init__()
        self.merge = PatchMerging(in_channels, width)
        self.blocks = nn.ModuleList(
            _SwinBlock(
                width,
                (SWIN_WINDOW_SIZE, SWIN_WINDOW_SIZE),
                num_heads=width // 32 if width % 32 == 0 else HEAD_COUNT,
                window_size=SWIN_WINDOW_SIZE,
                shift_size=index % 2 * (SWIN_WINDOW_SIZE // 2),
                always_partition=True,
                dynamic_mask=True,
                mlp_ratio=settings.v3_mlp_ratio,
            )
            for index in range(block_count)
        )
        self.access = nn.ModuleList(
            MemoryAccess(width, settings) for _ in range(block_count if settings.memory_slots else 0)
        )

    def forward(
        self, x: Tensor, cue_features: Tensor | int, memory: Tensor, consistency: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Downsample and transform `x`.

        Args:
            x: (B, in_channels, 2h, 2w).
            cue_features: (B, width, h, w) to add after merging, or 0.
            memory: (B, S, D).
            consistency: (B, 1): the mean gate value of the cues.

        Returns:
            The (B, width, h, w) features and the updated memory.
        """
        x = (self.merge(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) + cue_features).permute(0, 2, 3, 1)
        for index, block in enumerate(self.blocks):
            x = block(x)
            if self.access:
                tokens, memory = self.access[index](x.flatten(1, 2), memory, consistency)
                x = tokens.view(x.shape)
        return x.permute(0, 3, 1, 2), memory


class DecoderBlock(nn.Module):
    """Upsamples a map from `in_channels` to `width` channels, and adds a skip connection if `has_skip` is set."""

    def __init__(self, in_channels: int, width: int, has_skip: bool = True) -> None:
        super().__init__()
        self.has_skip = has_skip
        self.reduce = nn.Sequential(LayerNorm2d(in_channels), nn.Conv2d(in_channels, width, 1))
        self.blend = nn.Sequential(nn.GELU(), nn.Conv2d(width, width, 3, padding=1))

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        """Return `coarse` decoded to the shape of `fine`, which is the skip connection's input."""
        x = F.interpolate(self.reduce(coarse), fine.shape[2:], mode="bilinear").to(fine.dtype)
        if self.has_skip:
            x = fine + x
        return x + self.blend(x)
