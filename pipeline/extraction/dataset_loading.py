"""Opens a dataset with the options that the user passes and those that its cache stores."""

import os
from collections import Counter
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from ...common.atomic_io import resolve_path
from ...common.errors import ConfigurationError, DataError, ThirdEyeError
from ...common.geometry.images import Size, check_size
from ...common.log_context import suppress_log_records
from ..cache.lock import CacheBusyError
from ..cache.manifest import Manifest, read_manifest
from ..cache.store import Store
from ..datasets.base import SPLITS, Dataset, DatasetOptions, DepthUnit, Frame, LabelName
from ..datasets.registry import get_dataset_stem, read_dataset
from ..labels.registry import select_labels
from ..media.images import IMAGE_SUFFIXES
from ..media.video import VIDEO_SUFFIXES
from ..recordings.capture import BAG_SUFFIXES, IMAGE_DIRECTORIES
from ..recordings.colmap import find_models
from ..recordings.frame_directory import discard_staged_frames_on_error
from ..recordings.metadata import find_calibration, find_depth_unit
from ..recordings.stated_splits import parse_split_name
from .config import DatasetArguments, ExtractionConfig, resolve_dataset_options
from .depth_samples import DepthSample, read_depth_samples

MAX_FRAMES = 5_000_000
_PUBLISHED_DATASET_PATTERNS = {
    "kitti": ["*/calib_cam_to_cam.txt"],
    "nyu": ["nyu_depth_v2_labeled.mat", "official_splits", "val/official/*.h5", "nyudepthv2/val/official"],
}


def detect_dataset(root: Path) -> str:
    """Return the name of the dataset at `root`: a published one, "folder" or "recording".

    Both of the last two honour training and test directories, but only "recording" reads metadata files.
    """
    for name, patterns in _PUBLISHED_DATASET_PATTERNS.items():
        if any(any(root.glob(pattern)) for pattern in patterns):
            return name
    image_directories = {
        directory: split
        for split in SPLITS
        for pattern, name_index in ((f"{split}*/images/", 0), (f"images/{split}*/", 1))
        for directory in root.glob(pattern, case_sensitive=False)
        if parse_split_name(directory.relative_to(root).parts[name_index], exact=True)
    }
    has_splits = {"train", "test"} <= set(image_directories.values())
    return "folder" if has_splits and not _is_recording(root, list(image_directories)) else "recording"


def _is_recording(root: Path, image_directories: list[Path]) -> bool:
    """Return whether `root` has metadata, or images outside `image_directories`, that "folder" cannot read."""
    other_inputs = ["rgb.txt", "calib/", *(f"{name}/" for name in IMAGE_DIRECTORIES if name != "images")]
    if find_models(root) or any(any(root.glob(pattern, case_sensitive=False)) for pattern in other_inputs):
        return True
    for path in root.glob("images/[!.]*", case_sensitive=False):
        if path not in image_directories and (path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES):
            return True
    directories = sorted({root, *(directory.parent for directory in image_directories)})
    try:
        return bool(find_depth_unit(directories) or any(map(find_calibration, directories)))
    except DataError:  # the recording's reader reports it, unless an option overrides the file
        return True


class DatasetSurvey(NamedTuple):
    """A summary of a dataset, made without extracting it.

    Attributes:
        split_counts: The number of frames in each split. The key None counts those that may train or validate.
        crop_size: The height and width of the region of an image that the cache keeps.
        cache_size: The size of the existing cache, if there is one.
        depth_unit: The unit of the depth maps, or None if the dataset's format fixes it.
        depth_samples: A few training frames, if the unit is a layout's default.
        labels: The source of the training depth.
    """

    split_counts: Counter[str | None]
    crop_size: Size
    cache_size: Size | None
    depth_unit: DepthUnit | None
    depth_samples: list[DepthSample]
    labels: LabelName = "sensor"


