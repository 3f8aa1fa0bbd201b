"""Faster CPU layers for a ViT, in float32 and bfloat16. The state dict keeps its keys and shapes."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...common.device import cpu_has_amx
from ..core.meta_modules import build_without_weights


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear(x, weight, bias)`, computed as a 1x1 convolution on a CPU.

    PyTorch dispatches float32 matrix products to MKL, which does not use AVX-512 on AMD, and convolutions to oneDNN,
    which does and is up to 2.5 times faster there.
    """
    if not x.is_cpu or torch.compiler.is_exporting():
        return F.linear(x, weight, bias)
    column = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    # Dilation has no effect on a 1x1 kernel, but without it a single-threaded call is dispatched to MKL.
    column = F.conv2d(column, weight[:, :, None, None], bias, dilation=2)
    return column.permute(0, 2, 3, 1).reshape(*x.shape[:-1], -1)


class _SharedLinear(nn.Linear):
    """A linear layer that shares the parameters of `source`."""

    def __init__(self, source: nn.Linear) -> None:
        with build_without_weights():
            super().__init__(source.in_features, source.out_features, bias=False)
        self.weight, self.bias = source.weight, source.bias
        self.train(source.training)


class _ConvolutionLinear(_SharedLinear):
    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x, self.weight, self.bias)


class _Bfloat16Linear(_SharedLinear):
    def __init__(self, source: nn.Linear) -> None:
        super().__init__(source.bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.bfloat16())


def _replace_linears(network: nn.Module, replacement_type: type[_SharedLinear]) -> None:
    for name, module in list(network.named_modules(remove_duplicate=False)):
        if type(module) is nn.Linear:
            network.set_submodule(name, replacement_type(module))


def replace_linears_with_convolutions(network: nn.Module) -> nn.Module:
    """Make each nn.Linear submodule of `network` use `apply_linear`, in place, and return `network`."""
    _replace_linears(network, _ConvolutionLinear)
    return network


class _PerHeadAttention(nn.Module):
    """timm's `attention` as matrix products per head. Without AMX, fused attention is no faster in bfloat16."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.qkv, self.proj = attention.qkv, attention.proj
        self.head_count, self.scale = attention.num_heads, attention.scale

    def forward(self, x: Tensor, **_: object) -> Tensor:
        qkv = self.qkv(x).unflatten(2, (3, self.head_count, -1))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4).flatten(1, 2)
        # Softmax is invariant to centring the keys, which reduces the scores' magnitude and so their rounding error.
        queries, keys = queries * self.scale, keys - keys.mean(1, keepdim=True)
        heads = [(q @ k.T).softmax(1) @ v for q, k, v in zip(queries, keys, values, strict=True)]
        return self.proj(torch.stack(heads).unflatten(0, (len(x), -1)).transpose(1, 2).flatten(2))


def convert_to_bfloat16(network: Any) -> nn.Module:
    """Convert the blocks of the timm ViT `network` in place, and return it. Residuals and norms stay in float32."""
    if not cpu_has_amx():
        for block in network.blocks:
            block.attn = _PerHeadAttention(block.attn)
    _replace_linears(network.blocks, _Bfloat16Linear)
    return network
