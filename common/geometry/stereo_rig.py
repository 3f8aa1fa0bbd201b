"""Two calibrated cameras and the rigid transform between them."""

import math
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from ..strict_model import StrictModel
from .calibration import Calibration

ROTATION_TOLERANCE = 1e-3  # of each element of R R^T - I; files round their numbers
IDENTITY_ROTATION = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)


class StereoRig(StrictModel):
    """A stereo camera. A point x in the left camera's frame is at `rotation` x + `translation` in the right one's.

    Attributes:
        left: The camera whose images are labelled.
        right: The other camera.
        rotation: A row-major 3x3 rotation matrix.
        translation: In metres. It is (-baseline, 0, 0) for a rectified pair.
    """

    left: Calibration
    right: Calibration
    rotation: Annotated[tuple[float, ...], Field(min_length=9, max_length=9)] = IDENTITY_ROTATION
    translation: tuple[float, float, float]

    @model_validator(mode="after")
    def _validate_transform(self) -> Self:
        matrix = self.rotation_matrix
        if np.abs(matrix @ matrix.T - np.eye(3)).max() > ROTATION_TOLERANCE or np.linalg.det(matrix) < 0:
            raise ValueError(f"the rotation between the cameras is not a rotation matrix, got {self.rotation}")
        if not self.baseline:
            raise ValueError("the translation between the cameras is zero")
        return self

    @classmethod
    def from_transform(cls, left: Calibration, right: Calibration, right_from_left: np.ndarray) -> StereoRig:
        """Return the rig of the cameras `left` and `right`, where `right_from_left` is (4, 4) or (3, 4)."""
        rotation, translation = right_from_left[:3, :3].ravel().tolist(), right_from_left[:3, 3].tolist()
        return cls(left=left, right=right, rotation=tuple(rotation), translation=tuple(translation))

    @classmethod
    def from_baseline(cls, camera: Calibration, baseline: float) -> StereoRig:
        """Return a rectified rig of two copies of `camera`, `baseline` metres apart."""
        return cls(left=camera, right=camera, translation=(-baseline, 0, 0))

    @property
    def rotation_matrix(self) -> np.ndarray:
        """`rotation` as a (3, 3) array."""
        return np.reshape(self.rotation, (3, 3))

    @property
    def baseline(self) -> float:
        """The distance between the cameras, in metres."""
        return math.hypot(*self.translation)

    def scale_to_baseline(self, baseline: float) -> StereoRig:
        """Return the rig with its translation scaled to a length of `baseline` metres."""
        translation = tuple(component * baseline / self.baseline for component in self.translation)
        return self.model_copy(update={"translation": translation})
