"""Checks a model against the operator support that onnx-tensorrt publishes in docs/operators.md.

The tables hold what both TensorRT 8.6, the oldest supported release, and TensorRT 11.5 accept.
"""

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import TensorProto

from .builder import OPSET_VERSION
from .submodels import get_opset_version

MAX_TOPK_COUNT = 3839
MAX_RANK = 8

_FLOAT_TYPES = {TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE}
_INTEGER_TYPES = {TensorProto.INT32, TensorProto.INT64}
_NUMERIC_TYPES = _FLOAT_TYPES | _INTEGER_TYPES
_OPERATOR_GROUPS: list[tuple[set[Any], str]] = [
    (
        _FLOAT_TYPES,
        """Acos Acosh Asin Asinh Atan Atanh AveragePool BatchNormalization Ceil Celu Clip Conv ConvTranspose Cos Cosh
        CumSum Dropout Einsum Elu Erf Exp Floor GRU Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool GridSample
        HardSigmoid HardSwish InstanceNormalization IsInf LRN LSTM LayerNormalization LeakyRelu Log LogSoftmax
        LpNormalization LpPool MatMul MaxPool MeanVarianceNormalization NonMaxSuppression NonZero PRelu Pow
        QuantizeLinear RNN Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
        ReduceProd ReduceSum ReduceSumSquare Relu Resize RoiAlign Round Selu Sigmoid Sin Sinh Softmax Softplus Softsign
        Sqrt Tan Tanh ThresholdedRelu""",
    ),
    (
        _NUMERIC_TYPES,
        """Abs Add ArgMax ArgMin ConstantOfShape DepthToSpace Div Equal Greater GreaterOrEqual IsNaN Less LessOrEqual
        Max Mean Min Mod Mul Neg Pad Range ScatterElements ScatterND Shrink Sign SpaceToDepth Sub Sum TopK""",
    ),
    (
        _NUMERIC_TYPES | {TensorProto.BOOL},
        """Concat Constant Expand EyeLike Flatten Gather GatherElements GatherND Identity If Loop OneHot Reshape
        ReverseSequence Shape Size Slice Split Squeeze Tile Transpose Trilu Unsqueeze Where""",
    ),
    (_NUMERIC_TYPES | {TensorProto.BOOL, TensorProto.UINT8}, "Cast"),
    ({TensorProto.BOOL}, "And Not Or Xor"),
    ({TensorProto.INT8}, "DequantizeLinear"),
]
# The element types that each operator accepts as its first input.
SUPPORTED_TYPES = {name: types for types, names in _OPERATOR_GROUPS for name in names.split()}
# The accepted values of the restricted attributes.
SUPPORTED_ATTRIBUTES: dict[tuple[str, str], list[Any]] = {
    ("MaxPool", "dilations"): [[1, 1], [1, 1, 1]],
    ("Pad", "mode"): [b"constant", b"edge", b"reflect"],
    ("Resize", "antialias"): [0],
    ("Resize", "coordinate_transformation_mode"): [
        b"align_corners",
        b"asymmetric",
        b"half_pixel",
        b"pytorch_half_pixel",
    ],
    ("Resize", "mode"): [b"linear", b"nearest"],
    ("ScatterElements", "reduction"): [b"none"],
    ("ScatterND", "reduction"): [b"none"],
    ("TopK", "sorted"): [1],
}
# The index of the input that must be a constant.
CONSTANT_INPUTS = {"CumSum": 1, "ReduceSum": 1, "Slice": 3, "Squeeze": 1, "TopK": 1, "Unsqueeze": 1}


def _infer_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    """Return the tensor type of each value in `model`, without copying its weights."""
    graph = model.graph
    inputs = list(graph.input)
    inputs += [onnx.helper.make_tensor_value_info(item.name, item.data_type, item.dims) for item in graph.initializer]
    constants = [item for item in graph.initializer if item.data_type in _INTEGER_TYPES and len(item.dims) < 2]
    skeleton = onnx.helper.make_graph(graph.node, graph.name, inputs, graph.output, constants)
    inferred = onnx.shape_inference.infer_shapes(onnx.helper.make_model(skeleton, opset_imports=model.opset_import))
    return {value.name: value.type.tensor_type for value in (*inputs, *inferred.graph.value_info, *graph.output)}


def _check_node(node: onnx.NodeProto, types: dict[str, Any], constants: dict[str, Any]) -> Iterator[str]:
    if node.domain not in ("", "ai.onnx") or node.op_type not in SUPPORTED_TYPES:
        yield node.op_type
        return
    input_type = types.get(node.input[0]) if node.input else None
    if input_type and input_type.elem_type and input_type.elem_type not in SUPPORTED_TYPES[node.op_type]:
        yield f"{node.op_type} on {TensorProto.DataType.Name(input_type.elem_type).lower()}"
    if input_type and len(input_type.shape.dim) > MAX_RANK:
        yield f"{node.op_type} on more than {MAX_RANK} dimensions"
    for attribute in node.attribute:
        accepted_values = SUPPORTED_ATTRIBUTES.get((node.op_type, attribute.name))
        if accepted_values and (value := onnx.helper.get_attribute_value(attribute)) not in accepted_values:
            yield f"{node.op_type} with {attribute.name}={value.decode() if isinstance(value, bytes) else value}"
        if attribute.type == onnx.AttributeProto.GRAPH:
            for inner_node in attribute.g.node:
                yield from _check_node(inner_node, types, constants | _list_constants(attribute.g))
    index = CONSTANT_INPUTS.get(node.op_type, len(node.input))
    if index < len(node.input) and node.input[index]:
        if node.input[index] not in constants:
            yield f"{node.op_type} whose input {index} is not constant"
        elif node.op_type == "TopK" and onnx.numpy_helper.to_array(constants[node.input[index]]) > MAX_TOPK_COUNT:
            yield f"TopK of more than {MAX_TOPK_COUNT} elements"


def _list_constants(graph: onnx.GraphProto) -> dict[str, TensorProto]:
    constants = {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    return constants | {tensor.name: tensor for tensor in graph.initializer}


def list_tensorrt_errors(model: onnx.ModelProto) -> list[str]:
    """Return a description of each kind of node in `model` that TensorRT's parser does not support."""
    types, constants = _infer_types(model), _list_constants(model.graph)
    errors = list(dict.fromkeys(error for node in model.graph.node for error in _check_node(node, types, constants)))
    opset_version = get_opset_version(model)
    return [f"opset {opset_version}", *errors] if opset_version > OPSET_VERSION else errors
