"""ATen operators in terms of simpler ones, where PyTorch has no decomposition or one that TensorRT cannot parse.

A decomposition takes the operator's arguments. It returns its result, or NotImplemented for arguments that it does not
cover. A key is an operator's name or one overload's.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten


def resample_separably(maps: Tensor, vertical_matrix: Tensor, horizontal_matrix: Tensor) -> Tensor:
    """Return `vertical_matrix @ maps @ horizontal_matrix.T`, from only the nonzero entries of the two matrices.

    This expresses any separable resize, such as an antialiased one, which ONNX's `Resize` lacks in opset 17.

    Args:
        maps: (B, C, H, W).
        vertical_matrix: (h, H), constant.
        horizontal_matrix: (w, W), constant.
    """

    def resample_rows(values: Tensor, matrix: Tensor) -> Tensor:
        if torch.equal(matrix, torch.eye(values.shape[2])):
            return values
        row_indices = matrix.abs().topk(int(matrix.count_nonzero(1).max())).indices
        taps = zip(row_indices.T, matrix.gather(1, row_indices).T, strict=True)
        first_term, *other_terms = (values.index_select(2, indices) * weights[:, None] for indices, weights in taps)
        return sum(other_terms, first_term)

    return resample_rows(resample_rows(maps, vertical_matrix).mT, horizontal_matrix).mT


def _decompose_resize(operator: Any, x: Tensor, size: Sequence[int], *arguments: Any) -> Tensor:
    """Decompose a separable `operator`, whose `arguments` are an optional `align_corners` and optional scales."""
    flags = [argument for argument in arguments if isinstance(argument, bool)]
    scales = [*arguments[len(flags) :], None, None]

    def compute_matrix(axis: int) -> Tensor:
        length, scale = x.shape[2 + axis], [scales[axis]] if scales[axis] else []
        return operator(torch.eye(length)[None, None], (size[axis], length), *flags, *scale)[0, 0]

    return resample_separably(x, compute_matrix(0), compute_matrix(1))


def _decompose_bilinear(x: Tensor, size: Sequence[int], align_corners: bool, *scales: float | None) -> Any:
    """`Resize` derives the scales from the sizes, so it covers only the scales that give whole sizes."""
    if all(not scale or scale * side == new_side for scale, side, new_side in zip(scales, x.shape[2:], size)):  # noqa: B905
        return NotImplemented
    return _decompose_resize(aten.upsample_bilinear2d.default, x, size, align_corners, *scales)


def _decompose_adaptive_avg_pool(x: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(size) == (1, 1):
        return x.mean((-2, -1), keepdim=True)
    return _decompose_resize(F.adaptive_avg_pool2d, x, size)


def _decompose_scaled_operand(operator: Any, x: Tensor, other: Any, *positional_alpha: float, alpha: float = 1) -> Any:
    if positional_alpha or alpha != 1:
        return operator(x, other * math.prod(positional_alpha, start=alpha))
    return NotImplemented


def _decompose_power(x: Any, exponent: Any) -> Any:
    return x * x if not isinstance(exponent, Tensor) and exponent == 2 else NotImplemented


def _decompose_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight.T if bias is None else x @ weight.T + bias


def _decompose_addmm(bias: Tensor, first: Tensor, second: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    result = first @ second if alpha == 1 else alpha * (first @ second)
    return torch.add(result, bias, alpha=beta) if beta else result


def _decompose_gelu(x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh":
        return x * ((math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)).tanh() + 1) * 0.5
    return x * ((x / math.sqrt(2)).erf() + 1) * 0.5  # ONNX Runtime fuses this order of operations into one kernel


def _decompose_elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    return scale * torch.where(x > 0, x, alpha * (input_scale * x).clamp(max=0).expm1())


def _decompose_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores + (torch.where(mask, 0, -math.inf) if mask.dtype == torch.bool else mask)
    return scores.softmax(-1) @ value


def _apply_channel_affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = -1, *[1] * (x.ndim - 2)
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


def _decompose_group_norm(
    x: Tensor, group_count: int, weight: Any = None, bias: Any = None, epsilon: float = 1e-5, *_: Any
) -> Tensor:
    groups = x.reshape(len(x), group_count, -1)
    centered = groups - groups.mean(2, keepdim=True)
    normalized = centered / (centered.square().mean(2, keepdim=True) + epsilon).sqrt()
    return _apply_channel_affine(normalized.reshape(x.shape), weight, bias)


def _decompose_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *options: Any) -> Tensor:
    use_batch_statistics, _, epsilon, _ = options
    if use_batch_statistics:
        dims = [0, *range(2, x.ndim)]
        mean, variance = x.mean(dims), x.var(dims, correction=0)
    scale = (1 if weight is None else weight) / (variance + epsilon).sqrt()
    return _apply_channel_affine(x, scale, (0 if bias is None else bias) - mean * scale)


def _decompose_variance(x: Tensor, dims: Any = None, correction: float | None = None, keepdim: bool = False) -> Tensor:
    squares = (x - x.mean(dims, keepdim=True)).square().sum(dims, keepdim)
    return squares / (x.numel() // squares.numel() - (1 if correction is None else correction))


def _decompose_vector_norm(x: Tensor, order: float = 2, dims: Any = None, keepdim: bool = False, **_: Any) -> Any:
    if order == 2:
        return x.square().sum(dims, keepdim).sqrt()
    return x.abs().sum(dims, keepdim) if order == 1 else NotImplemented


def _decompose_transpose(x: Tensor, first_dim: int = 0, second_dim: int = -1) -> Tensor:
    dims = list(range(x.ndim))
    dims[first_dim], dims[second_dim] = dims[second_dim], dims[first_dim]
    return x.permute(dims)


def _decompose_pixel_shuffle(x: Tensor, factor: int) -> Tensor:
    *batch_shape, _, height, width = x.shape
    blocks = x.reshape(-1, factor, factor, height, width).permute(0, 3, 1, 4, 2)
    return blocks.reshape(*batch_shape, -1, height * factor, width * factor)


def _decompose_pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    *batch_shape, _, height, width = x.shape
    blocks = x.reshape(-1, height // factor, factor, width // factor, factor).permute(0, 2, 4, 1, 3)
    return blocks.reshape(*batch_shape, -1, height // factor, width // factor)


def _decompose_im2col(x: Tensor, kernel: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    x = F.pad(x, (padding[1], padding[1], padding[0], padding[0]))

    def list_slices(axis: int) -> list[slice]:
        extent = (kernel[axis] - 1) * dilation[axis]
        length = x.shape[axis - 2] - extent
        return [slice(start, start + length, stride[axis]) for start in range(0, extent + 1, dilation[axis])]

    taps = [x[..., rows, columns] for rows, columns in product(list_slices(0), list_slices(1))]
    return torch.stack(taps, -3).flatten(-4, -3).flatten(-2)


def _decompose_roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    for shift, dim in zip(shifts, dims, strict=False):
        x = torch.cat(x.tensor_split([-shift % x.shape[dim]], dim)[::-1], dim)
    return x if dims else NotImplemented


def _decompose_index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Decompose indexing by integer tensors into one lookup in the flattened indexed dimensions."""
    indices_by_dim = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices_by_dim.values()):
        return NotImplemented
    dims = list(indices_by_dim)
    first_dim = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0  # NumPy's rule for separated indices
    first_index, *other_indices = (
        torch.where(index < 0, index + x.shape[dim], index) for dim, index in indices_by_dim.items()
    )
    flat_index = first_index
    for dim, index in zip(dims[1:], other_indices, strict=True):
        flat_index = flat_index * x.shape[dim] + index
    x = x.movedim(dims, list(range(first_dim, first_dim + len(dims)))).flatten(first_dim, first_dim + len(dims) - 1)
    shape = *x.shape[:first_dim], *flat_index.shape, *x.shape[first_dim + 1 :]
    return x.index_select(first_dim, flat_index.flatten()).reshape(shape)


