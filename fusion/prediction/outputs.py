"""The output files of one input, and the stale outputs that a previous call left under the same prefix.

An output prefix is the path to which each format appends its suffix.
"""

import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict, cast

from ...common.atomic_io import find_generated_files, read_generated_file, translate_write_errors, write_output
from ...common.geometry.images import Box, Size
from ...pipeline.recordings.ros.storage import is_ros1_file
from .formats import BAG_FORMAT, FORMATS, METADATA_SUFFIX, ROS1_BAG_SUFFIX, ROS2_BAG_SUFFIX, SUFFIXES, VIDEO_FORMATS
from .sources import Source


class Metadata(TypedDict, total=False):
    """The content of `.depth.json`. The result for a failed input has only "source" and "error"."""

    source: str
    source_hash: str
    image_topic: str
    model_hash: str
    sparse_depth: str
    sparse_depth_hash: str
    sparse_point_count: int
    sparse_point_counts: list[int]
    size: Size
    metric: bool
    focal: float
    focal_source: str
    intrinsics: dict[str, float]
    distortion: list[float]
    fisheye: bool
    picture: Box
    png16_units_per_metre: float
    colormap: str
    color_range: list[float]
    gray_range: list[float]
    files: list[str]
    frames_a_second: float
    frames: int
    times: list[float]
    stamps: list[int]
    skipped_frames: list[int]
    error: str


# The metadata keys that describe the files of one format only.
_SCALE_KEYS = {"png16": ("png16_units_per_metre",), "color": ("colormap", "color_range"), "gray": ("gray_range",)}
# The metadata keys that determine the depth values.
_DEPTH_KEYS = "source_hash", "model_hash", "sparse_depth_hash", "intrinsics", "distortion", "fisheye", "picture"
FRAME_NUMBER_PATTERN = "[0-9]{6,}"


def read_metadata(prefix: Path) -> Metadata:
    """Return the `.depth.json` that ThirdEye wrote for `prefix`, or an empty dict."""
    return json.loads(read_generated_file(Path(f"{prefix}{METADATA_SUFFIX}")) or "{}")


def write_metadata(prefix: Path, metadata: Metadata) -> None:
    """Write `metadata` as the `.depth.json` of `prefix`."""
    write_output(Path(f"{prefix}{METADATA_SUFFIX}"), json.dumps(metadata, indent=2).encode())


def _list_frame_files(prefix: Path, formats: Iterable[str]) -> list[Path]:
    """Return the existing files in the directory `prefix` that are named like video frames in `formats`."""
    suffix_pattern = "|".join(re.escape(FORMATS[format_name].suffix) for format_name in formats)
    return [path for path in prefix.glob("*") if re.fullmatch(f"{FRAME_NUMBER_PATTERN}({suffix_pattern})", path.name)]


def _has_files(prefix: Path, format_name: str) -> bool:
    suffixes = [table[format_name].suffix for table in (FORMATS, VIDEO_FORMATS) if format_name in table]
    has_single_file = any(os.path.exists(f"{prefix}{suffix}") for suffix in suffixes)
    return has_single_file or bool(_list_frame_files(prefix, [format_name]))


def get_bag_path(source: Source, prefix: Path) -> Path:
    """Return the output bag of `source` under `prefix`. It is for ROS 2 unless `source` is a ROS 1 bag."""
    is_ros1 = any(map(is_ros1_file, source.bag_files))
    return Path(f"{prefix}{ROS1_BAG_SUFFIX if is_ros1 else ROS2_BAG_SUFFIX}")


def select_frame_formats(formats: Sequence[str]) -> list[str]:
    """Return those of `formats` that have one file per frame of a stream."""
    return [name for name in formats if name in FORMATS and name not in VIDEO_FORMATS]


def list_target_files(source: Source, prefix: Path, formats: Sequence[str]) -> list[Path]:
    """Return the files that writing `formats` for `source` under `prefix` may replace."""
    if not source.is_stream:
        suffixes = [METADATA_SUFFIX, *(FORMATS[format_name].suffix for format_name in formats)]
        return [Path(f"{prefix}{suffix}") for suffix in suffixes]
    video_files = [Path(f"{prefix}{VIDEO_FORMATS[name].suffix}") for name in formats if name in VIDEO_FORMATS]
    bag_files = [get_bag_path(source, prefix)] if BAG_FORMAT in formats else []
    frame_formats = select_frame_formats(formats)
    frame_files = _list_frame_files(prefix, frame_formats) if frame_formats else []
    return [Path(f"{prefix}{METADATA_SUFFIX}"), *video_files, *bag_files, *frame_files]


def remove_stale_outputs(prefix: Path, metadata: Metadata, formats: Sequence[str]) -> Metadata:
    """Remove a previous call's outputs unless they contain the same depth. The caller must have claimed `prefix`.

    Args:
        prefix: The output prefix.
        metadata: The metadata of the new outputs.
        formats: The formats about to be written.

    Returns:
        `metadata`, with the previous scales of the formats that are kept and not rewritten.
    """
    previous_metadata = read_metadata(prefix)
    if all(json.dumps(previous_metadata.get(key)) == json.dumps(metadata.get(key)) for key in _DEPTH_KEYS):
        kept_formats = [name for name in _SCALE_KEYS if name not in formats and _has_files(prefix, name)]
        kept_scales = {key: previous_metadata.get(key) for name in kept_formats for key in _SCALE_KEYS[name]}
        return cast(Metadata, metadata | kept_scales)
    suffixes = [suffix for suffix in SUFFIXES if previous_metadata and suffix != METADATA_SUFFIX]
    frame_files = _list_frame_files(prefix, FORMATS) if "frames_a_second" in previous_metadata else []
    for path in find_generated_files([*(Path(f"{prefix}{suffix}") for suffix in suffixes), *frame_files]):
        with translate_write_errors(path):
            path.unlink(missing_ok=True)
    return metadata
