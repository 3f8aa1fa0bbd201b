"""The `compare`, `ablate`, `probe` and `binocular` commands."""

from collections.abc import Callable
from dataclasses import asdict
from functools import wraps
from pathlib import Path
from typing import Any

import click
from click import option

from ..fusion.reports import tables
from ..fusion.studies import text
from ..fusion.studies.probe_groups import PROBE_GROUPS
from .options import (
    PATH_TYPE,
    POSITIVE_INT,
    SPLIT_CHOICE,
    Command,
    Group,
    device_option,
    make_cue_option,
    print_result,
    reject_epochs_with_steps,
    suspend_garbage_collection,
)
from .settings import parse_setting_lists

VARIANTS = ("standard", "monocular", "segmentation-only", "no-lateral", "identical-trained")
VIEWINGS = ("standard", "identical", "swapped")
split_option = option(
    "--split", type=SPLIT_CHOICE, default="test", show_default=True, help="Split to score. Use val to tune settings."
)
protocol_option = option("--protocol", help="Evaluation protocol.  [default: the first whose ground truth is cached]")
current_cues_option = option(
    "--current-cues", is_flag=True, help="Use the cache's current cues, and recalibrate swapped ones."
)


@click.command(cls=Command)
@click.argument("models", metavar="RUN...", nargs=-1, type=PATH_TYPE)
@option(
    "--inverse",
    metavar="DIR",
    type=PATH_TYPE,
    multiple=True,
    help="Directory whose predictions are inverse depth. Repeatable.",
)
@option("--cache", metavar="PATH", help="Cache that holds the frames.  [default: the runs' training cache]")
@split_option
@protocol_option
@option(
    "--align",
    metavar="METHOD",
    help="Per-image alignment of all models: none, median, scale-shift or disparity.  "
    "[default: disparity with --inverse, median without metric scale, else none]",
)
@current_cues_option
@option(
    "--group-seeds/--no-group-seeds",
    default=True,
    show_default=True,
    help="Give runs that differ only in their seed one row, with their mean and standard deviation.",
)
@option("--out", type=PATH_TYPE, help="Output directory for the tables and report.  [default: under runs/compare/]")
@device_option
@print_result(tables.format_comparison)
def compare(**arguments: Any) -> object:
    """Score models on the same frames, and test each against the first.

    Each RUN is a run, a directory of runs, `shipped`, or a directory of another model's ID.npy depth maps in metres.
    """
    with suspend_garbage_collection():
        from ..fusion.studies.compare import compare
    return compare(**arguments)


def _serialize_ablation(result: Any) -> dict[str, object]:
    return {"arms" if key == "rows" else key: value for key, value in asdict(result).items()}


@click.command(cls=Command)
@option("--cache", metavar="PATH", required=True, help="Cache to train and score on.")
@option("--out", type=PATH_TYPE, help="Output directory for the runs, tables and report.  [default: runs/ablate-CACHE]")
@option("--recipe", metavar="NAME|FILE", help="Base recipe that each arm modifies.  [default: default]")
@option("--epochs", type=POSITIVE_INT, help="Epochs per run.  [default: the recipe's]")
@option("--steps", type=POSITIVE_INT, help="Training steps per run, instead of --epochs.")
@option(
    "--set",
    "settings",
    metavar="KEY=VALUE[,VALUE...]",
    multiple=True,
    callback=parse_setting_lists,
    help="Override a recipe setting in every arm, or sweep several values, as in model.bins=32,64,128. Repeatable.",
)
@option("--seeds", type=click.IntRange(1, 100), default=1, show_default=True, help="Runs per arm.")
@option(
    "--arm",
    "arms",
    metavar="NAME",
    multiple=True,
    help="Arm to run, such as no-memory. Repeatable.  [default: all, or only full in a sweep]",
)
@make_cue_option("swap", "CUE=NAME", str, "Add an arm that uses specialist NAME for CUE.  [default: edges=classical]")
@make_cue_option("weights", "CUE=PATH", Path, "Weights of the --swap specialist for CUE.")
@split_option
@protocol_option
@option("--workers", type=POSITIVE_INT, help="Runs that train at once.  [default: one per GPU, or one for the CPU]")
@option("--scheduler", metavar="ADDRESS", help="Address of a Dask scheduler whose workers replace the local ones.")
@device_option
@print_result(tables.format_ablation, _serialize_ablation)
def ablate(settings: dict[str, list[Any]], **arguments: Any) -> object:
    """Train and compare variants with one cue, component or setting changed. Rerun to resume."""
    reject_epochs_with_steps(arguments)
    with suspend_garbage_collection():
        from ..fusion.studies.ablate import ablate
    fixed_settings = {key: values[0] for key, values in settings.items() if len(values) == 1}
    sweep = {key: values for key, values in settings.items() if len(values) > 1}
    return ablate(settings=fixed_settings, sweep=sweep, **arguments)


