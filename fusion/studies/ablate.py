"""`thirdeye ablate`: train and score each ablation variant from one cache, and compare them frame by frame."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ...common.errors import ConfigurationError
from ...common.progress import log
from ...pipeline.cache import Cache, CueVersion
from ...pipeline.extraction.alternatives import add_alternatives
from ...pipeline.extraction.cue_versions import resolve_cue_versions
from ...pipeline.extraction.workers import WorkerConfig
from ..evaluation.benchmark import Benchmark
from ..reports.tables import Ablation
from ..runs.output_checks import require_writable_outputs
from ..runs.recipe import RECIPE_REVISION, Recipe, load_recipe
from ..runs.run import RECORD_FILE, RUNS_DIRECTORY, Run
from ..training.run_directory import require_run_or_empty_directory
from ..training.train import find_finished_seeds
from .ablation_outputs import ArmRuns, list_ablation_outputs, write_ablation
from .arms import FULL_ARM, Arm, build_arms, select_arms
from .sweep import SweepPoint, build_sweep_points
from .trial_scheduling import run_pending_trials
from .trials import Trial, TrialScorer

MAX_SEEDS = 100


class _Variant(NamedTuple):
    """An arm at one point of the sweep: its complete `recipe`, its `runs` by seed, and the `Arm`'s other fields."""

    recipe: Recipe
    runs: dict[int, Run]
    specialist: tuple[str, str, Path | None] | None
    reference: str


def ablate(
    cache: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    recipe: str | os.PathLike[str] | Recipe | None = None,
    settings: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    arms: Sequence[str] = (),
    swaps: Mapping[str, str] | None = None,
    weights: Mapping[str, str | os.PathLike[str]] | None = None,
    seeds: int = 1,
    epochs: int | None = None,
    steps: int | None = None,
    split: str = "test",
    protocol: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    device: str | None = None,
) -> Ablation:
    """Train variants of a recipe from one cache, score them on the same frames, and test their differences.

    Each arm and seed is a separate run. Calling it again resumes unfinished runs and adds missing ones. The table is
    written to `out` as ablation.csv, ablation.md, ablation.tex and ablation.html, and plotted in ablation.png.

    Args:
        cache: The path or URL of the cache to train and score on.
        out: The directory for the runs and the outputs. Defaults to runs/ablate-CACHE.
        recipe: The base recipe: "default", "paper", a TOML file or a `Recipe`.
        settings: Values that override the recipe in every arm, by dotted key, as in {"loss.gradient": 0.5}.
        sweep: Values to compare, by dotted key, as in {"model.bins": [32, 64, 128]}. Each of at most 1,000
            combinations is tested against that of the first values.
        arms: The names of the arms to run, such as "no-memory", at every combination of `sweep`. Their reference arms
            are added. Defaults to all arms or, with `sweep`, to "full" and those of `swaps`.
        swaps: For each cue, a specialist that gets an arm of its own. Defaults to {"edges": "classical"}.
        weights: For each cue in `swaps`, the path of its weights.
        seeds: The number of runs per arm, from 1 to 100. Their seeds count up from the recipe's.
        epochs: The number of epochs per run.
        steps: The number of steps per run, instead of `epochs`.
        split: The split to score: "train", "val" or "test".
        protocol: The name of an evaluation protocol. Defaults to the first whose ground truth the cache holds.
        workers: The number of runs that train at once on this machine. Defaults to one per GPU, or one for the CPU.
        scheduler: The address of a Dask scheduler whose workers replace the local ones. They must see `cache` and
            `out` at the same paths.
        device: "cpu", "cuda", "cuda:N" or "mps". Defaults to every NVIDIA GPU, or else the CPU.

    Returns:
        The table, with one row per arm, and the paths of its files.

    Raises:
        ConfigurationError: If an arm, setting or specialist is unknown, or a value is invalid.
        CacheError: If the cache is missing, or lacks the frames to train on or to score.
        RunError: If a run's directory holds anything else, or a training diverges. The other runs finish first.
        OutputError: If an output is not writable, or would replace an edited or foreign file.
        ResourceError: If a device or the cluster is unavailable, or runs out of memory.
    """
    _validate_arguments(arms, seeds, workers)
    source_cache, worker_config = Cache.open(cache), WorkerConfig.resolve(device, workers, scheduler)
    output_directory = Path(out or RUNS_DIRECTORY / f"ablate-{source_cache.store.stem}")
    settings, frame_count = dict(settings or {}), len(source_cache.list_frames("train"))
    points = build_sweep_points(sweep or {}, settings)
    load_base_recipe = partial(
        load_recipe,
        recipe or "default",
        frame_count,
        default_revision=_read_revision(output_directory),
        epochs=epochs,
        steps=steps,
    )
    recipes = [load_base_recipe(settings=settings | point.settings) for point in points]
    if (revision := recipes[0].revision) != RECIPE_REVISION and "revision" not in settings | points[0].settings:
        log.warning(
            f"{output_directory} uses revision {revision} of its recipe. For the current one, give another `out`."
        )
    _require_distinct_recipes(points, recipes)
    weight_paths = {cue: Path(path) for cue, path in (weights or {}).items()}
    variants: dict[str, _Variant] = {}
    for point, point_recipe in zip(points, recipes, strict=True):
        available_arms = build_arms(source_cache.manifest, point_recipe, swaps or {}, weight_paths)
        selected_arms = select_arms(available_arms, arms or _list_default_arms(available_arms, point, swaps or {}))
        variants |= _build_variants(selected_arms, point_recipe, point, points[0], seeds, output_directory)
    benchmark = Benchmark.from_cache(source_cache, split, protocol).with_first_protocol()
    require_writable_outputs(list_ablation_outputs(output_directory))
    for variant in variants.values():
        for run in variant.runs.values():
            require_run_or_empty_directory(run)

    specialists = dict.fromkeys(variant.specialist for variant in variants.values() if variant.specialist)
    versions = {specialist: _resolve_swap(*specialist) for specialist in specialists}
    source_cache = add_alternatives(source_cache, list(versions.values()), worker_config.local_device)
    scorer = TrialScorer(replace(benchmark, cache=source_cache))
    trials = [
        trial
        for variant in variants.values()
        for trial in _build_trials(variant, variant.specialist and versions[variant.specialist], source_cache)
    ]
    run_pending_trials(trials, scorer, worker_config)
    arm_runs = {name: ArmRuns(list(variant.runs.values()), variant.reference) for name, variant in variants.items()}
    return write_ablation(output_directory, arm_runs, scorer, str(worker_config.local_device))


