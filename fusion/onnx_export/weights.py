"""Stores the weights of an ONNX model in float16 or int8."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

from ...specialists.core.cues import FLOAT16_MAX

MIN_FLOAT16_ELEMENT_COUNT = 1024  # smaller tensors are negligible in size, and include the intrinsics and bin edges
MIN_INT8_SIDE = 384  # the width of the smallest backbone. The fusion network's matrices have a shorter side
# x86 CPUs without VNNI add pairs of uint8 x int8 products in int16, which overflows for larger weights.
MAX_INT8_WEIGHT = 64


def _list_weights(model: ModelProto, exact_inputs: Collection[str]) -> list[TensorProto]:
    """Return the float32 constants of `model`, except sampling grids and those downstream of `exact_inputs`."""
    exact_values, excluded_names = set(exact_inputs), set()
    for node in model.graph.node:
        if exact_values.intersection(node.input):
            exact_values.update(node.output)
            excluded_names.update(node.input)
        elif node.op_type == "GridSample":
            excluded_names.add(node.input[1])
    initializers = model.graph.initializer
    return [item for item in initializers if item.data_type == TensorProto.FLOAT and item.name not in excluded_names]


def convert_weights_to_half(model: ModelProto, exact_inputs: Collection[str] = ()) -> None:
    """Store the weights of `model` as float16, in place, except those applied downstream of the inputs `exact_inputs`.

    They are cast back when the file is loaded. Arithmetic stays in float32, so nothing overflows.
    """
    for tensor in _list_weights(model, exact_inputs):
        values = to_array(tensor)
        if values.size >= MIN_FLOAT16_ELEMENT_COUNT and np.abs(values).max() <= FLOAT16_MAX:
            name = f"{tensor.name}.half"
            model.graph.node.insert(0, make_node("Cast", [name], [tensor.name], name, to=TensorProto.FLOAT))
            tensor.CopyFrom(from_array(values.astype(np.float16), name))


def list_large_products(model: ModelProto, exact_inputs: Collection[str] = ()) -> list[NodeProto]:
    """Return the products with a backbone's weight matrix in `model`, except those downstream of `exact_inputs`."""
    weights = _list_weights(model, exact_inputs)
    names = {tensor.name for tensor in weights if len(tensor.dims) == 2 and min(tensor.dims) >= MIN_INT8_SIDE}
    return [node for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in names]


def quantize_products(model: ModelProto, products: Sequence[NodeProto], maxima: Mapping[str, np.ndarray]) -> None:
    """Replace matrix products by int8 ones, in place. Weights get a scale per column, activations one at run time.

    A ViT's activations have a few very large channels, which would leave few levels for the others. As in SmoothQuant,
    each channel is first rescaled so that the activation and the weight have equal maxima.

    Args:
        model: The model.
        products: Its nodes to replace, from `list_large_products`.
        maxima: For the first input of each product, by name, the (C,) largest magnitudes on example images.
    """
    graph = model.graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    replacements: dict[str, list[NodeProto]] = {}
    quantized_names = set()
    for product in products:
        activation, weight_name = product.input
        if weight_name not in quantized_names:  # a second forward pass shares the weights
            quantized_names.add(weight_name)
            weight, channel_maxima = to_array(weights[weight_name]), maxima[activation]
            channel_maxima = channel_maxima.clip(min=max(1e-3 * channel_maxima.max(), 1e-6))
            smoothing = np.sqrt(channel_maxima / np.abs(weight).max(1).clip(min=1e-6))
            weight = weight * smoothing[:, None]
            scales = np.abs(weight).max(0).clip(min=1e-12) / MAX_INT8_WEIGHT
            arrays = {"int8": np.rint(weight / scales).astype(np.int8), "scales": scales, "gains": 1 / smoothing}
            graph.initializer.extend(from_array(array, f"{weight_name}.{key}") for key, array in arrays.items())
        output = product.output[0]
        smoothed, quantized, scale, zero, integers, floats, factors = (f"{output}.{index}" for index in range(7))
        replacements[output] = [
            make_node("Mul", [activation, f"{weight_name}.gains"], [smoothed]),
            make_node("DynamicQuantizeLinear", [smoothed], [quantized, scale, zero]),
            make_node("MatMulInteger", [quantized, f"{weight_name}.int8", zero], [integers]),
            make_node("Cast", [integers], [floats], to=TensorProto.FLOAT),
            make_node("Mul", [scale, f"{weight_name}.scales"], [factors]),
            make_node("Mul", [floats, factors], [output]),
        ]
    nodes = [new_node for node in graph.node for new_node in replacements.get(node.output[0], [node])]
    del graph.node[:]
    graph.node.extend(nodes)
    unused_names = quantized_names - {name for node in nodes for name in node.input}
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in unused_names:
            del graph.initializer[index]
