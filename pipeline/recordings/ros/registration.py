"""Registering depth images, point clouds and laser scans to the pixels of a bag's image topic."""

import posixpath
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from ....common.errors import ConfigurationError, DataError
from ....common.geometry.calibration import Calibration
from ....common.geometry.images import Size, has_same_aspect_ratio
from ...datasets.base import DatasetOptions, DepthUnit
from ...media.depth import convert_to_units_per_metre
from .bag_camera import BagCamera, is_aligned
from .cameras import Camera
from .encodings import Encoding, decode_depth
from .messages import NANOSECONDS_PER_SECOND, decode_points, decode_scan, get_frame_id
from .pairing import MessageTime
from .storage import BagReader
from .topics import has_word

GRID_SCALE = 0.8  # resolution of the target grid relative to the depth image's, low enough to leave no holes
MAX_SWEEP_SECONDS = 1  # a longer sweep means that the driver misstates `time_increment`

_compute_pixel_rays = lru_cache(maxsize=1)(Calibration.compute_pixel_rays)


class Measurement(NamedTuple):
    """A decoded depth message.

    Attributes:
        values: An (H, W) depth map or (N, 3) points, in metres.
        time: The time of the message.
        sweep_duration: The nanoseconds from the first to the last point of a laser scan, and otherwise 0.
    """

    values: np.ndarray
    time: MessageTime
    sweep_duration: int = 0


def _transform_points(points: np.ndarray, transform: np.ndarray) -> np.ndarray:
    return points @ transform[:3, :3].T + transform[:3, 3]


def _find_depth_unit(reader: BagReader, topic: str, encoding: Encoding | None, options: DatasetOptions) -> DepthUnit:
    """Return the unit of the depth `topic`, whose `encoding` is None for a point cloud or a laser scan."""
    if encoding is None or encoding.is_float:
        if scale := options.float_depth_scale or options.depth_scale:
            parameter = "`float_depth_scale`" if options.float_depth_scale else "`depth_scale`"
            return DepthUnit(convert_to_units_per_metre(scale), parameter)
        return DepthUnit(1.0, f"the ROS convention for {encoding.name if encoding else reader.message_types[topic]}")
    if options.float_depth_scale:
        raise ConfigurationError(
            f"`float_depth_scale={options.float_depth_scale:g}` does not apply to {topic} in {reader.path}, which has "
            f"the integer encoding {encoding.name}. Use `depth_scale`."
        )
    if options.depth_scale:
        return DepthUnit(convert_to_units_per_metre(options.depth_scale), "`depth_scale`")
    # The RealSense SDK states the unit in each image, or as an option of the sensor.
    if (metres_per_unit := getattr(reader.read_first_message(topic), "depth_units", 0)) > 0:
        return DepthUnit(convert_to_units_per_metre(metres_per_unit), f"depth_units in {topic}")
    for unit_topic in reader.message_types:
        match = re.fullmatch("(.*/)option/Depth.Units/value", unit_topic)
        if match and topic.startswith(match[1]) and (metres_per_unit := reader.read_first_message(unit_topic).data) > 0:
            return DepthUnit(convert_to_units_per_metre(metres_per_unit), unit_topic)
    return DepthUnit(1000.0, f"the ROS convention for {encoding.name}", is_layout_default=True)


