"""ATen operators as ONNX nodes of opset 17.

A translation takes the builder, the operator's result and then its arguments. It returns the names of the result's
tensors, or NotImplemented for arguments that it does not cover. A key is an operator's name or one overload's.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .builder import GraphBuilder

type Translation = Callable[..., Any]

_UNARY_NODES = {
    **{name: name.title() for name in ("abs", "acos", "asin", "atan", "ceil", "cos", "erf", "exp", "floor", "log")},
    **{name: name.title() for name in ("neg", "reciprocal", "relu", "round", "sigmoid", "sign", "sin", "sqrt", "tanh")},
}
_BINARY_NODES = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "pow": "Pow", "maximum": "Max"}
_BINARY_NODES |= {"minimum": "Min", "matmul": "MatMul", "mm": "MatMul", "bmm": "MatMul"}
_COMPARISON_NODES = {"eq": "Equal", "gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual"}
_LOGICAL_NODES = {
    f"{prefix}_{name}": name.title() for prefix in ("logical", "bitwise") for name in ("and", "or", "xor", "not")
}
_REDUCTION_NODES = {"sum": "ReduceSum", "mean": "ReduceMean", "amax": "ReduceMax", "amin": "ReduceMin"}
_REDUCTION_NODES |= {"max.default": "ReduceMax", "min.default": "ReduceMin"}
_RESHAPE_OPERATORS = "view", "_unsafe_view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"


def _expand_list(values: Sequence[int], length: int) -> list[int]:
    """Return `values` with `length` items. ATen repeats a single item."""
    return list(values) * (length // len(values))


def _translate_elementwise(op_type: str, builder: GraphBuilder, result: Tensor, *operands: Any, **options: Any) -> Any:
    if options.get("rounding_mode") or result.dtype == torch.bool:
        return NotImplemented
    return builder.add_node(op_type, *(builder.cast(operand, result.dtype) for operand in operands))


def _translate_comparison(op_type: str, builder: GraphBuilder, result: Tensor, first: Tensor, second: Any) -> str:
    dtype = torch.result_type(first, second)
    dtype = torch.int32 if dtype == torch.bool else dtype
    return builder.add_node(op_type, builder.cast(first, dtype), builder.cast(second, dtype))


def _translate_logical(op_type: str, builder: GraphBuilder, result: Tensor, *operands: Any) -> Any:
    if result.dtype != torch.bool:
        return NotImplemented
    return builder.add_node(op_type, *(builder.cast(operand, torch.bool) for operand in operands))


def _translate_where(builder: GraphBuilder, result: Tensor, condition: Tensor, first: Any, second: Any) -> str:
    return builder.add_node("Where", condition, builder.cast(first, result.dtype), builder.cast(second, result.dtype))


def _translate_clamp(builder: GraphBuilder, result: Tensor, x: Tensor, low: Any = None, high: Any = None) -> str:
    name = builder.cast(x, result.dtype)
    for op_type, bound in ("Max", low), ("Min", high):
        if bound is not None:
            name = builder.add_node(op_type, name, builder.cast(bound, result.dtype))
    return name


def _translate_reduction(
    op_type: str, builder: GraphBuilder, result: Tensor, x: Tensor, dims: Any = None, keepdim: bool = False, **_: Any
) -> str:
    name, axes = builder.cast(x, result.dtype), list(dims or range(x.ndim))
    if not axes:
        return name
    if op_type == "ReduceSum":  # the only reduction whose axes are an input in opset 17
        return builder.add_node(op_type, name, axes, keepdims=keepdim)
    return builder.add_node(op_type, name, axes=axes, keepdims=keepdim)


def _translate_along_axis(op_type: str, builder: GraphBuilder, result: Tensor, x: Tensor, dim: int, *_: Any) -> str:
    return builder.add_node(op_type, builder.cast(x, result.dtype), axis=dim % x.ndim)


def _translate_cumsum(builder: GraphBuilder, result: Tensor, x: Tensor, dim: int, **_: Any) -> str:
    return builder.add_node("CumSum", builder.cast(x, result.dtype), torch.tensor(dim % x.ndim))


def _translate_arg_reduction(
    op_type: str, builder: GraphBuilder, result: Tensor, x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Any:
    return NotImplemented if dim is None else builder.add_node(op_type, x, axis=dim, keepdims=keepdim)


def _translate_topk(
    builder: GraphBuilder, result: Any, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any
) -> list[str]:
    return builder.add_multi_output_node("TopK", [x, [k]], 2, axis=dim % x.ndim, largest=largest)


def _translate_copy(builder: GraphBuilder, result: Tensor, x: Tensor, *_: Any, **options: Any) -> str:
    return builder.cast(x, result.dtype)


def _translate_reshape(builder: GraphBuilder, result: Tensor, x: Tensor, *_: Any) -> Any:
    if result.dtype != x.dtype:
        return NotImplemented
    if result.shape == x.shape:
        return builder.cast(x, x.dtype)
    return builder.add_node("Reshape", x, result.shape, **({} if result.numel() else {"allowzero": 1}))


def _translate_expand(builder: GraphBuilder, result: Tensor, x: Tensor, *_: Any, **options: Any) -> str:
    return builder.cast(x, x.dtype) if result.shape == x.shape else builder.add_node("Expand", x, result.shape)


def _translate_permute(builder: GraphBuilder, result: Tensor, x: Tensor, dims: Sequence[int]) -> str:
    return builder.add_node("Transpose", x, perm=[dim % x.ndim for dim in dims])


def _translate_slice(
    builder: GraphBuilder, result: Tensor, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> str:
    if result.shape == x.shape:
        return builder.cast(x, x.dtype)
    start, end, step = slice(start, end, step).indices(x.shape[dim])
    return builder.add_node("Slice", x, [start], [end], [dim % x.ndim], [step])


def _translate_flip(builder: GraphBuilder, result: Tensor, x: Tensor, dims: Sequence[int]) -> str:
    ends = [-x.shape[dim] - 1 for dim in dims]
    return builder.add_node("Slice", x, [-1] * len(dims), ends, [dim % x.ndim for dim in dims], [-1] * len(dims))


def _translate_select(builder: GraphBuilder, result: Tensor, x: Tensor, dim: int, index: int) -> str:
    return builder.add_node("Gather", x, torch.tensor(index % x.shape[dim]), axis=dim)


def _translate_index_select(builder: GraphBuilder, result: Tensor, x: Tensor, dim: int, index: Tensor) -> str:
    return builder.add_node("Gather", x, index, axis=dim)


def _translate_gather(builder: GraphBuilder, result: Tensor, x: Tensor, dim: int, index: Tensor) -> str:
    return builder.add_node("GatherElements", x, index, axis=dim)


def _translate_split(builder: GraphBuilder, result: list[Tensor], x: Tensor, sizes: Any, dim: int = 0) -> list[str]:
    lengths = [chunk.shape[dim] for chunk in result]
    return builder.add_multi_output_node("Split", [x, lengths], len(result), axis=dim)


def _translate_cat(builder: GraphBuilder, result: Tensor, tensors: Sequence[Tensor], dim: int = 0) -> str:
    names = [builder.cast(tensor, result.dtype) for tensor in tensors if tensor.numel()]
    return builder.add_node("Concat", *names, axis=dim) if len(names) > 1 else names[0]


def _translate_pad(
    builder: GraphBuilder, result: Tensor, x: Tensor, padding: Sequence[int], mode: str = "constant", value: Any = None
) -> Any:
    if mode == "circular":
        return NotImplemented
    if not any(padding):
        return builder.cast(x, x.dtype)
    padding = [*padding, *[0] * (2 * x.ndim - len(padding))]  # pairs, from the last dimension to the first
    pads = [*padding[-2::-2], *padding[::-2]]
    return builder.add_node("Pad", x, pads, builder.cast(value or 0, x.dtype), mode=mode.replace("replicate", "edge"))


def _translate_convolution(builder: GraphBuilder, result: Tensor, x: Tensor, weight: Tensor, *arguments: Any) -> str:
    bias, strides, padding, dilations, is_transposed, output_padding, groups = arguments
    expand = partial(_expand_list, length=x.ndim - 2)
    attributes = {"strides": expand(strides), "pads": 2 * expand(padding), "dilations": expand(dilations)}
    attributes |= {"output_padding": expand(output_padding)} if is_transposed else {}
    operands = (x, weight) if bias is None else (x, weight, bias)
    op_type = "ConvTranspose" if is_transposed else "Conv"
    return builder.add_node(op_type, *operands, kernel_shape=weight.shape[2:], group=groups, **attributes)


def _get_window_attributes(kernel: Sequence[int], strides: Sequence[int], padding: Sequence[int]) -> dict[str, Any]:
    expand = partial(_expand_list, length=2)
    return {"kernel_shape": expand(kernel), "strides": expand(strides or kernel), "pads": 2 * expand(padding)}


def _translate_avg_pool(
    builder: GraphBuilder,
    result: Tensor,
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if divisor_override or x.ndim != 4:
        return NotImplemented
    attributes = _get_window_attributes(kernel, strides, padding)
    count_include_pad = count_include_pad and any(padding)
    return builder.add_node("AveragePool", x, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **attributes)


def _translate_max_pool(
    builder: GraphBuilder,
    result: Tensor,
    x: Tensor,
    kernel: Sequence[int],
    strides: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilations: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    if max(dilations) > 1 or x.ndim != 4:
        return NotImplemented
    return builder.add_node("MaxPool", x, ceil_mode=ceil_mode, **_get_window_attributes(kernel, strides, padding))


def _translate_layer_norm(
    builder: GraphBuilder,
    result: Tensor,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    epsilon: float = 1e-5,
    *_: Any,
) -> str:
    weight, bias = torch.ones(shape) if weight is None else weight, torch.zeros(shape) if bias is None else bias
    return builder.add_node("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=epsilon)


def _translate_bilinear(
    builder: GraphBuilder, result: Tensor, x: Tensor, size: Sequence[int], align_corners: bool, *_: Any
) -> str:
    if result.shape == x.shape:
        return builder.cast(x, x.dtype)
    mode = "align_corners" if align_corners else "half_pixel"
    return builder.add_node("Resize", x, None, None, result.shape, mode="linear", coordinate_transformation_mode=mode)


def _translate_grid_sample(
    builder: GraphBuilder, result: Tensor, x: Tensor, grid: Tensor, mode: int, padding_mode: int, align_corners: bool
) -> str:
    modes, padding_modes = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return builder.add_node(
        "GridSample", x, grid, mode=modes[mode], padding_mode=padding_modes[padding_mode], align_corners=align_corners
    )


def _bind_node_types(translation: Translation, op_types: dict[str, str]) -> dict[str, Translation]:
    return {name: partial(translation, op_type) for name, op_type in op_types.items()}


TRANSLATIONS: dict[str, Translation] = {
    **_bind_node_types(_translate_elementwise, _UNARY_NODES | _BINARY_NODES),
    **_bind_node_types(_translate_comparison, _COMPARISON_NODES),
    **_bind_node_types(_translate_logical, _LOGICAL_NODES),
    **_bind_node_types(_translate_reduction, _REDUCTION_NODES),
    **_bind_node_types(_translate_along_axis, {"softmax": "Softmax", "log_softmax": "LogSoftmax"}),
    **_bind_node_types(_translate_arg_reduction, {"argmax": "ArgMax", "argmin": "ArgMin"}),
    **dict.fromkeys(_RESHAPE_OPERATORS, _translate_reshape),
    **dict.fromkeys(("clone", "_to_copy", "alias", "detach"), _translate_copy),
    **dict.fromkeys(("split", "split_with_sizes"), _translate_split),
    **dict.fromkeys(("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar"), _translate_where),
    "avg_pool2d": _translate_avg_pool,
    "cat": _translate_cat,
    "clamp": _translate_clamp,
    "convolution": _translate_convolution,
    "cumsum": _translate_cumsum,
    "expand": _translate_expand,
    "flip": _translate_flip,
    "gather": _translate_gather,
    "grid_sampler_2d": _translate_grid_sample,
    "index_select": _translate_index_select,
    "layer_norm": _translate_layer_norm,
    "max_pool2d": _translate_max_pool,
    "pad": _translate_pad,
    "permute": _translate_permute,
    "select": _translate_select,
    "slice": _translate_slice,
    "topk": _translate_topk,
    "upsample_bilinear2d.default": _translate_bilinear,
}
