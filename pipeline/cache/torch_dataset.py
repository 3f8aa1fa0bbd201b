"""A cache as a PyTorch dataset."""

import os

import torch

from .cache import Cache
from .reader import Batch, Reader


class CueDataset(torch.utils.data.Dataset[Batch]):
    """One split of a cache, for training a custom model.

    An item is a dict of tensors:

    - `image`: (3, H, W) float32 RGB in [0, 1]
    - `depth`: (1, H, W) float32 metres along the optical axis; 0 where nothing was measured
    - `valid`: (1, H, W) bool: measured and within the dataset's range
    - `sky`: (1, H, W) bool: labelled as beyond that range
    - `depth_log_variance`: (1, H, W) float32, of log depth; only if the cache has stereo or SfM labels
    - `metric`: () bool: false where `depth` has an arbitrary scale instead of metres
    - `intrinsics`: (4,) float32 fx, fy, cx, cy in pixels of `image`
    - `CUE`: (C, h, w) float32, and `CUE_log_variance`: (1, h, w), for each cue
    - `index`: () int64, the item's index in `ids`

    Args:
        path: The cache's directory or s3:// URL.
        split: "train", "val" or "test", or None for all frames.

    Attributes:
        ids: The frame id of each item.
        cues: The declaration of each cue, by name.

    Raises:
        CacheError: The cache or a frame is missing, stale or damaged. Each item is also verified when it is read.
        ConfigurationError: `split` is unknown.
    """

    def __init__(self, path: str | os.PathLike[str], split: str | None = "train") -> None:
        cache = Cache.open(path)
        self._rows = cache.list_frames(split)
        self._reader = Reader(cache, self._rows)
        self.ids = [row.id for row in self._rows]
        self.cues = {cue.name: cue for cue in self._reader.cue_declarations}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Batch:
        return self._reader.load_frame(self._rows[index]) | {"index": torch.tensor(index % len(self))}
