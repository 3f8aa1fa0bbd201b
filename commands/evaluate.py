"""The `eval` command."""

import os
from typing import Any

import click
from click import option

import thirdeye

from ..fusion.reports import text
from .options import PATH_TYPE, SPLIT_CHOICE, Command, device_option, print_result, suspend_garbage_collection


@click.command("eval", cls=Command)
@option("--run", type=PATH_TYPE, help="Run directory or pretrained model to score.  [default: the latest under runs/]")
@option("--predictions", type=PATH_TYPE, help="Directory of ID.npy depth maps in metres, to score instead of a run.")
@option("--inverse", is_flag=True, help="The --predictions files hold inverse depth. --align defaults to disparity.")
@option("--cache", metavar="PATH", help="Cache that holds the frames.  [default: the run's training cache]")
@option("--protocol", help="Evaluation protocol, such as eigen-652.  [default: all whose ground truth is cached]")
@option(
    "--align",
    metavar="METHOD",
    help="Per-image alignment: none, median, scale-shift or disparity.  "
    "[default: none, or median without metric scale]",
)
@option(
    "--split", type=SPLIT_CHOICE, default="test", show_default=True, help="Split to score. Use val to tune settings."
)
@option("--current-cues", is_flag=True, help="Use the cache's current cues, and recalibrate swapped ones.")
@option("--noise", metavar="CUE", multiple=True, help="Replace CUE with noise and raise its variance. Repeatable.")
@option("--mirror", is_flag=True, help="Average the predictions for each image and for its mirror image.")
@option("--save-predictions", is_flag=True, help="Also save each frame's depth as OUT/predictions/ID.npy, in metres.")
@option(
    "--sparse-depth",
    metavar="PATTERN",
    multiple=True,
    help="Give the run measured points: random:N or lines:N of the ground truth, or the lidar scan. Repeatable.",
)
@option("--baseline", is_flag=True, help="Also score the mean depth map of the training frames.")
@option("--cost", is_flag=True, help="Also measure parameters, FLOPs, memory and latency. Loads the specialists.")
@option(
    "--out", type=PATH_TYPE, help="Output directory for scores.csv and report.html.  [default: RUN/eval/CACHE-SPLIT]"
)
@device_option
@print_result(text.format_evaluation, text.serialize_evaluation)
def eval_command(**arguments: Any) -> object:
    """Score a run, and write per-image scores and a report."""
    if int(os.environ.get("RANK", 0)):
        return None  # under torchrun, rank 0 scores all frames
    with suspend_garbage_collection():
        evaluate = thirdeye.evaluate
    return evaluate(**arguments)


COMMANDS = [eval_command]
