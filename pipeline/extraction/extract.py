"""The `extract` entry point, which computes the missing and stale frames of a cache."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

import torch

from ...common.errors import ConfigurationError, DataError, ThirdEyeError, format_frame_ids, translate_disk_full_errors
from ...common.geometry.images import Size, compute_default_size
from ...common.progress import log
from ..cache import lock
from ..cache.cache import Cache
from ..cache.frame_table import DamagedTableError, FrameRecord, read_table
from ..cache.manifest import CueVersion, Manifest, read_manifest
from ..cache.store import Store
from ..datasets.base import Dataset, Frame
from ..datasets.registry import trust_dataset
from ..labels.base import Labeller
from ..labels.registry import create_labeller
from ..recordings.frame_directory import commit_frames_on_success
from .config import DatasetKeywords, ExtractionConfig, check_dataset_keywords
from .cue_versions import resolve_cue_versions
from .dataset_loading import discard_bag_frames_on_error, get_default_cache_path, open_dataset
from .estimate import estimate_cost
from .execution import FrameSources, run_plan
from .hashes import FileHashes
from .label_preparation import ExtractionLabelContext
from .planning import ExtractionPlan, build_plan
from .projections import apply_stored_projections, fit_missing_projections
from .reconcile import FrameTableUpdate, reconcile_frames
from .shard_task import BYTES_IN_FLIGHT, estimate_decoded_bytes
from .summary import Extracted, build_result, report_problems
from .workers import WorkerConfig

# From this many frames on, a dataset is varied enough without a mirrored view, and its size on disk matters.
LARGE_DATASET_FRAMES = 5_000
SIZE_SAMPLE_COUNT = 50  # the approximate number of images that determine the default size
# The options that decide which frames of a dataset are selected.
SELECTION_OPTIONS = (
    "split_files",
    "max_frames",
    "image_topic",
    "depth_topic",
    "max_offset",
    "scenes",
    "kinds",
    "clip",
    "labels",
    "right_topic",
    "hold_out",
)


def extract(
    dataset: str,
    root: str | os.PathLike[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
    *,
    preset: str | None = None,
    specialists: Mapping[str, str] | None = None,
    weights: Mapping[str, str | Path] | None = None,
    size: Size | None = None,
    mirror: bool | None = None,
    compact: bool | None = None,
    limit: int | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    device: str | torch.device | None = None,
    dry_run: bool = False,
    skip_bad: bool = False,
    drop_missing: bool = False,
    **dataset_keywords: Unpack[DatasetKeywords],
) -> Extracted:
    """Run the specialists on a dataset, and store their cues with its images and depth in a cache.

    Only missing or stale frames are computed, so repeating an interrupted call resumes it. `root` and
    `dataset_keywords` are stored in the cache, and keep their stored values when omitted.

    Args:
        dataset: The dataset's name, such as "kitti", "nyu", "folder", "recording" or "scenes", or the
            "package.module:Class" of a `CustomDataset`.
        root: The dataset's directory or bag. Defaults to the cache's stored root, or else data/DATASET.
        cache: The cache's directory or s3:// address. Defaults to store/DATASET.zarr, or for "folder" and
            "recording" to store/NAME.zarr, where NAME is the name of `root`.
        preset: The set of specialists: "default", "accurate", "fast", "paper", "classical" or "none". Defaults to
            the cache's current specialists, or to "default" for a new cache.
        specialists: The specialist of each cue, overriding `preset`: a registered name, "package.module:Class", the
            path of an ONNX description, or "none" to remove the cue.
        weights: The path of the weights for each cue's specialist.
        size: The (height, width) of every cached frame, fixed when the cache is created. The default depends on
            the dataset.
        mirror: Whether to also cache the cues of the mirrored image. For a new cache, defaults to True below 5,000
            frames.
        compact: Whether to quantize cues more coarsely, fixed when the cache is created. Defaults to True from
            5,000 frames.
        limit: Add only frames among the first `limit`, which are divided among the splits in proportion.
        workers: The number of local workers. Defaults to one per GPU, or one for the CPU.
        scheduler: The address of a Dask scheduler whose workers replace the local ones.
        device: The device that runs the specialists: "cpu", "cuda", "cuda:N" or "mps". Defaults to every NVIDIA
            GPU, or else the CPU.
        dry_run: Count the frames and estimate the cost, without writing the cache.
        skip_bad: Exclude unreadable frames instead of raising.
        drop_missing: Drop the cached frames whose files are no longer on disk.
        **dataset_keywords: The keywords that DatasetKeywords lists, such as `split_files`, `labels` and `camera`.

    Returns:
        The cache's location, its frame counts, and the number of frames computed for each cue.

    Raises:
        ConfigurationError: An argument is invalid, or conflicts with the existing cache.
        DataError: The dataset is missing, or a frame is unreadable and `skip_bad` is False.
        CacheError: The cache is locked, corrupt or of an unsupported format.
        PluginError: A specialist is untrusted, cannot be loaded, or returns invalid output.
        ResourceError: A device, the cluster, a download, memory or disk space is unavailable.
    """
    check_dataset_keywords("extract", dataset_keywords)
    config = ExtractionConfig(
        dataset=dataset,
        cache=cache or get_default_cache_path(dataset, root),
        dataset_arguments={"root": root, **dataset_keywords},
        preset=preset,
        specialists=specialists or {},
        weights=weights or {},
        size=size,
        mirror=mirror,
        compact=compact,
        limit=limit,
        skip_bad=skip_bad,
        drop_missing=drop_missing,
        dry_run=dry_run,
        workers=workers,
        scheduler=scheduler,
        device=device,
    )
    return run_extraction(config)


def run_extraction(config: ExtractionConfig) -> Extracted:
    """Run the extraction that `config` describes. `extract` documents the settings, the result and the errors."""
    trust_dataset(config.dataset)
    store = Store(config.cache)
    workers = WorkerConfig.resolve(config.device, config.workers, config.scheduler)
    manifest = read_manifest(store)
    with translate_disk_full_errors(), discard_bag_frames_on_error(store.location), ExitStack() as stack:
        frame_directory = Path(stack.enter_context(TemporaryDirectory()), "frames") if config.dry_run else None
        dataset, frames = open_dataset(config, store, manifest, frame_directory)
        if dataset.layout:
            log.info(f"Read {dataset.options.root} as {dataset.layout}.")
        versions = resolve_cue_versions(manifest, config.preset, config.specialists, config.weights)
        mirror, compact = _resolve_storage_options(config, store, manifest, len(frames))
        if not config.dry_run:
            stack.enter_context(lock.acquire_write_lock(store))
        if read_manifest(store) != manifest:  # another process committed before the lock was acquired
            raise lock.make_busy_error(store)
        if not config.dry_run:
            stack.enter_context(commit_frames_on_success(dataset.frame_directory, dataset.root))

        hashes = FileHashes.load(dataset.root, store)
        size = dataset.size or compute_default_size(_sample_image_sizes(dataset, frames))
        if labeller := create_labeller(dataset.options.labels or "sensor", dataset, store):
            context = ExtractionLabelContext(
                config.dry_run, size, versions, workers.local_device, labeller.artifacts, hashes, workers
            )
            frames = labeller.prepare(frames, context)
        stored_cache = _load_stored_cache(store, manifest, dataset, size)
        table_update = _build_frame_table(config, stored_cache, dataset, frames, versions, hashes)
        if not manifest:
            shard_frames = _choose_shard_frames(table_update.rows, size)
            stored_cache = stored_cache.derive_snapshot(compact=compact, shard_frames=shard_frames)
        cache = stored_cache.derive_snapshot(table_update.rows, **_describe_dataset(stored_cache, dataset, labeller))
        is_new = not stored_cache.rows

        planned_versions = apply_stored_projections(versions, cache)
        plan, target_manifest = _plan_versions(cache, planned_versions, mirror=mirror, is_new=is_new)
        estimate = estimate_cost(plan, workers.describe(), len(stored_cache.rows))
        if config.dry_run:
            cache = _preview_cache(plan.cache, target_manifest, config.skip_bad)
            return build_result(cache, dataset, frames, table_update, estimate, None)
        if estimate.frames:
            log.info(str(estimate))
        fitted_versions = fit_missing_projections(versions, cache, dataset, table_update.frames, workers.local_device)
        if fitted_versions != planned_versions:
            plan, target_manifest = _plan_versions(cache, fitted_versions, mirror=mirror, is_new=is_new)

        results = run_plan(plan, FrameSources(dataset, table_update.frames, hashes, labeller), workers)
        failures = results.total.failures
        rows = [_mark_failed(row, config.skip_bad) if row.id in failures else row for row in results.rows]
        # The new versions become current only now, so an interrupted swap leaves the old ones in use.
        cache = results.cache.derive_snapshot(rows, cues=target_manifest.cues, mirrored=target_manifest.mirrored)
        cache.commit()
        hashes.save(store)
    report_problems(cache, table_update, results.total, config.skip_bad)
    return build_result(cache, dataset, frames, table_update, estimate, results.total)


def _resolve_storage_options(
    config: ExtractionConfig, store: Store, manifest: Manifest | None, frame_count: int
) -> tuple[bool, bool]:
    """Return `mirror` and `compact`. Each defaults to its value in `manifest`, or else depends on `frame_count`."""
    if manifest and config.compact not in (None, manifest.compact):
        raise ConfigurationError(
            f"{store} is {'compact' if manifest.compact else 'not compact'}, which conflicts with "
            f"`compact={config.compact}`. Omit that option, or use another `cache`."
        )
    is_large = frame_count >= LARGE_DATASET_FRAMES
    default_mirror, default_compact = (manifest.mirror, manifest.compact) if manifest else (not is_large, is_large)
    return (
        default_mirror if config.mirror is None else config.mirror,
        default_compact if config.compact is None else config.compact,
    )


def _preview_cache(cache: Cache, target_manifest: Manifest, skip_bad: bool) -> Cache:
    """Return the state that a dry run predicts. With `skip_bad`, frames with unreadable headers are excluded."""
    rows = [_mark_failed(row, skip_bad) if skip_bad and not all(row.source_size) else row for row in cache.rows]
    return cache.derive_snapshot(rows, cues=target_manifest.cues)


def _build_frame_table(
    config: ExtractionConfig,
    stored_cache: Cache,
    dataset: Dataset,
    frames: list[Frame],
    versions: dict[str, CueVersion],
    hashes: FileHashes,
) -> FrameTableUpdate:
    """Return the new frame table of `stored_cache`."""
    stereo_specialists = [f"{cue}={version.specialist}" for cue, version in versions.items() if version.stereo]
    if stereo_specialists or "right" in stored_cache.manifest.extras:
        frames = [_add_right_image(dataset, frame) for frame in frames]
    table_update = reconcile_frames(dataset, frames, stored_cache, hashes, config.limit, config.drop_missing)
    _require_same_dataset(stored_cache, dataset, table_update, config.drop_missing)
    monocular_ids = [row.id for row in table_update.rows if row.is_active and "right" not in row.extras]
    if stereo_specialists and monocular_ids:
        raise DataError(
            f"{stereo_specialists[0]} takes stereo pairs, but {dataset.options.root} has no right image for "
            f"{format_frame_ids(monocular_ids)}. Add them, or choose a specialist that takes one image."
        )
    return table_update


def _add_right_image(dataset: Dataset, frame: Frame) -> Frame:
    right_image = dataset.find_right_image(frame)
    return replace(frame, extras=frame.extras | {"right": right_image}) if right_image else frame


def _choose_shard_frames(rows: list[FrameRecord], size: Size) -> int:
    """Return the number of frames per shard. It is lower for large frames, since a shard is written from memory."""
    max_frame_bytes = max(estimate_decoded_bytes(row, size) for row in rows)
    return min(max(BYTES_IN_FLIGHT // max_frame_bytes, 1), Manifest.model_fields["shard_frames"].default)


def _mark_failed(row: FrameRecord, skip_bad: bool) -> FrameRecord:
    if skip_bad and row.is_active:
        return row._replace(status="skipped")
    return row._replace(status="unreadable") if row.status == "present" else row


def _load_stored_cache(store: Store, manifest: Manifest | None, dataset: Dataset, size: Size) -> Cache:
    """Return the cache's current state, which has no rows if it is new or its frame table is damaged."""
    if manifest is None:
        return Cache(store, Manifest(dataset=dataset.info, options=dataset.options, size=size), [])
    try:
        return Cache(store, manifest, read_table(store, manifest.table))
    except DamagedTableError:
        # Markers identify each frame's content, so data that still matches its slot is kept.
        log.warning(f"The frame table of {store} is missing or damaged, and is rebuilt from the dataset.")
        return Cache(store, manifest, [])


