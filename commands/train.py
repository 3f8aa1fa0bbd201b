"""The `train` command."""

from collections.abc import Iterator
from typing import Any

import click
from click import option

import thirdeye

from ..fusion.reports import text
from .options import (
    PATH_TYPE,
    POSITIVE_INT,
    Command,
    device_option,
    print_result,
    reject_epochs_with_steps,
    suspend_garbage_collection,
)
from .settings import settings_option


def format_training_result(result: thirdeye.Trained) -> Iterator[str]:
    """Yield the lines that `thirdeye train` prints for `result`."""
    yield from text.format_training_result(result)
    yield from (f"Swapped: {description}." for description in result.swaps.values())


@click.command(cls=Command)
@option(
    "--cache",
    metavar="PATH",
    required=True,
    multiple=True,
    help="Cache directory or s3:// URL. Repeat it to train on several caches.",
)
@option("--run", type=PATH_TYPE, help="Run directory.  [default: runs/CACHE, then runs/CACHE-2, ...]")
@option(
    "--recipe",
    metavar="NAME|FILE",
    help="Training recipe: default, finetune, paper or a TOML file.  [default: default]",
)
@option("--epochs", type=POSITIVE_INT, help="Number of epochs.  [default: from the recipe]")
@option("--steps", type=POSITIVE_INT, help="Number of optimizer steps, instead of --epochs.")
@option("--seed", type=click.IntRange(min=0), help="Random seed.  [default: from the recipe]")
@option(
    "--batch-size", type=POSITIVE_INT, help="Frames per step, summed over all processes.  [default: from the recipe]"
)
@option("--without", metavar="CUE", multiple=True, help="Exclude this cue of the cache. Repeatable.")
@settings_option
@option(
    "--init",
    type=PATH_TYPE,
    help="Initialize from this run's weights, e.g. after swapping a specialist or adding a cue.",
)
@device_option
@print_result(format_training_result)
def train(**arguments: Any) -> object:
    """Train the fusion network from a cache. Repeat the command to resume."""
    reject_epochs_with_steps(arguments)
    with suspend_garbage_collection():
        train_network = thirdeye.train  # the attribute access imports torch
    result = train_network(**arguments)
    return result if result.rank == 0 else None


COMMANDS = [train]
