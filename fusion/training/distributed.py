"""The process group for distributed training under torchrun."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...common.errors import ConfigurationError, ThirdEyeError


class ProcessGroup:
    """Collective operations for process `rank` of `size`. With `size` 1 they need no initialized backend."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def shard[T](self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's shard of `items`. Shards are not padded, so no frame is counted twice."""
        return items[self.rank :: self.size]

    def gather[T](self, item: T) -> list[T]:
        """Return the picklable `item` of every rank, in rank order."""
        if self.size == 1:
            return [item]
        items: list[Any] = [None] * self.size
        dist.all_gather_object(items, item)
        return items

    def run_on_rank_0[T](self, action: Callable[[], T]) -> T:
        """Call `action` on rank 0 only. Every rank returns its result or raises its ThirdEyeError."""
        try:
            outcome: Any = action() if self.rank == 0 else None
        except ThirdEyeError as error:
            outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, ThirdEyeError):
            raise outcome
        return outcome

    def reduce_max(self, local_value: int) -> int:
        """Return the maximum of `local_value` over all ranks. It is reduced on the host, to avoid a GPU sync."""
        value = torch.tensor(local_value)
        if self.size > 1:
            dist.all_reduce(value, dist.ReduceOp.MAX)
        return int(value)

    def wrap_module(self, module: nn.Module, find_unused_parameters: bool) -> nn.Module:
        """Wrap `module` in DistributedDataParallel with `find_unused_parameters`, unless there is one process."""
        if self.size == 1:
            return module
        return DistributedDataParallel(
            module, forward_sync_buffers=False, find_unused_parameters=find_unused_parameters
        )


SINGLE_PROCESS = ProcessGroup()


@contextmanager
def open_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    """Initialize torch.distributed for `device` if torchrun started several processes, and yield the group.

    Raises:
        ConfigurationError: Several processes would share one GPU although others are available.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield SINGLE_PROCESS
        return
    is_shared = int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1 and device.index != int(os.environ["LOCAL_RANK"])
    if device.type == "mps" or (device.type == "cuda" and is_shared and torch.cuda.device_count() > 1):
        raise ConfigurationError(
            f"The processes of torchrun cannot share {device}. Set `device` to cuda or cpu, and select GPUs with "
            "CUDA_VISIBLE_DEVICES."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield ProcessGroup(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
