"""Dataset readers by name: built in, entry points and `package.module:Class`. Each is imported on demand."""

from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name

from ...common.errors import ConfigurationError, DataError, PluginError, translate_errors
from ...common.geometry.images import Size
from ...common.plugins import get_code_name
from ...common.trust import require_trusted_code, trust_code
from .base import Dataset, DatasetOptions, Frame
from .plugin import PluginDataset
from .split_files import SplitFiles

ENTRY_POINT_GROUP = "thirdeye.datasets"
DATASETS = {
    "kitti": "kitti:Kitti",
    "kitti2015": "kitti2015:Kitti2015",
    "kitti2015-drives": "kitti2015_drives:Kitti2015Drives",
    "kitti-benchmark": "kitti_benchmark:KittiBenchmark",
    "nyu": "nyu:Nyu",
    "ddad": "ddad:Ddad",
    "megadepth": "megadepth:MegaDepth",
    "tartanair": "tartanair:TartanAir",
    "folder": "image_directory:ImageDirectory",
    "recording": "recording:Recording",
    "scenes": "scenes:Scenes",
    "ring": "ring:Ring",
}


def _find_plugin_class_path(name: str) -> str:
    """Return the `package.module:Class` of the custom dataset or entry point `name`, without importing it."""
    if ":" in name:
        with translate_errors(f"Cannot import {name}", "", ValueError, error_type=PluginError):
            return get_code_name(name)
    class_paths = {entry_point.name: entry_point.value for entry_point in entry_points(group=ENTRY_POINT_GROUP)}
    if name not in class_paths:
        raise ConfigurationError(
            f"Unknown dataset {name!r}. Choose from {', '.join(DATASETS | class_paths)}, or pass package.module:Class."
        )
    return class_paths[name]


def get_dataset_class(name: str) -> type[Dataset]:
    """Return the reader of the dataset `name`, or raise ConfigurationError if it is unknown. No custom code runs."""
    if name in DATASETS:
        return resolve_name(f"{__package__}.{DATASETS[name]}")
    _find_plugin_class_path(name)
    return PluginDataset


def get_dataset_stem(name: str) -> str:
    """Return the dataset `name` as it appears in default paths, such as "rooms" for "mine:Rooms"."""
    return name.rpartition(":")[2].lower() if ":" in name else name


def trust_dataset(name: str) -> None:
    """Trust the dataset `name` if it is custom code. Call it only for a name that the user gave, never a cache's."""
    if ":" in name:
        trust_code(_find_plugin_class_path(name))


def _construct_dataset(name: str, options: DatasetOptions, size: Size | None) -> Dataset:
    if name in DATASETS:
        return get_dataset_class(name)(options, size)
    if ":" in name:
        require_trusted_code(name, "The cache")
    return PluginDataset(name, _find_plugin_class_path(name), options, size)


def read_dataset(
    name: str, options: DatasetOptions, size: Size | None = None, scratch: Path = Path()
) -> tuple[Dataset, list[Frame]]:
    """Construct a dataset's reader and list its frames.

    Args:
        name: A key of DATASETS, an entry point, or a trusted `package.module:Class`.
        options: The dataset's options.
        size: The cache's (height, width), if it is known.
        scratch: The directory that the reader may unpack frames into.

    Returns:
        The reader, and at least one frame.

    Raises:
        ConfigurationError: `name` is unknown, or an option does not apply to the dataset.
        DataError: The root is missing or unreadable, or has no frames.
        PluginError: A custom dataset is untrusted, cannot be imported, or fails.
    """
    reader_class = get_dataset_class(name)
    for option in options.model_dump(exclude_none=True, exclude={"split_files"}):
        if option not in reader_class.supported_options:
            raise ConfigurationError(f"`{option}` does not apply to `dataset={name!r}`. Omit it.")
    if (root := options.root) and not root.is_dir():
        if name != "recording":
            raise DataError(f"Directory not found: {root}. {reader_class.download_hint} Or set `root` to its path.")
        if not root.is_file():
            raise DataError(f"Recording not found: {root}. Check the path. {reader_class.download_hint}")
    dataset = _construct_dataset(name, options, size)
    dataset.frame_directory = scratch
    frames = SplitFiles(options.split_files).select_frames(dataset) if options.split_files else dataset.list_frames()
    if not frames:
        raise DataError(f"{root} contains no frames for `dataset={name!r}`. {reader_class.download_hint}")
    return dataset, frames
