"""The tasks that run on a worker. Each job writes one shard of every layer, and Dask only schedules it."""

import math
import os
import socket
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

import numpy as np

from ...common.device import select_device
from ...common.errors import (
    CacheError,
    DataError,
    DiskFullError,
    ThirdEyeError,
    translate_disk_full_errors,
    translate_memory_errors,
)
from ...common.geometry.images import Size
from ..cache.cache import Cache
from ..cache.frame_table import FrameRecord
from ..cache.manifest import Manifest
from ..cache.shards import QuantizedFrame
from ..cache.store import LOCK_KEY, Store
from ..datasets.base import Dataset, Frame
from ..labels.base import Labeller
from .decoding import FrameDecoder
from .hashes import FileHashes
from .inference import get_inference_engine
from .workers import describe_device

BYTES_IN_FLIGHT = 128 * 2**20  # the size at which a job's buffer of decoded frames is flushed


@dataclass
class Job:
    """The pending work in one shard.

    Attributes:
        store: The cache's location.
        manifest: The cache's manifest, including the cue versions to compute.
        dataset: The reader, or None to compute cues from the cached images only.
        shard_index: The shard to write.
        pending_rows: The rows to write, by layer path.
        frames: The pending frames that the dataset still lists, by id.
        hashes: The hashes of their files.
        device: The device name, or None to let the worker select one.
        labeller: The labeller, unless the cache trains on sensor depth.
    """

    store: Store
    manifest: Manifest
    dataset: Dataset | None
    shard_index: int
    pending_rows: dict[str, list[FrameRecord]]
    frames: dict[str, Frame]
    hashes: FileHashes
    device: str | None
    labeller: Labeller | None = None

    @property
    def frame_count(self) -> int:
        """The number of frames that are pending in at least one layer."""
        return len({row.slot for rows in self.pending_rows.values() for row in rows})


@dataclass
class JobResult:
    """The result of a task. It passes through the scheduler, so it contains no frames.

    Attributes:
        computed_counts: The number of frames computed, by cue.
        failures: The error message of each unreadable frame, by id.
        empty_depth_ids: The frames whose depth has no valid pixel.
        ordinal_ids: The frames whose ground truth is ordinal.
        hashes: The job's hashes, with the deferred ones completed.
        device: A description of the worker's device.
        artifact: The result of a labeller's per-recording task.
        error: The message of an error that aborts the extraction.
        error_type: The class of that error.
    """

    computed_counts: dict[str, int] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    empty_depth_ids: list[str] = field(default_factory=list)
    ordinal_ids: list[str] = field(default_factory=list)
    hashes: FileHashes | None = None
    device: str = ""
    artifact: bytes = b""
    error: str = ""
    error_type: type[ThirdEyeError] = ThirdEyeError


def prepare_worker(job: Job, fingerprints: list[str]) -> JobResult:
    """Check that this worker can access the files of `job`, and load the specialists of `fingerprints`."""
    try:
        _check_mounts(job)
        versions = [job.manifest.versions[fingerprint].with_local_weights(job.store) for fingerprint in fingerprints]
        device = select_device(job.device)
        get_inference_engine().load_specialists(versions, job.manifest.size, device)
    except ThirdEyeError as error:
        return JobResult(error=str(error), error_type=type(error))
    return JobResult(device=describe_device(device))


def compute_artifact(task: Callable[[], bytes]) -> JobResult:
    """Run a labeller's `task`. A ThirdEyeError is returned in the result, not raised."""
    try:
        return JobResult(artifact=task())
    except ThirdEyeError as error:
        return JobResult(error=str(error), error_type=type(error))


