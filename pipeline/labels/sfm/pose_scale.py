"""Metric scale from a trajectory: the similarity that maps a sub-model's camera centers onto its positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ....common.errors import DataError, format_count
from ...recordings.capture import TrackedFrame, TrackedVideo
from ...recordings.trajectory import Trajectory
from .mapping import MIN_MODEL_KEYFRAMES
from .reconstruction import Scale, SubModel

MAX_RELATIVE_ERROR = 0.15  # the RMS distance between the aligned paths, over the RMS radius of the shorter
LEVER_ARM_DEVIATION = 0.3  # metres; the expected distance between the camera and the point that the poses describe
POSE_DEVIATION = 0.05  # the expected relative error, which weighs the fit against LEVER_ARM_DEVIATION
MAX_DELAY_SECONDS, MAX_DELAY_FRAMES = 0.3, 8  # between the clocks of the camera and the poses
MAX_DURATION_DIFFERENCE = 1.0  # seconds


class PosedModel(NamedTuple):
    """A sub-model, the frames of its clip, and the trajectory that covers them."""

    model: SubModel
    frames: list[TrackedFrame]
    trajectory: Trajectory


def synchronize_trajectory(trajectory: Trajectory, video: TrackedVideo, name: str) -> Trajectory:
    """Return `trajectory` on the clock of `video`, or without timestamps if it has one pose for each frame.

    Raises:
        DataError: The poses, which messages call `name`, match neither the frames' number nor their times.
    """
    pose_count, pose_times = len(trajectory.positions), trajectory.timestamps
    frame_times = [frame.timestamp for segment in video.segments for frame in segment if frame.timestamp is not None]
    has_times = pose_times is not None and bool(frame_times)
    if has_times:
        assert pose_times is not None
        start, stop = np.nanquantile(pose_times, [0, 1])
        first_time, last_time = min(frame_times), max(frame_times)
        has_same_duration = abs((stop - start) - (last_time - first_time)) < MAX_DURATION_DIFFERENCE
        # The first column may hold frame numbers, whose range overlaps a video's times by chance.
        if start < last_time and stop > first_time and (has_same_duration or pose_count != video.frame_count):
            return trajectory
    if pose_count == video.frame_count:
        return Trajectory(trajectory.positions)
    if not has_times:
        raise DataError(
            f"{name} has {format_count(pose_count, 'pose')} for {format_count(video.frame_count)}. Since the "
            f"{'poses' if pose_times is None else 'frames'} have no timestamps, `poses` needs one for each frame."
        )
    if first_time == 0 and has_same_duration:  # a video's clock starts at its first frame
        return Trajectory(trajectory.positions, pose_times - start)
    raise DataError(
        f"The poses in {name} span {start:.2f} to {stop:.2f} s, but the frames span {first_time:.2f} to "
        f"{last_time:.2f} s. Give `poses` the frames' clock, or one line for each of the {video.frame_count:,} frames."
    )


def fit_pose_scales(posed_models: Sequence[PosedModel]) -> list[Scale | None]:
    """Return the scale of each of `posed_models`, or None where poses are missing, at the delay that fits best."""
    delays = sorted(np.linspace(-1, 1, 33), key=abs)
    fits = [_fit_delays(posed_model, np.array(delays)) for posed_model in posed_models]
    errors = [[min(scale.deviation, 2 * MAX_RELATIVE_ERROR) if scale else 1 for scale in scales] for scales in fits]
    # At a constant velocity every delay fits, and the smallest must win.
    costs = np.sum(errors, 0) * (1 + 0.2 * np.abs(delays))
    return [scales[costs.argmin()] for scales in fits]


def _fit_delays(posed_model: PosedModel, delays: np.ndarray) -> list[Scale | None]:
    """Return the scale at each of `delays`, which are fractions of the largest."""
    model, frames, trajectory = posed_model
    keyframes = [frames[index] for index in model.frame_indices]
    if trajectory.timestamps is None:
        times = MAX_DELAY_FRAMES * delays[:, None] + [frame.frame_index for frame in keyframes]
    else:
        times = MAX_DELAY_SECONDS * delays[:, None] + [frame.timestamp for frame in keyframes]
    positions = trajectory.interpolate_positions(times.ravel()).reshape(*times.shape, 3)
    return [fit_similarity_scale(model.centers, model.rotations, delayed) for delayed in positions]


def fit_similarity_scale(centers: np.ndarray, rotations: np.ndarray, positions: np.ndarray) -> Scale | None:
    """Fit `positions` as a rotated and scaled copy of the path of a point that is fixed to the camera.

    Args:
        centers: (K, 3) camera centers, in any unit.
        rotations: (K, 3, 3) from the world into each camera.
        positions: (K, 3) metres, or NaN.

    Returns:
        The scale, whose deviation is the relative error of the fit, or None if most positions are NaN.
    """
    is_known = np.isfinite(positions).all(1)
    if (count := int(is_known.sum())) < max(MIN_MODEL_KEYFRAMES, len(centers) / 2):
        return None
    # The columns multiply the scale and the lever arm. Centering eliminates the translation.
    design: np.ndarray = np.dstack([centers, rotations.transpose(0, 2, 1)])[is_known]
    design -= design.mean(0)
    positions = positions[is_known] - positions[is_known].mean(0)
    radius = np.sqrt((positions**2).sum() / count)
    if radius < 1e-6:
        return Scale(0, 1)
    rows = design.reshape(-1, 4)
    prior = np.diag([0, 1, 1, 1]) * count * (POSE_DEVIATION * radius / LEVER_ARM_DEVIATION) ** 2
    solver, parameters = np.linalg.pinv(rows.T @ rows + prior) @ rows.T, np.array([1.0, 0, 0, 0])
    for _ in range(5):
        left, _, right = np.linalg.svd(positions.T @ (design @ parameters))
        left[:, 2] *= np.sign(np.linalg.det(left @ right))
        aligned_positions: np.ndarray = positions @ left @ right
        parameters = solver @ aligned_positions.ravel()
    if (scale := float(parameters[0])) <= 0:
        return Scale(0, 1)
    # Motion that the lever arm explains is no evidence for the scale.
    radius = min(radius, scale * np.sqrt(centers[is_known].var(0).sum()))
    return Scale(scale, float(np.sqrt(((design @ parameters - aligned_positions) ** 2).sum() / count) / radius))
