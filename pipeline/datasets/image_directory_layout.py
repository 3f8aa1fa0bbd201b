"""Find the split directories of the "folder" dataset, and pair its images with depth maps by stem."""

import os
import re
import unicodedata
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ...common.atomic_io import find_generated_files
from ...common.errors import DataError, format_count, format_truncated_list
from ...common.progress import log
from ..media.depth import DEPTH_SUFFIXES, LOSSY_SUFFIXES
from ..media.files import list_files, remove_suffix, translate_read_errors
from ..media.images import IMAGE_SUFFIXES
from .base import SPLITS, Split

UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".dng", ".cr2", ".nef", ".exr", ".npz", ".gif", ".jxl")
_SPLIT_PATTERN = re.compile(r"(?:(train)(?:ing)?|(val)(?:id|idate|idation)?|(test)(?:s|ing)?)(?:[-_ ]?(?:set|data))?")


class Subset(NamedTuple):
    """A directory of images and its directory of depth maps, as POSIX paths relative to the root."""

    split: Split | None  # None if the dataset has no split directories
    image_directory: str
    depth_directory: str  # it need not exist


class ImagePair(NamedTuple):
    """An image and its depth map, as POSIX paths relative to the root."""

    key: str  # the image's path relative to the image directory, in NFC and without its suffix
    image_path: str
    depth_path: str | None


def _list_subdirectories(directory: Path) -> list[str]:
    with translate_read_errors(directory, "a directory"):
        names = sorted(os.listdir(directory)) if os.path.isdir(directory) else []
    return [name for name in names if os.path.isdir(directory / name)]


def _find_subdirectory(root: Path, parent: str, name: str) -> str:
    """Return the path `parent`/`name`, relative to `root`, in the letter case that it has on disk if it exists."""
    matches = [candidate for candidate in _list_subdirectories(root / parent) if candidate.lower() == name.lower()]
    return str(PurePosixPath(parent, name if name in matches or not matches else matches[0]))


def _list_split_directories(directory: Path) -> list[tuple[Split, str]]:
    """Return the split and the name of each subdirectory of `directory` that names a split, in split order."""
    matches = {name: _SPLIT_PATTERN.fullmatch(name.lower()) for name in _list_subdirectories(directory)}
    return [(split, name) for split in SPLITS for name, match in matches.items() if match and split in match.groups()]


def find_subsets(root: Path) -> list[Subset]:
    """Return the image directories of `root`: SPLIT/images and images/SPLIT, or else images alone.

    Raises:
        DataError: There are split directories, and images/ has an image outside them.
    """
    image_directory, depth_directory = _find_subdirectory(root, "", "images"), _find_subdirectory(root, "", "depth")
    subsets = [
        Subset(split, _find_subdirectory(root, name, "images"), _find_subdirectory(root, name, "depth"))
        for split, name in _list_split_directories(root)
    ]
    subsets += [
        Subset(split, f"{image_directory}/{name}", _find_subdirectory(root, depth_directory, name))
        for split, name in _list_split_directories(root / image_directory)
    ]
    subsets = [subset for subset in subsets if (root / subset.image_directory).is_dir()]
    if not subsets:
        return [Subset(None, image_directory, depth_directory)]
    prefixes = tuple(f"{subset.image_directory}/" for subset in subsets)
    image_paths = list_files(root, image_directory, IMAGE_SUFFIXES)
    if unassigned_paths := [path for path in image_paths if not path.startswith(prefixes)]:
        raise DataError(
            f"{root} has split directories, but {format_truncated_list(unassigned_paths, 3)} would be in no split. "
            "Move every image under train/, val/ or test/."
        )
    return subsets


def _list_by_key(root: Path, directory: str, suffixes: tuple[str, ...]) -> tuple[dict[str, str], list[str]]:
    """Return the files of `suffixes` in `directory` by `ImagePair.key`, and the files of unsupported formats."""
    paths = list_files(root, directory, suffixes + UNSUPPORTED_SUFFIXES)
    if generated_files := find_generated_files(root / path for path in paths):
        log.info(f"Skipped {format_count(len(generated_files), 'file')} that ThirdEye wrote in {root / directory}.")
    paths_by_key: dict[str, str] = {}
    unsupported_paths = []
    for path in paths:
        if path.lower().endswith(UNSUPPORTED_SUFFIXES):
            unsupported_paths.append(path)
            continue
        if generated_files and root / path in generated_files:
            continue
        if any("\ud800" <= character <= "\udfff" for character in path):  # surrogate escapes of undecodable bytes
            raise DataError(f"The name of {str(root / path)!a} is not UTF-8. Rename it.")
        # NFC gives the same frame ids for a copy made on macOS, which decomposes accents.
        key = unicodedata.normalize("NFC", remove_suffix(path[len(directory) + 1 :]))
        if paths_by_key.setdefault(key, path) != path:
            raise DataError(
                f"{root / paths_by_key[key]} and {root / path} would have the same frame id. Rename or remove one."
            )
    if unsupported_paths:
        log.warning(
            f"Skipped files of unsupported formats: {format_truncated_list(unsupported_paths)}. Convert them to one "
            f"of {' '.join(suffixes)}."
        )
    return paths_by_key, unsupported_paths


def list_image_pairs(root: Path, subset: Subset, excluded_counts: Counter[str]) -> list[ImagePair]:
    """List the images of a subset, each with the depth map of the same stem if there is one.

    Args:
        root: The dataset's directory.
        subset: The directories to list.
        excluded_counts: The number of excluded images by reason, which is updated.

    Raises:
        DataError: There are depth maps but none pairs with an image, or a file name is invalid or ambiguous.
    """
    image_paths, unsupported_images = _list_by_key(root, subset.image_directory, IMAGE_SUFFIXES)
    excluded_counts["unsupported image format"] += len(unsupported_images)
    depth_paths, unsupported_depth = _list_by_key(root, subset.depth_directory, DEPTH_SUFFIXES)
    if not (depth_paths or unsupported_depth):  # lossy files are listed so that a later error names their encoding
        depth_paths, unsupported_depth = _list_by_key(root, subset.depth_directory, LOSSY_SUFFIXES)
    unpaired_depth = [path for key, path in depth_paths.items() if key not in image_paths]
    if image_paths and (depth_paths or unsupported_depth) and len(unpaired_depth) == len(depth_paths):
        raise DataError(
            f"No depth map in {root / subset.depth_directory} pairs with an image: it has "
            f"{format_truncated_list(unpaired_depth + unsupported_depth, 2)}, and the images are "
            f"{format_truncated_list(list(image_paths.values()), 2)}. Give each depth map its image's stem, and one "
            f"of the suffixes {' '.join(DEPTH_SUFFIXES)}."
        )
    if unpaired_depth:
        log.warning(
            f"No image in {subset.image_directory}/ has the stem of {format_count(len(unpaired_depth), 'depth map')}: "
            f"{format_truncated_list(unpaired_depth)}."
        )
    return [ImagePair(key, path, depth_paths.get(key)) for key, path in image_paths.items()]
