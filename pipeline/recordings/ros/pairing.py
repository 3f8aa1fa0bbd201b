"""Pairing image and depth messages by time, also where header stamps repeat or run backwards."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, pairwise
from statistics import median
from typing import NamedTuple

from .messages import NANOSECONDS_PER_SECOND

MAX_RECORD_DELAY = NANOSECONDS_PER_SECOND  # between the record times of two messages with one acquisition time
_NEIGHBOR_COUNT = 32  # images considered on each side of a depth message, in record order


class MessageTime(NamedTuple):
    """A message's header stamp and the time at which it was recorded, in nanoseconds."""

    stamp: int
    record_time: int


def _has_constant_stamp(times: Sequence[MessageTime]) -> bool:
    return len(times) > 1 and len({time.stamp for time in times}) == 1


def number_repeated_stamps(times: Sequence[MessageTime]) -> list[tuple[int, int]]:
    """Return for each of `times` how many earlier entries have its stamp, and how many entries have it in total."""
    totals, occurrences, numbers = Counter(time.stamp for time in times), Counter[int](), []
    for stamp, _ in times:
        numbers.append((occurrences[stamp], totals[stamp]))
        occurrences[stamp] += 1
    return numbers


def _find_clock_resets(times: Sequence[MessageTime]) -> list[int]:
    """Return the indexes at which the record time decreases."""
    return [index for index in range(1, len(times)) if times[index].record_time < times[index - 1].record_time]


def _unwrap_record_times(*sequences: Sequence[MessageTime]) -> Sequence[Sequence[MessageTime]]:
    """Make record times monotonic, if both `sequences` show the same resets of the recorder's clock."""
    resets = list(map(_find_clock_resets, sequences))
    first, second = ([times[i].record_time for i in indexes] for times, indexes in zip(sequences, resets, strict=True))
    if len(first) != len(second) or any(abs(a - b) > MAX_RECORD_DELAY for a, b in zip(first, second, strict=True)):
        return sequences
    epoch_length = max(time.record_time for times in sequences for time in times) + 2 * MAX_RECORD_DELAY
    return [
        [MessageTime(stamp, time + epoch_length * bisect_right(indexes, i)) for i, (stamp, time) in enumerate(times)]
        for times, indexes in zip(sequences, resets, strict=True)
    ]


def pair_messages(
    image_times: Sequence[MessageTime], depth_times: Sequence[MessageTime], max_offset: float
) -> tuple[list[tuple[int, int]], float]:
    """Pair each depth message with the image whose stamp is nearest, using each message at most once.

    A stamp that repeats equally often in both topics is paired in order, and otherwise by record time. Record time
    replaces the stamps if a driver never advances them.

    Args:
        image_times: The times of the images, in the order of writing.
        depth_times: The times of the depth messages, in the order of writing.
        max_offset: The largest difference of paired stamps, in seconds.

    Returns:
        The (image index, depth index) pairs by increasing image index, and the median offset in seconds between a
        message of the shorter sequence and its nearest counterpart.
    """
    images, depths = (
        sorted(enumerate(times), key=lambda entry: entry[1].record_time)
        for times in _unwrap_record_times(image_times, depth_times)
    )
    pairs, median_offset = _pair_sorted([time for _, time in images], [time for _, time in depths], max_offset)
    return sorted((images[image][0], depths[depth][0]) for image, depth in pairs), median_offset


