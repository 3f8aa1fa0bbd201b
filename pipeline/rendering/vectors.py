"""Vector types and operations."""

import numpy as np

type Vec3 = tuple[float, float, float]
type Point = Vec3 | np.ndarray


def normalize(vectors: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return `vectors` scaled to unit length along `axis`. Zero vectors stay zero."""
    squared_norm = np.square(vectors).sum(axis, keepdims=True)
    return vectors / np.sqrt(np.maximum(squared_norm, 1e-20))


def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the dot product of the channel-first vectors `a` and `b`, both (3, ...)."""
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]
