"""Batching and prefetching of preprocessed images."""

import math
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from .preprocessing import PreparedImage

MAX_CPU_BATCH_PIXELS, MAX_GPU_BATCH_PIXELS = 450_000, 4_000_000  # at the network's input size
MAX_DECODED_BATCH_PIXELS = 64_000_000  # of a batch's photos, which are all held in memory


def group_into_batches[T](items: Iterable[T], device: object) -> Iterator[list[T]]:
    """Group consecutive prepared `items` of one size into batches for `device`. Other items are yielded singly."""
    max_pixels = MAX_CPU_BATCH_PIXELS if str(device).startswith("cpu") else MAX_GPU_BATCH_PIXELS
    batch: list[PreparedImage] = []
    for item in items:
        if batch and not (isinstance(item, PreparedImage) and item.geometry.size == batch[0].geometry.size):
            yield batch  # type: ignore[misc]
            batch = []
        if not isinstance(item, PreparedImage):
            yield [item]
            continue
        batch.append(item)
        is_full = (len(batch) + 1) * math.prod(item.geometry.size) > max_pixels
        decoded_pixel_count = sum(image.photo.rgb[..., 0].size for image in batch)
        if is_full or decoded_pixel_count >= MAX_DECODED_BATCH_PIXELS:
            yield batch  # type: ignore[misc]
            batch = []
    if batch:
        yield batch  # type: ignore[misc]


def prefetch_batches[T](batches: Iterator[list[T]]) -> Iterator[list[T]]:
    """Yield `batches`, preparing the next on another thread while the current one is in use."""
    with ThreadPoolExecutor(1) as executor:
        next_batch = executor.submit(lambda: next(batches, []))
        while batch := next_batch.result():
            next_batch = executor.submit(lambda: next(batches, []))
            yield batch
