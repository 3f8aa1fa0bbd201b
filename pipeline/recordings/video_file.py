"""Reading a video file as a recording: its tracked frames are unpacked into a directory beside the cache."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from ...common.atomic_io import write_atomically
from ...common.errors import ConfigurationError
from ...common.hashing import compute_digest
from ...common.progress import create_progress_bar
from ..datasets.base import DatasetOptions
from ..datasets.frame_counts import FrameCounts
from ..datasets.split_files import SplitFiles
from ..media.files import translate_read_errors
from ..media.video import Video
from .capture import Capture, Captures, TrackedVideo
from .frame_directory import FrameIndex, find_or_stage_frames, get_frame_paths
from .segments import plan_tracking, write_tracked_frames

UNPACK_REVISION = 1  # increment it when the same video and options give different frames


def read_video(path: Path, frame_directory: Path, options: DatasetOptions) -> Captures:
    """Read a video's frames, unpacking them unless that has been done with the same options.

    Args:
        path: The video file.
        frame_directory: As for `read_bag`.
        options: Supplies `max_frames` and `split_files`.

    Raises:
        ConfigurationError: `split_files` lists none of the frames.
        DataError: The video is unreadable or truncated.
        OutputError: The frames cannot be written.
    """
    with translate_read_errors(path, "a video"):
        signature = str(path.absolute()), path.stat().st_size, path.stat().st_mtime_ns
    listed_names = options.split_files and sorted(SplitFiles(options.split_files).splits)
    key = compute_digest(UNPACK_REVISION, signature, options.max_frames, listed_names)
    root, index = find_or_stage_frames(frame_directory, key, partial(_unpack_frames, path, options))
    frames, counts = list(map(Capture, index["images"])), FrameCounts(**index["counts"])
    return Captures("a video", root, frames, counts=counts, depth_count=0, video=TrackedVideo.from_json(index["video"]))


def _unpack_frames(path: Path, options: DatasetOptions, output_directory: Path, _: Path) -> FrameIndex:
    video = Video(path)
    times = video.read_frame_times()
    names, candidates = [f"{index:06d}" for index in range(len(times))], list(range(len(times)))
    if options.split_files:
        split_files = SplitFiles(options.split_files)
        if not (candidates := [index for index in candidates if split_files.find_entries(f"rgb/{names[index]}")]):
            raise ConfigurationError(
                f"`split_files` lists no frame of {path}. Its frames have ids such as 'rgb/000000'."
            )
    plan = plan_tracking(len(times), times, candidates, options)
    indices, selected = [index for segment in plan.segments for index in segment], set(plan.selected)
    images: list[str] = []

    def iterate_images() -> Iterator[tuple[int, np.ndarray]]:
        with create_progress_bar("unpack", len(indices)) as progress:
            for position, rgb in video.read_frames([times[index] for index in indices]):
                if (index := indices[position]) in selected:
                    images.append(get_frame_paths(names[index])[0])
                    png = cv2.imencode(".png", cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR))[1]
                    write_atomically(output_directory / images[-1], png.tobytes())
                progress.update()
                yield index, rgb

    tracked_video, tracked_paths = write_tracked_frames(output_directory, plan, names, times, iterate_images())
    counts = FrameCounts(listed=len(times), paired=len(times), subsampled=len(candidates) - len(selected))
    counts.exclude("not in a split file", len(times) - len(candidates))
    counts.exclude("corrupt frame", len(selected) - len(images))
    return {"images": images, "files": images + tracked_paths, "video": tracked_video, "counts": asdict(counts)}
