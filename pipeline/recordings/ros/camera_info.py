"""CameraInfo messages, which may change during a recording, as with a zoom lens or a new capture mode."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable
from operator import attrgetter
from typing import Any

import numpy as np

from ....common.geometry.calibration import Calibration
from ....common.geometry.images import resize_intrinsics
from ...calibration.files import build_calibration, extract_intrinsics
from .messages import get_frame_id, get_stamp
from .pairing import MAX_RECORD_DELAY, MessageTime
from .storage import BagReader

type InfoKey = tuple[str, str]  # a CameraInfo topic and a frame_id, which identify one camera


def _get_matrices(message: Any) -> list[np.ndarray]:
    """Return K, D, R and P, whose fields are upper case in ROS 1."""
    return [getattr(message, key if hasattr(message, key) else key.upper()) for key in "kdrp"]


class CameraInfo:
    """One CameraInfo message.

    Attributes:
        topic: The topic.
        frame_id: The coordinate frame, or "" if it is not stated.
        key: `topic` and `frame_id`.
        projection: P, as 12 numbers.
        rectification: R as a (4, 4) transform.
        stereo_offset: The (3,) translation in metres from the stereo pair's first rectified camera into this one.
    """

    def __init__(self, topic: str, message: Any) -> None:
        self.topic, self.frame_id, self._message = topic, get_frame_id(message), message
        self.key: InfoKey = topic, self.frame_id
        self._k, self._d, r, self.projection = _get_matrices(message)
        self.rectification, self.stereo_offset = np.eye(4), np.zeros(3)
        if self.projection[0] > 0 and self.projection[5] > 0:
            self.stereo_offset[:2] = self.projection[3] / self.projection[0], self.projection[7] / self.projection[5]
            if r.any():
                self.rectification[:3, :3] = r.reshape(3, 3)

    @property
    def is_stereo(self) -> bool:
        """Whether R or P describes a camera of a stereo pair."""
        return bool(self.stereo_offset.any() or not np.allclose(self.rectification, np.eye(4)))

    @property
    def is_calibrated(self) -> bool:
        """Whether the message has a camera matrix. An uncalibrated driver publishes zeros."""
        return bool(self._k[0] or self.projection[0])

    def has_same_parameters(self, other: CameraInfo) -> bool:
        """Return whether K, D and P equal those of `other`."""
        matrices, other_matrices = ((info._k, info._d, info.projection) for info in (self, other))
        return all(map(np.array_equal, matrices, other_matrices, strict=True))

    def is_rectified_with(self, other: CameraInfo) -> bool:
        """Return whether `other` is at another offset in the same rectified stereo pair."""
        has_same_focal = np.allclose(self.projection[[0, 5]], other.projection[[0, 5]], rtol=1e-6)
        return has_same_focal and not np.allclose(self.stereo_offset, other.stereo_offset)

    def decode_calibration(self, is_rectified: bool) -> Calibration:
        """Return the calibration from P if `is_rectified`, else from K and D, or raise ValueError if it is invalid."""
        message, roi = self._message, self._message.roi
        size = (message.height, message.width) if message.height and message.width else None
        if (is_rectified and self.projection[0] > 0) or not self._k[0]:
            calibration = build_calibration(extract_intrinsics(self.projection), size, [], "")
        else:
            calibration = build_calibration(
                extract_intrinsics(self._k), size, self._d.tolist(), message.distortion_model
            )
        box, binning = (roi.y_offset, roi.x_offset, roi.height, roi.width), (message.binning_y, message.binning_x)
        if not size:
            return calibration
        if any(box) or max(binning) > 1:
            return calibration.apply_roi(box, binning)
        # This changes only the rounding of cx and cy, which is part of the digests in existing caches.
        return calibration.model_copy(
            update={"intrinsics": resize_intrinsics(calibration.intrinsics, (0, 0, *size), size)}
        )


class CameraInfoHistory:
    """The CameraInfo messages of one camera, in order of record time. Equal messages share one CameraInfo."""

    def __init__(self) -> None:
        self._times: list[MessageTime] = []
        self._infos: list[CameraInfo] = []
        self._infos_by_content: dict[Hashable, CameraInfo] = {}

    @property
    def first_info(self) -> CameraInfo:
        """The first message."""
        return self._infos[0]

    def add_message(self, topic: str, record_time: int, message: Any) -> None:
        """Append `message`, which was recorded on `topic` at `record_time` nanoseconds."""
        roi = message.roi
        content = (
            *(matrix.tobytes() for matrix in _get_matrices(message)),
            *(message.height, message.width, message.distortion_model, message.binning_x, message.binning_y),
            *(roi.x_offset, roi.y_offset, roi.height, roi.width),
        )
        if content not in self._infos_by_content:
            self._infos_by_content[content] = CameraInfo(topic, message)
        self._times.append(MessageTime(get_stamp(message), record_time))
        self._infos.append(self._infos_by_content[content])

    def find_info(self, time: MessageTime) -> CameraInfo:
        """Return the message with the stamp of `time`, else the last one recorded before it, else the first."""
        if len(self._infos_by_content) == 1:
            return self.first_info
        get_record_time = attrgetter("record_time")
        start = bisect_left(self._times, time.record_time - MAX_RECORD_DELAY, key=get_record_time)
        stop = bisect_right(self._times, time.record_time + MAX_RECORD_DELAY, key=get_record_time)
        if matches := [index for index in range(start, stop) if self._times[index].stamp == time.stamp]:
            return self._infos[min(matches, key=lambda index: abs(self._times[index].record_time - time.record_time))]
        return self._infos[max(bisect_right(self._times, time.record_time, key=get_record_time) - 1, 0)]


def read_camera_infos(reader: BagReader) -> dict[InfoKey, CameraInfoHistory]:
    """Read all CameraInfo topics of `reader`. Uncalibrated messages are skipped, unless a topic has no others."""
    topics = [topic for topic, message_type in reader.message_types.items() if message_type == "CameraInfo"]
    histories: dict[InfoKey, CameraInfoHistory] = defaultdict(CameraInfoHistory)
    for topic, record_time, message in reader.iterate_messages(*topics):
        k, _, _, p = _get_matrices(message)
        if k[0] or p[0]:
            histories[topic, get_frame_id(message)].add_message(topic, record_time, message)
    for topic in sorted(set(topics) - {topic for topic, _ in histories}):
        message = reader.read_first_message(topic)
        histories[topic, get_frame_id(message)].add_message(topic, 0, message)
    return dict(sorted(histories.items()))
