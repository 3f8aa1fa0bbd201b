"""Reads uncropped frames from a cache and decodes them, for the training loader and for `CueDataset`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from .cache import Cache
from .field_specs import build_field_specs
from .frame_table import FrameRecord
from .shards import FrameRead, LayerStorage, QuantizedFrame, read_into

if TYPE_CHECKING:  # torch is imported lazily, so that `cache verify` runs without it
    from torch import Tensor

Batch = dict[str, "Tensor"]


class Reader:
    """Reads frames as the cache held them when it was opened.

    Args:
        cache: The cache to read.
        rows: The frames that will be read.
        fingerprints: The version of each cue, by name. By default, the current versions.
        mirrored: The fingerprint of the mirrored view of each cue that has one, by name.

    Attributes:
        fields: The spec of each stored array of a sample, by batch key.
        cues: The storage of each cue, by name.
        size: The height and width of the images.

    Raises:
        CacheError: A cue version is missing, or one of `rows` is missing, stale or truncated.
    """

    def __init__(
        self,
        cache: Cache,
        rows: Sequence[FrameRecord],
        fingerprints: dict[str, str] | None = None,
        mirrored: dict[str, str] | None = None,
    ) -> None:
        self.image, self.depth, self.cues = cache.image, cache.depth, cache.get_cue_layers(fingerprints)
        self.size = cache.manifest.size
        self.cue_declarations = [storage.layer.cue for storage in self.cues.values()]
        self.fields = {
            field.key: field for field in build_field_specs(cache, self.cues, cache.get_cue_layers(mirrored or {}))
        }
        storages = (field.get_storage(mirror) for mirror in (False, True) for field in self.fields.values())
        cache.require_frames(list(dict.fromkeys(storages)), rows)

    def read(
        self, rows: Sequence[FrameRecord], mirror: Sequence[bool] = (), out: dict[str, np.ndarray] | None = None
    ) -> dict[str, np.ndarray]:
        """Read the stored numbers of `rows`. Nothing is flipped or decoded.

        Args:
            rows: The frames to read.
            mirror: For each frame, whether to read the mirrored view of the fields that have one.
            out: Contiguous arrays to fill. By default they are allocated.

        Returns:
            An array, (B, C, h, w), for each key of `fields`.

        Raises:
            CacheError: A frame is damaged, or has changed since the cache was opened.
        """
        out = out or {key: np.empty((len(rows), *field.shape), field.dtype) for key, field in self.fields.items()}
        reads = []
        for index, row in enumerate(rows):
            buffers: dict[LayerStorage, QuantizedFrame] = defaultdict(dict)
            for key, field in self.fields.items():
                storage = field.get_storage(bool(mirror and mirror[index]))
                if field.missing_value is None or storage.layer.covers_frame(row):
                    buffers[storage][field.array_name] = out[key][index].reshape(field.stored_shape, copy=False)
                else:
                    out[key][index] = field.missing_value
            reads += [FrameRead(storage, row, arrays) for storage, arrays in buffers.items()]
        read_into(reads)
        return out

    def load_frame(self, row: FrameRecord) -> Batch:
        """Read and decode `row`, without a batch axis. `CueDataset` lists the keys."""
        import torch

        quantized = {key: torch.from_numpy(frames[0]) for key, frames in self.read([row]).items()}
        return self.decode(quantized | {"intrinsics": torch.tensor(row.intrinsics)})

    def decode(self, quantized: Batch) -> Batch:
        """Decode one frame or a batch on its device.

        Args:
            quantized: The stored numbers of each field, and `intrinsics`.

        Returns:
            Each field as float32, `intrinsics`, and the masks `valid`, `sky` and `metric`, which derive from depth.
        """
        values = {key: field.encoding.decode(quantized[key]) for key, field in self.fields.items()}
        dataset, depth = self.depth.layer.dataset_info, values["depth"]
        valid_mask = self.depth.layer.compute_valid_mask(depth)
        sky_threshold = dataset.max_depth if dataset.far_is_sky and dataset.max_depth else math.inf
        return values | {
            "valid": valid_mask,
            "sky": depth >= sky_threshold,
            "intrinsics": quantized["intrinsics"],
            "metric": valid_mask.new_full(depth.shape[:-3], dataset.metric),
        }
