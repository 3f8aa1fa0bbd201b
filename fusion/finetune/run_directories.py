"""The directories of the runs that `finetune` writes, and the checks that they can be written or resumed."""

import os
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...common.atomic_io import translate_write_errors
from ...common.errors import RunError, ThirdEyeError
from ...pipeline.cache import Cache, Store
from ...pipeline.extraction.extract import run_extraction
from ..adaptation.request import AdaptationRequest, iterate_default_directories, read_request
from ..evaluate import list_evaluation_outputs
from ..runs.leakage import get_held_out_run
from ..runs.output_checks import require_writable_outputs
from ..runs.run import Run
from ..training.record_builder import build_run_record
from ..training.run_directory import require_run_or_empty_directory
from .recordings import SurveyedRecording
from .training import Training


@dataclass(frozen=True)
class Runs:
    """The runs that one `finetune` writes. Where a stage is omitted, two of them are the same.

    Attributes:
        final: The run to use.
        refit: Whether `final` continues `scored` on the held-out frames.
        adapt: Whether `scored` continues `frozen` with an adapted backbone.
    """

    final: Run
    refit: bool
    adapt: bool

    @property
    def scored(self) -> Run:
        """The last run that trains without the held-out frames."""
        return get_held_out_run(self.final) if self.refit else self.final

    @property
    def frozen(self) -> Run:
        """The first run, which identifies the training: the others follow from it."""
        return Run(f"{os.path.normpath(self.final.directory)}-frozen") if self.adapt else self.scored

    def has_directory(self) -> bool:
        """Return whether the directory of any of the runs exists."""
        return any(run.directory.exists() for run in (self.frozen, self.scored, self.final))

    def read_frozen_request(self) -> AdaptationRequest | None:
        """Return the inputs of `frozen`, or None if it has not started.

        Raises:
            RunError: A directory is damaged, is not a run, or holds a run that does not follow from `frozen`.
        """
        for run in self.final, self.scored, self.frozen:
            if not read_request(run):
                require_run_or_empty_directory(run)
        request = _read_training_request(self.frozen)
        if self.adapt and _read_training_request(self.scored) and not (request and read_request(self.scored)):
            raise RunError(
                f"{self.scored.directory} holds a run that is not an adaptation of {self.frozen.directory}, and is "
                "never overwritten. Use another `run`, or resume it with `adapt=False`."
            )
        if _read_training_request(self.final) and not _read_training_request(self.scored):
            raise RunError(
                f"{self.final.directory} holds a run that did not start from {self.scored.directory}, and is never "
                "overwritten. Use another `run`, or resume it with `refit=False`."
            )
        return request


def _read_training_request(run: Run) -> AdaptationRequest | None:
    """Return the inputs of the adaptation in `run`, or of its training with a rank and block count of 0, or None."""
    if request := read_request(run):
        return request
    return AdaptationRequest.from_record(run.read_record(), 0, 0) if run.exists() else None


def find_default_runs(caches: Sequence[str], training: Training, refit: bool, adapt: bool) -> Runs:
    """Return the runs of the first of runs/NAME, runs/NAME-2 and so on that is unused, or that holds `training`.

    Args:
        caches: The extracted caches. The first gives NAME.
        training: The training with a frozen backbone.
        refit: As for `Runs`.
        adapt: As for `Runs`.
    """
    open_caches = list(map(Cache.open, caches))

    def is_available(runs: Runs) -> bool:
        try:
            if existing := runs.read_frozen_request():
                recipe = training.build_recipe(existing.settings.revision)
                record = build_run_record(open_caches, recipe, training.initial_run, {}, 1)
                return existing == AdaptationRequest.from_record(record, 0, 0)
        except ThirdEyeError:
            return not runs.has_directory()
        return True

    directories = iterate_default_directories(open_caches[0].store.stem)
    return next(filter(is_available, (Runs(Run(directory), refit, adapt) for directory in directories)))


def require_writable_reports(run: Run, caches: Sequence[str]) -> None:
    """Raise OutputError unless `eval` can write its report of `run` on the test split of each of `caches`."""
    for cache in caches:
        output_directory = run.get_output_directory("eval", f"{Path(cache).name.removesuffix('.zarr')}-test")
        require_writable_outputs(list_evaluation_outputs(output_directory))


def find_started_runs(
    training: Training, run: Run | None, recordings: Sequence[SurveyedRecording], refit: bool
) -> Runs | None:
    """Return the runs, with or without adaptation, in which `training` on `recordings` has started, or else None.

    Their final run is `run`. If that is None, the default directories are searched up to the first unused one.
    `refit` is as for `Runs`.
    """
    default_runs = map(Run, iterate_default_directories(Store(recordings[0].cache).stem))
    for final_run in [run] if run else default_runs:
        candidates = [Runs(final_run, refit, adapt) for adapt in (False, True)]
        if not any(runs.has_directory() for runs in candidates):
            break
        for runs in candidates:
            with suppress(ThirdEyeError):
                if (existing := runs.read_frozen_request()) and not _list_differences(existing, training, recordings):
                    return runs
    return None


def require_resumable(runs: Runs, training: Training, recordings: Sequence[SurveyedRecording]) -> None:
    """Raise RunError if `training` on `recordings`, which are not extracted yet, would reject one of `runs`."""
    if (existing := runs.read_frozen_request()) and (differences := _list_differences(existing, training, recordings)):
        raise RunError(
            f"{runs.frozen.directory} holds a run with other {' and '.join(differences)}, and is never overwritten. "
            "Use another `run`, or omit it."
        )


def _list_differences(
    existing: AdaptationRequest, training: Training, recordings: Sequence[SurveyedRecording]
) -> list[str]:
    differences = []
    if existing.settings != training.build_recipe(existing.settings.revision):
        differences.append("settings")
    if existing.starting_weights not in ("", training.initial_run.compute_weights_hash()):
        differences.append("starting weights")
    if not differences and (len(existing.frames) != len(recordings) or any(map(_is_cache_outdated, recordings))):
        differences.append("frames or cues")
    return differences


def _is_cache_outdated(recording: SurveyedRecording) -> bool:
    if not recording.survey.cache_size:
        return False
    preview = run_extraction(replace(recording.config, dry_run=True))
    cached_splits = Counter(row.split for row in Cache.open(recording.cache).list_frames())
    return bool(preview.estimate.frames) or Counter(preview.splits) != cached_splits


def copy_run(source: Run, target: Run) -> None:
    """Copy `source`, without its reports, to its sibling `target`, or raise RunError if another run is there."""
    if target.exists():
        if target.compute_weights_hash() != source.compute_weights_hash():
            raise RunError(f"{target.directory} holds another run, and is never overwritten. Use another `run`.")
        return
    staging = Path(os.path.abspath(target.directory)).with_name(f".{target.directory.name}.partial")
    with translate_write_errors(target.directory):
        shutil.copytree(source.directory, staging, ignore=shutil.ignore_patterns("eval"), dirs_exist_ok=True)
        staging.replace(target.directory)
