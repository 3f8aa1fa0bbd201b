"""Builds and runs a TensorRT engine for `gpu_check`, with the API that TensorRT 8.6 and later releases share."""

from pathlib import Path

import numpy as np
import tensorrt
import torch


class TensorRtEngine:
    """A float32 engine that is built from the ONNX file `path` on the CUDA `device`.

    Raises:
        RuntimeError: TensorRT cannot parse the file or build it.
    """

    def __init__(self, path: Path, device: torch.device) -> None:
        self.device, self.logger = device, tensorrt.Logger(tensorrt.Logger.WARNING)
        with torch.cuda.device(device):
            builder = tensorrt.Builder(self.logger)
            # TensorRT 8 needs this flag, and 11 no longer has it.
            batch_flag = getattr(tensorrt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH", None)
            network = builder.create_network(0 if batch_flag is None else 1 << int(batch_flag))
            parser = tensorrt.OnnxParser(network, self.logger)
            if not parser.parse(path.read_bytes()):
                errors = [str(parser.get_error(index)) for index in range(parser.num_errors)]
                raise RuntimeError(f"TensorRT cannot parse {path}: {'; '.join(errors)}")
            config = builder.create_builder_config()
            config.clear_flag(tensorrt.BuilderFlag.TF32)
            if (plan := builder.build_serialized_network(network, config)) is None:
                raise RuntimeError(f"TensorRT cannot build an engine from {path}. Its log is above.")
            self.runtime = tensorrt.Runtime(self.logger)
            self.engine = self.runtime.deserialize_cuda_engine(plan)
            self.context = self.engine.create_execution_context()
        self.buffers: dict[str, torch.Tensor] = {}
        for name in map(self.engine.get_tensor_name, range(self.engine.num_io_tensors)):
            array = np.empty(
                tuple(self.engine.get_tensor_shape(name)), tensorrt.nptype(self.engine.get_tensor_dtype(name))
            )
            self.buffers[name] = torch.from_numpy(array).to(device)
            self.context.set_tensor_address(name, self.buffers[name].data_ptr())

    def run(self, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the outputs for `inputs`, both by name."""
        with torch.cuda.device(self.device):
            for name, values in inputs.items():
                self.buffers[name].copy_(torch.from_numpy(values))
            if not self.context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
                raise RuntimeError("TensorRT cannot run the engine. Its log is above.")
            return {name: buffer.cpu().numpy() for name, buffer in self.buffers.items() if name not in inputs}
