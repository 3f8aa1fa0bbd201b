"""Timers and output formatting for the benchmarks."""

import time
from collections.abc import Callable

import torch

from thirdeye.common.device import select_device

DEVICE = select_device()
IS_CUDA = DEVICE.type == "cuda"


def read_clock() -> float:
    """Return a monotonic time in seconds, after all queued CUDA work has finished."""
    if IS_CUDA:
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(function: Callable[[], object]) -> float:
    """Return the wall time of one call of `function`."""
    start_time = read_clock()
    function()
    return read_clock() - start_time


def print_heading(text: str) -> None:
    """Print `text` as the heading of a group of rows."""
    print(f"\n{text}", flush=True)


def print_row(label: str, value: float, unit: str, baseline: float | None = None) -> None:
    """Print `label`, `value` and `unit`, followed by the ratio of `value` to `baseline` if there is one."""
    ratio = f"{value / baseline:6.2f}x" if baseline else ""
    print(f"  {label:<50}{value:10.4g} {unit:<16}{ratio}".rstrip(), flush=True)