def find_nearest_messages(
    image_times: Sequence[MessageTime],
    depth_times: Sequence[MessageTime],
    pairs: list[tuple[int, int]],
    max_offset: float,
) -> dict[int, int]:
    """Extend one-to-one pairs, so that a depth message also serves the other images within `max_offset` of it.

    Args:
        image_times: As for `pair_messages`.
        depth_times: As for `pair_messages`.
        pairs: The result of `pair_messages`.
        max_offset: The largest difference of paired stamps, in seconds.

    Returns:
        The depth index by image index.
    """
    image_stamps, depth_stamps = select_clock(image_times, depth_times)
    depth_by_image = dict(pairs)
    for image_index, stamp in enumerate(image_stamps):
        position = bisect_left(pairs, (image_index, 0))
        neighbors = pairs[max(position - 1, 0) : position + 1]
        offsets = [(abs(stamp - depth_stamps[depth_index]), depth_index) for _, depth_index in neighbors]
        if offsets and min(offsets)[0] <= round(max_offset * NANOSECONDS_PER_SECOND):
            depth_by_image.setdefault(image_index, min(offsets)[1])
    return depth_by_image


def select_clock(*sequences: Sequence[MessageTime]) -> list[list[int]]:
    """Return the stamps of each of `sequences`, or their record times if a driver never advances its stamps."""
    use_record_time = any(map(_has_constant_stamp, sequences))
    return [[time.record_time if use_record_time else time.stamp for time in times] for times in sequences]


def compute_median_period(times: Sequence[MessageTime]) -> float:
    """Return the median seconds between consecutive `times`, or 0 if they never advance."""
    intervals = [current - previous for previous, current in pairwise(select_clock(times)[0]) if current > previous]
    return median(intervals) / NANOSECONDS_PER_SECOND if intervals else 0


def _pair_sorted(
    image_times: Sequence[MessageTime], depth_times: Sequence[MessageTime], max_offset: float
) -> tuple[list[tuple[int, int]], float]:
    """Implement `pair_messages` for sequences that are sorted by record time."""
    if _has_constant_stamp(image_times) or _has_constant_stamp(depth_times):
        image_times = [MessageTime(time.record_time, time.record_time) for time in image_times]
        depth_times = [MessageTime(time.record_time, time.record_time) for time in depth_times]
    tolerance = round(max_offset * NANOSECONDS_PER_SECOND)
    stamps, record_times = [time.stamp for time in image_times], [time.record_time for time in image_times]
    # An epoch ends where the clock is set back.
    epochs = list(accumulate((current < previous - tolerance for previous, current in pairwise(stamps)), initial=0))
    is_increasing = all(previous < current for previous, current in pairwise(stamps))
    image_repeats, depth_repeats = number_repeated_stamps(image_times), number_repeated_stamps(depth_times)

    candidates, nearest_offsets = [], []
    for depth_index, (stamp, record_time) in enumerate(depth_times):
        if is_increasing:
            center, radius = bisect_left(stamps, stamp), 1
        else:
            center, radius = bisect_left(record_times, record_time), _NEIGHBOR_COUNT
        neighbors = [
            (abs(stamps[index] - stamp), abs(record_times[index] - record_time), index)
            for index in range(max(center - radius, 0), min(center + radius, len(stamps)))
        ]
        nearest_offsets.append(min(neighbors)[0])
        matches = [match for match in neighbors if match[0] <= tolerance]
        if epochs[-1]:
            matches = [match for match in matches if match[1] <= MAX_RECORD_DELAY + tolerance]
            epoch = epochs[min(matches, key=lambda match: match[1])[2]] if matches else None
            matches = [match for match in matches if epochs[match[2]] == epoch]
        if matches:
            min_offset, min_delay, _ = min(matches)
            matches = [match for match in matches if match[0] == min_offset]
            in_order = [match for match in matches if image_repeats[match[2]] == depth_repeats[depth_index]]
            matches = in_order or [match for match in matches if match[1] <= min_delay + tolerance]
            candidates += [(*match, depth_index) for match in matches]

    depth_by_image: dict[int, int] = {}
    paired_depths = set()
    for _, _, image_index, depth_index in sorted(candidates):
        if image_index not in depth_by_image and depth_index not in paired_depths:
            depth_by_image[image_index] = depth_index
            paired_depths.add(depth_index)
    median_offset = sorted(nearest_offsets)[min(len(image_times), len(depth_times)) // 2]
    return list(depth_by_image.items()), median_offset / NANOSECONDS_PER_SECOND
