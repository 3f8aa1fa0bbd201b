"""Running an ONNX file on tensors."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from ...common.errors import PluginError, translate_errors
from ...common.onnx_runtime import import_onnxruntime


class OnnxSession:
    """An onnxruntime session that takes and returns tensors, and that `export` embeds in its file.

    Args:
        model_path: The ONNX file.
        device: The preferred device. The CPU is used if onnxruntime has no provider for it.

    Attributes:
        input_shapes: The declared shape of each input, by name, in the model's order.
        output_names: The names of the model's outputs.

    Raises:
        PluginError: `model_path` is not a valid model.
        ResourceError: onnxruntime is not installed.
    """

    def __init__(self, model_path: Path, device: torch.device) -> None:
        onnxruntime, self.model_path = import_onnxruntime(model_path), model_path
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()  # the cores that are assigned to this worker
        options.log_severity_level = 4  # errors are raised, and would otherwise be printed as well
        providers: list[object] = ["CPUExecutionProvider"]
        if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
            providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index or 0}))
        # onnxruntime's errors have no common base class.
        failure = f"Cannot load {model_path} as ONNX"
        with translate_errors(failure, "Export it again.", Exception, error_type=PluginError):
            self.session = onnxruntime.InferenceSession(model_path, options, providers=providers)
        self.input_shapes = {node.name: node.shape for node in self.session.get_inputs()}
        self.output_names = [node.name for node in self.session.get_outputs()]

    @wrap_torch_function(lambda self, inputs, output_names, /: inputs)  # an export intercepts the call
    def __call__(self, inputs: Sequence[Tensor], output_names: Sequence[str], /) -> list[Tensor]:
        """Run the model on `inputs`, in the model's order, and return the outputs `output_names` on the CPU."""
        arrays = {
            name: tensor.cpu().contiguous().numpy() for name, tensor in zip(self.input_shapes, inputs, strict=True)
        }
        return list(map(torch.as_tensor, self.session.run(list(output_names), arrays)))
