"""Records one forward pass on real tensors as an ONNX graph with static shapes.

`torch.onnx.export` starts at opset 18, which TensorRT 8.6 rejects, and takes over a minute for a pretrained model. It
converts only the operators that have neither a translation nor a decomposition.

A tensor is traced if it depends on an input. All other tensors, such as resized position embeddings, are computed
once and stored as constants.
"""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import onnx
import torch
from torch import Tensor, nn
from torch._decomp import _core_aten_decompositions_post_autograd
from torch._export.utils import _compiling_state_context
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from ...specialists.wrappers.onnx_session import OnnxSession
from .builder import GraphBuilder
from .decompositions import DECOMPOSITIONS
from .translations import TRANSLATIONS

aten = torch.ops.aten
_COMPOSITE_KEY = torch.DispatchKey.CompositeImplicitAutograd

# These read only the shape and dtype of their tensor argument.
_FACTORY_OPERATORS = {
    *("new_empty", "new_full", "new_ones", "new_zeros"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
}
_RECURRENT_OPERATORS = {"gru", "lstm"}  # ONNX has these as single nodes, and a decomposition would unroll them
_LOOKUP_OPERATORS = {"embedding", "index", "index_select"}
# A larger lookup in a constant table stays a node. Folded, BEiT's position biases would take a gigabyte.
MAX_FOLDED_LOOKUP_SIZE = 10**6


class UntraceableError(Exception):
    """The module does something with a traced tensor that a static graph cannot represent."""


class _Layout(NamedTuple):
    """The position of a tensor in its storage, as the arguments of `as_strided`."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


def _get_layout(tensor: Tensor) -> _Layout:
    return _Layout(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


@dataclass
class _TracedStorage:
    """The values in one storage. Tracking storages makes an in-place write visible through every view.

    Attributes:
        writes: The layout and value name of each write, in order.
        views: The names of the current values, by layout.
    """

    writes: list[tuple[_Layout, str]] = field(default_factory=list)
    views: dict[_Layout, str] = field(default_factory=dict)


def _list_tensors(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class _Tracer(TorchDispatchMode):
    """Executes each ATen operator, and adds it to `builder` if one of its arguments is traced."""

    def __init__(self) -> None:
        super().__init__()
        self.builder = GraphBuilder(self._read_tensor)
        self._storages: WeakKeyDictionary[torch.UntypedStorage, _TracedStorage] = WeakKeyDictionary()
        self._core_decompositions = _core_aten_decompositions_post_autograd()

    def is_traced(self, tensor: Tensor) -> bool:
        """Return whether `tensor` depends on an input of the graph."""
        return tensor.untyped_storage() in self._storages

    def record_outputs(self, tensors: object, names: str | Sequence[str]) -> None:
        """Record that each of the nested `tensors`, a new tensor or a view, holds the value of that name in `names`."""
        for tensor, name in zip(_list_tensors(tensors), [names] if isinstance(names, str) else names, strict=True):
            if self.is_traced(tensor):
                self._storages[tensor.untyped_storage()].views.setdefault(_get_layout(tensor), name)
            else:
                self._record_write(tensor, name)

    def _record_write(self, tensor: Tensor, name: str) -> None:
        storage = self._storages.setdefault(tensor.untyped_storage(), _TracedStorage())
        storage.writes.append((_get_layout(tensor), name))
        storage.views = {_get_layout(tensor): name}

    def _read_tensor(self, tensor: Tensor) -> str:
        if not self.is_traced(tensor):
            return self.builder.add_constant(tensor)
        storage, layout = self._storages[tensor.untyped_storage()], _get_layout(tensor)
        if layout not in storage.views:
            storage.views[layout] = self._assemble_view(tensor, storage)
        return storage.views[layout]

    def _assemble_view(self, tensor: Tensor, storage: _TracedStorage) -> str:
        """Return the name of `tensor`, assembled from the elements of the writes to its `storage`."""
        builder, name = self.builder, None
        for write_layout, write_name in storage.writes:
            storage_indices = torch.full([tensor.untyped_storage().nbytes() // tensor.itemsize], -1, dtype=torch.int32)
            written = storage_indices.as_strided(*write_layout)
            written.copy_(torch.arange(written.numel()).view(written.shape))
            indices = storage_indices.as_strided(*_get_layout(tensor))
            if not (written_mask := indices >= 0).any():
                continue
            if torch.equal(indices.flatten(), torch.arange(written.numel(), dtype=torch.int32)):
                name = builder.add_node("Reshape", write_name, tensor.shape)
                continue
            elements = builder.add_node("Gather", builder.add_node("Reshape", write_name, [-1]), indices.clamp(min=0))
            if not written_mask.all():  # the elements that no write covers are constant
                elements = builder.add_node("Where", written_mask, elements, name or builder.add_constant(tensor))
            name = elements
        return name or builder.add_constant(tensor)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if name in _FACTORY_OPERATORS or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if not any(map(self.is_traced, _list_tensors((args, kwargs)))):
            result = operator(*args, **kwargs)
            if name not in _LOOKUP_OPERATORS or result.numel() <= MAX_FOLDED_LOOKUP_SIZE:
                return result
        if operator._schema.is_mutable:
            return self._trace_mutation(operator, args, kwargs)
        if decomposition := DECOMPOSITIONS.get(operator.__name__) or DECOMPOSITIONS.get(name):
            with self:
                if (result := decomposition(*args, **kwargs)) is not NotImplemented:
                    return result
        if translation := TRANSLATIONS.get(operator.__name__) or TRANSLATIONS.get(name):
            result = operator(*args, **kwargs)
            if (names := translation(self.builder, result, *args, **kwargs)) is not NotImplemented:
                self.record_outputs(result, names)
                return result
        return self._trace_other_operator(operator, args, kwargs)

    def _trace_mutation(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        """Trace an in-place or `out=` operator as its functional variant and a copy."""
        target = kwargs.pop("out", args[0])
        with self:
            if operator is aten.copy_.default:
                source = args[1]
            else:
                source = getattr(aten, operator.overloadpacket.__name__.removesuffix("_"))(*args, **kwargs)
            source = source.to(target.dtype).expand_as(target)
        self._record_write(target, self._read_tensor(source))
        return target.copy_(source.clone())

    def _trace_other_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Trace `operator` through PyTorch's decompositions, or else convert it with `torch.onnx.export`."""
        if operator.overloadpacket.__name__ not in _RECURRENT_OPERATORS:
            # `operator.decompose` would prefer Python kernels, which turn an interpolation into indexing.
            if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE_KEY):
                with self:
                    return operator._op_dk(_COMPOSITE_KEY, *args, **kwargs)
            if operator.is_view:
                return operator(*args, **kwargs)  # `_assemble_view` derives it from its layout
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
                raise UntraceableError(f"{operator} makes a shape or a Python value depend on the image")
            if decomposition := self._core_decompositions.get(operator):
                with self:
                    if (result := decomposition(*args, **kwargs)) is not NotImplemented:
                        return result
        if _list_tensors(result := operator(*args, **kwargs)):  # an assertion has no output
            leaves, structure = tree_flatten((args, kwargs))
            inputs = {
                index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and self.is_traced(leaf)
            }
            with ThreadPoolExecutor(1) as executor:  # a new thread has neither this mode nor inference mode
                model = executor.submit(_export_operator, operator, leaves, structure, list(inputs)).result()
            output_names = [value.name for value in model.graph.output]
            self.record_outputs(result, self.builder.add_submodel(model, list(inputs.values()), output_names))
        return result


