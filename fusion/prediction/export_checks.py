"""Verifies an exported graph in ONNX Runtime against the model that it was traced from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Intrinsics, Size, make_centered_intrinsics
from ...common.onnx_runtime import import_onnxruntime
from ...pipeline import rendering
from .depth_model import DepthModel
from .result import Prediction

MAX_RENDERED_SIDE = 320  # pixels. A larger test image is upscaled, since rendering would take longer than the export
# Fusion selects each cell's nearest points, so rounding can change the selection, and with it a few pixels.
SPARSE_DEPTH_PERCENTILE = 99


class VerificationCase(NamedTuple):
    """The `inputs` of an ONNX file, and PyTorch's `prediction` for them."""

    inputs: dict[str, np.ndarray]
    prediction: Prediction


def create_cpu_session(proto: Any) -> Any:
    """Return an ONNX Runtime session of the ModelProto `proto`, with as many threads as PyTorch."""
    onnxruntime = import_onnxruntime("Exporting")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])


def render_view(kind: str, seed: int, size: Size) -> rendering.View:
    """Render the scene of `kind` with `seed` at the aspect ratio of `size`, with sides of at most MAX_RENDERED_SIDE."""
    scale, scene = min(MAX_RENDERED_SIDE / max(size), 1), rendering.build_scene(kind, seed)
    return rendering.render(
        scene, scene.camera(0.5), (max(round(size[0] * scale), 16), max(round(size[1] * scale), 16))
    )


def build_verification_cases(
    model: DepthModel, size: Size, focal: float | None, any_camera: bool, point_count: int | None
) -> list[VerificationCase]:
    """Predict a rendered room with `model`, once for each camera to verify.

    Args:
        model: The model. With `any_camera`, its calibration is left at the training camera's, without distortion.
        size: The image's size.
        focal: The user's focal length in pixels.
        any_camera: Whether the intrinsics are an input.
        point_count: The number of rows of the input "sparse_depth", or None if there is no such input.
    """
    view = render_view("room", 0, size)
    rgb, inputs = cv2.resize(view.rgb, size[::-1]), {}
    if point_count:
        generator = np.random.default_rng(0)
        pixels = generator.uniform(0, 1, (point_count, 2)) * (size[1] - 1, size[0] - 1)
        columns, rows = pixels.round().astype(int).T
        depths = cv2.resize(view.depth, size[::-1], interpolation=cv2.INTER_NEAREST)[rows, columns]
        inputs["sparse_depth"] = np.column_stack([pixels, depths]).astype(np.float32)[None]

    def predict_case(**camera_inputs: np.ndarray) -> VerificationCase:
        points = inputs["sparse_depth"][0] if point_count else None
        prediction = model.predict(rgb, focal, sparse_depth=points)
        return VerificationCase({"image": rgb[None], **camera_inputs, **inputs}, prediction)

    if not any_camera:
        return [predict_case()]
    default_geometry, _ = model.preprocessor.select_geometry(size, None)
    default = default_geometry.calibration.intrinsics
    centered = make_centered_intrinsics(size, default.fx)
    cases = []
    for intrinsics in Intrinsics(2 * centered.fx, 2.1 * centered.fy, 0.9 * centered.cx, 1.2 * centered.cy), default:
        model.calibration = Calibration(intrinsics=intrinsics)
        cases.append(predict_case(intrinsics=np.array([intrinsics], np.float32)))
    return cases


def compute_max_difference(session: Any, cases: Sequence[VerificationCase]) -> float:
    """Return the largest relative difference of the depth and any uncertainty of `session` from those of `cases`."""
    output_names = [output.name for output in session.get_outputs() if output.name != "sky"]
    differences = []
    for inputs, prediction in cases:
        valid_mask = cv2.erode(np.isfinite(prediction.depth).astype(np.uint8), np.ones((9, 9))) > 0
        percentile = SPARSE_DEPTH_PERCENTILE if "sparse_depth" in inputs else 100
        for name, values in zip(output_names, session.run(output_names, inputs), strict=True):
            errors = np.abs(values[0] - getattr(prediction, name)) / prediction.depth
            differences.append(np.percentile(errors[valid_mask], percentile))
    return float(np.max(differences))
