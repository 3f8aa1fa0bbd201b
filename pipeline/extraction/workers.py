"""The devices and processes that an extraction runs on."""

import os
import platform
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ...common.device import select_device
from ...common.errors import ConfigurationError, format_count


@dataclass(frozen=True)
class WorkerConfig:
    """The Dask workers of one extraction.

    Attributes:
        count: The number of local workers.
        device: The device name on each worker. None lets each worker of an external cluster select its own.
        gpus: With several local GPU workers, each one's CUDA_VISIBLE_DEVICES.
        scheduler: The address of an external cluster.
    """

    count: int = 1
    device: str | None = None
    gpus: tuple[str, ...] = ()
    scheduler: str | None = None

    @classmethod
    def resolve(
        cls, device: str | torch.device | None = None, count: int | None = None, scheduler: str | None = None
    ) -> WorkerConfig:
        """Apply the defaults: one worker per GPU, or one worker for all CPU cores.

        Args:
            device: A device name. `cuda` means every GPU, and `cuda:N` only that one.
            count: The number of local workers.
            scheduler: The address of an external cluster, which replaces local workers.

        Raises:
            ConfigurationError: `count` exceeds the number of GPUs.
        """
        if scheduler:
            return cls(device=str(device) if device else None, scheduler=scheduler)
        selected_device = select_device(device)
        if selected_device.type == "cpu":
            return cls(count or 1, "cpu")
        gpu_count = torch.cuda.device_count() if selected_device.type == "cuda" and ":" not in str(device) else 1
        count = count or gpu_count
        if count > gpu_count:
            raise ConfigurationError(
                f"`workers={count}` exceeds the {format_count(gpu_count, 'GPU')} available. Use one worker per GPU."
            )
        if count == 1:
            return cls(1, str(selected_device))
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible_devices.split(",")[:count] if visible_devices else map(str, range(count))
        return cls(count, "cuda:0", tuple(gpus))

    @property
    def local_device(self) -> torch.device:
        """The device for work in the client process, which needs no GPU when the cluster is external."""
        if self.scheduler:
            return torch.device("cuda" if self.device != "cpu" and torch.cuda.is_available() else "cpu")
        return select_device(self.device)

    def describe(self) -> str:
        """Return a phrase such as "2 GPUs (NVIDIA H100)"."""
        if self.scheduler:
            return f"the workers of {self.scheduler}"
        if self.gpus:
            return summarize_devices(describe_device(torch.device("cuda", index)) for index in range(self.count))
        suffix = f", in {self.count} processes" if self.count > 1 else ""
        return describe_device(self.local_device) + suffix


def describe_device(device: torch.device) -> str:
    """Return a phrase such as "the GPU (NVIDIA H100)" for `device`."""
    if device.type == "cuda":
        return f"the GPU ({torch.cuda.get_device_name(device)})"
    return "the GPU (Apple)" if device.type == "mps" else f"the CPU ({platform.machine()})"


def summarize_devices(descriptions: Iterable[str]) -> str:
    """Merge `descriptions` from `describe_device` into a phrase such as "4 GPUs (NVIDIA H100)"."""
    return " and ".join(
        description if count == 1 else f"{count} {description.removeprefix('the ').replace(' (', 's (', 1)}"
        for description, count in Counter(descriptions).items()
    )
