"""Host-to-device and device-to-host copies. On CUDA they overlap with computation."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor

type PendingDownload = Callable[[], list[Tensor]]  # blocks until the tensors are on the host; callable from any thread


class DeviceTransfer:
    """Synchronous copies, for a `device` that shares host memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def activate_device(self) -> AbstractContextManager[object]:
        """Return a context in which the device is the calling thread's current device."""
        return nullcontext()

    def allocate_staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return an uninitialized host tensor of `shape` and `dtype`, to fill and pass to `upload`."""
        return torch.empty(shape, dtype=dtype)

    def upload(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Copy `tensors` to the device. Work that is queued afterwards may read the copies."""
        return [tensor.to(self.device) for tensor in tensors]

    def download(self, tensors: Sequence[Tensor]) -> PendingDownload:
        """Start copying `tensors` to the host."""
        copies = [tensor.cpu() for tensor in tensors]
        return lambda: copies


class CudaTransfer(DeviceTransfer):
    """Asynchronous copies through pinned memory, with one stream for each direction."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.upload_stream = torch.cuda.Stream(device)
        self.download_stream = torch.cuda.Stream(device)

    def activate_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device)

    def allocate_staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with self.activate_device():  # otherwise pinning also creates a context on cuda:0
            return torch.empty(shape, dtype=dtype, pin_memory=True)

    def upload(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        compute_stream = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self.upload_stream):
            copies = [tensor.pin_memory().to(self.device, non_blocking=True) for tensor in tensors]
        compute_stream.wait_stream(self.upload_stream)
        for copy in copies:
            copy.record_stream(compute_stream)  # prevents reuse of its memory while `compute_stream` still reads it
        return copies

    def download(self, tensors: Sequence[Tensor]) -> PendingDownload:
        self.download_stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.download_stream):
            copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]  # PyTorch pins the destination
        for tensor in tensors:
            tensor.record_stream(self.download_stream)
        completion = torch.cuda.Event(blocking=True)  # the waiting thread sleeps, which frees its core for decoding
        completion.record(self.download_stream)

        def wait_for_copies() -> list[Tensor]:
            with self.activate_device():
                completion.synchronize()
            return copies

        return wait_for_copies


@cache
def get_device_transfer(device: torch.device) -> DeviceTransfer:
    """Return this process's DeviceTransfer for `device`."""
    return CudaTransfer(device) if device.type == "cuda" else DeviceTransfer(device)
