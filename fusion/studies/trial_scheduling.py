"""Runs the unfinished trials of an ablation, in this process or on a cluster."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from ...common.errors import RunError, format_count, format_truncated_list
from ...common.progress import log
from ...pipeline.extraction.workers import WorkerConfig
from .trials import Trial, TrialScorer, run_trial


def run_pending_trials(trials: Sequence[Trial], scorer: TrialScorer, workers: WorkerConfig) -> None:
    """Run, on `workers`, each of `trials` for which `scorer` has no stored score.

    Raises:
        RunError: If a trial failed, as when one value of a sweep diverges. The others finish first.
    """
    if not (pending_trials := [trial for trial in trials if not (trial.is_trained and scorer.load_score(trial.run))]):
        log.info("Every run has already finished.")
        return
    benchmark, finished_count = scorer.benchmark, len(trials) - len(pending_trials)
    runner = partial(
        run_trial,
        cache=benchmark.cache.store.location,
        split=benchmark.split,
        protocol=benchmark.protocols[0].name,
        device=workers.device,
    )
    worker_count = min(workers.count, len(pending_trials))
    if workers.scheduler or worker_count > 1:
        from .trial_cluster import run_trials_on_cluster  # imported lazily: one worker needs no Dask

        workers = replace(workers, count=worker_count, gpus=workers.gpus[:worker_count])
        log.info(
            f"Training {format_count(len(pending_trials), 'run')} on {workers.describe()}. Each logs its progress "
            f"beside its directory, as in {pending_trials[0].run.directory}.log."
        )
        outcomes = run_trials_on_cluster(pending_trials, runner, workers)
    else:
        outcomes = _run_trials_in_process(pending_trials, runner)
    errors = {}
    for trial, error in outcomes:
        if error:
            errors[str(trial.run.directory)] = error
            log.warning(f"{trial.run.directory} failed.")
        else:
            finished_count += 1
            log.info(f"Finished {trial.run.directory} ({finished_count} of {len(trials)}).")
    if errors:
        raise RunError(
            f"{len(errors)} of {format_count(len(trials), 'run')} failed ({format_truncated_list(list(errors), 3)}), "
            f"so no table was written. The others are kept. {next(iter(errors.values()))}"
        )


def _run_trials_in_process(
    trials: Sequence[Trial], runner: Callable[[Trial], None]
) -> Iterator[tuple[Trial, str | None]]:
    for trial in trials:
        try:
            runner(trial)
        except RunError as error:
            yield trial, str(error)  # its traceback would keep the training's tensors on the device
        else:
            yield trial, None
