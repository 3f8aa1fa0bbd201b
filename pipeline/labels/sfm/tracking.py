"""Corner tracking and keyframe selection. For video, it costs a fraction of extracting and matching descriptors."""

from collections.abc import Callable, Container
from typing import NamedTuple

import cv2
import numpy as np

MAX_TRACKS = 500  # per frame
MIN_TRACKS = 20
MAX_ROUND_TRIP_ERROR = 0.5  # pixels, after tracking forwards and backwards
MOTION_QUANTILE = 0.75  # of the tracks; above the median, since an orbited object or a far background hardly moves
KEYFRAME_DISPLACEMENT = 30.0  # pixels; the motion since the last keyframe that starts a new one
STATIONARY_DISPLACEMENT = 1.5  # pixels; a frame that moved less than this repeats the last keyframe
STEP_DISPLACEMENT = 20.0  # pixels; frames are skipped while the expected motion of a step is below this
MAX_STEP = 4  # frames
MIN_SURVIVING_FRACTION = 0.6  # of the last keyframe's tracks
_CORNER_SPACING = 10  # pixels
_CELL_SIZE = 80  # pixels; corners are balanced over such cells, so that low-contrast surfaces get some
_MIN_CORNER_RESPONSE = 2e-4


class Keyframe(NamedTuple):
    """The tracks in one frame."""

    frame_index: int
    track_ids: np.ndarray  # (N,) int, ascending
    pixels: np.ndarray  # (N, 2) float32 x and y


class Tracks(NamedTuple):
    """The result of `track_corners`."""

    keyframes: list[Keyframe]
    stationary_indices: list[int]  # the required frames that repeat an earlier keyframe
    unreadable_indices: list[int]


def track_corners(
    read_image: Callable[[int], np.ndarray | None],
    frame_count: int,
    required_indices: Container[int],
    valid_mask: np.ndarray,
) -> Tracks:
    """Track corners through consecutive frames, and select keyframes. Only two images are in memory at a time.

    Args:
        read_image: Returns the (H, W) uint8 frame of an index, or None. While motion is slow, some are not read.
        frame_count: The number of frames.
        required_indices: The frames that become keyframes unless the camera is stationary.
        valid_mask: (H, W) uint8, nonzero where the images have content.
    """
    equalizer = cv2.createCLAHE(2.0, (4, 4))  # automatic exposure violates the tracker's brightness constancy
    flow_estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    valid_mask = cv2.erode(valid_mask, np.ones((15, 15), np.uint8), borderValue=(0,))
    result = Tracks([], [], [])
    track_ids, pixels = np.zeros(0, int), np.zeros((0, 2), np.float32)
    previous_image, keyframe_pixels, track_count = None, pixels, 0
    previous_index, speed = 0, np.inf  # pixels per frame
    for index in range(frame_count):
        step = index - previous_index
        if step < MAX_STEP and speed * (step + 1) < STEP_DISPLACEMENT and index not in required_indices:
            continue
        if (image := read_image(index)) is None:
            result.unreadable_indices.append(index)
            continue
        image, speed = equalizer.apply(image), np.inf
        if previous_image is not None and len(pixels):
            tracked_pixels, is_tracked = _track_pixels(previous_image, image, pixels, flow_estimator)
            speed = np.median(np.linalg.norm(tracked_pixels - pixels, axis=1)) / step
            pixels = tracked_pixels
            is_tracked &= sample_map(valid_mask, pixels) > 0
            track_ids, pixels, keyframe_pixels = track_ids[is_tracked], pixels[is_tracked], keyframe_pixels[is_tracked]
        previous_image, previous_index = image, index
        if len(pixels) >= MIN_TRACKS:
            displacement = np.quantile(np.linalg.norm(pixels - keyframe_pixels, axis=1), MOTION_QUANTILE)
            if displacement < STATIONARY_DISPLACEMENT:
                if index in required_indices:
                    result.stationary_indices.append(index)
                continue
            has_lost_tracks = len(pixels) < MIN_SURVIVING_FRACTION * len(result.keyframes[-1].pixels)
            if not (index in required_indices or displacement > KEYFRAME_DISPLACEMENT or has_lost_tracks):
                continue
        corners = _detect_corners(image, pixels, valid_mask)
        track_ids = np.concatenate([track_ids, track_count + np.arange(len(corners))])
        keyframe_pixels = pixels = np.concatenate([pixels, corners])
        track_count += len(corners)
        result.keyframes.append(Keyframe(index, track_ids, pixels))
    return result


def sample_map(values: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Return the elements of `values`, (H, W, ...), that are nearest to `pixels`, (N, 2) x and y."""
    columns, rows = np.rint(np.nan_to_num(pixels)).astype(int).T
    return values[rows.clip(0, values.shape[0] - 1), columns.clip(0, values.shape[1] - 1)]


def _track_pixels(
    source: np.ndarray, target: np.ndarray, pixels: np.ndarray, flow_estimator: cv2.DISOpticalFlow
) -> tuple[np.ndarray, np.ndarray]:
    """Return `pixels` of `source` in `target`, and whether each returns to its start when tracked backwards."""

    def refine_pixels(first: np.ndarray, second: np.ndarray, start: np.ndarray, guess: np.ndarray) -> np.ndarray:
        criteria = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.02
        flags = cv2.OPTFLOW_USE_INITIAL_FLOW
        end, status, _ = cv2.calcOpticalFlowPyrLK(
            first, second, start, guess, winSize=(16, 16), maxLevel=1, criteria=criteria, flags=flags
        )
        return np.where(status.reshape(-1, 1) > 0, end.reshape(-1, 2), np.float32(-1))

    # Coarse dense flow covers larger motion than the tracker's own pyramid.
    flow = flow_estimator.calc(cv2.pyrDown(source), cv2.pyrDown(target), None)
    motion = 2 * sample_map(flow, pixels / 2)
    tracked = refine_pixels(source, target, pixels, pixels + motion)
    returned = refine_pixels(target, source, tracked, tracked - motion)
    return tracked, np.linalg.norm(returned - pixels, axis=1) < MAX_ROUND_TRIP_ERROR


def _detect_corners(image: np.ndarray, tracked_pixels: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """Return (N, 2) new corners away from `tracked_pixels`, taking the best of the emptiest cells first."""
    if (max_count := MAX_TRACKS - len(tracked_pixels)) < MAX_TRACKS // 10:
        return tracked_pixels[:0]
    mask = valid_mask.copy()
    for x, y in np.rint(tracked_pixels).astype(int).tolist():
        cv2.circle(mask, (x, y), _CORNER_SPACING, (0,), -1)
    corners, responses = cv2.goodFeaturesToTrackWithQuality(image, 0, 0.003, _CORNER_SPACING, mask, blockSize=7)
    if corners is None:
        return tracked_pixels[:0]
    corners = corners.reshape(-1, 2)[responses.ravel() > _MIN_CORNER_RESPONSE]  # in order of descending response
    cells = (np.concatenate([tracked_pixels, corners]) // _CELL_SIZE) @ (1, image.shape[1])
    order = np.argsort(cells, kind="stable")
    ranks = np.empty(len(cells), int)
    ranks[order] = np.arange(len(cells)) - np.searchsorted(cells[order], cells[order])
    return corners[np.argsort(ranks[len(tracked_pixels) :], kind="stable")[:max_count]]