def _export_operator(operator: Any, leaves: list[Any], structure: Any, input_indices: list[int]) -> onnx.ModelProto:
    """Convert one call of `operator`, whose flattened arguments `leaves` are constant except at `input_indices`."""
    leaves = [leaf.detach().clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    class OperatorCall(nn.Module):
        def forward(self, *inputs: Tensor) -> Any:
            inputs_by_index = dict(zip(input_indices, inputs, strict=True))
            args, kwargs = tree_unflatten([inputs_by_index.get(*item) for item in enumerate(leaves)], structure)
            return operator(*args, **kwargs)

    logging.disable(logging.ERROR)  # the exporter logs hundreds of irrelevant lines
    try:
        with warnings.catch_warnings(action="ignore"):
            inputs = tuple(leaves[index] for index in input_indices)
            program = torch.onnx.export(OperatorCall().eval(), inputs, opset_version=18, verbose=False)
    except torch.onnx.OnnxExporterError as error:  # its message only asks for a bug report
        raise UntraceableError(f"{operator} has no ONNX equivalent") from error
    finally:
        logging.disable(logging.NOTSET)
    assert program is not None
    return program.model_proto


class _ExternalCallTracer(TorchFunctionMode):
    """Handles the calls that take values out of PyTorch, which `tracer` does not see."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._load_model: Callable[[Path], onnx.ModelProto] = cache(onnx.load)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        conversions = Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__
        if function in conversions and self._tracer.is_traced(args[0]):
            raise UntraceableError(f"Tensor.{function.__name__} takes the image out of PyTorch")
        if function is not OnnxSession.__call__:
            return function(*args, **(kwargs or {}))
        session, inputs, output_names = args
        with _disable_current_modes():
            outputs = session(inputs, output_names)
            model = self._load_model(session.model_path)
            self._tracer.record_outputs(outputs, self._tracer.builder.add_submodel(model, inputs, output_names))
        return outputs


def trace_module(module: Callable[..., Mapping[str, Tensor]], inputs: Mapping[str, Tensor]) -> onnx.ModelProto:
    """Run `module` once on the CPU, and return it as an ONNX model.

    `torch.compiler.is_exporting` is True during the call.

    Args:
        module: Takes `inputs` as keyword arguments, and returns the outputs by name.
        inputs: Example inputs by name. They fix all shapes.

    Raises:
        UntraceableError: A shape or a branch depends on the inputs' values, or an operator cannot be converted.
    """
    tracer = _Tracer()
    with torch.inference_mode():  # composite operators, such as `linear`, then reach the tracer undecomposed
        inputs = {name: tensor.clone() for name, tensor in inputs.items()}
        tracer.record_outputs(list(inputs.values()), list(inputs))
        with _compiling_state_context(), _ExternalCallTracer(tracer), tracer:
            outputs = module(**inputs)
        return tracer.builder.build_model(inputs, outputs)
