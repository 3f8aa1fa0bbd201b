"""`thirdeye export`: one ONNX file from RGB to metres, verified against PyTorch before it is written."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ... import __version__
from ...common.atomic_io import require_replaceable, write_output
from ...common.errors import ConfigurationError, PluginError, ResourceError, RunError, ThirdEyeError, translate_errors
from ...common.geometry.images import MAX_SIDE, MIN_SIDE, Size, check_size
from ...common.hashing import compute_digest
from ...pipeline.calibration.files import CameraLike, resolve_calibration
from ...specialists.dinov2.backbone import force_float32_backbones
from ..runs.input_geometry import InputGeometry
from ..runs.run import PRETRAINED_DIRECTORIES
from ..sparse_depth.fuser import get_max_exported_point_count
from .depth_model import DepthModel, load
from .export_checks import VerificationCase, build_verification_cases, compute_max_difference, create_cpu_session
from .export_int8 import Int8Check, load_validation_set, quantize_and_check
from .maps import FocalSource
from .onnx_graph import DepthGraph
from .onnx_metadata import OnnxMetadata

if TYPE_CHECKING:  # onnx is optional
    from onnx import ModelProto

FLOAT32_TOLERANCE, FLOAT16_TOLERANCE = 1e-3, 1e-2  # maximum relative difference from PyTorch's depth
EXACT_INPUTS = ("sparse_depth",)  # fusion inverts a matrix, so its constants stay in float32
PRETRAINED_LICENCE = "fitted on NYU Depth v2 (research use) and KITTI (CC BY-NC-SA 3.0), not for commercial use"


@dataclass
class ExportResult:
    """A description of an exported ONNX file.

    Attributes:
        file: Its path.
        size: The (height, width) of its input images.
        focal: Its focal length in pixels, or None if the intrinsics are an input.
        focal_source: The source of the focal length.
        difference: The maximum relative difference from PyTorch on a rendered room, before any int8 quantization.
        inputs: The names of its inputs.
        megabytes: Its size in MB.
        outputs: The names of its outputs.
        sparse_point_count: The number of rows of its input "sparse_depth", if it has that.
        int8: The accuracy with and without int8, if it is quantized.
        tensorrt_errors: The kinds of node in it that TensorRT's parser does not support.
    """

    file: str
    size: Size
    focal: float | None
    focal_source: str
    difference: float
    inputs: list[str]
    megabytes: float
    outputs: list[str]
    sparse_point_count: int | None
    int8: Int8Check | None
    tensorrt_errors: list[str]


@force_float32_backbones()
def export_onnx(
    out: Path,
    run: Path | None = None,
    size: Size | None = None,
    focal: float | None = None,
    intrinsics: Sequence[float] | None = None,
    camera: CameraLike | None = None,
    prior: str | None = None,
    half: bool = False,
    any_camera: bool = False,
    *,
    int8: bool = False,
    cache: str | None = None,
    sparse_depth: int | None = None,
    uncertainty: bool = False,
    sky: bool = False,
) -> ExportResult:
    """Export a run, with its specialists, as one ONNX file.

    The file takes "image", (1, H, W, 3) uint8 RGB, and returns "depth", (1, H, W) float32 metres.

    Args:
        out: The output file, with the suffix .onnx.
        run: A run directory, "shipped" (the default) or "shipped-fast".
        size: (H, W). By default the size of `camera`, or else of the training camera.
        focal: The focal length in pixels of the input images.
        intrinsics: fx, fy, cx, cy in those pixels, instead of `focal`.
        camera: A calibration or its file, instead of `focal`.
        prior: A depth model that supplies fine detail instead of the run's prior.
        half: Whether to store the weights as float16.
        any_camera: Whether to add the input "intrinsics", (1, 4) float32, instead of fixing the camera.
        int8: Whether to quantize the backbone's matrix products.
        cache: The cache whose validation frames check `int8`. By default the run's, or else rendered scenes.
        sparse_depth: If set, add the input "sparse_depth", (1, N, 3) float32 u, v and metres, with this N.
        uncertainty: Whether to add the output "uncertainty", (1, H, W) float32 metres.
        sky: Whether to add the output "sky", (1, H, W) bool.

    Returns:
        A description of the file.

    Raises:
        CacheError: `cache` cannot be read.
        ConfigurationError: A parameter is invalid, or the input size is out of range.
        PluginError: A specialist cannot be exported.
        RunError: ONNX Runtime's output differs from PyTorch's, or `int8` costs accuracy.
        ResourceError: The ONNX packages are not installed.
    """
    if not all(map(find_spec, ("onnxruntime", "onnxscript"))):
        raise ResourceError("Exporting needs ONNX. Install it with `pip install 'thirdeye[onnx]'`.")
    from ..onnx_export.tensorrt import list_tensorrt_errors
    from ..onnx_export.weights import convert_weights_to_half

    if out.suffix.lower() != ".onnx":
        raise ConfigurationError(f"`out` must have the suffix .onnx, got {str(out)!r}.")
    calibration = resolve_calibration(focal, intrinsics, camera)
    if any_camera and (calibration or focal is not None):
        raise ConfigurationError(
            "`any_camera` excludes `focal`, `intrinsics` and `camera`, since it makes the intrinsics an input of the "
            "file. Omit one of them."
        )
    if cache and not int8:
        raise ConfigurationError(f"`cache={cache!r}` only supplies the frames that check `int8`. Omit it, or add that.")
    check_size(size)
    if not size and calibration and calibration.size:
        size = _require_size_in_range(calibration.size, "`camera`")
    require_replaceable([out])

    model = load(run, "cpu", camera=calibration, prior=prior, keep_bars=True)
    size = size or _require_size_in_range(model.record.camera.source_size, "The training camera")
    if sparse_depth is not None and not 1 <= sparse_depth <= (max_count := get_max_exported_point_count(size)):
        raise ConfigurationError(
            f"`sparse_depth` must be 1 to {max_count} for images of {size[0]}x{size[1]}, got {sparse_depth}."
        )
    validation_set = load_validation_set(model, cache, size) if int8 else None
    _, focal_source = model.preprocessor.select_geometry(size, focal)  # before `any_camera` sets a calibration
    cases = build_verification_cases(model, size, focal, any_camera, sparse_depth)
    geometry, _ = model.preprocessor.select_geometry(size, focal)
    output_names = ["depth", *["uncertainty"] * uncertainty, *["sky"] * sky]
    proto = _trace_graph(model, DepthGraph(model, size, geometry, any_camera), cases[0], output_names)
    if is_verified_as_half := half and not int8:  # quantization starts from float32 weights
        convert_weights_to_half(proto, EXACT_INPUTS)
    difference = _verify_graph(model, proto, cases, is_verified_as_half)
    licence = _describe_licences(model, has_sparse_depth=bool(sparse_depth))
    metadata = _build_metadata(
        model, size, geometry, focal_source, licence, repr((half, int8, any_camera, sparse_depth))
    )
    int8_check = quantize_and_check(proto, metadata, validation_set, half, EXACT_INPUTS) if validation_set else None
    for key, value in metadata.to_properties().items():
        proto.metadata_props.add(key=key, value=value)
    proto.producer_name, proto.producer_version = "thirdeye", __version__
    write_output(out, content := proto.SerializeToString())
    return ExportResult(
        file=str(out),
        size=size,
        focal=None if any_camera else geometry.calibration.intrinsics.fx,
        focal_source=focal_source,
        difference=difference,
        inputs=list(cases[0].inputs),
        megabytes=len(content) / 1e6,
        outputs=output_names,
        sparse_point_count=sparse_depth,
        int8=int8_check,
        tensorrt_errors=list_tensorrt_errors(proto),
    )


def _require_size_in_range(size: Size, origin: str) -> Size:
    """Return `size`, the default input size from `origin`, if it is within the limits of `check_size`."""
    try:
        check_size(size)
    except ThirdEyeError:
        raise ConfigurationError(
            f"{origin} is for images of {size[0]}x{size[1]}, but each side of an exported input must be {MIN_SIDE} to "
            f"{MAX_SIDE} pixels. Pass a `size` of the same aspect ratio, and resize the images to it."
        ) from None
    return size


def _translate_export_errors(model: DepthModel) -> Any:
    hint = "Only specialists that are ONNX files or consist of PyTorch operations can be exported, up to 2 GB in total."
    # A custom specialist can raise any exception.
    return translate_errors(f"Cannot export {model.run.directory}", hint, Exception, error_type=PluginError)


def _trace_graph(model: DepthModel, graph: DepthGraph, case: VerificationCase, output_names: list[str]) -> ModelProto:
    """Return `graph` as ONNX, with the inputs of `case` and the outputs `output_names`."""
    from ..onnx_export.tracer import trace_module

    def compute_outputs(**inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        outputs = graph(**inputs)
        return {name: outputs[name] for name in output_names}

    # Tracing another image than the verified one exposes any value that is wrongly stored as a constant.
    inputs = case.inputs | {"image": 255 - np.flip(case.inputs["image"], 2)}
    with _translate_export_errors(model):
        return trace_module(compute_outputs, {name: torch.from_numpy(values) for name, values in inputs.items()})


def _verify_graph(model: DepthModel, proto: ModelProto, cases: Sequence[VerificationCase], half: bool) -> float:
    """Return the difference of `proto` from `model` on `cases`, or raise RunError if it exceeds the tolerance."""
    with _translate_export_errors(model):
        difference = compute_max_difference(create_cpu_session(proto), cases)
    if not difference <= (FLOAT16_TOLERANCE if half else FLOAT32_TOLERANCE):
        hint = "Omit `half`" if half else "Upgrade onnxruntime"
        raise RunError(
            f"ONNX Runtime differs from PyTorch by {difference:.2%} on {model.run.directory}, so nothing was written. "
            f"{hint}, or use `thirdeye.load`."
        )
    return difference


def _describe_licences(model: DepthModel, has_sparse_depth: bool) -> str:
    """Return the terms of the weights of the fusion network, of each specialist and of sparse depth fusion."""
    record, end_to_end = model.record, model.end_to_end
    dataset_names = ", ".join(dict.fromkeys(source.dataset.name for source in record.sources))
    terms = PRETRAINED_LICENCE if model.run.is_pretrained else f"the terms of its training data ({dataset_names})"
    if record.init and not model.run.is_pretrained:
        initial_name = Path(record.init).name
        terms += f" and of {initial_name}" + (f", {PRETRAINED_LICENCE}" * (initial_name in PRETRAINED_DIRECTORIES))
    specialists = [*end_to_end.specialists.values(), *filter(None, [end_to_end.prior_specialist])]
    cues_by_licence: dict[str, set[str]] = defaultdict(set)
    for _, specialist in specialists:
        cues_by_licence[specialist.licence].add(specialist.cue.name)
    cue_terms = [f"Cues {', '.join(sorted(cues))}: {licence}." for licence, cues in cues_by_licence.items()]
    sparse_depth_terms = [f"Sparse depth fusion: {PRETRAINED_LICENCE}."] if has_sparse_depth else []
    return " ".join([f"Fusion network: {terms}.", *cue_terms, *sparse_depth_terms])


def _build_metadata(
    model: DepthModel, size: Size, geometry: InputGeometry, focal_source: FocalSource, licence: str, options: str
) -> OnnxMetadata:
    calibration = geometry.calibration
    return OnnxMetadata(
        input_size=size,
        intrinsics=calibration.intrinsics,
        distortion=calibration.distortion,
        fisheye=calibration.fisheye,
        focal_source=focal_source,
        scales_with_focal=any(camera.calibrated for camera in model.record.cameras),
        unit="metres" if model.prediction_builder.is_metric else "relative",
        png16_max_depth=model.prediction_builder.compute_png16_max_depth(geometry),
        licence=licence,
        model_hash=compute_digest(
            model.run.compute_weights_hash(), model.end_to_end.prior_hash, calibration.model_dump_json(), options
        ),
        thirdeye_version=__version__,
    )