def survey_dataset(dataset_name: str, arguments: DatasetArguments | None, cache: str) -> DatasetSurvey:
    """Summarize a dataset without extracting it. The reader's messages are not logged, since `extract` logs them.

    Args:
        dataset_name: The dataset's name.
        arguments: The user's dataset arguments, or None to use only the options that `cache` stores.
        cache: The cache's location, which need not exist.

    Raises:
        ConfigurationError: An argument is invalid, or conflicts with the cache.
        DataError: The dataset is unreadable.
    """
    manifest = read_manifest(store := Store(cache))
    config = ExtractionConfig(dataset=dataset_name, cache=cache, dataset_arguments=arguments or DatasetArguments())
    with suppress_log_records():
        dataset, frames = open_dataset(config, store, manifest)
    return DatasetSurvey(
        split_counts=Counter(frame.split for frame in frames),
        crop_size=_read_crop_size(dataset, frames),
        cache_size=manifest.size if manifest else None,
        depth_unit=dataset.depth_unit,
        depth_samples=read_depth_samples(dataset, frames),
        labels=dataset.options.labels or "sensor",
    )


def _read_crop_size(dataset: Dataset, frames: list[Frame]) -> Size:
    for frame in frames[1:]:
        with suppress(ThirdEyeError):  # `extract` reports unreadable frames
            return dataset.read_geometry(frame).box[2:]
    return dataset.read_geometry(frames[0]).box[2:]


def get_default_cache_path(dataset: str, root: str | os.PathLike[str] | None) -> str:
    """Return store/NAME.zarr, where NAME is that of `root` for "folder" and "recording", and otherwise `dataset`."""
    if not root or dataset not in ("folder", "recording"):
        return f"store/{get_dataset_stem(dataset)}.zarr"
    path = Path(os.path.abspath(root))
    return f"store/{path.stem if path.suffix.lower() in (*BAG_SUFFIXES, *VIDEO_SUFFIXES) else path.name}.zarr"


def _get_frame_directory(store: Store) -> Path:
    return Path("store" if store.is_remote else Path(store.location).parent, f"{store.stem}.frames")


def discard_bag_frames_on_error(cache: str | os.PathLike[str]) -> AbstractContextManager[None]:
    """Return a context that removes the bag frames that it staged for `cache` if it raises ThirdEyeError."""
    frame_directory = resolve_path(_get_frame_directory(Store(cache)))
    # If the cache is locked, the lock's holder may be reading the staged frames.
    return discard_staged_frames_on_error(frame_directory, keep_on=CacheBusyError)


def open_dataset(
    config: ExtractionConfig, store: Store, manifest: Manifest | None, frame_directory: Path | None = None
) -> tuple[Dataset, list[Frame]]:
    """Open a dataset and list its frames.

    Args:
        config: The dataset's name, the requested size, and the arguments that override the options in `manifest`.
        store: The cache's location.
        manifest: The existing cache's manifest, if any.
        frame_directory: The directory that a bag is unpacked into. By default it is beside the cache.

    Returns:
        The reader and its selected frames. If labels are computed, `labels` in its options names them.

    Raises:
        ConfigurationError: An option is invalid, or conflicts with `manifest`.
        DataError: The dataset is unreadable, or has more than MAX_FRAMES frames.
    """
    name, size = config.dataset, config.size
    check_size(size)
    if manifest and manifest.dataset.name != name:
        raise ConfigurationError(f"{store} holds the dataset {manifest.dataset.name}, not {name}. Use another `cache`.")
    if manifest and size and size != manifest.size:
        raise ConfigurationError(
            f"{store} holds frames of {manifest.size[0]}x{manifest.size[1]}, which conflicts with `size={size}`. "
            "Omit `size`, or use another `cache`."
        )
    options = resolve_dataset_options(
        config.dataset_arguments, name, manifest.options if manifest else DatasetOptions()
    )
    frame_directory = resolve_path(frame_directory or _get_frame_directory(store))
    dataset, frames = read_dataset(name, options, manifest.size if manifest else size, frame_directory)
    if len(frames) > MAX_FRAMES:
        raise DataError(f"{options.root} has more than {MAX_FRAMES:,} frames. Divide it among several caches.")
    if (labels := select_labels(dataset, frames, manifest)) != "sensor":
        dataset.options = dataset.options.model_copy(
            update={"labels": labels}
        )  # stored, so that it cannot change later
    return dataset, frames
