"""The base class of dataset readers, and the types that they exchange with extraction."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from ...common.errors import ConfigurationError, DataError
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Box, Intrinsics, Size
from ...common.geometry.stereo_rig import StereoRig
from ...common.geometry.undistortion import compute_pinhole_intrinsics
from ...common.strict_model import StrictModel
from ..calibration.files import find_calibration_files, read_calibration, resolve_calibration
from ..calibration.stereo import read_stereo_calibration
from ..media.images import read_image, read_image_size
from .frame_counts import FrameCounts

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
LabelName = Literal["sensor", "stereo", "sfm"]
COMPUTED_LABELS: tuple[LabelName, ...] = ("stereo", "sfm")  # each also names the ground truth that it computes
LABEL_OPTIONS = ("labels", "stereo_baseline", "poses", "camera_height")
# The options that configure one labeller, and that select it if `labels` is omitted.
_LABELS_BY_OPTION: dict[str, LabelName] = {
    "stereo_baseline": "stereo",
    "right_topic": "stereo",
    "poses": "sfm",
    "camera_height": "sfm",
}
EXTRA_CHANNELS = {"right": 3, "classes": 2}  # the channel count of each optional uint8 map of a frame
# Within each set the options are mutually exclusive, so setting one clears the stored others.
_EXCLUSIVE_OPTIONS = {"focal", "intrinsics", "camera"}, {"poses", "camera_height"}


class DatasetOptions(StrictModel):
    """The validated dataset options, which the cache stores. DatasetKeywords documents the fields."""

    root: Path | None = None
    depth_scale: PositiveFloat | None = None
    float_depth_scale: PositiveFloat | None = None
    depth_range: tuple[NonNegativeFloat, PositiveFloat] | None = None
    depth_orientation: Literal["stored", "upright"] | None = None
    focal: PositiveFloat | None = None
    focal_size: tuple[PositiveInt, PositiveInt] | None = None
    intrinsics: Intrinsics | None = None
    camera: Path | Calibration | None = None  # a calibration file, or a directory with one per frame
    max_depth: PositiveFloat | None = None
    max_frames: PositiveInt | None = None
    image_topic: str | None = None
    depth_topic: str | None = None
    max_offset: PositiveFloat | None = None
    scenes: int | None = Field(default=None, ge=1, le=1_000_000)
    kinds: tuple[str, ...] | None = None
    clip: int | None = Field(default=None, ge=1, le=75)
    lidar: bool | None = None
    split_files: dict[Split, Path] | None = None
    hold_out: bool | None = None
    labels: LabelName | None = None
    stereo_baseline: PositiveFloat | None = None
    right_topic: str | None = None
    poses: str | None = None  # an absolute path, or a topic
    camera_height: PositiveFloat | None = None

    @property
    def requested_labels(self) -> LabelName | None:
        """`labels`, or else the labels that another option implies, or None if the dataset's content decides."""
        return self.labels or next((labels for name, labels in _LABELS_BY_OPTION.items() if getattr(self, name)), None)

    def check_label_options(self) -> None:
        """Raise ConfigurationError if an option configures other labels than `requested_labels`."""
        for name, labels in _LABELS_BY_OPTION.items():
            if (value := getattr(self, name)) and labels != self.requested_labels:
                raise ConfigurationError(
                    f"`{name}={value!r}` applies to {labels!r} labels, which conflicts with {self.requested_labels!r} "
                    "labels. Omit it, or change `labels`."
                )


