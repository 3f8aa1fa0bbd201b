"""The implementation of `thirdeye cache info`, `verify` and `prune`."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypedDict

from ...common.geometry.images import Size
from ...common.progress import create_progress_bar
from . import lock
from .cache import Cache
from .frame_table import FrameRecord
from .layers import CueLayer
from .shards import LayerStorage, group_by_shard


class LayerSummary(TypedDict, total=False):
    """The state of one layer. The keys from `specialist` on are present only for cues."""

    name: str
    frames: int  # the number of current frames
    expected: int  # the number in a complete cache
    bytes: int | None  # None in S3
    specialist: str
    view: str
    variance: str
    fitted_on: list[str]
    fingerprint: str
    current: bool


@dataclass
class CacheSummary:
    """The result of `thirdeye cache info`. The field names are its JSON keys."""

    cache: str
    format: int
    dataset: str
    size: Size
    compact: bool
    frames: int  # the number of active frames
    content: str  # their content digest
    splits: dict[str, int]  # frame counts
    status: dict[str, int]  # frame counts, for each status but "present"
    layers: list[LayerSummary]
    cues: list[LayerSummary]


def _summarize_layer(storage: LayerStorage, rows: Sequence[FrameRecord]) -> LayerSummary:
    layer = storage.layer
    expected_count = sum(map(layer.covers_frame, rows))
    stored_count = expected_count - len(storage.find_missing_frames(rows)) - len(storage.find_truncated_frames(rows))
    byte_count = storage.store.count_bytes(layer.path)
    summary = LayerSummary(name=layer.name, frames=stored_count, expected=expected_count, bytes=byte_count)
    if isinstance(layer, CueLayer):
        summary |= LayerSummary(
            specialist=layer.version.specialist,
            view=layer.version.view,
            variance=layer.version.variance,
            fitted_on=layer.version.model_dump(mode="json")["fitted_on"],
            fingerprint=layer.fingerprint,
            current=layer.fingerprint in storage.manifest.current_fingerprints,
        )
    return summary


def summarize_cache(cache: Cache) -> CacheSummary:
    """Return the frame counts of `cache`, and the completeness and size of each layer."""
    rows, manifest = cache.list_frames(), cache.manifest
    cues = [_summarize_layer(storage, rows) for storage in cache.versions.values()]
    return CacheSummary(
        cache=str(cache.store),
        format=manifest.format,
        dataset=manifest.dataset.name,
        size=manifest.size,
        compact=manifest.compact,
        frames=len(rows),
        content=cache.compute_content_digest(rows),
        splits=dict(Counter[str](row.split for row in rows)),
        status=dict(Counter[str](row.status for row in cache.rows if row.status != "present")),
        layers=[_summarize_layer(storage, rows) for storage in cache.source_layers],
        cues=sorted(cues, key=lambda cue: (cue["name"], not cue["current"], cue["view"])),
    )


@dataclass
class VerificationResult:
    """The result of `thirdeye cache verify`. The field names are its JSON keys.

    Attributes:
        frames: The number of active frames.
        damaged: The ids of corrupt frames, by layer. They are now invalidated, so the next extraction repairs them.
        lacking: The ids of frames that were never written, are stale or were invalidated earlier, by layer.
        repair: The command that repairs the cache.
    """

    frames: int
    damaged: dict[str, list[str]]
    lacking: dict[str, list[str]]
    repair: str


def verify_cache(location: str | os.PathLike[str]) -> VerificationResult:
    """Read every frame of the cache at `location`, and remove corrupt frames from their markers.

    An intact cache is neither modified nor locked.

    Returns:
        The corrupt and missing frames.

    Raises:
        CacheError: The cache cannot be opened, or it has corrupt frames and another command is writing to it.
    """
    cache = Cache.open(location)
    rows = cache.list_frames()
    result = VerificationResult(frames=len(rows), damaged={}, lacking={}, repair=cache.format_extract_command())
    current_layers = [*cache.source_layers, *(cache.versions[key] for key in cache.manifest.current_fingerprints)]
    corrupt_shards = []
    with create_progress_bar("verify", len(rows) * len(cache.layers), "map") as progress_bar:
        for storage in cache.layers:
            is_current = storage in current_layers
            name = storage.layer.label if is_current else storage.layer.path
            for shard, shard_rows in group_by_shard(rows, cache.manifest.shard_frames):
                missing_ids = {row.slot: row.id for row in storage.find_missing_frames(shard_rows)}
                if missing_ids and is_current:  # a superseded version need not cover frames that were added later
                    result.lacking.setdefault(name, []).extend(missing_ids.values())
                stored_rows = [
                    row for row in shard_rows if storage.layer.covers_frame(row) and row.slot not in missing_ids
                ]
                if corrupt_rows := storage.find_corrupt_frames(stored_rows):
                    corrupt_shards.append((storage, shard, corrupt_rows))
                    result.damaged.setdefault(name, []).extend(row.id for row in corrupt_rows)
                progress_bar.update(len(shard_rows))
    if corrupt_shards:
        with lock.acquire_write_lock(cache.store):
            if Cache.open(location).manifest != cache.manifest:
                raise lock.make_busy_error(cache.store)
            for storage, shard, corrupt_rows in corrupt_shards:
                storage.invalidate_frames(shard, corrupt_rows)
    return result


def prune_cache(
    location: str | os.PathLike[str], required_fingerprints: Collection[str], dry_run: bool
) -> dict[str, int | None]:
    """Delete the cue versions that are neither current nor required.

    Args:
        location: The cache's directory or s3:// URL.
        required_fingerprints: Superseded versions to keep.
        dry_run: If True, delete nothing.

    Returns:
        The bytes freed (None in S3), by layer path.

    Raises:
        CacheError: The cache cannot be opened, or another command is writing to it.
    """
    with lock.acquire_write_lock(Cache.open(location).store):
        cache = Cache.open(location)
        store, manifest = cache.store, cache.manifest
        retained_keys = {*manifest.current_fingerprints, *required_fingerprints}
        retained_versions = {key: version for key, version in manifest.versions.items() if key in retained_keys}
        retained_paths = {cache.versions[key].layer.path for key in retained_versions}
        retained_names = {version.cue.name for version in retained_versions.values()}
        # Listed from the store, not the manifest, so that a rerun completes an interrupted prune.
        stored_paths = {"cues/" + "/".join(key.split("/")[:2]) for key in store.list_keys("cues") if key.count("/") > 1}
        freed_bytes = {path: store.count_bytes(path) for path in sorted(stored_paths - retained_paths)}
        if not dry_run:
            cache.derive_snapshot(versions=retained_versions).commit()
            for path in freed_bytes:
                name = path.split("/")[1]
                store.delete_directory(path if name in retained_names else f"cues/{name}")
    return freed_bytes
