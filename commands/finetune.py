"""The `thirdeye finetune` command."""

import shlex
from collections.abc import Iterator
from typing import Any

import click
from click import option

import thirdeye

from ..fusion.reports.columns import format_records
from .options import (
    PATH_TYPE,
    POSITIVE_INT,
    Command,
    add_camera_options,
    add_label_options,
    add_recording_options,
    device_option,
    limit_option,
    parse_numbers,
    print_result,
    prior_option,
    skip_bad_option,
    split_file_option,
    suspend_garbage_collection,
)
from .recording_scope import RECORDINGS_ARGUMENT, SCOPED_VALUES_KEY, allow_recording_scope
from .settings import settings_option

RECORDING_OPTIONS = (
    *("cache", "dataset", "camera", "intrinsics", "depth_scale", "depth_range", "max_depth", "max_frames", "limit"),
    *("image_topic", "right_topic", "depth_topic", "max_offset", "split_files"),
    *("labels", "stereo_baseline", "poses", "camera_height"),
)


def format_finetune_result(result: thirdeye.FineTuned) -> Iterator[str]:
    """Yield the lines that `thirdeye finetune` prints for `result`."""
    columns = {"abs_rel": ("AbsRel", ".4f"), "rmse": ("RMSE", ".3f"), "delta1": ("δ1", ".4f")}
    for scores in result.recordings:
        yield f"\n{scores.recording}, with {scores.labels} labels"
        if scores.depth_scale:
            yield f"Depth unit: {scores.depth_scale:g} per metre ({scores.depth_scale_origin})."
        yield f"Held out: {scores.coverage}"
        yield format_records(
            "", {"before": scores.before, "scale alone": scores.scaled, "after": scores.after}, columns
        )
        if not scores.metric:
            yield "The recording's depth has no scale, so these are after median scaling."
        yield f"Report: {scores.report}"
    yield ""
    if not result.helped:
        yield f"Fine-tuning did not help on the validation frames, so {result.run} keeps the starting weights."
    elif result.scored_run != result.run:
        yield f"The scores are those of {result.scored_run}. {result.run} then also trained on the held-out frames."
    if result.inherits_scale:
        yield "The labels have no scale, so the model keeps the starting model's median scale."
        if any(scores.labels == "sfm" for scores in result.recordings):
            yield "To correct it, pass --poses or --camera-height."
    elif not result.metric:
        yield "No recording has a metric scale, so the run's depth is relative."
    yield f"Next: thirdeye predict PHOTO --out depth --run {shlex.quote(result.run)}"


@allow_recording_scope(RECORDING_OPTIONS)
@click.command(cls=Command)
@click.argument(RECORDINGS_ARGUMENT, type=PATH_TYPE, nargs=-1, required=True, is_eager=True)
@option("--init", type=PATH_TYPE, default="shipped", show_default=True, help="Run to start from.")
@option("--run", type=PATH_TYPE, help="Directory of the new run.  [default: runs/RECORDING]")
@option("--cache", metavar="PATH", help="Cache directory or s3:// address.  [default: store/RECORDING.zarr]")
@option("--dataset", help="Dataset name: recording, folder, kitti or nyu.  [default: detected]")
@add_label_options
@add_camera_options
@option("--depth-scale", type=float, help="Stored depth units per metre.  [default: from the recording or its layout]")
@option(
    "--depth-range",
    metavar="MIN,MAX",
    callback=parse_numbers,
    help="Expected depth range in metres, to confirm unusual values.",
)
@option("--max-depth", type=float, help="Ignore depth at or beyond this many metres.")
@add_recording_options
@split_file_option
@limit_option
@skip_bad_option
@option(
    "--adapt/--no-adapt",
    default=None,
    help="After training, adapt the backbone with low-rank adapters.  [default: with sensor depth and no --set, if "
    "that takes at most 15 minutes]",
)
@option(
    "--refit/--no-refit",
    default=True,
    help="After scoring, also train on the held-out segments. The scored run is RUN-held-out.  [default: refit]",
)
@option("--steps", type=POSITIVE_INT, help="Number of training steps.  [default: depends on the frame count]")
@option("--seed", type=click.IntRange(min=0), help="Random seed for training.")
@settings_option
@prior_option
@device_option
@print_result(format_finetune_result)
def finetune(**arguments: Any) -> object:
    """Fine-tune a model on recordings with depth, stereo pairs or video.

    Each RECORDING is a bag, a video, or the directory of a recording or dataset. The command extracts them, trains,
    and scores the model before and after on held-out frames. Repeating an interrupted command resumes it.

    An option that describes the data applies to every recording, or as RECORDING=VALUE to one of them:
    --poses drive.mp4=drive.txt.
    """
    with suspend_garbage_collection():
        finetune_model = thirdeye.finetune  # the attribute access imports torch
    return finetune_model(recording_options=click.get_current_context().meta.get(SCOPED_VALUES_KEY), **arguments)


COMMANDS = [finetune]