def _validate_arguments(arms: Sequence[str], seeds: int, workers: int | None) -> None:
    if isinstance(arms, str):
        raise ConfigurationError(f"`arms` must be a list of names, such as [{arms!r}].")
    if not isinstance(seeds, int) or not 1 <= seeds <= MAX_SEEDS:
        raise ConfigurationError(f"`seeds` must be a number of runs from 1 to {MAX_SEEDS}, got {seeds!r}.")
    if workers is not None and workers < 1:
        raise ConfigurationError(f"`workers` must be at least 1, got {workers}.")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        raise ConfigurationError(
            "`thirdeye ablate` distributes its runs over the GPUs itself. Run it without torchrun."
        )


def _read_revision(output_directory: Path) -> int:
    """Return the recipe revision that the ablation in `output_directory` began with, so that it resumes unchanged."""
    record_paths = sorted((output_directory / FULL_ARM).glob(f"seed-*/{RECORD_FILE}"))
    return Run(record_paths[0].parent).read_record().recipe.revision if record_paths else RECIPE_REVISION


def _require_distinct_recipes(points: Sequence[SweepPoint], recipes: Sequence[Recipe]) -> None:
    labels_by_recipe: dict[str, str] = {}
    for point, recipe in zip(points, recipes, strict=True):
        label, key = " ".join(point.labels), recipe.model_dump_json()
        if key in labels_by_recipe:
            raise ConfigurationError(f"{labels_by_recipe[key]} and {label} give the same recipe. Remove one value.")
        labels_by_recipe[key] = label


def _list_default_arms(available: Mapping[str, Arm], point: SweepPoint, swaps: Mapping[str, str]) -> list[str]:
    if not point.settings:
        return list(available)
    swap_arms = [name for name, arm in available.items() if arm.specialist and arm.specialist[:2] in swaps.items()]
    return [FULL_ARM, *swap_arms]


def _format_variant_name(point: SweepPoint, arm_name: str) -> str:
    return " ".join(point.labels if point.settings and arm_name == FULL_ARM else [*point.labels, arm_name])


def _build_variants(
    arms: Mapping[str, Arm],
    recipe: Recipe,
    point: SweepPoint,
    first_point: SweepPoint,
    seed_count: int,
    output_directory: Path,
) -> dict[str, _Variant]:
    """Apply `arms` to the `recipe` of `point`. Its full arm is tested against that of `first_point`."""
    variants = {}
    for name, arm in arms.items():
        directory = output_directory / point.relative_path / name
        variants[_format_variant_name(point, name)] = _Variant(
            arm.apply_to(recipe),
            {seed: Run(directory / f"seed-{seed}") for seed in range(recipe.seed, recipe.seed + seed_count)},
            arm.specialist,
            _format_variant_name(first_point if name == FULL_ARM else point, arm.reference),
        )
    return variants


def _resolve_swap(cue: str, specialist: str, weights: Path | None) -> CueVersion:
    versions = resolve_cue_versions(None, "none", {cue: specialist}, {cue: weights} if weights else {})
    if cue not in versions:
        raise ConfigurationError(f"`swaps={ {cue: specialist}!r}` names no specialist. The arm no-{cue} omits the cue.")
    return versions[cue]


def _build_trials(variant: _Variant, swapped_version: CueVersion | None, cache: Cache) -> list[Trial]:
    cues = {}
    if swapped_version:
        cues[swapped_version.cue.name] = swapped_version.compute_fingerprint(cache.manifest.size)
    hint = "Give another `out`, or delete that run."
    finished_seeds = find_finished_seeds(cache, variant.runs, variant.recipe, cues, hint)
    return [
        Trial(run, variant.recipe.apply_changes({"seed": seed}), cues, is_trained=seed in finished_seeds)
        for seed, run in variant.runs.items()
    ]
