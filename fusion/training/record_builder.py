"""Build the run record (run.json) that describes a requested training."""

import os
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from ... import __version__
from ...common.atomic_io import resolve_path
from ...common.errors import CacheError, ConfigurationError
from ...common.plugins import hash_source, import_code, read_source
from ...pipeline.cache import Cache, CueVersion
from ..model.network import select_guide
from ..runs.input_geometry import TrainingCamera
from ..runs.recipe import Recipe
from ..runs.run import Run, RunRecord, TrainingCache, TrainingEnvironment


def build_run_record(
    caches: Sequence[Cache],
    recipe: Recipe,
    initial_run: Run | None,
    cue_overrides: Mapping[str, str],
    process_count: int,
) -> RunRecord:
    """Return the record of a training that has not started.

    Args:
        caches: The caches to train on.
        recipe: The complete recipe.
        initial_run: The run whose weights it starts from, if any.
        cue_overrides: Fingerprints by cue name, in addition to or in place of the caches' current ones.
        process_count: The number of training processes.

    Raises:
        ConfigurationError: If the recipe omits a cue that the first cache lacks.
        CacheError: If a cache has no training frames, or the caches' cues differ.
    """
    store, manifest = caches[0].store, caches[0].manifest
    if unknown_cues := [cue for cue in recipe.without if cue not in manifest.cues]:
        raise ConfigurationError(f"{store} has no cue {unknown_cues[0]!r} to omit. It has {', '.join(manifest.cues)}.")
    first_source, *other_sources = (_describe_cache(cache, recipe, cue_overrides) for cache in caches)
    cues = {cue: manifest.versions[key] for cue, key in first_source.fingerprints.items()}
    for other in other_sources:
        expected = {cue: version.compute_fingerprint(other.size) for cue, version in cues.items()}
        if differing := sorted({cue for cue, _ in expected.items() ^ other.fingerprints.items()}):
            raise CacheError(
                f"{other.cache} and {store} differ in {', '.join(differing)}. Extract both with the same specialists, "
                "or omit those cues with `without`."
            )
    init = None
    if initial_run:
        init = initial_run.name if initial_run.is_pretrained else str(resolve_path(initial_run.directory))
    return RunRecord(
        **dict(first_source),
        recipe=recipe,
        init=init,
        init_hash=initial_run.compute_weights_hash() if initial_run else "",
        others=tuple(other_sources),
        cues=cues,
        steps=0,
        code={name: hash_source(read_source(import_code(name))) for name in recipe.custom_code_names},
        processes=process_count,
        guide=_select_training_guide(cues, recipe, initial_run),
    )


def require_input_cues(record: RunRecord) -> None:
    """Raise CacheError if `record` lacks a cue that its recipe's `input_cues` names."""
    if missing_cues := [
        cue for cue in record.recipe.select_cues(record.recipe.input_cues or ()) if cue not in record.cues
    ]:
        raise CacheError(
            f"{record.cache} has no cue {missing_cues[0]!r}, which the recipe's input_cues names. Extract it, or "
            "remove it from input_cues."
        )


def update_cache_locations(record: RunRecord, caches: Sequence[Cache], run: Run) -> RunRecord:
    """Return `record` with the current location of each of `caches`, both absolute and relative to `run`."""
    locations = []
    for cache in caches:
        relative_path = ""
        if not cache.store.is_remote:
            with suppress(ValueError):  # Windows has no relative path between drives
                relative_path = Path(os.path.relpath(cache.store.location, resolve_path(run.directory))).as_posix()
        locations.append({"cache": cache.store.location, "relative_cache": relative_path})
    other_sources = (
        other.model_copy(update=location) for other, location in zip(record.others, locations[1:], strict=True)
    )
    return record.model_copy(update={**locations[0], "others": tuple(other_sources)})


def add_environment(record: RunRecord, device: torch.device) -> RunRecord:
    """Return `record` with the installed versions and `device` among its environments."""
    environment = TrainingEnvironment(
        thirdeye=__version__,
        torch=str(torch.__version__),
        device=device.type,
        device_name=torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
    )
    return record.model_copy(update={"environments": tuple(dict.fromkeys([*record.environments, environment]))})


def _describe_cache(cache: Cache, recipe: Recipe, cue_overrides: Mapping[str, str]) -> TrainingCache:
    manifest = cache.manifest
    if not (rows := [row for row in cache.list_frames("train") if all(row.source_size)]):
        raise CacheError(
            f"{cache.store} has no training frames. Add some to the dataset, or list some with "
            f"`{cache.format_extract_command()} --split-file train=FILE`."
        )
    available = {**manifest.cues, **cue_overrides}
    input_cues = {*recipe.select_cues(available), *(cue for cue in cue_overrides if cue not in recipe.without)}
    fingerprints = {cue: available[cue] for cue in sorted(input_cues)}
    mirrored = manifest.mirrored if recipe.augment.mirror else {}
    return TrainingCache(
        cache=cache.store.location,
        dataset=manifest.dataset,
        size=manifest.size,
        content=cache.compute_training_digest(),
        fingerprints=fingerprints,
        mirrored={cue: key for cue, key in mirrored.items() if fingerprints.get(cue) == manifest.cues[cue]},
        label_fingerprints={cue: available[cue] for cue in recipe.label_cues if cue in available.keys() - input_cues},
        camera=TrainingCamera.from_frames(rows, manifest.size),
    )


def _select_training_guide(cues: Mapping[str, CueVersion], recipe: Recipe, initial_run: Run | None) -> str:
    """With `keep_start`, the starting weights may be the result, so they keep the guide that they trained with."""
    if initial_run and recipe.keep_start and (guide := initial_run.read_record().get_guide()) in ("image", *cues):
        return guide
    return select_guide([version.cue for version in cues.values()])
