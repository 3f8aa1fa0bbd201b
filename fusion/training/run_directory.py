"""Select the directory of a training: the one where it has already started, or an empty one."""

import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from ...common.errors import RunError, ThirdEyeError
from ...common.progress import log
from ...pipeline.cache import Cache
from ..runs import bundle
from ..runs.bundle import bundle_specialists
from ..runs.leakage import FRAME_HASHES_FILE, SeenImages
from ..runs.network_snapshot import SNAPSHOT_DIRECTORY, save_network_snapshot
from ..runs.output_checks import is_writable_directory
from ..runs.run import BEST_WEIGHTS_FILE, CHECKPOINT_FILE, RECORD_FILE, RUNS_DIRECTORY, Run, RunRecord
from . import tensorboard_log

LOCK_FILE = ".lock"

# Returns the requested record, given the number of processes and the default revision of the recipe.
type RecordBuilder = Callable[[int, int], RunRecord]


def _list_differences(existing: RunRecord, requested: RunRecord, build_record: RecordBuilder) -> list[str]:
    """Return the labels of the properties that differ. A run keeps its batch size and its recipe's revision."""
    if (existing.processes, existing.recipe.revision) != (requested.processes, requested.recipe.revision):
        requested = build_record(existing.processes, existing.recipe.revision)

    def get_properties(record: RunRecord) -> dict[str, object]:
        return {
            "settings": record.recipe,
            "code": record.code,
            "starting weights": record.init_hash if existing.init_hash else record.init,
            "frames": [source.content for source in record.sources],
            "depth range": [source.dataset for source in record.sources],
            "cues": [(source.fingerprints, source.mirrored, source.label_fingerprints) for source in record.sources],
        }

    return [label for label, value in get_properties(existing).items() if value != get_properties(requested)[label]]


def _is_empty(run: Run) -> bool:
    generated_names = {LOCK_FILE, f".{RECORD_FILE}.partial"}
    return not run.directory.exists() or (
        run.directory.is_dir() and {path.name for path in run.directory.iterdir()} <= generated_names
    )


def require_run_or_empty_directory(run: Run) -> None:
    """Raise RunError unless the directory of `run` holds a run, or is empty and writable."""
    if run.exists():
        return
    if not _is_empty(run):
        raise RunError(
            f"{run.directory} exists and is not a run, so it is not modified. Move it, or give another path."
        )
    if not is_writable_directory(run.directory):
        raise RunError(f"Cannot write to {run.directory}. Change its permissions, or give another path.")


def find_run_directory(
    named_run: Run | None, requested: RunRecord, build_record: RecordBuilder, stem: str, conflict_hint: str = ""
) -> tuple[Run, RunRecord | None]:
    """Return the run to train in, and its record if this training has already started there.

    Args:
        named_run: The run that the user named, or None to select one under runs/.
        requested: The record of the requested training.
        build_record: Returns the requested record for an existing run's process count and recipe revision.
        stem: The name of a default directory, before any numeric suffix.
        conflict_hint: The fix that the error gives if `named_run` holds another training. By default, that of `train`.

    Raises:
        RunError: If `named_run` holds another training, or is not a run.
    """
    if named_run is None:
        for path in sorted(RUNS_DIRECTORY.glob(f"*/{RECORD_FILE}")):
            if path.parent.name.startswith(stem) and (
                existing := _load_matching_record(Run(path.parent), requested, build_record)
            ):
                return Run(path.parent), existing
        candidates = (
            Run(RUNS_DIRECTORY / (stem if number == 1 else f"{stem}-{number}")) for number in itertools.count(1)
        )
        return next(filter(_is_empty, candidates)), None
    require_run_or_empty_directory(named_run)
    if not named_run.exists():
        return named_run, None
    existing = named_run.read_record()
    differences = _list_differences(existing, requested, build_record)
    if differences == ["cues"] and not existing.finished:
        log.warning(f"The cache's cues have changed. {named_run.directory} continues with those that it began with.")
    elif differences:
        default_hint = f"Give another `run`, with `init={str(named_run.directory)!r}` to start from its weights."
        raise RunError(
            f"{named_run.directory} holds {'a finished' if existing.finished else 'an unfinished'} run with other "
            f"{' and '.join(differences)}, and is never overwritten. {conflict_hint or default_hint}"
        )
    return named_run, existing


def _load_matching_record(run: Run, requested: RunRecord, build_record: RecordBuilder) -> RunRecord | None:
    try:
        existing = run.read_record()
    except ThirdEyeError:
        return None
    location = run.resolve_cache_location(existing)
    is_other_cache = location != requested.cache and ("://" in location or os.path.exists(location))
    return None if is_other_cache or _list_differences(existing, requested, build_record) else existing


def claim_run_directory(
    run: Run, existing: RunRecord | None, record: RunRecord, seen: SeenImages, cache: Cache, stack: ExitStack
) -> None:
    """Lock the run directory, and write the files that precede training.

    Args:
        run: The run to train in.
        existing: The record that `find_run_directory` returned.
        record: The record to write.
        seen: The hashes of the training and validation images.
        cache: The cache that holds any fitted projections.
        stack: Holds the lock until it closes.

    Raises:
        RunError: If another training has claimed the directory.
    """
    run.acquire_lock(stack, LOCK_FILE)
    if (run.read_record() if run.exists() else None) != existing:
        raise run.make_lock_error()
    if existing is None:
        stack.enter_context(_remove_run_on_failure(run))
    run.write_record(record)  # which also makes it the latest run, for a bare `thirdeye eval`
    if not record.finished:
        seen.save(run)
        bundle_specialists(
            {cue: version.with_local_weights(cache.store) for cue, version in record.cues.items()}, run.directory
        )
        if record.recipe.model.network:
            save_network_snapshot(record.recipe.model.network, run.directory)


@contextmanager
def _remove_run_on_failure(run: Run) -> Iterator[None]:
    """Remove a new run that fails before its first checkpoint, so that the corrected command can use its directory."""
    try:
        yield
    except Exception:
        if not (run.directory / CHECKPOINT_FILE).exists():
            for name in bundle.SPECIALISTS_DIRECTORY, SNAPSHOT_DIRECTORY, tensorboard_log.TENSORBOARD_DIRECTORY:
                shutil.rmtree(run.directory / name, ignore_errors=True)
            for name in BEST_WEIGHTS_FILE, FRAME_HASHES_FILE:
                (run.directory / name).unlink(missing_ok=True)
            if {path.name for path in run.directory.iterdir()} == {
                LOCK_FILE,
                RECORD_FILE,
            }:  # else it would be neither a run nor empty
                (run.directory / RECORD_FILE).unlink()
        raise
