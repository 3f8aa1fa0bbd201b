"""Check a scoring command's outputs before it does any work."""

import os
from collections.abc import Sequence
from pathlib import Path

from ...common.atomic_io import require_replaceable
from ...common.errors import OutputError


def find_existing_ancestor(path: Path) -> Path:
    """Return `path` if it exists, or else its nearest ancestor that does."""
    path = path.absolute()
    return next(ancestor for ancestor in (path, *path.parents) if os.path.lexists(ancestor))


def is_writable_directory(directory: Path) -> bool:
    """Return whether files can be written to `directory`, once it is created."""
    ancestor = find_existing_ancestor(directory)
    return os.path.isdir(ancestor) and os.access(ancestor, os.W_OK | os.X_OK)


def require_writable_outputs(paths: Sequence[Path]) -> None:
    """Raise OutputError unless all `paths` can be written without replacing an edited or foreign file."""
    for directory in {path.parent for path in paths}:
        if not is_writable_directory(directory):
            raise OutputError(
                f"Cannot write to {directory}: {find_existing_ancestor(directory)} is not a writable directory. "
                "Change its permissions, or give another `out`."
            )
    require_replaceable(paths)
