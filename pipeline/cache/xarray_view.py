"""A cache as an xarray DataTree, for interactive use."""

import os
from collections.abc import Sequence

import dask.array
import numpy as np
import xarray as xr

from .cache import Cache
from .frame_table import FrameRecord, build_columns
from .shards import LayerStorage


class _LazyFrameArray:
    """The array `name` of `storage` for `rows`. Frames are read, verified and decoded on access."""

    def __init__(self, storage: LayerStorage, name: str, rows: Sequence[FrameRecord]) -> None:
        self.storage, self.name, self.rows = storage, name, rows
        self.spec = storage.layer.arrays[name]
        self.shape, self.ndim = (len(rows), *self.spec.shape), len(self.spec.shape) + 1
        self.dtype = np.dtype(self.spec.dtype if self.spec.fill_value is None else np.float32)

    def _read_frame(self, row: FrameRecord) -> np.ndarray:
        quantized = np.full(self.spec.shape, self.spec.fill_value or 0, self.spec.dtype)
        if self.storage.layer.covers_frame(row):
            height, width = self.storage.layer.get_frame_size(row)
            quantized[..., :height, :width] = self.storage.read([row])[0][self.name]
        if self.spec.fill_value is None:
            return quantized
        return np.where(quantized == self.spec.fill_value, np.nan, quantized * self.spec.scale + self.spec.offset)

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        frames = np.array([self._read_frame(row) for row in self.rows[key[0]]], self.dtype)
        return frames.reshape(-1, *self.spec.shape)[:, *key[1:]]

    def to_variable(self) -> xr.Variable:
        """Return a Dask-backed variable with one chunk per frame."""
        meta = np.empty((0,) * self.ndim, self.dtype)
        data = dask.array.from_array(
            self, (1, *self.spec.shape), name=False, fancy=False, meta=meta, getitem=_get_slice
        )
        return xr.Variable(self.spec.dimensions, data)


def _get_slice(frames: _LazyFrameArray, key: tuple[slice, ...]) -> np.ndarray:
    return frames[key]  # a custom getter, so that Dask does not fuse non-slice indices into `key`


def _build_root(cache: Cache, rows: Sequence[FrameRecord]) -> xr.Dataset:
    """Return the frame table of `rows`, indexed by frame id and without the digest columns."""
    variables = {
        name: (dimensions, values.astype(object) if values.dtype.kind == "T" else values)
        for name, (dimensions, values) in build_columns(cache.rows).items()
        if "digest" not in name
    }
    table = xr.Dataset(variables, attrs={"dataset": cache.manifest.dataset.name, "size": cache.manifest.size})
    root = table.isel(frame=[row.slot for row in rows])
    return root.assign_coords(frame=root["id"].to_numpy())


def open_cache(path: str | os.PathLike[str]) -> xr.DataTree:
    """Open a cache's active frames and current cues as lazily decoded arrays.

    Args:
        path: The cache's directory or s3:// URL.

    Returns:
        A tree whose root is the frame table, indexed by id. Its children are `image`, `depth`, `truth/NAME` and one
        for each cue. Each has a variable `value`, and cues and computed labels also have
        `log_variance`. Depth is in metres, and NaN
        where nothing was measured.

    Raises:
        CacheError: The cache or a frame is missing, stale or damaged. Each frame is also verified when it is read.
    """
    cache = Cache.open(path)
    rows = cache.list_frames()
    layers = [*cache.source_layers, *cache.get_cue_layers().values()]
    cache.require_frames(layers, rows)
    nodes = {"/": _build_root(cache, rows)}
    for storage in layers:
        variables = {name: _LazyFrameArray(storage, name, rows).to_variable() for name in storage.layer.arrays}
        nodes[storage.layer.name] = xr.Dataset(variables, attrs=storage.layer.attributes)
    return xr.DataTree.from_dict(nodes)
