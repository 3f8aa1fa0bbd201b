"""The `thirdeye extract` command."""

from pathlib import Path
from typing import Any

import click
from click import option

import thirdeye

from ..fusion.reports import text
from .options import (
    PATH_TYPE,
    POSITIVE_INT,
    Command,
    add_camera_options,
    add_label_options,
    add_recording_options,
    device_option,
    limit_option,
    make_cue_option,
    parse_numbers,
    parse_size,
    print_result,
    skip_bad_option,
    split_file_option,
    suspend_garbage_collection,
)

DATASET_NAMES = (
    "kitti, kitti2015, kitti2015-drives, kitti-benchmark, nyu, ddad, megadepth, tartanair, folder, recording, scenes, "
    "ring"
)


@click.command(cls=Command)
@option("--dataset", required=True, help=f"Dataset name: {DATASET_NAMES}, or package.module:Class.")
@option("--root", type=PATH_TYPE, help="Dataset directory or bag.  [default: data/DATASET]")
@option("--cache", metavar="PATH", help="Cache directory or s3:// address.  [default: store/DATASET.zarr]")
@option(
    "--preset",
    help="Set of specialists: default, accurate, fast, paper, classical or none.  [default: the cache's specialists]",
)
@make_cue_option(
    "specialist",
    "CUE=NAME",
    str,
    "Specialist for a cue: a name, package.module:Class, an ONNX description, or none. Repeatable.",
)
@make_cue_option("weights", "CUE=PATH", Path, "Weights for a cue's specialist. Repeatable.")
@option(
    "--size",
    metavar="HxW",
    callback=parse_size,
    help="Height and width of every cached frame.  [default: depends on the dataset]",
)
@option(
    "--mirror/--no-mirror",
    default=None,
    help="Also cache the cues of the mirrored image.  [default: on below 5,000 frames]",
)
@option(
    "--compact/--no-compact",
    default=None,
    help="Quantize cues more coarsely to save disk space.  [default: on from 5,000 frames]",
)
@split_file_option
@limit_option
@option("--dry-run", is_flag=True, help="Print the frame count, estimated size and device without writing the cache.")
@device_option
@option("--workers", type=POSITIVE_INT, help="Number of local workers.  [default: one per GPU, or one for the CPU]")
@option("--scheduler", metavar="ADDRESS", help="Address of a Dask scheduler whose workers replace the local ones.")
@skip_bad_option
@option("--drop-missing", is_flag=True, help="Drop cached frames whose files are no longer on disk.")
@option("--depth-scale", type=float, help="folder, recording: stored depth units per metre, such as 1000.")
@option(
    "--float-depth-scale",
    type=float,
    help="folder, recording: units per metre of floating-point depth maps.  [default: 1]",
)
@option(
    "--depth-range",
    metavar="MIN,MAX",
    callback=parse_numbers,
    help="folder, recording: expected depth range in metres, to confirm unusual values.",
)
@option(
    "--depth-orientation",
    metavar="stored|upright",
    help="folder, recording: the image that depth is aligned to, if EXIF specifies a rotation.",
)
@option("--focal", type=float, help="folder: focal length in pixels of the original images.  [default: EXIF]")
@option("--focal-size", metavar="HxW", callback=parse_size, help="folder: image size that --focal applies to.")
@option("--max-depth", type=float, help="folder, recording: ignore depth at or beyond this many metres.")
@add_label_options
@add_camera_options
@add_recording_options
@option(
    "--hold-out/--no-hold-out",
    default=None,
    help="recording: hold out validation and test segments. Stated splits are always kept.  [default: hold out]",
)
@option("--scenes", type=POSITIVE_INT, help="scenes: number of scenes to render, with 3 frames each.  [default: 200]")
@option(
    "--kinds", metavar="A,B", help="scenes: kinds of scene to render; see docs/scenes.md.  [default: room,street,ring]"
)
@option("--clip", type=POSITIVE_INT, help="scenes: render this many consecutive frames per scene instead of 3 views.")
@option("--lidar/--no-lidar", default=None, help="scenes: train on depth subsampled to a lidar's scan pattern.")
@print_result(text.format_extraction_result, text.serialize_extraction_result)
def extract(kinds: str | None, **arguments: Any) -> object:
    """Run the specialists on a dataset and cache their cues.

    Only missing or stale frames are computed, so repeating an interrupted command resumes it.
    """
    if arguments["workers"] and arguments["scheduler"]:
        raise click.UsageError("--workers and --scheduler are mutually exclusive. Omit one of them.")
    with suspend_garbage_collection():
        extract_dataset = thirdeye.extract  # the attribute access imports torch
    return extract_dataset(kinds=kinds.split(",") if kinds else None, **arguments)


COMMANDS = [extract]
