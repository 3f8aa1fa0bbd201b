"""The record of the code and files that this user has named explicitly.

A run or cache also names code and files, but may come from someone else, so only trusted ones are used.
"""

import json
import os
import shlex
import sys
from contextlib import suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import click

from .errors import PluginError


class TrustStore:
    """A set of JSON entries stored at `path`. New entries are also held in memory, in case `path` is read-only."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._added_lines: set[str] = set()

    def __contains__(self, entry: dict[str, str]) -> bool:
        line = json.dumps(entry)
        with suppress(OSError):
            return line in self._added_lines or line in self.path.read_text(errors="replace").splitlines()
        return False

    def add(self, entry: dict[str, str]) -> None:
        """Record `entry` as trusted."""
        if entry in self:
            return
        line = json.dumps(entry)
        self._added_lines.add(line)
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                file.write(f"{line}\n")


_open_trust_store = cache(TrustStore)


def _get_trust_store() -> TrustStore:
    return _open_trust_store(Path(click.get_app_dir("thirdeye"), "trusted.jsonl"))


def find_code_location(name: str) -> str:
    """Return the path that the top-level package of `name` would be imported from, or "". Nothing is imported."""
    package = name.partition(":")[0].partition(".")[0]
    with suppress(ImportError, ValueError):
        if spec := find_spec(package) or PathFinder.find_spec(package, [os.getcwd()]):
            return os.pathsep.join(map(os.path.realpath, spec.submodule_search_locations or [spec.origin or ""]))
    return ""


def trust_code(name: str) -> None:
    """Trust the code `name` at its current location only, so that a module of the same name elsewhere is not."""
    _get_trust_store().add({"code": name, "location": find_code_location(name)})


def require_trusted_code(name: str, origin: object) -> None:
    """Check that code named by a run or cache may be imported.

    Args:
        name: The code's `package.module:Class`.
        origin: The run or cache that names it, for the error message.

    Raises:
        PluginError: The code is not installed, or the user has not trusted it.
    """
    if name.partition(":")[0] in sys.modules:  # the user's program has already imported it
        return
    location = find_code_location(name)
    if not location:
        raise PluginError(
            f"{origin} needs the code {name!r}, which is not found. Install it, or run from its directory."
        )
    if {"code": name, "location": location} not in _get_trust_store():
        raise PluginError(
            f"{origin} names the untrusted code {name!r} in {location}, which was not run. If you trust it, run "
            f"`thirdeye specialists trust {shlex.quote(name)}`."
        )


def trust_source(name: str, sha256: str) -> None:
    """Trust any copy of the source file with hash `sha256` as the code `name`."""
    _get_trust_store().add({"code": name, "sha256": sha256})


def is_trusted_source(name: str, sha256: str) -> bool:
    """Return whether `trust_source` has recorded `name` with `sha256`."""
    return {"code": name, "sha256": sha256} in _get_trust_store()


def trust_path(path: Path) -> None:
    """Trust the weights or description file at `path`."""
    _get_trust_store().add({"path": str(path)})


def is_trusted_path(path: Path) -> bool:
    """Return whether `trust_path` has recorded `path`."""
    return {"path": str(path)} in _get_trust_store()
