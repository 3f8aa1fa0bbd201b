"""A temporal filter for video depth, with motion compensation from optical flow and the camera's pose."""

import cv2
import numpy as np

from ...common.geometry.calibration import Calibration
from ...common.geometry.images import Intrinsics, Size

MAX_BLEND_WEIGHT = 0.8  # of the previous frame
PHOTOMETRIC_TOLERANCE = 20.0  # gray levels between a pixel and its match in the previous frame
DEPTH_TOLERANCE = 0.3  # of log depth. A larger change is a disocclusion or a moving object, not flicker
MIN_MATCH_CONFIDENCE = 0.8  # for a pixel to count as matched in the previous frame
MIN_MATCHED_FRACTION = 0.35  # of the pixels. A lower fraction is a scene cut
POSE_SAMPLE_STEP = 12  # pixels between the correspondences for pose estimation
MIN_POSE_CONFIDENCE, MIN_POSE_POINT_COUNT = 0.5, 6


class TemporalFilter:
    """Blends each depth map of one video with the previous one. Call `track_frame`, then `smooth_depth`, per frame.

    Args:
        intrinsics: The camera, in pixels of `size`.
        size: The frames' (height, width).
    """

    def __init__(self, intrinsics: Intrinsics, size: Size) -> None:
        self.calibration = Calibration(intrinsics=intrinsics)
        self.pixel_grid = np.indices(size, np.float32)[::-1].transpose(1, 2, 0)  # (H, W, 2): x, y
        self.flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        self.gray: np.ndarray | None = None
        self.log_depth: np.ndarray = np.zeros(size, np.float32)  # the latest filtered map
        self.warped_log_depth: np.ndarray = self.log_depth  # the previous map in the current frame's camera
        self.confidence: np.ndarray = np.zeros(size, np.float32)  # of `warped_log_depth`, in [0, 1]

    def track_frame(self, rgb: np.ndarray) -> bool:
        """Warp the previous depth to the frame `rgb`, (H, W, 3) uint8. Return False for a first frame or a cut."""
        previous_gray, gray = self.gray, cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
        self.gray, self.warped_log_depth, self.confidence = gray, self.log_depth, np.zeros_like(self.log_depth)
        if previous_gray is None:
            return False
        backward_flow = self.flow_estimator.calc(gray, previous_gray, None)
        matches = self.pixel_grid + backward_flow
        # The border value gives zero confidence to a match outside the previous frame.
        warped_gray = cv2.remap(previous_gray.astype(np.float32), matches, None, cv2.INTER_LINEAR, borderValue=1e3)
        squared_error = cv2.blur(np.square(warped_gray - gray).clip(max=1e4), (3, 3))
        confidence = np.exp(-squared_error / PHOTOMETRIC_TOLERANCE**2)
        if (confidence > MIN_MATCH_CONFIDENCE).mean() < MIN_MATCHED_FRACTION:
            return False
        if (warped_depth := self._compensate_camera_motion(self._unproject_matches(matches), confidence)) is None:
            return False
        self.warped_log_depth, self.confidence = np.log(warped_depth.clip(min=1e-3)), confidence
        return True

    def smooth_depth(self, log_depth: np.ndarray) -> np.ndarray:
        """Return the filtered `log_depth`, (H', W'), of the latest tracked frame.

        A map of another size gets a correction that is computed at the filter's size, so it keeps its fine detail.
        """
        if (size := self.log_depth.shape) != log_depth.shape:
            resized = cv2.resize(log_depth, size[::-1], interpolation=cv2.INTER_AREA)
            correction = cv2.medianBlur(self.smooth_depth(resized) - resized, 5)
            return log_depth + cv2.resize(correction, log_depth.shape[::-1])
        residual = log_depth - self.warped_log_depth
        agreement = np.exp(-((residual / DEPTH_TOLERANCE) ** 4))
        blend_weight = MAX_BLEND_WEIGHT * self.confidence * agreement
        self.log_depth = (log_depth - blend_weight * residual).astype(np.float32)
        return self.log_depth

    def _unproject_matches(self, matches: np.ndarray) -> np.ndarray:
        """Return the (H, W, 3) points in the previous camera at `matches`, (H, W, 2) pixels of the previous frame."""
        log_depth = cv2.remap(self.log_depth, matches, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        rays = self.calibration.unproject_pixels(matches.reshape(-1, 2)).reshape(*log_depth.shape, 3)
        return rays * np.exp(log_depth)[..., None]

    def _compensate_camera_motion(self, points: np.ndarray, confidence: np.ndarray) -> np.ndarray | None:
        """Return the depth of `points` in the current camera, or None if its pose cannot be estimated.

        Without this, filtered depth would lag behind a camera that moves forward.
        """
        samples = np.s_[POSE_SAMPLE_STEP // 2 :: POSE_SAMPLE_STEP, POSE_SAMPLE_STEP // 2 :: POSE_SAMPLE_STEP]
        valid_mask = confidence[samples] > MIN_POSE_CONFIDENCE
        if valid_mask.sum() < MIN_POSE_POINT_COUNT:
            return None
        success, rotation, translation, _ = cv2.solvePnPRansac(
            points[samples][valid_mask],
            self.pixel_grid[samples][valid_mask].astype(np.float64),
            self.calibration.matrix,
            distCoeffs=np.zeros(4),
            rvec=np.zeros((3, 1)),
            tvec=np.zeros((3, 1)),
            useExtrinsicGuess=True,
            reprojectionError=2,
        )
        if not success:
            return None
        rotation_matrix: np.ndarray = cv2.Rodrigues(rotation)[0]
        return points @ rotation_matrix[2] + np.ravel(translation)[2]
