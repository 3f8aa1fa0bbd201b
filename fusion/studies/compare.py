"""`thirdeye compare`: score runs and other models' predictions on the frames that no run trained on."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev

from ...common.atomic_io import create_output_directory, resolve_path
from ...common.device import select_device
from ...common.errors import ConfigurationError, RunError, ThirdEyeError, format_truncated_list, translate_errors
from ...common.hashing import compute_digest
from ...pipeline.cache import Cache
from ...pipeline.media.files import make_natural_sort_key
from ..evaluate import StrPath
from ..evaluation.benchmark import Benchmark
from ..evaluation.metrics import METRIC_LABELS
from ..evaluation.predictors import FilePredictor, Predictor, RunPredictor
from ..evaluation.protocols import select_protocols
from ..evaluation.scores import Score
from ..reports.tables import Comparison, list_comparison_outputs
from ..runs.output_checks import require_writable_outputs
from ..runs.run import RECORD_FILE, RUNS_DIRECTORY, Run
from .comparison import ComparisonEntry, write_comparison
from .seed_groups import group_by_seed, name_groups


def compare(
    models: Sequence[StrPath],
    cache: StrPath | None = None,
    *,
    inverse: Sequence[StrPath] = (),
    split: str = "test",
    protocol: str | None = None,
    align: str | None = None,
    current_cues: bool = False,
    group_seeds: bool = True,
    out: StrPath | None = None,
    device: str | None = None,
) -> Comparison:
    """Score `models` on the same frames, and test each against the first.

    Each metric is compared by a two-tailed paired t-test over frames, with Holm's correction across models. A test
    frame that any run trained or validated on is excluded for all models. The table is written to `out` as
    comparison.csv, comparison.md, comparison.tex and comparison.html.

    Args:
        models: Run directories, directories of runs, pretrained models' names, or directories of ID.npy predictions
            in float metres. The first is the reference. Together with `inverse`, they must hold at least two models.
        cache: The path or URL of the cache that holds the frames. Defaults to the runs' shared training cache.
        inverse: Directories whose predictions are inverse depth. Those not in `models` are appended to it.
        split: "train", "val" or "test".
        protocol: The name of an evaluation protocol. Defaults to the first whose ground truth the cache holds.
        align: The per-image alignment of all models: "none", "median", "scale-shift" or "disparity". Defaults to
            "disparity" with `inverse`, to "median" if a run or the ground truth has no metric scale, and otherwise
            to "none".
        current_cues: Whether to use the cache's current cues instead of the versions that each run trained on.
            Swapped cues are recalibrated on training frames.
        group_seeds: Whether runs that differ only in their seed share one row, with their mean and standard deviation.
            If all models are such runs, each keeps its row, and a note gives those statistics.
        out: The output directory. Defaults to one under runs/compare/.
        device: The torch device, such as "cpu" or "cuda:1". Defaults to an NVIDIA GPU if there is one.

    Returns:
        The table, with one row per model, and the paths of its files.

    Raises:
        ConfigurationError: If a parameter is invalid, a model is missing or repeated, or `cache` cannot be inferred.
        CacheError: If the cache is missing, or lacks the frames or ground truth to score.
        RunError: If a run is incompatible with the cache's cues or image size.
        DataError: If a prediction is missing or invalid, or cannot be aligned.
        OutputError: If an output is not writable, or would replace an edited or foreign file.
    """
    if isinstance(models, str | os.PathLike) or isinstance(inverse, str | os.PathLike):
        raise ConfigurationError(
            '`models` and `inverse` must be lists of paths, as in compare(["runs/a", "runs/b"], inverse=["midas"]).'
        )
    inverse_paths, torch_device = {resolve_path(path) for path in inverse}, select_device(device)
    model_paths = {resolve_path(path) for path in models}
    directories = _resolve_model_directories(
        [*models, *(path for path in inverse if resolve_path(path) not in model_paths)]
    )
    runs = {name: Run(directory) for name, directory in directories.items() if Run(directory).exists()}
    if inverse_runs := [name for name, run in runs.items() if resolve_path(run.directory) in inverse_paths]:
        raise ConfigurationError(
            f"`inverse` takes a directory of predictions, but {inverse_runs[0]} is a run. List it among the models."
        )
    scored_cache = Cache.open(cache or _find_shared_cache(runs))
    benchmark, notes = _build_shared_benchmark(scored_cache, runs, split, protocol, align, bool(inverse))
    digest = compute_digest(
        [str(resolve_path(directory)) for directory in directories.values()], benchmark.protocols[0].describe()
    )
    suffix = ("-current-cues" if current_cues else "") + ("" if group_seeds else "-ungrouped")
    default_directory = RUNS_DIRECTORY / "compare" / f"{scored_cache.store.stem}-{split}{suffix}-{digest[:6]}"
    path_stem = Path(out or default_directory, "comparison")
    require_writable_outputs(list_comparison_outputs(path_stem))

    # Every predictor is built before any is scored, so that a missing cue or file fails early.
    predictors: dict[str, Predictor] = {}
    for name, directory in directories.items():
        if name in runs:
            with translate_errors(f"Cannot score {name}", "", ThirdEyeError, error_type=RunError):
                predictors[name] = RunPredictor.from_run(
                    runs[name], scored_cache, benchmark.labelled_rows, current_cues, device=torch_device
                )
            notes[name] += benchmark.describe_transfer(runs[name].read_record(), predictors[name].fingerprints)
            notes[name] += [swap.note for swap in predictors[name].swaps.values()]
        else:
            predictors[name] = FilePredictor(
                directory, benchmark.labelled_rows, resolve_path(directory) in inverse_paths
            )
    create_output_directory(path_stem.parent)
    records = {name: run.read_record() for name, run in runs.items()}
    scores = {name: benchmark.score(predictor)[0] for name, predictor in predictors.items()}
    single_models = [[name] for name in directories]
    groups = group_by_seed(list(directories), records) if group_seeds else single_models
    seed_notes = [_describe_seed_variance(list(scores.values()))] if len(groups) == 1 else []
    named_groups = name_groups(single_models if seed_notes else groups, directories)
    reference, entries = next(iter(named_groups)), {}
    for label, group in named_groups.items():
        group_scores = [scores[name] for name in group]
        entries[label] = ComparisonEntry(group_scores, predictors[group[0]], records.get(group[0]), reference)
        if len(group) > 1:
            seed_notes.append(f"The row {label} is the mean of {', '.join(group)}, which differ only in their seed.")
    benchmark = replace(benchmark, notes=_group_notes(notes) + benchmark.notes + seed_notes)
    return write_comparison(path_stem, "model", entries, benchmark)


def _describe_seed_variance(scores: Sequence[Score]) -> str:
    summaries = []
    for key in scores[0].protocol.headline_metrics:
        means = [score.means[key] for score in scores]
        summaries.append(f"{METRIC_LABELS[key]} {fmean(means):.4f} ({stdev(means):.4f})")
    return f"The runs differ only in their seed. Mean (SD) over seeds: {', '.join(summaries)}."


def _expand_run_directories(model: StrPath) -> list[Run]:
    """Return the runs under the directory `model`, or else `model` itself, which need not be a run."""
    run = Run.from_name(Path(model))
    record_paths = [] if run.exists() else run.directory.rglob(RECORD_FILE)
    return [Run(path.parent) for path in sorted(record_paths, key=lambda path: make_natural_sort_key(str(path)))] or [
        run
    ]


def _group_notes(notes: dict[str, list[str]]) -> list[str]:
    """Return each distinct note, prefixed with the names of the runs that it applies to."""
    distinct = dict.fromkeys(note for run_notes in notes.values() for note in run_notes)
    return [f"{', '.join(name for name, run_notes in notes.items() if note in run_notes)}: {note}" for note in distinct]


def _resolve_model_directories(models: Sequence[StrPath]) -> dict[str, Path]:
    """Return each model's directory, keyed by its base name if those are distinct, or else by its path."""
    runs = [run for model in models for run in _expand_run_directories(model)]
    if len(runs) < 2:
        raise ConfigurationError(
            f"A comparison requires two or more models, got {len(runs)}. `thirdeye eval` scores one."
        )
    paths = [resolve_path(run.directory) for run in runs]
    for run, path in zip(runs, paths, strict=True):
        if not os.path.isdir(run.directory):
            raise ConfigurationError(
                f"Directory not found: {run.directory}. A model must be a run directory with a {RECORD_FILE}, a "
                "directory of predictions, or 'shipped'."
            )
        if paths.count(path) > 1:
            raise ConfigurationError(f"{run.name} is listed twice. List each model once.")
    names = [os.path.basename(os.path.abspath(run.directory)) for run in runs]
    names = names if len(set(names)) == len(names) else [run.name for run in runs]
    return {name: run.directory for name, run in zip(names, runs, strict=True)}


