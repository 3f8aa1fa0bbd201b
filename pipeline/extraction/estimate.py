"""Estimates the cost of an extraction, and checks it against the free disk space."""

import math
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...common.errors import ResourceError, format_count
from ...common.geometry.images import Size
from ..cache.frame_table import FrameRecord
from ..cache.layers import CueLayer, DepthLayer, GroundTruthLayer
from ..cache.shards import LayerStorage
from ..cache.store import Store
from .planning import ExtractionPlan

# Compressed size divided by raw size on KITTI, as (plain cache, compact cache).
COMPRESSION_RATIOS: dict[type, tuple[float, float]] = {
    CueLayer: (0.85, 0.38),
    DepthLayer: (0.3, 0.3),
    GroundTruthLayer: (0.3, 0.3),
}
IMAGE_COMPRESSION_RATIOS = 0.95, 0.85
USABLE_DISK_FRACTION = 0.9  # of the free space, for a suggested `limit` or `size`
SUGGESTED_SIZE_MULTIPLE = 16
MIN_SUGGESTED_SIDE = 32


@dataclass
class Estimate:
    """The estimated cost of an extraction.

    Attributes:
        frames: The number of frames that are missing from at least one layer.
        size: The cache's height and width.
        layers: The labels of the incomplete layers.
        device: A description of the workers' devices.
        bytes: The growth of the cache.
        free_bytes: The free space on the cache's disk, or None for S3.
    """

    frames: int
    size: Size
    layers: list[str]
    device: str
    bytes: int
    free_bytes: int | None

    def __str__(self) -> str:
        free_space = "" if self.free_bytes is None else f", of {_format_bytes(self.free_bytes)} free"
        return (
            f"{format_count(self.frames)} of {self.size[0]}x{self.size[1]} to process on {self.device}: "
            f"{', '.join(self.layers)}. Estimated size: {_format_bytes(self.bytes)}{free_space}."
        )


def estimate_cost(plan: ExtractionPlan, device_description: str, stored_slot_count: int) -> Estimate:
    """Estimate the cost of `plan`, and check that the disk has space for it.

    Args:
        plan: The pending work.
        device_description: The workers' devices, for the message.
        stored_slot_count: The number of rows in the stored frame table. `limit` applies only to later slots.

    Returns:
        The estimate.

    Raises:
        ResourceError: The free space is too small. The message suggests a `limit` or `size` that fits.
    """
    cache = plan.cache
    growth_by_layer = {
        storage: _estimate_slot_growth(storage, rows, cache.rows) for storage, rows in plan.pending_rows.items()
    }
    total_bytes = round(sum(slot_bytes.sum() for slot_bytes in growth_by_layer.values()))
    labels = [storage.layer.label for storage in plan.pending_rows]
    free_bytes = _read_free_bytes(cache.store)
    estimate = Estimate(plan.frame_count, cache.manifest.size, labels, device_description, total_bytes, free_bytes)
    if free_bytes is not None and total_bytes > free_bytes:
        suggestions = _suggest_options(plan, growth_by_layer, USABLE_DISK_FRACTION * free_bytes, stored_slot_count)
        raise ResourceError(
            f"The disk of {cache.store} is too small. {estimate} Free disk space, or use "
            f"{', or '.join([*suggestions, 'a `cache` on another disk'])}."
        )
    return estimate


def _format_bytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.1f} MB"


def _compute_raw_bytes(storage: LayerStorage, row: FrameRecord) -> int:
    """Return the uncompressed size of the frame `row` in one layer."""
    arrays = storage.layer.arrays.values()
    pixel_bytes = sum(math.prod(array.shape[:-2]) * np.dtype(array.dtype).itemsize for array in arrays)
    return math.prod(storage.layer.get_frame_size(row)) * pixel_bytes


def _estimate_slot_growth(
    storage: LayerStorage, pending_rows: list[FrameRecord], all_rows: list[FrameRecord]
) -> np.ndarray:
    """Return the bytes that each slot adds to one layer, (len(all_rows),). A slot that is overwritten adds none."""
    written_slots, slot_bytes = storage.find_written_slots(range(len(all_rows))), np.zeros(len(all_rows))
    if new_rows := [row for row in pending_rows if row.slot not in written_slots]:
        ratio = COMPRESSION_RATIOS.get(type(storage.layer), IMAGE_COMPRESSION_RATIOS)[storage.manifest.compact]
        written_raw_bytes = sum(_compute_raw_bytes(storage, row) for row in all_rows if row.slot in written_slots)
        if written_raw_bytes and (stored_bytes := storage.store.count_bytes(storage.layer.path)):
            ratio = stored_bytes / written_raw_bytes
        slot_bytes[[row.slot for row in new_rows]] = [ratio * _compute_raw_bytes(storage, row) for row in new_rows]
    return slot_bytes


def _read_free_bytes(store: Store) -> int | None:
    if store.is_remote:
        return None
    cache_path = Path(store.location)
    with store.translate_io_errors("open"):
        existing_path = next(path for path in (cache_path, *cache_path.parents) if path.exists())
        return shutil.disk_usage(existing_path).free


def _suggest_options(
    plan: ExtractionPlan, growth_by_layer: dict[LayerStorage, np.ndarray], usable_bytes: float, stored_slot_count: int
) -> list[str]:
    """Return a `limit` and a `size`, where they exist, each of which makes `plan` fit in `usable_bytes`."""
    slot_bytes, suggestions = np.sum(list(growth_by_layer.values()), 0), []

    # `limit` divides its frames among the splits, so each new frame is counted at the mean size.
    new_slot_bytes = slot_bytes[stored_slot_count:]
    remaining_bytes = usable_bytes - slot_bytes[:stored_slot_count].sum()
    if new_slot_bytes.any() and (new_frame_count := int(remaining_bytes / new_slot_bytes.mean())) > 0:
        stored_frame_count = sum(row.is_active for row in plan.cache.rows[:stored_slot_count])
        suggestions.append(f"`limit={stored_frame_count + new_frame_count}`")

    # Ground truth is stored at its source resolution, whatever `size` is.
    fixed_bytes = sum(
        growth.sum() for storage, growth in growth_by_layer.items() if isinstance(storage.layer, GroundTruthLayer)
    )
    if not stored_slot_count and fixed_bytes < usable_bytes:
        scale = math.sqrt((usable_bytes - fixed_bytes) / (slot_bytes.sum() - fixed_bytes))
        height, width = (
            int(side * scale) // SUGGESTED_SIZE_MULTIPLE * SUGGESTED_SIZE_MULTIPLE for side in plan.cache.manifest.size
        )
        if min(height, width) >= MIN_SUGGESTED_SIDE:
            suggestions.append(f"`size=({height}, {width})`")
    return suggestions
