"""Reading a ROS bag as a recording: its selected frames are unpacked into a directory beside the cache."""

import io
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...common.atomic_io import write_atomically
from ...common.errors import ConfigurationError, DataError, format_count, summarize_exception
from ...common.geometry.calibration import Calibration
from ...common.geometry.stereo_rig import StereoRig
from ...common.hashing import compute_digest
from ...common.progress import create_progress_bar
from ..datasets.base import DatasetOptions, DepthUnit
from ..datasets.frame_counts import FrameCounts
from ..datasets.split_files import SplitFiles
from ..media.files import translate_read_errors
from .capture import MAX_FRAMES, Capture, Captures, TrackedVideo
from .frame_directory import FrameIndex, find_or_stage_frames
from .ros.encodings import decode_color
from .ros.frame_topics import FrameTopics
from .ros.message_index import build_frame_names, iterate_indexed_messages
from .ros.storage import find_bags, open_bag
from .ros.tracked_images import unpack_tracked_images

__all__ = ["find_bags", "read_bag"]

UNPACK_REVISION = 3  # increment it when the same bag and options give different frames
_FRAME_PATHS = {"image": "rgb/{}.png", "depth": "depth/{}.tif", "right_image": "right/{}.png"}  # by `Capture` field
_UNPACK_OPTIONS = {
    *("max_frames", "image_topic", "right_topic", "depth_topic", "max_offset", "depth_scale", "float_depth_scale")
}


