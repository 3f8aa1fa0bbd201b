"""RGB-D recordings that are directories: TUM, 7-Scenes and 3DMatch, and `rgb/` or `color/` beside `depth/`."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path
from unicodedata import normalize

from ...common.atomic_io import find_generated_files
from ...common.errors import DataError, translate_errors
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Intrinsics
from ..calibration.files import build_calibration, find_calibration_files, read_calibration
from ..datasets.base import DatasetOptions
from ..datasets.frame_counts import FrameCounts
from ..datasets.image_directory_layout import UNSUPPORTED_SUFFIXES
from ..media.depth import DEPTH_SUFFIXES, LOSSY_SUFFIXES
from ..media.files import get_stem, list_files, translate_read_errors
from ..media.images import IMAGE_SUFFIXES
from .capture import IMAGE_DIRECTORIES, Capture, Captures
from .metadata import find_calibration
from .pairing import (
    TimedFile,
    get_pairing_key,
    pair_timed_files,
    parse_filename_timestamps,
    sort_by_capture_order,
    sort_decimal_names,
)
from .stated_splits import parse_split_name

TUM_MAX_OFFSET = 0.02  # seconds; the benchmark's own limit for pairing
FILENAME_MAX_OFFSET = 0.05  # seconds, for timestamps in file names; the same as for bags
KINECT = Calibration(intrinsics=Intrinsics(525, 525, 319.5, 239.5), size=(480, 640))
TUM_CAMERAS = {
    "freiburg1": ((517.3, 516.5, 318.6, 255.3), (0.2624, -0.9531, -0.0054, 0.0026, 1.1633)),
    "freiburg2": ((520.9, 521.0, 325.1, 249.7), (0.2312, -0.7849, -0.0033, -0.0001, 0.9172)),
    "freiburg3": ((535.4, 539.2, 320.1, 247.6), ()),
}
_COLOR_FILE_PATTERN = re.compile(r"(?P<name>.*[._-])(?:color|colour|rgb)\.[^.]+", re.IGNORECASE)
_IMAGE_DIRECTORY_PATTERN = re.compile(rf"([^.]*?)(?:{'|'.join(sorted(IMAGE_DIRECTORIES, reverse=True))})(.*)")
_NO_DEPTH_OF_SAME_NAME = "no depth map of the same name"


def read_directory(root: Path, options: DatasetOptions) -> Captures | None:
    """Read the recording in `root`, together with any in its split directories, such as test/rgb/ and test/depth/.

    Args:
        root: The recording's directory.
        options: Supplies `max_offset`. If `camera` or `intrinsics` is set, no calibration file is read.

    Returns:
        The paired frames, or None if `root` is in none of the layouts.

    Raises:
        DataError: A list or calibration is unreadable, or file names are ambiguous.
    """
    subsets = {"": subset} if (subset := _read_separate_streams(root, options)) else {}
    used_directories = {capture.image.partition("/")[0] for subset in subsets.values() for capture in subset.frames}
    names = [name for name in list_names(root).values() if name not in used_directories and parse_split_name(name)]
    names = [name for name in names if not name.startswith(".") and (root / name).is_dir()]
    subsets |= {name: subset for name in names if (subset := _read_separate_streams(root / name, options))}
    subsets |= _read_nested_sequences(root, [name for name in names if name not in subsets], options)
    if not subsets:
        return _read_adjacent_files(root, options)
    if "" not in subsets:  # beside a split directory, any other directory is a sequence too
        names = [name for name in list_names(root).values() if not name.startswith(".") and (root / name).is_dir()]
        subsets |= _read_nested_sequences(root, [name for name in names if not parse_split_name(name)], options)
    for name in (name for name in names if name not in subsets):
        if subset := _read_separate_streams(root / name, options) or _read_adjacent_files(root / name, options):
            subsets[name] = subset
    return subsets[""] if subsets.keys() == {""} else _merge_subsets(root, sorted(subsets.items()), options)


def _read_nested_sequences(root: Path, names: list[str], options: DatasetOptions) -> dict[str, Captures]:
    """Return the recordings one level below the subdirectories `names` of `root`, such as test/kitchen, by path."""
    paths = [f"{name}/{child}" for name in names for child in list_names(root / name).values()]
    paths = [path for path in paths if "/." not in path and (root / path).is_dir()]
    return {path: subset for path in paths if (subset := _read_separate_streams(root / path, options))}


def list_names(directory: Path) -> dict[str, str]:
    """Return the entries of `directory` by their lower-case names."""
    with translate_read_errors(directory, "a directory"):
        return {name.lower(): name for name in sorted(os.listdir(directory), reverse=True)}


def find_recording_calibration(directory: Path, options: DatasetOptions) -> Calibration | None:
    """Return the calibration in `directory`, unless `options` override it."""
    return None if options.camera or options.intrinsics else find_calibration(directory)


def _merge_subsets(root: Path, subsets: list[tuple[str, Captures]], options: DatasetOptions) -> Captures:
    """Concatenate `subsets`, each a subdirectory of `root` and the recording in it."""
    frames, unpaired_images, counts = [], [], FrameCounts()
    root_calibration = find_recording_calibration(root, options)
    for name, subset in subsets:
        prefix = f"{name}/" if name else ""
        for capture in subset.frames:
            calibration, sequence = capture.calibration or root_calibration, f"{prefix}{capture.sequence}".rstrip("/")
            frames.append(Capture(f"{prefix}{capture.image}", f"{prefix}{capture.depth}", calibration, sequence))
        unpaired_images += [f"{prefix}{image}" for image in subset.unpaired_images]
        assert subset.counts
        counts.listed += subset.counts.listed
        counts.paired += subset.counts.paired
        for reason, frame_count in subset.counts.excluded.items():
            counts.exclude(reason, frame_count)
    depth_scales = {subset.depth_scale for _, subset in subsets}
    return Captures(
        " and ".join(sorted({subset.layout for _, subset in subsets})) + ", in split directories",
        root,
        frames,
        depth_scales.pop() if len(depth_scales) == 1 else None,
        counts=counts,
        depth_count=sum(subset.depth_count or 0 for _, subset in subsets),
        unpaired_images=tuple(unpaired_images),
        has_timestamps=any(subset.has_timestamps for _, subset in subsets),
    )


def _add_counts(captures: Captures, images: list[str], depth_count: int, unpaired_reason: str) -> Captures:
    """Return `captures` with counts for the listed `images`, of which those without a frame are unpaired."""
    paired_images = {capture.image for capture in captures.frames}
    unpaired_images = tuple(image for image in dict.fromkeys(images) if image not in paired_images)
    counts = FrameCounts(listed=len(images), paired=len(paired_images))
    counts.exclude(unpaired_reason, len(unpaired_images))
    counts.exclude("listed twice", len(images) - len(set(images)))
    return captures._replace(counts=counts, depth_count=depth_count, unpaired_images=unpaired_images)


def _read_separate_streams(root: Path, options: DatasetOptions) -> Captures | None:
    names = list_names(root)
    if {"rgb.txt", "depth.txt"} <= names.keys():
        return _read_tum(root, names, options)
    subsets, used_depth_maps = [], set[str | None]()
    for image_directory, depth_directory in _pair_directories(root, names):
        subsets.append(_read_parallel_directories(root, image_directory, depth_directory, used_depth_maps, options))
        used_depth_maps |= {capture.depth for capture in subsets[-1].frames}
    if len(subsets) > 1:
        return _merge_subsets(root, [("", subset) for subset in subsets], options)
    return subsets[0] if subsets else None


def _pair_directories(root: Path, names: dict[str, str]) -> list[tuple[str, str]]:
    """Return the image directories among `names`, such as rgb/ and rgb_test/, each with its depth directory."""
    main_name = next((name for name in IMAGE_DIRECTORIES if name in names), None)
    pairs = [(names[main_name], names["depth"])] if main_name and "depth" in names else []
    for name in sorted(name for name in names if name not in IMAGE_DIRECTORIES):
        match = _IMAGE_DIRECTORY_PATTERN.fullmatch(name)
        if not (match and parse_split_name(f"{match[1]} {match[2]}") and (root / names[name]).is_dir()):
            continue
        if depth_directory := names.get(f"{match[1]}depth{match[2]}") or names.get("depth"):
            pairs.append((names[name], depth_directory))
    return pairs


def read_tum_list(path: Path) -> list[TimedFile]:
    """Return the rows of the TUM list at `path`, or raise DataError."""
    with translate_errors(f"Cannot read {path}", "Each line must hold a timestamp in seconds and a path."):
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
        rows = [line.split(maxsplit=1) for line in lines if line and not line.startswith("#")]
        files = [TimedFile(float(timestamp), name.replace("\\", "/")) for timestamp, name in rows]
        if invalid_files := [file for file in files if not math.isfinite(file.timestamp)]:
            raise ValueError(f"the timestamp of {invalid_files[0].path} is {invalid_files[0].timestamp}")
    if outside_paths := [file.path for file in files if file.path.startswith("/") or ".." in file.path.split("/")]:
        raise DataError(f"{path} lists {outside_paths[0]}, which is outside the recording. Move it in.")
    return files


def _read_tum(root: Path, names: dict[str, str], options: DatasetOptions) -> Captures:
    image_rows, depth_rows = read_tum_list(root / names["rgb.txt"]), read_tum_list(root / names["depth.txt"])
    images, depth_maps = (
        sort_by_capture_order(list({row.path: row for row in rows}.values())) for rows in (image_rows, depth_rows)
    )
    calibration = find_recording_calibration(root, options)
    published_camera = next((camera for name, camera in TUM_CAMERAS.items() if name in root.name.lower()), None)
    if published_camera and not calibration:
        calibration = build_calibration(published_camera[0], KINECT.size, published_camera[1], "")
    max_offset = options.max_offset or TUM_MAX_OFFSET
    pairs = pair_timed_files(images, depth_maps, max_offset)
    captures = Captures("TUM RGB-D", root, [Capture(*pair, calibration) for pair in pairs.items()], 5000)
    captures = captures._replace(timestamps={image.path: image.timestamp for image in images})
    reason = f"no depth map within {max_offset:g} s"
    return _add_counts(captures, [row.path for row in image_rows], len(depth_maps), reason)


def list_inputs(root: Path, directory: str, suffixes: tuple[str, ...]) -> list[str]:
    """Return the files below `directory` that have one of `suffixes`, except ThirdEye's own outputs."""
    paths = [path.removeprefix("./") for path in list_files(root, directory, suffixes)]
    generated_paths = find_generated_files(root / path for path in paths)
    return [path for path in paths if root / path not in generated_paths]


