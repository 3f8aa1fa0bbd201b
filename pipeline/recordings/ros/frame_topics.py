"""The topics that make up a dataset's frames: the image, and a right image or depth that is paired with it."""

from collections.abc import Sequence

import numpy as np

from ....common.errors import ConfigurationError, DataError, translate_errors
from ....common.geometry.calibration import Calibration
from ....common.geometry.stereo_rig import StereoRig
from ....common.progress import log
from ...datasets.base import COMPUTED_LABELS, DatasetOptions
from ...datasets.frame_counts import FrameCounts
from ..stereo_pairing import pair_stereo_timestamps
from .bag_camera import BagCamera
from .cameras import build_translation
from .encodings import decode_color
from .message_index import DEFAULT_MAX_OFFSET, pair_topics, read_message_times
from .messages import NANOSECONDS_PER_SECOND
from .pairing import MessageTime, select_clock
from .registration import DepthRegistration
from .storage import BagReader
from .topics import TopicCatalog

MIN_BASELINE = 1e-4  # metres. Below it, the transforms do not state a stereo baseline


class FrameTopics:
    """Selects a bag's topics, and pairs their messages.

    Args:
        reader: The bag.
        options: The dataset options.
        user_calibration: Overrides the image topic's CameraInfo.

    Attributes:
        camera: The camera of the image topic.
        right_topic: The right image topic, if stereo labels are requested or the bag has no depth.
        registration: The depth topic, if any.
        image_times: The times of the images, in the order of writing.
        depth_times: The times of the depth messages.
        right_by_image: The index of each image's right image.
        depth_by_image: The index of each image's depth message.

    Raises:
        ConfigurationError: A topic is invalid, or must be selected.
        DataError: Most messages cannot be paired, or depth cannot be registered.
    """

    def __init__(self, reader: BagReader, options: DatasetOptions, user_calibration: Calibration | None) -> None:
        self._reader, self._options, catalog = reader, options, TopicCatalog(reader)
        labels, stereo_topics = options.requested_labels, None
        if labels == "stereo" or not (labels or options.depth_topic or catalog.has_depth(options.image_topic)):
            stereo_topics = catalog.select_stereo_topics(options.image_topic, options.right_topic, labels == "stereo")
        image_topic = stereo_topics[0] if stereo_topics else options.image_topic
        self.camera = BagCamera(
            reader, catalog, catalog.select_image_topic(image_topic, options.depth_topic), user_calibration
        )
        self.right_topic = stereo_topics[1] if stereo_topics else None
        self._max_offset = options.max_offset or DEFAULT_MAX_OFFSET
        self._is_depth_optional = labels in COMPUTED_LABELS

        self.registration: DepthRegistration | None = None
        self.right_by_image: dict[int, int] = {}
        self.depth_by_image: dict[int, int] = {}
        self.depth_times: list[MessageTime] = []
        self._times: dict[str, list[MessageTime]] = {}
        try:
            self._pair_depth()
        except (ConfigurationError, DataError) as error:
            if options.depth_topic or not self._is_depth_optional:
                raise
            log.warning(f"The bag's depth is not used for scoring. {error}")
            self.registration, self.depth_times, self.depth_by_image = None, [], {}
        (self.image_times,) = self._read_times(self.camera.topic)
        if self.right_topic:
            self._right_camera = self.camera.catalog.find_camera(self.right_topic)
            self._pair_right_images(self.right_topic)

    @property
    def description(self) -> str:
        """The selected topics, for messages."""
        topics = self.camera.topic, self.right_topic, self.registration.topic if self.registration else None
        return " and ".join(filter(None, topics))

    def _read_times(self, *topics: str) -> list[list[MessageTime]]:
        """Return the message times of `topics`. The first call reads those of the right topic too."""
        if new_topics := [topic for topic in {*topics, self.right_topic} if topic and topic not in self._times]:
            self._times |= zip(new_topics, read_message_times(self._reader, *new_topics), strict=True)
        return [self._times[topic] for topic in topics]

    def _pair_depth(self) -> None:
        options = self._options
        if not (topic := self.camera.select_depth_topic(options.depth_topic, options.requested_labels == "sensor")):
            return
        self.registration = registration = DepthRegistration(self.camera, topic, options)
        topics = self.camera.topic, topic
        image_times, self.depth_times = times = self._read_times(*topics)
        self.depth_by_image = dict(pair_topics(self._reader, topics, times, self._max_offset))
        if self._is_depth_optional:  # raise now if it cannot be registered
            with translate_errors(f"Cannot decode {topic} in {self._reader.path}", ""):
                image, message = map(self._reader.read_first_message, topics)
                size, measurement = decode_color(image).shape[:2], registration.decode_message(message, times[1][0])
            registration.load_transforms([measurement.time])
            registration.register_depth(measurement, image_times[0], size)

    def _pair_right_images(self, right_topic: str) -> None:
        left_seconds, right_seconds = (
            [stamp / NANOSECONDS_PER_SECOND for stamp in stamps]
            for stamps in select_clock(*self._read_times(self.camera.topic, right_topic))
        )
        description = f"{self._reader.path} ({self.camera.topic} and {right_topic})"
        indices = pair_stereo_timestamps(left_seconds, right_seconds, self._options.max_offset, description)
        self.right_by_image = {left: right for left, right in enumerate(indices) if right is not None}

    def list_complete_images(self) -> tuple[list[int], FrameCounts]:
        """Return the indices of the images that have all messages that their labels need, and the counts."""
        if self.right_topic:
            indices, reason = list(self.right_by_image), "no right image of the same time"
        elif self.registration and not self._is_depth_optional:
            indices, reason = list(self.depth_by_image), f"no depth within {self._max_offset:g} s"
        else:
            indices, reason = list(range(len(self.image_times))), ""
        counts = FrameCounts(listed=len(self.image_times), paired=len(indices))
        counts.exclude(reason, counts.listed - counts.paired)
        return indices, counts

    def get_depth_time(self, image_index: int) -> MessageTime:
        """Return the time of the depth message that is paired with the image at `image_index`."""
        return self.depth_times[self.depth_by_image[image_index]]

    def load_transforms(self, image_indices: Sequence[int]) -> None:
        """Read the transforms that the frames of `image_indices` need."""
        transforms = self.camera.transforms
        depth_times = [self.get_depth_time(index) for index in image_indices if index in self.depth_by_image]
        if self.right_topic:
            frame_ids = self.camera.first_camera.frame_id, self._right_camera.frame_id
            if transforms.find_transform(*frame_ids, self.image_times[0]) is None:
                transforms.load_dynamic_transforms([])  # a rig is rigid, so the first entries suffice
        if self.registration and depth_times:
            self.registration.load_transforms(depth_times)

    def find_rig(self, image_index: int) -> StereoRig | None:
        """Return the rig of the stereo pair of the image at `image_index`, or None if the bag does not state it."""
        assert self.right_topic
        time = self.image_times[image_index]
        right_time = self._times[self.right_topic][self.right_by_image[image_index]]
        left, right = self.camera.find_camera(time), self.camera.catalog.update_camera(self._right_camera, right_time)
        if not (left.info and right.info and left.calibration and right.calibration):
            return None
        failure = f"The stereo calibration in {left.info.topic} and {right.info.topic} is invalid"
        with translate_errors(failure, "Set `camera` to a stereo calibration."):
            # P states the baseline between the rectified cameras, and it is more accurate than a robot's model in /tf.
            baseline = build_translation(right.info.stereo_offset - left.info.stereo_offset)
            right_from_left: np.ndarray | None = right.to_rectified.T @ baseline @ left.to_rectified
            if not left.info.is_rectified_with(right.info):
                right_from_left = self.camera.find_transform(left, right, time)
            if right_from_left is None or np.linalg.norm(right_from_left[:3, 3]) < MIN_BASELINE:
                return None
            return StereoRig.from_transform(left.calibration, right.calibration, right_from_left)
