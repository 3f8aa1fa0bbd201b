"""Assigns validation frames where a dataset defines none, and selects the frames within a `limit`."""

from collections import Counter, defaultdict

from ...common.hashing import compute_digest
from ..cache.frame_table import FrameRecord
from ..datasets.base import Frame, Split

VALIDATION_FRACTION = 0.1
_LIMIT_PRIORITY = ("train", "test", "val")


def assign_splits(frames: list[Frame], cached_rows: dict[str, FrameRecord]) -> dict[str, Split]:
    """Assign about VALIDATION_FRACTION of the frames without a split to validation, and the rest to training.

    Validation frames are whole groups or contiguous blocks, since neighbouring frames are correlated. Adding frames
    does not change the split of existing ones.

    Args:
        frames: The dataset's frames.
        cached_rows: The stored frame table, by id.

    Returns:
        The split of every frame, by id.
    """
    splits = {frame.id: frame.split for frame in frames if frame.split}
    cached_splits: dict[str, Split] = {row.id: row.split for row in cached_rows.values() if row.split != "test"}
    unassigned_frames = [frame for frame in frames if frame.split is None]
    sequence_lengths = Counter(frame.inferred_sequence for frame in unassigned_frames)
    long_sequences: dict[str, list[str]] = defaultdict(list)
    groups: dict[str, list[str]] = defaultdict(list)
    for frame in unassigned_frames:
        if frame.inferred_sequence and VALIDATION_FRACTION * sequence_lengths[frame.inferred_sequence] >= 1:
            long_sequences[frame.inferred_sequence].append(frame.id)
        elif frame.inferred_sequence and frame.id in cached_splits:
            groups[frame.id].append(frame.id)
        else:
            groups[frame.location or frame.sequence or frame.inferred_sequence or frame.id].append(frame.id)
    for frame_ids in long_sequences.values():
        splits |= _split_sequence(frame_ids, cached_splits)
    return splits | _split_groups(groups, cached_splits)


def _split_sequence(frame_ids: list[str], cached_splits: dict[str, Split]) -> dict[str, Split]:
    """Assign the last new frames of a sequence to validation, until it has VALIDATION_FRACTION of `frame_ids`."""
    new_ids = [frame_id for frame_id in frame_ids if frame_id not in cached_splits]
    cached_count = sum(cached_splits.get(frame_id) == "val" for frame_id in frame_ids)
    missing_count = max(round(VALIDATION_FRACTION * len(frame_ids)) - cached_count, 0)
    validation_ids = set(new_ids[::-1][:missing_count])
    return {
        frame_id: cached_splits.get(frame_id, "val" if frame_id in validation_ids else "train")
        for frame_id in frame_ids
    }


def _split_groups(groups: dict[str, list[str]], cached_splits: dict[str, Split]) -> dict[str, Split]:
    """Assign each of `groups` as a whole. New groups are visited in the order of their keys' digests."""
    group_splits: dict[str, Split] = {}
    for key, frame_ids in groups.items():
        if previous_splits := {cached_splits[frame_id] for frame_id in frame_ids if frame_id in cached_splits}:
            group_splits[key] = "train" if "train" in previous_splits else "val"  # never validate on a trained group
    target_count = VALIDATION_FRACTION * sum(map(len, groups.values()))
    validation_count = sum(len(frame_ids) for key, frame_ids in groups.items() if group_splits.get(key) == "val")
    for key in sorted(groups.keys() - group_splits.keys(), key=compute_digest):
        # A group validates only if that moves the count closer to the target, so a very small dataset only trains.
        if target_count >= 1 and validation_count + len(groups[key]) / 2 <= target_count:
            group_splits[key] = "val"
            validation_count += len(groups[key])
        else:
            group_splits[key] = "train"
    return {frame_id: group_splits[key] for key, frame_ids in groups.items() for frame_id in frame_ids}


def select_limited_frames(frames: list[Frame], splits: dict[str, Split], limit: int) -> set[str]:
    """Select the first frames of each split in proportion to its size, so that a subset can be trained and scored.

    Args:
        frames: The dataset's frames, in order.
        splits: The split of each frame, by id.
        limit: The total number of frames to select.

    Returns:
        The ids of the selected frames.
    """
    split_sizes, visited_counts, ranks = Counter(splits.values()), Counter[str](), {}
    for frame in frames:
        split = splits[frame.id]
        ranks[frame.id] = visited_counts[split] / split_sizes[split], _LIMIT_PRIORITY.index(split)
        visited_counts[split] += 1
    return set(sorted(ranks, key=ranks.__getitem__)[:limit])
