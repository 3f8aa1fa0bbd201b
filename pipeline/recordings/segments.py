"""The frames of a video that structure from motion tracks. Their number is bounded, whatever the video's length."""

import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ...common.atomic_io import write_atomically
from ...common.geometry.images import Size
from ...common.sampling import sample_evenly
from ..datasets.base import DatasetOptions
from .capture import MAX_FRAMES, TrackedFrame, TrackedVideo
from .frame_directory import get_frame_paths

TRACKING_RATE = 10.0  # Hz; a faster video is decimated to between this and twice this
ASSUMED_RATE = 30.0  # Hz, of frames without timestamps
SEGMENT_SECONDS = 4.0
FRAMES_PER_SEGMENT = 8  # of `max_frames`
MIN_SEGMENT_COUNT = 5
MAX_WORKING_PIXELS = 640 * 480


def compute_working_size(size: Size) -> Size:
    """Return the (height, width) at which images of `size` are tracked."""
    factor = min(math.sqrt(MAX_WORKING_PIXELS / (size[0] * size[1])), 1)
    return round(factor * size[0]), round(factor * size[1])


class TrackingPlan(NamedTuple):
    """Indices into a recording's images."""

    segments: list[list[int]]  # the images to track
    selected: list[int]  # those of them to label


def plan_tracking(
    frame_count: int,
    timestamps: Sequence[float] | None,
    candidates: Sequence[int],
    options: DatasetOptions,
    subsample: Callable[[list[int], int], list[int]] = sample_evenly,
) -> TrackingPlan:
    """Select the images to track: the whole of a short video, or evenly spaced segments of a long one.

    Args:
        frame_count: The number of images.
        timestamps: Their times in seconds. Without them no image is skipped, since the rate may be low.
        candidates: The ascending indices of the images that may be labelled.
        options: Supplies `max_frames`. With `split_files`, every candidate is labelled instead.
        subsample: Reduces a list of indices to a maximum count.
    """
    interval = float(np.median(np.diff(timestamps))) if timestamps and frame_count > 1 else 0
    # A time lapse needs as many frames in a segment as a video.
    rate = max(1 / interval, TRACKING_RATE) if interval > 0 else ASSUMED_RATE
    step = int(1.01 * rate / TRACKING_RATE) if interval > 0 else 1
    length, is_in_segment = int(SEGMENT_SECONDS * rate), np.zeros(frame_count, bool)
    if options.split_files:
        selected = subsample(list(candidates), options.max_frames or len(candidates))
        for index in selected:
            is_in_segment[max(index - length // 2, 0) : index + length // 2] = True
    else:
        max_frames = options.max_frames or MAX_FRAMES
        segment_count = max(math.ceil(max_frames / FRAMES_PER_SEGMENT), MIN_SEGMENT_COUNT)
        for start in np.linspace(0, max(frame_count - length, 0), segment_count).round().astype(int):
            is_in_segment[start : start + length] = True
        eligible = [index for index in candidates if is_in_segment[index]]
        # Unless only some images are candidates, those on the stride are enough.
        selected = subsample(
            [index for index in eligible if index % step == 0 or len(candidates) < frame_count / 2], max_frames
        )
    is_tracked = np.arange(frame_count) % step == 0
    is_tracked[selected] = True
    bounds = np.flatnonzero(np.diff(is_in_segment, prepend=False, append=False)).reshape(-1, 2)
    return TrackingPlan([(start + np.flatnonzero(is_tracked[start:stop])).tolist() for start, stop in bounds], selected)


def write_tracked_frames(
    directory: Path,
    plan: TrackingPlan,
    names: Sequence[str],
    timestamps: Sequence[float],
    images: Iterable[tuple[int, np.ndarray]],
) -> tuple[TrackedVideo, list[str]]:
    """Write reduced gray copies of the images that are tracked but not labelled.

    Args:
        directory: The frame directory, in which the caller writes the selected images.
        plan: The images to track.
        names: The name of each of the recording's images.
        timestamps: The time of each in seconds.
        images: The index and (H, W, 3) uint8 RGB pixels of tracked images. Selected ones are ignored.

    Returns:
        The video, without the images that are neither selected nor in `images`, and the written paths.
    """
    paths, written_paths = {index: get_frame_paths(names[index])[0] for index in plan.selected}, []
    for index, rgb in images:
        if index not in paths:
            gray, size = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), compute_working_size(rgb.shape[:2])
            paths[index] = f"track/{names[index]}.jpg"
            jpeg = cv2.imencode(".jpg", cv2.resize(gray, size[::-1], interpolation=cv2.INTER_AREA))[1]
            write_atomically(directory / paths[index], jpeg.tobytes())
            written_paths.append(paths[index])
    segments = [
        [TrackedFrame(paths[index], index, timestamps[index]) for index in indices if index in paths]
        for indices in plan.segments
    ]
    return TrackedVideo(list(filter(None, segments)), len(names)), written_paths