def _decompose_repeat(x: Tensor, repeats: Sequence[int]) -> Tensor:
    shape = [1] * (len(repeats) - x.ndim) + list(x.shape)
    pairs = list(zip(repeats, shape, strict=True))
    tiles = x.reshape([side for length in shape for side in (1, length)])
    return tiles.expand([side for pair in pairs for side in pair]).reshape(list(map(math.prod, pairs)))


def _decompose_sort(x: Tensor, dim: int = -1, descending: bool = False, **_: Any) -> Any:
    return x.topk(x.shape[dim], dim, descending)


_SEPARABLE_RESIZES = "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa", "upsample_bicubic2d", "upsample_nearest2d"

DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **{f"{name}.default": partial(_decompose_resize, getattr(aten, name).default) for name in _SEPARABLE_RESIZES},
    "adaptive_avg_pool2d": _decompose_adaptive_avg_pool,
    "add": partial(_decompose_scaled_operand, torch.add),
    "addcmul": lambda x, first, second, value=1: torch.add(x, first * second, alpha=value),
    "addmm": _decompose_addmm,
    "any": lambda x, *arguments: x.bool().float().amax(*arguments) > 0,
    "baddbmm": _decompose_addmm,
    "batch_norm": _decompose_batch_norm,
    "elu": _decompose_elu,
    "embedding": lambda weight, indices, *_: weight[indices],
    "expm1": lambda x: x.exp() - 1,
    "fill.Scalar": torch.full_like,
    "gelu": _decompose_gelu,
    "group_norm": _decompose_group_norm,
    "hardtanh": lambda x, low=-1, high=1: x.clamp(low, high),
    "hypot": lambda x, y: (x.square() + y.square()).sqrt(),
    "im2col": _decompose_im2col,
    "index.Tensor": _decompose_index,
    "isnan": lambda x: x != x,
    "leaky_relu": lambda x, slope=0.01: torch.where(x > 0, x, slope * x),
    "linalg_vector_norm": _decompose_vector_norm,
    "linear": _decompose_linear,
    "log1p": lambda x: (1 + x).log(),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x).to(x.dtype),
    "max.dim": lambda x, *arguments: (x.amax(*arguments), x.argmax(*arguments)),
    "min.dim": lambda x, *arguments: (x.amin(*arguments), x.argmin(*arguments)),
    "ne": lambda x, other: (x == other).logical_not(),
    "pixel_shuffle": _decompose_pixel_shuffle,
    "pixel_unshuffle": _decompose_pixel_unshuffle,
    "pow": _decompose_power,
    "repeat": _decompose_repeat,
    "roll": _decompose_roll,
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "rsub": lambda x, other, alpha=1: -alpha * x + other,
    "scaled_dot_product_attention": _decompose_attention,
    "sort": _decompose_sort,
    "stack": lambda tensors, dim=0: torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim),
    "sub": partial(_decompose_scaled_operand, torch.sub),
    "t": _decompose_transpose,
    "transpose": _decompose_transpose,
    "unbind": lambda x, dim=0: [chunk.squeeze(dim) for chunk in x.split(1, dim)],
    "upsample_bilinear2d.default": _decompose_bilinear,
    "var.correction": _decompose_variance,
}