def write_shard(job: Job) -> JobResult:
    """Decode, compute and write the pending rows of `job`. A ThirdEyeError is returned in the result, not raised."""
    result = JobResult()
    try:
        _check_mounts(job)
        versions = {key: version.with_local_weights(job.store) for key, version in job.manifest.versions.items()}
        cache = Cache(job.store, job.manifest.model_copy(update={"versions": versions}), [])
        job = _hash_deferred_files(job)
        result.hashes = job.hashes
        images = _write_source_layers(job, job.dataset, cache, result) if job.dataset else {}
        _write_cue_layers(job, cache, images, result)
    except ThirdEyeError as error:
        result.error, result.error_type = str(error), type(error)
    return result


def estimate_decoded_bytes(row: FrameRecord, size: Size) -> int:
    """Return an upper bound on the memory for the image, depth and ground truth of `row`, in a cache of `size`."""
    return 7 * math.prod(size) + 4 * len(row.truths) * math.prod(row.truth_size)


def _check_mounts(job: Job) -> None:
    """Raise unless this worker has the dataset and the cache at the client's paths."""
    root = job.dataset.root if job.dataset else Path()
    image_paths = [root / path for frame in job.frames.values() for path in frame.image.files]
    if image_paths and not any(map(os.path.lexists, image_paths)):
        raise DataError(
            f"A worker on {socket.gethostname()} cannot see the dataset: {image_paths[0]} does not exist. "
            "Mount the dataset at the same path on every worker."
        )
    if job.store.read(LOCK_KEY) is None:
        raise CacheError(
            f"A worker on {socket.gethostname()} cannot see the cache {job.store}. "
            "Use a disk that every worker mounts at the same path, or S3."
        )


def _hash_deferred_files(job: Job) -> Job:
    """Return `job` with its deferred digests computed. Decoding then reads the files from the page cache."""
    hashes, digests_by_id = job.hashes.select_frames(job.frames.values()), {}
    for frame_id, frame in job.frames.items():
        if hashes.list_deferred_paths(frame):
            hashes.hash_deferred_files(frame)
            digests_by_id[frame_id] = hashes.compute_row_digests(frame)
    pending_rows = {
        layer_path: [row._replace(**digests_by_id.get(row.id, {})) for row in rows]
        for layer_path, rows in job.pending_rows.items()
    }
    return replace(job, pending_rows=pending_rows, hashes=hashes)


def _write_source_layers(job: Job, dataset: Dataset, cache: Cache, result: JobResult) -> dict[int, np.ndarray]:
    """Decode and write the pending images and depth, record problems in `result`, and return the images by slot."""
    rows_by_slot: dict[int, FrameRecord] = {}
    layer_paths_by_slot: dict[int, set[str]] = defaultdict(set)
    for storage in cache.source_layers:
        for row in job.pending_rows.get(storage.layer.path, []):
            rows_by_slot.setdefault(row.slot, row)
            layer_paths_by_slot[row.slot].add(storage.layer.path)

    decoder = FrameDecoder(dataset, job.hashes, cache, result.ordinal_ids, job.labeller)
    images: dict[int, np.ndarray] = {}
    buffer: list[tuple[FrameRecord, dict[str, QuantizedFrame]]] = []

    def flush_buffer() -> None:
        for storage in cache.source_layers:
            path = storage.layer.path
            if rows := [row for row, arrays in buffer if path in arrays]:
                storage.write(job.shard_index, rows, [arrays[path] for _, arrays in buffer if path in arrays])
        images.update({row.slot: arrays["image"]["value"] for row, arrays in buffer if "image" in arrays})
        buffer.clear()

    for slot, row in rows_by_slot.items():
        buffered_bytes = sum(estimate_decoded_bytes(buffered_row, cache.manifest.size) for buffered_row, _ in buffer)
        if buffered_bytes > BYTES_IN_FLIGHT:
            flush_buffer()
        try:
            with translate_disk_full_errors(), translate_memory_errors(row.id):
                arrays = decoder.decode_frame(job.frames.get(row.id), row, layer_paths_by_slot[slot])
        except ThirdEyeError as error:
            # Neither is caused by this frame, so `skip_bad` must not exclude it.
            if isinstance(error, DiskFullError) or isinstance(error.__cause__, ImportError):
                raise
            result.failures[row.id] = str(error)
            continue
        buffer.append((row, arrays))
        depth = arrays.get(cache.depth.layer.path)
        if depth is not None and not _has_valid_depth(cache, depth["value"]):
            result.empty_depth_ids.append(row.id)
    flush_buffer()
    return images


