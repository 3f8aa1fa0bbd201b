"""The camera that a run trained on, and how another camera's image is resized and rescaled to match it."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Box, Intrinsics, Size, make_centered_intrinsics, resize_intrinsics
from ...common.geometry.undistortion import compute_pinhole_intrinsics
from ...common.strict_model import StrictModel

if TYPE_CHECKING:  # predicting with an ONNX file needs no cache
    from ...pipeline.cache import FrameRecord

SAME_CAMERA_TOLERANCE = 0.01  # relative difference in aspect ratio or focal length
# Below this log ratio of aspect ratios, an image is stretched to the cache's size, as an uncropped KITTI frame is. A
# network that trained on one grid size has about 50% more error with one more row of cells.
MAX_STRETCH = 0.06
MAX_INPUT_SIDE = 2048  # pixels; bounds the cost of a panorama
SIMILAR_SIZE_RATIO = 1.1


class TrainingCamera(StrictModel):
    """The most common camera among a cache's training frames, as stored in run.json.

    Attributes:
        source_size: The (height, width) of the source images.
        box: The crop of the source images that the cache holds.
        size: The cache's size.
        intrinsics: The pinhole intrinsics at `size`.
        focals: The minimum and maximum focal length of all training frames, at `size`.
        calibrated: False if the focal length was assumed.
        calibration: The user's calibration, with any distortion.
    """

    source_size: Size
    box: Box
    size: Size
    intrinsics: Intrinsics
    focals: tuple[float, float]
    calibrated: bool
    calibration: Calibration | None = None

    @classmethod
    def from_frames(cls, frames: Sequence[FrameRecord], size: Size) -> Self:
        """Return the median camera among the `frames` of the most common source size, for a cache of `size`."""
        ((source_size, _),) = Counter(frame.source_size for frame in frames).most_common(1)
        candidates = [frame for frame in frames if frame.source_size == source_size]
        median_frame = sorted(candidates, key=lambda frame: frame.intrinsics)[len(candidates) // 2]
        focals = [Intrinsics(*frame.intrinsics).mean_focal for frame in frames]
        return cls(
            source_size=source_size,
            box=median_frame.box,
            size=size,
            intrinsics=median_frame.intrinsics,
            focals=(min(focals), max(focals)),
            calibrated=median_frame.calibrated,
            calibration=Calibration.model_validate_json(median_frame.calibration) if median_frame.calibration else None,
        )

    def compute_source_views(self) -> dict[Size, Intrinsics]:
        """Return the intrinsics, in source pixels, of the cached crop and of the uncropped image, by their sizes."""
        top, left, height, width = self.box
        cropped = resize_intrinsics(self.intrinsics, (0, 0, *self.size), (height, width))
        uncropped = cropped._replace(cx=cropped.cx + left, cy=cropped.cy + top)
        return {(height, width): cropped, self.source_size: uncropped}


class InputGeometry(NamedTuple):
    """How one image is resized for the network, and with which intrinsics.

    Attributes:
        calibration: The image's camera, in the image's pixels.
        size: The network's input size.
        network_intrinsics: The intrinsics at `size`, with the focal length clamped to the training range.
        depth_factor: The factor on the network's depth that compensates for the clamping.
    """

    calibration: Calibration
    size: Size
    network_intrinsics: Intrinsics
    depth_factor: float


def round_input_size(sides: np.ndarray) -> Size:
    """Round `sides`, (height, width), to multiples of 16 from 16 to MAX_INPUT_SIDE."""
    height, width = (16 * np.round(sides / 16)).clip(16, MAX_INPUT_SIDE).astype(int).tolist()
    return height, width


def _compute_aspect_error(first: Size, second: Size) -> float:
    """Return the absolute log ratio of the aspect ratios of `first` and `second`."""
    return abs(math.log(first[0] / first[1] * second[1] / second[0]))


def select_input_geometry(
    cameras: Sequence[TrainingCamera], size: Size, focal: float | None, calibration: Calibration | None = None
) -> InputGeometry:
    """Match an image to the training camera with the nearest aspect ratio.

    Args:
        cameras: The run's training cameras.
        size: The image's (height, width).
        focal: The focal length in the image's pixels, or None for the training camera's field of view.
        calibration: The image's calibration at `size`. It overrides `focal`.
    """
    views = [(camera, *view) for camera in cameras for view in camera.compute_source_views().items()]
    camera, view_size, view_intrinsics = min(views, key=lambda view: _compute_aspect_error(view[1], size))
    has_same_aspect = _compute_aspect_error(view_size, size) < SAME_CAMERA_TOLERANCE
    if not (calibration or focal) and camera.calibration and has_same_aspect:
        calibration = camera.calibration.resize_to(size)
    if calibration:
        intrinsics = compute_pinhole_intrinsics(calibration)
    else:
        intrinsics = _estimate_intrinsics(view_size, view_intrinsics, size, focal)

    input_size = camera.size
    if _compute_aspect_error(camera.box[2:], size) >= MAX_STRETCH:  # keep the training's pixel count and pixel aspect
        scale = math.sqrt(math.prod(view_size) / math.prod(size))
        input_size = round_input_size(np.array(size) * camera.size / camera.box[2:] * scale)
    # If `camera.calibrated` is False, do not rescale depth by `focal`: the reference focal length is an assumption.
    network_intrinsics = intrinsics
    if not camera.calibrated and (focal or calibration):
        network_intrinsics = select_input_geometry([camera], size, None).calibration.intrinsics
    network_intrinsics = resize_intrinsics(network_intrinsics, (0, 0, *size), input_size)
    calibration = calibration or Calibration(intrinsics=intrinsics, size=size)
    return InputGeometry(calibration, input_size, *_clamp_focal(network_intrinsics, input_size, cameras))


def _estimate_intrinsics(view_size: Size, view_intrinsics: Intrinsics, size: Size, focal: float | None) -> Intrinsics:
    """Return the training view's intrinsics at `size` if `size` and `focal` match that view, else centered ones."""
    default_focal = view_intrinsics.fx * max(size) / max(view_size)
    focal_error = abs((focal or default_focal) / default_focal - 1)
    if max(_compute_aspect_error(view_size, size), focal_error) >= SAME_CAMERA_TOLERANCE:
        return make_centered_intrinsics(size, focal or default_focal)
    resized = resize_intrinsics(view_intrinsics, (0, 0, *view_size), size)
    fx = focal or resized.fx
    return resized._replace(fx=fx, fy=resized.fy * fx / resized.fx)


