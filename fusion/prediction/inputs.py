"""Expand the inputs of `predict` into sources."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ...common.atomic_io import find_generated_files
from ...common.errors import ConfigurationError, DataError, format_count, format_truncated_list
from ...common.progress import log
from ...pipeline.media.files import list_files
from ...pipeline.media.images import IMAGE_SUFFIXES
from ...pipeline.media.video import VIDEO_SUFFIXES
from ...pipeline.reading_rules import DatasetOptions
from ...pipeline.recordings.capture import BAG_SUFFIXES
from ...pipeline.recordings.image_sequence import list_timed_images
from ...pipeline.recordings.ros.storage import METADATA_NAME, find_bags, group_bag_files, is_bag_file
from .recording_inputs import apply_recording
from .sources import Source, parse_camera_index
from .submission import is_kitti_depth

PHOTO_SUFFIXES = (*IMAGE_SUFFIXES, ".heic", ".heif", ".jfif", ".gif")
UNSUPPORTED_SUFFIXES = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".exr", ".jxl")
BAG_FILE_SUFFIXES = (*BAG_SUFFIXES, *(f"{suffix}.zstd" for suffix in BAG_SUFFIXES))


def _make_file_source(path: Path, name: Path) -> Source:
    return Source(path, name, "video" if path.suffix.lower() in VIDEO_SUFFIXES else "photo")


def _get_directory_name(directory: Path) -> Path:
    return Path(Path(os.path.abspath(directory)).name or "root")


def _list_bags(directory: Path, relative_paths: Sequence[Path]) -> list[Source]:
    """Return a source for each recording among the storage files at `relative_paths` below `directory`."""
    files_by_parent = defaultdict(list)
    for path in relative_paths:
        files_by_parent[path.parent].append(directory / path)
    sources = []
    for parent, paths in files_by_parent.items():
        for files in group_bag_files(paths):
            if len(files) > 1 or (directory / parent / METADATA_NAME).is_file():
                path, name = directory / parent, parent if parent.name else _get_directory_name(directory)
            else:
                path, name = files[0], parent / files[0].name
            sources.append(Source(path, name, "bag", tuple(files)))
    return sources


def _list_directory(directory: Path, options: DatasetOptions) -> list[Source]:
    """Return each photo, video and bag below `directory` that is not an output."""
    suffixes = (*PHOTO_SUFFIXES, *VIDEO_SUFFIXES, *UNSUPPORTED_SUFFIXES, *BAG_FILE_SUFFIXES)
    paths = [Path(path) for path in list_files(directory, ".", suffixes)]
    if unsupported := [str(directory / path) for path in paths if path.suffix.lower() in UNSUPPORTED_SUFFIXES]:
        log.warning(
            f"Skipping files of unsupported formats: {format_truncated_list(unsupported)}. Convert them to JPEG or PNG."
        )
    paths = [path for path in paths if path.suffix.lower() not in UNSUPPORTED_SUFFIXES]
    paths = [path for path in paths if not is_kitti_depth(directory / path)]
    generated_files = find_generated_files(directory / path for path in paths)
    paths = [path for path in paths if directory / path not in generated_files]
    sources = [_make_file_source(directory / path, path) for path in paths if not is_bag_file(path)]
    if photos := [source for source in sources if source.kind == "photo"]:
        sources = apply_recording(directory, photos, options) + [source for source in sources if source.is_stream]
    return sources + _list_bags(directory, list(filter(is_bag_file, paths)))


def _expand_input(path: Path, options: DatasetOptions) -> list[Source]:
    if parse_camera_index(path) is not None:  # timestamped, so that no recording replaces another
        return [Source(path, Path(f"camera{path}-{time.strftime('%Y%m%d-%H%M%S')}"), "camera")]
    if path.is_dir():
        return _list_directory(path, options)
    if is_bag_file(path):
        return [Source(path, Path(path.name), "bag", (path,))]
    if path.name == METADATA_NAME and path.is_file() and (files := find_bags(path)):
        return [Source(path.parent, _get_directory_name(path.parent), "bag", tuple(files))]
    return [_make_file_source(path, Path(path.name))]


def list_sources(inputs: Sequence[Path], options: DatasetOptions) -> list[Source]:
    """Expand the inputs into sources, each of which is listed once.

    Args:
        inputs: Files, directories and camera indices.
        options: As for `apply_recording`.

    Raises:
        DataError: There is no source.
    """
    sources: dict[Path, Source] = {}
    for input_path in inputs:
        for source in _expand_input(input_path, options):
            sources.setdefault(source.path.absolute(), source)
    if not sources:
        raise DataError(
            f"There is no photo, video or bag in {format_truncated_list(list(map(str, inputs)))}. Pass another "
            "directory."
        )
    return list(sources.values())


def _build_sequence(directory: Path, photos: Sequence[Source]) -> Source:
    sequence = Source(directory, _get_directory_name(directory), "sequence", photos=tuple(photos))
    if not (recording := next((photo.recording for photo in photos if photo.recording), None)):
        return sequence
    images, timestamps = list_timed_images(recording)
    photos_by_path = {photo.path: photo for photo in photos}
    frames, frame_timestamps = [], []
    for index, path in enumerate(directory / image for image in images):
        if path in photos_by_path or not path.exists():  # a missing frame is skipped and counted when it is read
            frames.append(photos_by_path.pop(path, Source(path, Path(images[index]), "photo")))
            frame_timestamps += [timestamps[index]] if timestamps else []
    if photos_by_path:
        log.warning(
            f"Skipping {format_count(len(photos_by_path), 'image')} outside the recording's frames: "
            f"{format_truncated_list(list(map(str, photos_by_path)), 3)}."
        )
    return sequence._replace(photos=tuple(frames), timestamps=frame_timestamps)


def group_sequences(sources: Sequence[Source], inputs: Sequence[Path]) -> list[Source]:
    """Replace the photos of each directory in `inputs` by one sequence. Of a recording, only its images are kept.

    Raises:
        ConfigurationError: One of `sources` is a photo that is not from a directory.
    """
    photos_by_directory: dict[Path, list[Source]] = defaultdict(list)
    for photo in (source for source in sources if not source.is_stream):
        if (directory := photo.path.parents[len(photo.name.parts) - 1]) not in inputs:
            raise ConfigurationError(
                f"`formats='bag'` needs a bag, a video or a directory of frames, got the photo {photo.path}. Pass its "
                "directory, or use another format."
            )
        photos_by_directory[directory].append(photo)
    sequences = [_build_sequence(directory, photos) for directory, photos in photos_by_directory.items()]
    return sequences + [source for source in sources if source.is_stream]
