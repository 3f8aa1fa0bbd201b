"""The path of a camera, from a bag's odometry topic, pose topic or /tf."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from ....common.errors import ConfigurationError, DataError, format_truncated_list
from ..trajectory import Trajectory
from .messages import NANOSECONDS_PER_SECOND, get_frame_id, get_stamp
from .pairing import MessageTime
from .storage import BagReader, open_bag
from .topics import TopicCatalog
from .transforms import TransformTree

# The attributes that lead from a message of each type to its position.
_POSITION_ATTRIBUTES = {
    "odometry": ("pose", "pose", "position"),
    "posewithcovariancestamped": ("pose", "pose", "position"),
    "posestamped": ("pose", "position"),
    "transformstamped": ("transform", "translation"),
    "pointstamped": ("point",),
}
_TF_TYPE = "tfmessage"
_TF_SAMPLE_COUNT = 2000  # the /tf messages that are searched for the names of frames


def read_bag_trajectory(
    paths: Sequence[Path], topic: str, image_topic: str | None, times: Sequence[float]
) -> Trajectory:
    """Read the positions in a bag.

    Args:
        paths: The result of `find_bags`.
        topic: The topic of poses. Its leading slash is optional.
        image_topic: The user's image topic, whose frame is looked up in /tf.
        times: The stamps in seconds at which /tf is sampled.

    Raises:
        ConfigurationError: `topic` is not a topic of poses.
        DataError: The bag is corrupt, or /tf has no moving frame that carries the camera.
    """
    with TemporaryDirectory() as temporary_directory, open_bag(list(paths), Path(temporary_directory)) as reader:
        types = {
            name: message_type.lower()
            for name, message_type in reader.message_types.items()
            if message_type.lower() in (*_POSITION_ATTRIBUTES, _TF_TYPE) and not name.endswith("tf_static")
        }
        if not (name := next((name for name in types if name.lstrip("/") == topic.lstrip("/")), None)):
            hint = f"Set it to one of {format_truncated_list(list(types), 12)}" if types else "The bag has none"
            raise ConfigurationError(
                f"`poses={topic!r}` is neither a file nor a topic of poses in {reader.path}. {hint}."
            )
        if types[name] == _TF_TYPE:
            image_message = reader.read_first_message(TopicCatalog(reader).select_image_topic(image_topic, None))
            return _read_transforms(reader, name, get_frame_id(image_message), times)
        rows = []
        for _, record_time, message in reader.iterate_in_write_order(name):
            position = message
            for attribute in _POSITION_ATTRIBUTES[types[name]]:
                position = getattr(position, attribute)
            rows.append(
                ((get_stamp(message) or record_time) / NANOSECONDS_PER_SECOND, position.x, position.y, position.z)
            )
    table = np.array(rows)
    return Trajectory(table[:, 1:], table[:, 0])


def _read_transforms(reader: BagReader, topic: str, camera_frame: str, times: Sequence[float]) -> Trajectory:
    """Return the path of `camera_frame`, or else of the robot's base, in the odometry frame, or else in the root."""
    messages = islice(reader.iterate_messages(topic), _TF_SAMPLE_COUNT)
    entries = [(entry, record_time) for _, record_time, message in messages for entry in message.transforms]
    parents = {entry.child_frame_id.lstrip("/"): get_frame_id(entry) for entry, _ in entries}
    # A map frame jumps when the robot relocalizes, and an odometry frame does not.
    worlds = sorted(set(parents.values()), key=lambda frame: ("odom" not in frame.lower(), frame in parents, frame))
    sources = [camera_frame, *sorted(frame for frame in parents if "base" in frame.lower())]
    record_delay = int(np.median([record_time - get_stamp(entry) for entry, record_time in entries] or [0]))
    stamps = [round(time * NANOSECONDS_PER_SECOND) for time in times]
    message_times = [MessageTime(stamp, stamp + record_delay) for stamp in stamps]
    tree = TransformTree(reader)
    tree.load_dynamic_transforms(record_time for _, record_time in message_times)
    for source, world in ((source, world) for source in sources for world in worlds if source != world):
        if tree.find_transform(source, world, message_times[0]) is not None:
            transforms = (tree.find_transform(source, world, time) for time in message_times)
            positions = [np.full(3, np.nan) if transform is None else transform[:3, 3] for transform in transforms]
            return Trajectory(np.array(positions), np.array(times))
    raise DataError(
        f"In {reader.path}, {topic} moves neither the camera's frame {camera_frame!r} nor a base frame. Set `poses` to "
        "an odometry topic or a file."
    )
