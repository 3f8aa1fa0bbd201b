"""The inference cost of one frame: in total, and for the specialists, the fusion network and its memory bank."""

import statistics
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ...pipeline.cache import Batch
from ..model.memory import MemoryAccess
from ..runs.run import Run

TIMED_PASS_COUNT = 5


class Cost(NamedTuple):
    """The cost of one forward pass.

    Attributes:
        parameters: The number of parameters used.
        flops: The FLOPs of convolutions and matrix products. A multiply-add counts as two.
        peak_bytes: The size of the parameters plus the peak size of the live intermediate tensors.
        seconds: The median latency.
    """

    parameters: int
    flops: int
    peak_bytes: int
    seconds: float


def _iterate_tensors(value: object) -> Iterator[Tensor]:
    """Yield the tensors in `value`, which may be a nested list or tuple."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_tensors(item)


class _MemoryTracker:
    """Records the parameters that operators read and the storages that they allocate, on any device."""

    def __init__(self) -> None:
        self.parameters: dict[int, Tensor] = {}  # by object id
        self.live_bytes: dict[int, int] = {}  # by storage address
        self.peak_bytes = 0

    def record_operator(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self.parameters |= {id(tensor): tensor for tensor in inputs if isinstance(tensor, nn.Parameter)}
        input_addresses = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if (address := storage.data_ptr()) not in input_addresses:  # a view allocates nothing
                self.live_bytes[address] = storage.nbytes()
                weakref.finalize(storage, self.live_bytes.pop, address, None)
        self.peak_bytes = max(self.peak_bytes, sum(self.live_bytes.values()))


def _measure_memory(forward: Callable[[], object]) -> tuple[int, int]:
    """Return the parameter count of `forward`, and its peak memory in bytes including the parameters."""
    # Imported lazily because its module is private. The public TorchFunctionMode does not intercept the operators
    # inside composite functions such as multi_head_attention_forward, so it would miss their intermediate tensors.
    from torch.utils._python_dispatch import TorchDispatchMode

    tracker = _MemoryTracker()

    class TrackingMode(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            result = operator(*args, **kwargs)
            tracker.record_operator(list(_iterate_tensors([*args, *kwargs.values()])), list(_iterate_tensors(result)))
            return result

    with TrackingMode():
        forward()
    parameters = tracker.parameters.values()
    parameter_bytes = sum(parameter.nbytes for parameter in parameters)
    return sum(parameter.numel() for parameter in parameters), tracker.peak_bytes + parameter_bytes


def _count_flops(forward: Callable[[], object]) -> int:
    """Return the FLOPs of `forward`. Fused attention kernels are disabled, since FlopCounterMode ignores them."""
    was_fastpath_enabled = torch.backends.mha.get_fastpath_enabled()
    try:
        torch.backends.mha.set_fastpath_enabled(False)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            forward()
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fastpath_enabled)
    return counter.get_total_flops()


def _measure_latency(forward: Callable[[], object], device: torch.device) -> float:
    """Return the median duration of `forward` on `device`, in seconds."""
    durations = []
    for _ in range(TIMED_PASS_COUNT):
        start_time = time.perf_counter()
        forward()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


@torch.no_grad()
def measure_cost(forward: Callable[[], object], device: torch.device) -> Cost:
    """Return the cost of calling `forward`, which runs on `device`."""
    parameter_count, peak_bytes = _measure_memory(forward)
    return Cost(parameter_count, _count_flops(forward), peak_bytes, _measure_latency(forward, device))


@torch.no_grad()
def measure_frame_cost(run: Run, batch: Batch) -> dict[str, Cost]:
    """Return the cost of each component of `run` on `batch`, which holds one frame.

    The memory bank is measured in isolation by recording its calls in one forward pass and replaying them.
    """
    from ..prediction.end_to_end import EndToEndNetwork  # imported lazily: scoring alone loads no specialist

    rgb, intrinsics = batch["image"], batch["intrinsics"]
    end_to_end = EndToEndNetwork(run, rgb.device)
    network = end_to_end.network.requires_grad_(False)
    memory_calls: list[tuple[nn.Module, tuple[Tensor, ...]]] = []
    hook_handles = [
        module.register_forward_pre_hook(lambda module, inputs: memory_calls.append((module, inputs)))
        for module in network.modules()
        if isinstance(module, MemoryAccess)
    ]
    network(batch)
    for handle in hook_handles:
        handle.remove()
    components: dict[str, Callable[[], object]] = {  # the names are --json keys
        "whole": lambda: end_to_end(rgb, intrinsics),
        "specialists": lambda: end_to_end.compute_inputs(rgb, intrinsics),
        "fusion network": lambda: network(batch),
        "its memory bank": lambda: [module(*inputs)[1] for module, inputs in memory_calls],
    }
    return {name: measure_cost(forward, rgb.device) for name, forward in components.items()}
