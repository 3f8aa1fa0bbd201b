"""A few training frames read directly from a dataset, for checks that must precede extraction."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ...common.errors import ThirdEyeError
from ...common.geometry.calibration import Calibration
from ...common.sampling import sample_evenly
from ..datasets.base import Dataset, Frame

DEPTH_SAMPLE_COUNT = 7


class DepthSample(NamedTuple):
    """One training frame at its source resolution."""

    image: np.ndarray  # (H, W, 3) uint8 RGB
    depth: np.ndarray  # (h, w) float32 metres over the same view; 0 where there is no measurement
    calibration: Calibration | None


def read_depth_samples(dataset: Dataset, frames: Sequence[Frame]) -> list[DepthSample]:
    """Read evenly spaced training `frames` of `dataset` if its depth unit is a layout's default, or else none."""
    if not (dataset.depth_unit and dataset.depth_unit.is_layout_default and dataset.info.metric):
        return []
    training_frames = [frame for frame in frames if frame.split in ("train", None) and "depth" in frame.ground_truths]
    samples = []
    for frame in sample_evenly(training_frames, DEPTH_SAMPLE_COUNT):
        with suppress(ThirdEyeError):  # `extract` reports unreadable frames
            depth, calibration = dataset.read_ground_truth(frame, "depth"), dataset.read_geometry(frame).calibration
            samples.append(DepthSample(dataset.read_image(frame), depth, calibration))
    return samples
