"""Access to a topic's messages by their index in the order of writing."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from ....common.errors import DataError, format_count
from ....common.progress import create_progress_bar
from .messages import NANOSECONDS_PER_SECOND, get_stamp
from .pairing import MessageTime, number_repeated_stamps, pair_messages
from .storage import BagReader

DEFAULT_MAX_OFFSET = 0.05  # seconds between an image and its depth: half the period of a 10 Hz lidar


def read_message_times(reader: BagReader, *topics: str) -> list[list[MessageTime]]:
    """Return the times of the messages of each of `topics` in `reader`, in the order of writing."""
    times: dict[str, list[MessageTime]] = {topic: [] for topic in topics}
    with create_progress_bar("scan", sum(reader.message_counts[topic] for topic in topics), "message") as progress:
        for topic, record_time, message in reader.iterate_in_write_order(*topics):
            times[topic].append(MessageTime(get_stamp(message), record_time))
            progress.update()
    return list(times.values())


def build_frame_names(image_times: Sequence[MessageTime]) -> list[str]:
    """Return SECONDS_NANOSECONDS for each of `image_times`, followed by a number if the stamp is repeated."""
    names = []
    for (stamp, _), (repetition, _) in zip(image_times, number_repeated_stamps(image_times), strict=True):
        seconds, nanoseconds = divmod(stamp, NANOSECONDS_PER_SECOND)
        names.append(f"{seconds}_{nanoseconds:09d}" + (f"_{repetition}" if repetition else ""))
    return names


def pair_topics(
    reader: BagReader, topics: tuple[str, str], times: Sequence[Sequence[MessageTime]], max_offset: float
) -> list[tuple[int, int]]:
    """Pair an image topic with a depth topic, as `pair_messages` does.

    Args:
        reader: The bag.
        topics: The image topic and the depth topic.
        times: The times of the messages of both.
        max_offset: The largest difference of paired stamps, in seconds.

    Returns:
        The (image index, depth index) pairs by increasing image index.

    Raises:
        DataError: Fewer than half the messages of the slower topic are paired.
    """
    image_times, depth_times = times
    pairs, median_offset = pair_messages(image_times, depth_times, max_offset)
    if 2 * len(pairs) < min(len(image_times), len(depth_times)):
        raise DataError(
            f"In {reader.path}, only {len(pairs)} of {format_count(len(image_times), 'image')} in {topics[0]} pair "
            f"with the {format_count(len(depth_times), 'message')} in {topics[1]} within `max_offset={max_offset:g}`. "
            f"Their stamps are typically {median_offset:.3g} s apart. If the camera moves little in that time, "
            "increase `max_offset`."
        )
    return pairs


def iterate_indexed_messages(reader: BagReader, topic: str, indices: Sequence[int | None]) -> Iterator[Any]:
    """Yield the message of `topic` at each of `indices`, or None for None. Memory is constant if `indices` ascend.

    The iteration uses its own copy of `reader`, so several topics can be read in step wherever the bag stores them.
    """
    remaining_uses, buffered_messages = Counter(indices), {}
    with reader.reopen() as own_reader:
        records = enumerate(own_reader.iterate_in_write_order(topic))
        for index in indices:
            while index is not None and index not in buffered_messages:
                record_index, (_, _, message) = next(records)
                if remaining_uses[record_index]:
                    buffered_messages[record_index] = message
            remaining_uses[index] -= 1
            if index is None:
                yield None
            else:
                yield buffered_messages[index] if remaining_uses[index] else buffered_messages.pop(index)


def read_message_at(reader: BagReader, topic: str, time: MessageTime) -> Any:
    """Return the message of `topic` in `reader` whose time is `time`, by seeking."""
    messages = reader.iterate_messages(topic, start=time.record_time)
    return next(message for _, _, message in messages if get_stamp(message) == time.stamp)