def _clamp_focal(intrinsics: Intrinsics, size: Size, cameras: Sequence[TrainingCamera]) -> tuple[Intrinsics, float]:
    """Return `intrinsics` with the focal length clamped to the training range at `size`, and the depth factor."""
    similar_cameras = [camera for camera in cameras if has_similar_scale(camera.size, size)] or cameras
    training_focals = [focal for camera in similar_cameras for focal in camera.focals]
    focal = intrinsics.mean_focal
    depth_factor = focal / float(np.clip(focal, min(training_focals), max(training_focals)))
    return intrinsics._replace(fx=intrinsics.fx / depth_factor, fy=intrinsics.fy / depth_factor), depth_factor


def has_similar_scale(first: Size, second: Size) -> bool:
    """Return whether the sizes `first` and `second` differ in linear scale by less than SIMILAR_SIZE_RATIO."""
    return abs(math.log(math.prod(first) / math.prod(second))) / 2 < math.log(SIMILAR_SIZE_RATIO)


def compute_network_camera(
    frame: FrameRecord, size: Size, cameras: Sequence[TrainingCamera]
) -> tuple[Intrinsics, float]:
    """Return the network's intrinsics and the depth factor of a cached frame, as in `InputGeometry`.

    Args:
        frame: The frame.
        size: The cache's size.
        cameras: The run's training cameras. If none is calibrated, the frame gets the same assumed focal length.
    """
    intrinsics = Intrinsics(*frame.intrinsics)
    if frame.calibrated and not any(camera.calibrated for camera in cameras):
        intrinsics = resize_intrinsics(make_centered_intrinsics(frame.source_size, None), frame.box, size)
    return _clamp_focal(intrinsics, size, cameras)