def _has_valid_depth(cache: Cache, quantized_depth: np.ndarray) -> bool:
    # Scanning from the bottom row exits early, since nearly every frame has valid depth there.
    return any(cache.depth.layer.decode(pixel_row)[1].any() for pixel_row in quantized_depth[::-1])


def _write_cue_layers(job: Job, cache: Cache, images: dict[int, np.ndarray], result: JobResult) -> None:
    """Compute and write the pending cues, and count them in `result`. Slots not in `images` are read from `cache`."""
    rows_by_fingerprint: dict[str, dict[int, FrameRecord]] = {}
    for fingerprint, storage in cache.versions.items():
        pending_rows = job.pending_rows.get(storage.layer.path, [])
        if rows_by_slot := {row.slot: row for row in pending_rows if row.id not in result.failures}:
            rows_by_fingerprint[fingerprint] = rows_by_slot

    outputs = _compute_pending_cues(job, cache, images, rows_by_fingerprint)
    slots_by_cue: dict[str, set[int]] = defaultdict(set)
    for fingerprint, rows_by_slot in rows_by_fingerprint.items():
        storage = cache.versions[fingerprint]
        storage.write(
            job.shard_index, list(rows_by_slot.values()), [outputs[fingerprint][slot] for slot in rows_by_slot]
        )
        slots_by_cue[storage.layer.name].update(rows_by_slot)
    result.computed_counts = {cue: len(slots) for cue, slots in slots_by_cue.items()}


def _compute_pending_cues(
    job: Job, cache: Cache, images: dict[int, np.ndarray], rows_by_fingerprint: dict[str, dict[int, FrameRecord]]
) -> dict[str, dict[int, QuantizedFrame]]:
    """Return the quantized outputs for `rows_by_fingerprint`, by fingerprint and slot."""
    unique_rows = {slot: row for rows_by_slot in rows_by_fingerprint.values() for slot, row in rows_by_slot.items()}
    rows = sorted(unique_rows.values())
    if cached_rows := [row for row in rows if row.slot not in images]:
        cached_images = zip(cached_rows, cache.image.read(cached_rows), strict=True)
        images = images | {row.slot: arrays["value"] for row, arrays in cached_images}

    # Frames that need the same cues of one view are batched together.
    groups: dict[tuple[str, ...], list[FrameRecord]] = defaultdict(list)
    for view, row in product(("main", "mirror"), rows):
        fingerprints = tuple(
            fingerprint
            for fingerprint, rows_by_slot in rows_by_fingerprint.items()
            if job.manifest.versions[fingerprint].view == view and row.slot in rows_by_slot
        )
        if fingerprints:
            groups[fingerprints].append(row)

    outputs: dict[str, dict[int, QuantizedFrame]] = defaultdict(dict)
    for fingerprints, group_rows in groups.items():
        layers = [cache.versions[fingerprint].layer for fingerprint in fingerprints]
        inputs = [images[row.slot] for row in group_rows]
        if any(layer.version.stereo for layer in layers):
            right_images = cache.extras["right"].read(group_rows)
            inputs = [np.concatenate([left, right["value"]]) for left, right in zip(inputs, right_images, strict=True)]
        intrinsics = [row.intrinsics for row in group_rows]
        group_outputs = get_inference_engine().compute_cues(layers, inputs, intrinsics, select_device(job.device))
        for fingerprint, frame_outputs in group_outputs.items():
            outputs[fingerprint] |= {row.slot: arrays for row, arrays in zip(group_rows, frame_outputs, strict=True)}
    return outputs
