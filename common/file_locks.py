"""Advisory file locks that the system releases when their holder dies, and that leave no lock file behind."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

POLL_INTERVAL_SECONDS = 0.005


@contextmanager
def lock_file(file: BinaryIO) -> Iterator[None]:
    """Wait for an exclusive lock on the open `file`. On a file system without locks, continue unlocked."""
    import filelock  # imported lazily: it imports asyncio and sqlite3

    with suppress(OSError):
        filelock.lock_descriptor(file.fileno(), poll_interval=POLL_INTERVAL_SECONDS)
    try:
        yield
    finally:
        if not file.closed:
            with suppress(OSError):  # closing is not enough if a forked child has inherited the descriptor
                filelock.unlock_descriptor(file.fileno())


@contextmanager
def open_exclusive(path: Path, rename_to: Path | None = None) -> Iterator[BinaryIO]:
    """Open a temporary file once no other process or thread holds it, and remove it on exit.

    Args:
        path: The temporary file, which is also the lock.
        rename_to: If given, the file is renamed to this path instead of being removed, unless the block raises.

    Yields:
        The empty file, open for reading and writing.
    """
    while True:
        with open(path, "r+b", opener=_open_or_create) as file, lock_file(file):
            if not _is_linked_at(file, path):  # the previous holder renamed or removed it
                continue
            try:
                file.truncate(0)
                yield file
                file.flush()
            except BaseException:
                _release_path(file, path, None)
                raise
            _release_path(file, path, rename_to)
            return


def _open_or_create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)


def _is_linked_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _release_path(file: BinaryIO, path: Path, rename_to: Path | None) -> None:
    """Rename or remove `path`. It must not be touched afterwards, since it may belong to the next holder."""
    if os.name == "nt":  # Windows cannot rename or remove an open file
        file.close()
    is_renamed = False
    try:
        if rename_to:
            path.replace(rename_to)
            is_renamed = True
    finally:
        if not is_renamed:
            with suppress(OSError):
                path.unlink()
