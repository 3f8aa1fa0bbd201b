"""Ordering and pairing of images and depth maps by timestamp and by name."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from ..media.files import get_stem, make_natural_sort_key

MAX_NEIGHBORS = 16  # candidates on each side of a timestamp, which keeps pairing linear in the number of frames
_MODALITY_PATTERN = re.compile(r"[._-]?(colou?r|rgb|image|depth)[._-]?")
# File stems that end in a timestamp, and its unit in seconds. The first is Redwood's and SUN3D's FRAME-MICROSECONDS.
FRAME_MICROSECONDS_PATTERN = re.compile(r"[0-9]+-([0-9]{6,})")
_SECONDS_PATTERN = re.compile(r"([0-9]+\.[0-9]+)")
_TIMESTAMP_PATTERNS = (
    (FRAME_MICROSECONDS_PATTERN, 1e-6),
    (_SECONDS_PATTERN, 1.0),
    (re.compile(r"([1-9][0-9]{12})"), 1e-3),
    (re.compile(r"([1-9][0-9]{15})"), 1e-6),
    (re.compile(r"([1-9][0-9]{18})"), 1e-9),
)


class TimedFile(NamedTuple):
    """A file and its timestamp in seconds."""

    timestamp: float
    path: str


def get_pairing_key(name: str) -> str:
    """Return `name`, which has no suffix, in a form that is equal for `color_0012` and `depth_0012`."""
    return normalize("NFC", _MODALITY_PATTERN.sub("", name.lower()))


def parse_filename_timestamps(paths: Sequence[str]) -> list[TimedFile] | None:
    """Return `paths` with the timestamps in their stems, or None unless all have one of the same form."""
    for pattern, seconds_per_unit in _TIMESTAMP_PATTERNS:
        matches = [(pattern.fullmatch(get_pairing_key(get_stem(path))), path) for path in paths]
        files = [TimedFile(float(match[1]) * seconds_per_unit, path) for match, path in matches if match]
        if files and len(files) == len(paths):
            return files
    return None


def sort_decimal_names(paths: list[str]) -> list[str]:
    """Return `paths`, in order of value if their stems are decimal seconds: a natural sort puts 1.5 before 1.25."""
    files = parse_filename_timestamps(paths)
    if not (files and _SECONDS_PATTERN.fullmatch(get_pairing_key(get_stem(paths[0])))):
        return paths
    return [
        file.path
        for file in sorted(files, key=lambda file: (make_natural_sort_key(file.path.rpartition("/")[0]), file))
    ]


def sort_by_capture_order(files: list[TimedFile]) -> list[TimedFile]:
    """Return the rows `files` of a list in the order of capture.

    The row order wins over timestamps, which repeat or run backwards after a clock reset. The exceptions are lists
    that were sorted as text (1, 10, 2), reversed or shuffled.
    """
    paths, descent_count = [file.path for file in files], _count_descents(files)
    if descent_count == 0 or paths == sorted(paths, key=make_natural_sort_key):
        return files
    if paths == sorted(paths):
        return sorted(files, key=lambda file: make_natural_sort_key(file.path))
    if descent_count > len(files) / 4:
        return sorted(files, key=lambda file: (file.timestamp, make_natural_sort_key(file.path)))
    return files


def _count_descents(files: Sequence[TimedFile]) -> int:
    return sum(current.timestamp < previous.timestamp for previous, current in pairwise(files))


def pair_by_time(first: Sequence[float], second: Sequence[float], max_offset: float) -> dict[int, int]:
    """Pair two sequences of timestamps one to one, closest pairs first. Equal timestamps pair in order.

    Args:
        first: Timestamps in seconds, in any order.
        second: The same for the other stream.
        max_offset: The largest difference within a pair, in seconds.

    Returns:
        A mapping from indices into `first` to indices into `second`.
    """
    order = np.argsort(second, kind="stable")
    insertion_points = np.searchsorted(np.take(second, order), first).tolist()
    repeat_counts, candidates = Counter[float](), []
    for first_index, (timestamp, insertion_point) in enumerate(zip(first, insertion_points, strict=True)):
        center = insertion_point + repeat_counts[timestamp]
        repeat_counts[timestamp] += 1
        for second_index in order[max(center - MAX_NEIGHBORS, 0) : center + MAX_NEIGHBORS].tolist():
            if (offset := abs(timestamp - second[second_index])) <= max_offset:
                candidates.append((offset, first_index, second_index))
    pairs, paired_indices = {}, set()
    for _, first_index, second_index in sorted(candidates):
        if first_index not in pairs and second_index not in paired_indices:
            pairs[first_index] = second_index
            paired_indices.add(second_index)
    return pairs


def pair_timed_files(images: list[TimedFile], depth_maps: list[TimedFile], max_offset: float) -> dict[str, str]:
    """Pair two streams by timestamp, using names and row order where timestamps repeat or run backwards.

    Args:
        images: The images, in the order of capture.
        depth_maps: The depth maps, in the order of capture.
        max_offset: The largest difference within a pair, in seconds.

    Returns:
        A mapping from image paths to depth paths, in the order of `images`.
    """
    irregular_paths = {
        current.path
        for files in (images, depth_maps)
        for previous, current in pairwise(files)
        if current.timestamp <= previous.timestamp
    }
    counterparts = _find_counterparts(images, depth_maps) if irregular_paths else []
    pairs = {
        image.path: depth.path for image, depth in counterparts if abs(image.timestamp - depth.timestamp) <= max_offset
    }
    paired_depth_paths = set(pairs.values())
    for image_segment, depth_segment in _split_at_clock_resets(images, depth_maps, max_offset):
        unpaired_images = [image for image in image_segment if image.path not in pairs]
        unpaired_maps = [depth for depth in depth_segment if depth.path not in paired_depth_paths]
        timestamps = [image.timestamp for image in unpaired_images], [depth.timestamp for depth in unpaired_maps]
        for image_index, depth_index in pair_by_time(*timestamps, max_offset).items():
            pairs[unpaired_images[image_index].path] = unpaired_maps[depth_index].path
    paired_depth_paths = set(pairs.values())
    for image, depth in counterparts:  # a stalled clock invalidates one timestamp of the pair
        is_unpaired = image.path not in pairs and depth.path not in paired_depth_paths
        if is_unpaired and irregular_paths & {image.path, depth.path}:
            pairs[image.path] = depth.path
    return {image.path: pairs[image.path] for image in images if image.path in pairs}


def _find_counterparts(images: list[TimedFile], depth_maps: list[TimedFile]) -> list[tuple[TimedFile, TimedFile]]:
    """Return the pairs with equal names or, if few names match and the streams are equally long, equal rows."""
    images_by_key, maps_by_key = (
        {get_pairing_key(get_stem(file.path)): file for file in files} for files in (images, depth_maps)
    )
    matches = [(image, maps_by_key[key]) for key, image in images_by_key.items() if key in maps_by_key]
    has_unique_names = len(images_by_key) == len(images) and len(maps_by_key) == len(depth_maps)
    if has_unique_names and 2 * len(matches) > min(len(images), len(depth_maps)):
        return matches
    return list(zip(images, depth_maps, strict=True)) if len(images) == len(depth_maps) else []


def _split_at_clock_resets(
    images: list[TimedFile], depth_maps: list[TimedFile], max_offset: float
) -> list[tuple[list[TimedFile], list[TimedFile]]]:
    """Return corresponding segments of both streams, so that no pair spans a reset that both streams show."""

    def split_stream(files: list[TimedFile]) -> list[list[TimedFile]]:
        steps = np.diff([file.timestamp for file in files])
        reset_indices = (np.flatnonzero(steps < -2 * max_offset) + 1).tolist()
        return [files[start:stop] for start, stop in pairwise([0, *reset_indices, len(files)])]

    image_segments, depth_segments = split_stream(images), split_stream(depth_maps)
    if len(image_segments) != len(depth_segments):
        return [(images, depth_maps)]
    return list(zip(image_segments, depth_segments, strict=True))
