"""Builds a cache's new frame table from its stored rows and the frames that the dataset yields now."""

from dataclasses import dataclass, field, replace

from ...common.errors import ThirdEyeError
from ...common.geometry.images import Intrinsics, Size, resize_intrinsics
from ..cache.cache import Cache
from ..cache.frame_table import FrameRecord, FrameStatus
from ..datasets.base import COMPUTED_LABELS, SPLITS, Dataset, DatasetOptions, Frame, FrameGeometry, Split
from ..datasets.split_files import SplitFiles
from .hashes import FileHashes
from .splits import assign_splits, select_limited_frames

_UNREADABLE_GEOMETRY = FrameGeometry((0, 0), Intrinsics(1, 1, 0, 0), (0, 0, 1, 1), (0, 0), False)


@dataclass
class FrameTableUpdate:
    """The new frame table, and how it differs from the stored one.

    Attributes:
        rows: The new table.
        frames: The selected frames that are on disk, by id.
        limited_count: New frames that `limit` removed.
        missing: Frames that stay in use although their image or ground truth is no longer on disk.
        dropped: Frames that this call removes from their split. Their data stays stored.
        unchanged_count: Cached frames with the same id and image.
        changed_count: Cached frames with the same id and a different image.
        unhashed_count: Cached frames with the same id, from an extraction interrupted before hashing them.
    """

    rows: list[FrameRecord]
    frames: dict[str, Frame]
    limited_count: int = 0
    missing: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    unchanged_count: int = 0
    changed_count: int = 0
    unhashed_count: int = 0


def reconcile_frames(
    dataset: Dataset, frames: list[Frame], cache: Cache, hashes: FileHashes, limit: int | None, drop_missing: bool
) -> FrameTableUpdate:
    """Build the new frame table. Nothing is written.

    Args:
        dataset: The reader that yielded `frames`.
        frames: The selected frames.
        cache: The stored state.
        hashes: The file hashes, which are refreshed in place.
        limit: Add new frames only from among the first `limit`. Cached frames are always updated.
        drop_missing: Drop the frames and ground truth that are no longer on disk.

    Returns:
        The new table and its differences.
    """
    cached_rows = {row.id: row for row in cache.rows}
    splits = assign_splits(frames, cached_rows)
    requested_ids = select_limited_frames(frames, splits, limit) | cached_rows.keys() if limit else splits.keys()
    requested_frames = [
        _remove_unused_ground_truths(dataset, frame, splits[frame.id], cached_rows.get(frame.id))
        for frame in frames
        if frame.id in requested_ids
    ]
    requested_frames.sort(key=lambda frame: SPLITS.index(splits[frame.id]))
    frames_by_id = {frame.id: frame for frame in requested_frames}
    result = FrameTableUpdate(list(cache.rows), frames_by_id, len(frames) - len(requested_frames))
    new_ids = (frame.id for frame in requested_frames if frame.id not in cached_rows)
    slots = {row.id: row.slot for row in cache.rows if not row.is_hashed}
    slots |= {frame_id: slot for slot, frame_id in enumerate(new_ids, len(cache.rows))}
    # An empty slot is computed whatever the files contain, so the worker that decodes them can hash them.
    written_slots = cache.image.find_written_slots(slots.values())
    deferrable_ids = {frame_id for frame_id, slot in slots.items() if slot not in written_slots}
    hashes.refresh_entries(requested_frames, deferrable_ids)
    _update_absent_rows(result, dataset, cache.manifest.options, drop_missing)

    # Their data stays stored, and is current again once they are selected with the same inputs.
    unselected_labels = set(COMPUTED_LABELS) - {dataset.options.labels}
    for frame in requested_frames:
        cached_row = cached_rows.get(frame.id)
        slot = cached_row.slot if cached_row else slots[frame.id]
        row = _build_row(dataset, frame, cached_row, slot, splits[frame.id], hashes, cache.manifest.size)
        if cached_row is None:
            result.rows.append(row)
            continue
        if not cached_row.is_hashed:
            result.unhashed_count += 1
        elif cached_row.image_digest != row.image_digest:
            result.changed_count += 1
        else:
            result.unchanged_count += 1
            row = row._replace(extras=cached_row.extras | row.extras)
            missing_digests = {
                name: digest
                for name, digest in cached_row.truths.items()
                if name not in frame.ground_truths and name not in unselected_labels
            }
            if missing_digests and cached_row.status in ("present", "missing"):
                if not drop_missing:  # the disk with the depth maps may only be unmounted
                    row = row._replace(truths=row.truths | missing_digests, truth_size=cached_row.truth_size)
                description = f"{frame.id} (its {', '.join(sorted(missing_digests))})"
                (result.dropped if drop_missing else result.missing).append(description)
        result.rows[row.slot] = row
    return result


