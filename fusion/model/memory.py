"""The working memory (Eq. 8 to 10): (B, S, D) slots that tokens attend to, updated from their top-k tokens."""

import math

import torch
from torch import Tensor, nn

from .settings import ModelSettings

INITIAL_ETA = 0.1


class MemoryAccess(nn.Module):
    """One read and one write of the memory that `settings` describes, by tokens of `width` channels."""

    def __init__(self, width: int, settings: ModelSettings) -> None:
        super().__init__()
        slot_width, self.top_k = settings.memory_width, settings.memory_top_k
        self.score_divisor = math.sqrt(width) * settings.memory_temperature
        self.token_norm, self.slot_norm = nn.LayerNorm(width), nn.LayerNorm(slot_width)
        # Q K^T = X (W_Q K^T): projecting the few slots replaces a query projection of every token.
        self.keys = nn.Linear(slot_width, width, bias=False)
        # Likewise, projecting the concatenation of X and R equals adding attention over projected values to X.
        self.values = nn.Linear(slot_width, width)
        self.written = nn.Linear(width, slot_width)
        self.eta = nn.Linear(width + 1, 1).requires_grad_(settings.learn_eta)
        self.read, self.write_gate = nn.Softmax(2), nn.Sigmoid()  # modules, so that a probe can hook them
        nn.init.zeros_(self.eta.weight)
        nn.init.constant_(self.eta.bias, math.log(INITIAL_ETA / (1 - INITIAL_ETA)))

    def forward(self, tokens: Tensor, memory: Tensor, consistency: Tensor) -> tuple[Tensor, Tensor]:
        """Read the memory, then update it.

        Args:
            tokens: (B, N, C).
            memory: (B, S, D).
            consistency: (B, 1): the mean gate value of the cues.

        Returns:
            The updated tokens and memory.
        """
        queries, slots = self.token_norm(tokens), self.slot_norm(memory)
        scores = self.keys(slots) @ queries.mT / self.score_divisor  # (B, S, N)
        tokens = tokens + self.read(scores.mT) @ self.values(slots)

        top_scores, top_indices = scores.topk(min(self.top_k, scores.shape[2]))
        gather_indices = top_indices.flatten(1)[..., None].expand(-1, -1, queries.shape[2])
        top_tokens = queries.gather(1, gather_indices)
        gathered = (top_scores.softmax(2)[..., None] * top_tokens.unflatten(1, top_indices.shape[1:])).sum(2)
        eta = self.write_gate(self.eta(torch.cat([tokens.mean(1), consistency], 1)))[..., None]
        return tokens, (1 - eta) * memory + eta * self.written(gathered)
