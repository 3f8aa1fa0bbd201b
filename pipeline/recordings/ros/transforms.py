"""Rigid transforms between coordinate frames, from /tf_static and /tf."""

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from ....common.errors import DataError
from .messages import NANOSECONDS_PER_SECOND, get_frame_id, get_stamp
from .pairing import MAX_RECORD_DELAY, MessageTime
from .storage import BagReader


def _get_pose(transform: Any) -> list[float]:
    return [getattr(transform.translation, axis) for axis in "xyz"] + [
        getattr(transform.rotation, axis) for axis in "xyzw"
    ]


def _build_matrix(pose: Any) -> np.ndarray:
    if not (np.isfinite(pose).all() and np.any(pose[3:])):
        raise DataError(f"A transform in the bag has the invalid translation and quaternion {list(map(float, pose))}.")
    matrix = np.eye(4)
    matrix[:3, :3], matrix[:3, 3] = Rotation.from_quat(pose[3:]).as_matrix(), pose[:3]
    return matrix


def decode_transform(transform: Any) -> np.ndarray:
    """Return the Transform message `transform` as a (4, 4) matrix."""
    return _build_matrix(_get_pose(transform))


def _blend_poses(first: np.ndarray, second: np.ndarray, weight: float) -> np.ndarray:
    """Interpolate two nearby poses of translation and quaternion linearly. `weight` is that of `second`."""
    sign = 1 if first[3:] @ second[3:] >= 0 else -1  # q and -q are the same rotation
    return (1 - weight) * first + weight * np.concatenate([second[:3], sign * second[3:]])


def _list_ancestors(frames: Iterable[str], parents: Mapping[str, set[str]]) -> set[str]:
    """Return `frames` and all frames that they reach through `parents`."""
    ancestors, pending = set[str](), set(frames)
    while pending:
        ancestors |= pending
        pending = {parent for frame in pending for parent in parents.get(frame, ())} - ancestors
    return ancestors


def _find_record_window(record_times: Any, record_time: float) -> tuple[int, int]:
    """Return the range of the sorted `record_times` that are at most MAX_RECORD_DELAY farther than the nearest."""
    index = bisect_left(record_times, record_time)
    min_offset = np.abs(record_times[max(index - 1, 0) : index + 1] - record_time).min()
    radius = min_offset + MAX_RECORD_DELAY / NANOSECONDS_PER_SECOND
    return bisect_left(record_times, record_time - radius), bisect_right(record_times, record_time + radius)


