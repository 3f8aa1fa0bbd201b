"""Deterministic subsampling."""

from collections.abc import Sequence

import numpy as np


def sample_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` of `items` at evenly spaced indices, starting with the first."""
    indices = np.linspace(0, len(items) - 1, min(max_count, len(items))).round().astype(int)
    return [items[index] for index in indices]
