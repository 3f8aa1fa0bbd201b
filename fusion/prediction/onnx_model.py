"""Runs a file from `thirdeye export` for `thirdeye predict`. It imports no torch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...common.errors import ConfigurationError, DataError, ResourceError, RunError, translate_errors
from ...common.geometry.calibration import Calibration
from ...common.geometry.cropping import crop_calibration
from ...common.geometry.images import Box, crop_and_resize
from ...common.geometry.undistortion import compute_pinhole_intrinsics
from ...common.onnx_runtime import import_onnxruntime
from ..runs.input_geometry import SAME_CAMERA_TOLERANCE, InputGeometry, TrainingCamera
from ..sparse_depth.points import SparseDepthLike
from .onnx_metadata import OnnxMetadata
from .photo import ImageLike, open_photo
from .preprocessing import ImagePreprocessor, PreparedImage, attach_sparse_depth
from .result import Prediction

MIN_OPTIMIZED_IMAGE_COUNT = 8  # for fewer images, ONNX Runtime's kernel fusions take longer than they save
UNLIMITED_FOCAL_RANGE = 1e-9, 1e18  # pixels. A file whose intrinsics are an input clamps them itself


def is_onnx_file(run: Path | None) -> bool:
    """Return whether the user's `run` names an ONNX file instead of a run."""
    return run is not None and Path(run).suffix.lower() == ".onnx" and not Path(run).is_dir()


def _create_session(path: Path, device: str | None, image_count: float) -> Any:
    """Open `path` on `device` for `image_count` images, as `OnnxDepthModel` defines them."""
    onnxruntime = import_onnxruntime(path)
    has_cuda = "CUDAExecutionProvider" in onnxruntime.get_available_providers()
    device_type, _, device_index = (device or ("cuda" if has_cuda else "cpu")).partition(":")
    if device_type not in ("cpu", "cuda") or (device_index and not device_index.isdecimal()):
        raise ConfigurationError(f"`device` must be 'cpu', 'cuda' or 'cuda:N' for an ONNX file, got {device!r}.")
    providers: list[object] = ["CPUExecutionProvider"]
    if device_type == "cuda":
        if not has_cuda:
            raise ResourceError(f"`device={device!r}` needs the package onnxruntime-gpu. Install it, or use 'cpu'.")
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": int(device_index or 0)}))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # errors are raised, and would otherwise be printed as well
    if image_count < MIN_OPTIMIZED_IMAGE_COUNT:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    # onnxruntime's errors have no common base class.
    with translate_errors(f"Cannot load {path}", "Write it with `thirdeye export`.", Exception, error_type=RunError):
        return onnxruntime.InferenceSession(path, options, providers=providers)


def _is_same_lens(calibration: Calibration, file_calibration: Calibration) -> bool:
    """Return whether `calibration`, resized to the file's input, is `file_calibration` up to rounding."""
    assert file_calibration.size
    resized = calibration.resize_to(file_calibration.size)
    tolerance = SAME_CAMERA_TOLERANCE * file_calibration.intrinsics.fx
    has_same_model = (resized.distortion, resized.fisheye) == (file_calibration.distortion, file_calibration.fisheye)
    return has_same_model and np.allclose(resized.intrinsics, file_calibration.intrinsics, 0, tolerance)


