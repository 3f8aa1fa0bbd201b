"""The result of structure from motion on one clip, and its stored form."""

import io
from typing import NamedTuple

import numpy as np

MIN_RELATIVE_BASELINE = 0.05  # the RMS radius of a path, over the median depth
MAX_MEDIAN_LOG_DEVIATION = 0.05  # of the points' depths, on a shorter path


class SubModel(NamedTuple):
    """Keyframes and points in one coordinate frame, whose unit is arbitrary.

    Attributes:
        frame_indices: (K,) the ascending index of each keyframe in its clip.
        rotations: (K, 3, 3) from the world into each camera.
        centers: (K, 3) the position of each camera.
        points: (P, 3) the position of each point.
        covariances: (P, 3, 3) the covariance of each point.
        observations: (O, 2) the indices of a keyframe and of a point that it observes.
        matrix: (3, 3) the camera matrix of the working images.
    """

    frame_indices: np.ndarray
    rotations: np.ndarray
    centers: np.ndarray
    points: np.ndarray
    covariances: np.ndarray
    observations: np.ndarray
    matrix: np.ndarray

    def get_point_indices(self, keyframe: int) -> np.ndarray:
        """Return the indices of the points that `keyframe` observes."""
        return self.observations[self.observations[:, 0] == keyframe, 1]

    def compute_camera_points(self, keyframe: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N, 3) points of `keyframe` in its camera's frame, and the (N,) variance of their log depth."""
        indices, rotation = self.get_point_indices(keyframe), self.rotations[keyframe]
        points: np.ndarray = (self.points[indices] - self.centers[keyframe]) @ rotation.T
        depth_variance: np.ndarray = self.covariances[indices] @ rotation[2] @ rotation[2]
        return points, depth_variance / points[:, 2] ** 2

    def compute_median_depth(self) -> float:
        """Return the median depth of the observed points."""
        keyframes = range(len(self.centers))
        return float(np.median(np.concatenate([self.compute_camera_points(index)[0][:, 2] for index in keyframes])))

    def has_parallax(self) -> bool:
        """Return False if the path is so short that rotation and translation, and so the depths, are ambiguous."""
        if np.sqrt(self.centers.var(0).sum()) > MIN_RELATIVE_BASELINE * self.compute_median_depth():
            return True
        variances = np.concatenate([self.compute_camera_points(index)[1] for index in range(len(self.centers))])
        return bool(np.median(variances) < MAX_MEDIAN_LOG_DEVIATION**2)


class ClipReconstruction(NamedTuple):
    """The sub-models of a clip.

    Attributes:
        sub_models: The sub-models, which share no keyframe.
        stationary_indices: The frames that repeat an earlier keyframe.
        rotating_indices: The keyframes whose motion a rotation of the camera explains.
        unreadable_indices: The frames whose files could not be read.
    """

    sub_models: list[SubModel]
    stationary_indices: list[int]
    rotating_indices: list[int]
    unreadable_indices: list[int]

    def to_bytes(self) -> bytes:
        """Return the reconstruction as an .npz archive."""
        arrays = {
            f"{index}/{name}": array
            for index, model in enumerate(self.sub_models)
            for name, array in model._asdict().items()
        }
        arrays |= {name: np.array(getattr(self, name), int) for name in self._fields[1:]}
        np.savez_compressed(buffer := io.BytesIO(), allow_pickle=False, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> ClipReconstruction:
        """Return the reconstruction that `to_bytes` stored as `content`."""
        with np.load(io.BytesIO(content)) as arrays:
            model_count = sum(name.endswith("/points") for name in arrays)
            models = [
                SubModel(*(arrays[f"{index}/{name}"] for name in SubModel._fields)) for index in range(model_count)
            ]
            return cls(models, *(arrays[name].tolist() for name in cls._fields[1:]))


class Scale(NamedTuple):
    """The metres per unit of a sub-model, and a measure of their relative error."""

    factor: float
    deviation: float
