"""Reads and writes one layer. Each shard has a marker: a commit record of its complete frames."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, groupby, product
from typing import NamedTuple

import numpy as np
import xxhash

from ...common.errors import CacheError, format_count, format_truncated_list
from .frame_table import FrameRecord
from .layers import Layer
from .manifest import Manifest
from .shard_codec import ShardedArray, has_valid_crc
from .store import ByteRange, Store

QuantizedFrame = dict[str, np.ndarray]  # one frame: array name -> stored numbers
Marker = dict[str, list[str]]  # slot -> [frame digest, checksum in hexadecimal]

_SHARDS_PER_REQUEST = 256  # limits the number of concurrent reads of markers and indexes


def compute_checksum(arrays: QuantizedFrame) -> int:
    """Return the XXH3 hash of `arrays`. Unlike a chunk's CRC, it detects a valid chunk in the wrong position."""
    hasher = xxhash.xxh3_64()
    for name in sorted(arrays):
        hasher.update(np.ascontiguousarray(arrays[name]).data)
    return hasher.intdigest()


def group_by_shard(rows: Sequence[FrameRecord], shard_frames: int) -> Iterator[tuple[int, list[FrameRecord]]]:
    """Yield each shard index with its frames. `rows` must be in slot order, and a shard has `shard_frames` slots."""
    return ((shard, list(group)) for shard, group in groupby(rows, lambda row: row.slot // shard_frames))


def _parse_marker(content: bytes | None) -> Marker:
    """Parse a marker file. A missing or damaged one lists no frames."""
    try:
        entries = json.loads(content or b"{}")
        return {slot: [digest, f"{int(hex_checksum, 16):x}"] for slot, (digest, hex_checksum) in entries.items()}
    except ValueError, TypeError, AttributeError:
        return {}


class LayerStorage[L: Layer]:
    """The shards and markers of `layer` in `store`, with the array sizes that `manifest` states."""

    def __init__(self, store: Store, manifest: Manifest, layer: L) -> None:
        self.store, self.manifest, self.layer = store, manifest, layer
        self._checksums: dict[int, int] = {}  # by slot, from the markers read so far
        self.arrays = {
            name: ShardedArray(store, f"{layer.path}/{name}", spec, manifest.shard_frames)
            for name, spec in layer.arrays.items()
        }

    def write_metadata(self) -> None:
        """Write the Zarr metadata for other readers. ThirdEye derives the same from the manifest."""
        components = self.layer.path.split("/")
        for length in range(1, len(components)):
            self.store.write_group("/".join(components[:length]))
        for name, spec in self.layer.arrays.items():
            metadata = spec.build_metadata(self.manifest.slots, self.manifest.shard_frames)
            self.store.write_json(f"{self.layer.path}/{name}/zarr.json", metadata)
        self.store.write_group(self.layer.path, self.layer.attributes)

    def _get_marker_key(self, shard: int) -> str:
        return f"{self.layer.path}/value/done/{shard}"

    def _read_markers(self, shards: Iterable[int]) -> Iterator[Marker]:
        for keys in batched(map(self._get_marker_key, shards), _SHARDS_PER_REQUEST, strict=False):
            yield from map(_parse_marker, self.store.read_many(keys))

    def _load_checksums(self, rows: Sequence[FrameRecord], reload: bool = False) -> dict[int, int]:
        """Return the checksums, by slot, of those `rows` that are current. Markers are cached unless `reload`."""
        unread_rows = sorted(row for row in rows if reload or row.slot not in self._checksums)
        rows_by_shard = dict(group_by_shard(unread_rows, self.manifest.shard_frames))
        for shard_rows, marker in zip(rows_by_shard.values(), self._read_markers(rows_by_shard), strict=True):
            for row in shard_rows:
                digest, hex_checksum = marker.get(str(row.slot), (None, ""))
                self._checksums.pop(row.slot, None)
                if digest is not None and digest == self.layer.compute_frame_digest(row):
                    self._checksums[row.slot] = int(hex_checksum, 16)
        return {row.slot: self._checksums[row.slot] for row in rows if row.slot in self._checksums}

    def find_missing_frames(self, rows: Sequence[FrameRecord]) -> list[FrameRecord]:
        """Return those `rows` that the layer covers but that are missing or stale, in slot order."""
        expected_rows = sorted(filter(self.layer.covers_frame, rows))
        checksums = self._load_checksums(expected_rows, reload=True)
        return [row for row in expected_rows if row.slot not in checksums]

    def find_written_slots(self, slots: Iterable[int]) -> set[int]:
        """Return every slot that holds a frame, current or stale, in the shards that contain `slots`."""
        shards = sorted({slot // self.manifest.shard_frames for slot in slots})
        return {int(slot) for marker in self._read_markers(shards) for slot in marker if slot.isdecimal()}

    def _prepare_read(self, row: FrameRecord) -> FrameRead:
        """Return a read request for `row`, with newly allocated buffers."""
        extent = self.layer.get_frame_size(row)
        buffers = {name: np.empty((*spec.shape[:-2], *extent), spec.dtype) for name, spec in self.layer.arrays.items()}
        return FrameRead(self, row, buffers)

    def read(self, rows: Sequence[FrameRecord]) -> list[QuantizedFrame]:
        """Return the stored arrays of each of `rows`. Raises CacheError if one is missing, stale or damaged."""
        reads = [self._prepare_read(row) for row in rows]
        read_into(reads)
        return [read.buffers for read in reads]

    def find_corrupt_frames(self, rows: Sequence[FrameRecord]) -> list[FrameRecord]:
        """Read all of `rows`, and return those that fail their CRC or checksum. Nothing stays cached in memory."""
        failed_reads = _try_reads([self._prepare_read(row) for row in rows], check_crc=True)
        self.clear_indexes()
        self._checksums = {}
        return [read.row for read in failed_reads]

    def clear_indexes(self) -> None:
        """Discard the cached shard indexes, which are invalid once a shard is rewritten."""
        for array in self.arrays.values():
            array.clear_indexes()

    def matches_checksum(self, row: FrameRecord, arrays: QuantizedFrame) -> bool:
        """Return whether `arrays` have the checksum that the marker lists for `row`."""
        expected = self._checksums.get(row.slot) or self._load_checksums([row]).get(row.slot)
        return compute_checksum(arrays) == expected

    def make_damage_error(self, rows: Sequence[FrameRecord]) -> CacheError:
        """Return the error that reports `rows` as unreadable in this layer."""
        return CacheError(
            f"In {self.store}, {self.layer.label!r} is damaged, or changed while it was read, for "
            f"{format_count(len(rows))}: {format_truncated_list([row.id for row in rows])}. Run `thirdeye cache verify "
            f"{self.store}` to find all damage, then `thirdeye extract` to repair it."
        )

    def find_truncated_frames(self, rows: Sequence[FrameRecord]) -> list[FrameRecord]:
        """Return the current `rows` whose shard file is missing, empty or truncated. Reads only the shard indexes."""
        checksums = self._load_checksums(rows)
        current_rows = sorted(row for row in rows if row.slot in checksums)
        groups = [group for _, group in group_by_shard(current_rows, self.manifest.shard_frames)]
        probe_batches = batched((group[-1] for group in groups), _SHARDS_PER_REQUEST, strict=False)
        unreadable_slots = set()
        for probe_rows, array in product(probe_batches, self.arrays.values()):
            chunks = [
                (key, row.slot)
                for row in probe_rows
                for key, _, _ in array.list_chunks(row.slot, self.layer.get_frame_size(row))
            ]
            array.load_indexes(key for key, _ in chunks)
            unreadable_slots |= {slot for key, slot in chunks if not array.locate_chunk(key, slot)}
        return [row for group in groups if group[-1].slot in unreadable_slots for row in group]

    def invalidate_frames(self, shard: int, rows: Sequence[FrameRecord]) -> Marker:
        """Remove `rows` from the marker of `shard`, and return the remaining entries."""
        (marker,) = self._read_markers([shard])
        slots = {str(row.slot) for row in rows}
        remaining = {slot: entry for slot, entry in marker.items() if slot not in slots}
        if remaining != marker:
            self.store.write_json(self._get_marker_key(shard), remaining)
        for row in rows:
            self._checksums.pop(row.slot, None)
        return remaining

    def write(self, shard: int, rows: Sequence[FrameRecord], frames: Sequence[QuantizedFrame]) -> None:
        """Write the data, then the marker. The shard's other frames stay readable throughout.

        Args:
            shard: The shard index. Only one task may write a shard at a time.
            rows: The frames to write, all in `shard`.
            frames: The stored arrays of each of `rows`.
        """
        marker = self.invalidate_frames(shard, rows)
        for name, array in self.arrays.items():
            assert all(frame[name].dtype == self.layer.arrays[name].dtype for frame in frames)
            frames_by_slot = {row.slot: frame[name] for row, frame in zip(rows, frames, strict=True)}
            files, existing_preserved = array.encode_shard(frames_by_slot, merge=bool(marker))
            if not existing_preserved:
                marker = {}
                self.store.write_json(self._get_marker_key(shard), marker)
            self.store.write_many(files)
        self.clear_indexes()
        for row, frame in zip(rows, frames, strict=True):
            self._checksums[row.slot] = compute_checksum(frame)
            marker[str(row.slot)] = [self.layer.compute_frame_digest(row), f"{self._checksums[row.slot]:x}"]
        self.store.write_many({self._get_marker_key(shard): json.dumps(marker, sort_keys=True).encode()})


class FrameRead(NamedTuple):
    """A request to read `row` from `storage` into `buffers`, which has a contiguous array for each of the layer's."""

    storage: LayerStorage
    row: FrameRecord
    buffers: QuantizedFrame


class _ChunkRead(NamedTuple):
    array: ShardedArray
    byte_range: ByteRange | None  # None if the shard has no such chunk
    buffer: np.ndarray
    top: int
    left: int


def read_into(reads: Sequence[FrameRead]) -> None:
    """Execute `reads`, which may span the layers of one cache, and verify each frame's checksum.

    Raises:
        CacheError: A frame is missing, stale or damaged.
    """
    if failed_reads := _try_reads(reads):
        for read in failed_reads:  # retry with fresh indexes: rewriting a shard changes its byte offsets
            read.storage.clear_indexes()
        if failed_reads := _try_reads(failed_reads):
            storage = failed_reads[0].storage
            raise storage.make_damage_error([read.row for read in failed_reads if read.storage is storage])


def _locate_chunks(read: FrameRead) -> list[_ChunkRead]:
    storage, row, buffers = read
    return [
        _ChunkRead(array, array.locate_chunk(key, row.slot), buffers[name], top, left)
        for name, array in storage.arrays.items()
        for key, top, left in array.list_chunks(row.slot, buffers[name].shape[-2:])
    ]


def _try_reads(reads: Sequence[FrameRead], check_crc: bool = False) -> list[FrameRead]:
    """Execute `reads`, and return those that failed.

    The marker's checksum covers the data. `check_crc` also verifies each chunk's CRC, on which other readers depend.
    """
    if not reads:
        return []
    chunks_by_read = [_locate_chunks(read) for read in reads]
    byte_ranges = [chunk.byte_range for chunks in chunks_by_read for chunk in chunks if chunk.byte_range]
    contents = reads[0].storage.store.read_ranges(byte_ranges)
    failed_reads = []
    for read, chunks in zip(reads, chunks_by_read, strict=True):
        is_complete = True
        for array, byte_range, buffer, top, left in chunks:
            content = next(contents) if byte_range else None
            if not content or (check_crc and not has_valid_crc(content)):
                is_complete = False
            else:
                is_complete &= array.decompress_chunk(content, buffer, top, left)
        if not (is_complete and read.storage.matches_checksum(read.row, read.buffers)):
            failed_reads.append(read)
    return failed_reads