def _subsample_indices(indices: list[int], max_count: int) -> list[int]:
    """Return the first index of each of `max_count` equal intervals.

    Unlike `sample_evenly`, this matches sampling by time at a constant rate, so such a bag's cached cues stay valid.
    """
    if len(indices) <= max_count:
        return indices
    return [indices[0], *(indices[step * (len(indices) - 1) // max_count + 1] for step in range(1, max_count))]


def _apply_split_files(indices: list[int], names: list[str], options: DatasetOptions, counts: FrameCounts) -> list[int]:
    """Return the image `indices` that the split files list, if any, and record the others in `counts`."""
    if options.split_files:
        split_files = SplitFiles(options.split_files)
        indices = [index for index in indices if split_files.find_entries(f"rgb/{names[index]}")]
        if not indices:
            raise ConfigurationError(
                f"`split_files` lists no frame of {options.root}. Its frames have ids such as 'rgb/{names[0]}'."
            )
        counts.exclude("not in a split file", counts.paired - len(indices))
    return indices


def _write_pixels(path: Path, pixels: np.ndarray) -> None:
    """Write an image as PNG, or a depth map as TIFF."""
    buffer = io.BytesIO()  # libtiff does not report the cause of a failed write to a file
    if path.suffix == ".png":
        Image.fromarray(pixels).save(buffer, "png", compress_level=1)
    else:
        Image.fromarray(pixels).save(buffer, "tiff", compression="tiff_adobe_deflate")
    write_atomically(path, buffer.getvalue())


def _write_frames(
    topics: FrameTopics, indices: Sequence[int], names: Sequence[str], output_directory: Path
) -> dict[str, dict[str, Any]]:
    """Write the frames of the images at `indices`, except corrupt ones, and return their `Capture` fields by name."""
    camera, registration = topics.camera, topics.registration
    frames, failures = {}, []

    def iterate_partners(topic: str | None, index_by_image: dict[int, int]) -> Iterable[Any]:
        partner_indices = list(map(index_by_image.get, indices))
        return iterate_indexed_messages(camera.reader, topic, partner_indices) if topic else partner_indices

    streams = (
        iterate_indexed_messages(camera.reader, camera.topic, indices),
        iterate_partners(topics.right_topic, topics.right_by_image),
        iterate_partners(registration.topic if registration else None, topics.depth_by_image),
    )
    with create_progress_bar("unpack", len(indices)) as progress:
        for index, image_message, right_message, depth_message in zip(indices, *streams, strict=True):
            progress.update()
            name, time, measurement = names[index], topics.image_times[index], None
            try:
                rgb, right_rgb = decode_color(image_message), right_message and decode_color(right_message)
                if registration and depth_message:
                    measurement = registration.decode_message(depth_message, topics.get_depth_time(index))
            except (ValueError, OSError) as error:
                failures.append(f"frame {name}: {summarize_exception(error)}")
                continue
            calibration, rig = camera.find_calibration(time, rgb.shape[:2]), right_message and topics.find_rig(index)
            models = {"calibration": calibration, "rig": rig}
            frame: dict[str, Any] = {field: model.model_dump(mode="json") for field, model in models.items() if model}
            depth = (
                registration.register_depth(measurement, time, rgb.shape[:2]) if registration and measurement else None
            )
            for field, pixels in {"image": rgb, "depth": depth, "right_image": right_rgb}.items():
                if pixels is not None:
                    frame[field] = _FRAME_PATHS[field].format(name)
                    _write_pixels(output_directory / frame[field], pixels)
            frames[name] = frame
    if len(failures) > len(frames):
        raise DataError(
            f"In {camera.reader.path}, {len(failures)} of {format_count(len(indices))} from {topics.description} "
            f"cannot be decoded, first {failures[0]}. Select another `image_topic` or `depth_topic`."
        )
    return frames


def _unpack_frames(
    paths: list[Path],
    options: DatasetOptions,
    user_calibration: Calibration | None,
    output_directory: Path,
    temporary_directory: Path,
) -> FrameIndex:
    with open_bag(paths, temporary_directory) as reader:
        topics = FrameTopics(reader, options, user_calibration)
        indices, counts = topics.list_complete_images()
        names = build_frame_names(topics.image_times)
        candidates = _apply_split_files(indices, names, options, counts)
        has_labels = topics.registration or topics.right_topic
        if options.requested_labels == "sfm" or not (options.requested_labels or has_labels):
            indices, video, tracked_paths = unpack_tracked_images(topics, candidates, names, options, output_directory)
        else:
            max_count = options.max_frames or (len(candidates) if options.split_files else MAX_FRAMES)
            indices, video, tracked_paths = _subsample_indices(candidates, max_count), None, []
        counts.subsampled = len(candidates) - len(indices)
        topics.load_transforms(indices)
        frames = _write_frames(topics, indices, names, output_directory)
    counts.exclude("corrupt message", len(indices) - len(frames))
    registration = topics.registration
    return {
        "layout": f"a ROS bag, with {topics.description}",
        "sparse": bool(registration and registration.is_sparse),
        "frames": frames,
        "files": [frame[key] for frame in frames.values() for key in _FRAME_PATHS if key in frame] + tracked_paths,
        "video": video,
        "counts": asdict(counts),
        "depth_unit": registration and registration.depth_unit._asdict(),
        "depth_count": len(topics.depth_times),
    }


def _load_capture(fields: dict[str, Any]) -> Capture:
    models = {"calibration": Calibration.model_validate, "rig": StereoRig.model_validate}
    parsed: dict[str, Any] = {name: validate(fields[name]) for name, validate in models.items() if name in fields}
    return Capture(**fields | parsed)


def read_bag(
    paths: list[Path], frame_directory: Path, options: DatasetOptions, user_calibration: Calibration | None
) -> Captures:
    """Read a bag's frames, unpacking them unless that has been done with the same options.

    Args:
        paths: The result of `find_bags`.
        frame_directory: The directory of the frames. New frames are staged beside it, and replace it only through
            `commit_frames_on_success`.
        options: The dataset options.
        user_calibration: Overrides the image topic's CameraInfo.

    Returns:
        The selected frames in the order of writing, with depth as float32 metres. Under computed labels, or if the
        bag has no depth topic, a frame may have no depth.

    Raises:
        ConfigurationError: An option does not apply to the bag, or a topic must be selected.
        DataError: The bag is corrupt, or its depth cannot be paired with or registered to its images.
        OutputError: The frames cannot be written.
        DiskFullError: The disk is full.
    """
    with translate_read_errors(paths[0], "a ROS bag"):
        signatures = [(str(path.absolute()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    key = compute_digest(
        UNPACK_REVISION,
        signatures,
        options.model_dump(include=_UNPACK_OPTIONS),
        options.requested_labels,
        user_calibration and user_calibration.model_dump(),
        options.split_files and sorted(SplitFiles(options.split_files).splits),
    )
    root, index = find_or_stage_frames(frame_directory, key, partial(_unpack_frames, paths, options, user_calibration))
    return Captures(
        index["layout"],
        root,
        list(map(_load_capture, index["frames"].values())),
        sparse=index["sparse"],
        counts=FrameCounts(**index["counts"]),
        depth_unit=index["depth_unit"] and DepthUnit(**index["depth_unit"]),
        depth_count=index["depth_count"],
        video=TrackedVideo.from_json(index["video"]) if index.get("video") else None,
    )
