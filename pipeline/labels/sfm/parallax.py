"""Parallax between keyframes: the image motion that no rotation of the camera explains."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar

from ....common.geometry.calibration import Calibration
from .tracking import MIN_TRACKS, MOTION_QUANTILE, Keyframe

MATCH_OFFSETS = (1, 2, 3, 5, 8, 13, 21)  # in keyframes
MIN_PARALLAX = 1.5  # pixels
TRACK_DRIFT = 0.01  # pixels of error for each pixel of motion
MIN_OVERLAP = 0.25  # the fraction of a keyframe's tracks that a pair must have


class KeyframePair(NamedTuple):
    """Two keyframes, by index, with their number of common tracks and their parallax in pixels beyond the drift."""

    first: int
    second: int
    match_count: int
    parallax: float


def match_keyframes(first: Keyframe, second: Keyframe) -> np.ndarray:
    """Return (N, 2): the indices in `first` and in `second` of their common tracks."""
    return np.column_stack(np.intersect1d(first.track_ids, second.track_ids, True, True)[1:])


def measure_pairs(keyframes: Sequence[Keyframe], camera: Calibration, is_focal_known: bool) -> list[KeyframePair]:
    """Pair each of `keyframes` with the farthest that it overlaps. `camera` holds only if `is_focal_known`."""
    pairs = []
    for index, first in enumerate(keyframes):
        for offset in (offset for offset in reversed(MATCH_OFFSETS) if index + offset < len(keyframes)):
            second = keyframes[index + offset]
            if len(matches := match_keyframes(first, second)) < max(MIN_OVERLAP * len(first.pixels), MIN_TRACKS):
                continue
            pixels = first.pixels[matches[:, 0]], second.pixels[matches[:, 1]]
            compute_error = partial(_fit_rotation, camera.unproject_pixels(np.vstack(pixels)), camera.intrinsics.fx)
            if is_focal_known:
                error = compute_error(1)
            else:
                error = minimize_scalar(compute_error, bounds=(0.3, 3), options={"xatol": 0.005}).fun
            drift = TRACK_DRIFT * np.median(np.linalg.norm(pixels[0] - pixels[1], axis=1))
            pairs.append(KeyframePair(index, index + offset, len(matches), float(error - drift)))
            break
    return pairs


def find_rotating_keyframes(pairs: Sequence[KeyframePair]) -> set[int]:
    """Return the keyframes that lie within some of `pairs`, but within none that has parallax."""
    spans = [(range(pair.first, pair.second + 1), pair.parallax > MIN_PARALLAX) for pair in pairs]
    translating = {index for span, has_parallax in spans if has_parallax for index in span}
    return {index for span, _ in spans for index in span} - translating


def _fit_rotation(rays: np.ndarray, focal: float, focal_factor: float) -> float:
    """Return the typical pixel error of the best rotation between the two halves of `rays`, (2N, 3) with z = 1."""
    rays = rays * (1, 1, focal_factor)
    first_rays, second_rays = np.split(rays / np.linalg.norm(rays, axis=1, keepdims=True), 2)
    weights = np.ones(len(first_rays))
    for _ in range(3):  # iteratively reweighted, since some tracks are wrong
        left, _, right = np.linalg.svd((weights * first_rays.T) @ second_rays)
        errors = focal * focal_factor * np.linalg.norm(first_rays - second_rays @ (left @ right).T, axis=1)
        weights = 1 / (1 + errors**2)
    return float(np.quantile(errors, MOTION_QUANTILE))
