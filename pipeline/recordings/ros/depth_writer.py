"""Writing depth maps and their CameraInfo as a bag.

RViz and depth_image_proc unproject a depth image as a pinhole image, so lens distortion is removed first.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Final

import numpy as np
from rosbags import interfaces, rosbag1, rosbag2
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from scipy.spatial.transform import Rotation

from ....common.atomic_io import commit_output, translate_write_errors
from ....common.geometry.calibration import Calibration
from ....common.geometry.undistortion import compute_pinhole_intrinsics
from .cameras import Camera
from .messages import NANOSECONDS_PER_SECOND
from .pairing import MessageTime

DEPTH_TOPIC, INFO_TOPIC = "/thirdeye/depth/image_rect", "/thirdeye/depth/camera_info"
STATIC_TRANSFORM_TOPIC = "/tf_static"
DEFAULT_FRAME_ID = "camera_optical_frame"
ROSBAG2_VERSION: Final = 8  # version 9 stores QoS profiles in a form that ROS 2 Humble cannot parse


def _select_pinhole(calibration: Calibration, camera: Camera | None) -> Calibration:
    """Return the undistorted camera. It is P of the bag's CameraInfo if possible, to match image_proc's images."""
    assert calibration.size
    if not calibration.distorted:
        return calibration
    if camera and camera.info and camera.calibration and camera.calibration.distortion == calibration.distortion:
        info = camera.info
        if min(info.projection[[0, 5]]) > 0 and not info.is_stereo:
            return info.decode_calibration(is_rectified=True).resize_to(calibration.size)
    return Calibration(intrinsics=compute_pinhole_intrinsics(calibration), size=calibration.size)


@lru_cache(maxsize=1)
def _map_pinhole_pixels(calibration: Calibration, pinhole: Calibration) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of the pixels of `pinhole` that `calibration` covers, and of its nearest pixels."""
    assert calibration.size
    indices, pixels = calibration.project_visible_points(pinhole.compute_pixel_rays().reshape(-1, 3))
    columns, rows = pixels.round().astype(int).T
    return indices, rows * calibration.size[1] + columns


def _undistort_depth(depth: np.ndarray, calibration: Calibration, pinhole: Calibration) -> np.ndarray:
    """Resample with the nearest neighbor, since interpolation would create flying pixels."""
    target_indices, source_indices = _map_pinhole_pixels(calibration, pinhole)
    undistorted = np.full(depth.size, np.nan, np.float32)
    undistorted[target_indices] = depth.ravel()[source_indices]
    return undistorted.reshape(depth.shape)