def _index_by_name(root: Path, paths: Iterable[str]) -> dict[str, str]:
    """Return `paths` by pairing key, which omits the top-level directory and the suffix."""
    paths_by_key: dict[str, str] = {}
    for path in paths:
        key = get_pairing_key(path.partition("/")[2].rpartition(".")[0])
        if paths_by_key.setdefault(key, path) != path:
            raise DataError(f"{root / path} and {root / paths_by_key[key]} name the same frame. Rename or remove one.")
    return paths_by_key


def _pair_by_name(images: dict[str, str], depth_maps: dict[str, str]) -> dict[str, str]:
    """Pair equal keys. If only the images are divided into subdirectories, pair those whose name is unique."""
    pairs = {image: depth_maps[key] for key, image in images.items() if key in depth_maps}
    if any("/" in key for key in depth_maps):
        return pairs
    names = {image: key.rpartition("/")[2] for key, image in images.items()}
    name_counts = Counter(names.values())
    return pairs | {
        image: depth_maps[name] for image, name in names.items() if name in depth_maps and name_counts[name] == 1
    }


def _pair_by_filename_timestamps(images: list[str], depth_maps: list[str], max_offset: float) -> dict[str, str] | None:
    """Pair within each subdirectory. Return None unless every name holds a timestamp."""
    timed_images, timed_maps = parse_filename_timestamps(images), parse_filename_timestamps(depth_maps)
    if not (timed_images and timed_maps):
        return None
    groups: dict[str, tuple[list[TimedFile], list[TimedFile]]] = defaultdict(lambda: ([], []))
    for side, files in enumerate([timed_images, timed_maps]):
        for file in files:
            groups[file.path.partition("/")[2].rpartition("/")[0].lower()][side].append(file)
    if not all(all(group) for group in groups.values()):  # only one stream is divided into subdirectories
        return pair_timed_files(sorted(timed_images), sorted(timed_maps), max_offset)
    return {image: depth for group in groups.values() for image, depth in pair_timed_files(*group, max_offset).items()}


