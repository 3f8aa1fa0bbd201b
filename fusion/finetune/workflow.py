"""The `finetune` entry point."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Unpack

from ...common.device import select_device
from ...common.errors import ConfigurationError, format_count
from ...common.progress import log
from ...pipeline.cache import Cache
from ...pipeline.extraction.config import DatasetKeywords
from ...pipeline.extraction.dataset_loading import discard_bag_frames_on_error
from ...pipeline.extraction.summary import Extracted
from ..evaluate import evaluate
from ..evaluation.scores import Evaluation
from ..runs.bundle import find_adapted_weights
from ..runs.run import Run
from ..training.depth_unit_check import check_recording_depth_unit
from . import run_directories
from .adaptation_default import should_adapt
from .duration import estimate_adaptation_minutes
from .recordings import StrPath, SurveyedRecording, apply_run_specialists, build_extraction_configs, survey_recording
from .result import FineTuned, RecordingScores, average_metrics
from .scale import score_scale_correction
from .stages import StageRunner
from .training import Training


def finetune(
    recording: StrPath | Sequence[StrPath],
    *,
    init: StrPath = "shipped",
    run: StrPath | None = None,
    cache: StrPath | None = None,
    dataset: str | None = None,
    limit: int | None = None,
    skip_bad: bool = False,
    recording_options: Mapping[StrPath, Mapping[str, Any]] | None = None,
    adapt: bool | None = None,
    refit: bool = True,
    steps: int | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
    prior: str | None = None,
    device: str | None = None,
    **dataset_keywords: Unpack[DatasetKeywords],
) -> FineTuned:
    """Extract `recording`, fine-tune `init` on it, and score both models. Each stage logs its equivalent command.

    Args:
        recording: A bag, a video, or the directory of a recording or dataset; or several, with any mix of labels.
        init: The run to start from. It may be read-only.
        run: The directory of the new run. Defaults to runs/RECORDING.
        cache: The cache's location. Defaults to store/RECORDING.zarr. Each recording needs its own.
        dataset: "recording", "folder", "kitti" or "nyu". Detected by default.
        limit: The maximum number of frames of each recording, over all splits.
        skip_bad: Exclude unreadable frames instead of raising.
        recording_options: By recording, its own values of the parameters from `cache` to `skip_bad` and of
            `dataset_keywords`, such as {"drive.mp4": {"poses": "drive.txt"}}.
        adapt: Whether to adapt the backbone after training, as `adapt` does. The run before that is RUN-frozen. None
            adapts it if all labels are from a sensor, there are no `settings`, and the estimated time is at most 15
            minutes. A resumed run keeps its choice.
        refit: Whether to continue training, after scoring, on the segments that were held out and the gaps between
            them. The scored run is then RUN-held-out. Splits that the user or the recording states stay held out.
        steps: The number of steps of the training, and of the adaptation. The default depends on the number of frames.
        seed: The training seed.
        settings: Recipe settings by dotted key, such as {"loss.gradient": 0.5}, which override the recipe. Only those
            of the loss apply to the adaptation.
        prior: A depth model, as "hf:MODEL", to cache as the `prior` cue.
        device: The device: "cpu", "cuda", "cuda:N" or "mps". Defaults to an NVIDIA GPU if there is one.
        **dataset_keywords: The dataset's options, as for `extract`, such as `labels`, `poses`, `camera` and
            `depth_scale`. They apply to every recording.

    Returns:
        The new run, and the test metrics before fine-tuning, after the scale correction alone, and after training.

    Raises:
        ConfigurationError: If an option or setting is invalid, or `prior` conflicts with `init`.
        DataError: If there is no test split, labelling fails, or a layout's default depth unit disagrees with `init`.
        CacheError: If `cache` holds frames of an unsuitable size.
        RunError: If `run` holds another training or is not a run, or `init` has no backbone to adapt.
        OutputError: If a report is not writable, or would replace an edited or foreign file.
    """
    paths = [recording] if isinstance(recording, str | os.PathLike) else list(recording)
    shared_options = {"cache": cache, "dataset": dataset, "limit": limit, "skip_bad": skip_bad, **dataset_keywords}
    configs = build_extraction_configs(paths, shared_options, recording_options or {}, device or None)
    caches = [os.fspath(config.cache) for config in configs]
    initial_run, torch_device = Run.from_name(init), select_device(device)
    initial_record = initial_run.read_record()
    if prior and "prior" in initial_record.cues:
        raise ConfigurationError(f"{initial_run.directory} has its own prior, which fine-tuning keeps. Omit `prior`.")

    # Every check that can precede extraction does, so that an error leaves the caches and the runs unchanged.
    initial_run.load_network(torch_device)  # raises if its weights are damaged or its code is not trusted
    stages = StageRunner(device)
    training = Training(initial_run, steps, seed, settings or {})
    training.build_recipe()  # raises if a setting is invalid
    named_run = Run(run) if run else None
    configs = [apply_run_specialists(config, initial_run, prior) for config in configs]
    run_directories.require_writable_reports(initial_run, caches)
    with ExitStack() as stack:
        for location in caches:
            stack.enter_context(discard_bag_frames_on_error(location))
        recordings = [survey_recording(config, initial_run, refit) for config in configs]
        refit = any(item.has_held_out_segments for item in recordings)
        for item in recordings:
            check_recording_depth_unit(item.path, item.survey, initial_run, torch_device)
        if adapt:
            minutes = estimate_adaptation_minutes(training, recordings, torch_device)
            log.info(f"After training, adaptation takes about {format_count(minutes, 'minute')} on {torch_device}.")
        elif adapt is None:
            adapt = should_adapt(training, named_run, recordings, refit, torch_device)
        if named_runs := named_run and run_directories.Runs(named_run, refit, adapt):
            run_directories.require_writable_reports(named_runs.scored, caches)
            run_directories.require_resumable(named_runs, training, recordings)
        extractions = [stages.extract(item.config) for item in recordings]
    runs = named_runs or run_directories.find_default_runs(caches, training, refit, adapt)

    current_cues = _has_changed_cues(initial_run, caches[0])
    before = [
        stages.run("eval", evaluate, run=initial_run.name, cache=item, current_cues=current_cues) for item in caches
    ]
    frozen_step = training.train_network(stages, caches, runs.frozen)
    adapted_step = training.adapt_backbone(stages, caches, runs.frozen, runs.scored) if adapt else 0
    helped = max(frozen_step, adapted_step) > 0
    scaled = score_scale_correction(initial_run, runs.scored, caches, current_cues, torch_device)
    configs = [item.config for item in recordings]
    if adapted_weights := find_adapted_weights(runs.scored) if adapted_step else {}:
        configs = [replace(config, weights={**config.weights, **adapted_weights}) for config in configs]
        for config in configs:
            stages.extract(config)
    after = [stages.run("eval", evaluate, run=runs.scored.name, cache=item) for item in caches]
    if refit and helped:
        training.train_final_run(stages, recordings, configs, runs.scored, runs.final, frozen_step)
    elif refit:
        run_directories.copy_run(runs.scored, runs.final)

    scores = list(map(_collect_scores, recordings, extractions, before, scaled, after, strict=True))
    return FineTuned(
        run=str(runs.final.directory),
        cache=caches[0],
        coverage=scores[0].coverage,
        before=average_metrics([score.before for score in scores]),
        after=average_metrics([score.after for score in scores]),
        helped=helped,
        metric=any(score.metric for score in scores),
        report=scores[0].report,
        commands=stages.commands,
        depth_scale=scores[0].depth_scale,
        depth_scale_origin=scores[0].depth_scale_origin,
        scaled=average_metrics(scaled),
        scored_run=str(runs.scored.directory),
        adapted=bool(adapted_weights),
        inherits_scale=runs.final.read_record().inherits_scale,
        recordings=scores,
    )


def _has_changed_cues(run: Run, cache: str) -> bool:
    """Return whether `run` trained on one of the current cues of `cache` in another version.

    A fingerprint changes with a specialist's source code, and with the path of a bundled ONNX description.
    """
    manifest = Cache.open(cache).manifest
    trained = {cue: version.compute_fingerprint(manifest.size) for cue, version in run.read_record().cues.items()}
    return any(trained.get(cue, fingerprint) != fingerprint for cue, fingerprint in manifest.cues.items())


def _collect_scores(
    recording: SurveyedRecording, extracted: Extracted, before: Evaluation, scaled: dict[str, float], after: Evaluation
) -> RecordingScores:
    unit = extracted.depth_unit
    return RecordingScores(
        recording=recording.path,
        cache=recording.cache,
        labels=extracted.labels,
        coverage=after.scores[0].coverage,
        before=before.scores[0].means,
        scaled=scaled,
        after=after.scores[0].means,
        metric=extracted.metric,
        report=str(after.out / "report.html"),
        depth_scale=unit.units_per_metre if unit else None,
        depth_scale_origin=unit.origin if unit else None,
    )
