"""Clips: the short runs of frames that are reconstructed independently, which bounds time and memory per task."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....common.errors import DataError
from ....common.geometry.calibration import Calibration
from ...datasets.base import Frame
from ...recordings.capture import TrackedFrame, TrackedVideo
from .densification import compute_depth
from .mapping import FocalMode, reconstruct_tracks
from .reconstruction import SubModel
from .tracking import track_corners
from .working_camera import WorkingCamera

MAX_CLIP_FRAMES = 100  # not counting the margins
MARGIN_FRAMES = 5  # shared with each adjacent clip, so that the frames at its ends have neighbors
MAX_POSITION_GAP = 5  # between consecutive frames of a segment, in a dataset that lists only some frames of a video


class Clip(NamedTuple):
    """Consecutive frames of one camera.

    Attributes:
        root: The directory that the images' paths are relative to.
        frames: The frames to track.
        target_indices: The indices in `frames` of those to label.
        calibration: The camera, with the size of the source images.
    """

    root: Path
    frames: list[TrackedFrame]
    target_indices: list[int]
    calibration: Calibration

    def reconstruct(self, focal_mode: FocalMode) -> bytes:
        """Return the stored form of the clip's ClipReconstruction, for a focal length that is `focal_mode`."""
        camera = WorkingCamera(self.calibration)

        def read_image(index: int) -> np.ndarray | None:
            try:
                return camera.read_gray(self.root / self.frames[index].image)
            except DataError:  # `extract` names the targets that cannot be read
                return None

        tracks = track_corners(read_image, len(self.frames), set(self.target_indices), camera.compute_valid_mask())
        return reconstruct_tracks(tracks, camera.pinhole, focal_mode).to_bytes()

    def get_images(self, model: SubModel, keyframes: Sequence[int]) -> dict[int, str]:
        """Return the path of each of the `keyframes` of `model`, which is a sub-model of this clip."""
        return {keyframe: self.frames[model.frame_indices[keyframe]].image for keyframe in keyframes}


def compute_keyframe_depth(
    model: SubModel, images: dict[int, str], root: Path, camera: WorkingCamera
) -> tuple[np.ndarray, np.ndarray]:
    """Return `compute_depth` for `model` and the first of `images`, which `camera` reads from below `root`."""
    working_images = {keyframe: camera.read_gray(root / path) for keyframe, path in images.items()}
    return compute_depth(model, next(iter(images)), working_images, camera.compute_valid_mask())


def group_listed_frames(frames: Sequence[Frame]) -> TrackedVideo:
    """Return the segments of a dataset whose `frames` are all that is known of its videos."""
    ordered = sorted(frames, key=lambda frame: (frame.sequence, frame.position))
    segments: list[list[TrackedFrame]] = []
    for previous, frame in pairwise([None, *ordered]):
        assert frame
        if not previous or previous.sequence != frame.sequence or frame.position - previous.position > MAX_POSITION_GAP:
            segments.append([])
        segments[-1].append(TrackedFrame(frame.image.files[0], frame.position))
    return TrackedVideo(segments, len(frames))


def divide_into_clips(root: Path, video: TrackedVideo, calibrations: dict[str, Calibration]) -> Iterator[Clip]:
    """Yield the clips of `video`, which is below `root`. `calibrations` has the camera of each image to label.

    A clip has the camera of its middle target. Targets from another camera are in no clip.
    """
    for segment in video.segments:
        bounds = np.linspace(0, len(segment), math.ceil(len(segment) / MAX_CLIP_FRAMES) + 1).astype(int).tolist()
        for start, stop in pairwise(bounds):
            if not (targets := [index for index in range(start, stop) if segment[index].image in calibrations]):
                continue
            calibration = calibrations[segment[targets[len(targets) // 2]].image]
            first = max(start - MARGIN_FRAMES, 0)
            indices = [
                index - first for index in targets if _is_similar(calibrations[segment[index].image], calibration)
            ]
            yield Clip(root, segment[first : stop + MARGIN_FRAMES], indices, calibration)


def _is_similar(first: Calibration, second: Calibration) -> bool:
    """Return whether `first` and `second` differ by no more than autofocus explains."""
    return first.size == second.size and np.allclose(first.intrinsics, second.intrinsics, rtol=0.02)
