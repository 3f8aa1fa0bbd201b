"""Runs an extraction plan as one job per shard, and collects the results."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ...common.errors import format_frame_ids
from ...common.progress import create_progress_bar, log
from ..cache.frame_table import FrameRecord
from ..cache.shards import group_by_shard
from ..datasets.base import Dataset, Frame
from ..labels.base import Labeller
from .hashes import FileHashes, format_changed_file_error
from .planning import ExtractionPlan
from .shard_task import Job, JobResult
from .workers import WorkerConfig, summarize_devices

# If the process is killed, frames finished since the last commit are hashed again, but not computed again.
COMMIT_INTERVAL_SECONDS = 60


@dataclass
class FrameSources:
    """The inputs that the jobs read.

    Attributes:
        dataset: The reader. If it is None, the cache must already contain every image.
        frames: The frames that are on disk, by id.
        hashes: The hashes of their files.
        labeller: The labeller, unless the cache trains on sensor depth.
    """

    dataset: Dataset | None = None
    frames: dict[str, Frame] = field(default_factory=dict)
    hashes: FileHashes = field(default_factory=lambda: FileHashes(Path(), {}))
    labeller: Labeller | None = None


class ResultAccumulator:
    """Collects the results of the jobs that run `plan` on `sources`.

    Attributes:
        cache: The state of the last commit, or initially the plan's.
        rows: The frame table, with the digests that the workers have computed.
        total: The sum of the jobs' results.
    """

    def __init__(self, plan: ExtractionPlan, sources: FrameSources) -> None:
        self.cache = plan.cache
        self.rows = list(plan.cache.rows)
        self.total = JobResult({plan.cache.versions[fingerprint].layer.name: 0 for fingerprint in plan.fingerprints})
        self._sources = sources
        self._last_commit_time = time.monotonic()

    def add_result(self, job: Job, result: JobResult) -> None:
        """Add `result` to the total, and copy the digests of the newly hashed frames of `job` into `rows`."""
        for cue, frame_count in result.computed_counts.items():
            self.total.computed_counts[cue] += frame_count
        self.total.failures |= result.failures
        self.total.empty_depth_ids += result.empty_depth_ids
        self.total.ordinal_ids += result.ordinal_ids
        hashes = self._sources.hashes
        for row in job.pending_rows.get(self.cache.image.layer.path, []):
            if not row.is_hashed and (frame := job.frames.get(row.id)) and result.hashes:
                if changed_path := hashes.merge_worker_hashes(frame, result.hashes):
                    self.total.failures[row.id] = format_changed_file_error(hashes.root / changed_path)
                else:
                    self.rows[row.slot] = row._replace(**hashes.compute_row_digests(frame))

    def commit_progress(self) -> None:
        """Commit `rows` and the file hashes to the cache."""
        self.cache = self.cache.derive_snapshot(list(self.rows))
        self.cache.commit()
        if self._sources.dataset:
            self._sources.hashes.save(self.cache.store)
        self._last_commit_time = time.monotonic()

    def is_commit_due(self) -> bool:
        """Return whether `rows` has changed and the last commit is older than COMMIT_INTERVAL_SECONDS."""
        return time.monotonic() > self._last_commit_time + COMMIT_INTERVAL_SECONDS and self.rows != self.cache.rows


def run_plan(plan: ExtractionPlan, sources: FrameSources, workers: WorkerConfig) -> ResultAccumulator:
    """Write the pending frames. The caller holds the cache's write lock, and commits the final state.

    Args:
        plan: The pending work.
        sources: The inputs to read.
        workers: The workers to run on.

    Returns:
        The sum of the jobs' results, and the updated frame table.
    """
    cache, results = plan.cache, ResultAccumulator(plan, sources)
    if not plan.pending_rows:
        return results
    from . import cluster  # imported lazily: a cache that is up to date needs no Dask

    _invalidate_truncated_rows(plan)
    fingerprints = [
        fingerprint for fingerprint in plan.fingerprints if cache.versions[fingerprint] in plan.pending_rows
    ]
    specialist_names = [cache.manifest.versions[fingerprint].specialist for fingerprint in fingerprints]
    with cluster.connect_cluster(workers, specialist_names) as client:
        # This precedes the first commit, so that a worker's failure leaves the manifest unchanged.
        devices = cluster.prepare_workers(client, next(_generate_jobs(plan, sources, workers.device)), fingerprints)
        if workers.scheduler:
            log.info(f"The workers use {summarize_devices(devices)}.")
        results.commit_progress()
        try:
            with create_progress_bar("extract", plan.frame_count) as progress_bar:
                for job, result in cluster.run_jobs(client, _generate_jobs(plan, sources, workers.device)):
                    results.add_result(job, result)
                    if results.is_commit_due():
                        results.commit_progress()
                    progress_bar.update(job.frame_count)
        except KeyboardInterrupt:
            results.commit_progress()
            raise
    return results


def _invalidate_truncated_rows(plan: ExtractionPlan) -> None:
    for storage, truncated_rows in plan.truncated_rows.items():
        log.warning(f"Repairing {storage.layer.label!r} for {format_frame_ids([row.id for row in truncated_rows])}.")
        for shard_index, rows in group_by_shard(truncated_rows, plan.cache.manifest.shard_frames):
            storage.invalidate_frames(shard_index, rows)


def _generate_jobs(plan: ExtractionPlan, sources: FrameSources, device: str | None) -> Iterator[Job]:
    cache = plan.cache
    rows_by_shard: dict[int, dict[str, list[FrameRecord]]] = defaultdict(dict)
    for storage, pending_rows in plan.pending_rows.items():
        for shard_index, rows in group_by_shard(pending_rows, cache.manifest.shard_frames):
            rows_by_shard[shard_index][storage.layer.path] = rows
    for shard_index, rows_by_layer in sorted(rows_by_shard.items()):
        frame_ids = {row.id for rows in rows_by_layer.values() for row in rows}
        frames = {frame_id: sources.frames[frame_id] for frame_id in frame_ids if frame_id in sources.frames}
        hashes = sources.hashes.select_frames(frames.values())
        yield Job(
            cache.store,
            cache.manifest,
            sources.dataset,
            shard_index,
            rows_by_layer,
            frames,
            hashes,
            device,
            sources.labeller,
        )