class _FilePreprocessor(ImagePreprocessor):
    """Selects each image's camera as for a run that was trained on only the file's camera, and resizes it to the input.

    Args:
        path: The file, for error messages.
        metadata: Its metadata.
        any_camera: Whether the intrinsics are an input of the file.
        calibration: The user's calibration for all images, if any.
        keep_bars: Whether to skip letterbox detection.
    """

    def __init__(
        self, path: Path, metadata: OnnxMetadata, any_camera: bool, calibration: Calibration | None, keep_bars: bool
    ) -> None:
        size, intrinsics = metadata.input_size, compute_pinhole_intrinsics(metadata.calibration)
        camera = TrainingCamera(
            source_size=size,
            box=(0, 0, *size),
            size=size,
            intrinsics=intrinsics,
            focals=UNLIMITED_FOCAL_RANGE if any_camera else (intrinsics.mean_focal,) * 2,
            calibrated=metadata.scales_with_focal,
            calibration=metadata.calibration
            if metadata.focal_source == "given" or metadata.calibration.distorted
            else None,
        )
        super().__init__([camera], calibration, keep_bars, needs_detail_image=False, second_pass_size=None)
        self.path, self.metadata = path, metadata

    def prepare_image(
        self, image: ImageLike, focal: float | None = None, previous_box: Box | None = None
    ) -> PreparedImage:
        """Like the base method, without undistortion, which is part of the file. `rgb` of the result is uint8."""
        photo = open_photo(image, partial(self._find_content_box, previous_box))
        geometry, focal_source = self.select_geometry(
            photo.rgb.shape[:2], focal, photo.exif_focal, photo.content_box, photo.path
        )
        name, size, calibration = photo.path or "The image", self.metadata.input_size, geometry.calibration
        if geometry.size != size:
            _, _, height, width = photo.content_box
            raise DataError(
                f"{name} shows {height}x{width} pixels, but {self.path} takes the aspect ratio of {size[0]}x{size[1]}. "
                f"Run `thirdeye export --size {height}x{width}`."
            )
        file_calibration = self.metadata.calibration
        if (calibration.distorted or file_calibration.distorted) and not _is_same_lens(calibration, file_calibration):
            raise DataError(
                f"{name} has the focal length {calibration.intrinsics.fx:.0f} px and the distortion "
                f"{calibration.distortion}, but {self.path} is for another lens. Run `thirdeye export` with "
                "this camera's calibration."
            )
        focal_source = self.metadata.focal_source if focal_source == "training camera" else focal_source
        return PreparedImage(photo, geometry, focal_source, crop_and_resize(photo.rgb, photo.content_box, size), None)


