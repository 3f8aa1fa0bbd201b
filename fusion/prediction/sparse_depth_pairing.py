"""Pair the photos and videos of `predict` with the depth files of `sparse_depth`, and resolve their unit."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from unicodedata import normalize

from ...common.atomic_io import find_generated_files, resolve_path
from ...common.errors import ConfigurationError, DataError, ThirdEyeError, format_count, format_truncated_list
from ...common.progress import log
from ...pipeline.media.depth import DEPTH_SUFFIXES, read_depth_header
from ...pipeline.media.files import list_files
from ...pipeline.reading_rules import DatasetOptions, resolve_depth_scales, resolve_recording_units
from ...pipeline.recordings.capture import IMAGE_DIRECTORIES, Captures
from ...pipeline.recordings.pairing import get_pairing_key
from ...pipeline.recordings.sun3d import is_sun3d_depth
from .sources import Source
from .sparse_depth_files import SparseDepthOptions, SparseMap, rename_depth_parameters
from .submission import UNITS_PER_METRE as KITTI_UNITS_PER_METRE
from .submission import is_kitti_depth

type PathKey = tuple[str, ...]  # the components of a path without its suffix


def attach_sparse_maps(
    sources: Sequence[Source], options: SparseDepthOptions, default_scale: float | None
) -> list[Source]:
    """Set `sparse_maps` of each photo and video. A bag is unchanged, since its sparse depth is a topic.

    Args:
        sources: The sources, before photos are grouped into sequences.
        options: The sparse depth.
        default_scale: The units per metre of integer maps whose unit nothing else states.

    Returns:
        `sources`, without any that are themselves the depth maps.

    Raises:
        ConfigurationError: `options.source` does not apply to the sources, or the unit is unknown.
        DataError: A source has no map or several, or the maps are lossy or implausible.
    """
    root = Path(options.source)
    if not (file_sources := [source for source in sources if source.kind != "bag"]):
        return list(sources)
    if cameras := [source for source in sources if source.kind == "camera"]:
        raise ConfigurationError(f"`sparse_depth` does not apply to the live camera {cameras[0].path}. Omit it.")
    if not root.exists():
        raise DataError(
            f"`sparse_depth` must be a depth map or a directory of them for {file_sources[0].path}, but {root} does "
            "not exist. Only a bag has topics."
        )
    resolved_root = resolve_path(root)
    sources = [source for source in sources if not _is_depth_map_below(source, resolved_root)]
    with rename_depth_parameters():
        maps = _pair_recordings(sources, resolved_root, options, default_scale)
        if remaining := [source for source in sources if source.kind != "bag" and source.path not in maps]:
            maps |= _resolve_units(_pair_by_stem(remaining, root), options, default_scale)
    if not sources:
        raise DataError(f"The inputs hold only the depth maps of `sparse_depth={str(root)!r}`. Pass their images.")
    return [source._replace(sparse_maps=maps.get(source.path, ())) for source in sources]


def _is_depth_map_below(source: Source, root: Path) -> bool:
    if source.kind == "photo" and resolve_path(source.path).is_relative_to(root):
        with suppress(ThirdEyeError):
            return read_depth_header(source.path).kind != "8-bit"
    return False


def _resolve_with_default[T](resolve: Callable[[DatasetOptions], T], options: DatasetOptions, scale: float | None) -> T:
    """Return `resolve(options)`, or retry with `scale` as `depth_scale` if the unit of integer maps is unknown."""
    try:
        return resolve(options)
    except ConfigurationError:
        if not scale:
            raise
        return resolve(options.model_copy(update={"depth_scale": scale}))


def _pair_recordings(
    sources: Sequence[Source], root: Path, options: SparseDepthOptions, default_scale: float | None
) -> dict[Path, tuple[SparseMap, ...]]:
    """Return the maps of the photos of each recording whose own depth is below the resolved path `root`."""
    maps: dict[Path, tuple[SparseMap, ...]] = {}
    for recording in {source.recording.root: source.recording for source in sources if source.recording}.values():
        directories = {(recording.root / frame.depth).parent for frame in recording.frames if frame.depth}
        if directories and all(resolve_path(directory).is_relative_to(root) for directory in directories):
            maps |= _list_recording_maps(recording, options, default_scale)
    return maps


def _list_recording_maps(
    recording: Captures, options: SparseDepthOptions, default_scale: float | None
) -> dict[Path, tuple[SparseMap, ...]]:
    depth_by_image = {frame.image: frame.depth for frame in recording.frames if frame.depth}
    depth_paths = list(depth_by_image.values())
    is_sun3d = is_sun3d_depth(recording.root, depth_paths)
    unit, map_options, _ = _resolve_with_default(
        lambda dataset_options: resolve_recording_units(recording, depth_paths, dataset_options, is_sun3d),
        options.dataset_options.model_copy(update={"depth_orientation": options.orientation or "stored"}),
        default_scale,
    )
    if unit and not options.scale:
        log.info(f"The sparse depth has {unit.units_per_metre:g} units per metre, from {unit.origin}.")
    maps: dict[Path, tuple[SparseMap, ...]] = {
        recording.root / image: (SparseMap(recording.root / depth, map_options, is_sun3d),)
        for image, depth in depth_by_image.items()
    }
    # Two sensors with their own clocks leave some images unpaired.
    if recording.has_timestamps and (unpaired_images := recording.unpaired_images):
        log.warning(
            f"No depth map is within `max_offset` of {format_count(len(unpaired_images), 'image')} of "
            f"{recording.root}, which get no sparse depth: {format_truncated_list(unpaired_images, 3)}."
        )
        maps |= {recording.root / image: () for image in unpaired_images}
    return maps


def _make_exact_key(path: Path) -> PathKey:
    return tuple(normalize("NFC", component) for component in path.with_suffix("").parts)


def _make_modality_free_key(path: Path) -> PathKey:
    """Return a key that is equal for rgb/color_01 and depth_01, and for KITTI's image and velodyne_raw names."""
    *directories, stem = path.with_suffix("").parts
    directories = [name for name in directories if name.lower() not in (*IMAGE_DIRECTORIES, "depth")]
    return tuple(map(get_pairing_key, (*directories, re.sub("velodyne_raw|groundtruth_depth", "depth", stem))))