def _read_parallel_directories(
    root: Path, image_directory: str, depth_directory: str, used_depth_maps: set[str | None], options: DatasetOptions
) -> Captures:
    """Pair the files of two subdirectories of `root`, except the `used_depth_maps`, which belong to other images."""
    images = list_inputs(root, image_directory, IMAGE_SUFFIXES)
    # Lossy files beside lossless ones are previews. On their own they are listed, so that the error names the encoding.
    depth_maps = list_inputs(root, depth_directory, DEPTH_SUFFIXES) or list_inputs(
        root, depth_directory, LOSSY_SUFFIXES
    )
    depth_maps = [path for path in depth_maps if path not in used_depth_maps]
    images, depth_maps = sort_decimal_names(images), sort_decimal_names(depth_maps)
    pairs, reason = (
        _pair_by_name(_index_by_name(root, images), _index_by_name(root, depth_maps)),
        _NO_DEPTH_OF_SAME_NAME,
    )
    max_offset = options.max_offset or FILENAME_MAX_OFFSET
    timed_pairs = _pair_by_filename_timestamps(images, depth_maps, max_offset)
    if timed_pairs is not None and len(pairs) < min(len(images), len(depth_maps)):
        pairs, reason = timed_pairs, f"no depth map within {max_offset:g} s"

    shared_calibration = find_recording_calibration(root, options)
    frame_calibrations = {} if options.camera or options.intrinsics else find_calibration_files(root / "calib")
    if len(frame_calibrations) == 1:
        shared_calibration = read_calibration(*frame_calibrations.values())
    frames = []
    for image in (image for image in images if image in pairs):
        calibration_path = frame_calibrations.get(normalize("NFC", get_stem(image)))
        calibration = read_calibration(calibration_path) if calibration_path else shared_calibration
        sequence = image.partition("/")[2] if image_directory.lower() in IMAGE_DIRECTORIES else image
        frames.append(Capture(image, pairs[image], calibration, sequence.rpartition("/")[0]))

    # TUM's format has its own unit, and the names `images/` and `1305031102.175304` belong to no layout that has one.
    has_unknown_unit = (
        list_names(root).keys() & {"associations.txt", "associate.txt", "groundtruth.txt"}
        or "images" in image_directory.lower()
        or any(re.fullmatch(r"[0-9]+\.[0-9]+", get_stem(image)) for image in images[:1])
    )
    layout, depth_scale = f"{image_directory}/ beside {depth_directory}/", None if has_unknown_unit else 1000
    captures = Captures(layout, root, frames, depth_scale, has_timestamps=timed_pairs is not None)
    captures = _add_counts(captures, images, len(depth_maps), reason)
    assert captures.counts
    unsupported_count = len(list_files(root, image_directory, UNSUPPORTED_SUFFIXES))
    captures.counts.listed += unsupported_count
    captures.counts.exclude("unsupported image format", unsupported_count)
    return captures


