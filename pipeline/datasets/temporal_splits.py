"""Subsampling of a recording, and its division into contiguous splits."""

from collections import Counter
from itertools import groupby, pairwise

from ...common.sampling import sample_evenly
from ..recordings.capture import Capture, Captures, TrackedFrame, TrackedVideo
from ..recordings.image_sequence import list_timed_images
from ..recordings.segments import plan_tracking
from .base import DatasetOptions, Split

MIN_FRAMES_TO_SPLIT = 10  # fewer frames all train
type Segment = tuple[Split, float, float]  # a split, and its start and stop as fractions of the recording
# By the held-out splits that the recording states itself. Gaps separate the segments, since adjacent frames are
# correlated. Validation has two segments, since one shows a single view, whose error is specific to that view.
SEGMENTS: dict[tuple[Split, ...], list[Segment]] = {
    (): [("val", 0, 0.08), ("train", 0.12, 0.72), ("val", 0.76, 0.83), ("test", 0.87, 1)],
    ("test",): [("val", 0, 0.08), ("train", 0.12, 0.88), ("val", 0.92, 1)],
    ("val",): [("train", 0, 0.83), ("test", 0.87, 1)],
    ("val", "test"): [("train", 0, 1)],
}
_HELD_OUT_SPLITS: tuple[Split, ...] = ("val", "test")


def assign_temporal_splits(stated_splits: list[Split | None], hold_out: bool = True) -> list[Split | None]:
    """Return the split of each frame, or None in a gap.

    Validation and test frames of `stated_splits` keep their split. Without `hold_out`, all others are training frames.
    """
    segments = SEGMENTS[tuple(split for split in _HELD_OUT_SPLITS if split in stated_splits)]
    frame_count = sum(split not in _HELD_OUT_SPLITS for split in stated_splits)
    if frame_count < MIN_FRAMES_TO_SPLIT or not hold_out:
        segments = [("train", 0, 1)]
    fractions = [(index + 0.5) / frame_count for index in range(frame_count)]
    splits = [
        next((split for split, start, stop in segments if start <= fraction < stop), None) for fraction in fractions
    ]
    for index, (current, following) in enumerate(pairwise(splits)):
        if current and following not in (None, current):  # a short recording still gets a gap of one frame
            splits[index + (following == "train")] = None
    remaining_splits = iter(splits)
    return [split if split in _HELD_OUT_SPLITS else next(remaining_splits) for split in stated_splits]


def subsample_captures(captures: list[Capture], max_frames: int) -> list[Capture]:
    """Return at most `max_frames` of `captures`, evenly spaced, with each stated split in proportion."""
    sample = sample_evenly(captures, max_frames)
    totals, sample_totals = (Counter(capture.split for capture in items) for items in (captures, sample))
    quotas = {split: max(round(total * len(sample) / len(captures)), 1) for split, total in totals.items()}
    if len(sample) < len(quotas) or all(sample_totals[split] >= max(quota - 1, 1) for split, quota in quotas.items()):
        return sample
    # The stride skipped a small split, or aliased with an interleaved one.
    quotas[totals.most_common(1)[0][0]] -= sum(quotas.values()) - len(sample)
    selected_images = {
        capture.image
        for split, quota in quotas.items()
        for capture in sample_evenly([capture for capture in captures if capture.split == split], quota)
    }
    return [capture for capture in captures if capture.image in selected_images]


def select_tracked_captures(
    recording: Captures, captures: list[Capture], options: DatasetOptions
) -> tuple[list[Capture], TrackedVideo]:
    """Return those of `captures` to label by SfM, and the images of `recording` to track, as `options` allow."""
    images, timestamps = list_timed_images(recording)
    captures_by_image = {capture.image: capture for capture in captures}

    def subsample_indices(indices: list[int], max_count: int) -> list[int]:
        sample = subsample_captures([captures_by_image[images[index]] for index in indices], max_count)
        sample_images = {capture.image for capture in sample}
        return [index for index in indices if images[index] in sample_images]

    candidates = [index for index, image in enumerate(images) if image in captures_by_image]
    plan = plan_tracking(len(images), timestamps, candidates, options, subsample_indices)
    segments = [  # each directory is a separate video
        [TrackedFrame(images[index], index, timestamps[index] if timestamps else None) for index in group]
        for indices in plan.segments
        for _, group in groupby(indices, lambda index: images[index].rpartition("/")[0])
    ]
    return [captures_by_image[images[index]] for index in plan.selected], TrackedVideo(segments, len(images))
