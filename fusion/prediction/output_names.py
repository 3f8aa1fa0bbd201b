"""A unique output prefix for each source, also among concurrent commands that share an output directory."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import NamedTuple

import xxhash

from ...common.atomic_io import find_foreign_files, resolve_path, translate_write_errors
from ...common.file_locks import open_exclusive
from .formats import METADATA_SUFFIX, SUFFIXES
from .outputs import FRAME_NUMBER_PATTERN, list_target_files, read_metadata
from .sources import Source

# `a.disparity.npy` may be the disparity of `a.png`, or the depth of `a.disparity.png`.
_AMBIGUOUS_SUFFIXES = ".disparity", ".uncertainty"


class Job(NamedTuple):
    """One source and the name of its outputs.

    Attributes:
        source: The photo or stream.
        base_path: The source's relative path, with its suffix, below the output directory.
        attempt: The index of the candidate prefix.
    """

    source: Source
    base_path: Path
    attempt: int

    @property
    def prefix(self) -> Path:
        """The path to which each format appends its suffix: `a`, then `a.jpg`, `a.jpg-2` and so on."""
        if self.attempt == 0:
            return self.base_path.with_suffix("")
        return self.base_path if self.attempt == 1 else Path(f"{self.base_path}-{self.attempt}")

    def iterate_candidates(self) -> Iterator[Job]:
        """Yield this job, then the same job with each later prefix."""
        return (self._replace(attempt=attempt) for attempt in count(self.attempt))


def _normalize_name(name: Path | str) -> str:
    """Return one key for all names that a file system may treat as equal."""
    return unicodedata.normalize("NFC", str(name)).casefold()


def _is_prefix_taken(job: Job) -> bool:
    """Return whether another source's outputs use the prefix. A source that was only moved or edited is the same."""
    source, prefix = job.source, job.prefix
    if source.is_stream and any(prefix.glob(f"*{METADATA_SUFFIX}")):  # its frame directory contains photos' outputs
        return True
    if source.is_stream and resolve_path(prefix) == resolve_path(source.path):  # its frame directory would be the input
        return True
    is_frame_name = re.fullmatch(FRAME_NUMBER_PATTERN, prefix.name)
    if is_frame_name and "frames_a_second" in read_metadata(resolve_path(prefix.parent)):  # a video's frame directory
        return True
    if prefix.suffix in _AMBIGUOUS_SUFFIXES:
        conflicting_prefixes = [prefix.with_suffix("")]
    else:
        conflicting_prefixes = [Path(f"{prefix}{suffix}") for suffix in _AMBIGUOUS_SUFFIXES]
    if any(map(read_metadata, conflicting_prefixes)):
        return True
    if not (metadata := read_metadata(prefix)):
        return False
    if source.kind == "camera" or (source.image_topic and source.image_topic != metadata.get("image_topic")):
        return True
    if metadata["source"] == str(resolve_path(source.path)):
        return False
    try:
        return os.path.exists(metadata["source"]) or metadata["source_hash"] != source.compute_hash()
    except OSError:  # reported when the source is read
        return True


def assign_output_prefixes(sources: Sequence[Source], output_directory: Path) -> list[Job]:
    """Return a job with a provisional prefix in `output_directory` for each of `sources`, from `list_sources`."""
    stem_counts = Counter(_normalize_name(source.name.with_suffix("")) for source in sources)
    # A video's frames go into a directory named by its prefix, which must not also mirror an input directory.
    directories = {_normalize_name(output_directory / parent) for source in sources for parent in source.name.parents}
    assigned_files: set[str] = set()
    jobs = []
    for source in sources:
        first_attempt = 0 if stem_counts[_normalize_name(source.name.with_suffix(""))] == 1 else 1
        for job in Job(source, output_directory / source.name, first_attempt).iterate_candidates():
            output_files = {_normalize_name(job.prefix) + suffix for suffix in SUFFIXES}
            is_input_directory = source.is_stream and _normalize_name(job.prefix) in directories
            if not (is_input_directory or output_files & assigned_files or _is_prefix_taken(job)):
                break
        assigned_files |= output_files
        jobs.append(job)
    return jobs


def _get_lock_path(prefix: Path) -> Path:
    """Prefixes whose files can collide share a lock. The name is hashed, to stay within the length limit."""
    name = re.sub(f"({'|'.join(map(re.escape, _AMBIGUOUS_SUFFIXES))})+$", "", _normalize_name(prefix.name))
    return prefix.with_name(f".{xxhash.xxh3_64_hexdigest(os.fsencode(name))}.lock")


@contextmanager
def claim_output_prefix(job: Job, formats: Sequence[str]) -> Iterator[Path]:
    """Lock a prefix for `job`: its provisional one, or the next free one if another command has taken that since.

    The caller must write the metadata before leaving the block, which makes the claim permanent. A concurrent
    command with the same source waits until then.

    Args:
        job: The job, from `assign_output_prefixes`.
        formats: The formats that will be written.

    Yields:
        The prefix.
    """
    for candidate in job.iterate_candidates():
        prefix = candidate.prefix
        if _is_prefix_taken(candidate):  # checked before locking too, so as not to wait for another source's video
            continue
        # The provisional prefix was checked by `require_replaceable`.
        if candidate != job and find_foreign_files(list_target_files(job.source, prefix, formats)):
            continue
        with ExitStack() as stack:
            with translate_write_errors(prefix):
                prefix.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(open_exclusive(_get_lock_path(prefix)))
            if not _is_prefix_taken(candidate):
                yield prefix
                return
