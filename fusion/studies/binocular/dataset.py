"""Stereo pairs of the ring dataset, loaded from a cache, and the three viewing conditions."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....pipeline.cache import Cache
from ....pipeline.extraction.extract import extract

MIN_DEPTH, MAX_DEPTH = 0.5, 10.0  # metres at normalized depth 0 and 1; all of the ring's depths are in this range
# Viewing condition -> the camera index (0 is left) for the left and the right eye.
VIEWINGS = {"standard": [0, 1], "identical": [0, 0], "swapped": [1, 0]}
BATCH_SIZE = 8


class StereoBatch(NamedTuple):
    """A batch of pairs. Each eye's labels are those of its image, so in swapped viewing they contradict the disparity.

    Attributes:
        images: float32 in [0, 1], (B, 2, 3, H, W).
        classes: int64 class indices, (B, 2, H, W).
        depth: The normalized depth of the left eye's image, (B, H, W).
    """

    images: Tensor
    classes: Tensor
    depth: Tensor


def prepare_ring_cache(path: Path, image_size: int, max_scenes: int | None) -> Cache:
    """Render the frames that are missing from a cache of the ring dataset, and open it.

    Args:
        path: The cache, which is created if necessary.
        image_size: The height and width in pixels.
        max_scenes: The maximum number of scenes per split, or None for all.

    Returns:
        The complete cache.
    """
    extract("ring", cache=path, size=(image_size, image_size), scenes=max_scenes, preset="none")
    return Cache.open(path)


class StereoDataset:
    """One split of the ring dataset in host memory, which takes 0.6 MB per pair at 224x224.

    Args:
        cache: A cache of the ring dataset.
        split: "train", "val" or "test".
        device: The device that batches are moved to.
    """

    def __init__(self, cache: Cache, split: str, device: torch.device) -> None:
        self.device = device
        rows = cache.list_frames(split)
        storages = [storage for storage in cache.source_layers if storage is not cache.depth]
        cache.require_frames(storages, rows)
        size, depth_step = cache.manifest.size, cache.manifest.dataset.depth_step
        self.images = torch.empty(len(rows), 2, 3, *size, dtype=torch.uint8)
        self.classes = torch.empty(len(rows), 2, *size, dtype=torch.uint8)
        self.depth = torch.empty(len(rows), 2, *size, dtype=torch.float16)
        for index, row in enumerate(rows):
            arrays = {storage.layer.path: storage.read([row])[0]["value"] for storage in storages}
            metric_depth = np.stack([arrays["truth/depth"], arrays["truth/right"]]) * depth_step
            self.images[index] = torch.from_numpy(np.stack([arrays["image"], arrays["right"]]))
            self.classes[index] = torch.from_numpy(arrays["classes"])
            self.depth[index] = torch.from_numpy((metric_depth - MIN_DEPTH) / (MAX_DEPTH - MIN_DEPTH)).clamp(0, 1)

    def __len__(self) -> int:
        return len(self.images)

    def get_batch(self, indices: Sequence[int], viewing: str) -> StereoBatch:
        """Return the pairs at `indices` under `viewing`, a key of `VIEWINGS`."""
        camera_indices = VIEWINGS[viewing]
        images, classes, depth = (
            tensor[list(indices)][:, camera_indices].to(self.device)
            for tensor in (self.images, self.classes, self.depth)
        )
        return StereoBatch(images / 255, classes.long(), depth[:, 0].float())

    def iterate_batches(self, viewing: str) -> Iterator[StereoBatch]:
        """Yield all pairs in order under `viewing`, in batches of at most `BATCH_SIZE`."""
        for start in range(0, len(self), BATCH_SIZE):
            yield self.get_batch(range(start, min(start + BATCH_SIZE, len(self))), viewing)
