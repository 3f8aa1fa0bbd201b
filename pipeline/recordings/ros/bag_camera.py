"""The camera of a bag's selected image topic, and its pose relative to the bag's other sensors."""

import re
from itertools import zip_longest

import numpy as np

from ....common.errors import DataError
from ....common.geometry.calibration import Calibration
from ....common.geometry.images import Size
from .cameras import Camera, CameraCatalog, build_translation
from .pairing import MessageTime
from .storage import BagReader
from .topics import TopicCatalog
from .transforms import TransformTree, decode_transform


def is_identity(transform: np.ndarray) -> bool:
    """Return whether the (4, 4) `transform` neither rotates nor translates."""
    return np.allclose(transform, np.eye(4), atol=1e-6)


def _has_same_projection(first: Camera, second: Camera) -> bool:
    """Return False if the CameraInfo messages show that `first` and `second` map rays to different pixels."""
    if not (first.calibration and second.calibration):
        return not (first.info and second.info) or first.info.has_same_parameters(second.info)
    size = first.calibration.size
    second_matrix = (second.calibration.resize_to(size) if size else second.calibration).matrix
    coefficients = zip_longest(first.calibration.distortion, second.calibration.distortion, fillvalue=0)
    return (
        first.calibration.fisheye == second.calibration.fisheye
        and all(abs(left - right) < 1e-4 for left, right in coefficients)
        and np.allclose(first.calibration.matrix, second_matrix, atol=0.5)
    )


def is_aligned(sensor: Camera, image: Camera, transform: np.ndarray | None) -> bool:
    """Return whether `sensor` has the pixels of `image`, given the `transform` between them."""
    return transform is not None and is_identity(transform) and _has_same_projection(image, sensor)


def _read_sdk_poses(reader: BagReader) -> dict[str, np.ndarray]:
    """Return the (4, 4) transform from the reference camera into each image topic of a RealSense SDK bag."""
    return {
        f"{match[1]}/image/data": decode_transform(reader.read_first_message(topic))
        for topic, message_type in reader.message_types.items()
        if message_type == "Transform" and (match := re.fullmatch("(.*)/tf/[0-9]+", topic))
    }


class BagCamera:
    """The camera of one image topic.

    Args:
        reader: The bag.
        topics: Its topics.
        topic: The image topic.
        user_calibration: Overrides the topic's CameraInfo.

    Attributes:
        reader: The bag.
        topics: Its topics.
        topic: The image topic.
        transforms: The bag's transforms.
        catalog: The bag's cameras.
        first_camera: The camera according to the topic's first CameraInfo.
        sdk_poses: The transforms of a RealSense SDK bag, by image topic. Empty for other bags.

    Raises:
        DataError: The topic's CameraInfo is invalid, and `user_calibration` is None.
    """

    def __init__(
        self, reader: BagReader, topics: TopicCatalog, topic: str, user_calibration: Calibration | None
    ) -> None:
        self.reader, self.topics, self.topic, self._user_calibration = reader, topics, topic, user_calibration
        self.transforms, self.sdk_poses = TransformTree(reader), _read_sdk_poses(reader)
        self.catalog = CameraCatalog(reader, self.transforms)
        self.first_camera = self.catalog.find_camera(topic)
        self._select_calibration(self.first_camera)

    def find_camera(self, time: MessageTime) -> Camera:
        """Return the camera according to the CameraInfo of the image at `time`."""
        return self.catalog.update_camera(self.first_camera, time)

    def find_calibration(self, time: MessageTime, size: Size) -> Calibration | None:
        """Return the calibration of the image of `size` at `time`, or None if it is unknown."""
        calibration = self._select_calibration(self.find_camera(time))
        return calibration and calibration.scale_to_image(size, f"In {self.reader.path}, {self.topic}")

    def _select_calibration(self, camera: Camera) -> Calibration | None:
        calibration = self._user_calibration or camera.calibration
        if camera.info and not calibration:
            raise self.make_calibration_error(camera)
        return calibration

    def make_calibration_error(self, camera: Camera) -> DataError:
        """Return the error for `camera`, which has no calibration."""
        return DataError(
            f"Cannot calibrate the images of {self.reader.path}: {camera.missing_reason}. Set `camera` or `intrinsics`."
        )

    def find_transform(self, sensor: Camera, image: Camera, time: MessageTime) -> np.ndarray | None:
        """Return the (4, 4) transform from `sensor` into `image` at `time`, or None if it is unknown."""
        image_pose, sensor_pose = self.sdk_poses.get(image.topic), self.sdk_poses.get(sensor.topic)
        if image_pose is not None and sensor_pose is not None:  # the SDK gives all streams the same frame_id
            return image_pose @ np.linalg.inv(sensor_pose)
        transform = self.transforms.find_transform(sensor.frame_id, image.frame_id, time)
        lacks_baseline = sensor.frame_id != image.frame_id and (transform is None or is_identity(transform))
        if lacks_baseline and image.info and sensor.info and image.info.is_rectified_with(sensor.info):
            baseline = build_translation(image.info.stereo_offset - sensor.info.stereo_offset)
            return image.to_rectified.T @ baseline @ sensor.to_rectified
        if transform is None or not (image.frame_id or _has_same_projection(image, sensor)):
            return None
        return image.from_frame @ transform @ np.linalg.inv(sensor.from_frame)

    def select_depth_topic(self, depth_topic: str | None, is_required: bool) -> str | None:
        """Return `depth_topic` or the default. `is_required` is as for `TopicCatalog.select_depth_topic`."""

        def is_topic_aligned(topic: str) -> bool:
            sensor = self.catalog.find_camera(topic, self.first_camera)
            transform = self.find_transform(sensor, self.first_camera, MessageTime(0, 0))
            return is_aligned(sensor, self.first_camera, transform)

        return self.topics.select_depth_topic(depth_topic, self.topic, is_topic_aligned, is_required)
