"""The `specialists` commands: `list`, `trust`, `fit`, `adapt` and `score`."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from click import option

from ..fusion.reports import text
from .options import (
    PATH_TYPE,
    POSITIVE_INT,
    SPLIT_CHOICE,
    Group,
    device_option,
    json_option,
    make_cue_option,
    print_result,
    reject_epochs_with_steps,
    suspend_garbage_collection,
)
from .settings import settings_option


@click.group(cls=Group)
def specialists() -> None:
    """List or trust specialists, fit their heads, adapt their backbone, or score their cues."""


@specialists.command("list")
@print_result(text.format_specialist_catalogue, lambda entries: {"specialists": entries})
def list_specialists() -> object:
    """List each specialist's cue, parameter count, licence and source of weights."""
    from ..specialists.registry import build_catalog

    return build_catalog()


@specialists.command()
@click.argument("name", metavar="PACKAGE.MODULE:CLASS")
def trust(name: str) -> None:
    """Allow runs and caches to import a custom specialist or network."""
    from ..common.trust import find_code_location, trust_code

    if not (location := find_code_location(name)):
        raise click.ClickException(f"Cannot find the code {name!r}. Install it, or run from its directory.")
    trust_code(name)
    click.echo(f"Runs and caches may now import {name} from {location}.")


@specialists.command()
@option(
    "--cache",
    "caches",
    metavar="PATH",
    required=True,
    multiple=True,
    help="Cache with ground-truth depth, of any preset. Repeatable.",
)
@option("--preset", help="Fit every head of this preset: default, fast or paper.  [default: default]")
@make_cue_option("specialist", "CUE=NAME", str, "Fit only this specialist. Repeatable.")
@make_cue_option("weights", "CUE=PATH", Path, "Weights of the cue's specialist, if it needs any. Repeatable.")
@option("--out", type=PATH_TYPE, default="heads", show_default=True, help="Output directory for the heads.")
@option(
    "--limit",
    type=click.IntRange(min=2),
    default=1000,
    show_default=True,
    help="Maximum number of training frames per cache.",
)
@option("--epochs", type=POSITIVE_INT, help="Training epochs per cue head.  [default: 4 to 12, by cue]")
@device_option
def fit(**arguments: Any) -> None:
    """Fit cue heads and variance heads on training frames."""
    from ..pipeline.fitting.fit import fit_heads

    extract_options = []
    for cue, (name, path) in fit_heads(**arguments).items():
        extract_options += ["--specialist", f"{cue}={name}", "--weights", f"{cue}={path}"]
    click.echo(f"Wrote {arguments['out']}. To use the heads, add to `thirdeye extract`:")
    click.echo(f"  {shlex.join(extract_options)}")


@specialists.command()
@option("--cache", metavar="PATH", required=True, multiple=True, help="Cache with labels, of any preset. Repeatable.")
@option("--init", type=PATH_TYPE, default="shipped", show_default=True, help="Run whose backbone is adapted.")
@option("--run", type=PATH_TYPE, help="Directory of the new run.  [default: runs/CACHE-adapted]")
@option("--rank", type=POSITIVE_INT, help="Rank of each linear layer's update.  [default: 8]")
@option("--blocks", type=POSITIVE_INT, help="Number of final transformer blocks to adapt.  [default: 6]")
@option("--epochs", type=POSITIVE_INT, help="Number of epochs.  [default: 4, and at least 150 steps]")
@option("--steps", type=POSITIVE_INT, help="Number of optimizer steps, instead of --epochs.")
@option("--seed", type=click.IntRange(min=0), help="Random seed.  [default: 0]")
@option("--batch-size", type=POSITIVE_INT, help="Frames per step.  [default: 2]")
@settings_option
@device_option
@print_result(text.format_adaptation_result)
def adapt(**arguments: Any) -> object:
    """Adapt a run's backbone to a cache's images and labels. Repeat the command to resume.

    It writes a run that holds the adapted specialists, and prints the `extract` command that caches their cues.
    """
    reject_epochs_with_steps(arguments)
    with suspend_garbage_collection():
        from ..fusion.adaptation.adapt import adapt as adapt_run
    return adapt_run(**arguments)


@specialists.command()
@option("--cache", metavar="PATH", required=True, help="Cache with cues and ground-truth depth.")
@option("--split", type=SPLIT_CHOICE, default="test", show_default=True, help="Split to score.")
@json_option
def score(cache: str, split: str, as_json: bool) -> None:
    """Score cached cues and their variances against labels derived from ground-truth depth."""
    from ..pipeline.fitting.score import score_cues

    result = score_cues(cache, split)
    click.echo(json.dumps(asdict(result)) if as_json else "\n".join(text.format_cue_scores(result, cache)))


COMMANDS = [specialists]
