"""Options, parsers and click classes that the commands share."""

import gc
import json
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from functools import wraps
from pathlib import Path
from typing import Any

import click
from click import option

from ..common.errors import Interrupted, ThirdEyeError, translate_disk_full_errors, translate_memory_errors
from .messages import OptionFormatter, format_keywords_as_options

PATH_TYPE = click.Path(path_type=Path)
POSITIVE_INT = click.IntRange(min=1)
SPLIT_CHOICE = click.Choice(["train", "val", "test"])
device_option = option(
    "--device", help="Compute device: cpu, cuda, cuda:N or mps.  [default: an NVIDIA GPU if there is one]"
)
prior_option = option("--prior", metavar="hf:MODEL", help="Pretrained depth model that supplies fine detail.")
split_file_option = option(
    "--split-file",
    "split_files",
    metavar="[SPLIT=]FILE",
    multiple=True,
    help="List of the frames in a split, in BTS or monodepth2 format. Repeatable.",
)
limit_option = option("--limit", type=POSITIVE_INT, help="Add only the first N frames, divided among the splits.")
skip_bad_option = option("--skip-bad", is_flag=True, help="Exclude unreadable frames instead of failing.")
json_option = option("--json", "as_json", is_flag=True, help="Print one JSON object. Progress goes to stderr.")


class Command(click.Command):
    """A command that rejects repeated options, and reports the library's errors without a traceback."""

    def parse_args(self, context: click.Context, args: list[str]) -> list[str]:
        """Parse `args` into `context`. Reject a repeated single-value option, of which click keeps only the last."""
        *_, parameters = self.make_parser(context).parse_args(list(args))
        for parameter in parameters:
            if not isinstance(parameter, click.Option) or parameter.multiple:
                continue
            is_idempotent_flag = parameter.is_flag and not parameter.secondary_opts
            if parameters.count(parameter) > 1 and not is_idempotent_flag:
                flags = " or ".join(parameter.opts + parameter.secondary_opts)
                raise click.UsageError(f"{flags} is passed more than once. Pass it only once.", context)
        return super().parse_args(context, args)

    def invoke(self, context: click.Context) -> Any:
        """Run the command in `context`. The library's log and errors go to stderr, with keywords shown as options."""
        logger, handler = logging.getLogger("thirdeye"), logging.StreamHandler(sys.stderr)
        handler.setFormatter(OptionFormatter(self))
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
        try:
            with translate_memory_errors("this command"), translate_disk_full_errors():
                return super().invoke(context)
        except Interrupted as interruption:
            click.echo(format_keywords_as_options(str(interruption), self), err=True)
            context.exit(128 + interruption.signal)
        except ThirdEyeError as error:
            raise click.ClickException(format_keywords_as_options(str(error), self)) from error


class Group(click.Group):
    """A group whose commands are instances of `Command`."""

    command_class = Command


def parse_size(context: click.Context, parameter: click.Parameter, value: str | None) -> tuple[int, int] | None:
    """Parse `value`, HEIGHTxWIDTH. `context` and `parameter` are the arguments of a click callback."""
    if value is None:
        return None
    if not (match := re.fullmatch(r"([0-9]+)[xX]([0-9]+)", value)):
        raise click.BadParameter(f"{value!r} is not HEIGHTxWIDTH, such as 288x384.")
    return int(match[1]), int(match[2])


def parse_numbers(context: click.Context, parameter: click.Parameter, value: str | None) -> tuple[float, ...] | None:
    """Parse `value`, comma-separated numbers. `context` and `parameter` are the arguments of a click callback."""
    try:
        return None if value is None else tuple(map(float, value.split(",")))
    except ValueError:
        raise click.BadParameter(f"{value!r} is not {parameter.metavar}.") from None


