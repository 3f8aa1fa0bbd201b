"""The result of an extraction, and its warnings."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from ...common.errors import DataError, format_count, format_frame_ids
from ...common.progress import log
from ..cache.cache import Cache
from ..cache.frame_table import FrameRecord
from ..datasets.base import SPLITS, Dataset, DepthUnit, Frame
from ..datasets.frame_counts import FrameCounts
from .estimate import Estimate
from .reconcile import FrameTableUpdate
from .shard_task import JobResult

DEPTH_RANGE_SAMPLE_COUNT = 32  # frames of each split, for its depth range
MAX_REPORTED_FAILURES = 20


@dataclass
class ExtractionCounts(FrameCounts):
    """The dataset's counts after `limit` and unreadable files.

    The cache's splits hold `listed - subsampled - sum(excluded.values()) + retained` frames.

    Attributes:
        retained: Cached frames that stay in use although the dataset no longer lists them.
    """

    retained: int = 0


@dataclass
class Extracted:
    """The result of `extract`. After a dry run it describes the frames that the cache would hold.

    Attributes:
        cache: The cache's location.
        frames: The number of frames in its splits.
        splits: The number of frames in each split.
        computed: The number of frames that this call computed, by cue.
        fingerprints: The current fingerprint of each cue.
        metric: Whether depth is in metres.
        depth_ranges: The minimum and maximum training depth in a sample of each split.
        estimate: The cost, as estimated before the work.
        missing: Frames that stay in use although their files are no longer on disk.
        dropped: Frames that this call removed from their split.
        skipped: Unreadable frames that `skip_bad` excludes.
        ordinal: Frames read in this call whose ground truth is ordinal.
        dry_run: Whether nothing was written.
        depth_unit: The unit of the dataset's depth maps and its origin, or None if its format fixes the unit.
        counts: The number of frames that were listed, paired, subsampled and excluded.
        labels: The source of the training depth: "sensor", "stereo" or "sfm".
        labelled_fraction: The fraction of the source images' pixels that have a label, in a sample of the frames. None
            for sensor depth, and after a dry run.
    """

    cache: str
    frames: int
    splits: dict[str, int]
    computed: dict[str, int]
    fingerprints: dict[str, str]
    metric: bool
    depth_ranges: dict[str, tuple[float, float]]
    estimate: Estimate
    missing: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    ordinal: list[str] = field(default_factory=list)
    dry_run: bool = False
    depth_unit: DepthUnit | None = None
    counts: ExtractionCounts = field(default_factory=ExtractionCounts)
    labels: str = "sensor"
    labelled_fraction: float | None = None


def build_result(
    cache: Cache,
    dataset: Dataset,
    frames: list[Frame],
    table_update: FrameTableUpdate,
    estimate: Estimate,
    job_result: JobResult | None,
) -> Extracted:
    """Describe an extraction.

    Args:
        cache: The final state.
        dataset: The reader.
        frames: The frames that `dataset` yielded.
        table_update: The changes to the frame table.
        estimate: The estimated cost.
        job_result: The sum of the workers' results, or None for a dry run.
    """
    rows, labels = cache.list_frames(), cache.manifest.dataset.labels
    skipped_ids = [row.id for row in cache.rows if row.status == "skipped"]
    source_counts = dataset.counts or FrameCounts(len(frames), sum(bool(frame.ground_truths) for frame in frames))
    counts = ExtractionCounts(
        listed=source_counts.listed,
        paired=source_counts.paired,
        subsampled=source_counts.subsampled + table_update.limited_count,
        excluded=dict(source_counts.excluded),
        retained=sum(row.id not in table_update.frames for row in rows),
    )
    counts.exclude("unreadable", sum(frame_id in table_update.frames for frame_id in skipped_ids))
    return Extracted(
        cache=str(cache.store),
        frames=len(rows),
        splits=dict(Counter[str](row.split for row in rows)),
        computed=job_result.computed_counts if job_result else {},
        fingerprints=cache.manifest.cues,
        metric=cache.manifest.dataset.metric,
        depth_ranges=_sample_depth_ranges(cache) if job_result else {},
        estimate=estimate,
        missing=table_update.missing,
        dropped=table_update.dropped,
        skipped=skipped_ids,
        ordinal=sorted(job_result.ordinal_ids) if job_result else [],
        dry_run=job_result is None,
        depth_unit=dataset.depth_unit,
        counts=counts,
        labels=labels,
        labelled_fraction=_sample_labelled_fraction(cache) if job_result and labels != "sensor" else None,
    )


def report_problems(cache: Cache, table_update: FrameTableUpdate, job_result: JobResult, skip_bad: bool) -> None:
    """Log the frames that need the user's attention.

    Args:
        cache: The final state.
        table_update: The changes to the frame table.
        job_result: The sum of the workers' results.
        skip_bad: Log unreadable frames instead of raising.

    Raises:
        DataError: A frame could not be read, and `skip_bad` is false.
    """
    rows, labels = cache.list_frames(), cache.manifest.dataset.labels
    unlabelled_rows = [row for row in rows if labels != "sensor" and row.truths and labels not in row.truths]
    empty_depth_ids = set(job_result.empty_depth_ids) - set(job_result.ordinal_ids)
    frame_ids_by_warning = {
        "Missing from the dataset but kept in the cache (`drop_missing` drops them)": table_update.missing,
        "Dropped from their split, but still stored": table_update.dropped,
        "Excluded as unreadable until their files change": [row.id for row in cache.rows if row.status == "skipped"],
        "No valid depth, so excluded from training and scoring": sorted(empty_depth_ids),
        "Ordinal labels instead of depth, so excluded from training and scoring": sorted(job_result.ordinal_ids),
        "Listed for both training and testing, so kept as test frames, and `thirdeye train` will reject them": [
            row.id for row in rows if row.contested
        ],
        "No depth, so only cues are stored": [row.id for row in rows if not row.truths],
        f"No {labels} labels, so excluded from training": [row.id for row in unlabelled_rows if row.split != "test"],
    }
    for warning, frame_ids in frame_ids_by_warning.items():
        if frame_ids:
            log.warning(f"{warning}: {format_frame_ids(frame_ids)}.")

    if failures := [message for _, message in sorted(job_result.failures.items())]:
        listing = "\n".join(f"  {message}" for message in failures[:MAX_REPORTED_FAILURES])
        if len(failures) > MAX_REPORTED_FAILURES:
            listing += f"\n  and {len(failures) - MAX_REPORTED_FAILURES} more"
        if not skip_bad:
            raise DataError(
                f"{format_count(len(failures))} could not be read:\n{listing}\nEvery other frame is stored. Repair or "
                "delete the files and extract again, or pass `skip_bad=True` to continue without them."
            )
        log.warning(listing)

    split_counts = Counter[str](row.split for row in rows)
    if partial_splits := [
        f"{split_counts[split]:,} of {published_count:,} {split}"
        for split, published_count in cache.manifest.dataset.published.items()
        if split_counts[split] < published_count
    ]:
        log.info(f"This is part of the published split: {', '.join(partial_splits)} frames.")


def _sample_labelled_rows(cache: Cache, split: str | None) -> list[FrameRecord]:
    rows = list(filter(cache.depth.layer.covers_frame, cache.list_frames(split)))
    return rows[:: len(rows) // DEPTH_RANGE_SAMPLE_COUNT + 1]


def _sample_labelled_fraction(cache: Cache) -> float:
    labels = cache.manifest.dataset.labels
    fractions = [cache.read_ground_truth(labels, row)[1].mean() for row in _sample_labelled_rows(cache, None)]
    return round(float(np.mean(fractions)), 4) if fractions else 0.0


def _sample_depth_ranges(cache: Cache) -> dict[str, tuple[float, float]]:
    ranges: dict[str, tuple[float, float]] = {}
    for split in SPLITS:
        depth_maps = cache.iterate_depth_maps(_sample_labelled_rows(cache, split))
        if extremes := [(depth[valid].min(), depth[valid].max()) for depth, valid in depth_maps if valid.any()]:
            ranges[split] = round(float(np.min(extremes)), 4), round(float(np.max(extremes)), 4)
    return ranges
