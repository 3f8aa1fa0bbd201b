"""adaptation.json: what an adaptation was asked to do, which decides whether a directory can be resumed."""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from ...common.atomic_io import write_atomically
from ...common.errors import RunError, translate_errors
from ...common.hashing import compute_digest
from ...common.strict_model import StrictModel
from ..runs.recipe import Recipe
from ..runs.run import CHECKPOINT_FILE, RUNS_DIRECTORY, Run, RunRecord
from ..training.run_directory import LOCK_FILE, require_run_or_empty_directory

REQUEST_FILE = "adaptation.json"
CHECKPOINT_DIRECTORY = "adaptation"  # within the run; it is removed when the run is complete


class AdaptationRequest(StrictModel):
    """The inputs that determine an adaptation. Errors name its fields, which are digests where they are strings."""

    rank: int
    blocks: int
    settings: Recipe
    starting_weights: str
    frames: tuple[str, ...]
    cues: str

    @classmethod
    def from_record(cls, record: RunRecord, rank: int, blocks: int) -> Self:
        """Return the request to adapt `blocks` blocks with `rank`, for the training that `record` describes."""
        return cls(
            rank=rank,
            blocks=blocks,
            settings=record.recipe,
            starting_weights=record.init_hash,
            frames=tuple(
                compute_digest(source.content, source.size, source.dataset.max_depth) for source in record.sources
            ),
            cues=compute_digest(record.fingerprints),
        )


def get_checkpoint_run(run: Run) -> Run:
    """Return the directory that the trainer writes to. `run` has no record until its cues' weights are known."""
    return Run(run.directory / CHECKPOINT_DIRECTORY)


def read_request(run: Run) -> AdaptationRequest | None:
    """Return the request in `run`, or None if it has none. Raise RunError if it is damaged."""
    if not (path := run.directory / REQUEST_FILE).is_file():
        return None
    with translate_errors(f"{path} is damaged", "Restore it, or set another `run`.", error_type=RunError):
        return AdaptationRequest.model_validate_json(path.read_bytes())


def require_resumable(run: Run, request: AdaptationRequest) -> None:
    """Raise RunError unless `run` is empty, holds `request`, or holds an adaptation that saved nothing."""
    if not (existing := read_request(run)):
        if run.exists():
            raise RunError(
                f"{run.directory} holds a run without adaptation, and is never overwritten. Use another `run`."
            )
        require_run_or_empty_directory(run)
        return
    differences = [name.replace("_", " ") for name, value in request if value != getattr(existing, name)]
    if differences and (run.exists() or (get_checkpoint_run(run).directory / CHECKPOINT_FILE).exists()):
        raise RunError(
            f"{run.directory} holds an adaptation with other {' and '.join(differences)}, and is never "
            "overwritten. Use another `run`."
        )


def iterate_default_directories(stem: str) -> Iterator[Path]:
    """Yield runs/`stem`, runs/`stem`-2, and so on."""
    return (RUNS_DIRECTORY / (stem if number == 1 else f"{stem}-{number}") for number in itertools.count(1))


def find_default_run(stem: str, request: AdaptationRequest) -> Run:
    """Return the first of the default directories for `stem` that holds `request` or does not exist."""
    runs = map(Run, iterate_default_directories(stem))
    return next(run for run in runs if not run.directory.exists() or read_request(run) == request)


def claim_directory(run: Run, request: AdaptationRequest, stack: ExitStack) -> None:
    """Lock `run` until `stack` closes, and record `request` in it. Raise RunError if it holds anything else."""
    require_resumable(run, request)
    run.acquire_lock(stack, LOCK_FILE)
    require_resumable(run, request)  # another process may have written to it before the lock was acquired
    if read_request(run) != request:
        write_atomically(run.directory / REQUEST_FILE, request.model_dump_json(indent=2).encode())
