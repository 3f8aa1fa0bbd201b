"""List and sort input files, and translate their read errors."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...common.errors import (
    DataError,
    format_count,
    format_truncated_list,
    translate_errors,
    translate_memory_errors,
)
from ...common.progress import log

MAX_DIRECTORY_DEPTH = 200
_IGNORED_PREFIXES = (".", "__MACOSX", "@eaDir")  # hidden files, and the metadata of macOS archives and Synology


def list_files(root: Path, directory: str, suffixes: tuple[str, ...]) -> list[str]:
    """List files recursively. Symlinks are followed, except those that form a cycle.

    Args:
        root: The directory that the results are relative to.
        directory: The directory to list, relative to `root`. It need not exist.
        suffixes: The accepted suffixes, in lower case.

    Returns:
        The POSIX paths of the non-hidden files, in natural order.

    Raises:
        DataError: A directory is unreadable, or is nested deeper than MAX_DIRECTORY_DEPTH.
    """
    broken_links: list[str] = []

    def iterate_files(relative_path: str, ancestors: tuple[str, ...]) -> Iterator[str]:
        real_path = os.path.realpath(root / relative_path)
        if real_path in ancestors:
            return
        if len(ancestors) > MAX_DIRECTORY_DEPTH:
            raise DataError(
                f"{root / directory} has more than {MAX_DIRECTORY_DEPTH} levels of directories. Flatten or remove them."
            )
        with translate_read_errors(root / relative_path, "a directory"), os.scandir(real_path) as scanner:
            entries = [entry for entry in scanner if not entry.name.startswith(_IGNORED_PREFIXES)]
        for entry in entries:
            # A link to an unmounted disk or to itself makes its frame missing, rather than changed.
            is_broken = entry.is_symlink() and not os.path.exists(entry)
            if not is_broken and entry.is_dir():
                yield from iterate_files(f"{relative_path}/{entry.name}", (*ancestors, real_path))
            elif entry.name.lower().endswith(suffixes):
                if not is_broken and entry.is_file():
                    yield f"{relative_path}/{entry.name}"
                else:
                    broken_links.append(entry.path)

    paths = sorted(iterate_files(directory, ()), key=make_natural_sort_key) if (root / directory).is_dir() else []
    if broken_links:
        log.warning(
            f"Skipped {format_count(len(broken_links), 'broken link')}: {format_truncated_list(broken_links, 3)}."
        )
    return paths


@contextmanager
def translate_read_errors(path: Path, description: str, *exception_types: type[Exception]) -> Iterator[None]:
    """Re-raise a decoder's exception as a DataError that names the file.

    Args:
        path: The file being read.
        description: Its expected content, such as "a depth map".
        *exception_types: The decoder's own exception types, in addition to the built-in ones.
    """
    catch: tuple[type[Exception], ...] = OSError, ValueError, SyntaxError, EOFError, KeyError, *exception_types
    with translate_errors(f"Cannot read {path} as {description}", "", catch), translate_memory_errors(path):
        yield


def make_natural_sort_key(name: str) -> list[str | int]:
    """Return a sort key for `name` that compares digits by value, so that frame2 precedes frame10."""
    return [int(token) if index % 2 else token for index, token in enumerate(re.split(r"([0-9]+)", name))]


def get_stem(path: str) -> str:
    """Return the file name of the POSIX `path` without its last suffix: "b.c" for "a/b.c.png"."""
    return remove_suffix(path.rpartition("/")[2])


def remove_suffix(path: str) -> str:
    """Return `path`, which must have a suffix, without it: "a/b.c" for "a/b.c.png"."""
    return path.rpartition(".")[0]


def list_path_suffixes(path: str) -> list[str]:
    """Return the trailing parts of the POSIX `path`, longest first: `a/b/c`, `b/c` and `c`."""
    components = path.split("/")
    return ["/".join(components[start:]) for start in range(len(components))]
