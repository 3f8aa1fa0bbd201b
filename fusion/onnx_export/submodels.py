"""Inlines whole ONNX models, such as a specialist's file, into an exported graph."""

from collections.abc import Sequence
from contextlib import suppress

import onnx
import onnx.inliner
from onnx.version_converter import ConvertError, convert_version

PLACEHOLDER_DOMAIN = "thirdeye"  # the domain of the nodes that call a submodel until it is inlined


def get_opset_version(model: onnx.ModelProto) -> int:
    """Return the version of the default operator set of `model`."""
    return max((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), default=1)


def _try_convert_version(model: onnx.ModelProto, opset_version: int) -> onnx.ModelProto:
    """Return `model` at `opset_version`, or unchanged if one of its operators has no valid conversion."""
    with suppress(ConvertError, RuntimeError):
        return convert_version(model, opset_version)
    return model


def _convert_to_function_call(node: onnx.NodeProto, submodel: onnx.ModelProto, prefix: str) -> onnx.FunctionProto:
    """Make the placeholder `node` call the graph of `submodel`, whose names have `prefix`, and return that function.

    The weights are arguments of the function, so that several calls of one file share them.
    """
    graph = submodel.graph
    output_names = [prefix + name.decode() for name in onnx.helper.get_node_attr_value(node, "names")]
    weight_names = [tensor.name for tensor in graph.initializer]
    input_names = [value.name for value in graph.input if value.name not in weight_names]
    node.op_type = node.name
    node.input.extend(weight_names)
    del node.attribute[:]
    return onnx.helper.make_function(
        PLACEHOLDER_DOMAIN, node.name, input_names + weight_names, output_names, graph.node, submodel.opset_import
    )


def inline_submodels(model: onnx.ModelProto, submodels: Sequence[onnx.ModelProto]) -> onnx.ModelProto:
    """Return `model` with each placeholder node replaced by the graph that it selects from `submodels`.

    A graph has one opset version. It stays that of `model` unless a submodel cannot be converted down to it.
    """
    model.opset_import.append(onnx.helper.make_opsetid(PLACEHOLDER_DOMAIN, 1))
    submodels = [
        _try_convert_version(onnx.inliner.inline_local_functions(submodel), get_opset_version(model))
        for submodel in submodels
    ]
    opset_version = max(map(get_opset_version, [model, *submodels]))
    model, *submodels = (
        proto if get_opset_version(proto) == opset_version else convert_version(proto, opset_version)
        for proto in (model, *submodels)
    )
    prefixes = [f"submodel{index}/" for index in range(len(submodels))]
    submodels = list(map(onnx.compose.add_prefix, submodels, prefixes, strict=True))
    for node in model.graph.node:
        if node.domain == PLACEHOLDER_DOMAIN:
            index = onnx.helper.get_node_attr_value(node, "index")
            model.functions.append(_convert_to_function_call(node, submodels[index], prefixes[index]))
    for submodel in submodels:
        model.graph.initializer.extend(submodel.graph.initializer)
    model = onnx.inliner.inline_local_functions(model)

    versions = {opset.domain: opset.version for proto in (*submodels, model) for opset in proto.opset_import}
    versions.pop(PLACEHOLDER_DOMAIN, None)
    del model.opset_import[:]
    model.opset_import.extend(onnx.helper.make_opsetid(domain, version) for domain, version in versions.items())
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for(model.opset_import, True))
    for message in *model.graph.node, *model.graph.value_info, *model.graph.initializer:
        del message.metadata_props[:]  # stack traces, which contain local paths
    return model
