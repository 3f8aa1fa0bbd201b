"""Selecting and unpacking the images of a bag that structure from motion tracks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ....common.progress import create_progress_bar
from ...datasets.base import DatasetOptions
from ..capture import TrackedVideo
from ..segments import plan_tracking, write_tracked_frames
from .encodings import decode_color
from .frame_topics import FrameTopics
from .message_index import iterate_indexed_messages
from .messages import NANOSECONDS_PER_SECOND
from .pairing import select_clock


def unpack_tracked_images(
    topics: FrameTopics, candidates: list[int], names: Sequence[str], options: DatasetOptions, output_directory: Path
) -> tuple[list[int], TrackedVideo, list[str]]:
    """Select the images to label, and write those that are tracked between them.

    Args:
        topics: The bag's topics.
        candidates: The indices of the images that may be labelled. Those with sensor depth are preferred, for scoring.
        names: The name of each image.
        options: As for `plan_tracking`.
        output_directory: The frame directory.

    Returns:
        The indices of the selected images, which the caller writes, and the result of `write_tracked_frames`.
    """
    timestamps = [stamp / NANOSECONDS_PER_SECOND for stamp in select_clock(topics.image_times)[0]]
    if not options.split_files:
        candidates = [index for index in candidates if index in topics.depth_by_image] or candidates
    plan = plan_tracking(len(names), timestamps, candidates, options)
    indices = sorted({index for segment in plan.segments for index in segment} - set(plan.selected))

    def iterate_images() -> Iterator[tuple[int, np.ndarray]]:
        messages = iterate_indexed_messages(topics.camera.reader, topics.camera.topic, indices)
        with create_progress_bar("unpack", len(indices)) as progress:
            for index, message in zip(indices, messages, strict=True):
                progress.update()
                with suppress(ValueError, OSError):  # the tracker bridges a missing image
                    yield index, decode_color(message)

    return plan.selected, *write_tracked_frames(output_directory, plan, names, timestamps, iterate_images())
