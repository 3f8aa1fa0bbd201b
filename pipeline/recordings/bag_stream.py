"""Streaming a bag's images with their calibration and range measurements, without unpacking them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...common.errors import DataError, format_count, summarize_exception, translate_errors
from ...common.geometry.calibration import Calibration
from ...common.geometry.images import make_centered_intrinsics
from ..datasets.base import DatasetOptions
from .ros.bag_camera import BagCamera
from .ros.encodings import decode_color
from .ros.message_index import (
    DEFAULT_MAX_OFFSET,
    iterate_indexed_messages,
    pair_topics,
    read_message_at,
    read_message_times,
)
from .ros.pairing import MessageTime, compute_median_period, find_nearest_messages
from .ros.registration import DepthRegistration
from .ros.storage import BagReader
from .ros.topics import TopicCatalog

MAX_OFFSET_PERIODS = 0.6  # the default `max_offset` in periods of the depth topic: one half, and a margin for jitter
MAX_DEFAULT_OFFSET = 0.12  # seconds, which covers a lidar at 5 Hz


class BagFrame(NamedTuple):
    """One decoded image.

    Attributes:
        index: Its index in the image topic, in the order of writing.
        time: Its stamp and record time.
        rgb: (H, W, 3) uint8.
        calibration: Its camera, if that is known.
        points: (N, 3) u, v and metres of the nearest depth message, or None if there is none.
    """

    index: int  # type: ignore[assignment]
    time: MessageTime
    rgb: np.ndarray
    calibration: Calibration | None
    points: np.ndarray | None


class BagStream:
    """The images of one topic. Only the times of all messages are held in memory.

    Args:
        reader: The bag.
        options: Supplies `image_topic`, `max_offset` and the depth scales. Depth is read only if `depth_topic` is set.
        user_calibration: Overrides the image topic's CameraInfo.
        focal: The focal length in pixels of a centered pinhole camera, instead of `user_calibration`.

    Attributes:
        camera: The camera of the image topic.
        registration: The depth topic, if one is read.
        times: The times of the images, in the order of writing.
        failures: The cause for each image that cannot be decoded, by index. Iteration updates it.

    Raises:
        ConfigurationError: A topic is invalid, or must be selected.
        DataError: The bag is corrupt, or most of its depth messages pair with no image.
    """

    def __init__(
        self,
        reader: BagReader,
        options: DatasetOptions,
        user_calibration: Calibration | None,
        focal: float | None = None,
    ) -> None:
        self._reader, catalog = reader, TopicCatalog(reader)
        stereo_topics = None if options.image_topic else catalog.select_stereo_topics(None, None, is_required=False)
        image_topic = stereo_topics[0] if stereo_topics else options.image_topic
        image_topic = catalog.select_image_topic(image_topic, options.depth_topic)
        if focal:
            with translate_errors(f"Cannot decode the first image of {image_topic} in {reader.path}", ""):
                size = decode_color(reader.read_first_message(image_topic)).shape[:2]
            user_calibration = Calibration(intrinsics=make_centered_intrinsics(size, focal), size=size)
        self.camera = BagCamera(reader, catalog, image_topic, user_calibration)
        self.registration: DepthRegistration | None = None
        self.failures: dict[int, str] = {}
        self._depth_by_image: dict[int, int] = {}
        if not (depth_topic := options.depth_topic and self.camera.select_depth_topic(options.depth_topic, True)):
            (self.times,) = read_message_times(reader, image_topic)
            return
        self.registration = DepthRegistration(self.camera, depth_topic, options)
        self.times, self._depth_times = times = read_message_times(reader, image_topic, depth_topic)
        default_offset = min(MAX_OFFSET_PERIODS * compute_median_period(self._depth_times), MAX_DEFAULT_OFFSET)
        max_offset = options.max_offset or max(round(default_offset, 3), DEFAULT_MAX_OFFSET)
        pairs = pair_topics(reader, (image_topic, depth_topic), times, max_offset)
        self._depth_by_image = find_nearest_messages(self.times, self._depth_times, pairs, max_offset)
        self.registration.load_transforms(self._depth_times, compensate_motion=True)

    def iterate_frames(self, indices: Sequence[int] | None = None) -> Iterator[BagFrame]:
        """Yield the frames at the ascending `indices`, or all frames. Corrupt images are added to `failures`.

        Raises:
            DataError: Most images are corrupt, or depth cannot be registered.
        """
        indices = range(len(self.times)) if indices is None else indices
        images = iterate_indexed_messages(self._reader, self.camera.topic, indices)
        depth_messages: Iterable[Any] = [None] * len(indices)
        if self.registration:
            depth_indices = list(map(self._depth_by_image.get, indices))
            depth_messages = iterate_indexed_messages(self._reader, self.registration.topic, depth_indices)
        yield from filter(None, map(self._decode_frame, indices, images, depth_messages, strict=True))
        if 2 * len(self.failures.keys() & indices) > len(indices):
            raise DataError(
                f"In {self._reader.path}, {format_count(len(self.failures), 'image')} of {self.camera.topic} cannot be "
                f"decoded: {next(iter(self.failures.values()))}. Select another `image_topic`."
            )

    def read_frame(self, index: int) -> BagFrame | None:
        """Return the frame at `index` by seeking, or None if its image is corrupt."""
        image, depth_message = read_message_at(self._reader, self.camera.topic, self.times[index]), None
        if self.registration and index in self._depth_by_image:
            depth_time = self._depth_times[self._depth_by_image[index]]
            depth_message = read_message_at(self._reader, self.registration.topic, depth_time)
        return self._decode_frame(index, image, depth_message)

    def _decode_frame(self, index: int, image: Any, depth_message: Any) -> BagFrame | None:
        try:
            rgb = decode_color(image)
        except (ValueError, OSError) as error:
            self.failures[index] = summarize_exception(error)
            return None
        time, size = self.times[index], rgb.shape[:2]
        frame = BagFrame(index, time, rgb, self.camera.find_calibration(time, size), None)
        if not (self.registration and depth_message):
            return frame
        try:
            measurement = self.registration.decode_message(
                depth_message, self._depth_times[self._depth_by_image[index]]
            )
        except ValueError, OSError:  # the image is still usable
            return frame
        return frame._replace(points=self.registration.project_depth(measurement, time, size))
