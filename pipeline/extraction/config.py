"""Typed settings of an extraction."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

import torch
from pydantic import ValidationError

from ...common.atomic_io import resolve_path
from ...common.errors import ConfigurationError
from ...common.geometry.images import Size
from ..calibration.files import CameraLike
from ..datasets.base import DatasetOptions, LabelName
from ..datasets.registry import get_dataset_class, get_dataset_stem
from ..datasets.split_files import parse_split_arguments


class DatasetKeywords(TypedDict, total=False):
    """The keywords of `extract` and `finetune` that configure the dataset.

    They are stored in the cache. One that is omitted or None keeps its stored value.

    Attributes:
        split_files: Lists of frames, each as "SPLIT=FILE" or as a file whose name contains its split.
        hold_out: If False, every frame of a recording trains unless the recording states its split.
        labels: The source of the training depth: "sensor", "stereo" or "sfm". Defaults to the first that the dataset
            allows, unless an option of one labeller is set.
        stereo_baseline: The distance between the cameras in metres. Without a stereo calibration, the pairs must be
            rectified.
        poses: A trajectory file or a bag's odometry topic, which gives "sfm" labels their metric scale.
        camera_height: The camera's height above the ground in metres, as an alternative to `poses`.
        depth_scale: Stored units per metre for integer depth maps, such as 1000 for millimetres.
        float_depth_scale: Stored units per metre for floating-point depth maps.
        depth_range: The expected (min, max) depth in metres, to confirm unusual values.
        depth_orientation: Whether depth is aligned to the "stored" or the "upright" image, for images with an EXIF
            orientation.
        max_depth: Ignore depth at or beyond this many metres.
        focal: The focal length in pixels of the original images.
        focal_size: The (height, width) of the images that `focal` applies to.
        intrinsics: (fx, fy, cx, cy) in pixels of the original images.
        camera: A Calibration, a calibration file of one or two cameras, or a directory with one file per frame.
        max_frames: Subsample a recording evenly to this many frames.
        image_topic: A bag's image topic.
        right_topic: A bag's image topic of the right camera.
        depth_topic: A bag's depth image or PointCloud2 topic.
        max_offset: The maximum time in seconds between an image and its depth or right image.
        scenes: The number of scenes to render.
        kinds: The kinds of scene to render, such as ["room", "street"].
        clip: The number of consecutive frames to render per scene.
        lidar: Whether rendered scenes train on depth subsampled to a lidar's scan pattern.
    """

    split_files: Sequence[str | Path]
    hold_out: bool | None
    labels: LabelName | None
    stereo_baseline: float | None
    poses: str | os.PathLike[str] | None
    camera_height: float | None
    depth_scale: float | None
    float_depth_scale: float | None
    depth_range: tuple[float, float] | None
    depth_orientation: Literal["stored", "upright"] | None
    max_depth: float | None
    focal: float | None
    focal_size: Size | None
    intrinsics: Sequence[float] | None
    camera: CameraLike | None
    max_frames: int | None
    image_topic: str | None
    right_topic: str | None
    depth_topic: str | None
    max_offset: float | None
    scenes: int | None
    kinds: Sequence[str] | None
    clip: int | None
    lidar: bool | None


class DatasetArguments(DatasetKeywords, total=False):
    """The dataset keywords of one call and its `root`, before validation."""

    root: str | os.PathLike[str] | None


def check_dataset_keywords(function_name: str, keywords: Mapping[str, object]) -> None:
    """Raise TypeError, as a call of `function_name` would, if one of `keywords` is not in DatasetKeywords."""
    if unknown_names := sorted(keywords.keys() - DatasetKeywords.__optional_keys__):
        raise TypeError(f"{function_name}() got an unexpected keyword argument {unknown_names[0]!r}")


def resolve_dataset_options(
    arguments: DatasetArguments, dataset_name: str, cached_options: DatasetOptions
) -> DatasetOptions:
    """Validate the dataset arguments, make their paths absolute, and merge them into the stored options.

    Args:
        arguments: The arguments of one call.
        dataset_name: The dataset's name, whose reader decides how options are merged.
        cached_options: The options that the cache stores.

    Returns:
        The options to read the dataset with.

    Raises:
        ConfigurationError: An argument is invalid.
    """
    reader_class = get_dataset_class(dataset_name)
    root, camera, poses = arguments.get("root"), arguments.get("camera"), arguments.get("poses")
    if root is None and "root" in reader_class.supported_options:
        root = _select_default_root(dataset_name, cached_options.root)
    split_files = (cached_options.split_files or {}) | parse_split_arguments(arguments.get("split_files") or ())
    fields = {
        **arguments,
        "root": root and resolve_path(root),
        "split_files": split_files or None,
        "camera": resolve_path(camera) if isinstance(camera, str | os.PathLike) else camera,
        "poses": poses and os.fspath(resolve_path(poses) if os.path.exists(poses) else poses),
    }
    try:
        return reader_class.merge_options(cached_options, DatasetOptions.model_validate(fields))
    except ValidationError as error:
        details = error.errors()[0]
        parameter = f"`{details['loc'][0]}`" if details["loc"] else "option"
        raise ConfigurationError(f"Invalid {parameter}: {details['msg']}, got {details['input']!r}.") from error


def _select_default_root(dataset_name: str, cached_root: Path | None) -> Path:
    """Return `cached_root`, unless it is None, or is missing while data/DATASET exists."""
    default_root = Path("data", get_dataset_stem(dataset_name))
    return cached_root if cached_root and (cached_root.exists() or not default_root.is_dir()) else default_root


@dataclass(frozen=True, kw_only=True)
class ExtractionConfig:
    """All settings of one extraction. `dataset_arguments` groups those that the dataset's reader receives."""

    dataset: str
    cache: str | os.PathLike[str]
    dataset_arguments: DatasetArguments = field(default_factory=lambda: DatasetArguments())
    preset: str | None = None
    specialists: Mapping[str, str] = field(default_factory=dict)
    weights: Mapping[str, str | Path] = field(default_factory=dict)
    size: Size | None = None
    mirror: bool | None = None
    compact: bool | None = None
    limit: int | None = None
    skip_bad: bool = False
    drop_missing: bool = False
    dry_run: bool = False
    workers: int | None = None
    scheduler: str | None = None
    device: str | torch.device | None = None

    def to_keywords(self) -> dict[str, Any]:
        """Return the keyword arguments of the equivalent call of `extract`."""
        keywords: dict[str, Any] = {}
        for name, value in vars(self).items():
            keywords |= value if name == "dataset_arguments" else {name: value}
        return keywords
