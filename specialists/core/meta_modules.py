"""Constructs modules whose weights are assigned afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _InitializationSkipper(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__module__", None) == torch.nn.init.__name__:
            return kwargs["tensor"]
        return function(*args, **(kwargs or {}))


@contextmanager
def build_without_weights() -> Iterator[None]:
    """Create modules on the meta device, and skip `nn.init`, which would take half a second to import SymPy there."""
    with torch.device("meta"), _InitializationSkipper():
        yield