def _update_absent_rows(
    result: FrameTableUpdate, dataset: Dataset, cached_options: DatasetOptions, drop_missing: bool
) -> None:
    """Mark each row that the dataset did not yield: dropped if it is no longer selected, and otherwise missing."""
    options = dataset.options
    split_files = SplitFiles(options.split_files) if options.split_files else None
    # Rendered scenes and a bag's messages have no files of their own, so they cannot be missing individually.
    has_frame_files = dataset.root == options.root
    has_new_pairing = options.max_offset != cached_options.max_offset
    for row in result.rows:
        if row.id in result.frames or row.status == "dropped":
            continue
        is_unselected = (
            not has_frame_files
            or has_new_pairing
            or row.id in dataset.unselected_ids
            or (split_files is not None and not split_files.find_entries(row.id))
        )
        # Deleting an unreadable file is one way to continue without it, and loses nothing.
        is_dropped = is_unselected or drop_missing or row.status in ("skipped", "unreadable")
        result.rows[row.slot] = row._replace(status="dropped" if is_dropped else "missing")
        if row.is_active:
            (result.dropped if is_dropped else result.missing).append(row.id)


def _remove_unused_ground_truths(dataset: Dataset, frame: Frame, split: Split, cached_row: FrameRecord | None) -> Frame:
    """Keep only the preferred training ground truth of a training frame, and any that is already cached."""
    if split != "train":
        return frame
    available_names = [name for name in dataset.info.training_truths if name in frame.ground_truths]
    unused_names = set(available_names[1:])
    unused_names -= cached_row.truths.keys() if cached_row else set()
    if not unused_names:
        return frame
    return replace(
        frame, ground_truths={name: source for name, source in frame.ground_truths.items() if name not in unused_names}
    )


def _build_row(
    dataset: Dataset,
    frame: Frame,
    cached_row: FrameRecord | None,
    slot: int,
    split: Split,
    hashes: FileHashes,
    size: Size,
) -> FrameRecord:
    fields = hashes.compute_row_digests(frame)
    fields |= {"split": split, "sequence": frame.sequence, "position": frame.position, "contested": frame.contested}
    if cached_row and cached_row.is_hashed and cached_row.source_digest == fields["source_digest"]:
        status: FrameStatus = "skipped" if cached_row.status == "skipped" else "present"
        if status == "skipped" or cached_row.source_size != _UNREADABLE_GEOMETRY.size:
            return cached_row._replace(status=status, **fields)
    try:
        geometry = dataset.read_geometry(frame)
    except ThirdEyeError:
        geometry = _UNREADABLE_GEOMETRY  # the shard's task retries, and reports the cause with any others
    return FrameRecord(
        slot=slot,
        id=frame.id,
        status="present",
        source_size=geometry.size,
        box=geometry.box,
        intrinsics=resize_intrinsics(geometry.intrinsics, geometry.box, size),
        calibrated=geometry.calibrated,
        truth_size=geometry.ground_truth_size,
        calibration=geometry.calibration.model_dump_json() if geometry.calibration else "",
        **fields,
    )
