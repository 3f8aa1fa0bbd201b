"""Keeps the outputs of a transformer's frozen blocks in memory, so that they run once for each distinct image."""

from collections.abc import Collection
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

MAX_CACHED_BYTES = 2**31  # beyond it, the blocks run again for each image that is not cached


class ActivationCache:
    """Replaces the first blocks of a transformer by memoized ones. It is meant for a CPU, since it hashes the images.

    Args:
        blocks: The transformer's blocks, which are modified in place.
        frozen_count: The number of leading blocks that have no trainable parameters. At least 1.
        read_indices: The indices of the blocks whose outputs the cues read.
    """

    def __init__(self, blocks: nn.ModuleList | nn.Sequential, frozen_count: int, read_indices: Collection[int]) -> None:
        self.last_index = frozen_count - 1
        self.stored_indices = {self.last_index, *read_indices}
        self.byte_count = 0
        self._outputs_by_image: dict[int, dict[int, Tensor]] = {}
        self._batch_outputs: list[dict[int, Tensor]] = []
        for index in range(frozen_count):
            blocks[index] = _MemoizedBlock(blocks[index], index, self)

    def select_images(self, rgb: Tensor) -> None:
        """Declare the images, (B, 3, H, W), of the next forward pass."""
        keys = [xxhash.xxh3_128_intdigest(image.contiguous().numpy().data, image.shape[1]) for image in rgb]
        self._batch_outputs = [self._outputs_by_image.get(key, {}) for key in keys]
        if self.byte_count < MAX_CACHED_BYTES:
            self._outputs_by_image.update(zip(keys, self._batch_outputs, strict=True))

    def run_block(self, block: nn.Module, index: int, tokens: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Return the output of `block` at `index` for `tokens`, (B, N, C), and its further `args` and `kwargs`.

        For a cached image, a block whose output is never read returns its input. Images run one at a time, so that
        rounding does not depend on which others are cached, and a resumed training is exact.
        """
        results = []
        for image_tokens, outputs in zip(tokens.split(1), self._batch_outputs, strict=True):
            if self.last_index in outputs:
                results.append(outputs.get(index, image_tokens))
                continue
            results.append(block(image_tokens, *args, **kwargs))
            if index in self.stored_indices:
                outputs[index] = results[-1]
                self.byte_count += results[-1].nbytes
        return torch.cat(results)


class _MemoizedBlock(nn.Module):
    def __init__(self, block: nn.Module, index: int, cache: ActivationCache) -> None:
        super().__init__()
        self.block, self.index, self.cache = block, index, cache

    def forward(self, tokens: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return self.cache.run_block(self.block, self.index, tokens, *args, **kwargs)
