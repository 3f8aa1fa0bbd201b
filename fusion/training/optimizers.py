"""Muon for the weight matrices, and AdamW for all other parameters."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..runs.recipe import Recipe

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 5
MIN_MUON_WIDTH = 16  # narrower matrices do not benefit from orthogonalization
# The overhead of launching one matrix product, in multiplications, by device type.
LAUNCH_COST = {"cpu": 3e5, "mps": 1e8, "cuda": 1e9}


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Move all singular values of `matrices`, (B, m, n) with m <= n, close to 1.

    Uses the Newton-Schulz iteration of Jordan et al. (2024), computed in `dtype`.
    """
    x = (matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = torch.bmm(x, x.mT)
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


def _get_padded_shape(matrices: Sequence[Tensor]) -> tuple[int, int]:
    return max(matrix.shape[0] for matrix in matrices), max(matrix.shape[1] for matrix in matrices)


def _stack_padded(matrices: Sequence[Tensor]) -> Tensor:
    rows, columns = _get_padded_shape(matrices)
    return torch.stack(
        [F.pad(matrix, (0, columns - matrix.shape[1], 0, rows - matrix.shape[0])) for matrix in matrices]
    )


def _group_by_shape(matrices: Sequence[Tensor], launch_cost: float) -> list[list[Tensor]]:
    """Group `matrices` by shape, merging neighbouring shapes where padding costs less than `launch_cost`."""

    def estimate_cost(group: list[Tensor]) -> float:
        rows, columns = _get_padded_shape(group)
        return launch_cost + len(group) * rows * rows * columns

    groups: list[list[Tensor]] = []
    for shape in sorted({matrix.shape for matrix in matrices}):
        group = [matrix for matrix in matrices if matrix.shape == shape]
        if groups and estimate_cost(groups[-1] + group) <= estimate_cost(groups[-1]) + estimate_cost(group):
            groups[-1] += group
        else:
            groups.append(group)
    return groups


class Muon(torch.optim.Optimizer):
    """Orthogonalized momentum updates, which train a cue's low-variance channels as fast as the others.

    torch.optim.Muon rejects convolutions, dispatches twenty operators per matrix, and requires bfloat16, which most
    CPUs emulate twenty times slower. Here all updates share one flat buffer, from which index tensors gather batches of
    matrices. Zero padding changes no singular vector, so matrices of different shapes can share a batch.

    Args:
        weights: Parameters with at least two dimensions.
        weight_decay: Decoupled weight decay.
        dtype: The dtype of the Newton-Schulz iteration.
    """

    def __init__(self, weights: Sequence[Tensor], weight_decay: float, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(weights, {"lr": 0, "weight_decay": weight_decay})
        self.dtype = dtype
        device = weights[0].device

        def split_like_weights(buffer: Tensor) -> list[Tensor]:
            chunks = buffer[1:].split([weight.numel() for weight in weights])  # element 0 is the padding value
            return [chunk.view(weight.shape) for chunk, weight in zip(chunks, weights, strict=True)]

        buffer_length = 1 + sum(weight.numel() for weight in weights)
        self.buffer = torch.zeros(buffer_length, device=device)
        self.updates = split_like_weights(self.buffer)
        index_matrices = [indices.flatten(1) for indices in split_like_weights(torch.arange(buffer_length))]
        wide_matrices = [matrix.T if len(matrix) > matrix.shape[1] else matrix for matrix in index_matrices]
        groups = _group_by_shape(wide_matrices, LAUNCH_COST[device.type])
        self.gather_indices = [_stack_padded(group).to(device) for group in groups]
        all_indices = torch.cat([indices.flatten() for indices in self.gather_indices])
        positions = torch.arange(len(all_indices), device=device)
        self.inverse_indices = all_indices.new_zeros(buffer_length).scatter_(0, all_indices, positions)
        # Matches the RMS of AdamW's updates, so that both share a learning rate. Padding has index 0.
        self.scales = [0.2 * indices[:, :1].count_nonzero(2)[..., None].sqrt() for indices in self.gather_indices]
        for weight in weights:
            self.state[weight]["momentum"] = torch.zeros_like(weight)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        weights, learning_rate = group["params"], group["lr"]
        momenta = [self.state[weight]["momentum"] for weight in weights]
        gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        torch.foreach.lerp_(momenta, gradients, 1 - MOMENTUM)
        torch.foreach.copy_(self.updates, gradients)
        torch.foreach.lerp_(self.updates, momenta, MOMENTUM)
        flat_updates = []
        for indices, scale in zip(self.gather_indices, self.scales, strict=True):
            matrices = self.buffer.index_select(0, indices.view(-1)).view(indices.shape)
            flat_updates.append((orthogonalize(matrices, self.dtype) * scale).view(-1))
        torch.index_select(torch.cat(flat_updates), 0, self.inverse_indices, out=self.buffer)
        torch.foreach.mul_(weights, 1 - learning_rate * group["weight_decay"])
        torch.foreach.add_(weights, self.updates, alpha=-learning_rate)


def create_optimizers(
    network: nn.Module, recipe: Recipe, half_dtype: torch.dtype | None
) -> list[torch.optim.Optimizer]:
    """Return the optimizers that `recipe` specifies for `network`, which is autocast to `half_dtype`."""
    muon_weights: list[Tensor] = []
    decayed_weights: list[Tensor] = []
    undecayed_weights: list[Tensor] = []
    for name, weight in network.named_parameters():
        if not weight.requires_grad:
            continue
        is_wide_matrix = name.endswith("weight") and weight.dim() > 1 and min(weight.shape[:2]) >= MIN_MUON_WIDTH
        if is_wide_matrix and recipe.optimiser == "muon":
            muon_weights.append(weight)
        elif weight.dim() > 1:
            decayed_weights.append(weight)
        else:
            undecayed_weights.append(weight)
    groups: list[dict[str, object]] = [{"params": decayed_weights}, {"params": undecayed_weights, "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, weight_decay=recipe.weight_decay, fused=True)
    muon_dtype = torch.bfloat16 if half_dtype == torch.bfloat16 else torch.float32
    return [adamw, Muon(muon_weights, recipe.weight_decay, muon_dtype)] if muon_weights else [adamw]
