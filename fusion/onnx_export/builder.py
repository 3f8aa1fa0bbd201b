"""Collects the nodes and constants of an ONNX graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
import xxhash
from torch import Tensor

from .submodels import PLACEHOLDER_DOMAIN, inline_submodels

OPSET_VERSION = 17  # the highest that TensorRT 8.6 parses
IR_VERSION = 8  # the version that was released with that opset

# The name of a value, a tensor, a list of int64 such as a shape, or None for an omitted optional input.
type Operand = str | Tensor | Sequence[int] | None


def get_element_type(dtype: torch.dtype) -> int:
    """Return the ONNX element type of `dtype`."""
    return onnx.helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype)


class GraphBuilder:
    """An ONNX graph under construction.

    Args:
        read_tensor: Returns the name of the value that a tensor currently holds.
    """

    def __init__(self, read_tensor: Callable[[Tensor], str]) -> None:
        self._read_tensor = read_tensor
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._submodels: list[onnx.ModelProto] = []

    def add_constant(self, values: Tensor | Sequence[int]) -> str:
        """Store a copy of `values`, and return its name. Equal constants are stored once."""
        array = np.array(values.detach().numpy(), order="C") if isinstance(values, Tensor) else np.int64(values)
        digest = xxhash.xxh3_128(f"{array.dtype}{array.shape}".encode())
        digest.update(array.tobytes())
        self._constants.setdefault(name := digest.hexdigest(), np.asarray(array))
        return name

    def add_node(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        """Append an `op_type` node with `operands` and `attributes`, and return the name of its only output."""
        return self.add_multi_output_node(op_type, operands, 1, **attributes)[0]

    def add_multi_output_node(
        self, op_type: str, operands: Sequence[Operand], output_count: int, **attributes: Any
    ) -> list[str]:
        """Append an `op_type` node with `operands` and `attributes`, and return its `output_count` output names."""
        inputs = list(map(self._resolve_operand, operands))
        name = f"{op_type}_{len(self._nodes)}"
        outputs = [f"{name}.{index}" for index in range(output_count)]
        self._nodes.append(onnx.helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs

    def add_submodel(self, model: onnx.ModelProto, inputs: Sequence[Tensor], output_names: Sequence[str]) -> list[str]:
        """Append a call of `model` on `inputs`, and return the names that its `output_names` get in this graph."""
        if not any(model is submodel for submodel in self._submodels):
            self._submodels.append(model)
        index = next(index for index, submodel in enumerate(self._submodels) if submodel is model)
        return self.add_multi_output_node(
            "Submodel", inputs, len(output_names), domain=PLACEHOLDER_DOMAIN, index=index, names=list(output_names)
        )

    def cast(self, value: Tensor | float, dtype: torch.dtype) -> str:
        """Return the name of `value`, a tensor or a Python scalar, converted to `dtype`."""
        if not isinstance(value, Tensor):
            return self.add_constant(torch.tensor(value, dtype=dtype))
        name = self._read_tensor(value)
        if value.dtype == dtype:
            return name
        if name in self._constants:
            return self.add_constant(value.to(dtype))
        return self.add_node("Cast", name, to=get_element_type(dtype))

    def _resolve_operand(self, operand: Operand) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        return self._read_tensor(operand) if isinstance(operand, Tensor) else self.add_constant(operand)

    def build_model(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> onnx.ModelProto:
        """Return the model from `inputs` to `outputs`, by name, without the nodes that no output depends on."""

        def describe_values(tensors: Mapping[str, Tensor]) -> list[onnx.ValueInfoProto]:
            return [
                onnx.helper.make_tensor_value_info(name, get_element_type(tensor.dtype), list(tensor.shape))
                for name, tensor in tensors.items()
            ]

        for name, tensor in outputs.items():
            self._nodes.append(onnx.helper.make_node("Identity", [self._read_tensor(tensor)], [name], name))
        used_names, nodes = set(outputs), []
        for node in reversed(self._nodes):
            if used_names.intersection(node.output):
                used_names.update(node.input)
                nodes.append(node)
        graph = onnx.helper.make_graph(nodes[::-1], "thirdeye", describe_values(inputs), describe_values(outputs))
        opset = onnx.helper.make_opsetid("", OPSET_VERSION)
        model = onnx.helper.make_model(graph, ir_version=IR_VERSION, opset_imports=[opset])
        for name, array in self._constants.items():
            if name in used_names:
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return inline_submodels(model, self._submodels) if self._submodels else model