def make_cue_option(name: str, metavar: str, convert: Callable[[str], Any], help: str) -> Callable[[Any], Any]:
    """Create a repeatable `--NAME CUE=VALUE` option.

    Args:
        name: The option's name, without dashes. The command's parameter is its plural.
        metavar: The placeholder in the help text, such as CUE=PATH.
        convert: Converts each VALUE.
        help: The help text.

    Returns:
        A click decorator. The command receives a dictionary from cue names to converted values.
    """

    def parse_pairs(context: click.Context, parameter: click.Parameter, pairs: Sequence[str]) -> dict[str, Any]:
        values_by_cue = {}
        for pair in pairs:
            cue, _, value = pair.partition("=")
            if not cue or not value or cue in values_by_cue:
                raise click.BadParameter(f"Expected {metavar}, at most once per cue, got {pair!r}.")
            values_by_cue[cue] = convert(value)
        return values_by_cue

    plural_name = f"{name.removesuffix('s')}s"
    return option(f"--{name}", plural_name, metavar=metavar, multiple=True, callback=parse_pairs, help=help)


def reject_epochs_with_steps(arguments: dict[str, Any]) -> None:
    """Raise a usage error if the command's `arguments` set both `epochs` and `steps`."""
    if arguments["epochs"] and arguments["steps"]:
        raise click.UsageError("Pass --epochs or --steps, not both.")


def add_camera_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --camera and --intrinsics to `command`."""
    intrinsics_option = option(
        "--intrinsics", metavar="FX,FY,CX,CY", callback=parse_numbers, help="Camera intrinsics, in input image pixels."
    )
    camera_option = option(
        "--camera", type=PATH_TYPE, help="Calibration file: ROS, OpenCV, Kalibr, Open3D or a 3x3 camera matrix."
    )
    return camera_option(intrinsics_option(command))


def add_recording_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options of the `recording` dataset to `command`."""
    for add_option in (
        option(
            "--max-offset",
            type=float,
            help="recording: maximum time between an image and its depth, in seconds.  [default: 0.05]",
        ),
        option("--depth-topic", help="recording: the bag's depth image or PointCloud2 topic."),
        option("--right-topic", help="recording: the bag's image topic of the right camera, for stereo labels."),
        option("--image-topic", help="recording: the bag's image topic."),
        option(
            "--max-frames",
            type=POSITIVE_INT,
            help="recording: subsample evenly to at most this many frames.  [default: 200]",
        ),
    ):
        command = add_option(command)
    return command


def add_label_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --labels and the options of the labellers to `command`."""
    for add_option in (
        option(
            "--camera-height",
            metavar="METRES",
            type=float,
            help="sfm: the camera's height above the ground, for scale.",
        ),
        option("--poses", metavar="FILE|TOPIC", help="sfm: the camera's trajectory or odometry, for scale."),
        option("--stereo-baseline", metavar="METRES", type=float, help="stereo: the distance between the cameras."),
        option(
            "--labels",
            type=click.Choice(["sensor", "stereo", "sfm"]),
            help="Source of the training depth.  [default: the first that the dataset allows]",
        ),
    ):
        command = add_option(command)
    return command


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector during heavy imports, then exclude all existing objects from later collections.

    Importing torch creates about a million long-lived objects, which every full collection would otherwise traverse.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def print_result(
    format_lines: Callable[[Any], Iterable[str]], to_json: Callable[[Any], object] = asdict
) -> Callable[[Any], Any]:
    """Create a decorator that adds --json to a command, and prints the command's result unless it is None.

    Args:
        format_lines: Converts the result to lines of text.
        to_json: Converts the result to a JSON-serializable object, for --json.

    Returns:
        The decorator.
    """

    def decorate(command: Callable[..., Any]) -> Callable[..., None]:
        @json_option
        @wraps(command)
        def run_and_print(as_json: bool, **arguments: Any) -> None:
            with redirect_stdout(sys.stderr):  # a custom specialist may print
                result = command(**arguments)
            if result is not None:
                click.echo(json.dumps(to_json(result)) if as_json else "\n".join(format_lines(result)))

        return run_and_print

    return decorate
