"""Atomic file writes, and the ledger that records which files in a directory ThirdEye wrote.

All functions are safe for concurrent processes and threads that write to one directory.
"""

import csv
import hashlib
import io
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import xxhash

from .errors import OutputError, format_count, format_truncated_list, translate_disk_full_errors, translate_errors
from .file_locks import lock_file, open_exclusive

LEDGER = ".thirdeye-outputs"  # in each output directory: one line per write, with the file's hash and JSON name


def resolve_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as absolute, with `~` and symlinks resolved. A symlink loop does not raise."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def hash_file(path: Path) -> str:
    """Return the XXH3-64 hex digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Re-raise an OSError from writing `path` as a DiskFullError or an OutputError that names it."""
    hint = "Check the path and its permissions, then run the same command again."
    with (
        translate_errors(f"Cannot write {path}", hint, OSError, error_type=OutputError),
        translate_disk_full_errors(path),
    ):
        yield


def create_output_directory(out: Path) -> None:
    """Create the directory `out`. Call it before long work, so that an invalid path raises OutputError early."""
    with translate_errors(f"Cannot create the directory {out}", "Use another `out`.", OSError, error_type=OutputError):
        out.mkdir(parents=True, exist_ok=True)


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` on success, so that a reader sees the old or the new content.

    Writers of one path are serialized. The next writer reuses the temporary file that a killed process left.

    Args:
        path: The destination. Missing parent directories are created.

    Yields:
        An empty, seekable file, open for reading and writing.

    Raises:
        DiskFullError: The disk is full. `path` is unchanged.
        OutputError: `path` cannot be written.
    """
    with translate_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open_exclusive(path.with_name(f".{path.name}.partial"), rename_to=path) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` with `open_atomic`."""
    with open_atomic(path) as file:
        file.write(content)


@contextmanager
def open_output(path: Path) -> Iterator[BinaryIO]:
    """Like `open_atomic`, and record `path` in its directory's ledger. Call `require_replaceable` first."""
    with open_atomic(path) as file:
        yield file
        file.seek(0)
        digest = hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[call-overload]
        # Appended before the rename, and older lines are kept, so either version that a kill leaves is recorded.
        _append_ledger_line(path.parent, _format_ledger_line(path.name, digest))


def write_output(path: Path, content: bytes) -> None:
    """Write `content` to `path` with `open_output`."""
    with open_output(path) as file:
        file.write(content)


def commit_output(temporary_path: Path, path: Path) -> None:
    """Rename `temporary_path`, which a library wrote, to `path` and record it. A foreign `path` raises OutputError."""
    with translate_write_errors(path):
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        digest = hash_file(temporary_path)
        require_replaceable([path])
        _append_ledger_line(path.parent, _format_ledger_line(path.name, digest))
        temporary_path.replace(path)


def _format_ledger_line(name: str, digest: str) -> bytes:
    return f"{digest} {json.dumps(name)}".encode()


def _append_ledger_line(directory: Path, line: bytes) -> None:
    """Append `line` completely or not at all."""
    with (directory / LEDGER).open("a+b", buffering=0) as ledger, lock_file(ledger):
        original_size = ledger.seek(0, os.SEEK_END)
        ledger.seek(max(original_size - 1, 0))
        separator = b"" if ledger.read(1) in (b"", b"\n") else b"\n"  # a crash may have truncated the last line
        remaining = separator + line + b"\n"
        try:
            while remaining:
                remaining = remaining[ledger.write(remaining) :]
        except BaseException:
            ledger.truncate(original_size)
            raise


def _read_ledger(directory: Path) -> bytes:
    if not os.path.isfile(directory / LEDGER):
        return b""
    with suppress(OSError), (directory / LEDGER).open("rb") as ledger, lock_file(ledger):
        return ledger.read()
    return b""


def read_generated_file(path: Path) -> bytes | None:
    """Return the content of `path` if ThirdEye wrote it and it is unchanged, else None."""
    with suppress(OSError):
        if path.is_file():
            content = path.read_bytes()
            line = _format_ledger_line(path.name, xxhash.xxh3_64_hexdigest(content))
            return content if line in _read_ledger(path.parent) else None
    return None


def find_generated_files(paths: Iterable[Path]) -> set[Path]:
    """Return those of `paths` that ThirdEye wrote and that are unchanged. Unreadable files are excluded."""
    paths_by_directory: dict[Path, list[Path]] = {}
    for path in paths:
        paths_by_directory.setdefault(path.parent, []).append(path)
    generated = set()
    for directory, candidates in paths_by_directory.items():
        recorded_names = {line.partition(b" ")[2] for line in _read_ledger(directory).splitlines()}
        expected_lines = {}
        for path in candidates:
            if json.dumps(path.name).encode() in recorded_names and os.path.isfile(path):
                with suppress(OSError):
                    expected_lines[path] = _format_ledger_line(path.name, hash_file(path))
        # Read again after hashing: a concurrent writer may have replaced a file since the first read.
        recorded_lines = set(_read_ledger(directory).splitlines()) if expected_lines else set()
        generated |= {path for path, line in expected_lines.items() if line in recorded_lines}
    return generated


def find_foreign_files(paths: Iterable[Path]) -> set[Path]:
    """Return those of `paths` that exist and that ThirdEye did not write, or that changed since."""
    foreign = set(paths)
    for _ in range(2):  # the second pass excludes a stale output that a concurrent writer removed during the first
        foreign = set(filter(os.path.lexists, foreign))
        foreign -= find_generated_files(foreign)
    return foreign


def require_replaceable(paths: Iterable[Path]) -> None:
    """Raise OutputError if writing `paths` would replace a foreign or edited file. Call it before any work."""
    if foreign := sorted(map(str, find_foreign_files(paths))):
        raise OutputError(
            f"This would replace {format_count(len(foreign), 'file')} that ThirdEye did not write, or that changed "
            f"since: {format_truncated_list(foreign, 3)}. Nothing was written. Use another `out`, or move the "
            "existing files."
        )


def write_csv(path: Path, rows: Iterable[Iterable[object]]) -> None:
    """Write `rows` to `path` as CSV with `write_output`. Floats get six significant digits."""

    def format_cell(value: object) -> object:
        if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")):
            return f"'{value}"  # a spreadsheet would evaluate it as a formula
        return f"{value:.6g}" if isinstance(value, float) else value

    csv.writer(text := io.StringIO()).writerows(map(format_cell, row) for row in rows)
    write_output(path, text.getvalue().encode())
