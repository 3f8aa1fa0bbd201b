"""`thirdeye eval`: select the frames and the predictor, score it, and write the results."""

import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ..common.atomic_io import resolve_path
from ..common.errors import ConfigurationError, format_frame_ids
from ..common.progress import log
from ..pipeline.cache import Cache
from .data.loader import iterate_eval_batches
from .evaluation.benchmark import Benchmark
from .evaluation.cost import measure_frame_cost
from .evaluation.predictors import FilePredictor, MeanDepthPredictor, Predictor, PriorPredictor, RunPredictor
from .evaluation.saved_predictions import PredictionWriter
from .evaluation.scores import Evaluation, Score
from .runs.output_checks import require_writable_outputs
from .runs.run import CHECKPOINT_FILE, RUNS_DIRECTORY, Run
from .sparse_depth.patterns import Pattern

StrPath = str | os.PathLike[str]


def list_evaluation_outputs(output_directory: Path) -> list[Path]:
    """Return the files that `evaluate` writes to `output_directory`."""
    return [output_directory / "scores.csv", output_directory / "report.html"]


def evaluate(
    run: StrPath | None = None,
    cache: StrPath | None = None,
    *,
    predictions: StrPath | None = None,
    inverse: bool = False,
    protocol: str | None = None,
    align: str | None = None,
    split: str = "test",
    current_cues: bool = False,
    noise: Sequence[str] = (),
    mirror: bool = False,
    save_predictions: bool = False,
    sparse_depth: str | Sequence[str] = (),
    baseline: bool = False,
    cost: bool = False,
    out: StrPath | None = None,
    device: str | None = None,
) -> Evaluation:
    """Score `run` on `split` of `cache`, and write scores.csv and report.html to `out`.

    Test frames that the run trained or validated on are excluded, and are named in the result's `notes`.

    Args:
        run: A run directory or a pretrained model's name. Defaults to the latest run under runs/.
        cache: The path or URL of the cache that holds the frames. Defaults to the run's training cache.
        predictions: A directory of another model's ID.npy files, in float metres, to score instead of a run. Requires
            `cache`, and excludes `run`, `current_cues`, `noise`, `mirror`, `save_predictions` and `cost`.
        inverse: Whether `predictions` holds inverse depth.
        protocol: The name of an evaluation protocol, such as "eigen-652". Defaults to every protocol whose ground
            truth the cache holds.
        align: The per-image alignment: "none", "median", "scale-shift" or "disparity". Defaults to "disparity" with
            `inverse`, to "median" if the run or the ground truth has no metric scale, and otherwise to "none".
        split: "train", "val" or "test".
        current_cues: Whether to use the cache's current cues instead of the versions that the run trained on.
            Swapped cues are recalibrated on training frames.
        noise: The names of the cues to replace with noise.
        mirror: Whether to average the depth predicted for each image and for its mirror image.
        save_predictions: Whether to also write each frame's depth to `out`/predictions/ID.npy, as float32 metres at
            the size of its ground truth, before alignment and clamping.
        sparse_depth: One or more patterns of measured points to fuse with the run's depth: "random:N" or "lines:N"
            from the ground truth, or "lidar". Each gets its own scores. It excludes `predictions`, `align`, `mirror`
            and `baseline`.
        baseline: Whether to also score the mean depth map of the training frames.
        cost: Whether to also measure parameters, FLOPs, memory and latency. This loads the specialists.
        out: The output directory. Defaults to RUN/eval/CACHE-SPLIT, or to a directory under runs/predictions/ for a
            read-only run or for `predictions`.
        device: The torch device, such as "cpu" or "cuda:1". Defaults to an NVIDIA GPU if there is one.

    Returns:
        The scores under each protocol. `scores[0].means` holds the headline metrics.

    Raises:
        ConfigurationError: If a parameter is invalid or conflicts with another.
        CacheError: If the cache is missing, or lacks the frames, cues or ground truth to score.
        RunError: If the run is missing, or is incompatible with the cache's cues or image size.
        DataError: If a prediction is missing or invalid, or cannot be aligned.
        OutputError: If an output is not writable, or would replace an edited or foreign file.
    """
    if predictions and (run or current_cues or noise or mirror or save_predictions or cost):
        raise ConfigurationError(
            "`predictions` excludes `run`, `current_cues`, `noise`, `mirror`, `save_predictions` and `cost`."
        )
    if predictions and not cache:
        raise ConfigurationError("`predictions` requires `cache`, which holds the ground truth.")
    if inverse and not predictions:
        raise ConfigurationError("`inverse=True` requires `predictions`, whose files it describes.")
    pattern_names = [sparse_depth] if isinstance(sparse_depth, str) else sparse_depth or []
    patterns = list(dict.fromkeys(map(Pattern.parse, pattern_names)))
    if patterns and (predictions or align or mirror or baseline):
        raise ConfigurationError("`sparse_depth` excludes `predictions`, `align`, `mirror` and `baseline`.")
    if len(patterns) > 1 and save_predictions:
        raise ConfigurationError(f"`save_predictions` requires one pattern of `sparse_depth`, got {len(patterns)}.")
    align = align or ("disparity" if inverse else None)
    scored_run = None if predictions else Run.from_name(run)
    scored_cache = Cache.open(cache or (scored_run.resolve_training_cache() if scored_run else ""))
    subject = Path(scored_run.name if scored_run else predictions or "")

    suffixes = [
        "current-cues" if current_cues else "",
        *(f"noise-{cue}" for cue in noise),
        "mirror" if mirror else "",
        *(str(pattern).replace(":", "") for pattern in patterns),
        protocol,
        align,
    ]
    directory_name = "-".join(filter(None, [scored_cache.store.stem, split, *suffixes]))
    if out:
        output_directory = Path(out)
    elif scored_run:
        output_directory = scored_run.get_output_directory("eval", directory_name)
    else:
        output_directory = RUNS_DIRECTORY / "predictions" / resolve_path(subject).name / directory_name
    require_writable_outputs(list_evaluation_outputs(output_directory))

    benchmark = Benchmark.from_cache(scored_cache, split, protocol, align, scored_run)
    notes, costs = list(benchmark.notes), {}
    writer = PredictionWriter(output_directory / "predictions", benchmark.labelled_rows) if save_predictions else None
    predictor: Predictor
    if scored_run:
        predictor = RunPredictor.from_run(
            scored_run, scored_cache, benchmark.labelled_rows, current_cues, noise, device
        )
        notes += benchmark.describe_transfer(scored_run.read_record(), predictor.fingerprints)
        notes += [swap.note for swap in predictor.swaps.values()]
        if cost:
            (batch,) = iterate_eval_batches(predictor.reader, benchmark.labelled_rows[:1], predictor.device, 1)
            costs = measure_frame_cost(scored_run, batch)
            if predictor.swaps:
                notes.append("The cost is measured with the specialists that the run trained on.")
        if mirror:
            predictor = predictor.with_mirror_averaging(scored_cache, benchmark.labelled_rows)
            notes.append(predictor.describe_mirror_averaging() + (" The cost is that of one pass." if cost else ""))
    else:
        predictor = FilePredictor(subject, benchmark.labelled_rows, inverse)

    on_prediction = writer.save_prediction if writer else None
    if patterns:
        from .sparse_depth.evaluation import SparseDepthPredictor  # imported lazily: it loads SciPy

        assert scored_run and isinstance(predictor, RunPredictor)
        predictor = SparseDepthPredictor(scored_run, predictor, benchmark, patterns)
        scores = predictor.score(on_prediction)
    else:
        scores = benchmark.score(predictor, on_prediction)
    if baseline:
        for score, baseline_score in zip(scores, benchmark.score(MeanDepthPredictor(scored_cache)), strict=True):
            score.baseline = baseline_score.means
    if scored_run and not patterns:
        _add_prior_scores(scores, benchmark, predictor)
    for score in scores:
        for reason, frame_ids in score.exclusions.items():
            log.warning(f"Excluded from {score.protocol.name}, {reason}: {format_frame_ids(frame_ids)}.")

    result = Evaluation(
        subject=str(subject),
        cache=str(scored_cache.store),
        split=split,
        fingerprints=dict(predictor.fingerprints),
        noise=list(noise),
        scores=scores,
        out=output_directory,
        notes=notes,
        cost=costs,
        swaps={cue: asdict(swap) for cue, swap in predictor.swaps.items()},
        mirror=mirror,
        predictions=writer.directory if writer else None,
    )
    from .reports.evaluation import write_report  # imported lazily: so that errors are raised before matplotlib loads

    history = (
        scored_run.load_tensors(CHECKPOINT_FILE)[1]["history"]
        if scored_run and (scored_run.directory / CHECKPOINT_FILE).exists()
        else {}
    )
    require_writable_outputs(list_evaluation_outputs(output_directory))  # a file may have been edited during scoring
    write_report(result, scored_cache, predictor, history)
    return result


def _add_prior_scores(scores: list[Score], benchmark: Benchmark, predictor: Predictor) -> None:
    """Score the run's prior, or else the cache's. An inverse prior must be aligned, so the run is aligned too."""
    cache = benchmark.cache
    fingerprint = predictor.fingerprints.get("prior") or cache.manifest.cues.get("prior")
    if not fingerprint or not cache.manifest.versions[fingerprint].cue.prior:
        return
    if cache.versions[fingerprint].find_missing_frames(benchmark.labelled_rows):
        return
    prior = PriorPredictor(cache, benchmark.labelled_rows, fingerprint)
    prior_benchmark = benchmark.with_disparity_alignment() if prior.inverse else benchmark
    for score, prior_score in zip(scores, prior_benchmark.score(prior), strict=True):
        score.prior = prior_score.means
    if prior_benchmark.protocols != benchmark.protocols:
        for score, aligned_score in zip(scores, prior_benchmark.score(predictor), strict=True):
            score.aligned = aligned_score.means
