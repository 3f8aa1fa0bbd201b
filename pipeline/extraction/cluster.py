"""The Dask cluster that runs the jobs: a local one on loopback, or an external one."""

import asyncio
import logging
import os
import pkgutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import dask
from dask.system import CPU_COUNT
from distributed import Client, KilledWorker, Nanny, Scheduler, SpecCluster, Worker, as_completed

from ... import __version__
from ...common.errors import ResourceError, summarize_exception, translate_errors
from ...common.progress import log
from . import main_module, shard_task
from .inference import get_inference_engine
from .workers import WorkerConfig

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_LOOPBACK_OPTIONS = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0", "dashboard": False}
_DASK_CONFIG = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.low-level-log-length": 100,
    "distributed.admin.tick.interval": "1s",  # this and the next setting only feed the disabled dashboard
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.worker.daemon": False,  # allows a specialist to start subprocesses
}


def build_worker_specs(workers: WorkerConfig, core_count: int) -> dict[int, dict[str, Any]]:
    """Return the SpecCluster specification of `workers` on a machine with `core_count` cores."""
    # One thread drives the device while the others decode and write. Saturating a GPU takes one thread per core.
    thread_count = 2 if workers.device == "cpu" else min(max(core_count // workers.count, 2), 16)
    options = {**_LOOPBACK_OPTIONS, "nthreads": thread_count, "memory_limit": 0, "silence_logs": logging.CRITICAL}
    if workers.count == 1:  # in-process, which avoids a second import of torch
        return {0: {"cls": Worker, "options": options}}
    # A terminal sends SIGINT to the whole process group. The client stops its workers, so they print no traceback.
    options["preload"] = ["import signal\nsignal.signal(signal.SIGINT, signal.SIG_IGN)"]
    overrides = [{"env": {"CUDA_VISIBLE_DEVICES": gpu}} for gpu in workers.gpus] or [{}] * workers.count
    return {index: {"cls": Nanny, "options": options | override} for index, override in enumerate(overrides)}


@contextmanager
def _restore_environment() -> Iterator[None]:
    """Undo changes to os.environ on exit. Dask's nanny sets thread counts there, which would slow later training."""
    original = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


@contextmanager
def connect_cluster(workers: WorkerConfig, specialist_names: Iterable[str] = ()) -> Iterator[Client]:
    """Start or join the cluster of `workers`, and yield its client.

    Args:
        workers: The local workers to start, or the external scheduler to join.
        specialist_names: The names of the specialists that the workers will load.

    Raises:
        ResourceError: The scheduler is unreachable, or a worker has another version of ThirdEye.
    """
    with ExitStack() as stack:
        dask_log = logging.getLogger("distributed")
        stack.callback(dask_log.setLevel, dask_log.level)
        dask_log.setLevel(logging.CRITICAL + 1)  # _get_job_result reports failures as one message
        stop_event = get_inference_engine().stop_event
        stop_event.clear()
        if workers.scheduler:
            client = stack.enter_context(_connect_scheduler(workers.scheduler))
            _check_versions(client)
        else:
            thread_limits = dict.fromkeys(_THREAD_VARIABLES, str(max(CPU_COUNT // workers.count, 1)))
            stack.enter_context(_restore_environment())
            stack.enter_context(main_module.suppress_main_reimport())
            stack.enter_context(dask.config.set(_DASK_CONFIG | {"distributed.nanny.pre-spawn-environ": thread_limits}))
            specs = build_worker_specs(workers, CPU_COUNT)
            cluster = stack.enter_context(SpecCluster(specs, {"cls": Scheduler, "options": _LOOPBACK_OPTIONS}))
            client = stack.enter_context(Client(cluster, set_as_default=False))
            stack.callback(stop_event.set)
            if workers.count > 1:
                main_module.send_specialists(client, specialist_names)
        client.loop.asyncio_loop.set_exception_handler(_report_unless_timeout)
        yield client


def _report_unless_timeout(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Report the unhandled error of `context`, except a timeout. Dask's can expire unawaited at shutdown."""
    if not isinstance(context.get("exception"), TimeoutError):
        loop.default_exception_handler(context)


def _connect_scheduler(address: str) -> Client:
    with translate_errors(
        f"Cannot reach a Dask scheduler at {address}", "Start it, or omit `scheduler`.", error_type=ResourceError
    ):
        client = Client(address, timeout=10, set_as_default=False)
    if not client.nthreads():
        log.info(f"Waiting for a worker to join {address}.")
        client.wait_for_workers(1)
    return client


def _check_versions(client: Client) -> None:
    # Queried with a standard-library function, since another version of ThirdEye may lack any function of this one.
    versions = client.run(pkgutil.resolve_name, "thirdeye:__version__", on_error="return")
    for worker, version in versions.items():
        if version != __version__ and not isinstance(version, OSError):  # OSError: the worker has disconnected
            installed = f"ThirdEye {version}" if isinstance(version, str) else "no ThirdEye"
            raise ResourceError(
                f"The worker {worker} has {installed}, but the client has {__version__}. Install the same version on "
                "all."
            )


def _get_job_result(future: Any) -> shard_task.JobResult:
    try:
        result = future.result()
    except KilledWorker as error:
        raise ResourceError(
            "Dask raised KilledWorker on one shard, probably out of memory. Finished shards are kept: rerun with "
            "fewer `workers`."
        ) from error
    except (CancelledError, OSError) as error:
        raise ResourceError(
            f"Lost the connection to the Dask cluster ({summarize_exception(error)}). Finished shards are kept: rerun."
        ) from error
    if result.error:
        raise result.error_type(result.error)
    return result


def _submit_task(client: Client, task: partial, **restrictions: Any) -> Any:
    # Submitted as a partial, so that Dask does not traverse the job in search of nested tasks.
    return client.submit(task, key=f"{task.func.__name__}-{uuid.uuid4().hex}", **restrictions)


def prepare_workers(client: Client, job: shard_task.Job, fingerprints: list[str]) -> list[str]:
    """Have every worker load the specialists and check its mounts, so that errors surface before any shard is written.

    Args:
        client: The cluster's client.
        job: Any job of the extraction, for its dataset and cache.
        fingerprints: The cue versions to load.

    Returns:
        The description of each worker's device.
    """
    task = partial(shard_task.prepare_worker, job, fingerprints)
    futures = [_submit_task(client, task, workers=[worker], allow_other_workers=True) for worker in client.nthreads()]
    return [_get_job_result(future).device for future in futures]


def run_artifact_tasks(client: Client, tasks: Mapping[str, Callable[[], bytes]]) -> Iterator[tuple[str, bytes]]:
    """Run a labeller's `tasks` on `client`, and yield the key and the result of each as it completes."""
    keys = {_submit_task(client, partial(shard_task.compute_artifact, task)): key for key, task in tasks.items()}
    for future in as_completed(list(keys), loop=client.loop):
        yield keys.pop(future), _get_job_result(future).artifact


def run_jobs(client: Client, jobs: Iterable[shard_task.Job]) -> Iterator[tuple[shard_task.Job, shard_task.JobResult]]:
    """Run `jobs` on `client`, and yield each with its result as it completes.

    At most two jobs per thread are submitted at a time, so memory does not grow with the dataset.
    """
    pending_jobs, completed_futures = iter(jobs), as_completed(loop=client.loop)
    running_jobs: dict[Any, shard_task.Job] = {}

    def submit_jobs() -> None:
        max_running = 2 * max(sum(client.nthreads().values()), 1)  # workers may join or leave
        for job in islice(pending_jobs, max(max_running - len(running_jobs), 0)):
            future = _submit_task(client, partial(shard_task.write_shard, job))
            running_jobs[future] = job
            completed_futures.add(future)

    submit_jobs()
    for future in completed_futures:
        yield running_jobs.pop(future), _get_job_result(future)
        submit_jobs()