def _pair_by_stem(sources: Sequence[Source], root: Path) -> dict[Path, list[Path]]:
    """Return the depth files of each of `sources`: one for a photo, and one per frame for a video."""
    if not root.is_dir():
        if len(sources) > 1 or sources[0].kind != "photo":
            raise ConfigurationError(
                f"`sparse_depth={str(root)!r}` is one depth map, which applies to one photo, got "
                f"{format_truncated_list([str(source.path) for source in sources], 3)}. Pass a directory of maps."
            )
        return {sources[0].path: [root]}
    paths = [root / path for path in list_files(root, ".", DEPTH_SUFFIXES)]
    excluded_paths = find_generated_files(paths)
    source_paths = {resolve_path(source.path) for source in sources}
    paths = [path for path in paths if path not in excluded_paths and resolve_path(path) not in source_paths]
    matches = _match_photos([source.path for source in sources if source.kind == "photo"], paths, root)
    for video in (source for source in sources if source.kind == "video"):
        directory = root / video.name.with_suffix("")
        directory = root if len(sources) == 1 and not directory.is_dir() else directory
        matches[video.path] = [path for path in paths if path.parent == directory]
    if missing := [str(path) for path, map_paths in matches.items() if not map_paths]:
        content = format_truncated_list([str(path.relative_to(root)) for path in paths], 2) or "none"
        raise DataError(
            f"{root} has no depth map for {format_truncated_list(missing, 3)}. It has {content}. Give each map its "
            f"image's stem and one of the suffixes {' '.join(DEPTH_SUFFIXES)}. A map of zeros means no measurement."
        )
    return matches


def _match_photos(photo_paths: Iterable[Path], map_paths: Sequence[Path], root: Path) -> dict[Path, list[Path]]:
    """Return for each photo the map whose path below `root` is the longest ending of its path, or an empty list."""
    indices: dict[Callable[[Path], PathKey], dict[PathKey, list[Path]]] = {}
    for make_key in _make_exact_key, _make_modality_free_key:
        indices[make_key] = defaultdict(list)
        for path in map_paths:
            indices[make_key][make_key(path.relative_to(root))].append(path)

    def find_maps(photo_path: Path) -> list[Path]:
        for make_key, index in indices.items():
            key = make_key(Path(os.path.abspath(photo_path)))
            if ending := next((key[start:] for start in range(len(key)) if key[start:] in index), None):
                return index[ending]
        return []

    matches, photo_by_map = {path: find_maps(path) for path in photo_paths}, dict[Path, Path]()
    for photo_path, paths in matches.items():
        if len(paths) > 1:
            raise DataError(f"{paths[0]} and {paths[1]} both pair with {photo_path}. Rename or remove one.")
        if paths and (other_photo := photo_by_map.setdefault(paths[0], photo_path)) != photo_path:
            raise DataError(
                f"{paths[0]} pairs with both {other_photo} and {photo_path}. Give the maps the images' subdirectories."
            )
    return matches


def _resolve_units(
    paths_by_source: dict[Path, list[Path]], options: SparseDepthOptions, default_scale: float | None
) -> dict[Path, tuple[SparseMap, ...]]:
    all_paths = [path for paths in paths_by_source.values() for path in paths]
    if all(map(is_kitti_depth, all_paths)):
        default_scale = KITTI_UNITS_PER_METRE
    map_options, _ = _resolve_with_default(
        lambda dataset_options: resolve_depth_scales(Path(), [list(map(str, all_paths))], dataset_options),
        options.dataset_options,
        default_scale,
    )
    return {source: tuple(SparseMap(path, map_options) for path in paths) for source, paths in paths_by_source.items()}