class DatasetInfo(StrictModel):
    """The properties of a dataset that the cache stores, so that training and evaluation need no dataset files.

    Attributes:
        name: The dataset's name.
        max_depth: Ground truth at or beyond this many metres is excluded from training and scoring.
        training_truths: Ground truth names in order of preference. A frame trains on the first that it has.
        depth_dtype: The integer type of stored depth.
        depth_step: The quantization step of stored depth, in metres.
        metric: False if each frame's depth has its own unknown scale.
        far_is_sky: Whether depth beyond `max_depth` is a true distance, rather than a sensor's invalid value.
        sparse: Whether the ground truth consists of scattered points.
        published: The number of frames in each split of the complete dataset.
        own_test_list: Whether a user's split file names other test frames than the published ones.
    """

    name: str
    max_depth: float | None
    training_truths: tuple[str, ...] = ("depth",)
    depth_dtype: Literal["uint16", "uint32"] = "uint32"
    depth_step: float = 1e-4
    metric: bool = True
    far_is_sky: bool = False
    sparse: bool = False
    published: dict[Split, int] = {}
    own_test_list: bool = False

    @property
    def labels(self) -> LabelName:
        """The source of the training depth."""
        return next((name for name in COMPUTED_LABELS if name in self.training_truths), "sensor")


class DepthUnit(NamedTuple):
    """The unit of a dataset's depth maps.

    Attributes:
        units_per_metre: The stored value of one metre.
        origin: The source of the unit, for messages, such as "depth_scale in intrinsic.json".
        is_layout_default: True if neither the user nor the recording stated the unit.
    """

    units_per_metre: float
    origin: str
    is_layout_default: bool = False


class Source(NamedTuple):
    """The inputs that determine one array of a frame, and therefore its digest.

    Attributes:
        files: Paths relative to the dataset's root, whose content is hashed.
        settings: Any settings that affect decoding, as text that is hashed.
    """

    files: tuple[str, ...] = ()
    settings: str = ""


@dataclass(frozen=True, slots=True)
class Frame:
    """One frame as a dataset lists it, before any file is decoded.

    Attributes:
        id: The frame's unique, stable identifier.
        split: Its split, or None for a training frame that may be assigned to validation.
        image: The source of its image.
        ground_truths: The source of each ground truth depth map, by name.
        calibration: The source of its camera parameters.
        sequence: The video that it belongs to, or "" if unknown.
        position: Its index in `sequence`.
        contested: Whether it is a test frame that is also listed for training.
        extras: The source of each optional map, by its name in EXTRA_CHANNELS.
        location: The scene that it shows. All sequences of one location are assigned to the same split.
        inferred_sequence: A key shared by frames that may be one video. Their validation frames are contiguous.
        right_image: The path of the second camera's image, if listing the frames found one.
        rig: The calibration of both cameras, if listing the frames found one.
    """

    id: str
    split: Split | None
    image: Source
    ground_truths: dict[str, Source] = field(default_factory=dict)
    calibration: Source = field(default_factory=Source)
    sequence: str = ""
    position: int = 0
    contested: bool = False
    extras: dict[str, Source] = field(default_factory=dict)
    location: str = ""
    inferred_sequence: str = ""
    right_image: str = ""
    rig: StereoRig | None = None


class OrdinalDepthError(Exception):
    """The ground truth only orders regions by distance. Extraction counts the frame, and stores no valid depth."""


class FrameGeometry(NamedTuple):
    """A frame's geometry, in pixels of the source image.

    Attributes:
        size: The image's (height, width).
        intrinsics: The pinhole intrinsics. If `calibration` has distortion, they describe the undistorted image.
        box: The region that the cache keeps, as (top, left, height, width).
        ground_truth_size: The (height, width) of the ground truth.
        calibrated: False if `intrinsics` are assumed.
        calibration: The calibration from the user or the recording, if any.
    """

    size: Size
    intrinsics: Intrinsics
    box: Box
    ground_truth_size: Size
    calibrated: bool = True
    calibration: Calibration | None = None


def build_calibrated_geometry(
    calibration: Calibration, size: Size, ground_truth_size: Size, image_path: Path
) -> FrameGeometry:
    """Return the geometry of an uncropped frame.

    Args:
        calibration: The camera's calibration, which is scaled to `size`.
        size: The image's (height, width).
        ground_truth_size: The (height, width) of the ground truth.
        image_path: The image, for error messages.
    """
    calibration = calibration.scale_to_image(size, image_path)
    intrinsics = compute_pinhole_intrinsics(calibration)
    return FrameGeometry(size, intrinsics, (0, 0, *size), ground_truth_size, True, calibration)