class TransformTree:
    """A bag's transforms. Lookups use only /tf_static until `load_dynamic_transforms` is called."""

    def __init__(self, reader: BagReader) -> None:
        self._reader = reader
        self._static_entries = {
            entry.child_frame_id.lstrip("/"): (get_frame_id(entry), _get_pose(entry.transform))
            for _, _, message in reader.iterate_messages(*self._find_topics("tf_static"))
            for entry in message.transforms
        }
        # By child frame: each entry's parent, and rows of stamp and record time in seconds followed by the pose.
        self._dynamic_entries: dict[str, tuple[list[str], np.ndarray]] = {}

    def _find_topics(self, name: str) -> list[str]:
        """Return the global topic `name` if the bag has it, or else those in namespaces."""
        topics = [
            topic
            for topic, message_type in self._reader.message_types.items()
            if message_type.lower() == "tfmessage" and topic.rpartition("/")[2] == name
        ]
        return [topic for topic in topics if topic.lstrip("/") == name] or topics

    def load_dynamic_transforms(self, record_times: Iterable[int], frames: Iterable[str] | None = None) -> None:
        """Read /tf, keeping each frame's first entry and those recorded near one of `record_times`.

        Args:
            record_times: The record times of later lookups, in nanoseconds.
            frames: The frames of later lookups. If given, only their entries and their ancestors' are kept.
        """
        record_times, frames = sorted(record_times), None if frames is None else list(frames)
        links = {child: {parent} for child, (parent, _) in self._static_entries.items()}
        required_frames = _list_ancestors(frames or (), links)
        parents: dict[str, list[str]] = defaultdict(list)
        rows: dict[str, array[float]] = defaultdict(lambda: array("d"))
        for _, record_time, message in self._reader.iterate_messages(*self._find_topics("tf")):
            index = bisect_left(record_times, record_time - MAX_RECORD_DELAY)
            is_near = index < len(record_times) and record_times[index] <= record_time + MAX_RECORD_DELAY
            for entry in message.transforms:
                child, parent = entry.child_frame_id.lstrip("/"), sys.intern(get_frame_id(entry))
                if parent not in links.setdefault(child, set()):
                    links[child].add(parent)
                    required_frames = _list_ancestors(frames or (), links)
                if child not in parents or (is_near and (frames is None or child in required_frames)):
                    parents[child].append(parent)
                    rows[child].extend(time / NANOSECONDS_PER_SECOND for time in (get_stamp(entry), record_time))
                    rows[child].extend(_get_pose(entry.transform))
        self._dynamic_entries = {
            child: (parents[child], np.frombuffer(rows[child]).reshape(len(parents[child]), -1)) for child in parents
        }

    def _find_entry(self, child: str, time: MessageTime, interpolate: bool) -> tuple[str, Any]:
        """Return the parent of `child` and its pose, from the nearest entry or else interpolated between two."""
        if child in self._static_entries:
            return self._static_entries[child]
        parents, rows = self._dynamic_entries[child]
        stamp, record_time = np.divide(time, NANOSECONDS_PER_SECOND)
        # Record time excludes entries with the same stamp from before or after a clock reset.
        start, stop = _find_record_window(rows[:, 1], record_time)
        parents, rows = parents[start:stop], rows[start:stop]
        offsets: np.ndarray = rows[:, 0] - stamp
        index = np.lexsort([np.abs(rows[:, 1] - record_time), np.abs(offsets)])[0]
        is_opposite = (offsets * offsets[index] < 0) & (np.array(parents) == parents[index])
        if not (interpolate and is_opposite.any()):
            return parents[index], rows[index, 2:]
        other_index = np.where(is_opposite, np.abs(offsets), np.inf).argmin()
        weight = offsets[index] / (offsets[index] - offsets[other_index])
        return parents[index], _blend_poses(rows[index, 2:], rows[other_index, 2:], weight)

    def _compute_ancestor_transforms(
        self, frame: str, time: MessageTime, interpolate: bool = False
    ) -> dict[str, np.ndarray]:
        """Return the (4, 4) transform from `frame` into itself and into each of its ancestors."""
        transforms = {frame: np.eye(4)}
        while frame in self._static_entries or frame in self._dynamic_entries:
            parent, pose = self._find_entry(frame, time, interpolate)
            if parent in transforms:
                break
            transforms[parent], frame = _build_matrix(pose) @ transforms[frame], parent
        return transforms

    def compute_motion(self, frame: str, start: MessageTime, end: MessageTime) -> np.ndarray:
        """Return the (4, 4) transform of a stationary point from `frame` at `start` into `frame` at `end`.

        The fixed frame is the odometry frame, which is continuous unlike a map frame, or else the root.
        """
        at_start, at_end = (self._compute_ancestor_transforms(frame, time, interpolate=True) for time in (start, end))
        ancestors = [ancestor for ancestor in at_start if ancestor in at_end]
        fixed_frame = next((ancestor for ancestor in ancestors[1:] if "odom" in ancestor.lower()), ancestors[-1])
        return np.linalg.inv(at_end[fixed_frame]) @ at_start[fixed_frame]

    def find_transform(self, source: str, target: str, time: MessageTime) -> np.ndarray | None:
        """Return the (4, 4) transform from frame `source` into `target` at `time`, or None if they are disconnected."""
        from_source = self._compute_ancestor_transforms(source, time)
        from_target = self._compute_ancestor_transforms(target, time)
        ancestor = next((frame for frame in from_source if frame in from_target), None)
        return None if ancestor is None else np.linalg.inv(from_target[ancestor]) @ from_source[ancestor]

    def list_static_origins(self, target: str) -> list[np.ndarray]:
        """Return the (3,) origins, in frame `target`, of the frames of /tf_static that are connected to it."""
        frames = self._static_entries.keys() | {parent for parent, _ in self._static_entries.values()}
        transforms = (self.find_transform(frame, target, MessageTime(0, 0)) for frame in frames)
        return [transform[:3, 3] for transform in transforms if transform is not None]