def _read_adjacent_files(root: Path, options: DatasetOptions) -> Captures | None:
    """Read `frame-000000.color.png` beside `frame-000000.depth.png`, in `root` or in one directory per sequence."""
    paths = list_inputs(root, ".", IMAGE_SUFFIXES + DEPTH_SUFFIXES)
    # A lossless depth map replaces a preview of the same stem.
    paths_by_stem = {
        normalize("NFC", path.rpartition(".")[0].lower()): path
        for path in sorted(paths, key=lambda path: path.lower().endswith(DEPTH_SUFFIXES))
    }
    depth_count = sum(bool(re.search("[._-]depth$", key)) for key in paths_by_stem)
    depth_by_image = {
        path: paths_by_stem.get(normalize("NFC", f"{match['name']}depth".lower()))
        for path in paths
        if path.lower().endswith(IMAGE_SUFFIXES) and (match := _COLOR_FILE_PATTERN.fullmatch(path))
    }
    if not (pairs := {image: depth for image, depth in depth_by_image.items() if depth}):
        return None
    is_seven_scenes = get_stem(next(iter(pairs))).lower().startswith("frame-")
    sequences = {image: image.rpartition("/")[0] for image in pairs}
    calibrations = {
        sequence: _find_sequence_calibration(root, root / sequence, is_seven_scenes, options)
        for sequence in set(sequences.values())
    }
    frames = [Capture(image, depth, calibrations[sequences[image]], sequences[image]) for image, depth in pairs.items()]
    layout = "7-Scenes or 3DMatch" if is_seven_scenes else "pairs of colour and depth files"
    captures = Captures(layout, root, frames, 1000 if is_seven_scenes else None, has_timestamps=False)
    return _add_counts(captures, list(depth_by_image), depth_count, _NO_DEPTH_OF_SAME_NAME)


def _find_sequence_calibration(
    root: Path, directory: Path, is_seven_scenes: bool, options: DatasetOptions
) -> Calibration | None:
    """Return the calibration nearest above `directory` within `root`, else 3DMatch's beside it, else 7-Scenes'."""
    if options.camera or options.intrinsics:
        return None
    for parent in (directory, *directory.parents):
        if parent.is_relative_to(root) and (calibration := find_calibration(parent)):
            return calibration
    if (path := directory.parent / "camera-intrinsics.txt").is_file():
        return read_calibration(path)
    return KINECT if is_seven_scenes and directory.name.startswith("seq-") else None
