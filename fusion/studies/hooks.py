"""Forward hooks that observe or perturb a network's memory bank, so that the model needs no probe code."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch import Tensor, nn

from ..model.memory import MemoryAccess


@contextmanager
def attach_memory_hook(
    network: nn.Module, submodule_name: str, hook: Callable[[Tensor], Tensor | None]
) -> Iterator[None]:
    """Register a forward hook on one submodule of every `MemoryAccess`, for the duration of the context.

    Args:
        network: The network to hook.
        submodule_name: The submodule's name within `MemoryAccess`.
        hook: A function that receives the submodule's output, and may return a replacement.
    """
    with ExitStack() as stack:
        for module in network.modules():
            if isinstance(module, MemoryAccess):
                submodule = module.get_submodule(submodule_name)
                stack.enter_context(submodule.register_forward_hook(lambda _module, _inputs, output: hook(output)))
        yield


def permute_slot_values(network: nn.Module, slot_count: int) -> AbstractContextManager[None]:
    """Return a context in which the value vectors of half of the `slot_count` slots of `network` are permuted.

    The keys are unchanged, since attention is invariant to a permutation of whole slots.
    """
    permuted_slots = torch.randperm(slot_count, generator=torch.Generator().manual_seed(0))[: slot_count // 2]
    order = torch.arange(slot_count)
    order[permuted_slots] = permuted_slots.roll(1)
    return attach_memory_hook(network, "values", lambda values: values[:, order])


def scale_write_gates(network: nn.Module, factor: float) -> AbstractContextManager[None]:
    """Return a context in which each write gate η of `network` is multiplied by `factor` and clamped to 1."""
    return attach_memory_hook(network, "write_gate", lambda eta: (factor * eta).clamp(max=1))


def compute_mean_entropy(probabilities: Tensor) -> float:
    """Return the mean entropy, in bits, of the distributions along the last axis of `probabilities`."""
    return float(torch.special.entr(probabilities).sum(-1).mean() / torch.tensor(2.0).log())
