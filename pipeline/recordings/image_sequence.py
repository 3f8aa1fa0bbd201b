"""Recordings that are a directory of one camera's frames, without depth."""

from itertools import pairwise
from pathlib import Path

from ..datasets.base import DatasetOptions
from ..datasets.frame_counts import FrameCounts
from ..datasets.image_directory_layout import UNSUPPORTED_SUFFIXES
from ..media.files import list_files, make_natural_sort_key
from ..media.images import IMAGE_SUFFIXES
from .capture import IMAGE_DIRECTORIES, Capture, Captures
from .directories import find_recording_calibration, list_inputs, list_names, read_tum_list
from .pairing import parse_filename_timestamps, sort_by_capture_order, sort_decimal_names

_FRAME_DIRECTORIES = (*IMAGE_DIRECTORIES, "frames")


def read_image_sequence(root: Path, options: DatasetOptions) -> Captures | None:
    """Read the frames that rgb.txt lists, or else those in an image directory of `root`, or else all below `root`.

    Args:
        root: The recording's directory.
        options: If `camera` or `intrinsics` is set, no calibration file is read.

    Returns:
        The frames, or None if there are none. It is also None if `root` seems to have depth in an unknown layout,
        unless `options` request "sfm" labels.

    Raises:
        DataError: A list or a calibration is unreadable.
    """
    names, timestamps = list_names(root), None
    directory = next((names[name] for name in _FRAME_DIRECTORIES if name in names), ".")
    if "rgb.txt" in names:
        rows = {row.path: row for row in read_tum_list(root / names["rgb.txt"])}
        timestamps = {row.path: row.timestamp for row in sort_by_capture_order(list(rows.values()))}
    images = list(timestamps or sort_decimal_names(list_inputs(root, directory, IMAGE_SUFFIXES)))
    if not options.requested_labels and any("depth" in name.lower() for name in (*names, *images)):
        return None
    if not (images := [image for image in images if "depth" not in image.lower()]):
        return None
    calibration = find_recording_calibration(root, options)
    frames = [
        Capture(image, None, calibration, image.removeprefix(f"{directory}/").rpartition("/")[0]) for image in images
    ]
    unsupported_count = 0 if timestamps else len(list_files(root, directory, UNSUPPORTED_SUFFIXES))
    counts = FrameCounts(listed=len(images) + unsupported_count, paired=len(images))
    counts.exclude("unsupported image format", unsupported_count)
    return Captures(
        "a directory of frames", root, frames, counts=counts, depth_count=0, has_timestamps=False, timestamps=timestamps
    )


def list_timed_images(recording: Captures) -> tuple[list[str], list[float] | None]:
    """Return all images of `recording` in temporal order, and their times in seconds if these are known and ascend."""
    images = [capture.image for capture in recording.frames]
    if recording.timestamps:
        listed_images = {*images, *recording.unpaired_images}
        images = [image for image in recording.timestamps if image in listed_images]
        timestamps = [recording.timestamps[image] for image in images]
    else:
        if recording.unpaired_images:
            images = sort_decimal_names(sorted([*images, *recording.unpaired_images], key=make_natural_sort_key))
        timestamps = [file.timestamp for file in parse_filename_timestamps(images) or ()]
    descent_count = sum(current <= previous for previous, current in pairwise(timestamps))
    return images, timestamps if descent_count < len(timestamps) / 10 else None
