"""Encodes one array's Zarr shards, and decodes a chunk from its byte range directly into the caller's buffer.

zarr-python and tensorstore do both at several times the cost, because they copy each chunk repeatedly.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping

import google_crc32c
import numpy as np
from numcodecs import blosc

from ...common.geometry.images import Size
from .layers import ArraySpec
from .store import ByteRange, Store

type _Chunks = dict[int, list[bytes]]  # position in the shard -> byte strings to concatenate

_INDEX_ENTRY = struct.Struct("<QQ")  # a chunk's offset and length, both _MISSING_CHUNK if there is none
_MISSING_CHUNK = 2**64 - 1
_BLOSC_HEADER = struct.Struct("<4xI4xI")  # the uncompressed and compressed byte counts
_CRC_BYTES = 4
_ZSTD_BLOCK_BYTES = 2**20  # Blosc's default of 32 kB takes a third longer to write and to read


def _compute_crc(content: bytes) -> bytes:
    return google_crc32c.value(content).to_bytes(_CRC_BYTES, "little")


def has_valid_crc(content: bytes) -> bool:
    """Return whether `content` ends with the CRC32C of its other bytes."""
    return _compute_crc(content[:-_CRC_BYTES]) == content[-_CRC_BYTES:]


class ShardedArray:
    """The shard files of one array. Their indexes are cached, so that reading a chunk takes one request.

    Args:
        store: The cache's store.
        path: The array's path in `store`.
        spec: The per-frame shape and encoding.
        shard_frames: The number of frames in a shard.
    """

    def __init__(self, store: Store, path: str, spec: ArraySpec, shard_frames: int) -> None:
        self.store, self.shard_frames, self.chunk_shape = store, shard_frames, spec.chunk or spec.shape
        channel_component = "0/" if len(spec.shape) == 3 else ""
        self._key_template = f"{path}/c/{{}}/{channel_component}{{}}/{{}}"
        self._indexes: dict[str, bytes] = {}
        self._index_bytes = _INDEX_ENTRY.size * shard_frames + _CRC_BYTES
        compressor, level, shuffle = spec.get_codec()
        block_bytes = _ZSTD_BLOCK_BYTES if compressor == "zstd" else 0
        self._blosc_arguments = compressor.encode(), level, getattr(blosc, shuffle.upper()), block_bytes

    def list_chunks(self, slot: int, extent: Size) -> list[tuple[str, int, int]]:
        """Return the file key, top and left of each chunk of the frame in `slot`, whose size is `extent`.

        A frame has one chunk, except for ground truth that is larger than the chunk shape.
        """
        *_, height, width = self.chunk_shape
        return [
            (self._key_template.format(slot // self.shard_frames, top // height, left // width), top, left)
            for top in range(0, extent[0], height)
            for left in range(0, extent[1], width)
        ]

    def _is_valid_index(self, index: bytes) -> bool:
        return len(index) == self._index_bytes and has_valid_crc(index)

    def load_indexes(self, keys: Iterable[str]) -> None:
        """Read and cache the indexes of the shard files `keys`. A missing or truncated file gets an empty one."""
        keys = list(dict.fromkeys(keys))
        indexes = self.store.read_ranges(ByteRange(key, -self._index_bytes) for key in keys)
        for key, index in zip(keys, indexes, strict=True):
            self._indexes[key] = index if index and self._is_valid_index(index) else b""

    def clear_indexes(self) -> None:
        """Discard the cached indexes."""
        self._indexes = {}

    def locate_chunk(self, key: str, slot: int) -> ByteRange | None:
        """Return the byte range of the chunk of `slot` in the shard file `key`, or None if there is none."""
        if not self._indexes.get(key):
            self.load_indexes([key])
        if not (index := self._indexes.get(key)):
            return None
        start, length = _INDEX_ENTRY.unpack_from(index, _INDEX_ENTRY.size * (slot % self.shard_frames))
        return ByteRange(key, start, length) if max(start, length) < 2**62 else None

    def _slice_chunk(self, frame: np.ndarray, top: int, left: int) -> np.ndarray:
        return frame[..., top : top + self.chunk_shape[-2], left : left + self.chunk_shape[-1]]

    def decompress_chunk(self, content: bytes, frame: np.ndarray, top: int, left: int) -> bool:
        """Decompress `content` into `frame` at (`top`, `left`). The caller verifies the checksum.

        Returns:
            False if `content` is not a Blosc buffer of the chunk's size.
        """
        chunk = frame if frame.shape == self.chunk_shape else np.empty(self.chunk_shape, frame.dtype)
        compressed = memoryview(content)[:-_CRC_BYTES]
        expected_sizes = chunk.nbytes, len(compressed)
        if len(compressed) < _BLOSC_HEADER.size or _BLOSC_HEADER.unpack_from(content) != expected_sizes:
            return False  # Blosc trusts its header, and would read out of bounds
        try:
            blosc.decompress(compressed, chunk)
        except RuntimeError:
            return False
        if chunk is not frame:
            region = self._slice_chunk(frame, top, left)
            region[...] = chunk[..., : region.shape[-2], : region.shape[-1]]
        return True

    def encode_shard(self, frames: Mapping[int, np.ndarray], merge: bool) -> tuple[dict[str, bytes], bool]:
        """Encode the files of one shard.

        Args:
            frames: The arrays to store, by slot.
            merge: Whether to include the other chunks of the existing files.

        Returns:
            The content of each file by key, and False if existing chunks were lost because an index is unreadable.
        """
        chunks_by_key: dict[str, _Chunks] = defaultdict(dict)
        for slot, frame in frames.items():
            for key, top, left in self.list_chunks(slot, frame.shape[-2:]):
                chunks_by_key[key][slot % self.shard_frames] = self._compress_chunk(frame, top, left)
        existing_preserved = True
        if merge:
            for key, content in zip(chunks_by_key, self.store.read_many(chunks_by_key), strict=True):
                existing_chunks = {} if content is None else self._split_chunks(content)
                existing_preserved &= existing_chunks is not None
                chunks_by_key[key] = (existing_chunks or {}) | chunks_by_key[key]
        return {key: self._join_chunks(chunks) for key, chunks in chunks_by_key.items()}, existing_preserved

    def _compress_chunk(self, frame: np.ndarray, top: int, left: int) -> list[bytes]:
        """Return the compressed chunk and its CRC, with the codecs that `ArraySpec.build_metadata` declares."""
        chunk = self._slice_chunk(frame, top, left)
        if chunk.shape != self.chunk_shape:
            padding = [(0, target - actual) for target, actual in zip(self.chunk_shape, chunk.shape, strict=True)]
            chunk = np.pad(chunk, padding)
        compressed = blosc.compress(np.ascontiguousarray(chunk), *self._blosc_arguments)
        return [compressed, _compute_crc(compressed)]

    def _split_chunks(self, content: bytes) -> _Chunks | None:
        """Return the chunks of a shard file's `content`, or None if its index is unreadable."""
        if not self._is_valid_index(index := content[-self._index_bytes :]):
            return None
        return {
            position: [content[start : start + length]]
            for position, (start, length) in enumerate(_INDEX_ENTRY.iter_unpack(index[:-_CRC_BYTES]))
            if start != _MISSING_CHUNK
        }

    def _join_chunks(self, chunks: _Chunks) -> bytes:
        """Return the content of a shard file: `chunks` in order, then their index and its CRC."""
        segments, index, start = [], b"", 0
        for position in range(self.shard_frames):
            chunk = chunks.get(position, [])
            length = sum(map(len, chunk))
            index += _INDEX_ENTRY.pack(start, length) if chunk else _INDEX_ENTRY.pack(_MISSING_CHUNK, _MISSING_CHUNK)
            segments += chunk
            start += length
        return b"".join([*segments, index, _compute_crc(index)])
