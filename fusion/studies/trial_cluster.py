"""Runs the trials of an ablation on a Dask cluster, one per worker at a time."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, redirect_stderr
from dataclasses import replace
from functools import partial
from pathlib import Path

from distributed import Future, KilledWorker, get_worker

from ...common.atomic_io import translate_write_errors
from ...common.errors import OutputError, ResourceError, RunError, translate_errors
from ...pipeline.extraction.cluster import connect_cluster
from ...pipeline.extraction.workers import WorkerConfig
from ..runs.run import Run
from .trials import Trial

POLL_INTERVAL_SECONDS = 0.2
# Training seeds torch's global generator and fills the device, so the threads of a worker must not train concurrently.
_TRAINING_LOCK = threading.Lock()

type TrialRunner = Callable[..., None]  # `run_trial`, with every argument bound but `trial` and `callback`


def run_trials_on_cluster(
    trials: Sequence[Trial], runner: TrialRunner, workers: WorkerConfig
) -> Iterator[tuple[Trial, str | None]]:
    """Run `trials`, and yield each as it ends, with the message of its RunError if it failed.

    Args:
        trials: The trials. The parent directory of each run is created, and receives the worker's log.
        runner: Runs one trial on a worker.
        workers: The local workers to start, or the scheduler to join.

    Raises:
        ResourceError: If the cluster is unreachable, or a trial kills its workers.
        OutputError: If a worker cannot see the run's parent directory.
    """
    pending_trials = list(trials)
    running: dict[str, tuple[Trial, Future]] = {}  # by worker address
    code_names = {name for trial in trials for name in trial.recipe.custom_code_names}
    with connect_cluster(workers, code_names) as client:
        while pending_trials or running:
            with _translate_connection_errors():
                # Polled, since workers may join or leave. Dask alone would give a worker one trial per thread.
                idle_addresses = sorted(client.nthreads().keys() - running.keys())
                for address in idle_addresses[: len(pending_trials)]:
                    trial, key = pending_trials.pop(0), f"trial-{uuid.uuid4().hex}"
                    task = partial(_run_on_worker, _prepare_trial(trial), runner, key)
                    running[address] = trial, client.submit(task, key=key, workers=[address], allow_other_workers=True)
            time.sleep(POLL_INTERVAL_SECONDS)
            for address in [address for address, (_, future) in running.items() if future.done()]:
                trial, future = running.pop(address)
                with _translate_connection_errors():
                    error = _get_trial_error(trial, future)
                yield trial, error


def _prepare_trial(trial: Trial) -> Trial:
    """Create the parent directory of the run, and return `trial` with a path that needs no working directory."""
    directory = trial.run.directory.absolute()
    with translate_write_errors(directory):
        directory.parent.mkdir(parents=True, exist_ok=True)
    return replace(trial, run=Run(directory))


def _get_trial_error(trial: Trial, future: Future) -> str | None:
    try:
        future.result()
    except RunError as error:
        return str(error)
    except KilledWorker as error:
        raise ResourceError(
            f"Dask raised KilledWorker on {trial.run.directory}, probably out of memory. Checkpoints are kept: rerun "
            "with fewer `workers`."
        ) from error
    return None


@contextmanager
def _translate_connection_errors() -> Iterator[None]:
    hint = "Checkpoints are kept: rerun."
    with translate_errors("Lost the Dask cluster", hint, (CancelledError, OSError), error_type=ResourceError):
        yield


def _run_on_worker(trial: Trial, runner: TrialRunner, key: str) -> None:
    """Run `trial` as the Dask task `key`, with its progress appended to RUN.log."""
    directory, worker = trial.run.directory, get_worker()
    if not os.path.isdir(directory.parent):
        raise OutputError(
            f"A worker on {socket.gethostname()} cannot see {directory.parent}. Set `out` to a disk that every worker "
            "mounts at the same path."
        )

    def raise_if_cancelled(*_: object) -> None:
        # Dask cannot stop a thread, so a training would otherwise outlive its client, and keep the run locked.
        if worker.state.tasks[key].state == "cancelled":
            raise CancelledError

    with _TRAINING_LOCK:
        raise_if_cancelled()
        with translate_write_errors(log_path := Path(f"{directory}.log")):
            log_file = log_path.open("a", encoding="utf-8", buffering=1)
        with log_file, redirect_stderr(log_file):
            runner(trial, callback=raise_if_cancelled)