class DepthBagWriter:
    """Serializes messages into the open rosbags `writer`, of ROS 2 if `is_ros2` is True."""

    def __init__(self, writer: Any, is_ros2: bool) -> None:
        self._writer, self._is_ros2 = writer, is_ros2
        self._typestore = get_typestore(Stores.LATEST if is_ros2 else Stores.ROS1_NOETIC)
        if not is_ros2:
            definition = "geometry_msgs/TransformStamped[] transforms"
            self._typestore.register(get_types_from_msg(definition, "tf2_msgs/msg/TFMessage"))
        self._connections: dict[str, Any] = {}
        self._frame_count = 0

    def write_depth(
        self, depth: np.ndarray, calibration: Calibration, time: MessageTime, camera: Camera | None
    ) -> None:
        """Write one frame.

        Args:
            depth: (H, W) float32 metres on the image's pixels. NaN is invalid, and infinity is out of range.
            calibration: The image's camera.
            time: The image's stamp and record time.
            camera: The image's camera in its bag, or None if it is not from a bag.
        """
        calibration = calibration.resize_to(depth.shape[:2])
        pinhole = _select_pinhole(calibration, camera)
        if calibration.distorted:
            depth = _undistort_depth(depth, calibration, pinhole)
        frame_id = (camera.frame_id if camera else "") or DEFAULT_FRAME_ID
        from_frame = camera.from_frame if camera else np.eye(4)
        if from_frame[:3, 3].any():  # a right camera that states the left one's frame. Viewers ignore Tx in P
            parent_id, frame_id = frame_id, f"{frame_id}_thirdeye"
            if STATIC_TRANSFORM_TOPIC not in self._connections:
                self._write_static_transform(parent_id, frame_id, np.linalg.inv(from_frame), time)
            from_frame = np.eye(4)

        header, (height, width) = self._build_header(frame_id, time), depth.shape
        matrices = np.zeros(5), pinhole.matrix, from_frame[:3, :3], np.pad(pinhole.matrix, ((0, 0), (0, 1)))
        roi = self._build("sensor_msgs/RegionOfInterest", 0, 0, 0, 0, False)
        info_fields = height, width, "plumb_bob", *(matrix.astype(float).ravel() for matrix in matrices), 0, 0, roi
        self._write_message(INFO_TOPIC, time, self._build("sensor_msgs/CameraInfo", header, *info_fields))
        data = np.ascontiguousarray(depth, "<f4").view(np.uint8).ravel()
        image = self._build("sensor_msgs/Image", header, height, width, "32FC1", 0, 4 * width, data)
        self._write_message(DEPTH_TOPIC, time, image)
        self._frame_count += 1

    def _build(self, message_type: str, *fields: object) -> Any:
        return self._typestore.types[message_type.replace("/", "/msg/")](*fields)

    def _build_header(self, frame_id: str, time: MessageTime) -> Any:
        stamp = self._build("builtin_interfaces/Time", *divmod(time.stamp, NANOSECONDS_PER_SECOND))
        sequence_fields = [] if self._is_ros2 else [self._frame_count]
        return self._build("std_msgs/Header", *sequence_fields, stamp, frame_id)

    def _write_static_transform(self, parent_id: str, child_id: str, pose: np.ndarray, time: MessageTime) -> None:
        translation = self._build("geometry_msgs/Vector3", *pose[:3, 3])
        rotation = self._build("geometry_msgs/Quaternion", *Rotation.from_matrix(pose[:3, :3]).as_quat())
        transform = self._build("geometry_msgs/Transform", translation, rotation)
        entry = self._build("geometry_msgs/TransformStamped", self._build_header(parent_id, time), child_id, transform)
        latching = {"offered_qos_profiles": [_make_latching_qos()]} if self._is_ros2 else {"latching": 1}
        self._write_message(STATIC_TRANSFORM_TOPIC, time, self._build("tf2_msgs/TFMessage", [entry]), **latching)

    def _write_message(self, topic: str, time: MessageTime, message: Any, **connection_options: object) -> None:
        message_type = message.__msgtype__
        if topic not in self._connections:
            connection_options |= {} if self._is_ros2 else {"callerid": "/thirdeye"}
            self._connections[topic] = self._writer.add_connection(
                topic, message_type, typestore=self._typestore, **connection_options
            )
        serialize = self._typestore.serialize_cdr if self._is_ros2 else self._typestore.serialize_ros1
        self._writer.write(self._connections[topic], time.record_time, serialize(message, message_type))


def _make_latching_qos() -> interfaces.Qos:
    """Return the profile of /tf_static, whose subscribers require transient local durability."""
    unspecified = interfaces.QosTime(0, 0)
    return interfaces.Qos(
        history=interfaces.QosHistory.KEEP_LAST,
        depth=1,
        reliability=interfaces.QosReliability.RELIABLE,
        durability=interfaces.QosDurability.TRANSIENT_LOCAL,
        deadline=unspecified,
        lifespan=unspecified,
        liveliness=interfaces.QosLiveliness.AUTOMATIC,
        liveliness_lease_duration=unspecified,
        avoid_ros_namespace_conventions=False,
    )


@contextmanager
def open_depth_bag(path: Path) -> Iterator[DepthBagWriter]:
    """Open a bag that replaces `path` if the block succeeds. The caller must exclude other writers of `path`.

    Args:
        path: A ROS 2 bag that ends with .mcap, or a ROS 1 bag that ends with .bag.

    Yields:
        The writer.

    Raises:
        OutputError: `path` cannot be written, or is a file that ThirdEye did not write.
        DiskFullError: The disk is full.
    """
    is_ros2, directory = path.suffix == ".mcap", path.with_name(f".{path.name}.partial")
    shutil.rmtree(directory, ignore_errors=True)  # left by a killed process
    try:
        with translate_write_errors(path):
            directory.mkdir()
            writer: Any
            if is_ros2:  # a directory, of which only the self-contained storage file is kept
                plugin, temporary_path = rosbag2.StoragePlugin.MCAP, directory / path.stem / path.name
                writer = rosbag2.Writer(temporary_path.parent, version=ROSBAG2_VERSION, storage_plugin=plugin)
            else:
                writer = rosbag1.Writer(temporary_path := directory / path.name)
            with writer:
                yield DepthBagWriter(writer, is_ros2)
            commit_output(temporary_path, path)
    finally:
        shutil.rmtree(directory, ignore_errors=True)