def _sample_image_sizes(dataset: Dataset, frames: list[Frame]) -> list[Size]:
    sizes, last_error = [], None
    for frame in frames[:: max(len(frames) // SIZE_SAMPLE_COUNT, 1)]:
        try:
            sizes.append(dataset.read_image_size(frame))
        except ThirdEyeError as error:
            last_error = error  # reported later with its frame, unless no image is readable
    if not sizes:
        raise DataError(f"{last_error} No image in the sample can be read. Replace the files.")
    return sizes


def _require_same_dataset(
    stored_cache: Cache, dataset: Dataset, table_update: FrameTableUpdate, drop_missing: bool
) -> None:
    """Raise if the dataset is not the one that the cache was made from.

    After `root` has changed, most shared frame ids must have the same image. Otherwise one shared id is enough, or
    none if other frames were selected or `drop_missing` is true.
    """
    cached_options = stored_cache.manifest.options
    if cached_options.root != dataset.options.root:
        is_unverifiable = table_update.unhashed_count > 0 and not table_update.changed_count
        is_same_dataset = table_update.unchanged_count > table_update.changed_count or is_unverifiable
    else:
        shared_count = table_update.unchanged_count + table_update.changed_count + table_update.unhashed_count
        is_reselected = any(
            getattr(cached_options, name) != getattr(dataset.options, name) for name in SELECTION_OPTIONS
        )
        is_still_on_disk = any(row.id in dataset.unselected_ids for row in stored_cache.rows)
        is_same_dataset = shared_count > 0 or drop_missing or is_reselected or is_still_on_disk
    if not is_same_dataset and any(all(row.source_size) for row in stored_cache.list_frames()):
        raise ConfigurationError(
            f"{stored_cache.store} holds other frames than {dataset.options.root or dataset.info.name} does: it was "
            f"made from {cached_options.root}. Use another `cache`."
        )


def _describe_dataset(stored_cache: Cache, dataset: Dataset, labeller: Labeller | None) -> dict[str, object]:
    """Return the manifest fields that describe `dataset` and its labels."""
    if labeller is None:
        return {"dataset": dataset.info, "options": dataset.options}
    fingerprints = stored_cache.manifest.labels | {labeller.name: labeller.fingerprint}
    return {"dataset": labeller.describe_dataset(), "options": dataset.options, "labels": fingerprints}


def _plan_versions(
    cache: Cache, versions: dict[str, CueVersion], *, mirror: bool, is_new: bool
) -> tuple[ExtractionPlan, Manifest]:
    """Return the plan that computes `versions`, and the manifest in which they are current.

    In the plan's own state they are current only if `is_new`, since a new cache has no previous versions to keep.
    """
    size = cache.manifest.size
    mirrored_versions = {
        cue: version.make_mirrored_version()
        for cue, version in versions.items()
        if mirror and version.cue.mirror_view and not version.stereo
    }
    fingerprints = {
        "cues": {cue: version.compute_fingerprint(size) for cue, version in versions.items()},
        "mirrored": {cue: version.compute_fingerprint(size) for cue, version in mirrored_versions.items()},
    }
    new_versions = {
        version.compute_fingerprint(size): version for version in (*versions.values(), *mirrored_versions.values())
    }
    settings = {"mirror": mirror} | (fingerprints if is_new else {})
    working_cache = cache.derive_snapshot(None, versions=cache.manifest.versions | new_versions, **settings)
    target_manifest = working_cache.manifest.model_copy(update=fingerprints)
    return build_plan(working_cache, target_manifest.current_fingerprints), target_manifest
