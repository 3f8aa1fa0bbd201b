"""Selects the source of metric scale, and applies it to every sub-model."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ....common.errors import ConfigurationError, DataError
from ....common.hashing import compute_digest
from ...datasets.base import Dataset
from ...datasets.recording import Recording
from ...recordings.capture import TrackedVideo
from ...recordings.ros.odometry import read_bag_trajectory
from ...recordings.trajectory import Trajectory, read_trajectory
from ..base import LabelContext
from .clips import Clip
from .ground_scale import compute_ground_scale, measure_camera_heights
from .pose_scale import MAX_RELATIVE_ERROR, PosedModel, fit_pose_scales, synchronize_trajectory
from .reconstruction import Scale, SubModel

UNSCALED_MEDIAN_DEPTH = 10.0  # the cache's quantization step is fixed, so an arbitrary unit must not be tiny
MIN_AXIAL_FRACTION = 0.95  # of a path's variance, for motion along the optical axis
MEDIAN_DEPTH_RANGE = 0.02, 500.0  # metres


class ClipModel(NamedTuple):
    """A sub-model, with the clip and the artifact that it belongs to."""

    clip: Clip
    key: str
    model_index: int
    model: SubModel


class Scaler:
    """Gives sub-models no metric scale. A subclass gives them one.

    Attributes:
        metric: Whether the scale is metric.
        description: Its source, for the user.
    """

    metric = False
    description = (
        "no metric scale, so a fine-tuned model keeps the starting model's median scale. Set `poses` or "
        "`camera_height` to measure it"
    )

    def depends_on_focal(self, models: Sequence[ClipModel]) -> bool:
        """Return whether a wrong focal length would give `models` a wrong metric depth."""
        return self.metric

    def compute_scales(self, models: Sequence[ClipModel], context: LabelContext) -> list[Scale | str]:
        """Return the scale of each of `models`, or the reason why it has none. `context` runs the costly steps.

        Raises:
            DataError: The source gives no scale for most keyframes.
        """
        return [Scale(UNSCALED_MEDIAN_DEPTH / model.model.compute_median_depth(), 0) for model in models]


class _PoseScaler(Scaler):
    metric = True

    def __init__(self, name: str, trajectories: dict[str, Trajectory]) -> None:
        """`trajectories` has one entry for each directory of images, or the one entry ""."""
        self._name, self._trajectories = name, trajectories
        self.description = f"metric scale from {name}"

    def depends_on_focal(self, models: Sequence[ClipModel]) -> bool:
        # Motion along the optical axis gives depth from the image's expansion alone.
        paths = [model.model.centers @ model.model.rotations[0].T for model in models]
        return any(path[:, 2].var() < MIN_AXIAL_FRACTION * path.var(0).sum() for path in paths)

    def compute_scales(self, models: Sequence[ClipModel], context: LabelContext) -> list[Scale | str]:
        posed_models = []
        for clip, _, _, model in models:
            trajectory = self._trajectories.get("") or self._trajectories[clip.frames[0].image.rpartition("/")[0]]
            posed_models.append(PosedModel(model, clip.frames, trajectory))
        fits = fit_pose_scales(posed_models)
        posed = [(model, fit) for model, fit in zip(models, fits, strict=True) if fit]
        if not posed:
            raise DataError(f"{self._name} has no poses at the times of the reconstructed frames. Correct `poses`.")
        weights = [len(model.model.centers) for model, _ in posed]
        compute_median = partial(np.quantile, q=0.5, weights=weights, method="inverted_cdf")
        if (error := compute_median([fit.deviation for _, fit in posed])) > MAX_RELATIVE_ERROR:
            raise DataError(
                f"The poses in {self._name} disagree with the camera's reconstructed path, by {error:.0%} of its "
                f"size; the limit is {MAX_RELATIVE_ERROR:.0%}. `poses` must be of this recording, in step with its "
                "frames, and map the camera into the world rather than the reverse."
            )
        depth = compute_median([fit.factor * model.model.compute_median_depth() for model, fit in posed])
        if not MEDIAN_DEPTH_RANGE[0] < depth < MEDIAN_DEPTH_RANGE[1]:
            raise DataError(
                f"The poses in {self._name} give a median depth of {depth:.3g} m. `poses` must be in metres."
            )
        return [
            "no pose" if not fit else "poses disagree with SfM" if fit.deviation > MAX_RELATIVE_ERROR else fit
            for fit in fits
        ]


class _GroundScaler(Scaler):
    metric = True

    def __init__(self, camera_height: float) -> None:
        self._camera_height = camera_height
        self.description = f"metric scale from a camera height of {camera_height:g} m"

    def compute_scales(self, models: Sequence[ClipModel], context: LabelContext) -> list[Scale | str]:
        layout = context.versions["layout"]
        keys = [compute_digest(model.key, model.model_index, layout.compute_fingerprint((0, 0))) for model in models]
        tasks = [partial(measure_camera_heights, model.clip, model.model, layout) for model in models]
        heights = context.compute_artifacts(dict(zip(keys, tasks, strict=True)))
        if len(heights) < len(set(keys)):  # a dry run
            return super().compute_scales(models, context)
        scales = [compute_ground_scale(heights[key], self._camera_height) for key in keys]
        if not any(scales):
            raise DataError(
                f"`camera_height={self._camera_height:g}` needs level, textured ground in view at a constant height, "
                f"but the cue layout={layout.specialist} found none in {models[0].clip.root}. Set `poses` instead."
            )
        return [scale or "no ground plane" for scale in scales]


def create_scaler(dataset: Dataset, video: TrackedVideo, context: LabelContext) -> Scaler:
    """Return the scaler that the options of `dataset` select for `video`, whose cues `context` names.

    Raises:
        ConfigurationError: The options conflict, or `camera_height` has no `layout` cue.
        DataError: The poses are unreadable, or do not match the frames.
    """
    poses, camera_height = dataset.options.poses, dataset.options.camera_height
    if poses and camera_height:
        raise ConfigurationError(
            f"`poses={poses!r}` and `camera_height={camera_height:g}` both set the scale. Omit one."
        )
    if camera_height:
        if "layout" not in context.versions:
            raise ConfigurationError(
                f"`camera_height={camera_height:g}` needs the 'layout' cue to find the ground. Use a `preset` with it."
            )
        return _GroundScaler(camera_height)
    if poses:
        if isinstance(dataset, Recording) and dataset.bag_paths and not Path(poses).is_file():
            times = [frame.timestamp or 0 for segment in video.segments for frame in segment]
            trajectory = read_bag_trajectory(dataset.bag_paths, poses, dataset.options.image_topic, times)
            if not np.isfinite(trajectory.interpolate_positions(np.array(times))).any():
                trajectory = synchronize_trajectory(trajectory, video, poses)
        else:
            trajectory = synchronize_trajectory(read_trajectory(Path(poses)), video, poses)
        return _PoseScaler(poses, {"": trajectory})
    directories = {segment[0].image.rpartition("/")[0] for segment in video.segments}
    oxts_paths = {directory: (dataset.root / directory).parent.parent / "oxts" for directory in directories}
    if dataset.info.name == "kitti" and any(map(Path.is_dir, oxts_paths.values())):
        return _PoseScaler("oxts/", {directory: read_trajectory(path) for directory, path in oxts_paths.items()})
    return Scaler()
