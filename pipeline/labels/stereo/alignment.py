"""Checks that a calibration aligns the rows of real pairs, and diagnoses the cause if it does not."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np

from .rectification import Rectification

MAX_ROW_OFFSET = 1.0  # pixels, the median over a pair's matches. Good calibrations give 0.1 to 0.4
MIN_MATCH_COUNT = 20
MIN_FEATURE_COUNT = 200  # in both images of a pair, above which a lack of matches is an error
MAX_FEATURE_COUNT = 1500
MAX_DISTANCE_RATIO = 0.7  # of the best to the second best descriptor
MIN_PARALLAX = 0.25  # pixels
# The calibration is at fault if a fixed correction leaves a row offset below this many pixels, or this fraction of it.
MAX_RESIDUAL_OFFSET, MAX_RESIDUAL_FRACTION = 0.4, 0.15
TRACKED_CORNER_COUNT = 200
TRACKING_TOLERANCE = 1.5  # pixels; optical flow is noisier than the matches of several pairs

type Misalignment = Literal["swapped", "identical", "unrelated", "rectified", "calibration", "unsynchronised"]
_MESSAGES: dict[Misalignment, str] = {
    "swapped": (
        "The cameras are swapped: {left} shows the right camera's view, and {right} the left one's. Exchange the two "
        "directories or topics or, if the calibration's transform is inverted, correct that."
    ),
    "identical": (
        "{left} and {right} show the same view, so they are not a stereo pair. Supply the second camera's images."
    ),
    "unrelated": (
        "The cameras are not synchronised: {left} and {right} have no features in common. Give both images of a pair "
        "the same name or timestamp."
    ),
    "rectified": (
        "The calibration does not rectify the pairs, which are already rectified: it moves the rows of {left} and "
        "{right} {offset:.1f} pixels apart. Pass the rectified camera's `intrinsics` and `stereo_baseline` instead."
    ),
    "calibration": (
        "The calibration does not rectify the pairs: the rows of {left} and {right} are {offset:.1f} pixels apart, by "
        "a shift that depends only on the position in the image. Set `camera` to a current stereo calibration of these "
        "cameras, with the right distortion model."
    ),
    "unsynchronised": (
        "The cameras are not synchronised: the rows of {left} and {right} are {offset:.1f} pixels apart, by a shift "
        "that varies with depth or from pair to pair. Check that the names are not offset by a frame, and that the "
        "cameras share a trigger."
    ),
}


class Matches(NamedTuple):
    """The (x, y) of corresponding features, each (N, 2), in the `left` and the `right` image of a pair."""

    left: np.ndarray
    right: np.ndarray

    def rectify(self, rectification: Rectification) -> Matches:
        """Return the matches in rectified pixels, without those that `rectification` cannot map."""
        left, right = (rectification.rectify_points(points, side) for side, points in enumerate(self))
        is_finite = np.isfinite(left + right).all(1)
        return Matches(left[is_finite], right[is_finite])

    @property
    def disparities(self) -> np.ndarray:
        """The left x minus the right x, (N,)."""
        return self.left[:, 0] - self.right[:, 0]

    @property
    def row_offsets(self) -> np.ndarray:
        """The left y minus the right y, (N,)."""
        return self.left[:, 1] - self.right[:, 1]

    @property
    def median_row_offset(self) -> float:
        """The median absolute row offset, or infinity if there are no matches."""
        return float(np.median(np.abs(self.row_offsets))) if len(self.left) else np.inf


class Diagnosis(NamedTuple):
    """The `cause` of a misalignment, the index of the pair that shows it most, and its `row_offset` in pixels."""

    cause: Misalignment
    pair_index: int = 0
    row_offset: float = 0

    def format_message(self, left: Path, right: Path) -> str:
        """Return the error message for the pair of files `left` and `right`."""
        return _MESSAGES[self.cause].format(left=left, right=right, offset=self.row_offset)


def match_features(left: np.ndarray, right: np.ndarray) -> Matches | None:
    """Return the SIFT matches of the (H, W) uint8 images `left` and `right`, or None if one has too few features."""
    detector = cv2.SIFT.create(MAX_FEATURE_COUNT)
    (left_points, left_descriptors), (right_points, right_descriptors) = (
        detector.detectAndCompute(image, None) for image in (left, right)
    )
    if (feature_count := min(len(left_points), len(right_points))) < MIN_MATCH_COUNT:
        return None
    candidates = cv2.BFMatcher().knnMatch(left_descriptors, right_descriptors, k=2)
    matches = [best for best, second in candidates if best.distance < MAX_DISTANCE_RATIO * second.distance]
    if len(matches) < MIN_MATCH_COUNT and feature_count < MIN_FEATURE_COUNT:
        return None
    points = np.reshape(
        [(left_points[match.queryIdx].pt, right_points[match.trainIdx].pt) for match in matches], (-1, 2, 2)
    )
    return Matches(points[:, 0], points[:, 1])


def _concatenate_matches(pairs: Sequence[Matches]) -> Matches:
    return Matches(np.concatenate([pair.left for pair in pairs]), np.concatenate([pair.right for pair in pairs]))


def _is_fixed_offset(matches: Matches) -> bool:
    """Return whether a cubic polynomial in the pixel position explains the row offsets of `matches`.

    A wrong rotation, focal length or distortion shifts each pixel by a fixed amount. Motion between the two exposures
    shifts it by an amount that depends on its depth and on the pair.
    """
    if not len(matches.left):  # the calibration maps no pixel
        return True
    x, y = ((matches.left - matches.left.mean(0)) / matches.left.std(0).clip(1)).T
    terms = np.column_stack([x**i * y**j for i in range(4) for j in range(4 - i)])
    weights = np.ones(len(x))
    for _ in range(30):  # iteratively reweighted least absolute deviations
        coefficients = np.linalg.lstsq(terms * weights[:, None], matches.row_offsets * weights)[0]
        residuals: np.ndarray = np.abs(matches.row_offsets - terms @ coefficients)
        weights = residuals.clip(0.1) ** -0.5
    return bool(np.median(residuals) < max(MAX_RESIDUAL_OFFSET, MAX_RESIDUAL_FRACTION * matches.median_row_offset))


def diagnose_misalignment(pairs: Sequence[Matches], rectification: Rectification) -> Diagnosis | None:
    """Check sample pairs against their calibration.

    Args:
        pairs: The matches of at least one pair, in pixels of the unrectified images.
        rectification: The calibration's rectification.

    Returns:
        None if more than two thirds of the pairs have aligned rows and their disparities are positive.
    """
    if not (matched_indices := [index for index, pair in enumerate(pairs) if len(pair.left) >= MIN_MATCH_COUNT]):
        return Diagnosis("unrelated")
    pairs = [pairs[index] for index in matched_indices]
    raw = _concatenate_matches(pairs)
    if np.quantile(np.abs(raw.left - raw.right), 0.95) < MIN_PARALLAX:
        return Diagnosis("identical", matched_indices[0])
    rectified_pairs = [pair.rectify(rectification) for pair in pairs]
    offsets = np.array([pair.median_row_offset for pair in rectified_pairs])
    rectified, swapped = _concatenate_matches(rectified_pairs), Matches(raw.right, raw.left).rectify(rectification)
    pair_index, row_offset = matched_indices[offsets.argmax()], float(offsets.max())
    if (offsets > MAX_ROW_OFFSET).mean() < 1 / 3:
        return Diagnosis("swapped", pair_index) if np.median(rectified.disparities) < -MIN_PARALLAX else None
    cause: Misalignment = "unsynchronised"
    if swapped.median_row_offset <= MAX_ROW_OFFSET < rectified.median_row_offset:
        cause = "swapped"
    elif max(pair.median_row_offset for pair in pairs) <= MAX_ROW_OFFSET:
        cause = "rectified"
    elif _is_fixed_offset(rectified):
        cause = "calibration"
    return Diagnosis(cause, pair_index, row_offset)


def _track_corners(left: np.ndarray, right: np.ndarray) -> Matches:
    """Return the corners of `left` that optical flow tracks into `right` and back."""
    corners = cv2.goodFeaturesToTrack(left, TRACKED_CORNER_COUNT, qualityLevel=0.02, minDistance=10)
    if corners is None:
        return Matches(np.empty((0, 2)), np.empty((0, 2)))
    track_points: Any = cv2.calcOpticalFlowPyrLK
    tracked, is_found, _ = track_points(left, right, corners, None, winSize=(11, 11), maxLevel=5)
    returned, is_returned, _ = track_points(right, left, tracked, None, winSize=(11, 11), maxLevel=5)
    is_consistent = (is_found & is_returned).ravel() & (np.abs(returned - corners).reshape(-1, 2).max(1) < 0.5)
    return Matches(corners.reshape(-1, 2)[is_consistent > 0], tracked.reshape(-1, 2)[is_consistent > 0])


def diagnose_rectified_pair(left: np.ndarray, right: np.ndarray) -> Diagnosis | None:
    """Check one pair, `left` and `right`, of a calibration that `diagnose_misalignment` has accepted.

    It costs a fraction of `match_features`, so every pair is checked. One with few corners is accepted.
    """
    if len((matches := _track_corners(left, right)).left) < MIN_MATCH_COUNT:
        return None
    if matches.median_row_offset > TRACKING_TOLERANCE:
        return Diagnosis("unsynchronised", row_offset=matches.median_row_offset)
    return Diagnosis("swapped") if np.median(matches.disparities) < -TRACKING_TOLERANCE else None