class OnnxDepthModel:
    """An exported file, with the methods of `DepthModel` that `predict_files` calls.

    Images of the file's aspect ratio are resized to its input. If the file has a fixed camera, the depth of an image
    with another focal length is scaled in proportion.

    Args:
        path: The file.
        device: "cpu", "cuda" or "cuda:N". By default a GPU, if ONNX Runtime supports one.
        calibration: The camera of all images, or None to select one per image.
        keep_bars: Whether to treat a letterbox as part of the scene.
        image_count: The number of images to predict, if it is known.

    Attributes:
        device: The device whose batch size applies. The file takes one image at a time, so it is always "cpu".

    Raises:
        ConfigurationError: `device` is invalid.
        ResourceError: ONNX Runtime is not installed, or does not support `device`.
        RunError: `path` is not a file from `thirdeye export`.
    """

    device = "cpu"

    def __init__(
        self,
        path: Path,
        device: str | None = None,
        calibration: Calibration | None = None,
        keep_bars: bool = False,
        image_count: float = math.inf,
    ) -> None:
        self.path, self._session = path, _create_session(path, device, image_count)
        failure, hint = f"{path} lacks ThirdEye's metadata", "Write it with `thirdeye export` of this release."
        with translate_errors(failure, hint, (KeyError, ValueError), error_type=RunError):
            self.metadata = OnnxMetadata.from_properties(self._session.get_modelmeta().custom_metadata_map)
        self._input_shapes = {value.name: value.shape for value in self._session.get_inputs()}
        self._output_names = [value.name for value in self._session.get_outputs()]
        any_camera = "intrinsics" in self._input_shapes
        self.preprocessor = _FilePreprocessor(path, self.metadata, any_camera, calibration, keep_bars)

    @property
    def calibration(self) -> Calibration | None:
        """The camera of all images, or None to select one per image. It can be assigned between calls."""
        return self.preprocessor.calibration

    @calibration.setter
    def calibration(self, calibration: Calibration | None) -> None:
        self.preprocessor.calibration = calibration

    def compute_png16_max_depth(self, geometry: InputGeometry) -> float:
        """Return the depth in metres that a 16-bit PNG must be able to represent for an image with `geometry`."""
        file_focal = self.preprocessor.training_cameras[0].intrinsics.mean_focal
        focal_ratio = geometry.depth_factor * geometry.network_intrinsics.mean_focal / file_focal
        return self.metadata.png16_max_depth * focal_ratio

    def require_support(self, formats: Sequence[str], all_points: bool, has_sparse_depth: bool) -> None:
        """Raise ConfigurationError if the file lacks an input or output that the other arguments need.

        Args:
            formats: The names of the output formats.
            all_points: Whether point clouds and meshes keep the sky.
            has_sparse_depth: Whether the images have measurements.
        """
        if "cues" in formats:
            raise ConfigurationError(f"`formats` includes 'cues', which {self.path} does not output. Use its run.")
        requirements = {
            "uncertainty": ("uncertainty" in formats, "the format 'uncertainty'", "--uncertainty"),
            "sky": (not all_points and {"ply", "mesh"} & set(formats), "excluding the sky from 3D points", "--sky"),
            "sparse_depth": (has_sparse_depth, "`sparse_depth`", "--sparse-depth N"),
        }
        for name, (is_required, purpose, option) in requirements.items():
            if is_required and name not in (*self._input_shapes, *self._output_names):
                raise ConfigurationError(
                    f"{self.path} lacks {name!r}, which {purpose} needs. Run `thirdeye export {option}`."
                )

    def predict_batch(self, batch: Sequence[PreparedImage]) -> list[Prediction]:
        """Return the prediction for each image of `batch`, from `preprocessor.prepare_image`."""
        return list(map(self._predict_image, batch))

    def predict_all(
        self,
        images: Iterable[ImageLike],
        focal: float | None = None,
        *,
        sparse_depth: Iterable[SparseDepthLike | None] | None = None,
    ) -> Iterator[Prediction]:
        """Predict each of `images`, with `focal` and `sparse_depth` as for `DepthModel.predict_all`."""
        prepared_images = self.preprocessor.prepare_images(images, focal)
        return map(self._predict_image, attach_sparse_depth(prepared_images, sparse_depth))

    def video(
        self,
        frames: Iterable[ImageLike],
        focal: float | None = None,
        live: bool = True,
        content_box: Box | None = None,
        *,
        sparse_depth: Iterable[SparseDepthLike | None] | None = None,
    ) -> Iterator[Prediction]:
        """Predict `frames` independently, with `focal`, `content_box` and `sparse_depth` as for `DepthModel.video`.

        `live` has no effect, since no frame is read ahead.
        """
        images = self.preprocessor.prepare_images(frames, focal, track_content_box=True, content_box=content_box)
        return map(self._predict_image, attach_sparse_depth(images, sparse_depth))

    def _build_point_input(self, image: PreparedImage) -> np.ndarray:
        """Return the input "sparse_depth". If `image` has more points than rows, a fixed random subset is used."""
        rows = np.zeros(self._input_shapes["sparse_depth"], np.float32)
        if image.sparse_points is not None:
            top, left, height, width = image.photo.content_box
            points = np.random.default_rng(0).permutation(image.sparse_points)[: rows.shape[1]]
            scales = np.array(image.geometry.size[::-1]) / (width, height)
            rows[0, : len(points), :2] = (points[:, :2] - (left, top) + 0.5) * scales - 0.5
            rows[0, : len(points), 2] = points[:, 2] / image.geometry.depth_factor
        return rows

    def _predict_image(self, image: PreparedImage) -> Prediction:
        geometry, photo, points = image.geometry, image.photo, image.sparse_points
        inputs = {"image": np.ascontiguousarray(image.rgb.transpose(1, 2, 0))[None]}
        if "intrinsics" in self._input_shapes:
            inputs["intrinsics"] = np.array([geometry.network_intrinsics], np.float32)
        if "sparse_depth" in self._input_shapes:
            inputs["sparse_depth"] = self._build_point_input(image)
        results = self._session.run(self._output_names, inputs)
        outputs = {name: values[0] for name, values in zip(self._output_names, results, strict=True)}
        depth, (top, left, _, _) = outputs["depth"], photo.content_box
        height, width = photo.rgb.shape[:2]
        max_measured_depth = 0 if points is None else float(points[:, 2].max())
        return Prediction(
            rgb=photo.rgb,
            calibration=crop_calibration(geometry.calibration, (-top, -left, height, width)),
            focal_source=image.focal_source,
            metric=self.metadata.unit == "metres" or points is not None,
            opaque_mask=photo.opaque_mask,
            content_box=photo.content_box,
            log_depth=np.log(depth) + math.log(geometry.depth_factor),
            relative_error=outputs.get("uncertainty", math.nan) / depth,
            coarse_sky=outputs.get("sky", np.zeros(depth.shape, bool)),
            cues={},
            cue_declarations=[],
            png16_max_depth=max(self.compute_png16_max_depth(geometry), max_measured_depth),
            sparse_points=None if points is None else points[:, :3],
        )