def _find_shared_cache(runs: dict[str, Run]) -> str:
    caches = sorted({run.resolve_training_cache() for run in runs.values() if not run.is_pretrained})
    if not caches:
        raise ConfigurationError("`cache` is required because no model is a run with a training cache.")
    if len(caches) > 1:
        raise ConfigurationError(
            f"`cache` is required because the runs trained on different caches: {format_truncated_list(caches)}."
        )
    return caches[0]


def _build_shared_benchmark(
    cache: Cache, runs: dict[str, Run], split: str, protocol: str | None, align: str | None, inverse: bool
) -> tuple[Benchmark, dict[str, list[str]]]:
    """Return a single-protocol benchmark of the frames that leaked into none of `runs`, and each run's notes."""
    notes, notes_by_run = [], {}
    if inverse and not align:
        align = "disparity"
        notes.append("Inverse depth has unknown scale and shift, so every model is aligned in inverse depth.")
    if not align and not all(run.read_record().metric_sources for run in runs.values()):
        align = "median"
    full_benchmark = Benchmark.from_cache(cache, split, protocol, align)
    rows = full_benchmark.rows
    for name, run in runs.items():
        run_benchmark = Benchmark.from_cache(cache, split, protocol, align, run)
        unseen_slots = {row.slot for row in run_benchmark.rows}
        rows = [row for row in rows if row.slot in unseen_slots]
        notes_by_run[name] = run_benchmark.notes
    if not rows:
        raise ConfigurationError(
            f"Together, {format_truncated_list(list(runs))} trained or validated on every {split} frame of "
            f"{cache.store}. Compare them on other frames."
        )
    if len(rows) < len(full_benchmark.rows):
        notes.append("A frame that is excluded for one model is excluded for all.")
    protocols = select_protocols(cache, rows, split, protocol, align)[:1]
    return replace(full_benchmark, rows=rows, protocols=protocols, notes=notes), notes_by_run