class DepthRegistration:
    """The geometry between a bag's depth topic and its image topic.

    Args:
        camera: The camera of the image topic.
        topic: The topic of depth images, PointCloud2 or LaserScan.
        options: Supplies the depth scales.

    Attributes:
        topic: The depth topic.
        is_sparse: Whether it holds points rather than depth images.
        depth_unit: Its unit.

    Raises:
        ConfigurationError: A depth scale does not apply to the topic.
        DataError: The metadata does not determine the relative pose of the two topics.
    """

    def __init__(self, camera: BagCamera, topic: str, options: DatasetOptions) -> None:
        self.topic, self._camera, self._reader = topic, camera, camera.reader
        encoding = camera.topics.encodings.get(topic)
        self.is_sparse, self.depth_unit = encoding is None, _find_depth_unit(self._reader, topic, encoding, options)
        if self.is_sparse:
            self._sensor = Camera(topic, self._read_frame_id(topic), None, None, "", np.eye(4), np.eye(4))
        else:
            self._sensor = camera.catalog.find_camera(topic, camera.first_camera)
        self._compensates_motion = False
        self._check_stereo_baseline()
        self._check_empty_frame_ids()

    def _read_frame_id(self, topic: str) -> str:
        return get_frame_id(self._reader.read_first_message(topic))

    def _check_empty_frame_ids(self) -> None:
        """Raise DataError if no metadata relates the two topics, and depth is in another color camera's namespace."""
        image, depth = self._camera.first_camera, self._sensor
        if image.frame_id or depth.frame_id or (image.info and depth.info) or self._camera.sdk_poses:
            return

        def count_shared_components(topic: str) -> int:
            return len(PurePosixPath(posixpath.commonpath([f"/{topic}", f"/{depth.topic}"])).parts)

        color_topics = [topic for topic, encoding in self._camera.topics.encodings.items() if encoding.is_color]
        color_topics = [topic for topic in color_topics if "depth" not in topic]  # a colormap of the depth
        nearest_topic = max([image.topic, *color_topics], key=count_shared_components)
        if nearest_topic != image.topic:
            raise DataError(
                f"In {self._reader.path}, {image.topic} and {depth.topic} have an empty frame_id, so their relative "
                f"pose is unknown. Record frame ids and /tf_static, or set `image_topic={nearest_topic!r}`."
            )

    def _check_stereo_baseline(self) -> None:
        """Raise DataError if the image has the frame of its stereo pair's other camera, and no Tx states its offset."""
        image, frame_id = self._camera.first_camera, self._read_frame_id(self._camera.topic)
        if image.topic in self._camera.sdk_poses or (image.info and image.info.stereo_offset.any()):
            return
        for pair in self._camera.topics.list_stereo_topics():
            is_frame_right = has_word(frame_id, pair.right_word) or has_word(self.topic, pair.right_word)
            reference_topic, offset_topic = (pair.right, pair.left) if is_frame_right else (pair.left, pair.right)
            if image.topic == offset_topic and self._read_frame_id(reference_topic) == frame_id:
                raise DataError(
                    f"In {self._reader.path}, {image.topic} has the frame_id {frame_id!r} of {reference_topic} and no "
                    "CameraInfo with a Tx in P, so its stereo baseline is unknown. Record such a CameraInfo, or set "
                    f"`image_topic={reference_topic!r}`."
                )

    def load_transforms(self, times: Sequence[MessageTime], compensate_motion: bool = False) -> None:
        """Read /tf near `times` if it is needed. Call it before `register_depth`.

        Args:
            times: The times of the depth messages that will be registered.
            compensate_motion: Whether to correct for the camera's motion between the depth and the image.
        """
        transforms, frame_ids = self._camera.transforms, (self._sensor.frame_id, self._camera.first_camera.frame_id)
        self._compensates_motion = compensate_motion
        if compensate_motion or transforms.find_transform(*frame_ids, times[0]) is None:
            transforms.load_dynamic_transforms((time.record_time for time in times), frame_ids)

    def decode_message(self, message: Any, time: MessageTime) -> Measurement:
        """Decode `message`, whose time is `time`, or raise ValueError or OSError if it is malformed."""
        units_per_metre = self.depth_unit.units_per_metre
        if not self.is_sparse:
            return Measurement(decode_depth(message, units_per_metre), time)
        if self.topic in self._camera.topics.cloud_topics:
            return Measurement(decode_points(message) / units_per_metre, time)
        seconds = message.time_increment * (len(message.ranges) - 1)
        sweep_duration = round(seconds * NANOSECONDS_PER_SECOND) if abs(seconds) < MAX_SWEEP_SECONDS else 0
        return Measurement(decode_scan(message) / units_per_metre, time, sweep_duration)

    def register_depth(self, measurement: Measurement, image_time: MessageTime, image_size: Size) -> np.ndarray:
        """Transform depth into the image's camera.

        Args:
            measurement: The result of `decode_message`.
            image_time: The time of the paired image.
            image_size: The size of the paired image.

        Returns:
            (H, W) float32 metres over the image's field of view, possibly at another resolution. 0 is missing.

        Raises:
            DataError: A required transform or calibration is missing.
        """
        if self.is_sparse:
            points, image_calibration = self._transform_sparse_points(measurement, image_time, image_size)
            return image_calibration.rasterize_depth(points)
        depth, (sensor, image, transform) = measurement.values, self._find_cameras(measurement.time, image_time)
        calibration = self._camera.find_calibration(image_time, image_size)
        if calibration and sensor.calibration:
            transform = self._compute_motion(image, measurement.time, image_time) @ transform
        if is_aligned(sensor, image, transform) and has_same_aspect_ratio(depth.shape, image_size):
            return depth
        if calibration is None:
            raise self._camera.make_calibration_error(image)
        if sensor.calibration is None:
            raise DataError(
                f"Cannot register {self.topic} to {image.topic} in {self._reader.path}: {sensor.missing_reason}. "
                "Record the depth camera's CameraInfo, or depth that is aligned to the image."
            )
        depth_calibration = sensor.calibration.scale_to_image(depth.shape[:2], f"In {self._reader.path}, {self.topic}")
        points = (_compute_pixel_rays(depth_calibration) * depth[..., None])[depth > 0]
        scale = min(GRID_SCALE * depth_calibration.intrinsics.fx / calibration.intrinsics.fx, 1)
        grid_size = round(image_size[0] * scale), round(image_size[1] * scale)
        return calibration.resize_to(grid_size).rasterize_depth(_transform_points(points, transform))

    def project_depth(self, measurement: Measurement, image_time: MessageTime, image_size: Size) -> np.ndarray:
        """Return (N, 3) points of u, v and metres in the image's pixels. The parameters are as for `register_depth`."""
        if self.is_sparse:
            points, calibration = self._transform_sparse_points(measurement, image_time, image_size)
            indices, pixels = calibration.project_visible_points(points)
            return np.column_stack([pixels, points[indices, 2]])
        depth = self.register_depth(measurement, image_time, image_size)
        grid_pixels = np.argwhere(depth > 0)
        rows, columns = ((grid_pixels + 0.5) * np.divide(image_size, depth.shape) - 0.5).T
        return np.column_stack([columns, rows, depth[depth > 0]])

    def _transform_sparse_points(
        self, measurement: Measurement, image_time: MessageTime, image_size: Size
    ) -> tuple[np.ndarray, Calibration]:
        """Return the (N, 3) points of `measurement` in the image's camera, and the image's calibration."""
        _, image, transform = self._find_cameras(measurement.time, image_time)
        if (calibration := self._camera.find_calibration(image_time, image_size)) is None:
            raise self._camera.make_calibration_error(image)
        values, start_time, sweep_duration = measurement
        points = _transform_points(values, self._compute_motion(image, start_time, image_time) @ transform)
        if sweep_duration and self._compensates_motion:
            end_time = start_time._replace(stamp=start_time.stamp + sweep_duration)
            end_points = _transform_points(values, self._compute_motion(image, end_time, image_time) @ transform)
            points += np.linspace(0, 1, len(points))[:, None] * (end_points - points)
        return points, calibration

    def _find_cameras(self, depth_time: MessageTime, image_time: MessageTime) -> tuple[Camera, Camera, np.ndarray]:
        """Return the depth sensor, the image's camera, and the (4, 4) transform from the first into the second."""
        image = self._camera.find_camera(image_time)
        sensor = self._camera.catalog.update_camera(self._sensor, depth_time, image)
        if (transform := self._camera.find_transform(sensor, image, depth_time)) is None:
            raise DataError(
                f"In {self._reader.path}, {self.topic} has frame_id {sensor.frame_id!r} and {image.topic} has "
                f"{image.frame_id!r}, and no transform joins them. Record /tf and /tf_static, or select an "
                "`image_topic` and a `depth_topic` of the same camera."
            )
        return sensor, image, transform

    def _compute_motion(self, image: Camera, start: MessageTime, end: MessageTime) -> np.ndarray:
        """Return the (4, 4) transform from the camera `image` at `start` into itself at `end`, if it is compensated."""
        if not self._compensates_motion:
            return np.eye(4)
        motion = self._camera.transforms.compute_motion(image.frame_id, start, end)
        return image.from_frame @ motion @ np.linalg.inv(image.from_frame)
