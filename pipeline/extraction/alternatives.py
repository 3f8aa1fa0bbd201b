"""Adds alternative cue versions to a cache, for a study to compare with the current ones."""

from collections.abc import Sequence

import torch

from ...common.errors import CacheError
from ...common.progress import log
from ..cache import lock
from ..cache.cache import Cache
from ..cache.manifest import CueVersion
from .estimate import estimate_cost
from .execution import FrameSources, run_plan
from .planning import build_plan
from .workers import WorkerConfig


def add_alternatives(cache: Cache, versions: Sequence[CueVersion], device: str | torch.device | None = None) -> Cache:
    """Compute cue versions from the cached images, without making them current.

    Args:
        cache: The cache to extend.
        versions: The cue versions to add.
        device: The device that runs the specialists.

    Returns:
        The cache, with every frame of `versions`.

    Raises:
        CacheError: The cache is locked or incomplete, or has no right images for a stereo specialist.
        ResourceError: The disk has too little free space.
    """
    new_versions = {version.compute_fingerprint(cache.manifest.size): version for version in versions}
    if all(_is_complete(cache, fingerprint) for fingerprint in new_versions):
        return cache
    with lock.acquire_write_lock(cache.store):
        cache = Cache.open(cache.store.location)
        cache.require_frames(cache.source_layers, cache.list_frames())
        if any(version.stereo for version in versions) and not all(
            "right" in row.extras for row in cache.list_frames()
        ):
            raise CacheError(
                f"{cache.store} has no right images. Run `{cache.format_extract_command()}` with the stereo specialist "
                "once."
            )
        updated_cache = cache.derive_snapshot(versions=cache.manifest.versions | new_versions)
        plan, workers = build_plan(updated_cache, list(new_versions)), WorkerConfig.resolve(device)
        log.info(str(estimate_cost(plan, workers.describe(), len(cache.rows))))
        run_plan(plan, FrameSources(), workers)
        updated_cache.commit()
    return updated_cache


def _is_complete(cache: Cache, fingerprint: str) -> bool:
    return fingerprint in cache.versions and not cache.versions[fingerprint].find_missing_frames(cache.list_frames())
