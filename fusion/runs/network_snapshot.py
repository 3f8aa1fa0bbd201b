"""A run's snapshot of its custom network's source file, so that later edits to the file do not change the run."""

import shlex
import sys
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from ...common.atomic_io import write_atomically
from ...common.errors import PluginError, ThirdEyeError
from ...common.plugins import MAIN_MODULE, hash_source, import_code, is_defined_in_main, read_source, wrap_plugin_error
from ...common.progress import log
from ...common.trust import find_code_location, is_trusted_source, require_trusted_code, trust_source

SNAPSHOT_DIRECTORY = "code"


def _get_snapshot_path(name: str, run_directory: Path) -> Path:
    return run_directory / SNAPSHOT_DIRECTORY / f"{name.partition(':')[0]}.py"


def save_network_snapshot(name: str, run_directory: Path) -> None:
    """Copy the source file of the network class `name` into `run_directory`, and trust that content."""
    if is_defined_in_main(name):
        log.warning(
            f"{name} is defined in this script or notebook, so no other program can load {run_directory}. For "
            "`thirdeye eval` and `thirdeye predict`, define it in an importable module."
        )
    elif source := read_source(import_code(name)):
        write_atomically(_get_snapshot_path(name, run_directory), source)
        trust_source(name, hash_source(source))


def require_trusted_network(name: str, run_directory: Path) -> None:
    """Raise PluginError unless the network class `name`, which `run_directory` names, is importable and trusted."""
    snapshot_path = _get_snapshot_path(name, run_directory)
    if is_defined_in_main(name):
        top_level_name = name.partition(":")[2].partition(".")[0]
        if not hasattr(sys.modules[MAIN_MODULE], top_level_name):
            raise PluginError(
                f"{run_directory} needs the network {name}, which was defined in the script or notebook that trained "
                "it. Load the run from a program that defines the same class."
            )
    elif not find_code_location(name) and snapshot_path.is_file():
        raise PluginError(
            f"{run_directory} needs the network {name}, which is not found. Install it, or review {snapshot_path} and "
            f"copy it to the working directory. If you trust it, run `thirdeye specialists trust {shlex.quote(name)}`."
        )
    require_trusted_code(name, run_directory)


def load_network_class(name: str, source_hash: str, run_directory: Path) -> Any:
    """Import a run's network class from its module or, if that has changed or moved, from the run's snapshot.

    The snapshot is executed only if this user has trained a network with exactly that source.

    Args:
        name: The class's `package.module:Class`.
        source_hash: The hash of the source file that the run trained with.
        run_directory: The run's directory.

    Raises:
        PluginError: Neither the module nor the snapshot is trusted and matches `source_hash`, or the import failed.
    """
    snapshot_path = _get_snapshot_path(name, run_directory)
    try:
        return _import_unchanged_class(name, source_hash, run_directory)
    except ThirdEyeError:
        if not (is_trusted_source(name, source_hash) and snapshot_path.is_file()):
            raise
        if hash_source(source := snapshot_path.read_bytes()) != source_hash:
            raise
    log.info(f"{name} has changed or moved since {run_directory} was trained, so {snapshot_path} is used.")
    return _execute_snapshot(name, source, snapshot_path)


def _import_unchanged_class(name: str, source_hash: str, run_directory: Path) -> Any:
    require_trusted_network(name, run_directory)
    network_class = import_code(name)
    if hash_source(read_source(network_class)) == source_hash:
        return network_class
    snapshot_path = _get_snapshot_path(name, run_directory)
    hint = f"Review {snapshot_path}, and replace the file with it." if snapshot_path.is_file() else "Restore the file."
    raise PluginError(f"The source file of {name} has changed since {run_directory} was trained. {hint}")


def _execute_snapshot(name: str, source: bytes, snapshot_path: Path) -> Any:
    """Return the class `name` from `source`. The file is not read again, so the bytes that run are those hashed."""
    module_name, _, qualified_name = name.partition(":")
    module = ModuleType(module_name)
    module.__file__, module.__package__ = str(snapshot_path), module_name.rpartition(".")[0]
    try:
        exec(compile(source, snapshot_path, "exec"), vars(module))
        return attrgetter(qualified_name)(module)
    except Exception as error:
        raise wrap_plugin_error(name, error) from error