@click.command(cls=Command)
@option("--run", type=PATH_TYPE, help="Run directory or pretrained model to probe.  [default: the latest under runs/]")
@option("--cache", metavar="PATH", help="Cache that holds the frames.  [default: the run's training cache]")
@split_option
@option(
    "--frames",
    type=POSITIVE_INT,
    default=100,
    show_default=True,
    help="Maximum number of frames, sampled evenly from the split.",
)
@option("--only", type=click.Choice(PROBE_GROUPS), multiple=True, help="Group of probes. Repeatable.  [default: all]")
@option("--next-cache", metavar="PATH", help="Cache of another domain to train a copy on, to measure forgetting.")
@option("--next-steps", type=POSITIVE_INT, default=200, show_default=True, help="Training steps on --next-cache.")
@current_cues_option
@option("--out", type=PATH_TYPE, help="Output directory for probe.json.  [default: RUN/probe/CACHE-SPLIT]")
@device_option
@print_result(text.format_probe_result)
def probe(**arguments: Any) -> object:
    """Perturb a run's inputs and memory, and measure the change in error."""
    from ..fusion.studies.probe import probe

    return probe(**arguments)


@click.group(cls=Group)
def binocular() -> None:
    """Train and study the binocular segmentation-and-depth network."""


def _add_experiment_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the shared options to `command`, and pass it the `Experiment` that they configure."""

    @option("--out", type=PATH_TYPE, help="Output directory.  [default: runs/binocular, or runs/binocular-small]")
    @option("--small", is_flag=True, help="Use 64x64 images and a quarter of the channels, for a CPU.")
    @option(
        "--epochs",
        type=POSITIVE_INT,
        help="Maximum number of epochs, of 32 batches each.  [default: 150, or 60 with --small]",
    )
    @option("--scenes", type=POSITIVE_INT, help="Maximum scenes per split.  [default: 40 train, 7 val, 4 test]")
    @option(
        "--seed",
        type=click.IntRange(0, 2**63 - 1),
        help="Seed of the initial weights and the batch order.  [default: 0]",
    )
    @device_option
    @wraps(command)
    def run_with_experiment(out: Path | None, small: bool, device: str | None, **arguments: Any) -> None:
        from ..fusion.studies.binocular.training import Experiment

        overrides = {key: arguments.pop(key) for key in ("epochs", "scenes", "seed")}
        command(experiment=Experiment(out, small, device, **overrides), **arguments)

    return run_with_experiment


variant_option = option(
    "--variant", type=click.Choice(VARIANTS), default="standard", show_default=True, help="Network variant."
)


@binocular.command("train")
@_add_experiment_options
@variant_option
@print_result(lambda result: ["{weights}: validation loss {val_loss:.4f}, {epochs} epochs.".format(**result)], dict)
def binocular_train(experiment: Any, variant: str) -> object:
    """Render the ring's stereo pairs and train one variant. Rerun to resume."""
    history = experiment.train(variant)
    return {"weights": str(experiment.get_weights_path(variant)), "epochs": len(history), "val_loss": min(history)}


@binocular.command("eval")
@_add_experiment_options
@variant_option
@option(
    "--viewing",
    "viewings",
    type=click.Choice(VIEWINGS),
    multiple=True,
    help="Assignment of cameras to eyes at test time. Repeatable.  [default: all]",
)
@split_option
@print_result(text.format_variant_scores)
def binocular_eval(experiment: Any, variant: str, viewings: tuple[str, ...], split: str) -> object:
    """Score one trained variant's depth and segmentation."""
    from ..fusion.studies.binocular.study import evaluate_variant

    return evaluate_variant(experiment, variant, viewings or VIEWINGS, split)


@binocular.command("study")
@_add_experiment_options
@print_result(text.format_binocular_study)
def binocular_study(experiment: Any) -> object:
    """Train every variant, test the paper's findings, and write a report. Rerun to resume."""
    from ..fusion.studies.binocular.study import run_study

    return run_study(experiment)


COMMANDS = [compare, ablate, probe, binocular]