class Dataset:
    """The base class of dataset readers. An instance is pickled for the workers, so it holds only settings.

    A subclass sets `info`, and implements `list_frames`, `read_geometry` and `read_ground_truth`.

    Args:
        options: The dataset options.
        size: The cache's (height, width). Defaults to `default_size`.

    Attributes:
        info: The properties that the cache stores.
        supported_options: The fields of DatasetOptions that apply to this reader.
        default_size: The default cache size, or None to derive it from the images.
        layout: A description of the detected layout, if the reader supports several.
        frame_directory: The directory that the reader may unpack frames into.
        counts: Set by `list_frames` if it may return fewer frames than the source lists.
        depth_unit: Set by `list_frames` if the dataset's format does not fix the unit.
        unselected_ids: Set by `list_frames` to the frames that are on disk but were not returned.
        download_hint: Instructions for downloading and arranging the files, for error messages.
        fallback_labels: The labels of frames that have neither depth nor a second camera.
        has_right_camera: Set by `list_frames` if the layout is that of a stereo camera.
    """

    info: DatasetInfo
    supported_options: tuple[str, ...] = ("root",)
    default_size: Size | None = None
    layout = ""
    frame_directory = Path()
    counts: FrameCounts | None = None
    depth_unit: DepthUnit | None = None
    unselected_ids: frozenset[str] = frozenset()
    download_hint = ""
    fallback_labels: LabelName = "sensor"
    has_right_camera = False

    def __init__(self, options: DatasetOptions, size: Size | None = None) -> None:
        self.options = options
        self.root = options.root or Path()
        self.size = size or self.default_size

    @classmethod
    def merge_options(cls, cached_options: DatasetOptions, user_options: DatasetOptions) -> DatasetOptions:
        """Return `cached_options`, overridden by the fields of `user_options` that are not None."""
        if user_options.labels == "sensor" and "labels" not in cls.supported_options:  # it has no others
            user_options = user_options.model_copy(update={"labels": None})
        overrides = {name: value for name, value in user_options if value is not None}
        fields = dict(cached_options)
        for names in _EXCLUSIVE_OPTIONS:
            if overrides.keys() & names:
                fields |= dict.fromkeys(names)
        user_options.check_label_options()
        if labels := user_options.requested_labels:  # other labels' options are cleared, as they have no effect
            fields |= {name: None for name, value in _LABELS_BY_OPTION.items() if value != labels} | {"labels": labels}
        # Only the options of this call count as set, so that `reject_options` ignores those stored in the cache.
        return DatasetOptions.model_construct(set(overrides), **(fields | overrides))

    def reject_options(self, names: Iterable[str], cause: str) -> None:
        """Raise ConfigurationError if the caller set any of the options `names`, which have no effect for `cause`."""
        for name in names:
            if name in self.options.model_fields_set and (value := getattr(self.options, name)) is not None:
                raise ConfigurationError(f"`{name}={value!r}` has no effect: {cause}. Omit it.")

    def record_counts(self, frames: list[Frame], excluded: Mapping[str, int]) -> None:
        """Set `counts` from the yielded `frames` and the number of other images, `excluded`, by reason."""
        paired_count = sum(bool(frame.ground_truths) for frame in frames)
        self.counts = FrameCounts(listed=len(frames) + sum(excluded.values()), paired=paired_count)
        for reason, frame_count in excluded.items():
            self.counts.exclude(reason, frame_count)

    def create_calibration_lookup(self) -> Callable[[str], Calibration | None]:
        """Return a function that maps an image to its calibration from the options, or to None if they give none.

        Its argument is the image's path relative to the image directory, without the suffix. It raises DataError if
        `camera` is a directory with no file for that image.
        """
        focal, intrinsics, camera = self.options.focal, self.options.intrinsics, self.options.camera
        if focal or intrinsics or not (isinstance(camera, Path) and camera.is_dir()):
            rig = None if focal or intrinsics else self.read_user_rig()
            shared_calibration = rig.left if rig else resolve_calibration(focal, intrinsics, camera)
            return lambda _: shared_calibration
        calibration_paths = find_calibration_files(camera)

        def read_image_calibration(image_key: str) -> Calibration:
            if image_key not in calibration_paths:
                raise DataError(f"{camera} has no calibration for the image {image_key}. Add a file with that stem.")
            return read_calibration(calibration_paths[image_key])

        return read_image_calibration

    def read_user_rig(self) -> StereoRig | None:
        """Return the stereo calibration in the file `camera`, or None if it has one camera or the dataset does."""
        camera, is_stereo = self.options.camera, self.has_right_camera or self.options.requested_labels == "stereo"
        return read_stereo_calibration(camera) if is_stereo and isinstance(camera, Path) else None

    def list_frames(self) -> list[Frame]:
        """Return the selected frames that are on disk, in a deterministic order, without decoding them."""
        raise NotImplementedError

    def list_candidate_frames(self, names: Iterable[str]) -> list[Frame]:
        """Return the frames that the split file entries `names` are matched against."""
        return self.list_frames()

    def read_geometry(self, frame: Frame) -> FrameGeometry:
        """Return the geometry of `frame`, reading only file headers and calibration."""
        raise NotImplementedError

    def read_image(self, frame: Frame) -> np.ndarray:
        """Return the image of `frame`, (H, W, 3) uint8 RGB."""
        return read_image(self.root / frame.image.files[0])

    def read_ground_truth(self, frame: Frame, name: str) -> np.ndarray:
        """Return the ground truth `name` of `frame`, (H, W) float32 metres along the optical axis; 0 is invalid."""
        raise NotImplementedError

    def read_quantized_ground_truth(self, frame: Frame, name: str) -> np.ndarray | None:
        """Return the ground truth `name` of `frame` in units of `info.depth_step` if its file stores it so, or None.

        This fast path avoids converting to metres and back.
        """
        return None

    def find_right_image(self, frame: Frame) -> Source | None:
        """Return the source of the right camera's image for `frame`, or None."""
        return Source((frame.right_image,)) if frame.right_image else None

    def read_stereo_rig(self, frame: Frame) -> StereoRig | None:
        """Return the calibration of both cameras of `frame` that the dataset's own files state, or None."""
        return frame.rig

    def _find_sibling_image(self, frame: Frame, left_substring: str, right_substring: str) -> Source | None:
        """Return the file at the image path of `frame` with `left_substring` replaced by `right_substring`, if any."""
        left_path = frame.image.files[0]
        right_path = left_path.replace(left_substring, right_substring)
        return Source((right_path,)) if right_path != left_path and (self.root / right_path).is_file() else None

    def read_extra(self, frame: Frame, name: str) -> np.ndarray:
        """Return the optional map `name` of `frame`, (H, W, C) uint8."""
        return read_image(self.root / frame.extras[name].files[0])

    def read_image_size(self, frame: Frame) -> Size:
        """Return the (height, width) of the image of `frame`, from its header."""
        return read_image_size(self.root / frame.image.files[0])

    def require_calibrated_size(self, frame: Frame, calibrated_size: Size) -> Size:
        """Return the image size of `frame`. Raise DataError if it differs from the dataset's `calibrated_size`."""
        if (size := self.read_image_size(frame)) != calibrated_size:
            raise DataError(
                f"{self.root / frame.image.files[0]} is {size[0]}x{size[1]}, but the calibration of {self.info.name} "
                f"is for {calibrated_size[0]}x{calibrated_size[1]}. Use the original file, or read the images with "
                "`dataset='folder'`."
            )
        return size
