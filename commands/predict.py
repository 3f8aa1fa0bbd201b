"""The `predict` command."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import click
from click import option

from ..common.errors import format_count
from .messages import format_keywords_as_options
from .options import (
    PATH_TYPE,
    POSITIVE_INT,
    Command,
    add_camera_options,
    device_option,
    json_option,
    parse_numbers,
    parse_size,
    prior_option,
    suspend_garbage_collection,
)

if TYPE_CHECKING:
    from ..fusion.prediction.outputs import Metadata

FORMAT_NAMES = "npy, png16, color, side-by-side, gray, ply, mesh, disparity, uncertainty, cues, bag, kitti"


def _format_metadata(metadata: Metadata) -> str:
    """Return the line that reports the outputs of one input."""
    line = f"{', '.join(metadata['files'])}: focal length {metadata['focal']:.0f} px ({metadata['focal_source']})"
    _, _, height, width = metadata["picture"]
    if (height, width) != metadata["size"]:
        line += f", for the {height}x{width} content inside its letterbox"
    if point_counts := metadata.get("sparse_point_counts"):
        line += f", {format_count(round(sum(point_counts) / len(point_counts)), 'sparse point')} per frame"
    elif "sparse_point_count" in metadata:
        line += f", {format_count(metadata['sparse_point_count'], 'sparse point')}"
    return click.format_filename(line)


@click.command(cls=Command)
@click.argument("inputs", nargs=-1, required=True, type=PATH_TYPE)
@option("--out", type=PATH_TYPE, required=True, help="Output directory.")
@option(
    "--run",
    type=PATH_TYPE,
    help="Run directory, ONNX file from `export`, shipped or shipped-fast.  [default: shipped]",
)
@option(
    "--size",
    metavar="HxW",
    callback=parse_size,
    help="Add a second forward pass with this many pixels, which supplies fine detail.",
)
@option(
    "--format",
    "formats",
    metavar="NAME,...",
    default="npy,color",
    show_default=True,
    help=f"Output formats: {FORMAT_NAMES}.",
)
@option(
    "--focal",
    type=float,
    help="Focal length in pixels of the inputs.  [default: from the recording or EXIF, else the training camera's]",
)
@add_camera_options
@option(
    "--sparse-depth",
    metavar="PATH|TOPIC",
    help="Range measurements to fuse: a depth map, a directory of maps paired by stem, or a bag's depth image, "
    "PointCloud2 or LaserScan topic.",
)
@option(
    "--sparse-depth-std",
    metavar="METRES|N%",
    help="Standard deviation of the measurements, such as 0.03 or 2%.  [default: estimated]",
)
@option(
    "--sparse-depth-scale",
    type=float,
    help="Units per metre of the measurements.  [default: the recording's, or --depth-scale; floats are metres]",
)
@option(
    "--sparse-depth-range",
    metavar="MIN,MAX",
    callback=parse_numbers,
    help="Plausible depth of the maps in metres, which checks their unit.  [default: 0.1,200]",
)
@option(
    "--sparse-depth-orientation",
    type=click.Choice(["stored", "upright"]),
    help="The pixels that a map is aligned to, if its image has an EXIF orientation and both fit.",
)
@option("--image-topic", help="The bag's image topic.  [default: its only color topic, or the left one]")
@option(
    "--max-offset",
    type=float,
    help="Maximum time between an image and its sparse depth, in seconds.  [default: by the sensor's rate]",
)
@option(
    "--depth-scale",
    type=float,
    help="Units per metre in png16.  [default: the finest standard unit that covers the model's range]",
)
@option("--colormap", default="magma_r", show_default=True, help="Matplotlib colormap, from near to far.")
@option(
    "--range",
    metavar="NEAR,FAR",
    callback=parse_numbers,
    help="Depth range in metres for colors and gray levels.  [default: fitted to each input]",
)
@option(
    "--max-points",
    type=POSITIVE_INT,
    default=1_000_000,
    show_default=True,
    help="Maximum number of points in ply and mesh.",
)
@option("--all-points", is_flag=True, help="Keep the sky in ply, mesh and bag, and flying pixels in ply and mesh.")
@option("--keep-bars", is_flag=True, help="Treat a letterbox as part of the scene instead of cropping it.")
@option("--seconds", type=float, help="Duration of a camera recording.  [default: until Ctrl-C]")
@prior_option
@device_option
@json_option
def predict(as_json: bool, formats: str, **arguments: Any) -> None:
    """Predict metric depth for photos, videos and recordings.

    INPUTS are image files, video files, ROS bags, directories (searched recursively) or camera indices such as 0. A
    failed input is reported, the others are processed, and the exit status is 1.
    """
    with suspend_garbage_collection():
        from ..fusion.prediction.file_inference import predict_files
        from ..fusion.prediction.onnx_model import is_onnx_file
        from ..fusion.prediction.settings import OutputOptions
        from ..fusion.prediction.sparse_depth_files import SparseDepthOptions

        if not is_onnx_file(arguments["run"]):
            from ..fusion.prediction import depth_model  # noqa: F401  # torch, while the collector is suspended

    arguments["options"] = OutputOptions(**{field.name: arguments.pop(field.name) for field in fields(OutputOptions)})
    sparse_options = {name: arguments.pop(f"sparse_depth_{name}") for name in ("scale", "range", "std", "orientation")}
    if arguments["sparse_depth"] is not None:
        arguments["sparse_depth"] = SparseDepthOptions(arguments["sparse_depth"], **sparse_options)
    elif names := [name for name, value in sparse_options.items() if value is not None]:
        raise click.UsageError(f"--sparse-depth-{names[0]} has no effect without --sparse-depth.")
    format_names = [name.strip().lower() for name in formats.split(",")]
    results, stdout = [], sys.stdout
    with redirect_stdout(sys.stderr):  # a custom specialist may print
        for result in predict_files(formats=format_names, **arguments):
            results.append(result)
            if "error" in result:
                result["error"] = format_keywords_as_options(result["error"], predict)
                click.echo(f"Error: {result['error']}", err=True)
            elif not as_json:
                click.echo(_format_metadata(result), stdout)
    if as_json:
        click.echo(json.dumps({"inputs": results}))
    if failure_count := sum("error" in result for result in results):
        raise click.ClickException(
            f"{failure_count:,} of {format_count(len(results), 'file')} failed. See the errors above."
        )


COMMANDS = [predict]
