"""Pairs the images of two cameras by timestamp."""

from collections.abc import Sequence

import numpy as np

from ...common.errors import DataError, format_count
from .pairing import pair_by_time

# Seconds. A camera that moves sideways at 1 m/s changes a baseline of 10 cm by 5% in this time.
STEREO_MAX_OFFSET = 0.005


def pair_stereo_timestamps(
    left_seconds: Sequence[float], right_seconds: Sequence[float], max_offset: float | None, description: object
) -> list[int | None]:
    """Pair left and right images one to one.

    Args:
        left_seconds: The timestamps of the left images.
        right_seconds: The timestamps of the right images.
        max_offset: The largest difference within a pair, in seconds. Defaults to STEREO_MAX_OFFSET.
        description: The recording's name in error messages.

    Returns:
        For each left image, the index of its right image, or None.

    Raises:
        DataError: Fewer than half of the shorter stream's images are paired.
    """
    max_offset = max_offset or STEREO_MAX_OFFSET
    if not (len(left_seconds) and len(right_seconds)):
        return [None] * len(left_seconds)
    pairs = pair_by_time(left_seconds, right_seconds, max_offset)
    if 2 * len(pairs) < min(len(left_seconds), len(right_seconds)):
        right_times = np.concatenate([[-np.inf], np.sort(right_seconds), [np.inf]])
        indices = np.searchsorted(right_times, left_seconds)
        offsets = np.minimum(right_times[indices] - left_seconds, left_seconds - right_times[indices - 1])
        raise DataError(
            f"The cameras of {description} are not synchronised: {len(pairs):,} of "
            f"{format_count(len(left_seconds), 'left image')} have a right image within {max_offset:g} s, and the "
            f"median offset is {np.median(offsets):.3g} s. Record with a common trigger, or increase `max_offset` if "
            "only the timestamps differ."
        )
    return [pairs.get(index) for index in range(len(left_seconds))]
