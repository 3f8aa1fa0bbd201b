"""The `export` command."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click
from click import option

from .options import PATH_TYPE, POSITIVE_INT, Command, add_camera_options, parse_size, print_result, prior_option

if TYPE_CHECKING:
    from ..fusion.prediction.export import ExportResult


def _format_export_result(result: ExportResult) -> Iterator[str]:
    height, width = result.size
    yield f"{result.file}: input 'image' is uint8 RGB (1, {height}, {width}, 3), output 'depth' is in metres."
    if result.focal is None:
        yield "Input 'intrinsics' is float32 (1, 4): fx, fy, cx, cy in pixels of that image."
    else:
        yield f"Focal length {result.focal:.0f} px ({result.focal_source})."
    if result.sparse_point_count:
        yield (
            f"Input 'sparse_depth' is float32 (1, {result.sparse_point_count}, 3): u, v in pixels and depth in metres. "
            "Fill unused rows with 0."
        )
    if "uncertainty" in result.outputs:
        yield "Output 'uncertainty' is the expected absolute error in metres."
    if "sky" in result.outputs:
        yield "Output 'sky' is a bool mask."
    subject = "Before quantization, ONNX Runtime" if result.int8 else "ONNX Runtime"
    yield f"File size {result.megabytes:.1f} MB. {subject} is within {result.difference:.3%} of PyTorch."
    if check := result.int8:
        yield f"AbsRel is {check.abs_rel:.4f} with int8 and {check.float_abs_rel:.4f} without, on {check.frames}."
    if result.tensorrt_errors:
        hint = " For TensorRT, omit --int8." if result.int8 else ""
        yield f"TensorRT 8.6 does not support this file's {', '.join(result.tensorrt_errors)}.{hint}"


@click.command(cls=Command)
@option(
    "--run", type=PATH_TYPE, help="Run directory, or a pretrained model: shipped or shipped-fast.  [default: shipped]"
)
@option("--out", type=PATH_TYPE, default="thirdeye.onnx", show_default=True, help="Output file, with the suffix .onnx.")
@option(
    "--size",
    metavar="HxW",
    callback=parse_size,
    help="Size of the input images.  [default: that of --camera, else of the training camera]",
)
@option(
    "--focal",
    type=float,
    help="Focal length in pixels of the input images.  [default: the training camera's field of view]",
)
@add_camera_options
@option("--any-camera", is_flag=True, help="Add the input 'intrinsics' instead of fixing the camera.")
@option("--half", is_flag=True, help="Store the weights as float16, which halves the file size.")
@option(
    "--int8", is_flag=True, help="Quantize the backbone for ONNX Runtime on a CPU, if AbsRel rises by at most 0.002."
)
@option(
    "--cache",
    help="Cache whose validation frames check --int8.  [default: the run's training cache, else rendered scenes]",
)
@option("--sparse-depth", metavar="N", type=POSITIVE_INT, help="Add the input 'sparse_depth', of up to N points.")
@option("--uncertainty", is_flag=True, help="Add the output 'uncertainty'.")
@option("--sky", is_flag=True, help="Add the output 'sky'.")
@prior_option
@print_result(_format_export_result)
def export(**arguments: Any) -> object:
    """Export a run and its specialists as one ONNX file, for ONNX Runtime and TensorRT.

    The file maps an RGB image of a fixed size to depth in metres. It is written only if ONNX Runtime matches PyTorch
    on a rendered scene.
    """
    from ..fusion.prediction.export import export_onnx

    return export_onnx(**arguments)


COMMANDS = [export]
