"""Groups the runs of a comparison that differ only in their seed."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..runs.run import RunRecord
from .run_differences import describe_run_differences


def _is_replicate(first: RunRecord, second: RunRecord) -> bool:
    """Return whether the runs are the same training, apart from their seeds."""
    reseeded = second.model_copy(update={"recipe": second.recipe.model_copy(update={"seed": first.recipe.seed})})
    first_data, second_data = (
        [(source.dataset, source.mirrored) for source in record.sources] for record in (first, second)
    )
    return first_data == second_data and not describe_run_differences(first, reseeded)


def group_by_seed(names: Sequence[str], records: Mapping[str, RunRecord]) -> list[list[str]]:
    """Partition the models `names`, in order, into groups of the same training with distinct seeds.

    A model without an entry in `records`, such as a directory of predictions, is a group of its own.
    """
    groups: list[list[str]] = []
    for name in names:
        record = records.get(name)
        for group in groups:
            members = [records[member] for member in group if member in records]
            has_new_seed = record and all(member.recipe.seed != record.recipe.seed for member in members)
            if record and members and has_new_seed and _is_replicate(members[0], record):
                group.append(name)
                break
        else:
            groups.append([name])
    return groups


def name_groups(groups: Sequence[list[str]], directories: Mapping[str, Path]) -> dict[str, list[str]]:
    """Key each of `groups` by the name of a directory that holds only its runs, or else by its first model's name.

    Args:
        groups: The names of the models in each group.
        directories: The directory of every model, by name.
    """
    paths = {name: Path(os.path.abspath(directory)) for name, directory in directories.items()}
    parents = {}
    for group in groups:
        parent = paths[group[0]].parent
        if len(group) > 1 and [name for name, path in paths.items() if path.is_relative_to(parent)] == group:
            parents[group[0]] = parent
    labels = [parents[name].name if name in parents else name for name, *_ in groups]
    if len(set(labels)) < len(labels):
        root = os.path.commonpath(paths.values())
        labels = [parents.get(name, paths[name]).relative_to(root).as_posix() for name, *_ in groups]
    return dict(zip(labels, groups, strict=True))
