"""Adaptive bins: a per-image partition of the log-depth range, and each cell's expectation over it."""

import torch
from torch import Tensor, nn

from .settings import ModelSettings

EMBEDDING_WIDTH = 128


class AdaptiveBins(nn.Module):
    """The depth head, in which one transformer query per bin predicts that bin's width and embedding.

    Args:
        token_width: The channel count of the encoder tokens.
        cell_width: The channel count of the decoder's feature map.
        settings: The number of bins and layers, and the size of the memory.
    """

    prior: Tensor

    def __init__(self, token_width: int, cell_width: int, settings: ModelSettings) -> None:
        super().__init__()
        # K + 1 quantiles of the training depths, in log metres. The first and last are the model's range.
        self.register_buffer("prior", torch.linspace(-1, 3, settings.bins + 1))
        self.starts_at_prior = settings.initial_bins == "prior"
        self.queries = nn.Parameter(torch.randn(settings.bins, EMBEDDING_WIDTH))
        self.tokens = nn.Sequential(nn.LayerNorm(token_width), nn.Linear(token_width, EMBEDDING_WIDTH))
        self.slots = nn.Linear(settings.memory_width, EMBEDDING_WIDTH) if settings.memory_slots else None
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(
                EMBEDDING_WIDTH, 4, 4 * EMBEDDING_WIDTH, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(settings.bins_layers)
        )
        self.norm = nn.LayerNorm(EMBEDDING_WIDTH)
        self.width = nn.Linear(EMBEDDING_WIDTH, 1, bias=False)
        self.embedding = nn.Linear(EMBEDDING_WIDTH, cell_width, bias=False)
        # The logits are initially linear in the bin index, so that training begins as a regression.
        self.ordered = nn.Parameter(
            torch.linspace(-1, 1, settings.bins)[:, None] * torch.randn(cell_width) / cell_width**0.5
        )
        nn.init.zeros_(self.width.weight)
        nn.init.normal_(self.embedding.weight, std=0.002)

    def forward(self, tokens: Tensor, memory: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Predict log depth for each cell.

        Args:
            tokens: (B, N, C) encoder tokens.
            memory: (B, S, D) memory slots.
            cells: (B, C', h, w) decoder features.

        Returns:
            Depth, (B, 1, h, w), and bin edges, (B, K + 1), both in log metres.
        """
        source = self.tokens(tokens)
        if self.slots is not None:  # attending to the memory gives its last write a gradient
            source = torch.cat([source, self.slots(memory).to(source.dtype)], 1)
        queries = self.queries.expand(len(tokens), -1, -1)
        for layer in self.layers:
            queries = layer(queries, source)
        queries = self.norm(queries)
        # In half precision the expectation would be quantized to about 1% of depth.
        with torch.autocast(cells.device.type, enabled=False):
            queries, log_min_depth, log_max_depth = queries.float(), self.prior[0], self.prior[-1]
            width_logits = self.width(queries)[..., 0]
            if self.starts_at_prior:
                width_logits = width_logits + self.prior.diff().log()
            width_fractions = width_logits.softmax(1)
            edges = log_min_depth + (log_max_depth - log_min_depth) * nn.functional.pad(
                width_fractions.cumsum(1), (1, 0)
            )
            centers = (edges[:, 1:] + edges[:, :-1]) / 2
            logits = (self.ordered + self.embedding(queries)) @ cells.float().flatten(2)  # (B, K, h w)
            log_depth = centers[:, None] @ logits.softmax(1)
            return log_depth.view(len(cells), 1, *cells.shape[2:]), edges
